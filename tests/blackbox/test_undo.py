"""What a run changed can be put back, and what the user changed since is never lost to that."""

import os

import pytest
from harness import PATIENCE
from workspaces import BACKENDS, REPOSITORY, Project, differences, project_on, tree

UNTRACKED = """
    put data/deep/file precious; head -c 300000 /dev/urandom >data/binary; mkdir -m 750 data/empty
    ln -s deep/file data/link; chmod 600 data/binary; put data/tool run; chmod 755 data/tool
    put "data/$(printf 'odd\\377 name')" odd; put .gitignore ignored; put ignored mine
    for it in mode emptied over one other kind linked mapped timed; do put $it $it; done
    put moving/file a; put folder/file a; ln -s notes pointer; put locked/file a; chmod 555 locked
"""
DAMAGE = """
    rm -r data; echo two >>notes; echo three >>notes; sed -i s/one/two/ src/code; rm ignored
    chmod 700 mode src; : >emptied; put new new; mv new over; mv one x; mv other one; mv x other
    rm kind; put kind/file a; rm -r folder; put folder a; ln -sfn src pointer; mv moving moved
    echo b >>moved/file; ln linked twin; echo b >>twin; put added/deep/file a; ln -s /etc added/link
    python3 -c "import mmap; it = open('mapped', 'r+b'); mmap.mmap(it.fileno(), 0)[:1] = b'X'"
    chmod u+w locked; rm -r locked; put passing a; rm passing
    touch -r timed passing; echo TIMED >timed; touch -r passing timed; rm passing
"""
TOO_LARGE = (256 << 20) + 1


@pytest.fixture
def project(redoubt):
    return Project(redoubt).seed(REPOSITORY)


@pytest.mark.parametrize("backend", BACKENDS)
def test_undo_restores_content_modes_links_and_folders_and_twice_is_harmless(request, backend):
    project = project_on(request, backend).seed(REPOSITORY, UNTRACKED)
    before, run = tree(project.work), project.run(DAMAGE).run
    made = project.made(run)
    expected = {
        "added": ["added/deep/file", "added/link", "moved/file"],
        "modified": ["notes", "src/code", "mode", "emptied", "over", "pointer", "linked", "mapped"],
        "deleted": ["data/binary", "data/link", "ignored", "moving/file"],
    }
    expected["modified"].append("timed")
    expected = {path: change for change, paths in expected.items() for path in paths}
    assert {path: made.get(path, {}).get("change") for path in expected} == expected
    assert not {"passing", "new", "x"} & set(made) and project.held(run) == set()
    assert "\n one\n+two\n+three\n" in made["notes"]["patch"]
    assert not any(row["conflict"] or row["undone"] or row["not_kept"] for row in made.values())

    undone = project.undo(run)
    assert differences(before, tree(project.work)) == []
    assert set(expected) <= set(undone["undone"])
    assert (undone["conflicts"], undone["not_kept"]) == ([], [])
    assert {path.lstat().st_uid for path in project.work.rglob("*")} == {project.work.stat().st_uid}
    assert all(row["undone"] for row in project.changes(run))
    assert project.undo(run)["undone"] == [] and tree(project.work) == before


def test_a_plain_folder_is_undone_path_by_path(redoubt):
    project = Project(redoubt).seed("put a/one 1; put a/two 2; put ab 3; put b/three 4")
    before, run = tree(project.work), project.run("rm -r a ab b/three; put c 5").run
    project.undo(run, "a")
    assert differences(before, tree(project.work)) == ["ab", "b/three", "c"]
    redoubt("undo", run, "three", cwd=project.work / "b")
    project.undo(run, project.work / "c")
    assert differences(before, tree(project.work)) == ["ab"]


