"""How busy a vLLM or SGLang replica says it is, from its Prometheus metrics."""

import asyncio
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from tapdeck.interception.upstream.client import Upstream
from tapdeck.interception.upstream.replicas import Replica
from tapdeck.wire.errors import ApiError

_GAUGES = {
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
    "vllm:kv_cache_usage_perc": "cache_usage",
    "sglang:num_running_reqs": "running",
    "sglang:num_queue_reqs": "waiting",
    "sglang:token_usage": "cache_usage",
}
_LARGEST_GAUGE = 2**53


@dataclass(frozen=True)
class Load:
    """Of all its clients."""

    running: float
    waiting: float
    cache_usage: float
    """The share of the KV cache that running requests hold. Cached prefixes count as free."""


async def read_loads(upstream: Upstream) -> dict[Replica, Load]:
    """Of the replicas that tell. A server of another kind is not asked."""
    replicas = upstream.replicas.all if upstream.server.is_known else []
    loads = await asyncio.gather(*(_read_load(upstream, replica) for replica in replicas))
    return {replica: load for replica, load in zip(replicas, loads, strict=True) if load}


async def _read_load(upstream: Upstream, replica: Replica) -> Load | None:
    try:
        page = await upstream.read(f"{replica.root}/metrics", timeout=2)
    except ApiError:
        return None
    return parse_load(page.decode(errors="replace"))


def parse_load(page: str) -> Load | None:
    """None if a gauge is missing. A data-parallel server has one of each for every engine."""
    found: dict[str, list[float]] = {name: [] for name in _GAUGES.values()}
    # The page's histograms would take a hundred times as long to parse.
    lines = [line for line in page.splitlines() if line.partition("{")[0] in _GAUGES]
    try:
        families = list(text_string_to_metric_families("\n".join(lines)))
    except (ValueError, IndexError):
        return None
    for sample in (sample for family in families for sample in family.samples):
        # SGLang repeats its counts for each priority.
        if 0 <= sample.value < _LARGEST_GAUGE and not sample.labels.get("priority"):
            found[_GAUGES[sample.name]].append(sample.value)
    if not all(found.values()):
        return None
    usages = found["cache_usage"]
    return Load(sum(found["running"]), sum(found["waiting"]), sum(usages) / len(usages))
