"""A run on a private copy: under `--review`, and where the host cannot guard the real folder."""

import os
import signal

import pytest
from harness import PATIENCE, python, wait_for
from workspaces import PLACEHOLDER, REPOSITORY, Project, new_key, tree

# A process may have only one seccomp listener above it. This one's filter allows every call.
WITH_A_LISTENER = python("""
    import ctypes, os, struct, subprocess, sys
    libc, number = ctypes.CDLL(None), {"x86_64": 317, "aarch64": 277}[os.uname().machine]
    NO_NEW_PRIVS, SET_MODE_FILTER, NEW_LISTENER = 38, 1, 8
    allow = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
    program = struct.pack("HP", 1, ctypes.addressof(allow))
    assert libc.prctl(NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert libc.syscall(number, SET_MODE_FILTER, NEW_LISTENER, program) >= 0
    sys.exit(subprocess.call(sys.argv[1:]))
""")
# Enough that the copy takes seconds, where a command takes hundredths.
MANY = 40_000


@pytest.fixture
def project(redoubt):
    return Project(redoubt).seed(REPOSITORY)


def test_with_no_seccomp_listener_to_be_had_a_run_works_on_a_copy_and_says_so(own, folder):
    key = new_key()
    project = Project(own).seed(REPOSITORY, f"put .env API_KEY={key}")
    assert "private copy" not in project.run("true").stderr
    (folder / "other").mkdir()
    project.run("true", "--write=.", "--write", folder / "other")

    own.replace("runner", *WITH_A_LISTENER)
    before = tree(project.work)
    ran = project.run("cat .env; echo two >>notes; rm -r src; put .git/hooks/pre-commit planted")
    assert "private copy" in ran.stderr and f"redoubt diff {ran.run}" in ran.stderr
    assert ran.stdout == f"API_KEY={PLACEHOLDER}\n" and tree(project.work) == before
    assert {"notes", "src/code", ".git/hooks/pre-commit"} <= project.held(ran.run)
    assert ".env" not in project.held(ran.run) and key not in project.said_of(ran.run)
    project.apply(ran.run, "notes", "src")
    assert project.read("notes") == "one\ntwo\n" and not (project.work / "src").exists()
    assert key in project.read(".env") and not project.read(".git/hooks/pre-commit")

    other = project.control()
    refused = own.run(f"cat {other.work}/.env", "--read", other.work, code=125)
    assert f"{other.work}/.env cannot be masked" in refused.stderr
    project.run(f"cat {other.work}/src/code", "--read", other.work / "src")
    refused = own.run("touch ../other/file", "--write=.", "--write", folder / "other", code=125)
    assert str(folder / "other") in refused.stderr and os.listdir(folder / "other") == []
    own("down")


@pytest.mark.parametrize("work", ["git status -s", "commit Second"])
def test_w11_the_index_does_not_conflict_because_the_user_ran_git_status(project, work):
    refresh, index = "touch -d {} src/code; git status -s", project.work / ".git/index"
    shell, before = project.shell("--review"), index.read_bytes()
    shell(f"echo two >>notes; {refresh.format('2020-01-01')}; {work}")
    project.host(refresh.format("2021-01-01"))
    assert index.read_bytes() != before
    shell.finish()
    assert [row["path"] for row in project.changes(shell.run) if row["conflict"]] == []
    project.apply(shell.run)
    expected = "Second\n" if "commit" in work else " M notes\nFirst\n"
    assert project.host("git status -s; git log -1 --format=%s") == expected


def test_w11_source_is_listed_first_and_is_applied_by_path(project):
    run = project.run("put .a 1; put src/code two; put zebra 1; commit Second", "--review").run
    paths = [row["path"] for row in project.changes(run)]
    assert sorted(paths[:3]) == [".a", "src/code", "zebra"] and len(paths) > 3
    assert all(path.startswith(".git/") for path in paths[3:])
    # A conflict elsewhere is no reason to hold these back.
    project.host("put zebra mine")
    project.apply(run, "src", ".a")
    assert project.host("cat .a src/code zebra; git log --format=%s") == "1\ntwo\nmine\nFirst\n"
    assert {path for path in project.held(run) if not path.startswith(".git/")} == {"zebra"}


def test_w11_a_run_that_is_still_copying_is_listed_and_ctrl_c_or_a_freeze_cancels_it(redoubt):
    project = Project(redoubt)
    for number in range(MANY):
        (project.work / str(number % 100)).mkdir(exist_ok=True)
        os.mknod(project.work / f"{number % 100}/{number}")

    def listed():
        return [row for row in redoubt.rows("ps") if row["scope"].startswith(redoubt.scope)]

    for end in ("ctrl-c", "freeze"):
        child = redoubt.start(*redoubt.run_words("echo ran; sleep 600", ["--review"]))
        (row,) = wait_for(listed, "the run to be listed")
        assert row["state"] == "starting"
        if end == "freeze":
            assert redoubt.freeze()["run_ids"] == [row["run"]]
        else:
            child.send_signal(signal.SIGINT)
        assert child.communicate(timeout=PATIENCE)[0] == "" and child.returncode != 0, end
        wait_for(lambda run=row["run"]: not listed() and run not in project.kept(), "it to go")
