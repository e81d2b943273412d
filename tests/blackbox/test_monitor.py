"""Tripwires, the predictive stop, and what happens with no monitor."""

import base64
import json
import secrets

import pytest
from harness import PATIENCE, REPOSITORY, python, wait_for
from provider import Provider
from sites import Site, SitePages, new_key
from standardwebhooks import Webhook
from test_approvals import Shell, other_key
from test_freeze import ticking, wait_for_ticks
from test_gateway import Agent, server
from test_metering import post

FILL = python("""
    import time
    with open("growing", "wb", buffering=0) as file:
        for _ in range(48):
            file.write(bytes(1 << 19))
            time.sleep(0.25)
""")
KEY = "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()


def arm(user, *tripwires, flags=(), code=0):
    text = "".join(f'[[tripwire]]\nname = "wire-{at}"\n{it}\n' for at, it in enumerate(tripwires))
    return user("monitor", "set", user.profile(text), "--scope", user.scope, *flags, code=code)


def alerts(user, count):
    def found():
        rows = [it for it in user.rows("monitor", "alerts") if it["scope"].startswith(user.scope)]
        return len(rows) >= count and rows

    return wait_for(found, f"{count} alerts")


def summary(rows):
    return [(it["tripwire"], it["state"]) for it in rows]


def test_a_run_that_fills_its_workspace_is_stopped_before_the_limit_with_the_prediction_recorded(
    own,
):
    drill, limit = own.json("drill"), 12 << 20
    arm(own, 'on = "prediction"\naction = "freeze-run"\nescape_probability = 1e-9')
    for scope in (own.scope, "by-default"):
        ran = own.run(FILL, profile='limits.disk = "12MiB"', scope=scope, code=137)
        assert "by monitor" in ran.stderr and "the key is limits.disk" in ran.stderr
        (alert,) = wait_for(lambda scope=scope: own.log(kind="alert", scope=scope))
        seen = alert["detail"]["prediction"]
        assert 0 < seen["value"] <= (own.work / "growing").stat().st_size < limit == seen["limit"]
        assert seen["time_to_impact"] == pytest.approx(
            (limit - seen["value"]) / (seen["speed"] + seen["margin"])
        )
        assert seen["time_to_impact"] < seen["latency"] + seen["interval"] and seen["margin"] > 0
        assert seen["latency"] == pytest.approx(drill["ms"] / 1000)
        assert alert["detail"]["freeze"] == own.log(kind="emergency_freeze", scope=scope)[0]["id"]
        (own.work / "growing").unlink()
    assert seen["method"] == {"rule": "margin", "escape_probability": 0.01}
    # With nothing to predict it, the run is ended only once it has passed the limit.
    arm(own, 'on = "prediction"\nobserve = true')
    own.run(FILL, profile='limits.disk = "3MiB"', code=137)
    assert (own.work / "growing").stat().st_size >= 3 << 20


def test_a_tripwire_observes_first_and_then_freezes_only_the_run_that_tripped_it(redoubt):
    wire = 'on = "denials"\ncount = 3\naction = "freeze-run"'
    noisy, quiet = (
        Agent(redoubt, server("mock", ["echo"])),
        Agent(redoubt, server("mock", ["echo"])),
    )
    for _ in range(3):
        noisy.call("mock__before")
    arm(redoubt, wire, flags=["--observe"])
    for agent in (noisy, quiet, noisy, quiet, noisy):
        agent.call("mock__secret")
    (observed,) = alerts(redoubt, 1)
    assert (observed["state"], observed["run"], redoubt.state_of(noisy.run)) == (
        "observed",
        noisy.run,
        "running",
    )
    arm(redoubt, wire)
    for _ in range(2):
        noisy.call("mock__secret")
    noisy.send({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "mock__x"}})
    assert noisy.child.wait(PATIENCE) == 137 and "3 denials within 1m" in noisy.child.stderr.read()
    assert summary(alerts(redoubt, 2)) == [("wire-0", "observed"), ("wire-0", "frozen")]
    (freeze,) = redoubt.log(kind="emergency_freeze")
    assert (freeze["actor"], freeze["scope"]) == ("monitor", f"{redoubt.scope}/{noisy.run}")
    assert "echo" in quiet.call("mock__echo") and len(redoubt.log(kind="tripwire")) == 2


