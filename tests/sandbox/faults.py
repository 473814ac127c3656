"""Faults of the host, aimed only at what a test has started itself.

Each takes a back end, or the path of a proxy's socket. `context_of(runner)` has both.
"""

import contextlib
import errno
import os
import resource
import shutil
import subprocess

import psutil

from tapdeck.sandbox.docker.engine import OWNER, WARDEN
from tests.needs import need


def context_of(runner):
    """What an open `Runner` on this machine shares: `.backend`, and `.door`."""
    return runner._open.worker._context


async def warden_of(backend):
    """The warden's first process. It is started if there is none."""
    if backend.name == "bwrap":
        _, users = await backend._warden_process.get()
        return psutil.Process(users["pid"]).parent()
    await backend.live_warden()
    engine = backend._engine
    found = await engine.call(engine.api.inspect_container, engine.labels[WARDEN])
    return psutil.Process(found["State"]["Pid"])


async def server_of(backend):
    """The warden's oldest child, which holds the descriptors of all its channels."""
    children = (await warden_of(backend)).children()
    return min(children, key=lambda child: (child.create_time(), child.pid))


def signal_all(processes, number):
    """Any of them may have ended since it was listed."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


async def kill_warden(backend):
    """Every sandbox of the back end goes with it. The next one gets a new warden."""
    (await warden_of(backend)).kill()


@contextlib.asynccontextmanager
async def no_free_descriptors(backend):
    """Within the block the warden can open nothing, but keeps what it has open."""
    warden = await server_of(backend)
    usual, most = warden.rlimit(resource.RLIMIT_NOFILE)
    warden.rlimit(resource.RLIMIT_NOFILE, (3, most))
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            warden.rlimit(resource.RLIMIT_NOFILE, (usual, most))


def containers_of(backend):
    """The ids of a Docker back end's running sandboxes, for `docker kill` and its like."""
    engine = backend._engine
    found = engine.api.containers(filters={"label": f"{OWNER}={engine.labels[OWNER]}"})
    return [each["Id"] for each in found if "warden" not in each["Names"][0]]


def remove_socket(door):
    door.unlink(missing_ok=True)


def remove_socket_folder(door):
    """As a cleaner of /tmp does."""
    private = door.parents[1]
    assert private.name.startswith("tapdeck-")
    shutil.rmtree(private, ignore_errors=True)


@contextlib.contextmanager
def small_disk(folder, megabytes=8):
    """Make `folder` a file system of its own, for `full` to fill."""
    need(os.geteuid() == 0, "root")
    folder.mkdir(parents=True, exist_ok=True)
    options = f"size={megabytes}m,mode=755"
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "small-disk", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextlib.contextmanager
def full(disk):
    """Within the block, a `small_disk` has no free byte."""
    mounts = psutil.disk_partitions(all=True)
    assert any(each.device == "small-disk" and each.mountpoint == str(disk) for each in mounts)
    filler = disk / "filler"
    try:
        with filler.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(1 << 20))
    except OSError as error:
        assert error.errno == errno.ENOSPC
    try:
        yield
    finally:
        filler.unlink(missing_ok=True)
