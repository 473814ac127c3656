"""`tapdeck serve --tasks`: run attempts for clients on other machines.

An attempt or a pause lasts as long as its request, so whatever ends a client frees what it held.
Such a reply is blank lines as keepalives, then a line of JSON, then any result archive.
"""

import asyncio
import hmac
import json
import shutil
import socket
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any, TypeVar

import msgspec
from aiohttp import web
from pydantic import Field

from tapdeck.concurrency import cancel_all
from tapdeck.errors import TapdeckError, UsageError
from tapdeck.interception.server import _quiet, key_of
from tapdeck.interception.settings import BaseSettings, ModelSettings, sampling_fields
from tapdeck.interception.upstream.client import Upstream
from tapdeck.interception.upstream.probe import list_models
from tapdeck.rollout.prefix import Prefix
from tapdeck.rollout.result import Rollout
from tapdeck.rollout.run import RunWriter, new_id
from tapdeck.rollout.tape import Tape
from tapdeck.runner.scheduler import start_worker
from tapdeck.tasksets.selection import Selection
from tapdeck.tasksets.task import Task
from tapdeck.tasksets.taskset import Taskset
from tapdeck.types import Json
from tapdeck.wire.errors import ApiError
from tapdeck.worker import result_archive
from tapdeck.worker.base import AttemptSpec, PolicyUpdate
from tapdeck.worker.preflight import CannotRun
from tapdeck.worker.settings import RunSettings

T = TypeVar("T")
S = TypeVar("S", bound=BaseSettings)

KEEPALIVE_SECONDS = 5
SILENCE_SECONDS = 60
"""After this long, either end takes the other for gone."""
INSTANCE_HEADER = "Tapdeck-Service"
MOST_TAPE_BYTES = 128 * 2**20
"""Of a tape with its arrays. An attempt may bring two, in base64."""


class _Attempt(BaseSettings):
    task: str
    sample: int = Field(0, ge=0)
    attempt: int = Field(0, ge=0)
    sampling: Json = {}
    digest: str | None = None
    """Sent for a task that the service listed by its name alone."""
    fork: Json | None = None
    interrupted: Json | None = None


class _Pause(BaseSettings):
    reissue: bool = False


class _Policy(BaseSettings):
    version: str | None = Field(None, max_length=200)
    model: str | None = None
    upstream: list[str] | None = None


