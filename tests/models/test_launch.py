import asyncio
import json
import logging
import os
import sys

import psutil
import pytest

from tapdeck.errors import TapdeckError, UsageError
from tapdeck.models import catalogue, launch, parsers
from tapdeck.models.launch import serve_model
from tests.models.test_parsers import model_folder
from tests.models.test_scripted import post

# A stand-in for vLLM, which needs a GPU. Like the real one, it has a worker process.
VLLM = """
import asyncio, json, os, pathlib, subprocess, sys, time
from tapdeck.models.scripted import ScriptedModel

if "--crash" in sys.argv:
    sys.exit("ValueError: No available memory for the cache blocks.\\n" + "noise\\n" * 20)
if "--download" in sys.argv:
    time.sleep(0.3)
    part = pathlib.Path(os.environ["HF_HUB_CACHE"], "models--Qwen--Qwen3-8B/part")
    part.write_bytes(bytes(10**7))
    time.sleep(0.6)
worker = subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 100"])
print(json.dumps({"arguments": sys.argv[1:], "pids": [os.getpid(), worker.pid]}), flush=True)

async def main():
    port = int(sys.argv[sys.argv.index("--port") + 1])
    async with ScriptedModel(["ok"], name="alias", port=port):
        await asyncio.Event().wait()

asyncio.run(main())
"""
OWNER = """
import asyncio, pathlib, sys
from tapdeck.models.launch import serve_model

async def main():
    async with serve_model(
        "Qwen/Qwen3-8B", vllm_args=["--tool-call-parser=hermes"], log=pathlib.Path(sys.argv[1])
    ):
        print("ready", flush=True)
        await asyncio.Event().wait()

asyncio.run(main())
"""


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return tmp_path / "model.log"


@pytest.fixture
def gpu(tmp_path, monkeypatch, log):
    programs = {"vllm": f"#!{sys.executable}{VLLM}", "nvidia-smi": "#!/bin/sh\necho GPU 0: test"}
    for name, text in programs.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "models--Qwen--Qwen3-8B/snapshots/main/config.json").mkdir(parents=True)
    monkeypatch.setattr(parsers, "_download", lambda *_: model_folder(tmp_path / "files", "qwen3"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")


async def until_gone(pids):
    def lives(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    async with asyncio.timeout(20):
        while any(map(lives, pids)):
            await asyncio.sleep(0.05)


async def test_the_embedded_engine_serves_a_checkpoint(checkpoint, log):
    log.write_text("Serving an earlier run at http://127.0.0.1:1/v1\n")
    async with serve_model(checkpoint, context_length=64, log=log) as server:
        assert (await post(server, "/tokenize")).json()["max_model_len"] == 64
        assert (await post(server, max_tokens=2)).json()["model"] == checkpoint


async def test_vllm_gets_a_parser_and_is_stopped(gpu, log, caplog, monkeypatch):
    monkeypatch.setattr(launch, "PROGRESS_INTERVAL", 0.1)
    caplog.set_level(logging.INFO)
    started = serve_model("Qwen/Qwen3-8B", vllm_args=["--download"], context_length=99, log=log)
    async with started as server:
        assert (server.name, (await post(server)).status_code) == ("alias", 200)
    seen = json.loads(log.read_text())
    options = "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3"
    options += " --max-model-len 99 --download"
    assert seen["arguments"][6:] == options.split()
    assert "Downloading Qwen/Qwen3-8B: 10 MB" in caplog.text
    await until_gone(seen["pids"])


async def test_the_server_dies_with_a_killed_owner(gpu, log):
    pipe = asyncio.subprocess.PIPE
    owner = await asyncio.create_subprocess_exec(sys.executable, "-c", OWNER, log, stdout=pipe)
    assert await owner.stdout.readline() == b"ready\n"
    owner.kill()
    await owner.wait()
    await until_gone(json.loads(log.read_text())["pids"])


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("Qwen/Qwen3-8B", ["--crash"], "No available memory"),
        ("Qwen/Qwen3-8B", ["--port=1"], "Leave out --port"),
        ("/", [], "--tool-call-parser"),
        ("./missing", ["--tool-call-parser=hermes"], "neither a folder nor a name"),
    ],
)
async def test_a_failed_start_names_its_cause(gpu, log, name, arguments, words):
    with pytest.raises(TapdeckError, match=words):
        async with serve_model(name, vllm_args=arguments, log=log):
            pass


async def test_a_folder_that_holds_no_model(checkpoint, log, tmp_path):
    with pytest.raises(UsageError, match="transformers cannot load"):
        async with serve_model(str(tmp_path), log=log):
            pass


async def test_a_missing_extra_is_named(log, monkeypatch):
    monkeypatch.setattr(catalogue, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"pip install .*\[cpu\]"):
        async with serve_model(None, log=log):
            pass
