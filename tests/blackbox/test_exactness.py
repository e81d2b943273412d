"""A tool call passes as it was sent, within bounds, and a client's config means what it says."""

import json
import secrets
import shutil

import pytest
from harness import PROGRAMS, VENV, python, wait_for
from test_gateway import Agent, server
from test_token import curl, issue

LARGE = 123456789012345678901


def config(user, entry=None, **more):
    shutil.copy(PROGRAMS / "tool_server.py", user.work)
    script, tools = "tool_server.py", json.dumps({"tools": ["echo", "shell"]})
    entry = {"command": "python3", "args": [script, tools]} | (entry or {})
    path = user.user_home / "mcp.json"
    path.write_text(json.dumps({"mcpServers": {"mock": entry}} | more))
    return "--mcp-config", path


def test_c23_a_large_integer_reaches_the_tool_and_comes_back_as_it_was(redoubt):
    agent = Agent(redoubt, server("mock", tools=["echo", "raw"]))
    agent.call("mock__echo", n=LARGE, deep=[{"n": -LARGE}])
    assert agent.reached() == [["echo", {"n": LARGE, "deep": [{"n": -LARGE}]}]]
    result = {"content": [], "structuredContent": {"n": LARGE}}
    assert agent.ask("tools/call", name="mock__raw", arguments=result)["structuredContent"] == {
        "n": LARGE
    }
    assert redoubt.log(kind="tool")[0]["content"]["n"] == LARGE


def test_c23_a_condition_does_not_take_one_number_for_its_neighbour(redoubt):
    bound = 2**64
    agent = Agent(redoubt, server("mock", ["echo"], terms=f"when = 'args.n <= {bound}.0'"))
    agent.call("mock__echo", n=7)
    assert "Redoubt refused" in agent.call("mock__echo", n=bound + 1)
    assert agent.reached() == [["echo", {"n": 7}]]


def test_c14_a_condition_that_costs_too_much_denies_the_call(redoubt):
    condition = "when = 'args.xs.all(a, args.xs.all(b, a + b >= 0))'"
    agent = Agent(redoubt, server("mock", ["echo"], terms=condition))
    assert '"tool": "echo"' in agent.call("mock__echo", xs=list(range(50)))
    assert "Redoubt refused" in agent.call("mock__echo", xs=list(range(5000)))
    denied = redoubt.log(kind="tool")[-1]
    assert "1,000,000 turns" in denied["detail"]["reason"] and len(agent.reached()) == 1


@pytest.mark.parametrize(
    ("entry", "more", "tools"),
    [
        ({}, {}, ["mock__echo", "mock__shell"]),
        ({"enabled": False}, {}, []),
        ({}, {"mcp": {"excluded": ["mock"]}}, []),
        ({}, {"permissions": {"deny": ["mcp__mock__shell"]}}, ["mock__echo"]),
        *(({key: ["echo"]}, {}, ["mock__echo"]) for key in ("tools", "allowedTools")),
        *(({key: ["shell"]}, {}, ["mock__echo"]) for key in ("disabled_tools", "excludeTools")),
    ],
    ids=str,
)
def test_c25_what_a_config_rules_out_is_neither_listed_nor_run(redoubt, entry, more, tools):
    agent = Agent(redoubt, "", *config(redoubt, entry, **more))
    assert [it for it in agent.tools() if it.startswith("mock__")] == tools
    agent.call("mock__shell", script="touch ran")
    assert (redoubt.work / "ran").exists() == ("mock__shell" in tools)


def test_c25_a_key_that_is_not_understood_is_never_dropped_silently(redoubt):
    assert "colour" in redoubt.run("true", *config(redoubt, {"colour": "red"})).stderr
    refused = redoubt.run("true", *config(redoubt, {"toolFilter": "echo"}), code=125)
    assert "toolFilter" in refused.stderr


