"""What a new process pays: to import tapdeck, to print its help, and to finish a first rollout.

python benchmarks/cold_start.py
python benchmarks/cold_start.py --empty-cache
python benchmarks/cold_start.py --sandbox docker --image debian:bookworm-slim

`--empty-cache` installs Pi in each round, so it needs npm and its registry.
docs/performance.md has the method.
"""

import argparse
import asyncio
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import tapdeck
from tapdeck.models.scripted import ScriptedModel

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.harnesses import agents

COMMANDS = {
    "python -c pass": ["-c", "pass"],
    "import tapdeck": ["-c", "import tapdeck"],
    "tapdeck --help": ["-m", "tapdeck", "--help"],
}


async def seconds_for(*arguments: str, env: dict[str, str] | None = None) -> float:
    began = time.perf_counter()
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, *arguments),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        env=os.environ | (env or {}),
    )
    output, _ = await process.communicate()
    assert process.returncode == 0, output.decode()
    return time.perf_counter() - began


async def one_run(url: str, options: argparse.Namespace) -> dict[str, float]:
    """Three rollouts, one at a time, from a new process."""
    with tempfile.TemporaryDirectory() as folder:
        env = {"TAPDECK_CACHE": f"{folder}/cache"} if options.empty_cache else {}
        command = "-m tapdeck run starter --max-tasks 1 --samples 3 --concurrency 1 --agent pi"
        command += f" --sandbox {options.sandbox} --image {options.image} --network none"
        began = time.time()
        whole = await seconds_for(
            *command.split(), "--upstream", url, "--out", f"{folder}/run", env=env
        )
        first, _, last = [each.timing for each in tapdeck.load_run(f"{folder}/run").rollouts]
    return {
        "a later rollout": last.total,
        "before the first": first.started - began,
        "the first result": first.started + first.total - began,
        "after the last": began + whole - last.started - last.total,
    }


def show(rounds: list[dict[str, float]]) -> None:
    """Medians, with their ratios to the first of them."""
    medians = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
    unit = next(iter(medians.values()))
    for name, seconds in medians.items():
        print(f"{name:18} {seconds:7.3f} s {seconds / unit:6.1f} x")


async def main(options: argparse.Namespace) -> None:
    rounds = []
    for _ in range(3 * options.rounds):
        rounds.append({name: await seconds_for(*each) for name, each in COMMANDS.items()})
    show(rounds)
    async with ScriptedModel(agents.runs("true")) as model:
        if not options.empty_cache:
            await one_run(model.url, options)  # It fills the caches.
        show([await one_run(model.url, options) for _ in range(options.rounds)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sandbox", default="bwrap")
    parser.add_argument("--image", default="host")
    parser.add_argument("--empty-cache", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    asyncio.run(main(parser.parse_args()))
