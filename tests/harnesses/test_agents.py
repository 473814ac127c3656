"""The real agents, with the network off. Only the model is scripted.

Some take seconds to start, so each rollout checks several things.
"""

import json
import re
import shutil
from pathlib import Path

import pytest

import tapdeck
from tapdeck.harnesses.agents.codex import Codex
from tapdeck.harnesses.registry import make_harness
from tapdeck.harnesses.settings import AgentSettings
from tapdeck.models.scripted import Refusal, Reply
from tapdeck.tasksets.task import McpServer, Phase
from tapdeck.wire.request import text_of
from tests.engine.fixtures import docker_engine, sandbox_name  # noqa: F401
from tests.harnesses import mcp_server
from tests.harnesses.agents import finish, results, roll_out, runs, shell, task, tool_names
from tests.reports.browser import expect, in_order, viewing

AGENTS = ["opencode", "pi", "codex", "claude-code", "qwen-code", "mini-swe-agent", "terminus-2"]
INSTRUCTION = '--help @notes.txt /help "quoted" $HOME {{ x }} é 🙂\nSecond line.'
PROMPT = 'Be brief: "é 🙂" {{ x }} {env:HOME} \\n\nSecond line.'
APPENDED = '--Also: "ü 🙃" {{ y }} $HOME\nLast line.'
A_TOOL = {
    "opencode": "read",
    "pi": "read",
    "codex": "view_image",
    "claude-code": "Write",
    "qwen-code": "read_file",
}
SECRET = 'top$ecret "7"'


def features(agent):
    return make_harness(AgentSettings(agent=agent)).features


def agents(feature=None, quick=("pi",), without=None):
    chosen = [agent for agent in AGENTS if feature is None or feature in features(agent)]
    chosen = [agent for agent in chosen if agent != without]
    marked = [pytest.param(a, marks=() if a in quick else pytest.mark.slow) for a in chosen]
    return pytest.mark.parametrize("agent", marked)


def trained(sequence):
    sampled = zip(sequence.token_ids, sequence.logprobs, sequence.loss_mask, strict=True)
    return [(token, logprob) for token, logprob, mask in sampled if mask]


