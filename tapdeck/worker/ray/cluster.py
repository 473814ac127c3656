"""Run attempts on a Ray cluster. `placement.py` chooses the node for each."""

import asyncio
import io
import logging
import math
import os
import pickle
import secrets
import socket
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from pydantic import BaseModel
from ray.exceptions import ActorUnschedulableError, ObjectLostError, RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tapdeck.concurrency import Once, cancel_all
from tapdeck.errors import TapdeckError, UsageError
from tapdeck.harnesses.registry import make_harness
from tapdeck.rollout.failure import Failure, Fault
from tapdeck.rollout.result import Rollout
from tapdeck.rollout.run import new_id
from tapdeck.rollout.tape import Tape
from tapdeck.rollout.verdict import Score, decide
from tapdeck.sandbox.environment import HOST_IMAGE
from tapdeck.sandbox.image_cache import digest
from tapdeck.sandbox.recipe import Build
from tapdeck.tasksets.task import Task
from tapdeck.worker import result_archive
from tapdeck.worker.base import MOST_LOSSES, AttemptSpec, PolicyUpdate, WorkerInfo
from tapdeck.worker.preflight import overridden
from tapdeck.worker.ray import tapes, task_archive
from tapdeck.worker.ray.image_search import ImageSearch
from tapdeck.worker.ray.node import Node, Upload
from tapdeck.worker.ray.placement import NodeSlots, Placement
from tapdeck.worker.settings import RunSettings

log = logging.getLogger(__name__)

LOST = (RayActorError, ActorUnschedulableError, ObjectLostError)
COPY_TAPES_EVERY = 5
WATCH_EVERY = 5
EMPTY_SECONDS = 300
"""How long a cluster with no node left may take to get one."""
ANSWER_SECONDS = 5
"""How long a node may take to say which images it has."""
KEPT_ARCHIVES = 1024
"""Of tasks' folders, in Ray's object store."""
SMALL_RESULT = 2 << 20
"""Bytes. Up to this size, a thread would cost more than it takes to unpack."""


