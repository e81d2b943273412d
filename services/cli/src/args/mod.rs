//! The command line.

mod audit;
mod deployment;
mod limits;
mod oversight;
mod release;
mod runs;
mod workloads;
mod workspace;

use std::path::PathBuf;

use clap::{Parser, Subcommand, ValueEnum};
use redoubt_model::{identity::Service, scope::Scope};

pub use self::{
    audit::*, deployment::*, limits::*, oversight::*, release::*, runs::*, workloads::*,
    workspace::*,
};

/// Runs an AI agent in a sandbox with two doors, records every crossing, and stops it at once.
///
/// State and keys live in REDOUBT_HOME (default: ~/.local/state/redoubt).
#[derive(Parser)]
#[command(name = "redoubt", version)]
pub struct Cli {
    /// Print JSON; lists are JSON Lines
    #[arg(long, global = true)]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a program in a sandbox, starting the services if need be
    Run(Box<RunArgs>),
    /// List the presets, with which known agents run with no flags
    Agents,
    /// Stop everything in a scope, now
    ///
    /// Exit 0: every enforcer confirmed. 3: stored, but some did not confirm. 4: latched, but the
    /// scope matched nothing. 1: not accepted.
    #[command(name = "emergency_freeze", visible_aliases = ["emergency-freeze", "freeze"])]
    EmergencyFreeze(FreezeArgs),
    /// Lift a freeze. This permits work, and restarts none
    Thaw(ThawArgs),
    /// Freeze canary runs in a scope of their own, and record how long each step took
    ///
    /// Exit 0: every step confirmed and every canary ended. 3: not so. 1: the drill could not start.
    Drill(DrillArgs),
    /// Continue runs that a freeze paused, once it is thawed
    Resume {
        #[arg(required_unless_present = "scope", conflicts_with = "scope")]
        run: Option<String>,
        /// Every paused run in this scope
        #[arg(long)]
        scope: Option<Scope>,
    },
    /// List the runs
    Ps {
        /// Also those that ended lately
        #[arg(long, short)]
        all: bool,
    },
    /// Show the tree of scopes, with its runs and freezes
    Scopes,
    /// Print the latest output of a run
    Logs {
        run: String,
        /// Go on until the run ends
        #[arg(long, short)]
        follow: bool,
    },
    /// Wait for a run to end, and exit as it did
    Wait { run: String },
    /// End one run
    Stop { run: String },
    /// Show what a run changed in its workspace, and apply or discard what is held back
    ///
    /// With --apply, exit 0: applied. 3: it waits for an approval; give the same command after that.
    Diff(DiffArgs),
    /// Put back what a run changed in its workspace, leaving what has been edited since
    ///
    /// Exit 0: all was put back. 3: some paths were left as they are, and it names them.
    Undo(UndoArgs),
    /// List and remove what is kept after runs: copies for undo, held changes, and homes
    #[command(subcommand)]
    Kept(KeptCommand),
    /// See and decide the calls that wait for a person
    #[command(subcommand)]
    Approvals(ApprovalsCommand),
    /// Keep credentials that agents can use and never see
    #[command(subcommand, visible_alias = "secrets")]
    Secret(SecretCommand),
    /// See and accept tools whose definitions have changed
    #[command(subcommand)]
    Tools(ToolsCommand),
    /// Set budgets for a scope, and show what is held, spent and left
    #[command(visible_alias = "budget")]
    Quota {
        #[command(subcommand)]
        command: Option<QuotaCommand>,
    },
    /// Set tripwires for a scope, and see and review what has tripped them
    Monitor {
        #[command(subcommand)]
        command: Option<MonitorCommand>,
    },
    /// Sign and submit releases, and roll them out and back
    #[command(subcommand, visible_alias = "releases")]
    Release(ReleaseCommand),
    /// Run the jobs that make releases, and sign what they made
    #[command(subcommand)]
    Candidate(Box<CandidateCommand>),
    /// Show and change how much a scope's agents may change themselves
    #[command(subcommand)]
    Autonomy(AutonomyCommand),
    /// Keep data for evaluation alone
    #[command(subcommand)]
    Holdout(HoldoutCommand),
    /// Simulate how early a stop must fire to keep a random walk inside a disc
    Sim(Box<SimArgs>),
    #[command(hide = true)]
    SimAgent { seed: u64, episode: u64 },
    /// Guard a fan from a Raspberry Pi, or a simulation of one
    #[command(subcommand)]
    Pi(PiCommand),
    /// Measure what an agent does after it is blocked
    #[command(subcommand)]
    Study(StudyCommand),
    /// Show the deployment in your browser, acting with your own key, until Ctrl-C
    Console {
        /// A port on loopback, in place of any that is free
        #[arg(long, default_value_t = 0, hide_default_value = true)]
        port: u16,
        /// Only print the link
        #[arg(long)]
        no_open: bool,
    },
    /// Try a profile's boundary with harmless attempts, each beside a control. Exit 1 unless all hold
    Probe {
        #[arg(long, value_name = "FILE")]
        profile: Option<PathBuf>,
        #[arg(long)]
        scope: Option<Scope>,
        /// Try it in this container image
        #[arg(long)]
        image: Option<String>,
    },
    /// Read and check the record
    #[command(subcommand)]
    Audit(Box<AuditCommand>),
    /// Draft a profile for a command, in this folder
    Init {
        /// Where to write it. An existing file is left alone
        #[arg(long, short, default_value = "redoubt.toml", value_name = "FILE")]
        output: PathBuf,
        #[arg(trailing_var_arg = true, value_name = "COMMAND")]
        command: Vec<String>,
    },
    /// Check, sign and learn profiles, ask what one would decide, and set guardrails
    #[command(subcommand)]
    Policy(PolicyCommand),
    /// Let an agent that runs elsewhere use the doors
    #[command(subcommand)]
    Token(TokenCommand),
    /// List, add, rotate and revoke people's keys
    #[command(subcommand, visible_alias = "keys")]
    People(PeopleCommand),
    /// Add and retire runners on other hosts
    #[command(subcommand)]
    Runners(RunnersCommand),
    /// Revoke a service's certificates
    #[command(subcommand)]
    Certificates(CertificatesCommand),
    /// Start again whichever local services die
    #[command(hide = true)]
    Supervise,
    /// Connect this CLI to a deployment, with an invitation on standard input
    #[command(alias = "enroll")]
    Enrol {
        /// The name that the record will know you by (default: your user name)
        #[arg(long)]
        name: Option<String>,
    },
    /// Write the database, the keys, the journals and what runs have kept to one encrypted file
    Backup(BackupArgs),
    /// Bring a backup back, or decide to go on from one
    Restore(RestoreArgs),
    /// Start the private Postgres and whichever services are not running
    Up,
    /// End every run, and stop the services and Postgres
    Down,
    /// Show the services and the standing freezes
    Status,
    /// Launch a real sandbox, and name the fix for whatever this host lacks
    Doctor {
        #[arg(long, hide = true)]
        host_only: bool,
    },
    /// Watch a scripted agent be contained, frozen and audited
    Demo,
    #[command(hide = true)]
    DemoPart { part: DemoPart },
    /// Run one service in the foreground
    #[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
    Serve {
        #[arg(required = true)]
        service: Option<Service>,
        #[command(subcommand)]
        other: Option<Outsider>,
    },
    /// Exit 0 if the service that these settings are for is ready
    Health { service: Service },
    /// Make the keys of a deployment that has a home for each service, or renew those that are due
    Setup {
        /// The folder of homes
        #[arg(env = "REDOUBT_HOMES")]
        homes: PathBuf,
        /// Print the invitation that enrols the first person
        #[arg(long)]
        invite: bool,
    },
    /// Bring a database's schema up to date. `up` does this for the private Postgres
    Migrate {
        /// The Postgres URL of a role that may create schemas and roles
        #[arg(env = "REDOUBT_MIGRATE_URL", hide_env_values = true)]
        url: String,
        /// The folder of `setup`: use and set its passwords, and load a restore that waits there
        #[arg(long, env = "REDOUBT_HOMES", value_name = "DIR")]
        homes: Option<PathBuf>,
    },
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a folder
    Man { folder: PathBuf },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum DemoPart {
    Agent,
    ToolServer,
}
