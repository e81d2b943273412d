//! The private Postgres, from the system's own programs. It listens only on a socket in its data
//! folder, which only the home's owner can enter.

use std::{
    env,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use redoubt_chassis::{files, home::Home};
use redoubt_store::{Database, SUPERUSER};
use tokio::time::{Instant, sleep, timeout};

use super::daemon;

const START_LIMIT: Duration = Duration::from_secs(60);
const CONNECT_LIMIT: Duration = Duration::from_secs(5);
/// A killed server's last processes keep a new one from starting for a moment.
const MAX_STARTS: u32 = 12;
const RESTART_PAUSE: Duration = Duration::from_millis(400);
const SETTINGS: [&str; 5] = [
    "listen_addresses=",
    "port=5432",
    "unix_socket_permissions=0700",
    "max_connections=40",
    "shared_buffers=32MB",
];

/// The folder that holds `postgres` and `initdb`.
pub struct Programs(PathBuf);

impl Programs {
    /// Those of the version that made the data, if there is any; else those on `PATH`, or the newest.
    pub fn find(home: &Home) -> Result<Self> {
        let version = files::read_if_present(&home.postgres().join("PG_VERSION"))?;
        let packaged = |version: u32| {
            [format!("/usr/lib/postgresql/{version}/bin"), format!("/usr/pgsql-{version}/bin")]
                .map(PathBuf::from)
        };
        let path = env::var_os("PATH").unwrap_or_default();
        let on_path = env::split_paths(&path).filter_map(|folder| {
            Some(folder.join("postgres").canonicalize().ok()?.parent()?.to_owned())
        });
        let same_version =
            version.and_then(|version| version.trim().parse().ok()).into_iter().flat_map(packaged);
        let mut candidates = same_version.chain(on_path).chain((13..40).rev().flat_map(packaged));
        let whole =
            |folder: &PathBuf| folder.join("postgres").is_file() && folder.join("initdb").is_file();
        candidates.find(whole).map(Self).context(
            "Postgres is not installed: `sudo apt-get install postgresql`, \
             or your system's equivalent",
        )
    }

    /// Runs the server as `up` would, as far as printing its version.
    pub fn version(&self) -> Result<String> {
        let words = self.words("postgres", None);
        let ran = std::process::Command::new("setsid")
            .arg("--wait")
            .args(words)
            .arg("--version")
            .output();
        let ran = ran.context("cannot run setsid; install util-linux")?;
        let said = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
        ensure!(
            ran.status.success(),
            "{}. As root it needs a user namespace; run Redoubt as an ordinary user",
            said(&ran.stderr)
        );
        Ok(format!("{}, in {}", said(&ran.stdout), self.0.display()))
    }

    /// Postgres refuses to run as root. In a user namespace root has another id and no capabilities,
    /// and still owns its home.
    fn words(&self, program: &str, data: Option<&Path>) -> Vec<OsString> {
        let disguise = ["unshare", "--user", "--map-user=65534", "--map-group=65534"];
        let disguise = disguise
            .into_iter()
            .filter(|_| rustix::process::geteuid().is_root())
            .map(OsString::from);
        let data = data.into_iter().flat_map(|data| ["-D".into(), data.into()]);
        disguise.chain([self.0.join(program).into()]).chain(data).collect()
    }
}

pub fn pid(home: &Home) -> Option<i32> {
    let pid = fs::read_to_string(home.postgres().join("postmaster.pid"))
        .ok()?
        .lines()
        .next()?
        .parse()
        .ok()?;
    (fs::read_link(format!("/proc/{pid}/cwd")).ok()? == home.postgres().canonicalize().ok()?)
        .then_some(pid)
}

/// For `psql -h`.
pub fn socket_folder(home: &Home) -> String {
    home.postgres().to_string_lossy().into_owned()
}

/// Made aside and then renamed, so that an interrupted start leaves nothing half made.
async fn initialise(home: &Home, programs: &Programs) -> Result<()> {
    let aside = tempfile::Builder::new().prefix("postgres.new").tempdir_in(home.path())?;
    let mut words = programs.words("initdb", Some(aside.path()));
    words.extend(
        ["--username", SUPERUSER, "--auth=trust", "--encoding=UTF8", "--locale=C"]
            .map(OsString::from),
    );
    let mut initdb = daemon::command(home, "postgres", &words)?;
    let status = timeout(START_LIMIT * 2, initdb.kill_on_drop(true).status())
        .await
        .context("initdb did not finish")??;
    ensure!(status.success(), "initdb failed. {}", daemon::last_words(home, "postgres"));
    Ok(fs::rename(aside.keep(), home.postgres())?)
}

fn server_words(home: &Home, programs: &Programs) -> Vec<OsString> {
    // The server works from its data folder, so this names it when its path is too long for a socket.
    let folder = socket_folder(home);
    let folder = if folder.len() < 90 && !folder.contains([',', '"', ' ']) {
        &folder
    } else {
        "/proc/self/cwd"
    };
    let socket = format!("unix_socket_directories={folder}");
    let mut words = programs.words("postgres", Some(&home.postgres()));
    words.extend(
        SETTINGS.into_iter().chain([&*socket]).flat_map(|setting| ["-c".into(), setting.into()]),
    );
    words
}

pub async fn ensure_running(home: &Home) -> Result<()> {
    if !home.postgres().exists() {
        initialise(home, &Programs::find(home)?).await?;
    }
    let (database, deadline) = (Database::private(home, SUPERUSER)?, Instant::now() + START_LIMIT);
    let (mut server, mut starts) = (None, 0);
    let hung = || format!("Postgres (process {}) does not answer", pid(home).unwrap_or_default());
    while timeout(CONNECT_LIMIT, database.connect()).await.with_context(hung)?.is_err() {
        if starts > MAX_STARTS || Instant::now() > deadline {
            bail!("Postgres did not start. {}", daemon::last_words(home, "postgres"));
        }
        if pid(home).is_none() && server.as_ref().is_none_or(tokio::task::JoinHandle::is_finished) {
            if starts > 0 {
                sleep(RESTART_PAUSE).await;
            }
            server =
                Some(daemon::start(home, "postgres", &server_words(home, &Programs::find(home)?))?);
            starts += 1;
        }
        sleep(super::POLL * 2).await;
    }
    timeout(START_LIMIT, database.migrate()).await.with_context(hung)?
}
