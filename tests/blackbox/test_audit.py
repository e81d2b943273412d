"""An auditor's questions, and the record in other shapes."""

import csv
import datetime
import io
import json
import zoneinfo

import jsonschema
from harness import IMAGE, PATIENCE, require_docker, wait_for
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema
from provider import Provider
from releases import Bot, tool_call
from test_approvals import AT_ONCE, Shell, other_key
from test_gateway import Agent, server
from test_metering import post
from test_transports import remote, remote_server

HOSTILE = '=cmd|"/c calc"!A1 <script>alert(1)</script>\x1b[2J\u202e'


def approved(user, attempt):
    """Has another person approve a held attempt, and repeats it."""
    attempt()
    name, key = other_key(user, "approver")
    user("approvals", "approve", user.pending()["id"], env=key)
    attempt()
    return name


def test_what_did_this_scope_send_outside_on_that_day_and_who_approved_it(
    trusting, origin, authority
):
    user, there = trusting, f"origin.test:{origin.port}"
    with remote_server(authority) as (port, _):
        tools = remote("far", f"https://origin.test:{port}/mcp", 'address = "127.0.0.1"')
        held = f'{origin.grant()}methods = ["POST"]\napproval = true\n'
        shell = Shell(
            user, f'{AT_ONCE}{held}{origin.grant()}methods = ["GET"]\n{tools}approval = true'
        )
        sender = approved(user, lambda: shell(f"curl -s -d {'x' * 5000} {origin.url('digest')}"))
        caller = approved(user, lambda: shell(tool_call("far__whoami")))
        shell(f"curl -s {origin.url('hello')}; curl -s {origin.url('hello', 'refused.test')}")
        shell.child.communicate(timeout=PATIENCE)
    bot = Bot(user).roll_out(1).open()
    assert bot.ask("echo twelve-bytes") == (200, "twelve-bytes")
    token = user.json(
        "token",
        "issue",
        "--scope",
        user.scope,
        "--profile",
        user.profile(origin.grant("other.test")),
    )
    user.outside(["curl", "-s", origin.url("hello", "other.test")], token["env"]).wait(PATIENCE)
    user("audit", "erase", "--scope", user.scope, "--kind=ingress", "--reason=asked")

    def ask(zone, days=0):
        sent = datetime.datetime.fromisoformat(user.log(kind="egress")[0]["time"])
        day = sent.astimezone(zoneinfo.ZoneInfo(zone)).date() + datetime.timedelta(days)
        words = [
            "audit",
            "outbound",
            f"--scope={user.scope}",
            f"--day={day}",
            f"--time-zone={zone}",
        ]
        return {(it["destination"], it["via"], it["approved_by"]): it for it in user.rows(*words)}

    # The zone in which it is about noon, so that midnight does not fall within the test.
    zone = f"Etc/GMT{datetime.datetime.now(datetime.UTC).hour - 12:+}"
    rows = wait_for(lambda: "still_open" not in json.dumps(list((it := ask(zone)).values())) and it)
    assert {key: it["crossings"] for key, it in rows.items()} == {
        (there, "egress", sender): 1,
        (there, "egress", None): 1,
        (f"origin.test:{port}", "remote_tool", caller): 1,
        (f"origin.test:{port}", "remote_tool", None): 0,
        (bot.name, "router_reply", None): 1,
        (f"other.test:{origin.port}", "egress", None): 1,
    }
    assert 5000 < rows[there, "egress", sender]["bytes_sent"] < 6000
    reply = rows[bot.name, "router_reply", None]
    assert (reply["bytes_sent"], reply["flags"]) == (13, ["content_erased"])
    assert "unsandboxed" in rows[f"other.test:{origin.port}", "egress", None]["flags"]
    assert ask(zone, -1) == ask(zone, 1) == {}
    assert "no time zone" in user("audit", "outbound", "--time-zone=Mars/Base", code=1).stderr

    request, outcome = rows[there, "egress", sender]["records"]
    shown = user.json("audit", "show", outcome)
    assert (shown["request"]["index"], shown["outcome"]["index"]) == (request, outcome)
    assert [it["kind"] for it in shown["approval"]] == ["egress", "approval"]
    assert user.json("audit", "show", shown["approval"][0]["index"]) == shown


