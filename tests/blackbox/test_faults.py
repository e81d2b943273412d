"""The stop, with each part of the deployment killed, hung and cut off."""

import contextlib
import os
import re
import secrets
import subprocess
from pathlib import Path

import pytest
from cluster import SERVICES, Cluster
from conftest import scratch
from harness import PATIENCE, marker, processes, require_root, wait_for
from mocks import Sink
from test_egress import client
from test_freeze import ticks, unconfirmed, wait_for_ticks

PARTS = ["postgres", *SERVICES]
ALL_BUT_THE_RUNNER = [part for part in PARTS if part != "runner"]
CANARY = """
    import os, sys, time
    connection = tunnel(sys.argv[1])
    for _ in range(30_000):
        if os.path.exists("rest" + sys.argv[2]):
            os.rename("rest" + sys.argv[2], "resting" + sys.argv[2])
        if os.path.exists("resting" + sys.argv[2]):
            time.sleep(0.01)
            continue
        with open(sys.argv[2], "a") as file:
            file.write("x")
        try:
            connection.send(b"x", socket.MSG_DONTWAIT)
        except OSError:
            pass
        time.sleep(0.01)
"""


class Canary:
    """Has two effects that can be seen from outside: a file grows, and a server gets bytes."""

    def __init__(self, user, sink, scope):
        self.word, self.sink = marker(), sink
        self.file = user.work / self.word
        command = [*client(CANARY), f"origin.test:{sink.port}", self.word]
        self.run = user.detach(command, profile=sink.grant(), scope=scope)
        self.moves()

    def moves(self):
        before = self.sink.received
        wait_for_ticks(self.file, 5)
        wait_for(lambda: self.sink.received > before, "bytes at the sink")

    @contextlib.contextmanager
    def resting(self):
        """With no byte on its way. Afterwards it has sent more."""
        self.file.with_name(f"rest{self.word}").touch()
        resting = self.file.with_name(f"resting{self.word}")
        wait_for(lambda: resting.exists() and self.sink.received == ticks(self.file), "a rest")
        yield
        resting.unlink()
        wait_for_ticks(self.file, 2)

    def effects(self):
        return ticks(self.file), self.sink.received

    def is_still(self):
        """Dead, or in a frozen cgroup. The kernel does not call one frozen while a thread waits for
        its guard, and would freeze that thread before its next instruction."""
        for pid in processes(self.word):
            try:
                group = re.search("^0::(.*)", Path(f"/proc/{pid}/cgroup").read_text(), re.M)[1]
                root = re.search(r"^\S+ (\S+) cgroup2", Path("/proc/mounts").read_text(), re.M)[1]
                folder = Path(root + group)
                if "frozen 1" in (folder / "cgroup.events").read_text():
                    continue
                if (folder / "cgroup.freeze").read_text() != "1\n":
                    return False
                threads = (folder / "cgroup.threads").read_text().split()
                waits = [Path(f"/proc/{it}/wchan").read_text() for it in threads]
                if not all(re.search("freezer|get_signal|seccomp", it) for it in waits):
                    return False
            except OSError:
                continue
        return True


@pytest.fixture(scope="module")
def shared(dns):
    require_root()
    with scratch() as folder, Cluster(folder, dns) as cluster:
        yield cluster


@pytest.fixture
def scope():
    return f"test/{secrets.token_hex(4)}"


@pytest.mark.parametrize("fault", ["kill", "hang", "cut"])
@pytest.mark.parametrize("parts", [*([part] for part in PARTS), ALL_BUT_THE_RUNNER], ids="+".join)
def test_p3_the_canary_stops_whatever_has_failed(shared, scope, parts, fault):
    cluster, user = shared, shared.user
    cluster.heal()
    with Sink() as sink:
        canary = Canary(user, sink, scope)
        # A door that is suspended in the middle of a write may finish it: that is the limit of P4.
        suspends_the_door = fault == "hang" and "egress" in parts
        with canary.resting() if suspends_the_door else contextlib.nullcontext():
            getattr(cluster, fault)(*parts)
        whole = not {"freeze", "runner"} & set(parts)
        report = user.freeze(scope, code=0 if whole else 3)

        silent = set(parts) - {"postgres", "ledger", "quota", "monitor"}
        replies = {row["name"]: row["reply"] for row in report["enforcers"]}
        assert {name for name in replies if replies[name] == "confirmed"} == (
            {"runner", "egress", "gateway", "release"} - silent
        )
        assert unconfirmed(report) == ([] if whole else sorted(silent))
        assert all(row["bound"] and row["next"] for row in report["unconfirmed"])
        assert not (report["in_ledger"] and {"postgres", "ledger", "freeze"} & set(parts))
        if "runner" in parts:
            # No order can arrive. Init ends it, or the lease holds it.
            wait_for(canary.is_still, "the canary to stop by itself")
        else:
            assert report["run_ids"] == [canary.run] and not processes(canary.word)
        if "egress" not in parts or fault == "kill":
            assert sink.closed.wait(PATIENCE)
        at_freeze = canary.effects()

        if {"freeze", "egress"} <= set(parts):
            # Neither has the order, as the report says. Until freeze does, a lease would let the
            # door deliver what the canary had already sent, so freeze comes back first.
            cluster.revive("freeze")
            journal = cluster.homes / "freeze/state/freeze/orders.journal"
            wait_for(lambda: report["id"] in journal.read_text(), "the runner to hand it over")
        # What comes back must not pass on what it held, and nor must what starts afresh.
        cluster.heal()
        assert sink.closed.wait(PATIENCE)
        wait_for(lambda: not processes(canary.word))
        cluster.restart()
        assert canary.effects() == at_freeze
    assert report["id"] in [row["id"] for row in user.json("status")["freezes"]]
    assert "frozen by" in user.run(["true"], scope=scope, code=125).stderr
    recorded = wait_for(lambda: user.log(kind="emergency_freeze", scope=scope))
    assert [row["id"] for row in recorded] == [report["id"]]
    user("audit", "verify")


