"""The stop, with replicas behind one address, stuck disks, a long history and damaged orders."""

import shutil
import time
from pathlib import Path

import pytest
from cluster import Cluster
from disks import SlowDisks
from floods import Flooder
from harness import PATIENCE, marker, processes, wait_for
from histories import add_history, journals, wait_until_pruned
from programs.past_orders import entries, line
from test_freeze import unconfirmed
from test_gateway import server
from test_token import issue

DOORS = ["egress", "egress-2"]
ENFORCERS = ["egress", "gateway", "release", "runner"]
LEASE = 5


def start_fetch(user, env, origin):
    patient = ["--retry-connrefused", "--retry", str(PATIENCE), "--retry-delay", "1"]
    return user.outside(["curl", "-s", *patient, origin.url("hello")], env)


def fetch(user, env, origin):
    return start_fetch(user, env, origin).communicate(timeout=PATIENCE)[0]


def id_of(cluster, door):
    return "egress-" + (cluster.state(door) / "instance").read_text()


def doors_on_roster(user):
    return {it["id"] for it in user.json("status")["enforcers"] if it["name"] == "egress"}


def replies(report):
    return {it["id"]: it["reply"] for it in report["enforcers"] if it["name"] == "egress"}


@pytest.fixture
def balanced(folder, dns):
    with Cluster(folder, dns, DOORS[1:], f'lease = "{LEASE}s"', ["egress"]) as cluster:
        # So that it waits for as long as freeze does.
        yield cluster


def test_c2_both_replicas_behind_one_address_are_on_the_roster_and_confirm(balanced, origin):
    user, both = balanced.user, {id_of(balanced, it) for it in DOORS}
    assert doors_on_roster(user) == both
    for _ in range(3):
        token = issue(user, origin.grant())
        ways = [balanced.through(it, token) for it in DOORS]
        assert [fetch(user, it, origin) for it in ways] == ["hello\n"] * 2
        report = user.freeze(code=None)
        assert replies(report) == dict.fromkeys(both, "confirmed") and not report["unconfirmed"]
        assert all("frozen by" in fetch(user, it, origin) for it in ways)
        user("thaw", report["id"])


def test_c2_a_freeze_waits_out_a_replica_that_its_balancer_has_lost(balanced, origin):
    user, (kept, lost) = balanced.user, (id_of(balanced, it) for it in DOORS)
    way = balanced.through("egress-2", issue(user, origin.grant()))
    # Its lease is then the latest to have been granted.
    balanced.kill("egress-2")
    balanced.heal()
    balanced.cut(("egress-2", "freeze"), ("balancer", "egress-2"))
    assert fetch(user, way, origin) == "hello\n"
    report = user.freeze(code=None)
    assert report["unconfirmed"] == []
    late = start_fetch(user, way, origin)
    wait_for(lambda: balanced.states()["egress-2"] == "waiting")
    balanced.heal()
    assert "hello" not in late.communicate(timeout=PATIENCE)[0] and len(origin.requests) == 1
    assert replies(report) == {kept: "confirmed", lost: "lapsed"}
    assert "frozen by" in fetch(user, way, origin)


def test_c2_a_door_that_lost_its_state_replaces_its_entry_once_the_old_lease_is_out(folder, dns):
    with Cluster(folder, dns, settings='lease = "8s"') as cluster:
        user, old = cluster.user, id_of(cluster, "egress")
        cluster.kill("egress")
        shutil.rmtree(cluster.state("egress"))
        cluster.start("egress")
        listed = wait_for(lambda: (it := doors_on_roster(user)) != {old} and it, "the new door")
        new = id_of(cluster, "egress")
        assert listed == {old, new}
        wait_for(lambda: doors_on_roster(user) == {new}, "the old entry to go")
        assert replies(user.freeze(code=4)) == {new: "confirmed"}
        wait_for(lambda: old not in (cluster.state("freeze") / "roster.journal").read_text())


