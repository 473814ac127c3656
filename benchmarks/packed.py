"""How soon a run of a large packed set has a result, and in how much memory.

python benchmarks/packed.py [--tasks 100000]

It needs bubblewrap and pyarrow. docs/performance.md has the method.
"""

import argparse
import gzip
import io
import os
import random
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path

import psutil
import pyarrow
import pyarrow.parquet

import tapdeck

SMALL = 1000
END = bytes(1024)


def tasks(count: int) -> Iterator[tuple[str, dict[str, bytes]]]:
    chance = random.Random(0)
    for number in range(count):
        name = f"task-{number:06}"
        files = {
            "environment/Dockerfile": b"FROM debian:bookworm-slim\n",
            "instruction.md": b"Make the file done. " + chance.randbytes(500).hex().encode(),
            "solution/solve.sh": b"#!/bin/bash\ntouch done\n",
            "task.toml": f'[task]\nname = "bench/{name}"\n[agent]\ntimeout_sec = 60\n'.encode(),
            "tests/test.sh": b"#!/bin/bash\n[ -e done ] && echo 1 > /logs/verifier/reward.txt\n",
        }
        yield name, files


def tar_members(prefix: str, files: dict[str, bytes]) -> bytes:
    members = io.BytesIO()
    for name, data in files.items():
        info = tarfile.TarInfo(prefix + name)
        info.size = len(data)
        members.write(info.tobuf() + data + bytes(-len(data) % 512))
    return members.getvalue()


def write_tar(path: Path, count: int) -> None:
    with gzip.open(path, "wb", compresslevel=1) as file:
        for name, files in tasks(count):
            file.write(tar_members(f"{name}/", files))
        file.write(END)


def write_zip(path: Path, count: int) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, files in tasks(count):
            for file, data in files.items():
                archive.writestr(f"{name}/{file}", data)


def write_parquet(path: Path, count: int) -> None:
    rows = [
        {"path": name, "task_binary": gzip.compress(tar_members("", files) + END, 1)}
        for name, files in tasks(count)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


def first_result(path: Path, out: Path) -> str:
    command = [sys.executable, "-m", "tapdeck", "run", str(path), "--out", str(out)]
    command += ["--agent", "oracle", "--image", "host", "--concurrency", "1"]
    results = out / "results.jsonl"
    started = time.monotonic()
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        while not (results.exists() and results.stat().st_size):
            if process.poll() is not None:
                sys.exit(process.communicate()[1].decode())
            time.sleep(0.05)
        seconds = time.monotonic() - started
        cpu = sum(psutil.Process(process.pid).cpu_times()[:2])
        status = Path(f"/proc/{process.pid}/status").read_text()
        peak_mb = int(status.split("VmHWM:")[1].split()[0]) / 1024
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert tapdeck.load_run(out).attempts[0].reward == 1
    return f"{seconds:5.1f} s, {cpu:5.1f} CPU s, {peak_mb:4.0f} MB at the peak"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=100_000)
    large = parser.parse_args().tasks
    writers = {"tar.gz": write_tar, "zip": write_zip, "parquet": write_parquet}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TAPDECK_CACHE"] = f"{scratch}/cache"
        for suffix, write in writers.items():
            for count in (SMALL, large):
                write(path := Path(scratch, f"{count}.{suffix}"), count)
                result = first_result(path, Path(scratch, f"run-{path.name}"))
                size_mb = path.stat().st_size / 2**20
                print(f"{suffix:8}{count:8,} tasks, {size_mb:4.0f} MB: {result}", flush=True)


if __name__ == "__main__":
    main()
