"""The tools for writing profiles: extends, init, learn, replay, the starters and the schema."""

import json
import shlex
import subprocess
import tomllib

import jsonschema
import pytest
from harness import REPOSITORY, SYSTEM_PATH, require_root
from installations import like_pipx
from test_gateway import Agent, server

POLICY = REPOSITORY / "policy"


def write(folder, **files):
    for name, text in files.items():
        (folder / f"{name}.toml").write_text(text)


def test_extends_joins_lists_once_and_the_later_value_stands(redoubt, origin):
    (redoubt.work / "shared").mkdir()
    tool = 'tool_servers.x.command = ["{}"]\n'
    write(
        redoubt.work / "shared",
        root=f'env = {{ A = "root", B = "root" }}\n{tool.format("old")}{origin.grant()}',
        left='extends = "root.toml"\nenv.A = "left"',
        right='extends = "./root.toml"\nlimits.wall_time = "1h"',
    )
    own = f'extends = ["shared/left.toml", "shared/right.toml"]\n{tool.format("new")}'
    write(redoubt.work, own=own + origin.grant("other.test"))
    profile = redoubt.json("policy", "check", "own.toml")["profile"]
    assert [grant["host"] for grant in profile["egress"]] == ["origin.test", "other.test"]
    assert (profile["tool_servers"]["x"]["command"], profile["limits"]["wall_time"]) == (
        ["new"],
        "1h",
    )
    ran = redoubt.run(f"echo $A $B; curl -s {origin.url('hello')}", "--profile=own.toml")
    assert ran.stdout == "left root\nhello\n"
    assert json.loads(redoubt.log(kind="run")[0]["content"]["profile"]) == profile | {
        "scope": redoubt.scope
    }


@pytest.mark.parametrize(
    ("base", "own", "said"),
    [
        ('extends = "own.toml"', "", "base.toml:1: extends: own.toml extends this file in turn"),
        ('\nextends = "absent.toml"', "", "base.toml:2: extends: cannot read the profile"),
        ('limits.memory = "1GB"', "limits = []", "own.toml:2: limits: this takes a table"),
        ('filesystem.write = ["out"]', "filesystem.write = []", "cannot take that away"),
        ('filesystem.write = ["."]', 'filesystem.read = ["."]', "cannot take that away"),
        ("extends = 7", "", "base.toml:1: extends: name files"),
        ("[limits]\nmemroy = 1", "", "base.toml:2: limits.memroy"),
        ("[limits]\nspend = 1", "", "base.toml:2: limits.spend"),
        (
            '[[egress]]\nhost = "a.test"',
            '[[egress]]\nhost = "b.test"\nports = []',
            "own.toml:4: egress[0].ports",
        ),
    ],
)
def test_a_fault_is_placed_in_the_file_that_has_it(redoubt, base, own, said):
    write(redoubt.work, base=base, own=f'extends = "base.toml"\n{own}')
    assert said in redoubt("policy", "check", "own.toml", code=1).stderr


def test_init_drafts_a_profile_that_starts_the_agent_and_that_the_agent_cannot_change(redoubt):
    redoubt.env["PATH"] = f"{like_pipx(redoubt.user_home)}:{SYSTEM_PATH}"
    redoubt.run(["agent"], profile="version = 1", code=125)
    command = shlex.split(redoubt.json("init", "--", "agent")["next"])
    assert redoubt(*command[1:]).stdout == "agent ran\n"
    drafted = (redoubt.work / "redoubt.toml").read_text()
    edit = "echo '# edited' >> redoubt.toml || mv redoubt.toml other.toml"
    redoubt.run(edit, "--profile=redoubt.toml", code=1)
    assert "--output" in redoubt("init", code=1).stderr
    assert (redoubt.work / "redoubt.toml").read_text() == drafted
    redoubt.run(edit)


def test_learn_keeps_only_what_was_tried_and_marks_what_was_refused(redoubt, origin):
    fetch = origin.grant("*.origin.test", "tool_servers.mock.egress")
    guarded = '[[tools]]\nserver = "mock"\nnames = ["ec*"]\nwhen = "args.n < 5"\n'
    agent = Agent(redoubt, server("unused") + server("mock", ["sh*"], fetch) + guarded)
    hosts = ["a.origin.test", "refused.test", "host.redoubt.internal"]
    agent.call("mock__shell", script="curl -s " + " ".join(origin.url("hello", it) for it in hosts))
    for name in ("mock__echo", "mock__secret", "mock__*", 'mock__a"]\n[[egress]]', "nowhere__echo"):
        agent.call(name, n=9)
    agent.finish()

    learned = redoubt("policy", "learn", agent.run)
    assert "was refused" in learned.stderr and "3 attempts" in learned.stderr
    profile = tomllib.loads(learned.stdout)
    assert "egress" not in profile and list(profile["tool_servers"]) == ["mock"]
    assert profile["tool_servers"]["mock"]["egress"] == [
        {"host": "a.origin.test", "ports": [origin.port], "address": "127.0.0.1"},
        {"host": "refused.test", "ports": [origin.port]},
    ]
    granted = [(grant["names"], grant.get("when")) for grant in profile["tools"]]
    assert granted == [(["shell"], None), (["echo"], "args.n < 5"), (["secret"], None)]
    assert (
        learned.stdout.count("REFUSED") == 3
        and '# host = "host.redoubt.internal"' in learned.stdout
    )
    again = Agent(redoubt, learned.stdout)
    assert again.call("mock__shell", script=f"curl -s {origin.url('hello', hosts[0])}") == "hello"
    assert "no run" in redoubt("policy", "learn", "run-0", code=1).stderr


