"""Old orders leave the journals, and all that they decided stays decided."""

import datetime
import os
import secrets
import time

import pytest
from cluster import Cluster
from harness import marker, processes, wait_for
from histories import add_history, journals, pruned_in, wait_until_pruned
from programs.past_orders import entries
from rpc import Key, Service, digest, refusal
from test_stop_at_scale import fetch, rewrite
from test_token import issue

LEDGERS_KEY = "keys/ledger/signing.key"
LONG_AGO = "2001-01-01T00:00:00Z"


def sign(key, action, scope="/", when=None, **terms):
    when = when or datetime.datetime.now(datetime.UTC).isoformat()
    usual = {"scope": scope, "reason": "", "time": when, "nonce": secrets.token_hex(8)}
    return key.sign("order", action=action, **usual, **terms)


def id_of(jwt):
    return "order-" + digest(jwt.rpartition(".")[0].encode())[:24]


def journal(user, service):
    return user.home / "state" / service / "orders.journal"


def standing(user):
    return [it["id"] for it in user.json("status")["freezes"]]


def prune(user, count=2500):
    add_history(user, count)
    user("up")
    wait_until_pruned(journals(user), count)


def test_c13_old_orders_leave_every_journal_and_what_they_decided_stays(own, origin):
    old, elsewhere = issue(own, origin.grant()), own.freeze("elsewhere", code=4)["id"]
    own("quota", "set", "elsewhere", "--requests", "7")
    thawed = own.freeze(code=None)["id"]
    own("thaw", thawed)
    prune(own)
    for _ in ("as it runs", "after a restart"):
        assert standing(own) == [elsewhere]
        assert [it["limit"] for it in own.rows("quota", "show", "elsewhere")] == [7]
        assert "frozen by" in fetch(own, old["env"], origin)
        assert fetch(own, issue(own, origin.grant())["env"], origin) == "hello\n"
        own("down")
        own("up")
    orders = entries(journal(own, "freeze"))
    assert thawed in pruned_in(orders) and thawed not in [it["id"] for it in orders]
    # The ledger has both the old order and what pruned it.
    assert thawed in [it["id"] for it in own.log(kind="emergency_freeze")]
    records = own.log(scope="/", kind="prune")
    assert {(it["actor"], it["target"]) for it in records} == {("ledger", "orders")}
    assert sum(it["detail"]["orders"] for it in records) >= len(pruned_in(orders)) > 2000


def test_p5_a_pruned_freeze_that_is_sent_again_stops_nothing_and_an_older_unseen_one_latches(own):
    own("thaw", own.freeze(code=None)["id"])
    (record,) = own.log(kind="emergency_freeze")
    prune(own)
    assert record["id"] in pruned_in(entries(journal(own, "runner")))
    sleeper = marker()
    run = own.detach(["sleep", sleeper])
    runner, freeze = Service(own.home, "runner"), Service(own.home, "freeze")
    assert not runner("Enforcer/Deliver", jwt=record["detail"]["order"]).runs
    freeze("Freeze/Submit", jwt=record["detail"]["order"])
    assert own.state_of(run) == "running" and standing(own) == []

    unseen = sign(Key(own.home, "keys/user/emergency.key"), "freeze", own.scope, LONG_AGO)
    assert runner("Enforcer/Deliver", jwt=unseen).runs == [run] and not processes(sleeper)
    wait_for(lambda: standing(own) == [id_of(unseen)], "the runner to hand it over")


@pytest.mark.parametrize("service", ["egress", "freeze"])
def test_a_service_that_is_put_back_to_before_a_pruned_thaw_catches_up(own, origin, service):
    old, freeze = issue(own, origin.grant()), own.freeze(code=None)["id"]
    own("thaw", freeze)
    # More than one answer brings, so that the others seem to lack too much for a lease.
    add_history(own, 3000)
    then = [it for it in entries(journal(own, service)) if it["terms"].get("lifts") != freeze]
    own("up")
    wait_until_pruned(journals(own), 3000)
    own("down")
    assert freeze in pruned_in(entries(journal(own, "release")))
    rewrite(journal(own, service), then)
    own("up")
    wait_until_pruned(journals(own), 3000)
    assert standing(own) == [] and "frozen by" in fetch(own, old["env"], origin)
    assert fetch(own, issue(own, origin.grant())["env"], origin) == "hello\n"


def test_p5_neither_a_person_nor_the_ledger_nor_freeze_alone_prunes_a_freeze_that_stands(own):
    freeze, ledger = own.freeze(code=4)["id"], Key(own.home, LEDGERS_KEY)

    def forged(key, pruned=freeze):
        jwt = sign(key, "prune", orders=[[pruned, own.scope, 1]])
        receipt = ledger.sign("receipt", sender="freeze", id=id_of(jwt), index=1, after=0)
        return {"jwt": jwt, "receipt": receipt}

    def speaking_as(caller, to="freeze"):
        return Service(own.home, to, own.home / "keys" / caller)

    def offer(caller, order):
        speaking_as(caller)("Freeze/Renew", instance="forger", offered=[order])

    anyone = Service(own.home, "freeze")
    for key in (Key(own.home), Key(own.home, "keys/user/emergency.key")):
        assert "only the ledger" in refusal(anyone, "Freeze/Amend", **forged(key))
        deliver = speaking_as("freeze", "runner")
        assert "only the ledger" in refusal(deliver, "Enforcer/Deliver", **forged(key))
    assert "stands" in refusal(anyone, "Freeze/Amend", **forged(ledger))
    deliver = speaking_as("ledger", "runner")
    assert "only a freeze" in refusal(deliver, "Enforcer/Deliver", **forged(ledger))
    offer("egress", forged(ledger))
    offer("ledger", forged(ledger, id_of("one that only another replica has.")))
    # This is journalled after anything that the offers could have brought.
    own("quota", "set", "elsewhere", "--requests", "7")
    assert standing(own) == [freeze] and not pruned_in(entries(journal(own, "freeze")))
    own.run(["true"], code=125)

    offer("release", forged(ledger))
    wait_for(lambda: standing(own) == [], "the same to work with a second root of trust")


