"""Model calls: what they are charged, and that no bill passes a budget."""

import json
import textwrap

import pytest
from cluster import Cluster
from harness import PATIENCE, VENV, free_port, wait_for
from mocks import Sink
from provider import INPUT, OUTPUT, PRICES, Provider
from test_approvals import Shell
from test_quota import account, settled

SPEND = 'spend = "1 USD"'
HEAD = 'import anthropic, openai\nSAID = [{"role": "user", "content": "hi"}]\n'

SWARM = """
import asyncio, os, subprocess
subprocess.run(["curl", "-s", "-o", "/dev/null", os.environ["OPENAI_BASE_URL"]], check=True)
print("ready")
input()

async def call(create, number):
    said = [{"role": "user", "content": f"{os.environ['REDOUBT_RUN']} {number}"}]
    try:
        async for _ in await create(model="m", messages=said, max_tokens=200, stream=True):
            pass
        return "whole"
    except Exception as error:
        return getattr(error, "status_code", "cut")

async def main():
    both = openai.AsyncOpenAI().chat.completions.create, anthropic.AsyncAnthropic().messages.create
    print(*await asyncio.gather(*(call(both[it % 2], it) for it in range(100))))

asyncio.run(main())
"""


@pytest.fixture
def provider(authority):
    with Provider(authority) as server:
        yield server
        server.flowing.set()


def sdk(source):
    return [VENV / "bin/python", "-uc", HEAD + textwrap.dedent(source)], "--read", VENV


def post(provider, path="v1/chat/completions", **body):
    body = json.dumps({"model": "m"} | body)
    return f"curl -sN -w ' %{{http_code}}' -d '{body}' {provider.url(path)}"


def outcomes(user):
    return [user.outcome_of(row) for row in user.log(kind="egress", decision="allow")]


def test_p7_200_streams_through_two_doors_with_one_killed_stay_in_budget_and_the_books_balance(
    folder, dns, authority, provider
):
    settings = f'extra_ca = "{authority.root}"\nhold_life = "4s"'
    with Cluster(folder, dns, ["egress-2"], settings) as cluster:
        user, budget, agents = cluster.user, 300_000_000, []
        user("quota", "set", user.scope, "--spend", "$0.30")
        provider.length = 1000
        provider.flowing.clear()
        # A run stays with the first door that answers it.
        for other in ("egress-2", "egress"):
            with cluster.without(other):
                agents.append(user.attach(*sdk(SWARM), profile=provider.profile()))
        for agent in agents:
            print(file=agent.stdin, flush=True)
        wait_for(lambda: len(provider.streams) >= 125)
        cluster.kill("egress-2")
        provider.flowing.set()
        ends = [it for agent in agents for it in agent.communicate(timeout=2 * PATIENCE)[0].split()]
        assert len(ends) == 200 and {"whole", "cut", "402"} <= set(ends)
        assert 0.8 * budget < provider.bill() <= budget < 200 * max(dict(provider.bills).values())

        cluster.heal()
        books = settled(user, "spend")
        calls = {
            row["detail"]["hold"]: row["id"]
            for row in user.log(kind="egress", decision="allow")
            if "hold" in row["detail"]
        }

        def balances():
            expired = {
                row["detail"]["hold"]: row["detail"]["spent"]["spend"]
                for row in user.log(kind="quota", target="expired")
            }
            ended = {row["of"]: row["detail"] for row in user.log(kind="outcome")}
            paid = [ended.get(call, {}) for hold, call in calls.items() if hold not in expired]
            total = sum(expired.values()) + sum(it.get("cost_nano_usd", 0) for it in paid)
            return total == books["spent"] and (expired, paid)

        expired, paid = wait_for(balances, "the books to balance")
        # A call that was never sent has no bill, and no cost.
        bills = dict(provider.bills)
        assert all(it.get("cost_nano_usd", 0) == bills.get(it.get("body_sha256"), 0) for it in paid)
        assert paid and books["estimated"] == sum(expired.values()) > 0
        assert provider.bill() <= books["spent"] <= books["peak"] <= budget
        user("audit", "verify")


