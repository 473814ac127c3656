"""What the host does to a sandbox is made good or raised. What the sandbox does is neither."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import docker
import psutil
import pytest

from tapdeck.rollout.failure import Fault
from tapdeck.sandbox import warden_sandbox
from tapdeck.sandbox.base import Launch, Wrecked
from tapdeck.sandbox.environment import Network
from tapdeck.sandbox.programs import run_program
from tapdeck.sandbox.warden import cgroups
from tests.engine.fixtures import BASE_IMAGE
from tests.needs import need
from tests.sandbox import faults
from tests.sandbox.conftest import environment, eventually, opened, output, own_network

END_ITSELF = "prlimit --pid 1 --cpu=0:0; while :; do (true &); done"


@pytest.fixture
async def backend(sandbox_name):
    async with opened(sandbox_name) as backend:
        yield backend


@contextlib.asynccontextmanager
async def answering(door):
    def greet(_, writer):
        writer.write(b"hello\n")
        writer.close()

    async with await asyncio.start_unix_server(greet, door):
        yield


def knock(sandbox):
    return f"head -1 < /dev/tcp/127.0.0.1/{sandbox.door_url.rpartition(':')[2]}"


async def started(backend, sandbox, marker, then="true", **options):
    """A running command, and its `sleep`. The command goes on when that is killed."""
    running = asyncio.create_task(sandbox.run(f"sleep {marker}; {then}", **options))
    warden = await faults.warden_of(backend)

    def sleeps():
        found = []
        for process in warden.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [process] if process.cmdline() == ["sleep", marker] else []
        return found

    await eventually(sleeps)
    return running, sleeps()[0]


async def kind_of(work):
    with pytest.raises(Fault) as caught:
        await asyncio.wait_for(work, 60)
    assert caught.value.failure.blame == "sandbox"
    return caught.value.failure.kind


async def test_the_warden_waits_for_free_descriptors(backend, marker, tmp_path):
    door = tmp_path / "door"
    async with answering(door), backend.start(environment(), Launch(door=door)) as sandbox:
        calling, sleep = await started(backend, sandbox, marker, knock(sandbox))
        async with faults.no_free_descriptors(backend):
            sleep.kill()
            await eventually(lambda: sandbox._warden.delays)
            starting = asyncio.create_task(output(sandbox, "ls /proc/self/fd"))
            await asyncio.sleep(0.3)
        assert (await calling).output.endswith("hello\n")
        assert await starting == "0\n1\n2\n3"


async def test_time_that_ran_out_in_that_wait_is_our_fault(backend, marker, tmp_path):
    door = tmp_path / "door"
    async with answering(door), backend.start(environment(), Launch(door=door)) as sandbox:
        calling, sleep = await started(backend, sandbox, marker, f"{knock(sandbox)}; sleep 99")
        async with faults.no_free_descriptors(backend):
            sleep.kill()
            await eventually(lambda: sandbox._warden.delays)
        calling.cancel()
        await asyncio.wait([calling])
        assert await kind_of(sandbox.run("true")) == "delayed"


async def test_a_sandbox_that_hoards_connections_is_not_excused(backend, marker, tmp_path):
    door = tmp_path / "door"
    writers = []
    async with (
        await asyncio.start_unix_server(lambda _, writer: writers.append(writer), door),
        backend.start(environment(), Launch(door=door)) as sandbox,
    ):
        address = knock(sandbox).split()[-1]
        await sandbox.run(f"(for _ in {{1..40}}; do exec {{n}}<> {address}; done; sleep 99) &")
        await eventually(lambda: len(writers) == 40)
        calling, sleep = await started(backend, sandbox, marker, knock(sandbox))
        async with faults.no_free_descriptors(backend):
            sleep.kill()
            await asyncio.sleep(1.5)
        calling.cancel()
        await asyncio.wait([calling])
        await output(sandbox, "true")
        for writer in writers:
            writer.close()


async def test_the_door_waits_for_the_proxy_but_not_for_ever(backend, tmp_path, monkeypatch):
    door = tmp_path / "door"
    async with backend.start(environment(), Launch(door=door)) as sandbox:
        calling = asyncio.create_task(output(sandbox, knock(sandbox)))
        await eventually(lambda: sandbox._door_connections)
        async with answering(door):
            assert await calling == "hello"
        monkeypatch.setattr(warden_sandbox, "DOOR_PATIENCE", 1)
        assert await kind_of(sandbox.run(f"{knock(sandbox)}; sleep 99")) == "door_failed"


def holder_of(warden, sandbox):
    """The worker that keeps the folder of the sandbox's first process open."""
    first = Path(f"/proc/{sandbox._service(None).target['pid']}")
    for worker in warden.children():
        with contextlib.suppress(OSError):  # The worker has ended.
            for descriptor in Path(f"/proc/{worker.pid}/fd").iterdir():
                with contextlib.suppress(OSError):  # It has closed this one.
                    if descriptor.readlink() == first:
                        return worker
    raise LookupError("no worker holds the sandbox")


