//! A scope is a path, matched by whole segments.

use std::{borrow::Borrow, fmt, str::FromStr};

const MAX_SEGMENTS: usize = 16;
const MAX_SEGMENT_BYTES: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Scope(Vec<String>);

impl Scope {
    /// `/`, which covers everything.
    pub const ALL: Scope = Scope(Vec::new());

    /// The scope of a profile that names none.
    pub fn local() -> Self {
        Self(vec!["local".into()])
    }

    /// Whether `other` is this scope or lies below it.
    pub fn covers(&self, other: &Scope) -> bool {
        other.0.starts_with(&self.0)
    }

    /// Whether either covers the other.
    pub fn overlaps(&self, other: &Scope) -> bool {
        self.covers(other) || other.covers(self)
    }

    pub fn child(&self, segment: &str) -> Result<Self, String> {
        check_segment(segment)?;
        if self.0.len() == MAX_SEGMENTS {
            return Err(format!(
                "a scope has at most {MAX_SEGMENTS} segments, a run's id included"
            ));
        }
        Ok(Self(self.0.iter().cloned().chain([segment.to_owned()]).collect()))
    }

    /// This scope and each one above it, short of `/`, outermost first.
    pub fn lineage(&self) -> impl Iterator<Item = Scope> + '_ {
        (1..=self.0.len()).map(|length| Self(self.0[..length].to_vec()))
    }

    /// For a run's own scope, its profile's.
    pub fn parent(&self) -> Scope {
        Self(self.0[..self.0.len().saturating_sub(1)].to_vec())
    }

    pub fn segments(&self) -> &[String] {
        &self.0
    }
}

impl Borrow<[String]> for Scope {
    fn borrow(&self) -> &[String] {
        &self.0
    }
}

fn check_segment(segment: &str) -> Result<(), String> {
    let plain = segment.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-".contains(&b));
    if plain && segment.len() <= MAX_SEGMENT_BYTES && !matches!(segment, "" | "." | "..") {
        return Ok(());
    }
    Err(format!(
        "{:?} cannot be part of a scope: use up to {MAX_SEGMENT_BYTES} letters, digits, `.`, `_` \
         or `-` between slashes, as in acme/payments (a scope covers all below it)",
        crate::text::clip(segment, 80)
    ))
}

impl FromStr for Scope {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim() {
            // An unset shell variable must not mean the whole fleet.
            "" => {
                Err("the scope is empty: name one, as in acme/payments, or / for everything".into())
            }
            "/" => Ok(Self::ALL),
            text => {
                let text = text.strip_prefix('/').unwrap_or(text);
                let text = text.strip_suffix('/').unwrap_or(text);
                text.split('/').try_fold(Self::ALL, |scope, segment| scope.child(segment))
            }
        }
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() { f.pad("/") } else { f.pad(&self.0.join("/")) }
    }
}

crate::serde_as_text!(Scope);

#[cfg(test)]
mod tests {
    use super::*;

    fn scope(text: &str) -> Scope {
        text.parse().unwrap()
    }

    #[test]
    fn covers_by_whole_segments() {
        assert!(scope("acme/pay").covers(&scope("/acme/pay/bot/")));
        assert!(scope("acme/pay").covers(&scope("acme/pay")));
        assert!(!scope("acme/pay").covers(&scope("acme/payments")));
        assert!(!scope("acme/pay").covers(&scope("acme")));
        assert!(scope("/").covers(&scope("acme")));
    }

    #[test]
    fn refuses_what_could_mean_something_else() {
        for text in ["", " ", "//", "a//b", "a/../b", "a/*", "a b", &"a/".repeat(17)] {
            assert!(text.parse::<Scope>().is_err(), "{text:?}");
        }
    }
}
