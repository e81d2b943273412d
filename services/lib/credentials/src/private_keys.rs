//! Private keys in PEM. A mere mention of their first line is none: guards and instructions often have one.

/// A key's lines have 64 or 70 characters.
const MIN_BODY: usize = 40;
/// An encrypted key has a few lines of headers before its body.
const MAX_HEADERS: usize = 4;

fn has_body(text: &str) -> bool {
    let mut runs = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '+' && c != '/');
    // A long path has the same characters, and many more slashes.
    runs.any(|run| {
        run.len() >= MIN_BODY
            && run.matches('/').count() < run.len() / 10
            && run.contains(char::is_uppercase)
    })
}

/// How many of `lines` make up the key that they start with.
fn length(lines: &[&str]) -> usize {
    let Some(first) = lines.first() else { return 0 };
    let rest = first.split_once("-----BEGIN").and_then(|(_, rest)| rest.split_once("PRIVATE KEY"));
    let Some((_, rest)) = rest else { return 0 };
    let through_end =
        |lines: &[&str]| lines.iter().position(|it| it.contains("-----END")).map(|at| at + 1);
    let start = &lines[..lines.len().min(MAX_HEADERS + 2)];
    if has_body(rest) || start[1..].iter().any(|line| has_body(line)) {
        return through_end(lines).unwrap_or(lines.len());
    }
    let stands_alone = first.starts_with("-----") && rest.trim_end() == "-----";
    if stands_alone { through_end(start).unwrap_or(1) } else { 0 }
}

pub fn is_in(text: &str) -> bool {
    text.contains("PRIVATE KEY") && remove(text).len() < text.len()
}

pub fn remove(text: &str) -> String {
    let (lines, mut end) = (Vec::from_iter(text.split_inclusive('\n')), 0);
    let is_kept = |index: &usize| {
        if *index >= end {
            end = index + length(&lines[*index..]);
        }
        *index >= end
    };
    (0..lines.len()).filter(is_kept).map(|index| lines[index]).collect()
}
