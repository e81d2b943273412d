//! Whether a person's key is still good. Only a service that has its lease knows of every revocation.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use http_body_util::{BodyStream, StreamBody};
use hyper::body::Frame;
use redoubt_model::{identity::Role, scope::Scope};
use tokio::time::{sleep, timeout};
use tonic::{Status, body::Body};

use crate::{Node, access::Caller, keys, signed_request::READING};

/// How long a request, or the start of a run, waits for a lease.
pub const LEASE_PATIENCE: Duration = Duration::from_secs(3);
const LOOK_INTERVAL: Duration = Duration::from_millis(20);

/// The first four take effect only under a lease, which `release` or the gate checks.
/// The rest serve to stop something, and to see that it has.
const WITHOUT_LEASE: [&str; 9] = [
    "Release/IssueToken",
    "Runner/Apply",
    "Runner/Launch",
    "Runner/Resume",
    "Interlock/State",
    "Runner/Control",
    "Runner/List",
    "Runner/Stop",
    "Runner/Wait",
];
/// With the calls that read, what an owner of everything needs while `freeze` is stopped.
const MENDING: [&str; 2] = ["Releases/Change", "Runner/Undo"];
/// Their answers can go on long after they were asked for.
const LASTING: [&str; 3] = ["Ledger/Export", "Ledger/Query", "Runner/Logs"];

async fn until_known(node: &Node, Caller { person, rpc, .. }: &Caller) {
    let is_mending = READING.contains(&&**rpc) || MENDING.contains(&&**rpc);
    if WITHOUT_LEASE.contains(&&**rpc) || is_mending && person.may(Role::Owner, &Scope::ALL).is_ok()
    {
        return;
    }
    while node.is_leased.get().is_some_and(|is_leased| !is_leased()) {
        sleep(LOOK_INTERVAL).await;
    }
}

pub(crate) fn require_key(node: &Node, Caller { person, jwt, .. }: &Caller) -> Result<(), Status> {
    if keys::signer_id(jwt).is_ok_and(|key| node.trust.believes(&key)) {
        return Ok(());
    }
    let name = &person.name;
    Err(Status::unauthenticated(match node.trust.is_trusted(name) {
        true => format!("{name}'s key has been replaced; give the command again, with the new one"),
        false => format!("{name}'s key is revoked"),
    }))
}

pub(crate) async fn require_lease(node: &Node, caller: &Caller) -> Result<(), Status> {
    timeout(LEASE_PATIENCE, until_known(node, caller)).await.map_err(|_| {
        Status::unavailable(format!(
            "{} cannot reach freeze, so it cannot tell whose keys are revoked; see `redoubt status`",
            node.service
        ))
    })
}

/// An answer that lasts is held while there is no lease, and ends with the key that asked for it.
pub(crate) fn guard(node: Arc<Node>, caller: Caller, answer: Body) -> Body {
    if !LASTING.contains(&&*caller.rpc) {
        return answer;
    }
    let next = async |state: Option<(Arc<Node>, Caller, BodyStream<Body>)>| {
        let (node, caller, mut frames) = state?;
        let frame = frames.next().await?;
        until_known(&node, &caller).await;
        let Err(status) = require_key(&node, &caller) else {
            return Some((frame, Some((node, caller, frames))));
        };
        let mut trailers = http::HeaderMap::new();
        Some((status.add_header(&mut trailers).map(|()| Frame::trailers(trailers)), None))
    };
    Body::new(StreamBody::new(stream::unfold(Some((node, caller, BodyStream::new(answer))), next)))
}
