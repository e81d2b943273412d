//! Whose keys a deployment believes, and for what.

mod edits;
mod key_file;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use parking_lot::RwLock;
use redoubt_model::{
    freeze::{Action, Order},
    identity::Person,
    scope::Scope,
    token::RunToken,
};

pub(crate) use self::edits::record_edits;
use self::key_file::KeyFile;
pub use self::key_file::OnFault;
use crate::{
    certificate::Revocations,
    files,
    home::Home,
    keys::{self, Claims, PublicKey},
};

/// The key that may enrol a deployment's first person, where there is one.
pub const FOUNDER: &str = "founder.pub";
/// The monitor's key, which can freeze its scopes and do nothing else.
pub const MONITOR: &str = "monitor.toml";
/// All that a trust folder holds. None of it is secret.
pub const PUBLIC_FILES: [&str; 8] = [
    "authority.crt",
    "ledger.pub",
    "release.pub",
    "people.toml",
    "emergency.toml",
    FOUNDER,
    MONITOR,
    "deployment",
];

/// The trust files, and the orders that have amended them.
pub struct Trust {
    pub deployment: String,
    pub ledger: PublicKey,
    pub release: PublicKey,
    people: KeyFile,
    emergency: KeyFile,
    monitor: KeyFile,
    pub(crate) founder: Option<PublicKey>,
    amended: RwLock<Amendments>,
    pub certificates: Revocations,
}

/// Keys are by their ids.
#[derive(Default)]
struct Amendments {
    enrolled: BTreeMap<String, Signer>,
    revoked: BTreeSet<String>,
    retired: BTreeSet<String>,
}

