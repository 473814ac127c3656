"""One rollout's life, from an empty sandbox to a verdict."""

import time
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

from tapdeck.rollout.failure import Fault
from tapdeck.rollout.result import Limit, Resumed, Rollout, Timing, Usage, flags_of
from tapdeck.rollout.verdict import Ending, Score, Verdict, decide
from tapdeck.sandbox.base import (
    Backend,
    Distant,
    EndsProcesses,
    KeepsImages,
    Launch,
    Sandbox,
    Wrecked,
)
from tapdeck.scoring import artifacts
from tapdeck.scoring.functions import call_reward
from tapdeck.tasksets.task import Episode, Step, Task
from tapdeck.types import Json
from tapdeck.worker import steps
from tapdeck.worker.agent import Agent
from tapdeck.worker.base import AgentStopped, AttemptSpec
from tapdeck.worker.context import WorkerContext
from tapdeck.worker.replay import Player
from tapdeck.worker.replay.choose import play_prefix
from tapdeck.worker.replay.prefix import PrefixPlayer
from tapdeck.worker.trajectory import put_trajectory


def keep_images(
    backend: Backend | None, task: Task, *, ahead: bool = False
) -> AbstractAsyncContextManager[None]:
    """Fetch the task's images, and keep them from eviction for the block."""
    if not isinstance(backend, KeepsImages):
        return nullcontext()
    return backend.keep_images([task.environment, *steps.verifier_environments(task)], ahead=ahead)


