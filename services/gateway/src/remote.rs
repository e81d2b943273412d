//! Streamable HTTP to a remote tool server. Each request goes through `egress`, which checks the
//! address and the certificate, adds the credentials and scrubs the reply, so this service holds no
//! secret and needs no way out of its own.

use std::{
    collections::HashMap,
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use futures::{StreamExt, stream::BoxStream};
use http::{HeaderName, HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, BodyStream, Full, Limited, StreamBody};
use hyper::body::Incoming;
use redoubt_model::text::clip;
use rmcp::{
    model::{ClientJsonRpcMessage, JsonRpcMessage},
    transport::streamable_http_client::{
        StreamableHttpClient, StreamableHttpClientTransport, StreamableHttpClientTransportConfig,
        StreamableHttpError, StreamableHttpPostResponse,
    },
};
use serde_json::{Value, json};
use sse_stream::{Sse, SseStream};
use tokio_util::sync::CancellationToken;

use crate::{links::Links, sessions, stdio::MAX_MESSAGE_BYTES, toolbox::Toolbox};

const MAX_REQUESTS: usize = 256;
type Failure = StreamableHttpError<io::Error>;
type Headers = HashMap<HeaderName, HeaderValue>;

type Messages = BoxStream<'static, Result<Sse, sse_stream::Error>>;

#[derive(Clone)]
pub struct Remote {
    links: Arc<Links>,
    forgotten: CancellationToken,
}

/// `None` for a server with no `url`. `forgotten` is cancelled when the server no longer knows
/// the session, as after a new version of it has started.
pub fn transport(
    toolbox: &Arc<Toolbox>,
    server: &str,
    forgotten: &CancellationToken,
) -> Option<StreamableHttpClientTransport<Remote>> {
    let caller = toolbox.caller();
    let mut config = StreamableHttpClientTransportConfig::with_uri(
        caller.profile.tool_servers.get(server)?.url.as_ref()?.to_string(),
    );
    config.max_concurrent_requests = MAX_REQUESTS;
    // A new session would go on without its tools being checked against their pins.
    config.reinit_on_expired_session = false;
    let remote = Remote {
        links: Arc::new(Links::new(toolbox.clone(), server)),
        forgotten: forgotten.clone(),
    };
    Some(StreamableHttpClientTransport::with_client(remote, config))
}

fn messages(body: Incoming) -> Messages {
    let unparsed = Arc::new(AtomicUsize::new(0));
    let counted = unparsed.clone();
    let frames = BodyStream::new(body).map(move |frame| {
        let frame = frame.map_err(io::Error::other)?;
        match counted.fetch_add(frame.data_ref().map_or(0, Bytes::len), Relaxed) {
            ..MAX_MESSAGE_BYTES => Ok(frame),
            _ => Err(io::Error::other("an event is too long")),
        }
    });
    SseStream::new(StreamBody::new(frames)).inspect(move |_| unparsed.store(0, Relaxed)).boxed()
}

fn is_stream(response: &Response<Incoming>) -> bool {
    response.status().is_success()
        && response
            .headers()
            .get(header::CONTENT_TYPE)
            .is_some_and(|it| it.as_bytes().starts_with(b"text/event-stream"))
}

impl Remote {
    async fn send(
        &self,
        method: Method,
        uri: &str,
        session: Option<&str>,
        headers: Headers,
        body: Vec<u8>,
    ) -> Result<Response<Incoming>, Failure> {
        let profile = self.links.toolbox.caller().profile;
        let mut request = Request::builder()
            .method(method)
            .uri(uri)
            .header(header::ACCEPT, "application/json, text/event-stream");
        for (name, value) in profile
            .tool_servers
            .get(&self.links.server)
            .into_iter()
            .flat_map(|it| it.headers_to_send())
        {
            request = request.header(name, value);
        }
        request =
            session.into_iter().fold(request, |request, id| request.header(sessions::HEADER, id));
        if !body.is_empty() {
            request = request.header(header::CONTENT_TYPE, "application/json");
        }
        let mut request = request.body(Full::<Bytes>::from(body)).map_err(io::Error::other)?;
        request.headers_mut().extend(headers);
        let response = self.links.send(request).await?;
        match response.status() {
            StatusCode::NOT_FOUND if session.is_some() => Err(StreamableHttpError::SessionExpired),
            _ => Ok(response),
        }
    }
}

impl StreamableHttpClient for Remote {
    type Error = io::Error;

    async fn post_message(
        &self,
        uri: Arc<str>,
        message: ClientJsonRpcMessage,
        session: Option<Arc<str>>,
        _: Option<String>,
        headers: Headers,
    ) -> Result<StreamableHttpPostResponse, Failure> {
        let response = self
            .send(Method::POST, &uri, session.as_deref(), headers, serde_json::to_vec(&message)?)
            .await;
        if matches!(response, Err(StreamableHttpError::SessionExpired)) {
            self.forgotten.cancel();
        }
        let response = response?;
        let (status, session) = (
            response.status(),
            response
                .headers()
                .get(sessions::HEADER)
                .and_then(|it| it.to_str().ok())
                .map(str::to_owned),
        );
        let request =
            if let JsonRpcMessage::Request(request) = &message { Some(request) } else { None };
        if request.is_some() && is_stream(&response) {
            return Ok(StreamableHttpPostResponse::Sse(messages(response.into_body()), session));
        }
        let body = Limited::new(response.into_body(), MAX_MESSAGE_BYTES)
            .collect()
            .await
            .map_err(io::Error::other)?
            .to_bytes();
        let mut answer: Value = serde_json::from_slice(&body).unwrap_or_default();
        match request {
            None if status.is_success() => return Ok(StreamableHttpPostResponse::Accepted),
            // An error made before the request was read has no id of its own.
            Some(request) if answer["error"].is_object() => answer["id"] = json!(request.id),
            _ => {}
        }
        let unread = |_| {
            StreamableHttpError::UnexpectedServerResponse(
                format!("{status}: {}", clip(String::from_utf8_lossy(&body).trim(), 300)).into(),
            )
        };
        Ok(StreamableHttpPostResponse::Json(
            redoubt_model::json::typed(&answer).map_err(unread)?,
            session,
        ))
    }

    async fn delete_session(
        &self,
        uri: Arc<str>,
        session: Arc<str>,
        _: Option<String>,
        headers: Headers,
    ) -> Result<(), Failure> {
        self.send(Method::DELETE, &uri, Some(&session), headers, Vec::new()).await.map(drop)
    }

    async fn get_stream(
        &self,
        uri: Arc<str>,
        session: Option<Arc<str>>,
        last_event: Option<String>,
        _: Option<String>,
        mut headers: Headers,
    ) -> Result<Messages, Failure> {
        headers.extend(
            last_event
                .and_then(|id| id.parse().ok())
                .map(|id| (HeaderName::from_static("last-event-id"), id)),
        );
        match self.send(Method::GET, &uri, session.as_deref(), headers, Vec::new()).await? {
            response if is_stream(&response) => Ok(messages(response.into_body())),
            response if response.status().is_server_error() => {
                Err(io::Error::other(response.status().to_string()).into())
            }
            _ => Err(StreamableHttpError::ServerDoesNotSupportSse),
        }
    }
}
