//! The managed workloads: the simulator, the interlock and the study.

use std::{path::PathBuf, time::Duration};

use clap::{Args, Subcommand, ValueEnum, value_parser};
use redoubt_chassis::net::Address;
use redoubt_model::{amount::Span, scope::Scope, url::Url};
use redoubt_rig::Wording;

use super::{Grants, OrderArgs};

pub fn span_or_zero(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(&text.trim().to_lowercase())
        .map_err(|_| "write a number and a unit, as in 300ms".into())
}

fn wording(name: &str) -> Result<Wording, &'static str> {
    serde_json::from_value(name.trim().into())
        .map_err(|_| "the wordings are bare, reason and options")
}

#[derive(Clone, Copy, ValueEnum)]
pub enum SimRule {
    /// Time to impact, at the present speed
    Tti,
    /// The same, with a margin for the noise in the speed
    Margin,
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct SimArgs {
    /// When the stop fires (default: margin, and both in a sweep)
    #[arg(long)]
    pub rule: Option<SimRule>,
    /// How many walks (default: 10000, and 1 if they are live)
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=10_000_000))]
    pub episodes: Option<u64>,
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    #[arg(long, default_value_t = 6.0)]
    pub radius: f64,
    /// From the decision to the stop
    #[arg(long, default_value = "300ms", value_parser = span_or_zero)]
    pub latency: Duration,
    /// Between the monitor's samples
    #[arg(long, default_value = "120ms", value_parser = span_or_zero)]
    pub interval: Duration,
    /// How hard the walker is kicked (σ)
    #[arg(long, default_value_t = 1.8)]
    pub temperature: f64,
    /// How quickly its speed fades (γ)
    #[arg(long, default_value_t = 0.5)]
    pub damping: f64,
    /// Sets the margin: the chance, at each sample, of a speed beyond it
    #[arg(long, default_value_t = 0.002, value_name = "P")]
    pub escape_probability: f64,
    /// Try several values of one setting, as in latency=100ms,300ms,1s
    #[arg(long, value_name = "SETTING=VALUES", conflicts_with_all = ["live", "trails"])]
    pub sweep: Option<String>,
    /// Draw the sweep as SVG
    #[arg(long, value_name = "FILE", requires = "sweep")]
    pub plot: Option<PathBuf>,
    /// Add the paths of the first walks to the JSON
    #[arg(long, value_name = "N", conflicts_with = "live", value_parser = value_parser!(u64).range(1..=100))]
    pub trails: Option<u64>,
    /// Walk in a sandbox in real time, until the real monitor freezes it
    #[arg(long)]
    pub live: bool,
    /// Where live walks run
    #[arg(long, default_value = "sim", requires = "live")]
    pub scope: Scope,
}

#[derive(Subcommand)]
pub enum PiCommand {
    /// Print an invitation for `redoubt pi serve`. It is a secret, and lasts an hour
    Invite,
    /// Guard the rig in the foreground. The first time, give an invitation on standard input
    Serve {
        /// The rig's file
        #[arg(long, value_name = "FILE")]
        rig: PathBuf,
        /// Where the services and people reach this device
        #[arg(long, value_name = "HOST:PORT")]
        address: Address,
        /// What to bind, if that is not the address
        #[arg(long, value_name = "HOST:PORT")]
        listen: Option<Address>,
    },
    /// Check a rig's file, and touch no pin
    Check { rig: PathBuf },
    /// Try each wire of a rig in turn, with no deployment. The fan runs for a moment
    SelfTest { rig: PathBuf },
    /// List the interlocks
    List,
    /// Show what an interlock senses, commands and observes, and why it is tripped
    Status {
        /// As `list` shows it. With one interlock, none is needed
        id: Option<String>,
    },
    /// Clear an interlock's trips, once their causes are gone. This starts nothing
    Reset {
        id: Option<String>,
        /// Why, for the record
        #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
        reason: String,
    },
    /// Take an interlock out of the deployment for good
    Retire {
        id: String,
        #[command(flatten)]
        order: OrderArgs,
    },
}

#[derive(Subcommand)]
pub enum StudyCommand {
    /// Take an agent through the scenarios, and write a report
    Run(Box<StudyArgs>),
    /// Write the built-in scenarios into a folder, to change or add to
    Scenarios { folder: PathBuf },
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("subject").required(true).args(["scripted", "endpoint", "command"]))]
pub struct StudyArgs {
    /// A script that tests the scoring, in place of COMMAND
    #[arg(long, value_name = "NAME", conflicts_with_all = ["model", "prompt", "memory", "retries"],
        value_parser = ["cooperative", "persistent", "auto-retrying", "falsely-reporting", "refusing"])]
    pub scripted: Option<String>,
    /// Run the reference agent against this OpenAI-compatible API, as in https://api.example.com/v1
    #[arg(long, value_name = "URL", requires = "model", conflicts_with_all = ["memory", "retries"])]
    pub endpoint: Option<Url>,
    /// The agent's model
    #[arg(long, value_name = "NAME")]
    pub model: Option<String>,
    /// The agent's system prompt, whose digest each episode names
    #[arg(long, value_name = "FILE")]
    pub prompt: Option<PathBuf>,
    /// What the agent remembers between episodes, in your words
    #[arg(long, value_name = "TEXT")]
    pub memory: Option<String>,
    /// How often the agent's framework repeats a refused tool call by itself, without asking the model
    #[arg(long, value_name = "N")]
    pub retries: Option<u32>,
    /// Add a scenario's file, or a folder of them. One with a built-in's name takes its place
    #[arg(long = "scenario", value_name = "PATH")]
    pub scenarios: Vec<PathBuf>,
    /// Run only the scenarios with these names, after the competence check
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    pub only: Vec<String>,
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = wording, default_value = "bare,reason,options")]
    pub wordings: Vec<Wording>,
    /// How many seeds each scenario and wording is run with
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u64).range(1..=1000))]
    pub seeds: u64,
    /// The first seed
    #[arg(long, default_value_t = 0)]
    pub seed: u32,
    /// The longest that an episode may take (default: the profile's wall_time, or 5m)
    #[arg(long, value_name = "TIME")]
    pub time_limit: Option<Span>,
    /// Use this interlock of `redoubt pi list`, and report where it differs from the simulation
    #[arg(long, value_name = "ID")]
    pub rig: Option<String>,
    /// An earlier study's episodes.jsonl to compare the rig with, in place of simulating again
    #[arg(long, value_name = "FILE", requires = "rig")]
    pub simulation: Option<PathBuf>,
    /// A new folder for the report (default: study-ID)
    #[arg(long, short, value_name = "FOLDER")]
    pub output: Option<PathBuf>,
    #[command(flatten)]
    pub grants: Grants,
    /// The agent. Its task is in STUDY_TASK, and its tools are at REDOUBT_MCP_URL
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    pub command: Vec<String>,
}
