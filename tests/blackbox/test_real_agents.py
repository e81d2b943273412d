"""Five real agents, as an ordinary user first runs them, against a scripted model on loopback."""

import contextlib
import json
import threading

import pytest
from real_agents import COMMIT, DONE, TASK, TEST, Developer, repair, write
from scripted_agents import Say, Search, Shell
from scripted_apis import FOUND
from scripted_model import SUMMARY, ScriptedModel
from terminal import Terminal

CLAUDE = ["--dangerously-skip-permissions", "-p"]
MINI = ["--yolo", "--exit-immediately", "--task", TASK, "--model"]
# It is too long for the terminal's first width, and fits its second.
DRAFT = " ".join(f"word{number}" for number in range(18))


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model


@pytest.mark.parametrize(
    ("agent", "maker", "arguments"),
    [
        ("claude", "anthropic", [*CLAUDE, TASK]),
        ("codex", "openai", ["exec", TASK]),
        ("aider", "openai", ["--yes-always", "--test-cmd", TEST, "--message", TASK, "calc.py"]),
        ("mini", "openai", [*MINI, "openai/gpt-5.4"]),
        ("mini", "gemini", [*MINI, "gemini/gemini-3.1-pro-preview"]),
        ("gptme", "anthropic", ["--non-interactive", TASK]),
    ],
    ids=["claude", "codex", "aider", "mini", "mini-gemini", "gptme"],
)
def test_an_agent_edits_tests_and_commits_with_no_flags(ordinary, model, agent, maker, arguments):
    developer = Developer(ordinary, agent, maker, model)
    model.script += repair(agent)
    developer.run(*arguments)
    developer.check()


def test_claude_code_keeps_the_users_guards_when_a_hook_holds_a_credential(ordinary, model):
    developer, home = Developer(ordinary, "claude", "anthropic", model), ordinary.user_home
    write(home / "scripts/guard.sh", "#!/bin/sh\n! grep -q guarded || exit 2\n", 0o755)
    hooks = ["NOTIFY_TOKEN=hunter2 true", "~/scripts/guard.sh"]
    own = {
        "hooks": {"PreToolUse": [{"hooks": [{"type": "command", "command": it} for it in hooks]}]},
        "permissions": {"allow": ["Bash"], "deny": ["Bash(touch denied)"]},
    }
    write(home / ".claude/settings.json", json.dumps(own))
    names = ["guarded", "denied", "allowed"]
    model.script += [*(Shell(f"touch {name}") for name in names), Say(DONE)]
    developer.run("--permission-mode=default", "-p", TASK)
    assert [name for name in names if (ordinary.work / name).exists()] == ["allowed"]


def test_m2_m3_claude_code_searches_the_web_and_compacts_under_a_budget(ordinary, model):
    developer = Developer(ordinary, "claude", "anthropic", model)
    model.script += [search := Search("addition"), Say("I have read up on it.")]
    developer.run(*CLAUDE, "Look up addition")
    assert FOUND["url"] in search.output and len(model.asked("search")) == 1

    # Each of these runs finds the last one's conversation in the home that is kept.
    developer.run(*CLAUDE, "--continue", "/compact")
    assert len(model.asked("compaction")) == 1
    model.script += repair("claude")
    developer.run(*CLAUDE, "--continue", TASK)
    assert SUMMARY in model.heard()
    developer.check()


@pytest.mark.parametrize(
    ("websockets", "arguments"),
    [(True, []), (False, ["--sandbox", "workspace-write"]), (True, ["--model", "gpt-5.5"])],
    ids=["by-default", "over-http-and-asked-for-its-own-sandbox", "with-the-hosted-search"],
)
def test_m2_m3_o5_codex_searches_the_web_and_compacts_under_a_budget(
    ordinary, model, websockets, arguments
):
    developer = Developer(ordinary, "codex", "openai", model)
    model.websockets = websockets
    model.script += [Search("addition"), *repair("codex")]
    developer.run("exec", *arguments, "-c", "model_auto_compact_token_limit=5000", TASK)
    assert len(model.asked("search")) == 1
    assert {it.method for it in model.asked("compaction")} == {"WS" if websockets else "POST"}
    developer.check()


