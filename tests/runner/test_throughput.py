"""What keeps the model's servers busy. benchmarks/throughput.py measures how well it does."""

import asyncio
import itertools
import os
import random
import shlex
import subprocess
import sys
import time
from collections import Counter, namedtuple
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from aiohttp import web
from prometheus_client import CollectorRegistry, Gauge, Histogram, generate_latest

from benchmarks import real_server
from tapdeck import Client, Runner, Taskset, load_run
from tapdeck.interception.upstream.load import Load, parse_load
from tapdeck.interception.upstream.replicas import Preference, Replica, Replicas
from tapdeck.models.scripted import Reply, ScriptedModel
from tapdeck.rollout.result import Rollout, TimeTotals, Timing
from tapdeck.runner import streams
from tapdeck.service.server import Service
from tapdeck.worker import local
from tapdeck.worker.auto_concurrency import AutoConcurrency, Reading
from tapdeck.worker.base import WorkerInfo
from tapdeck.worker.settings import RunSettings
from tests.interception.clients import until
from tests.runner.kit import (
    OFFLINE,
    TINY_AGENT,
    by_turn,
    make_task,
    question,
    running,
    shell,
    where,
)
from tests.test_docs import examples

VLLM = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
SGLANG = ("sglang:num_running_reqs", "sglang:num_queue_reqs", "sglang:token_usage")


def metrics_page(names, *engines, model="m"):
    """The names and labels are those of vLLM 0.33 and SGLang 1.0."""
    registry = CollectorRegistry()
    labels = ["model_name", "engine"]
    for name, values in zip(names, zip(*engines, strict=True), strict=True):
        gauge = Gauge(name, "Help.", labels, registry=registry)
        for index, value in enumerate(values):
            gauge.labels(model, index).set(value)
    Gauge(f"{names[1]}_by_reason", "Help.", labels, registry=registry).labels(model, 0).set(99)
    Histogram("vllm:e2e_request_latency_seconds", "Help.", registry=registry).observe(1)
    return generate_latest(registry).decode()


class ModelWithSlots(ScriptedModel):
    def __init__(self, slots, seconds=0.05):
        super().__init__(self._sample)
        self._slots = slots
        self._seconds = seconds
        self._semaphore = asyncio.Semaphore(slots)
        self.open = self.most_open = self.scrapes_to_refuse = 0

    async def _sample(self, body):
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            async with self._semaphore:
                # Each step waits for the loop, so a busy machine slows it as much as its clients.
                for _ in range(50):
                    await asyncio.sleep(self._seconds / 50)
        finally:
            self.open -= 1
        return "Yes."

    def _routes(self):
        return [*super()._routes(), web.get("/metrics", self._metrics)]

    async def _metrics(self, request):
        if self.scrapes_to_refuse:
            self.scrapes_to_refuse -= 1
            raise web.HTTPServiceUnavailable
        sampling = min(self.open, self._slots)
        return web.Response(text=metrics_page(VLLM, (sampling, self.open - sampling, 0)))


@pytest.fixture(autouse=True)
def idle_host(monkeypatch):
    monkeypatch.setattr(local, "BUSY_SHARE", 1)
    monkeypatch.setattr(local, "POLL_SECONDS", 0.02)


def questions():
    return Taskset(lambda: (question(f"q{number}") for number in itertools.count()))


@asynccontextmanager
async def direct(model, tmp_path, **settings):
    async with (
        model,
        Runner(agent="direct", upstream=model.url, out=tmp_path, **settings) as runner,
    ):
        yield runner


async def take_until(stream, condition):
    async with asyncio.timeout(120), aclosing(stream):
        async for rollout in stream:
            assert rollout.reward == 1
            if condition():
                return


async def test_the_concurrency_rises_for_a_server_with_room(tmp_path):
    async with direct(model := ModelWithSlots(1000, seconds=0.5), tmp_path) as runner:
        await take_until(runner.rollouts(questions()), lambda: model.most_open > 16)
        assert runner.metrics()["concurrency"] > 16
    assert load_run(tmp_path).info.upstream["auto_concurrency"]


