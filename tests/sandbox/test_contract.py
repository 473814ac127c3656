"""What the back ends that have a warden must do, beyond `tapdeck/sandbox/contract.py`."""

import asyncio
import os
import sys
import uuid
from pathlib import Path

import psutil
import pytest
from aiohttp import web

from tapdeck.rollout.failure import Fault
from tapdeck.sandbox import warden_client, warden_sandbox
from tapdeck.sandbox.base import Launch, Wrecked
from tapdeck.sandbox.programs import run_program
from tapdeck.sandbox.warden import cgroups
from tests.needs import need
from tests.sandbox.conftest import environment, eventually, is_running, output, processes_with

pytestmark = pytest.mark.asyncio(loop_scope="module")
DOCKERS_CAPABILITIES = 0xA80425FB


async def test_variables_stay_out_of_process_arguments(sandbox, marker):
    secret = uuid.uuid4().hex
    running = asyncio.create_task(sandbox.run(f"sleep {marker}; true", env={"KEY": secret}))
    await eventually(lambda: is_running(marker))
    assert not is_running(secret)
    running.cancel()
    await asyncio.wait([running])
    assert not is_running(marker)


async def test_a_time_limit_kills_descendants_but_not_servers(sandbox, marker):
    script = f"""
        (sleep {marker}1 &)
        trap '' TERM; echo begun
        setsid sleep {marker}2 &
        while :; do bash -c 'sleep {marker}2; true' & sleep 0.02; done
    """
    outcome = await sandbox.run(["bash"], stdin=script.encode(), timeout=1)
    assert (outcome.timed_out, outcome.code, outcome.output) == (True, 137, "begun\n")
    assert is_running(f"{marker}1")
    await eventually(lambda: not is_running(f"{marker}2"))  # The killed take a moment to go.
    assert (await sandbox.run("sleep 100", timeout=0)).timed_out


async def test_output_is_capped_on_disk_and_keeps_its_end(sandbox, tmp_path, monkeypatch):
    monkeypatch.setattr(warden_sandbox, "LOG_CAP", 1 << 20)
    log, before = tmp_path / "log", psutil.Process().memory_info().rss
    await sandbox.run("echo first", log=log)
    assert log.read_text() == "first\n"
    outcome = await sandbox.run("head -c 300000000 /dev/zero; echo last", log=log)
    assert outcome.output == "\0" * (65536 - 5) + "last\n"
    data = log.read_bytes()
    assert data.startswith(b"first\n\0") and data.endswith(b"\0last\n")
    assert f"[{300_000_011 - (1 << 20) - 65536:,} bytes of output left out]".encode() in data
    assert len(data) < (1 << 20) + 66_000
    assert psutil.Process().memory_info().rss - before < 50e6


async def test_files_go_in_and_come_out(sandbox, tmp_path):
    source, big = tmp_path / "in", os.urandom(5 << 20)
    (source / "deep" / "empty").mkdir(parents=True, mode=0o700)
    (source / "deep" / "big é\n.bin").write_bytes(big)
    (source / "run.sh").write_text("#!/bin/sh\necho ran")
    (source / "run.sh").chmod(0o700)
    (source / "link").symlink_to("run.sh")
    await output(sandbox, "mkdir /t; echo kept > /t/old; ln -s /t/old /t/run.sh; mkfifo /t/deep")
    await sandbox.put(source, "/t")
    await sandbox.put(source / "run.sh", "/new/folder/one")
    script = "/t/link; /new/folder/one; cat /t/old; ls /t/deep/empty; stat -c %U /t/deep"
    assert await output(sandbox, script, user="nobody") == "ran\nran\nkept\nroot"

    assert await sandbox.get("/t", tmp_path / "out", exclude=["*.sh", "deep/empty"])
    assert {path.name for path in (tmp_path / "out").rglob("*")} == {"old", "deep", "big é\n.bin"}
    assert (tmp_path / "out" / "deep" / "big é\n.bin").read_bytes() == big
    assert await sandbox.get("/t/old", tmp_path / "a" / "file")
    assert (tmp_path / "a" / "file").read_text() == "kept\n"
    assert not await sandbox.get("/missing", tmp_path / "missing")
    assert not (tmp_path / "missing").exists()


async def test_only_plain_files_and_folders_come_out(sandbox, tmp_path):
    (outside := tmp_path / "outside").write_text("the host's")
    await output(
        sandbox,
        f"""mkdir /t; cd /t; ln -s {outside} absolute; ln -s ../.. up; mkfifo pipe
        echo x > $'\\xff..'; echo y > setuid; chmod 4777 setuid; ln -s /t /link""",
    )
    (target := tmp_path / "out").mkdir()
    (target / "setuid").symlink_to(outside)
    assert await sandbox.get("/t", target)
    assert {os.fsencode(path.name) for path in target.iterdir()} == {b"\xff..", b"setuid"}
    assert (target / "setuid").lstat().st_mode == 0o100755
    assert outside.read_text() == "the host's"
    for source in ("/link", "/link/", "/t/pipe", "/t/absolute", "/dev/zero", str(outside)):
        assert not await sandbox.get(source, tmp_path / "other")


