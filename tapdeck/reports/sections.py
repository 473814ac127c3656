"""A summary in words and tables. To add to the report, write a function and list it in SECTIONS."""

from collections.abc import Callable, Iterator

from tapdeck.reports.document import (
    Block,
    Line,
    Table,
    as_csv,
    brief,
    counted,
    listed,
    number,
    share,
    span,
    tally,
)
from tapdeck.reports.forks import rates_table
from tapdeck.reports.summary import Cause, Summary, TaskSummary
from tapdeck.reports.toolcalls import describe_toolcalls

MAX_CAUSES = 5
MAX_FORKS = 30
_PARTS = {"slot": "waiting for a slot", "agent_start": "agent start"}


def describe(summary: Summary, most_tasks: int | None = None) -> list[Block]:
    """The score comes last, where a terminal leaves it in view."""
    blocks = [*_tasks(summary, most_tasks)]
    return blocks + [block for section in SECTIONS for block in section(summary)]


def tasks_csv(summary: Summary) -> str:
    columns = [name for name in TaskSummary.model_fields if name != "stops"]
    return as_csv(columns, ([getattr(task, name) for name in columns] for task in summary.tasks))


def _tasks(summary: Summary, most: int | None) -> Iterator[Block]:
    yield Line(" · ".join(filter(None, [summary.run, summary.agent, summary.model])), "strong")
    every = [task for task in summary.tasks if task.rollouts]
    tasks = every
    if most is not None and len(tasks) > most:
        tasks = sorted(tasks, key=lambda task: (task.mean is not None, task.mean))[:most]
    rows = [
        [
            task.task,
            number(task.mean),
            f"{task.passed}/{task.scored}",
            task.masked or "",
            number(task.turns, ".1f"),
            number(task.completion_tokens, ",.0f"),
            number(task.seconds, ",.1f"),
            tally(task.stops),
        ]
        for task in tasks
    ]
    if rows:
        numbers = [">Reward", ">Passed", ">Masked", ">Turns", ">Sampled", ">Seconds"]
        yield Table(["Task", *numbers, "Stops"], rows)
    if len(tasks) < len(every):
        yield Line(f"The lowest {most} of {len(every):,} tasks. `tapdeck report --all` lists each.")


def _groups(summary: Summary) -> Iterator[Block]:
    if summary.toolcalls:  # Its families are the groups.
        yield from describe_toolcalls(summary.toolcalls)
    # Groups of one task would only repeat the tasks' table.
    elif len(summary.groups) > 1 and any(each.tasks > 1 for each in summary.groups):
        rows = [[g.group, g.tasks, number(g.mean), span(g.interval)] for g in summary.groups]
        yield Table(["Group", ">Tasks", ">Reward", ">95% interval"], rows)


def _pass_rates(summary: Summary) -> Iterator[Block]:
    if len(summary.pass_rates) > 1:
        rows = [
            [r.k, number(r.pass_at_k), number(r.pass_all_k), r.tasks] for r in summary.pass_rates
        ]
        yield Table([">k", ">pass@k", ">pass^k", ">Tasks"], rows)
    elif summary.pass_rates:
        yield Line(f"pass@1: {number(summary.pass_rates[0].pass_at_k)}")


def _endings(summary: Summary) -> Iterator[Block]:
    if len(summary.rewards) > 1:
        means = [f"{name} {number(value)}" for name, value in summary.rewards.items()]
        yield Line(f"Rewards: {listed(means, 600)}")
    if summary.stops:
        yield Line(f"Stops: {tally(summary.stops)}")
    if summary.flags:
        yield Line(f"Flags: {tally(summary.flags)}")


def _usage(summary: Summary) -> Iterator[Block]:
    usage = summary.usage
    if not summary.turns and not usage.retries:
        return
    cost = "" if summary.cost is None else f"; cost {summary.cost:,.4f}"
    yield Line(
        f"Tokens: {usage.prompt_tokens:,} prompt ({usage.cached_tokens:,} cached), "
        f"{usage.completion_tokens:,} sampled{cost}"
    )
    yield Line(
        f"Replies: {summary.turns:,}, of which {usage.cut_replies:,} cut by length "
        f"({share(usage.cut_replies, summary.turns)}); {counted(usage.retries, 'call')} retried"
    )
    if usage.tool_calls:
        yield Line(
            f"Tool calls: {usage.tool_calls:,}, of which {usage.malformed_tool_calls:,} malformed "
            f"({share(usage.malformed_tool_calls, usage.tool_calls)})"
        )


