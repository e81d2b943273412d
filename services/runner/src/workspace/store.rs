//! What is kept of one run: a folder for each of its guards, and what came of their journals.

use std::{
    fs::{self, File, Permissions},
    io::{Seek, SeekFrom},
    os::{fd::OwnedFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result};
use redoubt_chassis::files::{self, remove_all};
use redoubt_init::protocol::GuardPlan;
use redoubt_workspace::{
    journal::{JOURNAL, as_name},
    tree::{Content, Version, spelt},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::copy::PrivateCopy;
use crate::host::Host;

const TERMS: &str = "run.json";
pub const HISTORY: &str = "history.json";
/// There only while something is held back.
pub const HELD: &str = "held.json";
const PACK: &str = "pack";
/// Beside the stores.
const LOCK: &str = ".lock";

#[derive(Clone, Serialize, Deserialize)]
pub struct Store {
    #[serde(skip)]
    pub folder: PathBuf,
    /// Where its private copy is, if it has one.
    #[serde(skip)]
    pub copy_folder: PathBuf,
    #[serde(with = "as_name")]
    pub workspace: PathBuf,
    pub token: String,
    pub profile: String,
    pub plan: GuardPlan,
}

/// Where in a store some content is.
#[derive(Clone, Serialize, Deserialize)]
pub struct Piece {
    /// From the store's folder.
    pub file: String,
    pub offset: u64,
    pub size: u64,
}

/// The runner's own file in a store, to which it only adds.
pub struct Pack(File);

impl Pack {
    pub fn add(&mut self, content: &Content) -> Result<Piece> {
        let offset = self.0.seek(SeekFrom::End(0))?;
        content.copy_to(&mut self.0)?;
        Ok(Piece { file: PACK.into(), offset, size: content.size() })
    }
}

impl Store {
    /// It is not on the disk until `begin`.
    pub fn new(
        host: &Host,
        run: &str,
        workspace: PathBuf,
        (token, profile): (String, String),
        plan: GuardPlan,
    ) -> Self {
        let (folder, copy_folder) = (host.workspaces.join(run), host.reviews.join(run));
        Self { folder, copy_folder, workspace, token, profile, plan }
    }

    /// A launch does not wait for the disk.
    pub fn begin(&self) -> Result<()> {
        files::make_private_dir(&self.folder)?;
        fs::write(self.folder.join(TERMS), serde_json::to_vec(self)?)
            .context("the run's files cannot be kept for undo")
    }

    pub fn save(&self) -> Result<()> {
        self.write(TERMS, self)
    }

    pub fn load(host: &Host, run: &str) -> Result<Option<Self>> {
        if run.is_empty() || !run.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
            return Ok(None);
        }
        let places = Self::new(host, run, PathBuf::new(), Default::default(), GuardPlan::default());
        // A power cut leaves them empty, unless the run had changed something.
        let is_written = fs::metadata(places.folder.join(TERMS)).map_or(true, |it| it.len() > 0);
        if is_written && let Some(own) = places.read::<Self>(TERMS)? {
            return Ok(Some(Self {
                folder: places.folder,
                copy_folder: places.copy_folder,
                ..own
            }));
        }
        // A copy says itself whose it is.
        let of_copy = |it: PrivateCopy| Self {
            workspace: it.workspace,
            token: it.token,
            profile: it.profile,
            ..places.clone()
        };
        Ok(places.copy()?.map(of_copy))
    }

    pub fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.folder.join(name);
        let parsed = files::read_if_present(&path)?.map(|json| serde_json::from_str(&json));
        parsed.transpose().with_context(|| format!("{} is damaged", path.display()))
    }

    pub fn write(&self, name: &str, value: &impl Serialize) -> Result<()> {
        files::replace(&self.folder.join(name), serde_json::to_vec(value)?)
    }

    pub fn has(&self, name: &str) -> bool {
        self.folder.join(name).exists()
    }

    pub fn copy(&self) -> Result<Option<PrivateCopy>> {
        PrivateCopy::load(&self.copy_folder)
    }

    /// A new folder for a guard's journal, and the lock that all guards share.
    pub fn for_a_guard(&self) -> Result<[OwnedFd; 2]> {
        let own = tempfile::Builder::new().prefix("guard-").tempdir_in(&self.folder)?.keep();
        // A guard may be another user. The private folder above keeps others out.
        fs::set_permissions(&own, Permissions::from_mode(0o777))?;
        Ok([File::open(own)?.into(), File::create(self.folder.with_file_name(LOCK))?.into()])
    }

    /// The names of the guards' folders.
    pub fn guards(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let names = entries.filter_map(|it| it.file_name().into_string().ok());
        names.filter(|name| name.starts_with("guard-")).collect()
    }

    /// When one of its guards last saw the run write.
    pub fn last_written(&self) -> Option<SystemTime> {
        let time = |guard: String| {
            fs::metadata(self.folder.join(guard).join(JOURNAL)).ok()?.modified().ok()
        };
        self.guards().into_iter().filter_map(time).max()
    }

    pub fn pack(&self) -> Result<Pack> {
        let mut options = File::options();
        Ok(Pack(options.create(true).truncate(false).write(true).open(self.folder.join(PACK))?))
    }

    pub fn version(&self, mode: u32, Piece { file, offset, size }: &Piece) -> Version {
        Version {
            mode,
            content: Content::Part { file: self.folder.join(file), offset: *offset, size: *size },
        }
    }

    /// How a path is shown: from the workspace, or else whole.
    pub fn name(&self, path: &Path) -> String {
        spelt(
            path.strip_prefix(&self.workspace)
                .ok()
                .filter(|it| !it.as_os_str().is_empty())
                .unwrap_or(path),
        )
    }

    pub fn remove(&self) -> Result<()> {
        [&self.copy_folder, &self.folder]
            .into_iter()
            .filter(|it| it.exists())
            .try_for_each(|it| remove_all(it))
    }
}
