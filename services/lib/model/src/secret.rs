//! Secrets' names, what stands in for their values, and how a pasted one is recognised.

pub use redoubt_credentials::{looks_like_a_key, names_a_credential, remove_from_command};

use crate::host::{Host, HostPattern, parse_with_port};

/// How the name of a secret starts when whoever launches the run gives its value, for that run.
pub const FROM_CALLER: &str = "caller.";
/// And when that value is no key to swap for a placeholder, but only a tool server's setting that must
/// stay off the record.
pub const UNRECORDED: &str = "caller.value.";
pub const MAX_UNRECORDED_BYTES: usize = 128 << 10;
/// A shorter value could not be scrubbed from replies without harm to them.
pub const MIN_BYTES: usize = 8;
pub const MAX_BYTES: usize = 8 << 10;
const MAX_NAME_BYTES: usize = 128;
const REFERENCE: &str = "${secret:";

/// A word in a variable's name, and how that maker's keys start. Some clients check this.
const SHAPES: [(&str, &str); 7] = [
    ("ANTHROPIC", "sk-ant-api03-"),
    ("OPENAI", "sk-"),
    ("GITHUB", "ghp_"),
    ("GH_", "ghp_"),
    ("GITLAB", "glpat-"),
    ("HF_", "hf_"),
    ("SLACK", "xoxb-"),
];

pub fn check_name(name: &str) -> Result<(), String> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    if looks_like_a_key("", name) {
        return Err(format!("this takes a secret's name, and looks like its value. {FIX}"));
    }
    if is_plain && (1..=MAX_NAME_BYTES).contains(&name.len()) {
        return Ok(());
    }
    Err(format!("a secret's name is up to {MAX_NAME_BYTES} letters, digits, `.`, `-` and `_`"))
}

pub fn check_value(value: &str) -> Result<(), String> {
    if !(MIN_BYTES..=MAX_BYTES).contains(&value.len()) {
        return Err(format!("a secret has from {MIN_BYTES} to {MAX_BYTES} bytes"));
    }
    match value.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' ') {
        true => Ok(()),
        false => Err("a secret goes in a header, so it is one line of printable ASCII".into()),
    }
}

/// What the workload holds in `variable`. It is no secret, and works only through the door.
pub fn placeholder(secret: &str, variable: &str) -> String {
    let shape = SHAPES.iter().find(|(word, _)| variable.starts_with(word));
    format!("{}redoubt{}", shape.map_or("", |it| it.1), &crate::digest(secret)[..29])
}

/// Whether `HOST` or `HOST:PORT`, as a secret is bound to it, takes in every host of `pattern`.
pub fn binds(binding: &str, pattern: &HostPattern, port: u16) -> bool {
    parse_with_port::<HostPattern>(binding).is_ok_and(|(bound, own)| {
        let covers = match (pattern, &bound) {
            (HostPattern::Exact(host), _) => bound.matches(host),
            (HostPattern::Below(name), HostPattern::Below(_)) => {
                bound == *pattern || bound.matches(&Host::Name(name.clone()))
            }
            _ => false,
        };
        covers && own.is_none_or(|own| own == port)
    })
}

/// How a header's value names a secret.
pub fn reference(name: &str) -> String {
    format!("{REFERENCE}{name}}}")
}

/// The name of the unrecorded value that a whole word stands for.
pub fn unrecorded(word: &str) -> Option<&str> {
    word.strip_prefix(REFERENCE)?.strip_suffix('}').filter(|name| name.starts_with(UNRECORDED))
}

pub fn referenced(text: &str) -> impl Iterator<Item = &str> {
    text.split(REFERENCE).skip(1).map(|rest| rest.split_once('}').map_or("", |(name, _)| name))
}

pub const FIX: &str = "Store it with `redoubt secret set NAME --host HOST`, and put secret = \"NAME\" and secret_env on that host's grant";
