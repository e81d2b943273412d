"""Drives the real `redoubt` program as its users do, and watches from outside."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import textwrap
import time
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
TARGET = Path(os.environ.get("REDOUBT_TARGET", REPOSITORY / "target"))
BINARY = Path(os.environ.get("REDOUBT_BINARY", TARGET / "debug/redoubt")).resolve()
VENV = TARGET / "test-tools/python"
NODE = (TARGET / "test-tools/node").resolve()
PROGRAMS = Path(__file__).resolve().parent / "programs"
SYSTEM_PATH = "/usr/bin:/bin"
IMAGE = "redoubt-test/base"
DOCKER = "Docker with Compose v2"
# A bound for what should take moments, never a measure of speed.
PATIENCE = 60


def wait_for(condition, what="the condition"):
    """It looks less often as the wait grows, and so leaves the processors to what it waits for."""
    started = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - started
        assert waited < PATIENCE, f"gave up waiting for {what}"
        time.sleep(min(max(0.02, waited / 3), 0.5))
    return value


def require(condition, what):
    """Skips a test that this machine cannot run. In CI that is a failure."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this test needs {what}")


def require_root():
    require(os.geteuid() == 0, "root")


def require_docker():
    compose = shutil.which("docker") and subprocess.run(
        ["docker", "compose", "version"], capture_output=True
    )
    image = compose and subprocess.run(["docker", "inspect", IMAGE], capture_output=True)
    require(
        image and image.returncode == compose.returncode == 0, f"{DOCKER}, as tests/run sets it up"
    )


def docker(*words, **options):
    command = ["docker", *map(str, words)]
    ran = subprocess.run(
        command, capture_output=True, timeout=5 * PATIENCE, **({"text": True} | options)
    )
    assert ran.returncode == 0, f"{words}\n{ran.stdout}\n{ran.stderr}"
    return ran.stdout.strip() if options.get("text", True) else ran.stdout


def postgres_programs():
    packaged = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return Path(shutil.which("initdb") or packaged[-1]).resolve().parent


def free_port():
    """Below the ephemeral range, so that no connection takes it before its user does."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", 20_000 + secrets.randbelow(10_000)))
            return probe.getsockname()[1]


def processes(word):
    """The live processes on this machine that have `word` as an argument."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if word.encode() in (folder / "cmdline").read_bytes().split(b"\0"):
                found.append(int(folder.name))
    return found


def process_state(pid):
    """The kernel's letter, such as S for sleeping and T for stopped."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]


def is_alive(pid):
    try:
        return process_state(pid) not in "ZX"
    except OSError:
        return False


def suspend(pid):
    """SIGSTOP takes effect only as each thread next runs."""

    def is_running(thread):
        with contextlib.suppress(OSError):
            return (thread / "stat").read_text().rpartition(") ")[2][0] not in "TZX"

    os.kill(pid, signal.SIGSTOP)
    wait_for(lambda: not any(map(is_running, Path(f"/proc/{pid}/task").iterdir())))


def marker():
    """A number of seconds for `sleep`, by which its process can be found."""
    return f"600.{secrets.randbelow(10**12)}"


def bare_sandbox(*command, cwd):
    """The control for a protection of Redoubt's own: bubblewrap without it."""
    mounts = ["--ro-bind", "/", "/", "--bind", cwd, cwd, "--dev", "/dev", "--proc", "/proc"]
    command = ["bwrap", "--unshare-all", "--die-with-parent", *mounts, *command]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=PATIENCE)


def python(source):
    return ["/usr/bin/python3", "-u", "-c", textwrap.dedent(source)]


