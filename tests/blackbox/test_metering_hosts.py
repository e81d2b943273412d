"""A meter is chosen for any host that serves a model, and all other traffic goes on as before."""

import json
import random
import socketserver

import pytest
from harness import PATIENCE, VENV, postgres_programs, python, require_root, wait_for
from makers import SAID, Client, Maker, calls
from mocks import Relay, Sink
from sites import bare_repository
from test_approvals import AT_ONCE, Shell
from test_inspection import grant
from test_metering import post
from test_tcp import ssh_server

DOLLAR = 10**9
BUDGET = '[limits]\nspend = "3 USD"\n'
CHAT = {"model": "gpt-4o", "messages": SAID}
# Its output is 1 USD, at the 10 USD for a million tokens that gpt-4o costs.
A_DOLLAR = CHAT | {"max_tokens": 100_000}
ROOMY = '[prices."gpt-4o"]\ninput = "0 USD"\noutput = "10 USD"\nmax_output = 100000\n'


def ten_calls(url, flags=""):
    call = f"curl -s {flags} -o /dev/null -w '%{{http_code}} ' -d '{json.dumps(A_DOLLAR)}' {url}"
    return f"for it in $(seq 10); do {call}; done"


@pytest.mark.parametrize("way", ["tls", "plain", "tunnel", "socks", "forward"])
def test_m4_ten_calls_of_a_dollar_do_not_pass_a_budget_of_three_on_a_host_with_no_meter(
    trusting, authority, way
):
    with Maker(authority if way in ("tls", "socks") else None) as maker:
        maker.length, url = 10**6, maker.url("v1/chat/completions")
        flags = {"tunnel": "-p", "socks": '-x "socks5h://${HTTP_PROXY#*//}"'}.get(way, "")
        url = "http://localhost:8080/v1/chat/completions" if way == "forward" else url
        granted, script = maker.grant() + "forward = 8080\n", ten_calls(url, flags)
        ran = trusting.run(script, profile=granted + BUDGET + ROOMY)
        assert ran.stdout.split() == ["200"] * 3 + ["402"] * 7
        assert [it["cost_nano_usd"] for it in calls(trusting)] == maker.cost(0, 10) == [DOLLAR] * 3
        ran = trusting.run(script, profile=f'{granted}meter = "none"\n{BUDGET}{ROOMY}')
        assert ran.stdout.split() == ["200"] * 10 and len(calls(trusting)) == 3
        assert "nothing counts against limits.spend" in ran.stderr


def test_m4_on_the_webs_own_port_no_tunnel_is_opened_first_and_other_protocols_still_pass(
    trusting, authority
):
    require_root()
    address = f"127.{random.randrange(1, 255)}.{random.randrange(255)}.2"

    class OnPort443:
        def server_bind(self):
            self.server_address = (address, 443)
            socketserver.TCPServer.server_bind(self)

    profile = f'[[egress]]\nhost = "origin.test"\naddress = "{address}"\n{BUDGET}{ROOMY}'
    with type("WebMaker", (OnPort443, Maker), {})(authority) as maker:
        maker.length = 10**6
        ran = trusting.run(ten_calls(maker.url("v1/chat/completions")), profile=profile)
    assert ran.stdout.split() == ["200"] * 3 + ["402"] * 7
    assert {it["detail"]["method"] for it in trusting.log(kind="egress")} == {"POST"}
    address = address[:-1] + "3"
    profile = f'[[egress]]\nhost = "origin.test"\naddress = "{address}"\n{BUDGET}'
    with type("WebSink", (OnPort443, Sink), {})():
        connect = "/.redoubt-init connect origin.test 443"
        assert (
            trusting.run(f"echo SSH-2.0-x | {connect}", profile=profile).stdout == "welcome\n10\n"
        )
        silent = trusting.attach(connect, profile=profile)
        assert silent.first_line == "welcome"


def test_m4_a_scopes_budget_that_is_set_later_counts_a_running_agent_and_one_with_a_token(
    trusting, maker
):
    client = Client(trusting, maker, limits="")
    assert client.post("v1/chat/completions", CHAT)[0] == 200 and client.calls() == []
    profile = trusting.profile(maker.grant())
    env = trusting.json("token", "issue", "--scope", trusting.scope, "--profile", profile)["env"]
    trusting("quota", "set", trusting.scope, "--tokens", "1000")
    assert client.post("v1/chat/completions", CHAT)[0] == 200
    outsider = trusting.outside(["sh", "-c", post(maker, **CHAT)], env)
    assert outsider.communicate(timeout=PATIENCE)[0].endswith("200")
    assert [it["tokens"] for it in calls(trusting)] == [sum(it) for it in maker.used[1:]]


