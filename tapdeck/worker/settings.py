"""What can be set about a run. Each field is also a flag and a TOML key."""

import re
from pathlib import Path
from typing import Literal

from pydantic import Field, field_serializer

from tapdeck.errors import UsageError
from tapdeck.harnesses.settings import AgentSettings
from tapdeck.interception.settings import BaseSettings, ModelSettings
from tapdeck.sandbox.settings import SandboxSettings

HIDDEN = "HIDDEN-SECRET"
PRICES = ("prompt_price", "cached_price", "completion_price")
PAYING = (*PRICES, "max_cost", "requests_per_minute")
"""The settings for a paid endpoint."""


class RunSettings(SandboxSettings, ModelSettings, AgentSettings):
    model_config = BaseSettings.model_config

    sandbox: str | None = None
    """docker, bwrap or kubernetes. The default is Docker if an engine answers, else bubblewrap."""
    image: str | None = None
    """Run every task on this image. `host` is this machine's system folders, under bubblewrap."""
    network: Literal["task", "none"] = "task"
    """Follow each task's network policy, or switch the network off."""
    cpus: float | None = Field(None, gt=0)
    """Replaces each task's CPU limit."""
    memory_mb: int | None = Field(None, ge=16)
    """Replaces each task's memory limit."""
    max_processes: int | None = Field(None, ge=0)
    """Processes and threads that a sandbox may have. The default is 4,096, and 0 is no limit."""
    keep_processes: bool = False
    """Let the agent's processes run beside the tests, even in a sandbox with no private folders."""
    memory_budget_mb: int | None = Field(None, ge=1)
    """What all sandboxes' memory limits may add up to. The default is what is free."""
    timeout: float | None = Field(None, gt=0)
    """Seconds for the agent, in place of each task's limit."""
    timeout_multiplier: float = Field(1, gt=0)
    """Scales every time limit: agent, tests and builds."""
    clock: Literal["wall", "agent"] = "wall"
    """`agent` leaves the wait for the model out of the agent's time."""
    concurrency: int | None = Field(None, ge=1)
    """Rollouts at once. The default starts at 16, and follows the load of a vLLM or SGLang. It is 1
    on the embedded model."""
    ray: str | None = None
    """Run the rollouts on the Ray cluster at this address, or `auto`."""
    retries: int = Field(1, ge=0)
    """New attempts at a masked rollout."""
    resume_rollouts: Literal["safe", "always", "never"] = "safe"
    """When an interrupted rollout carries on from its tape. `safe` needs it to be offline, and its
    commands to print the same again."""
    reward_key: str | None = None
    """The main reward, where tests give several and none is called `reward`."""
    failure_reward: float = 0
    """The reward when tests time out or give none."""
    prompt_price: float | None = Field(None, ge=0)
    """The price of a million prompt tokens."""
    cached_price: float | None = Field(None, ge=0)
    """The price of a million cached prompt tokens, if it is lower."""
    completion_price: float | None = Field(None, ge=0)
    """The price of a million sampled tokens."""
    max_cost: float | None = Field(None, gt=0)
    """Stop the run, so that it can be resumed, once its calls have cost this much."""
    vllm_args: str | None = None
    """More arguments for the vLLM that tapdeck starts, as one string."""
    keep_rollouts: int | None = Field(None, ge=0)
    """Keep the folders of only this many latest rollouts. Results are always kept."""
    out: Path | None = None
    """The run's folder. The default is a new one under ./runs."""

    @field_serializer("http_proxy", "pip_mirror", "npm_mirror", "vllm_args")
    def _unless_secret(self, text: str | None) -> str | None:
        return text and without_secrets(text)

    def check_paying(self) -> None:
        is_priced = any(getattr(self, name) is not None for name in (*PRICES, "max_cost"))
        if is_priced and None in (self.prompt_price, self.completion_price):
            raise UsageError(
                "A cost needs both --prompt-price and --completion-price. Give 0 for one that "
                "is free."
            )
        if self.ray and (self.max_cost or self.requests_per_minute):
            raise UsageError(
                "Each Ray node calls the model by itself, so --max-cost and --requests-per-minute "
                "cannot be kept. Leave out --ray, or set the limits at the provider."
            )


def without_secrets(text: str) -> str:
    """Hides the login of a URL, and the value of a key's flag."""
    return re.sub(
        r"(?<=://)[^/\s]+(?=@)|(?<=--api-key[ =])\S+|(?<=--hf-token[ =])\S+", HIDDEN, text
    )


class TaskSettings(BaseSettings):
    samples: int = Field(1, ge=1)
    """Rollouts of each task."""
    include: list[str] = []
    """Only tasks whose name matches this pattern. Repeat it for more."""
    exclude: list[str] = []
    """Leave out tasks whose name matches this pattern."""
    max_tasks: int | None = Field(None, ge=1)
    """Only the first so many."""
    allow_env: list[str] = []
    """A variable of this machine that tasks may read."""
    registry: Path | None = None
    """A registry.json in which to look up name@version."""
