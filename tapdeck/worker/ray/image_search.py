"""Ask a cluster's nodes which of them have an image."""

import asyncio
from collections.abc import Awaitable, Callable, Collection

from tapdeck.concurrency import cancel_all
from tapdeck.worker.ray.placement import NodeSlots

CALLS_A_SECOND = 200
Ask = Callable[[NodeSlots, set[str]], Awaitable[set[str]]]
"""Which of these images a node has."""


class ImageSearch:
    """A call to each node for each task would grow with the square of the cluster. So names gather
    for a moment, which is longer in a larger cluster, and go in one call to each node."""

    def __init__(self, nodes: Callable[[], Collection[NodeSlots]], ask: Ask) -> None:
        self._nodes = nodes
        self._ask = ask
        self._names: set[str] = set()
        self._next: asyncio.Task[dict[NodeSlots, set[str]]] | None = None
        self._searches: set[asyncio.Task[dict[NodeSlots, set[str]]]] = set()

    async def nodes_with(self, name: str) -> set[NodeSlots]:
        if self._next is None:
            self._next = asyncio.create_task(self._search())
            self._searches.add(self._next)
            self._next.add_done_callback(self._searches.discard)
        self._names.add(name)
        found = await asyncio.shield(self._next)
        return {node for node, names in found.items() if name in names}

    async def close(self) -> None:
        await cancel_all(self._searches)

    async def _search(self) -> dict[NodeSlots, set[str]]:
        await asyncio.sleep((len(self._nodes()) - 1) / CALLS_A_SECOND)
        names = self._names
        self._names = set()
        self._next = None
        nodes = list(self._nodes())
        answers = await asyncio.gather(*(self._ask(node, names) for node in nodes))
        return dict(zip(nodes, answers, strict=True))
