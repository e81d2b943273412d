//! Where a deployment keeps things under `REDOUBT_HOME`.

use std::{env, path::Path, path::PathBuf};

use anyhow::{Context, Result};
use redoubt_model::identity::Service;

#[derive(Clone, Debug)]
pub struct Home(PathBuf);

impl Home {
    pub fn at(path: &Path) -> Result<Self> {
        Ok(Self(path.canonicalize().or_else(|_| std::path::absolute(path))?))
    }

    pub fn from_env() -> Result<Self> {
        let named = env::var_os("REDOUBT_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
        Self::at(&named.or_else(Self::default_path).context("set REDOUBT_HOME, or HOME")?)
    }

    /// `redoubt` in the XDG state folder.
    pub fn default_path() -> Option<PathBuf> {
        let state =
            env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        Some(state.or_else(|| Some(env::home_dir()?.join(".local/state")))?.join("redoubt"))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn config(&self) -> PathBuf {
        self.0.join("config.toml")
    }

    /// Present in a home that only enrols a CLI with a deployment elsewhere. It is a file of its
    /// own, so that no slip in the settings can make such a home look local.
    pub fn remote_mark(&self) -> PathBuf {
        self.0.join("remote")
    }

    pub fn is_remote(&self) -> bool {
        self.remote_mark().exists()
    }

    /// Public keys and roles, which every service reads.
    pub fn trust(&self) -> PathBuf {
        self.0.join("trust")
    }

    /// Private keys, in a folder for each holder.
    pub fn keys(&self) -> PathBuf {
        self.0.join("keys")
    }

    pub fn user_key(&self) -> PathBuf {
        self.keys().join("user/user.key")
    }

    pub fn emergency_key(&self) -> PathBuf {
        self.keys().join("user/emergency.key")
    }

    pub fn signing_key(&self, service: Service) -> PathBuf {
        self.keys().join(service.name()).join("signing.key")
    }

    pub fn database_password(&self, service: Service) -> PathBuf {
        self.keys().join(service.name()).join("database.password")
    }

    /// What a service, or the CLI, must not lose in a restart.
    pub fn state(&self, owner: &str) -> PathBuf {
        self.0.join("state").join(owner)
    }

    /// Sockets, and the locks that show who is running.
    pub fn run(&self) -> PathBuf {
        self.0.join("run")
    }

    pub fn pid_file(&self, service: Service) -> PathBuf {
        self.run().join(format!("{service}.pid"))
    }

    pub fn log(&self, name: &str) -> PathBuf {
        self.0.join("logs").join(format!("{name}.log"))
    }

    /// The private Postgres's data, and its socket.
    pub fn postgres(&self) -> PathBuf {
        self.0.join("postgres")
    }
}
