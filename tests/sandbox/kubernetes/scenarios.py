"""What `test_cluster.py` tries on the real cluster. Each scenario has a namespace to itself."""

import asyncio
import json
import os
import re
import shlex
import sys
import tempfile
import uuid
from pathlib import Path

import pytest

from tapdeck import load_run
from tapdeck.errors import UsageError
from tapdeck.models.scripted import ScriptedModel
from tapdeck.rollout.failure import Fault
from tapdeck.sandbox.base import Launch
from tests.cli.command import finish, start, tapdeck
from tests.engine.fixtures import BASE_IMAGE
from tests.runner.kit import (
    OFFLINE,
    TINY_AGENT,
    by_turn,
    make_task,
    outcome,
    running,
    shell,
    write_task,
)
from tests.sandbox.conftest import dockerfile, environment, eventually, opened
from tests.sandbox.faults import context_of
from tests.sandbox.kubernetes.cluster import ROOT, SCRIPT, SMALL, example, until

SOLVES = by_turn(shell("touch done"), "Done.")
SOLVED = ("scored", "completed", 1, None)
TINY_IMAGE = f"""FROM {BASE_IMAGE} AS full
WORKDIR /usr/bin
RUN set -- bash sh cat chmod env grep gzip head id ls mkdir rm sleep tar timeout touch \\
    && mkdir -p /tiny/usr/bin && ln -s usr/bin /tiny/bin && cp -L "$@" /tiny/usr/bin \\
    && cp -L --parents $(ldd "$@" | grep -o '/lib[^ ]*' | sort -u) /etc/passwd /etc/group /tiny
FROM scratch
COPY --from=full /tiny /
RUN mkdir -m 1777 /tmp /var /var/tmp
"""
"""Pushing the whole base image would take most of the test's time."""


def in_pods(script, namespace, *, template=None, **settings):
    settings |= namespace.settings(**template or {})
    return running(script, namespace.folder, "kubernetes", **settings)


def after(action, script):
    """The model takes `action` in the middle of its first turn, and then follows `script`."""
    actions = [action]

    async def play(body):
        if actions and body.get("tools"):
            await actions.pop()()
        return script(body)

    return play


def documented(command, **replacements):
    """The arguments of the docs' first example that starts so."""
    page = (ROOT / "docs/kubernetes.md").read_text().replace("\\\n", "")
    line = re.search(rf"tapdeck ({command} [^)\n]*)", page)[1]
    line = line.replace("registry.example.com", os.environ["TAPDECK_IMAGE_REGISTRY"])
    for old, new in replacements.items():
        line = line.replace(old, new)
    return shlex.split(line)


async def filled_volume(namespace, agent):
    folder = namespace.folder / "volume"
    assert (await tapdeck("push", "--agent", agent, "--volume", folder)).code == 0
    return [{"name": "tapdeck-agent", "hostPath": {"path": str(folder)}}]


async def push(namespace):
    """The docs' commands. The run needs no engine, and a second push has nothing left to do."""
    toml = OFFLINE.replace(f'docker_image = "{BASE_IMAGE}"\n', "")
    task = write_task(namespace.folder / "task", toml, {"environment/Dockerfile": TINY_IMAGE})
    changes = {"starter": str(task), "--agent pi": "--agent oracle"}
    first = await tapdeck(*documented("push", **changes))
    assert (first.code, first.err.count("Pushing")) == (0, 2), first.err
    second = await tapdeck(*documented("push", **changes))
    assert (second.code, second.out, "Pushing" in second.err) == (0, first.out, False)
    changes |= {"$agent": first.out.strip(), "--upstream http://localhost:8000/v1": ""}
    command = [*documented("run", **changes), *namespace.flags(), f"--out={namespace.folder}/run"]
    ended = await tapdeck(*command, env={"DOCKER_HOST": f"unix://{namespace.folder}/no-engine"})
    assert ended.code == 0, ended.err
    assert [each.reward for each in load_run(namespace.folder / "run").attempts] == [1]


