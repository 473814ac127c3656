"""Running one command on a terminal of the sandbox's own, for a person to type into."""

import contextlib
import fcntl
import os
import select
import signal
import termios
from typing import Any

from .command import CannotStart, entered, spawn
from .worker import CHUNK, Caller, Wrecked, wait_for

TIOCGPTN = 0x80045430
TIOCSPTLCK = 0x40045431


def run(request: dict[str, Any], caller: Caller) -> None:
    """Carry keys and sizes in, and output out, until the command ends. Then send its status."""
    ended, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    try:
        with entered(request) as env:
            terminal = os.open("/dev/ptmx", os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
            termios.tcsetwinsize(terminal, request["size"])
            # A session's leader gets its controlling terminal by opening it.
            streams = [
                (os.POSIX_SPAWN_OPEN, 0, unlock(terminal), os.O_RDWR, 0),
                (os.POSIX_SPAWN_DUP2, 0, 1),
                (os.POSIX_SPAWN_DUP2, 0, 2),
            ]
            pid = spawn(request["argv"], env, streams)
    except (CannotStart, OSError, termios.error) as error:
        raise Wrecked(f"cannot open a terminal: {error}") from None
    if carry(terminal, caller, pid, ended):
        caller.send({"code": wait_for(pid)})


def unlock(terminal: int) -> str:
    """The path of the terminal's other end. Python has these two calls only from 3.13."""
    fcntl.ioctl(terminal, TIOCSPTLCK, bytes(4))
    number = int.from_bytes(fcntl.ioctl(terminal, TIOCGPTN, bytes(4)), "little")
    return f"/dev/pts/{number}"


def carry(terminal: int, caller: Caller, pid: int, signals: int) -> bool:
    """False if the caller left first. Closing the terminal then hangs the command up."""
    keys = b""
    sources = [terminal, signals]
    while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        has_room = len(keys) < CHUNK
        readable, writable, _ = select.select(
            sources + [caller.connection.fileno()] * has_room, [terminal] * bool(keys), []
        )
        if signals in readable:
            os.read(signals, CHUNK)
        if terminal in readable and not copy_output(terminal, caller):
            sources.remove(terminal)
        if writable:
            with contextlib.suppress(BlockingIOError):
                keys = keys[os.write(terminal, keys) :]
        if caller.connection.fileno() in readable:
            item = next(iter(caller), None)
            if item is None:
                return False
            if isinstance(item, bytes):
                keys += item
            else:
                termios.tcsetwinsize(terminal, item["size"])
    for _ in range(64):  # What is left in the background may print for ever.
        if not select.select([terminal], [], [], 0)[0] or not copy_output(terminal, caller):
            break
    return True


def copy_output(terminal: int, caller: Caller) -> bool:
    """False once no process has the other end open."""
    try:
        data = os.read(terminal, CHUNK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    caller.send(data)
    return True
