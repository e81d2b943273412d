"""What takes away from a profile: labels on data, guardrails and withdrawals, and who may sign."""

import json
import secrets

from harness import PATIENCE, wait_for
from mocks import Origin
from test_approvals import AT_ONCE, Shell, other_key
from test_gateway import Agent, server
from test_transports import remote, remote_server


def test_data_goes_below_its_class_or_outside_its_jurisdiction_only_with_an_approval(
    redoubt, origin
):
    places = {
        "cleared.test": ('classification = "confidential"\njurisdiction = "eu"', "hello"),
        "lower.test": (
            'classification = "internal"\njurisdiction = "EU"',
            "cleared only for internal",
        ),
        "abroad.test": ('classification = "confidential"\njurisdiction = "US"', "US is outside"),
        "unlabelled.test": ("", "cleared only for public; its jurisdiction is not stated"),
    }
    grants = "".join(f"{origin.grant(host)}{labels}\n" for host, (labels, _) in places.items())
    shell = Shell(
        redoubt,
        f'{AT_ONCE}filesystem.labels."." = '
        f'{{ classification = "confidential", jurisdiction = "EU" }}\n{grants}',
    )
    for host, (_, answer) in places.items():
        assert answer in shell(f"curl -s {origin.url('hello', host)}")
    assert len(origin.requests) == 1
    redoubt("approvals", "approve", redoubt.approvals()[1]["id"])
    assert shell(f"curl -s {origin.url('hello', 'abroad.test')}") == "hello"
    (admitted,) = redoubt.log(kind="run")
    assert (admitted["detail"]["class"], admitted["detail"]["jurisdictions"]) == (
        "confidential",
        ["EU"],
    )
    assert (
        Shell(redoubt, origin.grant("unlabelled.test"))(
            f"curl -s {origin.url('hello', 'unlabelled.test')}"
        )
        == "hello"
    )


def test_a_tools_class_binds_the_run_from_its_start_and_its_servers_too(
    trusting, origin, authority
):
    with remote_server(authority) as (port, _):
        url, here = f"https://tools.test:{port}/mcp", 'address = "127.0.0.1"'
        profile = (
            AT_ONCE
            + server("vault", terms='classification = "restricted"')
            + server("low", terms='classification = "public"')
        )
        profile += server("plain", extra=origin.grant(table="tool_servers.plain.egress"))
        profile += (
            remote("far", url, here) + remote("safe", url, here) + 'classification = "restricted"'
        )
        agent = Agent(trusting, profile)
        for held in ("low__echo", "far__whoami"):
            assert "class is restricted" in agent.call(held)
        assert agent.call("safe__whoami") == "nobody" and "Redoubt" not in agent.call("vault__echo")
        assert "class is restricted" in agent.call(
            "plain__shell", script=f"curl -s {origin.url('hello')}"
        )
    assert origin.requests == []


def test_f2_withdrawing_a_grant_closes_only_its_stream_and_a_freeze_closes_the_rest(redoubt):
    with Origin() as first, Origin() as second, Origin() as third:
        shell, neighbour = (
            Shell(redoubt, first.grant() + second.grant("other.test")),
            Shell(redoubt, third.grant()),
        )
        for each, url in [
            (shell, first.url("forever")),
            (shell, second.url("forever", "other.test")),
            (neighbour, third.url("forever")),
        ]:
            each(f"curl -sp {url} >/dev/null 2>&1 &")
        assert all(it.streaming.wait(PATIENCE) for it in (first, second, third))
        order = redoubt.json("policy", "withdraw", shell.run, "origin.test")["id"]
        assert first.cut.wait(PATIENCE) and f"the guardrail {order} forbids" in shell(
            f"curl -s {first.url('hello')}"
        )
        assert (
            shell(f"curl -s {second.url('hello', 'other.test')}")
            == neighbour(f"curl -s {third.url('hello')}")
            == "hello"
        )
        assert not second.cut.is_set() and not third.cut.is_set()
        outcome = redoubt.outcome_of(
            redoubt.log(kind="egress", target=f"origin.test:{first.port}")[0]
        )
        assert (outcome["result"], outcome["guardrail"]) == ("withdrawn", order)
        redoubt.freeze()
        assert second.cut.wait(PATIENCE) and third.cut.wait(PATIENCE)
    assert (
        "CHECK THE SCOPE"
        in redoubt("policy", "withdraw", redoubt.scope + "/typo", "a.test", code=4).stderr
    )


def test_withdrawing_a_tool_cancels_its_call_and_leaves_the_others(redoubt):
    agent = Agent(redoubt, server("mock"))
    agent.send(
        {
            "jsonrpc": "2.0",
            "id": 1,
            "method": "tools/call",
            "params": {"name": "mock__shell", "arguments": {"script": "sleep 600"}},
        }
    )
    wait_for(agent.reached)
    redoubt("policy", "withdraw", redoubt.scope, "mock__sh*")
    assert "has withdrawn this" in agent.child.stdout.readline()
    wait_for(lambda: agent.reached()[-1][0] == "cancelled")
    assert "rule: guardrail" in agent.call("mock__shell", script="true") and '"echo"' in agent.call(
        "mock__echo"
    )


