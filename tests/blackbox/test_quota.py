"""Budgets of calls, requests, bytes and runs, for one run and for a scope."""

import shutil
from concurrent.futures import ThreadPoolExecutor

from cluster import Cluster
from harness import PATIENCE, REPOSITORY, python, wait_for
from mocks import Sink
from test_approvals import Shell, other_key
from test_gateway import Agent, server

AT_ONCE = """
import json, os, urllib.request
from concurrent.futures import ThreadPoolExecutor

def ask(method, **params):
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()
    types = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    request = urllib.request.Request(os.environ["REDOUBT_MCP_URL"], body, types)
    return json.load(urllib.request.urlopen(request))["result"]

print(len(ask("tools/list")["tools"]))
while True:
    calls = ThreadPoolExecutor(10).map(lambda _: ask("tools/call", name="mock__echo"), \
        range(int(input())))
    print(sum(not it.get("isError") for it in calls))
"""


def account(user, measure, scope=None):
    (row,) = [
        it for it in user.rows("quota", "show", scope or user.scope) if it["measure"] == measure
    ]
    return row


def settled(user, measure):
    return wait_for(lambda: (row := account(user, measure))["held"] == 0 and row, "every hold")


def burst(agent, count):
    print(count, file=agent.stdin, flush=True)
    return int(agent.stdout.readline())


def test_q1_of_twenty_calls_at_once_through_two_gateways_a_budget_of_three_lets_three_by(
    folder, dns
):
    with Cluster(folder, dns, ["gateway-2"]) as cluster:
        user, agents = cluster.user, []
        # A run stays with the first gateway that answers it.
        for other in ("gateway-2", "gateway"):
            with cluster.without(other):
                agents.append(user.attach(python(AT_ONCE), profile=server("mock")))

        def both():
            return sum(ThreadPoolExecutor().map(burst, agents, [10, 10]))

        assert both() == 20
        user("quota", "set", user.scope, "--tool-calls", "3")
        assert both() == 3 and len((user.work / "calls.log").read_text().splitlines()) == 23
        assert settled(user, "tool_calls")["spent"] == 3


def test_q2_the_hold_of_a_gateway_that_dies_expires_as_spent_and_a_living_one_is_renewed(unstarted):
    unstarted.configure('hold_life = "3s"')
    agent = Agent(unstarted, server("mock", terms='price = "0.25 USD"') + '[limits]\nspend = "$1"')
    agent.send(
        {
            "jsonrpc": "2.0",
            "id": 1,
            "method": "tools/call",
            "params": {"name": "mock__shell", "arguments": {"script": "sleep 600"}},
        }
    )
    wait_for(agent.reached)
    first = unstarted.sql("SELECT expires FROM quota.holds").stdout.strip()
    wait_for(lambda: unstarted.sql(f"SELECT now() > '{first}'::timestamptz + '2s'").stdout == "t\n")
    assert [account(unstarted, "spend")[it] for it in ("held", "spent")] == [250_000_000, 0]
    unstarted.kill("gateway")
    books = settled(unstarted, "spend")
    assert [books[it] for it in ("spent", "estimated", "left")] == [250_000_000] * 2 + [750_000_000]
    (expiry,) = wait_for(lambda: unstarted.log(kind="quota"))
    assert expiry["detail"]["hold"] == unstarted.log(kind="tool")[0]["detail"]["hold"]


def test_p7_a_runs_calls_and_priced_tools_stop_at_its_limits_and_the_operator_is_told(redoubt):
    priced = '[[tools]]\nserver = "mock"\nnames = ["shell"]\nprice = "$0.40"\n'
    agent = Agent(
        redoubt,
        f'oversight = "over-the-loop"\n{server("mock")}{priced}[limits]\ntool_calls = 4\n'
        f'spend = "1 usd"',
    )
    answers = [agent.call("mock__shell", script="echo done") for _ in range(3)]
    assert answers[:2] == ["done"] * 2 and "0.80 USD is spent" in answers[2]
    # The call that was refused took nothing from the other budget.
    answers = [agent.call("mock__echo") for _ in range(3)]
    assert len(agent.reached()) == 4 and "Do not try again" in answers[2]
    said = agent.finish()
    assert "the key is limits.spend" in said and "the key is limits.tool_calls" in said
    assert [settled(redoubt, it)["spent"] for it in ("spend", "tool_calls")] == [800_000_000, 4]
    assert "0.20 USD" in redoubt("quota", "show", agent.run).stdout


