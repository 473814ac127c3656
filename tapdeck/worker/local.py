"""Run attempts on this machine."""

import asyncio
import logging
import math
import os
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from dataclasses import replace
from pathlib import Path

import psutil

from tapdeck.concurrency import cancel_all
from tapdeck.errors import TapdeckError
from tapdeck.harnesses.direct import Direct
from tapdeck.harnesses.registry import make_harness
from tapdeck.interception.server import Server
from tapdeck.interception.spending import Spending
from tapdeck.interception.upstream.check import check_upstream, logprob_mode
from tapdeck.interception.upstream.client import Upstream
from tapdeck.interception.upstream.load import read_loads
from tapdeck.rollout.failure import Failure
from tapdeck.rollout.result import Limit, Rollout
from tapdeck.sandbox.base import KeepsImages, capabilities_of
from tapdeck.sandbox.choose import open_backend
from tapdeck.sandbox.door import DoorFolder, sweep_doors
from tapdeck.sandbox.environment import HOST_IMAGE
from tapdeck.tasksets.task import Task
from tapdeck.worker.agent import reply_limit
from tapdeck.worker.attempt import Attempt, keep_images
from tapdeck.worker.auto_concurrency import MOST, AutoConcurrency, Reading
from tapdeck.worker.base import AttemptSpec, PolicyUpdate, WorkerInfo
from tapdeck.worker.context import WorkerContext
from tapdeck.worker.preflight import (
    check_tasks,
    overridden,
    warn_of_kept_processes,
    warn_of_lost_dockerfiles,
    warn_of_tight_context,
    warn_of_tight_memory,
)
from tapdeck.worker.settings import RunSettings
from tapdeck.worker.steps import verifier_environments
from tapdeck.worker.tool_check import require_tool_parser

log = logging.getLogger(__name__)

CONCURRENCY = 16
POLL_SECONDS = 2.0
"""Between two readings of the servers' load."""
BUSY_SHARE = 0.85
"""With more of the CPUs in use, commands and tests slow each other down."""
CPU_MEMORY_SECONDS = 20
PATIENT_POLLS = 30
"""After so many readings in a row without the servers' load, their metrics count as lost."""
LOCAL_SANDBOXES = (None, "docker", "docker-guest", "bwrap", "apptainer")
"""Another package's back end may size itself by the concurrency, or run on other machines."""


