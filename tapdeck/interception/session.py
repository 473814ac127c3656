"""A session is one rollout's access to the model: its key, its limits, its clock and its tape."""

import asyncio
import math
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from aiohttp import web

from tapdeck.concurrency import STALL, TICK
from tapdeck.errors import UsageError
from tapdeck.interception.delivery import DeliveryTracker, Listener, PendingCall, Span
from tapdeck.interception.upstream.replicas import Preference
from tapdeck.interception.upstream.sampler import SamplerState
from tapdeck.rollout.failure import Failure
from tapdeck.rollout.recorder import Recorder
from tapdeck.rollout.result import Rollout, Timing, Usage, flags_of
from tapdeck.rollout.run import RunWriter, new_id
from tapdeck.rollout.tape import Call, Halt, Outcome, Stop, Tape
from tapdeck.rollout.verdict import (
    CANCELLED,
    Ending,
    Score,
    decide,
    failure_of_call,
    stop_after_refusal,
)
from tapdeck.types import Json
from tapdeck.wire.errors import ApiError
from tapdeck.wire.reply import Reply
from tapdeck.wire.request import Request

if TYPE_CHECKING:
    from tapdeck.interception.server import Server

KEY_PREFIX = "tapdeck-session-"
MAX_REFUSALS = 4
"""An agent that is refused this often in a row is not getting anywhere."""
MAX_AFTER_STOP = 8
"""Requests after a stop that get a made-up reply. Later ones are refused and not recorded."""
MAX_UNREADABLE = 1000
"""Unreadable requests that are recorded. No other limit counts them."""
FIRST_CALL = 600.0
"""Seconds within which an agent must call the model, even if it has no time limit."""
IDLE_AFTER_REFUSAL = 30.0
LONGEST_BACK_OFF = 120.0
"""Seconds that an agent may wait, for free, before it asks again after the upstream failed."""
OFF_THREAD_WAITS = 4
"""Replies off the agent's thread are waited for without charge for this many time limits in all."""

ToolHandler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Clock:
    """The time that counts against an agent: all since it started, less what is excused."""

    def __init__(self) -> None:
        self.started = time.monotonic()
        self._excused: list[Span] = []
        self.off_thread_waits = 0.0
        """Seconds excused for replies that the policy may have asked for."""
        self._counted_until = 0.0
        self.outages: Callable[[], list[tuple[float, float]]] = list
        """When the agent's sandbox was out of reach."""

    def count_off_thread(self, span: Span) -> None:
        """Waits that overlap count once."""
        self.off_thread_waits += max(0.0, span.end - max(span.start, self._counted_until))
        self._counted_until = max(self._counted_until, span.end)

    def excuse(self, span: Span) -> None:
        self._excused.append(span)

    def elapsed(self, also_excused: list[Span]) -> float:
        """Spans may overlap."""
        charged = 0.0
        reached = self.started
        for span in sorted([*self._excused, *also_excused, *map(Span._make, self.outages())]):
            charged += max(0.0, span.start - reached)
            reached = max(reached, span.end)
        return charged + time.monotonic() - reached


