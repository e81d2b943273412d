//! The folder that a backup is of, and which of its files belong in one.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use redoubt_chassis::{
    config::Config,
    files,
    home::Home,
    provision::{Homes, SUPERUSER},
    trust,
};
use redoubt_model::identity::Service;
use walkdir::WalkDir;

/// Of a home's `state`, what cannot be made again. Checkpoints are left out: an old one would make
/// an old database look whole.
const STATE: [&str; 7] = [
    "instance",
    "orders.journal",
    "roster.journal",
    "unrecorded.journal",
    "lease_ms",
    "thaw_keys",
    "door_port",
];

/// The folders of a runner's that hold people's work, and how far in each piece of it lies.
const KEPT: [(&str, usize); 3] = [("homes", 2), ("reviews", 1), ("workspaces", 1)];

pub enum Root {
    Home(Home),
    Homes(Homes),
}

impl Root {
    pub fn path(&self) -> &Path {
        match self {
            Self::Home(home) => home.path(),
            Self::Homes(homes) => &homes.0,
        }
    }

    /// The home that has the originals of the keys.
    pub fn main(&self) -> Result<Home> {
        match self {
            Self::Home(home) => Ok(home.clone()),
            Self::Homes(homes) => homes.originals(),
        }
    }

    /// The private Postgres of a home whose services use another has nothing in it.
    pub fn require_its_database(&self, is_named: bool) -> Result<()> {
        let Self::Home(home) = self else { return Ok(()) };
        ensure!(
            is_named || Config::load(home)?.database.is_empty(),
            "this deployment's records are in another Postgres. Name it with --database URL, as for `redoubt migrate`"
        );
        Ok(())
    }

    pub fn deployment(&self) -> Result<String> {
        trust::deployment_id(&self.main()?)
    }

    /// For backups on their way in or out, and for the databases that they replaced.
    pub fn scratch(&self) -> Result<PathBuf> {
        let folder = self.main()?.path().join("backups");
        files::make_private_dir(&folder).map(|()| folder)
    }

    pub fn homes(&self) -> Result<Vec<(Service, Home)>> {
        match self {
            Self::Home(home) => Ok(Service::ALL.map(|service| (service, home.clone())).to_vec()),
            Self::Homes(homes) => homes.each(),
        }
    }

    /// The state folder of each replica of a service.
    pub fn states(&self, service: Service) -> Result<Vec<PathBuf>> {
        let own = self.homes()?.into_iter().filter(|(own, _)| *own == service);
        Ok(own.map(|(_, home)| home.state(service.name())).collect())
    }

    pub fn require_stopped(&self, services: &[Service]) -> Result<()> {
        for (service, home) in self.homes()?.iter().filter(|(own, _)| services.contains(own)) {
            ensure!(
                crate::local::pid(home, *service).is_none(),
                "{service} is running. Stop the deployment first: `redoubt down`, or `docker compose down`"
            );
        }
        Ok(())
    }

    fn relative(&self, path: &Path) -> Result<PathBuf> {
        let root = self.path().canonicalize()?;
        Ok(path.strip_prefix(root).or_else(|_| path.strip_prefix(self.path()))?.into())
    }

    /// Each kept home, private copy and run's files for undo. Relative to `path`.
    pub fn trees(&self) -> Result<Vec<PathBuf>> {
        let mut found = Vec::new();
        for state in self.states(Service::Runner)? {
            for (name, depth) in KEPT.iter().filter(|it| state.join(it.0).exists()) {
                for entry in WalkDir::new(state.join(name)).min_depth(*depth).max_depth(*depth) {
                    found.push(self.relative(entry?.path())?);
                }
            }
        }
        Ok(found)
    }

    /// Relative to `path`.
    pub fn files(&self) -> Result<Vec<PathBuf>> {
        let (mut homes, mut starts) = (vec![self.main()?], Vec::new());
        if let Self::Homes(all) = self {
            homes.extend(all.each()?.into_iter().map(|(_, home)| home));
            starts.push(all.0.join(SUPERUSER));
        }
        for home in homes {
            starts.extend([home.config(), home.trust(), home.keys()]);
            for service in Service::ALL {
                starts.extend(STATE.map(|name| home.state(service.name()).join(name)));
            }
        }
        let mut found = Vec::new();
        for entry in starts
            .iter()
            .filter(|start| start.exists())
            .flat_map(|it| WalkDir::new(it).follow_links(true))
        {
            let entry = entry?;
            if entry.file_type().is_file()
                && entry.path() != super::key::private_path(&self.main()?)
            {
                found.push(self.relative(entry.path())?);
            }
        }
        Ok(found)
    }
}
