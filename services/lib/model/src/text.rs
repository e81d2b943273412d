//! Keeps other people's text inert and bounded.

use std::borrow::Cow;

/// Escapes whatever a terminal would act on or a reader would not see.
pub fn inert(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        let invisible = matches!(
            c,
            '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}' | '\u{ad}' | '\u{180e}' | '\u{3164}' | '\u{e0000}'..='\u{e01ef}'
        );
        if c.is_control() || invisible {
            out.extend(c.escape_default());
        } else {
            out.push(c);
        }
    }
    out
}

/// At most `limit` bytes of `text`, with a mark where it was cut.
pub fn clip(text: &str, limit: usize) -> Cow<'_, str> {
    if text.len() <= limit {
        return text.into();
    }
    let end = text.floor_char_boundary(limit.saturating_sub('…'.len_utf8()));
    format!("{}…", &text[..end]).into()
}

/// The candidates that `word` could be a slip for, likeliest first.
pub fn near<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    let word = word.to_lowercase();
    let mut scored: Vec<_> = candidates
        .into_iter()
        .map(|candidate| {
            let lower = candidate.to_lowercase();
            let part = if lower.contains(&word) || word.contains(&lower) { 0.6 } else { 0.0 };
            (strsim::normalized_damerau_levenshtein(&word, &lower).max(part), candidate)
        })
        .filter(|(score, _)| *score >= 0.5)
        .collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(b.1)));
    scored.dedup();
    scored.into_iter().map(|(_, candidate)| candidate).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_direction_marks_become_visible() {
        assert_eq!(inert("a\x1b[2J\n\u{202e}é"), "a\\u{1b}[2J\\n\\u{202e}é");
    }

    #[test]
    fn clipping_respects_characters_and_the_limit() {
        assert_eq!(clip("éééé", 6), "é…");
        assert_eq!(clip("short", 6), "short");
    }

    #[test]
    fn a_slip_finds_its_word() {
        assert_eq!(near("hots", ["ports", "host", "address"]).first(), Some(&"host"));
        assert!(near("zzz", ["host"]).is_empty());
    }
}
