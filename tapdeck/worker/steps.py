"""What surrounds the agent in a step: the set-up, the network and the tests."""

import asyncio
import errno
import math
import statistics
import tempfile
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import get_args

from tapdeck.concurrency import cancel_all, wait_awake
from tapdeck.rollout.failure import Failure, Fault
from tapdeck.rollout.recorder import StorageError
from tapdeck.rollout.verdict import Protection, Score
from tapdeck.sandbox.base import Launch, Sandbox, Wrecked
from tapdeck.sandbox.environment import Environment
from tapdeck.scoring import artifacts
from tapdeck.scoring.patch import Patch
from tapdeck.scoring.row_tests import run_row_tests
from tapdeck.scoring.scripts import run_solution, run_tests
from tapdeck.scoring.tamper import Baseline
from tapdeck.tasksets.files import part_digest
from tapdeck.tasksets.task import Healthcheck, Phase, Step, Task, Tests
from tapdeck.worker.context import WorkerContext

SOLUTION_TIMEOUT = 600


async def set_up(sandbox: Sandbox, task: Task, step: Step) -> None:
    await _check_unchanged(task, task.part_digests)
    if step.files:
        try:
            await sandbox.put(step.files, sandbox.workdir)
        except Wrecked as error:
            raise Fault("sandbox", "wrecked", str(error)) from None
    if step.setup:
        timeout = task.environment.build_timeout
        ended = await sandbox.run(step.setup, user=step.agent.user, timeout=timeout)
        if ended.code:
            problem = f"The set-up of {step.name} ended with status {ended.code}"
            raise Fault("task", "setup_failed", f"{problem}: {ended.output[-1000:].strip()}")
    if step.healthcheck:
        user = None if isinstance(step, Task) else step.agent.user  # As in Harbor.
        await _wait_until_healthy(sandbox, step.healthcheck, user)


async def begin_patch(
    context: WorkerContext, task: Task, step: Step, sandbox: Sandbox, image: str
) -> Patch | None:
    """None if the working folder is no git repository. Like sandboxes are asked only once."""
    files = task.part_digests.get("environment") or step.files
    start = (image, sandbox.workdir, files, step.setup)
    if start in context.without_repository and not task.steps:
        return None
    patch = Patch(sandbox, step)
    if await patch.begin():
        return patch
    if not task.steps:
        context.without_repository.add(start)
    return None


async def _check_unchanged(task: Task, parts: Iterable[str]) -> None:
    """A run names each task by the digest that it had when it was loaded."""
    if task.path:
        await asyncio.to_thread(_compare_digests, task, task.path, parts)


def _compare_digests(task: Task, folder: Path, parts: Iterable[str]) -> None:
    for part in parts:
        try:
            found = part_digest(folder, part)
        except (FileNotFoundError, PermissionError):
            found = None
        if found != task.part_digests[part]:
            problem = f"The files in {part}/ of the task {task.name} changed after it was loaded"
            raise Fault("task", "task_changed", f"{problem}. Put them back, or start a new run.")


async def _wait_until_healthy(sandbox: Sandbox, check: Healthcheck, user: str | None) -> None:
    start_period = asyncio.create_task(wait_awake([asyncio.Future[None]()], check.start_period))
    failures = 0
    try:
        while True:
            is_starting = check.start_period > 0 and not start_period.done()
            ended = await sandbox.run(check.command, user=user, timeout=check.timeout)
            if ended.code == 0:
                return
            failures += not is_starting
            if not is_starting and failures >= check.retries:
                problem = f"The health check `{check.command}` failed {failures} times"
                raise Fault("task", "unhealthy", f"{problem}: {ended.output[-1000:].strip()}")
            await asyncio.sleep(check.start_interval if is_starting else check.interval)
    finally:
        await cancel_all([start_period])


@asynccontextmanager
async def network_of(phase: Phase, task: Task, sandbox: Sandbox | None) -> AsyncIterator[None]:
    """Switch to the phase's own network policy for the block, if it has one."""
    usual = task.environment.network
    if sandbox and phase.network and phase.network != usual:
        await sandbox.set_network(phase.network)
        yield
        await sandbox.set_network(usual)
    else:
        yield


