"""What a real agent costs to start and to run, as tapdeck prepares it and unprepared.

python benchmarks/agent_start.py opencode
python benchmarks/agent_start.py opencode --without BUN_JSC_useFTLJIT

It needs bubblewrap. docs/performance.md has the method.
"""

import argparse
import asyncio
import re
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.harnesses import agents

TEXT = "Next I will look at the numbers. " * 10


@dataclass
class Cost:
    cpu_seconds: float
    peak_mb: float


def cost_so_far(agent: str) -> Cost:
    """The CPU time includes the commands that the agent has run."""
    family = psutil.Process().children(recursive=True)
    [process] = [each for each in family if each.name() == agent]
    status = Path(f"/proc/{process.pid}/status").read_text()
    peak_kb = int(re.findall(r"VmHWM:\s+(\d+)", status)[0])
    return Cost(sum(process.cpu_times()[:4]), peak_kb / 1024)


async def costs_at_each_request(agent: str, turns: int) -> list[Cost]:
    steps = agents.runs(*[lambda body: agents.shell(body, "seq 500", TEXT)] * (turns - 1))
    costs = []

    def script(body: dict[str, Any]) -> Any:
        if "bash" in agents.tool_names(body):
            costs.append(cost_so_far(agent))
        return steps(body)

    with tempfile.TemporaryDirectory() as out:
        model = {"context_length": 1 << 20}  # So that no rollout is compacted.
        rollout, _ = await agents.roll_out(agent, script, agents.task(), out, model=model)
    assert (rollout.stop, len(costs)) == ("completed", turns), rollout
    return costs


def show(label: str, prepared: list[Cost], plain: list[Cost]) -> None:
    for field in ("cpu_seconds", "peak_mb"):
        ours = statistics.median(getattr(cost, field) for cost in prepared)
        theirs = statistics.median(getattr(cost, field) for cost in plain)
        print(
            f"{label:14} {field:12} {ours:7.2f}, {ours / theirs:.2f} x the unprepared {theirs:.2f}"
        )


async def main(agent: str, turns: int, rounds: int, without: list[str]) -> None:
    prepared, plain = [], []
    for _ in range(rounds):
        prepared.append(await costs_at_each_request(agent, turns))
        with agents.unprepared(agent, without):
            plain.append(await costs_at_each_request(agent, turns))
    for label, request in (("first request", 0), (f"request {turns}", -1)):
        show(label, [each[request] for each in prepared], [each[request] for each in plain])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agent", choices=["opencode", "pi"])
    parser.add_argument("--turns", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--without", nargs="+", choices=agents.FOR_SPEED, default=agents.FOR_SPEED)
    arguments = parser.parse_args()
    asyncio.run(main(arguments.agent, arguments.turns, arguments.rounds, arguments.without))
