"""The warden's server, which takes requests from standard input. Its end ends every sandbox."""

import asyncio
import contextlib
import functools
import itertools
import json
import os
import select
import socket
from collections.abc import Callable
from typing import Any

from .link import CONNECTIONS, MANY_CONNECTIONS, RETRIES_A_SECOND, Channel, Link, pack
from .worker import CHUNK, Caller, is_the_hosts, start_worker

PATIENCE = 30
"""Seconds for which a request waits for a free descriptor or process."""


class Workers:
    """Takes those that the warden's first process has forked, or else forks one itself."""

    def __init__(self, supplier: socket.socket, work: Callable[[Caller], None]) -> None:
        self._supplier = supplier
        self._work = work
        self._turn = asyncio.Lock()

    async def start(self, request: dict[str, Any]) -> socket.socket:
        worker = await self._take()
        line = json.dumps(request).encode() + b"\n"
        try:
            worker.setblocking(False)
            for start in range(0, len(line), CHUNK):
                await asyncio.get_running_loop().sock_sendall(worker, line[start : start + CHUNK])
        except OSError:
            worker.close()
            raise
        return worker

    async def _take(self) -> socket.socket:
        async with self._turn:
            await readable(self._supplier)
            _, descriptors, _, _ = socket.recv_fds(self._supplier, 1, 1)
            self._supplier.send(b"!")
        if descriptors:
            return socket.socket(fileno=descriptors[0])
        # The kernel limits the descriptors that one user has in transit, and a sandbox may be our
        # user. It must not get itself masked by using them up.
        return start_worker(self._work)


async def readable(connection: socket.socket) -> None:
    if has_input(connection):
        return
    loop = asyncio.get_running_loop()
    is_readable = asyncio.Event()
    loop.add_reader(connection, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(connection)


async def answer(workers: Workers, request: dict[str, Any], channel: Channel) -> None:
    try:
        worker = await start_when_possible(workers, request, channel)
    except OSError as error:
        await channel.send(pack({"error": f"cannot start a worker: {error}", "wrecked": False}))
        return
    with worker:
        if request["operation"] == "listen":
            await serve_door(worker, channel, request["target"])
        else:
            await channel.forward(worker)


async def start_when_possible(
    workers: Workers, request: dict[str, Any], channel: Channel
) -> socket.socket:
    attempt = 0
    while True:
        try:
            return await workers.start(request)
        except OSError:
            attempt += 1
            await wait_to_retry(channel.link, request.get("target"), attempt)
            if attempt > PATIENCE * RETRIES_A_SECOND or channel.closed.is_set():
                raise


async def wait_to_retry(link: Link, target: dict[str, Any] | None, attempt: int) -> None:
    """The other end hears of each whole second for which a sandbox is kept waiting."""
    await asyncio.sleep(1 / RETRIES_A_SECOND)
    if target and attempt % RETRIES_A_SECOND == 0:
        link.open({"delayed": target["pid"]}).close()


async def serve_door(worker: socket.socket, door: Channel, target: dict[str, Any]) -> None:
    """Give each connection to a listener inside the sandbox a channel of its own."""
    await readable(worker)
    message, descriptors, _, _ = socket.recv_fds(worker, CHUNK, 1)
    if message == b"listener" and not descriptors:
        message = pack({"error": "the warden has no free descriptor", "wrecked": False})
    if not descriptors:
        await door.send(message)
        return
    slots = asyncio.Semaphore(CONNECTIONS)
    connections: set[socket.socket] = set()

    async def carry(connection: socket.socket) -> None:
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with contextlib.closing(door.link.open({"door": door.number})) as channel:
                await channel.splice(*await asyncio.open_connection(sock=connection))
        finally:
            connections.discard(connection)
            slots.release()

    async def accept() -> socket.socket:
        """A connection that cannot be taken stays in the kernel's queue until it can."""
        attempts = itertools.count(1)
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
                return connection
            except OSError as error:
                is_blameless = is_the_hosts(error) and len(connections) < MANY_CONNECTIONS
            delayed = target if is_blameless and has_input(listener) else None
            await wait_to_retry(door.link, delayed, next(attempts))

    async def accept_all() -> None:
        while await slots.acquire():
            connection = await accept()
            connections.add(connection)
            door.link.spawn(carry(connection))

    with socket.socket(fileno=descriptors[0]) as listener:
        listener.setblocking(False)
        await door.send(pack({"port": listener.getsockname()[1]}))
        accepting = asyncio.create_task(accept_all())
        await door.receive()
        accepting.cancel()
        await asyncio.wait([accepting])


def has_input(connection: socket.socket) -> bool:
    poll = select.poll()  # which needs no descriptor
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(0))


def serve(supplier: socket.socket, work: Callable[[Caller], None]) -> None:
    asyncio.run(serve_link(Workers(supplier, work)))


async def serve_link(workers: Workers) -> None:
    loop = asyncio.get_running_loop()
    reader = asyncio.StreamReader()
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    for descriptor in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), incoming)
    transport, protocol = await loop.connect_write_pipe(
        lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), outgoing
    )
    writer = asyncio.StreamWriter(transport, protocol, None, loop)
    link = Link(writer, functools.partial(answer, workers), 1)
    link.open({"ready": True}).close()
    await link.serve(reader)
    if link.tasks:
        await asyncio.wait(link.tasks, timeout=5)