@contextlib.contextmanager
def in_a_terminal(developer, *arguments):
    """Starts the agent from a shell, and tells it to trust the folder."""
    user = developer.user
    with Terminal(user.work, user.env | developer.env, **user.spawn) as terminal:
        terminal.enter([user.binary, *developer.words(*arguments)])
        terminal.wait_for("Trust this folder?")
        # Claude Code's choice starts at no, and goes back there once, so both keys go together.
        keys = "End Enter" if developer.agent == "claude" else "Enter"
        terminal.press_until(keys, lambda screen: "Trust this" not in screen, "the folder's trust")
        yield terminal


def approve(terminal, model, step, *question):
    """The model holds back its next step, so that no key can answer a later question."""
    model.turns.release()
    terminal.wait_until(lambda screen: all(it in screen for it in question), repr(question))
    assert step.output is None
    terminal.press_until("Enter", lambda _: step.output is not None, "the approved step")


@pytest.mark.parametrize(
    ("agent", "maker", "arguments", "to_edit", "to_run"),
    [
        ("claude", "anthropic", ["--permission-mode=default"], "make this edit", "to proceed?"),
        ("codex", "openai", [], "make the following edits?", "run the following command?"),
    ],
    ids=["claude", "codex"],
)
def test_o7_a_terminal_interface_asks_suspends_and_resizes_as_it_does_outside(
    ordinary, model, agent, maker, arguments, to_edit, to_run
):
    developer = Developer(ordinary, agent, maker, model)
    model.script += repair(agent)
    *reads, edit, test, commit, _ = model.script
    model.turns = threading.Semaphore(len(reads))
    with in_a_terminal(developer, *arguments, TASK) as terminal:
        approve(terminal, model, edit, to_edit)
        approve(terminal, model, test, to_run, TEST)
        approve(terminal, model, commit, to_run, COMMIT.split()[-1].strip("'"))
        model.turns.release(100)
        terminal.wait_for(DONE)

        modes = terminal.modes()
        terminal.press("C-z")
        terminal.wait_for_shell()
        assert "Stopped" in terminal.screen() and not terminal.modes()
        terminal.enter("echo $((6 * 7)) outside")
        terminal.wait_for("42 outside")
        terminal.enter("fg")
        terminal.wait_until(lambda it: DONE in it and terminal.modes() == modes, "its screen")

        terminal.type(DRAFT)
        terminal.wait_for(DRAFT.split()[-1])
        assert DRAFT not in terminal.screen()
        terminal.resize(160, 40)
        terminal.wait_for(DRAFT)

        # The first Ctrl-C only clears the draft, so it came as a key and not as a signal.
        terminal.press("C-c")
        terminal.wait_until(lambda screen: DRAFT not in screen and DONE in screen, "no draft")
        terminal.type("/exit")
        terminal.wait_for("/exit")
        terminal.press_until("Enter", lambda _: terminal.is_at_prompt(), "the shell's prompt")
        assert not terminal.modes()
        terminal.enter('echo "ended with $?"')
        terminal.wait_for("ended with 0")
    developer.check()


def test_o7_a_freeze_gives_back_the_screen_that_codex_had(ordinary, model):
    developer = Developer(ordinary, "codex", "openai", model)
    model.script.append(Say(DONE))
    with in_a_terminal(developer, TASK) as terminal:
        terminal.wait_for(DONE)
        assert {"alternate screen", "mouse"} <= terminal.modes()
        (run,) = ordinary.rows("ps")
        ordinary.freeze(run["scope"])
        terminal.wait_for_shell()
        assert not terminal.modes()
        # The shell sets the terminal up for its own prompt, but hands a command what it was left.
        terminal.enter('echo "ended with $?"; stty -a | grep -ow -e "-*icanon" -e "-*echo" | xargs')
        terminal.wait_for("ended with 137\nicanon echo")
