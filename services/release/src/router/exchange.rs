//! One request, through the gate and in to a run; and its answer, streamed out under the permit.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, Version, header, request::Parts};
use http_body_util::{BodyExt, Full};
use hyper::body::{Body as _, Frame, Incoming};
use redoubt_chassis::random_hex;
use redoubt_gate::{Allowed, Outcome, Permit, Settled, relay, unheld_timeout};
use redoubt_model::{
    policy::{Ruling, guardrails::Subject, rule},
    record::{TRACEPARENT, kind},
    text::clip,
};
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use super::{
    Body, Refusal, Router,
    instances::{Connection, Instance},
};
use crate::releases::{Choice, Stored};

pub const ANSWER_LIMIT: Duration = Duration::from_secs(3600);
/// What a copy counts as besides its body, so that only so many can be open.
const COPY_BYTES: usize = 64 << 10;
/// Headers about one connection.
const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
    "expect",
];

/// A request as the agent is to get it.
pub struct Inbound {
    pub head: Parts,
    body: Bytes,
    _room: OwnedSemaphorePermit,
}

impl Inbound {
    /// `target` is what follows the name.
    pub fn new(
        mut head: Parts,
        target: &str,
        body: Bytes,
        room: OwnedSemaphorePermit,
    ) -> Option<Self> {
        head.uri = format!("/{}", target.strip_prefix('/').unwrap_or(target))
            .parse()
            .ok()
            .filter(|_| head.method != http::Method::CONNECT)?;
        (head.version, head.extensions) = (Version::HTTP_11, Default::default());
        let was_chunked = head.headers.contains_key(header::TRANSFER_ENCODING);
        relay::strip(&mut head.headers, &HOP_BY_HOP);
        // The workload holds no secret.
        head.headers.remove(header::AUTHORIZATION);
        head.headers.entry(header::HOST).or_insert(HeaderValue::from_static("localhost"));
        if was_chunked {
            head.headers.insert(header::CONTENT_LENGTH, body.len().into());
        }
        Some(Self { head, body, _room: room })
    }

    /// `None` if shadows have too many open.
    fn copy(&self, room: &Arc<Semaphore>) -> Option<Self> {
        let _room =
            room.clone().try_acquire_many_owned((self.body.len() + COPY_BYTES) as u32).ok()?;
        Some(Self { head: self.head.clone(), body: self.body.clone(), _room })
    }

    /// It is sent again only if a kept connection turns out to have closed before any of it left.
    async fn send(self, instance: &Instance) -> Result<(Response<Incoming>, Connection), String> {
        let mut request = Request::from_parts(self.head, Full::new(self.body));
        while let Some(mut kept) = instance.idle_connection() {
            if kept.ready().await.is_err() {
                continue;
            }
            match kept.try_send_request(request).await {
                Ok(response) => return Ok((response, kept)),
                Err(mut error) => {
                    request = error.take_message().ok_or_else(|| error.error().to_string())?
                }
            }
        }
        let mut new = instance.connect().await?;
        Ok((
            new.send_request(request)
                .await
                .map_err(|_| "it did not listen on its port, or hung up".to_owned())?,
            new,
        ))
    }
}

/// How far an answer has come.
struct Answer {
    head: Option<oneshot::Sender<Response<Body>>>,
    status: Option<u16>,
    bytes: u64,
    digest: Option<Sha256>,
}

impl Answer {
    /// With no `head` to send it is a shadow's, and is read and thrown away.
    async fn relay(
        &mut self,
        instance: &Instance,
        inbound: Inbound,
        release: HeaderValue,
    ) -> Result<Outcome, String> {
        let left = async {
            match &mut self.head {
                Some(head) => head.closed().await,
                None => std::future::pending().await,
            }
        };
        let (response, connection) = tokio::select! { sent = inbound.send(instance) => sent?, () = left => return Ok(Outcome::Cancelled) };
        let ((mut head, mut body), (pieces, relayed)) = (response.into_parts(), mpsc::channel(2));
        if head.status.is_informational() {
            return Err("it switched protocols, which the router does not carry".into());
        }
        self.status = Some(head.status.as_u16());
        self.digest.iter_mut().for_each(|it| it.update(head.status.as_str()));
        relay::strip(&mut head.headers, &HOP_BY_HOP);
        head.headers.remove("redoubt-rule");
        head.headers.insert("redoubt-release", release);
        head.version = Version::HTTP_11;
        head.extensions.insert(instance.caller.pass.clone());
        let is_heard = self
            .head
            .take()
            .map(|to| to.send(Response::from_parts(head, relay::body(relayed))))
            .is_some();
        while !body.is_end_stream() {
            let frame = tokio::select! { biased; frame = body.frame() => frame, () = pieces.closed(), if is_heard => return Ok(Outcome::Cancelled) };
            let Some(frame) = frame.transpose().map_err(|error| error.to_string())? else { break };
            let Ok(data) = frame.into_data() else { continue };
            self.bytes += data.len() as u64;
            self.digest.iter_mut().for_each(|it| it.update(&data));
            if is_heard && pieces.send(Some(Frame::data(data))).await.is_err() {
                return Ok(Outcome::Cancelled);
            }
        }
        if is_heard {
            let _ = pieces.send(None).await;
        }
        instance.keep(connection);
        Ok(Outcome::Completed)
    }
}

