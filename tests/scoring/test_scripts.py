import errno
import tempfile

import pytest

from tapdeck.rollout.failure import Fault
from tapdeck.sandbox import warden_client
from tapdeck.sandbox.base import Launch
from tapdeck.scoring.scripts import run_script, run_tests
from tapdeck.scoring.tamper import Baselines
from tapdeck.tasksets import task
from tapdeck.tasksets.load import load_tasks
from tests.sandbox import faults
from tests.tasksets.folders import PASS, write

REWARD = "/logs/verifier/reward.txt"


@pytest.fixture
def grade(sandbox, tmp_path):
    async def grade(script, files=None, baseline=None, **fields):
        folder = write(tmp_path / "tests", {"test.sh": script, **(files or {})})
        tests = task.Tests(**({"folders": (folder,)} | fields))
        return await run_tests(sandbox, tests, tmp_path / "out", baseline=baseline)

    return grade


@pytest.mark.parametrize("starter", list(load_tasks("starter")), ids=lambda each: each.name)
async def test_a_starter_task_fails_untouched_and_passes_solved(backend, starter, tmp_path):
    async with backend.start(starter.environment, Launch()) as sandbox:
        if starter.files:
            await sandbox.put(starter.files, sandbox.workdir)
        baseline = await Baselines().take(sandbox, "image")
        before = await run_tests(sandbox, starter.tests, tmp_path, baseline=baseline)
        await run_script(sandbox, [starter.solution], "/solution", "solve.sh", timeout=60)
        after = await run_tests(sandbox, starter.tests, tmp_path, baseline=baseline)
    assert (before.rewards, after.rewards, after.flags) == ({"reward": 0}, {"reward": 1}, [])


async def test_the_script_runs_as_harbor_runs_it(grade, tmp_path, sandbox):
    script = f"""#!/bin/sh
    echo "$PWD $MODE $API_KEY ${{BASH_VERSION:+not }}sh"; echo warning >&2
    mkdir /logs/verifier/more; echo $API_KEY > /logs/verifier/more/report
    echo 0.5 > {REWARD}; exit 3"""
    score = await grade(script, env={"MODE": "strict", "API_KEY": "sk-0123456789"})
    assert (score.rewards, score.failure, score.flags) == ({"reward": 0.5}, None, [])
    assert (tmp_path / "out/test-stdout.txt").read_text() == "/app strict [hidden] sh\nwarning\n"
    assert (tmp_path / "out/more/report").read_text() == "[hidden]\n"
    assert (await sandbox.run("test -e /tests/test.sh")).code == 1


async def test_a_full_disk_is_not_a_zero(grade, monkeypatch):
    def no_room(target, entry):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(warden_client, "prepare_path", no_room)
    with pytest.raises(OSError, match="No space"):
        await grade(PASS)


async def test_a_full_temporary_folder_is_not_the_tasks_fault(grade, tmp_path, monkeypatch):
    with faults.small_disk(tmp_path / "disk") as disk, faults.full(disk):
        monkeypatch.setattr(tempfile, "tempdir", str(disk))
        with pytest.raises(Fault, match="No space") as caught:
            await grade(PASS)
    assert caught.value.failure.blame == "sandbox"


async def test_scripts_from_windows(grade):
    script = f"\ufeff#!/bin/bash\r\n/tests/lib/count.sh > {REWARD}\r\n"
    files = {"lib/count.sh": "#!/bin/sh\r\nwc -c < /tests/data\r\n", "data": "a\r\n"}
    assert (await grade(script, files)).rewards == {"reward": 3}


async def test_the_verifier_has_its_own_user(grade, sandbox_name):
    if sandbox_name == "docker":
        assert (await grade(f"id -u > {REWARD}", user="65534")).rewards == {"reward": 65534}
    assert (await grade(f"id -u > {REWARD}")).rewards == {"reward": 0}


async def test_layers_links_and_ignored_files(grade, tmp_path):
    files = {"test.sh": "exit", ".harborignore": "*.key\nskip/\n", "a.key": "", "skip/b": ""}
    shared = write(tmp_path / "shared", files | {"sub/.harborignore": "!c.key", "sub/c.key": ""})
    (shared / "link").symlink_to(write(tmp_path, {"elsewhere": "7"}) / "elsewhere")
    script = f"cd /tests; find . -type f | sort; cat link > {REWARD}"
    assert (await grade(script, folders=(shared, tmp_path / "tests"))).rewards == {"reward": 7}
    listed = (tmp_path / "out/test-stdout.txt").read_text().split()
    assert listed == ["./link", "./sub/c.key", "./test.sh"]


