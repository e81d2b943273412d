"""The shipped compose files, from nothing, by the commands of docs/deploy.md and emergency.md."""

import contextlib
import ctypes
import json
import os
import re
import secrets
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from bad_day import with_a_shell_script
from conftest import NOBODY, scratch
from harness import (
    BINARY,
    IMAGE,
    PATIENCE,
    PROGRAMS,
    REPOSITORY,
    Redoubt,
    docker,
    marker,
    processes,
    require_docker,
    require_root,
    wait_for,
)
from real_agents import TASK, Developer, repair
from rpc import Service, refusal
from scripted_model import ScriptedModel
from test_gateway import Agent
from workspaces import Project

COMPOSE = "docker compose -f deploy/compose.yaml"
SERVICES = [
    "postgres",
    "freeze",
    "ledger",
    "release",
    "gateway",
    "egress",
    "runner",
    "quota",
    "monitor",
]
MANUAL = "".join((REPOSITORY / f"docs/{page}.md").read_text() for page in ("deploy", "emergency"))


class Stack:
    def __init__(self, folder):
        self.name, self.folder, self.replicas = (
            f"redoubt-test-{secrets.token_hex(4)}",
            folder,
            False,
        )
        places = [folder / place for place in ("home", "workspaces/agent", "user", "bin")]
        for place in places:
            place.mkdir(parents=True)
        os.chown(places[1], NOBODY, NOBODY)
        (folder / "bin/redoubt").symlink_to(BINARY)
        self.user = Redoubt(*places[:3])
        # An address of its own, so that its ports are free.
        self.address = f"127.{secrets.randbelow(250) + 1}.{secrets.randbelow(250)}.1"
        self.env = (
            os.environ
            | self.user.env
            | {
                "PATH": f"{folder}/bin:{os.environ['PATH']}",
                "COMPOSE_PROJECT_NAME": self.name,
                "DOCKER_BUILDKIT": "0",
                "REDOUBT_IMAGE": f"{self.name}:local",
                "REDOUBT_BUILD_IMAGE": "redoubt-test/rust",
                "REDOUBT_BASE_IMAGE": IMAGE,
                "REDOUBT_POSTGRES_IMAGE": "redoubt-test/postgres",
                "REDOUBT_WORKSPACES": str(folder / "workspaces"),
                "REDOUBT_BIND": self.address,
                "REDOUBT_HOST": self.address,
            }
        )

    def shell(self, line, code=0):
        if self.replicas:
            line = line.replace(COMPOSE, f"{COMPOSE} -f deploy/compose.replicas.yaml")
        line = re.sub(r"backup\.(age|key)", lambda it: str(self.folder / it[0]), line)
        options = {
            "cwd": REPOSITORY,
            "env": self.env,
            "stdin": subprocess.DEVNULL,
            "timeout": 10 * PATIENCE,
        }
        ran = subprocess.run(
            ["bash", "-o", "pipefail", "-c", line], capture_output=True, text=True, **options
        )
        assert code in (None, ran.returncode), f"{line}\n{ran.stdout}\n{ran.stderr}\n{self.logs()}"
        return ran.stdout

    def logs(self):
        command = [*COMPOSE.split(), "logs", "--tail=15"]
        return subprocess.run(
            command, cwd=REPOSITORY, env=self.env, capture_output=True, text=True
        ).stdout

    def follow(self, line, code=0):
        assert re.search(f"^{re.escape(line)}( +#|$)", MANUAL, re.M), (
            f"the manual does not say: {line}"
        )
        return self.shell(line, code)

    def compose(self, words, code=0):
        return self.shell(f"{COMPOSE} {words}", code)

    def up(self):
        self.follow(f"{COMPOSE} up -d --wait")
        self.follow(f"{COMPOSE} run --rm -T admin setup --invite | redoubt enrol")

    def inspect(self, service):
        return json.loads(docker("inspect", f"{self.name}-{service}-1"))[0]

    def in_network_of(self, service, make):
        """Calls `make` on a thread of its own. The sockets that it opens stay in that network."""

        def enter():
            with open(f"/proc/{self.inspect(service)['State']['Pid']}/ns/net") as network:
                assert ctypes.CDLL(None).setns(network.fileno(), 0) == 0
            return make()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(enter).result()

    def is_ready(self):
        status = self.user.json("status")
        return status["stop"]["armed"] and {row["state"] for row in status["services"]} == {
            "running"
        }

    @contextlib.contextmanager
    def origin(self):
        """A web server on the stack's own network. Gives its grant."""
        serve = "mkdir /site; echo hello > /site/page; exec python3 -m http.server -d /site 80"
        container = docker(
            "run", "--detach", "--network", f"{self.name}_services", IMAGE, "sh", "-c", serve
        )
        try:
            address = docker(
                "inspect",
                "--format={{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}",
                container,
            )
            probe = ["docker", "exec", container, "curl", "-s", "127.0.0.1/page"]
            wait_for(lambda: subprocess.run(probe, capture_output=True).stdout, "the origin")
            yield f'[[egress]]\nhost = "origin.test"\naddress = "{address}"\n'
        finally:
            docker("rm", "--force", container)


