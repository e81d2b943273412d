//! A restriction on a tool, a resource or a field holds however its subject is spelt.

use std::sync::Arc;

use redoubt_model::{
    policy::{
        guardrails::{Guardrails, Subject},
        tools::{Offer, judge},
    },
    profile::Profile,
    redact, secret,
};
use serde_json::json;

const FILES: &str = "[tool_servers.files]\ncommand = ['x']
[[tools]]\nserver = 'files'\nresources = ['file:///data/*']
[[tools]]\nserver = 'files'\nresources = ['file:///data/hr/*']\napproval = true";

#[test]
fn no_spelling_of_a_uri_avoids_its_stricter_grant() {
    let profile = Profile::from_toml("a", FILES.as_bytes()).unwrap();
    let holds = |uri| {
        judge(&profile, Offer::Resource, "files", uri, &json!({}))
            .map(|it| it.ruling.holds.len())
            .map_err(|it| it.rule)
    };
    assert_eq!([holds("file:///data/a%20b"), holds("file:///data/hr/x")], [Ok(0), Ok(1)]);
    for uri in ["file:///data/%68r/x", "file:///data//hr/x"] {
        assert_eq!(holds(uri), Err("ambiguous-path"));
    }
}

#[test]
fn a_guardrail_matches_the_name_that_the_agent_sees_and_any_spelling_of_a_uri() {
    let rules = json!({ "forbid": [{ "names": ["git__push", "file:///hr/*"] }] });
    let (rules, args) = (Guardrails::from_json(&rules).unwrap(), Arc::new(json!({})));
    let allows = |name| {
        rules.judge("id", &Subject::of_tool(&Profile::default(), "git", name, &args)).is_ok()
    };
    assert_eq!(["push", "file:///%68r/x", "pull"].map(allows), [false, false, true]);
}

#[test]
fn text_inside_structured_content_is_withheld_like_any_other() {
    let mut result = json!({ "result": "Ann, email: ann@a.test", "name": "Ann" });
    assert_eq!(redact::remove(&mut result, &["email".into()]), 1);
    assert!(!result.to_string().contains("ann@") && result["name"] == "Ann");
}

#[test]
fn a_credential_is_known_by_a_name_that_runs_on() {
    assert_eq!(
        ["PGPASSWORD", "--token", "MONKEY"].map(secret::names_a_credential),
        [true, true, false]
    );
}
