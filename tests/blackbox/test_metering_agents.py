"""What real agents send by default is metered: new models, searches, compactions, long contexts."""

import gzip
import json
import threading

import pytest
import zstandard
from harness import PATIENCE, VENV, python, wait_for
from makers import SAID, SEARCHES, Client, SocketMaker, calls
from test_quota import settled

DOLLAR = 10**9
CLAUDE = {"model": "claude-opus-5", "messages": SAID, "max_tokens": 64_000}
CODEX = {"model": "gpt-6.2-sol", "input": SAID}
OWN_TOOL = {"type": "function", "name": "shell"}
# As Claude Code and Codex declare them.
CLAUDES_SEARCH = [{"type": "web_search_20250305", "name": "web_search", "max_uses": 8}]
CODEXS_SEARCH = [OWN_TOOL, {"type": "web_search", "external_web_access": True}]


def within_their_holds(made):
    return all(it["cost_nano_usd"] <= it["held"]["spend"] and "overrun" not in it for it in made)


def test_m1_an_unlisted_model_is_charged_as_the_dearest_of_its_family_or_else_of_its_provider(
    trusting, maker
):
    client = Client(trusting, maker)
    for model in ("claude-opus-9-1", "claude-opus-5-6", "claude-saga-7", "homegrown"):
        assert client.post("v1/messages", CLAUDE | {"model": model})[0] == 200
    assert client.post("v1/responses", CODEX | {"model": "gpt-9.9-luna"})[0] == 200
    made, listed = client.calls(), {it["model"]: it for it in trusting.rows("quota", "prices")}
    assert [it.get("estimated", False) for it in made] == [True, False, True, True, True]
    assert "priced_as" not in made[1] and made[0]["priced_as"].startswith("claude-opus-")
    outputs = [listed[it["priced_as"]]["output"] for it in made if "priced_as" in it]
    assert outputs == ["25.00 USD", "50.00 USD", "50.00 USD", "1.20 USD"]
    prices = [(5, 25), (4, 20), (10, 50), (10, 50), (0.2, 1.2)]
    assert client.costs() == [maker.cost(*price)[at] for at, price in enumerate(prices)]
    assert settled(trusting, "spend")["estimated"] == sum(client.costs()) - client.costs()[1]

    own = 'spend = "$5"\n[prices."claude-opus-9-1"]\ninput = "$1"\noutput = "$2"'
    client = Client(trusting, maker, own)
    client.post("v1/messages", CLAUDE | {"model": "claude-opus-9-1"})
    (call,) = client.calls()
    assert call["cost_nano_usd"] == maker.cost(1, 2)[-1] and not {"estimated", "priced_as"} & {
        *call
    }


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "path, body, price",
    [
        ("v1/messages", CLAUDE | {"tools": CLAUDES_SEARCH}, (5, 25)),
        ("v1/responses", {"model": "gpt-5.5", "input": SAID, "tools": CODEXS_SEARCH}, (5, 30)),
    ],
)
def test_m2_a_model_that_searches_all_it_may_is_charged_for_it_and_stays_within_its_hold(
    trusting, maker, path, body, price, stream
):
    maker.searches, maker.length, body = SEARCHES, 8000, body | {"stream": stream}
    client = Client(trusting, maker)
    assert client.post(path, body)[0] == 200
    (call,) = client.calls()
    assert call["searches"] == call["search_cap"] == maker.used[0][2] > 0
    assert call["output_cap"] >= 8000 and within_their_holds([call]) and "estimated" not in call
    assert call["cost_nano_usd"] == maker.cost(*price)[0] <= 5 * DOLLAR
    Client(trusting, maker, limits="").post(path, body)
    assert maker.cost(*price)[1] > 5 * DOLLAR


def test_m2_as_a_budget_runs_out_codex_gets_fewer_searches_then_none_and_is_not_refused(
    trusting, maker
):
    body = {"model": "gpt-5.5", "input": "word " * 9000, "tools": CODEXS_SEARCH}
    caps = []
    for dollars in (100, 5, 1.5, 0.3):
        client = Client(trusting, maker, f'spend = "${dollars}"')
        assert client.post("v1/responses", body)[0] == 200
        caps.append(client.calls()[0]["search_cap"])
    assert caps[0] == 16 > caps[1] > caps[2] == 1 and caps[3] == 0
    assert maker.asked()[-1]["tools"] == [OWN_TOOL]
    # Claude Code's request is only for the search, and would be useless without it.
    assert client.post("v1/messages", CLAUDE | {"tools": CLAUDES_SEARCH})[0] == 402


