"""Hand attempts to a worker, retry the masked ones, and write each into the run."""

import asyncio
import itertools
import logging
import math
import shutil
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from tapdeck.concurrency import cancel_all
from tapdeck.errors import TapdeckError, UsageError
from tapdeck.interception.spending import Spending
from tapdeck.rollout.cost import Prices
from tapdeck.rollout.prefix import MOST_TRIES, Prefix
from tapdeck.rollout.recorder import StorageError
from tapdeck.rollout.result import Rollout, SequenceShares, TimeTotals, new_usage
from tapdeck.rollout.run import RunWriter, Started, load_run, new_id
from tapdeck.rollout.time_spent import advice_for, parts_of
from tapdeck.rollout.verdict import (
    CANCELLED,
    can_be_resumed,
    deserves_another_attempt,
    is_failed_replay,
)
from tapdeck.tasksets.task import Task
from tapdeck.types import Json
from tapdeck.worker import result_archive
from tapdeck.worker.base import MOST_LOSSES, AttemptSpec, PolicyUpdate, Worker, WorkerInfo
from tapdeck.worker.local import LocalWorker
from tapdeck.worker.replay import Replay
from tapdeck.worker.settings import RunSettings

log = logging.getLogger(__name__)

T = TypeVar("T")


SAVE_EVERY = 5
"""Seconds. run.json is written whole, and may list many tasks."""
DEADLOCK_SECONDS = 5
"""A rollout that is in its tests may still end during a pause, so it gets a moment."""
SUSPECT_PAUSE_SECONDS = 60
IN_PAUSE = "No model call runs inside `paused`, so this would never end. Do it after the block."


def start_worker(
    settings: RunSettings, run: RunWriter, tasks: Sequence[Task] = (), *, offline: bool = False
) -> AbstractAsyncContextManager[Worker]:
    """`offline` only replays tapes, with no model, and on this machine."""
    settings.check_paying()
    if settings.ray is None or offline:
        worker = LocalWorker(settings, None if offline else _spending(settings, run))
        return worker.running(run.info.id, run.folder, tasks=tasks, offline=offline)
    if not find_spec("ray"):
        raise UsageError("--ray needs Ray. Install it with: pip install ray")
    from tapdeck.worker.ray.cluster import ClusterWorker

    return ClusterWorker(settings, run.info.id).running(tasks)


def _spending(settings: RunSettings, run: RunWriter) -> Spending | None:
    """What earlier starts of the same run have cost counts too."""
    prices = Prices.of_settings(dict(settings))
    if not prices or not settings.max_cost:
        return None
    spent = 0 if run.is_new else prices.of_run(load_run(run.folder))
    spending = Spending(prices, settings.max_cost, spent)
    if refusal := spending.refusal():
        raise UsageError(str(refusal))
    return spending


@asynccontextmanager
async def start_run(
    run: RunWriter,
    settings: RunSettings,
    starting: AbstractAsyncContextManager[Worker],
    check: Callable[[WorkerInfo], None] | None = None,
) -> AsyncIterator["Scheduler"]:
    """The one way in which a run starts and ends. `check` may refuse before run.json changes."""
    async with starting as worker:
        if check:
            check(worker.info)
        scheduler = Scheduler(worker, run, settings)
        try:
            yield scheduler
        finally:
            await scheduler.close()


