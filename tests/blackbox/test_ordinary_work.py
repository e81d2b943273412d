"""Ordinary work in a guarded workspace goes as it does outside, beside the user's own."""

import fcntl
import json
import os
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import NOBODY
from harness import marker, processes, python, require_root, wait_for
from test_freeze import ticks, wait_for_ticks
from workspaces import (
    BACKENDS,
    REPOSITORY,
    Project,
    differences,
    in_python,
    new_key,
    program,
    project_on,
    tree,
)

# So that the workspace has something of each kind that is guarded.
GUARDED = f"""
    put .gitignore .env; put .vscode/settings.json {{}}; commit Second; put .env API_KEY={new_key()}
"""
GIT = {
    "commit": "echo two >>notes; commit Two",
    "branch": "git checkout -qb topic; put a a; commit A; put b b; commit B",
    "rebase": "git checkout -q main; put c c; commit C; git checkout -q topic; git rebase -q main",
    "rebase -i": "GIT_SEQUENCE_EDITOR='sed -i 2s/pick/fixup/' git rebase -qi main",
    "rebase --exec": "git rebase -qf --exec 'test -e a' main; test ! -e .git/rebase-merge",
    "merge": "git checkout -q main; git merge -q --no-ff -m Merge topic; git branch -qd topic",
    "stash": "echo three >>notes; put d d; git stash -qu; test ! -e d; git stash pop -q; commit D",
    "mv": "git mv src source; commit Moved",
    "a subfolder": "cd source; echo two >>code; git commit -qam Below; git config user.name Below",
    "tag and gc": "git tag -am One v1; git gc -q --prune=now; git fsck --no-dangling",
    "remote add": "git remote add origin https://origin.test/a.git; git remote get-url origin",
    "push -u": "git init -q --bare store; git remote add near ./store; git push -qu near main",
    "fetch": "git fetch -q near; git status -sb | grep -q main...near/main",
    "clone": "git clone -q store clone; cd clone; git commit -q --allow-empty -m Far; git push -q",
    "worktree": "git worktree add -q linked; cd linked; put e e; commit E",
    "submodule": 'git -c protocol.file.allow=always submodule -q add "$PWD/store" module; '
    "git -C module commit -q --allow-empty -m Inner; git commit -qm Module",
}
HISTORY = (
    "git log --format='%an: %s' main linked -- | sort; git tag; git -C store log -1 --format=%s"
)
TOOLS = {
    "find": "find . -xdev -not -path './.git/*' | sort; find .git -xdev -name HEAD | sort",
    "one device": "stat -c %d . .git .git/config src notes .env .vscode | uniq | wc -l",
    "mv": "put m/deep/file a; i=$(stat -c %i m); mv m src/m; "
    "test $i = $(stat -c %i src/m); ls -R src",
    "rm -r": "put r/deep/file a; git init -q r/repository; rm -r r; test ! -e r",
    "cp -a": "put c/file a; ln c/file c/twin; ln -s file c/link; chmod 640 c/file; "
    "touch -hd 2020-01-02 c/*; cp -a c c2; stat -c '%N %a %h %Y' c2/*",
    "tar": "mkdir t; tar c c | tar xp -C t; stat -c '%N %a %h %Y' t/c/*",
    "sed -i": "sed -i s/one/two/ notes; cat notes",
    "a new program": "cp /bin/echo own; ./own ran; put own.sh '#!/bin/sh\\necho ran'; "
    "chmod +x own.sh; ./own.sh; cp /bin/true own; ./own",
    "FIFOs": "mkfifo p q; cat p >q & cat q & echo through >p; wait; rm p q",
    "/dev/stdin": "echo piped | cat /dev/stdin; cat /dev/stdin <notes; echo a >/dev/null",
    "/dev/stdout": "(echo out >/dev/stdout) | cat; (echo err >/dev/stderr) 2>e; cat e",
    "/dev/fd": "bash -c 'cat <(echo substituted)'; exec 5>f; echo a >/dev/fd/5; cat f",
    "/dev/tty": "script -qec 'echo own terminal >/dev/tty' /dev/null",
    "/proc/self": "cat /proc/self/comm; head -1 /proc/self/status; ls /proc/self/cwd/src; "
    "readlink /proc/self/fd/5 5<notes | xargs basename; ls /proc/self/fd",
    "a socket": "cd src; "
    + in_python(
        "import socket; it = socket.socket(socket.AF_UNIX); it.bind('s'); it.listen(); "
        "print(socket.socket(socket.AF_UNIX).connect_ex('s'), oct(os.stat('s').st_mode), "
        "socket.create_server(('127.0.0.1', 0)).getsockname()[0]); os.unlink('s')"
    ),
    "umask": "umask 027; touch u; mkdir v; stat -c %a u v",
    "SIGCHLD": "mkdir many; dash -ec 'for n in $(seq 300); do /bin/true & echo $n >many/$n; "
    "read it <many/$n; done; wait'; cat many/* | wc -l",
    "in parallel": "seq 200 | xargs -P8 -I@ sh -c 'mkdir -p all/a/b; echo @ >>all/a/b/c'; "
    "sort -u all/a/b/c | wc -l",
    "sqlite": 'python3 -c \'import sqlite3; it = sqlite3.connect("db"); it.executescript('
    '"pragma journal_mode=wal; create table t(a); insert into t values(7)"); '
    'print(*it.execute("select * from t")); it.close()\'; rm db',
    "to and from /tmp": "it=$(mktemp -d); put w/file a; mv w $it; mv $it/w .; rmdir $it; cat w/*",
}


