//! Profiles as people write them, and the decisions that follow.
#![cfg(test)]

use redoubt_model::{
    policy::{
        egress, rule,
        tools::{self, Offer},
    },
    profile::Profile,
    tool_name,
};
use serde_json::json;

fn profile(text: &str) -> Profile {
    Profile::from_toml("p.toml", text.as_bytes()).unwrap()
}

fn error(text: &str) -> String {
    Profile::from_toml("p.toml", text.as_bytes()).unwrap_err().to_string()
}

#[test]
fn a_profile_saved_on_windows_means_what_its_author_meant() {
    let plain =
        "[[egress]]\nhost = 'api.example.com'\n[limits]\nmemory = '2000MB'\nwall_time = '30m'\n";
    let typed = "\u{feff}[[egress]]\r\nhost = 'API.Example.com'\r\n[limits]\r\nmemory = '2 GB'\r\nwall_time = '30 min'\r\n";
    let json = profile(plain).to_json().unwrap();
    assert_eq!(profile(typed).to_json().unwrap(), json);
    let utf16: Vec<u8> = typed.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(Profile::from_toml("p", &utf16).unwrap().to_json().unwrap(), json);
    assert_eq!(Profile::from_json(&json).unwrap().to_json().unwrap(), json);
}

#[test]
fn a_wrong_profile_gets_the_file_line_key_and_a_suggestion() {
    let server = "[tool_servers.git]\ncommand = ['x']\n";
    let cases = [
        ("\n[limits]\nmemroy = '1GB'", "p.toml:3: limits.memroy:", "did you mean `memory`?"),
        ("risk = 'hihg'", "p.toml:1: risk:", "did you mean `high`?"),
        ("[limits]\nmemory = 2048", "p.toml:2: limits.memory:", "\"512MiB\""),
        (
            "[[egress]]\nhost = 'https://a.test/v1'",
            "p.toml:2: egress[0].host:",
            "host = \"a.test\"",
        ),
        (
            "[[egress]]\nhost = 'a.test'\nports = [70000]",
            "p.toml:3: egress[0].ports[0]:",
            "1 to 65535",
        ),
        ("[[egress]]\nhost = 'a.test'\nports = 443", "p.toml:3: egress[0].ports:", "ports = ["),
        ("[egress]\nhost = 'a.test'", "p.toml:1: egress:", "[[egress]]"),
        (
            "[[egress]]\nhost = 'a.test'\npaths = ['v1']",
            "p.toml:3: egress[0].paths[0]:",
            "starts with a slash",
        ),
        (
            "[[egress]]\nhost = 'a.test'\nmethods = []",
            "p.toml:3: egress[0].methods:",
            "leave this out",
        ),
        (
            "[[egress]]\nhost = 'a.test'\nsecret_env = 'K'",
            "p.toml:3: egress[0].secret_env:",
            "add secret",
        ),
        (
            "[[egress]]\nhost = 'a.test'\nforward = 5432",
            "p.toml:3: egress[0].forward:",
            "one host and one port",
        ),
        (
            "[[egress]]\nhost = '*.test'\nsecret = 'a'\n[[egress]]\nhost = 'a.test'\nsecret = 'b'",
            "p.toml:6: egress[1].secret:",
            "keep one",
        ),
        (
            "[filesystem.labels]\ndata = { classification = 'internal' }",
            "p.toml:2: filesystem.labels.data:",
            "no grant has this path",
        ),
        (
            "[tool_servers.a]\nurl = 'https://a.test'\ncommand = ['x']",
            "p.toml:3: tool_servers.a.command:",
            "remove this",
        ),
        (
            "[tool_servers.a]\ncommand = ['x']\nsecret = 'k'",
            "p.toml:3: tool_servers.a.secret:",
            "goes with a url",
        ),
        (
            "oversight = 'over-the-loop'\n[[egress]]\nhost = 'a.test'\neffect = 'irreversible'",
            "p.toml:1: oversight:",
            "no grant may be irreversible",
        ),
        ("scope = “acme”", "p.toml:1:", "straight quotes"),
        ("[limits]\nscope = 'a'", "p.toml:2: limits.scope:", "top of the file"),
        ("version = 2", "p.toml:1: version:", "version = 1"),
        ("[env]\nHTTPS_PROXY = 'x'", "p.toml:2: env.HTTPS_PROXY:", "remove it"),
        (
            &format!("{server}[[tools]]\nserver = 'gti'\nnames = ['*']"),
            "p.toml:4: tools[0].server:",
            "\"git\"?",
        ),
        (
            &format!("{server}[[tools]]\nserver = 'git'\nnames = ['*']\nwhen = 'args.'"),
            "p.toml:6: tools[0].when:",
            "CEL",
        ),
        (
            "[[egress]]\nhost = '*.a.test'\naddress = '10.0.0.1'\n[[egress]]\nhost = 'b.a.test'\naddress = '10.0.0.2'",
            "p.toml:6: egress[1].address:",
            "keep one",
        ),
    ];
    for (text, place, suggestion) in cases {
        let error = error(text);
        assert!(error.starts_with(place) && error.contains(suggestion), "{text}\n{error}");
    }
}

