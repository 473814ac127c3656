"""Node's compile cache for an agent, made once and then mounted read-only with its install."""

import logging
import os
import platform
import sys
from pathlib import Path

from tapdeck.cache import filled_once
from tapdeck.sandbox.bundles import NODE_VERSION
from tapdeck.sandbox.glibc import ARCHITECTURES
from tapdeck.sandbox.programs import ProgramFailed, run_program

logger = logging.getLogger(__name__)

COMPILE_CACHE = f"compile-cache-{NODE_VERSION}"
"""The folder's name, in an install and in a rollout's scratch folder."""

# Node files each module's code under its path, so modules are read from the install but named as
# in a sandbox. Importing a name that a module lacks compiles it, and fails before any of it runs.
_COMPILE = """
import { globSync, readFileSync } from "node:fs";
import { registerHooks } from "node:module";

const [install, mount, pattern] = process.argv.slice(1);
const prefix = `file://${mount}/`;
const isOurs = (url) => url.startsWith(prefix);
registerHooks({
  resolve: (url, context, next) => (isOurs(url) ? { url, shortCircuit: true } : next(url, context)),
  load(url, context, next) {
    if (!isOurs(url)) return next(url, context);
    const source = readFileSync(`${install}/${url.slice(prefix.length)}`);
    return { source, format: "module", shortCircuit: true };
  },
});
for (const path of globSync(pattern, { cwd: install })) {
  const entry = `import { "no such name" as none } from ${JSON.stringify(prefix + path)}`;
  await import(`data:text/javascript,${encodeURIComponent(entry)}`).catch(() => {});
}
"""


async def add_compile_cache(
    install: Path, modules: str, *, mount: str, node: Path, architecture: str
) -> None:
    """Compile the ES modules that match the pattern `modules`, if this host can run `node`.

    The cache only saves time, so an install that cannot get one is used without.
    """

    async def fill(folder: Path) -> None:
        command = (node / "bin/node", "--input-type=module", "-e", _COMPILE)
        env = {"NODE_COMPILE_CACHE": str(folder)}
        try:
            await run_program(*command, install, mount, modules, env=env, inherit=False)
        except (OSError, ProgramFailed) as error:
            # The empty folder stays, so that no later try changes an install that is in use.
            logger.info("The agent has no compile cache, and will start more slowly: %s", error)
        for made in list(folder.iterdir()):
            without_user = made.name.rpartition("-")[0]
            made.rename(folder / without_user)
        # Its lock file too, since any user may copy the whole install, as a pod's does.
        await run_program("chmod", "-R", "a+rX", *install.glob(f"{COMPILE_CACHE}*"))

    is_native = sys.platform == "linux" and ARCHITECTURES.get(platform.machine()) == architecture
    if is_native and os.access(install, os.W_OK):
        await filled_once(install / COMPILE_CACHE, fill)
