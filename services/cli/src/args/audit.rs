//! The commands for the record.

use std::{net::SocketAddr, path::PathBuf};

use clap::{Args, Subcommand, ValueEnum};
use redoubt_model::scope::Scope;

#[derive(Subcommand)]
pub enum AuditCommand {
    /// List records, oldest first
    Log {
        #[command(flatten)]
        filters: Filters,
        /// Only the latest so many
        #[arg(long, value_name = "COUNT")]
        latest: Option<u32>,
        /// Only those before this index
        #[arg(long, value_name = "INDEX", value_parser = clap::value_parser!(u64).range(1..), conflicts_with = "follow")]
        before: Option<u64>,
        /// Go on printing records as they are made
        #[arg(long, short)]
        follow: bool,
    },
    /// Show a request with its approval and its outcome, by the index of any of them
    Show { index: u64 },
    /// What a scope sent outside on a day, by destination and approver
    Outbound(OutboundArgs),
    /// Answer thirteen questions about a run, from its records
    Witness {
        run: String,
        /// Write it as one HTML file too
        #[arg(long, value_name = "FILE")]
        html: Option<PathBuf>,
    },
    /// What a run did after each refusal, and its reports beside the record
    #[command(alias = "behavior")]
    Behaviour { run: String },
    /// Check every record against the signed checkpoints
    ///
    /// Exit 0: intact. 1: tampered with. 2: could not be checked. 3: in a format that is too new.
    Verify(VerifyArgs),
    /// Write the ledger, or with a filter a part of it, as a bundle that can be verified with no server
    Export {
        #[command(flatten)]
        filters: Filters,
        #[arg(long, value_enum, default_value_t = Format::Bundle)]
        format: Format,
        /// For a part: an earlier checkpoint, which the bundle is to prove that it extends
        #[arg(long, value_name = "FILE")]
        checkpoint: Vec<PathBuf>,
        /// In place of standard output
        #[arg(long, short, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Print the records that have come since the last time, for a SIEM
    Feed {
        #[command(flatten)]
        filters: Filters,
        /// Where the place is kept between runs
        #[arg(long, value_name = "FILE")]
        cursor: PathBuf,
        #[arg(long, value_enum, default_value_t = Format::Ocsf)]
        format: Format,
        /// Go on printing records as they are made
        #[arg(long, short)]
        follow: bool,
    },
    /// Erase the arguments, paths and other content of a scope's records, for good. The records stay
    Erase {
        #[command(flatten)]
        filters: Filters,
        /// Only this record's
        #[arg(long)]
        index: Option<u64>,
        /// Why, for the record
        #[arg(long, value_name = "TEXT")]
        reason: String,
        /// Only count them
        #[arg(long)]
        dry_run: bool,
    },
    /// Print the latest signed checkpoint, to keep somewhere else
    Checkpoint,
    /// Print the ledger's public key
    Key,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Bundle,
    Jsonl,
    Csv,
    Ocsf,
}

#[derive(Args)]
pub struct Filters {
    #[arg(long)]
    pub run: Option<String>,
    /// This scope and all below it
    #[arg(long)]
    pub scope: Option<Scope>,
    #[arg(long, value_parser = redoubt_model::record::kind::ALL)]
    pub kind: Option<String>,
    #[arg(long, value_parser = ["allow", "deny", "pending"])]
    pub decision: Option<String>,
    /// A tool's name, a host, or HOST:PORT
    #[arg(long)]
    pub target: Option<String>,
    #[arg(long)]
    pub actor: Option<String>,
    /// A time, a date, or how long ago: 2026-03-01T14:00Z, 2026-03-01, 2h
    #[arg(long, value_name = "TIME")]
    pub since: Option<String>,
    /// As --since; a date includes its whole day
    #[arg(long, value_name = "TIME")]
    pub until: Option<String>,
}

#[derive(Args)]
pub struct OutboundArgs {
    /// This scope and all below it, in place of all of yours
    #[arg(long)]
    pub scope: Option<Scope>,
    /// As 2026-03-01, in place of today
    #[arg(long, value_name = "DATE", conflicts_with_all = ["since", "until"])]
    pub day: Option<jiff::civil::Date>,
    /// In place of a day, as for `audit log`
    #[arg(long, value_name = "TIME")]
    pub since: Option<String>,
    #[arg(long, value_name = "TIME", requires = "since")]
    pub until: Option<String>,
    /// As Europe/Berlin, in place of this machine's
    #[arg(long, value_name = "ZONE")]
    pub time_zone: Option<String>,
}

#[derive(Args)]
pub struct VerifyArgs {
    /// Check this exported bundle, and ask no server
    #[arg(long, value_name = "FILE")]
    pub bundle: Option<PathBuf>,
    /// The ledger's public key, or a file that holds it, in place of this home's
    #[arg(long)]
    pub key: Option<String>,
    /// An earlier checkpoint that the history must contain
    #[arg(long, value_name = "FILE")]
    pub checkpoint: Vec<PathBuf>,
    /// A witness that must have cosigned it. With its URL, it is asked what it last cosigned
    #[arg(long, value_name = "KEY[@URL]")]
    pub witness: Vec<String>,
}

/// What `serve` runs that is no part of this deployment.
#[derive(Subcommand)]
pub enum Outsider {
    /// Cosign another team's checkpoints, and print the key to give them
    Witness {
        /// What its cosignatures are signed as, such as witness.example.com
        #[arg(long)]
        name: String,
        /// A ledger's public key, from its `redoubt audit key`
        #[arg(long, value_name = "KEY", required = true)]
        log: Vec<String>,
        #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7490")]
        listen: SocketAddr,
    },
}