def test_q5_c5_each_api_is_charged_a_hand_computed_cost_streamed_or_not(trusting, provider):
    provider.input, provider.written, provider.read = 10, 1000, 2000
    prices = (
        '[prices.m]\ninput = "$3"\noutput = "$15"\ncache_write = "$3.75"\ncache_read = "$0.30"\n'
    )
    source = """
        gpt, claude = openai.OpenAI(), anthropic.Anthropic()
        for stream in (False, True):
            chat = gpt.chat.completions.create(model="m", messages=SAID, stream=stream)
            print(len([it.choices[0].delta for it in chat]) if stream else "whole")
            list(gpt.responses.create(model="m", input="hi", stream=stream))
            list(claude.messages.create(model="m", messages=SAID, max_tokens=99, stream=stream))
    """
    ran = trusting.run(*sdk(source), profile=provider.profile(SPEND + '\ntokens = "1M"', prices))
    # The door asked for the usage, and the client, which had not, was not sent it.
    assert ran.stdout.split() == ["whole", "5"] and provider.asked()[3]["stream_options"]
    cost = 10 * 3000 + 1000 * 3750 + 2000 * 300 + 50 * 15_000
    charges = [(it["cost_nano_usd"], it["tokens"], "estimated" in it) for it in outcomes(trusting)]
    assert charges == [(cost, 3060, False)] * 6
    assert [settled(trusting, it)["spent"] for it in ("spend", "tokens")] == [6 * cost, 6 * 3060]
    assert {it["detail"]["effect"] for it in trusting.log(kind="egress")} == {"read"}


def test_c4_a_call_is_capped_to_the_budget_and_at_the_limit_the_sdks_say_why_and_do_not_retry(
    trusting, provider
):
    provider.length = 5000
    source = """
        for create, more in [
            (openai.OpenAI().chat.completions.create, {}),
            (openai.OpenAI().chat.completions.create, {}),
            (anthropic.Anthropic().messages.create, {"max_tokens": 999}),
        ]:
            try:
                create(model="m", messages=SAID * 9, **more)
                print("answered")
            except (openai.APIStatusError, anthropic.APIStatusError) as error:
                print(error.status_code, error)
    """
    ran = trusting.run(*sdk(source), profile=provider.profile('spend = "0.01 usd"'))
    first, *refusals = ran.stdout.splitlines()
    assert first == "answered" and 0 < provider.asked()[0]["max_tokens"] < 1000
    assert [it[:3] for it in refusals] == ["402"] * 2 and provider.bill() <= 10_000_000
    for said in (*refusals, ran.stderr):
        assert "of 0.01 USD" in said and "peak" in said and "the key is limits.spend" in said
    assert [row["rule"] for row in trusting.log(kind="egress", decision="deny")] == ["budget"] * 2
    provider.bills.clear()
    trusting.run(post(provider), profile=provider.profile())
    assert (
        provider.bill() > 10_000_000 and outcomes(trusting)[-1]["cost_nano_usd"] == provider.bill()
    )


def test_a_limit_on_tokens_lowers_a_calls_cap_and_then_refuses(trusting, provider):
    provider.length = 5000
    ran = trusting.run(
        f"{post(provider)}; {post(provider)}", profile=provider.profile("tokens = 900")
    )
    (asked,) = provider.asked()
    assert 0 < asked["max_tokens"] < outcomes(trusting)[0]["tokens"] <= 900
    assert ran.stdout.endswith(" 402") and "the key is limits.tokens" in ran.stdout
    trusting.run(post(provider), profile=provider.profile())
    assert outcomes(trusting)[-1]["tokens"] > 5000


def test_q6_what_has_no_price_is_refused_under_a_spend_limit_and_passes_without_one(
    trusting, provider
):
    free = PRICES + '[prices.free]\ninput = "0 USD"\noutput = "0 USD"\n'
    shell = Shell(trusting, provider.profile(SPEND, free))
    unpriced = {
        post(provider, service_tier="priority"): "has no price",
        post(provider, tools=[{"type": "file_search"}]): "the hosted tool file_search",
        post(provider, "v1/responses", previous_response_id="r"): "whole context",
        post(provider, "v1/batches"): "cannot be metered",
    }
    for line, reason in unpriced.items():
        assert reason in (said := shell(line)) and said.endswith("403")
    assert provider.bodies == []
    for model in ("m", "free", "gpt-4o-mini"):
        assert shell(post(provider, model=model)).endswith("200")
    custom, nothing, listed = outcomes(trusting)
    assert (custom["cost_nano_usd"], nothing["cost_nano_usd"]) == (provider.bills[0][1], 0)
    assert listed["cost_nano_usd"] == listed["usage"]["input"] * 150 + 50 * 600
    asked = {"model": "gpt-4o-mini", "previous_response_id": "r", "service_tier": "default"}
    shell(post(provider, "v1/responses", **asked))
    assert trusting.log(kind="egress")[-1]["detail"]["held"] == {
        "spend": 128_000 * 150 + 16_384 * 600
    }
    shell = Shell(trusting, provider.profile())
    assert all(shell(line).endswith("200") for line in unpriced)


