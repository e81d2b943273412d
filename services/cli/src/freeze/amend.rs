//! Sends an order other than a freeze. Those go through `freeze` alone.

use anyhow::Result;
use redoubt_chassis::within;
use redoubt_model::{
    freeze::{Action, Terms},
    identity::Service,
};
use redoubt_proto::{AmendResponse, SignedOrder, StandingFreeze, freeze_client::FreezeClient};
use tonic::Code;

use crate::client::{Client, PATIENT};

/// The exit code of a command that another person must give too.
pub const AWAITS_SECOND_KEY: u8 = 3;

pub enum Amended {
    Done {
        /// For a thaw, the freezes that still stand over or within its scope.
        still_standing: Vec<StandingFreeze>,
        /// For any other order, what the enforcers said.
        answers: AmendResponse,
    },
    Waiting(String),
}

/// To the first replica that is ready, so that two people's signatures meet at the same one.
pub async fn amend(client: &Client, terms: &Terms) -> Result<Amended> {
    let order = SignedOrder { jwt: client.key.sign(&client.deployment, terms)?, receipt: None };
    let mut freeze = FreezeClient::new(client.reach(Service::Freeze).await);
    let answer = match terms.action {
        Action::Thaw { .. } => within(PATIENT, freeze.thaw(order))
            .await
            .map(|it| (it.still_standing, AmendResponse::default())),
        _ => within(PATIENT, freeze.amend(order)).await.map(|it| (Vec::new(), it)),
    };
    match answer {
        Err(status) if status.code() == Code::FailedPrecondition => {
            Ok(Amended::Waiting(status.message().into()))
        }
        answer => {
            Ok(answer.map(|(still_standing, answers)| Amended::Done { still_standing, answers })?)
        }
    }
}
