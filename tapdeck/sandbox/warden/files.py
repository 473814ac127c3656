"""Copying files in and out, with no program of the sandbox's and no more rights than its root.

A copy is a series of entries, each followed by its file's contents, and then one of the kind `end`.
"""

import contextlib
import fnmatch
import io
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from .accounts import look_up
from .target import become, confine, enter
from .worker import CHUNK, DEEPEST, Caller, Wrecked, is_the_hosts


@contextlib.contextmanager
def inside(target: dict[str, Any] | None, user: str = "") -> Iterator[None]:
    """A guest, or a worker that is inside already, has no `target`."""
    if target:
        enter(target, ("user", "mnt"))
    if user:
        confine_as(target, user)
    elif target:
        confine(target)
    try:
        yield
    except ConnectionError:
        raise
    except (OSError, RecursionError) as error:
        if is_the_hosts(error):
            raise
        raise Wrecked(str(error)) from None


def confine_as(target: dict[str, Any] | None, user: str) -> None:
    try:
        uid, gid, groups, _ = look_up(user)
        if target:
            confine(target, uid, gid, groups)
        elif uid != os.getuid():
            become(uid, gid, groups)
    except (OSError, LookupError, OverflowError, ValueError) as error:
        if is_the_hosts(error):
            raise
        raise Wrecked(f"cannot read as {user}: {error}") from None


def serve(request: dict[str, Any], caller: Caller) -> None:
    """Enter once, as root, and then answer one request after another until one fails."""
    operations = {"create_paths": create_paths, "put": put, "get": get}
    with inside(request["target"]):
        for each in caller:
            assert isinstance(each, dict)
            operations[each["operation"]](each | {"target": None, "user": ""}, caller)


def create_paths(request: dict[str, Any], caller: Caller) -> None:
    with inside(request["target"]):
        for name, mode in request["folders"].items():
            Path(name).mkdir(parents=True, exist_ok=True)
            if mode and os.geteuid() in (0, Path(name).stat().st_uid):
                Path(name).chmod(mode)
        for name, text in request["files"].items():
            Path(name).parent.mkdir(exist_ok=True)
            clear(Path(name))
            Path(name).write_text(text)
    caller.send({})


def put(request: dict[str, Any], caller: Caller) -> None:
    with inside(request["target"]), contextlib.ExitStack() as files:
        Path(request["path"]).parent.mkdir(parents=True, exist_ok=True)
        # A link could lead to whatever is left in a folder that was to be emptied.
        takes_links = not request["empty_first"] or empty(Path(request["path"]))
        file: BinaryIO = io.BytesIO()
        for item in caller:
            if isinstance(item, bytes):
                file.write(item)
                continue
            files.close()
            if item["kind"] == "end":
                break
            path = Path(request["path"], item["name"])
            if item["kind"] == "folder" and path.is_dir():
                continue
            clear(path)
            if item["kind"] == "folder":
                path.mkdir()
                path.chmod(item["mode"])
            elif item["kind"] == "link":
                if takes_links:
                    path.symlink_to(item["to"])
            else:
                file = files.enter_context(path.open("xb"))
                os.fchmod(file.fileno(), item["mode"])
    caller.send({})


def empty(folder: Path) -> bool:
    """Whether nothing is left in it. What is mounted there cannot be removed."""
    if not folder.is_dir():
        return True
    for child in list(folder.iterdir()):
        with contextlib.suppress(OSError):
            clear(child)
    return not any(folder.iterdir())


def clear(path: Path) -> None:
    """Remove what is in the way, so that nothing is written through a link or into a pipe."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def get(request: dict[str, Any], caller: Caller) -> None:
    with inside(request["target"], request["user"]):
        send_tree(caller, None, request["path"], [], request["exclude"])
    caller.send({"kind": "end"})


def is_excluded(parts: list[str], patterns: list[str]) -> bool:
    """As tar does it: a pattern may match from any component onwards."""
    endings = ["/".join([".", *parts][start:]) for start in range(len(parts) + 1)]
    return any(fnmatch.fnmatchcase(end, each.rstrip("/")) for end in endings for each in patterns)


def send_tree(
    caller: Caller, parent: int | None, name: str, parts: list[str], exclude: list[str]
) -> None:
    """Send plain files, folders and links. Anything else, or what vanishes, is left out."""
    if len(parts) > DEEPEST:
        raise Wrecked(f"folders are nested more than {DEEPEST} deep")
    try:
        seen = os.stat(name, dir_fd=parent, follow_symlinks=False)
        if stat.S_ISLNK(seen.st_mode):
            caller.send({"kind": "link", "parts": parts, "to": os.readlink(name, dir_fd=parent)})
        if not stat.S_ISDIR(seen.st_mode) and not stat.S_ISREG(seen.st_mode):
            return
        descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
    except OSError as error:
        if is_the_hosts(error):
            raise
        return
    mode = os.fstat(descriptor).st_mode
    if stat.S_ISDIR(mode):
        caller.send({"kind": "folder", "parts": parts})
        for child in sorted(os.listdir(descriptor)):  # noqa: PTH208
            if not is_excluded([*parts, child], exclude):
                send_tree(caller, descriptor, child, [*parts, child], exclude)
    elif stat.S_ISREG(mode):
        caller.send({"kind": "file", "parts": parts, "runs": bool(mode & 0o100)})
        while data := os.read(descriptor, CHUNK):
            caller.send(data)
    os.close(descriptor)
