"""A call on its way: put it on the tape, and keep track of whether the agent got its reply."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import msgspec

from tapdeck.rollout.failure import Failure
from tapdeck.rollout.recorder import ChoiceArrays, Recorder, sampling_of
from tapdeck.rollout.tape import Call, Choice, Delivery, Outcome, Retry, Stop, WeightSpan
from tapdeck.types import Json
from tapdeck.wire.errors import ApiError
from tapdeck.wire.reply import Reply, is_malformed
from tapdeck.wire.request import Request, fingerprint

REMEMBERED = 64
"""How many of the latest requests can be recognised when they are sent again."""

_encode = msgspec.json.encode


RESEND_GRACE = 15.0
"""Seconds for which a reply is still sampled after its last client has gone."""
LONGEST_GAP = 1.0
"""No model takes more seconds than this for a token. A longer silence is a wait for the server."""


class Span(NamedTuple):
    """A stretch of the monotonic clock."""

    start: float
    end: float

    @property
    def is_long(self) -> bool:
        return self.end - self.start > LONGEST_GAP


class Listener(Protocol):
    @property
    def connected(self) -> bool: ...

    def wake(self) -> None: ...

    def abort(self) -> None: ...


@dataclass(eq=False)
class PendingCall:
    """It outlives the connection that asked, so that a resend can join it."""

    request: Request
    route: str
    fields: Json
    """The request's fields, as sent upstream once they are known."""
    started: float = field(default_factory=time.time)
    listeners: set[Listener] = field(default_factory=set)
    task: asyncio.Task[None] | None = None
    _grace: asyncio.TimerHandle | None = None

    chunks: list[bytes] = field(default_factory=list)
    """With live delivery, what may be sent so far, as JSON."""
    last_chunks: list[Json] = field(default_factory=list)
    """Those that tell a client the reply is whole. They wait until it is on the tape."""
    completion: Json | None = None
    error: ApiError | None = None

    replica: str | None = None
    retries: list[Retry] = field(default_factory=list)
    first_token: float | None = None
    began: float = field(default_factory=time.monotonic)
    sampling: Span | None = None
    """From the first event of the current attempt to its latest."""
    silences: list[Span] = field(default_factory=list)
    """The long gaps between those events."""
    off_thread: bool = False
    isolated: bool = False
    versions: list[str] = field(default_factory=list)
    weight_versions: list[list[WeightSpan]] = field(default_factory=list)
    arrays: list[ChoiceArrays] = field(default_factory=list)
    spliced: bool = False
    not_spliced: str | None = None
    cut_by: Stop | None = None
    recorded_prompt: list[int] | None = None
    """The ids that the model must be shown, as this request was on an earlier tape."""
    resumed: bool = False
    _recorded_seconds: float | None = None

    call: int | None = None
    """Its index on the tape."""
    was_delivered: bool = False
    failed_writes: list[Delivery] = field(default_factory=list)
    """Those that came before it was on the tape, and had an index."""

    @property
    def done(self) -> bool:
        return self.completion is not None or self.error is not None

    @property
    def has_client(self) -> bool:
        return any(listener.connected for listener in self.listeners)

    def notify(self) -> None:
        for listener in self.listeners:
            listener.wake()

    def end(self, result: Json | ApiError) -> None:
        if isinstance(result, ApiError):
            self.error = result.with_traceback(None)
        else:
            self.completion = result
        self.task = None
        self._cancel_grace()
        self.notify()

    def repeat(self, call: Call, fields: Json) -> None:
        """Stand for a call of an earlier tape."""
        self.fields = fields
        self.replica = call.replica
        self.versions = call.versions
        self.weight_versions = call.weight_versions
        self.spliced = call.spliced
        self.not_spliced = call.not_spliced
        self.cut_by = call.cut_by
        self._recorded_seconds = call.sampling_seconds
        if call.sampling_seconds is None:  # An older tape.
            self._recorded_seconds = max(0, call.seconds - (call.first_token or 0))

    @property
    def sampling_seconds(self) -> float | None:
        if self.sampling is None:
            return self._recorded_seconds
        silent = sum(span.end - span.start for span in self.silences)
        return round(max(0, self.sampling.end - self.sampling.start - silent), 4)

    def hear(self) -> None:
        """Events of the reply have just arrived."""
        now = time.monotonic()
        so_far = self.sampling or Span(now, now)
        if now - so_far.end > LONGEST_GAP:
            self.silences.append(Span(so_far.end, now))
        self.sampling = Span(so_far.start, now)

    def waits(self) -> list[Span]:
        """All of its time so far in which the model was not sampling this reply."""
        now = time.monotonic()
        if self.sampling is None:
            return [Span(self.began, now)]
        return [Span(self.began, self.sampling.start), *self.silences, Span(self.sampling.end, now)]

    def join(self, listener: Listener) -> None:
        self.listeners.add(listener)
        self._cancel_grace()

    def leave(self, listener: Listener) -> None:
        self.listeners.discard(listener)
        if self.task and not self.listeners:
            self._grace = asyncio.get_running_loop().call_later(RESEND_GRACE, self.task.cancel)

    def _cancel_grace(self) -> None:
        if self._grace:
            self._grace.cancel()
            self._grace = None


