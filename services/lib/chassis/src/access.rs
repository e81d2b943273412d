//! Who may call each RPC. One layer applies this table in front of every service, and an RPC
//! that is not in it is refused. Handlers then check the caller's scopes.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use anyhow::Context as _;
use bytes::Bytes;
use futures::future::{BoxFuture, Either, FutureExt};
use redoubt_model::{
    identity::{Person, Role, Role::*, Service, Service::*},
    policy::rule,
    record::kind,
    scope::Scope,
};
use tonic::{Request, Status, body::Body};

use crate::{
    Node,
    certificate::Subject,
    net::Peer,
    signed_request::{self, SignedRequest},
    standing,
};

const ANY_ROLE: &[Role] = &[Operator, Approver, Auditor, Owner, Emergency];

enum Access {
    Anyone,
    /// The message is an order, whose signature the handler checks.
    SignedOrder,
    Services(&'static [Service]),
    People(&'static [Role]),
}

fn access(path: &str) -> Option<Access> {
    let open = ["/grpc.health.v1.", "/grpc.reflection.v1.", "/grpc.reflection.v1alpha."];
    if open.iter().any(|package| path.starts_with(package)) {
        return Some(Access::Anyone);
    }
    Some(match path.strip_prefix(PACKAGE)? {
        "Freeze/Submit" | "Freeze/Thaw" | "Freeze/Amend" | "Enforcer/Deliver" => {
            Access::SignedOrder
        }
        "Freeze/State" | "Runner/List" => Access::People(ANY_ROLE),
        "Freeze/People" => Access::People(ANY_ROLE),
        "Freeze/Renew" | "Release/Certify" => {
            Access::Services(&[Ledger, Release, Gateway, Egress, Runner, Quota, Monitor, Interlock])
        }
        "Release/Profile" => Access::Services(&[Gateway, Egress, Runner]),
        "Release/IssueToken" => Access::People(&[Operator]),
        "Release/InviteRunner"
        | "Release/InviteInterlock"
        | "Ledger/AcceptRestore"
        | "Release/AcceptRestore" => Access::People(&[Owner]),
        "Ledger/Append" | "Ledger/Recover" => Access::Services(&Service::SENDERS),
        "Ledger/Receipt" | "Freeze/Sync" => Access::Services(&[Freeze]),
        "Ledger/Query" | "Ledger/Export" => Access::People(&[Auditor]),
        "Release/Admit" | "Release/Reissue" | "Release/Extend" | "Release/Conclude"
        | "Gateway/Carry" | "Egress/TakeUsage" => Access::Services(&[Runner]),
        "Egress/Carry" => Access::Services(&[Runner, Gateway]),
        "Approvals/Ask" | "Approvals/Cancel" => Access::Services(&[Gateway, Egress, Runner]),
        "Approvals/Peek" | "Pins/Check" => Access::Services(&[Gateway]),
        "Approvals/List" => Access::People(&[Approver, Auditor]),
        "Approvals/Decide" => Access::People(&[Approver]),
        "Secrets/Set" | "Secrets/Remove" | "Pins/Accept" => Access::People(&[Owner]),
        "Secrets/List" | "Pins/Changes" => Access::People(&[Owner, Auditor]),
        "Secrets/Reveal" | "Secrets/Authority" => Access::Services(&[Egress]),
        "Runner/Diff" => Access::People(&[Operator, Approver]),
        "Runner/Apply" | "Runner/Discard" | "Runner/Undo" | "Runner/ListKept"
        | "Runner/RemoveKept" => Access::People(&[Operator]),
        "Runner/Launch" | "Runner/Control" | "Runner/Logs" | "Runner/Wait" | "Runner/Stop"
        | "Runner/Resume" => Access::People(&[Operator]),
        "Runner/OpenToolServer" => Access::Services(&[Gateway]),
        "Quota/Reserve" | "Quota/Settle" => Access::Services(&[Gateway, Egress, Runner]),
        "Quota/Books" | "Monitor/State" => Access::People(ANY_ROLE),
        "Ledger/Erase" => Access::People(&[Owner]),
        "Ledger/Since" => Access::Services(&[Monitor, Release]),
        "Releases/Submit" => Access::People(&[Owner, Operator]),
        "Releases/Change" => Access::People(&[Owner, Operator, Approver]),
        "Releases/Evaluate" => Access::People(&[Auditor]),
        "Releases/Aliases" | "Releases/Autonomy" => Access::People(ANY_ROLE),
        "Releases/Inspect" => Access::People(&[Owner, Approver, Auditor]),
        "Runner/Serve" | "Runner/Enter" => Access::Services(&[Release]),
        "Releases/Fetch" | "Releases/Deliver" => Access::Services(&[Runner]),
        "Monitor/Pulse" => Access::Services(&[Runner, Egress, Gateway, Release, Interlock]),
        "Monitor/Report" => Access::Services(&[Runner]),
        "Monitor/Alerts" => Access::People(&[Operator, Approver, Auditor]),
        "Monitor/Review" => Access::People(&[Approver]),
        "Monitor/Watch" | "Monitor/Conclude" | "Interlock/Stage" => Access::People(&[Owner]),
        "Interlock/Carry" => Access::Services(&[Gateway]),
        "Interlock/State" => Access::People(ANY_ROLE),
        "Interlock/Reset" => Access::People(&[Operator]),
        _ => return None,
    })
}

const PACKAGE: &str = "/redoubt.v1.";

/// A person whom the layer has let through.
#[derive(Clone)]
pub struct Caller {
    pub person: Person,
    /// What they signed, and the message that it is for, for a service that must show them to another.
    pub jwt: String,
    pub message: Bytes,
    pub(crate) rpc: String,
}

impl Caller {
    pub fn of<T>(request: &Request<T>) -> Result<Self, Status> {
        request
            .extensions()
            .get()
            .cloned()
            .ok_or_else(|| Status::unauthenticated("only a person may ask this"))
    }

    /// Refuses, and records the refusal, unless the caller has `role` over `scope`.
    pub fn require(&self, node: &Node, role: Role, scope: &Scope) -> Result<(), Status> {
        let refusal = |reason| {
            refuse(node, &self.rpc, &self.person.name, scope, Status::permission_denied(reason))
        };
        self.person.may(role, scope).map_err(refusal)
    }
}

/// Whom the certificate behind a request names.
pub fn calling_subject<T>(request: &Request<T>) -> Result<Subject, Status> {
    let peer = request.extensions().get::<Peer>().and_then(|peer| peer.0.clone());
    peer.ok_or_else(|| Status::unauthenticated("only a service may ask this"))
}

pub fn calling_service<T>(request: &Request<T>) -> Result<Service, Status> {
    calling_subject(request).map(|subject| subject.service)
}

/// Records a refused call, and hands the refusal back.
pub fn refuse(node: &Node, rpc: &str, actor: &str, scope: &Scope, status: Status) -> Status {
    refuse_under(rule::ROLE, node, rpc, (actor, scope), status)
}

fn refuse_under(
    rule: &str,
    node: &Node,
    rpc: &str,
    (actor, scope): (&str, &Scope),
    status: Status,
) -> Status {
    let record = node.recorder.record(kind::RPC, rpc).by(actor, scope);
    node.recorder.keep_refusal(record.denied(rule, status.message()));
    status
}

/// Gives the roles of which a person needs one, if the call is for people.
fn authorise(
    node: &Node,
    request: &http::Request<Body>,
) -> Result<Option<&'static [Role]>, Status> {
    let (path, subject) = (request.uri().path(), subject_of(request));
    // Not recorded, since a retired runner that is still up asks many times a second.
    if let Some(id) = subject.and_then(Subject::enforcer).filter(|id| node.trust.is_retired(id)) {
        return Err(Status::permission_denied(format!("{id} is retired")));
    }
    if let Some(Subject { service, .. }) = subject.filter(|it| node.trust.certificates.covers(it)) {
        let status = Status::unauthenticated(format!("this certificate of {service} is revoked"));
        return Err(refuse(node, rpc_of(request), service.name(), &Scope::ALL, status));
    }
    let rpc = rpc_of(request);
    let status = match (access(path), subject.map(|subject| subject.service)) {
        (None, _) => return Err(Status::unimplemented("there is no such call")),
        (Some(Access::Anyone | Access::SignedOrder), _) => return Ok(None),
        (Some(Access::People(roles)), _) => return Ok(Some(roles)),
        (Some(Access::Services(allowed)), Some(peer)) if allowed.contains(&peer) => {
            return Ok(None);
        }
        (Some(Access::Services(_)), Some(peer)) => {
            Status::permission_denied(format!("{peer} may not call {rpc}"))
        }
        (Some(Access::Services(_)), None) => {
            Status::unauthenticated(format!("{rpc} needs a service's certificate"))
        }
    };
    Err(refuse(node, rpc, peer_name(request), &Scope::ALL, status))
}

fn subject_of(request: &http::Request<Body>) -> Option<&Subject> {
    request.extensions().get::<Peer>()?.0.as_ref()
}

fn peer_name(request: &http::Request<Body>) -> &'static str {
    subject_of(request).map_or("unknown", |subject| subject.service.name())
}

