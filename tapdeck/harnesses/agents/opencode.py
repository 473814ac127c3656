"""OpenCode."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from tapdeck.harnesses.agents.ripgrep import RIPGREP_PATH, ripgrep
from tapdeck.harnesses.base import BUNDLES, FEATURES, KEY_VARIABLE, MODEL, Harness, Job, Start
from tapdeck.sandbox.base import Exit, Sandbox
from tapdeck.sandbox.bundles import npm_package
from tapdeck.tasksets.task import McpServer

SWITCHED_OFF = (
    "AUTOUPDATE",
    "MODELS_FETCH",
    "DEFAULT_PLUGINS",
    "LSP_DOWNLOAD",
    "CLAUDE_CODE",
    "EXTERNAL_SKILLS",
    "PROJECT_CONFIG",  # An AGENTS.md that the policy writes would change its system prompt.
)
# With these in its config folder, OpenCode does not start an npm install in the background.
NOTHING_TO_INSTALL = {
    "config/opencode/node_modules/.keep": "",
    "config/opencode/package-lock.json": json.dumps(
        {"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}
    ),
}


class OpenCode(Harness):
    version = "1.19.5"
    features = FEATURES
    glibc = (2, 17)
    memory_mb = 550
    prompt_tokens = 8000

    async def install(self, architecture: str) -> dict[str, Path]:
        name = f"opencode-linux-{architecture}"
        folder = await npm_package(name, self.version, architecture)
        return {"opencode": folder / "node_modules" / name / "bin", **await ripgrep(architecture)}

    def start(self, job: Job) -> Start:
        env = {f"OPENCODE_DISABLE_{name}": "1" for name in SWITCHED_OFF}
        for kind in ("config", "data", "cache", "state"):
            env[f"XDG_{kind.upper()}_HOME"] = f"{job.scratch}/{kind}"
        env["OPENCODE_CONFIG"] = f"{job.scratch}/opencode.json"
        # Half of its start would go to its catalogue of other providers' models.
        env["OPENCODE_MODELS_PATH"] = f"{job.scratch}/no-models.json"
        # Bun's last tier of JIT compilation costs more than it saves, even in a long rollout.
        env["BUN_JSC_useFTLJIT"] = "0"
        # Bun lets garbage pile up in proportion to the machine's memory. This is no limit.
        env["BUN_JSC_forceRAMSize"] = str(1 << 30)
        env["SHELL"] = "bash"  # No other shell reads BASH_ENV, which takes these out again.
        files = {"opencode.json": json.dumps(self._config(job)), "no-models.json": "{}"}
        files |= NOTHING_TO_INSTALL
        if self.settings.system_prompt is not None:
            files["prompt.txt"] = self.settings.system_prompt
        if self.settings.append_system_prompt is not None:
            files["instructions.md"] = self.settings.append_system_prompt
        command = [f"{BUNDLES}/opencode/opencode", "run", "--format", "json", "--pure", "--auto"]
        return Start(command, env, files, path=[RIPGREP_PATH])

    def escaped(self, secret: str) -> str:
        return json.dumps(secret)[1:-1]  # It pastes variables into its config before parsing.

    async def run(self, job: Job, sandbox: Sandbox) -> Exit:
        """Its status is 1 after any error, even a full context that it went on to compact."""
        ended = await super().run(job, sandbox)
        last = ended.output.rstrip().rpartition("\n")[2]
        recovered = last.startswith('{"type":"step_finish"') and '"reason":"stop"' in last
        return replace(ended, code=0) if ended.code == 1 and recovered else ended

    def _config(self, job: Job) -> dict[str, Any]:
        settings = self.settings
        limit = {"context": job.context_length, "output": job.max_reply_tokens}
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": job.base_url, "apiKey": f"{{env:{KEY_VARIABLE}}}"},
            "models": {MODEL: {"limit": limit}},
        }
        config: dict[str, Any] = {
            "model": f"tapdeck/{MODEL}",
            "small_model": f"tapdeck/{MODEL}",
            "provider": {"tapdeck": provider},
            "enabled_providers": ["tapdeck"],
            "permission": {"*": "allow"} | dict.fromkeys(settings.disable_tools, "deny"),
            "agent": {"title": {"disable": True}},
            "mcp": {server.name: _server(server) for server in job.mcp_servers},
            "skills": {"paths": [f"{job.scratch}/skills"]},
            "share": "disabled",
            **dict.fromkeys(("autoupdate", "snapshot", "lsp", "formatter"), False),
        }
        if settings.system_prompt is not None:
            config["agent"]["build"] = {"prompt": f"{{file:{job.scratch}/prompt.txt}}"}
        # Unlike its own search for AGENTS.md, this does not bring the task's opencode.json too.
        config["instructions"] = [job.agents_md] if job.agents_md else []
        if settings.append_system_prompt is not None:
            config["instructions"].append(f"{job.scratch}/instructions.md")
        if settings.compaction is not None:
            config["compaction"] = {"auto": settings.compaction, "prune": settings.compaction}
        return config


def _server(server: McpServer) -> dict[str, Any]:
    is_local = server.transport == "stdio"
    names = server.env if is_local else server.headers
    values = {key: f"{{env:{name}}}" for key, name in names.items()}
    if is_local:
        return {"type": "local", "command": [server.command, *server.args], "environment": values}
    return {"type": "remote", "url": server.url, "headers": values, "oauth": False}
