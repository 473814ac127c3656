"""A tape holds every model call of one rollout. These are its lines, and their reader."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from tapdeck.errors import TapdeckError
from tapdeck.rollout.failure import Failure

Stop = Literal["completed", "max_turns", "max_tokens", "context_full", "timeout", "agent_error"]
Outcome = Literal["answered", "failed", "cancelled", "made_up", "replayed"]
ARRAYS = "arrays.bin"
"""The file beside a tape that holds its routed experts and sampling masks."""


class Delta(Struct, omit_defaults=True):
    """A list of numbers: the first `keep` of an earlier call's list, then `add`."""

    add: list[int] = []
    base: int | None = None
    keep: int = 0


class ExpertRows(Struct, omit_defaults=True):
    """Routed experts: the first `keep` rows of an earlier call's, then the array at `offset`."""

    offset: int
    base: int | None = None
    keep: int = 0


class Choice(Struct, omit_defaults=True):
    message: int
    """The index of a part."""
    finish_reason: str | None = None
    token_ids: list[int] | None = None
    logprobs: list[float] | None = None
    tool_calls: int = 0
    malformed_tool_calls: int = 0
    routed_experts: ExpertRows | None = None
    sampling_mask: int | None = None
    """The offset of its array."""
    is_mask_partial: bool = False
    """More tokens tied for the last place of top-k than the server was asked to list."""


class WeightSpan(Struct, frozen=True):
    """The server's name for the weights that sampled the tokens from `start` up to `end`."""

    version: str
    start: int
    end: int


class Retry(Struct):
    """An attempt that failed without the agent seeing it."""

    failure: Failure
    replica: str
    seconds: float


class Delivery(Struct, tag="delivery", omit_defaults=True):
    """What became of a reply. A write proves no receipt, so a later line may overrule it."""

    call: int
    state: Literal["delivered", "failed", "superseded"]
    failure: Failure | None = None
    after_stop: bool = False


class Call(Struct, tag="call", omit_defaults=True, kw_only=True):
    index: int
    """Calls are numbered in the order in which they ended."""
    outcome: Outcome
    route: str = "chat"
    step: int = 0
    started: float = 0
    seconds: float = 0
    first_token: float | None = None
    """Seconds until the upstream's first event, if one came."""
    sampling_seconds: float | None = None
    """The part of `seconds` in which the model was sampling, and not being waited for."""
    failure: Failure | None = None
    retries: list[Retry] = []
    after_stop: bool = False
    replica: str | None = None
    fields: int = 0
    """The index of the part that holds the request, less its messages and tools."""
    sampling: dict[str, Any] = {}
    """Of `fields`, for those who have the calls without the parts."""
    tools: int | None = None
    messages: Delta
    """Indices of parts."""
    prompt: Delta | None = None
    """Token ids. The base is an earlier prompt followed by its first choice's tokens."""
    choices: list[Choice] = []
    head: dict[str, Any] = {}
    """The reply's other fields, such as `id` and `usage`."""
    cut_by: Stop | None = None
    """The limit that ended the reply early, if it was one of the rollout's."""
    versions: list[str] = []
    """The versions that tapdeck had been told were current. They are not the server's word."""
    weight_versions: list[list[WeightSpan]] = []
    """For each choice, the server's own versions over its tokens, where it reports them."""
    spliced: bool = False
    not_spliced: str | None = None
    """Why it was not spliced, in a run that splices."""
    off_thread: bool = False
    """It opens unlike the requests that came before the policy acted. A summary or a sub-agent
    may have sent it, and so may a process of the policy's."""
    isolated: bool = False
    """It failed although the server answered a control request."""
    resumed: bool = False
    """An earlier attempt at this rollout sampled it."""
    deliveries: list[Delivery] = []
    """Filled in by the reader from the lines that follow."""

    @property
    def delivery(self) -> str:
        """`delivered`, `superseded`, `failed`, or `none` if no write was tried."""
        written = [line.state for line in self.deliveries if line.state != "failed"]
        if written:
            return written[-1]
        return "failed" if self.deliveries else "none"

    @property
    def is_turn(self) -> bool:
        """The model's reply reached the agent."""
        return self.outcome in ("answered", "replayed") and self.delivery == "delivered"

    @property
    def is_sampled_turn(self) -> bool:
        """A turn that came from the model in this very attempt."""
        return self.is_turn and self.outcome == "answered" and not self.resumed

    @property
    def continues(self) -> bool:
        """It carries on an earlier conversation. A shared system prompt alone is not that."""
        return self.messages.keep >= 2

    @property
    def waiting_seconds(self) -> float:
        return max(0, self.seconds - (self.sampling_seconds or 0))

    @property
    def usage(self) -> dict[str, Any]:
        return self.head.get("usage") or {}


