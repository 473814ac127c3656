"""Write a tape, one append for each event."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from tapdeck.errors import TapdeckError
from tapdeck.rollout.tape import ARRAYS, Call, Choice, Delivery, Delta, ExpertRows, Halt, Stop, Tape

SAMPLING_FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)
_encode = msgspec.json.encode
Encoded = bytes | msgspec.Raw


class StorageError(TapdeckError):
    """The run's folder cannot be written, so the run must stop."""

    @classmethod
    def of(cls, path: Path, error: OSError) -> "StorageError":
        if isinstance(error, FileNotFoundError):
            return cls.removed(path)
        return cls(
            f"Cannot write {path}: {error.strerror or error}. What was written so far still "
            "opens. Free some space or choose another folder."
        )

    @classmethod
    def removed(cls, path: Path) -> "StorageError":
        return cls(
            f"{path} was removed or moved during the run, so nothing more can be stored. Choose an "
            "--out that no cleaner of temporary folders touches."
        )


def sampling_of(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: fields[name] for name in SAMPLING_FIELDS if fields.get(name) is not None}


def digest(data: Encoded) -> bytes:
    return hashlib.sha256(data).digest()


THREADS = 8
"""How many conversations of one session, such as sub-agents, may interleave at no extra cost."""

_decode_numbers = msgspec.json.Decoder(list[int]).decode


def as_text(numbers: list[int]) -> bytes:
    """Each number followed by a comma. Long prompts are compared in this form, never decoded."""
    return msgspec.json.encode(numbers)[1:-1] + b"," if numbers else b""


def as_numbers(text: bytes) -> list[int]:
    return _decode_numbers(b"[%b]" % text[:-1])


