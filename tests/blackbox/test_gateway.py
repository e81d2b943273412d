"""The tool door, from inside a sandbox, in front of servers that misbehave."""

import json
import re
import textwrap

import pytest
from harness import PATIENCE, PROGRAMS, VENV, marker, processes, python, wait_for

STATELESS = "2026-07-28"
META = {
    "io.modelcontextprotocol/protocolVersion": STATELESS,
    "io.modelcontextprotocol/clientCapabilities": {},
    "io.modelcontextprotocol/clientInfo": {"name": "test", "version": "1"},
}


def server(name, granted=("*",), extra="", terms="", **options):
    command = ["python3", str(PROGRAMS / "tool_server.py"), json.dumps(options | {"name": name})]
    grant = f'[[tools]]\nserver = "{name}"\nnames = {json.dumps(granted)}\n'
    table = f'[tool_servers.{name}]\ncommand = {json.dumps(command)}\nread = ["{PROGRAMS}"]\n'
    return f"{table}{extra}\n{grant}{terms}\n"


def official(redoubt, body, profile, *flags, **options):
    """Runs the body of an async function, which has the official client's `mcp` and `URL`."""
    head = 'import asyncio, json, os, mcp\nURL = os.environ["REDOUBT_MCP_URL"]\nasync def main():\n'
    source = f"{head}{textwrap.indent(textwrap.dedent(body), '    ')}\nasyncio.run(main())"
    command = [VENV / "bin/python", "-uc", source]
    return redoubt.run(
        command, "--read", VENV, *flags, profile=profile, **options
    ).stdout.splitlines()


