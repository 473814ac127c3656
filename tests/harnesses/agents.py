"""Scripts for the scripted model that suit any real agent, and a way to run one rollout."""

import json
import shutil
from dataclasses import replace
from unittest import mock

import tapdeck
from tapdeck.harnesses.registry import make_harness
from tapdeck.harnesses.settings import AgentSettings
from tapdeck.models.scripted import Reply, ScriptedModel
from tapdeck.wire.request import text_of
from tests.engine.fixtures import BASE_IMAGE
from tests.needs import need

SHELLS = dict.fromkeys(["bash", "Bash", "run_shell_command"], "command") | {"exec_command": "cmd"}
WITH_PYTHON = ("mini-swe-agent", "terminus-2")
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
FOR_SPEED = (
    "OPENCODE_MODELS_PATH",
    "BUN_JSC_useFTLJIT",
    "BUN_JSC_forceRAMSize",
    "NODE_COMPILE_CACHE",
)


def tool_names(body):
    return [tool["function"]["name"] for tool in body.get("tools") or ()]


def is_terminus(body):
    """Terminus-2 has no tools. Its replies are JSON, and its terminal answers as the user."""
    return not body.get("tools") and '"keystrokes"' in str(body.get("messages", ())[:1])


def typing(*lines, complete=False, duration=1, analysis="", **reply):
    commands = [{"keystrokes": f"{line}\n", "duration": duration} for line in lines]
    fields = {"analysis": analysis, "plan": "", "commands": commands, "task_complete": complete}
    return Reply(json.dumps(fields), **reply)


def results(body):
    """What the tools have answered so far."""
    if is_terminus(body):
        return [each["content"] for each in body["messages"][1:] if each["role"] == "user"]
    return [text_of(each) for each in body.get("messages", ()) if each["role"] == "tool"]


def shell(body, command, text="", **reply):
    """A reply that runs `command` with whichever shell tool the request offers."""
    if is_terminus(body):
        return typing(command, analysis=text, **reply)
    name = next(name for name in tool_names(body) if name in SHELLS)
    return Reply(text, tool_calls=[(name, {SHELLS[name]: command})], **reply)


def finish(body):
    """The reply after which this agent stops. mini-swe-agent stops only on its own command,
    and Terminus-2 asks for this reply twice."""
    if is_terminus(body):
        return typing(complete=True)
    return shell(body, SUBMIT) if SUBMIT in str(body["messages"][:2]) else Reply("Done.")


def runs(*steps):
    """A script that takes each step, then finishes. It goes by the history, so it serves many
    rollouts and resends. A step is a shell command, or a function from a request to a reply."""

    def script(body):
        if not body.get("tools") and not is_terminus(body):  # A probe, a title or a summary.
            return "Hello."
        done = len(results(body))
        if done >= len(steps):
            return finish(body)
        return steps[done](body) if callable(steps[done]) else shell(body, steps[done])

    return script


def task(check="true", **fields):
    """A task whose reward is 1 if the shell command `check` succeeds afterwards."""

    async def reward(episode):
        return float((await episode.sandbox.run(check)).code == 0)

    environment = tapdeck.Environment(workdir="/app")
    defaults = {"name": "test", "instruction": "Do it.", "environment": environment}
    return tapdeck.Task(**defaults | {"reward": reward} | fields)


def unprepared(agent, without=FOR_SPEED):
    """A block in which the agent starts without what tapdeck gives it only for speed."""
    kind = type(make_harness(AgentSettings(agent=agent)))

    def start(self, job, usual=kind.start):
        start = usual(self, job)
        env = {name: value for name, value in start.env.items() if name not in without}
        return replace(start, env=env)

    return mock.patch.object(kind, "start", start)


async def roll_out(agent, script, task, out, *, sandbox="bwrap", model=None, **settings):
    """One rollout with the network off. Returns it with the model, which kept every request."""
    need(shutil.which("npm"), "npm")
    need(sandbox != "bwrap" or shutil.which("bwrap"), "bubblewrap")
    need(agent not in WITH_PYTHON or shutil.which("micromamba"), "micromamba")
    image = "host" if sandbox == "bwrap" else BASE_IMAGE
    settings = {"image": image, "network": "none", "retries": 0, "timeout": 240} | settings
    async with (
        ScriptedModel(script, **model or {}) as scripted,
        tapdeck.Runner(
            agent=agent, upstream=scripted.url, sandbox=sandbox, out=out, **settings
        ) as runner,
    ):
        scripted.requests.clear()
        scripted.served.clear()
        return await runner.run(task), scripted