class ClusterWorker:
    def __init__(self, settings: RunSettings, owner: str) -> None:
        if make_harness(settings).uses_model:
            settings.require_upstream()
        self._settings = settings
        self._owner = owner
        self._policy = _salted(PolicyUpdate())
        self._tapes: dict[NodeSlots, dict[str, tapes.Copy]] = {}
        """Of the attempts that run on each node, by id."""
        self._copiers: set[asyncio.Task[None]] = set()
        self.info = WorkerInfo()
        self._images = ImageSearch(lambda: self._nodes.values(), _images_on)
        self._placement = Placement(settings.concurrency, self._images.nodes_with)
        self._nodes: dict[str, NodeSlots] = self._placement.nodes
        """The live ones, by id."""
        self._changing = asyncio.Lock()  # No node joins in the middle of a pause.
        self._archives: Once[tuple[str, Any]] = Once()
        self._last_used: OrderedDict[tuple[Path, str], None] = OrderedDict()
        self._tag = lru_cache(1024)(lambda context, digest: Build(context).tag())

    @property
    def capacity(self) -> int:
        """Unless the user has set it, it follows the nodes as they come and go."""
        return self._settings.concurrency or max(1, self._placement.slots)

    @asynccontextmanager
    async def running(self, tasks: Sequence[Task] = ()) -> AsyncIterator["ClusterWorker"]:
        await asyncio.to_thread(_connect, self._settings.ray or "auto")
        self._resource = "tapdeck" if await _nodes_with("tapdeck") else "CPU"
        if not (found := await _nodes_with(self._resource)):
            raise UsageError("No node of the Ray cluster has a CPU. Add one with `ray start`.")
        total = self._settings.concurrency
        self._share = total and math.ceil(total / len(found))
        work: set[asyncio.Task[Any]] = {
            asyncio.create_task(self._start_actor(*n)) for n in found.items()
        }
        try:
            await asyncio.gather(*work)
            if not self._nodes:
                raise TapdeckError("Every Ray node was lost as it started. See Ray's logs.")
            await self._check_on_a_node(tasks)
            work.add(watcher := asyncio.create_task(self._watch()))
            watcher.add_done_callback(lambda _: self._placement.close())
            yield self
        finally:
            await cancel_all(work)
            await cancel_all(self._copiers)
            await self._images.close()
            await self._archives.close()
            await asyncio.gather(*(_stop_actor(node.actor) for node in self._nodes.values()))

    async def _start_actor(self, node_id: str, address: str) -> None:
        here = NodeAffinitySchedulingStrategy(node_id, soft=False)
        options = {"num_cpus": 0, "max_concurrency": 100_000, "scheduling_strategy": here}
        changes = {"concurrency": self._share, "out": None, "ray": None}
        upload = await self._upload(self._settings.model_copy(update=changes))
        actor = ray.remote(**options)(Node).remote()
        try:
            owner = f"{self._owner}-{node_id[:8]}"
            info, slots = _value(await actor.open.remote(owner, upload, self._variables()))
            async with self._changing:
                await self._send_policy(actor)
                node = NodeSlots(node_id, actor, slots)
                self._tapes[node] = {}
                self._follow(self._copy_tapes(node))
                if info.upstream.get("auto_concurrency"):
                    self._follow(self._copy_capacity(node))
                self._placement.add(node)
        except BaseException as error:
            await _stop_actor(actor)
            if isinstance(error, LOST):  # Ray lists a dead node as alive for a while.
                log.warning("Lost the node %s as it started.", address)
                return
            if isinstance(error, Exception):
                raise UsageError(f"The node {address} cannot start: {error}") from None
            raise
        if not self.info.versions:
            self.info = info

    def _follow(self, work: Coroutine[Any, Any, None]) -> None:
        self._copiers.add(copier := asyncio.create_task(work))
        copier.add_done_callback(self._copiers.discard)

    async def _copy_capacity(self, node: NodeSlots) -> None:
        """Each node finds its own concurrency."""
        while self._nodes.get(node.id) is node:
            with suppress(RayError):  # An attempt or a tape's copy will notice a lost node.
                self._placement.resize(node, await node.actor.capacity.remote())
            await asyncio.sleep(WATCH_EVERY)

    async def _send_policy(self, actor: Any) -> None:
        """To a node that is joining, which `switch` does not reach yet."""
        sent = None
        while sent is not self._policy:
            sent = self._policy
            await actor.switch.remote(sent)

    def _variables(self) -> dict[str, str]:
        """Keys go as a call's argument. Ray would log them as part of a runtime environment."""
        names = [name for field, name in self._settings if field.endswith("_key_env") and name]
        names += self._settings.agent_env
        return {name: os.environ[name] for name in names if name in os.environ}

    async def _watch(self) -> None:
        """Start actors on nodes that join, or whose actor has died."""
        not_before: dict[str, float] = {}
        last_seen = time.monotonic()
        while self._nodes or time.monotonic() < last_seen + EMPTY_SECONDS:
            if self._nodes:
                last_seen = time.monotonic()
            await asyncio.sleep(WATCH_EVERY)
            try:
                found = await _nodes_with(self._resource)
            except Exception as error:  # Ray's errors and gRPC's have no common base.
                log.warning("Cannot list the Ray cluster's nodes just now: %s", error)
                continue
            for node_id, address in found.items():
                if node_id not in self._nodes and time.monotonic() > not_before.get(node_id, 0):
                    try:
                        await self._start_actor(node_id, address)
                    except UsageError as error:
                        log.warning("%s", error)
                        not_before[node_id] = time.monotonic() + 60

    async def _copy_tapes(self, node: NodeSlots) -> None:
        """One call brings what is new on all of the node's tapes."""
        copies = self._tapes[node]
        while self._nodes.get(node.id) is node:
            if held := {key: copy.held for key, copy in copies.items()}:
                try:
                    new = await node.actor.new_on_tapes.remote(held)
                    for key in new.keys() & copies.keys():  # Some have ended meanwhile.
                        copies[key].write(new[key])
                except LOST:
                    self._lose(node)
                except RayError as error:
                    log.warning("Cannot copy the tapes of the node %s: %s", node.id[:8], error)
            await asyncio.sleep(COPY_TAPES_EVERY)
        del self._tapes[node]

    def _lose(self, node: NodeSlots) -> None:
        if self._nodes.get(node.id) is node:
            log.warning("Lost the node %s. Its rollouts go on elsewhere.", node.id[:8])
            self._placement.remove(node)
            ray.kill(node.actor)

    async def _upload(self, model: BaseModel, digest: str | None = None) -> Upload:
        try:
            pickled = ray.cloudpickle.dumps(model)
        except (pickle.PicklingError, TypeError) as error:
            raise UsageError(f"A task's functions must pickle to travel: {error}") from None
        roots = task_archive.roots_of(model)
        return Upload(pickled, {root: await self._stored(root, digest) for root in roots})

    async def _stored(self, root: Path, digest: str | None) -> tuple[str, Any]:
        """The samples of a task share one archive, even if they all start at once."""
        if not digest:  # The files may have changed.
            return await asyncio.to_thread(_store, root)
        key = (root, digest)
        stored = await self._archives.get(key, lambda: asyncio.to_thread(_store, root))
        self._last_used[key] = None
        self._last_used.move_to_end(key)
        if len(self._last_used) > KEPT_ARCHIVES:
            oldest, _ = self._last_used.popitem(last=False)
            self._archives.forget(oldest)
        return stored

    async def _check_on_a_node(self, tasks: Sequence[Task]) -> None:
        uploads = [await self._upload(task, task.digest) for task in tasks]
        with suppress(*LOST):
            _value(await next(iter(self._nodes.values())).actor.check.remote(uploads))

    async def check(self, tasks: Sequence[Task]) -> None:
        """Left to the node that gets the attempt, which saves a round trip."""

    async def attempt(self, spec: AttemptSpec, folder: Path) -> Rollout:
        needed = await self._image_of(spec.task)
        for _ in range(MOST_LOSSES):
            asked = time.monotonic()
            async with self._placement.slot(needed, partial(self._fetch_ahead, spec.task)) as node:
                waited = time.monotonic() - asked
                if data := await self._on_node(node, spec, folder):
                    break
            if Tape.read(folder / "tape.jsonl").turns:  # The next attempt may carry on from it.
                failure = Failure("sandbox", "node_lost", "Its node died under it.")
                verdict = decide([], None, Score(failure=failure))
                return result_archive.cut_off(spec, verdict, folder)
            tapes.remove(folder)
        else:
            return result_archive.lost(spec, "node_lost", f"{MOST_LOSSES} nodes died under it.")
        tapes.remove(folder)  # The archive has them whole.
        unpack = partial(result_archive.unpack, io.BytesIO(data), spec, folder)
        rollout, image = unpack() if len(data) <= SMALL_RESULT else await asyncio.to_thread(unpack)
        rollout.timing.slot = round(rollout.timing.slot + waited, 3)
        self.info.images |= {spec.task.name: image} if image else {}
        return rollout

    async def _on_node(self, node: NodeSlots, spec: AttemptSpec, folder: Path) -> Any:
        """The attempt's result archive, or None if the node was lost."""
        task = await self._upload(spec.task, spec.task.digest)
        folder.mkdir(parents=True, exist_ok=True)
        bare = replace(spec, task=Task(name=spec.task.name))
        copies = self._tapes.get(node, {})
        copies[spec.id] = copy = tapes.Copy(folder)
        try:
            return _value(await node.actor.attempt.remote(bare, task))
        except LOST:
            self._lose(node)
            return None
        except asyncio.CancelledError:
            with suppress(*LOST):
                copy.write(await node.actor.cancel_attempt.remote(spec.id, copy.held))
            raise
        finally:
            del copies[spec.id]

    async def _image_of(self, task: Task) -> str | None:
        """What the nodes call the task's main image, or None if it does not matter where it is."""
        environment = overridden(task, self._settings).environment
        is_hosts = environment.suits_host or environment.image == HOST_IMAGE
        if is_hosts or "sandbox" not in self.info.versions:
            return None
        if environment.image:
            return environment.image
        if environment.context:
            with suppress(Fault, OSError):  # The node will report it.
                return await asyncio.to_thread(self._tag, environment.context, task.digest)
        return f"tapdeck-task:{digest(task.name)}"  # No node has it, but its samples stay together.

    async def _fetch_ahead(self, task: Task, node: NodeSlots) -> None:
        key = new_id("images")
        with suppress(UsageError):  # The task's attempts will raise it.
            node.actor.fetch_ahead.remote(key, await self._upload(task, task.digest))
            try:
                await asyncio.Future()
            finally:
                node.actor.cancel.remote(key)

    async def _everywhere(self, method: str, *arguments: object) -> None:
        nodes = list(self._nodes.values())
        calls = [getattr(node.actor, method).remote(*arguments) for node in nodes]
        for node, call in zip(nodes, calls, strict=True):
            try:
                await call
            except LOST:
                self._lose(node)

    @asynccontextmanager
    async def paused(self, *, reissue: bool) -> AsyncIterator[None]:
        key = new_id("pause")
        async with self._changing:
            try:
                await self._everywhere("pause", key, reissue)
                yield
            finally:
                await self._everywhere("cancel", key)

    async def switch(self, policy: PolicyUpdate) -> None:
        policy = _salted(policy)
        given = {name: value for name, value in vars(policy).items() if value not in (None, [])}
        self._policy = replace(self._policy, **given)
        self._settings = self._settings.model_copy(  # What a node that joins starts with.
            update={name: given[name] for name in ("model", "upstream") if name in given}
        )
        await self._everywhere("switch", policy)


