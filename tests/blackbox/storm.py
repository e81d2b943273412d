"""Real traffic through a cluster, and seeded faults in it. The seed fixes the faults and the
freezes, but not what they interrupt."""

import collections
import itertools
import random
import threading
import time

from cluster import service_of
from disks import Disks, SlowDisks
from floods import Flooder
from harness import PROGRAMS, wait_for
from oracle import PAID_CALLS, TOOL_CALLS, Told, Upstream, left_open, violations

AGENT = PROGRAMS / "busy_agent.py"
FAULTS = ["kill", "hang", "cut", "fill", "stall"]
PROFILE = """
approvals.hold = "1ms"
limits.tool_calls = {calls}
egress = [
    {{ host = "origin.test", ports = [{port}], address = "127.0.0.1" }},
    # Under the crews' budgets, these would otherwise be inspected, and no longer be tunnels.
    {{ host = "*.origin.test", ports = [{port}], address = "127.0.0.1", meter = "none" }},
]
tool_servers.far = {{ url = "http://origin.test:{port}/mcp", address = "127.0.0.1" }}
tools = [
    {{ server = "far", names = ["free"] }},
    {{ server = "far", names = ["paid"], price = "1 USD" }},
    {{ server = "far", names = ["held"], approval = true }},
]
"""


class Storm:
    """A crew is a scope with a budget and two agents: one in a sandbox, and one with a token, which
    goes on trying after it is frozen."""

    def __init__(self, cluster, seed=0):
        self.cluster, self.user, self.random = cluster, cluster.user, random.Random(seed)
        self.told, self.faults, self.suspended = Told(), collections.Counter(), set()
        self.crews, self.outsiders, self.numbers, self.deck = [], {}, itertools.count(), []
        self.doors = [it for it in cluster.parts if service_of(it) == "egress"]
        self.turns = itertools.cycle(self.doors)
        self.over, self.approver = threading.Event(), threading.Thread(target=self.approve)

    def __enter__(self):
        self.slow_disks = SlowDisks(self.cluster)
        self.disks, self.upstream = Disks(self.cluster), Upstream().__enter__()
        self.effects = self.upstream.effects
        self.profile = self.user.profile(PROFILE.format(port=self.upstream.port, calls=TOOL_CALLS))
        self.approver.start()
        return self

    def __exit__(self, *_):
        self.over.set()
        self.slow_disks.clear()
        self.approver.join()
        self.upstream.__exit__()

    def approve(self):
        """Each call once, however often it is asked for, and whatever is down."""
        while not self.over.wait(0.5):
            for row in self.user.rows("approvals", "list", "--pending", code=None):
                if "args" in row and (name := row["args"]["name"]) not in self.told.approved:
                    self.told.approved.add(name)
                    self.user("approvals", "approve", row["id"], code=None)

    def insist(self, *words):
        """Just after a fault, a service's first try at another can still fail."""
        return wait_for(lambda: self.user.rows(*words, code=None), " ".join(map(str, words)))[0]

    def start_agent(self, crew, name):
        terms = ["--scope", f"storm/{crew}/{name}", "--profile", self.profile]
        command = ["/usr/bin/python3", AGENT, f"{crew}.{name}", str(self.upstream.port)]
        if name == "inside":
            self.insist("run", *terms, "--read", AGENT, "--detach", "--", *command)
        else:
            env = self.cluster.through(next(self.turns), self.insist("token", "issue", *terms))
            self.outsiders[crew] = self.user.outside(command, env)

    def start_flood(self):
        """A neighbour that is never frozen, and is refused at every door all along."""
        token = self.insist("token", "issue", "--scope", "flood", "--profile", self.profile)
        for door in self.doors:
            flooder = Flooder(self.user, self.cluster.through(door, token))
            terms = {"names": 1000, "padding": "x" * 2000, "pause": 0.04, "clients": 2}
            flooder.start(["egress", "tool"], 10**6, **terms)

    def start_crew(self):
        crew = f"crew{next(self.numbers)}"
        self.insist("quota", "set", f"storm/{crew}", "--spend", f"{PAID_CALLS} USD")
        for name in ("inside", "outside"):
            self.start_agent(crew, name)
        self.crews.append(crew)
        return crew

    def freeze_oldest(self):
        crew = self.crews.pop(0)
        if self.user("emergency_freeze", f"storm/{crew}", code=None).returncode in (0, 4):
            self.told.frozen[crew] = time.time(), bool(self.suspended & set(self.doors))

    def dismiss_frozen(self):
        for crew in set(self.outsiders) - set(self.crews):
            outsider = self.outsiders.pop(crew)
            outsider.kill()
            outsider.communicate()

    def wait_for_traffic(self):
        before = len(self.effects)
        wait_for(lambda: len(self.effects) > before + 4, "traffic")

    def deal(self):
        """Faults of different parts. No pair of the two comes again until all have come."""
        if not self.deck:
            self.deck = list(itertools.product(["postgres", *self.cluster.parts], FAULTS))
            self.random.shuffle(self.deck)
        hand = dict(self.deck[: self.random.randint(1, 7)])
        self.deck = [it for it in self.deck if it not in hand.items()]
        return hand.items()

    def strike(self, part, fault):
        striker = {"fill": self.disks, "stall": self.slow_disks}.get(fault, self.cluster)
        getattr(striker, fault)(part)
        self.suspended |= {part} if fault == "hang" else set()
        self.faults[fault] += 1
        print(fault, part, end="; ")

    def recover(self):
        self.disks.clear()
        self.slow_disks.clear()
        self.suspended.clear()
        database = self.cluster.live.get("postgres")
        # Postgres shuts down if it cannot write its log. A service of ours must not.
        if database and database.poll() is not None:
            self.cluster.kill("postgres")
        self.cluster.heal()

    def round(self):
        """Up to seven faults overlap, for anything from a moment to longer than a lease."""
        while len(self.crews) < 2:
            self.start_crew()
        self.wait_for_traffic()
        self.dismiss_frozen()
        self.told.records |= {(it["index"], it["id"]) for it in self.latest()}
        for part, fault in self.deal():
            self.strike(part, fault)
            time.sleep(self.random.choice([0.01, 0.05, 0.1, 0.4, 1.2]))
        if self.random.random() < 0.5:
            self.freeze_oldest()
        self.recover()
        print()

    def latest(self):
        return wait_for(lambda: self.user.rows("audit", "log", "--latest=200", code=None))

    def end(self):
        """Stops all traffic, and waits for every effect to have its outcome."""
        while self.crews:
            self.freeze_oldest()
        self.dismiss_frozen()
        try:
            wait_for(lambda: not left_open(self.user.rows("audit", "log")), "every outcome")
        except AssertionError as error:
            rows = self.user.rows("audit", "log")
            unclosed = left_open(rows)
            error.add_note("\n".join(str(it) for it in rows if it["id"] in unclosed))
            raise

    def judge(self):
        # The effects first, so that the records of all of them can have been read.
        effects, rows = list(self.effects), self.user.rows("audit", "log")
        verifies = self.user("audit", "verify", code=None).returncode == 0
        times = (
            "SELECT index, extract(epoch FROM pg_xact_commit_timestamp(xmin)) FROM ledger.records"
        )
        listed = (line.split("|") for line in self.cluster.sql(times).splitlines())
        committed = {int(index): float(at) for index, at in listed}
        return violations(effects, self.told, rows, committed, verifies)
