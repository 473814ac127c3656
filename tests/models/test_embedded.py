import asyncio
import json
import random
import shutil
import threading
from collections import Counter
from importlib.util import find_spec

import httpx
import pytest

from tapdeck.errors import UsageError
from tapdeck.models.catalogue import DEFAULT_MODEL
from tapdeck.models.embedded import EmbeddedModel
from tests.models.test_scripted import HELLO, RECORD, choices, ids, logprobs, parts, post
from tests.models.tiny import tiny_model
from tests.needs import need

LONG = [{"role": "user", "content": "All work and no play. " * 30}]


@pytest.fixture
async def model(checkpoint):
    async with EmbeddedModel(checkpoint) as model:
        yield model


@pytest.fixture
def computed(model):
    """How many tokens each forward pass took in."""
    sizes = []
    embeddings = model._engine._model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, inputs, __: sizes.append(inputs[0].shape[1]))
    return sizes


async def ask(model, /, **body):
    response = await post(
        model, read_timeout=200, **({"max_tokens": 12, "seed": 1} | RECORD | body)
    )
    assert response.status_code == 200, response.text
    return response


def gap(weights, response):
    """How far the logprobs are from those of a plain forward pass."""
    import torch

    prompt, sampled = parts(response)[0]["prompt_token_ids"], ids(response)
    with torch.no_grad():
        logits = weights(torch.tensor([prompt + sampled])).logits[0, len(prompt) - 1 : -1]
    expected = logits.log_softmax(-1)[range(len(sampled)), sampled]
    return float((expected - torch.tensor(logprobs(response))).abs().max())


def text(response):
    return "".join(c.get("delta", c.get("message")).get("content") or "" for c in choices(response))


@pytest.mark.parametrize(
    "sampling",
    [{"temperature": 0}, {"temperature": 2, "top_p": 0.5}, {"top_k": 3, "repetition_penalty": 2}],
)
async def test_logprobs_are_raw_with_a_cold_cache_and_a_warm_one(model, sampling):
    weights = tiny_model(0)
    for messages in (LONG, LONG, LONG + HELLO, [{"role": "user", "content": "All work, no."}]):
        assert gap(weights, await ask(model, messages=messages, stream=True, **sampling)) < 1e-3


async def test_a_seed_repeats_a_reply_streamed_or_not(model):
    whole, streamed = [await ask(model, stream=stream, max_tokens=60) for stream in (False, True)]
    assert (ids(whole), text(whole)) == (ids(streamed), text(streamed))
    assert text(whole) == model._engine.tokenizer.decode(ids(whole), skip_special_tokens=True)
    first, second = choices(await ask(model, n=2))
    assert first["token_ids"] == ids(whole)[:12] != second["token_ids"]


async def test_sampling_is_not_cut_to_the_top_fifty_by_default(model):
    import torch

    response = await ask(model, n=40, max_tokens=1, temperature=100)
    logits = tiny_model(0)(torch.tensor([response.json()["prompt_token_ids"]])).logits[0, -1]
    assert set(ids(response)) - set(logits.topk(50).indices.tolist())


async def test_a_spliced_prompt_computes_only_its_tail(model, computed):
    first = await ask(model, messages=LONG)
    await ask(model, messages=HELLO)
    prompt = first.json()["prompt_token_ids"] + ids(first) + [5, 6, 7]
    computed.clear()
    second = await ask(model, kv_transfer_params={"prompt_token_ids": prompt})
    assert (second.json()["prompt_token_ids"], computed[0]) == (prompt, 4)
    assert second.json()["usage"]["prompt_tokens_details"] == {"cached_tokens": len(prompt) - 4}
    assert gap(tiny_model(0), second) < 1e-3


async def test_no_cache_is_shared_between_salts(model, computed):
    totals = []
    for salt in ("a", "a", "b"):
        computed.clear()
        response = await ask(model, messages=LONG, max_tokens=1, cache_salt=salt)
        totals.append(sum(computed))
    length = response.json()["usage"]["prompt_tokens"]
    assert totals == [length, 1, length]