def test_what_no_meter_reads_is_refused_at_a_makers_own_host_under_a_spend_limit(trusting, origin):
    line, grant = (
        f"curl -s -d x {origin.url('hello', 'api.openai.com')}",
        origin.grant("api.openai.com"),
    )
    ran = trusting.run(line, profile=f"{grant}[limits]\n{SPEND}")
    assert "cannot be metered" in ran.stdout and "nothing counts" not in ran.stderr
    assert origin.requests == [] and trusting.run(line, profile=grant).stdout == "hello\n"


def test_a_budget_that_is_set_later_cuts_an_open_tunnel_to_a_maker(redoubt):
    with Sink() as sink:
        command = ["/.redoubt-init", "connect", "api.openai.com", str(sink.port)]
        tunnel = redoubt.attach(command, profile=sink.grant("api.openai.com"))
        print("before", file=tunnel.stdin, flush=True)
        wait_for(lambda: sink.received == 7)
        redoubt("quota", "set", redoubt.scope, "--spend", "$1")
        print("after", file=tunnel.stdin, flush=True)
        assert sink.closed.wait(PATIENCE) and sink.received == 7


def test_a_call_that_the_agent_interrupts_is_charged_its_true_cost_and_not_its_hold(
    trusting, provider
):
    shell = Shell(trusting, provider.profile(SPEND))
    streamed = post(provider, stream=True, max_tokens=60_000)
    for turn in range(1, 4):
        provider.flowing.clear()
        wait = f"until grep -qs data {turn}; do sleep 0.02; done"
        assert shell(f"{streamed} >{turn} & {wait}; kill $!; wait; echo left").endswith("left")
        provider.flowing.set()
        assert len(outcomes(trusting)) == turn
    assert not any("estimated" in it for it in outcomes(trusting))
    held = [row["detail"]["held"]["spend"] for row in trusting.log(kind="egress")]
    assert settled(trusting, "spend")["spent"] == provider.bill() and sum(held) > 10**9


def test_q2_q3_e7_however_a_call_ends_its_hold_is_settled_once_and_unknown_is_never_zero(
    trusting, provider
):
    dead = (
        f'[[egress]]\nhost = "model.test"\nports = [{(port := free_port())}]\n'
        f'address = "127.0.0.1"\nmeter = "openai"\n'
    )
    shell, streamed = (
        Shell(trusting, provider.profile(SPEND) + dead),
        post(provider, stream=True, max_tokens=100),
    )
    assert shell(streamed.replace(f"origin.test:{provider.port}", f"model.test:{port}")).endswith(
        "502"
    )
    for provider.status in (429, 500):
        shell(streamed)
    provider.status, provider.reports = 200, False
    shell(streamed)
    # The provider sends no fourth event until the agent has had the third, and has left.
    provider.reports = True
    provider.flowing.clear()
    assert shell(
        f"{streamed} >events 2>&1 & until [ $(grep -c data events) = 3 ]; do sleep 0.02; done; "
        f"echo three"
    ).endswith("three")
    hold = len(json.dumps({"model": "m", "stream": True, "max_tokens": 100})) * INPUT + 100 * OUTPUT
    wait_for(
        lambda: [account(trusting, "spend")[it] for it in ("held", "spent")] == [hold, 2 * hold]
    )
    shell.child.communicate(timeout=PATIENCE)
    charges = [
        (it.get("cost_nano_usd", 0), it.get("estimated", False)) for it in outcomes(trusting)
    ]
    assert charges == [(0, False)] * 2 + [(hold, True)] * 3
    books = settled(trusting, "spend")
    assert books["spent"] == books["estimated"] == 3 * hold >= provider.bill()