class Scheduler:
    def __init__(self, worker: Worker, run: RunWriter, settings: RunSettings) -> None:
        self.worker = worker
        self.run = run
        self._settings = settings
        self.metrics = RunMetrics(settings)
        self.shape_reward: Callable[[Rollout], float] | None = None
        self.updates = 0
        """How often the weights have changed."""
        self.on_update: set[asyncio.Event] = set()
        self.pauser: asyncio.Task[Any] | None = None
        """The task that is inside `paused`."""
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_closed = False
        self._kept: deque[Path] = deque()
        self._next_sample: Counter[str] = Counter()
        self._has_news = False
        self._saved_at = -math.inf
        self._prices = Prices.of_settings(dict(settings))
        self.cost = 0.0 if self._prices else None
        """Of the run's attempts that have ended, if it has prices."""
        if run.is_new:
            run.info.settings = settings.model_dump(mode="json") | run.info.settings
        else:
            stored = load_run(run.folder)
            if self._prices:
                self.cost = self._prices.of_run(stored)
            for earlier in stored.attempts:
                self.count_from(earlier)
                if settings.keep_rollouts is not None:
                    self._kept.append(run.rollout_folder(earlier.id))
        run.info.versions |= {"tapdeck": version("tapdeck")} | worker.info.versions
        run.info.upstream |= worker.info.upstream
        run.save_info()

    def count_from(self, earlier: Rollout) -> None:
        """Number later samples of its task after it."""
        known = self._next_sample[earlier.task]
        self._next_sample[earlier.task] = max(known, earlier.sample + 1)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """A task that closing will cancel and wait for."""
        if self._is_closed:
            work.close()
            raise TapdeckError("The runner is closed.")
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def refuse_in_pause(self) -> None:
        if self.pauser is asyncio.current_task():
            raise UsageError(IN_PAUSE)

    async def wait(
        self, work: asyncio.Future[Any], each_second: Callable[[], None] = lambda: None
    ) -> None:
        """Wait for rollouts, unless a pause is waiting for this very wait to end."""
        self.refuse_in_pause()
        caller = asyncio.current_task()
        began_in = self.pauser
        awaited = paused = 0
        while not work.done():
            await asyncio.wait([work], timeout=1)
            if not work.done():
                each_second()
            awaited = awaited + 1 if _is_waiting_for(self.pauser, caller) else 0
            paused = paused + 1 if began_in and self.pauser is began_in else 0
            if awaited >= DEADLOCK_SECONDS and self.worker.info.upstream:
                raise UsageError(IN_PAUSE)
            if paused == SUSPECT_PAUSE_SECONDS:
                log.warning("A rollout waits for `paused` to end. The block must not wait for it.")

    async def finish(self, work: Coroutine[Any, Any, T]) -> T:
        """Await `work`. Cancelling the wait cancels it, and returns only once it has cleaned up."""
        task = self.spawn(work)
        try:
            await self.wait(task)
        finally:
            await cancel_all({task})
        if task.cancelled():
            raise TapdeckError("The runner is closed.")
        return task.result()

    async def switch(self, policy: PolicyUpdate) -> None:
        await self.worker.switch(policy)
        if self.pauser:
            return  # A pause is one update, which is counted at its end.
        self.updates += 1
        for event in self.on_update:
            event.set()

    async def close(self) -> None:
        self._is_closed = True
        await cancel_all(self._tasks)
        if self._has_news:
            self._save_info()

    async def rollout(
        self,
        task: Task,
        sample: int | None = None,
        first_attempt: int = 0,
        replay: Replay | None = None,
        sampling: Json | None = None,
        fork: Prefix | None = None,
        interrupted: Sequence[Path] = (),
    ) -> Rollout:
        """`interrupted` holds the folders of earlier attempts, which this may carry on from."""
        if sample is None:
            sample = self._next_sample[task.name]
            self._next_sample[task.name] += 1
        await self.worker.check([task])
        earlier = deque(map(Prefix.of_interrupted, interrupted[-MOST_TRIES:]), MOST_TRIES)
        losses = 0
        retries = self._settings.retries
        for attempt in itertools.count(first_attempt):
            spec = AttemptSpec(
                new_id(task.name), task, sample, attempt, replay, sampling or {}, fork
            )
            if self._settings.resume_rollouts != "never":
                spec = replace(spec, interrupted=next(filter(None, reversed(earlier)), None))
            rollout = await self._attempt(spec)
            if rollout.status == "scored":
                break
            if can_be_resumed(rollout.failure) and "inexact_prefix" not in rollout.flags:
                # Not from its folder, which `keep_rollouts` may have deleted.
                earlier.append(Prefix.of_interrupted(rollout))
            else:
                earlier.clear()
            if spec.interrupted and is_failed_replay(rollout.failure):
                continue  # Starting again instead uses up no retry.
            if rollout.failure and rollout.failure.kind == "node_lost" and rollout.turns:
                losses += 1
                if losses < MOST_LOSSES:
                    continue  # Nor does the loss of a node.
            if not retries or not deserves_another_attempt(rollout.status, rollout.failure):
                break
            retries -= 1
        return rollout

    def mask_unusable(self, name: str, sample: int, attempt: int, message: str) -> Rollout:
        spec = AttemptSpec(new_id(name), Task(name=name), sample, attempt)
        rollout = result_archive.unusable(spec, message)
        self._record(rollout, spec.task, self.run.rollout_folder(spec.id))
        return rollout

    async def _attempt(self, spec: AttemptSpec) -> Rollout:
        folder = self.run.rollout_folder(spec.id)
        self.run.check()
        if self.run.info.source:  # Only an evaluation is resumed after a crash.
            self.run.note_start(Started(id=spec.id, task=spec.task.name, sample=spec.sample))
        try:
            rollout = await self.worker.attempt(spec, folder)
        except asyncio.CancelledError:
            if folder.exists():  # Otherwise it was still waiting to start.
                cancelled = result_archive.cut_off(spec, CANCELLED, folder)
                self._record(_note_parent(cancelled, spec), spec.task, folder)
            raise
        _note_parent(rollout, spec)
        try:
            if self.shape_reward and rollout.status == "scored":
                _shape(rollout.attach(folder), self.shape_reward)
        finally:  # The rollout is kept, unshaped, even if the user's function fails.
            self._record(rollout, spec.task, folder)
        return rollout

    def _record(self, rollout: Rollout, task: Task, folder: Path) -> None:
        if rollout.turns and not (folder / "tape.jsonl").exists():
            raise StorageError.removed(folder / "tape.jsonl")
        self.run.add(rollout.attach(folder))
        self.metrics.add(rollout)
        if self._prices:
            self.cost = (self.cost or 0) + self._prices.of(new_usage(rollout))
        info = self.run.info
        image = self.worker.info.images.pop(task.name, None)
        is_news = not info.tasks.get(task.name) or (image and task.name not in info.images)
        if task.digest and is_news:
            info.tasks[task.name] = task.digest
            if image:
                info.images[task.name] = image
            self._has_news = True
        if self._has_news and time.monotonic() > self._saved_at + SAVE_EVERY:
            self._save_info()
        if self._settings.keep_rollouts is not None:
            # The caller may read it after its folder is gone.
            rollout.attach(folder, rollout.tape.load_arrays())
            self._kept.append(folder)
            while len(self._kept) > self._settings.keep_rollouts:
                shutil.rmtree(self._kept.popleft(), ignore_errors=True)

    def _save_info(self) -> None:
        self._has_news = False
        self._saved_at = time.monotonic()
        self.run.save_info()