/// A request that is recorded, and may be carried in.
struct Cleared {
    instance: Arc<Instance>,
    permit: Permit,
    release: HeaderValue,
}

/// The outer error is yet to be recorded.
async fn clear(
    router: &Router,
    stored: &Stored,
    choice: &Choice,
    inbound: &Inbound,
) -> Result<Result<Cleared, Refusal>, Refusal> {
    let instance = router
        .instances
        .get(stored, choice)
        .await
        .map_err(|status| Refusal::unavailable(rule::RELEASE, status.message()))?;
    let (caller, head) = (&instance.caller, &inbound.head);
    let span = caller.span(
        &clip(head.method.as_str(), 32),
        head.headers.get(TRACEPARENT).and_then(|it| it.to_str().ok()),
    );
    // A path can hold anything, so it is erasable content.
    let record = caller
        .record(kind::INGRESS, &stored.name)
        .with("method", clip(head.method.as_str(), 32))
        .with("bytes_received", inbound.body.len())
        .with_content(&json!({ "path": head.uri.path() }));
    let allowed = Allowed {
        ruling: Ruling::plain("ingress"),
        subject: Subject::default(),
        detail: choice.detail(stored),
    };
    let release = HeaderValue::try_from(format!("{}@{}", stored.name, choice.version))
        .unwrap_or(HeaderValue::from_static(""));
    Ok(match caller.cross(record, span, Settled::new(Ok(allowed), None)).await {
        Ok((permit, ())) => Ok(Cleared { instance, permit, release }),
        Err(denial) => Err(Refusal::unavailable(denial.rule, denial.reason)),
    })
}

/// The salt is not kept, so the digest tells only whether a shadow's answer was the same.
async fn carry(
    Cleared { instance, mut permit, release }: Cleared,
    inbound: Inbound,
    head: Option<oneshot::Sender<Response<Body>>>,
    salt: Option<String>,
) {
    let mut answer =
        Answer { head, status: None, bytes: 0, digest: salt.map(Sha256::new_with_prefix) };
    let relayed = permit
        .run(unheld_timeout(ANSWER_LIMIT, Box::pin(answer.relay(&instance, inbound, release))))
        .await;
    answer.status.inspect(|status| permit.note("status", *status));
    permit.note("bytes_sent", answer.bytes);
    let refusal = match relayed.map(|it| it.unwrap_or_else(|| Err("it took over an hour".into()))) {
        Ok(Ok(outcome)) => {
            answer
                .digest
                .into_iter()
                .for_each(|it| permit.note("answer", format!("{:x}", it.finalize())));
            return permit.settle(outcome);
        }
        Ok(Err(cause)) => {
            permit.fail(
                if answer.status.is_some() { Outcome::CutShort } else { Outcome::Failed },
                &cause,
            );
            Refusal(
                StatusCode::BAD_GATEWAY,
                rule::RELEASE,
                format!("the agent gave no answer: {cause}"),
            )
        }
        Err(stopped) => Refusal::unavailable(stopped.rule, stopped.reason),
    };
    answer.head.map(|head| head.send(refusal.into_response()));
}

/// The response, as soon as its head has come. An error is yet to be recorded.
pub async fn exchange(
    router: &Arc<Router>,
    stored: &Arc<Stored>,
    choice: Choice,
    shadow: Option<Choice>,
    inbound: Inbound,
) -> Result<Response<Body>, Refusal> {
    let cleared = match clear(router, stored, &choice, &inbound).await? {
        Ok(cleared) => cleared,
        Err(refusal) => return Ok(refusal.into_response()),
    };
    let salt = shadow.as_ref().map(|_| random_hex(16));
    if let Some((mut shadow, inbound)) =
        shadow.and_then(|it| Some((it, inbound.copy(&router.shadows)?)))
    {
        shadow.shadows = Some(cleared.permit.record().id.clone());
        let (router, stored, salt) = (router.clone(), stored.clone(), salt.clone());
        tokio::spawn(async move {
            if let Ok(Ok(cleared)) = clear(&router, &stored, &shadow, &inbound).await {
                carry(cleared, inbound, None, salt).await;
            }
        });
    }
    let (head, response) = oneshot::channel();
    tokio::spawn(carry(cleared, inbound, Some(head), salt));
    Ok(response.await.unwrap_or_else(|_| {
        Refusal::unavailable(rule::DEADLINE, "the exchange was dropped").into_response()
    }))
}