def test_m4_a_budget_that_is_set_later_cuts_a_tunnel_of_web_traffic_and_no_other(redoubt):
    with Sink() as web, Sink() as other:
        tunnels = []
        for sink, line in [(web, "GET / HTTP/1.1"), (other, "SSH-2.0-tests.")]:
            command = ["/.redoubt-init", "connect", "origin.test", str(sink.port)]
            tunnels.append(redoubt.attach(command, profile=sink.grant()))
            print(line, file=tunnels[-1].stdin, flush=True)
        wait_for(lambda: web.received == other.received == 15)
        redoubt("quota", "set", redoubt.scope, "--spend", "$1")
        for tunnel in tunnels:
            print("after", file=tunnel.stdin, flush=True)
        wait_for(lambda: other.received == 21)
        assert web.closed.wait(PATIENCE) and web.received == 15


def test_m4_git_pip_a_chat_service_ssh_and_psql_all_work_under_a_budget(trusting, site, folder):
    repository = bare_repository(folder)
    site.repositories = str(folder)
    with (
        ssh_server(repository) as port,
        Relay(trusting.home / "postgres/.s.PGSQL.5432") as database,
    ):
        script = f"""
            set -e
            git clone -q {site.url("git/repository.git")} web && cd web
            head -c 3000000 /dev/urandom >large && git add . && git commit -qm Large && git push -q
            {VENV}/bin/pip download -q --no-cache-dir --index-url {site.url("simple")} tiny
            curl -sf --json '{{"text": "hi", "model": "estate"}}' {site.url("rooms/1/messages")}
            curl -sf -d 'Body=hi' {site.url("rooms/a%20b/messages/")}
            export GIT_SSH_COMMAND='ssh -o StrictHostKeyChecking=accept-new'
            git ls-remote -q ssh://git@origin.test:{port}/repository main | wc -l
            {postgres_programs()}/psql -h localhost -U postgres -XAtc 'SELECT 6 * 7'
        """
        grants = site.grant() + grant(port, "") + grant(database.port, "forward = 5432\n")
        flags = ["--read", VENV, "--read", postgres_programs().parent]
        ran = trusting.run(script, *flags, profile=grants + BUDGET)
    assert ran.stdout.split() == ["hello", "hello", "1", "42"]
    assert trusting.log(kind="egress", decision="deny") == [] and calls(trusting) == []


def test_m4_inspection_for_a_budget_makes_no_effect_or_approval_looser(trusting, maker):
    client = Client(trusting, maker)
    client.post("v1/chat/completions", CHAT)
    client.shell(f"curl -s {maker.url('hello')}")
    assert {it["detail"]["effect"] for it in trusting.log(kind="egress")} == {"write"}
    held = f"{AT_ONCE}{maker.grant()}approval = true\n{BUDGET}"
    Shell(trusting, held)(post(maker, **CHAT))
    assert trusting.pending() and len(maker.used) == 1


def test_m4_a_request_that_may_bill_and_that_no_meter_reads_is_refused(trusting, maker):
    attempts = [
        ("v1/images/generations", {"prompt": "a fort"}),
        ("v1/chat/completions/", CHAT),
        ("v1/%6dessages", CHAT),
        ("api/chat", CHAT),
        ("v1/messages", b'{"model": "claude-opus-5", "messages": [], "top_p": NaN}'),
        ("v1/messages", json.dumps(CHAT).encode("utf-16")),
    ]
    client = Client(trusting, maker)
    for path, body in attempts:
        status, said = client.post(path, body)
        assert status == 403 and "cannot be metered" in said, path
    disguise = "-X GET -H 'X-HTTP-Method-Override: POST'"
    assert client.post("v1/chat/completions", CHAT, flags=disguise)[0] == 403
    metered, path = Client(trusting, maker, terms='meter = "gemini"\n'), "v1/m:generateContent"
    assert metered.post(f"{path}?%24httpMethod=POST", GEMINI, flags="-X DELETE")[0] == 403
    assert maker.bodies == []
    client = Client(trusting, maker, terms='meter = "none"\n')
    assert {client.post(path, body)[0] for path, body in attempts} == {200}


