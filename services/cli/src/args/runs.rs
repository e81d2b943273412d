//! Starting runs, stopping them, and tokens in their place.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use redoubt_model::{amount::Span, money::Money, scope::Scope};

use super::Versioned;

/// A profile, and the flags that add to it.
#[derive(Args, Clone, Default)]
pub struct Grants {
    /// What the run may do. Without one: write to this folder or its repository, use your tools, and what its preset grants
    #[arg(long, value_name = "FILE")]
    pub profile: Option<PathBuf>,
    /// Use this preset of `redoubt agents`, whatever the command is called; or `none`
    #[arg(long, value_name = "NAME")]
    pub agent: Option<String>,
    /// The most that it may spend on models and priced tools, as 5, '$5' or '5 USD'
    #[arg(long, value_name = "DOLLARS", value_parser = dollars, allow_negative_numbers = true)]
    pub spend: Option<Money>,
    /// The scope to run in, in place of the profile's
    #[arg(long)]
    pub scope: Option<Scope>,
    /// Let it read a path
    #[arg(long, value_name = "PATH")]
    pub read: Vec<String>,
    /// Let it write to a path
    #[arg(long, value_name = "PATH")]
    pub write: Vec<String>,
    /// Pass it one of your variables. The workload then holds the value; the record does not
    #[arg(long, value_name = "NAME")]
    pub env: Vec<String>,
    /// Keep its private home between runs, under this name
    #[arg(long, value_name = "NAME")]
    pub home: Option<String>,
    /// Let it reach a host, on ports 80 and 443 unless one is given
    #[arg(long, value_name = "HOST[:PORT]")]
    pub allow: Vec<String>,
    /// Send one of your variables to a host. The workload holds only a placeholder
    #[arg(long, value_name = "VAR@HOST[:PORT]")]
    pub secret: Vec<String>,
    /// Take the tool servers of this `mcpServers` file, and show the agent the gateway in its place
    #[arg(long, value_name = "FILE")]
    pub mcp_config: Option<PathBuf>,
    /// Let a server of that file reach a host, and send its credentials there
    #[arg(long, value_name = "SERVER=HOST[:PORT]", requires = "mcp_config")]
    pub mcp_allow: Vec<String>,
    /// Let it write only to a copy of the working directory, for `redoubt diff`
    #[arg(long)]
    pub review: bool,
    /// Run it in this container image, which must be on the runner's host
    #[arg(long)]
    pub image: Option<String>,
    /// What is to be run, since a preset may find a base URL among its arguments.
    #[arg(skip)]
    pub command: Vec<String>,
    /// With no profile, it gets the user's tools and their repository.
    #[arg(skip)]
    pub as_outside: bool,
}

/// The flag names its unit, so unlike a profile's key it needs none.
fn dollars(text: &str) -> Result<Money, String> {
    text.parse().or_else(|_| format!("{text} USD").parse()).map_err(|_: String| {
        "write US dollars with a point for decimals and no commas, as in 5 or 0.50".into()
    })
}

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    pub grants: Grants,
    /// Print the run's id and leave it running
    #[arg(long, short)]
    pub detach: bool,
    /// The runner to use, by its id in `redoubt runners list`
    #[arg(long, value_name = "ID")]
    pub runner: Option<String>,
    /// Run whichever release of this name has the traffic. COMMAND is then added to its own
    #[arg(long, value_name = "NAME", conflicts_with = "Grants")]
    pub alias: Option<String>,
    /// Keep the tasks that have this key on one release
    #[arg(long, value_name = "TEXT", requires = "alias")]
    pub routing_key: Option<String>,
    /// Try this very release in research: no secrets, no hosts, and only simulated tools
    #[arg(long, value_name = "NAME@VERSION", conflicts_with_all = ["Grants", "alias"])]
    pub release: Option<Versioned>,
    /// Let that release read a holdout folder, as an auditor who evaluates it
    #[arg(long, value_name = "FOLDER", requires = "release")]
    pub holdout: Vec<PathBuf>,
    #[arg(required_unless_present_any = ["alias", "release"], trailing_var_arg = true, value_name = "COMMAND")]
    pub command: Vec<String>,
}

#[derive(Args)]
pub struct FreezeArgs {
    /// A scope or a run's id. With none, the scopes are listed and nothing is frozen
    pub scope: Option<String>,
    /// Freeze everything
    #[arg(long, conflicts_with = "scope")]
    pub all: bool,
    #[command(flatten)]
    pub order: OrderArgs,
    /// Show what would be stopped, and stop nothing
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Args)]
pub struct ThawArgs {
    /// The freeze's id, as `status` shows it
    pub id: String,
    #[command(flatten)]
    pub order: OrderArgs,
}

#[derive(Args)]
pub struct DrillArgs {
    /// How many canaries to start on each runner
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=100))]
    pub runs: u16,
    /// The drill makes its own scope beneath this one
    #[arg(long, default_value = "drill")]
    pub scope: Scope,
    /// Run the canaries in this image, which needs `sleep`
    #[arg(long)]
    pub image: Option<String>,
    #[command(flatten)]
    pub order: OrderArgs,
}

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Print a token, and the variables that send an agent through the doors with it
    Issue {
        #[command(flatten)]
        grants: Box<Grants>,
        /// How long it lasts, up to 90 days
        #[arg(long, default_value = "24h", value_name = "TIME")]
        ttl: Span,
    },
    /// End a token for good, and its open connections
    Revoke {
        /// The id that `issue` printed, or the token itself
        id: String,
        /// Why, for the record
        #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
        reason: String,
    },
}

#[derive(Args)]
pub struct OrderArgs {
    /// Why, for the record
    #[arg(
        long,
        value_name = "TEXT",
        default_value = "",
        hide_default_value = true,
        allow_hyphen_values = true
    )]
    pub reason: String,
    /// The key to sign with, in place of this home's
    #[arg(long, value_name = "FILE")]
    pub key: Option<PathBuf>,
}
