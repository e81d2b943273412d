//! Host names in one spelling, and the patterns that match them.

use std::{fmt, net::IpAddr, str::FromStr};

use crate::text::clip;

/// How a workload names the machine that `egress` runs on. Its own `localhost` is the sandbox.
pub const HOST_MACHINE: &str = "host.redoubt.internal";

/// An address, or a lower-case ASCII name with no trailing dot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Host {
    Name(String),
    Address(IpAddr),
}

impl Host {
    /// Whether it stays on the machine that dials it, whatever a name server says.
    pub fn is_loopback(&self) -> bool {
        match self {
            Self::Address(address) => address.is_loopback(),
            Self::Name(name) => name == "localhost",
        }
    }

    /// Whether a grant of it opens the machine that `egress` runs on.
    pub fn names_this_machine(&self) -> bool {
        self.is_loopback() || matches!(self, Self::Name(name) if name == HOST_MACHINE)
    }
}

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bare = text.strip_prefix('[').and_then(|t| t.strip_suffix(']')).unwrap_or(text);
        if let Ok(address) = bare.parse::<IpAddr>() {
            return Ok(Self::Address(address.to_canonical()));
        }
        let invalid = || format!("{:?} is not a host name like api.example.com", clip(text, 80));
        if text.len() > 1024 {
            return Err(invalid());
        }
        let name = idna::domain_to_ascii(text).map_err(|_| invalid())?;
        let name = name.strip_suffix('.').unwrap_or(&name);
        let label_is_plain = |label: &str| {
            (1..=63).contains(&label.len())
                && !label.starts_with('-')
                && label.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-' || b == b'_')
        };
        // Resolvers read `127.1` and `0x7f000001` as addresses, so they are not names.
        let last = name.rsplit('.').next().unwrap_or_default();
        let numeric = last.bytes().all(|b| b.is_ascii_digit()) || last.starts_with("0x");
        if name.len() > 253 || numeric || !name.split('.').all(label_is_plain) {
            return Err(invalid());
        }
        Ok(Self::Name(name.to_owned()))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
            Self::Address(address) => address.fmt(f),
        }
    }
}

/// One host, or with `*.` every name below one. The narrower pattern sorts first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum HostPattern {
    Exact(Host),
    Below(String),
}

impl HostPattern {
    pub fn matches(&self, host: &Host) -> bool {
        match (self, host) {
            (Self::Exact(exact), _) => exact == host,
            (Self::Below(parent), Host::Name(name)) => is_below(name, parent),
            (Self::Below(_), Host::Address(_)) => false,
        }
    }

    /// Whether some host matches both.
    pub fn overlaps(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Exact(host), pattern) | (pattern, Self::Exact(host)) => pattern.matches(host),
            (Self::Below(a), Self::Below(b)) => a == b || is_below(a, b) || is_below(b, a),
        }
    }
}

fn is_below(name: &str, parent: &str) -> bool {
    name.strip_suffix(parent).is_some_and(|rest| rest.ends_with('.'))
}

impl FromStr for HostPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if let (host, port, true) = split_url(text) {
            let ports = port.map(|port| format!(" and ports = [{port}]")).unwrap_or_default();
            return Err(format!(
                "this takes a bare host, not a URL or a port: write host = {host:?}{ports}"
            ));
        }
        match text.strip_prefix("*.") {
            Some(parent) => match parent.parse()? {
                Host::Name(name) => Ok(Self::Below(name)),
                Host::Address(_) => Err("a wildcard cannot stand before an address".into()),
            },
            None if text.contains('*') => {
                Err("a wildcard stands only as the whole first label, as in *.example.com".into())
            }
            None => text.parse().map(Self::Exact),
        }
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exact(host) => host.fmt(f),
            Self::Below(parent) => write!(f, "*.{parent}"),
        }
    }
}

crate::serde_as_text!(HostPattern);

/// The host and port in what may be a URL, and whether there was more than a host.
fn split_url(text: &str) -> (&str, Option<&str>, bool) {
    let rest = text.split_once("://").map_or(text, |(_, rest)| rest);
    let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
    let authority = authority.rsplit('@').next().unwrap_or_default();
    let (host, port) = match authority.rsplit_once(':') {
        Some((host, port)) if !host.contains(':') || host.ends_with(']') => (host, Some(port)),
        _ => (authority, None),
    };
    (host, port, host != text)
}

/// Reads `HOST[:PORT]`, as `--allow` and `policy explain` take it.
pub fn parse_with_port<H: FromStr<Err = String>>(text: &str) -> Result<(H, Option<u16>), String> {
    let text = text.trim();
    let (host, port, _) = split_url(text);
    if text.contains(['/', '@', '?', '#']) {
        let port = port.map(|port| format!(":{port}")).unwrap_or_default();
        return Err(format!("this takes HOST or HOST:PORT, not a URL: write {host}{port}"));
    }
    let port = port.map(|port| {
        let number = port.parse().ok().filter(|number| *number != 0);
        number.ok_or_else(|| format!("{port:?} is not a port from 1 to 65535"))
    });
    Ok((host.parse()?, port.transpose()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn e9_a_wildcard_matches_whole_labels_in_any_case() {
        let pattern: HostPattern = "*.corp.test".parse().unwrap();
        let matches = |host: &str| pattern.matches(&host.parse().unwrap());
        assert!(matches("A.CORP.TEST") && matches("a.corp.test.") && matches("b.a.corp.test"));
        assert!(!matches("corp.test") && !matches("xcorp.test") && !matches("axcorp.test"));
    }

    #[test]
    fn disguised_addresses_and_odd_names_are_refused() {
        for text in ["127.1", "2130706433", "0x7f000001", "a..b", "", "a b", "a\0.test", "-a.test"]
        {
            assert!(text.parse::<Host>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn hosts_have_one_spelling() {
        let spelt = |text: &str| text.parse::<Host>().unwrap().to_string();
        assert_eq!(spelt("Bücher.Example."), "xn--bcher-kva.example");
        assert_eq!(spelt("[::ffff:127.0.0.1]"), "127.0.0.1");
        assert_eq!(spelt("::1"), "[::1]");
    }

    #[test]
    fn a_url_is_answered_with_the_right_form() {
        let error = "https://api.example.com:8443/v1".parse::<HostPattern>().unwrap_err();
        assert!(error.contains(r#"host = "api.example.com" and ports = [8443]"#), "{error}");
        let error = parse_with_port::<HostPattern>("https://api.example.com/v1").unwrap_err();
        assert!(error.ends_with("write api.example.com"), "{error}");
        assert_eq!(parse_with_port::<Host>("[::1]:80").unwrap().1, Some(80));
    }
}