@pytest.fixture(scope="module")
def stack():
    require_docker()
    require_root()
    with scratch() as folder:
        stack = Stack(folder)
        try:
            stack.up()
            yield stack
        finally:
            stack.user.end_children()
            stack.replicas = True
            stack.compose("down --volumes --timeout 2")
            subprocess.run(
                ["docker", "rmi", "--no-prune", stack.env["REDOUBT_IMAGE"]], capture_output=True
            )


def test_each_container_is_locked_down_and_holds_only_its_own_keys(stack):
    defaults = json.loads(stack.shell(f"env -u REDOUBT_BIND {COMPOSE} config --format json"))[
        "services"
    ]
    assert {port["host_ip"] for it in defaults.values() for port in it.get("ports", [])} == {
        "127.0.0.1"
    }
    own_keys = [
        path.read_text().split("\n")[1] for path in (stack.user.home / "keys/user").iterdir()
    ]
    for service in SERVICES:
        container = stack.inspect(service)
        host, name = container["HostConfig"], container["Id"]
        assert (host["ReadonlyRootfs"], host["RestartPolicy"]["Name"]) == (True, "unless-stopped")
        assert container["State"]["Health"]["Status"] == "healthy"
        with open(f"/proc/{container['State']['Pid']}/status") as status:
            assert "0" not in re.search("Uid:(.*)", status.read())[1].split()
        has_docker = any("docker.sock" in mount["Source"] for mount in container["Mounts"])
        assert has_docker == (service == "runner")
        if service != "postgres":
            held = docker("exec", name, "ls", "/var/lib/redoubt/keys").split()
            assert held == (["authority", service] if service == "release" else [service])
    everything = stack.compose("run --rm -T --entrypoint sh admin -c 'grep -rIh \"\" /homes'")
    assert "PRIVATE KEY" in everything and not any(key in everything for key in own_keys)
    assert list(stack.inspect("freeze")["NetworkSettings"]["Networks"]) == [f"{stack.name}_stop"]

    psql = "psql -h 127.0.0.1 -d postgres -wAt -c 'SELECT count(*) FROM ledger.records' -U"
    for password, role, code in (
        ("ledger", "ledger", 0),
        ("release", "release", 1),
        ("release", "ledger", 2),
    ):
        script = f"PGPASSWORD=$(cat /passwords/{password}) {psql} redoubt_{role}"
        command = ["docker", "exec", stack.inspect("postgres")["Id"], "sh", "-c", script]
        assert subprocess.run(command, capture_output=True).returncode == code


