"""A private view: the sandbox's own mounts, with empty folders laid over a few places."""

import contextlib
import os
from pathlib import Path
from typing import Any

from . import linux
from .target import enter, myself
from .worker import Caller, Wrecked, is_the_hosts


def hold(request: dict[str, Any], caller: Caller) -> None:
    """Keep the view alive until the caller finishes. The sandbox cannot see this process."""
    holder = myself()
    proc = os.open("/proc/self", os.O_RDONLY)
    folders = [Path(folder) for folder in request["folders"]]
    enter(request["target"], ("user", "mnt"))
    shared = os.open("ns/mnt", os.O_RDONLY, dir_fd=proc)
    with contextlib.ExitStack() as undo:
        for path in sorted({path for folder in folders for path in (folder, *folder.parents[:-1])}):
            if not os.path.lexists(path):
                undo.callback(remove_if_empty, path)
            pin(path)
            undo.callback(unpin, path)
        linux.unshare_mounts()
        undo.callback(linux.call, "setns", shared, 0)
        for folder in folders:
            linux.mount("tmpfs", str(folder), kind="tmpfs", options="mode=777")
        caller.send(holder)
        for check in caller:  # An answer shows that the view is still held.
            caller.send(check)


def pin(path: Path) -> None:
    """Make `path` a real folder and a mount point, which the sandbox can neither rename nor
    remove. If it could, the view's mount would go with it and the name would be the sandbox's."""
    problem = "something keeps replacing it"
    for _ in range(1000):  # something may be fighting over the name
        try:
            if path.is_symlink() or not path.is_dir():
                path.unlink(missing_ok=True)
                path.mkdir()
            folder = os.open(path, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError as error:
            if is_the_hosts(error):
                raise
            problem = error.strerror or problem
            continue
        os.fchdir(folder)
        os.close(folder)
        # The folder may have been removed. Any other refusal is the host's doing.
        with contextlib.suppress(FileNotFoundError):
            linux.mount(".", ".", linux.MS_BIND | linux.MS_REC)
            wait_for_renames(path.parent)
            if os.path.samestat(Path().stat(), path.lstat()):
                return
    raise Wrecked(f"{path} cannot be made: {problem}")


def wait_for_renames(folder: Path) -> None:
    """A mount does not stop a rename that the kernel has already allowed. Such a rename holds
    its folder's lock until it is done, and reading the folder waits for that lock."""
    with os.scandir(folder) as entries:
        next(entries, None)


def unpin(path: Path) -> None:
    with contextlib.suppress(OSError):
        linux.call("umount2", str(path), linux.MNT_DETACH)


def remove_if_empty(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.rmdir()