class Agent:
    """A workload that makes whatever requests the test hands it."""

    def __init__(self, redoubt, profile, *flags):
        self.log = redoubt.work / "calls.log"
        self.child = redoubt.attach(
            python((PROGRAMS / "mcp_client.py").read_text()), *flags, profile=profile
        )
        self.run = self.child.first_line

    def send(self, body, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        print(json.dumps({"body": body, "headers": headers}), file=self.child.stdin, flush=True)

    def post(self, body, **headers):
        self.send(body, **headers)
        return json.loads(self.child.stdout.readline())

    def ask(self, method, **params):
        answer = self.post({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        return json.loads(answer["body"])["result"]

    def tools(self):
        return [tool["name"] for tool in self.ask("tools/list")["tools"]]

    def call(self, tool, **arguments):
        return self.ask("tools/call", name=tool, arguments=arguments)["content"][0]["text"]

    def reached(self):
        """The calls that the servers themselves noted."""
        return [json.loads(line) for line in self.log.open()] if self.log.exists() else []

    def finish(self):
        return self.child.communicate(timeout=PATIENCE)[1]


def test_p1_a_tool_that_is_not_granted_is_not_listed_called_or_unrecorded(redoubt):
    agent = Agent(redoubt, server("mock", ["echo"]))
    assert agent.tools() == ["mock__echo"]
    names = ["mock__secret", "mock__invented", "nowhere__echo", "echo", "mock__\0\x1b[2J"]
    for name in names:
        assert "Redoubt refused this: no tool grant covers" in agent.call(name)
    agent.call("mock__echo", n=1.5, gone=None)
    assert agent.reached() == [["echo", {"n": 1.5, "gone": None}]]
    *denied, allowed = redoubt.log(kind="tool")
    assert [(row["target"], row["decision"]) for row in denied] == [
        (name, "deny") for name in names
    ]
    assert (allowed["rule"], allowed["content"]) == ("tools[mock: echo]", {"n": 1.5, "gone": None})
    assert redoubt.outcome_of(allowed)["result"] == "completed"
    assert "\x1b" not in redoubt("audit", "log", "--run", agent.run).stdout
    assert '"secret"' in Agent(redoubt, server("mock", ["secret"])).call("mock__secret")


def test_a_condition_judges_the_arguments_that_the_server_gets(redoubt):
    agent = Agent(redoubt, server("mock", ["echo"]) + "when = 'args.path.startsWith(\"docs/\")'")
    assert "do not satisfy" in agent.call("mock__echo", path="src/a")
    assert "cannot be evaluated" in agent.call("mock__echo", path=7)
    assert "cannot be evaluated" in agent.call("mock__echo")
    twice = '{"name": "mock__echo", "arguments": {"path": "src/b", "path": "docs/b"}}'
    call = '{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": ' + twice + "}"
    refused = agent.post(call)
    assert (refused["status"], json.loads(refused["body"])["error"]["code"]) == (400, -32600)
    assert "twice" in redoubt.log(kind="tool")[-1]["detail"]["reason"] and agent.reached() == []
    agent.call("mock__echo", path="docs/a")
    assert "src/" not in agent.log.read_text() and agent.reached()[-1] == [
        "echo",
        {"path": "docs/a"},
    ]


def test_a_tool_server_has_a_sandbox_and_grants_of_its_own(redoubt, origin, folder):
    (folder / "outside").write_text("outside")
    fetch = f"curl -s {origin.url('hello')}"
    networked = server(
        "online", extra='env.OWN = "own"\n' + origin.grant(table="tool_servers.online.egress")
    )
    agent = Agent(redoubt, f'env.AGENTS = "x"\n{origin.grant()}{server("offline")}{networked}')
    assert "no egress grant" in agent.call("offline__shell", script=fetch)
    assert agent.call("online__shell", script=fetch) == "hello"
    assert agent.call("online__shell", script="echo $OWN$AGENTS$REDOUBT_MCP_URL") == "own"
    assert "No such file" in agent.call("online__shell", script=f"cat {folder}/outside")
    sleeper = marker()
    agent.call("offline__shell", script=f"setsid sleep {sleeper} >/dev/null 2>&1 &")
    (pid,) = wait_for(lambda: processes(sleeper))
    if redoubt.cgroups():
        with open(f"/proc/{pid}/cgroup") as groups:
            assert agent.run in groups.read()
    assert "[[tool_servers.offline.egress]]" in agent.finish() and not processes(sleeper)
    assert [row["detail"]["tool_server"] for row in redoubt.log(kind="egress")] == [
        "offline",
        "online",
    ]


def test_p6_a_tool_server_does_not_see_the_workloads_login(redoubt, folder):
    profile = f'home = "{folder.name}"\n{server("mock")}'
    redoubt.run("echo token > ~/login", profile=profile)
    assert "No such file" in Agent(redoubt, profile).call("mock__shell", script="cat ~/login")
    assert redoubt.run("cat ~/login", profile=profile).stdout == "token\n"


def test_a_granted_name_that_matches_no_tool_is_reported(redoubt):
    agent = Agent(redoubt, server("mock", ["echo", "mock__shell", "sceret"]))
    agent.call("mock__echo")
    assert "must be its own: mock__shell, sceret" in agent.finish()


def test_m1_pages_are_followed_and_a_cursor_that_never_advances_is_reported(redoubt):
    names = ["a", "b", "c", "d", "e"]
    agent = Agent(redoubt, server("paged", tools=names, page=2) + server("stuck", stuck=True))
    assert "same cursor twice" in agent.call("stuck__echo")
    agent.call("paged__e")
    assert agent.tools() == [f"paged__{name}" for name in names]
    assert "the tool server stuck failed: its tool list never ends" in agent.finish()


def test_m2_noise_is_skipped_and_logged_within_a_cap(redoubt):
    agent = Agent(redoubt, server("noisy", noisy=True))
    for number in range(3):
        assert json.loads(agent.call("noisy__echo", n=number))["arguments"] == {"n": number}
    logged = [line for line in (redoubt.home / "logs/gateway.log").open() if agent.run in line]
    assert len(logged) == 20 and "\x1b" not in "".join(logged)


def test_m5_a_missing_and_a_silent_server_cost_only_their_own_tools(redoubt):
    missing = server("missing").replace('["python3"', '["no-such-server"')
    hidden = server("hidden").replace('["python3"', f'["{VENV}/bin/python"')
    agent = Agent(
        redoubt, server("good", ["echo"]) + missing + hidden + server("silent", silent=True)
    )
    agent.call("good__echo")
    assert agent.tools() == ["good__echo"]
    rows = {row["name"]: row for row in redoubt.json("status")["tool_servers"]}
    states = {"good": "ready", "missing": "failed", "hidden": "failed", "silent": "starting"}
    assert {name: row["state"] for name, row in rows.items()} == states
    assert "cannot run no-such-server" in rows["missing"]["detail"]
    assert f'read = ["{VENV}"]' in rows["hidden"]["detail"]
    assert "did not answer within" in agent.call("silent__echo")


def test_a_server_that_dies_mid_call_leaves_an_unknown_outcome(redoubt):
    agent = Agent(redoubt, server("mock"))
    assert "outcome is unknown" in agent.call("mock__echo", die=True)
    assert redoubt.outcome_of(redoubt.log(kind="tool")[0])["result"] == "unknown"
    assert len(agent.reached()) == 1 and "dying as asked" in agent.finish()


def test_m8_awkward_names_are_exposed_plainly_and_map_back(redoubt):
    tools = ["same", "a.b", "a_b", "x" * 63 + "1", "x" * 63 + "2"]
    profile = server("one", tools=tools) + server("two", tools=tools[::-1])
    listings = []
    for agent in (Agent(redoubt, profile), Agent(redoubt, profile)):
        for name in ("one__same", "two__same"):
            agent.call(name)
        listings.append(agent.tools())
    assert listings[0] == listings[1] and len(set(listings[0])) == 10
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in listings[0])
    answers = [json.loads(agent.call(name)) for name in listings[0]]
    reached = {(answer["server"], answer["tool"]) for answer in answers}
    assert reached == {(name, tool) for name in ("one", "two") for tool in tools}


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_c1_the_official_client_at_either_revision_reaches_servers_of_every_revision(redoubt, mode):
    revisions = {"old": "2024-11-05", "recent": "2025-11-25", "stateless": STATELESS}
    profile = "".join(
        server(name, ["echo"], revision=revision) for name, revision in revisions.items()
    )
    source = python(f"""
        import asyncio, json, os, mcp
        async def main():
            async with mcp.Client(os.environ["REDOUBT_MCP_URL"], mode="{mode}") as client:
                print(client.protocol_version)
                for name in {list(revisions)}:
                    result = await client.call_tool(name + "__echo", {{}})
                    print(json.loads(result.content[0].text)["server"])
                print(len((await client.list_tools()).tools))
        asyncio.run(main())
    """)[1:]
    ran = redoubt.run([VENV / "bin/python", *source], "--read", VENV, profile=profile)
    assert ran.stdout.split() == [STATELESS if mode == "auto" else "2025-11-25", *revisions, "3"]


def test_c1_a_header_that_disagrees_with_the_body_is_refused(redoubt):
    agent = Agent(redoubt, server("mock"))
    params = {"name": "mock__echo", "arguments": {}, "_meta": META}
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    right = {
        "MCP_Protocol_Version": STATELESS,
        "Mcp_Method": "tools/call",
        "Mcp_Name": "mock__echo",
    }
    for wrong in (
        {"Mcp_Name": "mock__shell"},
        {"Mcp_Method": "tools/list"},
        {"MCP_Protocol_Version": "2025-11-25"},
    ):
        assert agent.post(call, **right | wrong)["status"] == 400, wrong
    assert agent.reached() == [] and len(redoubt.log(kind="tool", decision="deny")) == 3
    assert agent.post(call, **right)["status"] == 200 and len(agent.reached()) == 1


def test_oversized_nested_and_malformed_requests_are_refused_and_the_door_goes_on(redoubt):
    agent = Agent(redoubt, server("mock"))

    def call_with(value):
        params = '{"name": "mock__echo", "arguments": {"a": ' + value + "}}"
        return agent.post(
            '{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": ' + params + "}"
        )

    assert call_with(json.dumps("x" * (5 << 20)))["status"] == 413
    assert "50000 JSON values" in call_with(json.dumps([0] * 60_000))["body"]
    agent.post(
        {
            "jsonrpc": "2.0",
            "id": 1,
            "method": "tools/call",
            "params": {"name": "x", "arguments": "{}"},
        }
    )
    assert redoubt.log(target="x")[0]["rule"] == "malformed"
    agent.call("ungranted", text="x" * (3 << 20))
    assert len(redoubt.log(target="ungranted")[0]["content"]) < 10_000
    for value in ("[" * 5000 + "]" * 5000, "{", "nope"):
        assert call_with(value)["status"] in (400, 415)
    assert agent.reached() == []
    assert call_with(json.dumps("x" * (3 << 20)))["status"] == 200
    assert len(redoubt.log(kind="tool", decision="allow")[0]["content"]["a"]) == 3 << 20


def test_a_restarted_gateway_serves_the_run_again(own):
    agent = Agent(own, server("mock"))
    agent.call("mock__echo")
    own.kill("gateway")
    assert agent.post({})["status"] == 503
    own("up")
    agent.call("mock__echo")
    assert len(agent.reached()) == 2
    assert own.log(decision="deny")[0]["rule"] == "door-unavailable"
