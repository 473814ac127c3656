"""Find how many rollouts keep the model's servers busy, with their prefixes still cached.

The limit moves with the turns that are taken and not with time, so it suits fast and slow servers
alike, and stands still in a pause. `benchmarks/throughput.py` is what the constants were set by.
"""

from collections import defaultdict
from dataclasses import dataclass

from tapdeck.interception.upstream.load import Load
from tapdeck.interception.upstream.replicas import Replica
from tapdeck.rollout.result import Limit

FEWEST = 2
MOST = 1024
QUEUED_SHARE = 0.8
"""A replica that has a queue so much of the time seldom has a free slot."""
CACHE_SHARE = 0.6
"""Of the cache, for the contexts of running rollouts. Those that have ended linger in the rest."""
STEP = 0.2
"""The most that the limit changes by in a round, which is one turn for each rollout."""
MEMORY_ROUNDS = 2
NEARLY = 0.8
"""From this pressure on, the servers are said to set the limit."""
GROWTH = 2
"""The most that the limit is raised to, as a ratio to the number that has run to its end. What a
rollout's tests cost shows only then."""
LACKING_PRESSURE = 1.5
"""Of a machine that is short of CPU or memory. It lowers the limit by half a `STEP` a round."""


@dataclass(frozen=True)
class Reading:
    loads: dict[Replica, Load]
    running: int
    """Rollouts."""
    turns: int
    """This and `ended` count from the start of the run."""
    ended: int
    host_lacks: Limit | None = None
    host_is_busy: bool = False
    """Just now. That stops a rise long before the CPUs are found lacking."""


class AutoConcurrency:
    def __init__(self, start: int) -> None:
        self._start = start
        self._limit = float(start)
        self.limited_by: Limit = "concurrency"
        self._last = Reading({}, running=0, turns=0, ended=0)
        self._means = defaultdict[str, float](float)
        self._settled = 0.0
        """A mean of the running rollouts, over the time in which they are all replaced."""

    @property
    def limit(self) -> int:
        return round(self._limit)

    def update(self, reading: Reading) -> None:
        running = max(1, reading.running)
        rounds = min(1, (reading.turns - self._last.turns) / running)
        replaced = min(1, (reading.ended - self._last.ended) / running)
        self._last = reading
        self._settled += replaced * (reading.running - self._settled)
        if not rounds:
            return
        self.limited_by = "concurrency"
        pressure = 1.0  # Servers that do not tell their load give no reason for a change.
        if reading.loads:
            self._remember(reading.loads, rounds / MEMORY_ROUNDS)
            pressure = max(self._queue_pressure(), self._cache_pressure())
            if pressure >= NEARLY:
                self.limited_by = "servers"
            pressure = max(pressure, self._expected_cache_pressure())
        if reading.host_lacks and pressure <= 1:  # Its tests would fail, and score zero.
            pressure = LACKING_PRESSURE if self._limit > self._start else 1
            self.limited_by = reading.host_lacks
        factor = 1 + STEP * rounds * max(-1, 1 - pressure)
        # No rollout is cut short, so a change must have taken effect before the next is made.
        if pressure < 1 and running >= 0.9 * self.limit and not reading.host_is_busy:
            proven = max(self._start, self._settled)
            self._limit = max(self._limit, min(self._limit * factor, GROWTH * proven))
        elif pressure > 1 and running <= 1.1 * self.limit:
            self._limit *= factor
        self._limit = min(MOST, max(self._fewest(), self._limit))

    def _remember(self, loads: dict[Replica, Load], weight: float) -> None:
        now = defaultdict[str, float](float)
        for replica, load in loads.items():
            requests = load.running + load.waiting
            needed = load.cache_usage * requests / max(1, load.running)
            now["replicas"] += 1
            now["queued"] += load.waiting > 0
            now["requests"] += requests
            now["own_requests"] += replica.running
            now["needed_by_sessions"] += needed * replica.sessions
        for name in now:
            self._means[name] += weight * (now[name] - self._means[name])

    def _queue_pressure(self) -> float:
        return self._means["queued"] / self._means["replicas"] / QUEUED_SHARE

    def _cache_pressure(self) -> float:
        """A server counts only what requests hold. A rollout that is running a tool needs its
        context again soon, so that figure is scaled from our requests up to our sessions."""
        if not self._means["own_requests"]:
            return 0
        return self._means["needed_by_sessions"] / self._means["own_requests"] / CACHE_SHARE

    def _expected_cache_pressure(self) -> float:
        """New rollouts have short contexts yet. What they will need only stops a further rise."""
        return min(1, self._cache_pressure() * self._limit / max(1, self._settled))

    def _fewest(self) -> float:
        """Other clients would only take whatever room we left them."""
        requests = self._means["requests"]
        own_share = self._means["own_requests"] / requests if requests else 1
        return max(FEWEST, self._start * (1 - own_share))
