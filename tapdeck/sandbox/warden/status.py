"""Telling the caller what has befallen a sandbox, for as long as it is held.

The worker that holds a sandbox is outside its processes and its limits, so nothing inside can
silence it. It reports a failure of the host only on evidence that the sandbox cannot make.
"""

import contextlib
import os
import select
import stat
import time
from collections.abc import Callable, Iterator
from typing import Any

from . import cgroups
from .worker import Caller

Finding = dict[str, str] | None
"""The `kind` and `message` of a failure of the host."""

OWN_BYTES, OWN_FILES = 10 << 30, 1_000_000
"""A sandbox that has written this much, or a quarter of what fits, has filled a disk itself."""
LONGEST_COUNT = 120
GONE = (FileNotFoundError, ProcessLookupError, PermissionError)
"""How /proc answers for a process that has ended, or a descriptor that was closed."""


def answer_checks(
    caller: Caller, first: int, memory_kills: Callable[[], int], look: Callable[[], Finding]
) -> None:
    """Return when the caller has finished, or died. `first` is the first process's folder in
    /proc. `look` is also called every second, since a failure may pass."""
    finding = None
    requests = iter(caller)
    with contextlib.suppress(ConnectionError):
        while True:
            is_asked, _, _ = select.select([caller.connection], [], [], 1)
            request = next(requests, None) if is_asked else None
            if is_asked and not isinstance(request, dict):
                return
            ended = has_ended(first)
            finding = finding or look()
            if isinstance(request, dict):
                status = {"ended": ended, "memory_kills": memory_kills(), "finding": finding}
                caller.send(request | status)


def has_ended(process: int) -> bool:
    """A first process leaves its namespaces before the others are killed for its sake."""
    try:
        os.stat("ns/mnt", dir_fd=process)
    except GONE:
        return True
    return False


def memory_kill_counter(target: dict[str, Any]) -> Callable[[], int]:
    """Counts from now. A sandbox whose memory is not counted may be behind any of the host's."""
    count = cgroups.kill_counter(target["cgroups"], fallback="/proc/vmstat")
    before = count()
    return lambda: count() - before


class Disk:
    """The disk under a container's files, which it shares with the host."""

    def __init__(self, first: int) -> None:
        self.first = first
        self.since = time.time()
        self.was_filled_from_inside = False

    def look(self) -> Finding:
        try:
            root = os.open("root", os.O_RDONLY, dir_fd=self.first)
        except GONE:
            return None  # The container has ended.
        try:
            if self.was_filled_from_inside or not is_full(root):
                return None
            self.was_filled_from_inside = self.has_used_its_share(root)
            # If there is room again, the sandbox may have removed its files during the count.
            if self.was_filled_from_inside or not is_full(root):
                return None
        finally:
            os.close(root)
        message = "The engine's disk was full, and not with this sandbox's files. Free some space."
        return {"kind": "disk_full", "message": message}

    def has_used_its_share(self, root: int) -> bool:
        disk = os.fstatvfs(root)
        bytes_left = min(OWN_BYTES, disk.f_blocks * disk.f_frsize // 4)
        files_left = min(OWN_FILES, disk.f_files // 4) or OWN_FILES
        deadline = time.monotonic() + LONGEST_COUNT
        try:
            for file in files_of(root):
                if file.st_ctime >= self.since:
                    bytes_left -= file.st_blocks * 512
                    files_left -= 1
                if bytes_left <= 0 or files_left <= 0 or time.monotonic() > deadline:
                    return True
        except (OSError, RecursionError):
            return True  # Its files are changing, or are nested beyond counting.
        return False


def is_full(folder: int) -> bool:
    disk = os.fstatvfs(folder)
    lacks_bytes = disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < 1 << 20
    lacks_files = disk.f_files > 0 and disk.f_favail < 16
    return lacks_bytes or lacks_files


def files_of(root: int) -> Iterator[os.stat_result]:
    """A sandbox's files, with those that it has removed but still holds open."""

    def fail(error: OSError) -> None:
        raise error

    for path, folders, files, parent in os.fwalk(".", dir_fd=root, onerror=fail):
        if path == ".":
            folders[:] = set(folders) - {"proc", "sys", "dev"}
        for name in (*folders, *files):
            yield os.stat(name, dir_fd=parent, follow_symlinks=False)
    proc = f"/proc/self/fd/{root}/proc"
    for pid in filter(str.isdecimal, os.listdir(proc)):  # noqa: PTH208
        with contextlib.suppress(*GONE):
            yield from removed_files(f"{proc}/{pid}/fd")


def removed_files(descriptors: str) -> Iterator[os.stat_result]:
    for descriptor in list(os.scandir(descriptors)):
        with contextlib.suppress(*GONE):
            file = descriptor.stat()
            if stat.S_ISREG(file.st_mode) and file.st_nlink == 0:
                yield file
