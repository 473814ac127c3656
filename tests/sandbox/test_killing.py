"""How the warden and the guest kill a command: none of its descendants may slip away."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tapdeck.sandbox.warden import command
from tests.sandbox.conftest import eventually, is_running, processes_with
from tests.sandbox.faults import signal_all

FORKS_SLOWLY = """
import mmap, os, threading, time
maps = [mmap.mmap(-1, 4096) for _ in range(30_000)]  # A fork copies each of them.

def fork_for_ever():
    print(flush=True)
    while os.fork():
        pass
    time.sleep(999)

threading.Thread(target=fork_for_ever).start()
"""
RUNS_A_JOB = "set -m; (trap '' HUP; echo; while :; do sleep $0 & sleep 0.02; done) & wait"


@pytest.fixture
def slow_killer(monkeypatch, marker):
    """As on a busy machine, it loses its core before each of its first two kills."""
    delays = [0.3, 0.3]

    def kill(pid, number, kill_at_once=os.kill):
        if number == signal.SIGKILL and delays:
            time.sleep(delays.pop())
        kill_at_once(pid, number)

    monkeypatch.setattr(os, "kill", kill)
    monkeypatch.setattr(command, "STOP_PATIENCE", 60)
    yield
    signal_all(processes_with(marker), signal.SIGKILL)


@pytest.mark.parametrize(
    "argv",
    [
        [sys.executable, "-c", FORKS_SLOWLY],
        ["sh", "-c", '"$@"; true', "-", sys.executable, "-c", FORKS_SLOWLY],
    ],
    ids=["the root", "its child"],
)
async def test_a_fork_that_is_under_way_leaves_no_orphan(slow_killer, marker, argv):
    with subprocess.Popen([*argv, marker], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        time.sleep(0.05)
        command.kill_descendants(process.pid, with_root=True)
    await eventually(lambda: not is_running(marker))


async def test_a_job_is_not_woken_by_the_death_of_its_shell(slow_killer, marker):
    argv = ["bash", "-c", RUNS_A_JOB, marker]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, start_new_session=True) as process:
        process.stdout.readline()
        command.kill_descendants(process.pid, with_root=True)
    await eventually(lambda: not is_running(marker))


async def test_a_process_that_cannot_stop_is_killed_all_the_same(tmp_path, marker, monkeypatch):
    """posix_spawn waits in the kernel for its child, which here waits for a pipe's writer."""
    monkeypatch.setattr(command, "STOP_PATIENCE", 0.1)
    os.mkfifo(tmp_path / "pipe")
    opens = "[(os.POSIX_SPAWN_OPEN, 0, 'pipe', os.O_RDONLY, 0)]"
    spawns = f"import os; os.posix_spawn('/bin/true', ['true'], {{}}, file_actions={opens})"
    with psutil.Popen([sys.executable, "-c", spawns, marker], cwd=tmp_path) as process:
        await eventually(process.children)
        command.kill_descendants(process.pid, with_root=True)
    await eventually(lambda: not is_running(marker))