class Part(Struct, tag="part"):
    """A message, a tool list or a request's fields, stored once. Parts count from 0."""

    value: Any


class Halt(Struct, tag="halt", omit_defaults=True):
    """A limit ended the agent's work on a step."""

    stop: Stop
    step: int = 0


def side_calls(calls: list[Call]) -> set[int]:
    """Titles and summaries: calls without tools, beside a main thread that has them."""
    with_tools = [call for call in calls if call.tools is not None]
    if all(call.off_thread for call in with_tools) and _goes_on_without_tools(calls):
        return {call.index for call in with_tools}  # The agent has no tools, so these are not its.
    # The main thread may have had no reply yet, but one refused call hides no conversation.
    is_main = any(call.is_turn for call in with_tools) or not any(
        call.is_turn and call.continues for call in calls
    )
    return {call.index for call in calls if call.tools is None} if with_tools and is_main else set()


def _goes_on_without_tools(calls: list[Call]) -> bool:
    """Whether a call without tools carries on the whole of the first, which had none either."""
    plain = [call for call in calls if call.tools is None and not call.off_thread]
    if not plain:
        return False
    length = plain[0].messages.keep + len(plain[0].messages.add)
    return any(call.messages.keep >= length > 0 and call.messages.add for call in plain[1:])


def sampled_per_sequence(calls: list[Call]) -> list[int]:
    """How many sampled tokens each sequence has. It needs no ids, only what prompts share."""
    side = side_calls(calls)
    sampled: list[int] = []
    ends: dict[int, int] = {}  # From the last call of each sequence to the sequence's place.
    for call in calls:
        is_trained = call.is_turn and call.outcome == "answered" and call.index not in side
        if not is_trained or call.prompt is None:
            continue
        earlier = _extended_call(call, calls, ends)
        if earlier is None:
            place = len(sampled)
            sampled.append(0)
        else:
            place = ends.pop(earlier)
        sampled[place] += _reply_length(call)
        sampled += [_reply_length(call)] * (len(call.choices) - 1)
        ends[call.index] = place
    return sampled


def _extended_call(call: Call, calls: list[Call], among: dict[int, int]) -> int | None:
    """The call whose whole prompt and reply are the start of this call's prompt."""
    shared = call.usage.get("prompt_tokens", 0)
    earlier = call
    while earlier.prompt and earlier.prompt.base is not None:
        shared = min(shared, earlier.prompt.keep)
        earlier = calls[earlier.prompt.base]
        if earlier.index in among and earlier.sampling == call.sampling:
            length = earlier.usage.get("prompt_tokens", 0) + _reply_length(earlier)
            return earlier.index if shared >= length else None
    return None


def _reply_length(call: Call) -> int:
    """The mean, if it has several choices."""
    return int(call.usage.get("completion_tokens", 0)) // len(call.choices)


_decode_line = msgspec.json.Decoder(Part | Call | Delivery | Halt).decode


