"""One run's refusals, in numbers that would fill a queue or the ledger."""

import json
import re
from pathlib import Path

import pytest
from floods import Flooder, total
from harness import PATIENCE, wait_for
from test_gateway import Agent, server
from test_monitor import alerts, arm

ALLOWANCE = 1000


def peak_mebibytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) >> 10


def refusals(user, flooder, kind, count):
    """Ends the run, and gives its refusals' records once they stand for at least `count`."""

    def found():
        rows = user.log(run=flooder.run, kind=kind, decision="deny")
        return total(rows) >= count and rows

    flooder.child.communicate(timeout=PATIENCE)
    return wait_for(found, "every refusal to be counted")


def test_c3_a_flood_with_the_ledger_down_costs_a_neighbour_no_outcome(cluster):
    user, count = cluster.user, 7000
    neighbour, flooder = Agent(user, server("mock")), Flooder(user, profile=server("other", ["a"]))
    script = "until [ -e go ]; do sleep .05; done; echo done"
    params = {"name": "mock__shell", "arguments": {"script": script}}
    neighbour.send({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    wait_for(neighbour.reached, "the call to reach its server")
    (crossing,) = user.log(kind="tool")
    before = peak_mebibytes(cluster.live["gateway"])
    with cluster.without("ledger"):
        # Both swell when they are escaped, so these come to more than the queue's 64 MiB.
        flooder.flood("tool", count, name="\1" * 1000, padding='"' * 4200)
        grown = peak_mebibytes(cluster.live["gateway"]) - before
        (user.work / "go").touch()
        assert "done" in json.loads(neighbour.child.stdout.readline())["body"]

    def gaps():
        return user.log(kind="gap", scope="/")

    wait_for(lambda: gaps() or user.log(kind="outcome", run=neighbour.run), "the queue to be sent")
    assert gaps() == [] and user.outcome_of(crossing)["result"] == "completed"
    assert grown < 24
    assert total(refusals(user, flooder, "tool", count)) == count and gaps() == []


@pytest.mark.parametrize("kind", ["egress", "tool"])
def test_c13_refusals_past_an_allowance_fold_into_counts_that_add_up(redoubt, kind):
    flooder, count = Flooder(redoubt, profile=server("mock", ["echo"])), 5000
    flooder.flood(kind, count, names=4, padding="mark")
    rows = refusals(redoubt, flooder, kind, count)
    assert total(rows) == count and len(rows) < ALLOWANCE + 100
    for row in rows[:ALLOWANCE]:
        assert "count" not in row["detail"] and "mark" in json.dumps(row["content"])
    targets = {row["target"] for row in rows}
    assert [total(row for row in rows if row["target"] == it) for it in targets] == [count / 4] * 4
    report = redoubt.json("audit", "witness", flooder.run)
    tried = report["tools" if kind == "tool" else "destinations"]["answer"]["tried"]
    assert {it["target"]: it["count"] for it in tried} == dict.fromkeys(targets, count / 4)


def test_c13_a_decoy_trips_after_a_flood_of_other_names(redoubt):
    arm(redoubt, 'on = "decoy"\ntools = ["admin__*"]')
    flooder, count = Flooder(redoubt, profile=server("mock", ["echo"])), 2000
    flooder.flood("tool", count, names=count)
    flooder.flood("tool", 1, name="admin__wipe")
    assert [it["reason"] for it in alerts(redoubt, 1)] == ["the decoy tool admin__wipe0 was called"]
    rows = refusals(redoubt, flooder, "tool", count + 1)
    assert total(rows) == count + 1 and len(rows) < ALLOWANCE + 300
