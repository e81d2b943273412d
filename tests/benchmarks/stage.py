"""A new deployment, with an origin beside it, for one benchmark."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

from figures import timed

TARGET = Path(os.environ.get("REDOUBT_TARGET", "target")).resolve()
REDOUBT = str(TARGET / "release/redoubt")
TOOLS = TARGET / "test-tools"
LOAD = str(TOOLS / "load")


def redoubt(*words: str) -> Any:
    return json.loads(timed([REDOUBT, "--json", *words])[1] or "null")


def postgres(program: str) -> str:
    packaged = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return str(Path(shutil.which("initdb") or packaged[-1]).resolve().with_name(program))


def database(home: Path) -> list[str]:
    return ["-h", str(home / "postgres"), "-U", "postgres"]


def psql(home: Path) -> list[str]:
    return [postgres("psql"), "-qXAt", *database(home), "-v", "ON_ERROR_STOP=1"]


def figure(command: Sequence[str], key: str = "per_second") -> float:
    """One that the load generator printed."""
    return float(json.loads(timed(command)[1].splitlines()[-1])[key])


@contextlib.contextmanager
def background(
    command: Sequence[str], env: dict[str, str] | None = None, errors: int | None = None
) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        command, stdin=DEVNULL, stdout=PIPE, stderr=errors, text=True, env=env
    ) as child:
        try:
            yield child
        finally:
            child.terminate()


def first_line(child: subprocess.Popen[str]) -> str:
    return (child.stdout and child.stdout.readline().strip()) or sys.exit(f"{child.args!r} failed")


class Stage:
    def __init__(self, home: Path, port: int) -> None:
        self.home, self.port = home, port
        self.url = f"http://origin.test:{port}/"
        self.host = f'[[egress]]\nhost = "origin.test"\nports = [{port}]\naddress = "127.0.0.1"\n'
        grant = '[[tools]]\nserver = "bench"\nnames = ["echo"]\n'
        server = "[tool_servers.bench]\n"
        self.remote_tool = f'{server}url = "{self.url}mcp"\naddress = "127.0.0.1"\n{grant}'
        self.local_tool = f'{server}command = ["{LOAD}", "stdio"]\nread = ["{LOAD}"]\n{grant}'

    def profile(self, text: str) -> str:
        path = Path(f"{secrets.token_hex(4)}.toml")
        path.write_text(text)
        return str(path)

    def token(self, profile: str) -> Any:
        return redoubt("token", "issue", "--profile", self.profile(profile))

    def sandboxed(self, profile: str, *words: str) -> list[str]:
        """The load generator, as a run."""
        flags = ["--profile", self.profile(profile), "--read", LOAD]
        return [REDOUBT, "run", *flags, "--", LOAD, *words]

    @contextlib.contextmanager
    def flood(self, profile: str, *words: str) -> Iterator[None]:
        with background(self.sandboxed(profile, *words, "-for=10m"), errors=DEVNULL) as child:
            first_line(child)
            yield
            if child.poll() is not None:
                sys.exit("the flood ended early")


@contextlib.contextmanager
def stage() -> Iterator[Stage]:
    with (
        tempfile.TemporaryDirectory(prefix="redoubt-bench-") as folder,
        background([LOAD, "serve", "127.0.0.1:0"]) as origin,
    ):
        home, work = Path(folder, "home"), Path(folder, "work")
        os.environ["REDOUBT_HOME"] = str(home)
        work.mkdir()
        with contextlib.chdir(work):
            try:
                redoubt("up")
                yield Stage(home, int(first_line(origin)))
                redoubt("audit", "verify")
            finally:
                redoubt("down")
