"""Many channels of messages over one byte stream. Both ends of the stream use this module."""

import asyncio
import contextlib
import itertools
import json
import socket
import struct
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Protocol

from .worker import CHUNK

WINDOW = 16
"""Messages that may be unread on one channel, so that a slow reader holds up only its sender."""
ACKNOWLEDGED = WINDOW // 2
"""One READ stands for so many messages. Most channels end before they need any."""
CONNECTIONS = 128
"""How many a sandbox may have open through one door. More wait their turn."""
RETRIES_A_SECOND = 10
MANY_CONNECTIONS = 32
"""A sandbox that holds as many through its door may itself be why descriptors have run out."""

HEADER = struct.Struct("!QBI")
OPEN, MESSAGE, READ, CLOSE = range(4)


class Channel:
    """An empty message says that its sender has no more to say."""

    def __init__(self, link: "Link", number: int) -> None:
        self.link, self.number = link, number
        self.inbox: asyncio.Queue[bytes] = asyncio.Queue()
        self.window = asyncio.Semaphore(WINDOW)
        self.closed = asyncio.Event()
        self.received = 0
        link.channels[number] = self

    async def send(self, message: bytes) -> None:
        await self.window.acquire()
        if self.closed.is_set():
            self.window.release()
            raise BrokenPipeError("the channel is closed")
        self.link.write(self.number, MESSAGE, message)

    def finish(self) -> None:
        self.link.write(self.number, MESSAGE)

    async def receive(self) -> bytes:
        if self.closed.is_set() and self.inbox.empty():
            return b""
        if message := await self.inbox.get():
            self.received += 1
            if self.received % ACKNOWLEDGED == 0:
                self.link.write(self.number, READ)
        return message

    def close(self) -> None:
        if self.link.channels.pop(self.number, None):
            self.link.write(self.number, CLOSE)
            self.closed.set()
            self.inbox.put_nowait(b"")
            self.window.release()

    async def forward(self, worker: socket.socket) -> None:
        """Carry messages both ways, until the worker has no more."""
        loop = asyncio.get_running_loop()

        async def to_worker() -> None:
            with contextlib.suppress(OSError):
                while message := await self.receive():
                    await loop.sock_sendall(worker, message)
                worker.shutdown(socket.SHUT_WR)

        worker.setblocking(False)
        forwarding = asyncio.create_task(to_worker())
        try:
            while message := await loop.sock_recv(worker, 2 * CHUNK):
                await self.send(message)
        finally:
            forwarding.cancel()
            await asyncio.wait([forwarding])

    async def splice(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Join this channel to a socket, until both directions end or either side breaks."""

        async def outward() -> None:
            try:
                while data := await reader.read(CHUNK):
                    await self.send(data)
                self.finish()
            except OSError:
                self.close()

        sending = asyncio.create_task(outward())
        closed = asyncio.create_task(self.closed.wait())
        try:
            with contextlib.suppress(OSError, RuntimeError):  # uvloop's word for a closed socket
                while data := await self.receive():
                    writer.write(data)
                    await writer.drain()
                writer.write_eof()
                await asyncio.wait([sending, closed], return_when=asyncio.FIRST_COMPLETED)
        finally:
            sending.cancel()
            closed.cancel()
            writer.close()


class Writer(Protocol):
    def write(self, data: bytes) -> None: ...

    def is_closing(self) -> bool: ...

    def close(self) -> None: ...


class Link:
    def __init__(
        self,
        writer: Writer,
        answer: Callable[[dict[str, Any], Channel], Awaitable[None]],
        first_number: int,
    ) -> None:
        """One end numbers its channels from 0, and the other from 1."""
        self.writer, self.answer = writer, answer
        self.numbers = itertools.count(first_number, 2)
        self.channels: dict[int, Channel] = {}
        self.tasks: set[asyncio.Task[None]] = set()

    def open(self, request: dict[str, Any]) -> Channel:
        channel = Channel(self, next(self.numbers))
        self.write(channel.number, OPEN, json.dumps(request).encode())
        if self.writer.is_closing():
            channel.close()
        return channel

    def write(self, number: int, kind: int, body: bytes = b"") -> None:
        if not self.writer.is_closing():
            self.writer.write(HEADER.pack(number, kind, len(body)) + body)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    async def serve(self, reader: asyncio.StreamReader) -> None:
        """Deliver messages until the stream ends, then close every channel."""
        try:
            with contextlib.suppress(asyncio.IncompleteReadError, OSError):
                while True:
                    number, kind, size = HEADER.unpack(await reader.readexactly(HEADER.size))
                    self._deliver(number, kind, await reader.readexactly(size))
        finally:
            self.close()

    def close(self) -> None:
        self.writer.close()
        for channel in list(self.channels.values()):
            channel.close()

    def deliver(self, frame: bytes) -> None:
        """In place of `serve`, where each of the other end's writes arrives whole."""
        number, kind, _ = HEADER.unpack_from(frame)
        self._deliver(number, kind, frame[HEADER.size :])

    def _deliver(self, number: int, kind: int, body: bytes) -> None:
        if kind == OPEN:
            self.spawn(self._answer(json.loads(body), Channel(self, number)))
        elif channel := self.channels.get(number):
            if kind == MESSAGE:
                channel.inbox.put_nowait(body)
            elif kind == READ:
                for _ in range(ACKNOWLEDGED):
                    channel.window.release()
            else:
                channel.close()

    async def _answer(self, request: dict[str, Any], channel: Channel) -> None:
        try:
            with contextlib.suppress(ConnectionError):
                await self.answer(request, channel)
        finally:
            channel.close()


def pack(item: dict[str, Any] | bytes) -> bytes:
    return b"d" + item if isinstance(item, bytes) else b"j" + json.dumps(item).encode()


def unpack(message: bytes) -> dict[str, Any] | bytes:
    return message[1:] if message.startswith(b"d") else dict(json.loads(message[1:]))
