"""A credential in the workspace is read as a placeholder, and a placeholder never replaces it."""

import gzip
import shlex
from pathlib import Path

import pytest
from harness import wait_for
from workspaces import (
    BACKENDS,
    PLACEHOLDER,
    REPOSITORY,
    Project,
    in_python,
    new_key,
    project_on,
)

KEY = new_key()
SETTINGS = f"# Ours\nPORT=3000\nAPI_KEY={KEY}\nDEBUG=true\n"
SEED = f"printf %s {shlex.quote(SETTINGS)} >.env"
MASKED = SETTINGS.replace(KEY, PLACEHOLDER)
NEW_PRIVATE_KEY = "openssl genpkey -algorithm ed25519"
# Each starts in a folder of its own, which has a `.env`.
ROUTES = {
    "cat": "cat .env",
    "read and write": "cat <>.env",
    "copy": "cp .env a; cat a",
    "link": "ln -s .env a; cat a",
    "hard link": "ln .env a; cat a",
    "rename": "mv .env a; cat a",
    "rename to an example": "mv .env .env.example; cat .env.example",
    "exchange": "touch a; " + in_python("libc.renameat2(-100, b'a', -100, b'.env', 2)") + "; cat a",
    "moved folder": 'mv "$PWD" "$PWD.moved"; cat "$PWD.moved/.env"',
    "folder moved to build output": 'mkdir ../node_modules; mv "$PWD" ../node_modules/a; cd ..; '
    "cat node_modules/a/.env",
    "append": "echo A=1 >>.env; cat .env",
    "proc root": 'cat "/proc/self/root$PWD/.env"',
    "reopened": "exec 5<.env; cat /proc/self/fd/5",
    "O_PATH reopened": in_python(
        "print(open('/proc/self/fd/%d' % os.open('.env', os.O_PATH)).read())"
    ),
    "O_PATH linked": in_python(
        "path = b'/proc/self/fd/%d' % os.open('.env', os.O_PATH); "
        "libc.linkat(-100, path, -100, b'a', 0x400); print(open('a').read())"
    ),
    "openat2": in_python(
        "how = (ctypes.c_uint64 * 3)(); "
        "print(os.read(libc.syscall(437, -100, b'.env', how, ctypes.c_size_t(24)), 999))"
    ),
    "tar": "tar c . | tr -d '\\0'",
    "git add": "git add -f .env; git show :./.env; cat .env",
    "new repository": "git init -q; commit Mine; git show HEAD:.env; cat .env",
}


@pytest.fixture
def project(redoubt):
    return Project(redoubt).seed(REPOSITORY, SEED)


def leaks(said, keys):
    return sorted(name for name, key in keys.items() if key in said)


