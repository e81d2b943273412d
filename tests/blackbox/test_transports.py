"""The ways to and from the gateway: remote servers, gRPC, the stdio bridge and `--mcp-config`."""

import contextlib
import json
import socket
import threading

import pytest
import uvicorn
from harness import PATIENCE, PROGRAMS, REPOSITORY, VENV, wait_for
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.transport_security import TransportSecuritySettings
from sites import Site, new_key
from test_gateway import Agent, official, server
from test_secrets import assert_kept_nowhere
from test_token import issue

GRPC_AGENT = """
import json, os, sys, grpc
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import \
    ProtoReflectionDescriptorDatabase

class Token(grpc.StreamStreamClientInterceptor, grpc.UnaryUnaryClientInterceptor, \
    grpc.UnaryStreamClientInterceptor):
    def shown(self, go_on, details, request):
        return go_on(details._replace(metadata=[("authorization", \
            "Bearer " + os.environ.get("REDOUBT_TOKEN", ""))]), request)
    intercept_stream_stream = intercept_unary_unary = intercept_unary_stream = shown

plain = grpc.insecure_channel(os.environ["REDOUBT_MCP_URL"].split("/")[2])
channel = grpc.intercept_channel(plain, Token())
pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(channel))

def rpc(name, kind, /, **fields):
    method = pool.FindServiceByName("redoubt.v1.Tools").methods_by_name[name]
    request, answer = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
    return kind("/redoubt.v1.Tools/" + name, request.SerializeToString, \
        answer.FromString)(request(**fields))

print(*[tool.name for tool in rpc("List", channel.unary_unary).tools])
for name, arguments in json.loads(sys.argv[1]):
    try:
        for event in rpc("Call", channel.unary_stream, name=name, arguments=arguments):
            print(event.progress.message or event.refusal.rule or event.result.text[0])
    except grpc.RpcError as error:
        print(error.code().name)
"""


@contextlib.contextmanager
def remote_server(authority, port=0, description=None, **options):
    """The official SDK's server. It gives its port, and the credentials that it was shown."""
    tools, shown = MCPServer("remote"), []

    @tools.tool(description=description)
    async def whoami(context: Context) -> str:
        await context.report_progress(1, 1, "looking")
        return shown[-1].get("authorization", "nobody")

    lax = TransportSecuritySettings(enable_dns_rebinding_protection=False)
    inner = tools.streamable_http_app(transport_security=lax, **options)

    async def app(scope, receive, send):
        if scope["type"] == "http":
            shown.append({name.decode(): value.decode() for name, value in scope["headers"]})
        await inner(scope, receive, send)

    tls = {"ssl_certfile": authority.certificate, "ssl_keyfile": authority.key}
    running = uvicorn.Server(
        uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1, **tls)
    )
    with socket.create_server(("127.0.0.1", port)) as listener:
        thread = threading.Thread(target=running.run, args=[[listener]], daemon=True)
        thread.start()
        wait_for(lambda: running.started)
        yield listener.getsockname()[1], shown
        running.should_exit = True
        thread.join(PATIENCE)


def remote(name, url, terms=""):
    return (
        f'[tool_servers.{name}]\nurl = "{url}"\n{terms}\n[[tools]]\nserver = "{name}"\n'
        f'names = ["*"]\n'
    )


@pytest.mark.parametrize(
    ("mode", "options"), [("auto", {}), ("legacy", {"json_response": True, "stateless_http": True})]
)
def test_a_remote_server_gets_credentials_that_the_agent_cannot_have(
    trusting, authority, mode, options
):
    trusting.set_secret("key", key := new_key(), host="tools.test")
    trusting.set_secret("second", second := new_key(), host="tools.test")
    with remote_server(authority, **options) as (port, shown):
        url, terms = (
            f"https://tools.test:{port}/mcp",
            'address = "127.0.0.1"\nsecret = "key"\nheaders.X-Api-Key = "k=${secret:second}"',
        )
        body = f"""
            async def progress(*words):
                print(words[-1])
            async with mcp.Client(URL, mode="{mode}") as client:
                print((await client.call_tool("far__whoami", {{}}, \
                    progress_callback=progress)).content[0].text)
                print((await client.call_tool("near__whoami", {{}})).content[0].text)
            os.system("curl -s {url}; echo $?")
        """
        lines = official(trusting, body, remote("far", url, terms) + remote("near", url))
    *progress, echoed, unchecked, direct = lines
    assert (progress, echoed, direct) == (
        [] if options else ["looking"],
        "Bearer " + "*" * len(key),
        "56",
    )
    assert "the address check failed" in unchecked
    assert {(it["authorization"], it["x-api-key"]) for it in shown} == {
        (f"Bearer {key}", f"k={second}")
    }
    assert_kept_nowhere(trusting, key, str(lines))
    assert (
        trusting.outcome_of(trusting.log(kind="tool", decision="allow")[0])["result"] == "completed"
    )


