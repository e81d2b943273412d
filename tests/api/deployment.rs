//! A throwaway deployment, and ways to approach it as anyone.

use std::{
    fs,
    io::Write,
    path::PathBuf,
    process::{Command, Output},
};

use redoubt_chassis::{config::Config, files, home::Home, keys::SigningKey, net, tls, trust};
use redoubt_model::identity::Service;
use redoubt_store::{Database, SUPERUSER};
use tonic::transport::Channel;

pub const REDOUBT: &str = env!("CARGO_BIN_EXE_redoubt");

pub fn repository() -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../..")
}

pub struct Deployment {
    pub home: Home,
    pub id: String,
    _folder: tempfile::TempDir,
}

impl Deployment {
    pub fn up() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut deployment =
            Self { home: Home::at(folder.path()).unwrap(), id: String::new(), _folder: folder };
        // No test here resolves a name, and if one did it would ask only loopback.
        files::replace(&deployment.home.config(), "dns = ['127.0.0.1:9']").unwrap();
        deployment.succeeds(&["up"]);
        deployment.id = trust::deployment_id(&deployment.home).unwrap();
        deployment
    }

    fn redoubt(&self, words: &[&str]) -> Output {
        Command::new(REDOUBT)
            .args(words)
            .env("REDOUBT_HOME", self.home.path())
            .env_remove("REDOUBT_KEY")
            .output()
            .unwrap()
    }

    pub fn succeeds(&self, words: &[&str]) -> String {
        let ran = self.redoubt(words);
        assert!(ran.status.success(), "{words:?}: {ran:?}");
        String::from_utf8(ran.stdout).unwrap()
    }

    pub fn rows(&self, words: &[&str]) -> Vec<serde_json::Value> {
        self.succeeds(&[&["--json"], words].concat())
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// With the certificate of the service `from`, or with none.
    pub fn channel(&self, from: Option<Service>, to: Service) -> Channel {
        net::channel(tls::client_config(&self.home, from).unwrap(), to, self.address(to))
    }

    pub fn address(&self, service: Service) -> net::Address {
        Config::default().address(&self.home, service).unwrap()
    }

    /// A new key with one role over everything.
    pub fn trust(&self, role: &str) -> SigningKey {
        let key = SigningKey::generate().unwrap();
        let (file, roles) = if role == "emergency" {
            ("emergency.toml", String::new())
        } else {
            ("people.toml", format!("roles = ['{role}']"))
        };
        let mut file = fs::File::options().append(true).open(self.home.trust().join(file)).unwrap();
        writeln!(
            file,
            "[[key]]\nname = '{role}'\npublic = '{}'\nscopes = ['/']\n{roles}",
            key.public()
        )
        .unwrap();
        key
    }

    pub fn database(&self) -> Database {
        Database::private(&self.home, SUPERUSER).unwrap()
    }

    pub fn url(&self, database: &str) -> String {
        format!(
            "postgres:///{database}?user={SUPERUSER}&port=5432&host={}",
            self.home.postgres().display()
        )
    }

    /// One of the programs of the Postgres that is running.
    pub fn postgres_program(&self, name: &str) -> Command {
        let pid = files::read(&self.home.postgres().join("postmaster.pid")).unwrap();
        let server = fs::read_link(format!("/proc/{}/exe", pid.lines().next().unwrap())).unwrap();
        Command::new(server.with_file_name(name))
    }
}

impl Drop for Deployment {
    fn drop(&mut self) {
        self.redoubt(&["down"]);
    }
}
