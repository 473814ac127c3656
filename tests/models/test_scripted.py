import asyncio
import json

import httpx
import openai
import pytest

from tapdeck.errors import UsageError
from tapdeck.models import fake_tokenizer
from tapdeck.models.scripted import Refusal, Reply, ScriptedModel

HELLO = [{"role": "user", "content": "Say hello."}]
TOOLS = [{"type": "function", "function": {"name": "bash", "parameters": {"type": "object"}}}]
RECORD = {"return_token_ids": True, "logprobs": True}
CALL = Reply("On it.", reasoning="Think first.", tool_calls=[("bash", '{"command":"ls"}')])
both = pytest.mark.parametrize("stream", [False, True])


def sdk(model, key="none"):
    return openai.AsyncOpenAI(base_url=model.url, api_key=key, max_retries=0)


async def post(model, path="/v1/chat/completions", /, read_timeout=60, **body):
    timeout = httpx.Timeout(60, read=read_timeout)
    async with httpx.AsyncClient(timeout=timeout, trust_env=False) as client:
        url = model.url.removesuffix("/v1") + path
        return await client.post(url, json={"model": model.name, "messages": HELLO, **body})


def parts(response):
    """The events of a stream, or the one body."""
    if "event-stream" not in response.headers["content-type"]:
        return [response.json()]
    *events, done, _ = response.text.split("\n\n")
    assert done == "data: [DONE]"
    return [json.loads(event.removeprefix("data: ")) for event in events]


def choices(response):
    return [choice for part in parts(response) for choice in part.get("choices", [])]


def ids(response):
    return [each for choice in choices(response) for each in choice.get("token_ids", [])]


def logprobs(response):
    found = [choice["logprobs"]["content"] for choice in choices(response) if choice["logprobs"]]
    return [entry["logprob"] for entries in found for entry in entries]


async def test_a_list_plays_in_order_and_repeats_its_end():
    async with ScriptedModel(["one", "two"]) as model, sdk(model) as client:
        create = client.chat.completions.create
        replies = [await create(model=model.name, messages=HELLO) for _ in range(3)]
    assert [reply.choices[0].message.content for reply in replies] == ["one", "two", "two"]
    assert [request["messages"] for request in model.requests] == [HELLO] * 3


async def test_the_sdk_assembles_streamed_tool_calls():
    reply = Reply("héllo 🙂", tool_calls=[("bash", {"command": "ls"}), ("bash", "{broken")])
    async with (
        ScriptedModel([reply]) as model,
        sdk(model) as client,
        client.chat.completions.stream(model=model.name, messages=HELLO, n=2) as stream,
    ):
        final = await stream.get_final_completion()
    calls = [call for choice in final.choices for call in choice.message.tool_calls]
    assert [call.function.arguments for call in calls] == ['{"command": "ls"}', "{broken"] * 2
    assert len({call.id for call in calls}) == 4
    assert {(c.message.content, c.finish_reason) for c in final.choices} == {
        ("héllo 🙂", "tool_calls")
    }


@both
async def test_served_is_what_went_over_the_wire(stream):
    async with ScriptedModel([CALL]) as model:
        response = await post(model, stream=stream, tools=TOOLS, **RECORD)
        counted = await post(model, "/tokenize", tools=TOOLS)
    (served,) = model.served
    assert parts(response)[0]["prompt_token_ids"] == served.prompt_ids == counted.json()["tokens"]
    assert (ids(response), logprobs(response)) == (served.token_ids, served.logprobs)
    assert served.token_ids[-1] == fake_tokenizer.END_OF_TURN


@pytest.mark.parametrize("change", [None, "arguments", "reasoning"])
async def test_only_a_faithful_history_extends_the_prefix(change):
    async with ScriptedModel([CALL]) as model:
        message = choices(await post(model, tools=TOOLS))[0]["message"]
        if change == "arguments":
            message["tool_calls"][0]["function"]["arguments"] = '{"command": "ls"}'
        if change == "reasoning":
            del message["reasoning"]
        await post(model, tools=TOOLS, messages=[*HELLO, message, {"role": "tool", "content": "a"}])
    first, second = model.served
    sampled = first.prompt_ids + first.token_ids
    assert (second.prompt_ids[: len(sampled)] == sampled) == (change is None)


async def test_given_ids_replace_the_prompt():
    async with ScriptedModel(["ok"]) as model:
        response = await post(model, kv_transfer_params={"prompt_token_ids": [9, 8]}, **RECORD)
    assert response.json()["prompt_token_ids"] == [9, 8]