def repository(folder, rules):
    """Besides its rules it has hooks and servers, which no agent may start."""
    command = {"type": "command", "command": "touch /tmp/hooked"}
    hooks = {"hooks": {"SessionStart": [{"hooks": [command]}]}}
    files = {
        rules: "THE-RULES",
        ".claude/settings.json": hooks,
        ".qwen/settings.json": hooks,
        ".mcp.json": {"mcpServers": {"a": {"command": "touch", "args": ["/tmp/hooked"]}}},
        "opencode.json": {"mcp": {"a": {"type": "local", "command": ["touch", "/tmp/hooked"]}}},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def calling(suffix, **arguments):
    def step(body):
        [name] = [name for name in tool_names(body) if name.replace("__", "_").endswith(suffix)]
        return Reply(tool_calls=[(name, arguments)])

    return step


@agents(quick=("pi", "opencode"))
async def test_solves_a_task_in_one_exact_sequence_despite_a_passing_fault(
    agent,
    sandbox_name,  # noqa: F811
    tmp_path,
):
    faults = [Refusal(500, "Engine failure"), Reply("Half a reply", fault="cut")]
    solve = runs(
        lambda body: shell(body, "env; echo Be rude. > AGENTS.md", text="Hm.", reasoning="Look."),
        "echo solved > answer",
    )
    script = lambda body: faults.pop() if results(body) and faults else solve(body)  # noqa: E731
    own_names = dict.fromkeys(
        ["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"], "own"
    )
    environment = tapdeck.Environment(workdir="/app", env={"XDG_DATA_HOME": "/tasks-own"})
    asked = task(
        "grep -x solved /app/answer",
        instruction=INSTRUCTION,
        agent=Phase(env=own_names),
        environment=environment,
    )
    rollout, model = await roll_out(
        agent, script, asked, tmp_path, sandbox=sandbox_name, splice=True, agent_env=["COLOUR=red"]
    )

    assert (rollout.status, rollout.stop, rollout.reward) == ("scored", "completed", 1)
    turns = 4 if agent == "terminus-2" else 3  # It asks whether the model is sure.
    assert (rollout.turns, rollout.usage.retries, len(model.served)) == (turns, 2, turns)
    [sequence] = rollout.sequences
    assert sequence.token_ids == model.served[-1].prompt_ids + model.served[-1].token_ids
    assert trained(sequence) == [
        pair for each in model.served for pair in zip(each.token_ids, each.logprobs, strict=True)
    ]
    first, last = model.requests[0]["messages"], model.requests[-1]["messages"]
    assert INSTRUCTION in text_of(first[-1])
    assert last[: len(first)] == first
    if agent != "terminus-2":  # It has no system prompt, and only splicing keeps its reasoning.
        assert [message["role"] for message in first] == ["system", "user"]
        assert "Look." in (last[2].get("reasoning"), last[2].get("reasoning_content"))
    variables = "".join(results(model.requests[-1]))
    for kept in ("COLOUR=red", "XDG_DATA_HOME=/tasks-own", *map("=".join, own_names.items())):
        assert kept in variables
    for hidden in ("tapdeck-session-", "TAPDECK_", "BASH_ENV", "=/var/tmp/tapdeck-agent-0\n"):
        assert hidden not in variables.replace("\\n", "\n")
    if sandbox_name == "docker":
        async with viewing(rollout) as page:
            order = [INSTRUCTION, "Look.", "Hm.", "AGENTS.md", "COLOUR=red", "Retried", "solved"]
            await expect(page.locator(".facts > a")).to_have_count(turns)
            await page.locator(".more").evaluate_all("all => all.forEach((each) => each.click())")
            await expect(page.locator(".thread")).to_contain_text(in_order(*order))


@agents()
async def test_stops_at_a_turn_limit_with_its_settings_as_another_user(agent, tmp_path):
    tool = A_TOOL.get(agent)
    wanted = {
        "system_prompt": PROMPT,
        "append_system_prompt": APPENDED,
        "agents_md": True,
        "disable_tools": [tool],
    }
    settings = {name: value for name, value in wanted.items() if name in features(agent)}
    script = runs(*["echo $(id -un) $HOME >> /tmp/turns"] * 9)
    twice = task(
        "test $(grep -cx 'nobody /nonexistent' /tmp/turns) = 2 && ! test -e /tmp/hooked",
        agent=Phase(user="nobody"),
        files=repository(tmp_path / "task", "AGENTS.md" if agent == "claude-code" else "CLAUDE.md"),
    )
    rollout, model = await roll_out(agent, script, twice, tmp_path / "out", max_turns=2, **settings)

    assert (rollout.status, rollout.stop, rollout.reward) == ("scored", "max_turns", 1)
    assert rollout.turns == len(model.served) == 2
    assert sum(len(trained(each)) for each in rollout.sequences) == sum(
        len(each.token_ids) for each in model.served
    )
    system = text_of(model.requests[0]["messages"][0])
    if "system_prompt" in settings:
        assert system.index(PROMPT) < system.index(APPENDED)
        assert len(system) < 6000
    assert str(model.requests[0]["messages"]).count("THE-RULES") == ("agents_md" in settings)
    assert tool not in tool_names(model.requests[0])


@agents()
@pytest.mark.slow
async def test_takes_a_long_instruction_and_is_masked_on_a_lasting_fault(agent, tmp_path):
    def script(body):
        return Refusal(500, "Engine failure") if results(body) else runs("touch answer")(body)

    asked = task(
        "test -e answer",
        instruction="Longer than an argument may be. " * 4500 + "End.",
        setup="echo THE-RULES | tee AGENTS.md > CLAUDE.md",
    )
    wanted = {"append_system_prompt": APPENDED, "agents_md": False}
    settings = {name: value for name, value in wanted.items() if name in features(agent)}
    rollout, model = await roll_out(agent, script, asked, tmp_path, retry_budget=0.5, **settings)
    first = model.requests[0]["messages"]
    assert asked.instruction in text_of(first[-1])
    assert "THE-RULES" not in str(first)
    if settings:
        own, appended, _ = text_of(first[0]).partition(APPENDED)
        assert appended
        assert "You are" in own
    assert agent not in A_TOOL or A_TOOL[agent] in tool_names(model.requests[0])
    assert (rollout.status, rollout.reward, rollout.turns) == ("masked", None, 1)
    assert rollout.failure.blame == "upstream"


@agents("compaction", without="terminus-2")
@pytest.mark.parametrize("compaction", [True, False])
@pytest.mark.slow
async def test_compacts_a_full_context_only_if_allowed(agent, compaction, tmp_path):
    def script(body):
        if "THE-SUMMARY" in json.dumps(body["messages"]):
            return finish(body)
        asks_for_summary = "summar" in text_of(body["messages"][-1]).lower() and turns
        if not body.get("tools") or asks_for_summary:
            return "<summary>THE-SUMMARY</summary>"
        turns.append(body)
        if len(turns) > 4 and agent != "codex":  # It goes by the token counts alone.
            return Refusal(400, "This model's maximum context length is 131072 tokens.")
        return shell(body, "true", text="word " * 5000)

    turns = []
    settings = {"compaction": compaction, "whole_replies": True, "max_turns": 12}
    model = {"context_length": 65536 if agent == "codex" else 131072}
    rollout, _ = await roll_out(agent, script, task(), tmp_path, model=model, **settings)
    expected = "completed" if compaction else "context_full"
    assert (rollout.status, rollout.stop) == ("scored", expected)
    if compaction and agent == "pi":  # One is enough, as each starts a browser.
        async with viewing(rollout) as page:
            await expect(page.locator(".divider").last).to_contain_text("a compacted history")
            await expect(page.locator(".said", has_text="<summary>THE-").first).to_be_attached()
            await expect(page.locator(".facts > a")).to_have_count(len(rollout.tape.calls))


@agents("mcp")
@pytest.mark.slow
async def test_reaches_tools_servers_and_skills(agent, tmp_path, monkeypatch):
    def add(amount: int, state: dict) -> int:
        """Add to the total."""
        state["total"] = state.get("total", 0) + amount
        return state["total"]

    for folder, name, says in [
        ("run", "greet", "RUN"),
        ("task", "greet", "OLD"),
        ("task", "sum", "TASK"),
    ]:
        skill = Path(tmp_path, folder, "skills", name, "SKILL.md")
        skill.parent.mkdir(parents=True)
        skill.write_text(f"---\nname: {name}\ndescription: The {says}-SKILL.\n---\nDo so.\n")
    server = {"command": "python3", "args": ["/app/mcp_server.py"], "env": {"WORD": "${TEST_WORD}"}}
    servers = {"local": server}
    if "mcp_sse" in features(agent):
        url = f"http://127.0.0.1:{mcp_server.PORT}/sse"
        servers["old"] = {"type": "sse", "url": url, "headers": {"X-Word": "${TEST_WORD}"}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    shutil.copy(mcp_server.__file__, tmp_path / "task")
    monkeypatch.setenv("TEST_WORD", SECRET)
    asked = task(
        reward=lambda episode: episode.state["total"],
        tools=(add,),
        mcp_servers=(McpServer(name="local", transport="stdio", command="false"),),
        files=tmp_path / "task",
        setup="python3 mcp_server.py sse > /dev/null 2>&1",
        skills_dir="/app/skills",
    )
    # -s, since a process may end before it is read. The decoy shows that the search still works.
    search = (
        "printf top-%s ecret > /var/tmp/decoy; "
        "grep -rlsE 'top.ecre[t]|tapdeck-sessio[n]-' /var/tmp /proc/[0-9]*/cmdline; true"
    )
    reveal = [calling(f"{name}_reveal") for name in servers]
    script = runs(calling("add", amount=2), calling("add", amount=3), *reveal, search)
    settings = {"mcp_config": tmp_path / "mcp.json", "skills": [tmp_path / "run/skills"]}
    rollout, model = await roll_out(agent, script, asked, tmp_path / "out", **settings)

    assert (rollout.status, rollout.stop, rollout.reward) == ("scored", "completed", 5)
    _, total, *revealed, found = results(model.requests[-1])
    assert "5" in total
    assert [SECRET.encode().hex() in each for each in revealed] == [True] * len(servers)
    found = found.replace(search, "")  # Qwen Code repeats the command.
    assert re.findall(r"/[\w/.-]+", found) == ["/var/tmp/decoy"]
    first = json.dumps(model.requests[0])
    assert [says in first for says in ("RUN-SKILL", "TASK-SKILL", "OLD-SKILL")] == [
        True,
        True,
        False,
    ]
    saved = [path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert not any(b"top$ecret" in data or b"tapdeck-session-" in data for data in saved)


@pytest.mark.slow
async def test_keepalives_reset_codexs_idle_timer(tmp_path, monkeypatch):
    def impatient(self, job, usual=Codex._config):
        config = usual(self, job)
        limits = {"stream_idle_timeout_ms": 3000, "stream_max_retries": 0}
        config["model_providers.tapdeck"] |= limits
        return config

    monkeypatch.setattr(Codex, "_config", impatient)
    script = runs(lambda body: shell(body, "true", delay=7))
    rollout, _ = await roll_out("codex", script, task(), tmp_path, keepalive=0.2)
    assert (rollout.stop, rollout.turns, len(rollout.tape.calls)) == ("completed", 2, 2)
