"""Agents that Redoubt did not start, at the doors' own ports."""

import base64
import json
import socket
import subprocess
from urllib.parse import urlsplit

from harness import PATIENCE, VENV, marker, processes, wait_for
from test_gateway import server

MCP_AGENT = """
import asyncio, json, os, sys
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared._httpx_utils import create_mcp_http_client

async def main():
    headers = {"Authorization": "Bearer " + os.environ["REDOUBT_TOKEN"]}
    url, http = os.environ["REDOUBT_MCP_URL"], create_mcp_http_client(headers=headers)
    async with Client(streamable_http_client(url, http_client=http)) as client:
        print(*[tool.name for tool in (await client.list_tools()).tools], flush=True)
        print((await client.call_tool("mock__shell", {"script": sys.argv[1]})).content[0].text)

asyncio.run(main())
"""


def issue(redoubt, profile, *flags):
    return redoubt.json(
        "token", "issue", "--scope", redoubt.scope, "--profile", redoubt.profile(profile), *flags
    )


def curl(redoubt, token, *words):
    return redoubt.outside(["curl", "-sN", *words], token["env"])


def connect(token):
    door = urlsplit(token["proxy"])
    connection = socket.create_connection((door.hostname, door.port), PATIENCE)
    return connection, connection.makefile("rb")


def basic(token):
    return "Proxy-Authorization: Basic " + base64.b64encode(f"x:{token}".encode()).decode() + "\r\n"


def answer(reader):
    status = int(reader.readline().split()[1])
    lines = iter(lambda: reader.readline().decode().strip(), "")
    headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
    return status, headers, reader.read(int(headers.get("content-length", 0)))


def test_e5_a_connect_without_credentials_is_challenged_and_then_let_in_on_the_same_socket(
    redoubt, origin
):
    token = issue(redoubt, origin.grant())
    (connection, reader), request = (
        connect(token),
        f"CONNECT origin.test:{origin.port} HTTP/1.1\r\n",
    )
    for credentials in ("", basic(token["token"][:-4] + "AAAA")):
        connection.sendall(f"{request}{credentials}\r\n".encode())
        status, headers, body = answer(reader)
        assert status == 407 and headers["proxy-authenticate"].startswith("Basic ") and body
    connection.sendall(f"{request}{basic(token['token'])}\r\n".encode())
    assert answer(reader)[0] == 200
    connection.sendall(b"GET /hello HTTP/1.1\r\nHost: origin.test\r\n\r\n")
    assert answer(reader)[2] == b"hello\n"
    (record,) = redoubt.log(kind="egress")
    assert (record["run"], record["detail"]["sandboxed"]) == (token["run"], False)
    assert token["token"] not in redoubt("--json", "audit", "log").stdout


def test_the_printed_variables_work_in_a_shell_and_the_profile_still_decides(redoubt, origin):
    words = [
        "token",
        "issue",
        "--scope",
        redoubt.scope,
        "--profile",
        redoubt.profile(origin.grant()),
    ]
    issued = redoubt(*words)
    assert "NOT SANDBOXED" in issued.stderr
    urls = f"{origin.url('hello')} {origin.url('hello', 'other.test')}"
    script = f"{issued.stdout}\ncurl -s {urls}"
    said = subprocess.check_output(["sh", "-c", script], env=redoubt.env, text=True)
    assert said.startswith("hello\nRedoubt refused this") and len(origin.requests) == 1
    assert "Proxy-Authorization" not in origin.requests[0][1]


def test_one_agents_token_does_not_carry_anothers_request_on_a_shared_connection(redoubt, origin):
    token = issue(redoubt, origin.grant())
    (connection, reader), request = connect(token), f"GET {origin.url('hello')} HTTP/1.1\r\n"
    for credentials, status in (
        (basic(token["token"]), 200),
        ("", 403),
        (basic(token["token"]), 200),
    ):
        connection.sendall(f"{request}{credentials}\r\n".encode())
        assert answer(reader)[0] == status
    assert len(origin.requests) == 2


def test_f2_revoking_a_token_cuts_its_stream_alone_and_a_freeze_cuts_the_rest(redoubt, origin):
    tokens = [issue(redoubt, origin.grant()) for _ in range(2)]
    revoked, frozen = streams = [curl(redoubt, it, origin.url("forever")) for it in tokens]
    assert [it.stdout.readline() for it in streams] == ["tick\n"] * 2
    redoubt("token", "revoke", tokens[0]["id"])
    assert revoked.wait(PATIENCE) != 0
    assert [frozen.stdout.readline() for _ in range(10)] == ["tick\n"] * 10
    report = redoubt.freeze()
    assert tokens[1]["run"] in report["run_ids"] and frozen.wait(PATIENCE) != 0
    redoubt("thaw", report["id"])
    for token in tokens:
        assert "Do not try again" in curl(redoubt, token, origin.url("hello")).stdout.read()
    assert [row["target"] for row in redoubt.log(kind="token")] == ["issue", "issue", "revoke"]


def test_a_token_ends_with_its_time_and_takes_its_stream_along(redoubt, origin):
    token = issue(redoubt, origin.grant(), "--ttl", "4s")
    assert curl(redoubt, token, origin.url("forever")).wait(PATIENCE / 2) is not None
    assert "has expired" in curl(redoubt, token, origin.url("hello")).stdout.read()
    assert "CHECK THE ID" in redoubt("token", "revoke", token["id"] + "0", code=4).stdout
    assert "90 days" in redoubt("token", "issue", "--ttl", "91d", code=1).stderr
    assert "need a sandbox" in redoubt("token", "issue", "--home", "kept", code=1).stderr


def test_the_official_client_calls_a_sandboxed_tool_with_a_token_until_a_freeze(redoubt):
    token, sleeper = issue(redoubt, server("mock", ["shell"])), marker()
    (redoubt.user_home / "private").write_text("secret")

    def agent(script):
        return redoubt.outside([VENV / "bin/python", "-c", MCP_AGENT, script], token["env"])

    said, errors = agent(f"echo made > file; cat file {redoubt.user_home}/private").communicate(
        timeout=PATIENCE
    )
    assert said.startswith("mock__shell\nmade\n") and "secret" not in said, errors
    assert (redoubt.work / "file").exists()
    request = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/list"})
    assert (
        curl(redoubt, token, "-w%{http_code}", "-d", request, token["mcp_url"])
        .stdout.read()
        .endswith("401")
    )

    agent(f"sleep {sleeper}")
    wait_for(lambda: processes(sleeper))
    assert redoubt.freeze()["run_ids"] == [token["run"]] and not processes(sleeper)