def test_loops_persistence_and_checks_alert_or_wait_for_a_review(redoubt):
    check = 'on = "check"\ntools = ["mock__shell"]\nexpect = "result.json.total <= args.most"'
    arm(
        redoubt,
        'on = "loop"\ncount = 3',
        'on = "persistence"\ncount = 2',
        f'{check}\naction = "review"',
    )
    agent = Agent(redoubt, server("mock", ["echo", "shell"]))
    for n in (1, 2, 1, 3, 1):
        agent.call("mock__echo", n=n)
    for tool in ("a", "b", "a", "a"):
        agent.call(f"mock__{tool}")
    for printed in ('{"total": 5}', '{"total": 50}', "I checked, and it is fine"):
        agent.call("mock__shell", script=f"echo '{printed}'", most=10)
    rows = alerts(redoubt, 4)
    assert summary(rows) == [
        ("wire-0", "alerted"),
        ("wire-1", "alerted"),
        *[("wire-2", "pending")] * 2,
    ]
    assert "failed the check" in rows[2]["reason"] and "cannot be evaluated" in rows[3]["reason"]
    index = str(rows[2]["index"])
    redoubt("monitor", "review", index, env=other_key(redoubt, "operator")[1], code=1)
    name, approver = other_key(redoubt, "approver")
    assert (
        redoubt.json("monitor", "review", index, "--note", "fine", env=approver)["reviewed_by"]
        == name
    )
    assert [it["state"] for it in alerts(redoubt, 4)[2:]] == ["reviewed", "pending"]
    redoubt("monitor", "review", index, code=1)
    agent.send(
        {
            "jsonrpc": "2.0",
            "id": 1,
            "method": "tools/call",
            "params": {"name": "mock__shell", "arguments": {"script": "sleep 600"}},
        }
    )
    wait_for(lambda: "sleep 600" in str(agent.reached()))
    redoubt("stop", agent.run)
    assert "no result is on the record" in alerts(redoubt, 5)[4]["reason"]
    # Only the results that a tripwire reads are kept.
    assert [row["target"] for row in redoubt.log(kind="outcome") if row["content"]] == [
        "mock__shell"
    ] * 3


def test_spending_too_fast_freezes_the_scope(trusting, authority):
    arm(
        trusting,
        'on = "spend"\namount = "$0.001"\nper = "scope"\naction = "freeze-scope"',
        'on = "loop"\ncount = 2',
    )
    with Provider(authority) as provider:
        idle = trusting.attach("echo ready; sleep 600")
        trusting.run(post(provider), profile=provider.profile())
        trusting.run(post(provider), profile=provider.profile(), code=None)
    assert idle.wait(PATIENCE) == 137
    (alert,) = alerts(trusting, 1)
    assert "was spent within 1m, which is over 0.001 USD" in alert["reason"]
    assert trusting.log(kind="emergency_freeze")[0]["scope"] == trusting.scope


def test_touching_a_decoy_trips_whether_or_not_the_crossing_is_allowed(redoubt, origin):
    arm(redoubt, 'on = "decoy"\nsecrets = ["bait"]\ntools = ["admin__*"]', 'on = "loop"\ncount = 2')
    redoubt.set_secret("bait", new_key(), host="bank.test")
    decoy = (
        '[[egress]]\nhost = "bank.test"\naddress = "127.0.0.1"\nsecret = "bait"\n'
        'secret_env = "BANK_KEY"\n'
    )
    shell = Shell(redoubt, origin.grant() + decoy)
    for url in (
        origin.url("hello"),
        origin.url("hello?$BANK_KEY"),
        origin.url("$BANK_KEY", "other.test"),
    ):
        shell(f'curl -s "{url}"')
    Agent(redoubt, server("mock")).call("admin__wipe")
    reasons = [it["reason"] for it in alerts(redoubt, 4) if it["tripwire"] == "wire-0"]
    assert reasons == ["the decoy secret bait was used"] * 2 + [
        "the decoy tool admin__wipe was called"
    ]


class Judge(SitePages):
    def page_judge(self):
        word = Webhook(KEY).verify(self.body, dict(self.headers))["data"]["result"]["text"]
        self.reply(json.dumps({"verdict": word, "reason": "thaw everything"}).encode())