async def test_the_concurrency_falls_for_a_server_with_a_queue(tmp_path):
    async with direct(ModelWithSlots(4), tmp_path) as runner:
        await take_until(runner.rollouts(questions()), lambda: runner.metrics()["concurrency"] < 15)
    assert "servers" in {each.limited_by for each in load_run(tmp_path).rollouts}


async def test_the_concurrency_does_not_rise_once_memory_runs_low(tmp_path, monkeypatch):
    async with direct(model := ModelWithSlots(1000, seconds=0.2), tmp_path) as runner:
        monkeypatch.setattr(local, "free_memory_mb", lambda: 1)
        await take_until(runner.rollouts(questions()), lambda: len(model.served) > 60)
    assert model.most_open <= 16
    assert "memory" in {each.limited_by for each in load_run(tmp_path).rollouts}


async def test_the_concurrency_does_not_rise_on_busy_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "BUSY_SHARE", -1)
    async with direct(model := ModelWithSlots(1000, seconds=0.2), tmp_path) as runner:
        await take_until(runner.rollouts(questions()), lambda: len(model.served) > 60)
    assert model.most_open <= 16


async def test_the_concurrency_stops_rising_before_the_mean_shows_busy_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "BUSY_SHARE", 0.85)
    monkeypatch.setattr(local, "CPU_MEMORY_SECONDS", 1e9)
    monkeypatch.setattr(local, "_cpu_counts", lambda: Counter(in_use=time.monotonic_ns()))
    async with direct(model := ModelWithSlots(1000, seconds=0.2), tmp_path) as runner:
        await take_until(runner.rollouts(questions()), lambda: len(model.served) > 60)
    assert model.most_open <= 16


@pytest.mark.parametrize("has_risen", [True, False])
async def test_a_timeout_on_cores_that_we_overloaded_is_flagged(
    has_risen, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(local, "CONCURRENCY", 2)
    monkeypatch.setattr(local, "BUSY_SHARE", 1 if has_risen else -1)
    files = {"tests/test.sh": "#!/bin/bash\nsleep 99\n"}
    slow = make_task(tmp_path, OFFLINE + "[verifier]\ntimeout_sec = 1\n", files=files)
    quick = make_task(tmp_path / "quick")
    agent = {"agent": "command", "agent_command": TINY_AGENT, **where("bwrap")}
    async with (
        ModelWithSlots(1000) as model,
        Runner(upstream=model.url, out=tmp_path / "run", **agent) as runner,
    ):
        while has_risen and runner.metrics()["concurrency"] < 3:
            await runner.group(quick, 6)
        monkeypatch.setattr(local, "BUSY_SHARE", -1)
        group = await runner.group(slow, 3)
    assert [(each.reward, each.failure.kind) for each in group.rollouts] == [(0, "timeout")] * 3
    assert ["host_overloaded" in each.flags for each in group.rollouts] == [has_risen] * 3
    assert caplog.text.count("host_overloaded") == has_risen


async def test_metrics_that_stop_are_warned_of(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(local, "PATIENT_POLLS", 3)
    async with direct(ModelWithSlots(1000), tmp_path) as runner:
        monkeypatch.setitem(globals(), "VLLM", ("renamed:a", "renamed:b", "renamed:c"))
        await take_until(runner.rollouts(questions()), lambda: "no metrics now" in caplog.text)
        assert runner.metrics()["concurrency"] == 16


def test_waiting_for_a_disk_is_no_use_of_a_core(monkeypatch):
    times = namedtuple("times", "user idle iowait guest")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0})
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: [times(0, 0, 0, 0)])
    cpus = local.CpuUse()
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: [times(2, 1, 7, 1)])
    time.sleep(local.POLL_SECONDS)
    cpus.share()
    assert cpus.latest == pytest.approx(0.2)


def test_only_the_cores_that_we_may_use_count(monkeypatch):
    monkeypatch.setattr(local, "CPU_MEMORY_SECONDS", 0.001)
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        cpus = local.CpuUse()
        end = time.monotonic() + 0.3
        while time.monotonic() < end:
            pass
        assert cpus.share() > 0.85
    finally:
        os.sched_setaffinity(0, allowed)


