"""Our end of the link to a warden: its requests, running commands, and copies of files."""

import asyncio
import contextlib
import dataclasses
import errno
import itertools
import os
import stat
import sys
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tapdeck.concurrency import cancel_all, uninterrupted, wait_awake
from tapdeck.rollout.failure import Fault
from tapdeck.sandbox.base import Exit, Links, Wrecked
from tapdeck.sandbox.warden.link import Channel, Link, pack, unpack
from tapdeck.sandbox.warden.worker import CHUNK, DEEPEST
from tapdeck.types import Json

SOURCE = Path(__file__).with_name("warden")
Handler = Callable[[Channel], Awaitable[None]]


def warden_arguments(parent: Path | str) -> list[str]:
    """What makes a Python run the warden, whose package is in the folder `parent`."""
    code = "import sys; sys.path.append(sys.argv[1]); import warden.main; warden.main.main()"
    return ["-I", "-S", "-B", "-X", "utf8", "-c", code, str(parent)]


@dataclasses.dataclass
class _Held:
    channel: Channel
    checking: asyncio.Lock = dataclasses.field(default_factory=asyncio.Lock)


class Warden:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._link = Link(writer, self._answer, 0)
        self._doors: dict[int, Handler] = {}
        self._held: dict[int, _Held] = {}
        self._check_numbers = itertools.count()
        self.delays: Counter[int] = Counter()
        """Seconds for which the host has kept each sandbox waiting, by its first process."""
        self._ready: asyncio.Future[None] = asyncio.Future()
        self._serving = asyncio.create_task(self._link.serve(reader))

    @property
    def alive(self) -> bool:
        return not self._serving.done()

    async def started(self) -> bool:
        await wait_awake([self._ready, self._serving], 60)
        return self._ready.done()

    async def close(self) -> None:
        self._link.writer.close()
        tasks = [self._serving, *self._link.tasks]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    def start(self, operation: str, **request: Any) -> Channel:
        """Its worker ends when the channel is closed."""
        return self._link.open({"operation": operation, **request})

    def open(self, operation: str, **request: Any) -> contextlib.closing[Channel]:
        return contextlib.closing(self.start(operation, **request))

    async def ask(self, operation: str, **request: Any) -> Json:
        async with self.hold(operation, **request) as answer:
            return answer

    @contextlib.asynccontextmanager
    async def hold(
        self, operation: str, door: Handler | None = None, **request: Any
    ) -> AsyncIterator[Json]:
        """Keep something that the warden makes. Leaving the block waits until it is undone."""
        with self.open(operation, **request) as channel:
            if door:
                self._doors[channel.number] = door
            self._held[channel.number] = _Held(channel)
            try:
                yield await receive_json(channel) | {"held_as": channel.number}
            finally:
                del self._held[channel.number]
                self._doors.pop(channel.number, None)
                await uninterrupted(stop_worker(channel))

    def is_holding(self, thing: Json) -> bool:
        held = self._held.get(thing["held_as"])
        return bool(held and not held.channel.closed.is_set())

    async def check(self, thing: Json) -> Json:
        """Ask the worker that holds a sandbox or a view how it is."""
        if not self.is_holding(thing):
            raise lost()
        held = self._held[thing["held_as"]]
        async with held.checking:
            number = next(self._check_numbers)
            with contextlib.suppress(BrokenPipeError):  # The missing answer says so.
                await held.channel.send(pack({"check": number}))
            while True:
                answer = await receive_json(held.channel)
                if answer["check"] == number:  # Any other is for a check that was cancelled.
                    return answer

    async def _answer(self, request: Json, channel: Channel) -> None:
        if "ready" in request:
            self._ready.set_result(None)
        elif "delayed" in request:
            self.delays[request["delayed"]] += 1
        elif handler := self._doors.get(request["door"]):
            await handler(channel)