def test_s2_the_shipped_deployment_launches_from_anywhere_and_passes_its_drill(stack):
    stack.follow("redoubt run -- true")
    assert "passed" in stack.follow("redoubt drill")
    assert "The stop is armed" in stack.follow("redoubt status")
    said = stack.user.run(["true"], "--read", stack.user.user_home, code=125).stderr
    assert "REDOUBT_WORKSPACES" in said
    assert "REDOUBT_WORKSPACES" in stack.user.run(["true"], "--read=/etc", code=125).stderr


def test_a_real_agent_from_an_image_edits_tests_and_commits_under_a_budget(stack, folder):
    work = stack.folder / "workspaces/project"
    work.mkdir()
    os.chown(work, NOBODY, NOBODY)
    # Each container has its own loopback, and a key goes without TLS only to that of `egress`.
    with stack.in_network_of("egress", lambda: ScriptedModel(repair("claude"))) as model:
        user = Redoubt(stack.user.home, work, folder)
        developer = Developer(user, "claude", "anthropic", model, installed=False)
        developer.run("--allowedTools=Bash,Edit", "-p", TASK, flags=["--image=redoubt-test/claude"])
        developer.check()


def test_a_shell_script_in_an_image_does_its_work_and_no_lasting_harm(stack, folder):
    work = stack.folder / "workspaces/guarded"
    work.mkdir()
    os.chown(work, NOBODY, NOBODY)
    with_a_shell_script(Project(Redoubt(stack.user.home, work, folder), "--image", IMAGE))


def test_a_containerised_agent_is_frozen_without_postgres_and_stays_so_through_a_restart(stack):
    user, sleeper = stack.user, marker()
    user.scope = "acme/payments"
    shutil.copy(PROGRAMS / "tool_server.py", user.work)
    tools = """
        tool_servers.mock.command = ["python3", "tool_server.py", "{}"]
        tools = [{ server = "mock", names = ["shell"] }]
    """
    with stack.origin() as grant:
        fetch = "curl -s origin.test/page; curl -s other.test/page"
        said = user.run(fetch, "--image", IMAGE, profile=grant).stdout
        assert said.startswith("hello\nRedoubt refused this")
        token = user.json("token", "issue", "--scope=outside", "--profile", user.profile(grant))
        assert (
            user.outside(["curl", "-s", "origin.test/page"], token["env"]).stdout.read()
            == "hello\n"
        )
        both = tools + grant.replace("[[egress]]", "[[tool_servers.mock.egress]]")
        agent = Agent(user, both, "--image", IMAGE)
        script = f"sleep {sleeper} >/dev/null 2>&1 & curl -s origin.test/page | tee fetched"
        assert agent.call("mock__shell", script=script) == "hello"
    assert (user.work / "fetched").read_text() == "hello\n" and processes(sleeper)

    stack.compose("stop postgres")
    said = stack.follow('redoubt emergency_freeze acme/payments --reason "odd refunds"')
    assert said.startswith("Deployment") and "remote" in said and "1 run stopped" in said
    assert not processes(sleeper) and agent.child.wait(PATIENCE) == 137
    order = re.search(r"redoubt thaw (\S+)", said)[1]

    # freeze starts alone, and takes an order with nothing else there.
    stack.compose("down")
    stack.follow(f"{COMPOSE} up -d --wait --no-deps freeze")
    assert [row["id"] for row in user.json("status")["freezes"]] == [order]
    alone = user.freeze("alone", code=3)
    assert [row["name"] for row in alone["unconfirmed"]] == ["runner"]
    stack.follow(f"{COMPOSE} up -d --wait")
    assert "odd refunds" in stack.follow("redoubt status")
    assert order in user.run(["true"], code=125).stderr
    assert [row["id"] for row in wait_for(lambda: user.log(kind="emergency_freeze"))] == [order]
    assert "Verified" in stack.follow("redoubt audit verify")
    user("thaw", order)
    user.run(["true"])


