"""A run in numbers. `tapdeck report --format json` prints a `Summary`."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from pydantic import BaseModel

from tapdeck.reports.forks import ForkRate, fork_rates
from tapdeck.reports.statistics import (
    Interval,
    clustered_interval,
    is_usable,
    mean,
    pass_all_k,
    pass_at_k,
    reward_of,
)
from tapdeck.reports.toolcalls import Toolcalls, measure
from tapdeck.rollout.cost import Prices, sampled_turns
from tapdeck.rollout.result import Rollout, SequenceShares, TimeTotals, Timing, Usage, new_usage
from tapdeck.rollout.run import RerunOf, Run
from tapdeck.rollout.time_spent import advice_for, parts_of


class TaskSummary(BaseModel):
    task: str
    group: str | None
    rollouts: int
    scored: int
    passed: int
    masked: int
    mean: float | None
    turns: float | None
    """This and the next two are means over the task's rollouts."""
    completion_tokens: float | None
    seconds: float | None
    stops: dict[str, int]
    prompt_tokens: float | None = None
    """A mean too."""
    cost: float | None = None
    """The total over the task's attempts, if there are prices."""


class GroupSummary(BaseModel):
    group: str
    tasks: int
    mean: float | None
    interval: Interval | None


class PassRate(BaseModel):
    k: int
    tasks: int
    """Those with at least k scored samples. The others are left out."""
    pass_at_k: float | None
    pass_all_k: float | None


class Cause(BaseModel):
    blame: str
    kind: str
    count: int
    example: str


class Summary(BaseModel):
    run: str
    agent: str | None
    model: str | None
    mean: float | None
    interval: Interval | None
    mean_masked_as_zero: float | None
    rollouts: int
    scored: int
    """With a reward. Those that have none are `unrewarded`."""
    unrewarded: int
    masked: int
    cancelled: int
    unfinished: int
    retried: int
    """Attempts that a later one replaced."""
    threshold: float
    pass_rates: list[PassRate]
    rewards: dict[str, float | None]
    """The mean of each named reward, over the scored rollouts that have it."""
    stops: dict[str, int]
    masked_by_blame: dict[str, int]
    masked_causes: list[Cause]
    verifier_failures: list[Cause]
    """Scored with the failure reward, since the tests gave none."""
    flags: dict[str, int]
    turns: int
    """This, `usage`, `cost` and `seconds` are totals over every attempt."""
    usage: Usage
    cost: float | None
    seconds: dict[str, float]
    warnings: list[str]
    groups: list[GroupSummary]
    toolcalls: Toolcalls | None
    tasks: list[TaskSummary]
    sequences: SequenceShares = SequenceShares()
    rerun_of: RerunOf | None = None
    resumed: int = 0
    """Scored rollouts that carried on from an interrupted attempt."""
    resumed_tokens: int = 0
    """What they did not have to sample again."""
    forks: list[ForkRate] = []
    time: dict[str, float] = {}
    """Like `seconds`, in more parts, and with the waits before an attempt starts."""
    timed_attempts: int = 0
    """Those that `time` adds up."""
    advice: dict[str, str] | None = None
    """The `setting` that would save the most time, and a `text` about it."""