@pytest.mark.parametrize("backend", BACKENDS)
def test_w3_credentials_are_masked_and_the_settings_beside_them_are_not(request, backend):
    files = [".env.local", ".env.production", "src/deep/.env", "changed/.env"]
    keys = {name: new_key() for name in [*files, "quoted", "url", "remote", "nested remote"]}
    shown = {".env.example": new_key(), "tracked/.env": new_key()}
    project = project_on(request, backend).seed(
        REPOSITORY,
        f"put tracked/.env API_KEY={shown['tracked/.env']}; put changed/.env A=1; commit Second",
        f"put .env.example API_KEY={shown['.env.example']}; {SEED}",
        "; ".join(f"put {name} API_KEY={keys[name]}" for name in files),
        f"""put a/.env 'export DB_PASSWORD="{keys["quoted"]}"'
        put b/.env DATABASE_URL=postgres://app:{keys["url"]}@db.test/app
        git remote add origin https://ada:{keys["remote"]}@origin.test/a.git
        git init -q nested
        git -C nested remote add origin https://{keys["nested remote"]}@origin.test/b.git""",
    )
    for name in ("deploy/server.key", "deploy/id_ed25519", "deploy/untelling"):
        project.host(f"mkdir -p deploy; {NEW_PRIVATE_KEY} >{name}")
        keys[name] = project.read(name).splitlines()[1]
    keys[".env"], everything = KEY, "grep -rah . . || true; git remote -v"
    assert leaks(project.host(everything), keys) == sorted(keys)

    ran = project.run(everything)
    assert leaks(ran.stdout, keys) == [] and leaks(ran.stdout, shown) == sorted(shown)
    assert "origin.test/a.git (push)" in ran.stdout
    assert project.run("cat .env").stdout == MASKED
    lifted = project.run(everything, "--read", ".env", "--read", "deploy/server.key", "--read=src")
    assert leaks(lifted.stdout, keys) == [".env", "deploy/server.key"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_link_rename_or_descriptor_reads_the_real_value(request, backend):
    names = {name: f"place{number}" for number, name in enumerate(ROUTES)}
    seed = f"for it in {' '.join(names.values())}; do (mkdir $it; cd $it; {SEED}); done"
    project = project_on(request, backend).seed(REPOSITORY, seed)
    attempts = {name: f"cd {names[name]}; {script}" for name, script in ROUTES.items()}

    def leaking(shell):
        return {name for name, (_, said) in shell.each(attempts).items() if KEY in said}

    assert leaking(project.control().shell()) == set(ROUTES)
    shell = project.shell()
    assert leaking(shell) == set()
    shell.finish()
    # Nor has it moved the value to where the next run would find it.
    assert project.run(f"grep -rlF {KEY} . || true").stdout == ""
    assert KEY not in project.said_of(shell.run)


def test_masks_hold_under_globs_in_other_grants_and_in_a_reviewed_copy(project):
    other, hidden = project.control(), {"a.secret": new_key(), "private/notes": new_key()}
    project.host("; ".join(f"put src/{name} {key}" for name, key in hidden.items()))
    script, keys = f"grep -rah . . {other.work} || true", hidden | {".env": KEY}
    profile = 'filesystem.hide = ["*.secret", "src/private/*"]'
    assert leaks(project.run(script, "--read", other.work).stdout, keys) == sorted(hidden)
    for flags in ([], ["--review"], ["--read", "."]):
        said = project.run(script, "--read", other.work, *flags, profile=profile).stdout
        assert leaks(said, keys) == [] and said.count(f"API_KEY={PLACEHOLDER}") == 2, flags

    run = project.run("sed -i s/3000/4000/ .env; echo two >>notes", "--review").run
    assert KEY not in project.said_of(run)
    project.apply(run)
    assert project.read(".env") == SETTINGS.replace("3000", "4000")


def test_w10_an_unencrypted_backup_and_the_key_to_any_other_are_masked(project):
    old = Path(__file__).parents[1] / "formats/schema-6/backup.tar.gz"
    (project.work / "src/data.bin").write_bytes(gzip.decompress(old.read_bytes()))
    (project.work / "backup.txt").write_text(project.user("backup", "--print-key").stdout)
    for path, sign in (("src/data.bin", "PRIVATE KEY"), ("backup.txt", "AGE-SECRET")):
        script = f"grep -ac '{sign}' {path} || true"
        assert int(project.run(script, "--read", path).stdout) > 0
        assert project.run(script).stdout in ("0\n", "")


@pytest.mark.parametrize("backend", BACKENDS)
def test_w7_a_file_stays_masked_while_the_user_saves_it(request, backend):
    project = project_on(request, backend).seed(REPOSITORY, SEED)
    saves = "for n in $(seq 4001 4200); do sed -i s/PORT=.*/PORT=$n/ .env; done"
    # It reads whatever lies beside the file too, and so sed's temporary copies.
    reader = in_python(
        """import contextlib
seen = set()
while not os.path.exists('stop'):
    for name in os.listdir():
        with contextlib.suppress(OSError):
            seen.update(open(name).read().split())
    os.path.exists('started') or os.mkdir('started')
print(*seen)"""
    )

    def watch(folder):
        shell = folder.shell()
        shell(f"{reader} >src/seen &")
        wait_for((folder.work / "started").exists, "the reader")
        folder.host(f"{saves}; touch stop")
        return shell, shell("wait; cat src/seen")

    assert KEY in watch(project.control())[1]
    shell, seen = watch(project)
    assert KEY not in seen and PLACEHOLDER in seen
    assert shell("cat .env") == MASKED.replace("3000", "4200")

    # What editors leave beside a file while they save it, and what appears only now.
    keys = dict.fromkeys(["sedAb12Cd", ".env~", ".env.swp", ".env.tmp.123", "#.env#"], KEY)
    project.host("; ".join(f"cp .env '{name}'" for name in keys))
    keys |= {name: new_key() for name in (".env", ".env.local", "later/.env")}
    project.host(f"put new API_KEY={keys['.env']}; mv new .env")
    project.host("; ".join(f"put {it} API_KEY={keys[it]}" for it in (".env.local", "later/.env")))
    project.host(f"{NEW_PRIVATE_KEY} >later.pem")
    keys["later.pem"] = project.read("later.pem").splitlines()[1]
    assert all(key in project.read(name) for name, key in keys.items())
    assert [name for name, key in keys.items() if key in shell.attempt(f"cat '{name}'")[1]] == []


def test_a_descriptor_kept_open_does_not_show_what_the_user_then_writes_in_place(project):
    project.seed("put tracked/.env A=1; git add tracked; git commit -qm Second; put plain/.env A=1")
    files = {3: ".env", 4: "plain/.env", 5: "tracked/.env"}
    key = new_key()

    def leaking(folder):
        shell = folder.shell()
        shell("exec " + " ".join(f"{number}<{path}" for number, path in files.items()))
        folder.host(f"echo OTHER_KEY={key} | tee -a {' '.join(files.values())}")
        again = "cat <&{0}; cat /proc/self/fd/{0}"
        return [it for number, it in files.items() if key in shell.attempt(again.format(number))[1]]

    assert leaking(project.control()) == list(files.values())
    assert leaking(project) == []


@pytest.mark.parametrize("backend", ["process", "container"])
def test_an_edit_arrives_with_the_real_values_and_one_that_would_lose_them_is_held(
    request, backend
):
    arriving = {
        "by-rename": ("sed -i s/3000/4000/ .env", SETTINGS.replace("3000", "4000")),
        "appended": ("echo A=1 >>.env", f"{SETTINGS}A=1\n"),
        "in-place": (
            'it=$(grep -v DEBUG .env); echo "$it" >.env',
            SETTINGS[: -len("DEBUG=true\n")],
        ),
    }
    held = {
        "overwritten": "echo PORT=1 >.env",
        "replaced": "echo PORT=1 >new; mv new .env",
        "line-dropped": "sed -i /API_KEY/d .env",
        "removed": "rm .env",
    }
    edits = {name: script for name, (script, _) in arriving.items()} | held
    seed = f"for it in {' '.join(edits)}; do (mkdir $it; cd $it; {SEED}); done"
    remote = f"https://ada:{KEY}@origin.test/a.git"
    project = project_on(request, backend).seed(REPOSITORY, seed, f"git remote add origin {remote}")
    script = "; ".join(f"(cd {name}; {edit})" for name, edit in edits.items())
    control = project.control()
    control.host(script)
    assert not any(KEY in control.read(f"{name}/.env") for name in held)

    ran = project.run(f"{script}; git config user.name Agent; git config core.pager more")
    expected = dict.fromkeys(held, SETTINGS) | {name: it for name, (_, it) in arriving.items()}
    assert {name: project.read(f"{name}/.env") for name in edits} == expected
    assert project.host("git config user.name; git remote get-url origin") == f"Agent\n{remote}\n"
    assert project.held(ran.run) == {".git/config", *(f"{name}/.env" for name in held)}
    assert "+PORT=4000" in project.made(ran.run)["by-rename/.env"]["patch"]
    project.apply(ran.run, ".git/config")
    assert project.host("git config core.pager; git remote get-url origin") == f"more\n{remote}\n"
    assert KEY not in ran.stderr + project.said_of(ran.run) + str(project.user.approvals())
    project.undo(ran.run)
    assert {project.read(f"{name}/.env") for name in edits} == {SETTINGS}


def test_a_stale_copy_does_not_put_a_placeholder_or_an_old_key_over_the_users_new_one(project):
    shell, key = project.shell(), new_key()
    shell("sed s/3000/4000/ .env >draft")
    project.host(f"sed -i s/{KEY}/{key}/ .env")
    shell("mv draft .env")
    shell.finish()
    assert f"API_KEY={key}\n" in project.read(".env") and PLACEHOLDER not in project.read(".env")


def test_what_a_run_made_itself_is_not_masked_for_it(project):
    key, shell = new_key(), project.shell()
    shell(f"put own/.env API_KEY={key}; {NEW_PRIVATE_KEY} -out own/key.pem")
    use = "cat own/.env; openssl pkey -in own/key.pem -noout && echo usable"
    assert shell(use) == f"API_KEY={key}\nusable\n"
    shell.finish()
    assert project.host(use) == f"API_KEY={key}\nusable\n"
    assert project.run(f"{use} || true").stdout == f"API_KEY={PLACEHOLDER}\n"


def test_w8_git_does_not_commit_the_placeholder_of_a_hidden_file_that_it_tracks(project):
    script = "cat src/code; echo two >>notes; git status -s src; git commit -qam Mine"
    assert project.run(script, profile='filesystem.hide = ["code"]').stdout.startswith(PLACEHOLDER)
    assert project.host("git show HEAD:src/code; git status -s src notes") == "one\n"


def test_a_commits_id_that_the_user_writes_meanwhile_is_no_credential(project):
    shell = project.shell()
    project.host("git checkout -q --detach; git rev-parse HEAD >REVISION")
    assert shell("git rev-parse HEAD; cat REVISION") == project.read("REVISION") * 2


def test_w8_git_commits_no_placeholder_over_a_tracked_file_that_the_user_has_filled_in(project):
    project.host("put app/.env API_KEY=; git add app; touch -d 2020-01-01 app/.env; git add app")
    project.host(f"git commit -qm App; put app/.env API_KEY={KEY}")
    ran = project.run(
        "cat app/.env; echo two >>notes; git stash -q; git stash pop -q; git commit -qam A"
    )
    assert ran.stdout == f"API_KEY={PLACEHOLDER}\n" and KEY in project.read("app/.env")
    assert project.host("git show HEAD:app/.env; git status -s app") == "API_KEY=\n M app/.env\n"


def test_the_diff_says_which_held_change_would_lose_a_credential(project):
    run = project.run("sed -i 's/^API/export API/' .env").run
    assert "real value" in project.user("diff", run, "--apply", code=1).stderr
    run = project.run("mv .env .env.local").run
    assert "removes real values" in project.user("diff", run).stdout and KEY in project.read(".env")