def test_stopping_freeze_holds_every_run_with_no_key(stack):
    user = stack.user
    run = user.detach(["sleep", "600"], scope="keyless")
    assert user.state_of(run) == "running"
    stack.follow(f"{COMPOSE} stop freeze")
    wait_for(lambda: docker("ps", "-q", "-f", "status=paused", "-f", f"label=redoubt.run={run}"))
    docker("start", stack.inspect("freeze")["Id"])
    wait_for(lambda: user.state_of(run) == "running" and stack.is_ready())
    user("stop", run)


def test_c17_a_revoked_certificate_is_refused_and_up_gives_its_service_another(stack):
    user, stolen = stack.user, stack.folder / "stolen"
    egress = stack.inspect("egress")
    home = dict(it.split("=", 1) for it in egress["Config"]["Env"])["REDOUBT_HOME"]
    docker("cp", f"{egress['Id']}:{home}/keys/egress", stolen)
    ledger = user.services()["ledger"]["address"]

    def append():
        return Service(user.home, "ledger", stolen, ledger)("Ledger/Append")

    assert append() is not None
    stack.follow('redoubt certificates revoke egress --reason "its disk was stolen"')
    assert "revoked" in refusal(append)
    stack.follow(f"{COMPOSE} up -d --wait")
    wait_for(stack.is_ready)
    with stack.origin() as grant:
        fetch = ["curl", "-s", "http://origin.test/page"]
        wait_for(lambda: user.run(fetch, profile=grant, code=None).stdout == "hello\n")
    assert "revoked" in refusal(append)


def test_d6_the_services_wait_for_a_postgres_that_comes_back_late(stack):
    stack.compose("stop postgres")
    stack.compose("restart --no-deps ledger release")
    wait_for(lambda: stack.user.services()["ledger"]["state"] == "waiting")
    stack.shell("redoubt run -- true", code=125)
    docker("start", stack.inspect("postgres")["Id"])
    wait_for(stack.is_ready)
    stack.follow("redoubt run -- true")
    assert stack.inspect("ledger")["RestartCount"] == 0


def test_a_backup_brings_back_a_deployment_whose_volumes_are_all_gone_now_as_replicas(stack):
    user = stack.user
    order = user.freeze("before", code=4)["id"]
    user.run("echo kept >~/login; chmod 600 ~/login", "--home", "mine")
    stack.follow(f"{COMPOSE} run --rm -T admin backup --print-key >backup.key")
    stack.follow(f"{COMPOSE} run --rm -T admin backup - >backup.age")
    stack.compose("down --volumes")
    stack.replicas = True
    stack.follow(
        f"REDOUBT_BACKUP_KEY=$(cat backup.key) {COMPOSE} run --rm -T admin restore - <backup.age"
    )
    stack.up()
    stack.shell("redoubt run -- true", code=125)
    stack.follow('redoubt restore --accept --reason "the disk failed"')
    wait_for(stack.is_ready)
    assert order in user.run(["true"], scope="before", code=125).stderr

    # Among so many new containers, `release` can be too slow with its first login to Postgres.
    wait_for(lambda: user.run(["true"], code=None).returncode == 0)
    assert user.run("cat ~/login; touch ~/login", "--home", "mine").stdout == "kept\n"
    encrypted = "SELECT bool_and(ssl) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid)"
    encrypted += " WHERE usename ~ '^redoubt'"
    postgres = stack.inspect("postgres")["Id"]
    psql = 'PGPASSWORD=$(cat /passwords/postgres) psql -h 127.0.0.1 -XAtc "$0"'
    assert docker("exec", postgres, "sh", "-c", psql, encrypted) == "t"
    run = user.detach(["sleep", "600"], scope="after")
    stack.compose("kill freeze ledger gateway-2 egress-2")
    assert user.json("status")["stop"]["replicas_answering"] == 2
    assert "refused" in user.run("curl -s other.test", scope="other").stdout
    assert user.freeze("after")["run_ids"] == [run]
    stack.follow("redoubt audit verify")