class FileWorker:
    """Keeps the worker that last copied a sandbox's files, since entering costs more than most
    copies do. A copy that overlaps another, or follows a failed one, gets a new worker."""

    def __init__(self, warden: Warden, target: Json) -> None:
        self._warden = warden
        self._target = target
        self._idle: Channel | None = None
        self._is_closed = False

    @contextlib.asynccontextmanager
    async def open(self, operation: str, **request: Any) -> AsyncIterator[Channel]:
        """The block must read the whole answer, or raise."""
        channel = self._idle
        self._idle = None
        if channel is None or channel.closed.is_set():
            channel = self._warden.start("files", target=self._target)
        with contextlib.ExitStack() as stack:
            stack.callback(channel.close)
            with contextlib.suppress(BrokenPipeError):  # The missing answer says so.
                await channel.send(pack({"operation": operation, **request}))
            yield channel
            if self._idle is None and not self._is_closed:
                self._idle = channel
                stack.pop_all()

    def close(self) -> None:
        self._is_closed = True
        if self._idle:
            self._idle.close()


async def stop_worker(channel: Channel) -> None:
    """Tell a worker to stop, and wait for it, though not for a process stuck in the kernel."""
    channel.finish()

    async def drain() -> None:
        while await channel.receive():
            pass

    await within_grace(drain())


async def within_grace(work: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(work)
    try:
        if await wait_awake([task], GRACE):
            task.result()
    finally:
        await cancel_all([task])


def lost() -> Fault:
    message = "The process that works the sandboxes, or one of its workers, was ended from outside."
    return Fault("sandbox", "engine_lost", message)


async def receive(channel: Channel) -> Json | bytes:
    if not (message := await channel.receive()):
        raise lost()
    item = unpack(message)
    if isinstance(item, dict) and "error" in item:
        if item["wrecked"]:
            raise Wrecked(item["error"])
        raise Fault("sandbox", "engine_error", f"The sandbox failed: {item['error']}")
    return item


async def receive_json(channel: Channel) -> Json:
    item = await receive(channel)
    assert isinstance(item, dict)
    return item


GRACE = 30
"""Seconds for a killed process to go. One that is stuck in the kernel is given up on."""


async def wait_for_exit(
    warden: Warden,
    channel: Channel,
    log: BinaryIO | None,
    timeout: float | None,
    fault: asyncio.Future[Fault],
) -> Exit:
    """Raises `fault` as soon as there is one. The command then ends with its sandbox."""
    first = asyncio.create_task(receive_json(channel))
    reading = asyncio.create_task(read_to_exit(channel, first, log))

    async def kill() -> None:
        with contextlib.suppress(Fault):  # Reading meets it too, or the next check does.
            worker = await first
            if "pid" in worker:
                await warden.ask("kill", worker=worker)
        await asyncio.wait([reading])

    try:
        outcomes: list[asyncio.Future[Any]] = [reading, fault]
        ended = await wait_awake(outcomes, timeout)
    finally:
        try:
            if not reading.done() and not fault.done():
                await uninterrupted(within_grace(kill()))
        finally:
            await cancel_all([first, reading])
    if fault.done():
        raise fault.result()
    outcome = Exit(137) if reading.cancelled() else reading.result()
    return dataclasses.replace(outcome, timed_out=not ended)


async def read_to_exit(
    channel: Channel, first: Awaitable[Json | bytes], log: BinaryIO | None, cap: int = sys.maxsize
) -> Exit:
    logged = 0
    item: Json | bytes = await first
    while isinstance(item, bytes) or "code" not in item:
        if log and isinstance(item, bytes):
            logged += log.write(item[: cap - logged])
        item = await receive(channel)
    tail = await receive(channel)
    assert isinstance(tail, bytes)
    if log and not item["size"]:
        log.write(tail)  # why it could not start
    elif log and (unlogged := item["size"] - logged):
        kept = tail[-unlogged:]
        log.write(f"\n[{unlogged - len(kept):,} bytes of output left out]\n".encode() + kept)
    return Exit(item["code"], tail.decode(errors="replace"), out_of_memory=item["out_of_memory"])


MOST_BYTES = 1 << 30
MOST_ENTRIES = 100_000
MOST_LINK_CHARACTERS = 16 << 20
LONGEST_PATH = 2048
"""Bytes. Half the system's limit, so that a run's files can be moved to a deeper folder."""
HOST_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.EIO, errno.EROFS)


