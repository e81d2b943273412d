"""The user's own tools, identity and repository work inside, and their credentials stay outside."""

import contextlib
import os
import secrets
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import IMAGE, NODE, SYSTEM_PATH, VENV, require, require_docker, require_root
from installations import like_nvm, like_pip_user, like_pipx, like_uv, link, program

INSTALLS = [like_pipx, like_pip_user, like_nvm, like_uv]
IDENTITY = '[user]\n\tname = "Test \\"Q\\" Üser"\n\temail = user@example.test\n'
COMMIT = "git commit -q --allow-empty -m Work"
AUTHOR = "git log -1 --format='%an <%ae>, %cn'"
SECRET = "hunter2-of-the-test"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def outside(user, script, cwd=None):
    ran = subprocess.run(
        ["sh", "-ec", script], cwd=cwd or user.work, env=user.env, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


@pytest.fixture
def committer(redoubt):
    (redoubt.user_home / ".gitconfig").write_text(IDENTITY)
    outside(redoubt, "git init -q -b main; mkdir sub; touch top sub/own; git add .; " + COMMIT)
    return redoubt


@pytest.mark.parametrize("install", INSTALLS)
def test_a_program_under_the_home_runs_with_no_flag(redoubt, folder, install):
    programs = install(redoubt.user_home)
    write(redoubt.user_home / ".local/share/keyrings/login", "secret")
    path = {"PATH": f"{programs}:{SYSTEM_PATH}"}
    for _ in range(2):
        ran = redoubt.run(["agent"], "--home", folder.name, env=path)
        assert (ran.stdout, ran.stderr) == ("agent ran\n", "")
    assert redoubt.run("agent", env=path).stdout == "agent ran\n"
    redoubt.run("cat ~/.local/share/keyrings/login", env=path, code=1)
    read = redoubt.log(kind="sandbox")[-1]["detail"]["read"]
    assert str(programs) in read and str(redoubt.user_home) not in read


@pytest.mark.parametrize("install", INSTALLS)
def test_a_profile_gets_nothing_unasked_and_is_told_one_command_that_works(
    redoubt, folder, install
):
    redoubt.env["PATH"] = f"{install(redoubt.user_home)}:{SYSTEM_PATH}"
    write(redoubt.user_home / ".local/share/keyrings/login", "secret")
    flags = ["--home", folder.name]
    said = redoubt.run(["agent", "two words"], *flags, profile="version = 1", code=125).stderr
    (command,) = [shlex.split(line) for line in said.splitlines() if "redoubt run" in line]
    assert command[-2:] == ["agent", "two words"] and "--home" in command
    for _ in range(2):
        assert redoubt(*command[1:]).stdout == "agent ran\n"
    redoubt(*command[1:-2], "cat", redoubt.user_home / ".local/share/keyrings/login", code=1)
    assert redoubt.run(["agent"], profile="filesystem.user_tools = true").stdout == "agent ran\n"


def test_a_system_program_that_stands_in_for_the_users_own_is_announced(redoubt):
    program(redoubt.user_home / "bin/uname", "#!/bin/sh\necho mine\n")
    path = {"PATH": f"{redoubt.user_home}/bin:{SYSTEM_PATH}"}
    ran = redoubt.run(["uname"], env=path, profile="version = 1")
    assert ran.stdout == "Linux\n" and f"--read {redoubt.user_home}/bin/uname" in ran.stderr
    assert redoubt.run(["uname"], env=path).stdout == "mine\n"


def test_o6_the_users_own_node_and_uv_run_and_the_usual_variables_and_folders_exist(redoubt):
    home, prefix = redoubt.user_home, redoubt.user_home / ".nvm/versions/node/v24.0.0"
    for part in ("bin", "lib"):
        shutil.copytree(NODE / part, prefix / part, symlinks=True)
    (home / ".local/bin").mkdir(parents=True)
    shutil.copy(VENV / "bin/uv", home / ".local/bin")
    redoubt.env |= {"PATH": f"{prefix}/bin:{home}/.local/bin:{SYSTEM_PATH}", "SHELL": "/bin/dash"}
    script = "node -p process.execPath; npm --version; uv --version; echo $SHELL"
    assert redoubt.run(script).stdout == outside(redoubt, script)
    name = f"/var/tmp/{secrets.token_hex(8)}"
    redoubt.run(f'test "$USER" = "$(whoami)" && test "$LOGNAME" = "$USER" && touch {name}')
    assert not os.path.exists(name)
    assert redoubt.run("echo $SHELL", env={"SHELL": "/no/such"}).stdout == "/bin/bash\n"


def test_o6_rust_builds_through_rustups_proxies(redoubt):
    cargo = shutil.which("cargo")
    rustup = Path(os.environ.get("RUSTUP_HOME", Path.home() / ".rustup"))
    require(cargo and rustup.is_dir(), "Rust from rustup")
    env = {"PATH": f"{Path(cargo).parent}:{SYSTEM_PATH}", "RUSTUP_HOME": str(rustup)}
    script = "cargo init -q --vcs none --name hello && cargo run -q --offline"
    assert redoubt.run(script, env=env).stdout == "Hello, world!\n"


@pytest.mark.parametrize(
    ("program", "use"),
    [
        ("java", "keytool -list -cacerts -storepass changeit | head -1"),
        ("go", "go env GOROOT GOPROXY"),
        ("mvn", "mvn -v | head -2"),
    ],
)
def test_o6_a_toolchain_that_was_unpacked_in_the_home_works(redoubt, program, use):
    found = shutil.which(program, path=SYSTEM_PATH)
    require(found, program)
    prefix = redoubt.user_home / "sdk" / program
    # Its maker's archive has the files that Debian's package only links to.
    copy = ["cp", "-RL", "--reflink=auto", Path(found).resolve().parents[1], prefix]
    prefix.parent.mkdir()
    subprocess.run(copy, capture_output=True)
    redoubt.env["PATH"] = f"{prefix}/bin:{SYSTEM_PATH}"
    script = f"command -v {program}; {use}"
    assert redoubt.run(script).stdout == outside(redoubt, script)


def test_a_crowded_folder_of_scripts_leaves_room_for_the_toolchains(redoubt):
    scripts = redoubt.user_home / "bin"
    for number in range(150):
        program(scripts / f"script-{number}", "#!/bin/sh\necho script\n")
    redoubt.env["PATH"] = f"{scripts}:{like_nvm(redoubt.user_home)}:{SYSTEM_PATH}"
    assert redoubt.run("script-149; agent").stdout == "script\nagent ran\n"
    (scripts / "notes.txt").touch()
    ran = redoubt.run("agent")
    assert ran.stdout == "agent ran\n" and "over 128 mounts" in ran.stderr


def test_the_credentials_beside_the_users_tools_stay_outside(redoubt):
    home, node = redoubt.user_home, like_nvm(redoubt.user_home)
    for folder in ("bin", ".cargo/bin", "src/other/bin"):
        program(home / folder / f"tool-{len(folder)}", "#!/bin/sh\necho works\n")
    program(home / "bin/wrapper", f"#!/bin/sh\nexport DB_PASSWORD={SECRET}\n")
    program(home / "bin/token", SECRET)
    program(home / "src/linked/cli.js", "#!/bin/sh\necho works\n")
    link(home / "bin/linked", home / "src/linked/cli.js")
    for path in ("src/other/.git/HEAD", "src/other/lib/code", "src/linked/package.json"):
        write(home / path, "")
    subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", home / "venv"], check=True)
    beside = {
        home / "venv/bin/postactivate": f"export API_KEY={SECRET}\n",
        home / "src/linked/deploy/settings": SECRET,
        home / "src/other/bin/notes": SECRET,
        home / "src/other/tools/notes": SECRET,
        node.parent / "etc/npmrc": f"//mirror.test/:_authToken={SECRET}\n",
        home / ".cargo/credentials.toml": SECRET,
        home / "bin/notes.txt": SECRET,
        home / "bin/.env": SECRET,
        home / "src/other/.env": SECRET,
        home / "src/other/data/customers.csv": SECRET,
        home / ".npmrc": f"save-exact=true\n//mirror.test/:_authToken={SECRET}\n",
        home / ".gitconfig": f'[url "https://me:{SECRET}@git.test/"]\ninsteadOf = a:\n{IDENTITY}',
    }
    for path, text in beside.items():
        write(path, text)
    redoubt.env["PATH"] = f"{node}:{home}/bin:{home}/.cargo/bin:{home}/src/other/bin:{SYSTEM_PATH}"
    redoubt.env["PATH"] += f":{home}/venv/bin"
    search = f"grep -rl {SECRET} ~ | wc -l"
    assert int(outside(redoubt, search)) == len(beside) + 2
    ran = redoubt.run(f"agent; tool-3; tool-10; tool-13; linked; cat ~/.npmrc; {search}")
    assert ran.stdout == "agent ran\n" + "works\n" * 4 + "save-exact=true\n0\n"
    assert f"add --read: {home}/bin/wrapper" in ran.stderr
    redoubt.run(["wrapper"], "--read", home / "bin/wrapper")


def test_nothing_in_a_workspace_widens_what_is_shown(redoubt):
    private = redoubt.user_home / "private/bin/tool"
    program(private, "#!/bin/sh\necho private\n")
    link(redoubt.work / "bin/linked", private)
    link(redoubt.work / "other", private.parent)
    program(redoubt.work / "bin/script", f"#!{private}\n")
    path = {"PATH": f"{redoubt.work}/bin:{redoubt.work}/other:{SYSTEM_PATH}"}
    redoubt.run(["cat", private], env=path, code=1)
    for command in ("linked", "script", "tool"):
        assert "--read" in redoubt.run([command], env=path, code=125).stderr
    assert redoubt.run([private]).stdout == "private\n"


def test_a_link_that_was_left_in_another_project_widens_nothing(redoubt):
    home = redoubt.user_home
    write(home / ".config/service/login", SECRET)
    program(home / "private/bin/tool", "#!/bin/sh\n")
    for name in ("checkout", "plain"):
        program(home / name / "bin/own", "#!/bin/sh\n")
        link(home / name / "lib", home / ".config")
    write(home / "checkout/.git/HEAD", "")
    link(home / "checkout/bin/linked", home / "private/bin/tool")
    redoubt.env["PATH"] = f"{home}/checkout/bin:{home}/plain/bin:{SYSTEM_PATH}"
    assert redoubt.run("own; ls -A ~").stdout.split() == ["checkout", "plain"]


def test_a_kept_home_follows_tools_that_change(redoubt, folder):
    home, kept = redoubt.user_home, ["--home", folder.name]
    redoubt.env["PATH"] = f"{home}/current/bin:{SYSTEM_PATH}"
    program(home / "v1/bin/tool", "#!/bin/sh\necho one\n")
    link(home / "current", "v1")
    assert redoubt.run("tool", *kept).stdout == "one\n"
    (home / "current").unlink()
    program(home / "current/bin/tool", "#!/bin/sh\necho two\n")
    assert redoubt.run("tool", *kept).stdout == "two\n"


def test_o1_a_commit_has_the_users_identity_for_that_folder(committer):
    home, expected = committer.user_home, 'Test "Q" Üser <user@example.test>, Test "Q" Üser\n'
    for profile in (None, "version = 1"):
        committer.run(COMMIT, profile=profile)
        assert outside(committer, AUTHOR) == expected
    (home / "at-work").write_text("[user]\nemail = work@example.test\n")
    (home / "ignored").write_text("*.local\n")
    with (home / ".gitconfig").open("a") as config:
        config.write(f'[includeIf "gitdir:{committer.work}/"]\npath = at-work\n')
        config.write('[includeIf "gitdir:/elsewhere/"]\npath = missing\n')
        config.write("[core]\nexcludesFile = ~/ignored\n[commit]\ngpgSign = true\n")
    committer.run(f"touch a.local b && git add -A && {COMMIT}")
    assert "<work@example.test>" in outside(committer, AUTHOR)
    assert outside(committer, "git ls-files").split() == ["b", "sub/own", "top"]
    assert "user" not in (committer.work / ".git/config").read_text()


def test_the_users_filters_and_hooks_apply_to_a_commit_as_outside(committer):
    home = committer.user_home
    program(home / "hooks/commit-msg", '#!/bin/sh\necho Checked >>"$1"\n')
    write(home / "attributes", "*.note filter=strip\n")
    with (home / ".gitconfig").open("a") as config:
        config.write('[filter "strip"]\nclean = grep -v OUTPUT\n')
        config.write("[core]\nattributesFile = ~/attributes\nhooksPath = ~/hooks\n")
    write(committer.work / "a.note", "code\nOUTPUT\n")
    committer.run(f"git add -A && {COMMIT}")
    shown = outside(committer, "git show HEAD:a.note; git log -1 --format=%B")
    assert shown.split() == ["code", "Work", "Checked"]


def test_o1_in_an_image_the_user_has_a_name_and_their_identity(committer):
    require_root()
    require_docker()
    outside(committer, "chown -R 4321:4321 .")
    ran = committer.run(f"whoami && {COMMIT} && {AUTHOR}", "--image", IMAGE)
    assert ran.stdout.splitlines() == [
        "workload",
        'Test "Q" Üser <user@example.test>, Test "Q" Üser',
    ]


def test_o2_debians_maven_runs(redoubt):
    require(os.path.exists("/usr/bin/mvn"), "Debian's Maven")
    assert "Apache Maven" in redoubt.run(["mvn", "-v"]).stdout


@contextlib.contextmanager
def packaged_program():
    """A program of the test's own in the system's folders, with a folder for its settings."""
    name = f"test-{secrets.token_hex(4)}"
    binary, settings = Path("/usr/local/bin", name), Path("/etc", name)
    try:
        program(binary, f"#!/bin/sh\ncat {settings}/*\n")
        settings.mkdir()
        yield name, settings
    finally:
        binary.unlink(missing_ok=True)
        shutil.rmtree(settings, ignore_errors=True)


def test_o2_a_programs_settings_are_there_as_they_are_now_without_its_credentials(redoubt):
    require_root()
    with packaged_program() as (name, settings):
        (settings / "plain.conf").write_text("colour = red\n")
        (settings / "database.conf").write_text(f"password = {SECRET}\n")
        (settings / "token").write_text(f"{SECRET}\n")
        (settings / "private.conf").touch(0o600)
        (settings / "private.conf").write_text(f"{SECRET}\n")
        assert outside(redoubt, f"{settings.parent}/../usr/local/bin/{name}").count(SECRET) == 3
        command = [f"/usr/local/bin/{name}"]
        assert redoubt.run(command).stdout == "colour = red\n"
        (settings / "plain.conf").write_text("colour = blue\n")
        assert redoubt.run(command).stdout == "colour = blue\n"
        granted = redoubt.run(command, "--read", settings / "token").stdout
        assert granted == f"colour = blue\n{SECRET}\n"
    for name in ("shadow", "machine-id", "hostname", "resolv.conf", "postgresql/../fstab"):
        redoubt.run(["test", "-e", f"/etc/{name}"], code=1)


def test_o3_git_works_from_a_subfolder_a_worktree_and_a_submodule(committer, folder):
    work = committer.work
    ran = committer.run(f"git status -s; git mv own ../moved && {COMMIT}", cwd=work / "sub")
    assert ran.stdout == "" and f"all of the repository {work}" in ran.stderr
    assert outside(committer, "git status -s; git ls-files").split() == ["moved", "top"]

    outside(committer, f"git worktree add -q {folder}/linked; mkdir {folder}/linked/deep")
    for place in (folder / "linked", folder / "linked/deep"):
        committer.run(f"touch new && git add . && {COMMIT} && ! ls {work}/top", cwd=place)
    assert "deep/new" in outside(committer, "git ls-tree -r --name-only linked")

    outside(committer, f"git -c protocol.file.allow=always submodule -q add {folder}/linked module")
    committer.run("git commit -q --allow-empty -m Inner", cwd=work / "module")
    assert outside(committer, "git -C module log -1 --format=%s") == "Inner\n"


def test_o3_the_repository_gets_no_more_rights_than_were_meant(committer):
    place = {"cwd": committer.work / "sub"}
    for flags in (["--read", ".."], ["--read", "."], ["--review"]):
        ran = committer.run("git status -s && touch ../new", *flags, **place, code=1)
        assert ran.stdout == "" and "Read-only" in ran.stderr
    said = committer.run("git status", profile="version = 1", **place, code=128).stderr
    assert f"--write {committer.work}" in said
    settings = committer.user_home / ".config"
    (settings / "editor").mkdir(parents=True)
    outside(committer, "git init -q; touch other", cwd=settings)
    committer.run("cat ../other", cwd=settings / "editor", code=1)


def test_o3_a_run_cannot_give_its_successor_the_repository_around_its_own(committer):
    outside(committer, "git init -q clone")
    committer.run("! cat ../top && rm -r .git", cwd=committer.work / "clone")
    said = committer.run("cat ../top", cwd=committer.work / "clone", code=1).stderr
    assert f"--write {committer.work}" in said
    committer.run("cat ../top", cwd=committer.work / "sub")


def test_o3_a_holdout_is_not_given_away_with_gits_folder(committer):
    outside(committer, f"mkdir held; echo 42 > held/answers; git add .; {COMMIT}")
    peek = {"command": "git show HEAD:held/answers", "cwd": committer.work / "sub"}
    assert committer.run(**peek).stdout == "42\n"
    committer("holdout", "add", committer.scope, "held")
    committer.run(**peek, code=128)


def test_git_inside_prunes_no_worktree_that_it_cannot_see(committer, folder):
    for name in ("one", "two", "gone"):
        outside(committer, f"git worktree add -q {folder}/{name}")
    shutil.rmtree(folder / "gone")
    outside(committer, "touch staged; git add staged", cwd=folder / "two")
    for place in (committer.work, folder / "one"):
        committer.run(f"git worktree prune; git gc -q && {COMMIT}", cwd=place)
    assert outside(committer, "git status -s", cwd=folder / "two") == "A  staged\n"
    assert sorted(os.listdir(committer.work / ".git/worktrees")) == ["one", "two"]


def test_o3_a_forged_git_file_opens_no_other_repository(committer, folder):
    outside(committer, f"git worktree add -q {folder}/linked")
    victim, hostile = committer.work / ".git", folder / "hostile"
    write(hostile / "own/gitdir", f"{hostile}/.git\n")
    write(hostile / "own/commondir", f"{victim}\n")
    for named in (victim, victim / "worktrees/linked", hostile / "own"):
        write(hostile / ".git", f"gitdir: {named}\n")
        committer.run(["cat", victim / "HEAD"], cwd=hostile, code=1)
    committer.run(["cat", victim / "HEAD"], cwd=folder / "linked")


def test_o4_programs_that_read_no_variable_trust_an_inspected_host(trusting, site):
    require(os.path.exists("/usr/bin/wget"), "wget")
    url, profile = site.url("hello"), site.grant() + 'methods = ["GET"]\n'
    bare = "env -i https_proxy=$https_proxy"
    clients = [
        f"{bare} curl -sS {url}",
        f"{bare} wget -qO- {url}",
        f"{bare} /usr/lib/apt/apt-helper -qq download-file {url} /tmp/page >&2 && cat /tmp/page",
    ]
    for client in clients:
        assert trusting.run(client, profile=profile).stdout == "hello\n"
    system = Path("/etc/ssl/certs/ca-certificates.crt")
    shutil.copy(system, trusting.work / "outside.pem")
    trusting.run(f"{clients[0]} --cacert outside.pem", profile=profile, code=60)


def test_o4_so_does_a_program_in_an_image(trusting, site):
    require_docker()
    client = f"env -i https_proxy=$https_proxy curl -sS {site.url('hello')}"
    ran = trusting.run(client, "--image", IMAGE, profile=site.grant() + 'methods = ["GET"]\n')
    assert ran.stdout == "hello\n"
