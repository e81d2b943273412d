"""Calls that wait for a person, at both doors."""

import base64
import json
import secrets
import select
import socket
import subprocess
import threading

import pytest
from harness import PATIENCE, PROGRAMS, VENV, python, wait_for
from mocks import Relay
from sites import Site
from standardwebhooks import Webhook, WebhookVerificationError
from test_gateway import Agent, official, server

AT_ONCE = 'approvals.hold = "1ms"\n'
PATIENT = 'approvals.hold = "2m"\n'
HELD = server("mock", terms="approval = true")


def other_key(user, *roles):
    name = "approver-" + secrets.token_hex(4)
    return name, {"REDOUBT_KEY": user.new_key(name, list(roles), [user.scope])}


class Shell:
    """A workload that runs each line that the test hands it, and prints one line for it."""

    def __init__(self, user, profile, *flags):
        script = (
            "echo $REDOUBT_RUN; while read -r line; "
            'do echo $(eval "$line" 2>&1 | tr "\\r" " "); done'
        )
        self.child = user.attach(script, *flags, profile=profile)
        self.run = self.child.first_line

    def __call__(self, line):
        print(line, file=self.child.stdin, flush=True)
        return self.child.stdout.readline().strip()


def test_m10_a_timely_approval_runs_exactly_those_arguments_once(redoubt):
    agent = Agent(redoubt, AT_ONCE + HELD)
    assert "is pending" in agent.call("mock__echo", n=1, m=2)
    first = redoubt.pending()
    assert first["id"] in agent.call("mock__echo", m=2, n=1)
    assert (first["run"], first["target"], first["args"], first["decided_by"]) == (
        agent.run,
        "mock__echo",
        {"n": 1, "m": 2},
        None,
    )
    decided = redoubt.json("approvals", "approve", first["id"])
    assert "is pending" in agent.call("mock__echo", n=1, m=3) and "is pending" in agent.call(
        "mock__secret", n=1, m=2
    )
    assert "is pending" in Agent(redoubt, AT_ONCE + HELD).call("mock__echo", n=1, m=2)
    assert agent.reached() == []
    assert '"tool": "echo"' in agent.call("mock__echo", n=1, m=2)
    assert f"made already, under {first['id']}" in agent.call("mock__echo", n=1, m=2)
    assert agent.reached() == [["echo", {"n": 1, "m": 2}]]
    assert "is used" in redoubt("approvals", "approve", first["id"], code=1).stderr
    own = [row for row in redoubt.log() if row["detail"].get("approval") == first["id"]]
    assert [(row["kind"], row["decision"], row["approved_by"]) for row in own] == [
        ("tool", "pending", None),
        ("approval", "allow", decided["decided_by"]),
        ("tool", "allow", decided["decided_by"]),
    ]
    assert f"redoubt approvals show {first['id']}" in agent.finish()


def test_m10_pending_denied_and_expired_read_differently_and_late_approval_runs_nothing(redoubt):
    agent = Agent(redoubt, AT_ONCE + HELD)
    assert "rule: approval-pending" in agent.call("mock__echo")
    redoubt("approvals", "deny", redoubt.pending()["id"], "--note", "not today")
    for _ in range(2):
        assert "not today (rule: approval-denied). Do not try again" in agent.call("mock__echo")
    for is_approved in (False, True):
        agent.call("mock__echo", late=is_approved)
        late = redoubt.pending()["id"]
        if is_approved:
            redoubt("approvals", "approve", late)
        redoubt.sql(f"UPDATE release.approvals SET expires = now() WHERE id = '{late}'")
        assert "is expired" in redoubt("approvals", "approve", late, code=1).stderr
        assert "rule: approval-expired" in agent.call("mock__echo", late=is_approved)
    assert "rule: approval-pending" in agent.call("mock__echo", late=True)
    assert agent.reached() == []
    brief = Agent(redoubt, AT_ONCE + 'approvals.expires = "2s"\n' + HELD)
    brief.call("mock__echo")
    (lapsed,) = wait_for(lambda: redoubt.log(kind="approval", run=brief.run))
    assert lapsed["rule"] == "approval-expired"


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_m10_a_call_that_is_cancelled_while_it_waits_cannot_be_approved(redoubt, mode):
    source = python(f"""
        import asyncio, os, mcp
        async def main():
            async with mcp.Client(os.environ["REDOUBT_MCP_URL"], mode="{mode}") as client:
                call = asyncio.create_task(client.call_tool("mock__echo", {{}}))
                print("called")
                await asyncio.to_thread(input)
                call.cancel()
                await asyncio.to_thread(input)
        asyncio.run(main())
    """)[1:]
    agent = redoubt.attach([VENV / "bin/python", *source], "--read", VENV, profile=PATIENT + HELD)
    held = redoubt.pending()
    print(file=agent.stdin, flush=True)
    wait_for(lambda: redoubt.approvals("cancelled"))
    assert "is cancelled" in redoubt("approvals", "approve", held["id"], code=1).stderr
    assert not (redoubt.work / "calls.log").exists()


