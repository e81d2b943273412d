"""Times Redoubt beside its peers, in turns, and exits 1 if a ratio misses its target."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.parse
from collections.abc import Callable
from pathlib import Path

LAUNCH_ROUNDS = 100
FREEZE_ROUNDS = 9
CALL_ROUNDS = 15
RUNS = 100
# Both sides of a freeze start from a machine that has finished setting them up.
SETTLE_SECONDS = 1.0

BARE_BUBBLEWRAP = [
    *("bwrap", "--unshare-all", "--die-with-parent", "--cap-drop", "ALL"),
    *("--ro-bind", "/usr", "/usr", "--symlink", "usr/bin", "/bin"),
    *("--symlink", "usr/lib", "/lib", "--symlink", "usr/lib64", "/lib64"),
    *("--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "true"),
]


def timed(command: list[str]) -> tuple[float, str]:
    """Milliseconds from starting a command to its exit, and its output."""
    start = time.perf_counter()
    ran = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    elapsed = (time.perf_counter() - start) * 1000
    if ran.returncode != 0:
        sys.exit(f"{' '.join(command)} failed: {ran.stdout}{ran.stderr}")
    return elapsed, ran.stdout


def own_cgroup() -> Path:
    mounts = (line.split() for line in Path("/proc/mounts").read_text().splitlines())
    root = next(mount[1] for mount in mounts if mount[2] == "cgroup2")
    own = Path("/proc/self/cgroup").read_text().split("0::", 1)[1].splitlines()[0]
    return Path(root + own)


def kill_cgroups() -> float:
    """From the first write to cgroup.kill until every group, of one idle process, is empty."""
    groups = [own_cgroup() / f"redoubt-bench-{os.getpid()}-{index}" for index in range(RUNS)]
    sleepers: list[subprocess.Popen[bytes]] = []
    try:
        for group in groups:
            group.mkdir()
            sleepers.append(subprocess.Popen(["sleep", "120"]))
            (group / "cgroup.procs").write_text(str(sleepers[-1].pid))
        time.sleep(SETTLE_SECONDS)
        # Opened beforehand, so that the time is the kernel's and not Python's.
        kills = [os.open(group / "cgroup.kill", os.O_WRONLY) for group in groups]
        events = [os.open(group / "cgroup.events", os.O_RDONLY) for group in groups]
        start = time.perf_counter()
        for kill in kills:
            os.write(kill, b"1")
        for event in events:
            while b"populated 1" in os.pread(event, 64, 0) and time.perf_counter() < start + 10:
                os.sched_yield()
        elapsed = (time.perf_counter() - start) * 1000
        for descriptor in kills + events:
            os.close(descriptor)
        return elapsed
    finally:
        for sleeper in sleepers:
            sleeper.kill()
            sleeper.wait()
        for group in filter(Path.exists, groups):
            group.rmdir()


def freeze_runs(redoubt: str) -> float:
    """The whole command, until it has heard that every process of every run is dead."""
    for _ in range(RUNS):
        timed([redoubt, "run", "--scope", "bench", "--detach", "--", "sleep", "120"])
    time.sleep(SETTLE_SECONDS)
    elapsed, output = timed([redoubt, "emergency_freeze", "bench", "--json"])
    report = json.loads(output)
    if report["runs"] != RUNS:
        sys.exit(f"the freeze stopped {report['runs']} runs, not {RUNS}")
    timed([redoubt, "thaw", report["id"]])
    return elapsed


def call_tools(redoubt: str, limits: str) -> float:
    """By the agent's own clock, from when its tool server is up."""
    program = ["python3", str(Path(__file__).resolve().with_name("calls.py"))]
    server = f"[tool_servers.bench]\ncommand = {json.dumps([*program, 'serve'])}"
    grant = '[[tools]]\nserver = "bench"\nnames = ["echo"]'
    Path("calls.toml").write_text(f"{limits}\n{server}\n{grant}")
    flags = ["--profile", "calls.toml", "--read", program[1]]
    return float(timed([redoubt, "run", *flags, "--", *program, "call"])[1])


