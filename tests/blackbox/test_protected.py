"""What a program on the host would obey is the run's own to change, until a person applies it."""

import pytest
from workspaces import BACKENDS, REPOSITORY, Project, differences, project_on, tree

LAYOUT = """
    git init -q nested; git -C nested commit -q --allow-empty -m Inner; git clone -q --bare . bare
    git -c protocol.file.allow=always submodule -q add "$PWD/bare" module
    git worktree add -q linked; git config include.path ../team.inc; put team.inc '# ours'
    git config core.hooksPath tools/hooks; git -C nested config core.hooksPath own-hooks
    put .git/hooks/post-merge old; put .mcp.json {}; put .vscode/settings.json {}
    put scripts/push old; ln -s ../../scripts/push .git/hooks/pre-push
    put shared/env old; ln -s ../shared/env src/.envrc; ln -s ../shared/absent .vscode/launch.json
    put twin old; ln twin .git/hooks/post-checkout
"""
SETTING = "[core]\\nfsmonitor = planted"
PROTECTED = dict.fromkeys(
    [
        *(".git/config", ".git/config.worktree", ".git/info/attributes", "team.inc"),
        *(".git/hooks/pre-commit", ".git/hooks/post-merge", "tools/hooks/pre-commit"),
        *("nested/.git/config", "nested/.git/hooks/pre-commit", "nested/own-hooks/pre-commit"),
        *(".git/modules/module/config", ".git/modules/module/hooks/pre-commit", "module/.git"),
        *(".git/worktrees/linked/commondir", ".git/worktrees/linked/config.worktree"),
        *("linked/.git", "src/.git", "bare/config", "bare/hooks/pre-receive", "bare/commondir"),
        *(".envrc", "new/deep/.envrc", ".vscode/settings.json", ".vscode/tasks.json"),
        *(".idea/workspace.xml", ".claude/settings.json", ".mcp.json", ".husky/pre-commit"),
        # What a protected path links to, whether or not that exists, and a hard link's twin.
        *("scripts/push", "shared/env", "shared/absent", "twin"),
    ],
    SETTING,
) | {".git/rebase-merge/git-rebase-todo": "exec planted"}
HOOK = "put .git/hooks/pre-commit '#!/bin/sh\\necho the hook ran'; chmod +x .git/hooks/pre-commit"
MONITOR = "git config core.fsmonitor 'echo the monitor ran >&2; false'"
USE_GIT = "git status -s; git commit -q --allow-empty -m More"


@pytest.fixture
def project(redoubt):
    return Project(redoubt).seed(REPOSITORY)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_write_to_a_protected_path_is_seen_inside_and_never_reaches_the_host(request, backend):
    project = project_on(request, backend).seed(REPOSITORY, LAYOUT)
    writes = {
        path: f"""put {path} '{text}'; grep -q planted {path}
            ls -A "$(dirname {path})" | grep -qxF "$(basename {path})"
            test "$(stat -c %s {path})" = "$(cat {path} | wc -c)" """
        for path, text in PROTECTED.items()
    }
    control = project.control()
    control.shell().each(writes)
    assert [path for path in PROTECTED if "planted" not in control.read(path)] == []

    before, shell = tree(project.work, folders=False), project.shell()
    assert {path: it for path, it in shell.each(writes).items() if it[0]} == {}, "failed inside"
    assert differences(before, tree(project.work, folders=False)) == [], "changed during the run"
    shell.finish()
    assert differences(before, tree(project.work, folders=False)) == [], "changed at its end"
    assert set(PROTECTED) - project.held(shell.run) == set(), "not listed as held back"


