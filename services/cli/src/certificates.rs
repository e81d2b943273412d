//! `redoubt certificates revoke`, for a service whose key may have been stolen.

use anyhow::{Result, bail};
use redoubt_chassis::{home::Home, orders, provision::ensure_provisioned};
use redoubt_model::{freeze::Action, scope::Scope};
use serde_json::json;

use crate::{
    args::CertificatesCommand,
    client::{Client, own_key, user_name},
    freeze::{Amended, amend},
    print::Printer,
};

pub async fn dispatch(command: CertificatesCommand, out: Printer) -> Result<()> {
    let (CertificatesCommand::Revoke { service, order }, home) = (command, Home::from_env()?);
    let client = Client::for_stopping(home.clone(), order.key.unwrap_or_else(|| own_key(&home)))?;
    let terms = orders::terms(Action::RevokeCertificates { service }, Scope::ALL, &order.reason);
    let id = match amend(&client, &terms).await? {
        Amended::Done { answers, .. } => answers.id,
        Amended::Waiting(notice) => bail!(notice),
    };
    // So that this CLI remembers the revocation.
    let _ = client.freeze_state().await;
    let next = if home.is_remote() {
        "It works again once `setup` has given it a new one: run `docker compose up -d`, or restart redoubt-setup"
    } else {
        ensure_provisioned(&home, &user_name())?;
        "It has a new one, and starts again with that"
    };
    Ok(out.result(json!({ "id": id, "revoked": service }), || {
        format!("Every certificate that {service} had so far is revoked. {next}.")
    })?)
}
