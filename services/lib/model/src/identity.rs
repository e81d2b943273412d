//! Who can act: services, and people with roles.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::scope::Scope;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Service {
    Freeze,
    Ledger,
    Release,
    Gateway,
    Egress,
    Runner,
    Quota,
    Monitor,
    /// On a device of its own, if a deployment has any.
    Interlock,
}

impl Service {
    /// Those that every deployment has.
    pub const ALL: [Self; 8] = [
        Self::Freeze,
        Self::Ledger,
        Self::Release,
        Self::Gateway,
        Self::Egress,
        Self::Runner,
        Self::Quota,
        Self::Monitor,
    ];

    /// Those that can hold a certificate, and so send records.
    pub const SENDERS: [Self; 9] = [
        Self::Freeze,
        Self::Ledger,
        Self::Release,
        Self::Gateway,
        Self::Egress,
        Self::Runner,
        Self::Quota,
        Self::Monitor,
        Self::Interlock,
    ];
    /// Those of `ALL` that obey a freeze, and must confirm one.
    pub const ENFORCERS: [Self; 4] = [Self::Runner, Self::Egress, Self::Gateway, Self::Release];

    pub fn name(self) -> &'static str {
        match self {
            Self::Freeze => "freeze",
            Self::Ledger => "ledger",
            Self::Release => "release",
            Self::Gateway => "gateway",
            Self::Egress => "egress",
            Self::Runner => "runner",
            Self::Quota => "quota",
            Self::Monitor => "monitor",
            Self::Interlock => "interlock",
        }
    }
}

impl FromStr for Service {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::SENDERS.into_iter().find(|service| service.name() == text).ok_or_else(|| {
            format!("{text:?} is not one of the services: {}", Self::ALL.map(Self::name).join(", "))
        })
    }
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

crate::serde_as_text!(Service);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Operator,
    Approver,
    Auditor,
    Owner,
    /// A key that has this role has no other.
    Emergency,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What one key may do: each of its roles over each of its scopes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Person {
    pub name: String,
    pub roles: Vec<Role>,
    pub scopes: Vec<Scope>,
}

/// A public key, and what it may do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Key {
    pub public: String,
    #[serde(flatten)]
    pub person: Person,
}

impl Person {
    pub fn is_emergency(&self) -> bool {
        self.roles.contains(&Role::Emergency)
    }

    pub fn sees(&self, scope: &Scope) -> bool {
        self.scopes.iter().any(|own| own.covers(scope))
    }

    pub fn may(&self, role: Role, scope: &Scope) -> Result<(), String> {
        if self.roles.contains(&role) && self.sees(scope) {
            return Ok(());
        }
        Err(format!("{}'s key does not have the {role} role over {scope}", self.name))
    }
}
