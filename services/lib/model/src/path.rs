//! A request's path, as an origin may read it.
//!
//! Origins differ: some decode `%2F`, merge slashes, take `\` for `/`, or drop `;parameters`. So a
//! path has two readings, the most literal and the most forgiving. A grant must match both, and a
//! restriction applies if it matches either.

use std::{fmt, str::FromStr};

use percent_encoding::percent_decode_str;
use wildmatch::WildMatchPattern;

/// No origin is expected to decode more often than this.
const DECODINGS: usize = 3;
const MAX_PATTERN_BYTES: usize = 512;

type Glob = WildMatchPattern<'*', '\0'>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Readings {
    literal: String,
    forgiving: String,
    /// It has a `.` or `..` segment or a control character, so that no one can say where it leads.
    pub ambiguous: bool,
}

/// Decodes only what RFC 3986 says means the same either way.
fn literal(path: &str) -> String {
    let mut pieces = path.split('%');
    let mut out = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let digits = piece.get(..2).filter(|it| it.bytes().all(|b| b.is_ascii_hexdigit()));
        match digits.and_then(|it| u8::from_str_radix(it, 16).ok()) {
            Some(byte) if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) => {
                out += &format!("{}{}", byte as char, &piece[2..]);
            }
            Some(byte) => out += &format!("%{byte:02X}{}", &piece[2..]),
            None => out += &format!("%{piece}"),
        }
    }
    out
}

fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

impl Readings {
    pub fn of(path: &str) -> Self {
        let plain = (0..DECODINGS).fold(path.to_owned(), |text, _| decoded(&text));
        let segments: Vec<&str> = (plain.split(['/', '\\']))
            .map(|segment| segment.split(';').next().unwrap_or_default())
            .collect();
        let climbs = |segment: &&str| {
            let name = segment.split(['?', '#']).next().unwrap_or_default();
            matches!(name.trim_end(), "." | "..")
        };
        // Origins drop a parameter before or after decoding, and so end it in different places.
        let hides_a_slash = |text: &str| {
            text.split('/').filter_map(|it| it.split_once(';')).any(|(_, parameter)| {
                (0..DECODINGS)
                    .fold(parameter.to_owned(), |text, _| decoded(&text))
                    .contains(['/', '\\'])
            })
        };
        let ambiguous = segments.iter().any(climbs)
            || hides_a_slash(path)
            || plain.contains(char::is_control)
            || decoded(&plain) != plain;
        let mut forgiving = segments.join("/");
        while forgiving.contains("//") {
            forgiving = forgiving.replace("//", "/");
        }
        Self { literal: literal(path), forgiving, ambiguous }
    }

    /// Whether a forgiving reader could take this for one of the URIs of `pattern`.
    pub fn may_be(&self, pattern: &str) -> bool {
        wildmatch::WildMatch::new(&Self::of(pattern).forgiving).matches(&self.forgiving)
    }

    /// The same, in any case and with any ending that a forgiving reader drops.
    pub fn resembles(&self, pattern: &str) -> bool {
        let path = self.forgiving.to_lowercase();
        let bare = path.split(['?', '#']).next().unwrap_or_default();
        Glob::new(&pattern.to_lowercase()).matches(bare.trim_end_matches(['/', '.', ' ']))
    }
}

/// A whole path, in which `*` stands for any run of characters, slashes included.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathPattern(String, Readings);

impl PathPattern {
    pub fn grants(&self, path: &Readings) -> bool {
        !path.ambiguous
            && Glob::new(&self.1.literal).matches(&path.literal)
            && Glob::new(&self.1.forgiving).matches(&path.forgiving)
    }

    /// Also in any case, and with or without a last slash.
    pub fn restricts(&self, path: &Readings) -> bool {
        let touches = |pattern: &str, path: &str| {
            let (glob, path) = (Glob::new(&pattern.to_lowercase()), path.to_lowercase());
            let bare = path.split(['?', '#']).next().unwrap_or_default().trim_end_matches('/');
            [&path, bare, &format!("{bare}/")].iter().any(|it| glob.matches(it))
        };
        path.ambiguous
            || touches(&self.1.literal, &path.literal)
            || touches(&self.1.forgiving, &path.forgiving)
    }

    /// Whether some path might be granted by both.
    pub fn may_overlap(&self, other: &Self) -> bool {
        match [self, other].map(|it| it.1.literal.split_once('*').map(|(start, _)| start)) {
            [Some(a), Some(b)] => a.starts_with(b) || b.starts_with(a),
            [None, _] => other.grants(&self.1),
            [_, None] => self.grants(&other.1),
        }
    }
}

impl FromStr for PathPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let readings = Readings::of(text);
        if !text.starts_with('/') || text.len() > MAX_PATTERN_BYTES {
            return Err(r#"a path starts with a slash and has no host, as in "/v1/*""#.into());
        }
        if text.contains(['?', '#']) {
            return Err(
                "a path is matched without its query; remove the ? or # and what follows".into()
            );
        }
        if readings.ambiguous || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(
                "write the path as it is sent: percent-encoded, with no . or .. segment".into()
            );
        }
        if readings.forgiving.matches('*').count() != text.matches('*').count() {
            return Err("a * cannot be encoded, or follow a ; in its segment".into());
        }
        Ok(Self(text.to_owned(), readings))
    }
}

impl fmt::Display for PathPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

crate::serde_as_text!(PathPattern);