@dataclass
class _Unconfirmed:
    """A request whose reply has not yet come back in a later request's history."""

    pending: PendingCall | None
    """Kept until its reply has been written."""
    call: Call | None = None
    message: Json = field(default_factory=dict)
    superseded: dict[bytes, Call] = field(default_factory=dict)
    """Earlier replies to it, by fingerprint."""


class _Function(msgspec.Struct):
    name: str


class _Tool(msgspec.Struct):
    function: _Function


class DeliveryTracker:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.step = 0
        self.turns = 0
        self.sampled_tokens = 0
        self._unconfirmed: dict[bytes, _Unconfirmed] = {}

    @property
    def stopped(self) -> bool:
        return self.step in self.recorder.halts

    def next_step(self) -> None:
        self.step += 1
        self._unconfirmed.clear()

    def undelivered(self, request: Request) -> PendingCall | None:
        """The call that answers this very request, if its reply has reached no one."""
        entry = self._unconfirmed.get(request.digest)
        return entry.pending if entry else None

    def has_failed(self, request: Request) -> bool:
        """Whether the last answer to this very request was an error."""
        entry = self._unconfirmed.get(request.digest)
        return entry is not None and not entry.pending and not entry.call

    def begin(self, pending: PendingCall) -> None:
        request = pending.request
        entry = self._unconfirmed.pop(request.digest, None) or _Unconfirmed(None)
        if entry.call:  # A write is no proof of receipt, and asking again is a sign against it.
            entry.superseded[fingerprint(entry.message)] = entry.call
            self._set_delivered(entry.call, False)
        elif request.last_reply and not entry.superseded:
            index, message = request.last_reply
            self._confirm(request.digests[index], message)
        self._unconfirmed[request.digest] = _Unconfirmed(pending, superseded=entry.superseded)
        if len(self._unconfirmed) > REMEMBERED:
            del self._unconfirmed[next(iter(self._unconfirmed))]

    def _confirm(self, digest: bytes, echo: Json) -> None:
        mark = fingerprint(echo)
        for key, entry in self._unconfirmed.items():
            if entry.call and not entry.pending and fingerprint(entry.message) == mark:
                if echo == entry.message:
                    self.recorder.alias(digest, entry.call.choices[0].message)
            elif mark in entry.superseded:  # The agent had it after all, and chose it.
                self._set_delivered(entry.superseded[mark], True)
            else:
                continue
            del self._unconfirmed[key]
            return

    def record(
        self,
        pending: PendingCall,
        outcome: Outcome,
        reply: Reply | None,
        failure: Failure | None = None,
    ) -> Call:
        request = pending.request
        part = self.recorder.part
        messages = list(map(part, request.messages, request.digests))
        choices = self._choices(request, reply) if reply else []
        for choice, arrays in zip(choices, pending.arrays, strict=False):
            self.recorder.arrays(choice, arrays)
        pending.arrays = []
        call = self.recorder.call(
            messages,
            reply.prompt_ids if reply else None,
            outcome=outcome,
            route=pending.route,
            step=self.step,
            started=round(pending.started, 4),
            seconds=round(time.time() - pending.started, 4),
            first_token=pending.first_token and round(pending.first_token, 4),
            sampling_seconds=pending.sampling_seconds,
            failure=failure,
            retries=pending.retries,
            after_stop=self.stopped,
            replica=pending.replica,
            fields=part(_encode(pending.fields)),
            sampling=sampling_of(pending.fields),
            tools=None if request.tools is None else part(request.tools, request.tools_digest),
            choices=choices,
            head=_head(reply.completion) if reply else {},
            cut_by=pending.cut_by,
            off_thread=pending.off_thread,
            isolated=pending.isolated,
            versions=pending.versions,
            weight_versions=pending.weight_versions,
            spliced=pending.spliced,
            not_spliced=pending.not_spliced,
            resumed=pending.resumed,
        )
        pending.call = call.index
        for failed_write in pending.failed_writes:
            failed_write.call = call.index
            self.recorder.delivery(failed_write)
        entry = self._unconfirmed.get(request.digest)
        if entry and entry.pending is pending:
            if reply:
                entry.message = reply.messages[0]
            else:
                entry.pending = None
        return call

    def _choices(self, request: Request, reply: Reply) -> list[Choice]:
        choices = []
        for n, message in enumerate(reply.messages):
            calls = message.get("tool_calls") or []
            names = _tool_names(request) if calls else None
            choice = Choice(
                self.recorder.part(_encode(message)),
                reply.completion["choices"][n]["finish_reason"],
                tool_calls=len(calls),
                malformed_tool_calls=sum(is_malformed(call, names) for call in calls),
            )
            if reply.prompt_ids:
                choice.token_ids = reply.token_ids[n]
                choice.logprobs = reply.logprobs[n]
            choices.append(choice)
        return choices

    def record_unreadable(self, route: str, failure: Failure, *, off_thread: bool) -> None:
        self.recorder.call(
            [],
            None,
            outcome="failed",
            route="chat" if route == "completions" else route,
            step=self.step,
            started=round(time.time(), 4),
            failure=failure,
            after_stop=self.stopped,
            fields=self.recorder.part(b"{}"),
            off_thread=off_thread,
        )

    def delivered(self, pending: PendingCall) -> None:
        if pending.call is None or pending.was_delivered:
            return
        pending.was_delivered = True
        call = self.recorder.calls[pending.call]
        self._set_delivered(call, True)
        if call.outcome != "made_up":  # Asking again takes back a turn, but no sampled token.
            usage = call.head.get("usage") or {}
            self.sampled_tokens += usage.get("completion_tokens") or 0
        entry = self._unconfirmed.get(pending.request.digest)
        if entry and entry.pending is pending:
            entry.pending = None
            entry.call = call

    def write_failed(self, pending: PendingCall, failure: Failure) -> None:
        if pending.call is None:
            pending.failed_writes.append(Delivery(-1, "failed", failure, self.stopped))
        else:
            self.recorder.delivery(Delivery(pending.call, "failed", failure, self.stopped))

    def _set_delivered(self, call: Call, delivered: bool) -> None:
        self.recorder.delivery(Delivery(call.index, "delivered" if delivered else "superseded"))
        if call.outcome != "made_up":
            self.turns += 1 if delivered else -1


def _head(completion: Json) -> Json:
    return {
        key: completion[key] for key in ("id", "created", "model", "usage") if key in completion
    }


def _tool_names(request: Request) -> set[str] | None:
    try:
        tools = msgspec.json.decode(request.tools or b"[]", type=list[_Tool])
    except msgspec.ValidationError:
        return None
    return {tool.function.name for tool in tools}
