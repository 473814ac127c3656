import asyncio
import os
import secrets
import sys
from contextlib import asynccontextmanager

import httpx
import psutil
import pytest

import tapdeck
from tapdeck.models.scripted import Refusal, Reply, ScriptedModel
from tapdeck.service import server
from tapdeck.worker.settings import RunSettings
from tests.runner.kit import TINY_AGENT, by_turn, question, shell, where, write_task

KEY = "the-service-key"
QUESTION = question()


@asynccontextmanager
async def serving(script=("Yes.",), port=0, **settings):
    async with ScriptedModel(script) as model:
        settings = RunSettings.of({"agent": "direct", "upstream": model.url} | settings)
        async with server.Service(settings, [QUESTION], KEY).serving("127.0.0.1", port) as url:
            yield model, url


@pytest.fixture
def connect(tmp_path):
    usual = {"api_key": KEY, "out": tmp_path / "run"}
    return lambda url, **settings: tapdeck.Client(url, **usual | settings)


async def until(condition):
    async with asyncio.timeout(180):
        while not condition():
            await asyncio.sleep(0.05)


def is_running(marker):
    return any(marker in (p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))


async def test_the_command_serves_harbor_tasks_into_the_clients_run(tmp_path, connect):
    write_task(tmp_path / "tasks" / "done")
    async with ScriptedModel(by_turn(shell("touch done"), "Done.")) as model:
        flags = {"tasks": tmp_path / "tasks", "upstream": model.url, "port": 0, **where("bwrap")}
        flags |= {"agent": "command", "agent-command": TINY_AGENT}
        server = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "tapdeck", "serve", *(f"--{k}={v}" for k, v in flags.items())),
            env=os.environ | {"TAPDECK_API_KEY": KEY},
            stdout=asyncio.subprocess.PIPE,
        )
        try:
            url = (await server.stdout.readline()).decode().split()[-1]
            async with connect(url) as client:
                [group] = [each async for each in client.groups(client.tasks, 2)]
        finally:
            server.terminate()
            await server.wait()
    assert group.rewards == [1, 1]
    run = tapdeck.load_run(tmp_path / "run")
    assert [(each.task, each.turns) for each in run.rollouts] == [("done", 2)] * 2
    assert all((each.folder / "verifier").is_dir() for each in run.rollouts)
    truth = model.served[-1]
    ends = [each.sequences[-1].token_ids for each in run.rollouts]
    assert truth.prompt_ids + truth.token_ids in ends
    assert (run.info.settings["agent"], run.info.settings["delivery"]) == ("command", "held")
    assert KEY not in (run.folder / "run.json").read_text()


async def test_it_needs_its_key(connect):
    with pytest.raises(tapdeck.UsageError, match="needs a key"):
        server.Service(RunSettings(), [], None)
    async with serving() as (_, url), httpx.AsyncClient(base_url=url, trust_env=False) as http:
        for path in ("/attempts", "/pause", "/policy"):
            assert (await http.post(path, json={})).status_code == 401
        with pytest.raises(tapdeck.UsageError, match="key is wrong"):
            await connect(url, api_key="another").__aenter__()


async def test_clients_name_only_what_the_service_was_given(connect):
    headers = {"Authorization": f"Bearer {KEY}"}
    async with serving() as (_, url), connect(url) as client:
        with pytest.raises(tapdeck.UsageError, match="no task 'other'"):
            await client.run(question("other"))
        with pytest.raises(tapdeck.UsageError, match="is another task"):
            await client.run(tapdeck.Task(name="question", instruction="Something else."))
        with pytest.raises(tapdeck.UsageError, match="only the agent direct"):
            await connect(url, agent="command", out=client.folder / "second").__aenter__()
        with pytest.raises(tapdeck.UsageError, match="the service's to set"):
            connect(url, agent_command="true")
        async with httpx.AsyncClient(base_url=url, headers=headers, trust_env=False) as http:
            for body in (b'{"task": "other"}', b'{"task": "question", "agent": "pi"}', b"[", b"1"):
                assert (await http.post("/attempts", content=body)).status_code == 400