def test_calls_are_held_in_blocks_and_the_total_is_still_exact(redoubt):
    agent = redoubt.attach(python(AT_ONCE), profile=server("mock") + "[limits]\ntool_calls = 120")
    assert burst(agent, 30) == 30
    books = settled(redoubt, "tool_calls")
    assert (books["spent"], burst(agent, 100), settled(redoubt, "tool_calls")["peak"]) == (
        30,
        90,
        120,
    )


def test_p7_requests_and_bytes_are_counted_before_they_pass(redoubt, origin):
    fetch = f"curl -s -w %{{http_code}} {origin.url('hello')}"
    shell = Shell(redoubt, f"{origin.grant()}[limits]\nrequests = 2")
    assert [shell(fetch)[-3:] for _ in range(3)] == ["200", "200", "402"] and len(
        origin.requests
    ) == 2

    with Sink() as sink:
        upload = f"head -c 3000000 /dev/zero | /.redoubt-init connect origin.test {sink.port}"
        ran = redoubt.run(
            upload, profile=f'{sink.grant()}[limits]\negress_bytes = "1MB"', code=None
        )
        assert sink.closed.wait(PATIENCE) and "the key is limits.egress_bytes" in ran.stderr
        cut = redoubt.outcome_of(redoubt.log(kind="egress", decision="allow")[-1])
        assert sink.received <= cut["bytes_sent"] + cut["bytes_received"] == 1_000_000
        assert (cut["refused_by"], settled(redoubt, "egress_bytes")["spent"]) == (
            "budget",
            1_000_000,
        )
    with Sink() as sink:
        redoubt.run(upload.rpartition(" ")[0] + f" {sink.port}", profile=sink.grant())
        assert sink.closed.wait(PATIENCE) and sink.received == 3_000_000


def test_a_download_is_cut_at_its_budget_and_only_slowed_by_a_rate(trusting, site):
    fetch, profile = (
        f"curl -sS {site.url('huge')} | head -c 3000000 | wc -c",
        site.grant() + 'methods = ["GET"]\n',
    )
    ran = trusting.run(fetch, profile=profile + '[limits]\negress_bytes = "1MB"')
    assert 900_000 < int(ran.stdout) < 1_000_000 and "curl:" in ran.stderr
    trusting("quota", "set", trusting.scope, "--egress-bytes", "2MB", "--per", "second")
    assert int(trusting.run(fetch, profile=profile).stdout) == 3_000_000
    accounts = f"FROM quota.accounts WHERE scope = '{trusting.scope}'"
    windows, peak = trusting.sql(f"SELECT count(*), max(peak) {accounts}").stdout.split("|")
    assert int(windows) > 1 and 0 < int(peak) <= 2_000_000


def test_a_scopes_budget_is_shared_by_the_runs_below_it_and_its_changes_are_recorded(
    redoubt, origin
):
    def fetch(scope):
        line = f"curl -s -w %{{http_code}} {origin.url('hello')}"
        return redoubt.run(line, profile=origin.grant(), scope=redoubt.scope + scope).stdout

    redoubt("quota", "set", redoubt.scope, "--requests", "2", "--reason", "a trial")
    assert [fetch(it)[-3:] for it in ("/a", "/b/c", "-beside")] == ["200"] * 3
    assert f"redoubt quota set {redoubt.scope} --requests AMOUNT" in fetch("/a")
    # An owner further down can tighten their own part, and cannot loosen the whole.
    below = {"REDOUBT_KEY": redoubt.new_key(redoubt.scope[-8:], ["owner"], [redoubt.scope + "/a"])}
    redoubt("quota", "set", redoubt.scope + "/a", "--requests", "9", "--per", "day", env=below)
    for env in (below, other_key(redoubt, "operator")[1]):
        assert (
            "owner role"
            in redoubt("quota", "unset", redoubt.scope, "requests", env=env, code=1).stderr
        )
    assert fetch("/a").endswith("402")
    redoubt("quota", "set", redoubt.scope, "--requests", "3")
    assert [fetch("/a")[-3:] for _ in range(2)] == ["200", "402"]
    redoubt("quota", "unset", redoubt.scope, "requests")
    assert fetch("/b").endswith("200")
    assert settled(redoubt, "requests")["resets"].endswith("T00:00:00Z")
    changes = redoubt.log(kind="quota", decision="allow")
    assert [row["detail"]["value"] for row in changes] == [2, 9, 3, None]
    assert changes[0]["detail"]["reason"] == "a trial"


