//! What counts as a credential in a file, and what is left without it.

#![cfg(test)]

use rand::{SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;
use redoubt_model::credentials;
use serde_json::json;

const KEY: &str = "sk-ant-api03-0123456789abcdefABCDEF";

#[test]
fn a_credential_is_found_however_its_file_spells_it() {
    for text in [
        "password = hunter2",
        "DB_PASSWORD='p(x)'",
        "# password: hunter2",
        "<password>hunter2</password>",
        "machine a.test login me password hunter2",
        "//mirror.test/:_authToken=abcd",
        r#"{"apiKey": "abcd"}"#,
        "index-url = https://me:hunter2@mirror.test/simple",
        "https://0123456789abcdef0123456789@git.test/a",
        "api-key: [groq=abcd]",
        "AWS_SECRET_ACCESS_KEY=/Jalr0XUtnFEMI/K7MDENG/bPxRfiCY0123abcd",
        "password = $2b$10$abcd",
        "TOKEN=${TOKEN:-abcd}",
        "settings[password]=hunter2",
        "settings[:password] = 'hunter2'",
        "exec tool --api-key abcd",
        "curl -H 'Authorization: Bearer abcd'",
        "-----BEGIN OPENSSH PRIVATE KEY-----",
        "9f86d081884c7d659a2feaa0c55ad015\n",
        "Bash(curl -s -u dana:hunter2 https://git.test)",
        "curl -udana:hunter2 https://git.test",
        "url = http://a1b2c3d4e5f6g7@mirror.test/simple",
        "post https://hooks.slack.com/services/T0000000/B0000000/abcdefgh",
        "TOKEN=\" pasted\"",
        "mysql -h db -phunter2",
        "db:\n  password:\n    hunter2\n",
        "\"api-key\": [\n  # Mine.\n  gemini=abcd,\n]\n",
        KEY,
    ] {
        assert!(credentials::is_in(text), "{text}");
    }
}

#[test]
fn a_setting_that_only_leads_to_one_is_none() {
    for text in [
        "password =",
        "grep -qE 'password=|api_key=' && exit 2 || exit 0",
        "grep -E 'token=.*'",
        "grep -e 'Authorization: Bearer eyJ'",
        "CACHE_KEY=statusline-git SORT_KEY=name",
        "post https://api.telegram.org/bot$BOT/sendMessage",
        "docker run -u root:staff -p3306:3306 mysql",
        "curl -u \"$NAME:$WORD\" https://git.test; find /var/lib/mysql -print",
        "password:\nuser\n",
        "auth:\n  basic:\n    enabled: true\n",
        "if token:\n    pass\n",
        "token:\n    The token to send.\n",
        "password = ${DB_PASSWORD}",
        "TOKEN=$(pass show token)",
        "token = read_token()",
        "sorted(rows, key=len)",
        "rows[own_key] = row",
        r#"LAST_PWD="\${PWD}"; set -g LAST_PWD "\$PWD""#,
        "ssl_key = /etc/ssl/private/a.key",
        "env_key = \"OPENAI_API_KEY\"",
        "use_auth: false",
        r#"curl -H "Authorization: Bearer ${MY_KEY}" -H "Authorization: Bearer $MY_KEY" $URL"#,
        r#"API_KEY="${API_KEY:-}" TOKEN="${TOKEN:?set it}""#,
        "ls | sort --key=2",
        "Bash(gh auth:*)",
        "max_tokens = 4096",
        "url = ssh://git@git.test/a",
        "x86_64-unknown-linux-gnu is the host\n",
    ] {
        assert!(!credentials::is_in(text), "{text}");
    }
}

#[test]
fn a_value_on_the_lines_below_its_name_goes_with_it() {
    for entry in [
        "api-key:\n# - old=abcd\n\n- new=abcd\n",
        "api-key: # Mine.\n  - new=abcd\n",
        "api-key: [\n  new=abcd,\n]\n",
        "api-key: [old=abcd,\n  new=abcd]\n",
        "\u{feff}'api-key' : |+\n  abcd\n",
        "#api-key:\n#  - old=abcd\n",
    ] {
        assert_eq!(credentials::remove_from_lines(&format!("{entry}model: m\n")), "model: m\n");
    }
    let script = "if true; then\n# It needs a token:\n  login\nfi\n";
    assert_eq!(credentials::remove_from_lines(script), "if true; then\n  login\nfi\n");
    let list = "- name: a\n  token:\n    abcd\n  size: 1\n- name: b\n";
    assert_eq!(credentials::remove_from_lines(list), "- name: a\n  size: 1\n- name: b\n");
}

#[test]
fn a_mirror_keeps_its_host_and_a_switch_stays() {
    assert_eq!(credentials::remove_from_lines("always-auth=true\r\n"), "always-auth=true\r\n");
    let left =
        credentials::remove_from_lines("index-url = https://me:hunter2@mirror.test/simple\n");
    assert_eq!(left, "index-url = https://mirror.test/simple\n");
}

#[test]
fn a_command_loses_all_of_a_credential_and_nothing_else() {
    for (command, left) in [
        ("NTFY_TOKEN=ab,cd notify done", "NTFY_TOKEN=# notify done"),
        (r"if true; then PASSWORD=ab\ cd; fi", "if true; then PASSWORD=#; fi"),
        (r#"export TOKEN="ab'c \"d" B=1"#, "export TOKEN=\"#\" B=1"),
        ("curl -H 'Cookie: a=b; c=d' -u me:abcd host", "curl -H 'Cookie: #' -u me:# host"),
        ("curl -H 'Authorization: Bearer abcd' host", "curl -H 'Authorization: Bearer #' host"),
        ("get ${TOKEN:-abcd}/é https://me:abcd@host", "get ${TOKEN:-#}/é https://host"),
        ("TOKEN=abcd", "TOKEN=#"),
        ("get 'http://host/?token=abcd&page=1'", "get 'http://host/?token=#&page=1'"),
        ("mysql -p'ab cd' db", "mysql -p'#' db"),
        (&format!("login {KEY} --token={KEY} now"), "login # --token=# now"),
    ] {
        let left = format!("{}\r\n", left.replace('#', "removed-by-redoubt"));
        assert_eq!(credentials::remove_from_script(&format!("{command}\r\n")), left);
    }
}

#[test]
fn a_private_key_goes_and_a_mention_of_one_stays() {
    let (first, last) = ("-----BEGIN RSA PRIVATE KEY-----", "-----END RSA PRIVATE KEY-----");
    let body = "Ab1+".repeat(16);
    let guard = format!(
        "if grep -q -- '{first}'; then exit 2; fi\n/opt/Some/very/long/path/to/the/next/guard/of/mine\n"
    );
    assert!(!credentials::is_in(&guard));
    for remove in [
        credentials::remove_from_prose,
        credentials::remove_from_script,
        credentials::remove_from_lines,
    ] {
        assert_eq!(remove(&guard), guard);
        for key in [
            format!("{first}\n{body}\nAb==\n{last}\n"),
            format!("{first}\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES\n\n{body}\n{last}\n"),
            format!("pem='{first}\\n{body}\\n{last}'\n"),
        ] {
            assert!(credentials::is_in(&key));
            assert_eq!(remove(&format!("before\n{key}after\n")), "before\nafter\n");
        }
    }
}

#[test]
fn a_program_loses_the_texts_that_it_gives_to_telling_names() {
    for line in [
        "const apiKey = 'abcd1234';",
        r#"API_TOKEN: str = "abcd1234""#,
        r#"own = environ.get("NOTIFY_TOKEN", "abcd1234")"#,
        r#"post(url, auth=("dana", "abcd1234"))"#,
    ] {
        assert_eq!(
            credentials::remove_from_prose(line),
            line.replace("abcd1234", "[removed by Redoubt]")
        );
    }
    let plain = r#"token = count("gpt-4o-2024", "cl100k_base")
        key = "sha256sum""#;
    assert_eq!(credentials::remove_from_prose(plain), plain);
}

#[test]
fn settings_stay_valid_and_say_what_changed() {
    let hook = |command: &str| json!({ "type": "command", "command": command });
    let mut value = json!({
        "hooks": [hook("TOKEN=abcd notify"), { "type": "http", "url": "https://h.test/?token=abcd" }],
        "env": { "HEADERS": "X-Team: core\nX-Api-Key: abcd", "PASSWORD": 1234, "ODD": KEY },
    });
    let changed = Vec::from_iter(credentials::remove_from_value(&mut value));
    let left = json!({
        "hooks": [hook("TOKEN=removed-by-redoubt notify")],
        "env": { "HEADERS": "X-Team: core\n" },
    });
    assert_eq!(value, left);
    assert_eq!(changed, ["env.HEADERS", "hooks", "hooks.command", "hooks.url"]);
}

#[test]
fn whatever_the_text_no_credential_is_found_in_what_is_left() {
    let pieces = [
        "token", "password", "-u", "-p", "curl", "mysql", "=", ":", ": ", ":-", " ", "'", "\"",
        "\\", "}", ";", ")", "é", "abcd", "://", "@", "Bearer ", "\t", "\r", KEY,
    ];
    let mut random = ChaCha8Rng::seed_from_u64(14);
    for _ in 0..20_000 {
        let line = String::from_iter((0..10).map(|_| *pieces.choose(&mut random).unwrap()));
        // A text of one long word is taken for a token, so each has a second.
        let left = credentials::remove_from_script(&format!("run {line}\n"));
        assert!(!credentials::is_in(&left), "{line:?} left {left:?}");
    }
}

#[test]
fn settings_lose_their_credentials_and_keep_the_rest() {
    let yaml = format!(
        "model: m\r\napi-key:\r\n- gemini=abcd\r\nopenai-api-key: {KEY}\r\nread:\r\n  - A.md\r\n"
    );
    assert_eq!(credentials::remove_from_lines(&yaml), "model: m\r\nread:\r\n  - A.md\r\n");
    let mut value = json!({
        "env": { "ANTHROPIC_API_KEY": "abcd", "ODD": KEY, "MAX_THINKING_TOKENS": "9" },
        "servers": [{ "args": ["--token", "abcd", "--port", "1"], "env_key": "MY_API_KEY" }],
        "deny": ["Bash(gh auth:status)"],
        "credentials": { "user": "me" },
    });
    credentials::remove_from_value(&mut value);
    let left = json!({
        "deny": ["Bash(gh auth:status)"],
        "env": { "MAX_THINKING_TOKENS": "9" },
        "servers": [{ "args": ["--port", "1"], "env_key": "MY_API_KEY" }],
    });
    assert_eq!(value, left);
}

#[test]
fn instructions_lose_only_what_is_shaped_like_a_key() {
    let plain =
        "The key point: never print a password or token.\nSee commit 9f86d081884c7d659a2feaa0.\n";
    assert_eq!(credentials::remove_from_prose(plain), plain);
    let text = format!(
        "Use {KEY} here.\n-----BEGIN PRIVATE KEY-----\nMIIE\n-----END PRIVATE KEY-----\nEnd"
    );
    assert_eq!(credentials::remove_from_prose(&text), "Use [removed by Redoubt] here.\nEnd");
}
