"""What each rollout does. The same seed, task and sample always give the same turns.

docs/performance.md names the sources of these figures.
"""

import math
import random
from dataclasses import dataclass
from statistics import NormalDist

CONTEXT_LENGTH = 131_072
SYSTEM_TOKENS = 4000
MOST_TURNS = 100


@dataclass(frozen=True)
class Tail:
    """A log-normal distribution, cut at its 99th percentile."""

    median: float
    p90: float

    def at(self, deviations: float) -> float:
        normal = NormalDist()
        power = min(deviations, normal.inv_cdf(0.99)) / normal.inv_cdf(0.9)
        return self.median * (self.p90 / self.median) ** power

    def draw(self, source: random.Random) -> float:
        return self.at(source.gauss())


TURNS = Tail(15, 135)
REPLY_TOKENS = Tail(184, 939)
RESULT_TOKENS = Tail(793, 3700)
TOOL_SECONDS = Tail(0.3, 13.6)
SETUP_SECONDS = Tail(5, 20)
TEST_SECONDS = Tail(15, 90)


@dataclass(frozen=True)
class Turn:
    reply_tokens: int
    tool_seconds: float
    result_tokens: int


@dataclass(frozen=True)
class Trace:
    seed: int = 0
    task_tokens: int = 2000
    most_turns: int = MOST_TURNS

    def setup_seconds(self, task: str) -> float:
        return SETUP_SECONDS.draw(self._source(task, "setup"))

    def test_seconds(self, task: str) -> float:
        return TEST_SECONDS.draw(self._source(task, "tests"))

    def turns(self, task: str, sample: int) -> list[Turn]:
        """Half of the variance in their number is the task's, and half the sample's."""
        source = self._source(task, sample)
        deviations = (self._source(task).gauss() + source.gauss()) / math.sqrt(2)
        count = min(self.most_turns, math.ceil(TURNS.at(deviations)))
        length = SYSTEM_TOKENS + self.task_tokens
        turns = []
        for _ in range(count):
            turn = Turn(
                reply_tokens=math.ceil(REPLY_TOKENS.draw(source)),
                tool_seconds=TOOL_SECONDS.draw(source),
                result_tokens=math.ceil(RESULT_TOKENS.draw(source)),
            )
            length += turn.reply_tokens + turn.result_tokens
            if length > CONTEXT_LENGTH:
                break
            turns.append(turn)
        return turns

    def _source(self, *names: object) -> random.Random:
        return random.Random(repr((self.seed, *names)))
