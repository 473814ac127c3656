"""`Assembler.add_token` gives what `Assembler.add` gives, for real events and for damaged ones."""

import json
import random

import msgspec
import pytest

from tapdeck.interception.upstream.client import EventParser
from tapdeck.wire.chat import SSE_DONE
from tapdeck.wire.errors import ApiError
from tapdeck.wire.reply import Assembler, is_last
from tapdeck.wire.request import Request
from tests.wire.test_captures import CAPTURES

STREAMS = ["chat_text_stream", "chat_tool_stream", "chat_reasoning_stream_scripted"]
ASKED = [{}] * 8 + [{"logprobs": True}, {"return_token_ids": True}, {"include_reasoning": False}]
VALUES = [None, True, 0, 1, -1, 1.5, 2**70, "", "x", "stop", "error", [], [7], ["7"], [{}], {}]
VALUES += [{"content": "x"}, {"prompt_token_ids": [1]}, {"content": [{"logprob": "low"}]}]
KEYS = ["error", "usage", "message", "text", "tool_calls", "content", "role", "prompt_token_ids"]
KEYS += ["token_logprobs", "stop_reason", "matched_stop", "kv_transfer_params", "index", "other"]
BYTES = [b"", b"\xff", b'"', b",", b"e999", b"\\ud800", b"0", b" ", b"}", b'"index":1,']


def events_of(name):
    body = json.loads((CAPTURES / f"{name}.json").read_text())["response"].encode()
    return [data for data in EventParser().feed(body) if data != SSE_DONE]


def objects_in(value):
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for child in value if isinstance(value, list) else ():
        yield from objects_in(child)


def damaged(data, dice):
    if dice.random() < 0.3:
        place = dice.randrange(len(data))
        return data[:place] + dice.choice(BYTES) + data[place + dice.randrange(2) :]
    event = json.loads(data)
    target = dice.choice(list(objects_in(event)))
    key = dice.choice(dice.choice([list(target) or KEYS, KEYS]))
    if dice.random() < 0.2:
        target.pop(key, None)
    else:
        target[key] = dice.choice(VALUES)
    return json.dumps(event).encode()


def assemble(request, events, *, quickly):
    """What a live client would be sent, and then the reply or the error."""
    assembler = Assembler(request)
    sent = []
    try:
        for data in events:
            token = assembler.add_token(data) if quickly else None
            chunk = msgspec.json.decode(msgspec.json.encode(token or assembler.add(data)))
            assert not (token and is_last(chunk))
            sent.append(chunk)
        return sent, repr(assembler.finish(expect_ids=True))
    except ApiError as error:
        return sent, (error.kind, error.status, error.message)


def request_with(fields):
    return Request(json.dumps({"messages": [{"role": "user", "content": "Hi"}]} | fields).encode())


@pytest.mark.parametrize("name", STREAMS)
def test_it_takes_every_event_from_the_middle_of_a_real_stream(name):
    first, *middle, finish, usage = events_of(name)
    assembler = Assembler(request_with({}))
    assert assembler.add_token(first) is None
    assembler.add(first)
    assert all(map(assembler.add_token, middle))
    assert assembler.add_token(finish) is assembler.add_token(usage) is None


@pytest.mark.parametrize("name", STREAMS)
def test_it_gives_the_same_chunks_reply_and_errors(name):
    real = events_of(name)
    kinds = set()
    for seed in range(700):
        dice = random.Random(seed)
        events = list(real)
        for place in dice.sample(range(len(events)), dice.choice([1, 1, 2])):
            events[place] = damaged(events[place], dice)
        request = request_with(dice.choice(ASKED))
        sent, result = assemble(request, events, quickly=False)
        assert assemble(request, events, quickly=True) == (sent, result), seed
        kinds.add(result[0] if isinstance(result, tuple) else "sound")
    assert kinds >= {"sound", "malformed_reply", "token_mismatch", "no_finish_reason"}
