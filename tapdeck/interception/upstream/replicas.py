"""Which replica a call goes to, and when a failed attempt is tried again."""

import asyncio
import time
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import tenacity

from tapdeck.interception.delivery import PendingCall, Span
from tapdeck.interception.settings import ModelSettings
from tapdeck.rollout.failure import Failure
from tapdeck.rollout.tape import Retry
from tapdeck.wire.errors import ApiError
from tapdeck.wire.reply import Reply

CHECK_EVERY = 1.0
REMEMBERED_PREFIXES = 4096
GROUP = 8
"""A usual group's size. So many sessions that share a prefix can go to one replica together."""
_NO_SIGN_OF_ILLNESS = ("paused", "aborted", "reissued", "parser_failed")
LONGEST_PAUSE = 3600.0
"""Seconds for which a server is waited for that says it is paused, or sends `Retry-After`."""
SLOWEST_PACE = 0.25
"""The most seconds that one token of an unstreamed reply is taken to have needed."""


@dataclass(eq=False)
class Replica:
    url: str
    sessions: int = 0
    running: int = 0
    dead: bool = False
    """Its sessions move away."""
    watcher: asyncio.Task[None] | None = None
    """Set from a failure until a health check passes. New sessions go elsewhere meanwhile."""
    not_before: float = 0
    """When its last `Retry-After` runs out, on the monotonic clock."""
    paces: deque[float] = field(default_factory=lambda: deque(maxlen=32))
    """Seconds for a token in its latest unstreamed replies."""

    @property
    def retry_after(self) -> float:
        return max(0.0, self.not_before - time.monotonic())

    @property
    def is_sound(self) -> bool:
        return self.watcher is None and not self.retry_after

    @property
    def root(self) -> str:
        """Where vLLM's own routes are."""
        return self.url.removesuffix("/v1")


@dataclass(frozen=True)
class Preference:
    """For sessions that share a prefix, and so should share a replica's cache of it."""

    url: str | None
    """A replica that has the prefix already."""
    key: str
    """Those that took a session with this key have it too."""


@dataclass
class Prompts:
    """Of answered calls."""

    count: int = 0
    tokens: int = 0

    @property
    def mean(self) -> float:
        return self.tokens / max(1, self.count)


class Replicas:
    def __init__(self, urls: list[str], is_healthy: Callable[[Replica], Awaitable[bool]]) -> None:
        self._is_healthy = is_healthy
        self.all = [Replica(url) for url in dict.fromkeys(urls)]
        self.prompts = Prompts()
        self._first_prompts = Prompts()
        self._prefixes: OrderedDict[str, set[str]] = OrderedDict()
        """For the keys of the latest preferences, the URLs that their sessions went to."""

    def replace(self, urls: list[str]) -> None:
        known = {replica.url: replica for replica in self.all}
        self.all = [known.pop(url, Replica(url)) for url in dict.fromkeys(urls)]
        for gone in known.values():
            if gone.watcher:
                gone.watcher.cancel()

    def assign(
        self, current: Replica | None, *, move: bool = False, preference: Preference | None = None
    ) -> Replica:
        """Stay on `current`, for its prefix cache, unless it is dead, busy or has just failed."""
        if current and current in self.all and not (move or current.dead or current.retry_after):
            return current

        def rank(replica: Replica) -> tuple[float, ...]:
            is_suspect = replica.watcher is not None
            load = replica.sessions + replica.running
            return replica.dead, replica.retry_after, replica is current, is_suspect, load

        chosen = min(self.all, key=rank)
        if preference:
            holders = self._holders(preference)
            most = 0 if move else chosen.sessions + self._imbalance(preference, chosen)
            near = [each for each in self.all if each.url in holders and each.sessions < most]
            chosen = min((each for each in near if each.is_sound), key=rank, default=chosen)
            holders.add(chosen.url)
        self.release(current)
        chosen.sessions += 1
        return chosen

    def _imbalance(self, preference: Preference, idlest: Replica) -> float:
        """How many more sessions than the idlest a replica may have, and still be preferred.

        A task's prompt counts for as much as it is of the usual context. Long rollouts of one task
        gain little from sharing it, and together they can overflow a replica's cache.
        """
        most = GROUP + idlest.sessions / 2
        if preference.url:
            return most
        if not idlest.sessions:
            return 0
        return most * min(1, (self._first_prompts.mean + 1) / (self.prompts.mean + 1))

    def count_prompt(self, tokens: int, *, is_first: bool) -> None:
        for prompts in [self.prompts, self._first_prompts] if is_first else [self.prompts]:
            prompts.count += 1
            prompts.tokens += tokens

    def _holders(self, preference: Preference) -> set[str]:
        holders = self._prefixes.setdefault(preference.key, set())
        self._prefixes.move_to_end(preference.key)
        if len(self._prefixes) > REMEMBERED_PREFIXES:
            self._prefixes.popitem(last=False)
        if preference.url:
            holders.add(preference.url)
        return holders

    def any_live(self) -> Replica:
        """For a request that belongs to no session. If all are dead, the first."""
        return min(self.all, key=lambda replica: replica.dead)

    def release(self, replica: Replica | None) -> None:
        if replica:
            replica.sessions -= 1

    def has_other(self, replica: Replica | None) -> bool:
        return any(other.is_sound for other in self.all if other is not replica)

    def report(self, replica: Replica, api_error: ApiError) -> None:
        if api_error.retry_after and api_error.retry_after <= LONGEST_PAUSE:
            replica.not_before = max(replica.not_before, time.monotonic() + api_error.retry_after)
        if api_error.is_worth_retrying and api_error.kind not in _NO_SIGN_OF_ILLNESS:
            replica.dead |= api_error.kind == "unreachable"
            if replica.watcher is None and replica in self.all:
                replica.watcher = asyncio.create_task(self._watch(replica))

    async def _watch(self, replica: Replica) -> None:
        while replica.watcher:
            await asyncio.sleep(CHECK_EVERY)
            replica.dead = not await self._is_healthy(replica)
            if not replica.dead:
                replica.watcher = None

    async def close(self) -> None:
        watchers = [replica.watcher for replica in self.all if replica.watcher]
        for watcher in watchers:
            watcher.cancel()
        await asyncio.gather(*watchers, return_exceptions=True)


