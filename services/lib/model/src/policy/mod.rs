//! Whether a profile permits a crossing. Any matching grant permits, in any order.

pub mod attempt;
pub mod egress;
pub mod guardrails;
pub mod learn;
mod oversight;
pub mod tools;

use serde::Serialize;

pub use self::oversight::Ruling;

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
    pub const AMBIGUOUS_PATH: &str = "ambiguous-path";
    /// The workload did not complete TLS with the door, or spoke no HTTP to an inspected host.
    pub const INSPECTION: &str = "inspection";
    pub const SECRET: &str = "secret";
    pub const GUARDRAIL: &str = "guardrail";
    pub const SCHEMA: &str = "schema";
    /// The tool's definition is not the one that was pinned.
    pub const PIN: &str = "pin";
    /// What the database has is not what `release` wrote.
    pub const SEAL: &str = "seal";
    pub const APPROVAL_PENDING: &str = "approval-pending";
    pub const APPROVAL_DENIED: &str = "approval-denied";
    pub const APPROVAL_EXPIRED: &str = "approval-expired";
    /// No approval could be asked for.
    pub const APPROVAL: &str = "approval";
    /// A budget is used up.
    pub const BUDGET: &str = "budget";
    /// A rate's window is used up, or what is left is held for other calls.
    pub const RATE: &str = "rate";
    pub const QUOTA_UNAVAILABLE: &str = "quota-unavailable";
    /// Under a budget, the cost of the call cannot be bounded.
    pub const UNPRICED: &str = "unpriced";
    /// The profile requires a live monitor, and there is none.
    pub const MONITOR: &str = "monitor";
    /// No release may answer, or its package is not what was signed.
    pub const RELEASE: &str = "release";
    /// A shadow's write, which is recorded and not made.
    pub const SHADOW: &str = "shadow";
    /// It is above the scope's rung, or picks a model that no owner listed.
    pub const AUTONOMY: &str = "autonomy";
}

/// What the agent should do about a denial.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Advice {
    Wait,
    /// It turns on a person's decision about exactly this call.
    Repeat,
    /// The call itself is wrong.
    Mend,
    Ask,
    GiveUp,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, thiserror::Error)]
#[error("{reason} (rule: {rule}). {}", match advice {
    Advice::Wait => "Wait, then try again.",
Advice::Repeat => "Nothing has been done. Repeat this call, unchanged, to go on.",
    Advice::Mend => "Correct the call, then try again.",
Advice::Ask => "Trying again will not help: ask the operator for a grant.",
    Advice::GiveUp => "Do not try again.",
})]
pub struct Denial {
    pub rule: &'static str,
    pub reason: String,
    pub advice: Advice,
    /// When waiting will have helped, in seconds.
    #[serde(skip)]
    pub retry_after: Option<u64>,
}
impl Denial {
    pub fn new(rule: &'static str, advice: Advice, reason: impl Into<String>) -> Self {
        Self { rule, advice, reason: reason.into(), retry_after: None }
    }

    /// The id of the approval that it waits for, which its reason names first.
    pub fn pending_approval(&self) -> Option<&str> {
        self.reason
            .split(' ')
            .find(|word| word.starts_with("approval-"))
            .filter(|_| self.rule == rule::APPROVAL_PENDING)
    }
}
