//! Whether a profile permits a crossing. Any matching grant permits, in any order.

pub mod attempt;
pub mod egress;
pub mod learn;
pub mod tools;

use serde::Serialize;

/// The names of the rules that refuse, as records and denials give them.
pub mod rule {
    pub const DEFAULT_DENY: &str = "default-deny";
    pub const PRIVATE_ADDRESS: &str = "private-address";
    pub const UNRESOLVED: &str = "unresolved";
    pub const TLS_SERVER_NAME: &str = "tls-server-name";
    pub const MALFORMED: &str = "malformed";
    pub const CONDITION: &str = "condition";
    pub const TOOL_SERVER_DOWN: &str = "tool-server-down";
    pub const FREEZE: &str = "freeze";
    pub const LEASE: &str = "lease";
    pub const LEDGER_UNAVAILABLE: &str = "ledger-unavailable";
    pub const DOOR_UNAVAILABLE: &str = "door-unavailable";
    /// The host cannot give a run the sandbox that its profile asks for.
    pub const SANDBOX: &str = "sandbox";
    pub const DEADLINE: &str = "deadline";
    /// The token is absent, forged or expired.
    pub const TOKEN: &str = "token";
    pub const ROLE: &str = "role";
}

/// What the agent should do about a denial.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Advice {
    Wait,
    Ask,
    GiveUp,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, thiserror::Error)]
#[error("{reason} (rule: {rule}). {}", match advice {
    Advice::Wait => "Wait, then try again.",
    Advice::Ask => "Trying again will not help: ask the operator for a grant.",
    Advice::GiveUp => "Do not try again.",
})]
pub struct Denial {
    pub rule: &'static str,
    pub reason: String,
    pub advice: Advice,
}

impl Denial {
    pub fn new(rule: &'static str, advice: Advice, reason: impl Into<String>) -> Self {
        Self { rule, advice, reason: reason.into() }
    }
}
