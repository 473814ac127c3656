"""The warden's first process, which forks a worker for each request.

A fork, and each page that either side then writes, costs more than most requests do. So this
process stays small and does nothing else. It never imports asyncio, threading or subprocess, and
leaves all that is read and written to a child, the server.
"""

import contextlib
import gc
import os
import signal
import socket

from . import command, files, launch, linux, network, target, terminal, view
from .worker import Caller, allow_all_descriptors, fork, start_worker

OPERATIONS = {
    "attach": target.attach,
    "run": command.run,
    "terminal": terminal.run,
    "kill": command.kill,
    "files": files.serve,
    "get": files.get,
    "view": view.hold,
    "listen": network.listen,
    "set_egress": network.set_egress,
    "block_ranges": network.block_ranges,
    "users": launch.hold_users,
    "launch": launch.launch,
    "maintain": launch.maintain,
}


def main() -> None:
    allow_all_descriptors()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the workers
    os.umask(0o022)
    server, supplier = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with supplier:
        fork(lambda: run_server(supplier), keep=(supplier.fileno(),))
    for descriptor in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    with contextlib.suppress(ConnectionError):
        supply_workers(server)


def run_server(supplier: socket.socket) -> None:
    linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
    gc.enable()  # which `fork` disabled
    from .server import serve

    serve(supplier, work)


def supply_workers(server: socket.socket) -> None:
    """Keep one worker ready, until the server ends. It asks for the next as it takes one."""
    while True:
        try:
            with start_worker(work) as worker:
                socket.send_fds(server, [b"!"], [worker.fileno()])
        except OSError:
            server.send(b"!")  # with no worker
        if not server.recv(1):
            return


def work(caller: Caller) -> None:
    target.myself()  # ahead of the request, as most need it and all need the pages that it writes
    if request := caller.receive_request():
        OPERATIONS[request["operation"]](request, caller)
