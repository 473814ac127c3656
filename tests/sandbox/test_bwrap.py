import logging
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tapdeck.rollout.failure import Fault
from tapdeck.sandbox.base import Launch
from tapdeck.sandbox.bwrap import slirp
from tapdeck.sandbox.environment import Network
from tapdeck.sandbox.warden import cgroups
from tests.needs import need
from tests.sandbox.conftest import dockerfile, environment, opened, output, own_network

SYSTEM_PYTHON = Path(f"/usr/bin/python3.{sys.version_info.minor}")
AS_A_USER = """
import asyncio, os, pathlib, sys
from tests.sandbox.conftest import Launch, Network, environment, opened, output

HOARD = '''
import os, signal, socket
ours, theirs = socket.socketpair()
socket.send_fds(ours, [b"!"], [0] * 250)
os.fork() or signal.pause()
'''

async def main(home):
    (home / "bundle").mkdir()
    (home / "bundle" / "file").write_text("mounted")
    door = home / "door"
    server = await asyncio.start_unix_server(lambda _, out: out.write(b"door\\n"), door)
    task = environment(image="host", later_networks=(Network(),))
    launch = Launch({"/bundle": home / "bundle"}, door)
    async with opened("bwrap") as backend, backend.start(task, launch) as sandbox:
        port = sandbox.door_url.rpartition(":")[2]
        print(await output(sandbox, f"whoami; head -1 < /dev/tcp/127.0.0.1/{port}; cat /bundle/*"))
        await sandbox.set_network(Network())
        print((await sandbox.run("sleep 100", timeout=0.1)).code)
        async with sandbox.private(["/tests"]) as view:
            await view.put(home / "bundle", "/tests")
            print(await view.get("/tests", home / "a"))
            print(await sandbox.get("/tests/file", home / "b"))
        print((await sandbox.run("whoami", user="nobody")).output.split()[0])
        # The sandbox is our user, and now has more descriptors in transit than that user may.
        await output(sandbox, ["python3", "-c", HOARD])
        print(*[await output(sandbox, "echo runs") for _ in range(3)])
    server.close()

asyncio.run(main(pathlib.Path(os.environ["HOME"])))
"""


@pytest.fixture(autouse=True)
def bubblewrap():
    need(shutil.which("bwrap"), "bubblewrap")


async def test_the_hosts_own_things_are_out_of_view(monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "leaked")
    async with (
        opened("bwrap") as backend,
        backend.start(environment(image="host", suits_host=False), Launch()) as sandbox,
    ):
        assert "leaked" not in await output(sandbox, "env; cat /proc/[0-9]*/environ; true")
        places = "/root /home /opt /srv /mnt /run /var /tmp /usr/local/etc /usr/src"
        assert await output(sandbox, f"find {places} ! -type d") == ""
        assert set((await output(sandbox, "ls /etc")).split()) <= {
            *("alternatives", "group", "hostname", "hosts", "ld.so.cache", "mime.types"),
            *(
                "nsswitch.conf",
                "os-release",
                "passwd",
                "protocols",
                "resolv.conf",
                "services",
                "ssl",
            ),
        }
        assert (
            await output(sandbox, "echo works | awk '{print}'; python3 -c 'import ssl'") == "works"
        )


async def test_its_root_is_not_the_hosts(tmp_path):
    need(os.geteuid() == 0, "root")
    (shown := tmp_path / "shown").mkdir()
    (shown / "secret").touch(0o640)
    async with (
        opened("bwrap") as backend,
        backend.start(environment(), Launch({"/shown": shown})) as sandbox,
    ):
        assert "denied" in (await sandbox.run("cat /shown/secret")).output
        assert await output(sandbox, "find /dev/null /usr/bin/bash -uid 0") == ""