async def test_new_weights_use_no_old_cache(model):
    await ask(model, messages=LONG)
    await model.load_state_dict(tiny_model(1).state_dict())
    with pytest.raises(UsageError, match="missing or do not fit"):
        await model.load_state_dict(dict(list(tiny_model(2).state_dict().items())[1:]))
    response = await ask(model, messages=LONG)
    assert gap(tiny_model(1), response) < 1e-3 < gap(tiny_model(0), response)


@pytest.mark.parametrize("stream", [False, True])
async def test_generation_stops_when_the_client_leaves(model, computed, stream):
    model._engine.end_ids = [257]  # No reply ends by itself.
    call = asyncio.create_task(ask(model, max_tokens=8000, stream=stream))
    while len(computed) < 5:
        await asyncio.sleep(0.01)
    call.cancel()
    await model.load_state_dict(tiny_model(0).state_dict())  # It waits for running replies.
    assert len(computed) < 4000


async def together(model, bodies):
    """The answers to requests that were all waiting before the engine began on any."""
    gate = threading.Event()
    model._thread.submit(gate.wait)
    calls = [asyncio.create_task(ask(model, **body)) for body in bodies]
    try:
        while len(model._scheduler._waiting) < len(bodies) and not any(c.done() for c in calls):
            await asyncio.sleep(0.01)
    finally:
        gate.set()
    return await asyncio.gather(*calls)


async def test_a_group_shares_its_prompt_and_its_passes(model, computed):
    model._engine.end_ids = [257]
    group = await together(model, [{"messages": LONG, "seed": seed} for seed in range(8)])
    length = group[0].json()["usage"]["prompt_tokens"]
    assert len(computed) == 3 + 11  # Three chunks of prompt give the first of twelve tokens.
    assert sum(computed) <= length + 8 * 11
    assert len({tuple(ids(each)) for each in group}) == 8
    assert max(gap(tiny_model(0), each) for each in group) < 1e-3
    assert ids(group[5]) == ids(await ask(model, messages=LONG, seed=5))


@pytest.mark.parametrize("seed", range(3))
async def test_logprobs_hold_while_replies_join_leave_and_are_evicted(model, monkeypatch, seed):
    monkeypatch.setattr("tapdeck.models.prefix_tree.CACHED_TOKENS", 60)
    monkeypatch.setattr("tapdeck.models.prefix_tree.PREFILL_CHUNK", 16)
    monkeypatch.setattr("tapdeck.models.scheduler.MAX_REPLIES", 5)
    chance = random.Random(seed)
    bodies = [
        {
            "kv_transfer_params": {
                "prompt_token_ids": chance.choices([1, 2], [9, 1], k=chance.randint(1, 40))
            },
            "max_tokens": chance.randint(1, 9),
            "temperature": chance.choice([0, 1]),
            "cache_salt": chance.choice("ab"),
        }
        for _ in range(24)
    ]
    weights = tiny_model(0)
    assert max(gap(weights, each) for each in await together(model, bodies)) < 1e-3
    assert len(model._engine._passes._slots) <= 5 * 49


async def test_new_weights_wait_for_running_replies_and_later_ones_wait_for_them(model, computed):
    model._engine.end_ids = [257]
    old, new = tiny_model(0), tiny_model(1)
    earlier = asyncio.create_task(ask(model, max_tokens=200))
    while not computed:
        await asyncio.sleep(0.01)
    _, later = await asyncio.gather(model.load_state_dict(new.state_dict()), ask(model))
    assert max(gap(old, await earlier), gap(new, later)) < 1e-3


async def test_a_failed_pass_leaves_nothing_in_the_cache(model):
    hook = model._engine._model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
    assert (await post(model, messages=LONG)).status_code == 500
    hook.remove()
    assert gap(tiny_model(0), await ask(model, messages=LONG)) < 1e-3


