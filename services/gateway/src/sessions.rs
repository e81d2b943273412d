//! Sessions, for clients of the revisions that start with `initialize`. A session tells one client's
//! request ids from another's, and gives it a stream for notifications. It carries no authority.

use std::{collections::VecDeque, convert::Infallible, sync::Arc};

use bytes::Bytes;
use futures::StreamExt;
use http::{HeaderValue, Response, header};
use http_body_util::{BodyExt, BodyStream, Full, StreamBody, combinators::BoxBody};
use parking_lot::Mutex;
use rmcp::transport::streamable_http_server::session::{
    SessionManager, local::LocalSessionManager,
};
use serde::{Deserialize, de::IgnoredAny};

pub const HEADER: &str = "mcp-session-id";
/// For each run. The one that has been idle longest makes room.
const MAX_SESSIONS: usize = 128;

pub type Answer = Response<BoxBody<Bytes, Infallible>>;

pub struct Sessions {
    pub manager: Arc<LocalSessionManager>,
    /// The latest used comes last.
    order: Mutex<VecDeque<String>>,
}

impl Sessions {
    pub fn new() -> Self {
        let mut manager = LocalSessionManager::default();
        // A person may leave an agent idle for days.
        (manager.session_config.keep_alive, manager.session_config.sse_retry) = (None, None);
        // Otherwise each answer is kept for a minute, in memory that is no run's, and looked at on every call.
        manager.session_config.completed_cache_ttl = std::time::Duration::ZERO;
        Self { manager: Arc::new(manager), order: Mutex::default() }
    }

    pub async fn exists(&self, id: &str) -> bool {
        self.manager.has_session(&id.into()).await.unwrap_or(false)
    }

    pub async fn touch(&self, id: &str) {
        let oldest = {
            let mut order = self.order.lock();
            order.retain(|known| known != id);
            order.push_back(id.to_owned());
            if order.len() > MAX_SESSIONS { order.pop_front() } else { None }
        };
        if let Some(oldest) = oldest {
            let _ = self.manager.close_session(&oldest.into()).await;
        }
    }

    pub async fn close_all(&self) {
        let all = Vec::from_iter(self.manager.sessions.read().await.keys().cloned());
        for id in all {
            let _ = self.manager.close_session(&id).await;
        }
    }
}

/// A stream whose first message is the response becomes plain JSON, as it is without a session.
pub async fn plainly(answer: Answer) -> Answer {
    #[derive(Deserialize)]
    struct Message {
        method: Option<IgnoredAny>,
    }
    if answer.headers().get(header::CONTENT_TYPE).is_none_or(|it| it != "text/event-stream") {
        return answer;
    }
    let (mut head, mut body) = answer.into_parts();
    while let Some(Ok(frame)) = body.frame().await {
        let lines = frame.data_ref().into_iter().flat_map(|it| it.split(|byte| *byte == b'\n'));
        let data = lines
            .filter_map(|line| line.strip_prefix(b"data:"))
            .next()
            .unwrap_or_default()
            .trim_ascii();
        match serde_json::from_slice(data) {
            Ok(Message { method: None }) => {
                head.headers
                    .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
                return Response::from_parts(head, Full::from(data.to_vec()).boxed());
            }
            Ok(_) => {
                let frames = futures::stream::iter([Ok(frame)]).chain(BodyStream::new(body));
                return Response::from_parts(head, BodyExt::boxed(StreamBody::new(frames)));
            }
            Err(_) => {}
        }
    }
    Response::from_parts(head, Full::default().boxed())
}