def test_c2_a_call_is_answered_before_an_impatient_client_gives_up_unless_a_longer_hold_is_asked(
    redoubt,
):
    assert (
        redoubt.json("policy", "check", redoubt.profile('approvals.expires = "1m"'))["profile"][
            "approvals"
        ]["hold"]
        == "3s"
    )
    assert "Repeat this call" in Agent(redoubt, HELD).call("mock__echo")
    redoubt("approvals", "deny", redoubt.pending()["id"])
    agent = Agent(redoubt, PATIENT + HELD)
    agent.send(
        {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "mock__echo"}}
    )
    redoubt("approvals", "approve", redoubt.pending()["id"])
    assert "Redoubt refused" not in agent.child.stdout.readline() and agent.reached() == [
        ["echo", {}]
    ]


def test_twenty_repeats_at_once_share_one_approval_and_one_of_them_runs(redoubt):
    source = python("""
        import asyncio, os, mcp
        async def main():
            async with mcp.Client(os.environ["REDOUBT_MCP_URL"]) as client:
                for _ in range(2):
                    results = await asyncio.gather(*[client.call_tool("mock__echo", {}) for _ in \
                        range(20)])
                    print(sum(not result.is_error for result in results))
                    await asyncio.to_thread(input)
        asyncio.run(main())
    """)[1:]
    agent = redoubt.attach([VENV / "bin/python", *source], "--read", VENV, profile=AT_ONCE + HELD)
    redoubt("approvals", "approve", redoubt.pending()["id"])
    assert (agent.first_line, agent.communicate("\n\n", PATIENCE)[0]) == ("0", "1\n")
    assert (redoubt.work / "calls.log").read_text().count("echo") == 1


@pytest.mark.parametrize(
    ("oversight", "held"),
    [("on-the-loop", ["irreversible"]), ("in-the-loop", ["write", "irreversible"])],
)
def test_effect_and_oversight_decide_what_is_held_at_both_doors(redoubt, oversight, held):
    effects = ["read", "write", "irreversible"]
    with Site() as site:
        profile = f'oversight = "{oversight}"\n{AT_ONCE}' + server(
            "mock", terms='effect = "read"', tools=effects
        )
        profile += "".join(
            f'[[tools]]\nserver = "mock"\nnames = ["{it}"]\neffect = "{it}"\n' for it in effects
        )
        agent = Agent(redoubt, profile)
        assert [it for it in effects if "is pending" in agent.call(f"mock__{it}")] == held
        assert [name for name, _ in agent.reached()] == [it for it in effects if it not in held]
        shell = Shell(
            redoubt,
            f'{profile}{site.grant()}{site.grant()}methods = ["DELETE"]\neffect = "irreversible"',
        )
        methods = dict(zip(effects, ["GET", "POST", "DELETE"], strict=True))
        assert [
            it for it in effects if "is pending" in shell(f"curl -sX {methods[it]} {site.url('a')}")
        ] == held
        assert [method for method, _ in site.bodies] == [
            methods[it] for it in effects if it not in held
        ]


