//! A door's own port, for agents that Redoubt did not start. A connection gets no further than its
//! request's head until that shows a token.

use std::{io, sync::Arc, time::Duration};

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderMap, HeaderName, StatusCode, header};
use jiff::Timestamp;
use redoubt_chassis::{net, replicas::is_silence, web::Io};
use redoubt_model::{freeze::Verdict, identity::Service, policy::rule, record::kind, scope::Scope};
use redoubt_proto::{Open, ProfileRequest, release_client::ReleaseClient};
use rustix::net::sockopt::set_socket_linger;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::Semaphore,
    time::{sleep, timeout},
};
use tonic::Status;

use crate::{
    Caller, Gate, Greeted,
    framing::{self, MAX_HEAD_BYTES, MAX_HEADERS},
    path,
};

const MAX_CONNECTIONS: usize = 4096;
const MAX_TRIES: usize = 4;
const HEAD_LIMIT: Duration = Duration::from_secs(10);
const PROFILE_LIMIT: Duration = Duration::from_secs(5);
const LINGER_LIMIT: Duration = Duration::from_secs(2);

/// The connection, from the start of the request that showed the token.
pub type Connection = Box<dyn Io>;

pub type Http2 = Arc<dyn Fn(Connection) -> futures::future::BoxFuture<'static, ()> + Send + Sync>;

/// How one of the two doors is shown a token, and asks for one.
#[derive(Clone)]
struct Style {
    kind: &'static str,
    header: HeaderName,
    status: StatusCode,
    challenge: &'static str,
}

impl Style {
    fn of(door: Service) -> Self {
        match door {
            Service::Gateway => Self {
                kind: kind::TOOL,
                header: header::AUTHORIZATION,
                status: StatusCode::UNAUTHORIZED,
                challenge: "www-authenticate: Bearer realm=\"redoubt\"",
            },
            _ => Self {
                kind: kind::EGRESS,
                header: header::PROXY_AUTHORIZATION,
                status: StatusCode::PROXY_AUTHENTICATION_REQUIRED,
                challenge: "proxy-authenticate: Basic realm=\"redoubt\"",
            },
        }
    }
}

/// The token that a connection was let in with.
pub struct Shown {
    token: String,
    header: HeaderName,
}

impl Shown {
    /// Each request must show it again, since a proxy in front may put many agents on one connection.
    pub fn is_in(&self, headers: &HeaderMap) -> bool {
        headers.get(&self.header).and_then(|it| token_in(it.as_bytes())).as_ref()
            == Some(&self.token)
    }
}

/// A bearer token, or the password of Basic, or its user if there is no password.
fn token_in(credentials: &[u8]) -> Option<String> {
    let (scheme, value) = str::from_utf8(credentials).ok()?.trim().split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") {
        return Some(value.trim().to_owned());
    }
    let pair = String::from_utf8(BASE64_STANDARD.decode(value.trim()).ok()?).ok()?;
    pair.rsplit(':').find(|part| !part.is_empty()).map(str::to_owned)
}

struct Head {
    token: Option<String>,
    length: usize,
    has_body: bool,
}