class Attempt:
    def __init__(self, context: WorkerContext, spec: AttemptSpec, folder: Path) -> None:
        self._context = context
        self._spec = spec
        self._task = spec.task
        self._folder = folder
        self._agent = Agent(context, spec.task, folder)
        self._ending: Ending | None = None
        self._prefix: PrefixPlayer | None = None
        self._score = Score()
        self._notes: Json = {}
        self._timing = Timing(started=time.time())
        self._limited_by: Limit | None = None
        self.image = ""

    async def run(self, slot: AbstractAsyncContextManager[Limit]) -> Rollout:
        """`slot` waits for room on this machine. Raises only what must end the whole run."""
        try:
            async with AsyncExitStack() as stack:
                with self._timed("image"):
                    await stack.enter_async_context(keep_images(self._context.backend, self._task))
                    launch = await self._prepare_images()
                with self._timed("slot"):
                    self._limited_by = await stack.enter_async_context(slot)
                self._timing.started = time.time()
                with self._timed("setup"):
                    sandbox = await self._start_sandbox(launch, stack)
                await self._run_steps(sandbox)
                await self._call_reward_function(sandbox)
                if isinstance(sandbox, Distant):
                    self._note_stream(sandbox)
        except (Fault, Wrecked, OSError) as error:
            self._score.failure = steps.failure_of(error, self._folder)
        return self._result(self._decide(self._score))

    async def _prepare_images(self) -> Launch:
        """Have the back end prepare them, and install the agent. This needs no slot."""
        backend = self._context.backend
        if backend is None:
            return Launch()
        image = await backend.prepare(self._task.environment)
        self.image = image.id
        mounts = await self._context.mounts.get(image, partial(self._context.harness.mounts, image))
        for environment in steps.verifier_environments(self._task):
            await backend.prepare(environment)  # Fail before any token is spent.
        return Launch(mounts, self._context.door, steps.users_of(self._task))

    async def _start_sandbox(self, launch: Launch, stack: AsyncExitStack) -> Sandbox | None:
        backend = self._context.backend
        if backend is None:
            return None
        self._folder.mkdir(parents=True, exist_ok=True)
        sandbox = await stack.enter_async_context(backend.start(self._task.environment, launch))
        if self._task.steps:
            await steps.set_up(sandbox, self._task, self._task)
        return sandbox

    async def _run_steps(self, sandbox: Sandbox | None) -> None:
        self._prepare_session()
        scores: list[Score] = []
        for step in self._task.steps or (self._task,):
            try:
                score = await self._run_step(step, sandbox)
            except Fault as fault:
                score = Score(failure=fault.failure)
            scores.append(score)
            if self._task.steps and self._ending:
                self._notes.setdefault("steps", {})[step.name] = score.rewards
            if score.failure or not self._is_worth_testing or steps.fell_short(step, score):
                break
        self._score = steps.combined(scores, self._task)
        if self._prefix and self._decide(self._score).status == "scored":
            self._check_prefix(is_last_step=True)

    def _prepare_session(self) -> None:
        spec = self._spec
        if (session := self._agent.session) is None:
            return
        session.share_prefix(self._task.name)
        if spec.sampling:
            session.sample_with(spec.sampling)
            self._notes["sampling"] = spec.sampling
        if spec.replay:
            self._notes["replay"] = Player(spec.replay, session).notes
        elif spec.fork or spec.interrupted:
            self._prefix = play_prefix(spec, self._context.settings, session)

    def _check_prefix(self, *, is_last_step: bool) -> None:
        if self._prefix and self._ending and not self._ending.fault:
            fault = self._prefix.failure(is_last_step=is_last_step)
            self._ending = replace(self._ending, fault=fault)

    async def _run_step(self, step: Step, sandbox: Sandbox | None) -> Score:
        """Set up, let the agent work, collect its artifacts, and test."""
        task = self._task
        folder = self._folder / "steps" / step.name if task.steps else self._folder
        if sandbox:
            with self._timed("setup"):
                folder.mkdir(parents=True, exist_ok=True)
                await steps.set_up(sandbox, task, step)
                patch = await steps.begin_patch(self._context, task, step, sandbox, self.image)
                can = self._context.capabilities
                baseline = await self._context.baselines.take(sandbox, self.image, can.remote)
                if can.ends_processes:
                    await cast(EndsProcesses, sandbox).spare_processes()
        async with steps.network_of(step.agent, task, sandbox):
            with self._timed("agent"):
                self._ending = await self._agent.run(step, sandbox, folder / "agent.log")
            if self._agent.session:
                self._timing.agent_start += self._agent.session.start_seconds
            self._check_prefix(is_last_step=False)
            if sandbox and self._spec.after_agent:
                place = (self._context, task, step, sandbox, baseline, patch)
                await self._spec.after_agent(AgentStopped(*place, self._messages(), self._notes))
        if sandbox is None or not self._is_worth_testing:
            return Score()
        with self._timed("tests"):
            if patch and (problem := await patch.save(folder / "patch.diff")):
                self._notes["no_patch"] = problem
            if self._agent.session and artifacts.wants_trajectory(step):
                await put_trajectory(self._context, self._agent.session, sandbox, self._spec.id)
            is_last_use = step is (task.steps or (task,))[-1] and not task.reward
            await artifacts.collect(sandbox, step, folder / "artifacts", is_last_use=is_last_use)
            return await steps.test(self._context, task, step, sandbox, folder, baseline)

    async def _call_reward_function(self, sandbox: Sandbox | None) -> None:
        if not self._task.reward or self._score.failure or not self._is_worth_testing:
            return
        episode = Episode(
            self._task, self._messages(), sandbox, self._agent.tool_state, self._notes
        )
        with self._timed("tests"):
            score = await call_reward(self._task.reward, episode)
        self._score.rewards |= score.rewards
        self._score.failure = score.failure

    def _note_stream(self, sandbox: Distant) -> None:
        if outages := sandbox.outages():
            seconds = round(sum(end - start for start, end in outages), 3)
            self._notes["outages"] = {"count": len(outages), "seconds": seconds}
        if why := sandbox.why_lost():
            self._notes["sandbox_lost"] = why
            self._score.flags.append("sandbox_lost")

    def _messages(self) -> list[Json]:
        session = self._agent.session
        return session.read_tape().conversation if session else []

    @property
    def _is_worth_testing(self) -> bool:
        return self._decide(None).status == "scored"

    def _decide(self, score: Score | None) -> Verdict:
        settings = self._context.settings
        return decide(
            self._agent.calls,
            self._ending,
            score,
            reward_key=settings.reward_key,
            failure_reward=settings.failure_reward,
        )

    def _result(self, verdict: Verdict) -> Rollout:
        calls = self._agent.calls
        got_slot = self._limited_by is not None
        self._timing.total = time.time() - self._timing.started if got_slot else 0
        self._timing.model = sum(call.seconds for call in calls)
        self._timing.model_wait = sum(call.waiting_seconds for call in calls)
        if self._ending and self._ending.exit_code and not self._ending.halt:
            self._notes["exit_code"] = self._ending.exit_code
        if verdict.stop in ("agent_error", "context_full") and calls and calls[-1].failure:
            self._notes["refusal"] = calls[-1].failure.message
        if verdict.failure and verdict.failure.blame == "sandbox":
            self._score.rewards = {}  # Those of earlier steps are no result of the whole task.
        flags = self._prefix.report(self._folder, self._notes) if self._prefix else []
        interrupted = self._spec.interrupted
        return Rollout(
            id=self._spec.id,
            task=self._task.name,
            sample=self._spec.sample,
            attempt=self._spec.attempt,
            group=self._task.group,
            **vars(verdict),
            rewards=self._score.rewards,
            turns=self._agent.session.turns if self._agent.session else 0,
            flags=self._score.flags + flags_of(calls) + flags,
            resumed=Resumed.of_calls(interrupted.rollout_id, calls) if interrupted else None,
            protection=self._score.protection,
            usage=Usage.of(calls),
            timing=Timing(**{name: round(value, 3) for name, value in self._timing}),
            limited_by=self._limited_by,
            notes=self._notes,
        )

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            setattr(self._timing, phase, getattr(self._timing, phase) + time.monotonic() - began)
