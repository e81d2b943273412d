//! Connections to Postgres, its migrations, and backups.

pub mod archive;
mod snapshot;

use std::time::Duration;

use anyhow::{Context, Result, bail};
pub use redoubt_chassis::provision::SUPERUSER;
use redoubt_chassis::{Node, files, home::Home, net::ShortFolder};
use sqlx::{
    AssertSqlSafe, ConnectOptions, Connection, PgConnection, PgPool, SqlSafeStr,
    migrate::{Migration, MigrationType, Migrator},
    postgres::{PgConnectOptions, PgPoolOptions},
};

pub use self::snapshot::Table;

/// Forward only. A released one is never edited: `migrations/SHA256SUMS` pins each.
const MIGRATIONS: &[(i64, &str, &str)] = &[
    (1, "ledger", include_str!("../../../../migrations/0001_ledger.sql")),
    (2, "release", include_str!("../../../../migrations/0002_release.sql")),
    (3, "desk", include_str!("../../../../migrations/0003_desk.sql")),
    (4, "quota", include_str!("../../../../migrations/0004_quota.sql")),
    (5, "releases", include_str!("../../../../migrations/0005_releases.sql")),
    (6, "audit", include_str!("../../../../migrations/0006_audit.sql")),
    (7, "runs", include_str!("../../../../migrations/0007_runs.sql")),
];

const IDLE_LIMIT: (&str, &str) = ("idle_in_transaction_session_timeout", "5s");
const CONNECT_LIMIT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
const POOLED: &str = "this URL leads to a connection pooler, which drops the session settings and \
    locks that keep commits durable and migrations apart. Give Postgres's own, direct URL";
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
                let database =
                    Self::at(url).with_context(|| format!("database.{}", node.service))?;
                database.or_password(url, &node.home.database_password(node.service))
            }
            None => Self::private(&node.home, &format!("redoubt_{}", node.service)),
        }
    }

    /// Takes the password from `file`, if there is one and the URL has none.
    pub fn or_password(mut self, url: &str, file: &std::path::Path) -> Result<Self> {
        if let Some(password) = files::read_if_present(file)?.filter(|_| !has_password(url)) {
            self.options = self.options.password(password.trim());
        }
        Ok(self)
    }

    fn new(options: PgConnectOptions, socket_folder: Option<ShortFolder>) -> Self {
        // A client that hangs must not hold the ledger's lock for ever, and a commit that is
        // acknowledged must be on disk whatever the server's default is.
        let settings = [IDLE_LIMIT, ("synchronous_commit", "on")];
        let options =
            options.application_name("redoubt").options(settings).disable_statement_logging();
        Self { options, _socket_folder: socket_folder }
    }

    pub async fn connect(&self) -> sqlx::Result<PgConnection> {
        PgConnection::connect_with(&self.options).await
    }

    /// The outer error is a pooler, which waiting will not cure.
    async fn connect_directly(&self) -> Result<Result<PgConnection>> {
        let connect = async {
            let mut connection = self.connect().await?;
            let show = sqlx::raw_sql(AssertSqlSafe(format!("SHOW {}", IDLE_LIMIT.0)));
            let setting: String = sqlx::Row::try_get(&show.fetch_one(&mut connection).await?, 0)?;
            Ok::<_, sqlx::Error>((connection, setting))
        };
        match tokio::time::timeout(CONNECT_LIMIT, connect).await {
            Ok(Ok((connection, setting))) if setting == IDLE_LIMIT.1 => Ok(Ok(connection)),
            Ok(Ok(_)) => bail!(POOLED),
            Ok(Err(error)) if error.to_string().contains("unsupported startup parameter") => {
                bail!(POOLED)
            }
            Ok(Err(error)) => Ok(Err(error.into())),
            Err(late) => Ok(Err(late.into())),
        }
    }

    /// Tries until Postgres answers, for as long as `patience`.
    pub async fn wait(&self, patience: Duration) -> Result<PgConnection> {
        let start = std::time::Instant::now();
        loop {
            match self.connect_directly().await? {
                Err(_) if start.elapsed() < patience => tokio::time::sleep(RETRY_PAUSE).await,
                tried => return tried.context("cannot reach Postgres"),
            }
        }
    }

    /// Runs a service, and ends it with an error if its database turns out to be behind a pooler.
    pub async fn unless_pooled(
        &self,
        node: &Node,
        serve: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let check = async { self.wait(Duration::MAX).await.map(drop) };
        tokio::select! {
            served = serve => served,
            Err(error) = check => Err(error.context(format!("database.{} is wrong", node.service))),
        }
    }

    /// Roles are made by the migrations, with no password.
    pub async fn set_password(&self, role: &str, password: &str) -> Result<()> {
        let mut connection = self.connect().await?;
        let quoted =
            sqlx::query_scalar("SELECT format('ALTER ROLE %I PASSWORD %L', $1::text, $2::text)");
        let statement: String =
            quoted.bind(role).bind(password.trim()).fetch_one(&mut connection).await?;
        sqlx::raw_sql(AssertSqlSafe(statement)).execute(&mut connection).await?;
        Ok(connection.close().await?)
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
        let mut connection = self.wait(Duration::ZERO).await?;
        Migrator::with_migrations(migrations())
            .run(&mut connection)
            .await
            .context("cannot migrate the database")?;
        Ok(connection.close().await?)
    }
}

fn has_password(url: &str) -> bool {
    let user = url.split_once("//").and_then(|(_, rest)| Some(rest.split_once('@')?.0));
    user.is_some_and(|user| user.contains(':')) || url.contains("password=")
}

pub fn migrations() -> Vec<Migration> {
    let migration = |&(version, name, sql): &(i64, &'static str, &'static str)| {
        Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
    };
    MIGRATIONS.iter().map(migration).collect()
}
