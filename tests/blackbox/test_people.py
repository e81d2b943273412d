"""People and keys, two-person thaws, and runners on other hosts."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from cluster import Cluster
from harness import PATIENCE, free_port, marker, processes, wait_for
from test_gateway import Agent, server


def enrol(cluster, name, roles=None, scope="/", emergency=False, code=0):
    person, first = cluster.person(name), cluster.user
    keys = person.json("enrol", "--name", name, input=first("people", "invite").stdout)
    assert not keys["enrolled"]
    if roles:
        first("people", "add", name, keys["public_key"], "--role", roles, "--scope", scope)
    person.add_emergency = [
        "people",
        "add",
        name,
        keys["emergency_public_key"],
        "--role=emergency",
        "--scope",
        scope,
    ]
    if emergency:
        first(*person.add_emergency, code=code)
    return person


def changes(user):
    rows = user.log(kind="key", scope="/", decision="allow")
    return [(row["actor"], row["detail"]["change"]) for row in rows]


def test_the_first_invitation_enrols_one_person_and_no_service_holds_their_keys(cluster):
    invitation, late = cluster.admin("setup", "--invite"), cluster.person("late")
    assert "enrolled already" in late("enrol", input=invitation, code=1).stderr
    late("ps", code=1)
    assert cluster.user.json("enrol", input=invitation)["enrolled"]
    own = [path.read_bytes() for path in (cluster.user.home / "keys/user").iterdir()]
    held = [path.read_bytes() for path in cluster.homes.rglob("*") if path.is_file()]
    assert len(own) == 2 and not any(key in file for key in own for file in held)
    assert {path.name for path in (cluster.homes / "egress/keys").iterdir()} == {"egress"}
    for command in ("up", "down"):
        assert "started and stopped elsewhere" in cluster.user(command, code=1).stderr


def test_keys_are_added_listed_rotated_and_revoked_on_the_record(cluster):
    first = cluster.user
    team = enrol(cluster, "team", "operator,owner,auditor", "acme/pay", emergency=True)
    team.run(["true"], scope="acme/pay/bot")
    team.run(["true"], scope="acme/other", code=125)
    assert team.json("status")["stop"]["can_freeze"] == ["acme/pay"]
    stranger = team.new_key("stranger")
    public = subprocess.check_output(["openssl", "pkey", "-in", stranger, "-pubout"], text=True)
    (team.work / "key.pub").write_text(public)
    add = ["people", "add", "friend", "key.pub"]
    assert "over acme" in team(*add, "--role=auditor", "--scope=acme", code=1).stderr
    owner_key = ["--key", team.home / "keys/user/user.key"]
    team(*add, "--role=emergency", "--scope=acme/pay", *owner_key, code=1)
    in_scope = ["key.pub", "--role=auditor", "--scope=acme/pay"]
    assert "such a key already" in team(*add[:2], "first", *in_scope, code=1).stderr
    enrol(cluster, "leaver", "operator", "acme")
    first("people", "revoke", "leaver")
    assert "beyond your scopes" in team(*add[:2], "leaver", *in_scope, code=1).stderr
    team("people", "revoke", "first", code=1)

    old = shutil.copy(team.home / "keys/user/user.key", team.user_home / "old.key")
    team("people", "rotate")
    team("people", "rotate", "--emergency")
    assert "revoked" in team("audit", "log", env={"REDOUBT_KEY": str(old)}, code=1).stderr
    assert team.log(scope="acme/pay", kind="run")[0]["actor"] == "team"
    order = team.freeze("acme/pay", code=4)["id"]

    # A revocation waits for neither the ledger nor Postgres.
    cluster.kill("postgres")
    assert len(first.json("people", "revoke", "team")["revoked"]) == 2
    team("ps", code=1)
    cluster.restart()
    assert "revoked" in team("audit", "log", code=1).stderr
    assert "revoked" in team("freeze", "acme/pay/bot", code=1).stderr
    assert [row["id"] for row in first.json("status")["freezes"]] == [order]
    listed = [row["revoked"] for row in first.rows("people", "list") if row["name"] == "team"]
    assert listed == [True] * 4
    wait_for(lambda: len(changes(first)) == 8)
    assert changes(first) == [
        ("founder", "add"),
        ("first", "add"),
        ("first", "add"),
        ("first", "add"),
        ("first", "revoke"),
        ("team", "rotate"),
        ("team", "rotate"),
        ("first", "revoke"),
    ]
    assert "the last emergency key" in first("people", "revoke", "first", code=1).stderr


def test_p6_the_launchers_keys_are_masked_where_the_runner_has_another_home(cluster):
    user = cluster.user
    (user.home.parent / "beside").write_text("seen\n")
    script = f"cat {user.home.parent}/beside {user.home}/keys/user/emergency.key"
    assert user.run(script, "--read", user.home.parent, code=1).stdout == "seen\n"


def test_p2_no_key_is_added_off_the_record(cluster):
    late = enrol(cluster, "late")
    cluster.kill("ledger")
    assert "in the ledger first" in cluster.user(*late.add_emergency, code=1).stderr
    late("freeze", "anything", code=1)
    cluster.heal()
    cluster.user(*late.add_emergency)
    late.freeze("anything", code=4)


def test_a_service_that_lost_its_state_learns_every_key_again(cluster):
    team = enrol(cluster, "team", "operator,owner", emergency=True)
    team("people", "rotate", "--emergency")
    team("thaw", team.freeze(code=4)["id"])
    cluster.kill("release", "runner", "freeze")
    for part in ("release", "runner", "freeze"):
        shutil.rmtree(cluster.homes / part / "state")
    cluster.heal()
    wait_for(lambda: team.run(["true"], code=None).returncode == 0)


def test_two_people_can_be_required_to_thaw_and_one_always_freezes(folder, dns):
    with Cluster(folder, dns, settings="thaw_keys = 2") as cluster:
        assert "Fewer than two people" in cluster.user("status").stdout
        first, second = cluster.user, enrol(cluster, "second", "auditor", emergency=True)
        assert first.json("status")["stop"]["warnings"] == []
        assert first.log(kind="key", scope="/", target="thaw_keys")[0]["detail"]["to"] == "2"
        order = first.freeze(code=4)["id"]
        assert first.json("thaw", order, code=3)["thawed"] is None
        # Neither a new key of their own nor a friend's makes one person two.
        first("people", "rotate", "--emergency")
        first("thaw", order, code=3)
        friend = enrol(cluster, "friend", emergency=True, code=3)
        friend("thaw", order, code=1)
        first.run(["true"], code=125)

        assert second.json("thaw", order)["thawed"] == order
        first.run(["true"])
        (thaw,) = first.log(kind="thaw", decision="allow")
        assert (thaw["actor"], thaw["approved_by"]) == ("second", "first")
        assert len(first.log(kind="thaw", decision="pending")) == 2
        second(*friend.add_emergency)
        friend.freeze("anything", code=4)
        assert first.json("drill", "--runs=1")["passed"]


def test_a_runner_joins_with_one_command_and_is_frozen_and_retired_like_any(cluster):
    user, host = cluster.user, cluster.person("other-host")
    join = ["runners", "join", "--address", f"127.0.0.1:{free_port()}"]
    assert "runners invite" in host(*join, input="", code=1).stderr
    serving = host.start(*join, stderr=subprocess.DEVNULL)
    serving.stdin.write(user("runners", "invite").stdout)
    serving.stdin.close()

    def joined():
        return [
            it for it in user.rows("runners", "list") if it["address"] == join[-1] and it["leased"]
        ]

    (runner,), sleeper = [it["id"] for it in wait_for(joined)], marker()
    assert user.log(kind="certificate", scope="/")[0]["target"] == runner
    there, here = (
        user.detach(["sleep", sleeper], "--runner", runner),
        user.detach(["sleep", sleeper]),
    )
    assert {row["run"] for row in user.rows("ps") if row["runner"] == runner} == {there}
    assert "hello" in Agent(user, server("mock"), "--runner", runner).call(
        "mock__echo", word="hello"
    )
    assert user.freeze(there)["run_ids"] == [there]
    assert user.json("stop", here)["cause"] == "stopped" and not processes(sleeper)
    assert user.json("drill", "--runs=1")["runs"] == 2

    serving.kill()
    serving.wait()
    (missing,) = user.freeze("gone", code=3)["unconfirmed"]
    assert missing["id"] == runner and f"runners retire {runner}" in missing["next"]
    # Another that takes its address does not answer for it.
    heir = cluster.person("heir").start(*join, stderr=subprocess.DEVNULL)
    heir.stdin.write(user("runners", "invite").stdout)
    heir.stdin.close()
    wait_for(lambda: [it for it in joined() if it["id"] != runner])
    assert "answers at its address" in user.freeze("gone", code=3)["unconfirmed"][0]["error"]
    user("runners", "retire", runner)
    user.freeze("gone", code=4)
    again = host.start(*join[:-1], f"127.0.0.1:{free_port()}", stdin=subprocess.DEVNULL)
    assert any("is retired" in line for line in again.stderr)
    assert runner not in [it["id"] for it in user.rows("runners", "list")]


def test_tokens_and_certificates_renew_through_a_run_of_many_weeks(folder, dns, origin):
    """Everything but Postgres reads a clock that this test moves on."""
    clock, (library,) = folder / "clock", Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
    clock.write_text("+0")
    cluster = Cluster(folder, dns)
    cluster.variables = {
        "LD_PRELOAD": str(library),
        "FAKETIME_TIMESTAMP_FILE": str(clock),
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
    }

    def move_to(days):
        (folder / "next").write_text(f"+{days}d")
        os.replace(folder / "next", clock)

    def renewals(kind):
        return [row for row in user.log(kind=kind, scope="/") if row["rule"] == "renewal"]

    with cluster:
        user = cluster.user
        user.env |= cluster.variables
        script = f"echo ready; while read go; do curl -s {origin.url('hello')}; done"
        child = user.attach(script, profile=origin.grant())

        def fetch():
            print(file=child.stdin, flush=True)
            return child.stdout.readline()

        for step in range(1, 5):
            move_to(11 * step)
            wait_for(
                lambda n=step: len(renewals("certificate")) >= 5 * n and len(renewals("token")) >= n
            )
            wait_for(lambda: fetch() == "hello\n")
        # New connections, long after the first certificates have ended.
        cluster.kill("egress", "ledger", "freeze")
        cluster.heal()
        assert fetch() == "hello\n"

        # Without renewal they do end: first the token, and then the certificates.
        cluster.kill("release")
        move_to(46)
        assert "token has expired" in fetch()
        move_to(80)
        assert "expired" in user("ps", code=1).stderr
        # The stop depends on none of them.
        assert user("freeze", user.scope, code=None).returncode == 3
        assert child.wait(PATIENCE) == 137


@pytest.mark.parametrize("mangle", [lambda it: it[:200], lambda it: "", lambda it: "hello"])
def test_a_bad_invitation_changes_nothing(redoubt, folder, mangle):
    home = folder / "new"
    said = redoubt(
        "enrol",
        input=mangle(redoubt("people", "invite").stdout),
        env={"REDOUBT_HOME": str(home)},
        code=1,
    )
    assert "invitation" in said.stderr and not home.exists()
    assert "already" in redoubt("enrol", input=redoubt("people", "invite").stdout, code=1).stderr