def test_m2_codexs_own_search_request_is_charged_for_each_query(trusting, maker):
    queries = {"search_query": [{"q": "one"}, {"q": "two"}]}
    client, body = Client(trusting, maker, 'spend = "$0.03"'), {"model": "gpt-6.2-sol"}
    statuses = [client.post("v1/alpha/search", body | {"commands": queries})[0] for _ in range(2)]
    assert statuses == [200, 402] and client.costs() == [DOLLAR // 50]
    assert "estimated" not in client.calls()[0]


def test_m2_a_stream_that_searches_past_its_hold_is_cut(trusting, maker):
    maker.searches = 1
    body = CLAUDE | {"tools": CLAUDES_SEARCH, "stream": True}
    # Searches that are asked for together cost one pass, and those past the cap are not made.
    maker.edit = lambda events: [events[0], *[events[1]] * 10, *events[2:]]
    assert "message_stop" in Client(trusting, maker).post("v1/messages", body)[1]
    result = {"type": "content_block_start", "content_block": {"type": "web_search_tool_result"}}
    maker.edit = lambda events: [events[0], *[events[1], result] * 10, *events[2:]]
    client = Client(trusting, maker)
    assert "message_stop" not in client.post("v1/messages", body)[1]
    (call,) = client.calls()
    assert "searched more often" in call["error"] and call["estimated"]
    assert "message_stop" in Client(trusting, maker, limits="").post("v1/messages", body)[1]


@pytest.mark.parametrize("has_written", [False, True])
def test_a_stream_that_the_provider_fails_before_any_output_costs_its_input(
    trusting, maker, has_written
):
    text = [{"type": "content_block_start", "content_block": {"type": "text"}}] * has_written
    maker.edit = lambda events: [events[0], *text, {"type": "error", "error": {}}]
    client = Client(trusting, maker)
    client.post("v1/messages", CLAUDE | {"stream": True})
    (call,) = client.calls()
    assert call["estimated"] and call["usage"]["input"] > 0
    assert call["usage"]["output"] == (64_000 if has_written else 1)


def test_m2_a_stream_that_breaks_off_is_not_charged_for_searches_that_it_never_began(
    trusting, maker
):
    maker.edit = lambda events: events[:1]
    client, body = Client(trusting, maker), {"tools": CODEXS_SEARCH, "max_output_tokens": 1000}
    client.post("v1/responses", CODEX | body | {"stream": True})
    (call,) = client.calls()
    assert call["estimated"] and call["held"]["spend"] > 2 * DOLLAR
    assert 1000 * 10_000 < call["cost_nano_usd"] < DOLLAR // 20


@pytest.mark.parametrize(
    "fallbacks", ["default", [{"model": "claude-fable-5", "max_tokens": 10**6}]]
)
def test_m3_fallbacks_are_held_for_and_each_attempt_is_charged_at_its_own_price(
    trusting, maker, fallbacks
):
    attempts = [
        ("message", "claude-opus-5", 100, 10),
        ("fallback_message", "claude-fable-5", 90, 7),
    ]
    keys = ("type", "model", "input_tokens", "output_tokens")
    maker.counts = {"iterations": [dict(zip(keys, it, strict=True)) for it in attempts]}
    client, body = Client(trusting, maker), CLAUDE | {"fallbacks": fallbacks, "stream": True}
    assert client.post("v1/messages", body)[0] == 200
    (call,), (asked,) = client.calls(), maker.asked()
    assert call["cost_nano_usd"] == 100 * 5000 + 10 * 25_000 + 90 * 10_000 + 7 * 50_000
    assert call["held"]["spend"] > call["output_cap"] * (25_000 + 50_000) > 32_000 * 75_000
    assert asked["fallbacks"] in (
        "default",
        [{"model": "claude-fable-5", "max_tokens": asked["max_tokens"]}],
    )
    # With too little left for two models, the call still gets its first.
    assert Client(trusting, maker, 'spend = "$1"').post("v1/messages", body)[0] == 200
    assert "fallbacks" not in maker.asked()[-1]


def test_m3_codexs_compactions_and_the_calls_after_them_are_metered(trusting, maker):
    client, summary = Client(trusting, maker), {"type": "compaction", "encrypted_content": "c2Vh"}
    for path, items in [
        ("v1/responses", [*SAID, {"type": "compaction_trigger"}]),
        ("v1/responses/compact", SAID),
        ("v1/responses", [summary | {"id": "cmp_1"}, *SAID]),
    ]:
        assert client.post(path, CODEX | {"input": items})[0] == 200
    assert client.costs() == maker.cost(2, 10) and maker.asked()[1] == CODEX
    assert [it["output_cap"] for it in client.calls()] == [128_000] * 3
    # That endpoint takes no cap, so it needs room for the longest summary.
    assert Client(trusting, maker, 'spend = "$1"').post("v1/responses/compact", CODEX)[0] == 402


@pytest.mark.parametrize("coding, pack", [("gzip", gzip.compress), ("zstd", zstandard.compress)])
def test_m3_a_compressed_body_is_metered_by_what_it_unpacks_to(trusting, maker, coding, pack):
    client, flags = Client(trusting, maker), f"-H 'Content-Encoding: {coding}'"
    body = json.dumps(CODEX | {"input": "word " * 10_000}).encode()
    assert client.post("v1/responses", pack(body), flags=flags)[0] == 200
    (call,) = client.calls()
    assert call["cost_nano_usd"] == maker.cost(2, 10)[0] and maker.used[0][0] > len(pack(body))
    assert maker.seen("content-encoding") == [None] and within_their_holds([call])
    for packed, reason in [(pack(b" " * (33 << 20)), "over 32 MiB"), (body, f"not valid {coding}")]:
        status, said = client.post("v1/responses", packed, flags=flags)
        assert status == 403 and reason in said
    assert len(maker.bodies) == 1


def converse(user, maker, limits, terms='meter = "openai"\n'):
    """A run with a socket open. It sends each line that it is given, and prints the last event."""
    source = python(f"""
        import json, sys
        from websockets.sync.client import connect
        with connect("wss://origin.test:{maker.port}/v1/responses") as socket:
            print("open", flush=True)
            for line in sys.stdin:
                socket.send(line)
                if json.loads(line)["type"] == "response.cancel":
                    continue
                while (event := json.loads(socket.recv()))["type"] == "response.created":
                    pass
                print(json.dumps(event), flush=True)
    """)[1:]
    profile = f"{maker.grant()}{terms}[limits]\n{limits}"
    agent = user.attach([VENV / "bin/python", *source], "--read", VENV, profile=profile)

    def say(message, waits=True):
        print(json.dumps({"type": "response.create"} | message), file=agent.stdin, flush=True)
        return waits and json.loads(agent.stdout.readline())

    return say


def test_m3_each_call_on_a_websocket_is_recorded_first_held_and_charged(trusting, authority):
    trusting.set_secret("key", key := "sk-0123456789abcdef")
    with SocketMaker(authority) as maker:
        recorded = []
        maker.on_message = lambda _: recorded.append(len(trusting.log(kind="egress")))
        say = converse(trusting, maker, 'spend = "$5"', 'meter = "openai"\nsecret = "key"\n')
        reply = say(CODEX | {"generate": False})
        for _ in range(2):
            reply = say(CODEX | {"previous_response_id": reply["response"]["id"]})
        assert reply["echo"] == f"Bearer {'*' * len(key)}" and recorded == [2, 3, 4]
        made = calls(trusting)
        assert [it["cost_nano_usd"] for it in made] == maker.cost(2, 10) and within_their_holds(
            made
        )
        # What it goes on from is known, so it is not held as a whole context.
        assert [(it["output_cap"], "estimated" in it) for it in made] == [(128_000, False)] * 3
        assert settled(trusting, "spend")["spent"] == sum(maker.cost(2, 10))
        for unread in ({"type": "response.steer"}, CODEX | {"background": True}):
            refusal = say(unread)
            assert (refusal["status"], refusal["error"]["code"]) == (403, "unpriced")
        assert len(maker.messages_seen) == 3 and say(CODEX)["type"] == "response.completed"


@pytest.mark.parametrize("terms", ['meter = "openai"\n', ""])
def test_m3_a_websocket_stops_at_the_budget(trusting, authority, terms):
    with SocketMaker(authority) as maker:
        maker.length = 30_000
        say = converse(trusting, maker, 'spend = "$0.50"', terms)
        ends = [say(CODEX).get("status", 200) for _ in range(5)]
        assert ends[0] == 200 and ends[-1] == 402 and sum(maker.cost(2, 10)) <= DOLLAR // 2
        say = converse(trusting, maker, "", terms)
        assert {say(CODEX)["type"] for _ in range(5)} == {"response.completed"}


def test_m3_a_call_on_a_websocket_is_charged_however_it_ends(trusting, authority):
    with SocketMaker(authority) as maker:
        say, body = converse(trusting, maker, 'spend = "$5"'), CODEX | {"max_output_tokens": 100}
        maker.edit = lambda _: [{"type": "error", "status": 400}]
        assert say(body)["status"] == 400
        has_ended = threading.Event()
        maker.edit = lambda events: (
            it for it in events if it is events[0] or has_ended.wait(PATIENCE)
        )
        say(body, waits=False)
        wait_for(lambda: len(maker.used) == 2)
        trusting.freeze()
        turned_away, frozen = calls(trusting)
        has_ended.set()
    assert (turned_away["cost_nano_usd"], turned_away["result"]) == (0, "failed")
    assert (frozen["cost_nano_usd"], frozen["result"]) == (frozen["held"]["spend"], "frozen")


def test_m3_an_error_that_may_answer_an_earlier_message_does_not_cancel_a_charge(
    trusting, authority
):
    with SocketMaker(authority) as maker:
        say = converse(trusting, maker, 'spend = "$5"')
        answers = iter([[], [{"type": "error", "status": 400}]])
        maker.edit = lambda _: next(answers)
        say({"type": "response.cancel"}, waits=False)
        say(CODEX | {"max_output_tokens": 100})
        (call,) = calls(trusting)
    assert call["cost_nano_usd"] == call["held"]["spend"] > 0


def test_a_call_on_a_websocket_that_the_agent_leaves_is_charged_its_true_cost(trusting, authority):
    with SocketMaker(authority) as maker:
        has_left = threading.Event()
        maker.edit = lambda events: (
            it for it in events if it is events[0] or has_left.wait(PATIENCE)
        )
        source = python(f"""
            from websockets.sync.client import connect
            url = "wss://origin.test:{maker.port}/v1/responses"
            with connect(url, close_timeout=0) as socket:
                socket.send({json.dumps(CODEX | {"type": "response.create"})!r})
                socket.recv()
            input("left\\n")
        """)[1:]
        profile = f'{maker.grant()}meter = "openai"\n[limits]\nspend = "$5"'
        trusting.attach([VENV / "bin/python", *source], "--read", VENV, profile=profile)
        has_left.set()
        (call,) = calls(trusting)
    assert [call["cost_nano_usd"]] == maker.cost(2, 10) and "estimated" not in call


LONG = "word " * 80_000
COUNTED = [
    (
        "v1/chat/completions",
        {"model": "gpt-5.5", "messages": [{"role": "user", "content": LONG}]},
        "v1/responses/input_tokens",
        (5, 30),
    ),
    ("v1/messages", CLAUDE | {"system": LONG}, "v1/messages/count_tokens", (5, 25)),
    ("v1/responses", {"model": "gpt-5.5", "input": LONG}, "v1/responses/input_tokens", (5, 30)),
    (
        "v1beta/models/gemini-3.1-pro-preview:generateContent",
        {"contents": [{"parts": [{"text": LONG}]}]},
        "v1beta/models/gemini-3.1-pro-preview:countTokens",
        (2, 12),
    ),
]


@pytest.mark.parametrize(
    "path, body, counter, price", COUNTED, ids=["chat", "claude", "gpt", "gemini"]
)
def test_m5_the_provider_counts_a_long_context_whose_bytes_would_not_fit(
    trusting, maker, path, body, counter, price
):
    maker.length = 10**6
    client = Client(trusting, maker, 'spend = "$0.90"', terms='paths = ["/*"]\n')
    assert client.post(path, body)[0] == 200 and maker.paths() == [f"/{counter}", f"/{path}"]
    assert [it["content"]["path"] for it in trusting.log(kind="egress")] == maker.paths()
    assert client.costs() == maker.cost(*price) and within_their_holds(client.calls())
    # A grant that does not cover the count is not widened by it, and a large budget needs none.
    narrow = f'paths = ["/{path}"]\n'
    assert Client(trusting, maker, 'spend = "$0.90"', terms=narrow).post(path, body)[0] == 402
    assert Client(trusting, maker, 'spend = "$50"').post(path, body)[0] == 200
    assert maker.paths()[2:] == [f"/{path}"]


def test_m5_content_that_could_change_after_a_count_is_not_counted(trusting, maker):
    def document(**source):
        content = [{"type": "document", "source": source}]
        return CLAUDE | {"messages": [{"role": "user", "content": content}]}

    client = Client(trusting, maker, 'spend = "$1"')
    assert client.post("v1/messages", document(type="url", url="https://a.test/a.pdf"))[0] == 402
    assert maker.paths() == []
    assert client.post("v1/messages", document(type="base64", data="JVBERi0="))[0] == 200


def test_m9_a_thread_and_a_toolset_that_the_client_runs_are_held_at_their_real_size(
    trusting, maker
):
    client, body = Client(trusting, maker, 'spend = "$0.20"'), CLAUDE | {"max_tokens": 100}
    status, said = client.post("v1/messages", body | {"thread": {"type": "create"}})
    earlier = {"type": "continue", "previous_message_id": json.loads(said)["id"]}
    toolsets = [[{"type": f"{it}_toolset_20260801"}] for it in ("browser", "computer")]
    others = [{"thread": earlier}, *({"tools": it} for it in toolsets)]
    assert [status, *(client.post("v1/messages", body | it)[0] for it in others)] == [200] * 4
    assert client.costs() == maker.cost(5, 25) and within_their_holds(client.calls())
    # A thread that this run did not make could be as long as the model's context.
    stranger = Client(trusting, maker, 'spend = "$0.20"')
    assert stranger.post("v1/messages", body | {"thread": earlier})[0] == 402
