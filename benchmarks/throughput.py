"""How busy a training loop keeps its model servers. The servers and the agent's work are simulated.

python benchmarks/throughput.py                                 # the servers' slots set the limit
python benchmarks/throughput.py --slots 64 --cache 1000000      # their prefix caches do

The first takes about 25 minutes. docs/performance.md has the method.
"""

import argparse
import asyncio
import itertools
import json
import shlex
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from simulation.engine import PREFILL_SECONDS, step_seconds
from simulation.servers import Servers
from simulation.trace import CONTEXT_LENGTH, SYSTEM_TOKENS, Trace

import tapdeck
from tapdeck.worker import local

GROUP = 8
LOOPS = ("naive", "fixed", "auto")
AGENT = (Path(__file__).parent / "simulation" / "agent.py").read_text()


def tasks(trace: Trace, speed: float) -> Iterator[tapdeck.Task]:
    async def tests(seconds: float, episode: tapdeck.Episode) -> float:
        ended = await episode.sandbox.run(f"sleep {seconds / speed:.3f}")
        return float(ended.code == 0)

    for name in map("task-{}".format, itertools.count()):
        prompts = [{"tokens": SYSTEM_TOKENS}, {"tokens": trace.task_tokens, "task": name}]
        yield tapdeck.Task(
            name=name,
            instruction="\n".join(map(json.dumps, prompts)),
            setup=f"sleep {trace.setup_seconds(name) / speed:.3f}",
            reward=partial(tests, trace.test_seconds(name)),
        )


async def whole_batches(
    runner: tapdeck.Runner, upcoming: Iterator[tapdeck.Task], size: int
) -> AsyncIterator[list[tapdeck.Group]]:
    while True:
        batch = itertools.islice(upcoming, size)
        yield await asyncio.gather(*(runner.group(task, GROUP) for task in batch))


async def streamed_batches(
    runner: tapdeck.Runner, upcoming: Iterator[tapdeck.Task], size: int
) -> AsyncIterator[list[tapdeck.Group]]:
    async with aclosing(runner.groups(upcoming, GROUP)) as stream:
        while True:
            yield [await anext(stream) for _ in range(size)]


@dataclass
class Row:
    name: str
    sampled: float
    """Tokens in a second."""
    rollouts: float
    """In an hour."""
    step: float
    busy: float
    filled: float
    hits: float
    uncached: float
    """As a ratio to a cache that all replicas share, and that never evicts."""

    def show(self, ideal: "Row", remark: str = "") -> None:
        print(
            f"{self.name:<10} {self.rollouts:>13,.0f} {self.sampled / ideal.sampled:>8.2f} "
            f"{self.step:>7,.0f} {self.busy:>6.1%} {self.filled:>6.1%} {self.hits:>6.1%} "
            f"{self.uncached:>8.2f}  {remark}",
            flush=True,
        )


HEADER = "           Rollouts/hour Of ideal  Step s   Busy Filled   Hits Uncached"


def ideal_row(trace: Trace, options: argparse.Namespace) -> Row:
    """Every slot is always filled, nothing is prefilled twice, and updates cost nothing."""
    count = 2000
    prompt = sampled = 0
    uncached = count * trace.task_tokens
    for task, sample in itertools.product(range(count), range(GROUP)):
        length = SYSTEM_TOKENS + trace.task_tokens
        turns = trace.turns(f"task-{task}", sample)
        for turn in turns:
            prompt += length
            sampled += turn.reply_tokens
            length += turn.reply_tokens + turn.result_tokens
        uncached += sum(turn.result_tokens for turn in turns[:-1])
    work = uncached * PREFILL_SECONDS + sampled * step_seconds(options.slots) / options.slots
    seconds = work / options.replicas
    step = seconds / count * options.batch
    rollouts = count * GROUP / seconds * 3600
    return Row("ideal", sampled / seconds, rollouts, step, 1, 1, 1 - uncached / prompt, 1)