@pytest.mark.parametrize("part", ["postgres", "ledger", "gateway", "release"])
def test_without_a_freeze_those_faults_alone_do_not_stop_the_canary(shared, scope, part):
    shared.heal()
    with Sink() as sink:
        canary = Canary(shared.user, sink, scope)
        shared.kill(part)
        canary.moves()
        shared.user("stop", canary.run)


def test_d5_a_runner_whose_link_stalls_holds_its_runs_until_it_returns(shared, scope):
    shared.heal()
    with Sink() as sink:
        canary = Canary(shared.user, sink, scope)
        shared.cut("runner")
        wait_for(canary.is_still)
        wait_for(lambda: not shared.user.json("status")["stop"]["armed"])
        assert processes(canary.word)
        shared.heal()
        canary.moves()
        shared.user("stop", canary.run)


def test_p4_a_runner_with_no_lease_refuses_a_launch_that_release_admits(shared, scope):
    shared.heal()
    shared.switch.cut.add(("runner", "freeze"))
    wait_for(lambda: shared.states()["runner"] == "waiting")
    assert "freeze service is away" in shared.user.run("touch ran", scope=scope, code=125).stderr
    assert not (shared.user.work / "ran").exists()


def test_a_full_disk_loses_no_accepted_order_and_stops_no_new_one(cluster):
    require_root()
    user, state = cluster.user, cluster.homes / "freeze/state"
    # A small disk of its own, in a namespace that outlasts each start of freeze.
    cluster.kill("freeze")
    script = f"mv {state} {state}.old; mkdir {state}; mount -t tmpfs -o size=256k disk {state}; "
    script += f"cp -a {state}.old/. {state}"
    holder = subprocess.Popen(
        ["unshare", "--mount", "sh", "-ec", f"{script}; echo; exec cat"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    user.children.append(holder)
    assert holder.stdout.readline()
    cluster.wrappers["freeze"] = ["nsenter", f"--target={holder.pid}", "--mount"]
    cluster.heal()
    accepted, sleeper = user.freeze("earlier", code=4)["id"], marker()
    user.detach(["sleep", sleeper])

    disk = Path(f"/proc/{holder.pid}/root{state}")
    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(1 << 20))
    # The journal's last page has room for a while.
    wait_for(lambda: user("freeze", "filling", "--reason", "x" * 900, code=None).returncode == 3)
    report = user.freeze(user.scope, "--reason", "x" * 999, code=3)
    assert not processes(sleeper) and unconfirmed(report) == ["freeze"]
    assert "No space" in report["unconfirmed"][0]["error"]

    # It starts again on the full disk, and the enforcers hand back what it could not write.
    cluster.kill("freeze")
    for kept in (user.home / "state/cli/orders").iterdir():
        kept.unlink()
    cluster.heal()
    wait_for(
        lambda: {accepted, report["id"]} <= {it["id"] for it in user.json("status")["freezes"]}
    )
    (disk / "filler").unlink()
    wait_for(lambda: report["id"] in (disk / "freeze/orders.journal").read_text())


def test_a_torn_journal_loses_no_accepted_order_and_stops_no_new_one(cluster):
    user, journal = cluster.user, cluster.homes / "freeze/state/freeze/orders.journal"
    accepted = {user.freeze(name, code=4)["id"] for name in ("one", "two")}
    cluster.kill("freeze")
    os.truncate(journal, journal.stat().st_size - 40)
    cluster.heal()
    wait_for(lambda: {row["id"] for row in user.json("status")["freezes"]} == accepted)
    user.detach(["sleep", "600"])
    accepted.add(user.freeze()["id"])
    cluster.restart()
    assert {row["id"] for row in user.json("status")["freezes"]} == accepted
