"""Running one command in a sandbox, and killing it.

The worker enters and gives up its rights before it starts the command, so no process that the
sandbox can see was ever privileged. The worker itself stays out of the sandbox's sight.
"""

import contextlib
import os
import select
import signal
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from . import cgroups
from .accounts import look_up
from .status import GONE
from .target import adopt_label, confine, enter, join_groups, myself, open_process
from .worker import CHUNK, Caller, Wrecked, is_the_hosts, wait_for

SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
STOP_PATIENCE = 2
"""Seconds. A process that waits in the kernel, as the parent of a vfork does, may never stop."""
MOST_SCANS = 200
STOPPED_OR_DEAD = (b"T", b"t", b"Z", b"X")


def run(request: dict[str, Any], caller: Caller) -> None:
    """Send who we are, up to `cap` bytes of output, the outcome, and the output's last chunk."""
    me = myself()
    memory_kills = cgroups.kill_counter(request["target"]["cgroups"])
    kills = memory_kills()
    (stdin, feed), (output, stdout) = os.pipe(), os.pipe()
    ended, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    for pipe in (stdin, stdout):
        os.fchmod(pipe, 0o666)  # any user may reopen /dev/stdout
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    try:
        pid = start(request, stdin, stdout)
    except CannotStart as error:
        caller.send({"code": error.code, "out_of_memory": False, "size": 0})
        caller.send(os.fsencode(f"{error}\n")[:CHUNK])
        return
    os.close(stdin)
    os.close(stdout)
    caller.send(me)
    copier = Copier(caller, output, request["cap"])
    copier.follow(feed, request["stdin"].encode("latin-1"), pid, ended)
    code = wait_for(pid)
    copier.catch_up()
    out_of_memory = code != 0 and memory_kills() > kills
    caller.send({"code": code, "out_of_memory": out_of_memory, "size": copier.size})
    caller.send(copier.tail)
    caller.connection.close()
    while os.read(output, CHUNK):  # what was left in the background must not die of SIGPIPE
        pass


class CannotStart(Exception):
    code = 126


class NotFound(CannotStart):
    code = 127


def start(request: dict[str, Any], stdin: int, stdout: int) -> int:
    streams = [(os.POSIX_SPAWN_DUP2, *pair) for pair in ((stdin, 0), (stdout, 1), (stdout, 2))]
    with entered(request) as env:
        return spawn(request["argv"], env, streams)


@contextlib.contextmanager
def entered(request: dict[str, Any]) -> Iterator[dict[str, str]]:
    """Enter the sandbox for good, as the command's user. Start the command inside the block."""
    target = request["target"]
    oom_score = os.open("/proc/self/oom_score_adj", os.O_WRONLY)
    adopt_label(target)
    try:
        join_groups(target)
        enter(target)
    except Wrecked as error:
        raise CannotStart(error) from None
    try:
        uid, gid, groups, home = look_up(request["user"])
        confine(target, uid, gid, groups)
        os.chdir(request["cwd"])
    except (OSError, LookupError, OverflowError, ValueError) as error:
        if is_the_hosts(error):
            raise
        raise CannotStart(f"cannot run as {request['user'] or 'root'}: {error}") from None
    os.write(oom_score, b"500")  # when memory runs out, the command goes first
    try:
        yield {"HOME": home} | request["env"]
    finally:
        with contextlib.suppress(OSError):
            os.write(oom_score, b"0")


def spawn(argv: list[str], env: dict[str, str], streams: Sequence[tuple[Any, ...]]) -> int:
    try:
        os.putenv("PATH", env["PATH"])  # the search uses ours
        return os.posix_spawnp(
            argv[0], argv, env, file_actions=streams, setsid=True, setsigdef=SIGNALS
        )
    except (OSError, ValueError) as error:
        if is_the_hosts(error):
            raise
        kind = NotFound if isinstance(error, FileNotFoundError) else CannotStart
        raise kind(f"{argv[0]}: {getattr(error, 'strerror', error)}") from None


class Copier:
    def __init__(self, caller: Caller, output: int, cap: int) -> None:
        self.caller, self.output, self.cap = caller, output, cap
        self.size, self.tail = 0, b""

    def copy(self) -> bool:
        data = os.read(self.output, CHUNK)
        if data and self.size < self.cap:
            self.caller.send(data[: self.cap - self.size])
        self.size += len(data)
        self.tail = (self.tail + data)[-CHUNK:]
        return bool(data)

    def follow(self, feed: int, stdin: bytes, pid: int, signals: int) -> None:
        """Copy both ways until the process ends."""
        sources, sinks, unsent = [self.output, signals], [feed], memoryview(stdin)
        os.set_blocking(feed, False)
        while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            readable, writable, _ = select.select(sources, sinks, [])
            if signals in readable:
                os.read(signals, CHUNK)
            if self.output in readable and not self.copy():
                sources.remove(self.output)
            if writable:
                try:
                    unsent = unsent[os.write(feed, unsent[:CHUNK]) :]
                except BlockingIOError:
                    continue
                except BrokenPipeError:
                    unsent = unsent[:0]
                if not unsent:
                    os.close(sinks.pop())
        for sink in sinks:
            os.close(sink)

    def catch_up(self) -> None:
        """Copy what is in the pipe, which holds at most 1 MiB, without waiting for more."""
        for _ in range(16):
            if not select.select([self.output], [], [], 0)[0] or not self.copy():
                return


def kill(request: dict[str, Any], caller: Caller) -> None:
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        open_process(request["worker"])
        kill_descendants(request["worker"]["pid"])
    caller.send({})


def kill_descendants(root: int, *, with_root: bool = False) -> None:
    """Stop all of them before killing any, or orphans would slip away.

    A fork that is under way finishes in spite of SIGSTOP. So a scan is the last only if all had
    stopped before it began.
    """
    deadline = time.monotonic() + STOP_PATIENCE
    known: set[int] = set()
    signalled = send([root] if with_root else [], signal.SIGSTOP)
    for _ in range(MOST_SCANS):
        may_be_last = all(map(has_stopped, signalled)) or time.monotonic() > deadline
        if new := [pid for pid in descendants(root) if pid not in known]:
            known.update(new)
            signalled += send(new, signal.SIGSTOP)
        elif may_be_last:
            break
        else:
            time.sleep(0.01)
    # Children go first: the kernel sends SIGCONT to a stopped job whose shell has died.
    send(signalled[::-1], signal.SIGKILL)


def descendants(root: int) -> list[int]:
    """Parents come before their children."""
    children = defaultdict(list)
    for entry in Path("/proc").iterdir():
        if entry.name.isdecimal():
            with contextlib.suppress(*GONE):
                children[int(stat_of(entry)[1])].append(int(entry.name))
    found = children.pop(root, [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def has_stopped(pid: int) -> bool:
    with contextlib.suppress(*GONE):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(*GONE):
                if stat_of(thread)[0] not in STOPPED_OR_DEAD:
                    return False
    return True


def stat_of(folder: Path) -> list[bytes]:
    """The state, the parent, and the later fields of a process or a thread."""
    return (folder / "stat").read_bytes().rpartition(b")")[2].split()


def send(pids: list[int], number: int) -> list[int]:
    """Return those that the signal reached."""
    reached = []
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
            reached.append(pid)
    return reached
