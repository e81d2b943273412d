"""What a workload can see and do. Each refusal stands beside the same attempt succeeding."""

import os
import socket
import subprocess

import pytest
from harness import bare_sandbox, python, require, require_root


def test_p1_files_are_reached_only_as_granted(redoubt, folder):
    (folder / "data").mkdir(mode=0o700)
    (folder / "data/file").write_text("text")
    read, write = f"cat {folder}/data/file", f"echo new > {folder}/data/file"
    assert "No such file" in redoubt.run(read, code=1).stderr
    assert redoubt.run(read, "--read", folder / "data").stdout == "text"
    assert "Read-only" in redoubt.run(write, "--read", folder / "data", code=2).stderr
    redoubt.run(f"{write}; touch made", "--write", folder / "data")
    assert (folder / "data/file").read_text() == "new\n"
    assert (redoubt.work / "made").stat().st_uid == os.geteuid()
    for flags in (["--read", "."], ["--read", redoubt.work, "--write", folder / "data"]):
        assert "Read-only" in redoubt.run("touch other", *flags, code=1).stderr
    for spelling in ("../work", "~/../work"):
        for flags in ([], ["--write", folder / "data"]):
            profile = f'filesystem.read = ["{spelling}"]'
            assert "Read-only" in redoubt.run("touch other", *flags, profile=profile, code=1).stderr


def test_the_home_and_tmp_are_private_and_a_named_home_is_kept(redoubt, folder):
    (redoubt.user_home / "credentials").touch()
    script = f"echo $HOME; ls -A ~ {folder}; touch ~/login {folder}/litter"
    first = redoubt.run(script).stdout
    assert first.startswith(f"{redoubt.user_home}\n") and "credentials" not in first
    assert redoubt.run(script).stdout == first
    assert not (folder / "litter").exists() and not (redoubt.user_home / "login").exists()
    redoubt.run("echo token > ~/login", "--home", folder.name)
    assert redoubt.run("cat ~/login", "--home", folder.name).stdout == "token\n"
    redoubt.run("cat ~/login", "--home", "another", code=1)
    assert redoubt.log(kind="sandbox")[-2]["detail"]["home"] == folder.name


def test_the_default_write_grant_is_refused_in_the_home_and_the_root(redoubt):
    for place in (redoubt.user_home, "/", "/usr/local"):
        assert "Change to the project" in redoubt.run(["true"], cwd=place, code=125).stderr
    redoubt.run(["true"], cwd=redoubt.user_home, profile="filesystem.write = []")


def test_p6_the_workload_holds_no_secret(redoubt):
    caller = {"API_KEY": "s3cret-value", "LANG": "C.UTF-8"}
    lines = redoubt.run(["env"], env=caller, profile='env.LEVEL = "info"').stdout.splitlines()
    proxies = {"HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"}
    others = {"PATH", "HOME", "LANG", "LEVEL", "NODE_USE_ENV_PROXY", "REDOUBT_RUN"}
    others |= {"SHELL", "USER", "LOGNAME"}
    assert {line.partition("=")[0] for line in lines} == proxies | others | {"REDOUBT_MCP_URL"}
    assert redoubt.run("ls /proc/$$/fd").stdout.split() == ["0", "1", "2"]
    assert "Permission denied" in redoubt.run("cat /proc/1/environ", code=1).stderr
    assert redoubt.run("echo $API_KEY", "--env", "API_KEY", env=caller).stdout == "s3cret-value\n"
    record = str(redoubt.log())
    assert "API_KEY" in record and "s3cret-value" not in record


def test_p6_redoubts_state_is_masked_whatever_is_granted(own, folder):
    (folder / "beside").write_text("visible")
    grant = ["--write", folder]
    assert own.run(f"cat {folder}/beside; ls -A {own.home}", *grant).stdout == "visible"
    own.run(f"touch {own.home}/planted", *grant, code=1)
    assert "own state" in own.run(["true"], "--read", own.home / "keys", code=125).stderr


def test_the_mask_cannot_be_moved_aside(unstarted):
    for name in ("above", "beside"):
        (unstarted.work / name).mkdir()
    unstarted.env["REDOUBT_HOME"] = str(unstarted.home.rename(unstarted.work / "above/state"))
    unstarted.run("mv beside moved")
    assert "busy" in unstarted.run("mv above elsewhere", code=1).stderr


def test_a_link_that_a_run_planted_widens_no_later_grant(redoubt, folder):
    (folder / "private").mkdir()
    (folder / "private/key").write_text("key")
    redoubt.run(["ln", "-s", folder / "private", "data"])
    assert "is a link" in redoubt.run("cat data/key", "--read", "data", code=125).stderr
    assert redoubt.run("cat data/key", "--read", folder / "private").stdout == "key"

    (redoubt.user_home / "tools/bin").mkdir(parents=True)
    kept = ["--home", folder.name]
    redoubt.run(f"ln -s {folder}/private ~/tools", *kept)
    assert "has a link" in redoubt.run(["true"], *kept, "--read", "~/tools/bin", code=125).stderr
    assert os.listdir(folder / "private") == ["key"]