@pytest.mark.parametrize("ranges", ["", "nobody:500000:65536\n"])
def test_an_ordinary_user(tmp_path, ranges):
    """In a mount namespace of its own, nobody gets a home, this checkout, and maybe more ids."""
    need(os.geteuid() == 0 and shutil.which("newuidmap"), "root and uidmap")
    need(SYSTEM_PYTHON.exists(), f"{SYSTEM_PYTHON}, which any user can run")
    (tmp_path / "ranges").write_text(ranges)
    script = f"""
        set -e; ip link set lo up
        mount --bind {tmp_path}/ranges /etc/subuid; mount --bind {tmp_path}/ranges /etc/subgid
        mount -t tmpfs -o uid=65534,gid=65534,mode=700 home /srv
        mount -t tmpfs devices /dev/net; mknod -m 666 /dev/net/tun c 10 200  # as udev makes it
        mkdir /srv/code /srv/libraries; cp -r tapdeck tests /srv/code; chmod -R a+rX /srv/code
        mount --bind {sysconfig.get_path("purelib")} /srv/libraries
        cd /srv/code; export HOME=/srv PYTHONPATH=/srv/libraries; ulimit -n 200
        exec setpriv --reuid 65534 --regid 65534 --clear-groups {SYSTEM_PYTHON} -c "$0"
    """
    command = ["unshare", "--mount", "--net", "bash", "-c", script, AS_A_USER]
    done = subprocess.run(command, capture_output=True, text=True, env={"PATH": os.environ["PATH"]})
    other_user = "nobody" if ranges else "cannot"
    expected = ["root", "door", "mounted", "137", "True", "False", other_user, *["runs"] * 3]
    assert done.stdout.split() == expected, done.stderr


async def test_a_limit_that_cannot_be_enforced_warns_once(monkeypatch, caplog):
    monkeypatch.setattr(cgroups, "parents", dict)
    async with opened("bwrap") as backend:
        task = environment(memory_mb=100, cpus=1)
        assert backend.refusals(task) == []
        for _ in range(2):
            async with backend.start(task, Launch()):
                pass
    assert caplog.text.count("cannot enforce limits on cpu, memory, pids") == 1


async def test_a_network_device_out_of_reach_is_refused_by_name(monkeypatch):
    need(shutil.which("slirp4netns"), "slirp4netns")
    monkeypatch.setattr(slirp, "DEVICE", "/dev/net/missing")
    async with opened("bwrap") as backend:
        [reason] = backend.refusals(environment(network=Network()))
    assert "/dev/net/missing" in reason


async def test_refusals(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: which(name) if name == "bwrap" else None)
    task = environment(suits_host=False, compose=tmp_path, gpus=1, network=Network())
    async with opened("bwrap") as backend:
        reasons = backend.refusals(task)
        for word, reason in zip(
            ("Compose", "GPUs", "slirp4netns", "--image host"), reasons, strict=True
        ):
            assert word in reason
        with pytest.raises(Fault, match="--image host"):  # never the host's files by surprise
            await backend.prepare(environment(suits_host=False))


@pytest.mark.parametrize("prebuilt", [True, False])
async def test_an_image_that_buildah_cannot_pull_says_what_to_do(
    tmp_path, monkeypatch, caplog, own_cache, prebuilt
):
    need(shutil.which("buildah"), "buildah")
    storage = f'[storage]\ndriver="vfs"\ngraphroot="{tmp_path}/g"\nrunroot="{tmp_path}/r"'
    (tmp_path / "storage.conf").write_text(storage)
    monkeypatch.setenv("CONTAINERS_STORAGE_CONF", str(tmp_path / "storage.conf"))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")
    caplog.set_level(logging.INFO)
    task = environment(image="absent:1", suits_host=False)
    if not prebuilt:
        task = dockerfile(tmp_path / "task", "FROM absent:1")
    with own_network(), pytest.raises(Fault) as raised:
        async with opened("bwrap", image_mirror="localhost") as backend:
            await backend.prepare(task)
    said = caplog.text + raised.value.failure.message
    assert raised.value.failure.kind == "image_unavailable"
    assert "--image host" in said
    assert str(own_cache) not in said
    assert ("Pulling absent:1" in said) == ("Building" not in said) == prebuilt
