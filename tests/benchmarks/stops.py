"""Starting runs, keeping them, and freezing them."""

import contextlib
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from figures import compare, report, state, timed
from stage import REDOUBT, Stage, background, redoubt

# Both sides of a freeze start from a machine that has finished setting them up.
SETTLE_SECONDS = 2.0

BARE_BUBBLEWRAP = [
    *("bwrap", "--unshare-all", "--die-with-parent", "--cap-drop", "ALL"),
    *("--ro-bind", "/usr", "/usr", "--symlink", "usr/bin", "/bin"),
    *("--symlink", "usr/lib", "/lib", "--symlink", "usr/lib64", "/lib64"),
    *("--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "true"),
]


def own_cgroup() -> Path:
    mounts = (line.split() for line in Path("/proc/mounts").read_text().splitlines())
    root = next(mount[1] for mount in mounts if mount[2] == "cgroup2")
    own = Path("/proc/self/cgroup").read_text().split("0::", 1)[1].splitlines()[0]
    return Path(root + own)


def kill(groups: list[Path]) -> float:
    """From the first write to cgroup.kill until every group is empty."""
    # Opened beforehand, so that the time is the kernel's and not Python's.
    kills = [os.open(group / "cgroup.kill", os.O_WRONLY) for group in groups]
    events = [os.open(group / "cgroup.events", os.O_RDONLY) for group in groups]
    start = time.perf_counter()
    for file in kills:
        os.write(file, b"1")
    for event in events:
        while b"populated 1" in os.pread(event, 64, 0) and time.perf_counter() < start + 10:
            os.sched_yield()
    elapsed = (time.perf_counter() - start) * 1000
    for descriptor in kills + events:
        os.close(descriptor)
    return elapsed


def kill_sleepers(count: int) -> float:
    groups = [own_cgroup() / f"redoubt-bench-{os.getpid()}-{index}" for index in range(count)]
    sleepers: list[subprocess.Popen[bytes]] = []
    try:
        for group in groups:
            group.mkdir()
            sleepers.append(subprocess.Popen(["sleep", "600"]))
            (group / "cgroup.procs").write_text(str(sleepers[-1].pid))
        time.sleep(SETTLE_SECONDS)
        return kill(groups)
    finally:
        for sleeper in sleepers:
            sleeper.kill()
            sleeper.wait()
        for group in filter(Path.exists, groups):
            group.rmdir()


def kill_sandboxes(stage: Stage, count: int) -> float:
    """The kernel's own share of a freeze: the same runs, while the runner is suspended."""
    start_runs(count)
    time.sleep(SETTLE_SECONDS)
    parents = filter(None, (stage.home / "state/runner/cgroups").read_text().split("\0"))
    groups = [it.parent for parent in parents for it in Path(parent).glob("run-*/cgroup.kill")]
    runner = int((stage.home / "run/runner.pid").read_text())
    os.kill(runner, signal.SIGSTOP)
    try:
        return kill(groups) if len(groups) == count else sys.exit("some runs have no cgroup")
    finally:
        os.kill(runner, signal.SIGCONT)
        time.sleep(SETTLE_SECONDS)


def start_runs(
    count: int, flags: Sequence[str] = (), words: Sequence[str] = ("sleep", "600")
) -> None:
    command = [REDOUBT, "run", "--scope", "bench", "--detach", *flags, "--", *words]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(timed, [command] * count))


def freeze(count: int) -> float:
    """The whole command, until it has heard that every process of every run is dead."""
    elapsed, output = timed([REDOUBT, "emergency_freeze", "bench", "--json"])
    order = json.loads(output)
    if order["runs"] != count:
        sys.exit(f"the freeze stopped {order['runs']} runs, not {count}")
    redoubt("thaw", order["id"])
    return elapsed


def freeze_idle(count: int) -> float:
    start_runs(count)
    time.sleep(SETTLE_SECONDS)
    elapsed = freeze(count)
    time.sleep(SETTLE_SECONDS)
    return elapsed


def launches(_: Stage) -> None:
    compare(
        "ms for `redoubt run -- true`, beside bare bubblewrap",
        lambda: timed([REDOUBT, "run", "--", "true"])[0],
        lambda: timed(BARE_BUBBLEWRAP)[0],
        100,
        "≤ 5",
    )


def freezes(stage: Stage) -> None:
    rounds = [
        [(freeze_idle(count), kill_sleepers(count)) for count in (100, 1000)] for _ in range(3)
    ]
    for place, count in enumerate(("100", "1,000")):
        name = f"ms to freeze {count} runs, beside `cgroup.kill` of as many groups"
        report(name, [it[place] for it in rounds], "≤ 5")
    report("ms to freeze 1,000 runs, beside 100", [(b[0], a[0]) for a, b in rounds], "≤ 10")
    name = "ms to freeze 100 runs, beside `cgroup.kill` of those very sandboxes"
    compare(name, lambda: freeze_idle(100), lambda: kill_sandboxes(stage, 100), 3)


def busy(stage: Stage) -> None:
    def fifty() -> list[float]:
        times = []
        for _ in range(50):
            start_runs(1)
            times.append(freeze(1))
        return times

    def under_load() -> list[float]:
        with contextlib.ExitStack() as load:
            for _ in range(os.cpu_count() or 1):
                load.enter_context(
                    background(["timeout", "600", "sh", "-c", "while :; do :; done"])
                )
            load.enter_context(stage.flood(stage.remote_tool, "calls"))
            load.enter_context(stage.flood(stage.host, "tunnels", f"-url={stage.url}"))
            load.enter_context(stage.flood("version = 1", "refusals", f"-url={stage.url}"))
            return fifty()

    def p99(times: list[float]) -> float:
        return statistics.quantiles(times, n=100, method="inclusive")[-1]

    name = "p99 ms of a freeze with both cores busy and both doors flooded, beside idle"
    compare(name, lambda: p99(under_load()), lambda: p99(fifty()), 4, "≤ 5")


def megabytes(pid: int) -> float:
    """A page that processes share is divided among them. The workload's own is left out."""
    folder = Path(f"/proc/{pid}")
    if (folder / "comm").read_text() == "sleep\n":
        return 0
    own = int(re.findall(r"Pss:\s+(\d+)", (folder / "smaps_rollup").read_text())[0]) * 1024 / 1e6
    lists = folder.glob("task/*/children")
    return own + sum(megabytes(int(it)) for file in lists for it in file.read_text().split())


def in_use(postgres: bool = False) -> float:
    services = redoubt("status")["services"]
    time.sleep(SETTLE_SECONDS)
    return sum(megabytes(it["pid"]) for it in services if (it["name"] == "postgres") == postgres)


def memory(_: Stage) -> None:
    timed([REDOUBT, "run", "--", "true"])
    idle = in_use()
    state("MB for all eight services, idle", idle, "≤ 150")
    state("MB for their Postgres", in_use(postgres=True))
    start_runs(100)
    few = (in_use() - idle) / 100
    state("MB for each of 100 idle runs", few, "≤ 3")
    start_runs(900)
    report("MB for each of 1,000, beside 100", [((in_use() - idle) / 1000, few)], "≤ 1")
    freeze(1000)
