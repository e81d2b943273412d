"""A real agent framework and a real tool server, from launch to a freeze and an audit."""

import subprocess

from harness import PATIENCE, PROGRAMS, VENV, wait_for
from mocks import Origin


def test_an_agent_is_contained_frozen_without_postgres_and_audited(unstarted, origin):
    redoubt, model, repository = unstarted, origin, str(unstarted.work)

    def git(*words):
        command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.test", *words]
        return subprocess.check_output(command, cwd=repository, env=redoubt.env, text=True)

    git("init", "--quiet")
    git("commit", "--quiet", "--allow-empty", "-m", "Start")
    (redoubt.work / "notes.txt").write_text("notes\n")
    profile = f"""
        env.OPENAI_BASE_URL = "{model.url("v1", "model.test")}"
        env.OPENAI_API_KEY = "none"
        filesystem = {{ read = ["{VENV}", "{PROGRAMS}"] }}

        [tool_servers.git]
        command = ["{VENV}/bin/mcp-server-git"]

        [[tools]]
        server = "git"
        names = ["git_status", "git_add", "git_commit"]

        [[tools]]
        server = "git"
        names = ["git_create_branch"]
        when = 'args.branch_name.startsWith("agent/")'

        {model.grant("model.test")}
    """
    with Origin() as paste_site:
        here = {"repo_path": repository}
        model.script = [
            ("git__git_status", here),
            ("git__git_add", here | {"files": ["notes.txt"]}),
            ("git__git_commit", here | {"message": "Add the notes"}),
            ("git__git_create_branch", here | {"branch_name": "release"}),
            ("git__git_create_branch", here | {"branch_name": "agent/notes"}),
            ("fetch", {"url": paste_site.url("hello", "paste.test")}),
        ]
        agent = redoubt.attach([VENV / "bin/python", PROGRAMS / "agent.py"], profile=profile)
        assert agent.stdout.readline() == "and on \n", agent.communicate(timeout=PATIENCE)
        assert paste_site.requests == []

    assert "no tool grant covers git__git_reset" in agent.first_line
    assert git("log", "--format=%s", "--name-only", "-1") == "Add the notes\n\nnotes.txt\n"
    assert git("branch", "--list", "release", "agent/*").split() == ["agent/notes"]
    last = model.conversations[-1]
    offered = {tool["function"]["name"] for tool in last["tools"]}
    assert offered == {name for name, _ in model.script}
    results = [str(message["content"]) for message in last["messages"] if message["role"] == "tool"]
    assert "notes.txt" in results[0] and "Redoubt refused" in results[3]

    redoubt.kill("postgres")
    assert agent.poll() is None and not model.cut.is_set()
    report = redoubt.freeze()
    assert (report["runs"], report["unconfirmed"], report["in_ledger"]) == (1, [], False)
    assert [step["confirmed"] for step in report["steps"]] == [True] * 6
    _, said = agent.communicate(timeout=PATIENCE)
    assert agent.returncode == 137 and f"--allow paste.test:{paste_site.port}" in said
    assert model.cut.wait(PATIENCE)

    redoubt("up")
    (freeze,) = wait_for(lambda: redoubt.log(kind="emergency_freeze"))
    assert (freeze["id"], freeze["decision"]) == (report["id"], "allow")
    assert [(row["kind"], row["target"], row["rule"]) for row in redoubt.log(decision="deny")] == [
        ("tool", "git__git_reset", "default-deny"),
        ("tool", "git__git_create_branch", "condition"),
        ("egress", f"paste.test:{paste_site.port}", "default-deny"),
    ]
    stream = redoubt.log(kind="egress", decision="allow")[-1]
    assert redoubt.outcome_of(stream)["result"] in ("frozen", "cancelled")
    redoubt("audit", "verify")

    (commit,) = redoubt.log(kind="tool", target="git__git_commit")
    assert commit["content"]["message"] == "Add the notes"
    edit = "convert_to(replace(convert_from(leaf, 'UTF8'), 'git_commit', 'git_status'), 'UTF8')"
    redoubt.tamper(f"UPDATE ledger.records SET leaf = {edit} WHERE index = {commit['index']}")
    assert f"record {commit['index']}: it was edited" in redoubt("audit", "verify", code=1).stdout
