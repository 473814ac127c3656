"""Compare fixed concurrencies with the automatic one, on a vLLM that has no other clients.

python benchmarks/real_server.py http://localhost:8000/v1

Start vLLM with --enable-prompt-tokens-details, or it reports no cache hits. The agent ignores its
replies, so any chat model with a context of 4,096 tokens will do.
docs/performance.md has the method.
"""

import argparse
import asyncio
import itertools
import shlex
import statistics
import tempfile
import time
import uuid
from collections import Counter
from contextlib import aclosing

import tapdeck

GROUP = 4
REPLY_TOKENS = 32
AGENT = """
import http.client, json, os, random, sys, time

WORDS = "the of and to in is that for it as with was on be by at this have from or".split()

def message(role, length, source=random):
    return {"role": role, "content": " ".join(source.choices(WORDS, k=length))}

messages = [message("user", 300, random.Random(sys.stdin.read()))]
connection = http.client.HTTPConnection(os.environ["OPENAI_BASE_URL"].split("/")[2])
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
for _ in range(random.randint(4, 10)):
    connection.request("POST", "/v1/chat/completions", json.dumps({"messages": messages}), headers)
    assert json.load(connection.getresponse())["choices"]
    time.sleep(min(5, random.expovariate(1)))
    messages += [message("assistant", 30), message("user", 200)]
"""


async def measure(url: str, concurrency: int | None, seconds: float) -> tuple[float, str]:
    """Sampled tokens a second, and a remark. The first half of the time is for settling."""
    tasks = (
        tapdeck.Task(name=f"task-{number}", instruction=uuid.uuid4().hex, reward=lambda _: 1)
        for number in itertools.count()
    )
    tokens = Counter[str]()
    limits = []
    with tempfile.TemporaryDirectory() as out:
        async with (
            tapdeck.Runner(
                agent="command",
                agent_command=f"python3 -IS -c {shlex.quote(AGENT)}",
                sandbox="bwrap",
                image="host",
                network="none",
                upstream=url,
                max_reply_tokens=REPLY_TOKENS,
                concurrency=concurrency,
                out=out,
            ) as runner,
            aclosing(runner.groups(tasks, GROUP)) as stream,
        ):
            settled = time.monotonic() + seconds / 2
            while time.monotonic() < settled:
                await anext(stream)
            began = time.monotonic()
            while time.monotonic() < began + seconds / 2:
                for rollout in (await anext(stream)).rollouts:
                    if (rollout.status, rollout.stop) != ("scored", "completed"):
                        cause = rollout.failure.message if rollout.failure else rollout.stop
                        raise tapdeck.TapdeckError(f"A rollout did not complete: {cause}")
                    tokens.update(dict(rollout.usage))
                limits.append(runner.metrics()["concurrency"])
            rate = tokens["completion_tokens"] / (time.monotonic() - began)
    hits = tokens["cached_tokens"] / tokens["prompt_tokens"]
    return rate, f"{hits:.0%} cache hits, {statistics.fmean(limits):.0f} at once"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url")
    parser.add_argument("--fixed", type=int, nargs="+", default=[16, 128], help="concurrencies")
    parser.add_argument("--seconds", type=int, default=240, help="for each concurrency")
    options = parser.parse_args()
    if options.seconds < 60:
        parser.error("--seconds must be at least 60, for enough rollouts to end.")
    baseline = 0.0
    for concurrency in [*options.fixed, None]:
        try:
            rate, remark = asyncio.run(measure(options.url, concurrency, options.seconds))
        except tapdeck.TapdeckError as error:
            raise SystemExit(str(error)) from None
        baseline = baseline or rate
        name = concurrency or "automatic"
        print(f"{name:>9}: {rate:,.0f} tokens/s ({rate / baseline:.2f}), {remark}", flush=True)


if __name__ == "__main__":
    main()