async def test_copies_are_capped(sandbox, tmp_path, monkeypatch):
    monkeypatch.setattr(warden_client, "MOST_BYTES", 1 << 20)
    monkeypatch.setattr(warden_client, "MOST_ENTRIES", 100)
    deep = "/deep" + "/d" * 70
    await output(sandbox, f"truncate -s 1T /sparse; mkdir -p /many {deep}; touch /many/{{1..200}}")
    for source in ("/sparse", "/many", "/deep"):
        with pytest.raises(Wrecked):
            await sandbox.get(source, tmp_path / source[1:])
    assert (tmp_path / "sparse").stat().st_size <= 1 << 20


async def test_copies_that_overlap_or_are_cut_short_do_not_mix(sandbox, tmp_path):
    await output(
        sandbox, "truncate -s 900M huge; touch file; for n in 1 2 3; do echo $n > $n; done"
    )
    cancelled = asyncio.create_task(sandbox.get("huge", tmp_path / "huge"))
    while not (tmp_path / "huge").exists():
        await asyncio.sleep(0)
    cancelled.cancel()
    await asyncio.wait([cancelled])
    assert cancelled.cancelled()
    for _ in range(2):
        await asyncio.gather(*(sandbox.get(name, tmp_path / name) for name in "123"))
        assert [(tmp_path / name).read_text() for name in "123"] == ["1\n", "2\n", "3\n"]
        with pytest.raises(Wrecked):
            await sandbox.put(tmp_path / "1", "file/below")


async def test_workers_are_forked_without_the_modules_that_slow_a_fork():
    code = "import sys; sys.path.append(sys.argv[1]); import warden.main; print(*sys.modules)"
    loaded = await run_program(sys.executable, "-I", "-S", "-c", code, warden_client.SOURCE.parent)
    assert "warden.command" in loaded.split()
    assert not {"asyncio", "threading", "random"} & set(loaded.split())


async def test_a_wrecked_sandbox_is_no_fault_of_ours(sandbox, tmp_path):
    await output(
        sandbox, "touch /file; kill -KILL -1; kill -KILL 1; kill -TERM 1; kill -HUP 1; true"
    )
    assert await output(sandbox, "rm /etc/passwd; mkfifo /etc/passwd; echo alive") == "alive"
    (tmp_path / "big").write_bytes(bytes(5 << 20))
    with pytest.raises(Wrecked):
        await sandbox.put(tmp_path / "big", "/file/below")
    await output(sandbox, ["sh", "-c", "echo 1 > /kept; rm /usr/bin/bash /bin"])
    assert (await sandbox.run("true")).code == 127
    assert await sandbox.get("/kept", tmp_path / "kept")


async def test_a_sandbox_whose_first_process_died_is_wrecked(sandbox, tmp_path, marker):
    await output(sandbox, f"(sleep {marker} &)")
    await eventually(lambda: is_running(f"sleep {marker}") and not is_running(f"(sleep {marker}"))
    [orphan] = processes_with(f"sleep {marker}")
    orphan.parent().kill()
    await eventually(lambda: not is_running(marker))
    assert (await sandbox.run("true")).code == 126
    with pytest.raises(Wrecked):
        await sandbox.get("/app", tmp_path / "app")
    with pytest.raises(Wrecked):
        async with sandbox.private(["/tests"]):
            pass


@pytest.mark.parametrize("backend", ["bwrap"], indirect=True)
async def test_no_command_starts_if_a_control_group_goes_meanwhile(sandbox, tmp_path, marker):
    need("pids" in cgroups.parents(), "writable control groups")
    (group := cgroups.parents()["pids"] / marker).mkdir()
    with (group / "cgroup.procs").open() as members:
        group.rmdir()
        # Opened through a descriptor, a removed group's file gives ENODEV, as in the race.
        for name in ("cgroup.procs", "memory.events"):
            (tmp_path / name).symlink_to(f"/proc/{os.getpid()}/fd/{members.fileno()}")
        sandbox._service(None).target["cgroups"] = [str(tmp_path)]
        assert (await sandbox.run("true")).code == 126


@pytest.mark.parametrize("backend", ["bwrap"], indirect=True)
async def test_a_control_group_that_cannot_be_joined_is_our_fault(sandbox, tmp_path):
    (tmp_path / "cgroup.procs").mkdir()
    sandbox._service(None).target["cgroups"] = [str(tmp_path)]
    with pytest.raises(Fault, match="Is a directory"):
        await sandbox.run("true")


async def test_the_door_leads_to_the_proxy_with_the_network_off(backend, tmp_path):
    async def echo(request):
        return web.Response(body=await request.read())

    app = web.Application(client_max_size=1 << 25)
    app.router.add_post("/", echo)
    await (runner := web.AppRunner(app)).setup()
    await web.UnixSite(runner, door := tmp_path / "door").start()
    client = """
import concurrent.futures, os, sys, urllib.request
def same(size):
    body = os.urandom(size)
    return urllib.request.urlopen(sys.argv[1], body).read() == body
print(all(concurrent.futures.ThreadPoolExecutor(8).map(same, [8 << 20] + [100] * 200)))
"""
    async with backend.start(environment(), Launch(door=door)) as sandbox:
        await sandbox.run("kill -KILL -1")
        command = ["python3", "-c", client, sandbox.door_url]
        assert await output(sandbox, command, user="nobody") == "True"
        assert await output(sandbox, "tail -n +2 /proc/net/route") == ""
    await runner.cleanup()


