"""Clients that behave like coding agents: each resends a growing history and checks each reply."""

import asyncio
import json
import random
import time
from dataclasses import dataclass, field

import aiohttp
from paced_model import MODEL, words

VOCABULARY = ["def", "return", "import", "class", "self", "value", "error", "test", "file", "line"]
VOCABULARY += ["None", "for", "in", "if", "else"]


@dataclass(frozen=True)
class Workload:
    sessions: int = 32
    turns: int = 20
    tokens: int = 100
    pace: float = 0.01
    """Seconds between tokens."""
    growth: int = 8000
    """Bytes that each turn adds to the history."""
    asks_for_ids: bool = False


@dataclass
class Outcome:
    first_tokens: list[float] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def filler(size: int, seed: str) -> str:
    return " ".join(random.Random(seed).choices(VOCABULARY, k=size // 4))[:size]


SYSTEM = {"role": "system", "content": filler(12_000, "system")}
PARAMETERS = {"type": "object", "properties": {"command": {"type": "string"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": filler(1500, name), "parameters": PARAMETERS},
    }
    for name in (f"tool{n}" for n in range(10))
]


async def play(workload: Workload, base_url: str, keys: list[str]) -> Outcome:
    outcome, expected = Outcome(), "".join(words(workload.tokens))
    fields = {"model": MODEL, "tools": TOOLS, "stream": True}
    fields["stream_options"] = {"include_usage": True}
    if workload.asks_for_ids:
        fields |= {"return_token_ids": True, "logprobs": True}

    async def turn(key: str, messages: list[dict[str, str]]) -> None:
        body = json.dumps(fields | {"messages": messages}).encode()
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        started, first, received = time.perf_counter(), None, bytearray()
        async with http.post(f"{base_url}/chat/completions", data=body, headers=headers) as reply:
            async for data in reply.content.iter_any():
                received += data
                if first is None and b" w0" in received:
                    first = time.perf_counter() - started
        chunks = [json.loads(x[5:]) for x in received.splitlines() if x.startswith(b"data: {")]
        deltas = [choice["delta"] for chunk in chunks for choice in chunk.get("choices", [])]
        if first is not None and "".join(d.get("content") or "" for d in deltas) == expected:
            outcome.first_tokens.append(first)
        else:
            outcome.failures.append(f"{reply.status} {bytes(received[:200])!r}")

    async def session(index: int, key: str) -> None:
        await asyncio.sleep(workload.pace * workload.tokens * index / len(keys))
        messages = [SYSTEM, {"role": "user", "content": f"task {index}"}]
        for number in range(workload.turns):
            try:
                await turn(key, messages)
            except (aiohttp.ClientError, TimeoutError) as error:
                outcome.failures.append(repr(error))
            messages.append({"role": "assistant", "content": expected})
            messages.append(
                {"role": "user", "content": filler(workload.growth, f"{index}/{number}")}
            )

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=120)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http:
        await asyncio.gather(*(session(index, key) for index, key in enumerate(keys)))
    return outcome