class Stuck:
    """A cluster whose disks can stick, with a run to be frozen and a neighbour at work."""

    def __init__(self, cluster, disks, origin):
        self.cluster, self.disks, self.origin, self.user = cluster, disks, origin, cluster.user
        self.sleeper, self.stranger = marker(), self.user.new_key("stranger")
        self.run = self.user.detach(["sleep", self.sleeper])
        script = f"for _ in $(seq 6000); do curl -s {origin.url('hello')}; sleep .05; done"
        self.user.detach(script, profile=origin.grant(), scope="neighbour")

    def goes_on_for_a_lease(self):
        ends = time.monotonic() + LEASE
        while time.monotonic() < ends:
            self.goes_on()
        assert not [it for it in ENFORCERS if "the lease has run out" in self.cluster.log(it)]

    def goes_on(self):
        before = len(self.origin.requests)
        wait_for(lambda: len(self.origin.requests) > before + 2, "the neighbour's requests")


@pytest.fixture
def stuck(folder, dns, origin):
    cluster = Cluster(folder, dns, settings=f'lease = "{LEASE}s"')
    disks = SlowDisks(cluster)
    with cluster:
        yield Stuck(cluster, disks, origin)


def test_c4_enforcers_with_stuck_disks_keep_their_leases_serve_and_confirm(stuck):
    user, flooder = stuck.user, Flooder(stuck.user, profile=server("mock", ["echo"]))
    stuck.disks.stall(*ENFORCERS)
    flooder.start(["egress", "tool"], 10_000, pause=0.1)
    for words in [["ps"], ["approvals", "list"]] * 3:
        user.start(*words, env={"REDOUBT_KEY": stuck.stranger})
    wait_for(lambda: all(map(stuck.disks.has_held_a_write, ENFORCERS)), "a write to each disk")
    stuck.goes_on_for_a_lease()
    report = user.freeze()
    assert {it["name"]: it["reply"] for it in report["enforcers"]} == dict.fromkeys(
        ENFORCERS, "confirmed"
    )
    assert set(report["run_ids"]) == {stuck.run, flooder.run} and not processes(stuck.sleeper)
    stuck.goes_on()
    stuck.disks.clear()
    files = [stuck.cluster.state(it) / "orders.journal" for it in ENFORCERS]
    wait_for(lambda: all(report["id"] in it.read_text() for it in files), "the journals")


def test_c4_with_its_own_disk_stuck_freeze_still_grants_leases_and_stops_runs(stuck):
    user = stuck.user
    stuck.disks.stall("freeze")
    for _ in range(4):
        user.start("emergency_freeze", "elsewhere", "--key", stuck.stranger)
    wait_for(lambda: stuck.disks.has_held_a_write("freeze"), "a write to the disk")
    report = user.freeze(code=3)
    assert report["run_ids"] == [stuck.run] and not processes(stuck.sleeper)
    assert unconfirmed(report) == ["freeze"]
    stuck.goes_on_for_a_lease()
    stuck.disks.clear()
    journal = stuck.cluster.state("freeze") / "orders.journal"
    wait_for(lambda: report["id"] in journal.read_text(), "the journal")


def test_c5_after_thousands_of_freezes_a_new_token_is_small_and_an_old_one_revoked(own, origin):
    old = issue(own, origin.grant())
    assert fetch(own, old["env"], origin) == "hello\n"
    add_history(own)
    own("up")
    new = issue(own, origin.grant())
    assert len(new["token"]) < 4096 and fetch(own, new["env"], origin) == "hello\n"
    assert own.run(f"curl -s {origin.url('hello')}", profile=origin.grant()).stdout == "hello\n"
    assert "frozen by" in fetch(own, old["env"], origin) and len(origin.requests) == 3


def test_c5_a_token_stays_revoked_after_more_freezes_than_a_token_names(own, origin):
    add_history(own)
    own("up")
    token = issue(own, origin.grant())
    assert len(token["token"]) < 4096 and fetch(own, token["env"], origin) == "hello\n"
    for _ in range(40):
        own("thaw", own.freeze(code=None)["id"])
    assert "frozen by" in fetch(own, token["env"], origin)
    assert fetch(own, issue(own, origin.grant())["env"], origin) == "hello\n"