def test_undo_never_overwrites_what_the_user_edited_and_names_the_conflict(project):
    names = ["during", "after", "between", "saved", "before", "free", "deleted"]
    project.host("; ".join(f"put {name} old" for name in names))
    shell = project.shell()
    project.host("echo user >>before")
    shell("; ".join(f"echo agent >>{name}" for name in names))
    shell("rm deleted; put added agent; put made/theirs agent")
    project.host("echo user | tee -a during between; sed -i '$a user' saved")
    shell("echo again >>between")
    shell.finish()
    project.host("echo user | tee -a after added deleted made/mine notes")
    conflicts = {"during", "after", "between", "saved", "added", "deleted"}
    marked = {row["path"] for row in project.changes(shell.run) if row["conflict"]}
    assert marked - {"made"} == conflicts and "notes" not in project.made(shell.run)

    edited = {name: project.read(name) for name in (*conflicts, "made/mine", "notes")}
    undone = project.undo(shell.run, code=3)
    assert set(undone["conflicts"]) - {"made"} == conflicts
    # It is as the user last saved it, with the run's earlier line in it.
    edited["between"] = "old\nagent\nuser\n"
    assert {name: project.read(name) for name in edited} == edited
    assert (project.read("free"), project.read("before")) == ("old\n", "old\nuser\n")
    assert not (project.work / "made/theirs").exists()
    said = project.user("undo", shell.run, code=3)
    assert all(name in said.stdout + said.stderr for name in conflicts)


def test_no_link_redirects_an_undo(project, folder):
    (outside := folder / "outside").mkdir()
    (outside / "code").write_text("private\n")
    project.host("put other/code one")
    before = tree(outside)
    run = project.run(f"rm -r src other/code; ln -s {outside} src; put added/code private").run
    project.host(f"rm -r other added; ln -s {outside} other; ln -s {outside} added")
    assert "private" not in str(project.made(run)["src/code"])
    project.undo(run, code=3)
    assert tree(outside) == before and project.read("src/code") == "one\n"
    # A plain copy does follow it.
    project.host("cp src/code other/code")
    assert tree(outside) != before


def test_undo_works_after_a_freeze_with_a_file_still_open(project):
    project.host(UNTRACKED)
    before, shell = tree(project.work), project.shell()
    shell(f"(set -e; {DAMAGE}); exec 5>>.gitignore; echo unclosed >&5")
    assert "notes" in project.made(shell.run)
    project.user.freeze()
    assert shell.child.wait(PATIENCE) == 137
    project.undo(shell.run)
    assert differences(before, tree(project.work)) == []


def test_undo_works_after_a_crash_and_still_spares_the_users_edit(own):
    project = Project(own).seed(REPOSITORY, UNTRACKED)
    before, shell = tree(project.work), project.shell()
    shell(f"(set -e; {DAMAGE})")
    own.kill("runner")
    shell.child.wait(PATIENCE)
    own("up")
    project.host("echo user >>notes")
    assert project.undo(shell.run, code=3)["conflicts"] == ["notes"]
    assert differences(before, tree(project.work)) == ["notes"]


def test_commits_stay_unless_gits_folder_is_named_or_was_destroyed(project):
    subjects = "git fsck --no-dangling; git log --format=%s"
    run = project.run("echo two >>notes; commit Second").run
    assert list(project.made(run)) == ["notes"]
    assert project.undo(run, code=None)["left_git"] and project.read("notes") == "one\n"
    assert project.host(subjects) == "Second\nFirst\n"
    project.undo(run, ".git")
    assert project.host(f"{subjects}; git status -s") == "First\n"

    before, run = tree(project.work), project.run("rm -rf .git src").run
    assert "not a git repository" in project.host("git status", check=False)
    assert not project.undo(run)["left_git"]
    assert differences(before, tree(project.work)) == []