async def measure(name: str, trace: Trace, options: argparse.Namespace) -> tuple[Row, str]:
    """A stream's first step is left out, since it starts from an empty pipeline."""
    servers = Servers(trace, options.replicas, options.slots, options.cache, options.speed)
    is_naive = name == "naive"
    batches = whole_batches if is_naive else streamed_batches
    with tempfile.TemporaryDirectory() as out:
        async with (
            servers.serving() as (replicas, balancer),
            tapdeck.Runner(
                agent="command",
                agent_command=f"python3 -IS -c {shlex.quote(AGENT)}",
                sandbox="bwrap",
                image="host",
                network="none",
                tokens="off",
                upstream=balancer if is_naive else replicas,
                concurrency=None if name == "auto" else options.concurrency,
                out=out,
            ) as runner,
            aclosing(batches(runner, tasks(trace, options.speed), options.batch)) as stream,
        ):

            async def step(version: int) -> None:
                for group in await anext(stream):
                    assert group.rewards == [1] * GROUP, group.masked
                    assert all(each.stop == "completed" for each in group.rollouts)
                await asyncio.sleep(options.train_seconds / options.speed)
                await runner.set_version(version)

            if not is_naive:
                await step(0)
            first_step = servers.now
            before = servers.totals()
            runner.metrics()
            began, cpu = time.monotonic(), time.process_time()
            measured = []
            for version in range(1, options.steps + 1):
                await step(version)
                measured.append(runner.metrics())
            cpu_share = (time.process_time() - cpu) / (time.monotonic() - began)
            totals = servers.totals() - before
    counts = sum(map(Counter, measured), Counter())
    assert not counts["masked"] and not counts["cancelled"], counts
    seconds = totals["seconds"] / options.replicas
    row = Row(
        name,
        sampled=totals["sampled"] / seconds,
        rollouts=counts["scored"] / seconds * 3600,
        step=seconds / options.steps,
        busy=totals["busy"] / totals["seconds"],
        filled=totals["filled"] / totals["seconds"],
        hits=1 - totals["uncached"] / totals["prompt"],
        uncached=totals["uncached"] / totals["ideal_uncached"],
    )
    concurrency = statistics.fmean(each["concurrency"] for each in measured)
    remark = f"concurrency {concurrency:.0f}, {cpu_share:.0%} of a core"
    return row, remark + ("" if is_naive else f", first step {first_step:,.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--loops", nargs="+", choices=LOOPS, default=LOOPS)
    add("--replicas", type=int, default=4)
    add("--slots", type=int, default=8, help="requests that a replica runs at once")
    add("--cache", type=int, default=2_000_000, help="tokens in a replica's cache")
    add("--concurrency", type=int, default=64, help="of the naive and the fixed loop")
    add("--batch", type=int, default=16, help=f"groups of {GROUP} in a step")
    add("--steps", type=int, default=4)
    add("--train-seconds", type=float, default=60)
    add("--task-tokens", type=int, default=Trace.task_tokens)
    add("--most-turns", type=int, default=Trace.most_turns)
    add("--seed", type=int, default=0)
    add("--speed", type=float, default=15, help="simulated seconds in a real one")
    options = parser.parse_args()
    for name in ("replicas", "slots", "concurrency", "batch", "steps", "most_turns", "speed"):
        if getattr(options, name) <= 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0.")
    if options.cache < CONTEXT_LENGTH:
        parser.error(f"--cache must hold the longest context, of {CONTEXT_LENGTH} tokens.")
    local.POLL_SECONDS /= options.speed
    trace = Trace(options.seed, options.task_tokens, options.most_turns)
    ideal = ideal_row(trace, options)
    print(HEADER)
    ideal.show(ideal)
    for name in options.loops:
        row, remark = asyncio.run(measure(name, trace, options))
        row.show(ideal, remark)


if __name__ == "__main__":
    main()
