"""The guest's process: it takes one stream after another, and answers the requests on them."""

import asyncio
import contextlib
import functools
import os
import signal
import socket
import sys
from typing import Any

from tapdeck.sandbox.guest.inside import ADDRESS, folders, guard
from tapdeck.sandbox.guest.inside.commands import Commands
from tapdeck.sandbox.guest.inside.processes import Processes
from tapdeck.sandbox.guest.stream import (
    ABANDONED_AFTER,
    HELLO,
    KEY_SIZE,
    LARGEST_FROM_HOST,
    Pipes,
    Resumable,
    Wire,
)
from tapdeck.sandbox.warden import files
from tapdeck.sandbox.warden.link import CONNECTIONS, Channel, Link, pack
from tapdeck.sandbox.warden.worker import start_worker

FILE_OPERATIONS = {
    "put": files.put,
    "get": files.get,
    "create_paths": files.create_paths,
    "empty": folders.empty,
}
LONGEST_HELLO = 60


class Server:
    def __init__(self, commands: Commands, own_files: guard.OwnFiles) -> None:
        self._commands = commands
        self._own_files = own_files
        self._processes = Processes(str(own_files.folder))
        self._frames = Resumable(lambda frame: self._link.deliver(frame), LARGEST_FROM_HOST)
        self._link: Link = Link(self._frames, self._answer, 1)
        self._key = b""
        self._stream_number = 0
        self._carrying: asyncio.Task[None] | None = None
        self._turn = asyncio.Lock()
        self._exit = asyncio.get_running_loop().call_later(ABANDONED_AFTER, os._exit, 0)

    async def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """A stream that proves itself takes the place of the last, which may not have ended."""
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            wire = Wire(Pipes(reader, writer), is_host=False)
            async with asyncio.timeout(LONGEST_HELLO):
                offered_key = await wire.read_exactly(KEY_SIZE)
                wire.key = self._key or offered_key
                hello = await wire.read(0)
            if hello.kind != HELLO or hello.number <= self._stream_number:
                return
            self._key = wire.key
            self._stream_number = hello.number
            if self._carrying:
                self._carrying.cancel()
            self._carrying = asyncio.current_task()
            async with self._turn:
                self._exit.cancel()
                try:
                    await wire.write([self._frames.hello(hello.number)])
                    await self._frames.carry(wire, hello)
                finally:
                    writer.transport.abort()
                    self._exit = asyncio.get_running_loop().call_later(ABANDONED_AFTER, os._exit, 0)

    async def _answer(self, request: dict[str, Any], channel: Channel) -> None:
        operation = request["operation"]
        try:
            if operation == "run":
                await self._commands.run(request, channel)
            elif operation == "listen":
                await listen(channel)
            elif operation in FILE_OPERATIONS:
                work = functools.partial(FILE_OPERATIONS[operation], request | {"target": None})
                with start_worker(work) as worker:
                    await channel.forward(worker)
            else:
                await channel.send(pack(await self._ask(request)))
        except ConnectionError:
            raise
        except OSError as error:
            await channel.send(pack({"error": str(error), "wrecked": True}))

    async def _ask(self, request: dict[str, Any]) -> dict[str, Any]:
        if request["operation"] == "describe":
            return self._commands.describe(request["users"])
        if request["operation"] == "spare":
            self._processes.spare_all()
            return {}
        found = await self._processes.end(self._commands.pids(request["commands"]), request["keep"])
        return found | {"changed": self._own_files.have_changed()}


async def listen(door: Channel) -> None:
    """Give each connection to a port on the loopback a channel of its own."""
    slots = asyncio.Semaphore(CONNECTIONS)

    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async with slots:
            with contextlib.closing(door.link.open({"door": door.number})) as channel:
                await channel.splice(reader, writer)

    listener = socket.socket(proto=socket.IPPROTO_TCP)  # for which asyncio sets TCP_NODELAY
    listener.bind((b"127.0.0.1", 0))  # a str would import a codec
    with contextlib.closing(await asyncio.start_server(carry, sock=listener, backlog=1024)):
        await door.send(pack({"port": listener.getsockname()[1]}))
        await door.receive()


async def serve(listener: socket.socket, commands: Commands, own_files: guard.OwnFiles) -> None:
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGCHLD, commands.reap)
    if listener.fileno() == 0:
        loop.add_reader(1, os._exit, 0)
    async with await asyncio.start_unix_server(Server(commands, own_files).accept, sock=listener):
        await asyncio.Future()


def main() -> None:
    """With the argument `stdin`, standard input is the listening socket, and standard output is a
    socket whose closing ends the guest. A back end on this host then needs no relay."""
    if "stdin" in sys.argv:
        listener = socket.socket(fileno=0)
    else:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(ADDRESS)
        listener.listen()
    variables = guard.first_variables()
    own_files = guard.OwnFiles()
    guard.protect_this_process()
    os.umask(0o022)
    asyncio.run(serve(listener, Commands(variables), own_files))
