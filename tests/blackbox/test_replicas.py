"""Three replicas of freeze, and two each of the ledger and the doors."""

import json
import secrets
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from cluster import Cluster
from harness import PATIENCE, marker, processes, wait_for
from mocks import Sink
from rpc import Service
from test_faults import Canary
from test_freeze import unconfirmed, wait_for_ticks
from test_gateway import Agent, server
from test_token import curl, issue

FREEZES = ["freeze", "freeze-2", "freeze-3"]


@pytest.fixture
def cluster(replicated):
    replicated.heal()
    replicated.user.scope = f"test/{secrets.token_hex(4)}"
    yield replicated
    replicated.user.end_children()


def journal(cluster, part):
    return cluster.homes / part / "state/freeze/orders.journal"


def is_armed_by(cluster, replicas):
    stop = cluster.user.json("status")["stop"]
    return (stop["armed"], stop["replicas_answering"]) == (True, replicas)


def lapses(cluster):
    return cluster.log("runner").count("the lease has run out")


@pytest.mark.parametrize(
    ("part", "fault"), [("freeze", "kill"), ("freeze-2", "hang"), ("freeze-3", "cut")]
)
def test_losing_one_replica_pauses_nothing_and_the_stop_still_confirms(cluster, part, fault):
    user = cluster.user
    with Sink() as sink:
        canary, before = Canary(user, sink, user.scope), lapses(cluster)
        getattr(cluster, fault)(part)
        # Longer than a lease.
        wait_for_ticks(canary.file, 300)
        wait_for(lambda: is_armed_by(cluster, 2), "the stop to be armed by the other two")
        assert lapses(cluster) == before
        report = user.freeze()
    assert report["run_ids"] == [canary.run] and not processes(canary.word)
    user("thaw", report["id"])
    user.run(["true"])
    cluster.heal()
    wait_for(lambda: journal(cluster, part).read_text().count(report["id"]) == 2)
    assert len(user.log(kind="emergency_freeze")) == 1


def test_p4_a_minority_grants_no_lease_stores_no_order_and_thaws_nothing(cluster):
    user, sleeper = cluster.user, marker()
    run, earlier = user.detach(["sleep", sleeper]), user.freeze("elsewhere", code=4)["id"]
    cluster.kill("freeze-2", "freeze-3")
    wait_for(lambda: user.state_of(run) == "held")
    assert "1 of the 3" in user.json("status")["stop"]["faults"][0]
    assert "no majority" in user("thaw", earlier, code=1).stderr
    cluster.hang("egress")
    report = user.freeze(code=3)
    # Silence proves nothing here: as far as this replica knows, the others still grant leases.
    assert unconfirmed(report) == ["egress", "freeze"] and not processes(sleeper)
    cluster.heal()
    wait_for(lambda: all(report["id"] in journal(cluster, it).read_text() for it in FREEZES))


@pytest.mark.parametrize("loss", ["deleted", "damaged"])
def test_a_replica_that_lost_its_journal_grants_nothing_until_it_has_merged(cluster, loss):
    user = cluster.user
    cluster.kill("freeze-3")
    order = user.freeze(code=4)["id"]
    # Only the first two have it. One loses it, and the other is away.
    cluster.kill(*(part for part in cluster.parts if part in cluster.live))
    if loss == "deleted":
        shutil.rmtree(journal(cluster, "freeze").parent)
    else:
        path = journal(cluster, "freeze")
        path.write_text(path.read_text().replace(order, "garbled"))
    cluster.start(*(part for part in cluster.parts if part != "freeze-2"))
    wait_for(lambda: cluster.states()["freeze-3"] == cluster.states()["ledger"] == "running")
    assert "freeze service is away" in user.run(["true"], scope="other", code=125).stderr
    wait_for(lambda: cluster.states()["freeze"] == cluster.states()["egress"] == "waiting")
    cluster.heal()
    assert order in journal(cluster, "freeze").read_text()
    user.run(["true"], scope="other")


