"""Takes turns between two sides, and prints each comparison as a row of a Markdown table."""

import operator
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

HEAD = "| Work | Redoubt | Beside it | Ratio (quartiles) | Target |\n|---|---|---|---|---|"
Side = Callable[[], float]
missed: list[str] = []


def timed(command: Sequence[str]) -> tuple[float, str]:
    """Milliseconds from starting a command to its exit, and its output."""
    start = time.perf_counter()
    ran = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    elapsed = (time.perf_counter() - start) * 1000
    if ran.returncode != 0:
        sys.exit(f"{' '.join(command)} failed: {ran.stdout}{ran.stderr}")
    return elapsed, ran.stdout


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def judge(name: str, value: float, target: str) -> str:
    """A target reads as "≤ 5" or "≥ 20", or is empty."""
    if target and not {"≤": operator.le, "≥": operator.ge}[target[0]](value, float(target[1:])):
        missed.append(name)
        return f"{target}: **missed**"
    return target


def report(name: str, pairs: Sequence[tuple[float, float]], target: str) -> None:
    ours, peer = (statistics.median(side) for side in zip(*pairs, strict=True))
    ratio = number(ours / peer)
    if len(pairs) > 1:
        low, _, high = statistics.quantiles((a / b for a, b in pairs), method="inclusive")
        ratio += f" ({number(low)} to {number(high)})"
    verdict = judge(name, ours / peer, target)
    print(f"| {name} | {number(ours)} | {number(peer)} | {ratio} | {verdict} |", flush=True)


def compare(name: str, ours: Side, peer: Side, rounds: int, target: str = "") -> None:
    report(name, [(ours(), peer()) for _ in range(rounds)], target)


def state(name: str, value: float, target: str = "") -> None:
    print(f"| {name} | {number(value)} | | | {judge(name, value, target)} |", flush=True)
