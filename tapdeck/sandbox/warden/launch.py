"""Starting bubblewrap, in a user namespace whose root is nobody special on the host."""

import contextlib
import json
import os
import shutil
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import cgroups, linux, status
from .seccomp import FILTER
from .target import become, describe, identify, open_process
from .worker import Caller, fork, wait_for

UNUSED_IDS = 1_879_048_192
"""Where a real root's sandboxes get their ids: above what useradd and systemd hand out."""


def hold_users(request: dict[str, Any], caller: Caller) -> None:
    """Make the user namespace that all sandboxes share, and keep it until the caller finishes."""
    pid, (go, ready) = os.getpid(), os.pipe()

    def map_from_outside() -> int:
        return map_ids(pid, request["ranges"]) if os.read(go, 1) else 1

    mapper = fork(map_from_outside, keep=(go,))
    linux.call("unshare", linux.CLONE_NEWUSER)
    os.write(ready, b"!")
    if wait_for(mapper):
        raise RuntimeError("cannot map ids into a user namespace")
    many = "65535" in Path("/proc/self/uid_map").read_text().split()
    caller.send(identify(pid) | {"many": many})
    caller.wait()


def map_ids(pid: int, ranges: dict[str, Any]) -> int:
    own = {"uid": os.getuid(), "gid": os.getgid()}
    for kind, root in own.items():
        path = Path(f"/proc/{pid}/{kind}_map")
        if own["uid"] == 0:
            path.write_text(f"0 {UNUSED_IDS} 1\n1 {UNUSED_IDS + 1} 65535")
        elif ranges and shutil.which(f"new{kind}map"):
            mapping = (pid, 0, root, 1, 1, ranges[kind], 65535)
            run_program([f"new{kind}map", *map(str, mapping)])
        else:
            path.with_name("setgroups").write_text("deny")
            path.write_text(f"0 {root} 1")
    return 0


def join_users(users: dict[str, Any]) -> None:
    linux.call("setns", os.open("ns/user", os.O_RDONLY, dir_fd=open_process(users)), 0)


def maintain(request: dict[str, Any], caller: Caller) -> None:
    """Run a host's program on a folder of the cache, as the root of the sandboxes."""
    if os.getuid() == 0:
        os.chown(request["folder"], UNUSED_IDS, UNUSED_IDS)
    os.chdir(request["folder"])
    os.dup2(os.open(request["stdin"], os.O_RDONLY), 0)
    join_users(request["users"])
    become(0, 0, [])
    run_program(request["argv"])
    caller.send({})


def run_program(argv: list[str]) -> None:
    """Without `subprocess`, whose import would slow every fork."""
    errors, stderr = os.pipe()
    pid = os.posix_spawnp(
        argv[0], argv, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, stderr, 2)]
    )
    os.close(stderr)
    with os.fdopen(errors, "rb") as file:
        complaint = file.read()
    if wait_for(pid):
        raise RuntimeError(os.fsdecode(complaint[-1000:]))


def launch(request: dict[str, Any], caller: Caller) -> None:
    """Start a sandbox and describe it. End it when the caller finishes or dies."""
    with contextlib.ExitStack() as undo:
        groups: set[Path] = set()
        for controller, parent in request["cgroup_parents"].items():
            if request["limits"][controller]:
                if (folder := Path(parent, request["name"])) not in groups:
                    folder.mkdir()
                    groups.add(folder)
                    undo.callback(cgroups.remove, folder)
                cgroups.limit(folder, controller, request["limits"])
        (stdin, _), (output, stdout), (info, info_sink) = os.pipe(), os.pipe(), os.pipe()
        pipes = (stdin, stdout, info_sink)
        child = fork(lambda: run_bwrap(request, [*map(str, groups)], *pipes), keep=pipes)
        undo.callback(wait_for, child)
        for descriptor in pipes:
            os.close(descriptor)
        with os.fdopen(output, errors="replace") as lines:
            complaint = "".join(iter(lambda: lines.readline() or "ready\n", "ready\n"))
        try:
            # bubblewrap leaves the bounding set full, and forbids gaining privileges instead.
            first = describe(json.loads(os.read(info, 4096))["child-pid"], "CapPrm")
            process = open_process(first)
            undo.callback(kill, process)
        except (ValueError, OSError):
            os.kill(child, signal.SIGKILL)
            raise RuntimeError(complaint.strip() or "bwrap ended without a word") from None
        if complaint:
            raise RuntimeError(complaint.strip())
        memory_kills = status.memory_kill_counter(first)
        caller.send(first)
        status.answer_checks(caller, process, memory_kills, lambda: killing(child, memory_kills))


def killing(bwrap: int, memory_kills: Callable[[], int]) -> status.Finding:
    """The sandbox cannot signal bubblewrap itself, but can use up the memory that they share."""
    ended = os.waitid(os.P_PID, bwrap, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if not ended or ended.si_code != os.CLD_KILLED:
        return None
    if ended.si_status == signal.SIGKILL and memory_kills():
        return None
    message = f"bubblewrap was ended from outside, by signal {ended.si_status}."
    return {"kind": "killed", "message": message}


def kill(process: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        signal.pidfd_send_signal(process, signal.SIGKILL)


def run_bwrap(
    request: dict[str, Any], groups: list[str], stdin: int, stdout: int, info: int
) -> None:
    for source, standard in ((stdin, 0), (stdout, 1), (stdout, 2)):
        os.dup2(source, standard)
    cgroups.join(groups)
    join_users(request["users"])
    # The new root may be unable to walk to the cache, so each source is first bound in plain view.
    linux.unshare_mounts()
    sources = [os.open(source, os.O_PATH) for source in request["sources"]]
    program = os.open(request["argv"][0], os.O_PATH)
    become(0, 0, [])
    linux.mount("tmpfs", "/mnt", kind="tmpfs")
    for number, source in enumerate(sources):
        Path(f"/mnt/{number}").mkdir()
        os.fchdir(source)
        linux.mount(".", f"/mnt/{number}", linux.MS_BIND | linux.MS_REC)
    os.chdir("/")
    seccomp, sink = os.pipe()
    os.write(sink, FILTER)
    os.set_inheritable(seccomp, True)
    os.set_inheritable(info, True)
    options = ["--seccomp", str(seccomp), "--info-fd", str(info)]
    os.execve(program, ["bwrap", *options, *request["argv"][1:]], {})
