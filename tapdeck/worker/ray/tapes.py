"""Copy the growing tapes of a node's attempts to the driver, so that they outlive the node."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tapdeck.rollout.tape import ARRAYS

FILES = ("tape.jsonl", ARRAYS)
"""They are read in this order and written in the other, so a tape never points past its arrays."""

Sizes = dict[str, int]


@dataclass(frozen=True)
class Tail:
    name: str
    offset: int
    data: bytes


def read_tails(folder: Path, held: Sizes) -> list[Tail]:
    """What the files have gained. An attempt may have no arrays, or not yet a tape."""
    tails = []
    with suppress(FileNotFoundError):
        for name in FILES:
            with (folder / name).open("rb") as file:
                offset = file.seek(held.get(name, 0))
                tails.append(Tail(name, offset, file.read()))
    return [tail for tail in tails if tail.data]


class Copy:
    """The driver's copy of one tape. It keeps count, as there may be too many to ask the disk."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.held: Sizes = {}

    def write(self, tails: list[Tail]) -> None:
        """Writing a tail twice does no harm."""
        try:
            for tail in reversed(tails):
                self._write(tail)
        except FileNotFoundError:
            self.held = {}
        except OSError:
            pass  # A full disk is reported when the result is stored.

    def _write(self, tail: Tail) -> None:
        flags = os.O_WRONLY if tail.offset else os.O_WRONLY | os.O_CREAT
        with os.fdopen(os.open(f"{self._folder}/{tail.name}", flags, 0o666), "wb") as file:
            file.seek(tail.offset)
            file.write(tail.data)
        self.held[tail.name] = tail.offset + len(tail.data)


def remove(folder: Path) -> None:
    for name in FILES:
        (folder / name).unlink(missing_ok=True)
