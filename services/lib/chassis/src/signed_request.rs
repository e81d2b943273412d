//! A person's word that they ask for one call, with one message, about now.

use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::{Bytes, BytesMut};
use futures::{StreamExt, future::ready, stream};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::Frame;
use jsonwebtoken::get_current_timestamp;
use redoubt_model::{digest, identity::Person};
use redoubt_proto::LARGE_MESSAGE_BYTES;
use serde::{Deserialize, Serialize};
use tonic::{Request, Status, body::Body};

use crate::{
    keys::{CLOCK_LEEWAY_SECONDS, Claims, SigningKey},
    random_hex,
    trust::Trust,
};

const LIFE_SECONDS: u64 = 60;
/// A JWT that claims a longer life than this is refused, whoever signed it.
const LONGEST_LIFE_SECONDS: u64 = 300;
const MESSAGE_LIMIT: Duration = Duration::from_secs(120);
/// A gRPC message starts with a byte for compression, and four for its length.
const PREFIX_BYTES: usize = 5;

/// These change nothing, so one JWT may serve for many calls if its signer leaves out `jti` and `body`.
pub(crate) const READING: [&str; 19] = [
    "Approvals/List",
    "Freeze/People",
    "Freeze/State",
    "Interlock/State",
    "Ledger/Export",
    "Ledger/Query",
    "Monitor/Alerts",
    "Monitor/State",
    "Pins/Changes",
    "Quota/Books",
    "Releases/Aliases",
    "Releases/Autonomy",
    "Releases/Inspect",
    "Runner/Diff",
    "Runner/List",
    "Runner/ListKept",
    "Runner/Logs",
    "Runner/Wait",
    "Secrets/List",
];

#[derive(Serialize, Deserialize)]
pub struct SignedRequest {
    /// As `Runner/Launch`.
    rpc: String,
    exp: u64,
    jti: Option<String>,
    /// The digest of the first message, as it is sent.
    body: Option<String>,
    /// The id of the one runner or interlock that may take it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<String>,
}

impl Claims for SignedRequest {
    const TYPE: &'static str = "redoubt-request+jwt";
}

/// A request in the name of `key`'s holder. For a stream, sign its first message and then `map` that.
pub fn sign<T: prost::Message>(
    key: &SigningKey,
    deployment: &str,
    (rpc, to): (&str, Option<&str>),
    message: T,
) -> Result<Request<T>> {
    let claims = SignedRequest {
        rpc: rpc.into(),
        exp: get_current_timestamp() + LIFE_SECONDS,
        jti: Some(random_hex(16)),
        body: Some(digest(message.encode_to_vec())),
        to: to.map(Into::into),
    };
    let (jwt, mut request) = (key.sign(deployment, &claims)?, Request::new(message));
    request.metadata_mut().insert("authorization", format!("Bearer {jwt}").parse()?);
    Ok(request)
}

impl SignedRequest {
    /// Who signed this JWT to ask for `rpc`, and the rest of what it says.
    pub fn verify(trust: &Trust, jwt: &str, rpc: &str) -> Result<(Person, Self)> {
        let (person, request) = trust.person::<Self>(jwt)?;
        ensure!(request.rpc == rpc, "this request was signed for another call");
        let latest = get_current_timestamp() + LONGEST_LIFE_SECONDS;
        ensure!(request.exp <= latest, "this request expires too far ahead; check the clock");
        ensure!(
            READING.contains(&rpc) || request.jti.is_some() && request.body.is_some(),
            "a request for {rpc} needs the claims `jti` and `body`; upgrade the client"
        );
        Ok((person, request))
    }

    /// Whether it is for this message, at the service with the id `receiver`.
    pub fn check(&self, receiver: &str, message: &[u8]) -> Result<()> {
        if let Some(to) = self.to.as_ref().filter(|to| *to != receiver) {
            anyhow::bail!("this request was signed for {to}, and has reached {receiver}");
        }
        let is_for_it = self.body.as_ref().is_none_or(|body| *body == digest(message));
        ensure!(is_for_it, "this request was signed for another message");
        Ok(())
    }

    /// Tells it from every other. One that only reads may have none.
    pub fn id(&self, signer: &str) -> Option<String> {
        self.jti.as_ref().map(|nonce| digest(serde_json::json!([signer, nonce]).to_string()))
    }

    /// The last second at which it is taken.
    pub(crate) fn last_second(&self) -> u64 {
        self.exp + CLOCK_LEEWAY_SECONDS
    }
}

/// Leaves the body to be read again from its start.
pub(crate) async fn first_message(body: &mut Body) -> Result<Bytes, Status> {
    let mut read = BytesMut::new();
    let length = async {
        loop {
            if let Some(&[_, a, b, c, d]) = read.first_chunk::<PREFIX_BYTES>() {
                let length = u32::from_be_bytes([a, b, c, d]) as usize;
                if length > LARGE_MESSAGE_BYTES {
                    return Err(Status::out_of_range("a message has at most 64 MiB"));
                }
                if read.len() >= PREFIX_BYTES + length {
                    return Ok(length);
                }
            }
            let frame = body.frame().await.and_then(|it| it.ok()?.into_data().ok());
            read.extend_from_slice(&frame.ok_or(Status::invalid_argument("send a message"))?);
        }
    };
    let late = |_| Status::deadline_exceeded("the message did not arrive");
    let length = tokio::time::timeout(MESSAGE_LIMIT, length).await.map_err(late)??;
    let read = read.freeze();
    let again = stream::once(ready(Ok(Frame::data(read.clone()))));
    *body = Body::new(StreamBody::new(again.chain(BodyStream::new(std::mem::take(body)))));
    Ok(read.slice(PREFIX_BYTES..PREFIX_BYTES + length))
}