async def pi_through_a_restart(namespace):
    """The API server is killed while a reply streams to real Pi."""
    volumes = await filled_volume(namespace, "pi")
    restarts = []

    async def restart_soon():
        await asyncio.sleep(0.3)
        process = await asyncio.create_subprocess_exec(SCRIPT, "restart-api")
        assert await process.wait() == 0

    async def begin():
        restarts.append(asyncio.create_task(restart_soon()))

    words = " ".join(map(str, range(100)))
    writes = shell("echo 'Hello, world!' > hello.txt", text=words, pace=0.05)
    servers = []

    def script(body):
        servers.append(Path(os.environ["CLUSTER_FOLDER"], "api.pid").read_text())
        return by_turn(writes, "Done.")(body)

    async with ScriptedModel(after(begin, script)) as model:
        task = ["starter", "--include=write-file", f"--image={BASE_IMAGE}"]
        agent = ["--agent=pi", f"--upstream={model.url}", "--splice"]
        flags = namespace.flags(check_network=True, volumes=volumes)
        ended = await tapdeck("run", *task, *agent, *flags, f"--out={namespace.folder}/run")
    assert ended.code == 0, ended.err
    await restarts[0]
    assert servers[-2] != servers[-1]
    [rollout] = load_run(namespace.folder / "run").attempts
    assert outcome(rollout) == SOLVED
    assert [call.outcome for call in rollout.tape.calls] == ["answered", "answered"]
    [sequence] = rollout.sequences
    assert sum(sequence.loss_mask) == rollout.usage.completion_tokens > 0
    assert rollout.notes["outages"]["count"] >= 1
    assert "upload" not in ended.err.lower()


