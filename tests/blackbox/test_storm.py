"""Traffic under seeded faults, judged by what the far side saw. FAULTS asks for more."""

import collections
import os
import urllib.request

import pytest
from cluster import Cluster
from harness import require_root, wait_for
from oracle import PAID_CALLS
from storm import Storm

# With 55, each of the five faults comes once to each of the eleven parts.
FAULTS, SEED = int(os.environ.get("FAULTS", 45)), int(os.environ.get("FAULT_SEED", 1))


@pytest.fixture
def storm(folder, dns):
    require_root()
    settings = 'lease = "1s"\nhold_life = "5s"'
    cluster = Cluster(folder, dns, ["ledger-2", "egress-2"], settings, balanced=["egress"])
    with cluster, Storm(cluster, SEED) as storm:
        yield storm


def kinds(storm):
    return collections.Counter(it.kind for it in list(storm.effects))


def test_the_promises_hold_while_parts_are_killed_hung_cut_off_and_out_of_disk(storm):
    storm.start_flood()
    while storm.faults.total() < FAULTS:
        storm.round()
    assert storm.told.frozen
    # Nothing is left broken: a new crew can do each thing.
    crew = storm.start_crew()
    wait_for(lambda: len({it.kind for it in list(storm.effects) if it.crew == crew}) == 5)
    storm.end()
    print(storm.faults, kinds(storm), len(storm.told.frozen), "confirmed freezes")
    assert storm.judge() == {}
    assert {it["kind"] for it in storm.user.log(scope="flood", decision="deny")} >= {
        "egress",
        "tool",
    }
    assert not storm.user.log(scope="/", kind="gap", target="queue full")
    assert not [part for part in storm.cluster.parts if "panicked" in storm.cluster.log(part)]


def test_the_oracle_catches_a_planted_violation_of_each_promise(storm):
    sql, crew, caught = storm.cluster.sql, storm.start_crew(), set()

    def catches(*promises):
        caught.update(promises)
        assert set(wait_for(lambda: (found := storm.judge()).keys() >= caught and found)) == caught

    wait_for(lambda: kinds(storm)["held"] and kinds(storm)["paid"] == PAID_CALLS)
    assert storm.judge() == {}
    # New agents, so that their own limits do not come first.
    sql("UPDATE quota.accounts SET spent = 0 WHERE measure = 'spend'")
    storm.freeze_oldest()
    storm.dismiss_frozen()
    (order,) = storm.user.json("status")["freezes"]
    storm.user("thaw", order["id"])
    assert "after a freeze" not in storm.judge()
    storm.start_agent(crew, "another")
    catches("after a freeze", "over budget")

    wait_for(lambda: [it for it in list(storm.effects) if ".another.held." in it.name])
    # No write to the database reuses one, so the judge is not told of one that was given.
    storm.told.approved.discard(next(it.name for it in storm.effects if it.kind == "held"))
    catches("approval reused")
    storm.dismiss_frozen()

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(f"http://127.0.0.1:{storm.upstream.port}/nobody.inside.request.0").close()
    catches("unrecorded")
    sql("UPDATE ledger.records SET target = 'hidden' WHERE index = 1")
    catches("unverified")
    storm.told.records |= {(it["index"], it["id"]) for it in storm.user.rows("audit", "log")}
    sql("DELETE FROM ledger.records WHERE index = 0")
    catches("lost")
    sql("""
        CREATE TABLE copy AS SELECT * FROM ledger.records WHERE index = 1;
        UPDATE copy SET index = 0, id = 'another';
        INSERT INTO ledger.records TABLE copy
    """)
    catches("doubled")
