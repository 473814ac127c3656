"""Finding a sandbox by its first process, and entering it with no more rights than it has."""

import contextlib
import functools
import io
import os
import signal
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from . import cgroups, linux, status
from .seccomp import FILTER
from .worker import ENDED, Caller, Wrecked

NAMESPACES = ("user", "cgroup", "ipc", "uts", "net", "pid", "mnt")
MARK = 1 << linux.CAP_LEASE
"""Held by a private view's processes alone. The kernel lets no process trace another, or follow
its links in /proc, unless it has all of the other's capabilities. This one is harmless: it allows
leases on files that one does not own, and root can make itself their owner anyway."""


def read_at(folder: int, name: str) -> str:
    with io.FileIO(os.open(name, os.O_RDONLY, dir_fd=folder)) as file:
        return file.read().decode(errors="replace")


def status_of(folder: int) -> dict[str, str]:
    return dict(line.partition(":\t")[::2] for line in read_at(folder, "status").split("\n"))


def birth_of(folder: int) -> str:
    return read_at(folder, "stat").rpartition(")")[2].split()[19]


def identify(pid: int) -> dict[str, Any]:
    """A name for a process that a later one with the same pid does not answer to."""
    return {"pid": pid, "birth": birth_of(os.open(f"/proc/{pid}", os.O_RDONLY))}


@functools.cache
def myself() -> dict[str, Any]:
    """For a worker alone, since a fork inherits the answer."""
    return identify(os.getpid())


def open_process(process: dict[str, Any]) -> int:
    folder = os.open(f"/proc/{process['pid']}", os.O_RDONLY)
    if birth_of(folder) != process["birth"]:
        raise ProcessLookupError
    return folder


def describe(pid: int, capabilities: str) -> dict[str, Any]:
    """Note what confines a sandbox, before anything in it has had a chance to lie."""
    folder = os.open(f"/proc/{pid}", os.O_RDONLY)
    fields = status_of(folder)
    own = cgroups.groups_of("self")
    groups = {str(path) for name, path in cgroups.groups_of(pid).items() if path != own.get(name)}
    label = ""
    with contextlib.suppress(OSError):
        label = read_at(folder, "attr/current").strip("\0\n")
    return identify(pid) | {
        "capabilities": int(fields[capabilities], 16) & ~MARK,
        "no_new_privileges": fields["NoNewPrivs"] == "1",
        "cgroups": sorted(groups),
        "label": label,
    }


def attach(request: dict[str, Any], caller: Caller) -> None:
    """Describe a container, and kill it when the caller finishes or dies."""
    folder = os.open(f"/proc/{request['pid']}", os.O_RDONLY)
    if request["container"] not in read_at(folder, "cgroup") + read_at(folder, "mountinfo"):
        raise RuntimeError("the container's first process is gone, or runs in a virtual machine")
    if os.stat("ns/pid", dir_fd=folder).st_ino == Path("/proc/self/ns/pid").stat().st_ino:
        raise RuntimeError("the container shares the host's processes")
    try:
        target = describe(request["pid"], "CapBnd")
        memory_kills = status.memory_kill_counter(target)
        disk = status.Disk(folder)
        caller.send(target)
        status.answer_checks(caller, folder, memory_kills, disk.look)
    finally:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(folder, signal.SIGKILL)


def join_groups(target: dict[str, Any]) -> None:
    try:
        cgroups.join(target["cgroups"])
    except OSError as error:
        if error.errno in cgroups.REMOVED:  # Only an empty group can be removed.
            raise Wrecked(ENDED) from None
        raise


def enter(target: dict[str, Any], names: Iterable[str] = NAMESPACES) -> None:
    """Join a sandbox's namespaces as its root. Only children appear among its processes."""
    try:
        first = open_process(target)
        mounts = open_process(target["view"]) if "view" in target else first
        opened = {
            name: os.open(f"ns/{name}", os.O_RDONLY, dir_fd=mounts if name == "mnt" else first)
            for name in names
        }
    except status.GONE:
        raise Wrecked(ENDED) from None
    own = os.open("/proc/self/ns", os.O_RDONLY)
    foreign = [
        descriptor
        for name, descriptor in opened.items()
        if os.fstat(descriptor).st_ino != os.stat(name, dir_fd=own).st_ino
    ]
    for descriptor in foreign:
        linux.call("setns", descriptor, 0)
    for descriptor in {own, first, mounts, *opened.values()}:
        os.close(descriptor)
    become(0, 0, [])


def become(uid: int, gid: int, groups: list[int]) -> None:
    with contextlib.suppress(PermissionError):  # a namespace with one user has no groups to set
        os.setgroups(groups)
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)


def adopt_label(target: dict[str, Any]) -> None:
    """Have the next program run under the sandbox's AppArmor profile or SELinux context."""
    label = target["label"]
    if label.endswith(("(enforce)", "(complain)")):
        Path("/proc/self/attr/exec").write_text(f"exec {label.rpartition(' ')[0]}")
    elif label.count(":") >= 3:
        Path("/proc/self/attr/exec").write_text(label)


def confine(target: dict[str, Any], uid: int = 0, gid: int = 0, groups: Iterable[int] = ()) -> None:
    """Give up, for good, every right that the sandbox's own processes lack."""
    mark = MARK if "view" in target else 0
    own = int(target["capabilities"]) | mark
    linux.install_filter(FILTER)
    linux.bound_capabilities(own)
    if target["no_new_privileges"]:
        linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    linux.prctl(linux.PR_SET_KEEPCAPS, 1)
    become(uid, gid, list(groups))
    linux.set_capabilities(mark if uid else own & linux.held_capabilities(), inheritable=mark)
    if mark:
        linux.prctl(linux.PR_CAP_AMBIENT, linux.PR_CAP_AMBIENT_RAISE, linux.CAP_LEASE)
    linux.prctl(linux.PR_SET_DUMPABLE, 0)