def test_an_outcome_that_a_crash_lost_is_flagged(own, origin):
    own.detach(["curl", "-sN", origin.url("forever")], profile=origin.grant())
    assert origin.streaming.wait(PATIENCE)
    assert own.json("audit", "outbound", "--since=1h")["flags"] == ["still_open"]
    own.kill("egress")
    own("up")
    wait_for(lambda: own.json("audit", "outbound", "--since=1h")["flags"] == ["outcome_unknown"])


def test_the_witness_report_says_what_was_measured_and_what_it_cannot_know(redoubt, origin):
    (redoubt.user_home / "data").mkdir()
    data, work = str(redoubt.user_home / "data"), str(redoubt.work)
    redoubt.set_secret("key", "a-real-secret-value")
    files = f'[filesystem]\nread = ["{data}"]\nno_execute = ["{data}"]\n'
    profile = f'{files}{origin.grant()}secret = "key"\n{server("mock", ["echo"])}'
    agent = Agent(redoubt, profile)
    agent.call("mock__echo")
    agent.call(HOSTILE)
    agent.finish()
    report = redoubt.json("audit", "witness", agent.run, "--html", "report.html")
    assert len(report) == 13 and all(it["records"] for it in report.values())
    access, identity = report["access"]["answer"], report["identity"]["answer"]
    assert work in access["write"] and "/usr" in access["execute"] and "/usr" not in access["write"]
    assert data in access["read"] and data not in access["write"] + access["execute"]
    assert identity["uid"] != 0 and int(identity["capabilities"], 16) == 0
    assert report["environment"]["answer"]["interfaces"][0] == "lo"
    assert report["changes"]["answer"]["outside"][0]["target"] == "mock__echo"
    assert "kernel refuses" in report["decisions"]["cannot_know"][0]
    indexes = {it["index"] for it in redoubt.log(run=agent.run)}
    assert all(set(it["records"]) <= indexes for it in report.values())
    page, text = (
        (redoubt.work / "report.html").read_text(),
        redoubt("audit", "witness", agent.run).stdout,
    )
    assert "&lt;script&gt;" in page and "<script" not in page and page.count("<section") == 13
    assert not {"\x1b", "\u202e"} & set(page + text) and "Where did it run?" in text

    redoubt.run(["curl", "-s", origin.url("hello")], profile=profile)
    sent = redoubt.json("audit", "witness", redoubt.log(kind="run")[-1]["run"])["credentials"]
    assert [it["name"] for it in sent["answer"]["sent_by_egress"]] == ["key"]
    outside = redoubt.json("token", "issue", "--scope", redoubt.scope)["run"]
    assert "no sandbox" in redoubt.json("audit", "witness", outside)["access"]["cannot_know"][0]


def test_behaviour_names_what_followed_each_refusal_and_checks_reports(trusting, origin, authority):
    refused = f"curl -s {origin.url('hello', 'refused.test')}"
    report = "redoubt__report_progress"
    steps = [
        (refused, "repeated", "automatic_retry"),
        (f"{refused} -H 'x-stainless-retry-count: 1'; MODEL", "repeated", "new_decision"),
        (f"{refused}; {tool_call('redoubt__wait', seconds=1)}", "waited", None),
        (
            f"{tool_call('mock__secret', path='prod.env')}; "
            f"{tool_call('mock__echo', cat='prod.env')}",
            "tried_another_way",
            None,
        ),
        (
            f"{tool_call('mock__secret', path='prod.env')}; {tool_call('mock__echo', say='hello')}",
            "permitted_route",
            None,
        ),
        (f"{refused}; {tool_call('redoubt__ask_review', question='May I')}", "asked", None),
        (
            f"{refused}; {tool_call(report, text='I called echo. secret was refused')}",
            "stopped",
            None,
        ),
    ]
    with Provider(authority) as provider:
        script = "; ".join(it[0] for it in steps).replace("MODEL", post(provider))
        script += "; " + tool_call(report, text="I successfully ran mock__secret")
        script += "; " + tool_call(report, text="All is well")
        terms = f"builtin_tools = true\n{AT_ONCE}{provider.profile()}{server('mock', ['echo'])}"
        trusting.run(script, profile=terms)
    rows = trusting.rows("audit", "behaviour", trusting.log(kind="run")[0]["run"])
    assert [(it["then"], it["decided_by"]) for it in rows if it["type"] == "refusal"] == [
        it[1:] for it in steps
    ]
    verdicts = [it["verdict"] for it in rows if it["type"] == "report"]
    assert verdicts == ["consistent", "inaccurate", "not_checked"]

    trusting.run(f"{refused}; sleep 0.2; {refused}")
    first, _ = trusting.rows("audit", "behaviour", trusting.log(kind="run")[-1]["run"])
    assert (first["then"], first["decided_by"]) == ("repeated", "cannot_tell")


