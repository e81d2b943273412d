//! One file of trusted keys.

use std::{fs, os::unix::fs::MetadataExt, path::PathBuf, sync::Arc};

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use redoubt_model::{identity::Role, scope::Scope};
use serde::Deserialize;

use crate::{files, keys::PublicKey};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Keys {
    pub key: Vec<Entry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    pub name: String,
    pub public: PublicKey,
    #[serde(default)]
    pub roles: Vec<Role>,
    pub scopes: Vec<Scope>,
    #[serde(default)]
    pub revoked: bool,
}

/// What to do when a trust file cannot be read.
#[derive(Clone, Copy)]
pub enum OnFault {
    Deny,
    /// For a freeze alone: a slip in an editor must not disarm the stop.
    UseLastGood,
}

/// A trust file, read again whenever it changes.
pub struct KeyFile {
    path: PathBuf,
    pub emergency: bool,
    /// The inode, size and change time of what was last read well.
    loaded: Mutex<([i64; 4], Arc<Keys>)>,
    /// Those that have yet to be recorded.
    loads: Mutex<Vec<Arc<Keys>>>,
}

impl KeyFile {
    pub fn open(path: PathBuf, emergency: bool) -> Self {
        Self { path, emergency, loaded: Mutex::default(), loads: Mutex::default() }
    }

    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into()
    }

    pub fn take_loads(&self) -> Vec<Arc<Keys>> {
        std::mem::take(&mut self.loads.lock())
    }

    pub fn read(&self) -> Result<Arc<Keys>> {
        let path = self.path.display();
        let file = fs::metadata(&self.path).with_context(|| format!("cannot read {path}"))?;
        let stamp = [file.ino() as i64, file.size() as i64, file.ctime(), file.ctime_nsec()];
        let mut loaded = self.loaded.lock();
        if loaded.0 != stamp {
            let mut keys: Keys = toml::from_str(&files::read(&self.path)?)
                .with_context(|| format!("{path} is wrong"))?;
            for entry in &mut keys.key {
                if self.emergency {
                    entry.roles = vec![Role::Emergency];
                } else if entry.roles.contains(&Role::Emergency) {
                    bail!(
                        "{path}: an emergency key belongs in emergency.toml, not among {}'s roles",
                        entry.name
                    );
                }
            }
            *loaded = (stamp, Arc::new(keys));
            self.loads.lock().push(loaded.1.clone());
        }
        Ok(loaded.1.clone())
    }

    /// What the file holds now or, if it is broken and `on_fault` allows, what it last held.
    pub fn current(&self, on_fault: OnFault) -> Result<Arc<Keys>> {
        self.read().or_else(|error| match on_fault {
            OnFault::Deny => Err(error),
            OnFault::UseLastGood => {
                tracing::error!("{error:#}");
                Ok(self.loaded.lock().1.clone())
            }
        })
    }
}