class Redoubt:
    """One person, in one working directory, using one deployment."""

    def __init__(self, home, work, user_home, binary=BINARY, **spawn):
        self.home, self.work, self.user_home = home, work, user_home
        self.binary, self.spawn = binary, spawn
        self.scope = f"test/{secrets.token_hex(4)}"
        self.env = {"PATH": SYSTEM_PATH, "HOME": str(user_home), "REDOUBT_HOME": str(home)}
        self.children = []

    def start(self, *words, env=None, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {"cwd": self.work, "text": True, **pipes, **self.spawn, **options}
        command = [str(word) for word in (self.binary, *words)]
        self.children.append(subprocess.Popen(command, env=self.env | (env or {}), **options))
        return self.children[-1]

    def __call__(self, *words, code=0, input=None, **options):
        child = self.start(*words, **options)
        stdout, stderr = child.communicate(input, timeout=2 * PATIENCE)
        assert code in (None, child.returncode), f"exit {child.returncode}\n{stdout}\n{stderr}"
        return subprocess.CompletedProcess(words, child.returncode, stdout, stderr)

    def rows(self, *words, **options):
        return [json.loads(line) for line in self("--json", *words, **options).stdout.splitlines()]

    def json(self, *words, **options):
        (row,) = self.rows(*words, **options)
        return row

    def profile(self, text):
        path = self.user_home / f"{secrets.token_hex(4)}.toml"
        path.write_text(textwrap.dedent(text))
        return path

    def outside(self, command, env=None):
        """Starts a program in no sandbox."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        env = {"PATH": SYSTEM_PATH} | (env or {})
        self.children.append(subprocess.Popen(command, env=env, cwd=self.work, text=True, **pipes))
        return self.children[-1]

    def run_words(self, command, flags=(), profile=None, scope=None):
        words = ["run", "--scope", scope or self.scope, *flags]
        if profile is not None:
            words += ["--profile", self.profile(profile)]
        return [*words, "--", *(["sh", "-c", command] if isinstance(command, str) else command)]

    def run(self, command, *flags, profile=None, scope=None, **options):
        """Runs a list of words, or a shell script, to its end."""
        return self(*self.run_words(command, flags, profile, scope), **options)

    def attach(self, command, *flags, profile=None, scope=None, **options):
        """Starts a workload, and waits for its first line."""
        child = self.start(*self.run_words(command, flags, profile, scope), **options)
        child.first_line = child.stdout.readline().strip()
        assert child.first_line, child.communicate(timeout=PATIENCE)
        return child

    def detach(self, command, *flags, **options):
        return self.run(command, "--detach", *flags, **options).stdout.strip()

    def freeze(self, *words, code=0):
        return self.json("emergency_freeze", *(words or [self.scope]), code=code)

    def state_of(self, run):
        return next(row["state"] for row in self.rows("ps", "--all") if row["run"] == run)

    def log(self, **filters):
        flags = [f"--{name}={value}" for name, value in ({"scope": self.scope} | filters).items()]
        return self.rows("audit", "log", *flags)

    def outcome_of(self, record):
        def found():
            return [row for row in self.log(kind="outcome") if row["of"] == record["id"]]

        (outcome,) = wait_for(found, "an outcome")
        return outcome["detail"]

    def approvals(self, state=None):
        """Those in this scope, oldest first."""
        rows = [
            row for row in self.rows("approvals", "list") if row["scope"].startswith(self.scope)
        ]
        return [row for row in rows if state in (None, row["state"])]

    def pending(self):
        (row,) = wait_for(lambda: self.approvals("pending"), "a pending approval")
        return row

    def set_secret(self, name, value, *flags, host="origin.test"):
        self(
            "secret", "set", name, "--scope", self.scope, "--host", host, *flags, input=value + "\n"
        )

    def services(self):
        return {row["name"]: row for row in self.json("status")["services"]}

    def pid(self, service):
        if service == "postgres":
            return int((self.home / "postgres/postmaster.pid").read_text().split()[0])
        return int((self.home / f"run/{service}.pid").read_text())

    def kill(self, *services):
        for service in services:
            pid = self.pid(service)
            # Postgres's immediate shutdown, which takes its other processes with it.
            os.kill(pid, signal.SIGQUIT if service == "postgres" else signal.SIGKILL)
            wait_for(lambda pid=pid: not is_alive(pid), f"{service} to end")
            wait_for(lambda name=service: self.services()[name]["state"] == "stopped")

    def replace(self, service, *wrapper, env=None):
        """Restarts one service in the foreground, under a wrapper or with other variables."""
        self.kill(service)
        command = [*wrapper, self.binary, "serve", service]
        quiet = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.children.append(subprocess.Popen(command, env=self.env | (env or {}), **quiet))
        wait_for(lambda: self.services()[service]["state"] == "running")

    @contextlib.contextmanager
    def hung(self, service):
        pid = self.pid(service)
        suspend(pid)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    def sql(self, statement, user="postgres", check=True):
        programs = Path(f"/proc/{self.pid('postgres')}/exe").resolve().parent
        where = ["-h", self.home / "postgres", "-p", "5432", "-U", user, "-d", "postgres"]
        command = [programs / "psql", *where, "-XAt", "-v", "ON_ERROR_STOP=1", "-c", statement]
        return subprocess.run(command, capture_output=True, text=True, check=check, env={})

    def tamper(self, statement):
        """As a superuser, who can switch the triggers off."""
        self.sql(f"SET session_replication_role = replica; {statement}")

    def configure(self, settings):
        """Takes effect when a service next starts."""
        path = self.home / "config.toml"
        path.write_text(path.read_text() + settings + "\n")

    def cgroups(self):
        """The runner's own groups, which hold its runs' groups."""
        listed = (self.home / "state/runner/cgroups").read_text()
        return [Path(path) for path in listed.split("\0") if path]

    def run_cgroups(self):
        return [group for parent in self.cgroups() for group in parent.glob("run-*")]

    def new_key(self, name, roles=None, scopes=None):
        """With scopes, the key is trusted: for its roles, or with none for emergencies."""
        path = self.user_home / f"{name}.key"
        subprocess.run(["openssl", "genpkey", "-algorithm", "ed25519", "-out", path], check=True)
        if scopes:
            public = subprocess.check_output(["openssl", "pkey", "-in", path, "-pubout"], text=True)
            entry = {"name": name, "public": public, "scopes": scopes, "roles": roles or []}
            lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in entry.items())
            file = self.home / "trust" / ("people.toml" if roles else "emergency.toml")
            with file.open("a") as trust:
                trust.write(f"\n[[key]]\n{lines}")
        return str(path)

    def end_children(self):
        for child in self.children:
            if child.returncode is None:
                child.kill()
                child.wait()
