"""What the results of a Ray cluster cost its driver.

python benchmarks/ray_driver.py

Ray, the runner and all that the driver does are real. The node plays back a rollout that was
recorded first, since two cores cannot run rollouts as fast as a driver takes them.
docs/performance.md has the method.
"""

import argparse
import asyncio
import io
import itertools
import math
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import Any
from unittest import mock

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Keeps Ray on loopback. Its import reads it.

import psutil
import ray

import tapdeck
from tapdeck.concurrency import cancel_all
from tapdeck.worker import result_archive
from tapdeck.worker.base import AttemptSpec
from tapdeck.worker.ray import cluster, tapes
from tapdeck.worker.ray.node import Node, Upload

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.runner import kit

TURNS = 30
GROUP = 8
ROLLOUT_SECONDS = 600
LONG_TEST = "#!/bin/bash\nseq 20000\nseq 4000 > /logs/verifier/report\n" + kit.CHECK.format("true")


async def record(folder: Path, task: tapdeck.Task, turns: int) -> tapdeck.Rollout:
    source = random.Random(0)
    replies = [
        kit.shell(f"seq {start} {start + 500}", text=source.randbytes(600).hex())
        for start in source.sample(range(100_000, 900_000), turns - 1)
    ]
    async with kit.running([*replies, "Done."], folder) as (_, runner):
        rollout = await runner.run(task)
    assert (rollout.status, rollout.turns) == ("scored", turns), rollout
    return rollout


def archive_of(rollout: tapdeck.Rollout) -> bytes:
    file = io.BytesIO()
    result_archive.pack(rollout, "image", rollout.folder, file)
    return file.getvalue()