@pytest.mark.parametrize("terms", ["", 'meter = "openai"\n'])
def test_m4_a_call_that_claims_to_open_a_websocket_is_counted(trusting, maker, terms):
    client = Client(trusting, maker, terms=terms)
    claim = "--http1.1 -H 'Connection: Upgrade' -H 'Upgrade: websocket'"
    assert client.post("v1/responses", {"model": "gpt-4o", "input": "hi"}, flags=claim)[0] == 200
    assert client.costs() == maker.cost(2.5, 10)


def test_m6_a_cap_that_a_provider_could_ignore_is_not_relied_on(trusting, maker):
    client = Client(trusting, maker, 'spend = "$0.01"')
    for own in ({"max_completion_tokens": 7}, {"max_tokens": 0}):
        client.post("v1/chat/completions", CHAT | own)
    ignored, zero = maker.asked()
    assert ignored["max_tokens"] == 7 and 0 < zero["max_tokens"] < 1000


VERTEX = "v1/projects/p/locations/l/publishers"
CLAUDE = {"messages": SAID, "max_tokens": 99}
GEMINI = {"contents": [{"parts": [{"text": "hi"}]}]}
PROVIDERS = [
    (
        "team.openai.azure.com",
        "openai/deployments/gpt-4o/chat/completions",
        CHAT | {"model": "gpt-5-nano"},
        (2.5, 10),
    ),
    (
        "aiplatform.googleapis.com",
        f"{VERTEX}/anthropic/models/claude-haiku-4-5@20251001:rawPredict",
        CLAUDE,
        (1, 5),
    ),
    (
        "us-east5-aiplatform.googleapis.com",
        f"{VERTEX}/anthropic/models/claude-opus-5-5:streamRawPredict",
        CLAUDE | {"stream": True},
        (4.4, 22),
    ),
    (
        "aiplatform.googleapis.com",
        f"{VERTEX}/google/models/gemini-2.5-pro:streamGenerateContent",
        GEMINI,
        (1.25, 10),
    ),
    (
        "generativelanguage.googleapis.com",
        "v1beta/openai/chat/completions",
        CHAT | {"model": "gemini-2.5-flash"},
        (0.3, 2.5),
    ),
    (
        "openrouter.ai",
        "api/v1/chat/completions",
        CHAT | {"model": "anthropic/claude-sonnet-4.5"},
        (3, 15),
    ),
    (
        "api.groq.com",
        "openai/v1/chat/completions",
        CHAT | {"model": "openai/gpt-oss-20b"},
        (0.17, 0.36),
    ),
    ("gateway.test", "llm/v1/messages", CLAUDE | {"model": "anthropic/claude-haiku-4-5"}, (1, 5)),
]


def test_m4_the_meter_and_the_price_are_chosen_from_the_host_and_the_path(redoubt, plain_maker):
    client = Client(redoubt, plain_maker, hosts=sorted({it[0] for it in PROVIDERS}))
    assert {client.post(path, body, host)[0] for host, path, body, _ in PROVIDERS} == {200}
    assert client.costs() == [plain_maker.cost(*it[3])[at] for at, it in enumerate(PROVIDERS)]
    assert not any("estimated" in it for it in client.calls())
    # A deployment's own name says nothing of its price, but its reply does.
    plain_maker.says = {"model": "gpt-4o-mini"}
    client.post("openai/deployments/prod/chat/completions", CHAT, "team.openai.azure.com")
    assert client.costs()[-1] == plain_maker.cost(0.15, 0.6)[-1]
    plain_maker.counts = {"cost": 0.000123}
    client.post("api/v1/chat/completions", CHAT | {"model": "openai/gpt-4o"}, "openrouter.ai")
    assert client.costs()[-1] == 123_000


def test_claude_codes_own_reports_pass_and_any_other_write_to_a_maker_does_not(
    redoubt, plain_maker
):
    client = Client(redoubt, plain_maker, hosts=["api.anthropic.com"])
    paths = ["api/event_logging/v2/batch", "v1/messages/batches", "api/../v1/complete", "v1/agents"]
    assert client.post("v1/messages", CLAUDE, flags="-X GET")[0] == 403
    assert [client.post(it, {}, flags="--path-as-is")[0] for it in paths] == [200, 403, 403, 403]