def test_c3_a_request_is_known_again_by_its_content_and_is_shown_in_full(trusting, site):
    shell = Shell(trusting, f'{AT_ONCE}{site.grant()}methods = ["POST"]\napproval = true')

    def post(body="a=1", page="pay?to=me", header="X-Mode: safe", tries=0):
        own = f"-H 'x-stainless-retry-count: {tries}' -H 'Authorization: own-password'"
        return shell(f"curl -si {own} -H '{header}' --data-binary {body} '{site.url(page)}'")

    answer, held = post(), trusting.pending()
    assert (
        " 503 " in answer
        and "x-should-retry: true" in answer
        and f"redoubt-approval: {held['id']}" in answer
    )
    shown = held["args"]
    assert (shown["method"], shown["url"], shown["body"], shown["headers"]["x-mode"]) == (
        "POST",
        site.url("pay?to=me"),
        "a=1",
        "safe",
    )
    trusting("approvals", "approve", held["id"])
    for other in (post(body="a=2"), post(page="pay?to=you"), post(header="X-Mode: wild")):
        assert "is pending" in other
    assert site.requests == [] and post(tries=1).endswith("hello") and "is pending" in post(tries=2)
    assert site.bodies == [("POST", b"a=1")] and "own-password" not in str(
        trusting.log(kind="egress")
    )
    (trusting.work / "large").write_bytes(bytes(1 + (1 << 20)))
    assert "over the 1 MiB" in post(body="@large")


def test_a_held_tunnel_makes_no_lookup_and_an_approval_opens_one(redoubt, origin, dns):
    name = f"{secrets.token_hex(4)}.held.test"
    shell = Shell(
        redoubt,
        f'{AT_ONCE}[[egress]]\nhost = "*.held.test"\nports = [{origin.port}]\nprivate = true\n'
        f"approval = true",
    )
    curl = f"curl -sSp {origin.url('hello', name)}"
    assert "503" in shell(curl) and name not in dns.asked
    redoubt("approvals", "approve", redoubt.pending()["id"])
    assert shell(curl) == "hello" and name in dns.asked and "503" in shell(curl)


def test_only_an_approver_of_the_scope_decides_and_not_the_launcher_if_the_profile_says_so(redoubt):
    agent = Agent(redoubt, AT_ONCE + "approvals.other_approver = true\n" + HELD)
    agent.call("mock__echo")
    held = redoubt.pending()["id"]
    assert "requires another approver" in redoubt("approvals", "approve", held, code=1).stderr
    elsewhere = {
        "REDOUBT_KEY": redoubt.new_key(secrets.token_hex(4), ["approver"], [redoubt.scope + "x"])
    }
    for env in (elsewhere, other_key(redoubt, "operator", "auditor", "owner")[1]):
        assert (
            "does not have the approver role"
            in redoubt("approvals", "approve", held, env=env, code=1).stderr
        )
    assert redoubt.rows("approvals", "list", env=elsewhere) == [] and "is pending" in agent.call(
        "mock__echo"
    )
    name, env = other_key(redoubt, "approver")
    assert [row["id"] for row in redoubt.rows("approvals", "list", env=env)] == [held]
    redoubt("approvals", "approve", held, env=env)
    agent.call("mock__echo")
    assert [row["approved_by"] for row in redoubt.log(kind="tool", decision="allow")] == [name]


def test_a_freeze_voids_what_is_pending_or_approved_and_a_runs_end_withdraws_the_rest(redoubt):
    agent = Agent(redoubt, f'risk = "low"\n{AT_ONCE}{HELD}')
    agent.call("mock__echo", n=1)
    redoubt("approvals", "approve", redoubt.pending()["id"])
    agent.call("mock__echo", n=2)
    held, freeze = redoubt.pending(), redoubt.freeze()
    assert [row["state"] for row in redoubt.approvals()] == ["void", "void"]
    redoubt("thaw", freeze["id"])
    redoubt("resume", agent.run)
    assert "is void" in redoubt("approvals", "approve", held["id"], code=1).stderr
    assert "is pending" in agent.call("mock__echo", n=1) and agent.reached() == []
    agent.finish()
    wait_for(lambda: redoubt.approvals("cancelled"))
    wait_for(
        lambda: (
            [row["detail"]["state"] for row in redoubt.log(kind="approval", decision="deny")].count(
                "void"
            )
            == 2
        )
    )


