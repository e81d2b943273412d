"""Runs the benchmarks that are named, or all, each on a new deployment. Exits 1 at a miss."""

import os
import resource
import sys

import figures
from appends import appends
from doors import calls, floods, grants, router, tunnels
from history import history
from queries import queries
from rollouts import rollouts
from simulator import simulator
from stage import stage
from stops import busy, freezes, launches, memory, own_cgroup
from workspace import workspace

DOORS = [calls, tunnels, router, grants, floods]
STOPS = [launches, freezes, busy, memory, history]
ALL = {it.__name__: it for it in [*DOORS, appends, queries, *STOPS, workspace, simulator, rollouts]}

names = sys.argv[1:] or list(ALL)
if unknown := set(names) - set(ALL):
    sys.exit(f"There is no benchmark {unknown.pop()}. These are: {', '.join(ALL)}")
if not os.access(own_cgroup(), os.W_OK):
    sys.exit("A peer needs cgroups: run this as root, or in a cgroup delegated to you.")
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
print(figures.HEAD)
for name in names:
    with stage() as own:
        ALL[name](own)
sys.exit(1 if figures.missed else 0)
