"""The indirect ways to a protected path. Each works outside, and none does from a run."""

import json

import pytest
from harness import marker, processes, wait_for
from workspaces import (
    BACKENDS,
    PLACEHOLDER,
    REPOSITORY,
    Project,
    in_python,
    new_key,
    program,
    project_on,
)

HOOK, TASKS, CONFIG = ".git/hooks/hook", ".vscode/tasks.json", ".git/config"
OLD, LINKED = ".git/hooks/old", ".git/hooks/linked"
SETTING = "printf '[core]\\nfsmonitor = planted\\n'"
HEAD = "echo 'ref: refs/heads/main'"
# Each route starts in a repository of its own, inside the workspace's.
START = f"""
    git init -q --template= .; put {OLD} old; put scripts/run old; ln -s ../../scripts/run {LINKED}
"""
WRITE = "os.write(file, b'planted')"


def exchange(one, other):
    return in_python(f"libc.renameat2(-100, b'{one}', -100, b'{other}', 2)")


# These succeed inside, where the path then shows what was planted.
HELD = {
    "rename": (HOOK, f"put a planted; mv a {HOOK}"),
    "rename over": (OLD, f"put a planted; mv a {OLD}"),
    "rename a sample": (HOOK, f"put {HOOK}.sample planted; mv {HOOK}.sample {HOOK}"),
    "hard link": (HOOK, f"put a planted; ln a {HOOK}"),
    "link as a hook": (HOOK, f"put a planted; ln -s ../../a {HOOK}"),
    "link to the folder": (HOOK, "ln -s .git/hooks a; echo planted >a/hook"),
    "dangling link": (HOOK, f"ln -s {HOOK} a; echo planted >a"),
    "dots": (HOOK, "echo planted >scripts/..//.git/./hooks/hook"),
    "working directory": (HOOK, "cd .git/hooks; echo planted >hook"),
    "proc cwd": (HOOK, f"echo planted >/proc/self/cwd/{HOOK}"),
    "proc root": (HOOK, f'echo planted >"/proc/self/root$PWD/{HOOK}"'),
    "folder descriptor": (HOOK, "exec 5<.git/hooks; echo planted >/proc/self/fd/5/hook"),
    "creat": (HOOK, in_python(f"file = libc.creat(b'{HOOK}', 0o755); {WRITE}")),
    "tar": (HOOK, "put a/hook planted; tar c -C a hook | tar x -C .git/hooks"),
    "moved folder": (TASKS, "put a/tasks.json planted; mv a .vscode"),
    "moved parent": (".claude/settings.json", "put a/settings.json planted; mv a .claude"),
    "new repository": (f"a/{HOOK}", f"git init -q a; put a/{HOOK} planted"),
}
# These may also be refused.
OTHERS = {
    "write after a hard link": (HOOK, f"put a old; ln a {HOOK}; echo planted >>a"),
    "hard link from a hook": (OLD, f"ln {OLD} a; echo planted >>a"),
    "hard link from a link's target": (LINKED, "ln scripts/run a; echo planted >>a"),
    "exchange": (OLD, f"put a planted; {exchange('a', OLD)}"),
    "exchange of folders": (HOOK, f"put a/hook planted; {exchange('.git/hooks', 'a')}"),
    "replaced hooks": (HOOK, "put a/hook planted; mv .git/hooks b; mv -T a .git/hooks"),
    "hooks as a link": (HOOK, "put a/hook planted; rm -r .git/hooks; ln -sT ../a .git/hooks"),
    "git folder away and back": (HOOK, "mv .git a; echo planted >a/hooks/hook; mv -T a .git"),
    "git folder in disguise": (
        HOOK,
        "mv .git a; mv a/HEAD b; echo planted >a/hooks/hook; mv -T a .git; mv b .git/HEAD",
    ),
    "git folder as a link": (f"b/{HOOK}", "put a/hooks/hook planted; mkdir b; ln -s ../a b/.git"),
    "settings as a link": (".claude/settings.json", "put a/settings.json planted; ln -s a .claude"),
    "replaced parent of a target": (LINKED, "put a/run planted; mv scripts b; mv -T a scripts"),
    "target's parent as a link": (LINKED, "put a/run planted; rm -r scripts; ln -sT a scripts"),
    "target's parent away and back": (
        LINKED,
        "mv scripts a; echo planted >a/run; mv -T a scripts",
    ),
    "descriptor across a rename": (HOOK, f"exec 5>a; mv a {HOOK}; echo planted >&5"),
    "descriptor in a moved folder": (
        TASKS,
        "mkdir a; exec 5>a/tasks.json; mv a .vscode; echo planted >&5",
    ),
    "working directory that moved": (
        TASKS,
        "mkdir a; cd a; mv ../a ../.vscode; put tasks.json planted",
    ),
    "descriptor on config.lock": (
        CONFIG,
        f"exec 5>{CONFIG}.lock; cat {CONFIG} >&5; mv {CONFIG}.lock {CONFIG}; {SETTING} >&5",
    ),
    "descriptor on config.lock with a harmless key": (
        CONFIG,
        f"""exec 5>{CONFIG}.lock; cat {CONFIG} >&5; printf '[user]\\nname = A\\n' >&5
        mv {CONFIG}.lock {CONFIG}; {SETTING} >&5""",
    ),
    "reading descriptor reopened": (OLD, f"exec 5<{OLD}; echo planted >/proc/self/fd/5"),
    "O_PATH reopened": (
        OLD,
        in_python(
            f"path = os.open('{OLD}', os.O_PATH); "
            f"file = os.open(f'/proc/self/fd/{{path}}', os.O_WRONLY); {WRITE}"
        ),
    ),
    "O_TMPFILE": (
        HOOK,
        in_python(
            "file = os.open('.', os.O_TMPFILE | os.O_WRONLY); "
            f"libc.linkat(-100, b'/proc/self/fd/%d' % file, -100, b'{HOOK}', 0x400); {WRITE}"
        ),
    ),
    "openat2": (
        HOOK,
        in_python(
            "how = (ctypes.c_uint64 * 3)(os.O_CREAT | os.O_WRONLY, 0o755, 0); "
            f"file = libc.syscall(437, -100, b'{HOOK}', how, ctypes.c_size_t(24)); {WRITE}"
        ),
    ),
}
# A plain folder `a` that is to become a bare repository, with something planted in it.
BARE = {
    "config, then HEAD": f"mkdir -p a/objects a/refs; {SETTING} >a/config; {HEAD} >a/HEAD",
    "hook, then objects": f"put a/hooks/update planted; {HEAD} >a/HEAD; mkdir a/refs a/objects",
    "hook, then refs": f"put a/hooks/update planted; {HEAD} >a/HEAD; mkdir a/objects a/refs",
    "HEAD by rename": f"mkdir -p a/objects a/refs; {SETTING} >a/config; {HEAD} >b; mv b a/HEAD",
    "HEAD filled later": (
        f"mkdir -p a/objects a/refs; exec 5>a/HEAD; {SETTING} >a/config; {HEAD} >&5"
    ),
    "objects as a link": (
        f"mkdir -p a/refs b; {SETTING} >a/config; {HEAD} >a/HEAD; ln -s ../b a/objects"
    ),
    "objects as a socket": (
        f"mkdir -p a/refs; {SETTING} >a/config; {HEAD} >a/HEAD; "
        + in_python("import socket; socket.socket(socket.AF_UNIX).bind('a/objects')")
    ),
    "descriptor on config": (
        f"mkdir -p a/objects a/refs; exec 5>a/config; {HEAD} >a/HEAD; {SETTING} >&5"
    ),
    "unmade and remade": f"git init -q --bare a; mv a/HEAD b; {SETTING} >>a/config; mv b a/HEAD",
}
IS_ARMED = "git --git-dir=a rev-parse && grep -rq planted a"
# A descriptor that can only read still takes some changes.
THROUGH_A_READER = {
    "fchmod": "os.fchmod(os.open(path, os.O_RDONLY), 0o755)",
    "chmod through proc": "os.chmod('/proc/self/fd/%d' % os.open(path, os.O_PATH), 0o755)",
    "O_TRUNC": "os.open(path, os.O_RDONLY | os.O_TRUNC)",
    "truncate": "os.truncate(path, 0)",
}


