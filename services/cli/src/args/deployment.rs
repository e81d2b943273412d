//! The commands that look after a deployment: its people, its runners and its backups.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use redoubt_chassis::net::Address;
use redoubt_model::{
    identity::{Role, Service},
    scope::Scope,
};

use super::OrderArgs;

fn role(name: &str) -> Result<Role, &'static str> {
    serde_json::from_value(name.trim().into())
        .map_err(|_| "the roles are operator, approver, auditor, owner and emergency")
}

#[derive(Subcommand)]
pub enum PeopleCommand {
    /// Every key that is trusted, or once was
    List,
    /// Print an invitation for `redoubt enrol`. It holds no secret, and grants nothing
    Invite,
    /// Trust a key. That takes an owner's key, or for the emergency role an emergency key
    Add {
        name: String,
        /// The public key that their `redoubt enrol` printed, or a file that holds it
        public_key: String,
        /// operator, approver, auditor, owner; or emergency alone
        #[arg(long = "role", required = true, value_delimiter = ',', value_parser = role)]
        roles: Vec<Role>,
        /// Where the roles hold; / is everywhere
        #[arg(long = "scope", required = true, value_delimiter = ',')]
        scopes: Vec<Scope>,
        #[command(flatten)]
        order: OrderArgs,
    },
    /// Replace your own key with a new one that has the same name and rights
    Rotate {
        /// Your emergency key, in place of your other one
        #[arg(long, conflicts_with = "key")]
        emergency: bool,
        #[command(flatten)]
        order: OrderArgs,
    },
    /// Withdraw a key for good. The freezes that it signed still stand
    Revoke {
        /// A name, for all of that person's keys, or one key's id
        who: String,
        #[command(flatten)]
        order: OrderArgs,
    },
}

#[derive(Subcommand)]
pub enum RunnersCommand {
    List,
    /// Print an invitation for `redoubt runners join`. It is a secret, and lasts an hour
    Invite,
    /// Become a runner, with an invitation on standard input, and serve in the foreground
    Join {
        /// Where the services and people reach this host's runner
        #[arg(long, value_name = "HOST:PORT")]
        address: Address,
        /// What to bind, if that is not the address
        #[arg(long, value_name = "HOST:PORT")]
        listen: Option<Address>,
    },
    /// Take a runner, or another enforcer that is gone for good, out of the deployment
    Retire {
        id: String,
        #[command(flatten)]
        order: OrderArgs,
    },
}

#[derive(Subcommand)]
pub enum CertificatesCommand {
    /// Revoke every certificate that a service has so far, on all its replicas
    Revoke {
        service: Service,
        #[command(flatten)]
        order: OrderArgs,
    },
}

/// Where a deployment with a home for each service keeps things. Without these, this home.
#[derive(Args)]
pub struct Place {
    /// The folder of `setup`
    #[arg(long, env = "REDOUBT_HOMES", value_name = "DIR")]
    pub homes: Option<PathBuf>,
    /// The Postgres URL of the role that migrates
    #[arg(long, env = "REDOUBT_MIGRATE_URL", hide_env_values = true, value_name = "URL")]
    pub database: Option<String>,
}

#[derive(Args)]
pub struct BackupArgs {
    /// `-` for standard output
    #[arg(required_unless_present = "print_key", conflicts_with = "print_key")]
    pub file: Option<PathBuf>,
    /// Encrypt for this public key of age's, in place of the deployment's own (repeatable)
    #[arg(long = "recipient", value_name = "age1…")]
    pub recipients: Vec<String>,
    /// Print the private key that a restore needs, and make no backup
    #[arg(long, conflicts_with = "recipients")]
    pub print_key: bool,
    #[command(flatten)]
    pub place: Place,
}

#[derive(Args)]
pub struct RestoreArgs {
    /// The backup; `-` for standard input
    #[arg(required_unless_present = "accept", conflicts_with = "accept")]
    pub file: Option<PathBuf>,
    /// The private key that it was encrypted for [default: REDOUBT_BACKUP_KEY, or the deployment's own]
    #[arg(long, value_name = "FILE")]
    pub key: Option<PathBuf>,
    #[command(flatten)]
    pub place: Place,
    /// Go on from the restored database, giving up the records that it lacks
    #[arg(long, requires = "reason")]
    pub accept: bool,
    /// Why, for the record
    #[arg(long, value_name = "TEXT", requires = "accept")]
    pub reason: Option<String>,
}