@pytest.mark.parametrize("whose", ["command", "sandbox", "view", "server"])
async def test_a_killed_worker_is_our_fault(backend, marker, whose):
    warden = await faults.warden_of(backend)
    async with backend.start(environment(memory_mb=256), Launch()) as sandbox:
        holder = holder_of(warden, sandbox)
        async with sandbox.private(["/tests"]) as view:
            running, sleep = await started(backend, view, marker)
            if whose == "command":
                sleep.parent().parent().kill()
            elif whose == "server":
                (await faults.server_of(backend)).kill()
            else:
                viewer = psutil.Process(view._service(None).target["view"]["pid"])
                victim = holder if whose == "sandbox" else viewer
                victim.kill()
                await eventually(lambda: not victim.is_running())
                faults.signal_all([sleep], signal.SIGKILL)
            assert await kind_of(running) == "engine_lost"


async def test_idle_workers_are_replaced_and_none_is_left(backend, tmp_path):
    warden = await faults.warden_of(backend)
    server = await faults.server_of(backend)
    async with backend.start(environment(), Launch()) as sandbox:
        await output(sandbox, "echo kept > file")
        holder = holder_of(warden, sandbox)
        # Besides those two: the one for its files, the one that is ready, and the namespace's.
        count = 4 + (backend.name == "bwrap")
        await eventually(lambda: len(warden.children()) == count)
        idle = set(warden.children()) - {server, holder}
        if backend.name == "bwrap":
            _, users = await backend._warden_process.get()
            idle.remove(psutil.Process(users["pid"]))
        faults.signal_all(idle, signal.SIGKILL)
        await eventually(lambda: not any(worker.is_running() for worker in idle))
        await eventually(sandbox._files._idle.closed.is_set)
        assert await sandbox.get("file", tmp_path / "file")
        async with sandbox.private(["/tests"]) as view:
            await view.put(tmp_path / "file", "/tests/file")
            assert await output(view, "cat /tests/file") == "kept"
    await eventually(lambda: len(warden.children()) == count - 2)


async def test_a_sandbox_that_uses_up_its_own_limits_is_not_excused(backend, tmp_path):
    need(backend.name == "docker" or len(cgroups.parents()) == 3, "writable control groups")
    deeds = [
        "echo 0 > /proc/self/oom_score_adj; while :; do head -c 1M /dev/zero >> /dev/shm/x; done",
        "sh -c 'while :; do sleep 99 & done'",
        END_ITSELF,
    ]
    for deed in deeds:
        async with backend.start(environment(memory_mb=48, processes=24), Launch()) as sandbox:
            assert (await sandbox.run(deed, timeout=60 if deed == END_ITSELF else 3)).code
            await sandbox.run("true", timeout=3)
            with contextlib.suppress(Wrecked):
                async with sandbox.private(["/tests"]) as view:
                    await view.get("/tests", tmp_path / "tests")
    # The last deed must really have ended the sandbox.
    assert sandbox._statuses["main"]["ended"]


@pytest.mark.parametrize(
    ("act", "kind"), [("kill", "killed"), ("remove", "killed"), ("pause", "paused")]
)
async def test_what_the_engine_was_told_to_do_is_our_fault(docker_engine, marker, act, kind):
    async with opened("docker") as backend:
        async with backend.start(environment(), Launch()) as sandbox:
            running, _ = await started(backend, sandbox, marker)
            [container] = map(docker_engine.containers.get, faults.containers_of(backend))
            options = {"force": True} if act == "remove" else {}
            await asyncio.to_thread(getattr(container, act), **options)
            assert await kind_of(running) == kind
            assert await kind_of(sandbox.run("true")) == kind
        assert not faults.containers_of(backend)


@pytest.mark.parametrize("program", ["bwrap", "slirp4netns"])
async def test_bubblewrap_killed_from_outside_is_our_fault(marker, program):
    need(shutil.which("bwrap") and shutil.which("slirp4netns"), "bubblewrap and slirp4netns")
    with own_network():
        async with (
            opened("bwrap") as backend,
            backend.start(environment(network=Network(), memory_mb=256), Launch()) as sandbox,
        ):
            running, _ = await started(backend, sandbox, marker)
            first = psutil.Process(sandbox._service(None).target["pid"])
            if program == "bwrap":
                first.parent().kill()
            else:
                ours = psutil.Process().children()
                next(each for each in ours if str(first.pid) in each.cmdline()).kill()
            assert await kind_of(running) == "killed"