async def eviction(namespace):
    async def evict():
        [pod] = await namespace.pods()
        name = pod["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        await namespace.admin.request("POST", namespace.path(f"pods/{name}/eviction"), eviction)

    script = after(evict, by_turn(shell("sleep 2; touch done"), "Done."))
    async with in_pods(script, namespace, retries=1) as (_, runner):
        await runner.run(make_task(namespace.folder))
    run = load_run(namespace.folder / "run")
    assert [outcome(each) for each in run.attempts] == [("masked", None, None, "sandbox"), SOLVED]
    assert run.attempts[0].failure.kind == "evicted"
    assert [each.reward for each in run.rollouts] == [1]


async def preemption(namespace):
    """The second attempt is pending for longer than the agent may take, and is still scored."""
    limit = 20
    seat = {"limits": {f"example.com/{namespace.name}": "1"}} | SMALL
    node = await namespace.admin.request("GET", "/api/v1/nodes/localhost")
    node["status"]["capacity"] |= seat["limits"]
    node["status"]["allocatable"] |= seat["limits"]
    del node["metadata"]["resourceVersion"]
    await namespace.admin.request("PUT", "/api/v1/nodes/localhost/status", node)
    priority = {"metadata": {"name": namespace.name}, "value": 1000}
    await namespace.admin.request("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", priority)

    async def preempt():
        container = {"name": "urgent", "image": BASE_IMAGE, "args": ["sleep", str(limit + 10)]}
        spec = {"containers": [container | {"resources": seat}], "restartPolicy": "Never"}
        await namespace.add("Pod", "urgent", spec | {"priorityClassName": namespace.name})

    script = after(preempt, by_turn(shell("sleep 2; touch done"), "Done."))
    template = {"container": {"resources": seat}}
    settings = {"template": template, "retries": 1, "timeout": limit}
    async with in_pods(script, namespace, **settings) as (_, runner):
        await runner.run(make_task(namespace.folder))
    first, second = load_run(namespace.folder / "run").attempts
    assert (first.status, first.failure.kind) == ("masked", "preempted")
    assert outcome(second) == SOLVED
    assert second.timing.setup > limit > second.timing.agent


async def own_memory_limit(namespace):
    script = by_turn(shell("tail /dev/zero; [ $? = 137 ] && touch done"), "Done.")
    async with in_pods(script, namespace, memory_mb=128) as (_, runner):
        rollout = await runner.run(make_task(namespace.folder))
    # With control groups version 2, the whole container is killed.
    assert outcome(rollout) in (SOLVED, ("scored", "agent_error", 0, "verifier"))


async def own_disk_limit(namespace):
    script = by_turn(shell("touch done; head -c 80M /dev/zero > large; sleep 600"), "Done.")
    template = {"container": {"resources": SMALL | {"limits": {"ephemeral-storage": "50Mi"}}}}
    async with in_pods(script, namespace, template=template) as (_, runner):
        rollout = await runner.run(make_task(namespace.folder))
    assert outcome(rollout) == ("scored", "agent_error", 0, "verifier")


async def quota(namespace):
    """The quota is added once a pod runs, because a count can miss a pod that is being made."""
    second = []

    async def start_a_second():
        await namespace.add("ResourceQuota", "one", {"hard": {"pods": "1", "limits.memory": "3Gi"}})
        await until(namespace.is_full)
        second.append(asyncio.create_task(runner.run(task)))
        await eventually(lambda: context_of(runner).backend._pods._has_met_quota)
        assert len(await namespace.pods()) == 1

    task = make_task(namespace.folder)
    async with in_pods(after(start_a_second, SOLVES), namespace) as (_, runner):
        rollouts = [await runner.run(task), await second[0]]
        too_large = make_task(namespace.folder, OFFLINE + "memory_mb = 4096\n")
        refused = await runner.run(too_large)
    assert [outcome(each) for each in rollouts] == [SOLVED, SOLVED]
    assert (refused.status, "exceeded quota" in refused.failure.message) == ("masked", True)


async def kill_and_resume(namespace):
    task = write_task(namespace.folder / "task")
    out = namespace.folder / "run"

    async def kill():
        process.kill()

    async with ScriptedModel(after(kill, SOLVES)) as model:
        agent = ["--agent=command", f"--agent-command={TINY_AGENT}", f"--upstream={model.url}"]
        process = await start("run", task, *agent, *namespace.flags(), f"--out={out}")
        assert (await finish(process)).code == -9
        assert len(await namespace.pods()) == 1
        cleaned = await tapdeck("clean", "--sandbox=kubernetes", "--kube-context", namespace.name)
        assert (cleaned.code, len(await namespace.pods())) == (0, 1)  # It may be a living run's.
        ended = await tapdeck("resume", out)
    assert (ended.code, "Removed 1 leftovers" in ended.err) == (0, True), ended.err
    assert [each.reward for each in load_run(out).attempts] == [1]


async def deadline_and_clean(namespace):
    async with (
        opened("kubernetes", **namespace.settings(), pod_deadline=900) as backend,
        backend.start(environment(), Launch()) as sandbox,
    ):
        [pod] = await namespace.pods()
        assert pod["spec"]["activeDeadlineSeconds"] == 900
        pod["spec"]["activeDeadlineSeconds"] = 1
        del pod["metadata"]["resourceVersion"]
        await namespace.admin.request("PUT", namespace.path(f"pods/{pod['metadata']['name']}"), pod)
        with pytest.raises(Fault) as raised:
            await sandbox.run("sleep 600")
        assert raised.value.failure.kind == "pod_deadline"
        assert len(await namespace.pods()) == 1
        command = documented("clean", lab=namespace.name)
        assert (await tapdeck(*command, "--kube-context", namespace.name)).code == 0
        assert await namespace.pods() == []


async def what_a_pod_gets(namespace):
    secret = uuid.uuid4().hex
    text = f"{TINY_IMAGE}ENV FROM_IMAGE=1\nUSER nobody\n"
    text += 'ENTRYPOINT ["sh", "-c", "touch /tmp/entered; exec \\"$@\\"", "-"]\n'
    wanted = {"env": {"TOKEN": secret}, "cpus": 0.5, "memory_mb": 300, "storage_mb": 100}
    task = dockerfile(namespace.folder / "context", text, **wanted)
    settings = namespace.settings() | {"image_registry": os.environ["TAPDECK_IMAGE_REGISTRY"]}
    async with opened("kubernetes", **settings) as backend:
        assert (await backend.prepare(task)).glibc == (2, 36)
        async with backend.start(task, Launch()) as sandbox:
            [pod] = await namespace.pods()
            said = await sandbox.run('echo "$TOKEN" "$FROM_IMAGE" "$(id -un)" /tmp/enter*')
            token = await sandbox.run("ls /var/run/secrets/kubernetes.io")
            connect = "timeout 2 bash -c ': < /dev/tcp/10.96.0.1/443'"
            to_api_server = await sandbox.run(connect)
        public = task.model_copy(update={"network": type(task.network)(mode="public")})
        async with backend.start(public, Launch()) as sandbox:
            assert (await sandbox.run(connect.replace("timeout 2", ""))).code == 0
        with pytest.raises(Fault, match="cannot pull") as raised:
            await backend.prepare(environment(image=f"{settings['image_registry']}/missing:1"))
    assert raised.value.failure.kind == "image_unavailable"
    assert said.output.split() == [secret, "1", "nobody", "/tmp/entered"]
    assert "No such file" in token.output
    assert to_api_server.code == 124
    assert secret not in json.dumps(pod)
    limits = pod["spec"]["containers"][0]["resources"]["limits"]
    assert limits == {"cpu": "500m", "memory": "300Mi", "ephemeral-storage": "1124Mi"}


async def restricted_with_a_volume(namespace):
    """No root and no capability, with the guest on a volume that `push` filled."""
    volumes = await filled_volume(namespace, "oracle")
    security = {"runAsUser": 1000, "runAsNonRoot": True, "allowPrivilegeEscalation": False}
    security |= {"capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"}}
    template = {
        "container": {"securityContext": security},
        "volumes": volumes,
    }
    task = make_task(namespace.folder, OFFLINE.replace("/app", "/tmp"))
    script = by_turn(shell('[ "$UID" = 1000 ] && touch done'), "Done.")
    async with in_pods(script, namespace, template=template) as (_, runner):
        assert outcome(await runner.run(task)) == SOLVED
    async with opened("kubernetes", **namespace.settings(**template)) as backend:
        other_agent = Launch({"/opt/tapdeck/other": namespace.folder / "task"})
        with pytest.raises(UsageError, match="another agent or version"):
            await backend.start(environment(workdir="/tmp"), other_agent).__aenter__()


