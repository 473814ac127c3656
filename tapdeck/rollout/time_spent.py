"""Where the time of many attempts went, and which setting would help most."""

from typing import NamedTuple

from tapdeck.rollout.result import Limit, TimeTotals

WORTH_NAMING = 0.05
"""A smaller share of the time in waiting for a slot is no reason to change a setting."""


class Advice(NamedTuple):
    setting: str
    text: str


_FOR_QUEUE = Advice(
    "upstream",
    "Calls mostly waited for their first token: queued, in prefill or paused. Add a replica with "
    "--upstream. If few prompt tokens are cached, lower --concurrency.",
)
_FOR_LIMIT: dict[Limit, Advice] = {
    "concurrency": Advice(
        "concurrency", "Rollouts waited for a slot. Raise --concurrency if the servers have room."
    ),
    "memory": Advice(
        "memory_budget_mb",
        "Rollouts waited for memory. Raise --memory-budget-mb if more is free, or else lower "
        "--memory-mb.",
    ),
    "cpu": Advice("ray", "This machine's CPUs held rollouts back. Add machines with --ray."),
    "servers": Advice(
        "upstream",
        "The servers' queues or caches were full, or nearly so. Add a replica with --upstream. "
        "If you set --concurrency, a lower one may be faster.",
    ),
}
_FOR_PART = {
    "image": Advice(
        "image_budget_gb",
        "Preparing images and the agent took longest. A later run reuses them, if they fit in "
        "--image-budget-gb.",
    ),
    "setup": Advice(
        "sandbox",
        "Starting sandboxes took longest. --sandbox bwrap starts soonest, and a task's set-up "
        "can move into its image.",
    ),
    "agent_start": Advice(
        "agent", "Starting the agent took longest. Free some CPUs, or use a lighter --agent."
    ),
    "model": Advice("upstream", "Sampling took longest. Only a faster --upstream shortens it."),
    "tools": Advice("cpus", "The agent's commands took longest. Raise --cpus if they use many."),
    "tests": Advice("cpus", "The tests took longest. Raise --cpus if they use many."),
}


def parts_of(totals: TimeTotals) -> dict[str, float]:
    """Seconds, in parts that add up to the whole."""
    seconds = totals.seconds
    agent = max(seconds["agent"], seconds["agent_start"] + seconds["model"])
    return {
        "slot": seconds["slot"],
        "image": seconds["image"],
        "setup": seconds["setup"],
        "agent_start": seconds["agent_start"],
        "model": seconds["model"],
        "tools": agent - seconds["agent_start"] - seconds["model"],
        "tests": seconds["tests"],
        "other": max(0, seconds["total"] - seconds["setup"] - agent - seconds["tests"]),
    }


def advice_for(totals: TimeTotals) -> Advice | None:
    parts = parts_of(totals)
    waits = totals.waits
    longest = max(_FOR_PART, key=parts.__getitem__)
    if longest == "model" and totals.seconds["model_wait"] > parts["model"] / 2:
        return _FOR_QUEUE
    if waits and parts["slot"] > WORTH_NAMING * sum(parts.values()):
        return _FOR_LIMIT[max(waits, key=waits.__getitem__)]
    return _FOR_PART[longest] if parts[longest] else None
