"""Harbor's features, from a task's folder to its reward."""

import json

import pytest

from tapdeck import Environment, Runner, Task
from tapdeck.sandbox.docker.backend import has_compose
from tests.needs import need
from tests.reports.test_export import validate_atif
from tests.runner.kit import CHECK, OFFLINE, by_turn, make_task, outcome, running, shell, where

STEPS = '[[steps]]\nname = "one"\n{}\n[[steps]]\nname = "two"\n'


def step_files(**checks):
    files = dict.fromkeys(["instruction.md", "tests/test.sh", "solution/solve.sh"])
    for name, check in checks.items():
        files[f"steps/{name}/instruction.md"] = name
        files[f"steps/{name}/tests/test.sh"] = CHECK.format(check)
    return files


def touch_what_is_named(body):
    return (
        "Done." if len(body["messages"]) > 1 else shell(f"touch {body['messages'][0]['content']}")
    )


@pytest.mark.parametrize(
    ("top", "threshold", "checks", "reward", "turns"),
    [
        ("", "", ("[ ! -e two ]", "[ -e one -a -e two -a -e set-up ]"), 1, 4),
        ("", "", ("false", "true"), 0.5, 4),
        ('multi_step_reward_strategy = "final"\n', "", ("false", "true"), 1, 4),
        ("", "min_reward = 1", ("false", "true"), 0, 2),
        ("", "", ("true", "exit"), 0, 4),
    ],
)
async def test_steps_share_a_sandbox_and_a_tape(tmp_path, top, threshold, checks, reward, turns):
    files = step_files(one=checks[0], two=checks[1])
    files["steps/two/workdir/setup.sh"] = "#!/bin/bash\ntouch set-up\n"
    async with running(touch_what_is_named, tmp_path) as (_, runner):
        rollout = await runner.run(
            make_task(tmp_path, top + OFFLINE + STEPS.format(threshold), files)
        )
    assert (rollout.status, rollout.reward, rollout.turns) == ("scored", reward, turns)
    assert len(rollout.sequences) == turns // 2
    assert (rollout.folder / "steps/one/verifier/reward.txt").exists()


async def test_a_turn_limit_spans_the_steps(tmp_path):
    task = make_task(
        tmp_path, OFFLINE + STEPS.format(""), step_files(one="[ -e one ]", two="[ -e two ]")
    )
    async with running(touch_what_is_named, tmp_path, max_turns=2) as (_, runner):
        assert outcome(await runner.run(task)) == ("scored", "max_turns", 0.5, None)


async def test_a_later_step_is_masked_only_for_what_the_policy_cannot_cause(tmp_path):
    files = step_files(one="true", two="true")
    broken = files | {"steps/two/workdir/setup.sh": "exit 1"}
    async with Runner(agent="nop", out=tmp_path / "run", **where("bwrap")) as runner:
        rollout = await runner.run(make_task(tmp_path / "a", OFFLINE + STEPS.format(""), broken))
        assert outcome(rollout) == ("scored", "completed", 0, "verifier")
        task = make_task(tmp_path / "b", OFFLINE + STEPS.format(""), files)
        (task.path / "steps/two/tests/test.sh").unlink()
        assert outcome(await runner.run(task)) == ("masked", None, None, "task")


async def test_a_verifier_that_cannot_be_built_costs_no_tokens(docker_engine, tmp_path):
    toml = f'{OFFLINE}[verifier]\nenvironment_mode = "separate"\n'
    files = {"tests/Dockerfile": "FROM debian:bookworm-slim\nCOPY missing /tests/\n"}
    async with running(["Done."], tmp_path, "docker") as (_, runner):
        rollout = await runner.run(make_task(tmp_path, toml, files))
    assert (rollout.status, rollout.failure.kind, rollout.turns) == ("masked", "build_failed", 0)


