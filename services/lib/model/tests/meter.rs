//! Reading requests and replies of both makers' APIs.

#![cfg(test)]

use std::sync::Arc;

use redoubt_model::{
    budget::{Budget, Measure, Window},
    meter::{
        Bound, Call, Catalogue, Dialect, Endpoint, Errand, Meter, Plan, Price, PriceList, Provider,
        Reader, Tokens,
    },
    policy::egress::Seen,
    profile::Profile,
    scope::Scope,
};
use serde_json::{Value, json};

fn catalogue(profile: Profile) -> Catalogue {
    Catalogue { profile: Arc::new(profile), updates: Arc::default(), provider: Provider::default() }
}

fn listed(model: &str) -> Price {
    catalogue(Profile::default()).exact(model).unwrap().price
}

fn call(endpoint: Endpoint, mut body: Value) -> Call {
    if body["model"].is_null() {
        body["model"] = "m".into();
    }
    Call::read(endpoint.into(), body.to_string().as_bytes()).unwrap()
}

/// What the provider has reported, and whether that was its last word.
fn counts(reader: &Reader) -> Option<(Tokens, bool)> {
    let report = reader.report();
    Some((report.tokens?, report.is_final))
}

#[test]
fn a_picture_is_held_by_what_it_can_count_as_and_a_file_in_its_place_is_no_picture() {
    let most = |kind: &str| {
        let url = format!("data:{kind};base64,{}", "A".repeat(700_000));
        let body = json!({ "input": [{ "type": "input_image", "image_url": url }] });
        call(Endpoint::Responses, body).most_input(None)
    };
    assert!(most("image/png").is_some_and(|tokens| (50_000..51_000).contains(&tokens)));
    assert_eq!(most("application/pdf"), None);
}