/// A key that is trusted, or was.
#[derive(Clone)]
pub struct Signer {
    pub public: PublicKey,
    pub person: Person,
    /// The key signs nothing new, but orders that it signed earlier stand.
    pub revoked: bool,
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
            monitor: KeyFile::open(folder.join(MONITOR), false),
            founder: (folder.join(FOUNDER).exists())
                .then(|| PublicKey::load(&folder.join(FOUNDER)))
                .transpose()?,
            amended: RwLock::default(),
            certificates: Revocations::default(),
        };
        trust.emergency.read()?;
        Ok(trust)
    }

    /// A service starts even with this file broken, so that the stop still works.
    pub fn check_people(&self) -> Result<()> {
        self.people.read().map(drop)
    }

    /// Takes in an order that has been accepted. Orders can be taken in any sequence.
    pub fn learn(&self, order: &Order) {
        let mut amended = self.amended.write();
        match &order.terms.action {
            Action::Enrol { keys, replaces } => {
                for key in keys {
                    if let Ok(public) = key.public.parse::<PublicKey>() {
                        let (id, person) = (public.id(), key.person.clone());
                        amended.enrolled.insert(id, Signer { public, person, revoked: false });
                    }
                }
                amended.revoked.extend(replaces.iter().cloned());
            }
            Action::Revoke { keys } => amended.revoked.extend(keys.iter().cloned()),
            Action::Retire { enforcer } => _ = amended.retired.insert(enforcer.clone()),
            Action::RevokeCertificates { service } => {
                self.certificates.add(*service, order.id.clone())
            }
            Action::Freeze
            | Action::Thaw { .. }
            | Action::RevokeToken
            | Action::Guard { .. }
            | Action::Unguard { .. }
            | Action::Set { .. }
            | Action::Prune { .. }
            | Action::RevokeRelease { .. } => {}
        }
    }

    pub fn is_retired(&self, enforcer: &str) -> bool {
        self.amended.read().retired.contains(enforcer)
    }

    pub(crate) fn is_revoked(&self, key: &str) -> bool {
        self.amended.read().revoked.contains(key)
    }

    /// The keys of one kind whose ids `wanted` takes: a file's, and then those enrolled.
    fn signers(
        &self,
        file: &KeyFile,
        on_fault: OnFault,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<Vec<Signer>> {
        let (listed, amended) = (file.current(on_fault)?, self.amended.read());
        let listed = listed.key.iter().filter(|entry| wanted(&entry.public.id())).map(|entry| {
            let (name, roles, scopes) =
                (entry.name.clone(), entry.roles.clone(), entry.scopes.clone());
            let person = Person { name, roles, scopes };
            Signer { public: entry.public.clone(), person, revoked: entry.revoked }
        });
        let enrolled = (amended.enrolled.iter())
            .filter(|(id, it)| wanted(id) && it.person.is_emergency() == file.emergency)
            .map(|(_, signer)| signer.clone());
        let settle = |it: Signer| Signer {
            revoked: it.revoked || amended.revoked.contains(&it.public.id()),
            ..it
        };
        Ok(listed.chain(enrolled).map(settle).collect())
    }

    pub(crate) fn is_emergency_key(&self, key: &str) -> bool {
        !self
            .signers(&self.emergency, OnFault::UseLastGood, |id| id == key)
            .is_ok_and(|it| it.is_empty())
    }

    /// Whether a key with this id could sign anything now.
    pub(crate) fn believes(&self, key: &str) -> bool {
        let known = [&self.people, &self.emergency]
            .into_iter()
            .flat_map(|file| self.signers(file, OnFault::UseLastGood, |id| id == key))
            .flatten();
        let is_founder = self.founder.as_ref().is_some_and(|it| it.id() == key);
        is_founder && !self.is_revoked(key) || { known }.any(|it| !it.revoked)
    }

    /// The names of the people who have these keys, emergency keys aside.
    pub(crate) fn holders_of(&self, keys: &[String]) -> Vec<String> {
        let wanted = |id: &str| keys.iter().any(|key| key == id);
        let signers = self.signers(&self.people, OnFault::UseLastGood, wanted).unwrap_or_default();
        BTreeSet::from_iter(signers.into_iter().map(|it| it.person.name)).into_iter().collect()
    }

    /// Whether someone has a live key, other than for emergencies.
    pub fn is_trusted(&self, name: &str) -> bool {
        let signers = self.signers(&self.people, OnFault::Deny, |_| true).unwrap_or_default();
        signers.iter().any(|it| it.person.name == name && !it.revoked)
    }

    /// The name and the id of each key that `people.toml` marks as revoked.
    pub fn withdrawn(&self) -> Result<BTreeSet<(String, String)>> {
        let listed = self.people.read()?;
        Ok(listed
            .key
            .iter()
            .filter(|it| it.revoked)
            .map(|it| (it.name.clone(), it.public.id()))
            .collect())
    }

    /// Every key, revoked or not.
    pub fn keys(&self) -> Result<Vec<Signer>> {
        let all = |file| self.signers(file, OnFault::Deny, |_| true);
        Ok([all(&self.people)?, all(&self.emergency)?].concat())
    }

    fn verify<C: Claims>(
        &self,
        file: &KeyFile,
        jwt: &str,
        on_fault: OnFault,
    ) -> Result<Option<(Signer, C)>> {
        let id = keys::signer_id(jwt)?;
        let entries = self.signers(file, on_fault, |own| own == id)?;
        let revoked = entries.iter().any(|entry| entry.revoked);
        let Some(signer) = entries.into_iter().next() else { return Ok(None) };
        let claims = signer.public.verify(&self.deployment, jwt)?;
        Ok(Some((Signer { revoked, ..signer }, claims)))
    }

    /// Whoever holds the key, of either kind, that signed a JWT.
    pub fn signer<C: Claims>(&self, jwt: &str) -> Result<(Signer, C)> {
        let found = match self.verify(&self.people, jwt, OnFault::Deny) {
            Ok(Some(found)) => Some(found),
            other => {
                self.emergency_signer(jwt, OnFault::Deny)?.map_or(other, |found| Ok(Some(found)))?
            }
        };
        found
            .context("this key is in none of the deployment's trust files, and nobody has added it")
    }

    /// As `signer`, for a key that is live.
    pub fn person<C: Claims>(&self, jwt: &str) -> Result<(Person, C)> {
        let (signer, claims) = self.signer(jwt)?;
        ensure!(!signer.revoked, "{}'s key is revoked", signer.person.name);
        Ok((signer.person, claims))
    }

    pub fn emergency_signer<C: Claims>(
        &self,
        jwt: &str,
        on_fault: OnFault,
    ) -> Result<Option<(Signer, C)>> {
        self.verify(&self.emergency, jwt, on_fault)
    }

    /// The monitor's key with this id, and the scopes that it may freeze: none, if it is revoked.
    pub fn monitor(&self, id: &str) -> Option<(PublicKey, Vec<Scope>)> {
        let listed = self.monitor.read().ok()?;
        let entry = listed.key.iter().find(|it| it.public.id() == id)?;
        Some((entry.public.clone(), if entry.revoked { Vec::new() } else { entry.scopes.clone() }))
    }

    /// Whether it has expired is for the caller to judge: an expired one can still be renewed.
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

/// The trust folder's files, by name, for a CLI or a runner elsewhere.
pub fn public_files(home: &Home) -> Result<BTreeMap<String, String>> {
    let mut found = BTreeMap::new();
    for name in PUBLIC_FILES {
        found.extend(
            files::read_if_present(&home.trust().join(name))?.map(|it| (name.to_owned(), it)),
        );
    }
    Ok(found)
}
