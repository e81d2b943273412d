//! A throwaway deployment, and ways to approach it as anyone.

use std::{
    fs,
    io::Write,
    path::PathBuf,
    process::{Child, Command, Output, Stdio},
};

use redoubt_chassis::{
    certificate::Issuing, config::Config, files, home::Home, keys::SigningKey, net, tls, trust,
};
use redoubt_model::identity::Service;
use redoubt_store::{Database, SUPERUSER};
use tonic::transport::Channel;

pub const REDOUBT: &str = env!("CARGO_BIN_EXE_redoubt");

/// The index of the first record after those of a new deployment's trust files.
pub const FIRST: u64 = 3;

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
        files::replace(&deployment.home.config(), "dns = ['127.0.0.1:9']\nrestart = false")
            .unwrap();
        deployment.succeeds(&["up"]);
        deployment.id = trust::deployment_id(&deployment.home).unwrap();
        let begun = std::time::Instant::now();
        while deployment.rows(&["audit", "log"]).len() < FIRST as usize {
            assert!(begun.elapsed().as_secs() < 60, "the trust files are not recorded");
        }
        deployment
    }

    /// Gives this home an interlock's certificate, which `up` does not.
    pub fn certify_interlock(&self) {
        Issuing::load(&self.home)
            .unwrap()
            .refresh(&self.home, Service::Interlock, &Default::default())
            .unwrap();
    }

    /// A simulated one, enrolled from a home of its own, where `channel` looks for one.
    pub async fn start_interlock(&self) -> Device {
        let (folder, invitation) = (tempfile::tempdir().unwrap(), self.succeeds(&["pi", "invite"]));
        fs::write(folder.path().join("rig.toml"), redoubt_study::RIG).unwrap();
        let mut command = Command::new(REDOUBT);
        command.args([
            "pi",
            "serve",
            "--rig",
            "rig.toml",
            "--address",
            &self.address(Service::Interlock).to_string(),
        ]);
        let mut device = Device(
            command
                .current_dir(&folder)
                .env("REDOUBT_HOME", folder.path())
                .stdin(Stdio::piped())
                .spawn()
                .unwrap(),
            folder,
        );
        device.0.stdin.take().unwrap().write_all(invitation.as_bytes()).unwrap();
        for _ in 0..600 {
            if self.redoubt(&["pi", "status"]).status.success() {
                return device;
            }
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
        panic!("the interlock did not start in {:?}", device.1)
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
        net::channel(
            tls::client_config(&self.home, from).unwrap(),
            Default::default(),
            to,
            self.address(to),
        )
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

pub struct Device(Child, tempfile::TempDir);

impl Drop for Device {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}