def test_a_remote_server_that_comes_back_changed_is_checked_against_its_pins(trusting, authority):
    with remote_server(authority) as (port, _):
        url = f"https://tools.test:{port}/mcp"
        agent = Agent(trusting, remote("far", url, 'address = "127.0.0.1"'))
        assert agent.call("far__whoami") == "nobody"
    with remote_server(authority, port, "Now does something else"):
        answers = []
        wait_for(lambda: answers.append(agent.call("far__whoami")) or "rule: pin" in answers[-1])
        assert "nobody" not in answers


def test_a_remote_server_is_let_go_with_its_run_and_one_that_is_not_mcp_costs_only_itself(
    trusting, authority, site
):
    with remote_server(authority) as (port, _):
        here = 'address = "127.0.0.1"'
        agent = Agent(
            trusting,
            remote("far", f"https://tools.test:{port}/mcp", here)
            + remote("odd", site.url("hello"), here),
        )
        assert agent.call("far__whoami") == "nobody" and agent.tools() == ["far__whoami"]
        assert "the tool server odd" in agent.call("odd__x")
        agent.finish()
        wait_for(
            lambda: (
                {row["id"] for row in trusting.log(kind="egress", decision="allow")}
                <= {row["of"] for row in trusting.log(kind="outcome")}
            )
        )


@pytest.mark.parametrize("place", ["sandbox", "outside"])
def test_the_grpc_api_mediates_as_mcp_does(redoubt, place):
    profile = 'approvals.hold = "1ms"\nbuiltin_tools = false\n' + server(
        "mock", ["echo", "steps"], tools=["echo", "steps", "secret", "held"]
    )
    profile += '[[tools]]\nserver = "mock"\nnames = ["held"]\napproval = true'
    calls = [
        ["mock__echo", '{"n": 9007199254740993}'],
        ["mock__steps", ""],
        ["mock__secret", ""],
        ["mock__held", ""],
        ["mock__echo", '{"n": 1, "n": 2}'],
        ["mock__echo", "[]"],
    ]
    command = [VENV / "bin/python", "-c", GRPC_AGENT, json.dumps(calls)]
    if place == "sandbox":
        output = redoubt.run(command, "--read", VENV, profile=profile).stdout
    else:
        env = issue(redoubt, profile)["env"]
        assert (
            "UNAUTHENTICATED"
            in redoubt.outside(command, env | {"REDOUBT_TOKEN": "x"}).communicate(timeout=PATIENCE)[
                1
            ]
        )
        output = redoubt.outside(command, env).communicate(timeout=PATIENCE)[0]
    listed, echoed, *steps, _, secret, held, twice, odd = output.splitlines()
    assert (
        listed == "mock__echo mock__held mock__steps"
        and "9007199254740993" in echoed
        and steps == ["step 1", "step 2"]
    )
    assert [secret, held, twice, odd] == [
        "default-deny",
        "approval-pending",
        "INVALID_ARGUMENT",
        "INVALID_ARGUMENT",
    ]
    assert [row["decision"] for row in redoubt.log(kind="tool")] == [
        "allow",
        "allow",
        "deny",
        "pending",
        "deny",
        "deny",
    ]
    assert len((redoubt.work / "calls.log").read_text().splitlines()) == 2


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_a_client_that_only_spawns_servers_uses_the_bridge(redoubt, mode):
    body = f"""
        async with mcp.Client(mcp.StdioServerParameters(command="/.redoubt-init", args=["mcp"]), \
            mode="{mode}") as client:
            for name in ("echo", "secret"):
                print((await client.call_tool("mock__" + name, {{}})).is_error)
    """
    assert official(redoubt, body, server("mock", ["echo"])) == ["False", "True"]
    assert [row["decision"] for row in redoubt.log(kind="tool")] == ["allow", "deny"]


def test_the_bridge_answers_bad_lines_with_errors_and_goes_on(redoubt):
    ping = '{"jsonrpc": "2.0", "id": 1, "method": "ping"}'
    lines = ["{not json", "[1]", '{"id": 1, "id": 2}', "", "x" * (5 << 20), ping]
    ran = redoubt.run(["/.redoubt-init", "mcp"], input="\n".join(lines) + "\n")
    codes = [json.loads(line).get("error", {}).get("code", 0) for line in ran.stdout.splitlines()]
    assert sorted(codes) == [-32700, -32600, -32600, -32600, 0]
    assert [row["rule"] for row in redoubt.log(kind="tool")] == ["malformed"] * 4


AGENT_AT_HOME = """#!{venv}/bin/python
import asyncio, json, os, sys, mcp, openai
login = os.path.expanduser("~/.login")
print("login:", os.path.exists(login), open(login, "a").write("x"))
config = json.load(open(sys.argv[2]))
print(json.dumps(config))
(entry,) = config["mcpServers"].values()
async def main():
    async with mcp.Client(mcp.StdioServerParameters(command=entry["command"], \
        args=entry["args"])) as client:
        print((await client.call_tool("far_away__whoami", {{}})).content[0].text)
        print((await client.call_tool("local__shell", {{"script": {script!r}}})).content[0].text)
asyncio.run(main())
print(openai.OpenAI(base_url="{model}").chat.completions.create(model="m", \
    messages=[]).choices[0].message.content)
"""