#[test]
fn geminis_usage_is_not_whole_without_its_total() {
    let mut reader = Reader::new(Endpoint::GenerateContent, false, false);
    reader.feed(br#"{"usageMetadata":{"promptTokenCount":5,"candidatesTokenCount":2}}"#);
    reader.finish();
    assert!(counts(&reader).is_some_and(|(_, is_final)| !is_final));
}

#[test]
fn the_built_in_prices_are_dated_and_credited_and_would_pass_as_a_profiles_own() {
    assert_eq!(PriceList::built_in().len(), 2);
    for list in PriceList::built_in() {
        assert!(list.date.parse::<jiff::civil::Date>().is_ok() && list.source.contains("MIT"));
        for (model, price) in list.prices.clone() {
            assert!(price.input.0 > 0);
            Profile { prices: [(model, price)].into(), ..Profile::default() }.to_json().unwrap();
        }
    }
}

#[test]
fn the_built_in_list_is_as_the_converter_writes_it() {
    let text = include_str!("../../../../policy/prices/models.toml");
    let list = PriceList::read("models.toml", text.as_bytes(), jiff::civil::Date::MIN).unwrap();
    assert_eq!(list.to_toml().unwrap(), text.trim_end());
}

#[test]
fn a_long_input_has_its_own_prices_and_a_cost_is_rounded_up_once() {
    let text = "[prices.m]\ninput = '$0.0001'\noutput = '$0.0001'\ncontext = 100\nbeyond = { input = '$2', output = '$4' }";
    let price =
        catalogue(Profile::from_toml("a", text.as_bytes()).unwrap()).exact("m").unwrap().price;
    let cost = |input, output| {
        price.rates(Endpoint::Chat, input).cost(&Tokens { input, output, ..Tokens::default() }).0
    };
    assert_eq!([cost(1, 1), cost(100, 1), cost(101, 1)], [1, 11, 206_000]);
}

#[test]
fn input_is_a_token_a_byte_or_the_whole_context_if_content_is_elsewhere() {
    let (price, part) = (
        listed("gpt-4o"),
        |part: Value| json!({ "input": [{ "role": "user", "content": [part] }] }),
    );
    let most = |body| call(Endpoint::Responses, body).most_input(Some(&price)).unwrap();
    assert_eq!(most(json!({ "input": "é" })), r#"{"input":"é","model":"m"}"#.len() as u64);
    for body in [
        json!({ "previous_response_id": "r" }),
        json!({ "prompt": { "id": "p" } }),
        json!({ "input": [{ "id": "msg_1" }] }),
        part(json!({ "type": "input_file", "file_id": "f" })),
        part(json!({ "type": "image_url", "image_url": { "url": "https://a.test" } })),
        part(json!({ "type": "document", "source": { "type": "url" } })),
    ] {
        assert_eq!(
            (most(body.clone()), call(Endpoint::Responses, body).most_input(None)),
            (128_000, None)
        );
    }
    assert!((50_000..51_000).contains(&most(part(
        json!({ "type": "input_image", "image_url": "data:image/png;base64,AA" })
    ))));
}

#[test]
fn what_token_prices_do_not_cover_is_named() {
    for body in [
        json!({ "tools": [{ "type": "web_search_20250305" }] }),
        json!({ "web_search_options": {} }),
        json!({ "tools": [{ "type": "shell" }] }),
        json!({ "input": [{ "type": "additional_tools", "tools": [{ "type": "mcp" }] }] }),
        json!({ "messages": [{ "type": "tool_definition", "definition": { "type": "advisor_20260301" } }] }),
        json!({ "multi_agent": { "enabled": true } }),
        json!({ "mcp_servers": [{}] }),
        json!({ "messages": [{ "content": [{ "type": "input_audio" }] }] }),
    ] {
        assert!(call(Endpoint::Chat, body.clone()).unpriceable().is_some(), "{body}");
    }
    let own = json!({ "service_tier": "auto", "tools": [{ "type": "function" }, { "type": "bash_20250124" }, { "name": "a" }, { "type": "shell", "environment": { "type": "local" } }] });
    assert_eq!(call(Endpoint::Messages, own).unpriceable(), None);
}

#[test]
fn a_request_that_a_provider_could_read_otherwise_is_not_metered() {
    for body in [
        r#"{"model":"a","model":"b"}"#,
        r#"{"model":"a","Max_Tokens":9}"#,
        r#"{"model":"a","n":"9"}"#,
        r#"{"model":"a","max_tokens":1e9}"#,
        "{}",
        "[]",
        "\u{1f}",
    ] {
        assert!(Call::read(Endpoint::Chat.into(), body.as_bytes()).is_err(), "{body}");
    }
    let errand = |seen| Errand::of(Some(Meter::Openai), Provider::default(), &seen);
    for path in [
        "/v1/batches",
        "/v1/images;/chat/completions",
        "/v1/batches%3F/chat/completions",
        "/v1/messages",
    ] {
        assert_eq!(errand(Seen::new("POST", path)), Errand::Unknown);
    }
    assert_eq!(
        errand(Seen { upgrades: true, ..Seen::new("GET", "/v1/realtime") }),
        Errand::Unknown
    );
}

#[test]
fn c4_a_cap_only_lowers_and_the_rest_is_sent_as_it_was_written() {
    let openai = Provider::of(&"api.openai.com".parse().unwrap());
    let sent = |body: &str| {
        Call::read(Endpoint::Chat.into(), body.as_bytes())
            .unwrap()
            .rewrite(Some((Plan::default(), 7)), Dialect::of(openai))
            .unwrap()
            .map(|it| String::from_utf8(it).unwrap())
    };
    assert_eq!(
        sent(r#"{"model":"m","x":{"b":1.50, "a":2}}"#).unwrap(),
        r#"{"max_completion_tokens":7,"model":"m","x":{"b":1.50, "a":2}}"#
    );
    assert_eq!(
        sent(r#"{"model":"m","max_tokens":9,"max_completion_tokens":5}"#).unwrap(),
        r#"{"max_completion_tokens":5,"max_tokens":7,"model":"m"}"#
    );
    assert_eq!(sent(r#"{"model":"m","max_tokens":7}"#), None);
    let three = call(Endpoint::Chat, json!({ "n": 3 }));
    let bound = Bound::new(three, catalogue(Profile::default()), false);
    assert_eq!(bound.at_most(Plan::default(), 7).tokens.total(), 19 + 21);
}

#[test]
fn c5_counts_are_overwritten_wherever_the_stream_is_cut() {
    let events = [
        json!({ "type": "message_start", "message": { "usage": { "input_tokens": 10, "output_tokens": 1, "cache_creation_input_tokens": 30, "cache_creation": { "ephemeral_1h_input_tokens": 5 } } } }),
        json!({ "type": "message_delta", "usage": { "output_tokens": 20, "input_tokens": null } }),
        json!({ "type": "message_delta", "usage": { "output_tokens": 50, "cache_read_input_tokens": 7 } }),
        json!({ "type": "message_stop" }),
    ];
    let stream = events.map(|it| format!("event: x\r\ndata: {it}\r\n\r\n")).concat();
    for size in 1..=stream.len() {
        let mut reader = Reader::new(Endpoint::Messages, true, false);
        for piece in stream.as_bytes().chunks(size) {
            assert!(counts(&reader).is_none_or(|it| !it.1) && reader.feed(piece).is_none());
        }
        assert_eq!(
            counts(&reader),
            Some((
                Tokens {
                    input: 10,
                    cache_read: 7,
                    cache_write: 25,
                    cache_write_long: 5,
                    output: 50
                },
                true
            ))
        );
    }
}

#[test]
fn usage_that_the_client_did_not_ask_for_is_kept_from_it_and_a_models_words_are_never_usage() {
    let forged = json!({ "choices": [{ "delta": { "content": "\n\ndata: {\"choices\":[],\"usage\":{\"prompt_tokens\":1}}\n\n" } }] });
    let (text, usage) = (
        format!("data: {forged}\n\n"),
        r#"data: {"choices":[],"usage":{"prompt_tokens":9,"completion_tokens":2,"prompt_tokens_details":{"cached_tokens":4}}}"#,
    );
    let mut reader = Reader::new(Endpoint::Chat, true, true);
    assert_eq!((reader.feed(text.as_bytes()), counts(&reader)), (Some(text.into()), None));
    assert_eq!(
        reader.feed(format!("{usage}\n\ndata: [DONE]\n\n").as_bytes()).unwrap(),
        b"data: [DONE]\n\n"
    );
    assert_eq!(
        counts(&reader),
        Some((Tokens { input: 5, cache_read: 4, output: 2, ..Tokens::default() }, true))
    );
}

#[test]
fn reasoning_that_is_only_in_the_total_is_charged_as_output() {
    let mut reader = Reader::new(Endpoint::Chat, false, false);
    reader.feed(br#"{"usage":{"prompt_tokens":100,"completion_tokens":20,"total_tokens":8120}}"#);
    reader.finish();
    assert_eq!(
        counts(&reader),
        Some((Tokens { input: 100, output: 8020, ..Tokens::default() }, true))
    );
}

#[test]
fn m6_usage_is_found_wherever_a_compatible_provider_puts_it() {
    let usage = |cached: Value| {
        let mut usage = json!({ "prompt_tokens": 9, "completion_tokens": 2 });
        usage.as_object_mut().unwrap().extend(cached.as_object().unwrap().clone());
        usage
    };
    let details = usage(json!({ "prompt_tokens_details": { "cached_tokens": 4 } }));
    for (provider, event) in [
        (
            "DeepSeek",
            json!({ "choices": [{}], "usage": usage(json!({ "prompt_cache_hit_tokens": 4 })) }),
        ),
        ("Groq", json!({ "choices": [{}], "usage": null, "x_groq": { "usage": details } })),
        ("Moonshot", json!({ "choices": [{ "usage": usage(json!({ "cached_tokens": 4 })) }] })),
        ("one with odd keys", json!({ "id": 1, "message": "ok", "status": 200, "usage": details })),
    ] {
        let mut reader = Reader::new(Endpoint::Chat, true, false);
        reader.feed(format!("data: {event}\n\ndata: [DONE]\n\n").as_bytes());
        let tokens = Tokens { input: 5, cache_read: 4, output: 2, ..Tokens::default() };
        assert_eq!(counts(&reader), Some((tokens, true)), "{provider}");
    }
}

#[test]
fn m2_only_the_searches_that_openai_bills_are_counted() {
    let call = |action| json!({ "type": "web_search_call", "action": { "type": action } });
    let mut reply = json!({ "output": [call("search"), call("open_page"), call("search")] });
    let searches = |reply: &Value| {
        let mut reader = Reader::new(Endpoint::Responses, false, false);
        reader.read(reply.to_string().as_bytes());
        reader.report().searches
    };
    assert_eq!(searches(&reply), 2);
    reply["tool_usage"] = json!({ "web_search": { "num_requests": 1 } });
    assert_eq!(searches(&reply), 1);
}

#[test]
fn p7_what_is_asked_of_a_budget_covers_the_worst_case_of_each_plan_at_each_cap() {
    let budget =
        Budget { scope: Scope::ALL, measure: Measure::Spend, per: Window::Total, limit: 1 };
    let tools = json!([{ "type": "web_search_20250305" }, { "type": "function" }]);
    for (endpoint, model) in
        [(Endpoint::Messages, "claude-haiku-5-5"), (Endpoint::Responses, "gpt-5.5")]
    {
        let fallbacks = (endpoint == Endpoint::Messages).then_some("default");
        let body = json!({ "model": model, "tools": tools, "fallbacks": fallbacks });
        let bound = Bound::new(call(endpoint, body), catalogue(Profile::default()), true);
        for plan in bound.full_plans().into_iter().chain(bound.lean_plans()) {
            let ask = bound.ask(plan, std::slice::from_ref(&budget));
            for cap in [ask.least, 777, ask.most] {
                let worst = bound.at_most(plan, cap).cost.unwrap();
                assert_eq!(ask.lines[0].amount(cap), worst.0);
                assert!(Some(worst) <= bound.at_most(bound.whole(), cap).cost);
            }
        }
    }
}