def summarise(run: Run, *, threshold: float = 1, prices: Prices | None = None) -> Summary:
    """A rollout passes if its reward is at least `threshold`. `prices` win over the run's."""
    prices = Prices.of_settings(run.info.settings | (prices.as_settings() if prices else {}))
    rollouts = run.rollouts
    by_task = _by_task(run)
    rewards = _rewards(rollouts)
    scored = [each for each in rollouts if each.status == "scored"]
    masked = [each for each in rollouts if each.status == "masked"]
    tasks = [_task(name, members, threshold) for name, members in by_task.items()]
    if prices:
        _add_costs(tasks, run.attempts, prices)
    abandoned = sampled_turns(run.folder.glob("abandoned/*"))
    usages = [*map(new_usage, run.attempts), Usage.of_turns(abandoned)]
    usage = Usage(**_totals(usages, Usage.model_fields))
    model = run.info.settings.get("model") or run.info.upstream.get("model")
    agent = run.info.settings.get("agent")
    sequences = SequenceShares()
    for rollout in scored:
        sequences.add(rollout)
    time = TimeTotals()
    for attempt in run.attempts:
        time.add(attempt)
    advice = advice_for(time) if agent else None  # tapdeck did not run a recorded agent.
    return Summary(
        run=str(run.folder),
        agent=agent and str(agent),
        model=model and str(model),
        mean=mean(rewards),
        interval=clustered_interval([_rewards(members) for members in by_task.values()]),
        mean_masked_as_zero=mean(rewards + [0] * len(masked)),
        rollouts=len(rollouts),
        scored=len(rewards),
        unrewarded=len(scored) - len(rewards),
        masked=len(masked),
        cancelled=len(rollouts) - len(scored) - len(masked),
        unfinished=len(run.unfinished),
        retried=len(run.attempts) - len(rollouts),
        threshold=threshold,
        pass_rates=_pass_rates(tasks),
        rewards=_named_rewards(scored),
        stops=_count(each.stop for each in scored),
        masked_by_blame=_count(each.failure.blame for each in masked if each.failure),
        masked_causes=_causes(masked),
        verifier_failures=_causes(
            each for each in scored if each.failure and each.failure.blame == "verifier"
        ),
        flags=_count(flag for each in rollouts for flag in set(each.flags)),
        turns=sum(map(_new_turns, run.attempts)) + len(abandoned),
        usage=usage,
        cost=prices.of_run(run) if prices else None,
        seconds=_seconds(run.attempts),
        warnings=_warnings(run, tasks, sequences, prices),
        groups=_groups(by_task),
        toolcalls=measure(rollouts),
        tasks=tasks,
        sequences=sequences,
        rerun_of=run.info.rerun_of,
        resumed=sum(each.resumed is not None for each in scored),
        resumed_tokens=sum(each.resumed.usage.completion_tokens for each in scored if each.resumed),
        forks=fork_rates(rollouts, threshold),
        time=parts_of(time),
        timed_attempts=time.attempts,
        advice=advice and advice._asdict(),
    )


def _new_turns(attempt: Rollout) -> int:
    """Without those that it took from a parent or an earlier attempt."""
    taken = (attempt.fork_turn or 0) + (attempt.resumed.turns if attempt.resumed else 0)
    return max(0, attempt.turns - taken)


def _by_task(run: Run) -> dict[str, list[Rollout]]:
    by_task: dict[str, list[Rollout]] = {name: [] for name in run.info.tasks}
    for rollout in run.rollouts:
        by_task.setdefault(rollout.task, []).append(rollout)
    return dict(sorted(by_task.items()))


def _rewards(rollouts: Iterable[Rollout]) -> list[float]:
    return [reward for reward in map(reward_of, rollouts) if reward is not None]


def _count(names: Iterable[str | None]) -> dict[str, int]:
    return dict(Counter(name for name in names if name).most_common())


def _totals(models: Iterable[BaseModel], fields: Iterable[str]) -> dict[str, int]:
    models = list(models)
    return {field: sum(getattr(each, field) for each in models) for field in fields}


def _task(name: str, rollouts: list[Rollout], threshold: float) -> TaskSummary:
    rewards = _rewards(rollouts)
    return TaskSummary(
        task=name,
        group=rollouts[0].group if rollouts else None,
        rollouts=len(rollouts),
        scored=len(rewards),
        passed=sum(reward >= threshold for reward in rewards),
        masked=sum(each.status == "masked" for each in rollouts),
        mean=mean(rewards),
        turns=mean([each.turns for each in rollouts]),
        completion_tokens=mean([each.usage.completion_tokens for each in rollouts]),
        seconds=mean([each.timing.total for each in rollouts]),
        stops=_count(each.stop for each in rollouts),
        prompt_tokens=mean([each.usage.prompt_tokens for each in rollouts]),
    )


def _add_costs(tasks: list[TaskSummary], attempts: list[Rollout], prices: Prices) -> None:
    costs: dict[str, float] = defaultdict(float)
    for attempt in attempts:
        costs[attempt.task] += prices.of(new_usage(attempt))
    for task in tasks:
        task.cost = costs[task.task]


