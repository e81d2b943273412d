//! The names under which an agent sees the tools of several servers.

const MAX_BYTES: usize = 64;
const MAX_SERVER_BYTES: usize = 32;
const SEPARATOR: &str = "__";
const DIGEST_CHARS: usize = 10;

fn is_plain(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '-'
}

/// These rules make the first `__` in an exposed name the end of the server's name.
pub fn check_server(name: &str) -> Result<(), String> {
    let fits = (1..=MAX_SERVER_BYTES).contains(&name.len()) && name.chars().all(is_plain);
    if fits && !name.contains(SEPARATOR) && !name.ends_with('_') {
        return Ok(());
    }
    Err(format!(
        "a tool server's name is up to {MAX_SERVER_BYTES} letters, digits, `-` and single inner `_`"
    ))
}

/// `server__tool` where model APIs accept that; otherwise a stand-in that ends in a digest of the
/// tool's name, and so does not depend on what other tools there are.
pub fn exposed(server: &str, tool: &str) -> String {
    let name = format!("{server}{SEPARATOR}{tool}");
    if name.len() <= MAX_BYTES && name.chars().all(is_plain) {
        return name;
    }
    let plain = name.chars().map(|c| if is_plain(c) { c } else { '_' });
    let stem: String = plain.take(MAX_BYTES - DIGEST_CHARS - 1).collect();
    format!("{stem}_{}", &crate::digest(tool)[..DIGEST_CHARS])
}

/// The server's name, and the rest: the tool's own name unless that needed a stand-in.
pub fn split(exposed: &str) -> Option<(&str, &str)> {
    exposed.split_once(SEPARATOR)
}
