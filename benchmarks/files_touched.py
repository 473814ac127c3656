"""Count the source files that one model request and one rollout pass through.

    python benchmarks/files_touched.py

Each is done twice and the second is traced, so that imports and one-off start-up do not count.
The rollout is real Pi on a starter task under bubblewrap, with its two model requests. The warden
is another process, and the scripted model is no part of the path, so neither is counted.
"""

import asyncio
import sys
import tempfile
import threading
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import aiohttp

import tapdeck
from tapdeck.models.scripted import Reply, ScriptedModel
from tapdeck.worker import local

PACKAGE = Path(tapdeck.__file__).parent


@contextmanager
def traced(what):
    functions = defaultdict(set)

    def note(frame, event, _):
        if event == "call":
            functions[frame.f_code.co_filename].add(frame.f_code.co_qualname)

    note_in_threads.append(note)
    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(None)
        note_in_threads.clear()
    paths = [Path(name) for name in functions if Path(name).is_relative_to(PACKAGE)]
    paths = sorted(path for path in paths if not path.is_relative_to(PACKAGE / "models"))
    count = sum(len(functions[str(path)]) for path in paths)
    print(f"{what}: {len(paths)} files, {count} functions")
    for path in paths:
        print(f"    {path.relative_to(PACKAGE)}")


note_in_threads = []


def profile_thread(frame, event, argument):
    """A thread's profiler can be set only as the thread starts, which may be before the trace."""
    for note in note_in_threads:
        note(frame, event, argument)


def script(body):
    if body["messages"][-1]["role"] == "tool":
        return "Done."
    return Reply(tool_calls=[("bash", {"command": "echo 'Hello, world!' > hello.txt"})])


async def one_request(url):
    async def ask(text):
        body = {"messages": [{"role": "user", "content": text}], "stream": True}
        headers = {"Authorization": f"Bearer {session.api_key}"}
        path = f"{session.base_url}/chat/completions"
        async with http.post(path, json=body, headers=headers) as response:
            assert b"[DONE]" in await response.read()

    async with (
        tapdeck.Proxy(url) as proxy,
        proxy.session() as session,
        aiohttp.ClientSession() as http,
    ):
        await ask("First")
        with traced("One request"):
            await ask("Second")


async def one_rollout(url, folder):
    [task] = tapdeck.load_tasks("starter").filter(["write-file"])
    async with tapdeck.Runner(agent="pi", sandbox="bwrap", upstream=url, out=folder) as runner:
        await runner.run(task)
        with traced("One rollout"):
            rollout = await runner.run(task)
    assert rollout.reward == 1


async def main():
    local.POLL_SECONDS = 3600  # Or a slow rollout would take in a reading of the servers' load.
    threading.setprofile(profile_thread)
    async with ScriptedModel(script) as model:
        await one_request(model.url)
        with tempfile.TemporaryDirectory() as folder:
            await one_rollout(model.url, folder)


if __name__ == "__main__":
    asyncio.run(main())
