//! Makes a new deployment's keys: in one home for one person, or in a home for each service.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use redoubt_model::identity::Service;
use rustix::{fs::Access, io::Errno};

use crate::{
    certificate::{Issuing, NewKey, Revocations},
    files,
    home::Home,
    keys::{PublicKey, SigningKey},
    random_hex,
    trust::{self, FOUNDER, MONITOR},
};

/// The services that have a role in Postgres.
pub const STORING: [Service; 3] = [Service::Ledger, Service::Release, Service::Quota];
/// Those whose word is checked against a key in the trust folder.
const ISSUERS: [Service; 2] = [Service::Ledger, Service::Release];
pub const SUPERUSER: &str = "postgres";

fn new_key(path: &Path) -> Result<PublicKey> {
    SigningKey::generate().and_then(|key| key.save(path).map(|()| key.public()))
}

fn add_monitor(home: &Home) -> Result<()> {
    let key = new_key(&home.signing_key(Service::Monitor))?;
    files::replace(
        &home.trust().join(MONITOR),
        format!("[[key]]\nname = \"monitor\"\npublic = \"{key}\"\nscopes = [\"/\"]\n"),
    )
}

/// The deployment's id is written last, so an interrupted start is simply made again.
fn found(home: &Home, add_people: impl FnOnce() -> Result<()>) -> Result<()> {
    let trust = home.trust();
    if trust.join("deployment").exists() {
        return if trust.join(MONITOR).exists() { Ok(()) } else { add_monitor(home) };
    }
    ensure!(
        !home.postgres().exists() && fs::read_dir(home.state(Service::Freeze.name())).is_err(),
        "{} holds records but not trust/deployment; new keys would orphan them. Restore the trust \
         folder, or use another REDOUBT_HOME",
        home.path().display()
    );
    Issuing::create(home)?;
    for service in Service::ALL {
        let _ = fs::remove_dir_all(home.keys().join(service.name()));
    }
    for service in ISSUERS {
        let public = new_key(&home.signing_key(service))?;
        files::replace(&trust.join(format!("{service}.pub")), format!("{public}\n"))?;
    }
    add_people()?;
    add_monitor(home)?;
    files::replace(&trust.join("deployment"), format!("{}\n", random_hex(8)))
}

/// One home for everything, whose person has every role. Certificates that are due are renewed.
pub fn ensure_provisioned(home: &Home, person: &str) -> Result<()> {
    found(home, || {
        let (name, trust) = (toml::Value::from(person), home.trust());
        let entry = |key| format!("[[key]]\nname = {name}\npublic = \"{key}\"\nscopes = [\"/\"]\n");
        let roles = "roles = [\"operator\", \"approver\", \"auditor\", \"owner\"]\n";
        files::replace(&trust.join("people.toml"), entry(new_key(&home.user_key())?) + roles)?;
        files::replace(&trust.join("emergency.toml"), entry(new_key(&home.emergency_key())?))
    })?;
    let (issuing, revoked) = (Issuing::load(home)?, Revocations::under(std::slice::from_ref(home)));
    Service::ALL.into_iter().try_for_each(|service| issuing.refresh(home, service, &revoked))
}

/// A folder with a home for each replica of each service, as `freeze` or `freeze-2`. `setup` holds
/// the originals of the keys, and `postgres` the roles' passwords and a certificate for a host of that name.
pub struct Homes(pub PathBuf);

impl Homes {
    pub fn originals(&self) -> Result<Home> {
        Home::at(&self.0.join("setup"))
    }

    /// It can enrol the first person, once, and do nothing else.
    pub fn founder_key(&self) -> Result<PathBuf> {
        Ok(self.originals()?.keys().join("founder.key"))
    }

    pub fn password(&self, role: &str) -> PathBuf {
        self.0.join(SUPERUSER).join(role)
    }