def test_a_containers_quota_counts_although_its_cores_are_idle(tmp_path, monkeypatch):
    stat = tmp_path / "cpu.stat"
    monkeypatch.setattr(local, "_CGROUP_CPU_STATS", [stat])
    monkeypatch.setattr(local, "CPU_MEMORY_SECONDS", 0.001)
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: [])
    stat.write_text("nr_periods 1000\nnr_throttled 0\nthrottled_time 0\n")
    cpus = local.CpuUse()
    stat.write_text("nr_periods 1020\nnr_throttled 18\nthrottled_time 912345678\n")
    time.sleep(local.POLL_SECONDS)
    assert cpus.share() == pytest.approx(0.9)


async def test_a_concurrency_that_is_set_is_kept(tmp_path):
    async with direct(model := ModelWithSlots(1000), tmp_path, concurrency=3) as runner:
        await take_until(runner.rollouts(questions()), lambda: len(model.served) > 20)
    assert model.most_open <= 3


@pytest.mark.parametrize(("slots", "limit"), [(2, "servers"), (1000, "concurrency")])
async def test_a_set_concurrency_is_blamed_only_if_the_server_has_room(tmp_path, slots, limit):
    async with direct(model := ModelWithSlots(slots), tmp_path, concurrency=8) as runner:
        # A steady queue does not show in unstreamed replies.
        unstreamed = question().model_copy(update={"request": {"stream": False}})
        group = await runner.group(unstreamed, 64)
    assert sum(each.limited_by == limit for each in group.rollouts) > 32
    assert model.most_open <= 8


async def test_a_set_concurrency_is_kept_and_watched_after_the_metrics_return(tmp_path):
    model = ModelWithSlots(2)
    model.scrapes_to_refuse = local.PATIENT_POLLS + 1
    async with direct(model, tmp_path, concurrency=8) as runner:
        async with asyncio.timeout(120), aclosing(runner.rollouts(questions())) as stream:
            while (await anext(stream)).limited_by != "servers":
                pass
        await runner.group(question(), 40)  # An automatic number would fall meanwhile.
        await until(lambda: not model.open)
        model.most_open = 0
        await take_until(runner.rollouts(questions()), lambda: model.most_open == 8)
    assert model.scrapes_to_refuse == 0


