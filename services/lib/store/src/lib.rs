//! Connections to Postgres, its migrations, and backups.

pub mod archive;
mod pool;
mod requests;
mod snapshot;
mod trees;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, Result};
pub use redoubt_chassis::provision::SUPERUSER;
use redoubt_chassis::{
    Node,
    config::Config,
    files,
    home::Home,
    net::{self, ShortFolder},
};
use sqlx::{
    AssertSqlSafe, ConnectOptions, Connection, PgConnection, PgTransaction, SqlSafeStr,
    migrate::{Migration, MigrationType, Migrator},
    postgres::{PgConnectOptions, PgSslMode},
};

pub use self::{pool::Pool, requests::share_requests, snapshot::Table};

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

/// A client that hangs must not hold the ledger's lock for ever, and a commit that is acknowledged must
/// be on disk whatever the server's default is.
const SETTINGS: [(&str, &str); 2] =
    [("idle_in_transaction_session_timeout", "5s"), ("synchronous_commit", "on")];
/// The same again, since a pooler keeps no session's settings.
const BEGIN: &str = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '5s'; SET LOCAL synchronous_commit = on";
/// Postgres's advisory lock, by which one process migrates at a time.
const MIGRATING: i64 = 0x6d_6967_7261_7465;
const CONNECT_LIMIT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
const TLS_ADVICE: &str = "Postgres on another host is reached only over verified TLS. Name its authority \
    with ?sslrootcert=FILE in the URL or in extra_ca, or choose another sslmode there";

/// How to reach Postgres as one role.
#[derive(Clone)]
pub struct Database {
    options: PgConnectOptions,
    /// Known from the first connection on.
    is_pooled: Arc<OnceLock<bool>>,
    _socket_folder: Option<Arc<ShortFolder>>,
}

pub async fn begin(connection: &mut PgConnection) -> sqlx::Result<PgTransaction<'_>> {
    connection.begin_with(BEGIN).await
}

/// With the cause that a user can mend, where TLS is what failed.
pub fn explain(error: sqlx::Error) -> anyhow::Error {
    let is_of_tls =
        matches!(error, sqlx::Error::Tls(_)) || error.to_string().contains("certificate");
    if is_of_tls { anyhow::Error::from(error).context(TLS_ADVICE) } else { error.into() }
}

fn is_on_this_host(options: &PgConnectOptions) -> bool {
    let host = options.get_host();
    options.get_socket().is_some() || host.starts_with('/') || net::is_loopback(host)
}

impl Database {
    /// The private Postgres of a home.
    pub fn private(home: &Home, role: &str) -> Result<Self> {
        let folder = ShortFolder::open(home.path())?;
        let socket = folder.path().join(home.postgres().strip_prefix(home.path())?);
        let options = PgConnectOptions::new_without_pgpass().socket(socket).port(5432);
        let options = options.username(role).database(SUPERUSER).ssl_mode(PgSslMode::Disable);
        Ok(Self::new(options, Some(folder)))
    }

    /// Unless the URL says otherwise, one on another host must show a certificate for its name.
    pub fn at(url: &str) -> Result<Self> {
        let mut options: PgConnectOptions = url.parse().context("the database URL is wrong")?;
        if !is_on_this_host(&options) && !is_given(url, "mode") {
            options = options.ssl_mode(PgSslMode::VerifyFull);
        }
        Ok(Self::new(options, None))
    }

    /// As `at`. Unless the URL names an authority, `extra_ca` is trusted too, and for the host `postgres` the deployment's own.
    pub fn trusting(url: &str, home: &Home, config: &Config) -> Result<Self> {
        let mut database = Self::at(url)?;
        if !is_given(url, "rootcert") && !is_given(url, "root-cert") && !is_given(url, "ca") {
            let own = files::read_if_present(&home.trust().join("authority.crt"))?;
            let own = own.filter(|_| database.options.get_host() == SUPERUSER);
            let extra = config.extra_ca.as_deref().map(files::read).transpose()?;
            let roots = Vec::from_iter(own.into_iter().chain(extra)).join("\n");
            database.options = database.options.ssl_root_cert_from_pem(roots.into());
        }
        Ok(database)
    }

