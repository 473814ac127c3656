"""The endpoint's cost, beside verifiers and nginx in one run. docs/performance.md has the method.

python benchmarks/proxy.py cpu --verifiers PATH_TO_ITS_PYTHON
python benchmarks/proxy.py scale
python benchmarks/proxy.py growth
"""

import argparse
import asyncio
import json
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx
import psutil
from agent_load import Workload, play

HERE = Path(__file__).parent
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
http {
  access_log off; client_max_body_size 64m; client_body_buffer_size 1m;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .;
  scgi_temp_path .;
  upstream model { server UPSTREAM; keepalive 64; }
  server {
    listen 127.0.0.1:PORT;
    location / {
      proxy_pass http://model; proxy_http_version 1.1; proxy_buffering off;
      proxy_set_header Connection "";
    }
  }
}
"""


@dataclass
class Target:
    process: psutil.Process
    url: str
    keys: list[str]
    folder: Path | None = None


@dataclass
class Measure:
    cpu_ms: float
    first_token_ms: float
    failed: int
    peak_mb: float
    grown_mb: float
    disk_mb: float


@contextmanager
def started(*command: object, port: int | None = None) -> Iterator[psutil.Popen]:
    process = psutil.Popen([str(part) for part in command], stdout=subprocess.PIPE)
    try:
        while port and socket.socket().connect_ex(("127.0.0.1", port)):
            if process.poll() is not None:
                sys.exit(f"{command[0]} did not start.")
            time.sleep(0.1)
        yield process
    finally:
        process.terminate()
        process.wait()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def direct(workload: Workload) -> Iterator[Target]:
    port, script = free_port(), HERE / "paced_model.py"
    with started(
        sys.executable, script, port, workload.tokens, workload.pace, port=port
    ) as process:
        yield Target(process, f"http://127.0.0.1:{port}/v1", ["none"] * workload.sessions)


@contextmanager
def tapdeck(model: Target, *flags: str) -> Iterator[Target]:
    port = free_port()
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "tapdeck", "serve", "--upstream", model.url, "--out", out]
        with (
            started(*command, "--port", port, *flags, port=port) as process,
            httpx.Client() as http,
        ):
            url = f"http://127.0.0.1:{port}"
            keys = [http.post(f"{url}/sessions").json()["api_key"] for _ in model.keys]
            yield Target(process, f"{url}/v1", keys, Path(out))


@contextmanager
def nginx(model: Target) -> Iterator[Target]:
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        config = NGINX.replace("UPSTREAM", model.url.split("/")[2]).replace("PORT", str(port))
        Path(folder, "nginx.conf").write_text(config)
        with started("nginx", "-p", folder, "-c", "nginx.conf", port=port) as process:
            yield Target(process, f"http://127.0.0.1:{port}/v1", model.keys)


@contextmanager
def verifiers(model: Target, python: str) -> Iterator[Target]:
    with started(python, HERE / "verifiers_peer.py", model.url, len(model.keys)) as process:
        yield Target(process, **json.loads(process.stdout.readline()))


def measure(workload: Workload, starting: AbstractContextManager[Target]) -> Measure:
    with starting as target:
        return measure_running(workload, target)


def measure_running(workload: Workload, target: Target) -> Measure:
    process = target.process
    cpu, memory = sum(process.cpu_times()[:2]), process.memory_info().rss
    outcome = asyncio.run(play(workload, target.url, target.keys))
    if not outcome.first_tokens:
        sys.exit(f"Every turn failed: {outcome.failures[0]}")
    peak = int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10
    files = target.folder.rglob("*.jsonl") if target.folder else ()
    return Measure(
        cpu_ms=1000 * (sum(process.cpu_times()[:2]) - cpu) / len(outcome.first_tokens),
        first_token_ms=1000 * statistics.median(outcome.first_tokens),
        failed=len(outcome.failures),
        peak_mb=peak / 2**20,
        grown_mb=(peak - memory) / 2**20,
        disk_mb=sum(file.stat().st_size for file in files) / 2**20,
    )


def cpu(arguments: argparse.Namespace) -> None:
    workload, rounds = Workload(), defaultdict(list)
    with direct(workload) as model:
        rivals = {"nginx": partial(nginx, model)}
        if arguments.verifiers:
            rivals["verifiers"] = partial(verifiers, model, arguments.verifiers)
        ours = {
            "live": partial(tapdeck, model),
            "held": partial(tapdeck, model, "--delivery", "held"),
            "whole replies": partial(tapdeck, model, "--delivery", "held", "--whole-replies"),
            "live, no ids": partial(tapdeck, model, "--tokens", "off"),
        }
        for _ in range(arguments.rounds):
            rounds["direct"].append(measure_running(workload, model))
            rounds["direct, with ids"].append(measure_running(Workload(asks_for_ids=True), model))
            for name, start in (rivals | ours).items():
                rounds[name].append(measure(workload, start()))

    def median(name: str, figure: str) -> float:
        return statistics.median(getattr(each, figure) for each in rounds[name])

    def first_token(name: str) -> str:
        ratio = median(name, "first_token_ms") / median("direct", "first_token_ms")
        return f"first token {ratio:5.2f} x direct"

    print(f"direct, with ids: {first_token('direct, with ids')}")
    for name in rivals | ours:
        cost, costs = median(name, "cpu_ms"), [each.cpu_ms for each in rounds[name]]
        ratios = "".join(f"  {cost / median(rival, 'cpu_ms'):6.3f} x {rival}" for rival in rivals)
        print(
            f"{name:14} {cost:5.1f} ms CPU a turn ({min(costs):.1f} to {max(costs):.1f}){ratios}"
            f"  {first_token(name)}  {sum(each.failed for each in rounds[name])} failed"
        )


def scale(arguments: argparse.Namespace) -> None:
    workload = Workload(sessions=2000, turns=5, pace=0.2)
    with direct(workload) as model:
        result = measure(workload, tapdeck(model, "--delivery", "held"))
    print(
        f"2,000 sessions: {result.failed} of 10,000 turns failed, {result.peak_mb:.0f} MiB at most"
    )


def growth(arguments: argparse.Namespace) -> None:
    results = []
    for workload in (Workload(turns=turns, pace=0.002) for turns in (10, 100)):
        with direct(workload) as model:
            results.append(measure(workload, tapdeck(model, "--delivery", "held")))
    few, many = results
    print(
        f"Ten times the turns: {many.disk_mb / few.disk_mb:.1f} x the disk, "
        f"{many.grown_mb / few.grown_mb:.1f} x the memory above idle, {many.failed} failed"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=["cpu", "scale", "growth"])
    parser.add_argument("--verifiers", help="the Python of an environment with verifiers 0.4.0")
    parser.add_argument("--rounds", type=int, default=3, help="for `cpu`")
    arguments = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    {"cpu": cpu, "scale": scale, "growth": growth}[arguments.which](arguments)
