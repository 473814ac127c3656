"""What a rollout costs around its task, beside the bare calls and Harbor, in one run.

python benchmarks/rollouts.py overhead --harbor PATH_TO_ITS_COMMAND
python benchmarks/rollouts.py soak

`overhead` needs an engine with debian:bookworm-slim. docs/performance.md has the method.
"""

import argparse
import asyncio
import contextlib
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

import docker
import psutil

import tapdeck

IMAGE = "debian:bookworm-slim"
TASK = {
    "task.toml": f'[environment]\ndocker_image = "{IMAGE}"\nworkdir = "/tmp"\n',
    "instruction.md": "Make the file done.\n",
    "solution/solve.sh": "#!/bin/bash\ntouch done\n",
    "tests/test.sh": "#!/bin/bash\n[ -e done ] && echo 1 > /logs/verifier/reward.txt\n",
}
PHASES = ("setup", "agent", "tests")
NO_NETWORK = "services:\n  main:\n    network_mode: none\n    pull_policy: never\n"


def write_task(folder: Path) -> Path:
    for name, text in TASK.items():
        (folder / "task" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "task" / name).write_text(text)
    return folder / "task"


def bare_docker() -> None:
    client = docker.from_env()
    container = client.containers.run(IMAGE, ["sleep", "99"], detach=True, network_mode="none")
    container.exec_run("true")
    container.exec_run("true")
    container.remove(force=True)


def bare_bwrap() -> None:
    links = [f"--symlink usr/{name} /{name}" for name in ("bin", "lib", "lib64")]
    options = f"--unshare-all --overlay-src /usr --tmp-overlay /usr {' '.join(links)} --proc /proc"
    subprocess.run(["bwrap", *options.split(), "bash", "-c", "/bin/true; /bin/true"], check=True)


def lasting_cpu_seconds() -> float:
    """Of tapdeck and of those of its children that outlast a rollout, which are the warden."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    seconds = 0.0
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:2])
    return seconds


async def beside(folder: Path, sandbox: str, bare: Callable[[], None], count: int) -> float:
    """Time rollouts and the bare calls in turns. Returns the median seconds of a rollout."""
    [task] = tapdeck.load_tasks(write_task(folder))
    seconds = defaultdict[str, list[float]](list)
    settings = {"sandbox": sandbox, "network": "none", "out": folder / sandbox}
    async with tapdeck.Runner(agent="oracle", **settings) as runner:
        await runner.run(task)  # It unpacks the image, or starts the helper.
        cpu = lasting_cpu_seconds()
        for _ in range(count):
            began = time.perf_counter()
            rollout = await runner.run(task)
            middle = time.perf_counter()
            bare()
            seconds["bare"].append(time.perf_counter() - middle)
            seconds["rollout"].append(middle - began)
            assert rollout.reward == 1
            for phase in PHASES:
                seconds[phase].append(getattr(rollout.timing, phase))
        cpu = (lasting_cpu_seconds() - cpu) / count
    median = {name: statistics.median(each) for name, each in seconds.items()}
    ours, theirs = median["rollout"], median["bare"]
    print(f"{sandbox:7} {ours:.3f} s a rollout, {ours / theirs:.1f} x the bare {theirs:.4f} s")
    print(" " * 7, ", ".join(f"{phase} {median[phase]:.3f} s" for phase in PHASES))
    if sandbox == "bwrap":  # Under Docker the warden is no child, and the bare calls use our CPU.
        print(" " * 7, f"CPU of tapdeck and the warden, less its workers: {cpu:.3f} s")
    return ours


def harbor_trial(folder: Path, harbor: str) -> float:
    (folder / "offline.yaml").write_text(NO_NETWORK)
    options = "-p task -a oracle -e docker -n 1 -k 3 -o jobs -y --extra-docker-compose offline.yaml"
    quiet = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    command = [harbor, "run", *options.split()]
    subprocess.run(command, cwd=folder, env=os.environ | quiet, check=True, capture_output=True)
    seconds = []
    for path in folder.glob("jobs/*/*/result.json"):
        trial = json.loads(path.read_text())
        assert trial["verifier_result"]["rewards"] == {"reward": 1}
        began, ended = (datetime.fromisoformat(trial[k]) for k in ("started_at", "finished_at"))
        seconds.append((ended - began).total_seconds())
    return statistics.median(seconds)


async def overhead(folder: Path, arguments: argparse.Namespace) -> None:
    await beside(folder, "bwrap", bare_bwrap, 100)
    ours = await beside(folder, "docker", bare_docker, 20)
    if arguments.harbor:
        trial = harbor_trial(folder, arguments.harbor)
        print(f"Harbor  {trial:.1f} s a trial, {trial / ours:.0f} x tapdeck's on Docker")


async def soak(folder: Path, arguments: argparse.Namespace) -> None:
    [task], me, count = tapdeck.load_tasks(write_task(folder)), psutil.Process(), 0
    settings = {"image": "host", "concurrency": 4, "out": folder / "run", "keep_rollouts": 10}
    async with tapdeck.Runner(agent="oracle", **settings) as runner:
        for _ in range(10):
            async for rollout in runner.rollouts([task], samples=arguments.rollouts // 10):
                count += rollout.reward == 1
            family = [me, *me.children(recursive=True)]
            memory = sum(each.memory_info().rss for each in family) >> 20
            files = sum(each.num_fds() for each in family)
            print(f"{count} passed: {memory} MiB, {files} descriptors, {len(family)} processes")
    print(f"Processes left: {len(me.children(recursive=True))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=["overhead", "soak"])
    parser.add_argument("--harbor", help="the command of Harbor 0.25, in its own environment")
    parser.add_argument("--rollouts", type=int, default=10_000, help="for `soak`")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run({"overhead": overhead, "soak": soak}[arguments.which](Path(scratch), arguments))
