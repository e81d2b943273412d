"""The container backend, with a real Docker daemon and a runner on its host."""

import json
import os
import select
import socket
import socketserver
import subprocess

import pytest
from conftest import NOBODY
from harness import (
    BINARY,
    IMAGE,
    PATIENCE,
    docker,
    marker,
    processes,
    python,
    require_docker,
    require_root,
    wait_for,
)
from mocks import Background
from switch import Switch
from test_freeze import ticking, ticks, wait_for_ticks
from test_gateway import Agent, server

IN_IMAGE = ["--image", IMAGE]


@pytest.fixture(autouse=True)
def workspace(folder):
    require_docker()
    require_root()


def owned(redoubt):
    os.chown(redoubt.work, NOBODY, NOBODY)
    return redoubt


def containers(run):
    return docker("ps", "--all", "--quiet", "--filter", f"label=redoubt.run={run}").split()


def test_an_image_runs_with_no_root_no_network_and_only_its_grants(redoubt, origin):
    owned(redoubt)
    (redoubt.user_home / "private").write_text("secret")
    script = f"""
        id -u; grep CapEff /proc/self/status; ls /sys/class/net; cat
        echo made > file; touch /etc/file /run/lock/file; cat ~/private; ls -A /.redoubt
        curl -s {origin.url("hello")}; curl -s {origin.url("hello", "other.test")} >&2
        curl -s --noproxy '*' 127.0.0.1:{origin.port}/hello; exit 7
    """
    ran = redoubt.run(script, *IN_IMAGE, profile=origin.grant(), input="typed\n", code=7)
    assert ran.stdout == f"{NOBODY}\nCapEff:\t{0:016}\nlo\ntyped\nhello\n"
    assert ran.stderr.count("Read-only") == 2 and "--allow other.test" in ran.stderr
    assert (redoubt.work / "file").stat().st_uid == NOBODY and len(origin.requests) == 1
    (record,) = redoubt.log(kind="sandbox")
    assert record["detail"]["backend"] == "container"
    assert record["detail"]["image_id"] == docker("inspect", "--format={{.Id}}", IMAGE)
    wait_for(lambda: not containers(record["run"]))
    # Docker alone would allow all of that.
    bare = docker("run", "--rm", "--network=none", IMAGE, "sh", "-c", "id -u; touch /etc/file")
    assert bare == "0"


def test_p9_what_a_container_cannot_be_given_is_refused_or_announced(redoubt):
    assert "docker pull absent" in redoubt.run(["true"], "--image=absent", code=125).stderr
    assert "not an image" in redoubt.run(["true"], "--image=a?b", code=125).stderr
    said = redoubt.run("ls; ! touch file", *IN_IMAGE).stderr
    assert "can only read the working directory" in said
    assert "cannot write" in redoubt.run(["true"], *IN_IMAGE, "--write=.", code=125).stderr
    profile = 'filesystem.no_execute = ["."]'
    assert "no_execute" in redoubt.run(["true"], *IN_IMAGE, profile=profile, code=125).stderr
    redoubt.run(["absent"], *IN_IMAGE, code=127)


def test_a_kept_home_lasts_and_redoubts_state_stays_hidden(redoubt):
    redoubt.run("echo login > ~/token", *IN_IMAGE, "--home=agent")
    assert redoubt.run("cat ~/token", *IN_IMAGE, "--home=agent").stdout == "login\n"
    script = f"ls -d {redoubt.home}; stat -f -c %T {redoubt.home}; ls -A {redoubt.home}"
    listed = redoubt.run(script, *IN_IMAGE, "--read", redoubt.home.parent, code=None)
    assert listed.stdout == f"{redoubt.home}\ntmpfs\n"


def test_q7_the_limits_hold_in_a_container(redoubt):
    greedy, forks = (
        python("x = b'x' * (300 << 20)"),
        "for i in $(seq 40); do sleep 5 & done; echo all",
    )
    redoubt.run(greedy, *IN_IMAGE)
    said = redoubt.run(greedy, *IN_IMAGE, profile='limits.memory = "128MiB"', code=137).stderr
    assert "limits.memory" in said
    assert redoubt.run(forks, *IN_IMAGE).stdout == "all\n"
    assert (
        "limits.processes"
        in redoubt.run(forks, *IN_IMAGE, profile="limits.processes = 10", code=None).stderr
    )
    said = redoubt.run(
        ["sleep", "600"], *IN_IMAGE, profile='limits.wall_time = "1s"', code=137
    ).stderr
    assert "limits.wall_time" in said


def test_a_tool_server_gets_a_container_of_its_own_and_a_freeze_ends_both(redoubt):
    agent, sleeper = Agent(owned(redoubt), server("mock"), *IN_IMAGE), marker()
    assert (
        agent.call("mock__shell", script=f"sleep {sleeper} >/dev/null 2>&1 & ls -d /.dockerenv")
        == "/.dockerenv"
    )
    assert len(containers(agent.run)) == 2 and wait_for(lambda: processes(sleeper))
    assert redoubt.freeze()["run_ids"] == [agent.run] and not processes(sleeper)
    assert agent.child.wait(PATIENCE) == 137
    wait_for(lambda: not containers(agent.run))


def test_a_low_risk_container_is_paused_resumed_and_can_be_stopped_while_paused(redoubt):
    run, file = (
        owned(redoubt).detach(ticking("ticks"), *IN_IMAGE, profile='risk = "low"'),
        redoubt.work / "ticks",
    )
    wait_for_ticks(file)
    order, at_freeze = redoubt.freeze()["id"], ticks(file)
    assert docker("inspect", "--format={{.State.Status}}", *containers(run)) == "paused"
    redoubt("thaw", order)
    assert ticks(file) == at_freeze
    redoubt("resume", run)
    wait_for_ticks(file)
    redoubt.freeze()
    assert redoubt.json("stop", run)["cause"] == "stopped"
    wait_for(lambda: not containers(run))