async def test_weights_that_have_diverged_give_an_error_and_no_tokens(model):
    weights = tiny_model(0).state_dict()
    weights["lm_head.weight"][3] = float("nan")
    await model.load_state_dict(weights)
    assert "not finite" in (await post(model)).json()["error"]["message"]


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        ({}, [0.1, 0.2, 0.3, 0.4]),
        ({"temperature": 0.5}, [1 / 30, 4 / 30, 9 / 30, 16 / 30]),
        ({"top_k": 2}, [0, 0, 3 / 7, 4 / 7]),
        ({"top_p": 0.8}, [0, 2 / 9, 3 / 9, 4 / 9]),
        ({"min_p": 0.6}, [0, 0, 3 / 7, 4 / 7]),
    ],
)
async def test_tokens_are_drawn_with_the_right_chances(model, sampling, expected):
    import torch

    sampler = model._engine.sampler({"seed": 0, **sampling}, 0)
    logits = torch.tensor([0.1, 0.2, 0.3, 0.4]).log()
    counts = Counter(sampler.pick([0], logits).id for _ in range(2000))
    assert [counts[token] / 2000 for token in range(4)] == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(
    ("kind", "options", "batches"),
    [
        ("qwen3", {"num_key_value_heads": 1}, True),
        ("gpt2", {}, True),
        ("mistral", {"sliding_window": 8}, False),
        ("mamba", {}, False),
        ("bloom", {}, False),
    ],
)
async def test_other_architectures(checkpoint, tmp_path, caplog, kind, options, batches):
    weights = tiny_model(0, kind, **options)
    shutil.copytree(checkpoint, tmp_path / "model")
    weights.save_pretrained(tmp_path / "model")
    async with EmbeddedModel(str(tmp_path / "model")) as model:
        group = await together(model, [{"seed": seed} for seed in range(3)])
    assert max(gap(weights, each) for each in group) < 1e-3
    assert ("no batching" not in caplog.text) == batches


async def test_a_stop_string_ends_the_text(model):
    whole = text(await ask(model, max_tokens=60))
    stop = next(whole[n : n + 2] for n in range(3, 50) if whole[n : n + 2].isascii())
    response = await ask(model, max_tokens=60, stop=stop, stream=True)
    assert text(response) == whole.partition(stop)[0]
    assert choices(response)[-1]["stop_reason"] == stop


async def test_tokenize_renders_as_chat_does(model):
    calls = [{"function": {"name": "f", "arguments": each}} for each in ('{"a":1}', "{broken")]
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": None, "tool_calls": calls},
    ]
    body = {"messages": messages, "chat_template_kwargs": {"motto": "Onward!"}}
    tokens = (await post(model, "/tokenize", **body)).json()["tokens"]
    assert tokens == (await ask(model, **body)).json()["prompt_token_ids"]
    expected = 'Onward!user:Hi<end>assistant:{"a": 1}{}<end>assistant:'
    assert model._engine.tokenizer.decode(tokens) == expected


@pytest.mark.parametrize(
    "body",
    [
        {"kv_transfer_params": {"prompt_token_ids": [257]}},
        {"presence_penalty": 1},
        {"temperature": "hot"},
        {"repetition_penalty": -1},
        {"min_p": 2},
        {"cache_salt": 3},
        {"chat_template_kwargs": {"chat_template": "mine"}},
    ],
)
async def test_bad_requests(model, body):
    assert (await post(model, **body)).status_code == httpx.codes.BAD_REQUEST


@pytest.mark.slow
async def test_the_default_model_calls_a_tool_with_true_logprobs():
    need(find_spec("torch") and find_spec("transformers"), "the cpu extra")
    import torch
    from transformers import AutoModelForCausalLM

    schema = {"type": "object", "properties": {"command": {"type": "string"}}}
    tool = {"name": "bash", "description": "Run a shell command.", "parameters": schema}
    body = {"tools": [{"type": "function", "function": tool}], "temperature": 0, "max_tokens": 60}
    messages = [{"role": "user", "content": "Use bash to list the files here."}]
    async with EmbeddedModel() as model:
        first = await ask(model, messages=messages, **body)
        (choice,) = choices(first)
        result = {"role": "tool", "content": "notes.txt"}
        second = await ask(model, messages=[*messages, choice["message"], result], **body)
    assert choice["finish_reason"] == "tool_calls"
    assert (
        "ls" in json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])["command"]
    )
    weights = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    assert max(gap(weights, first), gap(weights, second)) < 1e-3