    pub fn each(&self) -> Result<Vec<(Service, Home)>> {
        let listed =
            fs::read_dir(&self.0).with_context(|| format!("cannot read {}", self.0.display()))?;
        let mut homes = Vec::new();
        for folder in listed.map(|entry| entry.map(|entry| entry.path())) {
            let folder = folder?;
            let name = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
            // The image has a mount point for each replica, whether or not it is in use.
            let unused = rustix::fs::access(&folder, Access::WRITE_OK) == Err(Errno::ROFS);
            if let Some(service) =
                name.split('-').next().and_then(|name| name.parse().ok()).filter(|_| !unused)
            {
                homes.push((service, Home::at(&folder)?));
            }
        }
        Ok(homes)
    }

    /// Makes whatever is missing, and gives each home the trust files and its own keys alone.
    pub fn provision(&self) -> Result<()> {
        let originals = self.originals()?;
        let id = trust::deployment_id(&originals).ok();
        for (_, home) in self.each()? {
            ensure!(
                trust::deployment_id(&home).ok().is_none_or(|own| Some(own) == id),
                "{} belongs to a deployment whose keys are not in {}; new keys would orphan its \
                 records. Restore that folder from a backup",
                home.path().display(),
                originals.path().display()
            );
        }
        found(&originals, || {
            let (trust, founder) = (originals.trust(), new_key(&self.founder_key()?)?);
            files::replace(&trust.join(FOUNDER), format!("{founder}\n"))?;
            files::replace(&trust.join("people.toml"), "")?;
            files::replace(&trust.join("emergency.toml"), "")
        })?;
        for role in STORING.map(Service::name).into_iter().chain([SUPERUSER]) {
            let path = self.password(role);
            if !path.exists() {
                files::replace(&path, random_hex(24))?;
            }
            // Postgres runs as another user. The folder's own mode, or its volume, keeps others out.
            fs::set_permissions(&path, Permissions::from_mode(0o644))?;
        }
        for service in Service::ALL {
            files::make_private_dir(&self.0.join(service.name()))?;
        }
        let issuing = Issuing::load(&originals)?;
        let server = self.0.join(SUPERUSER).join("server.pem");
        if !server.exists() {
            let key = NewKey::generate()?;
            files::replace(
                &server,
                key.with(&issuing.issue_for_host(SUPERUSER, &key.public(), None)?),
            )?;
        }
        fs::set_permissions(&server, Permissions::from_mode(0o644))?;
        let revoked = Revocations::under(&Vec::from_iter(self.each()?.into_iter().map(|it| it.1)));
        self.each()?.iter().try_for_each(|(service, home)| {
            self.furnish(*service, home)?;
            issuing.refresh(home, *service, &revoked)
        })
    }

    fn furnish(&self, service: Service, home: &Home) -> Result<()> {
        let originals = self.originals()?;
        let mut copies = Vec::new();
        for name in trust::PUBLIC_FILES {
            copies.push((originals.trust().join(name), home.trust().join(name)));
        }
        if ISSUERS.contains(&service) || service == Service::Monitor {
            copies.push((originals.signing_key(service), home.signing_key(service)));
        }
        if STORING.contains(&service) {
            copies.push((self.password(service.name()), home.database_password(service)));
        }
        if service == Service::Release {
            copies.push((Issuing::key_path(&originals), Issuing::key_path(home)));
        }
        for (from, to) in copies {
            // An unchanged file is left alone, so that a full disk under one service stops no other.
            let text = files::read(&from)?;
            if files::read_if_present(&to)?.as_ref() != Some(&text) {
                files::replace(&to, text)?;
            }
        }
        Ok(())
    }

    /// After root has written in them, gives each home back to its owner.
    pub fn hand_over(&self) -> Result<()> {
        if !rustix::process::geteuid().is_root() {
            return Ok(());
        }
        for (_, home) in self.each()? {
            let owner = fs::metadata(home.path())?;
            for entry in walkdir::WalkDir::new(home.path()).into_iter().flatten() {
                let file = entry.metadata()?;
                if file.uid() == 0 && (file.is_dir() || file.is_file() && file.nlink() == 1) {
                    std::os::unix::fs::lchown(entry.path(), Some(owner.uid()), Some(owner.gid()))?;
                }
            }
        }
        Ok(())
    }
}
