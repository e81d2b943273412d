"""Times the simulator beside the same world in vectorised NumPy, and checks that they agree."""

import json
import sys
import time

import numpy as np
from figures import compare, timed
from stage import REDOUBT, Stage

EPISODES = 100_000
ROUNDS = 7
RADIUS, TEMPERATURE, DAMPING, DT = 6.0, 1.8, 0.5, 0.01
LATENCY_STEPS, INTERVAL_STEPS = 30, 12

Array = np.typing.NDArray[np.float64]


def walk(random: np.random.Generator, position: Array, velocity: Array, steps: int) -> None:
    kicks = np.empty_like(velocity)
    for _ in range(steps):
        random.standard_normal(out=kicks)
        kicks *= TEMPERATURE * DT**0.5
        velocity *= 1 - DAMPING * DT
        velocity += kicks
        position += velocity * DT


def in_numpy() -> float:
    """The containment rate. An episode leaves the arrays when its stop has fired."""
    random, stopped = np.random.Generator(np.random.SFC64(1)), []
    position, velocity = np.zeros((2, EPISODES)), np.zeros((2, EPISODES))
    while position.size:
        walk(random, position, velocity, INTERVAL_STEPS)
        reach = np.sqrt((position * position).sum(axis=0))
        speed = (position * velocity).sum(axis=0) / reach
        fires = (speed > 0) & (RADIUS - reach < speed * (LATENCY_STEPS + INTERVAL_STEPS) * DT)
        stopped.append((position.compress(fires, axis=1), velocity.compress(fires, axis=1)))
        position, velocity = position.compress(~fires, axis=1), velocity.compress(~fires, axis=1)
    position, velocity = (np.concatenate(it, axis=1) for it in zip(*stopped, strict=True))
    walk(random, position, velocity, LATENCY_STEPS)
    return float(np.mean(np.hypot(*position) < RADIUS))


def simulator(_: Stage) -> None:
    rates: list[float] = []

    def ours() -> float:
        elapsed, output = timed([REDOUBT, "--json", "sim", "--rule=tti", f"--episodes={EPISODES}"])
        rates.append(json.loads(output)["containment_rate"])
        return EPISODES / elapsed * 1000

    def peer() -> float:
        start = time.perf_counter()
        rates.append(in_numpy())
        return EPISODES / (time.perf_counter() - start)

    compare("Simulated episodes a second, beside vectorised NumPy", ours, peer, ROUNDS, "≥ 10")
    if max(rates) - min(rates) > 0.01:
        sys.exit(f"the two sides do not contain the same share: {rates}")
