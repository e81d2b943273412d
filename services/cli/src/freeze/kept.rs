//! What the CLI keeps so that it can stop things without `freeze`: the roster, and each order until
//! `freeze` has stored it.

use std::fs::{self, File, TryLockError};

use anyhow::{Context, Result, ensure};
use redoubt_chassis::{files, roster::Enrolment};
use redoubt_model::identity::Service;
use redoubt_proto::SignedOrder;
use tokio::task::JoinHandle;

use super::send::submit;
use crate::{client::Client, print};

const ORDERS: &str = "orders";
const ROSTER: &str = "roster.json";

/// In the background, so that the disk does not delay the sending. While the file that it gives is
/// open, other commands can tell that an order is on its way.
pub fn keep(client: &Client, id: &str, order: &SignedOrder) -> JoinHandle<Result<File>> {
    let (folder, id, jwt) = (client.state(ORDERS), id.to_owned(), order.jwt.clone());
    tokio::task::spawn_blocking(move || {
        files::make_private_dir(&folder)?;
        let sending = File::open(&folder)?;
        let _ = sending.try_lock_shared();
        files::replace(&folder.join(id), jwt).map(|()| sending)
    })
}

fn is_being_sent(client: &Client) -> bool {
    File::open(client.state(ORDERS))
        .is_ok_and(|it| matches!(it.try_lock(), Err(TryLockError::WouldBlock)))
}

pub fn forget(client: &Client, id: &str) {
    let _ = fs::remove_file(client.state(ORDERS).join(id));
}

pub fn kept_ids(client: &Client) -> Vec<String> {
    let names = fs::read_dir(client.state(ORDERS))
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|file| file.file_name().into_string().ok());
    names.filter(|name| name.starts_with("order-")).collect()
}

pub async fn resend_kept(client: &Client) -> Result<()> {
    for id in kept_ids(client) {
        let was_left = !is_being_sent(client);
        let Some(jwt) = files::read_if_present(&client.state(ORDERS).join(&id))? else { continue };
        match submit(client, SignedOrder { jwt, receipt: None }).await {
            Err(status) if status.code() == tonic::Code::PermissionDenied => {
                print::note(&format!("the kept freeze {id} was refused: {}", status.message()));
            }
            answer => {
                let unstored = || {
                    format!("the freeze {id} has yet to be stored, and nothing goes ahead of it")
                };
                let answer = answer.with_context(unstored)?;
                ensure!(answer.stored_ms.is_some(), "{}: {}", unstored(), answer.store_error);
                if was_left {
                    print::note(&format!("the kept freeze {id} is now stored"));
                }
            }
        }
        forget(client, &id);
    }
    Ok(())
}

pub fn remember_roster(client: &Client, listed: &[redoubt_proto::Enrolment]) {
    let listed = Enrolment::read_all(listed);
    if !listed.is_empty()
        && listed != roster(client)
        && let Err(error) = serde_json::to_vec(&listed)
            .map_err(Into::into)
            .and_then(|json| files::replace(&client.state(ROSTER), json))
    {
        print::note(&format!("{error:#}"));
    }
}

/// The cached roster, or failing that, the enforcers that this home's settings name.
pub fn roster(client: &Client) -> Vec<Enrolment> {
    let cached =
        fs::read(client.state(ROSTER)).ok().and_then(|json| serde_json::from_slice(&json).ok());
    cached.unwrap_or_else(|| {
        let named = |service: Service| {
            let addresses = client.addresses(service).into_iter();
            addresses.map(move |at| Enrolment {
                id: service.to_string(),
                service,
                address: at.to_string(),
                public: None,
                door: None,
                joined: false,
                scope: None,
            })
        };
        Service::ENFORCERS.into_iter().flat_map(named).collect()
    })
}