class SessionState:
    """A worker uses the first group of methods. The rest serve `call.py` and the server."""

    def __init__(self, server: "Server", tape: Path | None, *, supervised: bool = False) -> None:
        """`supervised` means that tapdeck runs the agent, and stops it once it is stuck."""
        self.server = server
        self.key = ""
        self.deliveries = DeliveryTracker(Recorder(tape))
        self.sampler_state = SamplerState(held_rows=self.deliveries.recorder.held_rows)
        self.clock = Clock()
        self.pending_calls: set[PendingCall] = set()
        self.listeners: set[Listener] = set()
        self.open_requests = 0
        self.last_used = time.monotonic()
        self.is_open = False
        self.start_seconds = 0.0
        """Until the first request of this step."""
        self.replay: Callable[[PendingCall], Reply | None] = lambda pending: None
        """Gives recorded replies in the model's place, until it returns None."""
        self._shown: Callable[[Request], Request] | None = None
        self.tools: ToolHandler | None = None
        """Answers `/mcp`."""
        self.on_reply: Callable[[Request, list[Json]], None] | None = None
        self._supervised = supervised
        self._over = asyncio.Event()
        self._gave_up: Failure | None = None
        self._refused: Stop | None = None
        """What the stop would be, while the agent's last request stands refused."""
        self._requests = 0
        self._requests_after_stop = 0
        self._refusals = 0
        self._unreadable = 0
        self._time_limit = math.inf
        self._awake_at = time.monotonic()
        self._charges_model_time = True
        self._failed_at: float | None = None
        self._openings: set[bytes] = set()
        """How the requests open that came in this step before the policy could act."""
        self._has_replied = False
        """In this step."""

    # What a worker does with a session.

    def open(self, *, charge_model_time: bool = True) -> None:
        """Start a step of the task, with a new key and the clock at zero. The tape goes on."""
        if self.key:
            self.deliveries.next_step()
        self.key = KEY_PREFIX + secrets.token_urlsafe(24)
        self.is_open = True
        self._over.clear()
        self._refused = None
        self._requests_after_stop = 0
        self._refusals = 0
        self._requests = 0
        self.start_seconds = 0
        self._failed_at = None
        self._has_replied = False
        self._charges_model_time = charge_model_time
        self.clock = Clock()
        self.server.sessions[self.key] = self

    async def watch(self, time_limit: float | None) -> None:
        """Return once the agent should be stopped: it has reached a limit, or is stuck."""
        self._time_limit = time_limit or math.inf
        while not self.is_over:
            self._awake_at = time.monotonic()
            is_idle = not self.listeners and self._awake_at - self.last_used > IDLE_AFTER_REFUSAL
            limit = self._time_limit if self._requests else min(self._time_limit, FIRST_CALL)
            if self._is_past_time(limit):
                self.halt("timeout")
            elif self._refused and is_idle:
                self.halt(self._refused)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._over.wait(), TICK)
            if (now := time.monotonic()) - self._awake_at > TICK + STALL:
                self.clock.excuse(Span(self._awake_at, now))
                self.last_used = now

    def replay_from(
        self,
        answer: Callable[[PendingCall], Reply | None],
        shown: Callable[[Request], Request] | None = None,
    ) -> None:
        """`shown` turns each of the agent's requests into the one that the model gets."""
        self.replay = answer
        self._shown = shown

    def carry_over(self, pending: PendingCall, reply: Reply, *, charges_time: bool) -> None:
        """A recorded turn takes the time that it once took, and later turns are spliced onto it."""
        if charges_time and self._charges_model_time:
            self.clock.started -= pending.sampling_seconds or 0
        self.server.sampler.remember_recorded(pending, self.sampler_state, reply)

    def prefer_replica(self, url: str | None, key: str) -> None:
        self.sampler_state.preference = Preference(url, key)

    def share_prefix(self, task: str) -> None:
        """With the task's other sessions. New weights empty the caches, so the salt counts too."""
        self.prefer_replica(None, f"{self.server.sampler.salt} {task}")

    def offer_tools(self, handler: ToolHandler) -> None:
        self.tools = handler

    def sample_with(self, fields: Json) -> None:
        self.sampler_state.sampling = fields

    def halt(self, stop: Stop) -> None:
        """Mark a clean stop. What fails after it is a consequence."""
        self._over.set()
        if self.stop is None:
            self.deliveries.recorder.halt(Halt(stop, self.step))

    def give_up(self, failure: Failure) -> None:
        """Stop the agent for a fault that is not its own."""
        if not self.is_over:
            self._gave_up = failure
            self._over.set()

    async def close(self) -> None:
        """Revoke the key and end every call. Afterwards the tape no longer changes."""
        self.server.sessions.pop(self.key, None)
        self.is_open = False
        for pending in self.pending_calls:
            if pending.task:
                pending.task.cancel()
        patience = time.monotonic() + 1
        while self.pending_calls or self.listeners:
            await asyncio.sleep(0.002)
            if time.monotonic() > patience:
                for listener in self.listeners:
                    listener.abort()
        self.server.sampler.upstream.replicas.release(self.sampler_state.replica)
        self.sampler_state.replica = None

    def read_tape(self) -> Tape:
        return self.deliveries.recorder.read()

    @property
    def calls(self) -> list[Call]:
        return self.deliveries.recorder.calls

    @property
    def step(self) -> int:
        return self.deliveries.step

    @property
    def turns(self) -> int:
        return self.deliveries.turns

    @property
    def stop(self) -> Stop | None:
        return self.deliveries.recorder.halts.get(self.step)

    @property
    def fault(self) -> Failure | None:
        """Why tapdeck itself gave up on the agent."""
        if broken := self.deliveries.recorder.broken:
            return Failure("interception", "storage", str(broken))
        return self._gave_up

    @property
    def has_called_model(self) -> bool:
        return self._requests > 0

    @property
    def is_mid_work(self) -> bool:
        """The last turn called a tool, and the next is being sampled with no fault so far."""
        last = next((call for call in reversed(self.calls) if call.is_turn), None)
        is_sampling = any(not pending.retries for pending in self.pending_calls)
        return is_sampling and last is not None and last.choices[0].tool_calls > 0

    # What a request does with it.

    @property
    def has_had_turn(self) -> bool:
        return self._has_replied or self.turns > 0

    @property
    def is_over(self) -> bool:
        return self._over.is_set()

    def accept(self, request: Request) -> Request:
        """The request as the model is to get it. Raises `ApiError` if the session has ended, or a
        new message cannot be read."""
        if not self.is_open:
            raise ApiError.session_ended()
        request.check_new(self.deliveries.recorder.knows)
        if not self._requests:
            self.start_seconds = time.monotonic() - self.clock.started
        self._requests += 1
        if self._failed_at:
            asked_again = min(time.monotonic(), self._failed_at + LONGEST_BACK_OFF)
            self.clock.excuse(Span(self._failed_at, asked_again))
            self._failed_at = None
        return self._shown(request) if self._shown else request

    def is_off_thread(self, request: Request) -> bool:
        """Until its first reply the policy has run nothing, so those requests are the agent's."""
        if not self._supervised:
            return False
        opening = request.tools_digest + request.digests[0]
        if not self._has_replied:
            self._openings.add(opening)
        return opening not in self._openings

    def apply_limits(self) -> None:
        """Halt if the request that has just come is past a limit."""
        settings = self.server.settings
        if settings.max_tokens:
            self.sampler_state.tokens_left = settings.max_tokens - self.deliveries.sampled_tokens
        if settings.max_turns and self._is_past(settings.max_turns):
            self.halt("max_turns")
        elif settings.max_tokens and self.deliveries.sampled_tokens >= settings.max_tokens:
            self.halt("max_tokens")
        elif self._supervised and self._refused and self._refusals >= MAX_REFUSALS:
            self.halt(self._refused)
        elif self.server.spending and (refusal := self.server.spending.refusal()):
            self.server.fail(refusal)

    def count_request_after_stop(self) -> None:
        self._requests_after_stop += 1
        if self._requests_after_stop > MAX_AFTER_STOP:
            raise ApiError.invalid("This session has reached its limit.")

    def record_reply(self, pending: PendingCall, outcome: Outcome, reply: Reply) -> None:
        self._settle_clock(pending)
        call = self.deliveries.record(pending, outcome, reply)
        self._has_replied = True
        self._count(call)
        # A summary alone does not show that compacting helped.
        if call.tools is not None or (self.calls[0].tools is None and not call.off_thread):
            self._refusals = 0
            self._refused = None
        if self.on_reply:
            self.on_reply(pending.request, reply.messages)
        pending.end(reply.completion)

    def record_failure(
        self, pending: PendingCall, outcome: Outcome, failure: Failure | None
    ) -> Call:
        call = self.deliveries.record(pending, outcome, None, failure)
        if not pending.isolated and (outcome == "failed" or not pending.off_thread):
            self._settle_clock(pending)
        if failure and failure.blame == "upstream" and outcome == "failed" and not pending.isolated:
            self._failed_at = time.monotonic()
        self._count(call)
        return call

    def record_unreadable(self, route: str, error: ApiError) -> None:
        if self.is_open and not self.is_over and self._unreadable < MAX_UNREADABLE:
            self._unreadable += 1
            failure = failure_of_call(error.kind, error.message)
            # The agent keeps to one dialect, and the policy could send what another cannot say.
            off_thread = self._supervised and self._has_replied and route != self.calls[0].route
            self.deliveries.record_unreadable(route, failure, off_thread=off_thread)

    def record_failed_write(self, pending: PendingCall, failure: Failure) -> None:
        self.server.metrics.failures.labels(failure.blame, failure.kind).inc()
        self.deliveries.write_failed(pending, failure)

    def note_failed_turn(self, call: Call) -> None:
        """A call that the agent needs in order to go on has failed."""
        assert call.failure
        if stop := stop_after_refusal(call.failure):
            self._refusals += 1
            self._refused = stop
        elif self._supervised and self.server.settings.delivery == "held" and not call.isolated:
            self.give_up(call.failure)  # With live delivery, retrying is left to the agent.

    def _is_past(self, max_turns: int) -> bool:
        awaited = sum(pending.has_client for pending in self.pending_calls)
        return self.turns + awaited >= max_turns or self._requests > 4 * max_turns + 16

    def _free_waits(self, pending: PendingCall) -> list[Span]:
        """A policy's loop of slow requests looks like a sub-agent, so that has an allowance."""
        allowance = OFF_THREAD_WAITS * self._time_limit
        if pending.off_thread and self.clock.off_thread_waits > allowance:
            return []
        if self._charges_model_time:
            return pending.waits()
        return [Span(pending.began, time.monotonic())]

    def _settle_clock(self, pending: PendingCall) -> None:
        """A call has ended. Short waits off the main thread are charged, or a policy could stop
        its clock with a loop of requests."""
        for wait in self._free_waits(pending):
            if wait.is_long or not pending.off_thread:
                self.clock.excuse(wait)
            if wait.is_long and pending.off_thread and not pending.retries:
                self.clock.count_off_thread(wait)
        if self.is_open and self._is_past_time(self._time_limit):  # As after a whole reply.
            self.halt("timeout")

    def _is_past_time(self, limit: float) -> bool:
        now = time.monotonic()
        if now - self.clock.started < limit:
            return False
        waits = [Span(self.server.paused_since or now, now)]
        for pending in self.pending_calls:
            waits += self._free_waits(pending)
        if self._failed_at:
            waits.append(Span(self._failed_at, min(now, self._failed_at + LONGEST_BACK_OFF)))
        if now - self._awake_at > TICK + STALL:  # `watch` has not yet seen this stall.
            waits.append(Span(self._awake_at, now))
        return self.clock.elapsed(waits) >= limit

    def _count(self, call: Call) -> None:
        metrics = self.server.metrics
        metrics.calls.labels(call.outcome).inc()
        if call.failure:
            metrics.failures.labels(call.failure.blame, call.failure.kind).inc()
        for retry in call.retries:
            metrics.retries.labels(retry.failure.kind).inc()
        if call.outcome == "answered" and not call.resumed:
            usage = call.head.get("usage") or {}
            for kind in ("prompt", "completion"):
                metrics.tokens.labels(kind).inc(max(0, usage.get(f"{kind}_tokens") or 0))
            metrics.seconds.observe(call.seconds)
            tokens = max(0, usage.get("prompt_tokens") or 0)
            self.server.sampler.upstream.replicas.count_prompt(tokens, is_first=call.index == 0)
            if self.server.spending:
                self.server.spending.add(call)