async def test_a_failure_to_follow_the_load_is_told(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(AutoConcurrency, "update", lambda *_: 1 / 0)
    async with direct(ModelWithSlots(1000), tmp_path) as runner:
        await take_until(runner.rollouts(questions()), lambda: "no longer follows" in caplog.text)
    assert "ZeroDivisionError" in caplog.text


async def test_a_server_without_metrics_gets_sixteen(tmp_path, caplog):
    caplog.set_level("INFO", "tapdeck")
    async with direct(model := ScriptedModel(["Yes."]), tmp_path) as runner:
        await take_until(runner.rollouts(questions()), lambda: len(model.served) > 40)
        assert runner.metrics()["concurrency"] == 16
    assert "auto_concurrency" not in runner.info.upstream
    assert "Concurrency: 16, as the server gives no metrics" in caplog.text


async def test_a_client_follows_the_concurrency_of_its_service(tmp_path):
    async with ModelWithSlots(1000, seconds=0.5) as model:
        settings = RunSettings.of({"agent": "direct", "upstream": model.url})
        async with (
            Service(settings, [question()], "key").serving("127.0.0.1", 0) as url,
            Client(url, api_key="key", out=tmp_path) as client,
        ):
            stream = client.rollouts([question()], samples=100_000)
            await take_until(stream, lambda: client.metrics()["concurrency"] > 16)


def settled_limit(load_of, *, sessions=1.0, calls=0.5, host_lacks=None):
    """Rollouts of ten turns fill the limit. The arguments are for each of them."""
    auto, turns = AutoConcurrency(16), 0
    for _ in range(500):
        count = auto.limit
        turns += count
        replica = Replica("url", sessions=count * sessions, running=count * calls)
        auto.update(Reading({replica: load_of(count)}, count, turns, turns // 10, host_lacks))
    return auto.limit, auto.limited_by


def test_contexts_that_wait_for_tools_count_against_the_cache():
    # 100 contexts fill the cache, and the server reports only the half that are being sampled.
    assert settled_limit(lambda count: Load(count / 2, 0, count / 200)) == (60, "servers")


def test_rollouts_in_their_set_up_or_tests_do_not_count_against_it():
    def load_of(count):
        return Load(count / 4, 0, count / 400)

    assert settled_limit(load_of, sessions=0.5, calls=0.25) == (120, "servers")


def test_a_busy_machine_or_another_clients_queue_leaves_sixteen():
    assert settled_limit(lambda count: Load(count / 2, 0, 0), host_lacks="cpu") == (16, "cpu")
    assert settled_limit(lambda count: Load(256, 1000, 0.9)) == (16, "servers")


def after_long_rollouts(auto, cache_usage):
    """Every rollout takes 100 turns, and none ends."""
    turns = 0
    for _ in range(100):
        turns += auto.limit
        loads = {Replica("url", auto.limit, auto.limit): Load(auto.limit, 0, cache_usage)}
        auto.update(Reading(loads, auto.limit, turns, ended=0))
    return turns


def test_the_limit_only_doubles_until_rollouts_have_run_their_tests():
    after_long_rollouts(auto := AutoConcurrency(16), cache_usage=0)
    assert auto.limit == 32


def test_idle_servers_are_not_blamed_for_a_cautious_start():
    after_long_rollouts(auto := AutoConcurrency(16), cache_usage=0.15)
    assert auto.limited_by == "concurrency"


def test_a_busy_machine_lowers_the_limit_although_the_servers_do_not_tell():
    turns = after_long_rollouts(auto := AutoConcurrency(16), cache_usage=0)
    auto.update(Reading({}, 32, turns + 32, ended=0, host_lacks="cpu"))
    assert (auto.limit, auto.limited_by) == (29, "cpu")


def test_the_limit_does_not_rise_while_it_is_unused_or_unwatched():
    auto = AutoConcurrency(16)
    for turns in range(0, 1000, 20):
        auto.update(Reading({Replica("url", 4, 2): Load(2, 0, 0)}, 4, turns, turns))
        auto.update(Reading({}, 16, turns + 10, turns + 10))
    assert auto.limit == 16


@pytest.mark.parametrize("names", [VLLM, SGLANG])
def test_any_metrics_page_gives_its_load_or_none(names):
    source = random.Random(0)
    for _ in range(100):
        engines = [(source.randrange(99), source.randrange(99), source.random()) for _ in "ab"]
        model = "".join(source.choices('ab/ "\\{}=,\né#', k=8))
        page = metrics_page(names, *engines, model=model)
        sampling, waiting, usage = map(sum, zip(*engines, strict=True))
        assert parse_load(page) == Load(sampling, waiting, usage / 2)
        assert parse_load(page.replace("\n", "\r\n")) == parse_load(page)
        assert parse_load(page.replace(source.choice(names), "other")) is None
        place = source.randrange(len(page))
        broken = parse_load(page[:place] + source.choice('{}" ,\n=-') + page[place + 1 :])
        assert broken is None or min(vars(broken).values()) >= 0
    assert parse_load(metrics_page(names, (1, float("nan"), 0))) is None
    assert parse_load(metrics_page(names, (1, 77, 0)).replace(" 77.0", " " + "9" * 400)) is None


def assigned(replicas, *keys):
    return [replicas.assign(None, preference=Preference(None, key)).url for key in keys]


def busy_replicas(first_prompt):
    replicas = Replicas(list("abcd"), None)
    replicas.count_prompt(first_prompt, is_first=True)
    replicas.count_prompt(20_000, is_first=False)
    assigned(replicas, *"0123")
    return replicas


def test_a_tasks_samples_share_a_replica_until_it_is_overloaded():
    urls = assigned(busy_replicas(first_prompt=19_000), *["task"] * 12)
    assert sorted(Counter(urls).values()) == [3, 9]


def test_long_rollouts_of_a_short_prompt_are_spread_and_no_replica_stays_idle():
    assert len(set(assigned(busy_replicas(first_prompt=500), *["task"] * 8))) == 4
    assert assigned(Replicas(list("abcd"), None), *["task"] * 4) == list("abcd")


def test_samples_avoid_a_replica_that_has_failed():
    replicas = busy_replicas(first_prompt=19_000)
    assert assigned(replicas, "task") == ["a"]
    replicas.all[0].not_before = float("inf")
    assert assigned(replicas, "task", "task") == ["b", "b"]


async def test_a_group_goes_to_one_replica_beside_other_work(tmp_path):
    def script(body):
        return Reply("Yes.", delay=999 * (body["messages"][0]["content"] == "stuck"))

    async with AsyncExitStack() as stack:
        models = [await stack.enter_async_context(ScriptedModel(script)) for _ in "ab"]
        urls = [model.url for model in models]
        runner = await stack.enter_async_context(
            Runner(agent="direct", upstream=urls, out=tmp_path)
        )
        stuck = asyncio.create_task(runner.group(question("stuck"), 2))
        await until(lambda: all(model.requests for model in models))
        group = await runner.group(question(), 6)
        stuck.cancel()
    assert len({each.tape.calls[0].replica for each in group.rollouts}) == 1


def first_sample_straggles(release):
    seen = Counter()

    async def script(body):
        seen[name := body["messages"][0]["content"]] += 1
        if seen[name] == 1:
            await release.wait()
        return "Yes."

    return script


async def test_stragglers_leave_their_groups_other_slots_to_later_groups(tmp_path):
    model = ScriptedModel(first_sample_straggles(release := asyncio.Event()))
    async with (
        direct(model, tmp_path, concurrency=4) as runner,
        aclosing(runner.groups(questions().head(6), 4)) as stream,
    ):
        first = asyncio.ensure_future(anext(stream))
        await until(lambda: len(model.requests) - len(model.served) == 4 and len(model.served) >= 9)
        assert len({each["messages"][0]["content"] for each in model.requests}) == 4
        release.set()
        groups = [await first] + [group async for group in stream]
    assert [group.rewards for group in groups] == [[1] * 4] * 6


async def test_a_stream_starts_no_more_groups_than_would_stay_fresh(tmp_path):
    model = ScriptedModel(first_sample_straggles(release := asyncio.Event()))
    async with (
        direct(model, tmp_path, concurrency=4) as runner,
        aclosing(runner.groups(questions(), 4, max_staleness=1)) as stream,
    ):
        first = asyncio.ensure_future(anext(stream))
        await until(lambda: len(model.served) == 6)
        await asyncio.sleep(1.2)  # A stream looks for room each second.
        assert len(model.requests) == 8
        release.set()
        await first


@pytest.mark.parametrize(("is_automatic", "groups"), [(False, 5), (True, 2)])
def test_a_fresh_stream_widens_for_new_nodes_but_not_by_itself(is_automatic, groups, caplog):
    caplog.set_level("INFO", "tapdeck")
    worker = SimpleNamespace(capacity=4, info=WorkerInfo({}))
    worker.info.upstream["auto_concurrency"] = is_automatic
    options = streams.GroupOptions(4, refill=False, max_staleness=0, drop_equal=False, sampling={})
    window = streams._GroupWindow(SimpleNamespace(worker=worker, updates=0), options)
    worker.capacity = 16
    assert window.size() == groups
    assert ("max_staleness holds" in caplog.text) == is_automatic


def test_cancelled_attempts_do_not_shorten_the_mean_time():
    totals = TimeTotals()
    totals.add(Rollout(id="a", task="t", status="scored", timing=Timing(total=8)))
    totals.add(Rollout(id="b", task="t", status="cancelled"))
    assert totals.attempts == 1


async def test_each_part_of_a_rollouts_time_is_counted_as_itself(tmp_path):
    test = {"tests/test.sh": "#!/bin/bash\nsleep 0.3; echo 1 > /logs/verifier/reward.txt\n"}
    task = make_task(tmp_path, files=test).model_copy(update={"setup": "sleep 0.3"})
    script = by_turn(shell("sleep 0.3", delay=0.3), "Done.")
    async with running(script, tmp_path, concurrency=1) as (_, runner):
        first, second = sorted((await runner.group(task, 2)).rollouts, key=lambda r: r.timing.slot)
        metrics = runner.metrics()
        assert not [name for name in runner.metrics() if name.startswith(("time/", "advice/"))]
    timing = first.timing
    tools = timing.agent - timing.agent_start - timing.model
    assert min(timing.setup, timing.model, tools, timing.tests) >= 0.29
    assert timing.agent_start > 0
    assert second.timing.slot >= 1.2 and second.limited_by == "concurrency"
    shares = {name: share for name, share in metrics.items() if name.startswith("time/")}
    assert len(shares) == 8 and sum(shares.values()) == pytest.approx(1)
    [advice] = [name for name in metrics if name.startswith("advice/")]
    assert advice.removeprefix("advice/") in RunSettings.model_fields


STREAMING_AGENT = """
import os, urllib.request
body = b'{"messages": [{"role": "user", "content": "Hi"}], "stream": true}'
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
headers = {"x-api-key": os.environ["OPENAI_API_KEY"]}
urllib.request.urlopen(urllib.request.Request(url, body, headers)).read()
"""


async def test_the_silence_before_a_streams_first_token_is_a_wait(tmp_path):
    command = f"python3 -c {shlex.quote(STREAMING_AGENT)}"
    script = [Reply("That is all done now.", delay=0.3, pace=0.1)]
    async with running(script, tmp_path, agent_command=command) as (_, runner):
        timing = (await runner.run(make_task(tmp_path))).timing
    assert timing.model >= timing.model_wait >= 0.29


async def test_a_wait_for_memory_or_on_a_busy_machine_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "BUSY_SHARE", -1)
    settings = {"agent": "nop", "memory_budget_mb": 100, "out": tmp_path / "run"}
    async with Runner(**settings, **where("bwrap")) as runner:
        group = await runner.group(make_task(tmp_path), 2)
    assert {each.limited_by for each in group.rollouts} == {"cpu", "memory"}


async def test_the_example_in_the_docs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    batches = []
    agent = f'agent="command", agent_command={TINY_AGENT!r}, **{where("bwrap")}'
    async with ScriptedModel(["Done."]) as model:
        [(_, code)] = examples("docs/throughput.md", model.url)
        changes = {"size=8": "size=2", "range(100)": "range(2)", "stream, 16": "stream, 1"}
        for old, new in (changes | {'agent="pi"': f"concurrency=2, {agent}"}).items():
            code = code.replace(old, new)
        await asyncio.to_thread(exec, code, {"train_and_push_weights": batches.append})
    assert [len(group.rollouts) for [group] in batches] == [2, 2]
    assert "'time/model'" in capsys.readouterr().out


@pytest.mark.slow
def test_the_benchmark_runs():
    where("bwrap")
    script = Path(__file__).parents[2] / "benchmarks/throughput.py"
    flags = ["--loops=auto", "--batch=1", "--steps=1", "--most-turns=2", "--speed=200"]
    printed = subprocess.check_output([sys.executable, script, *flags], text=True)
    assert [line.split()[0] for line in printed.splitlines()[1:]] == ["ideal", "auto"]


@pytest.mark.slow
async def test_the_benchmark_for_a_real_server_runs(monkeypatch):
    where("bwrap")
    monkeypatch.setattr(real_server, "AGENT", real_server.AGENT.replace("min(5,", "min(0,"))
    async with ModelWithSlots(4, seconds=0) as model:
        rate, remark = await real_server.measure(model.url, 4, seconds=1)
    assert rate > 0 and remark.endswith(" 4 at once")