#[test]
fn a_wrong_amount_is_refused_with_the_accepted_forms() {
    for (line, form) in [
        ("spend = 5", "5.00 USD"),
        ("spend = '-1 USD'", "5.00 USD"),
        ("tokens = -1", "200k"),
        ("tool_calls = 1.5", "500"),
        ("requests = '99999999999999999999'", "500"),
        ("egress_bytes = 100", "512MiB"),
        ("disk = '-1GB'", "512MiB"),
        ("vram = 8", "512MiB"),
        ("cpu_time = 30", "90s"),
        ("gpu_time = '1'", "90s"),
        ("cpus = 0", "0.5"),
    ] {
        let said = error(&format!("[limits]\n{line}"));
        assert!(said.contains(":2: limits.") && said.contains(form), "{said}");
    }
    assert!(error("[prices.m]\ninput = '2.50'\noutput = '$1'").contains("prices.m.input"));
    let meters = "[[egress]]\nhost = 'a.test'\nmeter = 'openai'\n[[egress]]\nhost = 'a.test'\nmeter = 'anthropic'";
    assert!(error(meters).contains("another meter"));
}

#[test]
fn over_the_loop_needs_a_budget_over_everything_that_writes() {
    let tool = "[tool_servers.a]\ncommand = ['x']\n[[tools]]\nserver = 'a'\nnames = ['*']\n";
    let (host, model) =
        ("[[egress]]\nhost = 'a.test'\n", "[[egress]]\nhost = 'a.test'\nmeter = 'openai'\n");
    for (grants, wrong, right) in [
        ("", "memory = '1GB'", "spend = '$1'"),
        (tool, "spend = '$1'", "tool_calls = 9"),
        (host, "tool_calls = 9", "requests = 9"),
        (model, "tool_calls = 9", "tokens = 9"),
    ] {
        let text = |limit| format!("oversight = 'over-the-loop'\n{grants}[limits]\n{limit}");
        assert!(error(&text(wrong)).contains("this mode needs a budget"), "{grants}");
        Profile::from_toml("a", text(right).as_bytes()).unwrap();
    }
}

#[test]
fn oversized_and_deeply_nested_profiles_are_refused() {
    assert!(error(&"# padding\n".repeat(30_000)).contains("256 KiB"));
    assert!(
        error(&format!("env = {}{}", "[".repeat(5000), "]".repeat(5000))).starts_with("p.toml:1:")
    );
    assert!(error(&"[[egress]]\nhost = 'a.test'\n".repeat(1025)).contains("at most 1024"));
}