def _salted(policy: PolicyUpdate) -> PolicyUpdate:
    """Nodes share the server's prefix cache only if they send one salt."""
    return replace(policy, salt=secrets.token_hex(16))


def _value(answer: Any) -> Any:
    if isinstance(answer, TapdeckError):
        raise answer
    return answer


def _store(root: Path) -> tuple[str, Any]:
    digest, data = task_archive.pack(root)
    return digest, ray.put(data)


async def _images_on(node: NodeSlots, names: set[str]) -> set[str]:
    with suppress(TimeoutError, *LOST):
        return set(await asyncio.wait_for(node.actor.images_among.remote(names), ANSWER_SECONDS))
    return set()


async def _stop_actor(actor: Any) -> None:
    with suppress(TimeoutError, *LOST):
        await asyncio.wait_for(actor.close.remote(), 120)
    ray.kill(actor)


def _connect(address: str) -> None:
    """A process has one connection to Ray, which others may share. So it is left open."""
    if ray.is_initialized():
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        if (parts := urlsplit(address if "//" in address else f"//{address}")).port:
            # Ray itself would try for minutes.
            socket.create_connection((parts.hostname, parts.port), timeout=10).close()
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, ValueError) as error:
        raise UsageError(f"No Ray cluster answers at {address} ({error}). Check --ray.") from None


async def _nodes_with(resource: str) -> dict[str, str]:
    """The addresses of the live ones, by id."""
    nodes = await asyncio.to_thread(ray.nodes)
    usable = [node for node in nodes if node["Alive"] and node["Resources"].get(resource)]
    return {node["NodeID"]: node["NodeManagerAddress"] for node in usable}
