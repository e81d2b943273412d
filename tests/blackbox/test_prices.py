"""New prices, with no new build."""

import json

import pytest
from cluster import Cluster
from harness import REPOSITORY
from makers import SAID, Client

CHAT = {"model": "gpt-4o", "messages": SAID}
# As LiteLLM lists a model, one for pictures, and one of a provider that no meter knows.
LITELLM = {
    "gpt-4o": {
        "litellm_provider": "openai",
        "mode": "chat",
        "input_cost_per_token": 7e-06,
        "output_cost_per_token": 9e-06,
        "input_cost_per_token_priority": 1.4e-05,
        "input_cost_per_token_above_200k_tokens": 8e-06,
        "output_cost_per_token_above_200k_tokens": 1e-05,
        "max_input_tokens": 400_000,
        "max_output_tokens": 9000,
    },
    "dall-e-9": {"litellm_provider": "openai", "mode": "image_generation"},
    "nowhere/m": {"litellm_provider": "nowhere", "mode": "chat", "input_cost_per_token": 1e-06},
}


def write(user, text, name="prices.toml"):
    (user.work / name).write_text(text)
    return user.work / name


def prices(user, *words, **options):
    return user("quota", "prices", "--scope", user.scope, *words, **options)


def listed(user, model):
    rows = user.rows("quota", "prices", "--scope", user.scope)
    return next(it for it in rows if it["model"] == model)


def test_an_update_is_recorded_and_reaches_running_agents_at_every_door(folder, dns, plain_maker):
    with Cluster(folder, dns, ["egress-2"]) as cluster:
        user, clients = cluster.user, []
        # A run stays with the first door that answers it.
        for other in ("egress-2", "egress"):
            with cluster.without(other):
                clients.append(Client(user, plain_maker))
                clients[-1].post("v1/chat/completions", CHAT)
        file = write(user, json.dumps(LITELLM), "prices.json")
        assert "0 new and 1 changed" in prices(user, "--update", file, "--reason", "dearer").stdout
        for client in clients:
            client.post("v1/chat/completions", CHAT)
        prices(user, "--reset")
        for at, client in enumerate(clients):
            client.post("v1/chat/completions", CHAT)
            old, new = plain_maker.cost(2.5, 10), plain_maker.cost(7, 9)
            assert client.costs() == [old[at], new[2 + at], old[4 + at]]
        update, reset = (it["detail"] for it in user.log(kind="quota"))
        assert update["value"]["prices"]["gpt-4o"]["input"] == "7.00 USD" and not reset["value"]
        assert update["reason"] == "dearer" and "LiteLLM" in update["value"]["source"]
        user("audit", "verify")


def test_litellms_list_is_fetched_and_converted_and_only_what_differs_is_ordered(trusting, site):
    site.RequestHandlerClass = type(
        "Pages",
        (site.RequestHandlerClass,),
        {"page_prices": lambda self: self.reply(json.dumps(LITELLM).encode())},
    )
    url = site.url("prices", "127.0.0.1")
    converted = prices(trusting, "--convert", url).stdout
    assert "left out 2" in prices(trusting, "--update", url).stderr
    row = listed(trusting, "gpt-4o")
    assert (row["context"], row["multipliers"], row["max_output"]) == (
        200_000,
        {"priority": 2},
        9000,
    )
    assert row["beyond"] == {"input": "8.00 USD", "output": "10.00 USD", "context": 400_000}
    assert "0 new and 0 changed" in prices(trusting, "--update", write(trusting, converted)).stdout
    assert len(trusting.log(kind="quota")) == 1
    # Another scope keeps the built-in price.
    assert {it["input"] for it in trusting.rows("quota", "prices") if it["model"] == "gpt-4o"} == {
        "2.50 USD"
    }


def test_a_list_in_which_every_price_has_changed_fits_in_orders(redoubt):
    text = (REPOSITORY / "policy/prices/models.toml").read_text()
    dearer = write(redoubt, text.replace('output = "', 'output = "1').replace("2027-", "2028-"))
    result = redoubt.json("quota", "prices", "--scope", redoubt.scope, "--update", dearer)
    assert result["changed"] == result["listed"] > 1000
    assert (row := listed(redoubt, "gpt-4o"))["output"] == "110.00 USD" and row["date"] > "2028"


@pytest.mark.parametrize(
    "text, words",
    [
        ('[prices.m]\ninput = "2"\noutput = "$1"', "prices.toml:2: prices.m.input"),
        ('[prices.m]\ninput = "$2"\nouptut = "$1"', "output"),
        ('[prices."m*"]\ninput = "$2"\noutput = "$1"', "exact name"),
        ('[prices.m]\ninput = "$2"\noutput = "$1"\nmultipliers.priority = -1', "0.01 to 100"),
        ('date = "02/01/2027"\n[prices.m]\ninput = "$2"\noutput = "$1"', "write the date as"),
        (json.dumps(LITELLM)[:-9], "not LiteLLM's JSON"),
        (json.dumps(LITELLM).replace("7e-06", "7"), "dollars for one token"),
        (json.dumps(LITELLM).replace("9000", '"9000"'), "number of tokens"),
        ("{}", "no price for a model"),
        ("{" + " " * (32 << 20), "at most 32 MiB"),
    ],
    ids=range(10),
)
def test_a_list_that_is_wrong_changes_nothing_and_says_why(redoubt, text, words):
    assert words in prices(redoubt, "--update", write(redoubt, text), code=1).stderr
    assert redoubt.log(kind="quota") == []


def test_only_an_owner_updates_prices_and_never_from_a_url_without_tls(redoubt):
    file = write(redoubt, 'date = 2027-01-05\n[prices.m]\ninput = "$0"\noutput = "$0"')
    operator = redoubt.new_key("prices-operator", ["operator"], [redoubt.scope])
    assert (
        "owner" in prices(redoubt, "--update", file, code=1, env={"REDOUBT_KEY": operator}).stderr
    )
    assert "https://" in prices(redoubt, "--update", "http://a.invalid/p", code=1).stderr
    assert "1 new" in prices(redoubt, "--update", file).stdout
    assert listed(redoubt, "m")["date"] == "2027-01-05"


def test_a_new_price_keeps_the_sizes_of_the_model(redoubt):
    prices(redoubt, "--update", write(redoubt, '[prices.gpt-4o]\ninput = "$1"\noutput = "$2"'))
    row = listed(redoubt, "gpt-4o")
    assert (row["input"], row["context"], "cache_read" in row) == ("1.00 USD", 128_000, False)