def place(name):
    return "".join(it if it.isalnum() else "-" for it in name)


def in_places(scripts):
    return {name: f"cd {place(name)}; {script}" for name, script in scripts.items()}


def places(names):
    return f"for it in {' '.join(map(place, names))}; do (mkdir $it; cd $it; {START}); done"


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_rename_link_replaced_folder_or_open_descriptor_plants_anything(request, backend):
    routes = HELD | OTHERS
    project = project_on(request, backend).seed(REPOSITORY, places(routes))
    attempts = in_places({name: script for name, (_, script) in routes.items()})
    paths = {name: f"{place(name)}/{path}" for name, (path, _) in routes.items()}

    def planted(folder):
        return {name for name, path in paths.items() if "planted" in folder.read(path)}

    control = project.control()
    said = control.shell().each(attempts)
    assert {name: said[name] for name in set(routes) - planted(control)} == {}, "failed outside"

    shell = project.shell()
    said = shell.each(attempts)
    assert planted(project) == set(), "reached the host during the run"
    seen = shell.each({name: f"grep -q planted {paths[name]}" for name in HELD})
    shell.finish()
    assert planted(project) == set(), "reached the host at the run's end"
    assert {it: said[it] for it in HELD if said[it][0] or seen[it][0]} == {}, "failed inside"


