//! Connections to Postgres, and its migrations.

use std::time::Duration;

use anyhow::{Context, Result};
use redoubt_chassis::{Node, home::Home, net::ShortFolder};
use sqlx::{
    ConnectOptions, Connection, PgConnection, PgPool, SqlSafeStr,
    migrate::{Migration, MigrationType, Migrator},
    postgres::{PgConnectOptions, PgPoolOptions},
};

/// Forward only. A released one is never edited: `migrations/SHA256SUMS` pins each.
const MIGRATIONS: &[(i64, &str, &str)] = &[
    (1, "ledger", include_str!("../../../../migrations/0001_ledger.sql")),
    (2, "release", include_str!("../../../../migrations/0002_release.sql")),
];

/// The private Postgres's superuser, and its one database.
pub const SUPERUSER: &str = "postgres";
const ACQUIRE_LIMIT: Duration = Duration::from_secs(2);

/// How to reach Postgres as one role.
pub struct Database {
    options: PgConnectOptions,
    _socket_folder: Option<ShortFolder>,
}

impl Database {
    /// The private Postgres of a home.
    pub fn private(home: &Home, role: &str) -> Result<Self> {
        let folder = ShortFolder::open(home.path())?;
        let socket = folder.path().join(home.postgres().strip_prefix(home.path())?);
        let options = PgConnectOptions::new_without_pgpass().socket(socket).port(5432);
        let options =
            options.username(role).database(SUPERUSER).ssl_mode(sqlx::postgres::PgSslMode::Disable);
        Ok(Self::new(options, Some(folder)))
    }

    pub fn at(url: &str) -> Result<Self> {
        Ok(Self::new(url.parse().context("the database URL is wrong")?, None))
    }

    /// A service's own role, which reaches only its own schema.
    pub fn of(node: &Node) -> Result<Self> {
        match node.config.database.get(&node.service) {
            Some(url) => {
                Self::at(url).with_context(|| format!("database.{} in config.toml", node.service))
            }
            None => Self::private(&node.home, &format!("redoubt_{}", node.service)),
        }
    }

    fn new(options: PgConnectOptions, socket_folder: Option<ShortFolder>) -> Self {
        // A client that hangs must not hold the ledger's lock for ever, and a commit that is
        // acknowledged must be on disk whatever the server's default is.
        let settings =
            [("idle_in_transaction_session_timeout", "5s"), ("synchronous_commit", "on")];
        let options =
            options.application_name("redoubt").options(settings).disable_statement_logging();
        Self { options, _socket_folder: socket_folder }
    }

    pub async fn connect(&self) -> sqlx::Result<PgConnection> {
        PgConnection::connect_with(&self.options).await
    }

    /// Connects when first used. The pool must not outlive `self`.
    pub fn pool(&self, size: u32) -> PgPool {
        PgPoolOptions::new()
            .max_connections(size)
            .acquire_timeout(ACQUIRE_LIMIT)
            .connect_lazy_with(self.options.clone())
    }

    /// Safe to run from many processes at once: a lock is taken before any DDL.
    pub async fn migrate(&self) -> Result<()> {
        let mut connection = self.connect().await.context("cannot reach Postgres")?;
        Migrator::with_migrations(migrations())
            .run(&mut connection)
            .await
            .context("cannot migrate the database")?;
        Ok(connection.close().await?)
    }
}

pub fn migrations() -> Vec<Migration> {
    let migration = |&(version, name, sql): &(i64, &'static str, &'static str)| {
        Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
    };
    MIGRATIONS.iter().map(migration).collect()
}