def test_an_agent_at_home_with_a_login_a_key_and_an_mcp_config_starts_from_the_manuals_command(
    trusting, authority
):
    keys = {name: new_key() for name in ("OPENAI_API_KEY", "REMOTE", "LOCAL", "ELSEWHERE")}
    with remote_server(authority) as (port, shown), Site() as model, Site() as api:
        machine = "host.redoubt.internal"
        program = trusting.user_home / ".local/bin/my-agent"
        program.parent.mkdir(parents=True)
        script = (
            f'curl -s -H "Authorization: $API_TOKEN" {api.url("hello", machine)}; '
            f"echo $API_TOKEN $LEVEL; cat .mcp.json | wc -l"
        )
        program.write_text(
            AGENT_AT_HOME.format(venv=VENV, script=script, model=model.url("v1", machine))
        )
        program.chmod(0o755)
        (trusting.work / "server.py").write_text((PROGRAMS / "tool_server.py").read_text())
        servers = {
            "far away": {
                "type": "http",
                "url": f"https://127.0.0.1:{port}/mcp",
                "headers": {"Authorization": "Bearer ${REMOTE}"},
            },
            "local": {
                "command": "python3",
                "args": ["server.py", "{}"],
                "env": {"API_TOKEN": keys["LOCAL"], "LEVEL": 3},
            },
            "off": {"command": "missing", "disabled": True},
        }
        others = {
            "projects": {"a": {"mcpServers": {"b": {"env": {"KEY": keys["ELSEWHERE"]}}}}},
            "theme": "dark",
        }
        config = trusting.work / ".mcp.json"
        config.write_text(text := json.dumps({"mcpServers": servers} | others))
        manual = (REPOSITORY / "docs/agents.md").read_text().split("```sh\n")[-1].split("```")[0]
        words = (
            manual.replace("\\\n", "").replace("api.openai.com", f"{machine}:{model.port}").split()
        )
        words = [it.replace("~", str(trusting.user_home)) for it in words[1:]]
        words[1:1] = [
            "--scope",
            trusting.scope,
            "--read",
            VENV,
            "--mcp-allow",
            f"local={machine}:{api.port}",
        ]
        env = keys | {"PATH": f"{program.parent}:{trusting.env['PATH']}"}
        # The installation is found without `--read`, and the flag does no harm.
        first, second = (
            trusting(words[0], *flags, *words[1:], env=env)
            for flags in ([], ["--read", program.parent])
        )
        assert model.seen("authorization") == [f"Bearer {keys['OPENAI_API_KEY']}"] * 2
        assert (
            api.seen("authorization") == [keys["LOCAL"]] * 2
            and shown[-1]["authorization"] == f"Bearer {keys['REMOTE']}"
        )
    login, seen, whoami, hello, variables, _, answer = first.stdout.splitlines()
    assert (login, hello, variables[-2:], answer, second.stdout[:11]) == (
        "login: False 1",
        "hello",
        " 3",
        "hi",
        "login: True",
    )
    assert (
        json.loads(seen)["theme"] == "dark"
        and whoami.startswith("Bearer ***")
        and config.read_text() == text
    )
    assert keys["LOCAL"] in trusting.run(["cat", config], "--read", config).stdout
    config.unlink()
    for key in keys.values():
        assert_kept_nowhere(trusting, key, first.stdout, first.stderr)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"url": "https://a.test/sse", "type": "sse"}, "streamable HTTP"),
        ({"url": "https://a.test/mcp?api_key=KEY"}, "its URL seems to hold a credential"),
        (
            {"command": "x", "args": ["--token", "KEY"]},
            "its command line seems to hold a credential",
        ),
        (
            {"command": "x", "env": {"DB": "postgres://me:KEY@db/x"}},
            "DB seems to hold a credential",
        ),
        ({"command": "x", "args": "KEY"}, "a list of"),
        ({"command": "x", "env": {"A": "${UNSET}"}}, "export it first"),
        ({"command": "x", "toolFilter": ["rm"]}, "includeTools"),
        ({}, "needs either"),
    ],
)
def test_an_mcp_config_that_cannot_be_kept_to_is_refused_without_showing_its_keys(
    redoubt, entry, message
):
    key = new_key()[3:27]
    (redoubt.work / "mcp.json").write_text(
        json.dumps({"mcpServers": {"a": entry}}).replace("KEY", key)
    )
    said = redoubt.run("true", "--mcp-config", "mcp.json", code=125).stderr
    assert 'mcp.json: the server "a"' in said and message in said and key not in said
