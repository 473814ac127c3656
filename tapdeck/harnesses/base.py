"""What a harness is: how to install an agent once, and how to start it in a sandbox."""

import posixpath
import shlex
import shutil
import tempfile
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from tapdeck.harnesses.servers import by_variable, merged, read_servers
from tapdeck.harnesses.settings import AgentSettings
from tapdeck.harnesses.skills import copy_command, find_skills
from tapdeck.rollout.failure import Fault
from tapdeck.sandbox.base import Exit, Image, Sandbox
from tapdeck.tasksets.task import McpServer, Step

BUNDLES = "/opt/tapdeck"
"""Where installed agents appear. Some put their own path in the prompt, so it never varies."""
KEY_VARIABLE = "TAPDECK_SESSION_KEY"
"""Holds the session's key. Config files name the variable, so the key is in no file."""
MODEL = "policy"
"""The name that agents are given. Some choose their prompt and tools by the model's name."""
FEATURES = frozenset(
    {
        "system_prompt",
        "append_system_prompt",
        "agents_md",
        "disable_tools",
        "compaction",
        "skills",
        "mcp",
        "mcp_sse",  # MCP's older transport.
    }
)

# Gives the agent its own variables, and notes what they were in the file that bash reads as it
# starts. So the policy's shell has the task's environment, and not the agent's. The script's own
# variables have a prefix, since setting one would change a task's variable of the same name.
_SWAP_VARIABLES = """for tapdeck_own in "${!TAPDECK_OWN_@}"; do
    tapdeck_name=${tapdeck_own#TAPDECK_OWN_}
    { echo "unset $tapdeck_name"; declare -p "$tapdeck_name" 2>/dev/null; } >> "$tapdeck_undo"
    export "$tapdeck_name=${!tapdeck_own}"
    unset "$tapdeck_own"
done
"""


@dataclass(frozen=True)
class Job:
    """One step for the agent."""

    step: Step
    base_url: str
    """The proxy as the sandbox reaches it, ending in `/v1`."""
    api_key: str = field(repr=False)
    context_length: int
    max_reply_tokens: int
    workdir: str
    scratch: str
    """A new, writable folder for the agent's own files. Skills are put in its `skills`."""
    log: Path
    mcp_servers: tuple[McpServer, ...] = ()
    """In `start`, each value of `headers` and `env` is the name of a variable that holds it."""
    skills_dirs: tuple[str, ...] = ()
    """Folders in the sandbox, each holding skills."""
    agents_md: str | None = None
    """In `start`, the path of the working folder's AGENTS.md, or else of its CLAUDE.md, if it has
    one and the run asks for it."""

    @property
    def shell_env(self) -> str:
        """A script that takes the agent's own variables out of a shell. BASH_ENV names it."""
        return f"{self.scratch}/shell-env"


@dataclass(frozen=True)
class Start:
    """How to start the agent. Its stdin holds the instruction, and is then closed."""

    command: list[str]
    env: dict[str, str] = field(default_factory=dict)
    """For the agent itself: the shell commands that it runs do not inherit these."""
    files: dict[str, str] = field(default_factory=dict)
    """Text to write first, by path within `job.scratch`."""
    path: list[str] = field(default_factory=list)
    """Folders to add at the end of PATH."""


class Harness:
    version: str = ""
    """The pinned version, unless the user chose another."""
    features: ClassVar[frozenset[str]] = frozenset()
    """Which it honours of `FEATURES`."""
    glibc: ClassVar[tuple[int, int] | None] = None
    """The oldest glibc that it runs on, if it needs one."""
    memory_mb: ClassVar[int] = 0
    """About how much memory it takes itself."""
    prompt_tokens: ClassVar[int] = 0
    """About how long its first prompt is."""
    uses_model: ClassVar[bool] = True
    calls_tools: ClassVar[bool] = True
    """False if it reads commands from a reply's text, so that the server needs no tool parser."""

    def __init__(self, settings: AgentSettings) -> None:
        self.settings = settings
        self.version = settings.agent_version or self.version
        self.mcp_servers = read_servers(settings.mcp_config) if settings.mcp_config else ()
        self._skills = find_skills(settings.skills)

    async def install(self, architecture: str) -> dict[str, Path]:
        """Cache folders for an `x64` or `arm64` sandbox, by their names under `BUNDLES`."""
        return {}

    def start(self, job: Job) -> Start:
        raise NotImplementedError

    def escaped(self, secret: str) -> str:
        """An MCP server's header or variable, as the agent must be given it."""
        return secret

    def _setup(self, job: Job) -> str:
        """Lines of bash to run before the agent, as its user."""
        return ""

    @cached_property
    def _chosen_variables(self) -> dict[str, str]:
        return self.settings.agent_variables()

    async def mounts(self, image: Image) -> dict[str, Path]:
        if self.glibc and (image.glibc or (0, 0)) < self.glibc:
            needed = ".".join(map(str, self.glibc))
            raise Fault(
                "harness",
                "unsupported_image",
                f"{self.settings.agent} needs glibc {needed} or later, which the task's image "
                "lacks (Alpine has none). Base the image on Debian 10 or Ubuntu 20.04, or later.",
            )
        folders = await self.install(image.architecture)
        return {f"{BUNDLES}/{name}": folder for name, folder in folders.items()}

    async def run(self, job: Job, sandbox: Sandbox) -> Exit:
        """Cancelling this kills the agent."""
        servers, secrets = by_variable(merged(job.mcp_servers, self.mcp_servers))
        agents_md = await _find_agents_md(job, sandbox) if self.settings.agents_md else None
        start = self.start(replace(job, mcp_servers=servers, agents_md=agents_md))
        chosen = self._chosen_variables
        own = {k: v for k, v in start.env.items() if k not in chosen}
        own |= {name: self.escaped(secret) for name, secret in secrets.items()}
        own |= {KEY_VARIABLE: job.api_key, "BASH_ENV": job.shell_env}
        await _write(sandbox, job.scratch, start.files | {"shell-env": ""}, self._skills)
        script = [copy_command(folder, f"{job.scratch}/skills") for folder in job.skills_dirs]
        script += [self._setup(job), f"tapdeck_undo={job.shell_env}\n", _SWAP_VARIABLES]
        script += [f'export PATH="$PATH:{folder}"\n' for folder in start.path]
        return await sandbox.run(
            f"{''.join(script)}exec {shlex.join(start.command)}",
            env=job.step.agent.env | chosen | {f"TAPDECK_OWN_{k}": v for k, v in own.items()},
            user=job.step.agent.user,
            stdin=job.step.instruction.encode(errors="replace"),
            log=job.log,
        )


async def _find_agents_md(job: Job, sandbox: Sandbox) -> str | None:
    for name in ("AGENTS.md", "CLAUDE.md"):
        if (await sandbox.run(f"test -f {name}")).code == 0:
            return posixpath.join(job.workdir, name)
    return None


async def _write(
    sandbox: Sandbox, folder: str, files: dict[str, str], skills: dict[str, Path]
) -> None:
    with tempfile.TemporaryDirectory(prefix="tapdeck-") as private:
        root = Path(private) / "scratch"
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text, encoding="utf-8")
        for name, skill in skills.items():
            shutil.copytree(skill, root / "skills" / name, ignore=shutil.ignore_patterns(".git"))
        for path in [root, *root.rglob("*")]:  # The agent may be any user.
            path.chmod(0o777 if path.stat().st_mode & 0o100 else 0o666)
        await sandbox.put(root, folder)