def _sequences(summary: Summary) -> Iterator[Block]:
    found = summary.sequences
    if found.rollouts:
        yield Line(
            f"One sequence: {found.one_sequence:,} of {counted(found.rollouts, 'rollout')} "
            f"({share(found.one_sequence, found.rollouts)}); one row for each would drop "
            f"{share(found.dropped_tokens, found.sampled_tokens)} of the sampled tokens"
        )


def _forks(summary: Summary) -> Iterator[Block]:
    if summary.forks:
        yield rates_table(summary.forks[:MAX_FORKS])
    if len(summary.forks) > MAX_FORKS:
        yield Line(f"The first {MAX_FORKS} of {len(summary.forks):,} forks. --json lists each.")


def _resumed(summary: Summary) -> Iterator[Block]:
    if summary.resumed:
        yield Line(
            f"Resumed: {counted(summary.resumed, 'rollout')}, which saved "
            f"{counted(summary.resumed_tokens, 'sampled token')}"
        )


def _time(summary: Summary) -> Iterator[Block]:
    if total := sum(summary.time.values()):
        shares = {_PARTS.get(name, name): spent / total for name, spent in summary.time.items()}
        parts = (f"{name} {part:.0%}" for name, part in shares.items() if part >= 0.005)
        each = total / max(1, summary.timed_attempts)
        yield Line(f"Time: {each:,.1f} s a rollout; {', '.join(parts)}")
    if summary.advice:
        yield Line(summary.advice["text"])


def _failures(summary: Summary) -> Iterator[Block]:
    if summary.verifier_failures:
        yield _causes("No test result", summary.verifier_failures)
    if summary.masked_causes:
        yield _causes("Masked", summary.masked_causes)


def _causes(title: str, causes: list[Cause]) -> Table:
    rows = [[c.count, c.blame, c.kind, brief(c.example, 300)] for c in causes[:MAX_CAUSES]]
    if rest := causes[MAX_CAUSES:]:
        rows.append([sum(each.count for each in rest), "", counted(len(rest), "other cause"), ""])
    return Table([f">{title}", "Blame", "Kind", "Example"], rows)


def _score(summary: Summary) -> Iterator[Block]:
    tasks = counted(sum(task.scored > 0 for task in summary.tasks), "task")
    interval = f" (95% interval {span(summary.interval)})" if summary.interval else ""
    over = f"{counted(summary.scored, 'scored rollout')} of {tasks}"
    if summary.rerun_of:
        over += f" picked from {summary.rerun_of.whole_set:,}"
    score = f"Mean reward: {number(summary.mean)}{interval} over {over}"
    yield Line(score if summary.scored else "Mean reward: none, as no rollout has one", "strong")
    blames = f" ({tally(summary.masked_by_blame)})" if summary.masked_by_blame else ""
    yield Line(
        f"Masked: {summary.masked:,} of {summary.rollouts:,}{blames}. "
        f"Mean with masked as zero: {number(summary.mean_masked_as_zero)}"
    )
    apart = {
        "given the failure reward for want of a test result": sum(
            cause.count for cause in summary.verifier_failures
        ),
        "recorded without a reward": summary.unrewarded,
        "cancelled": summary.cancelled,
        "unfinished": summary.unfinished,
        "replaced by a later attempt": summary.retried,
    }
    if any(apart.values()):
        yield Line(f"Rollouts: {tally({name: n for name, n in apart.items() if n})}")
    yield from (Line(warning, "warning") for warning in summary.warnings)


SECTIONS: list[Callable[[Summary], Iterator[Block]]] = [
    _groups,
    _pass_rates,
    _forks,
    _failures,
    _endings,
    _usage,
    _resumed,
    _sequences,
    _time,
    _score,
]
