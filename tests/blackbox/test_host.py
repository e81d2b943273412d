"""Hosts and users as they come: no privilege, missing features, and agents under the home."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import NOBODY
from harness import SYSTEM_PATH, marker, processes, require_root, wait_for


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def like_pipx(home):
    venv = home / ".local/share/pipx/venvs/agent"
    subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", venv], check=True)
    program(next(venv.glob("lib/*/site-packages")) / "agent_core.py", "print('agent ran')")
    program(venv / "bin/agent", f"#!{venv}/bin/python\nimport agent_core\n")
    link(home / ".local/bin/agent", venv / "bin/agent")
    return home / ".local/bin"


def like_pip_user(home):
    environment = {"HOME": str(home)}
    packages = subprocess.run(
        ["/usr/bin/python3", "-m", "site", "--user-site"],
        env=environment,
        capture_output=True,
        text=True,
    )
    program(Path(packages.stdout.strip()) / "agent_core.py", "print('agent ran')")
    program(home / ".local/bin/agent", "#!/usr/bin/python3\nimport agent_core\n")
    return home / ".local/bin"


def own_interpreter(prefix, name):
    """Stands in for a Node or Python under the home: it needs its own `lib`."""
    program(prefix / "lib/runtime", "echo agent ran\n")
    (prefix / "bin").mkdir()
    shutil.copy("/bin/sh", prefix / "bin" / name)
    return f". {prefix}/lib/runtime\n"


def like_nvm(home):
    prefix = home / ".nvm/versions/node/v24"
    body = own_interpreter(prefix, "node")
    program(prefix / "lib/node_modules/agent/cli.js", f"#!/usr/bin/env -S node -e\n{body}")
    link(prefix / "bin/agent", "../lib/node_modules/agent/cli.js")
    return prefix / "bin"


def like_uv(home):
    pythons, venv = home / ".local/share/uv/python", home / ".local/share/uv/tools/my agent"
    body = own_interpreter(pythons / "cpython-3.13.1", "python3")
    link(pythons / "cpython-3.13", "cpython-3.13.1")
    link(venv / "bin/python", pythons / "cpython-3.13/bin/python3")
    program(venv / "pyvenv.cfg", "")
    program(venv / "bin/agent", f"#!/bin/sh\nexec '{venv}/bin/python' -c '{body}'\n")
    link(home / ".local/bin/agent", venv / "bin/agent")
    return home / ".local/bin"


@pytest.mark.parametrize("install", [like_pipx, like_pip_user, like_nvm, like_uv])
def test_an_agent_under_the_home_gets_one_command_that_works(redoubt, folder, install):
    redoubt.env["PATH"] = f"{install(redoubt.user_home)}:{SYSTEM_PATH}"
    program(redoubt.user_home / ".local/share/keyrings/login", "secret")
    said = redoubt.run(["agent", "two words"], "--home", folder.name, code=125).stderr
    (command,) = [shlex.split(line) for line in said.splitlines() if "redoubt run" in line]
    assert command[-2:] == ["agent", "two words"] and "--home" in command
    for _ in range(2):
        assert redoubt(*command[1:]).stdout == "agent ran\n"
    redoubt(*command[1:-2], "cat", redoubt.user_home / ".local/share/keyrings/login", code=1)


def test_a_system_program_that_stands_in_for_the_users_own_is_announced(redoubt):
    program(redoubt.user_home / "bin/uname", "#!/bin/sh\necho mine\n")
    ran = redoubt.run(["uname"], env={"PATH": f"{redoubt.user_home}/bin:{SYSTEM_PATH}"})
    assert ran.stdout == "Linux\n" and f"--read {redoubt.user_home}/bin/uname" in ran.stderr


def test_doctor_launches_a_sandbox_and_starts_no_service(unstarted):
    checks = {check["name"]: check["state"] for check in unstarted.rows("doctor")}
    assert checks["sandbox"] == checks["postgres"] == "ok"
    assert sorted(os.listdir(unstarted.home)) == ["config.toml"]


@pytest.mark.parametrize(
    ("fault", "step"),
    [
        ("-P uid_map -e inject=openat:error=EPERM", "uid map"),
        ("-e inject=sendto:error=EPERM", "loopback"),
    ],
)
def test_s1_a_restricted_user_namespace_is_diagnosed_and_nothing_runs(
    unstarted, folder, fault, step
):
    """The real bubblewrap, with the kernel's answer at one step replaced."""
    real = shutil.which("bwrap")
    program(
        folder / "bin/bwrap",
        f'#!/bin/sh\nexec /usr/bin/strace -fqq -o /dev/null {fault} {real} "$@"\n',
    )
    unstarted.env["PATH"] = f"{folder}/bin:{SYSTEM_PATH}"
    for said in (unstarted("doctor", code=1).stdout, unstarted.run("touch ran", code=125).stderr):
        assert step in said and "apparmor_restrict_unprivileged_userns" in said
        assert f'"{folder}/bin/bwrap" flags=(unconfined)' in said and "sysctl" not in said
    assert not (unstarted.work / "ran").exists()
    assert unstarted.log(kind="sandbox")[0]["decision"] == "deny"


