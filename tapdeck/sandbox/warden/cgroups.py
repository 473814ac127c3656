"""Control groups, of either version."""

import contextlib
import errno
import io
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

UNIFIED = ""
"""The controller name under which version 2 appears."""
REMOVED = (errno.ENOENT, errno.ENODEV)
"""The errors of a group that was removed: before a file's lookup, or after it."""


def groups_of(pid: int | str) -> dict[str, Path]:
    """The folder of each of a process's groups, by controller."""
    mounts = [
        line.split()
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
        if " - cgroup" in line
    ]
    groups: dict[str, Path] = {}
    for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        for name in controllers.split(","):
            for _, _, _, root, point, *_, kind, _, options in mounts:
                holds = name in options.split(",") if name else kind == "cgroup2"
                if holds and Path(path).is_relative_to(root):
                    # The first, as later ones belong to containers and go with them.
                    groups.setdefault(name, Path(point, Path(path).relative_to(root)))
    return groups


def join(folders: list[str]) -> None:
    for folder in folders:
        # Version 1 moves a thread much faster than a process.
        name = "tasks" if os.access(f"{folder}/tasks", os.F_OK) else "cgroup.procs"
        with io.FileIO(f"{folder}/{name}", "w") as members:
            members.write(b"0")


def kill_counter(folders: list[str], fallback: str = os.devnull) -> Callable[[], int]:
    """Counts the processes killed for want of memory, from any mount namespace."""
    names = ("memory.events", "memory.oom_control")
    descriptors = []
    for path in (*(f"{folder}/{name}" for folder in folders for name in names), fallback):
        try:
            descriptors.append(os.open(path, os.O_RDONLY))
        except OSError as error:
            if error.errno not in REMOVED:
                raise

    def count() -> int:
        with contextlib.suppress(OSError, ValueError, IndexError):
            words = os.pread(descriptors[0], 1 << 16, 0).split()
            return int(words[words.index(b"oom_kill") + 1])
        return 0

    return count


def parents() -> dict[str, Path]:
    """Where this user can make a group that enforces each limit."""
    own, found = groups_of("self"), {}
    for name in ("memory", "cpu", "pids"):
        if name in own:
            found[name] = own[name]
        elif UNIFIED in own:
            # In version 2 a group that holds processes hands down no controllers, bar the root.
            for folder in (own[UNIFIED].parent, own[UNIFIED]):
                with contextlib.suppress(OSError):
                    if name in (folder / "cgroup.subtree_control").read_text().split():
                        found[name] = folder
    return {name: folder for name, folder in found.items() if os.access(folder, os.W_OK)}


def limit(folder: Path, controller: str, limits: dict[str, Any]) -> None:
    """Write whichever of the two versions' files exist."""
    value = limits[controller]
    files = {
        "pids": {"pids.max": value},
        "cpu": {"cpu.max": f"{value} 100000", "cpu.cfs_quota_us": value},
        "memory": {
            "memory.max": value,
            "memory.swap.max": 0,
            "memory.limit_in_bytes": value,
            "memory.memsw.limit_in_bytes": value,
        },
    }
    for name, setting in files[controller].items():
        if (folder / name).exists():
            (folder / name).write_text(str(setting))


def remove(folder: Path) -> None:
    for _ in range(200):  # a group is busy until its last process has been reaped
        with contextlib.suppress(OSError):
            folder.rmdir()
        if not folder.exists():
            return
        time.sleep(0.005)
