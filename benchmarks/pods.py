"""What a rollout costs on Kubernetes, and what thousands at once ask of the API server.

python -m benchmarks.pods overhead
python -m benchmarks.pods simulate --pods 5000

`overhead` needs the cluster of tests/engine/cluster.sh. docs/performance.md has the method.
"""

import argparse
import asyncio
import collections
import contextlib
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import aiohttp
import psutil
import uvloop
from aiohttp import web

import tapdeck
from benchmarks.rollouts import IMAGE, write_task
from tapdeck.sandbox.base import Launch
from tapdeck.sandbox.environment import Environment
from tapdeck.sandbox.guest import Guest, guest_sandbox, stream
from tapdeck.sandbox.kubernetes.api import Api
from tapdeck.sandbox.kubernetes.manifest import Template
from tapdeck.sandbox.kubernetes.pods import Pods
from tapdeck.sandbox.settings import SandboxSettings
from tapdeck.sandbox.warden.link import Link, pack
from tests.sandbox.kubernetes.simulated import PODS, SimulatedCluster, write_kubeconfig

COUNTER = re.compile(r'^apiserver_request_total\{(.*resource="pods".*)\} (\d+)', re.MULTILINE)


async def bare_pod(api: Api) -> None:
    """Create a pod, watch until it runs, exec twice, and delete it."""
    name = f"bare-{uuid.uuid4().hex[:8]}"
    container = {"name": "main", "image": IMAGE, "command": ["sleep", "600"]}
    spec = {"containers": [container], "terminationGracePeriodSeconds": 0}
    spec["automountServiceAccountToken"] = False
    made = await api.request("POST", api.pods, {"metadata": {"name": name}, "spec": spec})
    version = made["metadata"]["resourceVersion"]
    events = api.watch(api.pods, fieldSelector=f"metadata.name={name}", resourceVersion=version)
    async with contextlib.aclosing(events):
        async for event in events:
            if event["object"]["status"]["phase"] == "Running":
                break
    for _ in range(2):
        async with api.exec(name, "main", ["true"]) as output:
            await output.read()
    await api.request("DELETE", f"{api.pods}/{name}")


def requests_for_pods() -> collections.Counter:
    """The API server's own count, by verb and subresource."""
    counts = collections.Counter()
    metrics = subprocess.check_output(["kubectl", "get", "--raw", "/metrics"], text=True)
    for text, count in COUNTER.findall(metrics):
        labels = dict(re.findall(r'(\w+)="(.*?)"', text))
        counts[f"{labels['verb']} pods/{labels['subresource']}".strip("/")] += int(count)
    return counts


async def overhead(folder: Path, arguments: argparse.Namespace) -> None:
    [task] = tapdeck.load_tasks(write_task(folder))
    push = [sys.executable, "-m", "tapdeck", "push", "--agent=oracle"]
    image = subprocess.check_output(push, text=True).strip()
    subprocess.run([*push, f"--volume={folder}/volume"], check=True)
    volume = f"{{name: tapdeck-agent, hostPath: {{path: {folder}/volume}}}}"
    (folder / "pod.yaml").write_text(f"spec: {{volumes: [{volume}]}}")
    ways = {"volume": {"pod_template": folder / "pod.yaml"}, "image": {"agent_image": image}}
    api = await Api.open(SandboxSettings())
    for way, settings in (ways | {"upload": {}}).items():
        settings |= {"sandbox": "kubernetes", "out": folder / f"run-{way}"}
        ours, theirs, counts = [], [], collections.Counter()
        async with tapdeck.Runner(agent="oracle", **settings) as runner:
            await runner.run(task)  # It describes the image.
            for _ in range(arguments.rounds):
                await asyncio.sleep(3)  # The kubelet is still removing the last pod.
                before = requests_for_pods()
                began = time.perf_counter()
                assert (await runner.run(task)).reward == 1
                ours.append(time.perf_counter() - began)
                await asyncio.sleep(3)
                counts += requests_for_pods() - before
                began = time.perf_counter()
                await bare_pod(api)
                theirs.append(time.perf_counter() - began)
        mine, bare = statistics.mean(ours), statistics.mean(theirs)
        print(f"{way:7} {mine:.2f} s a rollout, {mine / bare:.2f} x the bare {bare:.2f} s")
        print("       ", {name: count / arguments.rounds for name, count in sorted(counts.items())})
    await api.close()