async def test_bubblewrap_recovers_from_the_loss_of_its_user_namespace():
    need(shutil.which("bwrap"), "bubblewrap")
    async with opened("bwrap") as backend:
        warden, users = await backend._warden_process.get()
        os.kill(users["pid"], signal.SIGKILL)
        await eventually(lambda: not warden.is_holding(users))
        async with backend.start(environment(), Launch()) as sandbox:
            await output(sandbox, "true")


async def test_a_blocked_loop_uses_none_of_a_commands_time(backend, marker):
    async with backend.start(environment(), Launch()) as sandbox:
        running, sleep = await started(backend, sandbox, marker, timeout=3)
        program = asyncio.create_task(run_program("sleep", "4", timeout=3))
        await asyncio.sleep(0.1)
        time.sleep(4)
        await asyncio.sleep(0.1)
        sleep.kill()
        assert not (await running).timed_out
        await program


STOPPED = """
import asyncio
from tests.sandbox.conftest import Launch, environment, opened

async def main():
    async with opened("bwrap") as backend, backend.start(environment(), Launch()) as sandbox:
        running = asyncio.create_task(sandbox.run("for _ in 1 2 3; do sleep 0.2; done", timeout=3))
        await asyncio.sleep(0.1)
        print(flush=True)
        print((await running).code)

asyncio.run(main())
"""


def test_being_stopped_with_the_sandbox_uses_none_of_a_commands_time():
    need(shutil.which("bwrap"), "bubblewrap")
    with subprocess.Popen([sys.executable, "-c", STOPPED], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        parent = psutil.Process(process.pid)
        family = [parent, *parent.children(recursive=True)]
        for number, seconds in ((signal.SIGSTOP, 4), (signal.SIGCONT, 0)):
            faults.signal_all(family, number)
            time.sleep(seconds)
        assert process.stdout.read() == b"0\n"


async def test_a_copy_that_fits_only_in_part_is_an_error(backend, tmp_path):
    """Its last write is a short one, after which no other would fail."""
    with faults.small_disk(tmp_path / "disk", megabytes=1) as disk:
        (disk / "other").write_bytes(bytes(1 << 15))
        async with backend.start(environment(), Launch()) as sandbox:
            await output(sandbox, "head -c 1M /dev/zero > answer")
            with pytest.raises(OSError, match="No space"):
                await sandbox.get("answer", disk / "answer")


@pytest.fixture
def engine_on_a_small_disk(docker_engine, tmp_path_factory, monkeypatch):
    need(shutil.which("dockerd"), "dockerd")
    script = Path(__file__).parents[1] / "engine" / "engine.sh"
    image = docker_engine.images.get(BASE_IMAGE)
    # Not in tmp_path, which is too long for the engine's sockets.
    folder = Path(f"/tmp/tde-{os.getpid()}")
    monkeypatch.setenv("ENGINE_FOLDER", str(folder))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{folder}/docker.sock")
    try:
        with faults.small_disk(folder / "data", megabytes=3 * image.attrs["Size"] >> 20) as disk:
            try:
                subprocess.run([script, "start"], check=True, stdout=subprocess.DEVNULL)
                with contextlib.closing(docker.from_env()) as small:
                    small.images.load(image.save(named=BASE_IMAGE))
                yield disk
            finally:
                subprocess.run([script, "stop"], check=True)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@pytest.mark.slow
async def test_a_full_disk_is_the_fault_of_whoever_filled_it(engine_on_a_small_disk, own_cache):
    def has_room():
        """A removed container's files are freed only when its last worker has ended."""
        disk = shutil.disk_usage(engine_on_a_small_disk)
        return disk.free > disk.total / 3

    async with opened("docker") as backend:
        async with backend.start(environment(), Launch()) as sandbox:
            with faults.full(engine_on_a_small_disk):
                assert await kind_of(sandbox.run("echo solved > answer")) == "disk_full"
        for deed in ("cat /dev/zero > big", "exec > big; rm big; sleep 99 & cat /dev/zero"):
            await eventually(has_room)
            async with backend.start(environment(), Launch()) as sandbox:
                assert "No space left" in (await sandbox.run(deed)).output
                assert "No space left" in (await sandbox.run("seq 99999 > more")).output