def test_an_ordinary_user_with_no_cgroup_is_told_what_is_missing(ordinary, origin):
    ran = ordinary.run(f"curl -s {origin.url('hello')} > page; id -u", profile=origin.grant())
    assert ran.stdout == f"{NOBODY}\n" and "no default memory or process limit" in ran.stderr
    assert (ordinary.work / "page").read_text() == "hello\n"
    assert ordinary.log(kind="sandbox")[0]["detail"]["memory_bytes"] is None
    for asks in ('limits.memory = "1GiB"', "limits.processes = 9", 'risk = "low"'):
        said = ordinary.run(["true"], profile=asks, code=125).stderr
        assert "cannot be enforced here" in said and "delegated" in said
    states = {check["name"]: check["state"] for check in ordinary.rows("doctor")}
    assert (states["sandbox"], states["memory limit"]) == ("ok", "limited")
    ordinary.run("cp /bin/true .; ./true", profile='filesystem.no_execute = ["."]', code=126)

    sleeper = marker()
    script = f"setsid sleep {sleeper} & wait"
    ordinary.run(script, profile='limits.wall_time = "1s"', code=137)
    assert not processes(sleeper)
    run = ordinary.detach(script)
    (pid,) = wait_for(
        lambda: [p for p in processes(sleeper) if Path(f"/proc/{p}/comm").read_text() == "sleep\n"]
    )
    status = Path(f"/proc/{pid}/status")
    with ordinary.hung("freeze"):
        wait_for(lambda: "T (stopped)" in status.read_text())
    wait_for(lambda: "S (sleeping)" in status.read_text())
    assert ordinary.freeze()["run_ids"] == [run] and not processes(sleeper)
    ordinary("audit", "verify")


def test_an_ordinary_user_with_a_delegated_cgroup_gets_limits_and_pauses(redoubt, ordinary):
    require_root()
    # Beneath the shared runner's groups, which are beneath this process's own.
    groups = [parent / "delegated" for parent in redoubt.cgroups()]
    for group in groups:
        group.mkdir()
        for path in (group, *group.iterdir()):
            os.chown(path, NOBODY, NOBODY)

    def enter():
        for group in groups:
            (group / "cgroup.procs").write_text("0")
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)

    ordinary.spawn = {"preexec_fn": enter}
    try:
        eat = ["/usr/bin/python3", "-c", "bytearray(b'x') * (256 << 20)"]
        assert (
            "memory quota" in ordinary.run(eat, profile='limits.memory = "64MiB"', code=137).stderr
        )
        run = ordinary.detach(["sleep", "600"], profile='risk = "low"')
        ordinary.freeze()
        assert ordinary.state_of(run) == "paused"
    finally:
        ordinary("down")
        ordinary.spawn = {}
        for group in groups:
            wait_for(lambda group=group: subprocess.run(["rmdir", group]).returncode == 0)


def test_the_demo_tells_its_story_and_leaves_nothing(unstarted, folder):
    (folder / "tmp").mkdir()
    ran = unstarted("demo", env={"TMPDIR": str(folder / "tmp")})
    story = ["a script, not a model", "Saved.", "covers notes__delete_all", "covers paste.example"]
    for part in [*story, "1 run stopped", "stream cut after", "Verified: "]:
        assert part in ran.stdout
    assert os.listdir(folder / "tmp") == [] and os.listdir(unstarted.home) == ["config.toml"]