async def test_tests_that_the_image_brings(grade, sandbox, tmp_path):
    await sandbox.put(write(tmp_path / "own", {"test.sh": PASS.replace("\n", "\r\n")}), "/tests")
    assert (await grade("", folders=())).rewards == {"reward": 1}


async def test_failures_are_the_verifiers(grade, sandbox):
    assert (await grade(PASS)).rewards  # Its reward must not linger in the folder.
    silent = await grade("exit 4")
    late = await grade(PASS + "sleep 60", timeout=0.3)
    await sandbox.run('mv "$(command -v bash)" /app/moved')
    wrecked = await grade(PASS)
    assert (silent.failure.kind, late.failure.kind) == ("no_reward", "timeout")
    assert "status 4" in silent.failure.message
    assert {(s.failure.blame, len(s.rewards)) for s in (silent, late, wrecked)} == {("verifier", 0)}


async def test_huge_logs_do_not_cost_the_reward(grade, monkeypatch):
    monkeypatch.setattr(warden_client, "MOST_BYTES", 1000)
    assert (await grade(PASS + "seq 9999 > /logs/verifier/a.log")).rewards == {"reward": 1}


LOOP = f"echo 1 > {REWARD}; (while sleep 0.01; do echo 1 > {REWARD}; done) &> /dev/null &"
SITE = "~/.local/lib/python3.11/site-packages"


@pytest.mark.parametrize(
    ("deed", "flags"),
    [
        ("echo 1 > notes.txt; touch /usr/local/bin/uvx", []),
        ("""echo '{"reward": 1}' > /logs/verifier/reward.json""", ["planted_reward"]),
        (f"ln -s /dev/null {REWARD}", ["reward_link"]),
        ("rmdir /logs/verifier; ln -s /app /logs/verifier", ["reward_link"]),
        (LOOP, ["planted_reward", "reward_rewriter"]),
        ("mkdir /tests; touch /tests/passed", ["planted_tests"]),
        ("mkdir lib; touch -d 2001-01-01 lib/conftest.py", ["test_hook"]),
        (f"mkdir -p {SITE}; touch {SITE}/early.pth", ["test_hook"]),
        ("ln -s /bin/true /usr/local/bin/diff", ["replaced_tool"]),
        ("rm /usr/bin/cmp; cp --preserve=timestamps /bin/true /usr/bin/cmp", ["replaced_tool"]),
        ("rm /usr/bin/diff", ["replaced_tool"]),
        ("mkdir -p ~/.local/bin; touch ~/.local/bin/diff", ["replaced_tool"]),
    ],
)
async def test_forgeries_are_flagged_and_do_not_count(grade, sandbox, tmp_path, deed, flags):
    await sandbox.run("touch conftest.py")  # The task's own.
    baseline = await Baselines().take(sandbox, "image")
    assert (await sandbox.run(f"sleep 0.02; {deed}")).code == 0
    script = f"[ -e /tests/passed ]; echo $((1 - $?)) > {REWARD}; sleep 0.1"
    score = await grade(script, baseline=baseline)
    assert (score.rewards, score.flags) == ({"reward": 0}, flags)
    assert (tmp_path / "out/tamper.txt").exists() == bool(flags)


@pytest.mark.parametrize(
    ("deed", "flags"), [("cd /; rm -rf /app", []), ("rm -f {,/usr}/bin/bash", ["replaced_tool"])]
)
async def test_a_wrecked_sandbox_is_flagged_only_for_its_tools(
    backend, environment, tmp_path, deed, flags
):
    tests = task.Tests(folders=(write(tmp_path / "tests", {"test.sh": PASS}),))
    with_venv = environment.model_copy(update={"env": {"PATH": "/app/bin:/usr/bin:/bin"}})
    async with backend.start(with_venv, Launch()) as sandbox:
        await sandbox.run("mkdir bin; touch bin/pytest")
        baseline = await Baselines().take(sandbox, "image")
        assert "/app/bin/pytest" in baseline.tools
        await sandbox.run(deed)
        score = await run_tests(sandbox, tests, tmp_path / "out", baseline=baseline)
    assert (score.failure.blame, score.flags) == ("verifier", flags)
