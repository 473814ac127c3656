"""A running sandbox of either back end, worked through the warden."""

import asyncio
import contextlib
import copy
import dataclasses
import errno
import functools
import os
import posixpath
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, BinaryIO

from tapdeck.rollout.failure import Fault
from tapdeck.sandbox import allowlist
from tapdeck.sandbox.base import Exit, Launch, Links, Sandbox, Wrecked
from tapdeck.sandbox.environment import Environment, Network
from tapdeck.sandbox.health import wait_until_healthy
from tapdeck.sandbox.settings import CA_PATH, PRIVATE_RANGES, SandboxSettings, proxy_variables
from tapdeck.sandbox.terminal import Size, Terminal
from tapdeck.sandbox.warden.link import MANY_CONNECTIONS, RETRIES_A_SECOND, Channel
from tapdeck.sandbox.warden.worker import ENDED
from tapdeck.sandbox.warden_client import (
    FileWorker,
    Handler,
    Warden,
    download,
    receive_json,
    upload,
    wait_for_exit,
)
from tapdeck.types import Json

LOG_CAP = 64 << 20
LOGS = dict.fromkeys(("/logs/agent", "/logs/verifier", "/logs/artifacts"), 0o777)
MAIN = "main"
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
IDLE = ("bash", "-c", "trap '' INT TERM HUP; echo ready; while read -r; do :; done")
"""A first process that reaps orphans, ignores signals from inside, and ends with its input."""
START_ENTRYPOINT = """
up=/dev/shm/.entrypoint
{ "$@" sh -c ": > $up; exec sleep infinity"; : > $up; } > /dev/null 2>&1 &
for _ in {1..100}; do [ -e $up ] && break; sleep 0.05; done
"""
"""Waits up to five seconds for an entrypoint to reach its command, or to end."""
DOOR_PATIENCE = 10
"""Seconds for which a connection waits for the proxy's socket to come back."""
LONGEST_DELAY = 30
"""Seconds of waiting for the host after which an agent may have given up by itself."""


class HostFaults:
    """The first thing that the host did to a sandbox. All its operations raise that from then."""

    def __init__(self) -> None:
        self.first: asyncio.Future[Fault] = asyncio.Future()

    def report(self, kind: str, message: str) -> None:
        if not self.first.done():
            self.first.set_result(Fault("sandbox", kind, message))

    def raise_first(self) -> None:
        if self.first.done():
            raise self.first.result()


@dataclasses.dataclass(frozen=True)
class Service:
    """One container or its like, with the defaults that its image gives to commands."""

    target: Json
    config: Json
    """An image's or container's configuration, in Docker's words."""
    hostname: str
    addresses: Sequence[str] = ()
    when_ended: Callable[[], Awaitable[None]] | None = None
    """Waits for the engine to report whether it was ended from outside."""
    stop: Callable[[], Awaitable[None]] | None = None
    """Ends it for good. Only a back end with sidecars needs this."""

    @property
    def workdir(self) -> str:
        return self.config.get("WorkingDir") or "/"

    @property
    def variables(self) -> dict[str, str]:
        entries = (entry.partition("=") for entry in self.config.get("Env") or ())
        return {name: value for name, _, value in entries}


def networks_of(environment: Environment) -> set[str]:
    return {network.mode for network in (environment.network, *environment.later_networks)}


async def connect_to_door(
    socket: Path, connections: Sized, each_second: Callable[[], None] = lambda: None
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter] | None:
    """Its owner makes the socket anew if it is removed, so a failure is tried again. None if the
    sandbox's own `connections` may be why there is no room for another."""
    for attempt in range(1, DOOR_PATIENCE * RETRIES_A_SECOND + 1):
        try:
            if socket.stat().st_uid != os.geteuid():  # Anyone can take a free name in /tmp.
                raise PermissionError(f"{socket} belongs to another user")
            return await asyncio.open_unix_connection(str(socket))
        except OSError as error:
            problem = error
        lacks_room = problem.errno in (errno.EMFILE, errno.ENFILE, errno.EAGAIN)
        if lacks_room and len(connections) >= MANY_CONNECTIONS:
            return None
        await asyncio.sleep(1 / RETRIES_A_SECOND)
        if attempt % RETRIES_A_SECOND == 0:
            each_second()
    raise problem


