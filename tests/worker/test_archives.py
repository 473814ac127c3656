import io
import json
import os
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tapdeck import Environment, Rollout, Task
from tapdeck.worker import result_archive
from tapdeck.worker.base import AttemptSpec
from tapdeck.worker.ray import tapes, task_archive
from tests.runner.kit import make_task

ORDER = AttemptSpec("mine", Task(name="task"), sample=2)
THEIRS = Rollout(id="../theirs", task="other", status="scored", reward=1)


def test_files_arrive_and_links_do_not(tmp_path):
    source, target, file = tmp_path / "source", tmp_path / "target", io.BytesIO()
    (source / "artifacts").mkdir(parents=True)
    (source / "tape.jsonl").write_bytes(b"tape")
    (source / "artifacts" / os.fsdecode(b"\xff\n")).hardlink_to(source / "tape.jsonl")
    (source / "link").symlink_to(tmp_path)
    result_archive.pack(THEIRS, "image", source, file)
    rollout, image = result_archive.unpack(file, ORDER, target)
    assert (rollout.id, rollout.task, rollout.sample, rollout.reward) == ("mine", "task", 2, 1)
    assert image == "image" and {p.name for p in target.iterdir()} == {"artifacts", "tape.jsonl"}
    assert (target / "artifacts" / os.fsdecode(b"\xff\n")).read_bytes() == b"tape"


def with_member(name, kind, link=""):
    file = io.BytesIO()
    file.write(json.dumps({"rollout": THEIRS.model_dump(), "image": None}).encode() + b"\n")
    with tarfile.open(fileobj=file, mode="w") as archive:
        member = tarfile.TarInfo(name)
        member.type, member.linkname = kind, link
        archive.addfile(member)
    return file


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("../out", tarfile.REGTYPE),
        ("{}/out", tarfile.REGTYPE),
        ("../out", tarfile.DIRTYPE),
        ("link", tarfile.SYMTYPE),
        ("link", tarfile.LNKTYPE),
        ("pipe", tarfile.FIFOTYPE),
    ],
)
def test_nothing_escapes_the_rollouts_folder(tmp_path, name, kind):
    file = with_member(name.format(tmp_path), kind, "..")
    rollout, _ = result_archive.unpack(file, ORDER, tmp_path / "mine")
    assert (rollout.status, rollout.failure.kind) == ("masked", "bad_parcel")
    assert list(tmp_path.rglob("*")) == [tmp_path / "mine"]


def test_an_artifacts_long_name_does_not_mask_the_rollout(tmp_path):
    assert (
        result_archive.unpack(with_member("x" * 300, tarfile.REGTYPE), ORDER, tmp_path)[0].reward
        == 1
    )


@given(st.binary(max_size=600))
def test_noise_is_masked(tmp_path_factory, data):
    folder = tmp_path_factory.getbasetemp() / "noise"
    assert result_archive.unpack(io.BytesIO(data), ORDER, folder)[0].status == "masked"


def test_a_tasks_files_move_with_it(tmp_path):
    task = make_task(tmp_path, files={"environment/Dockerfile": "FROM debian"})
    (task.path / "environment" / "link").symlink_to("/etc/passwd")
    (task.path / "tests" / "test.sh").chmod(0o755)
    assert task_archive.roots_of(task) == [task.path]
    task_archive.unpack(task_archive.pack(task.path)[1], "task", tmp_path / "node")
    there = task_archive.moved(task, {task.path: tmp_path / "node" / "task"})
    assert str(task.path) not in there.model_dump_json()
    assert os.access(there.tests.folders[0] / "test.sh", os.X_OK)
    assert (there.path / "environment" / "link").is_symlink()
    composed = Task(name="a", environment=Environment(compose=tmp_path / "a" / "compose.yaml"))
    assert task_archive.roots_of(composed) == [tmp_path / "a"]


def test_the_copy_of_a_tape_catches_up_even_after_it_is_removed(tmp_path):
    source, target = tmp_path / "node", tmp_path / "driver"
    source.mkdir()
    target.mkdir()
    copy = tapes.Copy(target)

    def grow_and_copy():
        for name in tapes.FILES:
            with (source / name).open("ab") as file:
                file.write(os.urandom(10))
        tails = tapes.read_tails(source, copy.held)
        copy.write(tails)
        return tails

    grow_and_copy()
    tails = grow_and_copy()
    assert [len(tail.data) for tail in tails] == [10, 10]
    copy.write(tails)
    assert (target / "tape.jsonl").read_bytes() == (source / "tape.jsonl").read_bytes()
    (target / "tape.jsonl").unlink()
    grow_and_copy()
    assert not (target / "tape.jsonl").exists()  # rather than one with a hole
    grow_and_copy()
    for name in tapes.FILES:
        assert (target / name).read_bytes() == (source / name).read_bytes()
