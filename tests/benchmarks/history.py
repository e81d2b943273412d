"""A deployment with a long history of orders, beside one with none. ORDERS sets its length."""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from figures import compare, timed
from stage import REDOUBT, Stage, figure, redoubt, stage
from stops import freeze, in_use, start_runs

ORDERS = int(os.environ.get("ORDERS", 100_000))
WRITER = Path(__file__).resolve().parents[1] / "blackbox/programs/past_orders.py"
# Half are over the scope that is measured, and the rest over a thousand others.
SCOPES = [it for team in range(1000) for it in ("bench", f"team-{team}")]


def use(own: Stage) -> Stage:
    os.environ["REDOUBT_HOME"] = str(own.home)
    return own


def journal_megabytes(own: Stage) -> float:
    return sum(it.stat().st_size for it in own.home.glob("state/*/orders.journal")) / 1e6


def wait_until_pruned(own: Stage) -> None:
    """A history that is written at once is pruned afterwards, where a real one is as it grows."""
    journals = list(own.home.glob("state/*/orders.journal"))
    for _ in range(600):
        if all(it.read_bytes().count(b"\n") < 1400 + ORDERS / 100 for it in journals):
            return
        time.sleep(1)
    sys.exit("the orders were not pruned")


def start_up(_: Stage) -> float:
    redoubt("down")
    return timed([REDOUBT, "up"])[0]


def request(own: Stage) -> float:
    words = ["requests", f"-url={own.url}", "-clients=1", "-for=1s"]
    return figure(own.sandboxed(f'scope = "bench"\n{own.host}', *words), "median_ms")


def launch(_: Stage) -> float:
    return timed([REDOUBT, "run", "--scope", "bench", "--", "true"])[0]


def freeze_one(_: Stage) -> float:
    start_runs(1)
    return freeze(1)


def history(old: Stage) -> None:
    def both(name: str, side: Callable[[Stage], float], rounds: int, target: str = "") -> None:
        name += f" after {ORDERS:,} orders, beside none"
        compare(name, lambda: side(use(old)), lambda: side(use(new)), rounds, target)

    redoubt("down")
    timed([sys.executable, str(WRITER), str(old.home), str(ORDERS // 2), *SCOPES])
    whole = journal_megabytes(old)
    redoubt("up")
    wait_until_pruned(old)
    name = f"MB of all eight journals after {ORDERS:,} orders, beside unpruned"
    compare(name, lambda: journal_megabytes(old), lambda: whole, 1)
    try:
        with stage() as new:
            try:
                both("ms for `redoubt up`", start_up, 3)
                both("ms for a request", request, 15, "≤ 1.2")
                both("ms for a launch", launch, 100, "≤ 1.2")
                both("ms for a freeze", freeze_one, 50, "≤ 1.2")
                both("MB for all eight services", lambda _: in_use(), 1)
            finally:
                use(new)
    finally:
        use(old)
