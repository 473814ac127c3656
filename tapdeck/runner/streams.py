"""Many rollouts at once: groups, and streams that start new work only as results are taken."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, TypeVar

from tapdeck.concurrency import cancel_all
from tapdeck.errors import TapdeckError
from tapdeck.rollout.prefix import Prefix
from tapdeck.rollout.result import Rollout
from tapdeck.rollout.verdict import deserves_another_attempt
from tapdeck.runner.group import Group
from tapdeck.runner.scheduler import Scheduler
from tapdeck.tasksets.task import Task
from tapdeck.tasksets.taskset import InFlight
from tapdeck.types import Json
from tapdeck.worker.base import Worker

log = logging.getLogger(__name__)

T = TypeVar("T")

MANY_EQUAL = 100
PULL_AHEAD = 4
"""How many tasks may fetch their images while they wait for a slot."""


async def finishing(
    scheduler: Scheduler, works: Iterator[Coroutine[Any, Any, T]], window: Callable[[], int]
) -> AsyncGenerator[T, None]:
    """Results in finishing order, with at most `window()` running or waiting to be taken."""
    pending: set[asyncio.Task[T]] = set()
    finished: asyncio.Queue[asyncio.Task[T]] = asyncio.Queue()

    def fill_window() -> None:
        while len(pending) < window() and (work := next(works, None)):
            pending.add(task := scheduler.spawn(work))
            task.add_done_callback(finished.put_nowait)

    try:
        while True:
            scheduler.refuse_in_pause()
            fill_window()
            if not pending:
                return
            next_finished = asyncio.ensure_future(finished.get())
            try:
                await scheduler.wait(next_finished, each_second=fill_window)
            finally:
                next_finished.cancel()
            pending.remove(task := next_finished.result())
            if task.cancelled():
                raise TapdeckError("The runner is closed.")
            yield task.result()
    finally:
        await cancel_all(pending)


async def rollouts(
    scheduler: Scheduler, works: Iterator[Coroutine[Any, Any, Rollout]], *, samples: int = 1
) -> AsyncGenerator[Rollout, None]:
    """`samples` works in a row are of one task, so that more must wait to look as far ahead."""
    worker = scheduler.worker

    def window() -> int:
        tasks_ahead = max(PULL_AHEAD, worker.capacity // 16)  # Each node of a cluster needs some.
        return worker.capacity + min(worker.capacity, tasks_ahead * samples)

    breaker = CircuitBreaker(worker)
    stream = finishing(scheduler, works, window)
    try:
        async for rollout in stream:
            yield rollout
            breaker.watch([rollout])
    finally:
        await stream.aclose()


async def samples_of(
    scheduler: Scheduler, tasks: Iterator[InFlight], samples: int, sampling: Json
) -> AsyncGenerator[Rollout, None]:
    """A task stays in flight until its last sample is delivered."""
    task_of: dict[str, InFlight] = {}
    delivered: Counter[InFlight] = Counter()

    async def sample(taken: InFlight) -> Rollout:
        rollout = await scheduler.rollout(taken.task, sampling=sampling)
        task_of[rollout.id] = taken
        return rollout

    works = (sample(taken) for taken in tasks for _ in range(samples))
    async with aclosing(rollouts(scheduler, works)) as stream:
        async for rollout in stream:
            taken = task_of.pop(rollout.id)
            delivered[taken] += 1
            if delivered[taken] == samples:
                del delivered[taken]
                taken.finish()
            yield rollout


async def group(
    scheduler: Scheduler,
    task: Task,
    size: int,
    refill: bool,
    sampling: Json,
    fork: Prefix | None = None,
    on_member_end: Callable[[], None] = lambda: None,
) -> Group:
    found = Group(task, [])

    async def member() -> None:
        rollout = await scheduler.rollout(task, sampling=sampling, fork=fork)
        # At most `size` replacements, or a task that always fails would never end.
        while rollout.status != "scored":
            found.masked.append(rollout)
            may_refill = refill and deserves_another_attempt(rollout.status, rollout.failure)
            if not may_refill or len(found.masked) > size:
                return
            rollout = await scheduler.rollout(task, sampling=sampling, fork=fork)
        found.rollouts.append(rollout)

    async for _ in finishing(scheduler, (member() for _ in range(size)), lambda: size):
        on_member_end()
    found.rollouts.sort(key=lambda rollout: rollout.sample)
    return found


@dataclass(frozen=True)
class GroupOptions:
    size: int
    refill: bool
    max_staleness: int | None
    drop_equal: bool
    sampling: Json


@dataclass(eq=False)
class _Begun:
    taken: InFlight
    updates: int
    """How often the weights had changed when it began."""
    group: Group | None = None
    ended: int = 0
    """How many of its members."""

    def count_member(self) -> None:
        self.ended += 1


class _GroupWindow:
    """How many groups may be running, or waiting to be taken."""

    def __init__(self, scheduler: Scheduler, options: GroupOptions) -> None:
        self._scheduler = scheduler
        self._options = options
        self._first_update = scheduler.updates
        self._first_capacity = scheduler.worker.capacity
        self._has_said = False
        self.running: set[_Begun] = set()
        self.taken = 0

    def size(self) -> int:
        """A group that is down to its stragglers leaves the rest of its slots to later ones. A few
        more rollouts wait, so that slots stay filled while the trainer is busy."""
        capacity = self._scheduler.worker.capacity
        size = self._options.size
        waiting = max(size, capacity // 4)
        ended = sum(begun.ended for begun in self.running)
        groups = math.ceil(capacity / size) + (waiting + ended) // size
        if self._options.max_staleness is None:
            return groups
        groups = min(groups, max(self._narrowest(), self._fresh(self._options.max_staleness)))
        if groups * size < capacity and not self._has_said:
            self._has_said = True
            log.info("max_staleness holds a stream to %d groups, which leaves slots free.", groups)
        return groups

    def _narrowest(self) -> int:
        """A concurrency that rose by itself is no reason to let more groups go stale."""
        worker = self._scheduler.worker
        capacity = worker.capacity
        if worker.info.upstream.get("auto_concurrency"):
            capacity = min(capacity, self._first_capacity)
        return math.ceil(capacity / self._options.size) + 1

    def _fresh(self, max_staleness: int) -> int:
        """So many are taken within half the allowed updates. Slow groups need the other half."""
        updates = self._scheduler.updates - self._first_update
        return self.taken * max_staleness // max(1, updates) // 2


class _LeftOut:
    """Wholly masked groups stay in flight until another is scored, so that a checkpoint made after
    an outage has ended the stream still holds their tasks."""

    def __init__(self) -> None:
        self._held: list[InFlight] = []

    def settle(self, begun: _Begun) -> None:
        found = begun.group
        if found and found.rollouts:
            self.finish()
        elif found and any(deserves_another_attempt(r.status, r.failure) for r in found.masked):
            self._held.append(begun.taken)
            return
        begun.taken.finish()

    def finish(self) -> None:
        while self._held:
            self._held.pop().finish()


async def groups(
    scheduler: Scheduler, tasks: Iterator[InFlight], options: GroupOptions
) -> AsyncGenerator[Group, None]:
    def is_stale(begun: _Begun) -> bool:
        limit = options.max_staleness
        return limit is not None and scheduler.updates - begun.updates > limit

    async def unless_stale(taken: InFlight) -> _Begun:
        begun = _Begun(taken, scheduler.updates)
        wake = asyncio.Event()
        members = group(
            scheduler,
            taken.task,
            options.size,
            options.refill,
            options.sampling,
            on_member_end=begun.count_member,
        )
        work = scheduler.spawn(members)
        work.add_done_callback(lambda _: wake.set())
        scheduler.on_update.add(wake)
        window.running.add(begun)
        try:
            while not work.done() and not is_stale(begun):
                await wake.wait()
                wake.clear()
            if work.done():
                begun.group = work.result()
            return begun
        finally:
            window.running.discard(begun)
            scheduler.on_update.discard(wake)
            await cancel_all({work})

    window = _GroupWindow(scheduler, options)
    breaker = CircuitBreaker(scheduler.worker)
    equal_in_a_row = 0
    left_out = _LeftOut()
    async with aclosing(finishing(scheduler, map(unless_stale, tasks), window.size)) as stream:
        async for begun in stream:
            left_out.settle(begun)
            found = begun.group
            if found is None or is_stale(begun):
                scheduler.metrics.counts["stale_groups"] += 1
                continue
            window.taken += 1
            if not found.rollouts:
                scheduler.metrics.counts["empty_groups"] += 1
            elif options.drop_equal and not any(found.advantages()):
                scheduler.metrics.counts["equal_groups"] += 1
                equal_in_a_row += 1
                if equal_in_a_row % MANY_EQUAL == 0:
                    log.warning("Dropped %d groups in a row for equal rewards.", equal_in_a_row)
            else:
                equal_in_a_row = 0
                yield found
            breaker.watch(found.masked + found.rollouts)
    left_out.finish()


class CircuitBreaker:
    """Ends a stream in which nothing works, instead of masking all that is left."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._limit = 10
        self._masked = 0
        self._tasks: set[str] = set()

    def watch(self, rollouts: list[Rollout]) -> None:
        for rollout in rollouts:
            if rollout.status == "scored":
                # An outage masks all that are running, and need not end a run that has worked.
                self._limit = max(20, 2 * self._worker.capacity)
                self._masked = 0
                self._tasks.clear()
            else:
                self._masked += 1
                self._tasks.add(rollout.task)
        failure = rollouts[-1].failure if self._masked >= self._limit else None
        is_general = len(self._tasks) >= 3 or self._masked >= 20 * self._limit
        if failure and (is_general or failure.blame == "upstream"):
            raise TapdeckError(
                f"Stopped early, as {self._masked} rollouts in a row were masked. The last, "
                f"{rollouts[-1].task}, blames the {failure.blame}: {failure.message}"
            )