def test_the_only_network_is_the_doors(redoubt, origin):
    direct = ["curl", "-s", "--noproxy", "*", origin.url("hello", "127.0.0.1")]
    assert subprocess.check_output(direct) == b"hello\n"
    redoubt.run(direct, profile=origin.grant(), code=7)
    assert len(origin.requests) == 1
    assert [
        line.split(":")[0].strip()
        for line in redoubt.run("grep : /proc/net/dev").stdout.splitlines()
    ] == ["lo"]


def test_a_host_socket_in_a_grant_is_no_third_door(redoubt):
    connect = python("import socket; socket.socket(socket.AF_UNIX).connect('host.sock')")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(redoubt.work / "host.sock"))
        listener.listen()
        assert bare_sandbox(*connect, cwd=redoubt.work).returncode == 0
        said = redoubt.run(connect, code=None).stderr
        # Landlock denies it where the kernel can, and elsewhere the launch is refused.
        assert "PermissionError" in said or "third door" in said
    (redoubt.work / "host.sock").unlink()
    own_socket = (
        "import socket; s = socket.socket(socket.AF_UNIX); s.bind('host.sock'); s.listen()\n"
    )
    redoubt.run(python(own_socket + connect[-1]))


def test_p9_without_landlock_a_grant_that_holds_a_socket_is_refused(own):
    """The kernel's answer is replaced, for the runner and all that it starts."""
    inject = "inject=landlock_create_ruleset:error=ENOSYS"
    own.replace(
        "runner",
        "strace",
        "-fqq",
        "-o",
        "/dev/null",
        "--seccomp-bpf",
        "-e",
        "trace=landlock_create_ruleset",
        "-e",
        inject,
    )
    (own.work / "deep").mkdir()
    own.run(["true"])
    assert own.log(kind="sandbox")[0]["detail"]["confinement"]["landlock"] is False
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(own.work / "deep/host.sock"))
        assert "deep/host.sock is a socket" in own.run(["true"], code=125).stderr
    own("down")


def test_a_workload_is_never_root_on_the_host(redoubt):
    require_root()
    child = redoubt.attach("id -u; read line")
    (group,) = [path for path in redoubt.run_cgroups() if (path / "cgroup.kill").exists()]
    for pid in (group / "cgroup.procs").read_text().split():
        with open(f"/proc/{pid}/status") as lines:
            status = dict(line.split(":", 1) for line in lines)
        assert "0" not in (status["Uid"] + status["Gid"] + status["Groups"]).split()
        assert int(status["CapEff"], 16) == 0
    assert child.first_line != "0"


@pytest.mark.parametrize(
    "attempt",
    [
        "open('f', 'w'); os.chmod('f', 0o4755)",
        "os.fchmod(os.open('f', os.O_CREAT), 0o2755)",
        "os.open('g', os.O_CREAT, 0o4755)",
        "subprocess.run(['unshare', '--user', 'true'], check=True)",
        "socket.socket(socket.AF_ALG, socket.SOCK_SEQPACKET)",
    ],
)
def test_seccomp_refuses_the_ways_back_to_privilege(redoubt, attempt):
    script = python(f"import os, socket, subprocess; {attempt}")
    assert "not permitted" in redoubt.run(script, code=1).stderr
    assert "not permitted" not in bare_sandbox(*script, cwd=redoubt.work).stderr


def test_no_execute_stops_programs_and_the_loader(redoubt):
    (redoubt.work / "inbox").mkdir()
    profile = 'filesystem.no_execute = ["inbox", "~", "/tmp"]'
    loader = "$(ldd /bin/true | grep -o '/[^ ]*/ld-[^ ]*' | head -1)"
    for attempt in ("inbox/true", f"{loader} inbox/true", "~/true", "/dev/shm/true"):
        script = f"for place in inbox ~ /dev/shm; do cp /bin/true $place || exit; done; {attempt}"
        redoubt.run(script)
        assert redoubt.run(script, profile=profile, code=None).returncode in (126, 127)
    redoubt.run("cp inbox/true . && ./true", profile='filesystem.no_execute = ["inbox"]')


def test_s8_a_clone_a_linked_worktree_and_a_plain_folder_all_launch(redoubt, folder):
    require(os.path.exists("/usr/bin/git"), "git")
    commit = ["git", "commit", "--quiet", "--allow-empty", "-m", "Work"]
    assert "git" not in redoubt.run(["git", "init", "--quiet", "-b", "main"]).stderr
    redoubt.run(commit)
    add = ["git", "worktree", "add", "--quiet", folder / "linked"]
    subprocess.run(add, cwd=redoubt.work, env=redoubt.env, check=True)
    redoubt.run(commit, cwd=folder / "linked")
    profiled = {"cwd": folder / "linked", "profile": "version = 1"}
    assert f"--write {redoubt.work}/.git" in redoubt.run(commit, **profiled, code=128).stderr
    redoubt.run(commit, "--write", redoubt.work / ".git", **profiled)
