"""The stop, seen from outside: files that stop growing, and servers whose streams are cut."""

import os
import re
import signal
import time

import pytest
from harness import PATIENCE, marker, processes, require_root, suspend, wait_for
from mocks import Origin, Relay, Sink
from test_egress import client
from test_gateway import Agent, server

STEPS = [
    "releases_read_only",
    "router_safe_mode",
    "tokens_revoked",
    "candidates_paused",
    "tasks_stopped",
    "audit_appended",
]


def ticking(name):
    return f"while :; do echo >> {name}; sleep .01; done"


def ticks(path):
    return path.stat().st_size if path.exists() else 0


def wait_for_ticks(path, more=20):
    start = ticks(path)
    wait_for(lambda: ticks(path) >= start + more, f"{path.name} to grow")


def unconfirmed(report):
    return sorted(row["name"] for row in report["unconfirmed"])


def test_p3_a_freeze_stops_its_whole_scope_and_nothing_beside_it(redoubt, origin):
    sleeper, scope = marker(), f"{redoubt.scope}/pay"
    stream = f"setsid sleep {sleeper} & curl -sN {origin.url('forever')}"
    inside = redoubt.attach(stream, profile=origin.grant(), scope=f"{scope}/bot")
    with Origin() as other:
        beside = redoubt.attach(
            f"curl -sN {other.url('forever')}", profile=other.grant(), scope=f"{scope}ments"
        )
        report = redoubt.freeze(scope, "--reason", "a test")
        assert not processes(sleeper)
        assert (report["scope"], report["runs"], report["unconfirmed"]) == (scope, 1, [])
        assert [(step["name"], step["confirmed"]) for step in report["steps"]] == [
            (name, True) for name in STEPS
        ]
        assert inside.wait(PATIENCE) == 137 and "a test" in inside.stderr.read()
        assert origin.cut.wait(PATIENCE)
        assert [beside.stdout.readline() for _ in range(30)] == ["tick\n"] * 30
        assert not other.cut.is_set()
    (record,) = wait_for(lambda: redoubt.log(kind="emergency_freeze"))
    assert (record["id"], record["detail"]["reason"]) == (report["id"], "a test")


def test_p5_a_freeze_latches_through_restarts_and_a_thaw_restarts_nothing(own):
    run = own.detach(["sleep", "600"])
    first, second = own.freeze()["id"], own.freeze("--all", code=4)["id"]
    own.kill("freeze", "release", "runner", "ledger")
    own("down")
    assert {row["id"] for row in own.json("status")["freezes"]} == {first, second}
    assert "frozen by" in own.run(["true"], code=125).stderr
    assert own.log(kind="run")[-1]["rule"] == "freeze"
    assert [row["id"] for row in own.json("thaw", first)["still_frozen_by"]] == [second]
    own.run(["true"], code=125)
    assert own.json("thaw", second)["still_frozen_by"] == []
    own.run(["true"])
    assert own.rows("ps") == [] and own("resume", run, code=1)
    assert [row["target"] for row in own.log(kind="thaw", scope="/")] == [first, second]
    assert len(own.log(kind="emergency_freeze", scope="/")) == 2
    own("down")
    own.run(["true"])
    own("thaw", first, code=1)


def test_p5_a_low_risk_run_is_paused_until_it_is_thawed_and_resumed(redoubt):
    require_root()
    paused, clock = redoubt.work / "paused", redoubt.work / "clock"
    run = redoubt.detach(ticking("paused"), profile='risk = "low"')
    redoubt.detach(ticking("clock"), scope=f"{redoubt.scope}-clock")
    wait_for_ticks(paused)
    freeze = redoubt.freeze(run)
    assert freeze["scope"] == f"{redoubt.scope}/{run}"
    at_freeze = ticks(paused)
    assert "frozen by" in redoubt("resume", run, code=1).stderr
    redoubt("thaw", freeze["id"])
    # Longer than init would wait for a beat, if it counted time.
    wait_for_ticks(clock, 600)
    assert (ticks(paused), redoubt.state_of(run)) == (at_freeze, "paused")
    redoubt("resume", "--scope", redoubt.scope)
    wait_for_ticks(paused)
    assert [row["decision"] for row in redoubt.log(kind="resume")] == ["deny", "allow"]