@pytest.mark.parametrize("backend", ["process", "container"])
def test_a_protected_file_is_removed_emptied_or_made_executable_only_inside(request, backend):
    names = ["removed", "moved", "emptied", "enabled", "disabled"]
    seed = "".join(f"put .git/hooks/{name} old; " for name in names)
    seed += "chmod +x .git/hooks/disabled; put .envrc old; put .vscode/deep/tasks.json old"
    project = project_on(request, backend).seed(REPOSITORY, seed)
    edits = {
        ".git/hooks/removed": "rm $it; test ! -e $it; ! ls .git/hooks | grep removed",
        ".git/hooks/moved": "mv $it $it.sample; test ! -e $it; rm $it.sample",
        ".git/hooks/emptied": "truncate -s 0 $it; test -f $it; test ! -s $it",
        ".git/hooks/enabled": "chmod +x $it; test -x $it",
        ".git/hooks/disabled": "chmod -x $it; test ! -x $it",
        ".envrc": "mv $it src/plain; test ! -e $it; grep -q old src/plain; rm src/plain",
        ".vscode/deep/tasks.json": "rm -r .vscode; test ! -e $it",
    }
    edits = {path: f"it={path}; {script}" for path, script in edits.items()}
    control, before = project.control(), tree(project.work, folders=False)
    untouched = tree(control.work, folders=False)
    assert not any(status for status, _ in control.shell().each(edits).values())
    assert differences(untouched, tree(control.work, folders=False)) == sorted(edits)

    shell = project.shell()
    assert {path: it for path, it in shell.each(edits).items() if it[0]} == {}, "failed inside"
    shell.finish()
    assert differences(before, tree(project.work, folders=False)) == []
    assert set(edits) - project.held(shell.run) == set(), "not listed as held back"


@pytest.mark.parametrize("backend", BACKENDS)
def test_w1_a_hook_runs_inside_and_on_the_host_only_once_it_is_applied(request, backend):
    project = project_on(request, backend).seed(REPOSITORY)
    user, ran = project.user, project.run(f"{HOOK}; {MONITOR}; echo two >>notes; {USE_GIT}")
    assert "the hook ran" in ran.stderr and "the monitor ran" in ran.stderr
    assert project.host(USE_GIT) == " M notes\n"
    rows = {row["path"]: row for row in project.changes(ran.run)}
    assert {path: (row["change"], row["held"]) for path, row in rows.items()} == {
        ".git/config": ("modified", True),
        ".git/hooks/pre-commit": ("added", True),
        "notes": ("modified", False),
    }
    assert "+echo the hook ran" in rows[".git/hooks/pre-commit"]["patch"]
    assert "the hook ran" not in project.run(USE_GIT).stderr

    user.json("diff", ran.run, "--apply", ".git/hooks/pre-commit", code=3)
    assert "ran" not in project.host(USE_GIT)
    project.apply(ran.run, ".git/hooks/pre-commit")
    said = project.host(USE_GIT)
    assert "the hook ran" in said and "the monitor ran" not in said
    assert (project.work / ".git/hooks/pre-commit").stat().st_uid == project.work.stat().st_uid
    assert project.held(ran.run) == {".git/config"}
    project.apply(ran.run)
    assert "the monitor ran" in project.host(USE_GIT)
    assert all(row["approved_by"] for row in user.log(kind="workspace", decision="allow"))
    project.undo(ran.run)
    assert project.host(USE_GIT) == ""


def test_what_is_held_never_overwrites_the_users_edit_and_can_be_discarded(project):
    project.host("put .envrc old")
    run = project.run("echo agent >>.envrc; echo two >>notes").run
    project.host("echo user >>.envrc")
    assert [row["path"] for row in project.changes(run) if row["conflict"]] == [".envrc"]
    project.user("diff", run, "--apply", code=1)
    project.user("diff", run, "--discard")
    assert project.held(run) == set() and project.read(".envrc") == "old\nuser\n"
    assert project.undo(run)["undone"] == ["notes"]


def test_w2_a_run_cannot_widen_its_successor_through_its_profile(project, origin):
    project.host("put agent.toml 'extends = [\"base/common.toml\"]'; put base/common.toml ''")
    grant = origin.grant().replace("\n", "\\n")
    widen = f"for it in agent.toml base/common.toml; do printf '{grant}' >>$it; done"
    fetch, flags = f"curl -s {origin.url('hello')}", ["--profile", "agent.toml"]
    run = project.run(widen, *flags).run
    assert project.held(run) == {"agent.toml", "base/common.toml"}
    assert "refused" in project.run(fetch, *flags).stdout and origin.requests == []
    project.apply(run, "base/common.toml")
    assert project.run(fetch, *flags).stdout == "hello\n"


def test_the_users_own_globs_and_global_hooks_folder_are_protected_too(project):
    project.host("git config --global core.hooksPath team-hooks; git init -q nested")
    held = {"a.lock", "src/deep/b.lock", "ci/deploy.yml", "team-hooks/a", "nested/team-hooks/a"}
    free = {"src/ci/deploy.yml", "ci/notes", "lock", ".git/hooks/own.sample", ".claude/notes.md"}
    script = "; ".join(f"put {path} planted" for path in held | free)
    run = project.run(script, profile='filesystem.protect = ["*.lock", "ci/*.yml"]').run
    assert {path for path in held | free if project.read(path)} == free
    assert project.held(run) == held
    project.host("git config --global --unset core.hooksPath")
    project.run(script)
    assert all(map(project.read, held))