def entries_of(path: Path, name: str = "") -> Iterator[Json | bytes]:
    """Links below the top stay links, so that a task cannot name a host's file with one."""
    mode = path.stat(follow_symlinks=not name).st_mode
    # Whatever the host's umask was, the sandbox's users can read what root put there.
    permissions = mode & 0o777 | (0o555 if mode & 0o100 else 0o444)
    if stat.S_ISLNK(mode):
        yield {"kind": "link", "name": name, "to": os.fspath(path.readlink())}
    elif stat.S_ISDIR(mode):
        yield {"kind": "folder", "name": name, "mode": permissions}
        for child in sorted(path.iterdir()):
            yield from entries_of(child, f"{name}/{child.name}".lstrip("/"))
    elif stat.S_ISREG(mode):
        yield {"kind": "file", "name": name, "mode": permissions}
        with path.open("rb") as file:
            while data := file.read(CHUNK):
                yield data


async def upload(channel: Channel, source: Path, links: Links) -> None:
    more = ({"kind": "link", "name": name, "to": to} for name, to in links.items())
    try:
        for item in itertools.chain(entries_of(source), more, [{"kind": "end"}]):
            await channel.send(pack(item))
    except BrokenPipeError:
        pass  # the answer says why
    except OSError as error:
        raise Fault("sandbox", "copy_failed", f"Cannot read {source}: {error}") from None
    await receive_json(channel)


async def download(channel: Channel, target: Path, links: Links | None = None) -> bool:
    """Whether anything arrived. No link is made on the host, but `links` gets a note of each."""
    size = 0
    link_characters = 0
    count = 0
    with contextlib.ExitStack() as files:
        file = None
        while True:
            item = await receive(channel)
            if isinstance(item, dict) and item["kind"] == "end":
                return count > 0
            if isinstance(item, dict) and item["kind"] == "link":
                if links is not None:
                    check_name(item)
                    name = "/".join(item["parts"])
                    links[name] = os.fspath(item["to"])
                    link_characters += len(name) + len(item["to"])
                    if link_characters > MOST_LINK_CHARACTERS or len(links) > MOST_ENTRIES:
                        raise Wrecked("a copy has too many links")
                continue
            if isinstance(item, bytes):
                size += len(item)
            else:
                count += 1
            if size > MOST_BYTES or count > MOST_ENTRIES:
                raise Wrecked(f"a copy may have {MOST_BYTES:,} bytes and {MOST_ENTRIES:,} files")
            try:
                if isinstance(item, dict):
                    files.close()
                    if path := prepare_path(target, item):
                        file = files.enter_context(path.open("xb"))
                        path.chmod(0o755 if item["runs"] else 0o644)
                elif file:
                    file.write(item)
            except OSError as error:
                if error.errno in HOST_ERRORS:  # `Wrecked` would turn a full disk into a zero.
                    raise
                # The sandbox chose the names and sizes, so this may well be its doing.
                raise Wrecked(f"cannot store a copy in {target}: {error.strerror}") from None


def check_name(entry: Json) -> None:
    if len(entry["parts"]) > DEEPEST:
        raise Wrecked(f"folders are nested more than {DEEPEST} deep")
    if any(part in ("", ".", "..") or "/" in part for part in entry["parts"]):
        raise Wrecked(f"a copy has the impossible name {entry['parts']}")


def prepare_path(target: Path, entry: Json) -> Path | None:
    """Make a folder, or return the free path for a file. Parents always come first."""
    check_name(entry)
    if len(os.fsencode("/".join(entry["parts"]))) > LONGEST_PATH:
        raise Wrecked(f"a path in a copy may have {LONGEST_PATH:,} bytes")
    path = target.joinpath(*entry["parts"])
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_file() or (path.is_symlink() and entry["parts"]):
        path.unlink()
    if entry["kind"] == "file":
        return path
    path.mkdir(exist_ok=True)
    return None
