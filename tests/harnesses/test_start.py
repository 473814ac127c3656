"""What makes agents start sooner must be used, and must change nothing else."""

import os
import platform
import shutil
from unittest import mock

import pytest

from tapdeck.harnesses.agents import pi
from tapdeck.harnesses.agents.compile_cache import COMPILE_CACHE, add_compile_cache
from tapdeck.models.scripted import Reply
from tapdeck.sandbox.bundles import node
from tapdeck.sandbox.glibc import ARCHITECTURES
from tapdeck.tasksets.task import Phase
from tests.harnesses.agents import FOR_SPEED, results, roll_out, runs, task, unprepared
from tests.needs import need

OURS = ARCHITECTURES[platform.machine()]


async def test_pi_reads_a_compile_cache_that_no_rollout_can_change(sandbox_name, tmp_path):
    script = runs(f"cd /var/tmp/tapdeck-agent-0/{COMPILE_CACHE}/*/ && touch mine", "env")
    asked = task(agent=Phase(user="nobody", env={"name": "kept"}))
    verbose = ["NODE_DEBUG_NATIVE=COMPILE_CACHE"]
    _, model = await roll_out(
        "pi", script, asked, tmp_path, sandbox=sandbox_name, agent_env=verbose
    )
    [log] = tmp_path.rglob("agent.log")
    verdicts = [line for line in log.read_text().splitlines() if "] cache for file:" in line]
    assert len(verdicts) > 10
    assert [line for line in verdicts if "was accepted" not in line] == []
    refusal, variables = results(model.requests[-1])
    assert "Read-only file system" in refusal
    assert "NODE_COMPILE_CACHE" not in variables
    assert "name=kept" in variables.splitlines()


async def test_pi_sends_the_same_requests_from_an_install_without_a_cache(tmp_path, monkeypatch):
    script = runs("env | grep -vi ^pi_session | sort")
    _, model = await roll_out("pi", script, task(), tmp_path / "prepared")
    monkeypatch.setattr(pi, "COMPILE_CACHE", "never-made")
    monkeypatch.setattr(pi, "add_compile_cache", mock.AsyncMock())
    with unprepared("pi"):
        rollout, plain = await roll_out("pi", script, task(), tmp_path / "plain")
    assert rollout.reward == 1
    assert results(model.requests[-1]) == results(plain.requests[-1])
    for field in ("messages", "tools"):
        assert model.requests[0][field] == plain.requests[0][field]


@pytest.mark.slow
async def test_opencode_sends_the_same_requests_as_when_unprepared(tmp_path):
    script = runs(
        f"echo one > notes; env | grep -E '^({'|'.join(FOR_SPEED)}|SHELL)='",
        lambda _: Reply(tool_calls=[("grep", {"pattern": "one"})]),
    )
    asked = task(agent=Phase(env={"SHELL": "/bin/sh"}))
    _, model = await roll_out("opencode", script, asked, tmp_path / "prepared")
    with unprepared("opencode"):
        _, plain = await roll_out("opencode", script, asked, tmp_path / "plain")
    last, plain_last = model.requests[-1], plain.requests[-1]
    assert results(last)[0].split() == ["SHELL=/bin/sh"]
    assert "Found 1 matches" in results(last)[1]
    assert results(last) == results(plain_last)
    assert last["messages"][0] == plain_last["messages"][0]
    assert last["tools"] == plain_last["tools"]
    assert last.keys() == plain_last.keys()


async def test_an_install_gains_a_compile_cache_without_running(tmp_path):
    need(shutil.which("npm"), "npm")
    runtime = await node(OURS)
    (tmp_path / "agent.js").write_text(
        f'import fs from "node:fs"; fs.writeFileSync("{tmp_path}/ran", ""); export const a = 1'
    )
    (tmp_path / "broken.js").write_text("not a program")
    umask = os.umask(0o077)
    try:
        await add_compile_cache(tmp_path, "*.js", mount="/opt/a", node=runtime, architecture=OURS)
    finally:
        os.umask(umask)
    [made] = (tmp_path / COMPILE_CACHE).iterdir()
    assert any(made.iterdir())
    assert all(path.stat().st_mode & 0o004 for path in tmp_path.glob("compile-cache*"))
    assert all(path.stat().st_mode & 0o004 for path in (made, *made.iterdir()))
    assert not (tmp_path / "ran").exists()


async def test_a_host_that_cannot_run_node_does_without(tmp_path, caplog):
    caplog.set_level("INFO", "tapdeck")
    where = {"mount": "/opt/a", "node": tmp_path / "missing"}
    await add_compile_cache(tmp_path, "*.js", **where, architecture="another")
    assert not any(tmp_path.iterdir())
    for _ in range(2):
        await add_compile_cache(tmp_path, "*.js", **where, architecture=OURS)
    assert caplog.text.count("will start more slowly") == 1
