"""The warden's own container, on the engine's machine.

It talks over the engine's attach stream, so it needs no port, socket or folder of ours.
"""

import asyncio
import contextlib
import io
import os
import platform
import socket
import subprocess
import sys
import tarfile
import threading
import uuid
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from docker.utils.socket import STDOUT, frames_iter

from tapdeck.cache import cache_folder, locked
from tapdeck.concurrency import uninterrupted
from tapdeck.rollout.failure import Fault
from tapdeck.sandbox.docker.engine import WARDEN, Engine
from tapdeck.sandbox.docker.images import Images
from tapdeck.sandbox.glibc import ARCHITECTURES
from tapdeck.sandbox.image_cache import digest
from tapdeck.sandbox.warden_client import SOURCE, Warden, warden_arguments

PUBLIC_PYTHON = "python:3.11-slim-bookworm"
GRANTABLE = ("NET_ADMIN", "NET_RAW", "SYS_PTRACE", "SYS_NICE", "IPC_LOCK")
"""What a Compose file may add to a service. The warden can pass on only what it holds."""
HOST_CONFIG = {
    "AutoRemove": True,
    "CapAdd": ["SYS_ADMIN", "LEASE", *GRANTABLE],
    "CgroupnsMode": "host",
    "LogConfig": {"Type": "none"},
    "Mounts": [{"Type": "bind", "Source": "/sys/fs/cgroup", "Target": "/sys/fs/cgroup"}],
    "NetworkMode": "none",
    "PidMode": "host",
    "PidsLimit": -1,
    "SecurityOpt": ["apparmor=unconfined", "label=disable"],
    "UsernsMode": "host",
}
LIST_FILES = """
import encodings.ascii, encodings.latin_1, sys
sys.path.append(sys.argv[1])
import warden.main, warden.server
files = [getattr(module, "__file__", None) for module in list(sys.modules.values())]
files += [line.split(None, 5)[-1].strip() for line in open("/proc/self/maps")]
print(*{name for name in files if name and name.startswith("/")}, sep="\\n")
"""


def shares_platform(engine: Engine) -> bool:
    ours = platform.machine()
    theirs = engine.info["Architecture"]
    same = ARCHITECTURES.get(ours, ours) == ARCHITECTURES.get(theirs, theirs)
    return same and sys.platform == "linux"


def pack_python(python: Path) -> bytes:
    """As much of our own interpreter as the warden uses, so that no registry is needed."""
    lister = [str(python), "-I", "-S", "-B", "-c", LIST_FILES, str(SOURCE.parent)]
    files = subprocess.run(lister, capture_output=True, text=True, check=True).stdout.splitlines()
    # The loader knows libraries by the names of links, which the list above has followed.
    native = [name for name in files if name == str(python) or name.endswith(".so")]
    linked = subprocess.run(["ldd", *native], capture_output=True, text=True).stdout.split()
    files += [word for word in linked if word.startswith("/")] + ["/etc/ld.so.cache"]
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
        for name in sorted({os.path.normpath(name) for name in files}):
            if Path(name).is_file() and not Path(name).is_relative_to(SOURCE):
                tar.add(name, filter=owned_by_root)
    return archive.getvalue()


def owned_by_root(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = 0
    entry.gid = 0
    return entry


def pack_warden() -> bytes:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for path in SOURCE.glob("*.py"):
            tar.add(path.resolve(), f"warden/{path.name}", filter=owned_by_root)
    return archive.getvalue()


@contextlib.asynccontextmanager
async def python_image(engine: Engine, images: Images) -> AsyncIterator[tuple[str, str]]:
    """An image with Python, which is not evicted meanwhile, and the path of that Python."""
    if not shares_platform(engine):
        async with images.use(PUBLIC_PYTHON) as image:
            yield image["Id"], "python3"
        return
    python = Path(sys.executable).resolve()
    sources = [path.read_bytes() for path in sorted(SOURCE.glob("*.py"))]
    tag = digest(str(python), sys.version, sources)
    name = f"tapdeck-warden:{tag}"
    async with images.cache.in_use(name):
        async with locked(cache_folder("locks") / tag):
            if not await engine.find(engine.api.inspect_image, name):
                archive = await asyncio.to_thread(pack_python, python)
                await engine.call(engine.api.import_image_from_data, archive, name)
                image = await engine.call(engine.api.inspect_image, name)
                images.cache.add(name, image["Id"], image["Size"])
        yield name, str(python)


def relay(attached: Any, near: socket.socket, errors: bytearray) -> None:
    """Carry bytes between the SDK's blocking stream and a plain socket, until either ends."""
    far = getattr(attached, "_sock", attached)
    far.settimeout(None)

    def inward() -> None:
        with contextlib.suppress(Exception):
            for stream, data in frames_iter(attached, tty=False):  # type: ignore[no-untyped-call]
                if stream == STDOUT:
                    near.sendall(data)
                else:
                    errors[:] = (errors + data)[-2000:]
        with contextlib.suppress(OSError):
            near.shutdown(socket.SHUT_RDWR)

    def outward() -> None:
        # Python 3.13 complains if the response that owns the stream is not closed first.
        response = contextlib.closing(getattr(attached, "_response", attached))
        with near, contextlib.closing(attached), response, contextlib.suppress(OSError):
            while data := near.recv(1 << 18):
                far.sendall(data)
            far.shutdown(socket.SHUT_RDWR)

    for carry in (inward, outward):
        threading.Thread(target=carry, daemon=True).start()


@contextlib.asynccontextmanager
async def start_warden(
    engine: Engine, images: Images, host_config: dict[str, Any]
) -> AsyncIterator[tuple[Warden, str]]:
    """A warden and its image. From now on, all that the engine makes is labelled as its own."""
    async with (
        python_image(engine, images) as (image, python),
        _running(engine, image, python, host_config) as warden,
    ):
        yield warden, image


@contextlib.asynccontextmanager
async def _running(
    engine: Engine, image: str, python: str, host_config: dict[str, Any]
) -> AsyncIterator[Warden]:
    name = f"tapdeck-warden-{uuid.uuid4().hex[:16]}"
    engine.labels = engine.labels | {WARDEN: name}
    config = dict.fromkeys(("OpenStdin", "StdinOnce", "AttachStdin", "AttachStdout"), True)
    entrypoint = [python, *warden_arguments("/")]
    async with engine.container(
        image, name, Entrypoint=entrypoint, User="0", HostConfig=host_config, **config
    ):
        await engine.call(engine.api.put_archive, name, "/", pack_warden())
        streams = dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1)
        attached = await engine.call(engine.api.attach_socket, name, streams)
        ours, near = socket.socketpair()
        errors = bytearray()
        relay(attached, near, errors)
        warden = Warden(*await asyncio.open_connection(sock=ours))
        try:
            await engine.call(engine.api.start, name)
            if not await warden.started():
                message = f"The warden's container did not start: {errors.decode(errors='replace')}"
                raise Fault("sandbox", "engine_error", message)
            yield warden
        finally:
            await uninterrupted(warden.close())