fn rpc_of(request: &http::Request<Body>) -> &str {
    let path = request.uri().path();
    path.strip_prefix(PACKAGE).unwrap_or(path)
}

/// Nothing of the body is read for a stranger.
async fn admit_person(
    node: &Node,
    roles: &[Role],
    request: &mut http::Request<Body>,
) -> Result<Caller, Status> {
    let (rpc, peer) = (rpc_of(request).to_owned(), peer_name(request));
    let deny = |actor: &str, status| refuse(node, &rpc, actor, &Scope::ALL, status);
    let unfit = |error: anyhow::Error| deny(peer, Status::unauthenticated(format!("{error:#}")));
    let header = request.headers().get("authorization").and_then(|value| value.to_str().ok());
    let jwt = header.and_then(|value| value.strip_prefix("Bearer "));
    let jwt = jwt.context("the request is not signed").map_err(unfit)?.to_owned();
    let (person, signed) = SignedRequest::verify(&node.trust, &jwt, &rpc).map_err(|error| {
        let signer = node.trust.signer::<SignedRequest>(&jwt).map(|it| it.0.person.name);
        deny(signer.as_deref().unwrap_or(peer), Status::unauthenticated(format!("{error:#}")))
    })?;
    if !roles.iter().any(|role| person.roles.contains(role)) {
        let needed = roles.iter().map(Role::to_string).collect::<Vec<_>>().join(" or ");
        let reason = format!("{}'s key does not have the {needed} role", person.name);
        return Err(deny(&person.name, Status::permission_denied(reason)));
    }
    let message = signed_request::first_message(request.body_mut()).await?;
    signed.check(&node.id(), &message).map_err(unfit)?;
    let caller = Caller { person, jwt, message, rpc: rpc.clone() };
    let name = &caller.person.name;
    let deny_under = |rule, status| refuse_under(rule, node, &rpc, (name, &Scope::ALL), status);
    standing::require_lease(node, &caller).await.map_err(|it| deny_under(rule::LEASE, it))?;
    standing::require_key(node, &caller).map_err(|it| deny(name, it))?;
    node.taken_requests.take(name, &rpc, &signed).await.map_err(|it| match it.code() {
        tonic::Code::Unavailable => deny_under(rule::LEDGER_UNAVAILABLE, it),
        _ => deny_under(rule::TOKEN, it),
    })?;
    Ok(caller)
}

#[derive(Clone)]
pub(crate) struct Authorise<S> {
    pub node: Arc<Node>,
    pub inner: S,
}

impl<S> tower::Service<http::Request<Body>> for Authorise<S>
where
    S: tower::Service<http::Request<Body>, Response = http::Response<Body>>
        + Clone
        + Send
        + 'static,
    S::Future: Send,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = Either<S::Future, BoxFuture<'static, Result<S::Response, S::Error>>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: http::Request<Body>) -> Self::Future {
        let roles = match authorise(&self.node, &request) {
            Ok(None) => return Either::Left(self.inner.call(request)),
            Ok(Some(roles)) => roles,
            Err(status) => return Either::Right(async { Ok(status.into_http()) }.boxed()),
        };
        // The one that was found ready goes along.
        let spare = self.clone();
        let Self { node, mut inner } = std::mem::replace(self, spare);
        let call = async move {
            let caller = match admit_person(&node, roles, &mut request).await {
                Ok(caller) => caller,
                Err(status) => return Ok(status.into_http()),
            };
            request.extensions_mut().insert(caller.clone());
            Ok(inner.call(request).await?.map(|answer| standing::guard(node, caller, answer)))
        };
        Either::Right(call.boxed())
    }
}
