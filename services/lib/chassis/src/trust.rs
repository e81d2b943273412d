//! Whose keys a deployment believes, and for what.

use std::{fs, os::unix::fs::MetadataExt, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use redoubt_model::{
    identity::{Person, Role},
    scope::Scope,
    token::RunToken,
};
use serde::Deserialize;

use crate::{
    files,
    home::Home,
    keys::{self, Claims, PublicKey},
};

pub struct Trust {
    pub deployment: String,
    pub ledger: PublicKey,
    release: PublicKey,
    people: KeyFile,
    emergency: KeyFile,
}

/// Whoever signed a JWT, by their entry in a trust file.
pub struct Signer {
    pub person: Person,
    /// The key signs nothing new, but orders that it signed earlier stand.
    pub revoked: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Keys {
    key: Vec<Entry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    name: String,
    public: PublicKey,
    #[serde(default)]
    roles: Vec<Role>,
    scopes: Vec<Scope>,
    #[serde(default)]
    revoked: bool,
}

/// What to do when a trust file cannot be read.
#[derive(Clone, Copy)]
pub enum OnFault {
    Deny,
    /// For a freeze alone: a slip in an editor must not disarm the stop.
    UseLastGood,
}

/// A trust file, read again whenever it changes.
struct KeyFile {
    path: PathBuf,
    emergency: bool,
    /// The inode, size and change time of what was last read well.
    loaded: Mutex<([i64; 4], Arc<Keys>)>,
}

impl KeyFile {
    fn open(path: PathBuf, emergency: bool) -> Self {
        Self { path, emergency, loaded: Mutex::default() }
    }

    fn read(&self) -> Result<Arc<Keys>> {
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
        }
        Ok(loaded.1.clone())
    }

    /// What the file holds now or, if it is broken and `on_fault` allows, what it last held.
    fn current(&self, on_fault: OnFault) -> Result<Arc<Keys>> {
        self.read().or_else(|error| match on_fault {
            OnFault::Deny => Err(error),
            OnFault::UseLastGood => {
                tracing::error!("{error:#}");
                Ok(self.loaded.lock().1.clone())
            }
        })
    }

    fn verify<C: Claims>(
        &self,
        deployment: &str,
        jwt: &str,
        on_fault: OnFault,
    ) -> Result<Option<(Signer, C)>> {
        let (id, keys) = (keys::signer_id(jwt)?, self.current(on_fault)?);
        let entries = || keys.key.iter().filter(|entry| entry.public.id() == id);
        let Some(entry) = entries().next() else { return Ok(None) };
        let person = Person {
            name: entry.name.clone(),
            roles: entry.roles.clone(),
            scopes: entry.scopes.clone(),
        };
        let revoked = entries().any(|entry| entry.revoked);
        Ok(Some((Signer { person, revoked }, entry.public.verify(deployment, jwt)?)))
    }
}

impl Trust {
    pub fn load(home: &Home) -> Result<Self> {
        let folder = home.trust();
        let trust = Self {
            deployment: deployment_id(home)?,
            ledger: PublicKey::load(&folder.join("ledger.pub"))?,
            release: PublicKey::load(&folder.join("release.pub"))?,
            people: KeyFile::open(folder.join("people.toml"), false),
            emergency: KeyFile::open(folder.join("emergency.toml"), true),
        };
        trust.emergency.read()?;
        Ok(trust)
    }

    /// A service starts even with this file broken, so that the stop still works.
    pub fn check_people(&self) -> Result<()> {
        self.people.read().map(drop)
    }

    /// The holder of a live key in either file.
    pub fn person<C: Claims>(&self, jwt: &str) -> Result<(Person, C)> {
        let found = match self.people.verify(&self.deployment, jwt, OnFault::Deny) {
            Ok(Some(found)) => Some(found),
            other => {
                self.emergency_signer(jwt, OnFault::Deny)?.map_or(other, |found| Ok(Some(found)))?
            }
        };
        let (signer, claims) =
            found.context("this key is in none of the deployment's trust files")?;
        ensure!(!signer.revoked, "{}'s key is revoked", signer.person.name);
        Ok((signer.person, claims))
    }

    pub fn emergency_signer<C: Claims>(
        &self,
        jwt: &str,
        on_fault: OnFault,
    ) -> Result<Option<(Signer, C)>> {
        self.emergency.verify(&self.deployment, jwt, on_fault)
    }

    /// Keeps the last good emergency file recent, whether or not anyone signs anything.
    pub(crate) async fn follow_emergency_keys(&self) {
        loop {
            tokio::time::sleep(Duration::from_millis(250)).await;
            let _ = self.emergency.read();
        }
    }

    pub fn run_token(&self, jwt: &str) -> Result<RunToken> {
        self.release.verify(&self.deployment, jwt)
    }
}

pub fn deployment_id(home: &Home) -> Result<String> {
    let id = files::read_if_present(&home.trust().join("deployment"))?.with_context(|| {
        format!(
            "there is no deployment in {}: start one with `redoubt up`, or set REDOUBT_HOME",
            home.path().display()
        )
    })?;
    Ok(id.trim().to_owned())
}
