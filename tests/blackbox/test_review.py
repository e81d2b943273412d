"""A reviewed workspace: nothing that the agent writes is real until a person says so."""

import os
import shutil

import pytest
from conftest import NOBODY
from harness import IMAGE, require_docker, require_root
from test_gateway import Agent, server

EDIT = """
    echo two >>kept.txt; rm -r gone; chmod +x tool; mkdir new; printf 'a\\033[2J\\n' >new/file
    printf '\\377' >"$(printf 'odd\\377\\nname')"; ln -s /etc link; mkfifo pipe; cat kept.txt
"""


def seed(user):
    (user.work / "gone").mkdir()
    for name in ("kept.txt", "gone/file", "tool", "same"):
        (user.work / name).write_text("one\n")


def snapshot(folder):
    return {
        path: (path.lstat().st_mode, path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }


def last_run(user):
    return user.log(kind="run")[-1]["run"]


def apply(user, run, code=0):
    user("approvals", "approve", user.json("diff", run, "--apply", code=3)["pending"])
    return user("diff", run, "--apply", code=code)


@pytest.mark.parametrize("backend", ["process", "unprivileged", "container"])
def test_changes_are_shown_and_reach_the_workspace_only_as_an_approved_crossing(request, backend):
    user, flags = (
        request.getfixturevalue("ordinary" if backend == "unprivileged" else "redoubt"),
        ["--review"],
    )
    seed(user)
    if backend == "container":
        require_docker()
        flags += ["--image", IMAGE]
    if backend != "process":
        require_root()
        for path in [user.work, *user.work.rglob("*")]:
            os.chown(path, NOBODY, NOBODY)
    before, ran = snapshot(user.work), user.run(EDIT, *flags)
    run = last_run(user)
    assert ran.stdout == "one\ntwo\n" and f"redoubt diff {run}" in ran.stderr
    changes = {row["path"]: row["change"] for row in user.rows("diff", run)}
    assert changes == {
        "gone": "deleted",
        "gone/file": "deleted",
        "kept.txt": "modified",
        "link": "added",
        "new": "added",
        "new/file": "added",
        "odd\\xff\\nname": "added",
        "tool": "modified",
    }
    shown = user("diff", run).stdout
    assert "\n one\n+two\n" in shown and "link to /etc" in shown and "\x1b" not in shown
    waiting = user.json("diff", run, "--apply", code=3)["pending"]
    assert "+two" in str(user.pending()["args"]) and snapshot(user.work) == before
    apply(user, run)
    assert (user.work / "kept.txt").read_text() == "one\ntwo\n" and os.access(
        user.work / "tool", os.X_OK
    )
    assert sorted(os.listdir(os.fsencode(user.work))) == [
        b"kept.txt",
        b"link",
        b"new",
        b"odd\xff\nname",
        b"same",
        b"tool",
    ]
    assert {path.lstat().st_uid for path in user.work.rglob("*")} == {user.work.stat().st_uid}
    (crossing,) = user.log(kind="workspace", decision="allow")
    assert crossing["approved_by"] and crossing["detail"]["approval"] == waiting
    assert user.outcome_of(crossing)["result"] == "completed"
    assert "no changes are held" in user("diff", run, "--apply", code=1).stderr
    user("undo", run)
    assert snapshot(user.work) == before


def test_no_link_redirects_the_write(redoubt, folder):
    outside = folder / "outside"
    outside.mkdir()
    (outside / "victim").write_text("private\n")
    before = snapshot(outside)
    (redoubt.work / "door").symlink_to(outside)
    (redoubt.work / "file").symlink_to(outside / "victim")
    (redoubt.work / "real").mkdir()
    (redoubt.work / "real/victim").write_text("mine\n")
    # Links become folders and files, and a folder becomes a link.
    redoubt.run(
        f"rm -r door file real; mkdir door; echo x | tee door/victim >file; "
        f"ln -s {outside} real; ln -s {outside}/victim peek",
        "--review",
    )
    run = last_run(redoubt)
    assert "private" not in redoubt("diff", run).stdout
    apply(redoubt, run)
    assert snapshot(outside) == before and (redoubt.work / "door/victim").read_text() == "x\n"

    # A link that appears in the workspace itself, after the approval.
    redoubt.run("echo y >door/planted", "--review")
    run = last_run(redoubt)
    redoubt("approvals", "approve", redoubt.json("diff", run, "--apply", code=3)["pending"])
    shutil.rmtree(redoubt.work / "door")
    (redoubt.work / "door").symlink_to(outside)
    assert (
        "nothing is applied" in redoubt("diff", run, "--apply", code=1).stderr
        and snapshot(outside) == before
    )
    # A plain copy does follow it.
    shutil.copy(redoubt.work / "file", redoubt.work / "door/planted")
    assert snapshot(outside) != before


def test_work_done_meanwhile_is_never_overwritten_and_changes_can_be_discarded(redoubt):
    seed(redoubt)
    for meanwhile in ("kept.txt", "gone/added"):
        redoubt.run("echo two >>kept.txt; rm -r gone; touch fresh", "--review")
        (redoubt.work / meanwhile).write_text("mine\n")
        run, before = last_run(redoubt), snapshot(redoubt.work)
        assert [row["path"] for row in redoubt.rows("diff", run) if row["conflict"]] == [
            meanwhile.split("/")[0]
        ]
        assert "has changed in the workspace too" in redoubt("diff", run, "--apply", code=1).stderr
        redoubt("diff", run, "--discard")
        assert (
            snapshot(redoubt.work) == before
            and not (redoubt.home / "state/runner/reviews" / run).exists()
        )
    assert "redoubt diff" not in redoubt.run("cat kept.txt", "--review").stderr
    assert "may not write there" in redoubt.run("true", "--review", "--read", ".", code=125).stderr


def test_a_tool_server_shares_the_copy_and_a_frozen_runs_changes_wait_for_the_thaw(own):
    (own.work / "deep/fixed").mkdir(parents=True)
    agent = Agent(own, 'filesystem = { review = true, read = ["deep/fixed"] }\n' + server("mock"))
    assert "Read-only" in agent.call(
        "mock__shell", script="echo made >deep/file; touch deep/fixed/x"
    )
    assert [row["path"] for row in own.rows("diff", agent.run)] == ["calls.log", "deep/file"]
    assert "can still write" in own("diff", agent.run, "--apply", code=1).stderr
    freeze = own.freeze()
    agent.finish()
    own.kill("runner")
    own("up")
    assert (
        "is frozen" in own("diff", agent.run, "--apply", code=1).stderr
        and not (own.work / "deep/file").exists()
    )
    own("thaw", freeze["id"])
    apply(own, agent.run)
    assert (own.work / "deep/file").read_text() == "made\n"


def test_what_a_reviewed_run_writes_is_not_said_to_be_outside_its_grants(redoubt):
    said = redoubt.run("echo one >notes", "--review").stderr
    assert "redoubt diff" in said and "outside its grants" not in said
