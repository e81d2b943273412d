//! How sensitive data is, and where it may go.

use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Profile;

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Class {
    #[default]
    Public,
    Internal,
    Confidential,
    Restricted,
}

impl fmt::Display for Class {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A name of the deployment's choosing, in capitals. None contains another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Jurisdiction(String);

impl FromStr for Jurisdiction {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim().to_ascii_uppercase();
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        if is_plain && (1..=32).contains(&name.len()) {
            return Ok(Self(name));
        }
        Err(r#"a jurisdiction is one short name, as in "EU" or "US-CA""#.into())
    }
}

impl fmt::Display for Jurisdiction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

crate::serde_as_text!(Jurisdiction);

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Label {
    /// How closely it must be kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub classification: Option<Class>,
    /// Where it must stay, as "EU".
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub jurisdiction: Option<Jurisdiction>,
}

impl Profile {
    /// The highest among its grants. It does not depend on what a run has touched.
    pub fn class(&self) -> Class {
        let mounts = self.filesystem.labels.values().map(|it| it.classification);
        let tools = self.tools.iter().map(|it| it.classification);
        let theirs = self.tool_servers.values().flat_map(|server| &server.egress);
        let hosts = self.egress.iter().chain(theirs).map(|it| it.classification);
        mounts.chain(tools).chain(hosts).flatten().max().unwrap_or_default()
    }

    /// `None` for anywhere. Without `jurisdictions`, data stays where its mounts are; if they are
    /// in several, there is no such place.
    pub fn allowed_jurisdictions(&self) -> Option<Vec<&Jurisdiction>> {
        if !self.jurisdictions.is_empty() {
            return Some(self.jurisdictions.iter().collect());
        }
        let mut own = self.filesystem.labels.values().filter_map(|it| it.jurisdiction.as_ref());
        let first = own.next()?;
        Some(if own.all(|other| other == first) { vec![first] } else { Vec::new() })
    }
}
