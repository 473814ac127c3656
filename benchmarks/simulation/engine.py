"""A model server's scheduler and prefix cache, in simulated seconds. It samples nothing.

As in vLLM's `v1/core`, requests start in order once they have a slot and room in the cache, and
what no running request uses is evicted, least recently used first and from a prompt's end. The
cache keeps whole messages instead of blocks, and a reply's room is taken when it starts, so no
request is preempted.
"""

import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

PREFILL_SECONDS = 0.170 / 2048
"""For a token. Nothing is decoded meanwhile."""
DECODE_SECONDS = 0.0134
"""For a token of every running request, when there is one of them."""
BATCH_SECONDS = (64 / 3816 - DECODE_SECONDS) / 63
"""What each further request adds to that."""


class Prefix(NamedTuple):
    key: int
    """A hash of a conversation up to a message."""
    tokens: int
    """Of that message."""


def step_seconds(running: int) -> float:
    return DECODE_SECONDS + BATCH_SECONDS * (running - 1)


class PrefixCache:
    def __init__(self, size: float = math.inf) -> None:
        self.size = size
        self.in_use = 0
        self._users: dict[Prefix, int] = {}
        self._free: OrderedDict[Prefix, bool] = OrderedDict()
        self._stored = 0

    def has_room(self, prefixes: list[Prefix]) -> bool:
        new = sum(each.tokens for each in prefixes if each not in self._users)
        return self.in_use + new <= self.size

    def use(self, prefixes: list[Prefix]) -> int:
        """Returns the prompt's cached tokens. The last prefix is the reply's."""
        cached = 0
        is_hit = True
        for prefix in prefixes:
            users = self._users.get(prefix, 0)
            self._users[prefix] = users + 1
            if not users:
                self.in_use += prefix.tokens
                if not self._free.pop(prefix, False):
                    self._stored += prefix.tokens
                    is_hit = False
            if is_hit and prefix is not prefixes[-1]:
                cached += prefix.tokens
        while self._stored > self.size:
            self._stored -= self._free.popitem(last=False)[0].tokens
        return cached

    def release(self, prefixes: list[Prefix]) -> None:
        for prefix in reversed(prefixes):
            self._users[prefix] -= 1
            if not self._users[prefix]:
                del self._users[prefix]
                self._free[prefix] = True
                self.in_use -= prefix.tokens


@dataclass(eq=False)
class Request:
    prefixes: list[Prefix]
    on_first_token: Callable[[], None]
    on_end: Callable[[], None]
    cached: int = 0
    left: float = 0
    """Seconds of its prefill, and then tokens of its reply."""

    @property
    def prompt_tokens(self) -> int:
        return sum(tokens for _, tokens in self.prefixes[:-1])

    @property
    def reply_tokens(self) -> int:
        return self.prefixes[-1].tokens


class Engine:
    def __init__(self, slots: int, cache_tokens: int, ideal: PrefixCache) -> None:
        """`ideal` is shared by the replicas and never evicts. It only counts."""
        self.slots = slots
        self.cache = PrefixCache(cache_tokens)
        self.waiting: deque[Request] = deque()
        self.totals: Counter[str] = Counter()
        self._ideal = ideal
        self._prefilling: Request | None = None
        self._decoding: list[Request] = []
        self._clock = 0.0

    @property
    def running(self) -> int:
        return len(self._decoding) + bool(self._prefilling)

    def advance(self, now: float) -> float:
        """Work until `now`. Returns when a request next gets its first or its last token."""
        while True:
            self._start_next()
            event = self._clock + self._until_event()
            self._work(min(event, now) - self._clock)
            if event > now:
                return event
            self._finish()

    def _start_next(self) -> None:
        if self._prefilling or not self.waiting or self.running >= self.slots:
            return
        if not self.cache.has_room(self.waiting[0].prefixes):
            return
        self._prefilling = request = self.waiting.popleft()
        request.cached = self.cache.use(request.prefixes)
        prompt = request.prompt_tokens
        request.left = (prompt - request.cached) * PREFILL_SECONDS
        self.totals["prompt"] += prompt
        self.totals["uncached"] += prompt - request.cached
        self.totals["ideal_uncached"] += prompt - self._ideal.use(request.prefixes)

    def _until_event(self) -> float:
        if self._prefilling:
            return self._prefilling.left
        fewest = min((request.left for request in self._decoding), default=math.inf)
        return fewest * step_seconds(self.running)

    def _work(self, seconds: float) -> None:
        self._clock += seconds
        self.totals["seconds"] += seconds
        self.totals["busy"] += seconds * bool(self.running)
        if self._prefilling:
            self._prefilling.left -= seconds
            self.totals["filled"] += seconds
            return
        self.totals["filled"] += seconds * self.running / self.slots
        tokens = seconds / step_seconds(self.running)
        for request in self._decoding:
            request.left -= tokens
            self.totals["sampled"] += tokens

    def _finish(self) -> None:
        if request := self._prefilling:
            self._prefilling = None
            request.left = request.reply_tokens
            self._decoding.append(request)
            request.on_first_token()
        else:
            request = min(self._decoding, key=lambda each: each.left)
            self._decoding.remove(request)
            self.cache.release(request.prefixes)
            request.on_end()
