"""Assemble an upstream's reply, streamed or whole, and refuse one that is not sound."""

import re
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
from msgspec import UNSET, UnsetType

from tapdeck.types import Json
from tapdeck.wire.errors import ApiError, error_from, error_within_reply
from tapdeck.wire.request import Request

_PROMPT_IDS = re.compile(rb'"prompt_token_ids"\s*:\s*\[')
_REASONING = ("reasoning", "reasoning_content")
_WORDS = frozenset({"content", *_REASONING})
# How a whole reply may end, and what OpenAI calls that. Servers have many more words for giving up.
_FINISH_REASONS = {
    **dict.fromkeys(("stop", "eos", "eos_token", "stop_sequence", "end_turn", "end"), "stop"),
    **dict.fromkeys(("length", "max_tokens", "model_length"), "length"),
    "model_context_window_exceeded": "length",
    **dict.fromkeys(("tool_calls", "tool_call", "tool_use"), "tool_calls"),
    **dict.fromkeys(("content_filter", "refusal", "sensitive", "safety"), "content_filter"),
    **dict.fromkeys(("recitation", "guardrail_intervened"), "content_filter"),
    "function_call": "function_call",
    "repetition": "repetition",  # vLLM stopped a model that was going round in circles.
}
_decode = msgspec.json.Decoder(Json).decode


@dataclass
class Reply:
    completion: Json
    """In the unstreamed shape, without what was asked for only to record it."""
    messages: list[Json]
    """Each choice's message, as sampled."""
    prompt_ids: bytes | None = None
    """Each id followed by a comma. A long prompt is too costly to decode at every turn."""
    token_ids: list[list[int]] = field(default_factory=list)
    logprobs: list[list[float]] = field(default_factory=list)