class SimulatedGuest:
    """The guest's end of the real protocol. Its commands run nothing, and take as long as asked."""

    def __init__(self) -> None:
        self.frames = stream.Resumable(lambda data: link.deliver(data), stream.LARGEST_FROM_HOST)
        link = Link(self.frames, self.answer, 1)
        self.key = b""

    async def answer(self, request, channel) -> None:
        if request["operation"] == "run":
            await asyncio.sleep(float(request["argv"][-1]))
            await channel.send(pack({"code": 0, "size": 0, "out_of_memory": False}))
            await channel.send(pack(b""))
        else:
            described = {"variables": {}, "workdir": "/", "architecture": "x86_64", "uid": 0}
            await channel.send(pack(described | {"hostname": "pod", "refused_users": []}))

    async def serve(self, socket: web.WebSocketResponse) -> None:
        self.socket = socket
        wire = stream.Wire(self, is_host=False)
        offered = await wire.read_exactly(stream.KEY_SIZE)
        wire.key = self.key = self.key or offered
        hello = await wire.read(0)
        await wire.write([self.frames.hello(hello.number)])
        await self.frames.carry(wire, hello)

    async def read(self) -> bytes:
        message = await self.socket.receive()
        return message.data[1:] if message.type == aiohttp.WSMsgType.BINARY else b""

    async def write(self, data: bytes) -> None:
        await self.socket.send_bytes(b"\1" + data)


async def serve(folder: Path, arguments: argparse.Namespace) -> None:
    """The simulated cluster, in a process of its own. It prints its port."""
    cluster = SimulatedCluster(start_seconds=2)
    guests = collections.defaultdict(SimulatedGuest)
    transports = set()

    async def run_exec(request):
        cluster.requests["exec"] += 1
        socket = web.WebSocketResponse(protocols=["v4.channel.k8s.io"])
        await socket.prepare(request)
        transports.add(request.transport)
        with contextlib.suppress(OSError):
            await guests[request.match_info["name"]].serve(socket)
        return socket

    async def restart(request):
        cluster.expire_watches()
        while transports:
            transports.pop().abort()
        return web.json_response({})

    async def counts(request):
        return web.json_response(cluster.requests | {"watch events": len(cluster.events)})

    app = cluster.application()
    app.router.add_get(PODS + "/{name}/exec", run_exec)
    app.router.add_post("/restart", restart)
    app.router.add_get("/counts", counts)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    print(runner.addresses[0][1], flush=True)
    await asyncio.to_thread(sys.stdin.read)
    os._exit(0)


@contextlib.asynccontextmanager
async def measured(phase: str, api: Api):
    before = collections.Counter(await api.request("GET", "/counts"))
    began, cpu = time.perf_counter(), time.process_time()
    yield
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    asked = dict(collections.Counter(await api.request("GET", "/counts")) - before)
    me = psutil.Process()
    print(
        f"{phase:8} {seconds:5.1f} s, {cpu:5.1f} s of CPU, {me.memory_info().rss >> 20} MiB,",
        end=" ",
    )
    print(f"{me.num_fds()} descriptors, {me.num_threads()} threads, {asked}")


async def simulate(folder: Path, arguments: argparse.Namespace) -> None:
    command = [sys.executable, "-m", "benchmarks.pods", "serve"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, start_new_session=True) as server:
        url = f"http://127.0.0.1:{int(server.stdout.readline())}"
        os.environ["KUBECONFIG"] = str(write_kubeconfig(folder, url))
        settings, environment = SandboxSettings(), Environment()
        api = await Api.open(settings)
        pods = Pods(api, "simulation", settings)
        manifest = Template(settings).pod(IMAGE, environment)
        guest = await Guest.built("x64")
        stacks = [contextlib.AsyncExitStack() for _ in range(arguments.pods)]

        async def start(stack):
            pod = await stack.enter_async_context(pods.started(manifest))
            connecting = guest_sandbox(pod, guest, environment, Launch(), settings)
            return await stack.enter_async_context(connecting)

        async def work(seconds):
            exits = await asyncio.gather(*(each.run(["sleep", seconds]) for each in sandboxes))
            assert not any(each.code for each in exits)

        async with measured("before", api):
            pass
        async with measured("start", api):
            sandboxes = await asyncio.gather(*map(start, stacks))
        async with measured("work", api):
            await work("60")
        async with measured("restart", api):
            await api.request("POST", "/restart")
            await work("0")
        async with measured("end", api):
            await asyncio.gather(*(stack.aclose() for stack in stacks))
        await pods.close()
        await api.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=["overhead", "simulate", "serve"])
    parser.add_argument("--pods", type=int, default=5000, help="for `simulate`")
    parser.add_argument("--rounds", type=int, default=10, help="for `overhead`")
    arguments = parser.parse_args()
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with tempfile.TemporaryDirectory() as scratch:
        uvloop.run(globals()[arguments.which](Path(scratch), arguments))