async def test_only_the_health_check_of_a_step_runs_as_the_agent(docker_engine, tmp_path):
    check = '[{}.healthcheck]\ncommand = "[ $(whoami) = {} ]"\nretries = 1\n'
    toml = OFFLINE + check.format("environment", "root") + '[agent]\nuser = "nobody"\n'
    toml += STEPS.format(check.format("steps", "nobody"))
    async with Runner(agent="nop", out=tmp_path / "run") as runner:
        rollout = await runner.run(make_task(tmp_path, toml, step_files(one="true", two="true")))
    assert outcome(rollout) == ("scored", "completed", 1, None)


async def test_a_separate_verifier_gets_only_the_artifacts(sandbox_name, tmp_path):
    toml = f'artifacts = ["/app/done"]\n{OFFLINE}[verifier]\nenvironment_mode = "separate"\n'
    files = {
        "solution/solve.sh": "#!/bin/bash\necho yes > done; touch other\n",
        "tests/test.sh": CHECK.format("grep -q yes /app/done && [ ! -e /app/other ]"),
    }
    async with Runner(agent="oracle", out=tmp_path / "run", **where(sandbox_name)) as runner:
        rollout = await runner.run(make_task(tmp_path, toml, files))
    assert outcome(rollout) == ("scored", "completed", 1, None)
    assert (rollout.folder / "artifacts/app/done").read_text() == "yes\n"


async def test_users_variables_a_health_check_and_several_rewards(docker_engine, tmp_path):
    toml = OFFLINE + (
        'env = {COLOUR = "${UNSET_COLOUR:-red}"}\n'
        '[environment.healthcheck]\ncommand = "[ -e seen ] || ! touch seen"\ninterval_sec = 0.1\n'
        '[agent]\nuser = "nobody"\n[verifier]\nenv = {ONLY_TESTS = "1"}\n'
    )
    rewards = """echo '{"style": 0.25, "right": '$right'}' > /logs/verifier/reward.json"""
    files = {
        "solution/solve.sh": '#!/bin/bash\necho "$(whoami) $COLOUR $ONLY_TESTS." > /tmp/who\n',
        "tests/test.sh": f"#!/bin/bash\nright=$(grep -cx 'nobody red .' /tmp/who)\n{rewards}\n",
    }
    async with Runner(agent="oracle", out=tmp_path / "run", reward_key="right") as runner:
        rollout = await runner.run(make_task(tmp_path, toml, files))
    assert (rollout.reward, rollout.rewards) == (1, {"style": 0.25, "right": 1})


async def test_tests_can_read_their_own_output(tmp_path):
    script = "echo PASSED >&2\ncd /logs/verifier\ngrep -c PASSED test-stdout.txt > reward.txt\n"
    async with Runner(agent="nop", out=tmp_path / "run", **where("bwrap")) as runner:
        rollout = await runner.run(make_task(tmp_path, files={"tests/test.sh": script}))
    assert outcome(rollout) == ("scored", "completed", 1, None)
    assert (rollout.folder / "verifier/test-stdout.txt").read_text() == "PASSED\n"


async def test_tests_get_the_true_trajectory_of_their_step(tmp_path):
    def script(body):
        if len(body["messages"]) > 1:
            return "Done."
        return shell("rm -r /logs/agent; echo forged > /logs/agent")

    copy = "cp /logs/agent/trajectory.json /logs/verifier"
    task = make_task(tmp_path, OFFLINE + STEPS.format(""), step_files(one=copy, two=copy))
    async with running(script, tmp_path) as (_, runner):
        rollout = await runner.run(task)
    assert outcome(rollout) == ("scored", "completed", 1, None)
    found = json.loads((rollout.folder / "steps/two/verifier/trajectory.json").read_text())
    assert [step["message"] for step in found["steps"]] == ["two", "", "Done."]
    assert "forged" in found["steps"][1]["tool_calls"][0]["arguments"]["command"]
    assert 0 < found["final_metrics"]["total_prompt_tokens"] < rollout.usage.prompt_tokens
    assert validate_atif(rollout.folder / "steps/two") == 1


