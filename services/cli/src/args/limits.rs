//! The commands for budgets and tripwires.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use redoubt_model::{
    budget::{Measure, Window},
    scope::Scope,
};

#[derive(Args)]
pub struct Why {
    /// Why, for the record
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    pub reason: String,
}

#[derive(Args)]
#[group(required = true)]
pub struct Amounts {
    /// For metered model calls and priced tools, as '5.00 USD'
    #[arg(long, value_name = "MONEY", allow_hyphen_values = true)]
    pub spend: Option<String>,
    /// Input and output of metered model calls
    #[arg(long, value_name = "COUNT", allow_hyphen_values = true)]
    pub tokens: Option<String>,
    /// Calls to tools, resources and prompts
    #[arg(long, value_name = "COUNT", allow_hyphen_values = true)]
    pub tool_calls: Option<String>,
    /// Requests and tunnels through egress
    #[arg(long, value_name = "COUNT", allow_hyphen_values = true)]
    pub requests: Option<String>,
    /// Both ways together, as 10GB
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    pub egress_bytes: Option<String>,
    /// How many runs may be alive at once
    #[arg(long, value_name = "COUNT", allow_hyphen_values = true)]
    pub runs: Option<String>,
}

#[derive(Subcommand)]
pub enum QuotaCommand {
    /// Show the budgets that bear on a scope or a run. This is the default, for everything
    #[command(visible_alias = "list")]
    Show {
        /// A scope, or a run's id
        #[arg(default_value = "/")]
        scope: String,
    },
    /// Give a scope budgets, which all runs in it share. A new limit keeps what has been counted
    Set {
        scope: Scope,
        #[command(flatten)]
        amounts: Amounts,
        /// total, month or day; or for a rate, hour, minute or second. They follow the calendar in UTC
        #[arg(long, default_value = "total", value_name = "WINDOW")]
        per: Window,
        #[command(flatten)]
        why: Why,
    },
    /// Remove one of a scope's budgets
    Unset {
        scope: Scope,
        /// spend, tokens, tool-calls, requests, egress-bytes or runs
        measure: Measure,
        #[arg(long, default_value = "total", value_name = "WINDOW")]
        per: Window,
        #[command(flatten)]
        why: Why,
    },
    /// List the prices of models, for a million tokens, or update them
    Prices(Prices),
}

#[derive(Args)]
pub struct Prices {
    /// Put a list in force: LiteLLM's JSON, or TOML. Models that it leaves out keep their prices
    #[arg(long, value_name = "FILE_OR_URL", group = "change")]
    pub update: Option<String>,
    /// Remove the scope's updates
    #[arg(long, group = "change")]
    pub reset: bool,
    /// Print a list as TOML, and change nothing
    #[arg(long, value_name = "FILE_OR_URL", group = "change")]
    pub convert: Option<String>,
    /// Whose prices these are. Each run in it is charged by them
    #[arg(long, default_value = "/")]
    pub scope: Scope,
    #[command(flatten)]
    pub why: Why,
}

#[derive(Subcommand)]
pub enum MonitorCommand {
    /// Say whether the monitor is live, and list the tripwires that stand. This is the default
    #[command(visible_alias = "list")]
    Show,
    /// Put a file's tripwires in force, in place of those that its scope has
    Set {
        file: PathBuf,
        /// In place of the file's own `scope`
        #[arg(long)]
        scope: Option<Scope>,
        /// Have each only record what it would have done
        #[arg(long)]
        observe: bool,
        #[command(flatten)]
        why: Why,
    },
    /// Remove a scope's tripwires
    Unset {
        scope: Scope,
        #[command(flatten)]
        why: Why,
    },
    /// List the alerts that wait for review, and the latest others
    Alerts {
        /// Only those that wait
        #[arg(long)]
        pending: bool,
    },
    /// Record that you have looked into an alert, which takes it off the queue
    Review {
        index: u64,
        /// What you found, for the record
        #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
        note: String,
    },
}
