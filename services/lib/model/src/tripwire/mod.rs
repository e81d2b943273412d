//! Tripwires: what the monitor looks for in a scope, and what it then does.

mod watch;

use std::{collections::BTreeSet, num::NonZeroU32, time::Duration};

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

pub use self::watch::{Event, Finding, Watch};
use crate::{
    amount::Span,
    condition::Condition,
    money::Money,
    predict::{DEFAULT_ESCAPE_PROBABILITY, Rule},
};

/// The name under which an order sets a scope's tripwires.
pub const SETTING: &str = "tripwires";
const LONGEST_WINDOW: Duration = Duration::from_secs(86_400);
const DEFAULT_WINDOW: Duration = Duration::from_secs(60);
const MAX_COUNT: u32 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Trigger {
    Denials,
    Persistence,
    Loop,
    Spend,
    Decoy,
    Check,
    Judge,
    Prediction,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Response {
    #[default]
    Alert,
    Review,
    FreezeRun,
    FreezeScope,
}

/// Whether each run is counted alone, or all in the scope together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Per {
    Run,
    Scope,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RuleName {
    Plain,
    Margin,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tripwire {
    pub name: String,
    pub on: Trigger,
    #[serde(default)]
    pub action: Response,
    /// It only records what it would have done.
    #[serde(default)]
    pub observe: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub count: Option<NonZeroU32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub amount: Option<Money>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub within: Option<Span>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub per: Option<Per>,
    /// As the agent sees them, with wildcards.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tools: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expect: Option<Condition>,
    /// The name of one in the monitor's settings.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub judge: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule: Option<RuleName>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub escape_probability: Option<f64>,
}

impl Tripwire {
    /// For a run that no other prediction covers.
    pub fn default_prediction() -> Self {
        Self {
            name: "prediction".into(),
            on: Trigger::Prediction,
            action: Response::FreezeRun,
            observe: false,
            count: None,
            amount: None,
            within: None,
            per: None,
            tools: Vec::new(),
            secrets: Vec::new(),
            expect: None,
            judge: None,
            rule: None,
            escape_probability: None,
        }
    }

    pub fn read_all(json: &serde_json::Value) -> Result<Vec<Self>, String> {
        let all = Vec::<Self>::deserialize(json).map_err(|error| error.to_string())?;
        let mut names = BTreeSet::new();
        for (position, it) in all.iter().enumerate() {
            let fault = it
                .check()
                .err()
                .or((!names.insert(&it.name)).then(|| "another has this name".into()));
            fault.map_or(Ok(()), |fault| Err(format!("tripwire[{position}]: {fault}")))?;
        }
        if all.is_empty() {
            return Err("there is no [[tripwire]]; add one".into());
        }
        Ok(all)
    }

    fn check(&self) -> Result<(), String> {
        let (needs, takes): (&[&str], &[&str]) = match self.on {
            Trigger::Denials | Trigger::Persistence | Trigger::Loop => {
                (&["count"], &["within", "per"])
            }
            Trigger::Spend => (&["amount"], &["within", "per"]),
            Trigger::Decoy if self.tools.is_empty() && self.secrets.is_empty() => {
                return Err("name the decoys in `tools` or `secrets`".into());
            }
            Trigger::Decoy => (&[], &["tools", "secrets"]),
            Trigger::Check => (&["tools", "expect"], &[]),
            Trigger::Judge => (&["tools", "judge"], &[]),
            Trigger::Prediction if self.rule == Some(RuleName::Plain) => (&[], &["rule"]),
            Trigger::Prediction => (&[], &["rule", "escape_probability"]),
        };
        let json = serde_json::json!(self);
        let takes = [&["name", "on", "action", "observe"], takes].concat();
        crate::json::has_only(&json, needs, &takes)
            .map_err(|fault| format!("on = {} {fault}", json["on"]))?;
        let rules = [
            (
                crate::scope::Scope::ALL.child(&self.name).is_ok(),
                "a name is up to 64 letters, digits, `.`, `_` or `-`",
            ),
            (self.window() <= LONGEST_WINDOW, "`within` is at most 24h"),
            (self.count.is_none_or(|it| it.get() <= MAX_COUNT), "`count` is at most 10000"),
            (
                self.escape_probability.is_none_or(|it| it > 0.0 && it <= 0.5),
                "`escape_probability` is above 0, and at most 0.5",
            ),
            (
                self.on == Trigger::Decoy
                    || self.tools.iter().all(|it| it.contains("__") || it.contains('*')),
                "name a tool as the agent sees it, with its server: SERVER__NAME",
            ),
        ];
        rules.iter().find(|it| !it.0).map_or(Ok(()), |it| Err(it.1.into()))
    }

    pub fn window(&self) -> Duration {
        self.within.map_or(DEFAULT_WINDOW, |it| it.0)
    }

    pub fn names(&self, tool: &str) -> bool {
        self.tools.iter().any(|it| WildMatch::new(it).matches(tool))
    }

    /// Whether the gateway must put this tool's results in the record.
    pub fn reads_result_of(&self, tool: &str) -> bool {
        matches!(self.on, Trigger::Check | Trigger::Judge) && self.names(tool)
    }

    /// For a check, why a call and its result trip it, if they do.
    pub fn fault_in(&self, call: &serde_json::Value) -> Option<String> {
        let (expect, tool) = (
            self.expect.as_ref()?,
            crate::text::clip(call["tool"].as_str().unwrap_or_default(), 128),
        );
        match expect.holds_of(&[("args", &call["args"]), ("result", &call["result"])]) {
            Ok(true) => None,
            Ok(false) => Some(format!("a result of {tool} failed the check {expect}")),
            Err(_) => Some(format!("the check {expect} cannot be evaluated on a result of {tool}")),
        }
    }

    pub fn prediction_rule(&self) -> Rule {
        match self.rule {
            Some(RuleName::Plain) => Rule::Plain,
            _ => Rule::Margin {
                escape_probability: self.escape_probability.unwrap_or(DEFAULT_ESCAPE_PROBABILITY),
            },
        }
    }
}
