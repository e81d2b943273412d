//! Who may call each RPC. One layer applies this table in front of every service, and an RPC
//! that is not in it is refused. Handlers then check the caller's scopes.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use anyhow::{Context as _, ensure};
use futures::future::{Either, Ready, ready};
use redoubt_model::{
    identity::{Person, Role, Role::*, Service, Service::*},
    policy::rule,
    record::kind,
    scope::Scope,
};
use serde::{Deserialize, Serialize};
use tonic::{Request, Status};

use crate::{
    Node,
    certificate::Subject,
    keys::{Claims, SigningKey},
    net::Peer,
    trust::Trust,
};

const REQUEST_LIFE_SECONDS: u64 = 60;
/// A JWT that claims a longer life than this is refused, whoever signed it.
const LONGEST_REQUEST_LIFE_SECONDS: u64 = 300;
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
        "Release/InviteRunner" | "Release/InviteInterlock" | "Ledger/AcceptRestore" => {
            Access::People(&[Owner])
        }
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

/// A person's word that they ask for one kind of call, about now.
#[derive(Serialize, Deserialize)]
struct SignedRequest {
    /// As `Runner/Launch`.
    rpc: String,
    exp: u64,
}

impl Claims for SignedRequest {
    const TYPE: &'static str = "redoubt-request+jwt";
}

/// A request in the name of `key`'s holder.
pub fn signed<T>(
    key: &SigningKey,
    deployment: &str,
    rpc: &str,
    message: T,
) -> anyhow::Result<Request<T>> {
    let exp = jsonwebtoken::get_current_timestamp() + REQUEST_LIFE_SECONDS;
    let jwt = key.sign(deployment, &SignedRequest { rpc: rpc.to_owned(), exp })?;
    let mut request = Request::new(message);
    request.metadata_mut().insert("authorization", format!("Bearer {jwt}").parse()?);
    Ok(request)
}

/// Who signed this JWT to ask for `rpc`.
pub fn requester(trust: &Trust, jwt: &str, rpc: &str) -> anyhow::Result<Person> {
    let (person, request) = trust.person::<SignedRequest>(jwt)?;
    ensure!(request.rpc == rpc, "this request was signed for another call");
    let latest = jsonwebtoken::get_current_timestamp() + LONGEST_REQUEST_LIFE_SECONDS;
    ensure!(request.exp <= latest, "this request expires too far ahead; check the clock");
    Ok(person)
}

/// A person whom the layer has let through.
#[derive(Clone)]
pub struct Caller {
    pub person: Person,
    /// What they signed, for a service that must show it to another.
    pub jwt: String,
    rpc: String,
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
    let record = node.recorder.record(kind::RPC, rpc).by(actor, scope);
    node.recorder.keep(record.denied(rule::ROLE, status.message()));
    status
}

fn authorise<B>(node: &Node, request: &mut http::Request<B>) -> Result<(), Status> {
    let path = request.uri().path();
    let rpc = path.strip_prefix(PACKAGE).unwrap_or(path).to_owned();
    let subject = request.extensions().get::<Peer>().and_then(|peer| peer.0.as_ref());
    // Not recorded, since a retired runner that is still up asks many times a second.
    if let Some(id) = subject.and_then(Subject::enforcer).filter(|id| node.trust.is_retired(id)) {
        return Err(Status::permission_denied(format!("{id} is retired")));
    }
    let peer = subject.map(|subject| subject.service);
    let peer_name = peer.map_or("unknown", Service::name);
    let deny = |actor: &str, status| Err(refuse(node, &rpc, actor, &Scope::ALL, status));
    match access(path) {
        None => Err(Status::unimplemented("there is no such call")),
        Some(Access::Anyone | Access::SignedOrder) => Ok(()),
        Some(Access::Services(allowed)) => match peer {
            Some(service) if allowed.contains(&service) => Ok(()),
            Some(service) => {
                deny(peer_name, Status::permission_denied(format!("{service} may not call {rpc}")))
            }
            None => deny(
                peer_name,
                Status::unauthenticated(format!("{rpc} needs a service's certificate")),
            ),
        },
        Some(Access::People(roles)) => {
            let header =
                request.headers().get("authorization").and_then(|value| value.to_str().ok());
            let jwt = header
                .and_then(|value| value.strip_prefix("Bearer "))
                .context("the request is not signed");
            match jwt.and_then(|jwt| Ok((requester(&node.trust, jwt, &rpc)?, jwt.to_owned()))) {
                Err(error) => deny(peer_name, Status::unauthenticated(format!("{error:#}"))),
                Ok((person, jwt)) if roles.iter().any(|role| person.roles.contains(role)) => {
                    request.extensions_mut().insert(Caller { person, jwt, rpc });
                    Ok(())
                }
                Ok((Person { name, .. }, _)) => {
                    let needed = roles.iter().map(Role::to_string).collect::<Vec<_>>().join(" or ");
                    deny(
                        &name,
                        Status::permission_denied(format!(
                            "{name}'s key does not have the {needed} role"
                        )),
                    )
                }
            }
        }
    }
}

#[derive(Clone)]
pub(crate) struct Authorise<S> {
    pub node: Arc<Node>,
    pub inner: S,
}

impl<S, B> tower::Service<http::Request<B>> for Authorise<S>
where
    S: tower::Service<http::Request<B>, Response = http::Response<tonic::body::Body>>,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = Either<S::Future, Ready<Result<S::Response, S::Error>>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: http::Request<B>) -> Self::Future {
        match authorise(&self.node, &mut request) {
            Ok(()) => Either::Left(self.inner.call(request)),
            Err(status) => Either::Right(ready(Ok(status.into_http()))),
        }
    }
}