@pytest.fixture
def project(redoubt):
    return Project(redoubt).seed(REPOSITORY, GUARDED)


@pytest.mark.parametrize("backend", BACKENDS)
def test_git_works_in_full_and_its_history_is_on_the_host(request, backend):
    project = project_on(request, backend).seed(REPOSITORY, GUARDED)
    control = project.control()
    for folder in (control, project):
        shell = folder.shell()
        assert {name: it for name, it in shell.each(GIT).items() if it[0]} == {}, folder.work.name
        shell.finish()
    assert project.host(HISTORY) == control.host(HISTORY)
    settings = "for it in user.name remote.origin.url branch.main.merge; do git config $it; done"
    assert project.host(settings) == control.host(settings)
    project.host("git fsck --no-dangling; git diff --quiet HEAD -- . ':!module'")


def test_git_works_in_a_run_that_starts_in_a_subfolder(project):
    script = f"echo two >>code; git commit -qam Below; git checkout -qb topic; {GIT['remote add']}"
    ran = project.run(f"{script}; put ../.git/hooks/a planted", cwd=project.work / "src")
    said = project.host("git status -sb; git log -1 --format=%s; git remote")
    assert said == "## topic\nBelow\norigin\n" and not project.read(".git/hooks/a")
    project.undo(ran.run)
    assert project.read("src/code") == "one\n"


def test_a_branch_that_changes_protected_files_is_checked_out_and_left_again(project):
    project.host("git checkout -qb other; git rm -qr .vscode; put .envrc new; put notes two")
    project.host("commit Other; git checkout -q main")
    look = "git status -s; ls -A .envrc .vscode/* 2>/dev/null; cat notes"
    shell = project.shell()
    assert shell(f"git checkout -q other; {look}") == ".envrc\ntwo\n"
    assert (project.read(".envrc"), project.read(".vscode/settings.json")) == ("", "{}\n")
    assert project.read("notes") == "two\n"
    assert shell(f"git checkout -q main; {look}") == ".vscode/settings.json\none\n"
    shell.finish()
    assert project.host("git status -s") == "" and project.held(shell.run) == set()


@pytest.mark.parametrize("backend", BACKENDS)
def test_everyday_programs_give_what_they_give_outside_and_nothing_else_is_left(request, backend):
    project = project_on(request, backend).seed(REPOSITORY, GUARDED)
    control, git = project.control(), set(tree(project.work / ".git"))
    outside, shell = control.shell().each(TOOLS), project.shell()
    assert {name: it for name, it in outside.items() if it[0]} == {}
    inside = shell.each(TOOLS)
    assert {name: (it, outside[name]) for name, it in inside.items() if it != outside[name]} == {}
    during = set(tree(project.work, git=False))
    shell.finish()
    expected, left = (tree(it.work, git=False) for it in (control, project))
    assert during == set(expected) and set(tree(project.work / ".git")) == git
    # An image has programs of its own, and lines that are written at once come in any order.
    assert set(differences(expected, left)) <= {"own", "all/a/b/c"}
    assert {path.lstat().st_uid for path in project.work.rglob("*")} == {project.work.stat().st_uid}


