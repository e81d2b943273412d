"""Runs, tokens and freezes come and go for SOAK_MINUTES, and nothing may pile up. It is too long
for CI, and runs only when this file is named."""

import os
import re
import statistics
import time
from pathlib import Path

from cluster import Cluster
from harness import require_root
from storm import Storm

MINUTES = float(os.environ.get("SOAK_MINUTES", 20))
# What a median may gain from the second quarter of the time to the last.
SLACK = {"KiB": 2048, "descriptors": 8, "threads": 4, "cgroups": 0}


def sample(storm):
    taken = {}
    for part in storm.cluster.parts:
        folder = Path(f"/proc/{storm.cluster.live[part].pid}")
        status = dict(re.findall(r"(\w+):\s+(\d+)", (folder / "status").read_text()))
        taken[part, "KiB"], taken[part, "threads"] = int(status["RssAnon"]), int(status["Threads"])
        taken[part, "descriptors"] = len(os.listdir(folder / "fd"))
    listed = Path(f"{storm.disks.root}{storm.cluster.homes}/runner/state/runner/cgroups")
    parents = filter(None, listed.read_text().split("\0"))
    return taken | {("runner", "cgroups"): sum(len([*Path(it).glob("run-*")]) for it in parents)}


def test_memory_descriptors_and_cgroups_stay_flat(folder, dns):
    require_root()
    samples, ends = [], time.monotonic() + MINUTES * 60
    with Cluster(folder, dns) as cluster, Storm(cluster) as storm:
        storm.start_crew()
        while time.monotonic() < ends:
            storm.start_crew()
            for _ in range(10):
                storm.user.run(["true"])
                storm.wait_for_traffic()
            storm.freeze_oldest()
            storm.dismiss_frozen()
            storm.wait_for_traffic()
            samples.append(sample(storm))
        storm.end()
        assert storm.judge() == {}
    print(f"\n{len(samples) * 11} runs, {len(samples)} freezes, {len(storm.effects)} effects")
    print("Medians by quarter:")
    size, grown = len(samples) // 4, []
    for key in samples[0]:
        quarters = (samples[it * size : (it + 1) * size] for it in range(4))
        medians = [statistics.median_low(it[key] for it in quarter) for quarter in quarters]
        print(*key, *medians)
        grown += [key] if medians[3] - medians[1] > SLACK[key[1]] else []
    assert not grown