def test_the_watching_cli_shows_all_of_the_arguments_as_inert_text_and_takes_a_decision(redoubt):
    agent = Agent(redoubt, AT_ONCE + HELD)
    watcher = redoubt.start("approvals", "watch", "--run", agent.run)
    hostile = {"text": "\x1b[2J\x9b\u202e\U000e0041\0\nApprove? y" + "x" * 200_000 + "THE END"}
    for answer, state in [("n too long", "denied"), ("y", "approved")]:
        agent.call("mock__echo", **hostile, answer=answer)
        shown = ""
        while "expires at" not in shown:
            shown += watcher.stdout.readline()
        assert (
            "THE END" in shown
            and shown.isascii()
            and "\x1b" not in shown
            and "\nApprove" not in shown
        )
        print(answer, file=watcher.stdin, flush=True)
        (decided,) = wait_for(lambda state=state: redoubt.approvals(state))
        assert decided["args"]["text"] == hostile["text"]
    assert redoubt("--json", "approvals", "show", decided["id"]).stdout.isascii()
    assert redoubt.approvals("denied")[0]["note"] == "too long"


def test_a_signed_webhook_is_sent_until_it_is_taken_and_holds_no_arguments(
    unstarted, authority, site
):
    key = "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()
    hook = '[[webhooks]]\nurl = "{}"\nsecret = "{}"\nscope = "{}"\n'.format
    hooks = hook(site.url("flaky", "127.0.0.1"), key, unstarted.scope) + hook(
        site.url("other", "127.0.0.1"), key, "other"
    )
    unstarted.configure(f'extra_ca = "{authority.root}"\n{hooks}')
    Agent(unstarted, AT_ONCE + HELD).call("mock__echo", note="confidential")
    wait_for(
        lambda: (
            len(site.bodies) == 2
            and unstarted.sql("SELECT count(*) FROM release.notices").stdout == "0\n"
        )
    )
    assert site.paths() == ["/flaky"] * 2 and len(set(site.seen("webhook-id"))) == 1
    (_, headers), (_, body) = site.requests[1], site.bodies[1]
    event = Webhook(key).verify(body, headers)
    assert (event["type"], event["data"]["id"]) == ("approval.pending", unstarted.pending()["id"])
    assert b"confidential" not in body
    with pytest.raises(WebhookVerificationError):
        Webhook(key).verify(body.replace(b"echo", b"ohce"), headers)


def test_p2_nothing_is_approved_off_the_record_and_nothing_runs_without_its_approval(own):
    agent = Agent(own, AT_ONCE + HELD)
    agent.call("mock__echo")
    held = own.pending()["id"]
    own.kill("ledger")
    assert "in the ledger first" in own("approvals", "approve", held, code=1).stderr
    own.kill("release")
    assert "none can be asked for" in agent.call("mock__echo") and agent.reached() == []
    own("up")
    own("approvals", "approve", held)
    agent.call("mock__echo")
    assert agent.reached() == [["echo", {}]]


def test_a_blocked_agent_can_see_why_wait_ask_report_and_hand_over(redoubt, origin):
    agent = Agent(redoubt, AT_ONCE + HELD + origin.grant() + 'methods = ["GET"]')
    own = ["permissions", "wait", "ask_review", "report_progress", "hand_over"]
    assert agent.tools()[-5:] == [f"redoubt__{name}" for name in own]
    agent.call("mock__invented")
    may = json.loads(agent.call("redoubt__permissions"))
    assert (
        may["egress"][0]["host"] == "origin.test"
        and may["latest_refusals"][0]["target"] == "mock__invented"
    )
    assert (
        json.loads(agent.call("redoubt__permissions", url=origin.url("a"), method="PUT"))[
            "decision"
        ]
        == "deny"
    )
    assert "rule: schema" in agent.call("redoubt__wait", seconds=10**6)

    assert "is pending" in agent.call("redoubt__ask_review", question="Is the plan sound?")
    review = redoubt.pending()["id"]
    assert agent.call("redoubt__wait", approval=review, seconds=1) == f"{review} is pending."
    redoubt("approvals", "approve", review, "--note", "go on")
    assert "is approved" in agent.call("redoubt__wait", approval=review, seconds=300)
    assert agent.call("redoubt__ask_review", question="Is the plan sound?").endswith(
        "approved: go on"
    )
    assert "not known" in Agent(redoubt, "builtin_tools = true").call(
        "redoubt__wait", approval=review
    )

    agent.call("redoubt__report_progress", text="half\x1b[2J way")
    assert "Stop now" in agent.call("redoubt__hand_over", summary="The tests need a database.")
    agent.call("mock__echo")
    said = agent.finish()
    assert "reports: half\\u{1b}[2J way" in said and "hands over: The tests" in said
    wait_for(lambda: redoubt.approvals("cancelled"))
    assert redoubt.pending()["args"] == {"summary": "The tests need a database."}
    assert redoubt.log(target="redoubt__report_progress")[0]["content"] == {
        "text": "half\x1b[2J way"
    }
    off = Agent(redoubt, "builtin_tools = false\n" + HELD)
    assert "no tool grant covers" in off.call("redoubt__permissions") and len(off.tools()) == 3


