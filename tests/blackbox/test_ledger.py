"""The record: kept before each effect, kept through outages, and checkable by a stranger."""

import base64
import hashlib
import json
import os
import pty
import subprocess

import pytest
from harness import PATIENCE, REPOSITORY, wait_for
from mocks import Relay
from test_gateway import Agent, server

OLD = REPOSITORY / "tests/formats/1"


@pytest.fixture
def filled(unstarted):
    """A scratch deployment with a few records, for tampering with."""
    unstarted("up")
    wait_for(lambda: len(unstarted.log(scope="/", kind="trust")) == 3)
    for _ in range(2):
        unstarted.run(["true"])
    wait_for(lambda: len(unstarted.log(scope="/")) == 9)
    return unstarted


def fetcher(redoubt, origin):
    """A run that fetches a page for each line that it is sent, and prints the status."""
    fetch = f"curl -s -o /dev/null -w '%{{http_code}}\\n' {origin.url('hello')}"
    child = redoubt.attach(f"echo ready; while read line; do {fetch}; done", profile=origin.grant())

    def fetch_once():
        print(file=child.stdin, flush=True)
        return child.stdout.readline().strip()

    return fetch_once


def test_the_database_itself_refuses_to_change_a_record(filled):
    changes = ["UPDATE ledger.{} SET index = index", "DELETE FROM ledger.{}", "TRUNCATE ledger.{}"]
    for statement in (
        change.format(table) for change in changes for table in ("records", "contents")
    ):
        assert "append-only" in filled.sql(statement, check=False).stderr
        assert "permission denied" in filled.sql(statement, "redoubt_ledger", check=False).stderr
    disable = "ALTER TABLE ledger.records DISABLE TRIGGER ALL"
    assert "must be owner" in filled.sql(disable, "redoubt_ledger", check=False).stderr
    read = "SELECT FROM ledger.records"
    assert "permission denied" in filled.sql(read, "redoubt_release", check=False).stderr
    assert filled.json("audit", "verify")["records"] == 9
    run = filled.log(kind="run")[0]
    assert json.loads(run["content"]["profile"])["scope"] == filled.scope


def test_verifying_shows_a_bar_on_a_terminal_and_nowhere_else(redoubt):
    redoubt.run(["true"])
    master, slave = pty.openpty()
    with open(master, "rb", buffering=0) as screen:
        redoubt("audit", "verify", stderr=slave, env={"TERM": "xterm"})
        os.close(slave)
        assert b"%" in screen.read(4096)
    assert "%" not in redoubt("audit", "verify", env={"TERM": "xterm"}).stderr


def test_a6_each_kind_of_tampering_is_reported_with_its_position(filled):
    for table in ("records", "contents"):
        filled.sql(f"CREATE TABLE {table} AS TABLE ledger.{table}")
    filled.sql("CREATE TABLE forged AS TABLE records; UPDATE forged SET index = 9, id = 'new'")
    records = "UPDATE ledger.records SET"
    cases = [
        (4, f"{records} leaf = overlay(leaf placing 'X' from 40) WHERE index = 4"),
        (5, f"{records} target = 'hidden' WHERE index = 5"),
        (3, "UPDATE ledger.contents SET body = '{}' WHERE index = 3"),
        (6, "DELETE FROM ledger.contents WHERE index = 6"),
        (4, "DELETE FROM ledger.records WHERE index = 4"),
        (
            4,
            f"{records} index = index + 99 WHERE index IN (4, 5);"
            f"{records} index = 108 - index WHERE index > 99",
        ),
        (9, "INSERT INTO ledger.records TABLE forged LIMIT 1"),
        (7, "DELETE FROM ledger.records WHERE index >= 7; UPDATE ledger.head SET size = 7"),
    ]
    restore = "".join(
        f"DELETE FROM ledger.{it}; INSERT INTO ledger.{it} TABLE {it};"
        for it in ("records", "contents")
    )
    for position, statement in cases:
        filled.tamper(statement)
        assert filled.json("audit", "verify", code=1)["first_bad_index"] == position, statement
        filled.tamper(f"{restore} UPDATE ledger.head SET size = 9")
    filled("audit", "verify")


def test_a6_the_ledger_will_not_extend_a_history_that_lost_its_tail(filled):
    earlier = filled.work / "checkpoint"
    earlier.write_text(filled("audit", "checkpoint").stdout)
    filled("down")
    filled("up")
    for table in ("records", "contents"):
        filled.tamper(f"DELETE FROM ledger.{table} WHERE index >= 6")
    filled.tamper("UPDATE ledger.head SET size = 6")
    assert "contradicts" in filled.run("touch ran", code=125).stderr
    filled.kill("ledger")
    assert (
        "contradicts" in filled("up").stderr and filled.services()["ledger"]["state"] == "refusing"
    )
    assert not (filled.work / "ran").exists()

    # An administrator who removes the ledger's own checkpoint too is caught by the auditor's.
    filled("down")
    (filled.home / "state/ledger/checkpoint").unlink()
    filled.run(["true"])
    filled("audit", "verify")
    assert "rewritten" in filled("audit", "verify", "--checkpoint", earlier, code=1).stdout


