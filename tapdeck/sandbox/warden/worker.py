"""Requests are served by forks, since entering a namespace cannot be undone."""

import errno
import gc
import json
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from typing import Any

CHUNK = 64 * 1024
DEEPEST = 64
"""Levels of folders in a copy."""
ENDED = "the sandbox's first process has ended"


class Wrecked(Exception):
    """A failure that a process inside the sandbox could have caused."""


def is_the_hosts(error: BaseException) -> bool:
    """Whether an error in working on a sandbox's files is one that the sandbox cannot cause."""
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def allow_all_descriptors() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 20), most))


class Caller:
    """A worker's end of its channel. `link.py` packs and unpacks messages for the other end."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection

    def send(self, item: dict[str, Any] | bytes) -> None:
        message = b"d" + item if isinstance(item, bytes) else b"j" + json.dumps(item).encode()
        self.connection.send(message)

    def receive_request(self) -> dict[str, Any] | None:
        """A line of JSON, which may be too long for one message. None if the caller has gone."""
        line = bytearray()
        while message := self.connection.recv(CHUNK):
            line += message
            if line.endswith(b"\n"):
                return dict(json.loads(line.decode()))
        return None

    def __iter__(self) -> Iterator[dict[str, Any] | bytes]:
        while message := self.connection.recv(2 * CHUNK):
            yield message[1:] if message.startswith(b"d") else json.loads(message[1:].decode())

    def wait(self) -> None:
        """Return when the caller has finished, or died."""
        try:
            for _ in self:
                pass
        except ConnectionError:
            pass


def fork(work: Callable[[], int | None], keep: tuple[int, ...] = ()) -> int:
    """Run `work` in a child that has only the descriptors in `keep`, and return its pid."""
    if pid := os.fork():
        return pid
    code: int | None = 126
    try:
        gc.disable()  # a collected socket would close a descriptor that has been reused
        allow_all_descriptors()  # or a lowered limit would hide some from the loop below
        start = 3
        for descriptor in [*sorted(keep), os.sysconf("SC_OPEN_MAX")]:
            if start < descriptor:
                os.closerange(start, descriptor)
            start = descriptor + 1
        code = work()
    except BaseException as error:
        os.write(2, f"{error}\n".encode(errors="replace"))
    finally:
        os._exit(code or 0)


def wait_for(pid: int) -> int:
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return code if code >= 0 else 128 - code


def start_worker(operation: Callable[[Caller], None]) -> socket.socket:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)

    def work() -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        sys.meta_path.clear()  # a late import would load the sandbox's files, with our privileges
        caller = Caller(theirs)
        try:
            operation(caller)
        except ConnectionError:
            pass
        except Exception as error:
            caller.send({"error": str(error)[:2000], "wrecked": isinstance(error, Wrecked)})
            theirs.shutdown(socket.SHUT_WR)
            caller.wait()  # to close with messages unread would discard the one just sent
        theirs.close()  # sooner than our exit would

    with theirs:
        try:
            fork(work, keep=(theirs.fileno(),))
        except OSError:
            ours.close()
            raise
    return ours
