"""A running sandbox, worked through its guest.

The guest lives with the policy. So whatever it says, and however it is lost, the result is a
failed `Exit` or `Wrecked`. A `Fault` comes only from the platform or from this host.
"""

import asyncio
import contextlib
import dataclasses
import functools
import posixpath
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from pydantic import BaseModel

from tapdeck.concurrency import cancel_all, uninterrupted, wait_awake
from tapdeck.rollout.failure import Fault
from tapdeck.sandbox import allowlist, glibc, warden_sandbox
from tapdeck.sandbox.base import Exit, Image, Leftovers, Links, Sandbox, Wrecked
from tapdeck.sandbox.environment import Environment, Network
from tapdeck.sandbox.guest.connection import Connection
from tapdeck.sandbox.guest.instance import Ended
from tapdeck.sandbox.settings import SandboxSettings, proxy_variables
from tapdeck.sandbox.warden.link import Channel
from tapdeck.sandbox.warden.worker import CHUNK
from tapdeck.sandbox.warden_client import (
    Handler,
    download,
    read_to_exit,
    receive,
    receive_json,
    upload,
)
from tapdeck.types import Json

T = TypeVar("T")

LONGEST_SILENCE = 120.0
LONGEST_REQUEST = 1800.0
"""Seconds for a copy or any other request but a command, with no progress and in all."""
GRACE = 10.0
"""Seconds for a killed command to go."""
_NONSENSE = (AssertionError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
"""What reading an answer of the wrong shape raises."""


class Description(BaseModel):
    variables: dict[str, str]
    workdir: str
    architecture: str
    hostname: str
    uid: int
    refused_users: list[str]


class _Ended(BaseModel):
    ended: list[str]
    survived: list[str]
    changed: bool


class GuestSandbox:
    def __init__(
        self, connection: Connection, environment: Environment, settings: SandboxSettings, user: str
    ) -> None:
        self._connection = connection
        self._environment = environment
        self._settings = settings
        self._user = user
        self._network = environment.network
        self._proxy_url = ""
        self._proxied: set[Channel] = set()
        self._commands: set[int] = set()
        self._has_agents_processes = False
        self.workdir = "/"
        self.door_url: str | None = None

    async def greet(self, users: Sequence[str]) -> Description:
        self._description = await self.ask(Description.model_validate, "describe", users=users)
        image_workdir = self._description.workdir
        self.workdir = posixpath.join(image_workdir, self._environment.workdir or image_workdir)
        return self._description

    async def open_doors(self, door: Path | None) -> None:
        if door:
            self.door_url = await self._listen(functools.partial(self._serve_door, door))
        if "allowlist" in warden_sandbox.networks_of(self._environment):
            self._proxy_url = await self._listen(self._serve_allowlist)

    async def describe(self, image_id: str) -> Image:
        """For a back end's `prepare`."""
        banner = await self.run(glibc.BANNER_COMMAND, timeout=60)
        return glibc.describe(image_id, self._description.architecture, banner.output.encode())

    async def run(
        self,
        command: str | Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        cwd: str | None = None,
        stdin: bytes = b"",
        timeout: float | None = None,
        log: Path | None = None,
        service: str | None = None,
    ) -> Exit:
        _refuse_sidecar(service)
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(log.open("ab", buffering=0)) if log else None
            cap = max(0, warden_sandbox.LOG_CAP - file.tell()) if file else 0
            request = self._open(
                "run",
                argv=["bash", "-c", command] if isinstance(command, str) else list(command),
                env=self._variables() | dict(env or {}),
                user=user or self._user,
                cwd=posixpath.join(self.workdir, cwd or self.workdir),
                stdin_size=len(stdin),
                cap=cap,
            )
            channel = stack.enter_context(request)
            self._commands.add(channel.number)
            stack.callback(self._commands.discard, channel.number)
            running = asyncio.create_task(self._run(channel, stdin, file, cap))
            try:
                has_ended = await self._ends_in_time(running, timeout)
            finally:
                await uninterrupted(_kill(channel, running))
        self._connection.raise_fault()
        outcome = Exit(137) if running.cancelled() else running.result()
        return dataclasses.replace(outcome, timed_out=not has_ended)

    async def _ends_in_time(self, running: asyncio.Task[Exit], timeout: float | None) -> bool:
        while not await wait_awake([running], timeout, self.outages):
            timeout = await self._connection.catch_up()
            if timeout <= 0:
                return False
        return True

    async def _run(self, channel: Channel, stdin: bytes, log: BinaryIO | None, cap: int) -> Exit:
        try:
            with self._distrusting():
                for start in range(0, len(stdin), CHUNK):
                    await channel.send(stdin[start : start + CHUNK])
                outcome = await read_to_exit(channel, receive(channel), log, cap)
                if outcome.code not in range(256):
                    raise ValueError("an impossible exit status")
                return Exit(int(outcome.code), outcome.output, False, bool(outcome.out_of_memory))
        except Wrecked as error:
            ended = self._connection.ended
            out_of_memory = ended.done() and ended.result().out_of_memory
            return Exit(137, f"{error}\n", out_of_memory=out_of_memory)

    async def put(self, source: Path, target: str) -> None:
        await self._put(source, target, {}, empty_first=False)

    async def put_artifact(self, source: Path, target: str, links: Links) -> None:
        await self._put(source, target, links, empty_first=True)

    async def _put(self, source: Path, target: str, links: Links, *, empty_first: bool) -> None:
        path = posixpath.join(self.workdir, target)
        with self._open("put", path=path, empty_first=empty_first) as channel:
            await self._in_time(upload(channel, source, links))

    async def get(
        self, source: str, target: Path, *, exclude: Sequence[str] = (), service: str | None = None
    ) -> bool:
        _refuse_sidecar(service)
        path = posixpath.normpath(posixpath.join(self.workdir, source))
        return await self._get(path, target, exclude)

    async def get_artifact(
        self,
        source: str,
        target: Path,
        *,
        exclude: Sequence[str],
        service: str | None,
        user: str | None,
    ) -> Links:
        _refuse_sidecar(service)
        path = posixpath.normpath(posixpath.join(self.workdir, source))
        links: Links = {}
        await self._get(path, target, exclude, links)
        if links.pop("", None):
            await self._get(f"{path}/.", target, exclude, links, user or self._user)
        return links

    async def _get(
        self,
        path: str,
        target: Path,
        exclude: Sequence[str],
        links: Links | None = None,
        user: str = "",
    ) -> bool:
        with self._open("get", path=path, exclude=list(exclude), user=user) as channel:
            return await self._in_time(download(channel, target, links))

    async def stop_main(self) -> None:
        """There is no sidecar to keep it from."""

    def private(self, folders: Sequence[str]) -> contextlib.AbstractAsyncContextManager[Sandbox]:
        raise NotImplementedError("A guest has no private folders. Declare `GUEST`'s capabilities.")

    async def set_network(self, network: Network) -> None:
        """Only between `none` and allow-lists, which differ in what the proxy lets through."""
        if network not in (self._environment.network, *self._environment.later_networks):
            raise ValueError(f"{network} is not among the environment's networks")
        if (network.mode == "public") != (self._network.mode == "public"):
            raise Fault("sandbox", "refused", "A guest cannot switch the public network on or off.")
        if network != self._network:
            for channel in list(self._proxied):
                channel.close()
        self._network = network

    async def spare_processes(self) -> None:
        if not self._has_agents_processes:
            self._has_agents_processes = True
            with contextlib.suppress(Wrecked):
                await self.ask(dict, "spare")

    async def end_processes(self, *, keep: bool = False) -> Leftovers:
        commands = list(self._commands)
        found = await self.ask(_Ended.model_validate, "end", keep=keep, commands=commands)
        self._has_agents_processes = keep or bool(found.survived)
        return Leftovers(found.ended, found.survived, guest_changed=found.changed)

    @contextlib.asynccontextmanager
    async def emptied(self, folders: Sequence[str]) -> AsyncIterator[Sandbox]:
        await self.ask(dict, "empty", folders=folders, remove=[])
        try:
            yield self
        finally:
            with contextlib.suppress(Wrecked, Fault):
                if not _is_cancelled():
                    await self.ask(dict, "empty", folders=folders, remove=["/tests"])

    def outages(self) -> list[tuple[float, float]]:
        return self._connection.excused()

    def why_lost(self) -> str | None:
        return self._connection.why_ended or None

    async def ask(self, parse: Callable[[Json], T], operation: str, **request: Any) -> T:
        with self._open(operation, **request) as channel:
            return await self._answer(channel, parse)

    async def _answer(self, channel: Channel, parse: Callable[[Json], T]) -> T:
        answer = await self._in_time(receive_json(channel))
        with self._distrusting():
            return parse(answer)

    def _open(self, operation: str, **request: Any) -> contextlib.closing[Channel]:
        self._connection.raise_fault()
        return contextlib.closing(self._connection.link.open({"operation": operation, **request}))

    async def _in_time(self, work: Coroutine[Any, Any, T]) -> T:
        """The policy can stop the worker that serves a request."""
        task = asyncio.create_task(work)
        try:
            for _ in range(int(LONGEST_REQUEST / LONGEST_SILENCE)):
                received = self._connection.frames_received
                if await wait_awake([task], LONGEST_SILENCE, self.outages):
                    with self._distrusting():
                        return task.result()
                if self._connection.frames_received == received and self._connection.has_connected:
                    break
        finally:
            await cancel_all([task])
        raise Wrecked("the guest did not finish a request")

    @contextlib.contextmanager
    def _distrusting(self) -> Iterator[None]:
        """Around the reading of an answer. The warden's client believes what it is told."""
        try:
            yield
        except Fault as fault:
            if fault.failure.kind == "copy_failed":  # This host could not read its own file.
                raise
            self._connection.raise_fault()
            raise Wrecked(self.why_lost() or "the guest gave up a request") from None
        except Wrecked as error:
            self._connection.raise_fault()
            raise Wrecked(str(error)[:2000].encode(errors="replace").decode()) from None
        except (BrokenPipeError, *_NONSENSE):
            self._connection.raise_fault()
            raise Wrecked(self.why_lost() or "the guest's answer made no sense") from None

    def _variables(self) -> dict[str, str]:
        found = {"PATH": warden_sandbox.PATH, "HOSTNAME": self._description.hostname}
        found |= self._description.variables | self._settings.variables()
        if self._network.mode == "allowlist":
            found |= proxy_variables(self._proxy_url) | {"NODE_USE_ENV_PROXY": "1"}
        return found | self._environment.env

    async def _listen(self, handler: Handler) -> str:
        """The channel stays open for as long as the sandbox does."""
        channel = self._connection.link.open({"operation": "listen"})
        self._connection.doors[channel.number] = handler
        port = await self._answer(channel, lambda answer: int(answer["port"]))
        return f"http://127.0.0.1:{port}"

    async def _serve_door(self, socket: Path, channel: Channel) -> None:
        try:
            streams = await warden_sandbox.connect_to_door(socket, self._connection.link.tasks)
        except OSError as error:
            fault = Fault("sandbox", "door_failed", f"The sandbox cannot reach the proxy: {error}")
            self._connection.end(Ended(fault), "")
            return
        if streams:
            await channel.splice(*streams)

    async def _serve_allowlist(self, channel: Channel) -> None:
        allowed = self._network.allowed_hosts if self._network.mode == "allowlist" else ()
        self._proxied.add(channel)
        try:
            await allowlist.serve(channel, allowed, self._settings)
        finally:
            self._proxied.discard(channel)


async def _kill(channel: Channel, running: asyncio.Task[Exit]) -> None:
    if not running.done():
        channel.finish()
        await wait_awake([running], GRACE)
    await cancel_all([running])


def _is_cancelled() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())


def _refuse_sidecar(service: str | None) -> None:
    if service not in (None, warden_sandbox.MAIN):
        raise Fault("task", "no_service", f"No service {service} is running. There is: main.")