class Service:
    def __init__(
        self, settings: RunSettings, tasks: Sequence[Task] | Selection, api_key: str | None
    ) -> None:
        if not api_key:
            raise UsageError("The rollout service needs a key. Set TAPDECK_API_KEY.")
        self._settings = settings
        self._key = api_key.encode()
        self._id = new_id()
        self._tasks = tasks if isinstance(tasks, Selection) else Selection(Taskset(tasks))
        self._work: set[asyncio.Task[Any]] = set()
        self.on_fatal: Callable[[TapdeckError], None] = lambda error: None
        """Told of what no later attempt could get past, such as a wrong key at the upstream."""

    @asynccontextmanager
    async def serving(self, host: str, port: int) -> AsyncIterator[str]:
        """Gives the URL. Leaving the block cancels what is running."""
        app = web.Application(client_max_size=3 * MOST_TAPE_BYTES, middlewares=[self._guard])
        app.router.add_get("/health", self._health)
        app.router.add_get("/service", self._describe)
        app.router.add_post("/attempts", self._attempt)
        app.router.add_post("/pause", self._pause)
        app.router.add_post("/policy", self._switch)
        server = web.AppRunner(
            app, access_log=None, logger=_quiet, handler_cancellation=True, shutdown_timeout=0.5
        )
        async with AsyncExitStack() as stack:
            listener = stack.enter_context(_listener(host, port))
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="tapdeck-service-"))
            self._run = stack.enter_context(closing(RunWriter(self._settings.out or Path(scratch))))
            self._run.save_info()  # A restart on the same --out then removes leftover sandboxes.
            worker = start_worker(self._settings, self._run, self._tasks.checked)
            self._worker = await stack.enter_async_context(worker)
            stack.push_async_callback(cancel_all, self._work)
            await server.setup()
            stack.push_async_callback(server.cleanup)
            await web.SockSite(server, listener, backlog=4096).start()
            yield f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"

    @web.middleware
    async def _guard(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        key = key_of(request).encode(errors="replace")
        if request.path != "/health" and not hmac.compare_digest(key, self._key):
            return web.json_response({"error": "The API key is wrong."}, status=401)
        if request.headers.get(INSTANCE_HEADER, self._id) != self._id:
            problem = "It was restarted, and has lost the version and model. Open a new Client."
            return web.json_response({"error": problem}, status=409)
        try:
            return await handler(request)
        except UsageError as error:
            return web.json_response({"error": str(error)}, status=400)

    async def _health(self, request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _describe(self, request: web.Request) -> web.Response:
        shown = {"name", "instruction", "group", "digest"}
        known = {task.name: task.model_dump(include=shown) for task in self._tasks.checked}
        return web.json_response(
            {
                "id": self._id,
                "takes_tapes": True,
                "capacity": self._worker.capacity,
                "facts": asdict(self._worker.info),
                "settings": self._settings.model_dump(mode="json"),
                "tasks": [known.get(name, {"name": name}) for name in self._tasks],
            }
        )

    async def _attempt(self, request: web.Request) -> web.StreamResponse:
        asked = await _read(request, _Attempt)
        if asked.task not in self._tasks:
            raise UsageError(f"It was given no task {asked.task!r:.200}.")
        sampling = sampling_fields({"extra_body": asked.sampling})
        task = await self._task(asked)
        spec = AttemptSpec(new_id(task.name), task, asked.sample, asked.attempt, sampling=sampling)
        spec = replace(spec, fork=_prefix(asked.fork), interrupted=_prefix(asked.interrupted))
        with tempfile.TemporaryFile() as file:
            async with self._open_reply(request, self._write_result(file, spec)) as (
                response,
                work,
            ):
                await _keep_alive(response, work)
                head = {"error": work.result(), "capacity": self._worker.capacity}
                await response.write(json.dumps(head).encode() + b"\n")
                while data := file.read(2**20):
                    await response.write(data)
        return response

    async def _task(self, asked: _Attempt) -> Task:
        try:
            task = await self._tasks.get_async(asked.task)
        except UsageError as error:
            return Task(name=asked.task, refusals=(str(error),))
        if asked.digest not in (None, task.digest):
            raise UsageError(f"Its {task.name} is another task. Use `client.tasks`.")
        return task

    async def _result(self, spec: AttemptSpec, folder: Path) -> Rollout:
        """Of a large packed set, only the first tasks were checked at the start."""
        if spec.task.refusals:
            return result_archive.unusable(spec, " ".join(spec.task.refusals))
        try:
            await self._worker.check([spec.task])
            return await self._worker.attempt(spec, folder)
        except CannotRun as error:
            return result_archive.unusable(spec, str(error))

    async def _write_result(self, file: IO[bytes], spec: AttemptSpec) -> str | None:
        """Write the attempt's result archive, or return why there is none."""
        folder = self._run.rollout_folder(spec.id)
        try:
            rollout = await self._result(spec, folder)
            image = self._worker.info.images.get(spec.task.name)
            await asyncio.to_thread(result_archive.pack, rollout, image, folder, file)
        except TapdeckError as error:
            self.on_fatal(error)
            return str(error)
        finally:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
        return None

    async def _pause(self, request: web.Request) -> web.StreamResponse:
        asked = await _read(request, _Pause)
        is_paused = asyncio.get_running_loop().create_future()

        async def hold() -> None:
            async with self._worker.paused(reissue=asked.reissue):
                try:
                    is_paused.set_result(None)
                    await asyncio.Future()
                finally:  # A client that vanished may have changed the weights.
                    await self._worker.switch(PolicyUpdate())

        async with self._open_reply(request, hold()) as (response, work):
            await _keep_alive(response, work, is_paused)
            if not work.done():
                await response.write(b"{}\n")
                await _keep_alive(response, work)
        return response

    @asynccontextmanager
    async def _open_reply(
        self, request: web.Request, work: Awaitable[T]
    ) -> AsyncIterator[tuple[web.StreamResponse, asyncio.Future[T]]]:
        """An open reply, and `work` as a task that ends with it."""
        self._work.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._work.discard)
        response = web.StreamResponse(headers={"X-Accel-Buffering": "no"})
        try:
            with suppress(ConnectionError):
                await response.prepare(request)
                yield response, task
        finally:
            await cancel_all({task})

    async def _switch(self, request: web.Request) -> web.Response:
        asked = await _read(request, _Policy)
        given = self._settings.upstream
        urls = ModelSettings.of({"upstream": asked.upstream}).upstream
        if not set(urls) <= set(given):  # They would be sent the upstream's key.
            raise UsageError("`upstream` may name only URLs that the service got with --upstream.")
        if asked.model and asked.model != self._worker.info.upstream.get("model"):
            await self._check_served(asked.model)
        await self._worker.switch(PolicyUpdate(asked.version, asked.model, urls or None))
        return web.json_response({})

    async def _check_served(self, model: str) -> None:
        """A model that the upstream lacks would end the service for every client."""
        upstream = Upstream(self._settings)
        try:
            for replica in upstream.replicas.all:
                with suppress(ApiError):
                    if any(card["id"] == model for card in await list_models(upstream, replica)):
                        return
        finally:
            await upstream.close()
        raise UsageError(f"Its upstream lists no model {model!r:.200}. Load that first.")


async def _read(request: web.Request, kind: type[S]) -> S:
    try:
        body = json.loads(await request.read())
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise UsageError("The request body must be a JSON object.")
    return kind.of(body)


def _prefix(given: Json | None) -> Prefix | None:
    if given is None:
        return None
    try:
        prefix = msgspec.convert(given, Prefix)
        turns = len(Tape(prefix.tape).turns)
    except (msgspec.ValidationError, TapdeckError) as error:
        raise UsageError(f"The tape cannot be read: {error}") from None
    if not 0 <= prefix.turns <= turns:
        raise UsageError(f"The tape has {turns} turns, not {prefix.turns}.")
    return prefix


async def _keep_alive(response: web.StreamResponse, *until_any: asyncio.Future[Any]) -> None:
    first = asyncio.FIRST_COMPLETED
    while not (await asyncio.wait(until_any, timeout=KEEPALIVE_SECONDS, return_when=first))[0]:
        await response.write(b"\n")


def _listener(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        raise UsageError(f"Cannot listen on {host}:{port} ({error}). Change --port.") from None
    if option := getattr(socket, "TCP_USER_TIMEOUT", None):
        # A machine that loses power closes nothing. Its unanswered keepalives end the connection.
        listener.setsockopt(socket.IPPROTO_TCP, option, SILENCE_SECONDS * 1000)
    return listener