def test_p3_a_paused_runs_buffered_bytes_are_never_forwarded(redoubt):
    require_root()
    with Sink() as sink:
        flood = client(f"""
            connection = tunnel("origin.test:{sink.port}")
            print("sending")
            try:
                for _ in range(100_000):
                    connection.sendall(b"x" * 65536)
            except ConnectionError:
                print("cut")
        """)
        child = redoubt.attach(flood, profile=f'risk = "low"\n{sink.grant()}')
        wait_for(lambda: sink.received > 1 << 20)
        freeze = redoubt.freeze()
        assert sink.closed.wait(PATIENCE)
        outcome = redoubt.outcome_of(redoubt.log(kind="egress")[0])
        assert (
            outcome["result"] in ("frozen", "cancelled") and sink.received <= outcome["bytes_sent"]
        )
        at_freeze = sink.received
        redoubt("thaw", freeze["id"])
        redoubt("resume", *freeze["run_ids"])
        assert child.communicate(timeout=PATIENCE)[0] == "cut\n" and sink.received == at_freeze


def test_the_launcher_of_a_paused_run_can_still_end_it(redoubt):
    require_root()
    child = redoubt.attach("trap '' TERM; echo ready; sleep 600", profile='risk = "low"')
    redoubt.freeze()
    child.terminate()
    assert child.wait(PATIENCE) == 137 and redoubt.rows("ps") == []


def test_a_resumed_run_has_both_doors_and_its_tools_again(redoubt, origin):
    require_root()
    online = server("mock", extra=origin.grant(table="tool_servers.mock.egress"))
    agent = Agent(redoubt, f'risk = "low"\n{online}')
    agent.call("mock__echo")
    redoubt("thaw", redoubt.freeze()["id"])
    redoubt("resume", agent.run)
    assert agent.call("mock__shell", script=f"curl -s {origin.url('hello')}") == "hello"


def test_p3_a_freeze_ends_a_tool_call_in_flight(redoubt):
    agent, sleeper = Agent(redoubt, server("mock")), marker()
    params = {"name": "mock__shell", "arguments": {"script": f"sleep {sleeper}"}}
    agent.send({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    wait_for(lambda: processes(sleeper))
    redoubt.freeze()
    assert not processes(sleeper)
    assert redoubt.outcome_of(redoubt.log(kind="tool")[0])["result"] != "completed"


def test_p4_a_lapsed_lease_holds_everything_and_its_return_lets_it_go_on(own, origin):
    script = f"curl -sN {origin.url('withheld')} & {ticking('ticks')}"
    child = own.attach(script, profile=origin.grant())
    (run,) = [row["run"] for row in own.rows("ps")]
    with own.hung("freeze"):
        wait_for(lambda: own.state_of(run) == "held")
        # A launch waits out its patience for a lease, and the held run must not move meanwhile.
        at_hold = ticks(own.work / "ticks")
        origin.confirmed.set()
        assert "freeze service is away" in own.run(["true"], code=125).stderr
        assert ticks(own.work / "ticks") <= at_hold + 1
        assert own.services()["egress"]["state"] == "waiting"
    assert child.stdout.readline() == "two\n"
    wait_for_ticks(own.work / "ticks")
    assert own.json("status")["freezes"] == []


def test_p4_a_door_with_no_lease_stalls_a_run_that_is_still_running(own, origin):
    with Relay(own.home / "run/freeze.sock") as relay:
        settings = (own.home / "config.toml").read_text()
        own.kill("egress")
        own.configure(f'addresses.freeze = "127.0.0.1:{relay.port}"')
        own("up")
        (own.home / "config.toml").write_text(settings)
        script = f"echo ready; read go; curl -s {origin.url('hello')} & {ticking('ticks')}"
        child = own.attach(script, profile=origin.grant())
        relay.flowing.clear()
        wait_for(lambda: own.services()["egress"]["state"] == "waiting")
        print(file=child.stdin, flush=True)
        wait_for_ticks(own.work / "ticks", 100)
        assert origin.requests == []
        relay.flowing.set()
        assert child.stdout.readline() == "hello\n"
        own("down")


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "hung"])
def test_without_freeze_the_order_goes_direct_and_the_cli_says_so(own, origin, how):
    child = own.attach(f"curl -sN {origin.url('forever')}", profile=origin.grant())
    pid = own.pid("freeze")
    os.kill(pid, how)
    report = own.freeze(code=3)
    assert report["runs"] == 1 and unconfirmed(report) == ["freeze"]
    assert [step["confirmed"] for step in report["steps"]] == [True] * 5 + [False]
    assert child.wait(PATIENCE) == 137 and origin.cut.wait(PATIENCE)
    assert [row["id"] for row in own.json("status")["freezes"]] == [report["id"]]
    if how == signal.SIGSTOP:
        own.kill("freeze")
    # With the CLI's copy gone, only the enforcers' journals have the order.
    own.kill("runner", "egress", "gateway", "release")
    (own.home / "state/cli/orders" / report["id"]).unlink()
    own("up")
    own.run(["true"], code=125)
    assert [row["id"] for row in wait_for(lambda: own.log(kind="emergency_freeze"))] == [
        report["id"]
    ]


