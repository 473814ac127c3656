"""A finished attempt: one line of results.jsonl, with the tape behind it."""

from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PrivateAttr

from tapdeck.rollout.failure import Failure
from tapdeck.rollout.sequences import Sequence, sequences_of
from tapdeck.rollout.tape import Call, Stop, Tape, sampled_per_sequence
from tapdeck.rollout.verdict import Protection, Status


class Usage(BaseModel):
    """Totals over the delivered replies, apart from `retries`."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    tool_calls: int = 0
    malformed_tool_calls: int = 0
    cut_replies: int = 0
    """Replies that ended with `length`."""
    retries: int = 0
    """Upstream attempts that failed unseen."""
    sequences: int = 0
    """0 if no token ids were recorded."""
    dropped_tokens: int = 0
    """Sampled tokens outside the largest sequence, which a trainer with one row leaves out."""

    @classmethod
    def of(cls, calls: list[Call]) -> "Usage":
        sampled = sampled_per_sequence(calls)
        usage = cls.of_turns(_answered_turns(calls))
        usage.retries = sum(len(call.retries) for call in calls)
        usage.sequences = len(sampled)
        usage.dropped_tokens = sum(sampled) - max(sampled, default=0)
        return usage

    @classmethod
    def of_turns(cls, turns: list[Call]) -> "Usage":
        choices = [choice for turn in turns for choice in turn.choices]
        details = [turn.usage.get("prompt_tokens_details") or {} for turn in turns]
        return cls(
            prompt_tokens=sum(turn.usage.get("prompt_tokens") or 0 for turn in turns),
            cached_tokens=sum(each.get("cached_tokens") or 0 for each in details),
            completion_tokens=sum(turn.usage.get("completion_tokens") or 0 for turn in turns),
            tool_calls=sum(choice.tool_calls for choice in choices),
            malformed_tool_calls=sum(choice.malformed_tool_calls for choice in choices),
            cut_replies=sum(choice.finish_reason == "length" for choice in choices),
        )


class Resumed(BaseModel):
    """The turns that a rollout took over from an interrupted attempt. They are in its `usage`."""

    of: str
    turns: int
    usage: Usage

    @classmethod
    def of_calls(cls, attempt_id: str, calls: list[Call]) -> "Resumed | None":
        taken = [call for call in calls if call.resumed and call.is_turn]
        return cls(of=attempt_id, turns=len(taken), usage=Usage.of_turns(taken)) if taken else None


class SequenceShares(BaseModel):
    """How much of the scored rollouts with token ids is in one piece."""

    rollouts: int = 0
    one_sequence: int = 0
    sampled_tokens: int = 0
    dropped_tokens: int = 0

    def add(self, rollout: "Rollout") -> None:
        if rollout.status == "scored" and rollout.usage.sequences:
            self.rollouts += 1
            self.one_sequence += rollout.usage.sequences == 1
            self.sampled_tokens += rollout.usage.completion_tokens
            self.dropped_tokens += rollout.usage.dropped_tokens

    @property
    def one_sequence_share(self) -> float:
        return self.one_sequence / max(1, self.rollouts)

    @property
    def dropped_share(self) -> float:
        return self.dropped_tokens / max(1, self.sampled_tokens)

    def warning(self, settings: dict[str, Any]) -> str | None:
        """For a run whose settings show that it is for training, if either share is bad."""
        is_for_training = settings.get("splice") or settings.get("tokens") == "require"
        is_bad = self.one_sequence_share < 0.9 or self.dropped_share > 0.05
        if not is_for_training or not self.rollouts or not is_bad:
            return None
        is_spliced = settings.get("splice")
        advice = "Each turn's `not_spliced` says why." if is_spliced else "Try --splice."
        return (
            f"{self.one_sequence_share:.0%} of {self.rollouts:,} rollouts are one sequence. A "
            f"trainer that takes one row for a rollout drops {self.dropped_share:.0%} of the "
            f"sampled tokens. {advice}"
        )


def flags_of(calls: list[Call]) -> list[str]:
    """What a trainer should know about the delivered replies."""
    choices = [choice for turn in _answered_turns(calls) for choice in turn.choices]
    found = {
        "cut_reply": any(choice.finish_reason == "length" for choice in choices),
        "partial_sampling_mask": any(choice.is_mask_partial for choice in choices),
    }
    return [flag for flag, is_found in found.items() if is_found]


def _answered_turns(calls: list[Call]) -> list[Call]:
    return [call for call in calls if call.is_turn and call.outcome == "answered"]


class Timing(BaseModel):
    """`started` is a Unix time, and the rest are seconds. `agent_start` and `model` are parts of
    `agent`. `image` and `slot` come before `started`, and are not in `total`."""

    started: float = 0
    total: float = 0
    setup: float = 0
    agent: float = 0
    model: float = 0
    tests: float = 0
    image: float = 0
    """Pulling or building images, and installing the agent."""
    slot: float = 0
    """Waiting for room to run."""
    agent_start: float = 0
    """Until the agent's first model call."""
    model_wait: float = 0
    """The part of `model` in which nothing was sampled."""


