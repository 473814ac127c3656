"""The command under a terminal that stops reading, a stopped process and a removed folder."""

import asyncio
import os
import pty
import shutil
import signal
import subprocess
import sys
import termios

import psutil
import pytest

from tapdeck import load_run
from tapdeck.models.scripted import ScriptedModel
from tests.cli.command import finish, start, tapdeck
from tests.interception.clients import until
from tests.runner.kit import CHECK, OFFLINE, TINY_AGENT, by_turn, shell, where, write_task
from tests.sandbox.faults import signal_all


def arguments(tmp_path, model, *more, **task):
    where("bwrap")
    flags = ["--image=host", "--agent=command", f"--agent-command={TINY_AGENT}", "--retries=0"]
    flags += [f"--upstream={model.url}", f"--out={tmp_path / 'run'}", *more]
    return ["run", str(write_task(tmp_path / "task", **task)), *flags]


def verdicts(tmp_path):
    has_run = (tmp_path / "run/run.json").exists()
    rollouts = load_run(tmp_path / "run").rollouts if has_run else []
    return [(each.status, each.stop, each.reward) for each in rollouts]


@pytest.fixture
def on_a_terminal():
    """Starts the command on a terminal of its own, whose output Ctrl-S has stopped."""
    ours, theirs = pty.openpty()
    screen = os.fdopen(ours, "rb", buffering=0)
    started = []

    def run(words):
        termios.tcflow(theirs, termios.TCOOFF)
        command = ["setsid", "--ctty", sys.executable, "-m", "tapdeck", *words]
        started.append(subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs))
        return started[0], screen

    yield run
    for process in started:
        process.kill()
        process.wait()
    screen.close()
    os.close(theirs)


async def test_rollouts_go_on_while_the_terminal_does_not_read(tmp_path, on_a_terminal):
    async with ScriptedModel(by_turn(shell("touch done"), "Done.")) as model:
        on_a_terminal(arguments(tmp_path, model, "--samples=3", "--concurrency=1"))
        await until(lambda: len(verdicts(tmp_path)) == 3)
    assert verdicts(tmp_path) == [("scored", "completed", 1)] * 3


async def test_closing_the_terminal_stops_the_run(tmp_path, on_a_terminal):
    async with ScriptedModel([shell("sleep 999")]) as model:
        process, screen = on_a_terminal(arguments(tmp_path, model))
        await until(lambda: model.served)
        screen.close()
        await until(lambda: process.poll() is not None)
    assert verdicts(tmp_path) == [("cancelled", None, None)]


@pytest.mark.parametrize("with_sandboxes", [False, True])
@pytest.mark.parametrize("phase", ["agent", "tests"])
@pytest.mark.slow
async def test_a_stopped_tapdeck_charges_no_one(tmp_path, phase, with_sandboxes):
    def family():
        return [parent, *parent.children(recursive=True)]

    def is_asleep():
        try:
            return any(each.cmdline() == ["sleep", "1.01"] for each in family())
        except psutil.Error:
            return False

    naps = {phase: "sleep 1.01; sleep 0.5;"}
    script = by_turn(shell(f"{naps.get('agent', '')} touch done"), "Done.")
    files = {"tests/test.sh": CHECK.format(f"{naps.get('tests', '')} [ -e done ]")}
    toml = OFFLINE + "[verifier]\ntimeout_sec = 6\n"
    async with ScriptedModel(script) as model:
        process = await start(*arguments(tmp_path, model, "--timeout=6", toml=toml, files=files))
        parent = psutil.Process(process.pid)
        await until(is_asleep)
        stopped = family() if with_sandboxes else [parent]
        for number, seconds in ((signal.SIGSTOP, 7), (signal.SIGCONT, 0)):
            signal_all(stopped, number)
            await asyncio.sleep(seconds)
        await finish(process)
    assert verdicts(tmp_path) == [("scored", "completed", 1)]


@pytest.mark.parametrize("removed", ["", "results.jsonl", "run.json", "rollouts/*/tape.jsonl"])
@pytest.mark.slow
async def test_a_removed_run_stops_and_says_so(tmp_path, removed):
    def script(body):
        if len(model.requests) == 2:
            if removed:
                next((tmp_path / "run").glob(removed)).unlink()
            else:
                shutil.rmtree(tmp_path / "run")
        return by_turn(shell("touch done"), "Done.")(body)

    async with ScriptedModel(script) as model:
        ended = await tapdeck(*arguments(tmp_path, model, "--samples=20", "--concurrency=1"))
    assert ended.code == 1
    assert "was removed or moved during the run" in ended.err
    assert "reward" not in ended.err
    assert len(model.requests) < 6


@pytest.mark.parametrize("value", ["eighty", "70000"])
async def test_a_bad_variable_is_named(value):
    ended = await tapdeck("serve", "--upstream=http://127.0.0.1:1", env={"TAPDECK_PORT": value})
    assert ended.code == 2
    assert "TAPDECK_PORT" in ended.err


async def test_the_port_variable_of_a_kubernetes_service_is_ignored():
    ended = await tapdeck("serve", env={"TAPDECK_PORT": "tcp://10.0.0.1:8800"})
    assert "Ignoring TAPDECK_PORT" in ended.err
    assert "Name the model's server" in ended.err
