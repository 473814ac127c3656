import csv
import json

import pytest

from tapdeck.reports.summary import summarise
from tapdeck.rollout.failure import Failure
from tapdeck.worker.settings import RunSettings
from tests.reports.runs import DOWN, tapdeck, write_run


def test_each_kind_of_rollout_is_counted_where_it_belongs(tmp_path):
    untested = {"reward": 0, "failure": Failure("verifier", "timeout", "Too slow.")}
    retried = [{"status": "masked", "failure": DOWN}, {"reward": 1, "sample": 0, "attempt": 1}]
    tasks = {"a": [1, 1, None], "b": [untested, {"reward": None}, {"status": "cancelled"}]}
    write_run(tmp_path, tasks | {"c": retried})
    found = json.loads(tapdeck("report", tmp_path, "--json"))
    assert (found["mean"], found["mean_masked_as_zero"]) == (3 / 4, 3 / 5)
    counts = [found[name] for name in ("scored", "masked", "unrewarded", "cancelled", "retried")]
    assert counts == [4, 1, 1, 1, 1]
    assert found["masked_by_blame"] == {"upstream": 1}
    assert [cause["count"] for cause in found["verifier_failures"]] == [1]
    assert found["pass_rates"] == [
        {"k": 1, "tasks": 3, "pass_at_k": 2 / 3, "pass_all_k": 2 / 3},
        {"k": 2, "tasks": 1, "pass_at_k": 1, "pass_all_k": 1},
    ]


@pytest.mark.parametrize("tasks", [{}, {"a": [None]}, {"a": [1e308, 1e308], "b": [float("nan")]}])
@pytest.mark.parametrize("form", ["terminal", "markdown"])
def test_a_run_without_a_reward_has_no_mean(tmp_path, tasks, form):
    write_run(tmp_path, tasks)
    assert "Mean reward: none" in tapdeck("report", tmp_path, "--format", form)


def test_tokens_cost_and_time(tmp_path):
    usage = {"prompt_tokens": 3_000_000, "cached_tokens": 1_000_000, "completion_tokens": 500_000}
    usage |= {"tool_calls": 8, "malformed_tool_calls": 2, "cut_replies": 1}
    timing = {"total": 10, "setup": 1, "agent": 7, "model": 5, "tests": 2}
    write_run(tmp_path, {"a": [{"reward": 1, "turns": 10, "usage": usage, "timing": timing}]})
    prices = ["--prompt-price", 2, "--completion-price", 10]
    assert "cost 11.0000" in tapdeck("report", tmp_path, *prices)
    text = tapdeck("report", tmp_path, *prices, "--cached-price", 0.5)
    assert "cost 9.5000" in text
    assert "2 malformed (25.0%)" in text and "1 cut by length (10.0%)" in text
    assert "setup 10%, model 50%, tools 20%, tests 20%" in text
    assert "finite" in tapdeck("report", tmp_path, "--threshold", "nan", status=2)


@pytest.mark.parametrize(
    ("model", "clock", "warns"), [(9, "wall", 1), (2, "wall", 0), (9, "agent", 0)]
)
def test_timeouts_spent_waiting_name_the_fix(tmp_path, model, clock, warns):
    late = {"reward": 0, "stop": "timeout", "timing": {"agent": 10, "model": model}}
    run = write_run(tmp_path, {"a": [late]}, settings={"clock": clock})
    assert sum("--clock agent" in warning for warning in summarise(run).warnings) == warns


def test_a_long_table_shows_the_lowest_tasks(tmp_path):
    write_run(tmp_path, {f"task-{n}-": [1 - n / 100] for n in range(100)})
    text = tapdeck("report", tmp_path)
    assert "task-99-" in text and "task-0-" not in text and "lowest 30 of 100" in text
    assert "task-0-" in tapdeck("report", tmp_path, "--all")


def test_a_long_list_of_rewards_ends_on_a_whole_one_and_counts_the_rest(tmp_path):
    rewards = {f"test_number_{n:02}": 0.5 for n in range(61)}
    write_run(tmp_path, {"a": [{"reward": 1, "rewards": rewards}]})
    assert "test_number_26 0.500 and 34 more\n" in tapdeck("report", tmp_path)


def test_names_stay_text_in_every_format(tmp_path):
    name = "=1+1|<img src=x>[a](b)\x1b[2J\x9b"
    write_run(tmp_path, {name: [-0.5]})
    texts = {
        form: tapdeck("report", tmp_path, "--format", form)
        for form in ("terminal", "markdown", "csv", "json")
    }
    assert not any("\x1b" in text or "\x9b" in text for text in texts.values())
    assert r"=1+1\|\<img src=x\>\[a\](b)" in texts["markdown"]
    assert json.loads(texts["json"])["tasks"][0]["task"] == name
    [row] = csv.DictReader(texts["csv"].splitlines())
    assert row["task"].startswith("'=1+1") and row["mean"] == "-0.5"


@pytest.mark.parametrize(
    ("timing", "limited_by", "setting"),
    [
        ({"slot": 5}, "concurrency", "concurrency"),
        ({"slot": 5}, "memory", "memory_budget_mb"),
        ({"slot": 5}, "cpu", "ray"),
        ({"slot": 5}, "servers", "upstream"),
        ({"slot": 5, "model_wait": 3}, "concurrency", "upstream"),
        ({"slot": 0.1, "image": 9}, "concurrency", "image_budget_gb"),
        ({"setup": 9}, None, "sandbox"),
        ({"agent": 20, "agent_start": 15}, None, "agent"),
        ({"tests": 9}, None, "cpus"),
    ],
)
def test_the_report_names_the_setting_that_would_help_most(tmp_path, timing, limited_by, setting):
    result = {"reward": 1, "timing": {"agent": 5, "model": 4} | timing, "limited_by": limited_by}
    summary = summarise(write_run(tmp_path, {"a": [result]}, settings={"agent": "pi"}))
    assert summary.advice["setting"] == setting
    assert setting in RunSettings.model_fields
    assert f"--{setting.replace('_', '-')}" in summary.advice["text"]
    assert " ".join(tapdeck("report", tmp_path).split()).count(summary.advice["text"]) == 1