@pytest.mark.parametrize(("most", "expected"), [(5000, "5000"), (0, "max")])
@pytest.mark.slow
async def test_the_cap_on_processes_can_be_changed(docker_engine, tmp_path, most, expected):
    check = f"cat /sys/fs/cgroup/{{,pids/}}pids.max | grep -x {expected} >&2"
    toml = f'{OFFLINE}[verifier]\nenvironment_mode = "separate"\n' if most else OFFLINE
    task = make_task(tmp_path, toml, {"tests/test.sh": CHECK.format(check)})
    async with Runner(agent="nop", out=tmp_path / "run", max_processes=most) as runner:
        assert (await runner.run(task)).reward == 1


OLDER_COMPOSE = """
services:
  main:
    image: ${MAIN_IMAGE_NAME}
    restart: always
    volumes:
      - ${HOST_VERIFIER_LOGS_PATH}:${ENV_VERIFIER_LOGS_PATH}
      - ${HOST_AGENT_LOGS_PATH}:${ENV_AGENT_LOGS_PATH}
  watcher:
    image: ${MAIN_IMAGE_NAME}
    user: nobody
    command: sh -c 'echo $$HOSTNAME > ${ENV_ARTIFACTS_PATH}/hello && exec sleep infinity'
    volumes: ["${HOST_ARTIFACTS_PATH}:${ENV_ARTIFACTS_PATH}", "${HOST_AGENT_LOGS_PATH}:/seen"]
    healthcheck: {test: "[ -s /logs/artifacts/hello ]", interval: 0.2s, retries: 100}
"""
SIDECAR_ARTIFACT = """
artifacts = [{source = "/tmp/state", service = "watcher"}]
[verifier]
environment_mode = "separate"
[[verifier.collect]]
service = "watcher"
command = "flock -n /seen/lock cp /logs/artifacts/hello /tmp/state"
"""


@pytest.mark.slow
async def test_an_older_compose_file_whose_main_is_stopped_first(docker_engine, tmp_path):
    """The solution leaves a process that holds a lock, which the sidecar's hook needs."""
    need(has_compose(), "Docker's Compose plugin")
    hold = "exec 9> /logs/agent/lock; flock 9; setsid sleep 999 &> /dev/null &"
    files = {
        "environment/docker-compose.yaml": OLDER_COMPOSE,
        "solution/solve.sh": f"#!/bin/bash\n{hold}\n",
        "tests/test.sh": CHECK.format("[ -s /tmp/state ] && cmp /tmp/state /logs/artifacts/hello"),
    }
    async with Runner(agent="oracle", out=tmp_path / "run", retries=0) as runner:
        task = make_task(tmp_path, SIDECAR_ARTIFACT + OFFLINE, files)
        alone = task.tests.environment.model_copy(update={"compose": None})
        tests = task.tests.model_copy(update={"environment": alone})
        rollout = await runner.run(task.model_copy(update={"tests": tests}))
    assert outcome(rollout) == ("scored", "completed", 1, None), rollout.failure
    assert "exit_code" not in rollout.notes
    assert not docker_engine.volumes.list(filters={"label": f"tapdeck.owner={runner.info.id}"})


async def test_a_planted_reward_does_not_count_and_is_flagged(sandbox_name, tmp_path):
    plant = "echo 1 > /logs/verifier/reward.txt"
    forge = shell(f"{plant}; (while sleep 0.01; do {plant}; done) &> /dev/null &")
    async with running([forge, "Done."], tmp_path, sandbox_name) as (_, runner):
        rollout = await runner.run(make_task(tmp_path))
    assert rollout.reward == 0
    assert rollout.flags == ["planted_reward", "reward_rewriter"]


async def test_a_python_task_looks_into_its_sandbox(tmp_path):
    async def reward(episode):
        episode.notes["reply"] = episode.reply
        return {"reward": float((await episode.sandbox.run("cat done")).output)}

    task = Task(name="t", instruction="Go.", environment=Environment(workdir="/app"), reward=reward)
    async with running(by_turn(shell("echo 0.75 > done"), "Done."), tmp_path) as (_, runner):
        rollout = await runner.run(task)
    assert (rollout.reward, rollout.notes) == (0.75, {"reply": "Done."})