/// `None` if it is too long.
async fn read_head(
    socket: &mut Connection,
    read: &mut Vec<u8>,
    name: &HeaderName,
) -> io::Result<Option<Head>> {
    loop {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        let parsed = match request.parse(read) {
            Err(httparse::Error::TooManyHeaders) => return Ok(None),
            parsed => parsed.map_err(io::Error::other)?,
        };
        if let httparse::Status::Complete(length) = parsed {
            let find =
                |name: &str| request.headers.iter().find(|it| it.name.eq_ignore_ascii_case(name));
            let has_body = find("transfer-encoding").is_some()
                || find("content-length").is_some_and(|it| it.value != b"0");
            return Ok(Some(Head {
                token: find(name.as_str()).and_then(|it| token_in(it.value)),
                length,
                has_body,
            }));
        }
        if read.len() >= MAX_HEAD_BYTES {
            return Ok(None);
        }
        read.reserve(2048);
        if (&mut *socket).take((MAX_HEAD_BYTES - read.len()) as u64).read_buf(read).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
}

/// Why a request gets no further: the status, the rule and the reason.
type Refusal = (StatusCode, &'static str, String);

impl Gate {
    /// `serve` says whether a connection ended in good order; any other is reset. A connection that starts as
    /// HTTP/2 goes to `http2`, which must ask `admit_call` about each request.
    pub async fn open_token_door<F: Future<Output = bool> + Send + 'static>(
        self: &Arc<Self>,
        serve: impl Fn(Caller, Shown, Connection) -> F + Clone + Send + 'static,
        http2: Option<Http2>,
    ) -> Result<()> {
        let (port, gate) = (self.listen().await?, self.clone());
        let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        tokio::spawn(async move {
            loop {
                let (socket, slot) = net::accept(&port.listener, &slots).await;
                let (port, gate, serve, http2) =
                    (port.clone(), gate.clone(), serve.clone(), http2.clone());
                tokio::spawn(async move {
                    let (_slot, (mut stream, socket)) = (slot, port.greet(socket).await?);
                    let mut start = [0; 3];
                    timeout(HEAD_LIMIT, stream.read_exact(&mut start)).await??;
                    match http2.filter(|_| start == *b"PRI") {
                        Some(http2) => http2(Box::new(framing::unread(start.into(), stream))).await,
                        None => gate.receive((stream, socket), start.into(), serve).await?,
                    }
                    io::Result::Ok(())
                });
            }
        });
        Ok(())
    }

    async fn identify_outsider(&self, token: &str) -> Result<Caller, Status> {
        let mut open = Open { token: token.to_owned(), ..Open::default() };
        let known = self.runs.lock().recall(token);
        let is_known = known.is_some();
        let claims = known
            .as_ref()
            .map(|it| it.token().clone())
            .or_else(|| self.node.trust.run_token(token).ok());
        if claims.is_none_or(|claims| claims.unsandboxed.is_none()) {
            return Err(Status::unauthenticated("this is not a token from `redoubt token issue`"));
        }
        if !is_known {
            let request = ProfileRequest { token: token.to_owned() };
            let ask =
                |channel, request| async { ReleaseClient::new(channel).profile(request).await };
            open.profile = self
                .node
                .replicas(Service::Release)
                .send(PROFILE_LIMIT, &request, ask)
                .await?
                .profile;
        }
        self.identify(&open)
    }

    /// The run whose token a gRPC call shows.
    pub async fn admit_call(&self, authorization: Option<&[u8]>) -> Result<Caller, Status> {
        let (token, style) = (authorization.and_then(token_in), Style::of(self.node.service));
        self.admit(token.as_deref(), &style).await.map_err(|(status, _, reason)| match status {
            StatusCode::SERVICE_UNAVAILABLE => Status::unavailable(reason),
            StatusCode::FORBIDDEN => Status::permission_denied(reason),
            _ => Status::unauthenticated(reason),
        })
    }

    async fn admit(&self, token: Option<&str>, style: &Style) -> Result<Caller, Refusal> {
        // Clients ask once without a token as a matter of course, so that is not recorded.
        let token =
            token.ok_or((style.status, rule::TOKEN, "this door needs a token".to_owned()))?;
        let caller = self.identify_outsider(token).await.map_err(|status| {
            // A revoked token's profile is not kept.
            if let Ok(claims) = self.node.trust.run_token(token)
                && let pass = self.enforcer.pass(claims.clone())
                && let Verdict::Frozen(order) = pass.verdict()
            {
                let (denial, recorder) = (path::frozen(&pass, &order), &self.node.recorder);
                let record = recorder.record(style.kind, "unread request").in_run(&claims);
                recorder.keep_refusal(record.denied(denial.rule, &denial.reason));
                return (StatusCode::FORBIDDEN, denial.rule, denial.to_string());
            }
            let (code, rule) = match is_silence(&status) {
                true => (StatusCode::SERVICE_UNAVAILABLE, rule::DOOR_UNAVAILABLE),
                false => (style.status, rule::TOKEN),
            };
            let record = self.node.recorder.record(style.kind, "unread request");
            let record = match self.node.trust.run_token(token) {
                Ok(claims) => record.in_run(&claims),
                Err(_) => record.by("unknown", &Scope::ALL),
            };
            self.node.recorder.keep_refusal(record.denied(rule, status.message()));
            (code, rule, status.message().to_owned())
        })?;
        let Verdict::Frozen(order) = caller.pass.verdict() else { return Ok(caller) };
        let denial = caller
            .refuse(caller.record(style.kind, "unread request"), path::frozen(&caller.pass, &order))
            .await;
        Err((StatusCode::FORBIDDEN, denial.rule, denial.to_string()))
    }

    async fn receive<F: Future<Output = bool>>(
        &self,
        (mut socket, handle): Greeted,
        mut read: Vec<u8>,
        serve: impl FnOnce(Caller, Shown, Connection) -> F,
    ) -> io::Result<()> {
        let style = Style::of(self.node.service);
        for tries in 1.. {
            let head =
                timeout(HEAD_LIMIT, read_head(&mut socket, &mut read, &style.header)).await??;
            let Some(head) = head else {
                let record = self
                    .node
                    .recorder
                    .record(style.kind, "unread request")
                    .by("unknown", &Scope::ALL);
                self.node.recorder.keep_refusal(record.denied(rule::MALFORMED, framing::TOO_LONG));
                timeout(HEAD_LIMIT, socket.write_all(framing::too_long_answer().as_bytes()))
                    .await??;
                break;
            };
            let (status, rule, reason) = match self.admit(head.token.as_deref(), &style).await {
                Ok(caller) => {
                    let shown =
                        Shown { token: head.token.unwrap_or_default(), header: style.header };
                    return attend(caller.clone(), (socket, handle), read, |it| {
                        serve(caller, shown, it)
                    })
                    .await;
                }
                Err(refusal) => refusal,
            };
            let (last, body) =
                (head.has_body || tries == MAX_TRIES, format!("Redoubt refused this: {reason}\n"));
            let answer = format!(
                "HTTP/1.1 {status}\r\n{}\r\nredoubt-rule: {rule}\r\nx-should-retry: {}\r\nconnection: {}\r\n\
                 content-type: text/plain; charset=utf-8\r\ncontent-length: {}\r\n\r\n{body}",
                style.challenge,
                status.is_server_error(),
                if last { "close" } else { "keep-alive" },
                body.len()
            );
            timeout(HEAD_LIMIT, socket.write_all(answer.as_bytes())).await??;
            read.drain(..head.length);
            if last {
                break;
            }
        }
        // Closing with unread input would reset the connection, and could destroy the answer.
        socket.shutdown().await?;
        timeout(LINGER_LIMIT, tokio::io::copy(&mut socket, &mut tokio::io::sink())).await?.map(drop)
    }
}

/// No runner stands between, so the agent's socket is itself under the pass, and ends with the token.
async fn attend<F: Future<Output = bool>>(
    caller: Caller,
    (socket, handle): Greeted,
    read: Vec<u8>,
    serve: impl FnOnce(Connection) -> F,
) -> io::Result<()> {
    set_socket_linger(&handle, Some(Duration::ZERO))?;
    let served = async move {
        if serve(Box::new(framing::unread(read, socket))).await {
            let _ = set_socket_linger(&handle, None);
        }
    };
    let expired = async {
        while !caller.token().has_expired(Timestamp::now()) {
            sleep(Duration::from_millis(500)).await;
        }
    };
    tokio::select! { _ = caller.pass.guard(served) => {}, () = expired => {} }
    Ok(())
}
