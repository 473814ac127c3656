"""Which node runs an attempt: one that has its image, unless another would stand idle."""

import asyncio
import itertools
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Coroutine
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
    demands: set["_Demand"] = field(default_factory=set)
    """Those with an attempt that waits, and could run here."""


Keep = Callable[[NodeSlots], Coroutine[Any, Any, None]]
"""Has a node fetch an attempt's images, and keep them until this is cancelled."""


@dataclass(eq=False)
class _Demand:
    """The attempts that need one image."""

    found: asyncio.Future[set[NodeSlots]] | None
    """The nodes' answer to who has it. None for the attempts that any node will do for."""
    nodes: set[NodeSlots] = field(default_factory=set)
    """Those that have it, or were chosen to fetch it."""
    attempts: int = 0
    keepers: dict[NodeSlots, asyncio.Task[None]] = field(default_factory=dict)
    waiting: OrderedDict["_Waiter", None] = field(default_factory=OrderedDict)

    @property
    def oldest(self) -> "_Waiter":
        return next(iter(self.waiting))

    def add_node(self, node: NodeSlots) -> None:
        self.nodes.add(node)
        if self.waiting:
            node.demands.add(self)

    def add_waiter(self, waiter: "_Waiter") -> None:
        if not self.waiting:
            for node in self.nodes:
                node.demands.add(self)
        self.waiting[waiter] = None

    def discard_waiter(self, waiter: "_Waiter") -> None:
        self.waiting.pop(waiter, None)
        if not self.waiting:
            for node in self.nodes:
                node.demands.discard(self)


@dataclass(eq=False)
class _Waiter:
    demand: _Demand
    keep: Keep
    turn: int
    """When it began to wait."""
    node: NodeSlots | None = None
    placed: asyncio.Event = field(default_factory=asyncio.Event)


class Placement:
    """It remembers an image only while attempts need it, as nodes evict images unannounced.

    Tens of thousands may wait, so no step for a single attempt goes through them all.
    """

    def __init__(self, most: int | None, find: Callable[[str], Awaitable[set[NodeSlots]]]) -> None:
        """At `most` so many attempts run at once. `find` asks the nodes which have an image."""
        self._most = most
        self._find = find
        self.nodes: dict[str, NodeSlots] = {}
        self._demands: dict[str, _Demand] = {}
        self._anywhere = _Demand(None)
        self._waiting: OrderedDict[_Waiter, None] = OrderedDict()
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
        self._anywhere.add_node(node)
        self.resize(node, node.slots)
        self._dispatch(self._demands.values())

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
        for demand in (self._anywhere, *self._demands.values()):
            demand.nodes.discard(node)
            if keeper := demand.keepers.pop(node, None):
                keeper.cancel()
        self._dispatch(self._demands.values())

    def close(self) -> None:
        """No attempt waits any longer."""
        self._is_closed = True
        for waiter in self._waiting:
            waiter.placed.set()

    @asynccontextmanager
    async def slot(self, image: str | None, keep: Keep) -> AsyncIterator[NodeSlots]:
        async with self._window, self._demand_for(image) as demand:
            waiter = _Waiter(demand, keep, next(self._turns))
            self._waiting[waiter] = None
            demand.add_waiter(waiter)
            try:
                if not self._is_closed:
                    self._dispatch([] if image is None else [demand])
                    await waiter.placed.wait()
                if waiter.node is None:
                    raise TapdeckError("The Ray cluster is down, or has no node left.")
                yield waiter.node
            finally:
                self._stop_waiting(waiter)
                if waiter.node:
                    self._count(waiter.node, -1)
                self._dispatch()

    @asynccontextmanager
    async def _demand_for(self, image: str | None) -> AsyncIterator[_Demand]:
        if image is None:
            yield self._anywhere
            return
        if image not in self._demands:
            self._demands[image] = _Demand(asyncio.ensure_future(self._find(image)))
        demand = self._demands[image]
        assert demand.found
        demand.attempts += 1
        try:
            for node in await asyncio.shield(demand.found):
                if self.nodes.get(node.id) is node:
                    demand.add_node(node)
            yield demand
        finally:
            demand.attempts -= 1
            if not demand.attempts:
                del self._demands[image]
                demand.found.cancel()
                for keeper in demand.keepers.values():
                    keeper.cancel()

    def _dispatch(self, changed: Collection[_Demand] = ()) -> None:
        """Those that have `changed` may lack a node, or one that fetches their image ahead."""
        if self._is_closed or not self.nodes:
            return
        for demand in changed:
            if demand.waiting and not demand.nodes:
                demand.add_node(self._least_wanted(self.nodes.values()))
        self._give_slots()
        for demand in changed:
            if demand.waiting and not demand.keepers:
                node = self._least_wanted(demand.nodes)
                demand.keepers[node] = asyncio.create_task(demand.oldest.keep(node))

    def _give_slots(self) -> None:
        """To the attempts that wait, oldest first."""
        free = self._free_nodes()
        while fitting := {demand for node in free for demand in node.demands}:
            demand = min(fitting, key=lambda demand: demand.oldest.turn)
            node = min(free & demand.nodes, key=lambda node: (node.running, node.last_turn))
            self._place(demand.oldest, node)
            free = self._free_nodes()
        for node in self.nodes.values():
            self._time_idleness(node, is_idle=node in free and bool(self._waiting))

    def _free_nodes(self) -> set[NodeSlots]:
        if self._most and self._running >= self._most:
            return set()
        return {node for node in self.nodes.values() if node.running < node.slots}

    def _least_wanted(self, nodes: Collection[NodeSlots]) -> NodeSlots:
        """The one with the fewest attempts that run on it or are bound for it."""

        def load(node: NodeSlots) -> int:
            return node.running + sum(len(each.waiting) // len(each.nodes) for each in node.demands)

        chosen = min(nodes, key=lambda node: (load(node), node.last_turn))
        chosen.last_turn = next(self._turns)
        return chosen

    def _place(self, waiter: _Waiter, node: NodeSlots) -> None:
        self._stop_waiting(waiter)
        self._count(node, 1)
        node.last_turn = next(self._turns)
        waiter.node = node
        waiter.placed.set()

    def _stop_waiting(self, waiter: _Waiter) -> None:
        self._waiting.pop(waiter, None)
        waiter.demand.discard_waiter(waiter)

    def _count(self, node: NodeSlots, change: int) -> None:
        self._running += change
        node.running += change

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
            next(iter(self._waiting)).demand.add_node(node)
            self._dispatch()
