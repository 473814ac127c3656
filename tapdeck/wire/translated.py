"""What the dialects share whose replies are lists of blocks: reasoning, text and tool calls.

Reasoning and text stream as they arrive. Tool calls are sent whole, once the reply has proved
sound, since agents run a call as soon as it ends and keep one that was cut.
"""

import json
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import msgspec

from tapdeck.types import Json
from tapdeck.wire.call_ids import id_for_client
from tapdeck.wire.chat import Chat, encode, sse_event
from tapdeck.wire.errors import ApiError
from tapdeck.wire.history import (
    REASONING_FIELDS,
    THINKING_PART,
    History,
    unsupported,
    warn_left_out,
)
from tapdeck.wire.request import decode, text_of

_HOSTED_TOOLS = ("web_search", "web_fetch", "image_generation", "tool_search_tool")


def without_hosted(tools: list[Json]) -> list[Json]:
    """Agents offer tools that run on their vendor's servers beside their own, and can do without.

    A request that has no other tool is made for them, so it keeps them, and will be refused.
    """
    hosted = [tool for tool in tools if str(tool.get("type")).startswith(_HOSTED_TOOLS)]
    if len(hosted) == len(tools):
        return tools
    for tool in hosted:
        warn_left_out(f"The built-in tool {tool['type']!r}")
    return [tool for tool in tools if tool not in hosted]


def function_tool(name: str, description: Any, parameters: Any, strict: Any = None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    function["strict"] = strict or None
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def as_object(sampled: str) -> str:
    """Arguments where only an object will do. The wrapper lets the tool point out the mistake."""
    try:
        if isinstance(decode((sampled or "{}").encode()), dict):
            msgspec.json.decode(sampled or "{}")  # Unlike `decode`, clients mend nothing.
            return sampled or "{}"
    except (ApiError, ValueError):
        pass
    return json.dumps({"INVALID_JSON": sampled})


def usage_of(completion: Json) -> tuple[int, int, int]:
    """Tokens in the prompt, of those the cached, and in the reply."""
    usage = completion.get("usage") or {}
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    return usage.get("prompt_tokens") or 0, cached or 0, usage.get("completion_tokens") or 0


def _words(delta: Json) -> Iterator[tuple[str, Any]]:
    """Each piece of reasoning or text, with the kind of block that it belongs in."""
    if name := next(filter(delta.get, REASONING_FIELDS), None):  # Some servers send both.
        yield name, delta[name]
    content = delta.get("content")
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, dict):
            yield "content", part
        elif part.get("type") == THINKING_PART:
            yield THINKING_PART, text_of({"content": part.get("thinking")})
        elif part.get("type") in ("text", "refusal"):
            yield "content", part.get(part["type"])
        else:
            warn_left_out(f"A reply's part of type {part.get('type')!r}")


