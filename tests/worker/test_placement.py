"""The choice of a node. two_nodes.py has the same on real Ray nodes."""

import asyncio
import random
from collections import defaultdict

import pytest

from tapdeck.concurrency import cancel_all
from tapdeck.errors import TapdeckError
from tapdeck.worker.ray import placement as module
from tapdeck.worker.ray.image_search import ImageSearch
from tapdeck.worker.ray.placement import NodeSlots, Placement
from tests.sandbox.test_image_budget import settle


class Cluster:
    def __init__(self, names, slots, most=None, has=None):
        self.placement = Placement(most, self._find)
        self.has = has or {}
        self.ran = defaultdict(list)
        self.kept = set()
        self.gate = asyncio.Event()
        for name in names:
            self.placement.add(NodeSlots(name, None, slots))

    async def _find(self, image):
        return {self.placement.nodes[name] for name in self.has.get(image, ())}

    async def attempt(self, image, steps=0):
        async def keep(node):
            self.kept.add((image, node.id))
            try:
                await asyncio.Future()
            finally:
                self.kept.remove((image, node.id))

        async with self.placement.slot(image, keep) as node:
            assert node.running <= node.slots
            self.ran[image].append(node.id)
            await self.gate.wait()
            for _ in range(steps):
                await asyncio.sleep(0)

    async def start(self, *images):
        work = [asyncio.create_task(self.attempt(image)) for image in images]
        await settle()
        return work


async def test_a_node_that_gains_slots_takes_those_that_wait():
    cluster = Cluster("a", 1)
    work = await cluster.start(*[None] * 9)
    cluster.placement.resize(cluster.placement.nodes["a"], 6)
    await settle()
    assert len(cluster.ran[None]) == 6
    await cancel_all(work)


async def test_samples_stay_together_and_tasks_spread():
    cluster = Cluster("abcd", 4)
    cluster.gate.set()
    steps = random.Random(0)
    await asyncio.gather(*(cluster.attempt(str(n // 4), steps.randrange(60)) for n in range(400)))
    homes = ["".join(set(nodes)) for nodes in cluster.ran.values()]
    assert all(20 <= homes.count(name) <= 30 for name in "abcd")
    assert set(homes) == set("abcd")
    await settle()
    assert not cluster.kept and not cluster.placement._demands


async def test_attempts_wait_for_the_node_with_their_image_which_fetches_ahead():
    cluster = Cluster("ab", 1, has={"x": "b", "y": "b"})
    work = await cluster.start("x", "y")
    assert (cluster.ran, cluster.kept) == ({"x": ["b"]}, {("y", "b")})
    cluster.gate.set()
    await asyncio.gather(*work)
    assert cluster.ran == {"x": ["b"], "y": ["b"]}


async def test_an_idle_node_takes_what_waits(monkeypatch):
    monkeypatch.setattr(module, "IDLE_SECONDS", 0)
    cluster = Cluster("abc", 2, most=5, has={"x": "b"})
    work = await cluster.start(*"x" * 8)
    assert len(cluster.ran["x"]) == 5 and set(cluster.ran["x"]) == set("abc")
    await cancel_all(work)
    assert [node.running for node in cluster.placement.nodes.values()] == [0, 0, 0]


async def test_the_look_ahead_is_bounded():
    cluster = Cluster("ab", 2)
    work = await cluster.start(*map(str, range(100)))
    assert (len(cluster.ran), len(cluster.kept)) == (4, 4)
    await cancel_all(work)


async def test_attempts_leave_a_lost_node_and_a_closed_cluster():
    cluster = Cluster("ab", 1, has={"x": "a"})
    work = await cluster.start(*"xxx")
    cluster.placement.remove(cluster.placement.nodes["a"])
    await settle()
    assert (cluster.ran["x"], cluster.kept) == (["a", "b"], {("x", "b")})
    cluster.placement.close()
    for last in (work[2], cluster.attempt(None)):
        with pytest.raises(TapdeckError, match="no node left"):
            await last
    await cancel_all(work)


async def test_slots_go_to_the_oldest_that_fits_whatever_its_image():
    cluster = Cluster("a", 3, most=1, has={"x": "a", "y": "a"})
    work = []
    for image in ("x", "y", None, "x", None, "y"):
        work += await cluster.start(image)
    await cancel_all([work.pop(2)])
    for image in ("x", "y", "x", None, "y"):
        assert cluster.ran == {image: ["a"]}
        cluster.ran.clear()
        await cancel_all([work.pop(0)])
        await settle()
    assert not cluster.placement.nodes["a"].demands


async def test_attempts_outlast_the_loss_of_every_node():
    cluster = Cluster("a", 2, most=4)
    cluster.placement.remove(cluster.placement.nodes["a"])
    work = await cluster.start("x", None, "y")
    cluster.placement.add(NodeSlots("b", None, 2))
    await settle()
    assert (cluster.ran, cluster.kept) == ({"x": ["b"], None: ["b"]}, {("y", "b")})
    await cancel_all(work)


async def test_images_that_come_up_together_share_one_call_to_each_node():
    a, b = NodeSlots("a", None, 1), NodeSlots("b", None, 1)
    calls = []

    async def ask(node, names):
        calls.append(names)
        return names & {a: {"x", "y"}, b: {"y"}}[node]

    search = ImageSearch(lambda: [a, b], ask)
    cancelled, *others = [asyncio.create_task(search.nodes_with(name)) for name in "wxyz"]
    await asyncio.sleep(0)
    cancelled.cancel()
    assert await asyncio.gather(*others) == [{a}, {a, b}, set()]
    assert await search.nodes_with("x") == {a}
    assert calls == [set("wxyz")] * 2 + [{"x"}] * 2
