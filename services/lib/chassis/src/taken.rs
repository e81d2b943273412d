//! The signed requests that have been taken, so that none is taken twice.

use std::{
    collections::{BTreeSet, HashMap},
    fs::{self, File},
    io::ErrorKind,
    path::PathBuf,
    sync::OnceLock,
    time::Duration,
};

use anyhow::{Result, anyhow};
use futures::future::BoxFuture;
use jsonwebtoken::get_current_timestamp;
use parking_lot::Mutex;
use tokio::time::timeout;
use tonic::Status;

use crate::{
    files,
    signed_request::{READING, SignedRequest},
};

/// For each person, of those that have yet to expire.
const MAX_TAKEN: usize = 1 << 18;
const STORE_LIMIT: Duration = Duration::from_secs(3);

/// These wait for no disk. `release` stores the first two, and what the rest act on ends with the process.
const NOT_STORED: [&str; 5] =
    ["Runner/Launch", "Runner/Resume", "Monitor/Watch", "Runner/Control", "Runner/Stop"];

/// Where requests outlast a process.
pub trait Register: Send + Sync {
    /// As a message names it.
    fn place(&self) -> &'static str;

    /// Gives false if it is there already. It must stay past `last_second`.
    fn add(&self, id: String, last_second: u64) -> BoxFuture<'_, Result<bool>>;
}

/// An empty file for each, for which even a full disk has room.
struct Folder(PathBuf);

impl Register for Folder {
    fn place(&self) -> &'static str {
        "the service's disk"
    }

    fn add(&self, id: String, last_second: u64) -> BoxFuture<'_, Result<bool>> {
        let folder = self.0.clone();
        let add = move || {
            files::make_private_dir(&folder)?;
            let now = get_current_timestamp();
            for path in fs::read_dir(&folder)?.flatten().map(|it| it.path()) {
                let last = path.extension().and_then(|it| it.to_str()?.parse::<u64>().ok());
                if last.is_some_and(|it| it < now) {
                    let _ = fs::remove_file(path);
                }
            }
            match File::create_new(folder.join(format!("{id}.{last_second}"))) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
                made => Ok(made.and_then(|_| File::open(folder)?.sync_all()).map(|()| true)?),
            }
        };
        Box::pin(async { tokio::task::spawn_blocking(add).await? })
    }
}

pub struct Taken {
    /// By each person, the last seconds and the ids of those that this process has taken.
    seen: Mutex<HashMap<String, BTreeSet<(u64, String)>>>,
    own: Folder,
    shared: OnceLock<Box<dyn Register>>,
}

impl Taken {
    pub(crate) fn new(folder: PathBuf) -> Self {
        Self { seen: Mutex::default(), own: Folder(folder), shared: OnceLock::new() }
    }

    /// For a service of which any replica can carry out a request.
    pub fn share(&self, register: impl Register + 'static) {
        self.shared.get_or_init(|| Box::new(register));
    }

    fn see(&self, name: &str, id: &str, last_second: u64) -> Result<bool, Status> {
        let (mut all, now) = (self.seen.lock(), get_current_timestamp());
        let own = all.entry(name.into()).or_default();
        while own.first().is_some_and(|it| it.0 < now) {
            own.pop_first();
        }
        if own.len() >= MAX_TAKEN {
            let reason = format!("{name} has made {MAX_TAKEN} requests within minutes; wait");
            return Err(Status::resource_exhausted(reason));
        }
        Ok(own.insert((last_second, id.into())))
    }

    pub(crate) async fn take(
        &self,
        name: &str,
        rpc: &str,
        request: &SignedRequest,
    ) -> Result<(), Status> {
        let Some(id) = request.id(name) else { return Ok(()) };
        let last = request.last_second();
        let mut is_new = self.see(name, &id, last)?;
        if is_new && !READING.contains(&rpc) && !NOT_STORED.contains(&rpc) {
            let register = self.shared.get().map_or(&self.own as &dyn Register, AsRef::as_ref);
            let added = timeout(STORE_LIMIT, register.add(id, last)).await;
            let late = |_| Err(anyhow!("{} does not answer", register.place()));
            is_new = added.unwrap_or_else(late).map_err(|error| {
                Status::unavailable(format!(
                    "this must be on the record first, and {error:#}; see `redoubt status`"
                ))
            })?;
        }
        // Last, since its message may have been a long time coming, and its first taking forgotten.
        if last < get_current_timestamp() {
            return Err(Status::unauthenticated("this request has expired"));
        }
        is_new.then_some(()).ok_or(Status::unauthenticated("this request has been taken already"))
    }
}