def test_an_enforcer_that_counts_too_few_replicas_gets_no_lease(cluster):
    cluster.kill("egress")
    cluster.variables = {
        "REDOUBT_SETTINGS_OWN": f'addresses.freeze = "{cluster.address("egress", "freeze")}"'
    }
    cluster.start("egress")
    cluster.variables = {}
    wait_for(lambda: "freeze has 3 replicas, and addresses.freeze lists 1" in cluster.log("egress"))
    wait_for(lambda: cluster.states()["egress"] == "waiting")
    cluster.kill("egress")


@pytest.mark.parametrize("lost", ["", "-2"], ids=["first", "second"])
def test_either_replica_of_each_door_and_of_the_ledger_is_enough(cluster, origin, lost):
    cluster.kill(*(f"{service}{lost}" for service in ("gateway", "egress", "ledger")))
    online = server("mock", extra=origin.grant(table="tool_servers.mock.egress"))
    for _ in range(3):
        agent = Agent(cluster.user, online)
        assert agent.call("mock__shell", script=f"curl -s {origin.url('hello')}") == "hello"
    assert len(cluster.user.log(kind="egress", decision="allow")) == 3


def test_f1_a_slow_request_through_one_replica_does_not_bring_back_old_authority(cluster, origin):
    user = cluster.user
    token = user.json(
        "token", "issue", "--scope", user.scope, "--profile", user.profile(origin.grant())
    )

    def fetch(page, door):
        port = (cluster.homes / door / "state/egress/door_port").read_text()
        proxy = f"http://redoubt:{token['token']}@127.0.0.1:{port}"
        return user.outside(["curl", "-sN", "--proxy", proxy, origin.url(page)])

    slow = fetch("withheld", "egress-2")
    assert slow.stdout.readline() == "one\n"
    # It hears nothing of the order, and its newest answers from freeze are older than it.
    cluster.cut("egress-2")
    report = user.freeze(code=None)
    assert "lapsed" in [row["reply"] for row in report["enforcers"]] and not report["unconfirmed"]
    origin.confirmed.set()
    cluster.heal()
    assert slow.communicate(timeout=PATIENCE)[0] == "" and slow.returncode != 0
    for door in ("egress", "egress-2"):
        assert "frozen by" in fetch("hello", door).communicate(timeout=PATIENCE)[0]
    assert len(origin.requests) == 1


def test_d1_a_follower_sees_what_was_recorded_while_its_ledger_had_lost_postgres(cluster):
    user = cluster.user
    user.run(["true"])
    follower = user.start("--json", "audit", "log", "--follow", "--kind=run", "--scope", user.scope)
    assert json.loads(follower.stdout.readline())["target"] == "true"
    cluster.cut(("ledger", "postgres"))
    wait_for(lambda: user.run(["sh"], code=None, input="").returncode == 0)
    wait_for(lambda: cluster.states()["ledger"] == "waiting")
    cluster.heal()
    with ThreadPoolExecutor() as pool:
        line = pool.submit(follower.stdout.readline)
        try:
            assert json.loads(line.result(PATIENCE))["target"] == "sh"
        finally:
            follower.kill()


def test_an_opening_that_a_slow_ledger_stores_after_its_door_has_restarted_is_closed(
    folder, dns, origin
):
    with Cluster(folder, dns) as cluster:
        user = cluster.user
        token = issue(user, origin.grant())
        assert curl(user, token, origin.url("hello")).stdout.read() == "hello\n"
        (opening,) = user.log(kind="egress")
        user.outcome_of(opening)
        cluster.kill("egress")
        cluster.start("egress")
        cluster.ready()
        # As the last life's request would arrive, had a replica held it up until now.
        late = {"id": opening["id"] + "0", "time": opening["time"], "scope": user.scope}
        home, address = cluster.homes / "egress", f"unix:{cluster.socket('ledger')}"
        ledger = Service(home, "ledger", home / "keys/egress", address)
        ledger("Ledger/Append", records=[late | {"kind": "egress", "opens": True, "detail": "{}"}])
        assert user.outcome_of(late)["result"] == "unknown"
