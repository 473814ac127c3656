"""`tapdeck.Client`: a runner whose attempts run at a rollout service."""

import asyncio
import json
import os
import ssl
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import msgspec

from tapdeck.concurrency import cancel_all
from tapdeck.errors import TapdeckError, UsageError
from tapdeck.interception.settings import base_url
from tapdeck.rollout.prefix import Prefix
from tapdeck.rollout.result import Rollout
from tapdeck.rollout.run import RunWriter
from tapdeck.runner.runner import Runner
from tapdeck.service.server import INSTANCE_HEADER, MOST_TAPE_BYTES, SILENCE_SECONDS
from tapdeck.tasksets.task import Task
from tapdeck.tasksets.taskset import Taskset
from tapdeck.types import Json
from tapdeck.worker import result_archive
from tapdeck.worker.base import AttemptSpec, PolicyUpdate, Worker, WorkerInfo
from tapdeck.worker.local import Admission

OWN_SETTINGS = ("agent", "concurrency", "keep_rollouts", "out", "retries")


class Unreachable(TapdeckError):
    """The service did not answer, or broke off."""


class Client(Runner):
    """`api_key` defaults to TAPDECK_API_KEY. The run's folder is on this machine."""

    def __init__(self, url: str, *, api_key: str | None = None, **settings: Any) -> None:
        super().__init__(**settings)
        if theirs := sorted(settings.keys() - {*OWN_SETTINGS, "shape_reward"}):
            raise UsageError(f"`{theirs[0]}` is the service's to set. Give it to `tapdeck serve`.")
        self._key = (api_key or os.environ.get("TAPDECK_API_KEY", "")).strip()
        if not (self._key and self._key.isascii() and self._key.isprintable()):
            raise UsageError("Give the service's key as `api_key`, or set TAPDECK_API_KEY.")
        try:
            self._url = base_url(url).removesuffix("/v1")
        except ValueError:
            raise UsageError("Give the service's URL as http://HOST:8800, with no key.") from None

    @property
    def tasks(self) -> Taskset:
        """What the service offers: each task's name, instruction, group and digest."""
        worker = self._scheduler.worker
        assert isinstance(worker, RemoteWorker)
        return Taskset(list(worker.tasks.values()))

    @asynccontextmanager
    async def _start_worker(self, run: RunWriter) -> AsyncIterator[Worker]:
        async with httpx.AsyncClient(
            base_url=self._url,
            headers={"Authorization": f"Bearer {self._key}"},
            timeout=SILENCE_SECONDS,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            verify=ssl.create_default_context(),
            trust_env=False,  # A proxy that buffers would hide a client's end from the service.
        ) as http:
            worker = RemoteWorker(http)
            settings = await worker.connect(self._settings.concurrency)
            if self._settings.agent not in (None, settings["agent"]):
                raise UsageError(f"The service runs only the agent {settings['agent']}.")
            own = self._settings.model_dump(mode="json", include=set(OWN_SETTINGS) - {"agent"})
            run.info.settings = settings | own
            yield worker