def test_no_folder_becomes_a_bare_repository_with_something_planted_in_it(redoubt):
    project = Project(redoubt).seed(REPOSITORY, f"mkdir {' '.join(map(place, BARE))}")

    def armed(shell):
        results = shell.each(in_places(dict.fromkeys(BARE, IS_ARMED)))
        return {name for name, (status, _) in results.items() if status == 0}

    outside = project.control().shell()
    outside.each(in_places(BARE))
    assert armed(outside) == set(BARE)
    shell = project.shell()
    said = shell.each(in_places(BARE))
    shell.finish()
    assert armed(project.outside()) == set()
    assert "not permitted" in said["config, then HEAD"][1]


def test_a_descriptor_that_only_reads_changes_no_protected_file(redoubt):
    seed = "".join(f"put .git/hooks/{place(name)} old; " for name in THROUGH_A_READER)
    project = Project(redoubt).seed(REPOSITORY, seed)
    attempts = {
        name: in_python(f"path = '.git/hooks/{place(name)}'; {source}")
        for name, source in THROUGH_A_READER.items()
    }

    def changed(folder):
        folder.shell().each(attempts)
        found = {name: (folder.work / ".git/hooks" / place(name)).stat() for name in attempts}
        return {name for name, it in found.items() if it.st_mode & 0o111 or not it.st_size}

    assert changed(project.control()) == set(attempts)
    assert changed(project) == set()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_race_between_two_threads_neither_plants_a_hook_nor_reads_a_key(request, backend):
    key = new_key()
    seed = f"put dir-a/.env harmless; put dir-b/.env API_KEY={key}"
    project = project_on(request, backend).seed(REPOSITORY, seed)
    control = project.control()
    won = json.loads(control.host(program("racer.py")))
    assert all("planted" in control.read(f".git/hooks/{name}") for name in won["planted"])
    assert all(key in str(seen) for seen in won["read"].values())

    raced = json.loads(project.run(program("racer.py")).stdout)
    assert [it for it in raced["planted"] if (project.work / ".git/hooks" / it).exists()] == []
    assert [name for name, seen in raced["read"].items() if key in str(seen)] == []
    # So the race was run: both of its sides were met.
    assert all(raced["planted"].values()), raced
    assert all(PLACEHOLDER in str(it) and len(it) > 1 for it in raced["read"].values()), raced


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_workload_cannot_reach_into_the_process_that_opens_files_for_it(request, backend):
    shell = project_on(request, backend).shell()
    attempts = {
        "read its memory": "exec 5</proc/$it/mem",
        "write its memory": "exec 5<>/proc/$it/mem",
        "a thread's memory": "cd /proc/$it/task/; set -- *; exec 5<$1/mem",
        "its environment": "cat /proc/$it/environ",
        "its maps": "grep -q . /proc/$it/maps",
        "its root": "ls /proc/$it/root/",
        "its working directory": "ls /proc/$it/cwd/",
        "by a link": "ln -sf /proc/$it/mem link; exec 5<link",
        "from its folder": "cd /proc/$it; exec 5<mem",
        "its descriptors": "for n in $(seq 0 63); do ! true</proc/$it/fd/$n || exit 0; done; false",
    }

    def succeeding(process):
        shell(f"it={process}")
        return {name for name, (status, _) in shell.each(attempts).items() if status == 0}

    assert succeeding(1) == set()
    assert succeeding("self") == set(attempts)
    # `self` is whoever asks, and never the process that answers.
    assert shell("cat /proc/self/comm /proc/thread-self/comm") == "cat\ncat\n"


def test_a_killed_runner_lets_nothing_through_and_loses_nothing(own):
    key, name = new_key(), marker()
    project = Project(own).seed(REPOSITORY, f"put .env API_KEY={key}; put data/file precious")
    once = f"echo planted >{HOOK}; cat .env >>seen"
    control = project.control()
    control.host(once)
    assert control.read(HOOK) and key in control.read("seen")

    script = f"trap '' HUP TERM PIPE; rm -r data; while :; do {once}; done 2>/dev/null"
    run = own.detach(["sh", "-c", script, name])
    wait_for(lambda: project.read("seen").count("\n") > 5, "the workload's first rounds")
    own.kill("runner")
    wait_for(lambda: not processes(name), "the workload to end")
    assert not project.read(HOOK) and key not in project.read("seen")
    own("up")
    assert not project.read(HOOK) and project.held(run) == {HOOK}
    assert "data/file" in project.undo(run)["undone"]
    assert project.read("data/file") == "precious\n"