    /// A service's own role, which reaches only its own schema.
    pub fn of(node: &Node) -> Result<Self> {
        match node.config.database.get(&node.service) {
            Some(url) => {
                let database = Self::trusting(url, &node.home, &node.config)
                    .with_context(|| format!("database.{}", node.service))?;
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
        let options = options.application_name("redoubt").extra_float_digits(None);
        let (is_pooled, _socket_folder) = (Arc::default(), socket_folder.map(Arc::new));
        Self { options: options.disable_statement_logging(), is_pooled, _socket_folder }
    }

    /// Behind a pooler each transaction may get another session. So no statement is kept prepared, and
    /// each must be within a transaction from `begin`.
    pub fn is_pooled(&self) -> bool {
        self.is_pooled.get() != Some(&false)
    }

    fn options(&self, is_pooled: bool) -> PgConnectOptions {
        let options = self.options.clone();
        if is_pooled { options.statement_cache_capacity(0) } else { options.options(SETTINGS) }
    }

    /// A pooler shows itself by refusing a session's settings, or by dropping them.
    pub async fn connect(&self) -> sqlx::Result<PgConnection> {
        if let Some(is_pooled) = self.is_pooled.get() {
            return PgConnection::connect_with(&self.options(*is_pooled)).await;
        }
        match PgConnection::connect_with(&self.options(false)).await {
            Ok(mut connection) => {
                let own = "SELECT count(*) FROM pg_settings
                    WHERE name = 'idle_in_transaction_session_timeout' AND source = 'client'";
                let own = sqlx::raw_sql(own).fetch_one(&mut connection).await?;
                if !self.is_pooled.get_or_init(|| sqlx::Row::try_get(&own, 0).ok() != Some(1_i64)) {
                    return Ok(connection);
                }
            }
            Err(error) if error.to_string().contains("unsupported startup parameter") => {
                self.is_pooled.get_or_init(|| true);
            }
            Err(error) => return Err(error),
        }
        PgConnection::connect_with(&self.options(true)).await
    }

    /// Tries until Postgres answers, for as long as `patience`.
    pub async fn wait(&self, patience: Duration) -> Result<PgConnection> {
        let start = std::time::Instant::now();
        loop {
            let tried = tokio::time::timeout(CONNECT_LIMIT, self.connect()).await;
            match tried.map_err(Into::into).and_then(|it| it.map_err(explain)) {
                Err(_) if start.elapsed() < patience => tokio::time::sleep(RETRY_PAUSE).await,
                tried => return tried.context("cannot reach Postgres"),
            }
        }
    }

    /// Roles are made by the migrations, with no password.
    pub async fn set_password(&self, role: &str, password: &str) -> Result<()> {
        let mut connection = self.connect().await?;
        let mut change = begin(&mut connection).await?;
        let quoted =
            sqlx::query_scalar("SELECT format('ALTER ROLE %I PASSWORD %L', $1::text, $2::text)");
        let statement: String =
            quoted.bind(role).bind(password.trim()).fetch_one(&mut *change).await?;
        sqlx::raw_sql(AssertSqlSafe(statement)).execute(&mut *change).await?;
        change.commit().await?;
        Ok(connection.close().await?)
    }

    /// Connects when first used.
    pub fn pool(&self, size: u32) -> Pool {
        Pool::new(self.clone(), size)
    }

    /// Safe to run from many processes at once: a lock is taken before any DDL.
    pub async fn migrate(&self) -> Result<()> {
        let mut connection = self.wait(Duration::ZERO).await?;
        let mut change = begin(&mut connection).await?;
        sqlx::query("SELECT pg_advisory_xact_lock($1)")
            .bind(MIGRATING)
            .execute(&mut *change)
            .await?;
        let mut migrator = Migrator::with_migrations(migrations());
        migrator
            .set_locking(false)
            .run(&mut *change)
            .await
            .context("cannot migrate the database")?;
        change.commit().await?;
        Ok(connection.close().await?)
    }
}

/// Whether the URL or the environment has a TLS setting, such as `mode` for `sslmode`.
fn is_given(url: &str, setting: &str) -> bool {
    let keys = url.split(['?', '&']).skip(1).filter_map(|pair| pair.split('=').next());
    { keys }
        .any(|key| key.strip_prefix("ssl").is_some_and(|it| it.trim_start_matches('-') == setting))
        || std::env::var_os(format!("PGSSL{}", setting.to_uppercase())).is_some()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn c11_only_a_database_on_this_host_goes_without_verified_tls_unasked() {
        let is_verified = |url: &str| {
            matches!(Database::at(url).unwrap().options.get_ssl_mode(), PgSslMode::VerifyFull)
        };
        for url in ["postgres://db.corp.test/x", "postgres://10.0.0.5/x", "postgres:///x?host=db"] {
            assert!(is_verified(url), "{url}");
        }
        for rest in
            ["localhost/x", "127.0.0.1/x", "[::1]/x", "/x?host=/run/pg", "db/x?sslmode=require"]
        {
            assert!(!is_verified(&format!("postgres://{rest}")), "{rest}");
        }
    }
}
