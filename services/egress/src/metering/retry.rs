//! A provider may turn a call down for a key that the door added. The call is then sent again, as
//! a new crossing, in words that the provider takes.

use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use redoubt_model::meter::Dialect;

use super::{Metered, body, hold::Asker, memory::Topic};
use crate::answers::{Body, Unmade, whole};

/// One for each key that the door adds.
const MAX_RETRIES: usize = 3;
const MAX_ERROR_BYTES: usize = 64 << 10;
const ERROR_LIMIT: Duration = Duration::from_secs(10);

/// A call as it came, kept until the provider has taken it.
pub struct Again {
    asker: Asker,
    body: Bytes,
    model: String,
    dialect: Dialect,
    added: Vec<&'static str>,
}

/// The start of a body, which is left whole.
async fn peek(body: &mut Body) -> Vec<u8> {
    let (mut start, mut frames) = (Vec::new(), Vec::new());
    let read = async {
        while start.len() < MAX_ERROR_BYTES
            && frames.last().is_none_or(Result::is_ok)
            && let Some(frame) = body.frame().await
        {
            start.extend(frame.iter().filter_map(|it| it.data_ref()).flatten());
            frames.push(frame);
        }
        start.len() < MAX_ERROR_BYTES
    };
    let has_ended = tokio::time::timeout(ERROR_LIMIT, read).await.unwrap_or(false);
    let rest = BodyStream::new(if has_ended { whole("") } else { std::mem::take(body) });
    *body = BodyExt::boxed(StreamBody::new(stream::iter(frames).chain(rest)));
    start
}

impl Again {
    /// `None` if the door adds nothing that a provider could object to.
    pub(super) fn of(asker: Asker, metered: &Metered, body: &Bytes) -> Option<Self> {
        let (call, dialect) = (&metered.bound.call, metered.dialect);
        let added =
            Some(dialect.adds(call, metered.held.map(|it| it.0))).filter(|it| !it.is_empty())?;
        Some(Self { asker, body: body.clone(), model: call.model.clone(), dialect, added })
    }

    /// The answer to give the client, where `response` is the provider's first.
    pub async fn settle(mut self, mut response: Response<Body>) -> Result<Response<Body>, Unmade> {
        for _ in 0..MAX_RETRIES {
            let status = response.status();
            if ![StatusCode::BAD_REQUEST, StatusCode::UNPROCESSABLE_ENTITY].contains(&status) {
                break;
            }
            let error = peek(response.body_mut()).await;
            let Some(dialect) = self.dialect.after(&self.added, status.as_u16(), &error) else {
                break;
            };
            let key = Topic::of(&self.asker).key(&self.model);
            let Asker { proxy, site, head } = self.asker;
            let mut request = Request::from_parts(head, whole(""));
            request.extensions_mut().insert(dialect);
            // A copy, so that the body's room is free before it is asked for again.
            body::put(&mut request, Bytes::copy_from_slice(&self.body));
            drop(self.body);
            let again;
            (response, again) = proxy.clone().send(site, request, None).await?;
            // Only success shows that the key was the fault. An agent can make an error say anything.
            if response.status().is_success() {
                proxy.outside.memory.dialects.insert(key, dialect);
            }
            let Some(again) = again else { break };
            self = again;
        }
        Ok(response)
    }
}
