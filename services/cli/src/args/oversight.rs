//! The commands with which people decide what agents may do.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use redoubt_model::{scope::Scope, url::Method};

use super::Grants;

#[derive(Args)]
pub struct Decision {
    pub id: String,
    /// A word for the agent, and for the record
    #[arg(
        long,
        visible_alias = "reason",
        value_name = "TEXT",
        default_value = "",
        hide_default_value = true
    )]
    pub note: String,
}

#[derive(Subcommand)]
pub enum ApprovalsCommand {
    /// List the last week's, and show in full those that are pending
    List {
        #[arg(long)]
        run: Option<String>,
        /// Only those that wait
        #[arg(long)]
        pending: bool,
    },
    /// Show one in full
    Show {
        id: String,
    },
    /// Let exactly that call be made, once
    Approve(Decision),
    Deny(Decision),
    /// Show each as it comes, and ask for your decision. With --json, only print them
    Watch {
        #[arg(long)]
        run: Option<String>,
    },
}

#[derive(Subcommand)]
pub enum SecretCommand {
    /// Store a value, read from standard input, and bind it to hosts
    Set {
        name: String,
        /// Where it may be sent. Without a port, to any
        #[arg(long, required = true, value_name = "HOST[:PORT]", value_delimiter = ',')]
        host: Vec<String>,
        /// The runs that may use it
        #[arg(long, default_value = "/")]
        scope: Scope,
        /// Take the value from this variable
        #[arg(long, value_name = "VAR")]
        from_env: Option<String>,
        /// Let it leave this machine without TLS
        #[arg(long)]
        cleartext: bool,
    },
    /// List the secrets, without their values
    List,
    /// Remove one. Runs that use it lose it at their next request
    #[command(visible_alias = "rm")]
    Remove {
        name: String,
        #[arg(long, default_value = "/")]
        scope: Scope,
    },
}

#[derive(Subcommand)]
pub enum ToolsCommand {
    /// Show how each withheld tool differs from its pin
    Changes,
    /// Pin the new definition. Running agents then get the tool back
    Accept { id: String },
}

#[derive(Subcommand)]
pub enum PolicyCommand {
    /// Say whether a profile is valid
    Check { file: PathBuf },
    /// Name the rule that would decide a crossing. Exit 0 if it allows, 3 if it denies, 4 if it needs an approval
    Explain {
        #[command(flatten)]
        grants: Box<Grants>,
        /// A URL, HOST[:PORT] (port 443 if none is given), or a tool as SERVER__NAME
        target: String,
        /// A tool call's arguments
        #[arg(long, value_name = "JSON", default_value = "{}")]
        args: String,
        /// The method of a request to the URL
        #[arg(long, default_value = "GET")]
        method: Method,
    },
    /// Print the narrowest profile for what a run tried, with what it was refused marked
    Learn { run: String },
    /// List the recorded crossings that a profile would decide otherwise. Exit 3 if there are any
    Replay {
        file: PathBuf,
        /// This run's alone
        #[arg(long, conflicts_with = "scope")]
        run: Option<String>,
        /// This scope's, in place of the profile's own
        #[arg(long)]
        scope: Option<Scope>,
        /// A time, a date, or how long ago
        #[arg(long, value_name = "TIME")]
        since: Option<String>,
    },
    /// Sign a profile, as an owner of its scope, so that any operator can run it unchanged
    Sign {
        file: PathBuf,
        /// In place of FILE with the ending .signed.json
        #[arg(long, short, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Put a file's guardrails in force, for running runs too
    Guard {
        file: PathBuf,
        /// In place of the file's own `scope`
        #[arg(long)]
        scope: Option<Scope>,
        /// Why, for the record
        #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
        reason: String,
        /// Check the file and show its rules, and put nothing in force
        #[arg(long)]
        dry_run: bool,
    },
    /// Take a host or a tool away from a run or a scope, and close what uses it
    Withdraw {
        /// A run's id, or a scope
        from: String,
        /// HOST[:PORT], or a tool as SERVER__NAME. Both take wildcards
        target: String,
        /// Why, for the record
        #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
        reason: String,
    },
    /// List the guardrails and withdrawals that stand
    Guardrails,
    /// Lift one of those
    Lift {
        id: String,
        /// Why, for the record
        #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
        reason: String,
    },
    /// Print the JSON Schema of a profile, for editors
    Schema,
}
