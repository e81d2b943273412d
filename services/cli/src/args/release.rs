//! The commands for releases, their candidates, and the autonomy to make those.

use std::{path::PathBuf, str::FromStr};

use clap::{Args, Subcommand};
use redoubt_model::{amount::Span, release::check_name, scope::Scope};

use super::{Grants, Why};

/// NAME, or NAME@VERSION.
#[derive(Clone)]
pub struct Named {
    pub name: String,
    pub version: Option<String>,
}

#[derive(Clone)]
pub struct Versioned(pub Named);

impl FromStr for Named {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, version) =
            text.split_once('@').map_or((text, None), |(name, version)| (name, Some(version)));
        version.into_iter().chain([name]).try_for_each(check_name)?;
        Ok(Self { name: name.into(), version: version.map(str::to_owned) })
    }
}

impl FromStr for Versioned {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let named: Named = text.parse()?;
        if named.version.is_some() {
            Ok(Self(named))
        } else {
            Err("name the version too, as in refund-bot@1.2".into())
        }
    }
}

#[derive(Subcommand)]
pub enum ReleaseCommand {
    /// Sign a folder that has a release.toml, as an owner of its profile's scope
    Sign { folder: PathBuf },
    /// Hand a signed folder in. It starts in research
    Submit { folder: PathBuf },
    /// Approve the permissions that a release has gained
    Approve {
        #[arg(value_name = "NAME@VERSION")]
        release: Versioned,
        #[command(flatten)]
        why: Why,
    },
    /// Start giving a release its name's tasks, step by step. A name's first release becomes stable at once
    Promote {
        #[arg(value_name = "NAME@VERSION")]
        release: Versioned,
        /// The steps, the gates and the cap, in place of the default ones
        #[arg(long, value_name = "FILE")]
        plan: Option<PathBuf>,
        #[command(flatten)]
        why: Why,
    },
    /// Let a step that has passed, and waits for a person, go on
    Advance {
        name: String,
        #[command(flatten)]
        why: Why,
    },
    /// Go on with a rollout that a freeze paused. Its step starts afresh
    Resume {
        name: String,
        #[command(flatten)]
        why: Why,
    },
    /// Take back the release that is being rolled out, or else the stable one, for good
    Rollback {
        #[arg(value_name = "NAME[@VERSION]")]
        release: Named,
        #[command(flatten)]
        why: Why,
    },
    /// Name the release that may answer under a freeze, with no doors and nothing to write to
    MarkSafe {
        #[arg(value_name = "NAME@VERSION")]
        release: Versioned,
        #[command(flatten)]
        why: Why,
    },
    /// End a release's runs, and start no more. This works under a freeze
    Revoke {
        #[arg(value_name = "NAME@VERSION")]
        release: Versioned,
        #[command(flatten)]
        why: Why,
    },
    /// Let the router carry HTTP requests to a name's releases, and print its URL and a new key
    Open {
        name: String,
        #[command(flatten)]
        why: Why,
    },
    /// Carry no more, and end the runs that answered them
    Close {
        name: String,
        #[command(flatten)]
        why: Why,
    },
    /// Copy a release's or a candidate's files into a new folder, to look at
    Fetch {
        #[arg(value_name = "NAME@VERSION")]
        release: Versioned,
        folder: PathBuf,
    },
    /// Sign the result of one check of a release, as an outside evaluator
    Evaluate {
        #[arg(value_name = "NAME@VERSION")]
        release: Versioned,
        check: String,
        #[arg(value_parser = ["pass", "fail"])]
        result: String,
    },
    /// Show the step, the evidence, and what is being waited for
    Status {
        name: Option<String>,
        /// Go on showing each change, until no rollout is under way
        #[arg(long, short)]
        watch: bool,
    },
    /// List every release
    List { name: Option<String> },
}

/// A run in research, which changes the copy of the stable release at $REDOUBT_CANDIDATE.
#[derive(Args)]
pub struct JobArgs {
    /// What the candidate is to be called
    #[arg(value_name = "NAME@VERSION")]
    pub candidate: Versioned,
    #[command(flatten)]
    pub grants: Grants,
    /// Print the job's id and leave it running
    #[arg(long, short)]
    pub detach: bool,
    /// The runner to use, by its id in `redoubt runners list`
    #[arg(long, value_name = "ID")]
    pub runner: Option<String>,
    #[arg(required = true, last = true, value_name = "COMMAND")]
    pub command: Vec<String>,
}

#[derive(Subcommand)]
pub enum CandidateCommand {
    /// Run a job that changes $REDOUBT_CANDIDATE, a copy of the stable release, into a candidate
    Make(JobArgs),
    /// Wait for each participant's job, and then run this one, with their parts in $REDOUBT_PARTS
    Round {
        /// A person who is to give `candidate join`
        #[arg(long, value_name = "PERSON", required = true)]
        participant: Vec<String>,
        /// How long they have
        #[arg(long, value_name = "TIME", default_value = "24h")]
        deadline: Span,
        #[command(flatten)]
        job: JobArgs,
    },
    /// Run your job of a round
    Join(JobArgs),
    /// End a round, and forget its parts
    Cancel {
        #[arg(value_name = "NAME@VERSION")]
        candidate: Versioned,
        #[command(flatten)]
        why: Why,
    },
    /// Sign a candidate, as an owner, which makes it a release in research
    Sign {
        #[arg(value_name = "NAME@VERSION")]
        candidate: Versioned,
        #[command(flatten)]
        why: Why,
    },
}

#[derive(Subcommand)]
pub enum AutonomyCommand {
    /// Show a scope's rung, and its evidence for the next
    Status { scope: Scope },
    /// Go up one rung, as an owner, if the evidence allows
    Climb {
        scope: Scope,
        #[command(flatten)]
        why: Why,
    },
    /// Go down to a rung
    Lower {
        scope: Scope,
        #[arg(value_parser = ["route", "tune", "edit"])]
        rung: String,
        #[command(flatten)]
        why: Why,
    },
    /// List the only models that a scope's runs may pick. `*` stands for any run of characters
    Models {
        scope: Scope,
        #[arg(required_unless_present = "any", value_name = "MODEL")]
        models: Vec<String>,
        /// Remove the list
        #[arg(long, conflicts_with = "models")]
        any: bool,
        #[command(flatten)]
        why: Why,
    },
    /// On the top rung, let candidates whose permissions did not grow be signed for you, and rolled out
    Delegate {
        scope: Scope,
        /// The steps, the gates and the cap, in place of the default ones
        #[arg(long, value_name = "FILE")]
        plan: Option<PathBuf>,
        /// Withdraw it, which also rolls back what it is rolling out
        #[arg(long, conflicts_with = "plan")]
        revoke: bool,
        #[command(flatten)]
        why: Why,
    },
}

#[derive(Subcommand)]
pub enum HoldoutCommand {
    /// Keep a folder from a scope's runs and jobs, and open it only to `run --release … --holdout`
    Add {
        scope: Scope,
        folder: PathBuf,
        #[command(flatten)]
        why: Why,
    },
    /// Make it a folder like any other
    Remove {
        scope: Scope,
        folder: PathBuf,
        #[command(flatten)]
        why: Why,
    },
    /// List them
    List,
}
