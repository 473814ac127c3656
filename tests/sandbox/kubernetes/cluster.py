"""The test cluster, and namespaces in it where tapdeck has only the example's Role."""

import asyncio
import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import yaml

from tapdeck.sandbox.kubernetes.api import Api, ApiFailed
from tapdeck.sandbox.kubernetes.pods import is_over_quota
from tapdeck.sandbox.kubernetes.settings import KubernetesSettings
from tests.needs import need

ROOT = Path(__file__).parents[3]
SCRIPT = ROOT / "tests/engine/cluster.sh"
EXAMPLES = ROOT / "examples/kubernetes"
PROGRAMS = ["etcd", "kube-apiserver", "kubelet", "kubectl", "docker-registry", "/usr/lib/cni/ptp"]
SMALL = {"requests": {"memory": "64Mi", "ephemeral-storage": "10Mi"}}
"""So that all the scenarios' pods fit on the node at once."""


@contextlib.contextmanager
def started_cluster(monkeypatch):
    """Use the cluster that runs in CLUSTER_FOLDER, or start one and stop it afterwards."""
    need(os.geteuid() == 0 and all(map(shutil.which, PROGRAMS)), f"root and {PROGRAMS}")
    with tempfile.TemporaryDirectory(prefix="k8s") as scratch:
        folder = os.environ.get("CLUSTER_FOLDER", f"{scratch}/cluster")
        monkeypatch.setenv("CLUSTER_FOLDER", folder)
        was_running = Path(folder).exists()
        try:
            for line in subprocess.check_output([SCRIPT, "start"], text=True).splitlines():
                monkeypatch.setenv(*line.removeprefix("export ").split("="))
            yield
        finally:
            if not was_running:
                subprocess.run([SCRIPT, "stop"], check=True)


def example(name):
    return list(yaml.safe_load_all((EXAMPLES / name).read_text()))


async def until(condition):
    """The test's own time limit ends a wait that is in vain."""
    while not (found := await condition()):
        await asyncio.sleep(0.3)
    return found


@dataclass
class Namespace:
    """Its methods act as the cluster's administrator."""

    admin: Api
    name: str
    folder: Path

    def path(self, resource, group="v1"):
        root = "api" if group == "v1" else "apis"
        return f"/{root}/{group}/namespaces/{self.name}/{resource}"

    async def create(self, thing, **query):
        resource = f"{thing['kind'].lower()}s".replace("policys", "policies")
        path = self.path(resource, thing["apiVersion"])
        return await self.admin.request("POST", path, thing, fieldValidation="Strict", **query)

    async def add(self, kind, name, spec, group="v1"):
        thing = {"apiVersion": group, "kind": kind, "metadata": {"name": name}, "spec": spec}
        return await self.create(thing)

    async def pods(self):
        return (await self.admin.list(self.path("pods"), labelSelector="tapdeck.owner"))["items"]

    async def has_default_account(self):
        """A controller makes it some time after the namespace. Until then, pods are refused."""
        path = self.path("serviceaccounts")
        return (await self.admin.list(path, fieldSelector="metadata.name=default"))["items"]

    async def is_full(self):
        """Whether a quota refuses one more pod. A new one refuses none until it is counted."""
        container = {"name": "main", "image": "any", "resources": {"limits": {"memory": "1Mi"}}}
        pod = {"metadata": {"name": "trial"}, "spec": {"containers": [container]}}
        try:
            await self.admin.request("POST", self.path("pods"), pod, dryRun="All")
        except ApiFailed as error:
            if not is_over_quota(error):
                raise
            return True
        return False

    def settings(self, container=None, check_network=False, **spec):
        """Those that send a run here, with these fields in its pod template."""
        spec["containers"] = [{"name": "main", "resources": SMALL} | (container or {})]
        template = self.folder / "pod.yaml"
        template.write_text(yaml.safe_dump({"spec": spec}))
        return {
            "kube_context": self.name,
            "pod_template": template,
            "allow_unenforced_network": not check_network,
        }

    def flags(self, **options):
        settings = self.settings(**options)
        flags = ["--sandbox=kubernetes", f"--kube-context={self.name}"]
        flags += [f"--pod-template={settings['pod_template']}"]
        return flags + ["--allow-unenforced-network"] * settings["allow_unenforced_network"]


@contextlib.asynccontextmanager
async def namespaces(names, folder, monkeypatch):
    """From here on, KUBECONFIG has a context for each namespace, and none for the administrator."""
    admin = await Api.open(KubernetesSettings())
    config = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
    config |= {"contexts": [], "users": [], "current-context": names[0]}
    made = [Namespace(admin, name, folder / name) for name in names]
    try:
        for namespace in made:
            namespace.folder.mkdir()
            name = namespace.name
            await admin.request("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
            for thing in example("role.yaml"):
                await namespace.create(thing)
            path = namespace.path("serviceaccounts/tapdeck/token")
            token = (await admin.request("POST", path, {"spec": {}}))["status"]["token"]
            context = {"cluster": "test", "user": name, "namespace": name}
            config["users"].append({"name": name, "user": {"token": token}})
            config["contexts"].append({"name": name, "context": context})
        for namespace in made:
            await until(namespace.has_default_account)
        (folder / "kubeconfig").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(folder / "kubeconfig"))
        yield made
    finally:
        await admin.close()
