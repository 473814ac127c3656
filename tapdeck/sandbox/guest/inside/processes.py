"""Ending the agent's processes, and not the task's own."""

import asyncio
import contextlib
import os
import signal
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from tapdeck.sandbox.warden.command import stat_of

ROUNDS = 200
MOST_NAMES = 20


class Process(NamedTuple):
    pid: int
    birth: int
    parent: int
    is_zombie: bool


def all_processes() -> list[Process]:
    found = []
    for entry in Path("/proc").iterdir():
        if entry.name.isdecimal() and int(entry.name) != os.getpid():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
                fields = stat_of(entry)
                is_zombie = fields[0] == b"Z" and fields[17] == b"1"  # and no thread runs on
                found.append(Process(int(entry.name), int(fields[19]), int(fields[1]), is_zombie))
    return found


def with_descendants(roots: Iterable[int], processes: list[Process]) -> set[int]:
    children = defaultdict(list)
    for process in processes:
        children[process.parent].append(process.pid)
    found = list(roots)
    for pid in found:
        found += children.pop(pid, [])
    return set(found)


def command_line(pid: int) -> str:
    with contextlib.suppress(OSError):
        words = Path(f"/proc/{pid}/cmdline").read_bytes()[:200].replace(b"\0", b" ")
        return words.decode(errors="replace").strip()
    return ""


class Processes:
    def __init__(self, guest_folder: str) -> None:
        self._guest_folder = guest_folder
        self._spared: set[tuple[int, int]] = set()

    def spare_all(self) -> None:
        self._spared = {(each.pid, each.birth) for each in all_processes()}

    async def end(self, also_spared: list[int], keep: bool) -> dict[str, Any]:
        """The command lines of those that `ended`, and of those that `survived`."""
        names = {each.pid: command_line(each.pid) for each in self._living(also_spared)}
        survivors = set(names) if keep else self._kill(also_spared)
        for _ in range(500):  # until their ports and their memory are free
            if not {each.pid for each in self._living(also_spared)} & (names.keys() - survivors):
                break
            await asyncio.sleep(0.01)
        # A relay that began after the agent did is ended too, since it may have been tampered with.
        relay = f"{self._guest_folder}/"
        ended = [names[pid] for pid in names.keys() - survivors]
        survived = [names.get(pid, "") for pid in survivors]
        return {
            "ended": [name for name in ended if not name.startswith(relay)][:MOST_NAMES],
            "survived": survived[:MOST_NAMES],
        }

    def _kill(self, also_spared: list[int]) -> set[int]:
        """Return those that are out of our reach. Nothing is reaped meanwhile, so a process that
        keeps forking and exiting leaves a new zombie for each round to find."""
        seen: set[int] = set()
        out_of_reach: set[int] = set()
        for _ in range(ROUNDS):
            new = [each for each in self._agents(also_spared) if each.pid not in seen]
            if not new:
                return out_of_reach
            for process in new:
                seen.add(process.pid)
                try:
                    os.kill(process.pid, signal.SIGKILL)
                except PermissionError:
                    if not process.is_zombie:
                        out_of_reach.add(process.pid)
                except ProcessLookupError:
                    pass
        raise OSError("the agent's processes keep starting others")

    def _living(self, also_spared: list[int]) -> list[Process]:
        return [each for each in self._agents(also_spared) if not each.is_zombie]

    def _agents(self, also_spared: list[int]) -> list[Process]:
        """Orphans become the guest's children, so all of the agent's descend from it."""
        processes = all_processes()
        roots = [each.pid for each in processes if (each.pid, each.birth) in self._spared]
        ours = with_descendants([os.getpid()], processes)
        if os.getpid() == 1:
            ours = {each.pid for each in processes}
            spared = with_descendants([*roots, *also_spared], processes)
        else:
            spared = with_descendants(ours.intersection([*roots, *also_spared]), processes)
        return [each for each in processes if each.pid in ours and each.pid not in spared]
