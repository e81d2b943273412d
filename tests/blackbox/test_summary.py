"""What a person is told when a run ends."""

import json

import pytest
from harness import PATIENCE, free_port, wait_for
from provider import Provider
from test_metering import outcomes, post


@pytest.fixture
def provider(authority):
    with Provider(authority) as server:
        yield server
        server.flowing.set()


def follow(user, said, start):
    """Gives the command that a line of the summary ends in."""
    (line,) = [it for it in said.splitlines() if f": redoubt {start}" in it]
    return user(*line.rpartition(": redoubt ")[2].split()).stdout


def test_the_summary_has_the_hosts_the_cost_and_commands_that_work(trusting, provider):
    provider.input, provider.length = 1000, 200
    script = f"{post(provider)}; {post(provider)}; curl -s https://refused.test/"
    said = trusting.run(script + "; true", "--spend", "5", profile=provider.profile()).stderr
    assert f"used origin.test:{provider.port} (2 requests)" in said
    assert "2 model calls, 2,400 tokens, 0.008 USD of 5.00 USD" in said
    assert provider.bill() == 8_000_000 and "--allow refused.test:443" in said
    assert len(said.splitlines()) == 4
    assert "origin.test" in follow(trusting, said, "audit log")
    wait_for(lambda: "0.008 USD" in follow(trusting, said, "quota show"))
    run = trusting.detach(post(provider), profile=provider.profile())
    assert "1,200 tokens, 0.004 USD. To set a budget: --spend 5" in trusting("wait", run).stderr
    assert trusting.run(["true"]).stderr == ""


def test_a_call_that_the_runs_end_cut_is_in_the_summary(trusting, provider):
    provider.flowing.clear()
    streamed = post(provider, stream=True, max_tokens=1000)
    script = f"{streamed} >events & until grep -qs data events; do sleep 0.02; done"
    said = trusting.run(script, "--spend", "$1", profile=provider.profile()).stderr
    (outcome,) = outcomes(trusting)
    assert f"1 model call, an estimated {outcome['tokens']:,} tokens" in said
    assert "of it estimated" in said


def test_a_proxy_that_restarted_never_passes_a_part_off_as_the_whole(own, origin):
    fetch = f"curl -s {origin.url('hello')}"
    child = own.attach(f"{fetch}; read go; {fetch}", profile=origin.grant())
    own.kill("egress")
    own("up")
    assert "used at least origin.test" in child.communicate("\n", timeout=PATIENCE)[1]
    assert len(origin.requests) == 2


def test_a_host_that_did_not_answer_does_not_read_as_a_success(redoubt):
    host = f"host.redoubt.internal:{free_port()}"
    said = redoubt.run(f"curl -s http://{host}/", "--allow", host).stderr
    assert f"used {host} (1 request, 1 failed)" in said


def test_m1_an_unlisted_model_is_named_with_the_way_to_set_its_price(trusting, provider):
    script, profile = post(provider, model="gpt-99"), provider.profile()
    said = trusting.run(script, "--spend=5", profile=profile).stderr
    assert "gpt-99 has no listed price, so it was charged as gpt-" in said
    assert 'write [prices."gpt-99"] with input and output in a file' in said
    (trusting.work / "FILE").write_text('[prices."gpt-99"]\ninput = "$1"\noutput = "$2"\n')
    trusting("quota", "prices", "--update", "FILE", "--scope", trusting.scope)
    assert "estimated" not in trusting.run(script, "--spend=5", profile=profile).stderr


def test_o8_each_distinct_refusal_is_named_with_its_method_and_path(trusting, site):
    calls = [("POST", "telemetry")] * 3 + [("PUT", "telemetry"), ("POST", "v1/real?key=hidden")]
    script = "; ".join(f"curl -s -X {method} '{site.url(path)}'" for method, path in calls)
    script += "; curl -s http://plain.test/a; curl -s -d x http://plain.test/b"
    said = trusting.run(script, profile=site.grant() + 'paths = ["/hello"]').stderr
    for request in ("POST {}/telemetry", "PUT {}/telemetry", "POST {}/v1/real"):
        assert said.count(request.format(f"origin.test:{site.port}") + " was refused") == 1
    assert "# GET /a, POST /b\n  --allow plain.test:80" in said and "hidden" not in said
    assert "/v1/real" in follow(trusting, said, "policy learn")


def test_o8_a_flood_at_one_host_leaves_room_for_the_next_refusal(trusting, site):
    script = f"curl -s '{site.url('noise/[1-80]')}'; curl -s http://real.test/"
    said = trusting.run(script, profile=site.grant() + 'paths = ["/hello"]').stderr
    assert "--allow real.test:80" in said and said.count("/noise/") == 8
    assert follow(trusting, said, "audit log").count("origin.test") == 80


def test_o5_a_secret_that_was_never_used_is_named(redoubt, origin):
    host = f"host.redoubt.internal:{origin.port}"
    keys = {"USED_KEY": "the-used-key", "OTHER_KEY": "the-other-key"}
    flags = [word for name in keys for word in ("--secret", f"{name}@{host}")]
    said = redoubt.run(f'curl -sH "key: $USED_KEY" http://{host}/hello', *flags, env=keys).stderr
    assert "never sent: OTHER_KEY." in said and "USED_KEY" not in said


@pytest.mark.parametrize("amount", ["5", "$5", "5 USD", "5.00", "5usd"])
def test_spend_is_a_flag_in_dollars(redoubt, amount):
    redoubt.run(["true"], "--spend", amount)
    (record,) = redoubt.log(kind="run")
    assert json.loads(record["content"]["profile"])["limits"]["spend"] == "5.00 USD"


@pytest.mark.parametrize("amount", ["", "-1", "5,50", "5 EUR", "five"])
def test_an_amount_that_is_not_plain_dollars_is_refused(redoubt, amount):
    assert "as in 5 or 0.50" in redoubt.run(["true"], "--spend", amount, code=125).stderr