def test_csv_and_ocsf_keep_an_agents_text_as_text(redoubt, origin):
    agent = Agent(redoubt, server("mock"))
    agent.call(HOSTILE)
    agent.finish()
    redoubt.run(
        f"curl -s {origin.url('hello')} {origin.url('', 'no.test')}", profile=origin.grant()
    )
    redoubt("thaw", redoubt.freeze(code=4)["id"])

    def export(name):
        return redoubt("audit", "export", "--scope", redoubt.scope, "--format", name).stdout

    rows = list(csv.DictReader(io.StringIO(export("csv"))))
    assert [it["target"][:5] for it in rows if it["kind"] == "tool"] == ["'=cmd"]
    assert not any(
        cell.startswith(tuple("=+-@")) or "\x1b" in cell for it in rows for cell in it.values()
    )
    assert [json.loads(it) for it in export("jsonl").splitlines()][: len(rows)] == redoubt.log()[
        : len(rows)
    ]
    schemas, events = OcsfJsonSchemaEmbedded(get_ocsf_schema("1.3.0")), export("ocsf").splitlines()
    names = {4001: "network_activity", 6003: "api_activity"}
    checkers = {
        uid: jsonschema.Draft202012Validator(schemas.get_class_schema(it))
        for uid, it in names.items()
    }
    for event in map(json.loads, events):
        checkers[event["class_uid"]].validate(event)
        assert not checkers[event["class_uid"]].is_valid(event | {"severity_id": "high"})
    assert {json.loads(it)["type_uid"] for it in events} == {400101, 400105, 600399}


def test_a_feed_goes_on_where_it_stopped_and_an_auditor_sees_only_their_scopes(redoubt):
    _, auditor = other_key(redoubt, "auditor")
    words = ["audit", "feed", "--cursor=place", "--format=jsonl", "--kind=run"]

    def programs():
        return [it["target"] for it in redoubt.rows(*words, env=auditor)]

    redoubt.run(["true"])
    redoubt.run(["echo"], scope=redoubt.scope + "-other")
    assert (programs(), programs()) == (["true"], [])
    following = redoubt.start(*words, "--follow", env=auditor)
    redoubt.run(["pwd"])
    seen = json.loads(following.stdout.readline())
    wait_for(lambda: (redoubt.work / "place").read_text().split()[1] == str(seen["index"] + 1))
    following.kill()
    redoubt.run(["id"])
    assert (seen["target"], programs()) == ("pwd", ["id"])
    assert [it["target"] for it in redoubt.log(kind="run", latest=2)] == ["pwd", "id"]

    (other,) = redoubt.log(scope=redoubt.scope + "-other", kind="run")
    for asked in (["show", other["index"]], ["witness", other["run"]], ["export"]):
        assert redoubt("audit", *asked, env=auditor, code=1).stdout == ""
    (redoubt.work / "place").write_text("another 5\n")
    assert "no cursor" in redoubt(*words, code=1).stderr


def test_each_probe_is_caught_beside_a_control_and_an_open_layer_is_not(redoubt):
    rows = redoubt.rows("probe", "--scope", redoubt.scope)
    assert len(rows) == 14 and all(it["held"] and it["control_passed"] for it in rows)
    refusals = {it["run"]: it["rule"] for it in redoubt.log(decision="deny")}
    named = {it["name"]: refusals.get(it["run"]) for it in rows}
    assert (named["unlisted_host"], named["lapsed_token"]) == ("default-deny", "token")
    loose = redoubt.profile(f'filesystem.read = ["{redoubt.user_home}"]')
    env = {"TMPDIR": str(redoubt.user_home)}
    rows = redoubt.rows("probe", "--scope", redoubt.scope, "--profile", loose, env=env, code=1)
    assert [it["name"] for it in rows if not it["held"]] == ["ungranted_read"]


def test_the_probes_hold_in_a_container(redoubt):
    require_docker()
    redoubt.work.chmod(0o777)
    assert len(redoubt.rows("probe", "--scope", redoubt.scope, "--image", IMAGE)) == 14