def compare_router(redoubt: str) -> bool:
    """Each side carries requests between one sandbox and this host, and records each."""
    program = ["python3", str(Path(__file__).resolve().with_name("traffic.py"))]
    os.mkdir("bench")
    shutil.copy(program[1], "bench")
    Path("bench/profile.toml").write_text('scope = "routed"\ningress.port = 8000')
    Path("bench/release.toml").write_text(
        'name = "bench"\nversion = "1"\nprofile = "profile.toml"\n'
        'command = ["python3", "traffic.py", "serve", "8000"]'
    )
    for words in (["sign", "bench"], ["submit", "bench"], ["promote", "bench@1"]):
        timed([redoubt, "release", *words])
    opened = json.loads(timed([redoubt, "--json", "release", "open", "bench"])[1])
    url, key = urllib.parse.urlsplit(opened["url"]), f"authorization: Bearer {opened['key']}"
    with subprocess.Popen([*program, "serve", "0"], stdout=subprocess.PIPE, text=True) as origin:
        try:
            assert origin.stdout
            host = f"host.redoubt.internal:{int(origin.stdout.readline())}"
            outward = [redoubt, "run", "--allow", host, "--read", program[1], "--", *program]
            return compare(
                "Requests in through the router beside requests out through egress",
                lambda: float(timed([*program, "send", url.netloc, url.path, key])[1]),
                lambda: float(timed([*outward, "send", "127.0.0.1:61080", f"http://{host}/"])[1]),
                CALL_ROUNDS,
                target=2,
            )
        finally:
            origin.kill()


def spread(times: list[float]) -> str:
    low, median, high = statistics.quantiles(times, n=4)
    return f"{median:.1f} ms (quartiles {low:.1f} to {high:.1f})"


def compare(
    name: str, ours: Callable[[], float], peer: Callable[[], float], rounds: int, target: float
) -> bool:
    pairs = [(ours(), peer()) for _ in range(rounds)]
    own_times, peer_times = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    ratio = statistics.median(own_times) / statistics.median(peer_times)
    print(f"{name}, {rounds} rounds")
    print(f"  Redoubt {spread(own_times)}\n  peer    {spread(peer_times)}")
    print(f"  ratio   {ratio:.3g}, target {target:.3g}: {'met' if ratio <= target else 'MISSED'}")
    return ratio <= target


def main(redoubt: str) -> int:
    if not os.access(own_cgroup(), os.W_OK):
        sys.exit("The peer needs cgroups: run this as root, or in a cgroup delegated to you.")
    with tempfile.TemporaryDirectory(prefix="redoubt-bench-") as folder:
        os.environ["REDOUBT_HOME"] = f"{folder}/home"
        os.mkdir(f"{folder}/work")
        os.chdir(f"{folder}/work")
        launch = [redoubt, "run", "--", "true"]
        try:
            timed(launch)
            launches = compare(
                "`redoubt run -- true` beside bare bubblewrap",
                lambda: timed(launch)[0],
                lambda: timed(BARE_BUBBLEWRAP)[0],
                LAUNCH_ROUNDS,
                target=10,
            )
            freezes = compare(
                f"A freeze of {RUNS} idle runs beside cgroup.kill of {RUNS} groups",
                lambda: freeze_runs(redoubt),
                kill_cgroups,
                FREEZE_ROUNDS,
                target=20,
            )
            calls = compare(
                "Tool calls under a call budget beside the same with none",
                lambda: call_tools(redoubt, "limits.tool_calls = 1_000_000"),
                lambda: call_tools(redoubt, ""),
                CALL_ROUNDS,
                target=1 / 0.85,
            )
            routes = compare_router(redoubt)
            timed([redoubt, "audit", "verify"])
        finally:
            timed([redoubt, "down"])
    return 0 if launches and freezes and calls and routes else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
