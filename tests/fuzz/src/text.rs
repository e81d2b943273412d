//! Short values, as people and agents write them.

use std::{
    fmt::{Debug, Display},
    str::FromStr,
};

use redoubt_model::{
    amount::{Count, Cpus, Size, Span},
    condition::Condition,
    host::{self, Host, HostPattern},
    json,
    money::Money,
    path::{PathPattern, Readings},
    redact,
    scope::Scope,
    text, tool_name,
    url::{Method, Url},
};
use serde_json::{Value, json};

/// What is signed is the value as it is written back, so that must mean the same.
fn round_trip<T: FromStr<Err: Debug> + Display + PartialEq + Debug>(text: &str) {
    if let Ok(value) = text.parse::<T>() {
        assert_eq!(value.to_string().parse::<T>().unwrap(), value);
    }
}

pub fn words(bytes: &[u8]) {
    let whole = String::from_utf8_lossy(bytes);
    let (first, second) = whole.split_once('\n').unwrap_or((&whole, ""));
    let checks = [
        round_trip::<Size>,
        round_trip::<Span>,
        round_trip::<Count>,
        round_trip::<Cpus>,
        round_trip::<Money>,
        round_trip::<Host>,
        round_trip::<HostPattern>,
        round_trip::<Url>,
        round_trip::<Method>,
        round_trip::<Scope>,
        round_trip::<PathPattern>,
    ];
    checks.iter().for_each(|check| check(first));
    let _ = host::parse_with_port::<Host>(first);
    let path = Readings::of(second);
    if let Ok(pattern) = first.parse::<PathPattern>() {
        assert!(!pattern.grants(&path) || pattern.restricts(&path));
    }
    assert!(!text::inert(&whole).contains(char::is_control));
    text::clip(&whole, first.len() / 2);
    let exposed = tool_name::exposed("server", first);
    assert!(exposed.len() <= 64 && tool_name::split(&exposed).is_none_or(|it| it.0 == "server"));
}

pub fn condition(bytes: &[u8]) {
    if let Ok(condition) = String::from_utf8_lossy(bytes).parse::<Condition>() {
        let _ = condition.holds(&json!({ "name": "agent/a", "n": 7, "list": [1.5, null] }));
    }
}

fn count(value: &Value) -> usize {
    1 + match value {
        Value::Array(items) => items.iter().map(count).sum(),
        Value::Object(fields) => fields.values().map(count).sum(),
        _ => 0,
    }
}

pub fn json(bytes: &[u8]) {
    let (most, _) = (json::values(bytes), json::has_duplicate_key(bytes));
    let Ok(mut value) = serde_json::from_slice::<Value>(bytes) else { return };
    assert!(count(&value) <= most);
    let fields = ["email".to_owned(), "card.number".to_owned()];
    redact::remove(&mut value, &fields);
    assert!(value.get("email").is_none() && value.pointer("/card/number").is_none());
}