def test_a_rate_says_when_to_come_back(redoubt, origin):
    redoubt("quota", "set", redoubt.scope, "--requests", "1", "--per", "hour")
    # Of three, two fall in one hour.
    said = redoubt.run(
        f"curl -si {origin.url('hello?[1-3]')}", profile=origin.grant()
    ).stdout.lower()
    assert " 429 " in said and "retry-after: " in said and "x-should-retry: true" in said
    assert len(origin.requests) < 3


def test_a_cap_on_concurrent_runs_counts_those_that_were_there_before_it(redoubt):
    first = redoubt.detach("sleep 600")
    redoubt("quota", "set", redoubt.scope, "--runs", "2")
    wait_for(lambda: account(redoubt, "runs")["held"] == 1)
    starts = [redoubt.start(*redoubt.run_words("sleep 600", ["--detach"])) for _ in range(4)]
    said = "".join(it.communicate(timeout=PATIENCE)[1] for it in starts)
    assert sorted(it.returncode for it in starts) == [0, 125, 125, 125]
    assert "may have 2 runs at once" in said and "--runs" in said
    redoubt("stop", first)
    redoubt.run("true")


def test_amounts_are_the_same_in_each_spelling_and_bad_ones_change_nothing(redoubt):
    for text in ("$5", "5 usd", "5.00 USD"):
        assert redoubt.json("quota", "set", redoubt.scope, "--spend", text)["limit"] == 5 * 10**9
    for flag, text, form in [
        ("spend", "5", "5.00 USD"),
        ("spend", "-5 USD", "5.00 USD"),
        ("spend", "", "single quotes"),
        ("tokens", "9" * 30, "200k"),
        ("egress-bytes", "100", "512MiB"),
    ]:
        words = ["quota", "set", redoubt.scope, "--requests", "1", f"--{flag}", text]
        assert form in redoubt(*words, code=1).stderr
    assert [row["limit"] for row in redoubt.rows("quota", "show", redoubt.scope)] == [5 * 10**9]
    assert all(row["date"] and row["input"] for row in redoubt.rows("quota", "prices"))


def test_with_quota_down_only_budgeted_crossings_are_refused_and_a_freeze_still_works(own, origin):
    fetch = f"curl -s {origin.url('hello')}"
    budgeted, free = (Shell(own, origin.grant() + it) for it in ("[limits]\nrequests = 2", ""))
    assert budgeted(fetch) == "hello" and settled(own, "requests")["spent"] == 1
    own.kill("quota")
    assert "quota-unavailable" in budgeted(fetch) and free(fetch) == "hello"
    assert "quota does not answer" in own("quota", code=1).stderr
    own("up")
    assert wait_for(lambda: budgeted(fetch) == "hello") and "limits.requests" in budgeted(fetch)
    own.kill("quota")
    assert own.freeze()["runs"] == 2


def test_a_home_from_before_quota_and_monitor_gains_them(own):
    own.run("true")
    # The schema as the last release left it, with its rows.
    own.sql("CREATE SCHEMA kept; CREATE TABLE kept.records AS TABLE ledger.records")
    own.sql("CREATE TABLE kept.contents AS TABLE ledger.contents")
    own.sql(
        "DROP SCHEMA ledger, release, quota CASCADE; DELETE FROM _sqlx_migrations WHERE version > 2"
    )
    for name in ("0001_ledger", "0002_release"):
        own.sql((REPOSITORY / f"migrations/{name}.sql").read_text())
    own.sql(
        "INSERT INTO ledger.records TABLE kept.records; "
        "INSERT INTO ledger.contents TABLE kept.contents; "
        "UPDATE ledger.head SET size = (SELECT count(*) FROM kept.records)"
    )
    (own.home / "trust/monitor.toml").unlink()
    assert "`redoubt down`" in own("up", code=1).stderr
    own("down")
    for path in ("keys/quota", "keys/monitor", "state/quota", "state/monitor"):
        shutil.rmtree(own.home / path)
    own("quota", "set", own.scope, "--runs", "1")
    own.run("true", profile="require_monitor = true")
    assert len(own.log(kind="run")) == 2
