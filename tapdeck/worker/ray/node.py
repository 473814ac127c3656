"""The Ray actor on each node: a `LocalWorker`, with its own proxy and sandboxes.

Errors for users are returned, as Ray would wrap a raised one in a traceback.
"""

import asyncio
import io
import itertools
import os
import pickle
import shutil
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tapdeck.cache import filled_once
from tapdeck.concurrency import cancel_all
from tapdeck.errors import TapdeckError, UsageError
from tapdeck.rollout.failure import Fault
from tapdeck.worker import result_archive
from tapdeck.worker.base import AttemptSpec, PolicyUpdate, WorkerInfo
from tapdeck.worker.local import LocalWorker
from tapdeck.worker.ray import tapes, task_archive

IDLE_UPLOADS = 256
"""A node keeps the files of so many tasks that it is not running."""


@dataclass(frozen=True)
class Upload:
    """A task or the settings, on the way to a node."""

    pickled: bytes
    files: dict[Path, tuple[str, Any]]
    """Each root's hash, and its archive in Ray's object store. A node fetches it once."""


class Node:
    def __init__(self) -> None:
        self._stack = AsyncExitStack()
        scratch = tempfile.TemporaryDirectory(prefix="tapdeck-node-")
        self._folder = Path(self._stack.enter_context(scratch))
        self._work: dict[str, asyncio.Task[Any]] = {}
        self._cancelled: set[str] = set()
        self._ending: set[str] = set()
        """Attempts whose files are being removed, so that a tape may have lost its arrays."""
        self._users: Counter[Path] = Counter()
        """Of each unpacked upload. The one that was released longest ago is first."""

    async def open(
        self, owner: str, settings: Upload, variables: dict[str, str]
    ) -> tuple[WorkerInfo, int] | TapdeckError:
        os.environ.update(variables)
        try:
            worker = LocalWorker(await self._stack.enter_async_context(self._using(settings)))
            self._worker = await self._stack.enter_async_context(
                worker.running(owner, self._folder)
            )
        except TapdeckError as error:
            return error
        return worker.info, worker.capacity

    async def capacity(self) -> int:
        return self._worker.capacity

    async def close(self) -> None:
        await cancel_all(set(self._work.values()))
        await self._stack.aclose()

    async def check(self, tasks: list[Upload]) -> TapdeckError | None:
        try:
            async with AsyncExitStack() as stack:
                found = [await stack.enter_async_context(self._using(task)) for task in tasks]
                await self._worker.check(found)
        except TapdeckError as error:
            return error
        return None

    async def attempt(self, spec: AttemptSpec, task: Upload) -> bytes | TapdeckError | None:
        """The attempt's result archive, or None if it was cancelled."""
        work = self._begin(spec.id, self._attempt(spec, task))
        await asyncio.wait([work])
        return None if work.cancelled() else work.result()

    async def _attempt(self, spec: AttemptSpec, task: Upload) -> bytes | TapdeckError:
        folder = self._folder / "rollouts" / spec.id
        file = io.BytesIO()
        try:
            async with self._using(task) as found:
                spec = replace(spec, task=found)
                await self._worker.check([spec.task])
                rollout = await self._worker.attempt(spec, folder)
            image = self._worker.info.images.pop(spec.task.name, None)
            await asyncio.to_thread(result_archive.pack, rollout, image, folder, file)
        except TapdeckError as error:
            return error
        finally:
            self._ending.add(spec.id)
            try:
                await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
            finally:
                self._ending.remove(spec.id)
        return file.getvalue()

    async def new_on_tapes(self, held: dict[str, tapes.Sizes]) -> dict[str, list[tapes.Tail]]:
        """For each attempt, what the driver does not hold yet."""
        return {
            key: tapes.read_tails(self._folder / "rollouts" / key, sizes)
            for key, sizes in held.items()
            if key not in self._ending
        }

    async def cancel_attempt(self, key: str, held: tapes.Sizes) -> list[tapes.Tail]:
        """Returns the rest of its tape."""
        new = await self.new_on_tapes({key: held})
        await self.cancel(key)
        return new.get(key, [])

    async def images_among(self, names: set[str]) -> set[str]:
        found = await asyncio.gather(*map(self._has_image, names))
        return set(itertools.compress(names, found))

    async def _has_image(self, name: str) -> bool:
        with suppress(Fault, OSError):
            return await self._worker.has_image(name)
        return False

    async def fetch_ahead(self, key: str, task: Upload) -> None:
        """Fetch a task's images, and keep them until `cancel(key)`."""

        async def hold() -> None:
            # If this fails, so will the task's attempts, which report it.
            with suppress(Fault, TapdeckError, OSError):
                async with self._using(task) as found, self._worker.fetch_ahead(found):
                    await asyncio.Future()
            await asyncio.Future()

        self._begin(key, hold())

    async def pause(self, key: str, reissue: bool) -> None:
        """Returns once paused. `cancel(key)` ends the pause."""
        is_paused = asyncio.get_running_loop().create_future()

        async def hold() -> None:
            async with self._worker.paused(reissue=reissue):
                is_paused.set_result(None)
                await asyncio.Future()

        work = self._begin(key, hold())
        await asyncio.wait([work, is_paused], return_when=asyncio.FIRST_COMPLETED)

    async def cancel(self, key: str) -> None:
        """Returns once the work has cleaned up."""
        if key in self._work:
            await cancel_all({self._work[key]})
        else:  # Ray does not keep the order of an asynchronous actor's calls.
            self._cancelled.add(key)

    async def switch(self, policy: PolicyUpdate) -> None:
        await self._worker.switch(policy)

    def _begin(self, key: str, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._work[key] = task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._work.pop(key))
        if key in self._cancelled:
            self._cancelled.remove(key)
            task.cancel()
        return task

    @asynccontextmanager
    async def _using(self, upload: Upload) -> AsyncIterator[Any]:
        folders = [self._place(root, digest) for root, (digest, _) in upload.files.items()]
        self._users.update(folders)
        try:
            yield await self._download(upload)
        finally:
            for folder in folders:
                self._users[folder] = self._users.pop(folder) - 1
            idle = [folder for folder, users in self._users.items() if not users]
            for folder in idle[:-IDLE_UPLOADS]:
                del self._users[folder]
                shutil.rmtree(folder, ignore_errors=True)
                Path(f"{folder}.lock").unlink(missing_ok=True)

    def _place(self, root: Path, digest: str) -> Path:
        return self._folder / f"{digest[:32]}-{root.name[:100]}"

    async def _download(self, upload: Upload) -> Any:
        try:
            model = pickle.loads(upload.pickled)
        except (ImportError, AttributeError) as error:
            raise UsageError(f"A node lacks a task's code ({error}). Install it there.") from None
        places = {root: await self._fetch(root, *file) for root, file in upload.files.items()}
        return task_archive.moved(model, places)

    async def _fetch(self, root: Path, digest: str, archive: Any) -> Path:
        name = root.name or task_archive.INSIDE

        async def fill(folder: Path) -> None:
            await asyncio.to_thread(task_archive.unpack, await archive, name, folder)

        return await filled_once(self._place(root, digest), fill) / name