def test_with_everything_down_the_order_is_kept_and_goes_first(own):
    own("down")
    said = own("emergency_freeze", own.scope, code=1).stderr
    (order,) = own.json("status")["kept_orders"]
    assert order in said
    said = own.run("touch ran", code=125).stderr
    assert f"the kept freeze {order} is now stored" in said and f"frozen by {order}" in said
    assert own.json("status")["kept_orders"] == [] and not (own.work / "ran").exists()


def test_a_freeze_that_another_command_is_still_sending_is_not_called_kept(own):
    with own.hung("runner"):
        freezing = own.start("emergency_freeze", own.scope)
        wait_for(lambda: list(own.home.glob("state/cli/orders/order-*")), "the order's file")
        # So that it is still on its way, however slow the other command is.
        suspend(freezing.pid)
    assert "kept" not in own("quota", "set", "elsewhere", "--requests", "1").stderr
    freezing.send_signal(signal.SIGCONT)
    assert len(own.json("status")["freezes"]) == 1


def test_a_silent_door_counts_as_stopped_after_its_lease_and_a_silent_runner_never(own):
    with Sink() as sink:
        script = client(f"""
            import time
            connection = tunnel("origin.test:{sink.port}")
            print("open")
            input()
            connection.sendall(b"late")
            print("sent")
            time.sleep(600)
        """)
        child = own.attach(script, profile=sink.grant())
        with own.hung("egress"):
            print(file=child.stdin, flush=True)
            assert child.stdout.readline() == "sent\n"
            replies = {row["name"]: row["reply"] for row in own.freeze()["enforcers"]}
            assert (replies["egress"], replies["runner"]) == ("lapsed", "confirmed")
        assert sink.closed.wait(PATIENCE) and sink.received == 0

    with Origin() as origin:
        own.attach(f"curl -sN {origin.url('forever')}", profile=origin.grant(), scope="other")
        (run,) = [row["run"] for row in own.rows("ps")]
        with own.hung("runner"):
            report = own.freeze(run, code=3)
            assert origin.cut.wait(PATIENCE)
    assert unconfirmed(report) == ["runner"] and "within 5s" in report["unconfirmed"][0]["bound"]
    assert [step["name"] for step in report["steps"] if not step["confirmed"]] == [
        "tokens_revoked",
        "candidates_paused",
        "tasks_stopped",
    ]


def test_a_shortened_lease_does_not_shorten_one_that_is_out(unstarted):
    settings = (unstarted.home / "config.toml").read_text()
    unstarted.configure('lease = "15s"')
    unstarted.detach(["sleep", "600"])
    (unstarted.home / "config.toml").write_text(settings)
    with unstarted.hung("egress"):
        before = time.monotonic()
        unstarted.replace("freeze")
        replies = {it["name"]: it["reply"] for it in unstarted.freeze()["enforcers"]}
        # It counts as stopped only once the lease that it holds has run out.
        assert replies["egress"] == "lapsed" and time.monotonic() - before >= 15
    unstarted("down")


def test_a_mistyped_scope_is_called_out_with_freeze_down_too(own):
    own.detach(["sleep", "600"], scope="acme/payments")
    own.kill("freeze")
    said = own("emergency_freeze", "acme/paymnets", code=3).stdout
    assert "NOTHING WAS STOPPED" in said and "emergency_freeze acme/payments\n" in said


def test_p5_a_freeze_that_only_enforcers_hold_outlasts_its_key_and_can_be_thawed(own):
    trust = own.home / "trust/emergency.toml"
    before, key = trust.read_text(), own.new_key("leaver", scopes=["/"])
    own.kill("freeze")
    freeze = own.freeze(own.scope, "--key", key, code=3)["id"]
    trust.write_text(before)
    own.run(["true"], code=125)
    (record,) = wait_for(lambda: own.log(kind="emergency_freeze", decision="allow"))
    assert record["id"] == freeze and "vouched for by" in record["actor"]
    own("thaw", freeze)
    assert own.outcome_of(own.log(kind="thaw")[0])["result"] == "completed"
    own.run(["true"])