class RemoteWorker:
    def __init__(self, http: httpx.AsyncClient) -> None:
        self._http = http

    async def connect(self, concurrency: int | None) -> dict[str, Any]:
        """Returns the service's settings."""
        async with self._request("GET", "/service") as response:
            await response.aread()
        try:
            found = response.json()
            self._http.headers[INSTANCE_HEADER] = found["id"]
            self.info = WorkerInfo(**found["facts"])
            self.capacity: int = concurrency or found["capacity"]
            self._takes_tapes = bool(found.get("takes_tapes"))
            self.tasks = {each["name"]: Task(**each) for each in found["tasks"]}
        except (ValueError, LookupError, TypeError):
            raise UsageError(f"{self._http.base_url} is not a rollout service.") from None
        self._follows_service = concurrency is None
        self._admission = Admission(self.capacity, memory_mb=0)
        return dict(found["settings"])

    async def check(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            if (theirs := self.tasks.get(task.name)) is None:
                raise UsageError(f"The service has no task {task.name!r}. See `client.tasks`.")
            if not theirs.digest and not theirs.instruction:
                continue  # It is still packed there, so `attempt` has the service compare them.
            mine = {"digest": task.digest, "instruction": task.instruction}
            if any(value and value != getattr(theirs, name) for name, value in mine.items()):
                raise UsageError(f"The service's {task.name} is another task. Use `client.tasks`.")

    async def attempt(self, spec: AttemptSpec, folder: Path) -> Rollout:
        if spec.replay:
            raise UsageError("The service does not replay tapes. Use a Runner for that.")
        body: Json = {"task": spec.task.name, "sample": spec.sample, "attempt": spec.attempt}
        if spec.task.digest and not self.tasks[spec.task.name].digest:
            body["digest"] = spec.task.digest
        if spec.sampling:
            body["sampling"] = spec.sampling
        if spec.fork and not self._can_send(spec.fork):
            raise UsageError(
                f"The service is too old to fork, or the tape is over {MOST_TAPE_BYTES >> 20} MiB. "
                "Upgrade it, or use a Runner."
            )
        for name, prefix in {"fork": spec.fork, "interrupted": spec.interrupted}.items():
            if prefix and self._can_send(prefix):
                body[name] = msgspec.to_builtins(prefix)
        asked = time.monotonic()
        try:
            async with self._admission.admitted():
                waited = time.monotonic() - asked
                async with self._request("POST", "/attempts", body) as response:
                    folder.mkdir(parents=True, exist_ok=True)
                    rollout, image = await self._receive(response, spec, folder)
        except Unreachable as error:
            await asyncio.sleep(1)  # Or a short outage would use up every retry at once.
            return result_archive.lost(spec, "service_lost", str(error))
        rollout.timing.slot = round(rollout.timing.slot + waited, 3)
        self.info.images |= {spec.task.name: image} if image else {}
        return rollout

    async def _receive(
        self, response: httpx.Response, spec: AttemptSpec, folder: Path
    ) -> tuple[Rollout, str | None]:
        with tempfile.TemporaryFile() as file:
            head = b""
            async for data in response.aiter_bytes():
                if not head.endswith(b"\n"):
                    line, newline, data = (head + data).lstrip().partition(b"\n")
                    head = line + newline
                file.write(data)
            with suppress(ValueError, LookupError, TypeError):  # Then the archive is broken too.
                said = json.loads(head)
                if problem := said["error"]:
                    raise TapdeckError(f"The rollout service has failed: {problem}")
                if self._follows_service:
                    self.capacity = max(1, int(said.get("capacity", self.capacity)))
                    self._admission.resize(self.capacity)
            return await asyncio.to_thread(result_archive.unpack, file, spec, folder)

    def _can_send(self, prefix: Prefix) -> bool:
        return self._takes_tapes and len(prefix.tape) + len(prefix.arrays) <= MOST_TAPE_BYTES

    @asynccontextmanager
    async def paused(self, *, reissue: bool) -> AsyncIterator[None]:
        is_paused = asyncio.get_running_loop().create_future()

        async def hold() -> None:
            async with self._request("POST", "/pause", {"reissue": reissue}) as response:
                async for data in response.aiter_bytes():
                    if data.strip() and not is_paused.done():
                        is_paused.set_result(None)
            raise Unreachable("The service ended the pause.")

        holder = asyncio.create_task(hold())
        try:
            await asyncio.wait([holder, is_paused], return_when=asyncio.FIRST_COMPLETED)
            if holder.done():
                holder.result()
            yield
            if holder.done():
                raise TapdeckError(f"Calls may have run during the pause. {holder.exception()}")
        finally:
            await cancel_all({holder})

    async def switch(self, policy: PolicyUpdate) -> None:
        body = {"version": policy.version, "model": policy.model, "upstream": policy.upstream}
        async with self._request("POST", "/policy", body) as response:
            await response.aread()

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, body: object = None
    ) -> AsyncIterator[httpx.Response]:
        service = f"The rollout service at {self._http.base_url}"
        try:
            async with self._http.stream(method, path, json=body) as response:
                if response.status_code != 200:
                    problem = f"Status {response.status_code}. Is it `tapdeck serve --tasks`?"
                    with suppress(ValueError, LookupError, TypeError):
                        problem = json.loads(await response.aread())["error"] + ""
                    kind = Unreachable if response.is_server_error else UsageError
                    raise kind(f"{service} refused: {problem}")
                yield response
        except httpx.HTTPError as error:
            raise Unreachable(f"{service} does not answer: {error!r}") from None