class LocalWorker:
    def __init__(self, settings: RunSettings, spending: Spending | None = None) -> None:
        self._context = WorkerContext(settings, make_harness(settings))
        self.info = WorkerInfo(
            {"agent": settings.agent, "agent_version": self._context.harness.version}
        )
        self.capacity = settings.concurrency or CONCURRENCY
        self._spending = spending
        self._cpus = CpuUse()
        self._has_warned = False
        self._may_adapt = not settings.concurrency and settings.sandbox in LOCAL_SANDBOXES
        self._overloaded_at = -math.inf
        """When a concurrency that we had raised last left the CPUs lacking, as a Unix time."""
        self._has_warned_of_overload = False

    @asynccontextmanager
    async def running(
        self, owner: str, folder: Path, *, tasks: Sequence[Task] = (), offline: bool = False
    ) -> AsyncIterator["LocalWorker"]:
        """`tasks` are checked before any slow start. `offline` only replays, with no model."""
        context = self._context
        async with AsyncExitStack() as stack:
            stack.push_async_callback(context.mounts.close)
            if not isinstance(context.harness, Direct):
                await self._open_backend(stack, owner)
            await self.check(tasks)
            warn_of_lost_dockerfiles(context, tasks)
            warn_of_kept_processes(context, tasks)
            if context.harness.uses_model:
                if not context.settings.upstream and not offline:
                    await self._start_model(stack, folder)
                await self._open_server(stack, offline)
            budget = context.settings.memory_budget_mb or free_memory_mb()
            self._admission = Admission(self.capacity, budget)
            if context.server and not offline:
                await self._follow_load(stack, context.server.sampler.upstream)
            yield self

    async def _follow_load(self, stack: AsyncExitStack, upstream: Upstream) -> None:
        if await self._can_adapt(upstream):
            self.info.upstream["auto_concurrency"] = True
            following = self._adapt(upstream, free_memory_mb() // 4)
        else:
            following = self._watch(upstream)
        task = asyncio.create_task(following)
        task.add_done_callback(_warn_of_lost_load)
        stack.push_async_callback(cancel_all, [task])

    async def _can_adapt(self, upstream: Upstream) -> bool:
        """Not for sandboxes on other machines, whose load is not seen from here."""
        if not self._may_adapt or self._context.capabilities.remote:
            return False
        loads = await read_loads(upstream)
        if not loads and self.capacity == CONCURRENCY:
            log.info(
                "Concurrency: %d, as the server gives no metrics. --concurrency changes that.",
                CONCURRENCY,
            )
        return bool(loads)

    async def _adapt(self, upstream: Upstream, reserve_mb: int) -> None:
        admission = self._admission
        start = self.capacity
        auto = AutoConcurrency(start)
        missed = 0
        while True:
            await asyncio.sleep(POLL_SECONDS)
            loads = {}
            if admission.running:
                loads = await read_loads(upstream)
                missed = 0 if loads else missed + 1
                if missed == PATIENT_POLLS:
                    log.warning("The servers give no metrics now, so the concurrency cannot rise.")
            lacking = self._lacking(reserve_mb)
            if self._cpus.is_lacking() and admission.running > start:
                self._overloaded_at = time.time()
            is_busy = self._cpus.latest > BUSY_SHARE
            turns = upstream.replicas.prompts.count
            auto.update(Reading(loads, admission.running, turns, admission.ended, lacking, is_busy))
            self.capacity = auto.limit
            admission.resize(auto.limit, auto.limited_by)

    async def _watch(self, upstream: Upstream) -> None:
        """The concurrency stays, but `limited_by` tells when the servers could take no more."""
        admission = self._admission
        auto = AutoConcurrency(self.capacity)
        missed = 0
        while True:
            # A server without metrics logs each request for them, so it is seldom asked.
            polls = PATIENT_POLLS if missed >= PATIENT_POLLS else 1
            await asyncio.sleep(polls * POLL_SECONDS)
            if admission.running:
                loads = await read_loads(upstream)
                missed = 0 if loads else missed + 1
                turns = upstream.replicas.prompts.count
                auto.update(Reading(loads, admission.running, turns, admission.ended))
                admission.resize(self.capacity, auto.limited_by)

    def _lacking(self, reserve_mb: int) -> Limit | None:
        """The budget knows neither of other runners, nor of what a task without a limit uses."""
        if free_memory_mb() < reserve_mb:
            return "memory"
        return "cpu" if self._cpus.is_lacking() else None

    async def _open_backend(self, stack: AsyncExitStack, owner: str) -> None:
        settings = self._context.settings
        name = settings.sandbox or ("bwrap" if settings.image == HOST_IMAGE else None)
        most = MOST if self._may_adapt else self.capacity
        backend = await open_backend(name, owner=owner, concurrency=most, settings=settings)
        stack.push_async_callback(backend.close)
        stack.push_async_callback(self._context.needs_processes.close)
        self._context.backend = backend
        self._context.capabilities = capabilities_of(backend)
        self.info.versions["sandbox"] = backend.name
        if removed := await backend.sweep():
            log.info("Removed %d leftovers of this run.", removed)

    async def _start_model(self, stack: AsyncExitStack, folder: Path) -> None:
        from tapdeck.models.launch import serve_model
        from tapdeck.models.vllm_arguments import split_arguments

        settings = self._context.settings
        arguments = split_arguments(settings.vllm_args or "")
        model = await stack.enter_async_context(
            serve_model(settings.model, vllm_args=arguments, log=folder / "model.log")
        )
        self._change(upstream=[model.url], model=model.name, upstream_key_env=None)
        if model.embedded:
            self.capacity = settings.concurrency or 1

    async def _open_server(self, stack: AsyncExitStack, offline: bool) -> None:
        context = self._context
        if context.settings.splice and not offline:
            self._change(tokens="require")
        context.server = server = Server(context.settings)
        stack.push_async_callback(server.close)
        server.spending = self._spending
        server.on_fatal = lambda error: self._stop_agents(server, error)
        if not offline:
            await self._check_upstream(server)
        if context.backend is None:
            context.url = f"http://127.0.0.1:{await server.listen('127.0.0.1', 0)}"
            return
        sweep_doors()
        door = DoorFolder()
        stack.callback(door.remove)
        door.make()
        await server.listen_at(door.socket)
        context.door = door.socket
        stack.push_async_callback(cancel_all, [asyncio.create_task(_keep_listening(server, door))])

    async def _check_upstream(self, server: Server) -> None:
        sampler = server.sampler
        settings = self._context.settings
        await check_upstream(sampler, choose_model=True)
        assert sampler.capabilities
        harness = self._context.harness
        if harness.prompt_tokens and harness.calls_tools:  # Only of the agents that we know.
            await require_tool_parser(sampler)
        if settings.max_reply_tokens is None and self._context.backend:
            limit = reply_limit(sampler.context_length)
            self._change(max_reply_tokens=limit)
            server.limit_replies(limit)
        warn_of_tight_context(self._context, sampler.context_length)
        server.switch(None, None, None)  # The server's cache may date from other weights.
        self.info.upstream = {
            "model": sampler.upstream.model,
            "context_length": sampler.context_length,
            "max_reply_tokens": self._context.settings.max_reply_tokens,
            "token_ids": sampler.capabilities.token_ids is not False,
            "logprobs": await logprob_mode(sampler) if settings.tokens == "require" else None,
        }

    def _change(self, **values: object) -> None:
        self._context.settings = self._context.settings.model_copy(update=values)

    def _stop_agents(self, server: Server, error: TapdeckError) -> None:
        server.give_up_all(Failure("upstream", "run_ended", str(error)))

    async def check(self, tasks: Sequence[Task]) -> None:
        tasks = [overridden(task, self._context.settings) for task in tasks]
        check_tasks(self._context, tasks)
        self._has_warned = self._has_warned or warn_of_tight_memory(self._context, tasks)

    async def attempt(self, spec: AttemptSpec, folder: Path) -> Rollout:
        task = overridden(spec.task, self._context.settings)
        attempt = Attempt(self._context, replace(spec, task=task), folder)
        rollout = await attempt.run(self._slot(task))
        if rollout.status != "scored":
            self._raise_if_fatal()
        if attempt.image:
            self.info.images[task.name] = attempt.image
        self._flag_overload(rollout)
        return rollout

    def _flag_overload(self, rollout: Rollout) -> None:
        """It is not masked, since a policy can keep the CPUs busy too."""
        tests_timed_out = rollout.failure is not None and rollout.failure.kind == "timeout"
        timed_out = rollout.stop == "timeout" or tests_timed_out
        if not timed_out or self._overloaded_at < rollout.timing.started:
            return
        rollout.flags.append("host_overloaded")
        if not self._has_warned_of_overload:
            self._has_warned_of_overload = True
            log.warning(
                "A rollout ran out of time on busy CPUs, after the concurrency had risen. Such "
                "rollouts have the flag host_overloaded. Set a lower --concurrency."
            )

    def fetch_ahead(self, task: Task) -> AbstractAsyncContextManager[None]:
        """For a task whose attempts are waiting elsewhere. Its images stay for the block."""
        task = overridden(task, self._context.settings)
        return keep_images(self._context.backend, task, ahead=True)

    async def has_image(self, name: str) -> bool:
        backend = self._context.backend
        return isinstance(backend, KeepsImages) and await backend.has_image(name)

    @asynccontextmanager
    async def _slot(self, task: Task) -> AsyncIterator[Limit]:
        async with self._admission.admitted(self._memory_mb(task)) as limited_by:
            self._raise_if_fatal()
            is_here = not self._context.capabilities.remote
            lacks_cpu = is_here and self._cpus.is_lacking()
            yield "cpu" if lacks_cpu and limited_by == "concurrency" else limited_by

    def _memory_mb(self, task: Task) -> int:
        if self._context.backend is None or self._context.capabilities.remote:
            return 0
        separate = [each.memory_mb or 0 for each in verifier_environments(task)]
        own = task.environment.memory_mb or self._context.harness.memory_mb + 64
        return own + max(separate, default=0)

    def _raise_if_fatal(self) -> None:
        if (server := self._context.server) and server.fatal:
            raise server.fatal

    def paused(self, *, reissue: bool) -> AbstractAsyncContextManager[None]:
        server = self._context.server
        return server.paused(reissue=reissue) if server else nullcontext()

    async def switch(self, policy: PolicyUpdate) -> None:
        if server := self._context.server:
            server.switch(policy.version, policy.model, policy.upstream, policy.salt)


def _warn_of_lost_load(following: asyncio.Task[None]) -> None:
    if not following.cancelled():
        log.warning("The concurrency no longer follows the load: %r", following.exception())


async def _keep_listening(server: Server, door: DoorFolder) -> None:
    """Cleaners of /tmp remove the socket on long runs. A sandbox's calls wait until it is back."""
    while True:
        await asyncio.sleep(0.2)
        # If it cannot be made, the sandboxes that need it raise a fault.
        with suppress(OSError):
            if not door.socket.exists():
                door.make()
                await server.listen_at(door.socket)
                log.warning("Something removed %s, so it was made again.", door.socket)


_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def free_memory_mb() -> int:
    """Nine tenths of what this machine, or this container, can still give."""
    limits = [2**60]
    with suppress(OSError, IndexError):  # Only Linux has these files.
        available = Path("/proc/meminfo").read_text().split("MemAvailable:")[1]
        limits.append(int(available.split()[0]) * 1024)
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # A group without a limit says "max".
            limits.append(int(Path(path).read_text()))
    return min(limits) * 9 // 10 // 2**20


_CGROUP_CPU_STATS = ("/sys/fs/cgroup/cpu.stat", "/sys/fs/cgroup/cpu/cpu.stat")


class CpuUse:
    """The load average will not do: it counts the whole machine, of which a job or a container
    may have a small part, and bursts of short commands raise it while cores are idle."""

    def __init__(self) -> None:
        self._share = 0.0
        self.latest = 0.0
        """The last of the readings that `share` is a mean of."""
        self._read_at = time.monotonic()
        self._counts = _cpu_counts()

    def is_lacking(self) -> bool:
        return self.share() > BUSY_SHARE

    def share(self) -> float:
        """Of late, how much our cores were in use, or how often our container's quota ran out."""
        elapsed = time.monotonic() - self._read_at
        if elapsed >= POLL_SECONDS:
            with suppress(OSError):  # The host may have no descriptor free for a while.
                self._read(elapsed)
        return self._share

    def _read(self, elapsed: float) -> None:
        counts = _cpu_counts()
        since = counts - self._counts
        in_use = since["in_use"] / (since["in_use"] + since["idle"] or 1)
        throttled = since["nr_throttled"] / (since["nr_periods"] or 1)
        self.latest = max(in_use, throttled)
        weight = 1 - math.exp(-elapsed / CPU_MEMORY_SECONDS)
        self._share += weight * (self.latest - self._share)
        self._read_at += elapsed
        self._counts = counts


def _cpu_counts() -> Counter[str]:
    """Hundredths of a second on our cores, and the control group's own counts."""
    counts = Counter[str]()
    cores = psutil.cpu_times(percpu=True)
    ours = os.sched_getaffinity(0) if sys.platform == "linux" else range(len(cores))
    for index, times in enumerate(cores):
        if index in ours:
            for state, seconds in times._asdict().items():
                if not state.startswith("guest"):  # Linux counts that in `user` and `nice` too.
                    is_idle = state in ("idle", "iowait")
                    counts["idle" if is_idle else "in_use"] += round(100 * seconds)
    for path in _CGROUP_CPU_STATS:
        with suppress(OSError):
            for line in Path(path).read_text().splitlines():
                name, value = line.split()
                counts[name] += int(value)
    return counts


class Admission:
    """Lets rollouts start in order, as slots and memory allow."""

    def __init__(self, slots: int, memory_mb: int) -> None:
        self._slots = slots
        self._budget_mb = memory_mb
        self._limited_by: Limit = "concurrency"
        self.running = 0
        self.ended = 0
        self._used_mb = 0
        self._queue = asyncio.Lock()  # First come, first served, so a large task is not starved.
        self._freed = asyncio.Event()
        self._lacked_memory = False
        """When a rollout last had to wait."""
        self._has_warned = False

    def resize(self, slots: int, limited_by: Limit = "concurrency") -> None:
        """Those that run beyond a lower number go on."""
        self._slots = slots
        self._limited_by = limited_by
        self._freed.set()

    @asynccontextmanager
    async def admitted(self, memory_mb: int = 0) -> AsyncIterator[Limit]:
        """Gives what limits the number that run."""
        async with self._queue:
            while not self._has_room(memory_mb):
                self._freed.clear()
                await self._freed.wait()
            self.running += 1
            self._used_mb += memory_mb
        try:
            yield "memory" if self._lacked_memory else self._limited_by
        finally:
            self.running -= 1
            self.ended += 1
            self._used_mb -= memory_mb
            self._freed.set()

    def _has_room(self, memory_mb: int) -> bool:
        if self.running >= self._slots:
            self._lacked_memory = False
            return False
        fits = not self.running or self._used_mb + memory_mb <= self._budget_mb
        self._lacked_memory |= not fits
        if not fits and not self._has_warned:
            self._has_warned = True
            log.info(
                "Memory holds the concurrency to %d. --memory-budget-mb (now %d) changes that.",
                self.running,
                self._budget_mb,
            )
        return fits