async def test_the_upstreams_key_goes_only_to_given_urls(connect, monkeypatch):
    monkeypatch.setenv("UPSTREAM_KEY", "secret")
    async with ScriptedModel(["Yes."]) as first, ScriptedModel(["No."]) as second:
        given = {"upstream": [first.url, second.url], "upstream_key_env": "UPSTREAM_KEY"}
        async with serving(**given) as (stranger, url), connect(url) as client:
            for change in ({"upstream": [first.url, stranger.url]}, {"model": "typo"}):
                with pytest.raises(tapdeck.UsageError, match=r"only URLs|lists no model"):
                    async with client.paused(**change):
                        pass
            async with client.paused(upstream=second.url):
                pass
            assert (await client.group(QUESTION, 4)).rewards == [0] * 4
    assert stranger.requests == []


async def test_a_pause_holds_calls_and_stamps_the_version(connect, monkeypatch):
    monkeypatch.setattr(server, "KEEPALIVE_SECONDS", 0.05)
    async with serving() as (model, url), connect(url) as client:
        model.requests.clear()
        async with client.paused(version=7):
            waiting = asyncio.create_task(client.run(QUESTION))
            await asyncio.sleep(0.5)
            assert model.requests == []
        assert (await waiting).sequences[0].versions == ["7"]


def sleeper():
    marker = f"600.{secrets.randbelow(10**9)}"
    return marker, {"agent": "command", "agent_command": f"sleep {marker}", **where("bwrap")}


async def test_a_cancel_frees_the_sandbox(connect):
    marker, settings = sleeper()
    async with serving(**settings) as (_, url), connect(url) as client:
        waiting = asyncio.create_task(client.run(QUESTION))
        await until(lambda: is_running(marker))
        waiting.cancel()
        await until(lambda: not is_running(marker))
        assert [each.status for each in tapdeck.load_run(client.folder).rollouts] == ["cancelled"]


VANISHING = """
import asyncio, sys, tapdeck
async def main():
    async with tapdeck.Client(sys.argv[1], api_key=sys.argv[2], out=sys.argv[3]) as client:
        async with client.paused():
            await asyncio.create_task(client.run(next(iter(client.tasks))))
asyncio.run(main())
"""


async def test_a_killed_client_leaves_no_sandbox_and_no_pause(connect, tmp_path):
    marker, settings = sleeper()
    async with serving(**settings) as (_, url):
        arguments = ("-c", VANISHING, url, KEY, tmp_path / "theirs")
        process = await asyncio.create_subprocess_exec(sys.executable, *arguments)
        try:
            await until(lambda: is_running(marker))
        finally:
            process.kill()
            await process.wait()
        await until(lambda: not is_running(marker))
        async with asyncio.timeout(30), connect(url) as client, client.paused():
            pass  # Pauses take turns, so the other has ended.


async def test_a_lost_service_masks_and_a_restarted_one_is_noticed(connect):
    async with serving(lambda body: Reply("Yes.", delay=600)) as (model, url):
        client = await connect(url, retries=0).__aenter__()
        waiting = asyncio.create_task(client.run(QUESTION))
        await until(lambda: model.requests)
    rollout = await waiting
    assert (rollout.status, rollout.failure.kind) == ("masked", "service_lost")
    async with serving(port=httpx.URL(url).port):
        with pytest.raises(tapdeck.UsageError, match="restarted"):
            await client.run(QUESTION)
    await client.__aexit__()


async def test_what_ends_a_run_reaches_the_client(connect):
    async with serving([Refusal(401, "Bad key.")]) as (_, url), connect(url) as client:
        with pytest.raises(tapdeck.TapdeckError, match="service has failed"):
            await client.run(QUESTION)