_back_off = tenacity.wait_random_exponential(multiplier=0.25, max=8)


class Retries:
    """The attempts of one call."""

    def __init__(self, settings: ModelSettings, replicas: Replicas, pending: PendingCall) -> None:
        self._settings = settings
        self._replicas = replicas
        self._pending = pending
        self._replica: Replica | None = None
        self._salt: str | None = None
        self._began = time.monotonic()
        self._failing_since: float | None = None
        self._wait = 0.0
        self.should_move = False

    async def run(self, attempt: Callable[[], Awaitable[Reply]]) -> Reply:
        try:
            reply = await attempt()
        except ApiError as error:
            reply = await self._retry(attempt, error)
        self._estimate_sampling(reply)
        return reply

    def _estimate_sampling(self, reply: Reply) -> None:
        """A reply that comes all at once does not show how long it was queued. The replica's best
        recent pace gives the least time that its tokens took, and the rest is taken for waiting."""
        sampling = self._pending.sampling
        tokens = (reply.completion.get("usage") or {}).get("completion_tokens") or 0
        if self._replica and sampling and sampling.start == sampling.end and tokens > 0:
            self._replica.paces.append((sampling.end - self._began) / tokens)
            seconds = tokens * min(SLOWEST_PACE, *self._replica.paces)
            self._pending.sampling = Span(sampling.end - seconds, sampling.end)

    async def _retry(self, attempt: Callable[[], Awaitable[Reply]], first: ApiError) -> Reply:
        """tenacity's objects form cycles, which would keep every call's request in memory until
        a collection, so it is brought in only after a failure."""
        retrying = tenacity.AsyncRetrying(retry=self._goes_on, wait=lambda _: self._wait)
        async for each in retrying:
            with each:
                if each.retry_state.attempt_number == 1:
                    raise first
                reply = await attempt()
        return reply

    @contextmanager
    def attempt(self, replica: Replica, salt: str | None) -> Iterator[None]:
        if salt != self._salt:  # New weights explain the failures so far.
            self._salt = salt
            self._failing_since = None
        self._replica = replica
        self._pending.replica = replica.url
        self._began = time.monotonic()
        replica.running += 1
        try:
            yield
        except BaseException:
            self._pending.sampling = None
            self._pending.silences.clear()
            raise
        finally:
            replica.running -= 1

    def _goes_on(self, state: tenacity.RetryCallState) -> bool:
        error = state.outcome.exception() if state.outcome else None
        if not isinstance(error, ApiError) or not error.is_worth_retrying or not self._replica:
            return False
        self._replicas.report(self._replica, error)
        wait = self._seconds_to_wait(error, state)
        if wait is None:
            return False
        self._wait = wait
        failure = Failure("upstream", error.kind, error.message)
        retries = self._pending.retries
        if error.kind != "paused" or not retries or retries[-1].failure != failure:
            seconds = round(time.monotonic() - self._began, 4)
            retries.append(Retry(failure, self._replica.url, seconds))
        return True

    def _seconds_to_wait(self, api_error: ApiError, state: tenacity.RetryCallState) -> float | None:
        now = time.monotonic()
        has_other = self._replicas.has_other(self._replica)
        self.should_move = has_other and api_error.kind != "reissued"
        if self._pending.chunks:  # The client has seen part of this reply.
            return None
        if self._settings.delivery == "live":  # The client should hear of a failure quickly.
            stale = api_error.kind == "connection_cut" and state.attempt_number == 1
            untried = has_other and state.attempt_number < len(self._replicas.all)
            return 0 if stale or untried or api_error.kind == "reissued" else None
        if api_error.kind in ("reissued", "paused"):
            self._failing_since = None
            if api_error.kind == "reissued":
                return 0
            return 0.5 if (state.seconds_since_start or 0) < LONGEST_PAUSE else None
        if api_error.kind == "aborted" and self._failing_since:
            self._failing_since += now - self._began  # It waited out a trainer's pause, or sampled.
        self._failing_since = self._failing_since or now
        left = self._failing_since + self._settings.retry_budget - now
        if left <= 0 or (not has_other and (api_error.retry_after or 0) > LONGEST_PAUSE):
            return None
        if has_other and state.attempt_number < len(self._replicas.all):
            return 0
        if not has_other and api_error.retry_after:  # Even past the budget, which is a guess.
            return api_error.retry_after + _back_off(state)
        return min(left, _back_off(state))