@pytest.mark.parametrize("backend", ["process", "container"])
def test_odd_calls_have_the_results_and_errors_that_they_have_outside(request, backend):
    project = project_on(request, backend).seed(REPOSITORY)
    # Root would be refused nothing.
    control = project.control(NOBODY if os.geteuid() == 0 else None)
    outside = json.loads(control.host(program("odd_calls.py")))
    inside = json.loads(project.run(program("odd_calls.py")).stdout)
    # docs/workspace.md lists the first two. The rest fail on both sides, for differing reasons.
    outside |= {
        "O_TMPFILE": ["ENOTSUP"],
        "reopened once removed": ["ENOENT", *outside["reopened once removed"][1:]],
    }
    either = ["rmdir 'empty/..'", "rmdir 'door/..'", "RENAME_EXCHANGE 'full/'"]
    either += ["RENAME_EXCHANGE 'new/'", "rename a file to 'full'", "rename a file to 'full/'"]
    for name in either:
        (inner,), (outer,) = inside.pop(name), outside[name]
        assert inner.startswith("E") and outer.startswith("E"), name
    unlike = [
        f"{name}: {it}, not {outside[name]}" for name, it in inside.items() if it != outside[name]
    ]
    assert not unlike, "\n".join(unlike)


def test_opening_files_leaves_a_program_the_processors_that_it_had(request):
    project = project_on(request, "process").seed(REPOSITORY)
    source = """
        import os
        every = os.sched_getaffinity(0)
        for own in (every, {min(every)}, {max(every)}):
            os.sched_setaffinity(0, own)
            for _ in range(2000):
                open("new", "w").close()
                assert os.sched_getaffinity(0) == own
        print(sorted(every))
    """
    assert json.loads(project.run(python(source)).stdout) == sorted(os.sched_getaffinity(0))


@pytest.mark.parametrize("backend", ["process", "container"])
def test_each_side_sees_the_others_work_and_so_does_a_watcher(request, backend):
    project = project_on(request, backend).seed(REPOSITORY, GUARDED)
    shell, edits = project.shell(), "put {0} a; put src/{0} a; put new b; mv new {0}.saved"
    shell(f"{shlex.join(program('watcher.py', '.', 'src'))} >/tmp/events 2>&1 &")
    wait_for(lambda: "watching" in shell.attempt("cat /tmp/events")[1], "the watcher")
    shell(f"! cat user src/user; {edits.format('agent')}")
    project.host(f"cat agent src/agent agent.saved; {edits.format('user')}; rm notes")
    assert shell("cat user src/user user.saved; test ! -e notes") == "a\na\nb\n"
    expected = {"notes", "agent", "src/agent", "agent.saved", "user", "src/user", "user.saved"}
    wait_for(lambda: expected <= set(shell("cat /tmp/events").split()), "every event")
    project.host("put .vscode/settings.json edited; commit Mine")
    assert (
        shell("cat .vscode/settings.json; git log -1 --format=%s; git status -s")
        == "edited\nMine\n"
    )


def test_a_lock_is_shared_with_the_host(project):
    shell = project.shell()
    for name in ("notes", "src/code"):
        with open(project.work / name) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            assert shell.attempt(f"flock -n {name} true")[0] == 1
        shell(f"exec 5>>{name}; flock -n 5")
        assert project.host(f"flock -n {name} true || echo held") == "held\n"
    for lock, command in (("index", "git add notes"), ("config", "git config user.name A")):
        project.host(f"touch .git/{lock}.lock")
        assert "File exists" in shell.attempt(command)[1], lock
        project.host(f"rm .git/{lock}.lock")
        shell(command)


def test_the_user_and_the_agent_commit_and_configure_at_the_same_time(project):
    script = """
        again() { for _ in $(seq 2000); do ! "$@" 2>/dev/null || return 0; done; "$@"; }
        touch $side; until [ -e user ] && [ -e agent ]; do sleep .01; done
        for n in $(seq 15); do
            echo $n >>$side; again git add $side; again git commit -qm "$side $n" $side
            again git config branch.$side$n.remote origin
        done
    """
    shell = project.shell()
    with ThreadPoolExecutor(1) as thread:
        user = thread.submit(project.host, f"side=user; {script}")
        shell(f"(set -e; side=agent; {script})")
        user.result()
    look = "git status -s; git log --format=%s | sort; git config --get-regexp ^branch | sort"
    assert shell(look) == project.host(look)
    shell.finish()
    said = project.host(f"git fsck --no-dangling; {look}").splitlines()
    for side in ("user", "agent"):
        assert {f"{side} {n}" for n in range(1, 16)} <= set(said)
        assert {f"branch.{side}{n}.remote origin" for n in range(1, 16)} <= set(said)
    assert project.host("git status -s") == ""


