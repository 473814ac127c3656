import gc
import os
import re
from pathlib import Path

import pytest
from hypothesis import settings

pytest_plugins = ["tests.engine.fixtures"]

if "PYTEST_XDIST_WORKER" in os.environ:
    # torch's threads spin while others have the cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="module", autouse=True)
def short_garbage_collections():
    """A collection that walks torch and the SDKs stops the event loop for longer than many tests'
    time limits. So what is alive before a module's fixtures is left out of later collections."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    lines = Path(__file__).with_name("exhaustive.txt").read_text().splitlines()
    listed = re.compile("|".join(f"/{line}$" for line in lines if line.startswith("test_")))
    for item in items:
        if listed.search(item.nodeid):
            item.add_marker(pytest.mark.exhaustive)