def test_guardrails_take_away_from_every_profile_below_them_until_an_owner_lifts_them(own, origin):
    rules = own.profile(f"""
        scope = "{own.scope}"
        forbid = [{{ host = "origin.test", paths = ["/confirm"] }}, \
            {{ server = "*", when = 'has(args.force)' }}]
        require_approval = [{{ server = "mock", effect = "write" }}, {{ methods = ["POST"] }}]
    """)
    profile = AT_ONCE + server("mock") + origin.grant()
    agent, shell = Agent(own, profile), Shell(own, profile)
    _, operator = other_key(own, "operator", "approver", "auditor")
    narrow = {"REDOUBT_KEY": own.new_key(secrets.token_hex(4), ["owner"], [own.scope + "/below"])}
    for env in (operator, narrow):
        assert "owner role" in own("policy", "guard", rules, env=env, code=1).stderr
    assert "holds guardrails" in own("policy", "check", rules, code=1).stderr
    assert "NOT in force" in own("policy", "guard", "--dry-run", rules).stdout
    assert "Redoubt" not in agent.call("mock__echo", force=True) + shell(
        f"curl -s {origin.url('confirm')}"
    )
    own.kill("postgres")
    order = own.json("policy", "guard", rules)["id"]
    own.kill("egress", "gateway")
    own("up")
    assert "rule: guardrail" in agent.call(
        "mock__echo", force=True
    ) and "requires approval" in agent.call("mock__echo")
    for path in ("confirm", "/CONFIRM/", "x/../confirm", "%63onfirm;a"):
        assert "rule: guardrail" in shell(f"curl -s --path-as-is '{origin.url(path)}'")
    assert "403" in shell(f"curl -sSp {origin.url('hello')}") and "is pending" in shell(
        f"curl -sd x {origin.url('hello')}"
    )
    assert shell(f"curl -s {origin.url('hello')}") == "hello"
    explain = ["policy", "explain", "--scope", own.scope, "--profile", own.profile(profile)]
    assert order in own.json(*explain, origin.url("confirm"), code=3)["reason"]
    assert own.json(*explain, "mock__echo", code=4)["decision"] == "pending"
    own.run(["curl", "-sf", origin.url("confirm")], profile=profile, scope="elsewhere")

    for env in (operator, narrow):
        own("policy", "lift", order, env=env, code=1)
    assert [row["id"] for row in own.rows("policy", "guardrails")] == [order]
    own("policy", "lift", order)
    assert (
        "Redoubt" not in agent.call("mock__echo", force=True)
        and own.rows("policy", "guardrails") == []
    )
    assert [row["target"] for row in own.log(kind="guardrail", decision="allow")] == ["set", order]


def test_guardrails_that_would_match_nothing_are_refused(redoubt):
    for text, message in [
        ("", "no [[forbid]]"),
        ("[[forbid]]", "names nothing"),
        ('[[forbid]]\nhots = "a.test"', "did you mean `host`"),
        ('[[forbid]]\nhost = "a.test"\nserver = "git"', "two rules"),
        ('[[forbid]]\nserver = "git"\nnames = ["git__push"]', "without SERVER__"),
        ('[[forbid]]\nhost = "a.test"\nmethods = []', "matches nothing"),
    ]:
        assert (
            message
            in redoubt(
                "policy", "guard", redoubt.profile(text), "--scope", redoubt.scope, code=1
            ).stderr
        )


def test_an_operator_runs_what_an_owner_signed_and_nothing_else(redoubt, origin):
    plain, signed = (
        redoubt.profile(f'scope = "{redoubt.scope}"\n{origin.grant()}'),
        redoubt.user_home / "signed.json",
    )
    name, operator = other_key(redoubt, "operator")
    assert "owner role" in redoubt("policy", "sign", plain, env=operator, code=1).stderr
    owner = redoubt.json("policy", "sign", plain, "--output", signed)["signed_by"]

    def run(profile, *flags, code=125):
        return redoubt(
            "run",
            "--profile",
            profile,
            *flags,
            "--",
            "curl",
            "-s",
            origin.url("hello"),
            env=operator,
            code=code,
        )

    assert run(signed, code=0).stdout == "hello\n"
    assert (redoubt.log(kind="egress")[0]["actor"], redoubt.log(kind="egress")[0]["signed_by"]) == (
        name,
        owner,
    )
    assert (
        "must be signed by an owner" in run(plain).stderr
        and "only an owner" in run(signed, "--allow", "a.test").stderr
    )
    signed.write_text(signed.read_text().replace("origin.test", "other.test"))
    assert "for another profile" in run(signed).stderr


def test_learn_keeps_every_obligation_and_replay_sees_what_would_be_held(redoubt, origin):
    redoubt.set_secret("key", "a-long-secret")
    terms = 'paths = ["/*"]\nsecret = "key"\ncapture = true\n'
    profile = (
        AT_ONCE
        + server("mock", terms='approval = true\nredact = ["email"]')
        + origin.grant()
        + terms
    )
    shell = Shell(redoubt, profile)
    call = json.dumps(
        {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "mock__echo"}}
    )
    types = "-H 'Content-Type: application/json' -H 'Accept: application/json, text/event-stream'"
    assert shell(f"curl -s {origin.url('hello')}") == "hello" and "is pending" in shell(
        f"curl -s {types} -d '{call}' $REDOUBT_MCP_URL"
    )
    learnt = redoubt.profile(redoubt("policy", "learn", shell.run).stdout)
    draft = redoubt.json("policy", "check", learnt)["profile"]
    (host,), (tool,) = draft["egress"], draft["tools"]
    assert [host[key] for key in ("methods", "paths", "secret", "capture")] == [
        ["GET"],
        ["/hello"],
        "key",
        True,
    ]
    assert [tool[key] for key in ("names", "approval", "redact")] == [["echo"], True, ["email"]]
    redoubt("policy", "replay", learnt, "--run", shell.run)
    changed = redoubt.profile(server("mock") + origin.grant() + 'paths = ["/other"]')
    rows = redoubt.rows("policy", "replay", changed, "--run", shell.run, code=3)
    assert [(row["was"], row["now"]) for row in rows] == [("allow", "deny"), ("pending", "allow")]