def test_p2_a_row_planted_under_a_doors_next_id_does_not_stand_in_for_its_record(own, origin):
    fetch = fetcher(own, origin)
    assert fetch() == "200"
    (first,) = own.log(kind="egress")
    own.outcome_of(first)
    prefix, _, number = first["id"].rpartition("-")
    rename = "UPDATE ledger.records SET id = '{}' WHERE index = " + str(first["index"])
    own.tamper(rename.format(f"{prefix}-{int(number) + 1}"))
    assert fetch() == "503" and len(origin.requests) == 1
    own.tamper(rename.format(first["id"]))
    assert fetch() == "200"


def test_a6_a_second_row_at_an_index_cannot_hide_at_the_edge_of_a_page(unstarted, origin):
    unstarted.run(["curl", "-s", origin.url("hello?[1-150]")], profile=origin.grant())
    unstarted("audit", "verify")
    drop = "DROP CONSTRAINT records_pkey, DROP CONSTRAINT records_sender_id_key"
    unstarted.sql(f"ALTER TABLE ledger.records {drop}")
    unstarted.sql("INSERT INTO ledger.records SELECT * FROM ledger.records WHERE index = 255")
    assert unstarted.json("audit", "verify", code=1)["first_bad_index"] == 255


def test_p8_a_stranger_can_check_a_bundle_with_no_server_and_no_code_of_ours(filled, folder):
    bundle, key = folder / "ledger.jsonl", filled("audit", "key").stdout.strip()
    filled("audit", "export", "--output", bundle)
    filled("down")
    stranger = {"REDOUBT_HOME": str(folder / "nowhere")}
    verify = ["audit", "verify", "--bundle", bundle, "--key", key]
    assert filled.json(*verify, env=stranger)["records"] == 9

    def root(leaves):
        if len(leaves) == 1:
            return hashlib.sha256(b"\0" + leaves[0]).digest()
        half = 1 << (len(leaves) - 1).bit_length() - 1
        return hashlib.sha256(b"\1" + root(leaves[:half]) + root(leaves[half:])).digest()

    lines = bundle.read_text().splitlines(keepends=True)
    rows = [json.loads(line) for line in lines[1:]]
    body, signature = rows[-1]["checkpoint"].split("\n\n")
    expected = base64.b64encode(root([base64.b64decode(row["leaf"]) for row in rows])).decode()
    assert body.split("\n") == [key.split("+")[0], "9", expected]
    spki = bytes.fromhex("302a300506032b6570032100") + base64.b64decode(key.split("+", 2)[2])[1:]
    files = {
        "key": spki,
        "body": f"{body}\n".encode(),
        "sig": base64.b64decode(signature.split()[2])[4:],
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)
    check = "openssl pkeyutl -verify -pubin -keyform DER -inkey key -rawin -in body -sigfile sig"
    subprocess.run(check.split(), cwd=folder, check=True, capture_output=True)

    for position, changed in [
        (3, lines[:4] + lines[5:]),
        (8, lines[:-1]),
        (8, [*lines[:-1], lines[-1][:50]]),
    ]:
        bundle.write_text("".join(changed))
        assert filled.json(*verify, env=stranger, code=1)["first_bad_index"] == position


def test_a8_an_old_ledger_verifies_and_an_unknown_format_is_not_called_tampered(unstarted, folder):
    trust = ["--key", OLD / "ledger.key", "--checkpoint", OLD / "checkpoint"]
    assert unstarted.json("audit", "verify", "--bundle", OLD / "ledger.jsonl", *trust)["ok"]
    newer = folder / "newer.jsonl"
    newer.write_text(
        (OLD / "ledger.jsonl").read_text().replace('"redoubt_bundle":1', '"redoubt_bundle":99')
    )
    assert (
        unstarted.json("audit", "verify", "--bundle", newer, *trust, code=3)["fault"]
        == "unsupported"
    )


def test_a7_verifying_and_exporting_during_appends_raises_no_false_alarm(own, origin, folder):
    script = (
        f"echo ready; while [ ! -e stop ]; do curl -s {origin.url('hello?[1-20]')} >/dev/null; done"
    )
    child = own.attach(script, profile=origin.grant())
    sizes = set()
    while len(sizes) < 8:
        sizes.add(own.json("audit", "verify")["records"])
        exported = own.json("audit", "export", "--output", folder / "bundle")["records"]
        assert own.json("audit", "verify", "--bundle", folder / "bundle")["records"] == exported
        assert child.poll() is None
    (own.work / "stop").touch()
    assert child.wait(PATIENCE) == 0


