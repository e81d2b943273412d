//! Makes a new deployment's keys, and gives one person every role.

use std::fs;

use anyhow::{Result, ensure};
use redoubt_model::identity::Service;

use crate::{files, home::Home, keys::SigningKey, random_hex, tls};

/// The deployment's id is written last, so an interrupted start is simply made again.
pub fn ensure_provisioned(home: &Home, person: &str) -> Result<()> {
    let trust = home.trust();
    if trust.join("deployment").exists() {
        return Ok(());
    }
    ensure!(
        !home.postgres().exists() && fs::read_dir(home.state(Service::Freeze.name())).is_err(),
        "{} holds records but not trust/deployment; new keys would orphan them. Restore the trust \
         folder, or use another REDOUBT_HOME",
        home.path().display()
    );
    tls::issue_certificates(home)?;
    let new_key =
        |path| SigningKey::generate().and_then(|key| key.save(path).map(|()| key.public()));
    let (ledger, release) = (home.signing_key(Service::Ledger), home.signing_key(Service::Release));
    files::replace(&trust.join("ledger.pub"), format!("{}\n", new_key(&ledger)?))?;
    files::replace(&trust.join("release.pub"), format!("{}\n", new_key(&release)?))?;

    let name = toml::Value::from(person);
    let entry = |key| format!("[[key]]\nname = {name}\npublic = \"{key}\"\nscopes = [\"/\"]\n");
    let (user, emergency) = (home.user_key(), home.emergency_key());
    let roles = "roles = [\"operator\", \"approver\", \"auditor\", \"owner\"]\n";
    files::replace(&trust.join("people.toml"), entry(new_key(&user)?) + roles)?;
    files::replace(&trust.join("emergency.toml"), entry(new_key(&emergency)?))?;
    files::replace(&trust.join("deployment"), format!("{}\n", random_hex(8)))
}