def _is_waiting_for(waiter: object, task: object) -> bool:
    """Through `await` and `asyncio.gather`. asyncio has no public way to ask this before 3.14."""
    awaited = [getattr(waiter, "_fut_waiter", None), *getattr(waiter, "_children", ())]
    return any(each is task or _is_waiting_for(each, task) for each in awaited if each)


def _shape(rollout: Rollout, shape_reward: Callable[[Rollout], float]) -> None:
    shaped = shape_reward(rollout)
    if not hasattr(shaped, "__float__") or not math.isfinite(shaped):
        raise UsageError(f"`shape_reward` must return a finite number, not {shaped!r:.80}.")
    rollout.unshaped_reward = rollout.reward
    rollout.reward = float(shaped)


def _note_parent(rollout: Rollout, spec: AttemptSpec) -> Rollout:
    if spec.fork:
        rollout.parent = spec.fork.rollout_id
        rollout.fork_turn = spec.fork.turns
    return rollout


class RunMetrics:
    """Counts and means for a trainer's logger."""

    def __init__(self, settings: RunSettings) -> None:
        self.counts: Counter[str] = Counter()
        self._sums: Counter[str] = Counter()
        self._shares = SequenceShares()
        self._time = TimeTotals()
        self._settings = settings.model_dump(include={"splice", "tokens"})
        self._run_shares = SequenceShares()
        self._next_look = 4
        """The number of rollouts at which to look for bad shares. It doubles, to warn seldom."""

    def add(self, rollout: Rollout) -> None:
        self._shares.add(rollout)
        self._time.add(rollout)
        self._run_shares.add(rollout)
        if self._run_shares.rollouts >= self._next_look:
            self._next_look *= 2
            if warning := self._run_shares.warning(self._settings):
                log.warning("%s", warning)
        self.counts.update(["attempts", rollout.status, *(f"flag/{f}" for f in rollout.flags)])
        if rollout.stop:
            self.counts[f"stop/{rollout.stop}"] += 1
        if rollout.failure:
            self.counts[f"blame/{rollout.failure.blame}"] += 1
        self.counts["retried_calls"] += rollout.usage.retries
        if rollout.status == "scored" and rollout.resumed:
            self.counts["resumed"] += 1
            self.counts["resumed_tokens"] += rollout.resumed.usage.completion_tokens
        if rollout.status == "scored":
            means = {
                "reward": rollout.reward or 0,
                "turns": rollout.turns,
                "completion_tokens": rollout.usage.completion_tokens,
                "seconds": rollout.timing.total,
                "model_seconds": rollout.timing.model,
            }
            if rollout.unshaped_reward is not None:
                means["unshaped_reward"] = rollout.unshaped_reward
            self._sums.update(means)

    def take(self) -> dict[str, float]:
        """What has happened since the last time."""
        means = {
            f"mean/{name}": total / self.counts["scored"] for name, total in self._sums.items()
        }
        counts = dict.fromkeys(("attempts", "scored", "masked", "cancelled"), 0) | self.counts
        if self._shares.rollouts:
            means["share/one_sequence"] = self._shares.one_sequence_share
            means["share/dropped_tokens"] = self._shares.dropped_share
        parts = parts_of(self._time)
        if whole := sum(parts.values()):
            means |= {f"time/{name}": seconds / whole for name, seconds in parts.items()}
        if advice := advice_for(self._time):
            counts[f"advice/{advice.setting}"] = 1
        self._time = TimeTotals()
        self._shares = SequenceShares()
        self.counts = Counter()
        self._sums = Counter()
        return {**counts, **means}