class Tape:
    def __init__(
        self, data: bytes = b"", name: str = "The tape", arrays: bytes | Path = b""
    ) -> None:
        self.data = data
        self.name = name
        self._arrays = arrays
        self.parts: list[Any] = []
        self.calls: list[Call] = []
        self.halts: dict[int, Stop] = {}
        lines = data.removeprefix(b"\xef\xbb\xbf").split(b"\n")
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    self._add(_decode_line(line))
            except (msgspec.DecodeError, UnicodeError, IndexError) as error:
                if number < len(lines):  # A crash or a full disk can tear only the last line.
                    raise TapdeckError(f"{name} is damaged at line {number}: {error}") from None

    @classmethod
    def read(cls, path: Path) -> "Tape":
        """A rollout that made no call has no file, and gets an empty tape."""
        try:
            return cls(path.read_bytes(), str(path), path.with_name(ARRAYS))
        except FileNotFoundError:
            return cls()

    @property
    def arrays(self) -> bytes:
        self.load_arrays()
        assert isinstance(self._arrays, bytes)
        return self._arrays

    def load_arrays(self) -> "Tape":
        """They are large, and so stay on disk until they are used or this is called."""
        if isinstance(self._arrays, Path):
            self._arrays = self._arrays.read_bytes() if self._arrays.exists() else b""
        return self

    def _add(self, line: Part | Call | Delivery | Halt) -> None:
        if isinstance(line, Part):
            self.parts.append(line.value)
        elif isinstance(line, Call):
            for delta in (line.messages, line.prompt):
                if delta and delta.base is not None and not 0 <= delta.base < len(self.calls):
                    raise IndexError(f"call {delta.base} is not an earlier one")
            self.calls.append(line)
        elif isinstance(line, Delivery):
            self.calls[line.call].deliveries.append(line)
        else:
            self.halts.setdefault(line.step, line.stop)

    @property
    def turns(self) -> list[Call]:
        """The calls whose reply reached the agent."""
        return [call for call in self.calls if call.is_turn]

    @property
    def conversation(self) -> list[dict[str, Any]]:
        """The main thread's last request, followed by its reply."""
        side = side_calls(self.calls)
        main = [call for call in self.turns if call.index not in side]
        if not main:
            return []
        return [*self.messages(main[-1]), self.parts[main[-1].choices[0].message]]

    def messages(self, call: Call) -> list[dict[str, Any]]:
        """What the model was shown. The prompt of a text completion becomes one user message."""
        request = self.request(call)
        if call.route == "completions":
            return [{"role": "user", "content": request["prompt"]}]
        return list(request["messages"])

    def request(self, call: Call) -> dict[str, Any]:
        """The body that was sent upstream, less the fields that only serve the recording."""
        body = dict(self.parts[call.fields])
        parts = [self.parts[index] for index in self.message_parts(call)]
        if call.route != "completions":
            body["messages"] = parts
        elif isinstance(parts[0], str):
            body["prompt"] = "".join(parts)
        else:
            body["prompt"] = [item for part in parts for item in part]
        if call.tools is not None:
            body["tools"] = self.parts[call.tools]
        return body

    def reply(self, call: Call) -> dict[str, Any] | None:
        """The reply as an unstreamed chat completion, or None if there was none."""
        choices = [
            {"index": n, "message": self.parts[each.message], "finish_reason": each.finish_reason}
            for n, each in enumerate(call.choices)
        ]
        return {**call.head, "object": "chat.completion", "choices": choices} if choices else None

    def completion(self, call: Call) -> dict[str, Any]:
        """The reply as the call's own route gives it."""
        completion = self.reply(call) or {}
        if call.route == "completions":
            completion["object"] = "text_completion"
            for choice in completion["choices"]:
                choice["text"] = choice["message"]["content"]
        return completion

    def message_parts(self, call: Call) -> list[int]:
        """The request's messages, as indices into `parts`."""
        return self._expand(call.messages, lambda base: (base.messages, []))

    def prompt_ids(self, call: Call) -> list[int] | None:
        """The prompt's token ids as the server reported them, if it did."""
        if call.prompt is None:
            return None
        return self._expand(
            call.prompt, lambda base: (base.prompt or Delta(), base.choices[0].token_ids or [])
        )

    def _expand(self, delta: Delta, parts: Callable[[Call], tuple[Delta, list[int]]]) -> list[int]:
        chain: list[tuple[Delta, list[int]]] = [(delta, [])]
        while (base := chain[-1][0].base) is not None:
            chain.append(parts(self.calls[base]))
        numbers: list[int] = []
        for link, suffix in reversed(chain):
            del numbers[link.keep :]
            numbers += link.add
            numbers += suffix
        return numbers
