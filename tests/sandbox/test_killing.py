"""How the warden and the guest kill a command: none of its descendants may slip away."""

import os
import signal
import subprocess
import sys
import time
from unittest import mock

import psutil
import pytest

from tapdeck.sandbox.warden import command
from tests.sandbox.conftest import eventually, is_running, processes_with
from tests.sandbox.faults import signal_all

FORKS_SLOWLY = """
import mmap, os, threading, time
maps = [mmap.mmap(-1, 4096) for _ in range(30_000)]  # A fork copies each of them.

def fork():
    print(flush=True)
    for _ in range(50):
        if not os.fork():
            break
    time.sleep(999)

threading.Thread(target=fork).start()
"""
RUNS_A_JOB = "set -m; (trap '' HUP; echo; while :; do sleep $0 & sleep 0.02; done) & wait"
CANNOT_STOP = """
import os
print(flush=True)
os.posix_spawn("/bin/true", ["true"], {}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, "pipe", 0, 0)])
"""
"""posix_spawn waits in the kernel for its child, which waits for a writer to the pipe."""


@pytest.fixture
def start(marker, tmp_path):
    """Start a program with the marker as its last argument, and wait for its first line."""
    started = []

    def start(*argv):
        options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "start_new_session": True}
        started.append(process := psutil.Popen([*argv, marker], **options))
        process.stdout.readline()
        return process

    yield start
    signal_all(processes_with(marker), signal.SIGKILL)
    for process in started:
        process.stdout.close()
        process.wait(60)


@pytest.fixture
def slow_killer(monkeypatch):
    """As on a busy machine, it loses its core before each of its first two kills."""
    delays = [0.3, 0.3]

    def kill(pid, number, kill_at_once=os.kill):
        if number == signal.SIGKILL and delays:
            time.sleep(delays.pop())
        kill_at_once(pid, number)

    monkeypatch.setattr(os, "kill", kill)
    monkeypatch.setattr(command, "STOP_PATIENCE", 60)
    monkeypatch.setattr(command, "MOST_SCANS", 6000)


@pytest.mark.parametrize("shell", [[], ["sh", "-c", '"$@"; true', "-"]], ids=["root", "child"])
async def test_a_fork_that_is_under_way_leaves_no_orphan(start, slow_killer, marker, shell):
    process = start(*shell, sys.executable, "-c", FORKS_SLOWLY)
    time.sleep(0.05)
    command.kill_descendants(process.pid, with_root=True)
    await eventually(lambda: not is_running(marker))


async def test_a_job_is_not_woken_by_the_death_of_its_shell(start, slow_killer, marker):
    process = start("bash", "-c", RUNS_A_JOB)
    command.kill_descendants(process.pid, with_root=True)
    await eventually(lambda: not is_running(marker))


async def test_a_root_that_cannot_stop_gains_its_child_no_time(start, marker, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    process = start(sys.executable, "-c", CANNOT_STOP)
    await eventually(process.children)
    [child] = process.children()
    calls = mock.Mock()
    with (
        mock.patch("os.kill", wraps=os.kill) as kill,
        mock.patch("time.sleep", wraps=time.sleep) as sleep,
    ):
        calls.attach_mock(kill, "kill")
        calls.attach_mock(sleep, "sleep")
        command.kill_descendants(process.pid, with_root=True)
    stops = [mock.call.kill(pid, signal.SIGSTOP) for pid in (process.pid, child.pid)]
    assert calls.mock_calls[:2] == stops  # No wait comes before these.
    await eventually(lambda: not is_running(marker))