def test_a_run_that_is_busy_with_files_is_paused_and_goes_on_unharmed(project):
    require_root()
    work = "echo >>ticks; put d/$1 a; mv d/$1 d/$1.b; rm d/$1.b; put .envrc a; cat .env >/dev/null"
    shell = project.shell(profile='risk = "low"')
    shell(f"busy() {{ set -e; until [ -e stop ]; do {work}; done; echo whole; }}")
    shell("for it in one two three; do busy $it >>/tmp/said 2>&1 & done")
    file, user = project.work / "ticks", project.user
    for _ in range(3):
        wait_for_ticks(file)
        order, at_freeze = user.freeze()["id"], ticks(file)
        assert user.state_of(shell.run) == "paused"
        user("thaw", order)
        assert ticks(file) == at_freeze
        user("resume", shell.run)
    wait_for_ticks(file)
    assert shell("touch stop; wait; cat /tmp/said") == "whole\n" * 3


def test_a_run_that_waits_for_the_guard_is_paused_and_feels_nothing(project):
    require_root()
    shell, user, pipe = project.shell(profile='risk = "low"'), project.user, marker()
    shell(f"trap 'echo continued' CONT; mkfifo {pipe}; cat {pipe} >heard &")
    # Opening a pipe keeps its caller waiting for the guard until the other end is opened.
    wait_for(
        lambda: any("seccomp" in Path(f"/proc/{it}/wchan").read_text() for it in processes(pipe))
    )
    order = user.freeze()["id"]
    assert user.state_of(shell.run) == "paused"
    user("thaw", order)
    user("resume", shell.run)
    assert shell(f"echo whole >{pipe}; wait; cat heard") == "whole\n"


@pytest.mark.parametrize("backend", BACKENDS)
def test_w5_setgid_folders_work_and_no_file_becomes_setuid_or_setgid(request, backend):
    seed = "put shared/deep/file a; chmod g+s shared shared/deep"
    project = project_on(request, backend).seed(seed)
    works = {
        "cp -a": "cp -a shared copy; test -g copy/deep",
        "chmod -R": "chmod -R g+w shared; chmod -R u=rwX,go=rX shared; test -g shared/deep",
        "inherited": "mkdir shared/new; test -g shared/new",
        "git init --shared": "git init -q --shared team; cd team; put a a; commit A; test -g .git",
        "in /tmp": "it=$(mktemp -d); cp -a shared $it; test -g $it/shared; rm -r $it",
    }
    refused = {
        "setuid": "touch a; chmod u+s a",
        "setgid": "touch b; chmod g+xs b",
        "by a link": "touch c; ln -s c door; chmod g+xs door",
        "by a descriptor": "python3 -c \"import os; os.fchmod(os.open('d', os.O_CREAT), 0o2755)\"",
        "as it is made": "python3 -c \"import os; os.open('e', os.O_CREAT, 0o6755)\"",
    }
    for folder, marked in ((project.control(), 5), (project, 0)):
        said = folder.shell().each(works | refused)
        assert {name: said[name] for name in works if said[name][0]} == {}
        assert len(folder.host("find . -type f -perm /6000").split()) == marked


def test_w8_git_sees_the_teams_mcp_config_and_the_agent_sees_the_gateways(project):
    team = json.dumps({"mcpServers": {"team": {"command": "cat"}}})
    project.host(f"put .mcp.json '{team}'; commit Servers")
    shell = project.shell("--mcp-config", ".mcp.json")
    servers = json.loads(shell("cat .mcp.json"))["mcpServers"]
    assert servers and "team" not in servers
    assert shell("git status -s; git diff") == ""
    shell("echo two >>notes && git stash -q && git stash pop -q && git commit -qam Mine")
    shell("put more a && commit More && git reset -q --hard")
    assert json.loads(shell("cat .mcp.json"))["mcpServers"] == servers
    shell.finish()
    assert project.host("git status -s; git show HEAD:.mcp.json; cat .mcp.json") == f"{team}\n" * 2
    assert project.held(shell.run) == set()


def test_a_rebase_passes_through_a_protected_file_that_is_as_the_host_has_it(project):
    project.host("git checkout -qb other; put .vscode/settings.json other; commit Other")
    project.host("git checkout -q main; put notes two; commit Third")
    back = "git checkout -q main; git diff-index --quiet HEAD"
    ran = project.run(f"git checkout -q other; git rebase -q main; {back}")
    assert project.host("git log -2 --format=%s other; git status -s") == "Other\nThird\n"
    assert project.held(ran.run) == set()


def test_what_a_run_makes_beside_its_project_is_named(project):
    said = project.run(
        "git worktree add -q ../fix; mkdir ../passing ~/.own; rmdir ../passing"
    ).stderr
    assert f"{project.work.parent}/fix outside its grants" in said and said.count("outside") == 1