def test_a_file_past_the_size_is_not_kept_and_its_rename_is_still_undone(project):
    project.host(f"truncate -s {TOO_LARGE} written moved")
    ran = project.run("echo a >written; mv moved elsewhere; echo two >>notes")
    assert [path for path, it in project.made(ran.run).items() if it["not_kept"]] == ["written"]
    assert project.kept()[ran.run]["bytes"] < 1 << 20
    assert project.undo(ran.run, code=3)["not_kept"] == ["written"]
    assert (project.read("written"), project.read("notes")) == ("a\n", "one\n")
    assert (project.work / "moved").stat().st_size == TOO_LARGE
    assert not (project.work / "elsewhere").exists()


def test_build_output_is_neither_listed_nor_kept(project):
    output = {"node_modules", "src/__pycache__", "target", ".venv"}
    project.host(
        "put target/CACHEDIR.TAG 'Signature: 8a477f597d28d172789f06886806bc55'; "
        "python3 -m venv --without-pip .venv; put src/target/file old; "
        + "; ".join(f"mkdir -p {it}; head -c 2M /dev/urandom >{it}/file" for it in output)
    )
    run = project.run("; ".join(f"echo new >{it}/file" for it in (*output, "src/target"))).run
    assert list(project.made(run)) == ["src/target/file"]
    assert project.kept()[run]["bytes"] < 1 << 20
    undone = project.undo(run, code=None)
    assert undone["undone"] == ["src/target/file"] and set(undone["output_folders"]) == output
    assert {project.read(f"{it}/file") for it in output} == {"new\n"}


def test_w11_what_is_kept_can_be_listed_and_removed(project, folder):
    user, home = project.user, f"home:{folder.name}"
    project.host("head -c 1M /dev/urandom >large")
    runs = {
        "undo": project.run("rm large").run,
        "held": project.run("put .envrc a").run,
        "copy": project.run("put notes two", "--review").run,
    }
    idle = project.run("cat notes; echo login >~/token", "--home", folder.name).run
    shell = project.shell("--home", folder.name)
    shell("put src/code two")
    kept = project.kept()
    assert {kept[run]["kind"]: run for run in runs.values()} == runs and idle not in kept
    assert {kept[run]["workspace"] for run in runs.values()} == {os.fspath(project.work)}
    assert kept[runs["undo"]]["bytes"] >= 1 << 20 and kept[home]["kind"] == "home"
    assert all(row["changed"] for row in kept.values())
    assert [kept[it]["in_use"] for it in (runs["undo"], shell.run, home)] == [False, True, True]
    assert all(it in user("kept", "list").stdout for it in (*runs.values(), home))

    for refused in (shell.run, home, "home:../..", "../homes", "run-000000000000"):
        user("kept", "remove", refused, code=1)
    shell.finish()
    for it in (*runs.values(), home):
        user("kept", "remove", it)
    assert not {*runs.values(), home} & set(project.kept())
    user("undo", runs["undo"], code=1)
    project.run("test ! -e ~/token", "--home", folder.name)
    assert project.undo(shell.run)["undone"] == ["src/code"]


def test_a_replaced_repository_and_a_deleted_branch_or_worktree_are_named_and_put_back(project):
    project.host(
        "git branch packed; git pack-refs --all; git branch loose; git worktree add -q fix"
    )
    look = "git fsck --no-dangling; git log --all --format=%s%d; git -C fix status -sb"
    before = project.host(look)
    ran = project.run("git branch -qD packed loose")
    assert f"loose, packed. To put git back as it was: redoubt undo {ran.run} .git" in ran.stderr
    project.undo(ran.run, ".git")
    project.undo(project.run("git worktree remove fix").run)
    assert project.host(look) == before
    ran = project.run("rm -rf .git; git init -q; git add notes; git commit -qm Fresh")
    assert f"deleted the repository .git. To put it back: redoubt undo {ran.run}" in ran.stderr
    project.user("undo", ran.run, "mistyped", code=1)
    project.undo(ran.run)
    assert project.host(look) == before


def test_undo_restores_a_file_under_each_of_its_names(project):
    project.host("ln notes twin")
    project.undo(project.run("echo two >>notes").run)
    assert project.host("cat twin; stat -c %h notes") == "one\n2\n"