@dataclass
class Block:
    index: int
    kind: str
    """The chat field that it came from: `content`, `tool_calls` or one for reasoning."""
    pieces: list[str] = field(default_factory=list)
    name: str = ""
    call_id: str = ""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Translated(Chat):
    renamed: ClassVar[dict[str, str]]
    """Fields that carry over, with their names in a chat request."""
    known: ClassVar[frozenset[str]]
    """The other fields that `translate` reads, and hints that change no reply."""
    refused: ClassVar[frozenset[str]]
    """Fields that change the reply, and need the vendor's servers. Any field that is in none of
    these three is the upstream's own, such as `chat_template_kwargs`, and goes there as it is."""
    needs_a_block: ClassVar[bool] = False
    """An empty reply without one would leave no trace in the client's history."""

    def __init__(self, body: bytes) -> None:
        fields = decode(body)
        if not isinstance(fields, dict):
            raise ApiError.invalid("The request body must be a JSON object.")
        self.asked: Json = {name: value for name, value in fields.items() if value is not None}
        for name in sorted(self.asked.keys() & {*self.refused, "n"}):
            if self.asked[name]:
                raise unsupported(f"`{name}`")
        chat = {
            self.renamed.get(name, name): value
            for name, value in self.asked.items()
            if name not in self.known and name not in self.refused
        }
        self.history = History()
        try:
            chat |= self.translate(self.asked)
        except KeyError as error:
            raise ApiError.invalid(f"The request lacks a field {error}.") from None
        except (TypeError, ValueError, AttributeError) as error:
            raise ApiError.invalid(f"A part of the request has the wrong type: {error}.") from None
        if not chat.get("tools"):  # Servers refuse these on their own.
            chat = {
                k: v for k, v in chat.items() if k not in ("tool_choice", "parallel_tool_calls")
            }
        super().__init__(encode(chat))
        self.id = secrets.token_hex(12)  # Claude Code merges replies that share one.
        self.blocks: list[Block] = []
        self._sent = 0

    def translate(self, body: Json) -> Json:
        """The chat request's fields, apart from the renamed ones. It fills `history`."""
        raise NotImplementedError

    def started(self) -> list[Json]:
        """The events that open a stream."""
        raise NotImplementedError

    def opened(self, block: Block) -> list[Json]:
        raise NotImplementedError

    def grew(self, block: Block, piece: str) -> list[Json]:
        raise NotImplementedError

    def closed(self, block: Block) -> list[Json]:
        raise NotImplementedError

    def ended(self, completion: Json) -> list[Json]:
        raise NotImplementedError

    def reply(self, completion: Json) -> Json:
        """The whole reply, once `blocks` is complete."""
        raise NotImplementedError

    def arguments(self, name: str, sampled: str) -> str:
        """A tool call's arguments as this protocol carries them."""
        return sampled

    def events(self, chunk: Json) -> bytes:
        choice = (chunk.get("choices") or [{}])[0]
        return self.send(list(self._add_words(choice.get("delta") or {})))

    def relayed(self, chunks: list[bytes]) -> bytes:
        return b"".join(self.events(msgspec.json.decode(chunk)) for chunk in chunks)

    def ending(self, completion: Json) -> bytes:
        return self.send([*self._add_calls(completion), *self.ended(completion)])

    def whole(self, completion: Json) -> bytes:
        list(self._add_words(completion["choices"][0]["message"]))
        list(self._add_calls(completion))
        return encode(self.reply(completion))

    def send(self, events: list[Json]) -> bytes:
        if events and not self._sent:
            events = [*self.started(), *events]
        first, self._sent = self._sent, self._sent + len(events)
        return b"".join(
            sse_event(encode(self.numbered(event, number)), event["type"])
            for number, event in enumerate(events, first)
        )

    def numbered(self, event: Json, number: int) -> Json:
        return event

    def _add_words(self, delta: Json) -> Iterator[Json]:
        for kind, piece in _words(delta):
            if piece and isinstance(piece, str):
                if not self.blocks or self.blocks[-1].kind != kind:
                    yield from self._open(kind)
                yield from self._grow(piece)

    def _add_calls(self, completion: Json) -> Iterator[Json]:
        message = completion["choices"][0]["message"]
        yield from self._add_words({"content": message.get("refusal")})
        for call in message.get("tool_calls") or ():
            name, sampled = str(call["function"]["name"]), str(call["function"]["arguments"])
            call_id = id_for_client(call, self.history.call_ids)
            self.history.call_ids.add(call_id)
            yield from self._open("tool_calls", name, call_id)
            yield from self._grow(self.arguments(name, sampled))
        if self.needs_a_block and not self.blocks:
            yield from self._open("content")
        if self.blocks:
            yield from self.closed(self.blocks[-1])

    def _open(self, kind: str, name: str = "", call_id: str = "") -> Iterator[Json]:
        if self.blocks:
            yield from self.closed(self.blocks[-1])
        self.blocks.append(Block(len(self.blocks), kind, [], name, call_id))
        yield from self.opened(self.blocks[-1])

    def _grow(self, piece: str) -> list[Json]:
        self.blocks[-1].pieces.append(piece)
        return self.grew(self.blocks[-1], piece)