def test_p2_a_thaw_needs_the_ledger_and_a_freeze_does_not(own):
    own.detach(["sleep", "600"])
    own.kill("ledger", "postgres")
    assert len(own.rows("ps")) == 1 and len(own.rows("scopes")) == 3
    freeze = own.freeze()["id"]
    assert "must be in the ledger first" in own("thaw", freeze, code=1).stderr
    own.run(["true"], code=125)
    own("thaw", freeze)
    own.run(["true"])


def test_a_key_without_the_role_or_the_scope_is_refused_and_recorded(redoubt):
    team, other = f"{redoubt.scope}/team", f"{redoubt.scope}/other"
    run = redoubt.detach(["sleep", "600"], scope=other)
    narrow = redoubt.new_key("team-key", scopes=[team])
    owner = redoubt.new_key("owner-key", ["owner", "operator"], ["/"])
    for key in (narrow, owner, redoubt.new_key("stranger")):
        said = redoubt("emergency_freeze", other, "--key", key, code=1).stderr
        assert "nothing is frozen" in said and "emergency role" in said
    assert redoubt.state_of(run) == "running" and redoubt.json("status")["kept_orders"] == []
    actors = [row["actor"] for row in redoubt.log(kind="emergency_freeze", decision="deny")]
    assert actors[:2] == ["team-key", "owner-key"] and actors[2].startswith("key ")

    own_freeze, wide = redoubt.freeze(team, "--key", narrow, code=4)["id"], redoubt.freeze()["id"]
    redoubt("thaw", wide, "--key", narrow, code=1)
    assert redoubt.log(kind="thaw", decision="deny")[0]["actor"] == "team-key"
    redoubt("thaw", own_freeze, "--key", narrow)
    redoubt.run(["true"], scope=team, code=125)


def test_p5_removing_a_key_thaws_nothing_and_broken_files_do_not_disarm_the_stop(own):
    trust = own.home / "trust/emergency.toml"
    before = trust.read_text()
    key = own.new_key("leaver", scopes=["/"])
    own.freeze("left", "--key", key, code=4)
    trust.write_text(trust.read_text() + "revoked = true\n")
    assert "revoked" in own("emergency_freeze", "more", "--key", key, code=1).stderr
    trust.write_text(before)
    own("down")
    (own.home / "state/release/orders.journal").unlink()
    own.run(["true"], scope="left", code=125)

    own.detach(["sleep", "600"])
    standing = own.freeze("elsewhere", code=4)["id"]
    config = own.home / "config.toml"
    files = {path: path.read_text() for path in (trust, trust.with_name("people.toml"), config)}
    for path in files:
        path.write_text("not [ toml")
    own("ps", code=1)
    assert own.freeze()["runs"] == 1
    assert "config.toml is wrong" in own("thaw", standing, code=1).stderr
    config.write_text(files[config])
    own("ps", code=1)
    assert "emergency.toml is wrong" in own("thaw", standing, code=1).stderr
    for path, text in files.items():
        path.write_text(text)


def test_a_slip_of_the_hand_never_looks_like_a_stop(redoubt):
    scope = f"{redoubt.scope}/payments"
    run = redoubt.detach(["sleep", "600"], scope=scope)
    offer = redoubt("freeze", code=1).stdout
    assert offer.startswith("Deployment ") and re.search(
        f"emergency_freeze {scope} +# 1 run", offer
    )
    assert "empty" in redoubt("emergency-freeze", "", code=1).stderr
    assert redoubt.freeze(scope, "--dry-run")["run_ids"] == [run]
    assert not redoubt.log(kind="emergency_freeze")
    missed = redoubt.freeze(f"{redoubt.scope}/paymnets", code=4)
    assert missed["near"][0] == scope and redoubt.state_of(run) == "running"
    tree = {row["scope"]: row for row in redoubt.rows("scopes")}
    assert tree[missed["scope"]]["frozen"] and not tree[scope]["frozen"]
    assert [row["run"] for row in tree[scope]["runs"]] == [run]


def test_no_launch_slips_past_a_freeze_that_it_races(redoubt):
    for attempt in range(10):
        scope, sleeper = f"{redoubt.scope}/{attempt}", marker()
        launches = [
            redoubt.start(*redoubt.run_words(["sleep", sleeper], scope=scope)) for _ in range(4)
        ]
        wait_for(
            lambda scope=scope: any(row["scope"].startswith(scope) for row in redoubt.rows("ps"))
        )
        redoubt.freeze(scope)
        assert {child.wait(PATIENCE) for child in launches} <= {125, 137}
        assert not processes(sleeper)
