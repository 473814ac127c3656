"""Simulated vLLM replicas on loopback, and a round-robin balancer in front of them.

No text of the simulated length is sent. Each message is JSON that says how many tokens it has.
"""

import asyncio
import itertools
import json
import math
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import cache, partial
from typing import Any

from aiohttp import web

from simulation.engine import Engine, Prefix, PrefixCache, Request
from simulation.trace import CONTEXT_LENGTH, Trace, Turn

MODEL = "simulated"


def event(**fields: object) -> bytes:
    head = {"id": "chatcmpl-0", "object": "chat.completion.chunk", "created": 1, "model": MODEL}
    return b"data: %b\n\n" % json.dumps(head | fields).encode()


class Servers:
    def __init__(self, trace: Trace, replicas: int, slots: int, cache: int, speed: float) -> None:
        """`speed` simulated seconds pass in a real one."""
        ideal = PrefixCache()
        self.engines = [Engine(slots, cache, ideal) for _ in range(replicas)]
        self._trace = trace
        self._speed = speed
        self._loop = asyncio.get_running_loop()
        self._started = self._loop.time()
        self._timers: dict[Engine, asyncio.TimerHandle] = {}
        self._samples: Counter[str] = Counter()
        self._turns: dict[tuple[str, int], list[Turn]] = {}

    @property
    def now(self) -> float:
        return (self._loop.time() - self._started) * self._speed

    def totals(self) -> Counter[str]:
        for engine in self.engines:
            self._advance(engine)
        return sum((engine.totals for engine in self.engines), Counter())

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[tuple[list[str], str]]:
        """Gives the replicas' URLs, and the balancer's."""
        async with AsyncExitStack() as stack:
            urls = [await self._listen(stack, [engine]) for engine in self.engines]
            yield urls, await self._listen(stack, self.engines)

    async def _listen(self, stack: AsyncExitStack, engines: list[Engine]) -> str:
        app = web.Application()
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/metrics", partial(self._metrics, engines))
        app.router.add_post("/v1/chat/completions", partial(self._chat, itertools.cycle(engines)))
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        return f"http://127.0.0.1:{runner.addresses[0][1]}/v1"

    def _advance(self, engine: Engine) -> None:
        if timer := self._timers.pop(engine, None):
            timer.cancel()
        due = engine.advance(self.now)
        if due < math.inf:
            when = self._started + due / self._speed + 1e-6
            self._timers[engine] = self._loop.call_at(when, self._advance, engine)

    async def _models(self, request: web.Request) -> web.Response:
        card = {"id": MODEL, "owned_by": "vllm", "max_model_len": CONTEXT_LENGTH}
        return web.json_response({"object": "list", "data": [card]})

    async def _metrics(self, engines: list[Engine], request: web.Request) -> web.Response:
        lines = []
        for index, engine in enumerate(engines):
            labels = f'{{engine="{index}",model_name="{MODEL}"}}'
            lines += [
                f"vllm:num_requests_running{labels} {float(engine.running)}",
                f"vllm:num_requests_waiting{labels} {float(len(engine.waiting))}",
                f"vllm:kv_cache_usage_perc{labels} {engine.cache.in_use / engine.cache.size}",
            ]
        return web.Response(text="\n".join(lines) + "\n")

    async def _chat(self, engines: "itertools.cycle[Engine]", client: web.Request) -> web.Response:
        body = await client.json()
        messages = [message["content"] for message in body["messages"]]
        reply = self.reply_to(messages)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(client)
        request, begun, ended = self.submit(next(engines), body.get("cache_salt"), messages, reply)
        await begun.wait()
        usage = {
            "prompt_tokens": request.prompt_tokens,
            "completion_tokens": request.reply_tokens,
            "prompt_tokens_details": {"cached_tokens": request.cached},
        }
        first = event(choices=[{"index": 0, "delta": {"role": "assistant", "content": reply}}])
        last = event(choices=[{"index": 0, "delta": {}, "finish_reason": "stop"}])
        with suppress(ConnectionResetError):  # The run has ended.
            await response.write(first)
            await ended.wait()
            await response.write_eof(last + event(choices=[], usage=usage) + b"data: [DONE]\n\n")
        return response

    def reply_to(self, messages: list[str]) -> str:
        """The trace's next reply, which also tells the agent what its tool then does."""
        task = json.loads(messages[1])["task"]
        index = len(messages) // 2 - 1
        if index:
            sample = json.loads(messages[2])["sample"]
        else:
            sample = self._samples[task]
            self._samples[task] += 1
            self._turns[task, sample] = self._trace.turns(task, sample)
        turns = self._turns[task, sample]
        turn = turns[index]
        reply: dict[str, Any] = {"tokens": turn.reply_tokens, "sample": sample}
        if turn is not turns[-1]:
            reply |= {"sleep": turn.tool_seconds / self._speed, "result": turn.result_tokens}
        return json.dumps(reply)

    def submit(
        self, engine: Engine, salt: str | None, messages: list[str], reply: str
    ) -> tuple[Request, asyncio.Event, asyncio.Event]:
        """The events are set at the reply's first token and at its last."""
        begun, ended = asyncio.Event(), asyncio.Event()
        request = Request(_prefixes(salt, [*messages, reply]), begun.set, ended.set)
        self._advance(engine)
        engine.waiting.append(request)
        self._advance(engine)
        return request, begun, ended


def _prefixes(salt: str | None, messages: Iterable[str]) -> list[Prefix]:
    key = hash(salt)
    prefixes = []
    for message in messages:
        key = hash((key, message))
        prefixes.append(Prefix(key, _tokens_of(message)))
    return prefixes


@cache
def _tokens_of(message: str) -> int:
    return json.loads(message)["tokens"]
