"""Pi."""

import json
from pathlib import Path
from typing import Any

from tapdeck.harnesses.agents.compile_cache import COMPILE_CACHE, add_compile_cache
from tapdeck.harnesses.agents.ripgrep import RIPGREP_PATH, ripgrep
from tapdeck.harnesses.base import BUNDLES, FEATURES, KEY_VARIABLE, MODEL, Harness, Job, Start
from tapdeck.harnesses.servers import mcp_json
from tapdeck.sandbox.bundles import node, npm_package

PACKAGE = "@earendil-works/pi-coding-agent"
MOUNT = f"{BUNDLES}/pi"
CODE = f"node_modules/{PACKAGE}/dist/bundle"


class Pi(Harness):
    version = "1.10.0"
    features = FEATURES - {"mcp_sse"}
    glibc = (2, 28)
    memory_mb = 200
    prompt_tokens = 1400

    async def install(self, architecture: str) -> dict[str, Path]:
        pi = await npm_package(PACKAGE, self.version, architecture)
        runtime = await node(architecture)
        await add_compile_cache(
            pi, f"{CODE}/**/*.js", mount=MOUNT, node=runtime, architecture=architecture
        )
        return {"pi": pi, "node": runtime, **await ripgrep(architecture)}

    def start(self, job: Job) -> Start:
        settings = self.settings
        command = [f"{BUNDLES}/node/bin/node", f"{MOUNT}/{CODE}/cli.js", "-p", "--mode", "json"]
        command += ["--model", f"tapdeck/{MODEL}", "--no-session", "--no-approve"]
        command += ["--no-skills"]
        if not settings.agents_md:
            command += ["--no-context-files"]
        files = {
            "models.json": json.dumps({"providers": {"tapdeck": self._provider(job)}}),
            "settings.json": json.dumps(self._settings(job)),
            "mcp.json": mcp_json(job.mcp_servers, exposure="direct"),
            f"{COMPILE_CACHE}/.keep": "",
        }
        if job.skills_dirs or settings.skills:
            command += ["--skill", f"{job.scratch}/skills"]
        if settings.system_prompt is not None:
            files["SYSTEM.md"] = settings.system_prompt
        if settings.append_system_prompt is not None:
            files["APPEND_SYSTEM.md"] = settings.append_system_prompt
        if settings.disable_tools:
            command += ["--exclude-tools", ",".join(settings.disable_tools)]
        env = {"PI_CODING_AGENT_DIR": job.scratch, "PI_OFFLINE": "1", "PI_TELEMETRY": "0"}
        env["NODE_COMPILE_CACHE"] = f"{job.scratch}/{COMPILE_CACHE}"
        return Start(command, env, files, path=[RIPGREP_PATH])

    def _setup(self, job: Job) -> str:
        """Link the install's compile cache, if it has one, into the scratch folder's.

        Node looks in a subfolder that it names after its version, the CPU's features and the user's
        id, which only the sandbox knows. On another kind of CPU, Node compiles as usual.
        """
        return f"""for tapdeck_cache in {MOUNT}/{COMPILE_CACHE}/*; do
    [ -d "$tapdeck_cache" ] || continue
    ln -s "$tapdeck_cache" "{job.scratch}/{COMPILE_CACHE}/${{tapdeck_cache##*/}}-$EUID"
done
"""

    def _provider(self, job: Job) -> dict[str, Any]:
        # Near the end of its window Pi asks for replies of one token. The proxy imposes the
        # run's own limit instead, so the true window is safe to give.
        model = {
            "id": MODEL,
            "contextWindow": job.context_length,
            "maxTokens": job.max_reply_tokens,
        }
        return {
            "baseUrl": job.base_url,
            "api": "openai-completions",
            "apiKey": f"${KEY_VARIABLE}",
            "compat": {"supportsStore": False, "maxTokensField": "max_tokens"},
            "models": [model],
        }

    def _settings(self, job: Job) -> dict[str, Any]:
        # Pi's defaults assume a large window: in a small one it would compact at every turn.
        # A server refuses a prompt beside which the longest reply would not fit.
        compaction: dict[str, Any] = {
            "reserveTokens": min(job.max_reply_tokens + 4096, job.context_length // 2),
            "keepRecentTokens": min(20000, job.context_length // 4),
        }
        if self.settings.compaction is not None:
            compaction["enabled"] = self.settings.compaction
        return {"compaction": compaction}
