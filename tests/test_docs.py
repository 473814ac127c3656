"""The examples of the README and of the pages that no other test runs."""

import asyncio
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tapdeck import load_run
from tapdeck.models.scripted import ScriptedModel
from tests.cli.command import finish, start, tapdeck
from tests.runner.kit import by_turn, shell, where

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", "docs/evaluating.md", "docs/endpoint.md", "docs/run-format.md"]
PAGES += ["docs/contributing.md", "docs/tokens.md", "docs/shell.md"]
PAGES += ["docs/forks.md"]
PAGES_WITH_COMMANDS = ["docs/agents.md", "docs/sandboxes.md", "docs/security.md", "docs/tasks.md"]
"""Other tests run the rest of their examples."""
ONE_TASK = {"TAPDECK_INCLUDE": "write-file"}
SOLVES_ONE = by_turn(shell("echo 'Hello, world!' > hello.txt"), "Done.")


def examples(page, url):
    text = (ROOT / page).read_text().replace("http://localhost:8000/v1", url)
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def tapdeck_commands(text):
    """`make`, `pip` and `docker compose` have tests of their own."""
    lines = [line for line in text.splitlines() if line.startswith("tapdeck ")]
    return [shlex.split(line, comments=True)[1:] for line in lines]


async def output_of(folder, *command):
    process = await asyncio.create_subprocess_exec(*command, cwd=folder, stdout=subprocess.PIPE)
    output, _ = await process.communicate()
    assert process.returncode == 0
    return output.decode()


async def run_command(arguments, folder, settings=ONE_TASK):
    env = {"TAPDECK_PORT": "0", "TAPDECK_SANDBOX": "bwrap", **settings}
    process = await start(*arguments, cwd=folder, env=env)
    if arguments[0] in ("serve", "view"):
        assert b"http://127.0.0.1:" in await process.stdout.readline()
        process.send_signal(signal.SIGTERM)
    ended = await finish(process)
    assert ended.code == 0, ended.out + ended.err


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
async def test_examples(page, tmp_path):
    where("bwrap")
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/monday").symlink_to(ROOT / "tests/reports/fixtures/format1")
    async with ScriptedModel(SOLVES_ONE) as model:
        found = examples(page, model.url)
        for language, text in found:
            if language == "python":
                await output_of(tmp_path, sys.executable, "-c", text)
            elif language == "toml":
                (tmp_path / "run.toml").write_text(text)
                await run_command(
                    ["run", "starter", "--config", "run.toml", "--out", "toml"], tmp_path
                )
                assert load_run(tmp_path / "toml").info.settings["extra_body"]["top_k"] == 20
            else:
                for arguments in tapdeck_commands(text):
                    await run_command(arguments, tmp_path)
                if "| tapdeck" in text:
                    command = text.strip().replace("| tapdeck", f"| {sys.executable} -m tapdeck")
                    printed = await output_of(tmp_path, "bash", "-c", f"{command} --sandbox=bwrap")
                    assert "Reward: 1" in printed
    assert found


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES_WITH_COMMANDS)
async def test_opening_commands(page, tmp_path):
    where("bwrap")
    async with ScriptedModel(SOLVES_ONE) as model:
        language, text = examples(page, model.url)[0]
        assert language == "sh"
        for arguments in tapdeck_commands(text):
            await run_command(arguments, tmp_path)
    [folder] = (tmp_path / "runs").iterdir()
    assert [rollout.reward for rollout in load_run(folder).rollouts] == [1]


@pytest.mark.slow
async def test_getting_started(tmp_path):
    where("bwrap")
    printed = ""
    script = by_turn(shell("echo 'Hello, world!' > hello.txt; echo 5050 > sum.txt"), "Done.")
    async with ScriptedModel(script) as model:
        for language, text in examples("docs/getting-started.md", model.url):
            if language == "python":
                printed += await output_of(tmp_path, sys.executable, "-c", text)
            elif text.startswith("mkdir"):
                await output_of(tmp_path, "bash", "-ec", text)
            for arguments in tapdeck_commands(text):
                await run_command(arguments, tmp_path, {"TAPDECK_IMAGE": "host"})
    first = {each.task: each.reward for each in load_run(tmp_path / "runs/first").rollouts}
    assert first == {"write-file": 1, "rename-file": 0}
    assert [each.task for each in load_run(tmp_path / "runs/second").rollouts] == ["rename-file"]
    assert printed.startswith("rename-file scored completed None")
    assert "assistant Done." in printed
    assert [each.reward for each in load_run(tmp_path / "runs/mine").rollouts] == [1, 1]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{p.name}" for p in ROOT.glob("docs/*.md"))])
def test_links_lead_somewhere(page):
    here = ROOT / page
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", here.read_text()):
        target = here.parent / name if name else here
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_the_demo_solves_some_tasks_and_records_token_ids(tmp_path):
    where("bwrap")
    [line] = re.findall(r"\$\(BIN\)/tapdeck (run .*)", (ROOT / "Makefile").read_text())
    ended = await tapdeck(*line.split(), "--out", tmp_path, cwd=ROOT)
    rollouts = load_run(tmp_path).rollouts
    assert (ended.code, len(rollouts)) == (0, 4), ended.err
    assert any(each.reward == 1 for each in rollouts)
    assert all(each.sequences for each in rollouts)


@pytest.mark.slow
async def test_the_main_paths_are_no_longer_than_the_architecture_page_says():
    where("bwrap")
    page = (ROOT / "docs/architecture.md").read_text()
    [(_, command)] = examples("docs/architecture.md", "")
    printed = await output_of(ROOT, sys.executable, *command.split()[1:])
    for path in ("request", "rollout"):
        counted = re.search(rf"One {path}: (\d+) files", printed)[1]
        stated = re.search(rf"ne {path} passes through (\d+)", page)[1]
        assert 0 < int(counted) <= int(stated), printed


def test_the_architecture_page_names_real_files():
    page = (ROOT / "docs/architecture.md").read_text()
    paths = re.findall(r"`(\w+/(?:[\w/]+/|[\w/]+\.py)?)`", page)
    folders = [ROOT, ROOT / "tapdeck", ROOT / "tapdeck/interception"]
    missing = [path for path in paths if not any((each / path).exists() for each in folders)]
    assert missing == ["rollouts/ID/verifier/"]  # This one is in a run.
