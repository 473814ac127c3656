"""Running commands. It happens in the guest's own process, so there is no worker to kill."""

import asyncio
import contextlib
import os
import signal
from pathlib import Path
from typing import Any

from tapdeck.sandbox.guest.inside.guard import SIGNALS
from tapdeck.sandbox.warden import cgroups, linux
from tapdeck.sandbox.warden.accounts import look_up
from tapdeck.sandbox.warden.command import kill_descendants
from tapdeck.sandbox.warden.link import Channel, pack
from tapdeck.sandbox.warden.target import become
from tapdeck.sandbox.warden.worker import CHUNK, fork

CAP_SETUID = 7


def can_change_user() -> bool:
    with contextlib.suppress(FileNotFoundError):
        if Path("/proc/self/uid_map").read_text().split()[2:] == ["1"]:
            return False
    return bool(linux.held_capabilities() >> CAP_SETUID & 1)


def is_us(user: str) -> bool:
    with contextlib.suppress(LookupError):
        uid, gid, _, _ = look_up(user)
        return uid == os.getuid() and (":" not in user or gid == os.getgid())
    return False


class Commands:
    def __init__(self, variables: dict[str, str]) -> None:
        self._variables = variables
        if variables.get("HOME") == look_up(str(os.getuid()))[3]:
            del variables["HOME"]  # The platform set it for the guest's user.
        self._can_change_user = can_change_user()
        self._exits: dict[int, asyncio.Future[int]] = {}
        self._pids: dict[int, int] = {}
        """Of the running commands, by channel."""
        self._memory_kills = cgroups.kill_counter([*map(str, cgroups.groups_of("self").values())])

    def describe(self, users: list[str]) -> dict[str, Any]:
        refused = [user for user in users if not self._can_change_user and not is_us(user)]
        return {
            "variables": self._variables,
            "workdir": os.fspath(Path.cwd()),
            "architecture": os.uname().machine,
            "hostname": os.uname().nodename,
            "uid": os.getuid(),
            "refused_users": refused,
        }

    def pids(self, channels: list[int]) -> list[int]:
        return [self._pids[number] for number in channels if number in self._pids]

    def reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                code = os.waitstatus_to_exitcode(status)
                if pid in self._exits:
                    self._exits.pop(pid).set_result(code if code >= 0 else 128 - code)

    async def run(self, request: dict[str, Any], channel: Channel) -> None:
        """Take the input. Send up to `cap` bytes of output, the outcome, and the output's end.
        The command is killed when the caller finishes."""
        stdin = bytearray()
        while len(stdin) < request["stdin_size"]:
            if not (data := await channel.receive()):
                return
            stdin += data
        kills = self._memory_kills()
        pid, feed, source = self._start(request)
        ended = self._exits[pid] = asyncio.get_running_loop().create_future()
        self._pids[channel.number] = pid
        output = Output(source, channel, request["cap"])
        helpers = [asyncio.create_task(kill_when_asked(channel, pid, ended))]
        helpers.append(asyncio.create_task(write_all(feed, memoryview(stdin))))
        try:
            await output.copy_until(ended)
        finally:
            del self._pids[channel.number]
            for task in helpers:
                task.cancel()
            await asyncio.wait(helpers)
            kill(pid, ended)
            output.discard_the_rest()
        out_of_memory = ended.result() != 0 and self._memory_kills() > kills
        outcome = {"code": ended.result(), "out_of_memory": out_of_memory, "size": output.size}
        await channel.send(pack(outcome))
        await channel.send(pack(output.tail))

    def _start(self, request: dict[str, Any]) -> tuple[int, int, int]:
        """The process, and our ends of its input and its output."""
        stdin, feed = os.pipe()
        source, stdout = os.pipe()
        try:
            for pipe in (stdin, stdout):
                os.fchmod(pipe, 0o666)  # Any user may reopen /dev/stdout.
            pid = fork(lambda: self._become(request, stdin, stdout), keep=(stdin, stdout))
        except OSError:
            os.close(feed)
            os.close(source)
            raise
        finally:
            os.close(stdin)
            os.close(stdout)
        os.set_blocking(feed, False)
        os.set_blocking(source, False)
        return pid, feed, source

    def _become(self, request: dict[str, Any], stdin: int, stdout: int) -> int:
        """In the child. `fork` prints an exception, and exits with 126."""
        for source, standard in ((stdin, 0), (stdout, 1), (stdout, 2)):
            os.dup2(source, standard)
        os.setsid()
        for number in SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        with contextlib.suppress(OSError):  # When memory runs out, the command goes first.
            Path("/proc/self/oom_score_adj").write_text("500")
        user = request["user"]
        # tapdeck asks for "0" where it wants all the rights that there are.
        if not user or (not self._can_change_user and (user == "0" or is_us(user))):
            home = look_up(str(os.getuid()))[3]
        else:
            uid, gid, groups, home = look_up(user)
            become(uid, gid, groups)
        os.chdir(request["cwd"])
        argv = request["argv"]
        try:
            os.execvpe(argv[0], argv, {"HOME": home} | request["env"])
        except FileNotFoundError as error:
            os.write(2, os.fsencode(f"{argv[0]}: {error.strerror}\n"))
            return 127


def kill(pid: int, ended: asyncio.Future[int]) -> None:
    if not ended.done():  # Once it has been reaped, the pid may be another's.
        kill_descendants(pid, with_root=True)


async def kill_when_asked(channel: Channel, pid: int, ended: asyncio.Future[int]) -> None:
    await channel.receive()
    kill(pid, ended)


async def write_all(feed: int, unsent: memoryview) -> None:
    loop = asyncio.get_running_loop()
    has_room = asyncio.Event()
    loop.add_writer(feed, has_room.set)
    try:
        with contextlib.suppress(BrokenPipeError):
            while unsent:
                await has_room.wait()
                has_room.clear()
                with contextlib.suppress(BlockingIOError):
                    unsent = unsent[os.write(feed, unsent[:CHUNK]) :]
    finally:
        loop.remove_writer(feed)
        os.close(feed)


class Output:
    def __init__(self, source: int, channel: Channel, cap: int) -> None:
        self._source = source
        self._channel = channel
        self._cap = cap
        self._loop = asyncio.get_running_loop()
        self._is_open = True
        self.size = 0
        self.tail = b""

    async def copy_until(self, ended: asyncio.Future[int]) -> None:
        wake = asyncio.Event()
        ended.add_done_callback(lambda _: wake.set())
        while self._is_open and not ended.done():
            self._loop.add_reader(self._source, wake.set)
            await wake.wait()
            wake.clear()
            self._loop.remove_reader(self._source)
            await self._copy()
        await asyncio.wait([ended])
        for _ in range(16):  # A pipe holds at most 1 MiB.
            if not await self._copy():
                break

    def discard_the_rest(self) -> None:
        """What was left in the background must not die of SIGPIPE."""

        def discard() -> None:
            self._read()
            if not self._is_open:
                self._loop.remove_reader(self._source)
                os.close(self._source)

        self._loop.add_reader(self._source, discard)

    async def _copy(self) -> bool:
        data = self._read()
        if data and self.size < self._cap:
            await self._channel.send(pack(data[: self._cap - self.size]))
        self.size += len(data)
        self.tail = (self.tail + data)[-CHUNK:]
        return bool(data)

    def _read(self) -> bytes:
        try:
            data = os.read(self._source, CHUNK)
        except BlockingIOError:
            return b""
        self._is_open = bool(data)
        return data
