"""Hosts and users as they come: no privilege, and missing features."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import NOBODY
from harness import SYSTEM_PATH, marker, processes, require_root, wait_for
from installations import program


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