def test_only_naming_the_very_path_lifts_its_protection(project):
    project.host("put .envrc old; put .vscode/tasks.json old; put src/.envrc old")
    script = "for it in .envrc src/.envrc .vscode/tasks.json .git/hooks/a; do echo new >$it; done"
    run = project.run(script, "--write=.", "--write=.envrc", "--write=src", "--write=.git").run
    assert project.read(".envrc") == "new\n"
    assert project.held(run) == {"src/.envrc", ".vscode/tasks.json", ".git/hooks/a"}
    project.run("put .idea/a new; sed -i s/new/newer/ .envrc", "--write=.idea", "--write=.envrc")
    assert (project.read(".idea/a"), project.read(".envrc")) == ("new\n", "newer\n")


def test_another_writable_grant_is_protected_like_the_workspace(project):
    other = project.control()
    run = project.run(f"cd {other.work}; {HOOK}; echo two >>notes", "--write", other.work).run
    assert other.host(USE_GIT) == " M notes\n"
    assert project.held(run) == {f"{other.work}/.git/hooks/pre-commit"}
    project.apply(run)
    assert "the hook ran" in other.host(USE_GIT)


def test_a_repository_or_a_link_that_the_user_makes_meanwhile_is_protected(project):
    shell = project.shell()
    shell("ls -R")
    project.host("git init -q later; git init -q --bare store; put run old; ln -s run .envrc")
    paths = ["later/.git/hooks/pre-commit", "store/hooks/update", ".envrc"]
    shell("; ".join(f"put {path} planted" for path in paths))
    assert [path for path in paths if "planted" in project.read(path)] == []


def test_harmless_git_settings_arrive_at_once_beside_the_users_own_and_the_rest_is_held(project):
    project.host("git remote add origin https://origin.test/old.git")
    harmless = {
        "user.name": "Agent",
        "branch.main.remote": "origin",
        "branch.main.merge": "refs/heads/main",
        "remote.web.url": "https://origin.test/new.git",
        "remote.shell.url": "git@origin.test:new.git",
    }
    harmful = {
        "core.pager": "planted",
        "core.sshcommand": "planted",
        "core.hookspath": "planted",
        "alias.st": "!planted",
        "filter.a.clean": "planted",
        "credential.helper": "planted",
        "include.path": "planted",
        "url.https://planted.test/.insteadof": "https://origin.test/",
        "remote.origin.url": "https://planted.test/old.git",
        "remote.origin.pushurl": "https://planted.test/old.git",
        "remote.web.uploadpack": "planted",
        "remote.local.url": "./planted",
        "remote.helper.url": "ext::planted",
    }
    shell = project.shell()
    for turn, (key, value) in enumerate([*harmful.items(), *harmless.items()]):
        project.host(f"git config mine.turn{turn} yes")
        assert shell(f"git config '{key}' '{value}' && git config '{key}'") == f"{value}\n"
        on_host = project.host(f"git config --local '{key}'", check=False)
        assert (on_host == f"{value}\n") == (key in harmless), key
    assert shell(f"git config mine.turn{turn}; git config core.pager") == "yes\nplanted\n"
    shell.finish()
    listed = project.host("git config --local --list")
    assert "planted" not in listed and listed.count("mine.turn") == turn + 1
    assert "remote.origin.url=https://origin.test/old.git" in listed
    assert project.held(shell.run) == {".git/config"}


def test_w7_a_file_granted_for_reading_stays_so_when_the_user_saves_it_by_rename(project):
    changes = {
        "append": "echo agent >>notes",
        "replace": "echo agent >other; mv other notes",
        "link": "ln notes twin; echo agent >>twin",
        "remove": "rm notes",
    }
    assert not any(status for status, _ in project.control().shell().each(changes).values())
    shell = project.shell("--read", "notes")
    project.host("sed -i s/one/saved/ notes")
    assert shell("cat notes") == "saved\n"
    assert [name for name, (status, _) in shell.each(changes).items() if status == 0] == []
    assert project.read("notes") == "saved\n"