@pytest.mark.parametrize("risk", ["high", "low"])
def test_p3_a_docker_that_hangs_keeps_no_run_alive(unstarted, risk):
    """The runner's way to Docker is stalled. The daemon itself is left alone."""
    switch, path = Switch(), unstarted.user_home / "docker.sock"
    daemon = json.loads(docker("context", "inspect"))[0]["Endpoints"]["docker"][
        "Host"
    ].removeprefix("unix://")
    switch.route("runner", "docker", daemon, listen=path)
    try:
        unstarted.configure(f'docker_socket = "{path}"')
        sleeper = marker()
        run = unstarted.detach(["sleep", sleeper], *IN_IMAGE, profile=f'risk = "{risk}"')
        switch.cut.add("docker")
        assert unstarted.freeze()["run_ids"] == [run] and not processes(sleeper)
        assert unstarted.json("wait", run, code=137)["cause"] == "freeze"
    finally:
        switch.close()
    wait_for(lambda: not containers(run))


def test_no_container_outlasts_its_runner(own):
    sleeper = marker()
    running = own.detach(["sleep", sleeper], *IN_IMAGE)
    paused = own.detach(["sleep", "600"], *IN_IMAGE, profile='risk = "low"')
    own.freeze(paused)
    own.kill("runner")
    wait_for(lambda: not processes(sleeper) and not containers(running))
    assert containers(paused)
    own("up")
    wait_for(lambda: not containers(paused))


def test_a_host_socket_in_a_grant_is_no_third_door_in_a_container(redoubt):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(owned(redoubt).work / "door"))
        os.chmod(redoubt.work / "door", 0o777)
        listener.listen()
        dial = python("import socket; socket.socket(socket.AF_UNIX).connect('door')")
        assert redoubt.run(dial, *IN_IMAGE, code=None).returncode in (1, 125)
        docker(
            "run", "--rm", "--network=none", "-v", f"{redoubt.work}:/w", "-w", "/w", IMAGE, *dial
        )


def test_s2_doctor_names_the_proc_mount_and_the_container_option_that_mends_it():
    def sandbox(*options):
        words = ["docker", "run", "--rm", "--network=none", f"--user={NOBODY}", "--env=HOME=/tmp"]
        words += [f"--security-opt={it}=unconfined" for it in ("seccomp", "apparmor", *options)]
        words += [f"--volume={BINARY}:/redoubt:ro", IMAGE, "/redoubt", "--json", "doctor"]
        ran = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE)
        return json.loads(ran.stdout.splitlines()[0])

    covered = sandbox()
    assert (covered["name"], covered["state"]) == ("sandbox", "failed")
    assert "mount proc" in covered["detail"] and "systempaths=unconfined" in covered["detail"]
    assert sandbox("systempaths")["state"] == "ok"


class Disguise(Background, socketserver.ThreadingUnixStreamServer):
    """Passes on to the real daemon, and changes what that says of itself to as many other bytes."""

    def __init__(self, path, real, said):
        super().__init__(str(path), None)
        self.real, self.said = real, said.ljust(len(real))
        endpoint = json.loads(docker("context", "inspect"))[0]["Endpoints"]["docker"]
        self.daemon = endpoint["Host"].removeprefix("unix://")

    def finish_request(self, client, _):
        with socket.socket(socket.AF_UNIX) as server:
            server.connect(self.daemon)
            other = {client: server, server: client}
            while ready := select.select(list(other), [], [], PATIENCE)[0]:
                if not (data := ready[0].recv(1 << 20)):
                    return
                other[ready[0]].sendall(data.replace(self.real, self.said))


@pytest.mark.parametrize(
    ("real", "said", "reason"),
    [
        (b'"Name":"containerd"', b'"Name":"Podman"', "it is Podman"),
        (b'"name=seccomp,profile=default"', b'"name=rootless"', "it is rootless"),
        (b'"name=seccomp,profile=default"', b'"name=userns"', "remaps users"),
        (b"nothing", b"nothing", None),
    ],
    ids=["podman", "rootless", "userns", "ordinary"],
)
def test_c22_a_daemon_that_cannot_keep_a_runs_promises_is_refused_with_the_reason(
    unstarted, real, said, reason
):
    path = unstarted.user_home / "docker.sock"
    unstarted.configure(f'docker_socket = "{path}"')
    with Disguise(path, real, said):
        ran = unstarted.run(["true"], *IN_IMAGE, code=125 if reason else 0)
    assert not reason or reason in ran.stderr


def test_c22_a_mask_that_the_daemon_has_not_left_empty_refuses_the_run(unstarted):
    """The daemon is told to mount the mask one name over, so the real folder shows."""
    user, path = unstarted, unstarted.user_home / "docker.sock"
    user.configure(f'docker_socket = "{path}"')
    user("up")
    user.home.chmod(0o755)
    show = ["ls", user.home], "--read", user.home.parent, *IN_IMAGE
    with Disguise(path, b"nothing", b"nothing") as daemon:
        assert "keys" not in user.run(*show, code=None).stdout
        (user.home.parent / "other").mkdir()
        daemon.real, daemon.said = (
            f'{user.home.parent}/{it}"'.encode() for it in ("state", "other")
        )
        assert "is not empty" in user.run(*show, code=125).stderr