class _Exact(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """It decodes only if nothing is left out, so that no check is skipped."""


class _Logprob(_Exact):
    logprob: Any
    token: Any = None
    bytes: Any = None
    top_logprobs: Any = None


class _Logprobs(_Exact):
    content: list[_Logprob]


class _TokenChoice(_Exact):
    index: int
    delta: Json
    logprobs: _Logprobs | UnsetType | None = UNSET
    finish_reason: UnsetType | None = UNSET
    stop_reason: UnsetType | None = UNSET
    matched_stop: UnsetType | None = UNSET
    token_ids: list[Any] | UnsetType | None = UNSET


class TokenEvent(_Exact):
    """An event from the middle of a chat reply, as vLLM and SGLang write it."""

    id: str
    object: Literal["chat.completion.chunk"]
    created: int
    model: str
    choices: tuple[_TokenChoice]
    usage: UnsetType | None = UNSET
    kv_transfer_params: UnsetType | None = UNSET


_decode_token = msgspec.json.Decoder(TokenEvent).decode
_BAD_EVENT = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


class _Pieces:
    """An object that arrives in parts: strings, lists and objects add up, and others replace."""

    def __init__(self) -> None:
        self.values: Json = {}
        self.strings: defaultdict[str, list[str]] = defaultdict(list)
        self.objects: defaultdict[str, _Pieces] = defaultdict(_Pieces)

    def add(self, key: str, value: Any) -> None:
        if isinstance(value, str) and key != "type":
            self.strings[key].append(value)
        elif isinstance(value, list):
            self.values.setdefault(key, []).extend(value)
        elif isinstance(value, dict):
            inner = self.objects[key]
            for name, each in value.items():
                inner.add(name, each)
        elif value is not None:
            self.values[key] = value

    def whole(self) -> Json:
        strings = {key: "".join(parts) for key, parts in self.strings.items()}
        return strings | self.values | {key: each.whole() for key, each in self.objects.items()}


class _Choice:
    def __init__(self) -> None:
        self.last: Json = {}
        self.message = _Pieces()
        self.calls: list[tuple[Json, _Pieces]] = []
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.client_logprobs = _Pieces()

    @property
    def has_begun(self) -> bool:
        """A role alone does not count: gateways send it before they hear from the model."""
        return bool(self.token_ids or self.calls or any(self.message.whole().values()))

    def add_delta(self, delta: Json, *, is_whole: bool) -> None:
        for key, value in delta.items():
            if key in _WORDS and type(value) is str:
                self.message.strings[key].append(value)
            elif key == "tool_calls":
                for call in value or ():
                    self._add_call(call, is_new=is_whole or self._is_new_call(call))
            elif key == "content" and isinstance(value, list):
                if value:  # Mistral streams thoughts as parts, and then text as strings.
                    self.message.add(key, self._take_text() + value)
            elif key != "role":
                self.message.add(key, value)

    def _take_text(self) -> list[Json]:
        text = "".join(self.message.strings.pop("content", ()))
        return [{"type": "text", "text": text}] if text else []

    def _call_at(self, index: int | None) -> tuple[Json, _Pieces] | None:
        return next((each for each in reversed(self.calls) if each[0].get("index") == index), None)

    def _is_new_call(self, delta: Json) -> bool:
        """Some servers give every call one index, or none, and others every piece a new id."""
        known = self._call_at(delta.get("index"))
        if known is None:
            return True
        if not (delta.get("function") or {}).get("name"):
            return False
        call, _ = known
        if call_id := delta.get("id"):
            return bool(call.get("id", call_id) != call_id)
        return delta.get("index") is None

    def _add_call(self, delta: Json, *, is_new: bool) -> None:
        if is_new:
            self.calls.append(({"index": delta.get("index")}, _Pieces()))
        call, function = self._call_at(delta.get("index")) or self.calls[-1]
        for key, value in delta.items():
            if key != "function" and value not in (None, ""):
                call.setdefault(key, value)
        for key, value in (delta.get("function") or {}).items():
            if key == "arguments" and isinstance(value, dict):  # As TGI and llama.cpp once sent.
                function.add(key, msgspec.json.encode(value).decode())
            elif key != "name" or "".join(function.strings["name"]) != value:
                function.add(key, value)

    def whole_message(self) -> Json:
        if "content" in self.message.values:
            self.message.add("content", self._take_text())
        message: Json = {"role": "assistant", "content": None} | self.message.whole()
        calls = [
            {key: value for key, value in call.items() if key != "index"}
            | {"type": call.get("type", "function")}
            | {"function": {"name": "", "arguments": ""} | function.whole()}
            for call, function in self.calls
        ]
        return (
            message | {"content": message["content"] or None, "tool_calls": calls}
            if calls
            else message
        )


class Assembler:
    def __init__(self, request: Request, max_tokens: int | None = None) -> None:
        asked = request.fields
        self._request = request
        self._max_tokens = max_tokens
        self._wants_ids = bool(asked.get("return_token_ids"))
        self._wants_logprobs = asked.get("logprobs") is not None and asked["logprobs"] is not False
        self._hides_reasoning = asked.get("include_reasoning") is False
        self._head: Json = {}
        self._choices: defaultdict[int, _Choice] = defaultdict(_Choice)
        self._prompt_ids: bytes | None = None
        self._is_usual = not (
            self._wants_ids or self._wants_logprobs or self._hides_reasoning or request.is_text
        )
        self._known_head: tuple[Any, ...] = ()

    def add_token(self, data: bytes) -> TokenEvent | None:
        """A quicker `add` for the events that make up most of a reply. If it returns None, it has
        done nothing, and the event must go to `add`."""
        if not self._is_usual or _PROMPT_IDS.search(data):
            return None
        try:
            event = _decode_token(data)
        except _BAD_EVENT:
            return None
        [choice] = event.choices
        state = self._choices.get(choice.index)
        head = (event.id, event.object, event.created, event.model)
        if state is None or not state.last or head != self._known_head:
            return None
        try:
            state.add_delta(choice.delta, is_whole=False)
        except _BAD_EVENT as error:
            raise _malformed(data, error) from None
        if choice.token_ids:
            state.token_ids += choice.token_ids
        choice.token_ids = UNSET
        if choice.logprobs:
            for entry in choice.logprobs.content:
                state.logprobs.append(entry.logprob)
            choice.logprobs = None
        return event

    def add(self, data: bytes) -> Json:
        """Take an event's data or a whole body. Returns it as the client should see it."""
        try:
            if b'"prompt_token_ids"' in data:
                data = self._take_prompt_ids(data)
            chunk = _decode(data)
            if chunk.get("error") or chunk.get("object") == "error":
                if any(choice.has_begun for choice in self._choices.values()):
                    raise error_within_reply(chunk)
                raise error_from(chunk, None, self._max_tokens)
            if not self._wants_ids:
                chunk.pop("prompt_token_ids", None)
            for choice in chunk.get("choices") or ():
                self._add_choice(choice)
            for key, value in chunk.items():  # Azure blanks `id` and `model` in some chunks.
                if value or (value is not None and key not in self._head):
                    self._head[key] = value
            self._known_head = tuple(map(self._head.get, ("id", "object", "created", "model")))
            return chunk
        except _BAD_EVENT as error:
            raise _malformed(data, error) from None

    def _take_prompt_ids(self, data: bytes) -> bytes:
        start = 0
        while found := _PROMPT_IDS.search(data, start):
            start, end = found.end(), data.index(b"]", found.end())
            ids = data[start:end]
            if b" " in ids or b"\n" in ids:
                ids = ids.translate(None, b" \t\r\n")
            self._prompt_ids = ids + b"," if ids else self._prompt_ids
            if not self._wants_ids:
                data = data[:start] + data[end:]
        return data

    def _add_choice(self, choice: Json) -> None:
        state = self._choices[choice.get("index") or 0]
        delta = choice.get("delta")
        # Perplexity sends both: each piece, and all of the message so far.
        is_whole = bool(choice.get("message")) and (delta is None or not state.has_begun)
        if delta := choice["message"] if is_whole else delta:
            state.add_delta(delta, is_whole=is_whole)
            if self._hides_reasoning:
                for name in _REASONING:
                    delta.pop(name, None)
        elif self._request.is_text:
            state.message.add("content", choice.get("text"))
            if not self._wants_ids:
                choice.pop("prompt_token_ids", None)
        if ids := choice.get("token_ids") if self._wants_ids else choice.pop("token_ids", None):
            state.token_ids += ids
        if logprobs := choice.get("logprobs"):
            state.logprobs += logprobs.get("token_logprobs") or ()
            state.logprobs += [entry["logprob"] for entry in logprobs.get("content") or ()]
            if self._wants_logprobs:
                for key, value in logprobs.items():
                    state.client_logprobs.add(key, value)
            else:
                choice["logprobs"] = None
        if reason := choice.get("finish_reason"):
            choice["finish_reason"] = _known_finish_reason(reason)
        if reason or not state.last:
            state.last |= choice

    def finish(self, *, expect_ids: bool) -> Reply:
        """Raises unless every choice ended properly and every count agrees."""
        states = [self._choices[index] for index in range(len(self._choices))]
        has_ended = all(state.last.get("finish_reason") for state in states)
        if len(states) < self._request.choices or not has_ended:
            raise ApiError(
                "no_finish_reason", "The upstream's reply ended without a finish reason."
            )
        try:
            messages = [state.whole_message() for state in states]
        except _BAD_EVENT:
            raise ApiError("malformed_reply", "The upstream's content is not text.") from None
        choices = [self._for_client(n, states[n], messages[n]) for n in range(len(states))]
        kind = "text_completion" if self._request.is_text else "chat.completion"
        reply = Reply(self._head | {"object": kind, "choices": choices}, messages)
        try:
            usage = msgspec.convert(self._head.get("usage") or {}, _Usage)
            has_ids = self._prompt_ids or any(state.token_ids for state in states)
            if self._request.has_one_prompt and (expect_ids or has_ids):
                reply.prompt_ids = self._prompt_ids
                reply.token_ids = msgspec.convert([s.token_ids for s in states], list[list[int]])
                reply.logprobs = msgspec.convert([s.logprobs for s in states], list[list[float]])
                _check_counts(reply, usage)
        except msgspec.ValidationError as error:
            raise ApiError("malformed_reply", f"The upstream sent a bad number: {error}") from None
        return reply

    def _for_client(self, index: int, state: _Choice, message: Json) -> Json:
        choice = {key: value for key, value in state.last.items() if key != "delta"}
        choice |= {"index": index, "logprobs": state.client_logprobs.whole() or None}
        if self._wants_ids:
            choice["token_ids"] = state.token_ids
        if self._request.is_text:
            ids = self._prompt_ids if self._wants_ids and self._request.has_one_prompt else None
            prompt = {"prompt_token_ids": msgspec.Raw(b"[%b]" % ids[:-1])} if ids else {}
            return choice | prompt | {"text": message["content"] or ""}
        hidden = _REASONING if self._hides_reasoning else ()
        return choice | {"message": {k: v for k, v in message.items() if k not in hidden}}


def _malformed(data: bytes, error: Exception) -> ApiError:
    return ApiError("malformed_reply", f"The upstream sent {data[:200]!r}: {error}")


def _known_finish_reason(reason: Any) -> str:
    if known := _FINISH_REASONS.get(str(reason).lower()):
        return known
    raise ApiError("aborted", f"The upstream aborted the reply (finish reason {reason!r}).", 503)


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


def _check_counts(reply: Reply, usage: _Usage) -> None:
    ids, logprobs = list(map(len, reply.token_ids)), list(map(len, reply.logprobs))
    prompt = (reply.prompt_ids or b"").count(b",")
    if ids != logprobs or (prompt, sum(ids)) != (usage.prompt_tokens, usage.completion_tokens):
        raise ApiError(
            "token_mismatch",
            f"The upstream sent {prompt} prompt ids, {sum(ids)} token ids and {sum(logprobs)} "
            f"logprobs, but counted {usage.prompt_tokens} and {usage.completion_tokens} tokens. "
            "If that lasts, upgrade the server, or set --tokens off.",
        )


def is_malformed(call: Json, tool_names: set[str] | None) -> bool:
    """A tool call whose arguments are not a JSON object, or whose tool was not offered."""
    function = call["function"]
    try:
        _decode(function["arguments"] or "{}")
    except (ValueError, TypeError, RecursionError):
        return True
    return tool_names is not None and str(function["name"]) not in tool_names


def chunks_of(completion: Json) -> list[Json]:
    """A whole reply as a stream: for each choice its content and then its finish; then usage."""
    head = {k: v for k, v in completion.items() if k not in ("choices", "usage")}
    if head["object"] == "chat.completion":
        head["object"] = "chat.completion.chunk"
    choices = []
    for choice in completion["choices"]:
        if "message" not in choice:
            choices.append(choice)
            continue
        delta = dict(choice["message"])
        if "tool_calls" in delta:
            delta["tool_calls"] = [{"index": n} | c for n, c in enumerate(delta["tool_calls"])]
        rest = {key: value for key, value in choice.items() if key != "message"}
        first, *later = _content_deltas(delta.get("content")) or [{}]
        choices.append(rest | {"delta": delta | first, "finish_reason": None})
        choices += [{"index": choice["index"], "delta": each} for each in later]
        choices.append({key: choice[key] for key in ("index", "finish_reason")} | {"delta": {}})
    chunks = [head | {"choices": [choice]} for choice in choices]
    usage = completion.get("usage")
    return [*chunks, head | {"choices": [], "usage": usage}] if usage else chunks


def _content_deltas(content: Any) -> list[Json]:
    """Text goes as strings, which is all that many clients read."""
    deltas = []
    for part in content if isinstance(content, list) else ():
        is_plain = isinstance(part, dict) and part.keys() == {"type", "text"}
        deltas.append({"content": part["text"] if is_plain and part["type"] == "text" else [part]})
    return deltas


def is_last(chunk: Json) -> bool:
    """Whether a client could take this chunk as the sign of a whole reply."""
    for choice in chunk.get("choices") or ():
        if choice.get("finish_reason"):
            return True
    return not chunk.get("choices") and bool(chunk.get("usage"))


def made_up_reply(request: Request) -> Reply:
    """Plain text with no tool call, which agents take as the end of their work."""
    message = {"role": "assistant", "content": "This session has reached its limit."}
    content = {"text": message["content"]} if request.is_text else {"message": message}
    completion = {
        "id": "chatcmpl-limit",
        "object": "text_completion" if request.is_text else "chat.completion",
        "created": int(time.time()),
        "model": request.fields.get("model") or "",
        "choices": [{"index": 0, **content, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0},
    }
    return Reply(completion, [message])