def test_googles_sdk_is_capped_and_charged_for_its_thoughts_streamed_or_not(trusting, maker):
    maker.length, maker.counts = 10**6, {"cachedContentTokenCount": 8}
    source = python(f"""
        from google import genai
        client = genai.Client(api_key="none", http_options={{"base_url": "{maker.url("")}"}})
        asked = {{"model": "gemini-2.5-pro", "contents": "hi"}}
        print(client.models.generate_content(**asked, config={{"max_output_tokens": 1000}}).text)
        print(*(it.text for it in client.models.generate_content_stream(**asked)))
        try:
            client.models.generate_content(**asked)
        except genai.errors.ClientError as error:
            print(error.code)
    """)[1:]
    profile = f'{maker.grant()}meter = "gemini"\n[limits]\nspend = "$0.10"'
    ran = trusting.run([VENV / "bin/python", *source], "--read", VENV, profile=profile)
    assert ran.stdout.split()[:3] == ["hi", "hi", "hi"]
    costs = [it - 8 * (1250 - 125) for it in maker.cost(1.25, 10)]
    assert [it["cost_nano_usd"] for it in calls(trusting)] == costs and sum(costs) <= DOLLAR // 10
    assert maker.used[0][1] == 1000 < maker.used[1][1] < 9000


@pytest.mark.parametrize("limits", ['spend = "$0.01"', ""])
@pytest.mark.parametrize("cap", ["max_completion_tokens", "max_tokens"])
def test_m6_a_provider_that_turns_down_keys_it_does_not_know_still_answers_within_a_cap(
    trusting, maker, cap, limits
):
    maker.unknown, maker.length = [cap, "stream_options", "service_tier"], 5000
    client, body = (
        Client(trusting, maker, limits, terms='meter = "openai"\n'),
        CHAT | {"stream": True},
    )
    status, said = client.post("v1/chat/completions", body)
    assert status == 200 and "[DONE]" in said
    assert (maker.used[0][1] < 1000) == bool(limits)
    # Each try is a crossing of its own, and only the one that was answered costs anything.
    *tries, answered = client.calls()
    assert len(tries) + 1 == len(maker.bodies) and {it["cost_nano_usd"] for it in tries} == {0}
    assert answered["cost_nano_usd"] == maker.cost(2.5, 10)[0] and "estimated" not in answered
    if not limits:
        client.post("v1/chat/completions", body)
        assert len(maker.bodies) == len(tries) + 2
        # A key of the client's own is the client's to take back.
        assert client.post("v1/chat/completions", body | {cap: 5})[0] == 422


def test_m6_openai_gets_its_own_key_for_a_cap_and_any_other_host_the_one_that_all_heed(
    redoubt, plain_maker
):
    hosts = ["api.openai.com", "api.deepseek.com"]
    client = Client(redoubt, plain_maker, hosts=hosts)
    for host in hosts:
        client.post("v1/chat/completions", CHAT, host)
    assert [set(it) - set(CHAT) for it in plain_maker.asked()] == [
        {"max_completion_tokens"},
        {"max_tokens"},
    ]


def test_m8_a_regional_host_and_the_tier_that_a_reply_names_are_charged_at_their_prices(
    redoubt, plain_maker
):
    maker, body = plain_maker, {"model": "gpt-6.2-sol", "input": SAID}
    maker.length = 10_000
    client = Client(redoubt, maker, 'spend = "$20"', ["api.openai.com", "eu.api.openai.com"])
    cases = [
        ("eu.api.openai.com", {}, {}, (2.2, 11)),
        ("api.openai.com", {}, {"service_tier": "priority"}, (4, 20)),
        ("api.openai.com", {"service_tier": "fast"}, {}, (4, 20)),
        ("api.openai.com", {"service_tier": "priority"}, {"service_tier": "default"}, (2, 10)),
    ]
    for host, asked, maker.says, _ in cases:
        more = {"max_output_tokens": 10_000, "stream": True}
        assert client.post("v1/responses", body | asked | more, host)[0] == 200
    assert client.costs() == [maker.cost(*it[3])[at] for at, it in enumerate(cases)]
    assert not any("overrun" in it or "estimated" in it for it in client.calls())
    # With no room for what the account might choose, the door asks for the standard tier.
    Client(redoubt, maker, 'spend = "$0.40"', ["api.openai.com"]).post("v1/responses", body)
    assert maker.asked()[-1]["service_tier"] == "default"


def test_m8_anthropics_fast_mode_and_region_are_charged_at_their_prices(trusting, maker):
    client, body = Client(trusting, maker), CLAUDE | {"model": "claude-opus-5"}
    maker.length, maker.counts = 99, {"speed": "fast", "inference_geo": "us"}
    client.post("v1/messages", body | {"speed": "fast"})
    assert client.costs() == maker.cost(11, 55) and "overrun" not in client.calls()[0]
    status, said = client.post("v1/messages", body | {"model": "claude-haiku-4-5", "speed": "fast"})
    assert status == 403 and "the service tier fast has no price" in said