def test_c13_replicas_prune_replaced_budgets_and_one_that_was_away_catches_up(folder, dns):
    with Cluster(folder, dns, ["freeze-2", "freeze-3", "ledger-2"]) as cluster:
        user = cluster.user
        user("quota", "set", "team", "--requests", "1")
        terms = entries(cluster.state("freeze") / "orders.journal")[-1]["terms"]
        (first,) = [it["detail"]["order"] for it in user.log(scope="team", kind="quota")]
        key, last = Key(user.home), first
        freeze = Service(user.home, "freeze", address=f"unix:{cluster.socket('freeze')}")
        wait_for(lambda: id_of(first) in (cluster.state("freeze-3") / "orders.journal").read_text())
        cluster.kill("freeze-3")
        for limit in range(2, 601):
            change = {"setting": terms["setting"], "value": limit, "replaces": [id_of(last)]}
            freeze("Freeze/Amend", jwt=(last := sign(key, "set", "team", **change)))
        others = [cluster.state(it) / "orders.journal" for it in cluster.parts if it != "freeze-3"]
        wait_until_pruned(others, 600, "set")
        cluster.heal()
        wait_until_pruned([*others, cluster.state("freeze-3") / "orders.journal"], 600, "set")
        assert id_of(first) in pruned_in(entries(cluster.state("freeze-3") / "orders.journal"))
        cluster.kill("freeze")
        again = Service(user.home, "freeze", address=f"unix:{cluster.socket('freeze-3')}")
        again("Freeze/Amend", jwt=first)
        assert [it["limit"] for it in user.rows("quota", "show", "team")] == [600]


def test_after_a_restore_the_ledger_gets_back_what_permits_as_well_as_what_stops(own, folder):
    own("backup", folder / "backup")
    freeze = own.freeze(code=None)["id"]
    own("thaw", freeze)
    own("quota", "set", own.scope, "--requests", "7")
    prune(own, 500)
    prunes = {it["id"] for it in own.log(scope="/", kind="prune")}
    own("thaw", later := own.freeze(code=None)["id"])
    own("down")
    own("restore", folder / "backup")
    own("up")
    own("restore", "--accept", "--reason", "the disk failed")
    wait_for(lambda: {it["id"] for it in own.log(scope="/", kind="prune")} == prunes, "the prunes")
    (budget,), thaws = own.log(kind="quota"), own.log(kind="thaw")
    assert budget["detail"]["resent"] and own.outcome_of(budget)["result"] == "completed"
    freezes = {it["id"] for it in own.log(kind="emergency_freeze")}
    assert later in freezes and freezes == {it["target"] for it in thaws}


def test_no_order_is_pruned_before_the_ledger_has_it_and_a_resent_one_is_no_error(own):
    own("thaw", own.freeze(code=None)["id"])
    prune(own, 500)
    pruned = pruned_in(entries(journal(own, "freeze")))
    assert pruned <= {it["id"] for it in own.log(kind="emergency_freeze")}
    first, *rest = sorted(own.log(kind="thaw"), key=lambda it: it["index"])
    assert pruned <= {it["target"] for it in [first, *rest]} and "resent" not in first["detail"]
    assert "duplicate key" not in (own.home / "logs/postgres.log").read_text()
    own.freeze("elsewhere", code=4)
    assert "thawed already" in own("thaw", first["target"], code=1).stderr
    assert "no standing freeze" in own("thaw", id_of("made up."), code=1).stderr


def test_with_postgres_down_pruning_waits_and_queues_nothing_and_tokens_stay_revoked(
    folder, dns, origin
):
    with Cluster(folder, dns) as cluster:
        user, key = cluster.user, Key(cluster.user.home)
        token = issue(user, origin.grant())
        assert fetch(user, token["env"], origin) == "hello\n"
        cluster.kill("postgres")
        freeze = Service(user.home, "freeze", address=f"unix:{cluster.socket('freeze')}")
        # Long scopes fill a list sooner.
        others = ["/".join([f"{it:064}"] * 16) for it in range(280)]
        orders = [sign(key, "revoke_token", it) for it in [token["id"], *others]]
        for jwt in orders:
            freeze("Freeze/Amend", jwt=jwt)
        wait_for(lambda: "not pruned for now" in cluster.log("ledger"), "a try")
        queue = cluster.state("freeze") / "unrecorded.journal"
        wait_for(lambda: '"not_started"' in queue.read_text(), "the outcome of that try")
        assert queue.read_text().count(orders[0]) == 1
        cluster.heal()
        own = cluster.state("egress") / "orders.journal"
        wait_for(lambda: id_of(orders[0]) in pruned_in(entries(own)), "the pruning")
        cluster.kill("egress")
        own.unlink()
        cluster.heal()
        assert id_of(orders[0]) in fetch(user, token["env"], origin) and len(origin.requests) == 1


def test_the_cli_forgets_the_tokens_that_must_have_expired(own, origin):
    old, recent = (issue(own, origin.grant())["id"].rpartition("/")[2] for _ in range(2))
    for run, days in ((old, 91), (recent, 89)):
        os.utime(own.home / "state/cli/tokens" / run, (time.time() - days * 86_400,) * 2)
    issue(own, origin.grant())
    left = os.listdir(own.home / "state/cli/tokens")
    assert len(left) == 2 and recent in left
