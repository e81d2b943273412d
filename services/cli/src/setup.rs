//! The two jobs that come before the services, where each has a home of its own.

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use redoubt_chassis::{
    config::Config,
    files,
    home::Home,
    provision::{Homes, STORING, SUPERUSER},
    trust,
};
use redoubt_store::Database;
use serde_json::json;

use crate::{backup, invitation::Invitation, print::Printer};

/// Postgres may still be making its first database.
const POSTGRES_PATIENCE: Duration = Duration::from_secs(120);

pub fn setup(folder: PathBuf, invite: bool, out: Printer) -> Result<()> {
    let homes = Homes(folder);
    let originals = homes.originals()?;
    let config = Config::load(&originals)?;
    if invite {
        let founder = Some(files::read(&homes.founder_key()?)?);
        let mut invitation = Invitation::to(&originals, &config)?;
        invitation.founder = founder;
        return invitation.print(out);
    }
    files::make_private_dir(&homes.0)?;
    homes.provision()?;
    backup::ensure_key(&originals)?;
    homes.hand_over()?;
    let id = trust::deployment_id(&originals)?;
    Ok(out.result(json!({ "deployment": id }), || format!("Deployment {id} has its keys."))?)
}

pub fn database_of(url: &str, home: &Home) -> Result<Database> {
    Database::trusting(url, home, &Config::load(home)?)
}

/// As the superuser, with its password from `homes` unless the URL has one.
pub fn database(url: &str, homes: &Homes) -> Result<Database> {
    database_of(url, &homes.originals()?)?.or_password(url, &homes.password(SUPERUSER))
}

pub async fn migrate(url: &str, homes: Option<PathBuf>) -> Result<()> {
    let Some(homes) = homes.map(Homes) else {
        return database_of(url, &Home::from_env()?)?.migrate().await;
    };
    let database = database(url, &homes)?;
    database.wait(POSTGRES_PATIENCE).await?;
    database.migrate().await?;
    backup::load_waiting(&backup::Root::Homes(Homes(homes.0.clone())), &database).await?;
    for service in STORING {
        let password = files::read(&homes.password(service.name()))?;
        database.set_password(&format!("redoubt_{service}"), &password).await?;
    }
    Ok(())
}
