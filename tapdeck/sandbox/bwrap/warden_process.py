"""The warden as a process of the host, with the user namespace that its sandboxes share."""

import asyncio
import contextlib
import os
import pwd
import sys
from collections.abc import AsyncIterator
from pathlib import Path

from tapdeck.concurrency import Once, uninterrupted_stack
from tapdeck.rollout.failure import Fault
from tapdeck.sandbox.warden_client import SOURCE, Warden, warden_arguments
from tapdeck.sandbox.warden_sandbox import PATH
from tapdeck.types import Json

MALLOC = {"MALLOC_MMAP_THRESHOLD_": "2000000", "MALLOC_TRIM_THRESHOLD_": "4000000"}
"""Otherwise glibc maps and unmaps memory for each message that the warden reads."""


class WardenProcess:
    """Starts the warden when it is first needed, and again if it or its namespace has died."""

    def __init__(self) -> None:
        self._stack = contextlib.AsyncExitStack()
        self._current: Once[tuple[Warden, Json]] = Once()

    async def get(self) -> tuple[Warden, Json]:
        """The warden, and its description of the user namespace."""
        warden, users = await self._current.get(None, self._start)
        if not warden.is_holding(users):
            self._current.forget(None)
        return await self._current.get(None, self._start)

    async def has_many_users(self) -> bool:
        _, users = await self.get()
        return bool(users["many"])

    async def maintain(self, folder: Path, argv: list[str], stdin: Path | str = os.devnull) -> None:
        """Run a program of the host's in `folder`, as the sandboxes' root."""
        warden, users = await self.get()
        await warden.ask("maintain", users=users, folder=str(folder), argv=argv, stdin=str(stdin))

    async def aclose(self) -> None:
        await self._current.close()
        await self._stack.aclose()

    async def _start(self) -> tuple[Warden, Json]:
        return await self._stack.enter_async_context(start_warden())


def subordinate_ids() -> dict[str, int]:
    """The first of the ids that this user may lend to a sandbox's other users, if there are any."""
    found = {}
    with contextlib.suppress(OSError, KeyError, ValueError):
        names = (str(os.getuid()), pwd.getpwuid(os.getuid()).pw_name)
        for kind in ("uid", "gid"):
            for line in Path(f"/etc/sub{kind}").read_text().splitlines():
                owner, _, id_range = line.partition(":")
                first, _, count = id_range.partition(":")
                if owner in names and int(count) >= 65535:
                    found[kind] = int(first)
    return found if len(found) == 2 else {}


@contextlib.asynccontextmanager
async def start_warden() -> AsyncIterator[tuple[Warden, Json]]:
    async with uninterrupted_stack() as stack:
        # A session of its own keeps Ctrl-C away. It ends when its input closes.
        process = await asyncio.create_subprocess_exec(
            sys.executable,
            *warden_arguments(SOURCE.parent),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env={"PATH": PATH, "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""), **MALLOC},
            cwd="/",
            start_new_session=True,
        )
        assert process.stdout and process.stdin
        warden = Warden(process.stdout, process.stdin)
        stack.push_async_callback(process.wait)
        stack.push_async_callback(warden.close)
        if not await warden.started():
            raise Fault("sandbox", "engine_error", "The process that works the sandboxes failed.")
        users = await stack.enter_async_context(warden.hold("users", ranges=subordinate_ids()))
        yield warden, users