def shared_length(one: bytes, other: bytes) -> int:
    """How many bytes of whole numbers the two texts share at their start."""
    if one.startswith(other):
        return len(other)
    low = 0
    high = min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        if one.startswith(other[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return one.rfind(b",", 0, low) + 1


class Prefixes:
    def __init__(self) -> None:
        self.recent: dict[int, bytes] = {}
        self._counts: dict[int, int] = {}
        """Of the numbers in each. Counting a long prompt again costs more than comparing it."""

    def difference(self, text: bytes) -> Delta:
        """Raises `msgspec.DecodeError` if what is new in `text` is not a list of integers."""
        shared, base = max(
            ((shared_length(text, known), call) for call, known in self.recent.items()),
            default=(0, None),
        )
        keep = 0 if base is None else self._counts[base] - self.recent[base].count(b",", shared)
        return Delta(as_numbers(text[shared:]), base if keep else None, keep)

    def remember(self, call: int, text: bytes, delta: Delta, more: bytes = b"") -> None:
        """`delta` is the difference of `text`, which is kept with `more` behind it."""
        self.recent[call] = text = text + more
        self._counts[call] = delta.keep + len(delta.add) + more.count(b",")
        if delta.base is not None and text.startswith(self.recent[delta.base]):
            self._forget(delta.base)
        if len(self.recent) > THREADS:
            self._forget(next(iter(self.recent)))

    def _forget(self, call: int) -> None:
        del self.recent[call], self._counts[call]


class HeldRows(NamedTuple):
    """An earlier call, whose routed experts hold for the first `rows` places of a prompt."""

    base: int | None = None
    rows: int = 0


@dataclass
class ChoiceArrays:
    """A choice's arrays, as `.npy` bytes."""

    routed_experts: bytes | None = None
    """The rows that follow those which are `held`."""
    held: HeldRows = field(default_factory=HeldRows)
    sampling_mask: bytes | None = None
    is_mask_partial: bool = False


class Recorder:
    """Appends to `path`, or to memory if there is none. It keeps no file open between writes."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.calls: list[Call] = []
        """The calls so far without their bulk, which is all that a verdict needs."""
        self.halts: dict[int, Stop] = {}
        self.tokens = Prefixes()
        self._messages = Prefixes()
        self._parts: dict[bytes, int] = {}
        self._part_count = 0
        self._unwritten: list[bytes] = []
        self._memory = bytearray()
        self._has_file = False
        self._arrays_in_memory = bytearray()
        self._arrays_size = 0
        self._expert_rows: dict[int | None, int] = {}
        """How many rows of routed experts each call has, with those of its base."""
        self.broken: StorageError | None = None

    def knows(self, key: bytes) -> bool:
        return key in self._parts

    def part(self, data: Encoded, key: bytes | None = None) -> int:
        """The index of a JSON value, which is written with the next line if it is new."""
        key = key or digest(data)
        if key not in self._parts:
            self._parts[key] = self._part_count
            self._part_count += 1
            one_line = bytes(data).replace(b"\n", b" ")  # Only whitespace can be a raw newline.
            self._unwritten.append(b'{"type":"part","value":%b}\n' % one_line)
        return self._parts[key]

    def alias(self, key: bytes, part: int) -> None:
        """Let another spelling of the same JSON value share its part."""
        self._parts.setdefault(key, part)

    def held_rows(self, prompt: bytes) -> HeldRows:
        """It leaves a row to come, since SGLang's bare bytes need one to show their shape."""
        shared = self.tokens.difference(prompt)
        length = shared.keep + len(shared.add)
        rows = min(shared.keep, self._expert_rows.get(shared.base, 0), length - 1)
        return HeldRows(shared.base, rows) if rows > 0 else HeldRows()

    def arrays(self, choice: Choice, arrays: ChoiceArrays) -> None:
        """Write them before the call that points to them."""
        if arrays.routed_experts:
            offset = self._append_array(arrays.routed_experts)
            choice.routed_experts = ExpertRows(offset, arrays.held.base, arrays.held.rows)
        if arrays.sampling_mask:
            choice.sampling_mask = self._append_array(arrays.sampling_mask)
            choice.is_mask_partial = arrays.is_mask_partial

    def call(self, messages: Sequence[int], prompt: bytes | None, **fields: Any) -> Call:
        """Write a call. `prompt` holds token ids in the form of `as_text`."""
        history = as_text(list(messages))
        call = Call(index=len(self.calls), messages=self._messages.difference(history), **fields)
        if prompt is not None:
            call.prompt = self.tokens.difference(prompt)
            sampled = as_text(call.choices[0].token_ids or [])
            self.tokens.remember(call.index, prompt, call.prompt, sampled)
            if call.choices[0].routed_experts:
                self._expert_rows[call.index] = prompt.count(b",") + sampled.count(b",") - 1
        # Only now: after bad ids another call takes this index, and must not build on itself.
        self._messages.remember(call.index, history, call.messages)
        self._append(call)
        if call.prompt:  # Sequences are counted by how much of a prompt is shared.
            call.prompt = Delta(base=call.prompt.base, keep=call.prompt.keep)
        for choice in call.choices:
            choice.token_ids = choice.logprobs = None
        self.calls.append(call)
        return call

    def delivery(self, delivery: Delivery) -> None:
        self._append(delivery)
        self.calls[delivery.call].deliveries.append(delivery)

    def halt(self, halt: Halt) -> None:
        self.halts.setdefault(halt.step, halt.stop)
        self._append(halt)

    def read(self) -> Tape:
        if self.path is None:
            return Tape(bytes(self._memory), arrays=bytes(self._arrays_in_memory))
        if self._has_file and not self.path.exists():
            raise StorageError.removed(self.path)
        return Tape.read(self.path)

    def _append(self, line: Call | Delivery | Halt) -> None:
        data = b"".join([*self._unwritten, _encode(line), b"\n"])
        self._unwritten.clear()
        if self.path is None:
            self._memory += data
        else:
            self._write(self.path, data, exists=self._has_file)
            self._has_file = True

    def _append_array(self, data: bytes) -> int:
        offset = self._arrays_size
        if self.path is None:
            self._arrays_in_memory += data
        else:
            self._write(self.path.with_name(ARRAYS), data, exists=offset > 0)
        self._arrays_size += len(data)
        return offset

    def _write(self, path: Path, data: bytes, *, exists: bool) -> None:
        if self.broken:  # Writing on would bury a torn line in the middle of the file.
            raise self.broken
        try:
            if not exists:
                path.parent.mkdir(parents=True, exist_ok=True)
            creates = 0 if exists else os.O_CREAT  # A file that is gone must not start afresh.
            file = os.open(path, os.O_WRONLY | os.O_APPEND | creates, 0o666)
            try:
                while data:
                    data = data[os.write(file, data) :]
            finally:
                os.close(file)
        except OSError as error:
            self.broken = StorageError.of(path, error)
            raise self.broken from None