async def test_mounts_are_read_only_and_other_writes_are_thrown_away(backend, tmp_path):
    (bundle := tmp_path / "bundle").mkdir()
    (bundle / "file").write_text("bundled")
    (bundle / "file").chmod(0o666)
    launch = Launch(mounts={"/opt/some/bundle": bundle})
    async with backend.start(environment(), launch) as sandbox:
        assert await output(sandbox, "cat /opt/some/bundle/file", user="nobody") == "bundled"
        assert "Read-only" in (await sandbox.run("echo x > /opt/some/bundle/file")).output
        await output(sandbox, "touch /usr/local/bin/left /etc/left /app/left")
    async with backend.start(environment(), Launch()) as sandbox:
        assert await output(sandbox, "find /usr/local/bin /etc /app -name left") == ""
    assert not Path("/usr/local/bin/left").exists()


async def test_no_process_has_more_rights_than_dockers_default(sandbox):
    for line in (await output(sandbox, "grep -h CapPrm /proc/[0-9]*/status; true")).splitlines():
        assert int(line.split()[1], 16) & ~DOCKERS_CAPABILITIES == 0
    bounding = await output(sandbox, "grep CapBnd /proc/self/status")
    assert int(bounding.split()[1], 16) & ~DOCKERS_CAPABILITIES == 0
    assert await output(sandbox, "grep -c 'CapEff:.0*$' /proc/self/status", user="nobody") == "1"
    assert await output(sandbox, "grep -L '^Seccomp:.2' /proc/{1,self}/status; true") == ""
    assert await output(sandbox, ["ls", "/proc/self/fd"]) == "0\n1\n2\n3"
    for kind in ("--user", "--mount"):
        assert "not permitted" in (await sandbox.run(["unshare", kind, "true"])).output
    assert await output(sandbox, "find /proc/sys/kernel/core_pattern -writable") == ""


async def test_limits(backend):
    need(backend.name == "docker" or len(cgroups.parents()) == 3, "writable control groups")
    limited = environment(memory_mb=64, processes=32, cpus=0.25)
    async with backend.start(limited, Launch()) as sandbox:
        outcome = await sandbox.run(["python3", "-c", "b'x' * (200 << 20)"])
        assert (outcome.code, outcome.out_of_memory) == (137, True)
        assert not (await sandbox.run("kill -KILL $$")).out_of_memory
        spin = "from time import *\nbefore, end = process_time(), time() + 1\n"
        spin += "while time() < end: pass\nprint(process_time() - before)"
        used = await output(sandbox, ["python3", "-c", spin])
        assert float(used) < 0.45
        forks = await sandbox.run("sh -c 'for i in $(seq 50); do sleep 100 & done'")
        assert "fork" in forks.output


@pytest.mark.parametrize("delay", [0, 0.01, 0.03, 0.15, None])
async def test_cancellation_removes_everything(backend, marker, delay, request):
    async def rollout():
        async with backend.start(environment(), Launch()) as sandbox:
            await sandbox.run(f"(setsid sleep {marker} &); sleep {marker}")

    def sandboxes():
        if backend.name == "bwrap":
            return [each for each in psutil.Process().children(True) if name_of(each) == "bwrap"]
        label = {"label": f"tapdeck.owner={backend._engine.labels['tapdeck.owner']}"}
        found = request.getfixturevalue("docker_engine").api.containers(all=True, filters=label)
        return [each for each in found if "warden" not in each["Names"][0]]

    await backend.prepare(environment())
    task = asyncio.create_task(rollout())
    if delay is None:
        await eventually(lambda: is_running(marker))
        assert sandboxes()
    await asyncio.sleep(delay or 0)
    while task.cancel():  # again and again, as an impatient user would
        await asyncio.sleep(0.005)
    assert task.cancelled()
    assert not is_running(marker)
    assert not sandboxes()


def name_of(process):
    try:
        return process.name()
    except psutil.NoSuchProcess:
        return None


async def test_many_at_once_leave_no_descriptors(backend):
    async def rollout(number):
        async with backend.start(environment(), Launch()) as sandbox:
            await output(sandbox, f"echo {number} >> /tmp/mine")
            return await output(sandbox, "cat /tmp/mine")

    await rollout(0)
    before = psutil.Process().num_fds()
    assert await asyncio.gather(*map(rollout, range(6))) == list("012345")
    assert psutil.Process().num_fds() <= before + (6 if backend.name == "docker" else 0)  # its pool


async def test_the_image_is_described(backend):
    image = await backend.prepare(environment())
    assert image.architecture == {"x86_64": "x64", "aarch64": "arm64"}[os.uname().machine]
    assert image.glibc >= (2, 28)