def playing_back(rollout: tapdeck.Rollout, seconds: float, at_once: int) -> type[Node]:
    """A node on which each attempt takes `seconds`, while its tape grows, and gives `rollout`."""
    archive = archive_of(rollout)
    tape = (rollout.folder / "tape.jsonl").read_bytes()

    class PlaybackNode(Node):
        def __init__(self) -> None:
            super().__init__()
            self._began: dict[str, float] = {}
            self._count = itertools.count()

        async def _attempt(self, spec: AttemptSpec, task: Upload) -> bytes:
            # The first groups end early, so that results come at a steady rate from the start.
            is_first = next(self._count) < at_once
            share = random.Random(spec.task.name).random() if is_first else 1
            self._began[spec.id] = time.monotonic()
            try:
                await asyncio.sleep(seconds * share)
            finally:
                del self._began[spec.id]
            return archive

        async def new_on_tapes(self, held: dict[str, tapes.Sizes]) -> dict[str, list[tapes.Tail]]:
            return {key: self._tails(key, held[key]) for key in held.keys() & self._began.keys()}

        def _tails(self, key: str, held: tapes.Sizes) -> list[tapes.Tail]:
            progress = (time.monotonic() - self._began[key]) / seconds if seconds else 0
            turns = math.floor(TURNS * progress + hash(key) % 100 / 100)
            offset = held.get("tape.jsonl", 0)
            data = tape[offset : len(tape) * turns // TURNS]
            return [tapes.Tail("tape.jsonl", offset, data)] if data else []

        async def _has_image(self, name: str) -> bool:
            return False

        async def fetch_ahead(self, key: str, task: Upload) -> None:
            self._begin(key, asyncio.Event().wait())

    return PlaybackNode


def copies_of(task: tapdeck.Task) -> Iterator[tapdeck.Task]:
    """Each has its own image, and its folder is sent to the node anew."""
    for number in itertools.count():
        name = f"task-{number}"
        environment = task.environment.model_copy(update={"image": name})
        yield task.model_copy(update={"name": name, "digest": name, "environment": environment})


@asynccontextmanager
async def runner_on(node: type[Node], at_once: int, out: Path) -> AsyncIterator[tapdeck.Runner]:
    settings = {"agent": "nop", "sandbox": "bwrap", "ray": "auto", "concurrency": at_once}
    with mock.patch.object(cluster, "Node", node):
        async with tapdeck.Runner(out=out, **settings) as runner:
            yield runner
    shutil.rmtree(out)


async def take(runner: tapdeck.Runner, tasks: Iterator[tapdeck.Task]) -> None:
    async with aclosing(runner.groups(tasks, GROUP)) as groups:
        async for group in groups:
            assert len(group.rollouts) == GROUP and not group.masked


async def flat_out(rollout: tapdeck.Rollout, task: tapdeck.Task, count: int, out: Path) -> None:
    tasks = copies_of(task)
    async with runner_on(playing_back(rollout, 0, 64), 64, out) as runner:
        await take(runner, itertools.islice(tasks, 4))
        began = time.perf_counter()
        cpu = time.process_time()
        await take(runner, itertools.islice(tasks, count // GROUP))
        cpu = time.process_time() - cpu
        seconds = time.perf_counter() - began
    tokens = sum(len(sequence.token_ids) for sequence in rollout.sequences)
    print(
        f"{rollout.turns} turns, {tokens:,} tokens, {len(archive_of(rollout)) / 1000:,.0f} KB: "
        f"{count / seconds:.0f} results a second, {1000 * cpu / count:.2f} ms of the driver's CPU",
        flush=True,
    )


async def steady(rollout: tapdeck.Rollout, task: tapdeck.Task, at_once: int, out: Path) -> None:
    node = playing_back(rollout, ROLLOUT_SECONDS, at_once)
    async with runner_on(node, at_once, out) as runner:
        idle_bytes = psutil.Process().memory_info().rss
        began = time.perf_counter()
        taking = asyncio.create_task(take(runner, copies_of(task)))
        while not taking.done() and begun_in(out) < at_once:
            await asyncio.sleep(0.5)
        print(f"{at_once:,} rollouts began in {time.perf_counter() - began:.0f} s", flush=True)
        await asyncio.sleep(cluster.COPY_TAPES_EVERY)
        runner.metrics()
        began = time.perf_counter()
        cpu = time.process_time()
        await asyncio.sleep(3 * cluster.COPY_TAPES_EVERY)
        seconds = time.perf_counter() - began
        share = (time.process_time() - cpu) / seconds
        grown = psutil.Process().memory_info().rss - idle_bytes
        if taking.done():
            taking.result()
        print(
            f"{at_once:,} at once: {runner.metrics()['scored'] / seconds:.0f} results a second, "
            f"{share:.2f} of a core, {grown >> 20} MiB above idle",
            flush=True,
        )
        await cancel_all([taking])


def begun_in(out: Path) -> int:
    """The driver makes a rollout's folder as it sends it to a node."""
    return len(os.listdir(out / "rollouts")) if (out / "rollouts").exists() else 0  # noqa: PTH208


async def main(folder: Path, arguments: argparse.Namespace) -> None:
    short_task = kit.make_task(folder / "short")
    long_task = kit.make_task(folder / "long", files={"tests/test.sh": LONG_TEST})
    short = await record(folder / "short", short_task, 1)
    long = await record(folder / "long", long_task, TURNS)
    options: dict[str, Any] = {"object_store_memory": 500 << 20, "include_dashboard": False}
    ray.init("local", num_cpus=1, _temp_dir=str(folder), logging_level="ERROR", **options)
    try:
        if arguments.results:
            await flat_out(short, short_task, arguments.results, folder / "run")
            await flat_out(long, long_task, arguments.results, folder / "run")
        if arguments.at_once:
            await steady(long, long_task, arguments.at_once, folder / "run")
    finally:
        ray.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=int, default=1200, help="for each of the runs flat out")
    parser.add_argument("--at-once", type=int, default=10_000, help="for the steady run")
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # Ray's sockets need a short path.
        asyncio.run(main(Path(scratch), parser.parse_args()))