#[test]
fn e9_the_order_of_overlapping_grants_is_irrelevant() {
    let wide = "[[egress]]\nhost = '*.corp.test'\nprivate = true\n";
    let narrow = "[[egress]]\nhost = 'a.corp.test'\n";
    let host = "a.corp.test".parse().unwrap();
    let decide = |text: String| egress::decide(&profile(&text).egress, &host, 443).unwrap();
    let route = decide(format!("{wide}{narrow}"));
    assert_eq!(route, decide(format!("{narrow}{wide}")));
    assert_eq!(route.rule, "egress[a.corp.test]");
    let other_port = egress::decide(&profile(wide).egress, &host, 22).unwrap_err();
    assert_eq!(other_port.rule, rule::DEFAULT_DENY);
}

#[test]
fn inside_addresses_need_their_own_grant() {
    let host = "a.test".parse().unwrap();
    let check = |extra: &str, addresses: &str| {
        let grants = profile(&format!("[[egress]]\nhost = 'a.test'\n{extra}")).egress;
        let addresses: Vec<_> = addresses.split(' ').map(|text| text.parse().unwrap()).collect();
        egress::decide(&grants, &host, 443).unwrap().check_resolved(&host, &addresses).is_ok()
    };
    assert!(check("", "8.8.8.8"));
    for inside in ["10.1.2.3", "127.0.0.1", "8.8.8.8 192.168.0.1", "::ffff:10.0.0.1"] {
        assert!(!check("", inside) && check("private = true", inside), "{inside}");
    }
    assert!(!check("private = true", "169.254.169.254"));
}

#[test]
fn only_a_grant_by_name_opens_the_host_machine() {
    let address = |pattern: &str| {
        let grants = profile(&format!("[[egress]]\nhost = '{pattern}'")).egress;
        egress::decide(&grants, &"host.redoubt.internal".parse().unwrap(), 80).unwrap().address
    };
    assert_eq!(address("host.redoubt.internal"), "127.0.0.1".parse().ok());
    assert_eq!(address("*.internal"), None);
}

#[test]
fn tool_grants_match_by_name_and_condition() {
    let profile = profile(
        r#"
        [tool_servers.git]
        command = ["x"]
        [[tools]]
        server = "git"
        names = ["git_diff*"]
        [[tools]]
        server = "git"
        names = ["git_branch"]
        when = 'args.name.startsWith("agent/")'
        "#,
    );
    let grants = &profile.tools;
    let decide = |tool, args| {
        tools::judge(&profile, Offer::Tool, "git", tool, &args)
            .map(|it| it.ruling.rule)
            .map_err(|denial| denial.rule)
    };
    assert_eq!(decide("git_diff_staged", json!({})).unwrap(), "tools[git: git_diff*]");
    assert!(decide("git_branch", json!({"name": "agent/x"})).is_ok());
    assert_eq!(decide("git_branch", json!({"name": "main"})), Err(rule::CONDITION));
    assert_eq!(decide("git_branch", json!({"name": 7})), Err(rule::CONDITION));
    assert_eq!(decide("git_branch", json!({})), Err(rule::CONDITION));
    assert_eq!(decide("git_commit", json!({})), Err(rule::DEFAULT_DENY));
    assert!(
        Offer::Tool.is_listed(grants, "git", "git_branch")
            && !Offer::Tool.is_listed(grants, "other", "git_diff")
    );
}

#[test]
fn m8_exposed_names_are_plain_short_and_distinct() {
    let long = "x".repeat(63);
    let tools = ["a.b", "a_b", "a/b", "é", &format!("{long}1"), &format!("{long}2")];
    let names = tools.map(|tool| tool_name::exposed("srv", tool));
    assert_eq!(names[1], "srv__a_b");
    assert_eq!(std::collections::BTreeSet::from(names.clone()).len(), tools.len());
    for name in names {
        assert!(
            name.len() <= 64 && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'),
            "{name}"
        );
        assert_eq!(tool_name::split(&name).unwrap().0, "srv");
    }
}