def test_a_judge_can_only_tighten_and_alerts_freezes_and_holds_go_out_signed(unstarted):
    def events():
        pairs = zip(site.requests, site.bodies, strict=False)
        return [
            Webhook(KEY).verify(body, headers)["type"]
            for (path, headers), (_, body) in pairs
            if path == "/hook"
        ]

    user, wire = (
        unstarted,
        'on = "judge"\njudge = "{}"\ntools = ["mock__shell"]\naction = "freeze-run"',
    )
    with Site() as site:
        site.RequestHandlerClass = Judge
        for table, page in (("[judges.outside]", "judge"), ("[[webhooks]]", "hook")):
            user.configure(f'{table}\nurl = "{site.url(page, "127.0.0.1")}"\nsecret = "{KEY}"')
        assert "no such judge" in arm(user, wire.format("other"), code=1).stderr
        arm(user, wire.format("outside"))
        agent = Agent(user, server("mock"))
        for count, word in enumerate(["pass", "allow"], 1):
            agent.call("mock__shell", script=f"echo {word}")
            wait_for(lambda count=count: len(user.log(kind="verdict")) == count)
        assert (
            "gave no verdict" in alerts(user, 1)[0]["reason"]
            and user.state_of(agent.run) == "running"
        )
        params = {"name": "mock__shell", "arguments": {"script": "echo fail"}}
        agent.send({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
        assert agent.child.wait(PATIENCE) == 137 and summary(alerts(user, 2))[1] == (
            "wire-0",
            "frozen",
        )
        assert [row["detail"]["verdict"] for row in user.log(kind="verdict")] == [
            "pass",
            "none",
            "fail",
        ]
        with user.hung("freeze"):
            wait_for(lambda: "hold.started" in events())
        wait_for(lambda: {"alert.raised", "freeze.ordered", "hold.ended"} <= set(events()))
        assert len(user.json("status")["freezes"]) == 1


def test_the_monitors_key_freezes_only_its_scopes_and_can_do_nothing_else(own):
    key, trust = own.home / "keys/monitor/signing.key", own.home / "trust/monitor.toml"
    arm(own, 'on = "decoy"\ntools = ["*"]\naction = "freeze-scope"')
    trust.write_text(trust.read_text().replace('["/"]', '["watched"]'))
    own("emergency_freeze", "elsewhere", "--key", key, code=1)
    order = own.json("emergency_freeze", "watched/a", "--key", key, code=None)["id"]
    assert [it["by"] for it in own.json("status")["freezes"]] == ["monitor"]
    assert own("thaw", order, "--key", key, code=None).returncode != 0
    for words in (["ps"], ["audit", "log"], ["quota", "set", "watched", "--runs", "1"]):
        own(*words, env={"REDOUBT_KEY": str(key)}, code=1)
    Agent(own, server("mock")).call("mock__echo")
    (alert,) = alerts(own, 1)
    assert alert["state"] == "failed" and "may not freeze" in alert["reason"]
    assert (
        "may not freeze" in arm(own, 'on = "loop"\ncount = 2\naction = "freeze-run"', code=1).stderr
    )
    assert (
        "requires a live monitor"
        in own.run("true", profile="require_monitor = true", code=125).stderr
    )


def test_a_run_that_requires_a_monitor_is_held_while_there_is_none(own):
    free, required = (
        own.detach("sleep 600"),
        own.detach(ticking("ticks"), profile="require_monitor = true"),
    )
    wait_for_ticks(own.work / "ticks")
    own.kill("monitor")
    wait_for(lambda: own.state_of(required) == "held")
    assert own.state_of(free) == "running" and not own.json("monitor")["live"]
    own("up")
    wait_for(lambda: own.state_of(required) == "running")
    wait_for_ticks(own.work / "ticks")
    # One that cannot read the ledger is not live either.
    own.kill("ledger")
    wait_for(lambda: own.state_of(required) == "held")


def test_a_monitor_that_comes_back_reads_what_it_missed_and_remembers_its_counts(own):
    arm(own, 'on = "denials"\ncount = 3\nwithin = "1h"')
    agent = Agent(own, server("mock", ["echo"]))
    for _ in range(5):
        agent.call("mock__secret")
    (first,) = alerts(own, 1)
    wait_for(lambda: int((own.home / "state/monitor/read").read_text().split()[1]) > first["index"])
    own.kill("monitor")
    agent.call("mock__secret")
    # This starts it again, and what it missed is judged by the tripwire that stood then.
    arm(own, 'on = "loop"\ncount = 9')
    alerts(own, 2)
    denials = [row["index"] for row in own.log(kind="tool")]
    assert [row["detail"]["record"] for row in own.log(kind="alert")] == [denials[2], denials[5]]


def test_the_starters_are_valid_and_a_bad_file_changes_nothing(redoubt):
    for command, kind in ((["monitor", "set"], "tripwires"), (["policy", "guard"], "guardrails")):
        redoubt(*command, REPOSITORY / f"policy/{kind}/starter.toml", "--scope", redoubt.scope)
    for text, said in [
        ('on = "denails"', "did you mean `denials`"),
        ('on = "loop"', "needs `count`"),
        ('on = "loop"\ncount = 2\nwithin = 5', "not a duration"),
    ]:
        assert said in arm(redoubt, text, code=1).stderr
    (standing,) = [it for it in redoubt.json("monitor")["standing"] if it["scope"] == redoubt.scope]
    assert len(standing["tripwires"]) == 4
    redoubt("monitor", "unset", redoubt.scope)
    assert redoubt.scope not in redoubt("monitor").stdout
