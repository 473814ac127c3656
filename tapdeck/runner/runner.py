"""`tapdeck.Runner`: rollouts for trainers."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, closing
from pathlib import Path
from typing import Any, Self

from tapdeck.errors import TapdeckError, UsageError
from tapdeck.interception.settings import ModelSettings, sampling_fields
from tapdeck.rollout.prefix import Prefix
from tapdeck.rollout.result import Rollout
from tapdeck.rollout.run import RunInfo, RunWriter, default_folder
from tapdeck.runner import streams
from tapdeck.runner.group import Group
from tapdeck.runner.scheduler import Scheduler, start_run, start_worker
from tapdeck.tasksets.task import Task
from tapdeck.tasksets.taskset import InFlight, Taskset, in_flight
from tapdeck.worker.base import PolicyUpdate, Worker
from tapdeck.worker.replay import Replay
from tapdeck.worker.settings import RunSettings

Version = str | int

_NOT_SETTINGS = {
    "samples": "use `runner.rollouts(tasks, samples=...)`",
    "resume": "give the same `out`, and use `tasks.resume(state)`",
    "include": "use `tasks.filter(include=...)`",
    "exclude": "use `tasks.filter(exclude=...)`",
    "max_tasks": "use `tasks.head(...)`",
    "allow_env": "use `load_tasks(source, allow_env=...)`",
    "registry": "use `load_tasks(source, registry=...)`",
    "config": "read the file with `tomllib`, and give its keys",
}
"""The other flags of `tapdeck run`."""


class Runner:
    """Use it in `async with`.

    The settings are the flags of `tapdeck run` that say how rollouts run, as keywords, and
    `shape_reward`, a function from a scored rollout to its new reward. The methods' `sampling`
    is `temperature`, `top_p` or `extra_body`, for that call alone.
    """

    def __init__(self, **settings: Any) -> None:
        self._shape_reward = settings.pop("shape_reward", None)
        if self._shape_reward is not None and not callable(self._shape_reward):
            raise UsageError("`shape_reward` must be a function of a rollout.")
        if name := min(settings.keys() & _NOT_SETTINGS.keys(), default=None):
            raise UsageError(
                f"A runner does not choose tasks. For `{name}`, {_NOT_SETTINGS[name]}."
            )
        self._settings = RunSettings.of(settings)
        self._stack = AsyncExitStack()
        self._open: Scheduler | None = None
        self._run: RunWriter | None = None

    async def __aenter__(self) -> Self:
        if self._open:
            raise TapdeckError("The runner is already running.")
        async with AsyncExitStack() as stack:
            run = stack.enter_context(closing(RunWriter(self._settings.out or default_folder())))
            if not run.is_new:  # The adapters' checks and the weight guard go by these.
                run.info.settings |= self._settings.model_dump(mode="json")
            starting = start_run(run, self._settings, self._start_worker(run))
            self._open = await stack.enter_async_context(starting)
            self._open.shape_reward = self._shape_reward
            self._run = run
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        """Cancels what is still running, and removes its sandboxes."""
        self._open = None
        await self._stack.aclose()

    def _start_worker(self, run: RunWriter) -> AbstractAsyncContextManager[Worker]:
        return start_worker(self._settings, run)

    @property
    def _scheduler(self) -> Scheduler:
        if self._open is None:
            raise TapdeckError("The runner is not running. Use it in a `with` block.")
        return self._open

    @property
    def folder(self) -> Path:
        return (self._run or self._scheduler.run).folder

    @property
    def info(self) -> RunInfo:
        """run.json. `info.upstream["logprobs"]` says whether logprobs follow the temperature."""
        return (self._run or self._scheduler.run).info

    async def run(self, task: Task, **sampling: Any) -> Rollout:
        """One rollout, scored or masked. Cancelling the call removes its sandbox."""
        work = self._scheduler.rollout(_one(task), sampling=_fields(sampling))
        return await self._scheduler.finish(work)

    async def group(self, task: Task, size: int, *, refill: bool = True, **sampling: Any) -> Group:
        """`refill` replaces masked members, up to `size` of them. Otherwise they are dropped."""
        _at_least(1, size, "size")
        work = streams.group(self._scheduler, _one(task), size, refill, _fields(sampling))
        return await self._scheduler.finish(work)

    async def fork(
        self,
        rollout: Rollout,
        task: Task,
        *,
        turn: int,
        size: int = 1,
        strict: bool = False,
        refill: bool = True,
        **sampling: Any,
    ) -> Group:
        """Rollouts that take the first `turn` replies from `rollout`'s tape, untrained, and then
        sample their own. `strict` masks those whose commands print something else this time."""
        _at_least(1, size, "size")
        if not isinstance(rollout, Rollout):
            raise UsageError(f"Give the rollout to fork first, not a {type(rollout).__name__}.")
        if _one(task).name != rollout.task:
            raise UsageError(f"{rollout.id} is a rollout of {rollout.task}, not of {task.name}.")
        if turn and not self.info.upstream:
            raise UsageError("This runner's agent uses no model, so it cannot replay a tape.")
        prefix = Prefix.of_fork(rollout, turn, strict=strict)
        work = streams.group(self._scheduler, task, size, refill, _fields(sampling), prefix)
        return await self._scheduler.finish(work)

    def rollouts(
        self, tasks: Iterable[Task], *, samples: int = 1, **sampling: Any
    ) -> AsyncGenerator[Rollout, None]:
        """Rollouts as they finish. New ones start only as these are taken."""
        _at_least(1, samples, "samples")
        return streams.samples_of(self._scheduler, _many(tasks), samples, _fields(sampling))

    def groups(
        self,
        tasks: Iterable[Task],
        size: int,
        *,
        refill: bool = True,
        max_staleness: int | None = None,
        drop_equal: bool = False,
        **sampling: Any,
    ) -> AsyncGenerator[Group, None]:
        """A group for each task, as they finish. Those with no scored member are left out, and
        so are those begun more than `max_staleness` weight updates ago, which are cancelled.
        `drop_equal` also leaves out those whose rewards are all equal, which teach nothing."""
        _at_least(0, max_staleness or 0, "max_staleness")
        _at_least(2 if drop_equal else 1, size, "size")
        options = streams.GroupOptions(size, refill, max_staleness, drop_equal, _fields(sampling))
        return streams.groups(self._scheduler, _many(tasks), options)

    async def replay(
        self, rollout: Rollout, task: Task, *, from_turn: int | None = None
    ) -> Rollout:
        """Run the agent again with the tape as its model. After `from_turn` turns the live model
        takes over. `notes["replay"]` of the result has the first difference."""
        replay = Replay.of(rollout, from_turn)
        return await self._scheduler.finish(self._scheduler.rollout(task, replay=replay))

    @asynccontextmanager
    async def paused(
        self,
        version: Version | None = None,
        *,
        reissue: bool = False,
        model: str | None = None,
        upstream: str | Sequence[str] | None = None,
    ) -> AsyncIterator[None]:
        """No model call runs inside the block, and agents' clocks stand still. Running calls end
        first or, with `reissue`, are stopped and sent again afterwards.

        `version`, `model` (a LoRA adapter's name, say) and `upstream` apply when the block ends.
        """
        scheduler = self._scheduler
        urls = ModelSettings.of({"upstream": upstream}).upstream
        scheduler.refuse_in_pause()
        async with scheduler.worker.paused(reissue=reissue):
            scheduler.pauser = asyncio.current_task()
            policy = PolicyUpdate()
            try:
                yield
                policy = PolicyUpdate(None if version is None else str(version), model, urls)
            finally:  # After an error too, as the weights may be half changed.
                scheduler.pauser = None
                await scheduler.switch(policy)

    async def set_version(self, version: Version) -> None:
        """Say, without a pause, that the server now has these weights."""
        await self._scheduler.switch(PolicyUpdate(str(version)))

    def metrics(self) -> dict[str, float]:
        """Counts and means since the last call, for the trainer's logger."""
        return self._scheduler.metrics.take() | {"concurrency": self._scheduler.worker.capacity}


def _at_least(least: int, number: int, name: str) -> int:
    if number < least:
        raise UsageError(f"`{name}` must be at least {least}, not {number}.")
    return number


def _one(task: object) -> Task:
    if not isinstance(task, Task):
        raise UsageError(f"Give a tapdeck.Task, such as one of `load_tasks`, not {task!r:.80}.")
    return task


def _many(tasks: object) -> Iterator[InFlight]:
    if isinstance(tasks, str | Task) or not isinstance(tasks, Iterable):
        raise UsageError(
            "Give the tasks as a list, `tapdeck.load_tasks(name)` or `tapdeck.Taskset(function)`, "
            f"not as a {type(tasks).__name__}."
        )
    return in_flight(tasks if isinstance(tasks, Taskset) else map(_one, tasks))


def _fields(sampling: dict[str, Any]) -> dict[str, Any]:
    """Most calls give no values, and need no settings built to check them."""
    return sampling_fields(sampling) if sampling else {}
