//! The URL of a server that Redoubt itself calls, and an HTTP method.

use std::{fmt, str::FromStr};

use crate::host::{Host, parse_with_port};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Url {
    pub secure: bool,
    pub host: Host,
    pub port: u16,
    /// With its query.
    pub target: String,
}

impl Url {
    pub fn path(&self) -> &str {
        self.target.split('?').next().unwrap_or_default()
    }

    /// As a `Host` header has it.
    pub fn authority(&self) -> String {
        match (self.secure, self.port) {
            (true, 443) | (false, 80) => self.host.to_string(),
            (_, port) => format!("{}:{port}", self.host),
        }
    }
}

impl FromStr for Url {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some((scheme @ ("http" | "https"), rest)) = text.trim().split_once("://") else {
            return Err(r#"this takes a whole URL, as in "https://example.com/mcp""#.into());
        };
        let (authority, target) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        if authority.contains('@') {
            return Err("this URL cannot hold a user or a password".into());
        }
        if !target.bytes().all(|byte| byte.is_ascii_graphic() && !b"#<>`".contains(&byte)) {
            return Err("percent-encode this URL's path, and leave out any #fragment".into());
        }
        let ((host, port), secure) = (parse_with_port(authority)?, scheme == "https");
        let slash = if target.starts_with('/') { "" } else { "/" };
        let port = port.unwrap_or(if secure { 443 } else { 80 });
        Ok(Self { secure, host, port, target: format!("{slash}{target}") })
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = if self.secure { "https" } else { "http" };
        write!(f, "{scheme}://{}{}", self.authority(), self.target)
    }
}

crate::serde_as_text!(Url);

/// In capitals.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Method(String);

impl Method {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Method {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim().to_ascii_uppercase();
        let is_word = name.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'-');
        if is_word && (1..=32).contains(&name.len()) {
            return Ok(Self(name));
        }
        Err(r#"name one method in each entry, as in ["GET", "POST"], or leave the key out for all"#
            .into())
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

crate::serde_as_text!(Method);