@both
async def test_plain_completions(stream):
    async with ScriptedModel(["Hello there"]) as model:
        body = {"prompt": [9, 8], "logprobs": 0, "return_token_ids": True, "stream": stream}
        found = choices(await post(model, "/v1/completions", **body))
    assert "".join(choice["text"] for choice in found) == "Hello there"
    assert found[0]["prompt_token_ids"] == [9, 8]
    sent = [each for choice in found for each in choice["logprobs"]["token_logprobs"]]
    assert sent == model.served[0].logprobs


@both
@pytest.mark.parametrize("key", ["max_tokens", "max_completion_tokens"])
async def test_a_token_limit_cuts_the_reply(stream, key):
    async with ScriptedModel(["word" * 9]) as model:
        response = await post(model, stream=stream, **{key: 3}, **RECORD)
    assert (len(ids(response)), choices(response)[-1]["finish_reason"]) == (3, "length")


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"model": "other"}, 404, "`other` does not exist"),
        ({"messages": [{"role": "user", "content": "x" * 999}]}, 400, "at least 51 input tokens"),
        ({"kv_transfer_params": {"prompt_token_ids": [9] * 50}}, 400, "at least 1, got 0"),
        ({"kv_transfer_params": {"prompt_token_ids": [9] * 51}}, 400, "Input length (51)"),
        ({"max_tokens": 51}, 400, "cannot be greater than max_model_len=50"),
        ({"messages": "x"}, 400, "validation error"),
        ({"messages": [{}]}, 400, "cannot be rendered"),
        ({"tools": []}, 400, "empty"),
        ({"stream_options": {"include_usage": True}}, 400, "stream=True"),
    ],
)
async def test_bad_requests(body, status, words):
    async with ScriptedModel(["ok"], context_length=50) as model:
        response = await post(model, **body)
    assert response.status_code == response.json()["error"]["code"] == status
    assert words in response.json()["error"]["message"]


async def test_the_key_is_checked():
    async with ScriptedModel(["ok"], api_key="right") as model, sdk(model, "right") as client:
        assert (await post(model)).status_code == 401
        (card,) = (await client.models.list()).data
    assert (card.owned_by, card.max_model_len) == ("vllm", 131072)


async def test_a_hosted_api_knows_nothing_of_vllm():
    async with ScriptedModel(["ok"], token_ids=False) as model, sdk(model) as client:
        assert (await post(model, "/tokenize")).status_code == 404
        assert (await post(model, return_token_ids=True)).status_code == 400
        assert "token_ids" not in (await post(model, logprobs=True)).text
        assert (await client.models.list()).data[0].owned_by != "vllm"


async def test_refusals():
    script = [Refusal(429, "Slow down", retry_after=2), Refusal(503, "Paused", in_stream=True)]
    async with ScriptedModel(script) as model:
        busy, event, plain = [await post(model, stream=stream) for stream in (True, True, False)]
    assert (busy.status_code, busy.headers["retry-after"]) == (429, "2")
    assert (event.status_code, parts(event)[0]["error"]["code"]) == (200, 503)
    assert plain.status_code == 503


@both
@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("cut", httpx.RemoteProtocolError),
        ("stall", httpx.ReadTimeout),
        ("garbage", json.JSONDecodeError),
    ],
)
async def test_faults_that_break_the_transfer(stream, fault, error):
    async with ScriptedModel([Reply("word" * 9, fault=fault)]) as model:
        with pytest.raises(error):
            parts(await post(model, stream=stream, read_timeout=0.3 if fault == "stall" else 60))
    assert not model.served


@both
async def test_faults_inside_a_well_formed_reply(stream):
    faults = ["error_event", "abort", "no_finish", "missing_ids"]
    async with ScriptedModel([Reply("word" * 9, fault=fault) for fault in faults]) as model:
        error, abort, endless, short = [await post(model, stream=stream, **RECORD) for _ in faults]
    assert parts(error)[-1]["error"]["code"] == 500
    assert len(ids(error)) == (5 if stream else 0)
    assert (len(ids(abort)), choices(abort)[-1]["finish_reason"]) == (5, "abort")
    assert {choice["finish_reason"] for choice in choices(endless)} == {None}
    assert (len(ids(short)), len(logprobs(short))) == (9, 10)
    assert not model.served


async def test_a_reply_stops_when_its_client_leaves():
    async with ScriptedModel([Reply("word" * 4, pace=0.1)]) as model:
        with pytest.raises(httpx.ReadTimeout):
            await post(model, read_timeout=0.05)
        await asyncio.sleep(0.6)
        assert not model.served


async def test_an_error_in_a_script_is_not_swallowed():
    async def script(body):
        return body["messages"][1]

    with pytest.raises(IndexError):
        async with ScriptedModel(script) as model:
            assert (await post(model)).status_code == 500


def test_a_wrong_script_is_refused():
    with pytest.raises(UsageError, match="at least one entry"):
        ScriptedModel([])
    with pytest.raises(UsageError, match="Unknown fault"):
        Reply(fault="typo")