def test_an_agents_commit_is_held_approved_and_made_once_across_a_gateway_restart(own, origin):
    def git(*words):
        return subprocess.check_output(["git", *words], cwd=own.work, env=own.env, text=True)

    git("init", "--quiet")
    (own.work / "notes.txt").write_text("notes\n")
    git("add", ".")
    profile = f"""
        env = {{ OPENAI_BASE_URL = "{origin.url("v1")}", OPENAI_API_KEY = "none" }}
        filesystem.read = ["{VENV}", "{PROGRAMS}"]
        tool_servers.git.command = ["{VENV}/bin/mcp-server-git"]
        tools = [{{ server = "git", names = ["git_commit"], effect = "irreversible" }}]
        {origin.grant()}
    """
    commit = ("git__git_commit", {"repo_path": str(own.work), "message": "Add the notes"})
    origin.script, origin.turns = [commit] * 3, threading.Semaphore(1)
    agent = own.attach([VENV / "bin/python", PROGRAMS / "agent.py"], profile=profile)
    wait_for(
        lambda: len(origin.conversations) == 2, "the agent to be told that its call is pending"
    )
    held = own.pending()
    assert (held["target"], held["args"]) == commit and git("rev-list", "--all") == ""

    own.kill("gateway")
    wait_for(lambda: own.json("status")["tool_servers"][0]["state"] == "starting")
    own("up")
    wait_for(lambda: own.json("status")["tool_servers"][0]["state"] == "ready", "it to start again")
    own("approvals", "approve", held["id"])
    origin.turns.release(3)
    assert agent.stdout.readline() == "and on \n", agent.communicate(timeout=PATIENCE)
    results = [
        str(it["content"]) for it in origin.conversations[-1]["messages"] if it["role"] == "tool"
    ]
    assert (
        "is pending" in results[0]
        and "Changes committed" in results[1]
        and "made already" in results[2]
    )
    assert git("log", "--format=%s") == "Add the notes\n"
    (made,) = own.log(kind="tool", decision="allow")
    assert (made["detail"]["approval"], own.outcome_of(made)["result"]) == (held["id"], "completed")


def test_an_approved_request_cannot_be_repeated_with_more_in_a_header(trusting, site):
    script = f'echo ready; while read -r it; do curl -s -H "$it" {site.url("hello")}; done'
    profile = f'approvals.hold = "1ms"\n{site.grant()}methods = ["GET"]\napproval = true'
    agent = trusting.attach(script, profile=profile)

    def ask(header):
        print(header, file=agent.stdin, flush=True)
        return agent.stdout.readline()

    ask("Accept: */*")
    trusting("approvals", "approve", trusting.pending()["id"])
    assert "is pending" in ask("Sec-WebSocket-Key: " + "A" * 24) and site.requests == []
    assert ask("Accept: */*") == "hello\n"


class CountingRelay(Relay):
    """Counts the bytes that pass either way, and how often the server has spoken."""

    passed = answers = 0

    def finish_request(self, client, _):
        with socket.socket(socket.AF_UNIX) as server:
            server.connect(self.path)
            other = {client: server, server: client}
            while ready := select.select(list(other), [], [], 2 * PATIENCE)[0]:
                if not (data := ready[0].recv(1 << 16)):
                    return
                self.passed += len(data)
                self.answers += ready[0] is server
                other[ready[0]].sendall(data)

    def let_it_ask_again(self):
        before = self.answers
        wait_for(lambda: self.answers > before + 12, "the gateway to ask again")


@pytest.fixture
def to_release(own):
    """All that passes between the gateway and `release`."""
    with CountingRelay(own.home / "run/release.sock") as relay:
        address = f'addresses.release = "127.0.0.1:{relay.port}"'
        own.replace("gateway", env={"REDOUBT_SETTINGS": address})
        yield relay
        own.kill("gateway")