class WardenSandbox:
    def __init__(
        self,
        warden: Warden,
        services: Mapping[str, Service],
        environment: Environment,
        settings: SandboxSettings,
        faults: HostFaults,
    ) -> None:
        self._warden = warden
        self._services = services
        self._environment = environment
        self._settings = settings
        self._faults = faults
        self._statuses: dict[str, Json] = {}
        """What the last check found of each service."""
        self._files = FileWorker(warden, services[MAIN].target)
        self._door_connections: set[Channel] = set()
        self._network_state = _NetworkState()
        image_workdir = services[MAIN].workdir
        self.workdir: str = posixpath.join(image_workdir, environment.workdir or image_workdir)
        self.door_url: str | None = None

    async def set_up(
        self, launch: Launch, stack: contextlib.AsyncExitStack, files: Mapping[str, str]
    ) -> None:
        """Everything between a bare first process and the first command."""
        stack.callback(self._files.close)
        try:
            folders = {self.workdir: None} | LOGS
            async with self._files.open("create_paths", folders=folders, files=files) as channel:
                await receive_json(channel)
            if self._settings.ca_bundle:
                await self.put(self._settings.ca_bundle, CA_PATH)
            if launch.door:
                serve = functools.partial(self._serve_door, launch.door)
                self.door_url = await self._listen(serve, stack)
            if "allowlist" in networks_of(self._environment):
                self._network_state.proxy_url = await self._listen(self._serve_allowlist, stack)
            has_route = "public" in networks_of(self._environment)
            if self._settings.block_private_addresses and has_route:
                await self._block_private_addresses()
            await self.set_network(self._environment.network)
        except Wrecked as error:  # no agent has run yet
            raise Fault("sandbox", "start_failed", f"The sandbox did not start: {error}") from None

    async def start_entrypoint(self, image_config: Json) -> None:
        """Run it beside the first process, so that it cannot take the sandbox down with it.
        Then wait for the image's own health check."""
        if entrypoint := image_config.get("Entrypoint"):
            await self.run(["bash", "-c", START_ENTRYPOINT, "-", *entrypoint], timeout=30)
        if image_config.get("Healthcheck"):
            await wait_until_healthy(self, image_config, self._environment.build_timeout)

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
        self._faults.raise_first()
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(log.open("ab", buffering=0)) if log else None
            request = self._warden.open(
                "run",
                **self._command(command, env, user, cwd, service),
                stdin=stdin.decode("latin-1"),
                cap=max(0, LOG_CAP - file.tell()) if file else 0,
            )
            return await self._wait(stack.enter_context(request), service or MAIN, file, timeout)

    @contextlib.contextmanager
    def terminal(
        self, command: Sequence[str], *, env: Mapping[str, str], user: str | None, size: Size
    ) -> Iterator[Terminal]:
        """Run a command on a terminal. Leaving the block hangs it up."""
        request = self._command(command, env, user, None, None)
        with self._warden.open("terminal", size=size, **request) as channel:
            yield Terminal(channel)

    def _command(
        self,
        command: str | Sequence[str],
        env: Mapping[str, str] | None,
        user: str | None,
        cwd: str | None,
        service: str | None,
    ) -> Json:
        chosen = self._service(service)
        variables = {"PATH": PATH, "HOSTNAME": chosen.hostname} | chosen.variables
        if service in (None, MAIN):
            shell = "bash"
            workdir = self.workdir
            variables |= self._variables()
        else:
            shell = "sh"
            workdir = chosen.workdir
        return {
            "target": chosen.target,
            "argv": [shell, "-c", command] if isinstance(command, str) else list(command),
            "env": variables | dict(env or {}),
            "user": user or chosen.config.get("User") or "",
            "cwd": posixpath.join(workdir, cwd or workdir),
        }

    async def _wait(
        self, channel: Channel, service: str, log: BinaryIO | None, timeout: float | None
    ) -> Exit:
        pid = self._services[service].target["pid"]
        delays = self._warden.delays[pid]
        memory_kills = self._statuses.get(service, {}).get("memory_kills", 0)

        def report_delay(tolerated: int) -> None:
            seconds = self._warden.delays[pid] - delays
            if seconds > tolerated:
                message = f"The host lacked descriptors, processes or a socket for {seconds} s."
                self._faults.report("delayed", message)

        try:
            ended = await wait_for_exit(self._warden, channel, log, timeout, self._faults.first)
        except asyncio.CancelledError:
            report_delay(tolerated=0)  # The caller's own time limit may be why.
            raise
        except Fault:
            # The worker shares the sandbox's memory limit, and may go when its container does.
            await self._check()
            status = self._statuses[service]
            out_of_memory = status["memory_kills"] > memory_kills
            if out_of_memory or status["ended"]:
                return Exit(137, out_of_memory=out_of_memory)
            raise
        report_delay(tolerated=0 if ended.timed_out else LONGEST_DELAY)
        await self._check()
        return ended

    async def _check(self) -> None:
        """Raise what the host has done, before any of it can pass for the sandbox's own doing."""
        self._faults.raise_first()
        for name, service in self._services.items():
            status = await self._warden.check(service.target)
            self._statuses[name] = status
            if status["finding"]:
                self._faults.report(**status["finding"])
            if status["ended"] and service.when_ended:
                await service.when_ended()
            if "view" in service.target:
                await self._warden.check(service.target["view"])
        self._faults.raise_first()

    @contextlib.asynccontextmanager
    async def _checked(self, service: str | None = None) -> AsyncIterator[None]:
        """Around a request to the warden, to tell the host's failures from the sandbox's."""
        self._faults.raise_first()
        try:
            yield
        except Wrecked:
            await self._check()
            raise
        except Fault as fault:
            await self._check()
            if fault.failure.kind == "engine_error" and self._statuses[service or MAIN]["ended"]:
                raise Wrecked(ENDED) from None
            raise
        await self._check()

    @contextlib.asynccontextmanager
    async def _copying(self, operation: str, **request: Any) -> AsyncIterator[Channel]:
        """To or from `main`, as root. The worker can reach its files even after it has ended."""
        async with self._checked(), self._files.open(operation, **request) as channel:
            yield channel
        if self._statuses[MAIN]["ended"]:
            raise Wrecked(ENDED)

    async def put(self, source: Path, target: str) -> None:
        await self._put(source, target, {}, empty_first=False)

    async def put_artifact(self, source: Path, target: str, links: Links) -> None:
        await self._put(source, target, links, empty_first=True)

    async def _put(self, source: Path, target: str, links: Links, *, empty_first: bool) -> None:
        request = {"path": posixpath.join(self.workdir, target), "empty_first": empty_first}
        async with self._copying("put", **request) as channel:
            await upload(channel, source, links)

    async def get(
        self, source: str, target: Path, *, exclude: Sequence[str] = (), service: str | None = None
    ) -> bool:
        path = posixpath.normpath(posixpath.join(self.workdir, source))
        return await self._get(path, target, exclude, service)

    async def get_artifact(
        self,
        source: str,
        target: Path,
        *,
        exclude: Sequence[str],
        service: str | None,
        user: str | None,
    ) -> Links:
        path = posixpath.normpath(posixpath.join(self.workdir, source))
        links: Links = {}
        await self._get(path, target, exclude, service, links)
        if links.pop("", None) and service in (None, MAIN):
            # Not as root, or a link would fetch what the agent may not read.
            user = user or self._service(None).config.get("User") or ""
            await self._get(f"{path}/.", target, exclude, service, links, user)
        return links

    async def _get(
        self,
        path: str,
        target: Path,
        exclude: Sequence[str],
        service: str | None,
        links: Links | None = None,
        user: str = "",
    ) -> bool:
        if service in (None, MAIN) and not user:
            async with self._copying("get", path=path, exclude=list(exclude)) as channel:
                return await download(channel, target, links)
        request = {"target": self._service(service).target, "path": path, "exclude": list(exclude)}
        async with self._checked(service):
            with self._warden.open("get", user=user, **request) as channel:
                return await download(channel, target, links)

    async def stop_main(self) -> None:
        if stop := self._service(None).stop:
            await stop()

    @contextlib.asynccontextmanager
    async def private(self, folders: Sequence[str]) -> AsyncIterator[Sandbox]:
        main = self._service(None)
        hold = self._warden.hold("view", target=main.target, folders=list(folders))
        async with contextlib.AsyncExitStack() as stack:
            async with self._checked():
                holder = await stack.enter_async_context(hold)
            view = copy.copy(self)
            within = dataclasses.replace(main, target=main.target | {"view": holder})
            view._services = {**self._services, MAIN: within}
            view._files = FileWorker(self._warden, within.target)
            stack.callback(view._files.close)
            yield view

    async def set_network(self, network: Network) -> None:
        if network not in (self._environment.network, *self._environment.later_networks):
            raise ValueError(f"{network} is not among the environment's networks")
        before = self._network_state.network
        self._network_state.network = network
        if network != before:
            for connection in list(self._network_state.connections):
                connection.close()
        closed = network.mode != "public"
        was_closed = before.mode != "public"
        if "public" in networks_of(self._environment) and closed != was_closed:
            await self._change_routing("set_egress", closed=closed)

    async def _block_private_addresses(self) -> None:
        servers = []
        for host, port in self._settings.own_servers():
            try:
                servers += [(each, port) for each in await allowlist.addresses_of(host, port)]
            except OSError as error:
                if not self._settings.http_proxy:  # A proxy may know names that the host does not.
                    message = f"Cannot find the address of the mirror {host}: {error}"
                    raise Fault("sandbox", "start_failed", message) from None
        await self._change_routing("block_ranges", ranges=PRIVATE_RANGES, servers=servers)

    async def _change_routing(self, operation: str, **request: Any) -> None:
        peers = [address for each in self._services.values() for address in each.addresses]
        for name, each in self._services.items():
            # Services may share a network namespace, and then only one of them has an address.
            if each.addresses or len(self._services) == 1:
                with contextlib.suppress(Wrecked):  # what has ended reaches nothing
                    async with self._checked(name):
                        await self._warden.ask(
                            operation, target=each.target, peers=peers, **request
                        )

    def _service(self, name: str | None) -> Service:
        if (name or MAIN) not in self._services:
            known = ", ".join(self._services)
            raise Fault("task", "no_service", f"No service {name} is running. There is: {known}.")
        return self._services[name or MAIN]

    def _variables(self) -> dict[str, str]:
        found = self._settings.variables()
        sidecars = [name for name in self._services if name != MAIN]
        if self._network_state.network.mode == "allowlist":
            found |= proxy_variables(self._network_state.proxy_url, *sidecars)
            found["NODE_USE_ENV_PROXY"] = "1"
        elif self._settings.http_proxy:
            found |= proxy_variables(self._settings.http_proxy, self._settings.no_proxy, *sidecars)
        return found | self._environment.env

    async def _listen(self, handler: Handler, stack: contextlib.AsyncExitStack) -> str:
        door = self._warden.hold("listen", handler, target=self._service(None).target)
        return f"http://127.0.0.1:{(await stack.enter_async_context(door))['port']}"

    async def _serve_door(self, socket: Path, channel: Channel) -> None:
        def note_delay() -> None:
            self._warden.delays[self._service(None).target["pid"]] += 1

        self._door_connections.add(channel)
        try:
            streams = await connect_to_door(socket, self._door_connections, note_delay)
        except OSError as error:
            self._faults.report("door_failed", f"The sandbox cannot reach the proxy: {error}")
        else:
            if streams:
                await channel.splice(*streams)
        finally:
            self._door_connections.discard(channel)

    async def _serve_allowlist(self, channel: Channel) -> None:
        network = self._network_state.network
        allowed = network.allowed_hosts if network.mode == "allowlist" else ()
        self._network_state.connections.add(channel)
        try:
            await allowlist.serve(channel, allowed, self._settings)
        finally:
            self._network_state.connections.discard(channel)


@dataclasses.dataclass
class _NetworkState:
    """The network now in force, which a sandbox shares with its private views."""

    network: Network = dataclasses.field(default_factory=Network)
    proxy_url: str = ""
    connections: set[Channel] = dataclasses.field(default_factory=set)