async def test(
    context: WorkerContext,
    task: Task,
    step: Step,
    sandbox: Sandbox,
    folder: Path,
    baseline: Baseline,
) -> Score:
    """Run the step's tests, in the agent's sandbox or in a separate verifier's."""
    tests = step.tests
    if tests is None:
        return Score()
    # The environment may be large, and only a separate verifier still reads it.
    parts = [part for part in task.part_digests if part != "environment" or tests.environment]
    await _check_unchanged(task, parts)
    grade = partial(
        run_tests,
        tests=tests,
        out=folder / "verifier",
        clean_sandbox=partial(_clean_sandbox, context, task, step),
        can=context.capabilities,
        clean_is_solved=all(each.solution for each in steps_up_to(task, step)),
    )
    if tests.environment is None:

        async def grade_here() -> Score:
            async with network_of(tests, task, sandbox):
                return await grade(sandbox, baseline=baseline, network=task.environment.network)

        if context.capabilities.private_folders:
            score = await grade_here()
            score.protection = "private_folders"
        else:
            from tapdeck.worker.leftovers import test_alone

            score = await test_alone(context, task, step, sandbox, grade_here, folder / "verifier")
    elif tests.grader:
        assert context.backend
        score = await run_row_tests(context.backend, tests, folder)
        score.protection = "separate_verifier"
    else:
        async with _separate_verifier(context, step, tests, folder / "artifacts") as verifier:
            score = await grade(verifier)
        score.protection = "separate_verifier"
    await _check_unchanged(task, parts)
    return score


@asynccontextmanager
async def _separate_verifier(
    context: WorkerContext, step: Step, tests: Tests, collected: Path
) -> AsyncIterator[Sandbox]:
    assert context.backend and tests.environment
    launch = Launch(users=(tests.user,) if tests.user else ())
    async with context.backend.start(tests.environment, launch) as sandbox:
        if tests.network and tests.network != tests.environment.network:
            await sandbox.set_network(tests.network)
        await artifacts.restore(sandbox, step, collected)
        yield sandbox


@asynccontextmanager
async def _clean_sandbox(context: WorkerContext, task: Task, step: Step) -> AsyncIterator[Sandbox]:
    """A new sandbox for the step's tests, in which only the task's own solutions have worked."""
    assert context.backend and step.tests
    async with context.backend.start(task.environment, Launch()) as sandbox:
        await solve(sandbox, task, step)
        if step.tests.environment is None:
            async with network_of(step.tests, task, sandbox):
                yield sandbox
            return
        with tempfile.TemporaryDirectory(prefix="tapdeck-") as collected:
            await artifacts.collect(sandbox, step, Path(collected))
            async with _separate_verifier(context, step, step.tests, Path(collected)) as verifier:
                yield verifier


async def solve(
    sandbox: Sandbox,
    task: Task,
    last: Step,
    around: Callable[[Step], AbstractAsyncContextManager[object]] = nullcontext,
) -> None:
    """Set up and solve each step up to `last`, with each solution inside `around`."""
    for step in ([task] if task.steps else []) + steps_up_to(task, last):
        try:
            await set_up(sandbox, task, step)
        except Fault as fault:
            # An outage may fail a set-up too. The tests will show whether there is one.
            if fault.failure.kind not in ("setup_failed", "unhealthy"):
                raise
        if step.solution:
            async with around(step), network_of(step.agent, task, sandbox):
                with suppress(Wrecked):
                    await run_solution(sandbox, step, step.agent.timeout or SOLUTION_TIMEOUT)


def steps_up_to(task: Task, last: Step) -> list[Step]:
    steps = list(task.steps or (task,))
    return steps[: steps.index(last) + 1]


def verifier_environments(task: Task) -> list[Environment]:
    """Where the task's separate verifiers run."""
    tests = [step.tests for step in task.steps or (task,) if step.tests]
    return [each.environment for each in tests if each.environment]


def users_of(task: Task, *, with_verifiers: bool = False) -> tuple[str, ...]:
    """Those that the task names for its own sandbox, and perhaps for its separate verifiers."""
    users = []
    for step in task.steps or (task,):
        users.append(step.agent.user)
        if step.tests:
            users += [hook.user for hook in step.tests.collect if not hook.service]
            if with_verifiers or not step.tests.environment:
                users.append(step.tests.user)
    return tuple(dict.fromkeys(filter(None, users)))


def fell_short(step: Step, score: Score) -> bool:
    """Whether the step missed a reward that later steps depend on."""
    rewards = score.rewards
    return any(rewards.get(name, -math.inf) < least for name, least in step.min_reward.items())


def combined(scores: list[Score], task: Task) -> Score:
    """A step whose tests failed fails the task, or wrecking a hard step would raise the mean."""
    flags = sorted({flag for score in scores for flag in score.flags})
    rewards = scores[-1].rewards
    if task.step_rewards == "mean":
        names = dict.fromkeys(name for score in scores for name in score.rewards)
        rewards = {name: statistics.fmean(s.rewards.get(name, 0) for s in scores) for name in names}
    protections = [score.protection for score in scores if score.protection]
    weakest = min(protections, key=get_args(Protection).index, default=None)
    return Score(rewards, scores[-1].failure, flags, weakest)


def failure_of(error: Fault | Wrecked | OSError, folder: Path) -> Failure:
    """What cut an attempt short. A full disk is raised instead, since it ends the run."""
    if isinstance(error, Fault):
        return error.failure
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        raise StorageError.of(Path(error.filename or folder), error) from None
    return Failure("sandbox", "host_failed", str(error))