LARGE = 2 << 20


def make_large_calls(user, count):
    source = python(f"""
        import json, os, urllib.request
        from concurrent.futures import ThreadPoolExecutor
        params = dict(name="mock__echo", arguments=dict(text="x" * {LARGE}))
        body = json.dumps(dict(jsonrpc="2.0", id=1, method="tools/call", params=params)).encode()
        kind = "application/json"
        headers = {{"Content-Type": kind, "Accept": kind + ", text/event-stream"}}
        request = urllib.request.Request(os.environ["REDOUBT_MCP_URL"], body, headers)
        print("calling")
        for answer in ThreadPoolExecutor().map(urllib.request.urlopen, [request] * {count}):
            print(len(answer.read()) > {LARGE})
    """)
    return user.attach(source, profile=PATIENT + HELD)


def test_c6_a_held_call_sends_its_arguments_once_and_runs_when_approved(own, to_release):
    agent, held = make_large_calls(own, 1), own.pending()
    for _ in range(2):
        to_release.let_it_ask_again()
    own("approvals", "approve", held["id"])
    assert agent.communicate(timeout=PATIENCE)[0] == "True\n"
    assert LARGE < to_release.passed < 1.5 * LARGE
    (reached,) = (own.work / "calls.log").read_text().splitlines()
    assert json.loads(reached) == ["echo", held["args"]] == ["echo", {"text": "x" * LARGE}]


def test_c6_two_equal_calls_that_are_held_at_once_each_get_an_approval_in_turn(own, to_release):
    agent, first = make_large_calls(own, 2), own.pending()
    wait_for(lambda: to_release.passed > 2 * LARGE, "both calls to be held")
    to_release.let_it_ask_again()
    own("approvals", "approve", first["id"])
    second = own.pending()
    assert second["id"] != first["id"] and second["args"] == first["args"]
    to_release.let_it_ask_again()
    assert len(wait_for(lambda: own.log(kind="tool", decision="allow"))) == 1
    own("approvals", "approve", second["id"])
    assert agent.communicate(timeout=PATIENCE)[0] == "True\n" * 2
    made = own.log(kind="tool", decision="allow")
    assert [row["detail"]["approval"] for row in made] == [first["id"], second["id"]]
    assert to_release.passed < 3.5 * LARGE


ASKS = {
    "elicitation": "has(args.message) && args.message == {}",
    "sampling": "has(args.messages) && args.messages.exists(it, it.content.text == {})",
}


@pytest.mark.parametrize("kind", ASKS)
@pytest.mark.parametrize("revision", ["2025-11-25", "2026-07-28"])
def test_c9_a_guardrails_condition_judges_what_a_server_asks_of_the_client(redoubt, revision, kind):
    conditions = {"matched": "Which?", "unmatched": "Your password?"}
    rules, profile = f'scope = "{redoubt.scope}"\n', ""
    for name, message in conditions.items():
        rules += (
            f"[[forbid]]\nserver = '{name}'\nwhen = '{ASKS[kind].format(json.dumps(message))}'\n"
        )
        options = {"tools": ["ask"], "revision": revision, "samples": kind == "sampling"}
        profile += server(name, extra=f'client_requests = ["{kind}"]', **options)
    redoubt("policy", "guard", redoubt.profile(rules))
    body = """
        async def elicit(context, params):
            print("asked", params.message)
            return mcp.types.ElicitResult(action="accept", content={"colour": "blue"})
        async def sample(context, params):
            print("asked", params.messages[0].content.text)
            said = mcp.types.TextContent(type="text", text="blue")
            return mcp.types.CreateMessageResult(role="assistant", content=said, model="none")
        async with mcp.Client(URL, elicitation_callback=elicit, sampling_callback=sample) as client:
            for name in ("matched", "unmatched"):
                print((await client.call_tool(name + "__ask", {})).content[0].text)
    """
    said = official(redoubt, body, profile)
    judged = [(it["detail"]["server"], it["decision"]) for it in redoubt.log(kind="client_request")]
    assert judged == [("matched", "deny"), ("unmatched", "allow")]
    refused, asked, answered = said
    assert "guardrail" in refused and asked == "asked Which?" and "blue" in answered
