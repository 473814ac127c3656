"""Which node runs an attempt: one that has its image, unless another would stand idle."""

import asyncio
import itertools
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from tapdeck.errors import TapdeckError

IDLE_SECONDS = 30.0
"""How long a node has a free slot before it takes an attempt whose image is elsewhere."""


@dataclass(eq=False)
class NodeSlots:
    id: str
    actor: Any
    slots: int
    running: int = 0
    last_turn: int = 0
    """When it was last chosen. Among equals, nodes take turns."""
    idle_timer: asyncio.TimerHandle | None = None


Keep = Callable[[NodeSlots], Coroutine[Any, Any, None]]
"""Has a node fetch an attempt's images, and keep them until this is cancelled."""


@dataclass(eq=False)
class _Demand:
    """The attempts that need one image."""

    found: asyncio.Future[set[NodeSlots]]
    """The nodes' answer to who has it."""
    nodes: set[NodeSlots] = field(default_factory=set)
    """Those that have it, or were chosen to fetch it."""
    attempts: int = 0
    running: int = 0
    keepers: dict[NodeSlots, asyncio.Task[None]] = field(default_factory=dict)


@dataclass(eq=False)
class _Waiter:
    demand: _Demand | None
    """None if any node will do."""
    keep: Keep
    node: NodeSlots | None = None
    placed: asyncio.Event = field(default_factory=asyncio.Event)


class Placement:
    """It remembers an image only while attempts need it, as nodes evict images unannounced."""

    def __init__(self, most: int | None, find: Callable[[str], Awaitable[set[NodeSlots]]]) -> None:
        """At `most` so many attempts run at once. `find` asks the nodes which have an image."""
        self._most = most
        self._find = find
        self.nodes: dict[str, NodeSlots] = {}
        self._demands: dict[str, _Demand] = {}
        self._waiting: dict[_Waiter, None] = {}
        self._running = 0
        self._turns = itertools.count(1)
        self._is_closed = False
        self._window = asyncio.Semaphore(0)
        """Bounds the look ahead: as many attempts may wait for a slot as there are slots."""
        self._window_size = 0

    @property
    def slots(self) -> int:
        return sum(node.slots for node in self.nodes.values())

    def add(self, node: NodeSlots) -> None:
        self.nodes[node.id] = node
        self.resize(node, node.slots)

    def resize(self, node: NodeSlots, slots: int) -> None:
        node.slots = slots
        while self._window_size < 2 * self.slots:
            self._window_size += 1
            self._window.release()
        self._dispatch()

    def remove(self, node: NodeSlots) -> None:
        del self.nodes[node.id]
        if node.idle_timer:
            node.idle_timer.cancel()
        for demand in self._demands.values():
            demand.nodes.discard(node)
            if keeper := demand.keepers.pop(node, None):
                keeper.cancel()
        self._dispatch()

    def close(self) -> None:
        """No attempt waits any longer."""
        self._is_closed = True
        for waiter in self._waiting:
            waiter.placed.set()

    @asynccontextmanager
    async def slot(self, image: str | None, keep: Keep) -> AsyncIterator[NodeSlots]:
        async with self._window, self._demand_for(image) as demand:
            waiter = _Waiter(demand, keep)
            self._waiting[waiter] = None
            try:
                if not self._is_closed:
                    self._dispatch()
                    await waiter.placed.wait()
                if waiter.node is None:
                    raise TapdeckError("The Ray cluster is down, or has no node left.")
                yield waiter.node
            finally:
                self._waiting.pop(waiter, None)
                if waiter.node:
                    self._count(waiter, waiter.node, -1)
                self._dispatch()

    @asynccontextmanager
    async def _demand_for(self, image: str | None) -> AsyncIterator[_Demand | None]:
        if image is None:
            yield None
            return
        if image not in self._demands:
            self._demands[image] = _Demand(asyncio.ensure_future(self._find(image)))
        demand = self._demands[image]
        demand.attempts += 1
        try:
            found = await asyncio.shield(demand.found)
            demand.nodes |= {node for node in found if self.nodes.get(node.id) is node}
            yield demand
        finally:
            demand.attempts -= 1
            if not demand.attempts:
                del self._demands[image]
                demand.found.cancel()
                for keeper in demand.keepers.values():
                    keeper.cancel()

    def _dispatch(self) -> None:
        """Give slots to the attempts that wait, oldest first."""
        if self._is_closed or not self.nodes:
            return
        free = self._free_nodes()
        for waiter in list(self._waiting):
            demand = waiter.demand
            if demand and not demand.nodes:
                demand.nodes.add(self._least_wanted(set(self.nodes.values())))
            if fitting := (free & demand.nodes if demand else free):
                self._place(waiter, min(fitting, key=lambda node: (node.running, node.last_turn)))
                free = self._free_nodes()
            elif demand and not demand.keepers:
                node = self._least_wanted(demand.nodes)
                demand.keepers[node] = asyncio.create_task(waiter.keep(node))
        for node in self.nodes.values():
            self._time_idleness(node, is_idle=node in free and bool(self._waiting))

    def _free_nodes(self) -> set[NodeSlots]:
        if self._most and self._running >= self._most:
            return set()
        return {node for node in self.nodes.values() if node.running < node.slots}

    def _least_wanted(self, nodes: set[NodeSlots]) -> NodeSlots:
        """The one with the fewest attempts that run on it or are bound for it."""
        load = Counter[NodeSlots]()
        for demand in self._demands.values():
            for node in demand.nodes & nodes:
                load[node] += (demand.attempts - demand.running) // len(demand.nodes)
        chosen = min(nodes, key=lambda node: (node.running + load[node], node.last_turn))
        chosen.last_turn = next(self._turns)
        return chosen

    def _place(self, waiter: _Waiter, node: NodeSlots) -> None:
        del self._waiting[waiter]
        self._count(waiter, node, 1)
        node.last_turn = next(self._turns)
        waiter.node = node
        waiter.placed.set()

    def _count(self, waiter: _Waiter, node: NodeSlots, change: int) -> None:
        self._running += change
        node.running += change
        if waiter.demand:
            waiter.demand.running += change

    def _time_idleness(self, node: NodeSlots, *, is_idle: bool) -> None:
        if is_idle and not node.idle_timer:
            loop = asyncio.get_running_loop()
            node.idle_timer = loop.call_later(IDLE_SECONDS, self._fill, node)
        elif not is_idle and node.idle_timer:
            node.idle_timer.cancel()
            node.idle_timer = None

    def _fill(self, node: NodeSlots) -> None:
        """Have an idle node fetch the images that have been waited for longest."""
        node.idle_timer = None
        while not self._is_closed and self._waiting and node in self._free_nodes():
            if demand := next(iter(self._waiting)).demand:
                demand.nodes.add(node)
            self._dispatch()