def _pass_rates(tasks: list[TaskSummary]) -> list[PassRate]:
    most = max((task.scored for task in tasks), default=0)
    rates = []
    for k in sorted({2**n for n in range(most.bit_length())} | {most} - {0}):
        enough = [(task.scored, task.passed) for task in tasks if task.scored >= k]
        some = mean([pass_at_k(*counts, k) for counts in enough])
        every = mean([pass_all_k(*counts, k) for counts in enough])
        rates.append(PassRate(k=k, tasks=len(enough), pass_at_k=some, pass_all_k=every))
    return rates


def _named_rewards(scored: list[Rollout]) -> dict[str, float | None]:
    values: dict[str, list[float]] = defaultdict(list)
    for rollout in scored:
        for name, value in rollout.rewards.items():
            values[name] += [value] if is_usable(value) else []
    return {name: mean(values[name]) for name in sorted(values)}


def _causes(rollouts: Iterable[Rollout]) -> list[Cause]:
    failures = [each.failure for each in rollouts if each.failure]
    examples = {(each.blame, each.kind): each.message for each in reversed(failures)}
    counts = Counter((each.blame, each.kind) for each in failures)
    return [
        Cause(blame=blame, kind=kind, count=count, example=examples[blame, kind])
        for (blame, kind), count in counts.most_common()
    ]


def _seconds(attempts: list[Rollout]) -> dict[str, float]:
    """Parts that add up to the whole. `agent` is what remains of it without the model."""
    spent = Timing(**_totals((each.timing for each in attempts), Timing.model_fields))
    agent = max(spent.agent - spent.model, 0)
    parts = {"setup": spent.setup, "model": spent.model, "agent": agent, "tests": spent.tests}
    return {**parts, "other": max(spent.total - sum(parts.values()), 0)}


def _groups(by_task: dict[str, list[Rollout]]) -> list[GroupSummary]:
    groups = defaultdict(list)
    for rollouts in by_task.values():
        if rollouts and rollouts[0].group:
            groups[rollouts[0].group].append(_rewards(rollouts))
    return [
        GroupSummary(
            group=name,
            tasks=len(tasks),
            mean=mean([reward for rewards in tasks for reward in rewards]),
            interval=clustered_interval(tasks),
        )
        for name, tasks in sorted(groups.items())
    ]


def _warnings(
    run: Run, tasks: list[TaskSummary], sequences: SequenceShares, prices: Prices | None
) -> list[str]:
    warnings = [run.info.rerun_of.warning(len(tasks))] if run.info.rerun_of else []
    if left_out := sum(map(len, run.info.left_out.values())):
        warnings.append(
            f"This is not a score on the whole set, as {left_out:,} of its rows cannot be graded. "
            "`left_out` in run.json has their names and the causes."
        )
    if forks := sum(bool(each.fork_turn) for each in run.rollouts):
        warnings.append(
            f"{forks:,} of {len(run.rollouts):,} rollouts are forks, which begin with another's "
            "turns. So the mean is not a score of the model."
        )
    if prices and prices.prompt is None:
        warnings.append("The cost leaves out prompt tokens. Give --prompt-price.")
    if prices and prices.completion is None:
        warnings.append("The cost leaves out sampled tokens. Give --completion-price.")
    sampled = [each for each in run.attempts if each.turns and "replay" not in each.notes]
    uncounted = sum(not each.usage.prompt_tokens for each in sampled)
    if prices and uncounted:
        warnings.append(
            f"The cost leaves out {uncounted:,} of {len(run.attempts):,} attempts, as the "
            "server gave no token counts for them."
        )
    timeouts = [each.timing for each in run.rollouts if each.stop == "timeout"]
    waited = sum(timing.model > timing.agent / 2 for timing in timeouts)
    if waited and run.info.settings.get("clock") != "agent":
        warnings.append(
            f"{waited} of {len(timeouts)} timeouts were mostly spent waiting for the model, so "
            "they may measure the server's load. `--clock agent` leaves that wait out."
        )
    if absent := sum(not task.rollouts for task in tasks):
        warnings.append(f"{absent} of {len(tasks)} tasks have no result yet, and are in no mean.")
    if broken := sequences.warning(run.info.settings):
        warnings.append(broken)
    return warnings