async def contract(namespace):
    settings = json.dumps(namespace.settings(), default=str)
    with tempfile.TemporaryDirectory() as short:  # It will hold a socket.
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "pytest", "-q", f"--basetemp={short}"),
            Path(__file__).with_name("contract.py"),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env=os.environ | {"CONTRACT_SETTINGS": settings},
        )
        ended = await finish(process)
    assert ended.code == 0, ended.out


async def unenforced(namespace):
    """The test cluster ignores the policies of a namespace with such a name."""
    async with opened("kubernetes", **namespace.settings(check_network=True)) as backend:
        with pytest.raises(UsageError, match="does not enforce NetworkPolicies"):
            await backend.prepare(environment())


async def refusals(namespace):
    async def refused(match, **settings):
        with pytest.raises(UsageError, match=match):
            async with opened("kubernetes", **settings) as backend:
                await backend.prepare(environment())

    await refused("may not: create pods", **namespace.settings(), kube_namespace="default")
    await refused('unknown field "spec.nodeSelectors"', **namespace.settings(nodeSelectors={}))
    opens_all = {"podSelector": {}, "policyTypes": ["Egress"], "egress": [{}]}
    await namespace.add("NetworkPolicy", "open", opens_all, "networking.k8s.io/v1")
    await refused("NetworkPolicy open would let", **namespace.settings(check_network=True))


async def job(namespace):
    """The example's Job, with this machine's Python in place of its image, and the oracle."""
    claim, evaluation = example("job.yaml")
    for thing in (claim, evaluation, *example("trainer.yaml")):
        await namespace.create(thing, dryRun="All")
    folders = {ROOT, Path(sys.prefix), Path(sys.base_prefix)} - {Path("/usr")}
    write_task(namespace.folder / "task")
    spec = evaluation["spec"]["template"]["spec"]
    [container] = spec["containers"]
    flags = [flag for flag in namespace.flags() if "context" not in flag]
    spec["volumes"] = [{"name": "runs", "emptyDir": {}}]
    for number, folder in enumerate([*folders, namespace.folder]):
        spec["volumes"].append({"name": f"host-{number}", "hostPath": {"path": str(folder)}})
        mount = {"name": f"host-{number}", "mountPath": str(folder), "readOnly": True}
        container["volumeMounts"].append(mount)
    kept = [flag for flag in container["args"][2:] if not flag.startswith(("--agent", "--up"))]
    container |= {
        "image": BASE_IMAGE,
        "command": [sys.executable, "-m", "tapdeck"],
        "args": ["run", str(namespace.folder / "task"), "--agent=oracle", *kept, *flags],
        "workingDir": str(ROOT),
        "resources": {},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    evaluation["spec"]["backoffLimit"] = 0
    await namespace.create(evaluation)

    async def ending():
        pods = await namespace.admin.list(namespace.path("pods"), labelSelector="job-name")
        statuses = [s for pod in pods["items"] for s in pod["status"].get("containerStatuses", ())]
        return statuses and statuses[0]["state"].get("terminated")

    ended = await until(ending)
    assert ended["exitCode"] == 0, ended


TOGETHER = [push, eviction, preemption, own_memory_limit, own_disk_limit, quota, kill_and_resume]
TOGETHER += [deadline_and_clean, what_a_pod_gets, restricted_with_a_volume, unenforced, refusals]
TOGETHER += [job, contract]
ALONE = [pi_through_a_restart]
