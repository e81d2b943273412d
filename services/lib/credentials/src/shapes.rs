//! The names that credentials go by, and what well-known keys look like.

const KEY_PREFIXES: [&str; 14] = [
    "sk-",
    "sk_live_",
    "ghp_",
    "gho_",
    "ghs_",
    "ghu_",
    "github_pat_",
    "glpat-",
    "hf_",
    "xoxb-",
    "xoxp-",
    "AKIA",
    "AIza",
    "whsec_",
];
const CREDENTIAL_WORDS: [&str; 10] = [
    "KEY",
    "APIKEY",
    "TOKEN",
    "SECRET",
    "PASSWORD",
    "PASS",
    "PAT",
    "AUTH",
    "AUTHORIZATION",
    "CREDENTIALS",
];

/// Whether `text` ends with one of `endings`, in either case.
pub(crate) fn ends_with_any(text: &str, endings: &[&str]) -> bool {
    endings.iter().any(|ending| {
        let start = text.len().checked_sub(ending.len());
        start.is_some_and(|start| text.as_bytes()[start..].eq_ignore_ascii_case(ending.as_bytes()))
    })
}

pub fn names_a_credential(name: &str) -> bool {
    let last = name.rsplit(['_', '-']).next().unwrap_or(name);
    ends_with_any(name, &["PASSWORD", "TOKEN", "SECRET", "APIKEY"])
        || CREDENTIAL_WORDS.iter().any(|word| last.eq_ignore_ascii_case(word))
}

/// By a well-known prefix, or by a telling name with a long and random value.
pub fn looks_like_a_key(name: &str, value: &str) -> bool {
    let in_word = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    let is_random = |word: &str| {
        let has_digit = word.contains(|c: char| c.is_ascii_digit());
        let is_mixed = word.contains(char::is_uppercase) && word.contains(char::is_lowercase);
        has_digit || is_mixed || word.starts_with("AKIA")
    };
    let mut words = value.split(|c| !in_word(c)).filter(|word| word.len() >= 20 && is_random(word));
    let telling = names_a_credential(name) && !value.starts_with(['/', '~', '.']);
    value.contains("PRIVATE KEY-----")
        || words.any(|word| telling || KEY_PREFIXES.iter().any(|it| word.starts_with(it)))
}