def test_replay_lists_the_crossings_that_another_profile_would_decide_otherwise(redoubt, origin):
    scope, tools = f'scope = "{redoubt.scope}"\n', server("mock", ["echo", "absent"])
    redoubt.run(
        ["curl", "-s", origin.url("hello"), origin.url("hello", "new.test")], profile=origin.grant()
    )
    agent = Agent(redoubt, tools)
    for name, n in (
        ("mock__echo", 1),
        ("mock__echo", 9),
        ("mock__absent", 1),
        ("mock__shell", "x" * 9000),
    ):
        agent.call(name, n=n)

    def changes(profile, *flags, code=3):
        rows = redoubt.rows("policy", "replay", redoubt.profile(scope + profile), *flags, code=code)
        return [
            (row["target"].partition(":")[0], row["was"], row["now"], row["rule"]) for row in rows
        ]

    assert changes(origin.grant() + tools, code=0) == []
    by_name = origin.grant().replace('address = "127.0.0.1"', "")
    new = by_name + origin.grant("new.test") + server("mock") + 'when = "args.n < 5"'
    assert changes(new) == [
        ("origin.test", "allow", "deny", "private-address"),
        ("new.test", "deny", "allow", "egress[new.test]"),
        ("mock__echo", "allow", "deny", "condition"),
        ("mock__shell", "deny", "unknown", None),
    ]
    assert len(changes(new, "--run", agent.run)) == 2
    assert len(origin.requests) == 1 and len(agent.reached()) == 2


def test_a_name_that_was_refused_for_leading_inside_is_neither_learned_nor_taken_as_allowed(
    redoubt, origin
):
    profile = f'[[egress]]\nhost = "*.internal"\nports = [{origin.port}]\n'
    urls = [origin.url("hello", host) for host in ("host.redoubt.internal", "db.internal")]
    redoubt.run(["curl", "-s", *urls], profile=profile)
    run = redoubt.log(kind="run")[0]["run"]
    learned = redoubt("policy", "learn", run).stdout
    assert "egress" not in tomllib.loads(learned) and learned.count("REFUSED") == 2
    for new, now in ((profile, []), ("", []), (profile + "private = true", ["unknown"] * 2)):
        rows = redoubt.rows("policy", "replay", redoubt.profile(new), "--run", run, code=None)
        assert [(row["was"], row["now"]) for row in rows] == [("deny", it) for it in now]
    assert origin.requests == []


def test_a_linked_profile_extends_what_lies_beside_the_file_itself(redoubt):
    write(redoubt.user_home, own='extends = "base.toml"', base='scope = "real"')
    write(redoubt.work, base='scope = "planted"')
    (redoubt.work / "own.toml").symlink_to(redoubt.user_home / "own.toml")
    assert redoubt.json("policy", "check", "own.toml")["profile"]["scope"] == "real"


def test_the_schema_is_current_takes_the_starters_and_refuses_a_slip(redoubt):
    schema = json.loads((POLICY / "profile.schema.json").read_text())
    assert redoubt.json("policy", "schema") == schema
    texts = [path.read_text() for path in POLICY.glob("*.toml")]
    manual = (REPOSITORY / "docs/profile.md").read_text().split("```toml")[1:]
    assert len(texts) == 3 and len(manual) > 1
    for text in texts + [block.partition("```")[0] for block in manual]:
        jsonschema.validate(tomllib.loads(text), schema)
    for slip in ("limits.memroy = '1GB'", "risk = 'none'", "egress = [{ ports = [443] }]"):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(tomllib.loads(slip), schema)


@pytest.mark.parametrize(
    ("starter", "allowed", "refused"),
    [
        ("offline-research", "echo 1 > result", "cp /bin/true mine && ./mine"),
        ("coding-agent", "echo 1 > file && git status", "touch .git/hooks/pre-commit"),
        ("read-only-diagnosis", "ls .git && touch /tmp/notes", "touch file"),
    ],
)
def test_each_starter_does_what_it_says(redoubt, starter, allowed, refused):
    require_root()
    subprocess.run(["git", "init", "--quiet", redoubt.work], check=True, env=redoubt.env)
    flags = ["--profile", POLICY / f"{starter}.toml"]
    redoubt.run(allowed, *flags)
    assert redoubt.run(refused, *flags, code=None).returncode in (1, 126)
    redoubt.run(refused)