Limit = Literal["concurrency", "memory", "cpu", "servers"]


class TimeTotals:
    """The sums of many attempts' timings."""

    def __init__(self) -> None:
        self.seconds = defaultdict[str, float](float)
        self.waits = defaultdict[Limit, float](float)
        """The seconds of `slot`, by what set the limit."""
        self.attempts = 0
        """Those with a timing. A cancelled one has none."""

    def add(self, rollout: "Rollout") -> None:
        for name, seconds in rollout.timing:
            self.seconds[name] += seconds
        self.waits[rollout.limited_by or "concurrency"] += rollout.timing.slot
        self.attempts += bool(rollout.timing.total or rollout.timing.image)


class Rollout(BaseModel):
    model_config = ConfigDict(extra="allow")

    id: str
    task: str
    sample: int = 0
    attempt: int = 0
    status: Status
    stop: Stop | None = None
    reward: float | None = None
    """None if masked or cancelled, and for a recording that was given no reward."""
    unshaped_reward: float | None = None
    """What `reward` was before the runner's `shape_reward` changed it, if there is one."""
    rewards: dict[str, float] = {}
    failure: Failure | None = None
    turns: int = 0
    """The number of delivered replies."""
    flags: list[str] = []
    protection: Protection | None = None
    """What kept the agent from the tests, in the weakest step. None if no test script ran."""
    usage: Usage = Usage()
    timing: Timing = Timing()
    limited_by: Limit | None = None
    """What set the number of rollouts at once when this one started."""
    group: str | None = None
    """The task's group."""
    parent: str | None = None
    """The id of the rollout that this is a fork of."""
    fork_turn: int | None = None
    """How many of its turns came from that rollout."""
    resumed: Resumed | None = None
    notes: dict[str, Any] = {}
    """Details for people and reports: steps, judge calls, what reward functions kept."""

    _folder: Path | None = PrivateAttr(None)
    _tape: Tape | None = PrivateAttr(None)

    def attach(self, folder: Path | None = None, tape: Tape | None = None) -> "Rollout":
        """Say where the files are, or hand over a tape that is already in memory."""
        self._folder = folder
        self._tape = tape
        return self

    @property
    def folder(self) -> Path | None:
        """Holds `tape.jsonl`, `agent.log`, `verifier/` and `artifacts/`."""
        return self._folder

    @property
    def tape(self) -> Tape:
        """Read from disk at each use unless it is in memory, so walking a run stays small."""
        if self._tape is not None:
            return self._tape
        return Tape.read(self._folder / "tape.jsonl") if self._folder else Tape()

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The main conversation, ending with the model's last reply."""
        return self.tape.conversation

    @cached_property
    def sequences(self) -> list[Sequence]:
        """Token sequences to train on. Empty if the endpoint gave no token ids."""
        return sequences_of(self.tape)


def new_usage(rollout: Rollout) -> Usage:
    """Without the turns that an earlier attempt has paid for."""
    if rollout.resumed is None:
        return rollout.usage
    taken = dict(rollout.resumed.usage)
    return Usage(**{name: count - taken[name] for name, count in rollout.usage})