def test_p2_with_the_ledger_down_both_doors_refuse_and_the_refusals_are_kept(own, origin):
    fetch, agent = fetcher(own, origin), Agent(own, server("mock"))
    assert fetch() == "200" and "echo" in agent.call("mock__echo")
    own.kill("ledger")
    assert fetch() == "503" and "cannot be recorded" in agent.call("mock__echo")
    assert len(origin.requests) == len(agent.reached()) == 1
    # The refusals must outlast the doors that made them.
    own.kill("egress", "gateway")
    own("up")
    wait_for(lambda: len(own.log(decision="deny")) == 2)
    refusals = {(row["kind"], row["rule"]) for row in own.log(decision="deny")}
    assert refusals == {("egress", "ledger-unavailable"), ("tool", "ledger-unavailable")}
    assert fetch() == "200"


def test_a5_a_stalled_database_refuses_crossings_and_delays_no_freeze(own, origin):
    with Relay(own.home / "postgres/.s.PGSQL.5432") as relay:
        settings = (own.home / "config.toml").read_text()
        own.kill("ledger")
        own.configure(
            f'database.ledger = "postgres://redoubt_ledger@127.0.0.1:{relay.port}/postgres"'
        )
        fetch = fetcher(own, origin)
        assert fetch() == "200"
        relay.flowing.clear()
        assert fetch() == "503" and len(origin.requests) == 1
        report = own.freeze()
        assert (report["runs"], report["in_ledger"]) == (1, False)
        relay.flowing.set()
        assert wait_for(lambda: own.log(kind="emergency_freeze"))[0]["id"] == report["id"]
        assert wait_for(lambda: own.log(decision="deny"))[0]["rule"] == "ledger-unavailable"
        own("down")
        (own.home / "config.toml").write_text(settings)


def test_p2_a_crossing_is_on_the_record_first_and_a_lost_outcome_reads_unknown(own, origin):
    child = own.attach(f"curl -sN {origin.url('forever')}", profile=origin.grant())
    (crossing,) = own.log(kind="egress")
    own.kill("egress")
    assert child.wait(PATIENCE) != 0
    own("up")
    assert own.outcome_of(crossing)["result"] == "unknown"


def test_the_log_filters_and_follows(redoubt, origin):
    follower = redoubt.start(
        "audit", "log", "--json", "--follow", "--scope", redoubt.scope, "--kind", "egress"
    )
    urls = [origin.url("hello"), origin.url("hello", "origin.test.example")]
    redoubt.run(["curl", "-s", *urls], profile=origin.grant())
    allowed, denied = (json.loads(follower.stdout.readline()) for _ in range(2))
    contract = "index time kind scope run actor target decision rule approved_by"
    assert set(contract.split()) <= set(allowed)
    assert (
        allowed["scope"] == f"{redoubt.scope}/{allowed['run']}"
        and allowed["actor"] == allowed["signed_by"]
    )
    assert redoubt.log(kind="egress", target="origin.test") == [allowed]
    assert redoubt.log(decision="deny", run=denied["run"], actor=denied["actor"], since="1h") == [
        denied
    ]
    assert redoubt.log(kind="egress", until=denied["time"]) == [allowed]
    assert redoubt.log(kind="egress", since=denied["time"]) == [denied]
    assert redoubt.log(scope=redoubt.scope[:-1]) == redoubt.log(actor="' OR true --") == []
    assert "2h for two hours" in redoubt("audit", "log", "--since", "lately", code=1).stderr


def test_roles_hold_over_their_scopes_and_no_further(redoubt):
    mine, theirs = f"{redoubt.scope}/mine", f"{redoubt.scope}/theirs"
    lead = {"REDOUBT_KEY": redoubt.new_key("lead", ["operator", "owner", "auditor"], [mine])}
    runner = {"REDOUBT_KEY": redoubt.new_key("runner-only", ["operator"], [mine])}
    other = redoubt.detach(["sleep", "600"], scope=theirs)
    own = redoubt.detach(["sleep", "600"], scope=mine, env=lead)
    assert "operator role" in redoubt.run(["true"], scope=theirs, env=lead, code=125).stderr
    assert "signed by an owner" in redoubt.run(["true"], scope=mine, env=runner, code=125).stderr
    assert [row["actor"] for row in redoubt.log(kind="run", decision="deny")] == [
        "lead",
        "runner-only",
    ]
    assert [row["run"] for row in redoubt.rows("ps", env=lead)] == [own]
    for command in ("logs", "wait", "stop", "resume"):
        assert "operator role" in redoubt(command, other, env=lead, code=None).stderr
    assert redoubt.state_of(other) == "running"
    assert all(row["scope"].startswith(mine) for row in redoubt.rows("audit", "log", env=lead))
    redoubt("audit", "log", "--scope", theirs, env=lead, code=1)
    redoubt("audit", "export", env=lead, code=1)
    redoubt("stop", own, env=runner)