def test_c5_an_enforcer_with_an_empty_journal_catches_up_with_thousands_of_orders(own, origin):
    old, journal = issue(own, origin.grant()), own.home / "state/egress/orders.journal"
    add_history(own)
    journal.unlink()
    own("up")
    assert "frozen by" in fetch(own, old["env"], origin)
    wait_until_pruned(journals(own), 2500)
    new = issue(own, origin.grant())
    assert len(new["token"]) < 4096 and fetch(own, new["env"], origin) == "hello\n"


def test_c5_freeze_gets_back_thousands_of_old_orders_that_only_the_enforcers_have(own, origin):
    old, journal = issue(own, origin.grant()), own.home / "state/freeze/orders.journal"
    add_history(own, 400)
    journal.unlink()
    own("up")
    wait_for(lambda: journal.read_text().count("\n") == 1 + 800, "every order in the journal")
    wait_for(lambda: own.json("status")["freezes"] == [])
    assert "frozen by" in fetch(own, old["env"], origin)
    wait_for(lambda: own.run(["true"], code=None).returncode == 0)
    # One has an outcome if it was carried out anew, and hundreds of those swamp the enforcers.
    assert [it for it in own.log(kind="outcome") if "enforcers" in it["detail"]] == []


def test_c5_twenty_thousand_old_orders_take_little_memory(own):
    """Held whole, they take 35 MB in each service."""

    def kib():
        parts = ("freeze", "release", "gateway", "egress", "runner", "quota", "monitor")
        texts = [Path(f"/proc/{own.pid(it)}/status").read_text() for it in parts]
        return [int(it.partition("RssAnon:")[2].split()[0]) for it in texts]

    own.run(["true"])
    before = kib()
    add_history(own, 10_000)
    own("up")
    wait_until_pruned(journals(own), 10_000)
    own("down")
    own.run(["true"])
    grown = [now - then for now, then in zip(kib(), before, strict=True)]
    assert max(grown) < 4000, grown


def rewrite(journal, orders):
    journal.write_bytes(b"redoubt journal 1\n" + b"".join(map(line, orders)))


def spoilt(order):
    signed, _, signature = order["receipt"].rpartition(".")
    return order | {"receipt": f"{signed}.{'B' if signature[0] == 'A' else 'A'}{signature[1:]}"}


@pytest.mark.parametrize(
    "words",
    [["quota", "set", "test", "--spend", "1 USD"], ["runners", "retire", "runner-0123abcd"]],
    ids=["set", "retire"],
)
def test_c8_an_order_that_does_not_verify_blocks_the_lease_unless_it_only_permits(
    cluster, origin, words
):
    user = cluster.user
    token = issue(user, origin.grant())
    user("thaw", user.freeze("elsewhere", code=4)["id"])
    user(*words)
    ours, theirs = (cluster.state(it) / "orders.journal" for it in ("freeze", "egress"))
    *earlier, thaw, restriction = entries(ours)

    def restart_with(*orders):
        cluster.kill("freeze", "egress")
        rewrite(ours, [*earlier, *orders])
        rewrite(theirs, earlier)
        cluster.start("freeze", "egress")

    restart_with(thaw, spoilt(restriction))
    start_fetch(user, token["env"], origin)
    # Each mention is a renewal that has brought no lease.
    wait_for(lambda: origin.requests or cluster.log("egress").count(restriction["id"]) >= 5)
    assert origin.requests == [] and cluster.states()["egress"] == "waiting"
    assert "has no lease" in " ".join(user.json("status")["stop"]["faults"])

    restart_with(spoilt(thaw), restriction)
    assert fetch(user, token["env"], origin) == "hello\n"
    wait_for(lambda: restriction["id"] in theirs.read_text())
    assert thaw["id"] not in theirs.read_text()