class Session:
    """A recording of an agent that tapdeck did not start.

    Give `base_url` and `api_key` to the agent. The key reaches only this session's model.
    """

    def __init__(
        self, server: "Server", url: str, run: RunWriter | None, task: str | None, sample: int
    ) -> None:
        self.id = new_id(task or "session")
        self.base_url = f"{url}/v1"
        self._reward: float | None = None
        self._folder = run.rollout_folder(self.id) if run else None
        self._state = SessionState(server, self._folder / "tape.jsonl" if self._folder else None)
        self._state.open()
        self.api_key = self._state.key
        self._run = run
        self._task = task
        self._sample = sample
        self._started = time.time()
        self._crashed = False
        self._sealed: Rollout | None = None

    @property
    def reward(self) -> float | None:
        """Set this before the session ends to give the rollout a reward."""
        return self._reward

    @reward.setter
    def reward(self, value: float | None) -> None:
        if self._sealed:
            raise UsageError("The session has ended. Set its reward inside its block.")
        if value is not None and not (hasattr(value, "__float__") and math.isfinite(value)):
            raise UsageError(f"A reward must be a finite number, not {value!r}.")
        self._reward = None if value is None else float(value)

    @property
    def rollout(self) -> Rollout:
        """What has been recorded. It is final once the session has ended."""
        return self._sealed or self._snapshot(cancelled=False, with_tape=True)

    async def _seal(self, *, cancelled: bool = False, with_tape: bool = False) -> Rollout:
        await self._state.close()
        if self._sealed is None:
            self._sealed = self._snapshot(cancelled=cancelled, with_tape=with_tape)
            if self._run:
                self._run.add(self._sealed)
        return self._sealed

    def _snapshot(self, *, cancelled: bool, with_tape: bool) -> Rollout:
        state = self._state
        calls = state.calls
        score = None if self.reward is None else Score({"reward": self.reward})
        ending = Ending(state.stop, exit_code=int(self._crashed), fault=state.fault)
        verdict = CANCELLED if cancelled else decide(calls, ending, score)
        total = time.time() - self._started
        rollout = Rollout(
            id=self.id,
            task=self._task or self.id,
            sample=self._sample,
            **vars(verdict),
            rewards=score.rewards if score and verdict.status == "scored" else {},
            turns=state.turns,
            flags=flags_of(calls),
            usage=Usage.of(calls),
            timing=Timing(
                started=self._started, total=total, agent=total, model=sum(c.seconds for c in calls)
            ),
        )
        return rollout.attach(self._folder, state.read_tape() if with_tape else None)