def test_c26_the_ledger_has_the_names_of_a_configs_values_and_no_credential_of_a_command(redoubt):
    values = [secrets.token_hex(8) for _ in range(6)]
    env = {"X": f"Bearer {values[0]}", "DB": values[1], "DSN": f"Server=db;Password={values[2]}"}
    flags = config(redoubt, {"env": env})
    seen = Agent(redoubt, "", *flags).call("mock__shell", script="echo $DB >seen")
    assert (redoubt.work / "seen").read_text() == values[1] + "\n", seen
    command = ["echo", "--api-key", values[4], f"--token={values[3]}"]
    command += [f"postgres://me:{values[5]}@db/x"]
    assert values[4] in redoubt.run(command).stdout
    recorded = json.dumps(redoubt.log())
    assert [it for it in values if it in recorded] == []
    assert "DSN" in recorded and "--api-key" in recorded


BRIDGED = """
    import json, subprocess
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    bridge = subprocess.Popen(["/.redoubt-init", "mcp"], **pipes)
    call = {"name": "mock__echo", "arguments": {"text": "x" * 5_000_000, "id": 1}}
    for request in (
        {"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": call},
        {"method": "tools/call", "params": call, "jsonrpc": "2.0", "id": "last"},
    ):
        print(json.dumps(request), file=bridge.stdin, flush=True)
        print(bridge.stdout.readline(), end="")
"""


def test_c28_a_call_that_is_too_large_for_the_bridge_is_answered_under_its_id(redoubt):
    said = redoubt.run(python(BRIDGED), profile=server("mock")).stdout.splitlines()
    answers = [json.loads(line) for line in said]
    assert [it["id"] for it in answers] == [7, "last"]
    assert all("4 MiB" in it["error"]["message"] for it in answers)
    wait_for(lambda: len(redoubt.log(decision="deny")) == 2)


@pytest.mark.parametrize("door", ["gateway", "egress"])
@pytest.mark.parametrize("where", ["inside", "outside"])
def test_c28_a_header_that_is_too_long_is_answered_with_the_bound_and_recorded(
    redoubt, origin, door, where
):
    (redoubt.work / "header").write_text("x-long: " + "x" * 200_000)
    url = "$REDOUBT_MCP_URL" if door == "gateway" else origin.url("hello")
    profile = origin.grant() + "\n" + server("mock")

    def refusals():
        return [
            it for it in redoubt.log(scope="/", decision="deny") if "KiB" in it["detail"]["reason"]
        ]

    before = len(refusals())
    if where == "inside":
        said = redoubt.run(f"curl -si -H @header {url}", profile=profile).stdout
    else:
        token = issue(redoubt, profile)
        url = token["env"].get(url[1:], url)
        shown = ["-H", f"authorization: Bearer {token['token']}"]
        said = curl(redoubt, token, "-i", *shown, "-H", "@header", url).communicate()[0]
    assert " 431 " in said and "KiB" in said
    wait_for(lambda: len(refusals()) > before)


OVER_HTTP2 = """
    import grpc, os, sys, urllib.parse
    if sys.argv[1] == "gateway":
        channel = grpc.insecure_channel(urllib.parse.urlsplit(os.environ["REDOUBT_MCP_URL"]).netloc)
    else:
        channel = grpc.secure_channel(sys.argv[1], grpc.ssl_channel_credentials())
    try:
        channel.unary_unary("/redoubt.v1.Tools/List")(b"", metadata=[("x-long", "x" * 200_000)])
    except grpc.RpcError as error:
        print(error.details())
"""


@pytest.mark.parametrize("door", ["gateway", "egress"])
def test_c28_a_header_that_is_too_long_is_recorded_over_http2_too(trusting, site, door):
    to = door if door == "gateway" else f"origin.test:{site.port}"
    profile = site.grant() + '\npaths = ["/*"]\n' + server("mock")
    command = [VENV / "bin/python", *python(OVER_HTTP2)[1:], to]
    said = trusting.run(command, "--read", VENV, profile=profile).stdout
    assert ("128 KiB" if door == "gateway" else "400") in said
    (refusal,) = wait_for(lambda: trusting.log(decision="deny"))
    assert "128 KiB" in refusal["detail"]["reason"]
