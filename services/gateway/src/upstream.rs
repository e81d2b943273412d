//! The gateway as a client of one tool server.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use redoubt_gate::{Allowed, Outcome, Settled, unheld_timeout};
use redoubt_model::{
    policy::{Advice, Denial, Ruling, guardrails::Subject, rule},
    record::kind,
    text::clip,
};
use rmcp::{
    ErrorData, Peer, RoleClient, Service, ServiceError,
    model::{
        ClientConfig, ClientJsonRpcMessage, ClientRequest, ClientResult, CustomResult,
        GetExtensions, GetMeta, Implementation, JsonRpcMessage, ProgressToken, ProtocolVersion,
        ServerJsonRpcMessage, ServerNotification, ServerRequest,
    },
    service::{NotificationContext, PeerRequestOptions, RequestContext, RequestHandle},
    transport::Transport,
};
use serde_json::{Value, json};
use tokio::sync::{Notify, mpsc, oneshot};

use crate::{
    call::{ANSWER_LIMIT, Event},
    toolbox::Toolbox,
};

/// The calls under way at a server, oldest first, with where their events go.
#[derive(Default)]
pub struct Calls {
    under_way: Mutex<Vec<(ProgressToken, mpsc::WeakSender<Event>)>>,
    pub lists_changed: Notify,
}

/// Takes progress out of a transport's messages, in order with the result that follows it.
pub struct Tap<T> {
    inner: T,
    pub calls: Arc<Calls>,
}

impl<T> Tap<T> {
    pub fn new(inner: T) -> Self {
        Self { inner, calls: Arc::default() }
    }
}

impl<T: Transport<RoleClient>> Transport<RoleClient> for Tap<T> {
    type Error = T::Error;

    fn send(
        &mut self,
        message: ClientJsonRpcMessage,
    ) -> impl Future<Output = Result<(), T::Error>> + Send + 'static {
        if let JsonRpcMessage::Request(it) = &message
            && let Some(events) = it.request.extensions().get::<mpsc::WeakSender<Event>>()
            && let Some(token) = it.request.get_meta().get_progress_token()
        {
            let mut calls = self.calls.under_way.lock();
            calls.retain(|(_, events)| events.strong_count() > 0);
            calls.push((token, events.clone()));
        }
        self.inner.send(message)
    }

    async fn receive(&mut self) -> Option<ServerJsonRpcMessage> {
        use ServerNotification::*;
        loop {
            let message = self.inner.receive().await?;
            let JsonRpcMessage::Notification(it) = &message else { return Some(message) };
            match &it.notification {
                ProgressNotification(progress) => {
                    let calls = self.calls.under_way.lock();
                    let call =
                        calls.iter().find(|(token, _)| *token == progress.params.progress_token);
                    // An agent that is slow to read misses some.
                    call.and_then(|(_, events)| {
                        events.upgrade()?.try_send(Event::Progress(json!(progress.params))).ok()
                    });
                }
                ToolListChangedNotification(_)
                | PromptListChangedNotification(_)
                | ResourceListChangedNotification(_) => {
                    self.calls.lists_changed.notify_one();
                }
                _ => return Some(message),
            }
        }
    }

    fn close(&mut self) -> impl Future<Output = Result<(), T::Error>> + Send {
        self.inner.close()
    }
}

#[derive(Clone)]
pub struct Upstream {
    pub peer: Peer<RoleClient>,
    pub calls: Arc<Calls>,
}

/// Tells the server when nobody waits for its answer any more.
struct Awaited(Option<RequestHandle<RoleClient>>);

impl Drop for Awaited {
    fn drop(&mut self) {
        self.0.take().map(|handle| tokio::spawn(handle.cancel(None)));
    }
}

impl Upstream {
    /// Dropping this cancels the request.
    pub async fn request(
        &self,
        method: &str,
        params: Value,
        events: Option<&mpsc::Sender<Event>>,
    ) -> Result<Value, ServiceError> {
        let request = redoubt_model::json::typed::<ClientRequest>(
            &json!({ "method": method, "params": params }),
        );
        let mut request = request.map_err(|_| ServiceError::UnexpectedResponse)?;
        events.map(|events| request.extensions_mut().insert(events.downgrade()));
        let mut awaited = Awaited(None);
        let handle = awaited.0.insert(
            self.peer.send_request_with_option(request, PeerRequestOptions::no_options()).await?,
        );
        let answer = (&mut handle.rx).await;
        awaited.0 = None;
        answer.unwrap_or(Err(ServiceError::TransportClosed)).map(|result| json!(result))
    }

    pub fn capabilities(&self) -> Value {
        self.peer.peer_info().map(|info| json!(info.capabilities)).unwrap_or_default()
    }

    /// A server of the stateless revision tells of changes only to those who ask. Never returns.
    pub async fn follow_lists(&self) {
        let capabilities = self.capabilities();
        let told = ["tools", "prompts", "resources"]
            .into_iter()
            .filter(|it| capabilities[it]["listChanged"] == true);
        let filter: BTreeMap<_, _> =
            told.map(|list| (format!("{list}ListChanged"), true)).collect();
        while !filter.is_empty()
            && let Ok(filter) = serde_json::from_value(json!(filter))
            && let Ok(mut subscription) = self.peer.listen(filter).await
        {
            while let Ok(Some(_)) = subscription.next().await {}
            tokio::time::sleep(std::time::Duration::from_secs(5)).await;
            self.calls.lists_changed.notify_one();
        }
        std::future::pending().await
    }
}

pub struct Client {
    pub toolbox: Arc<Toolbox>,
    pub server: String,
    pub calls: Arc<Calls>,
    pub is_legacy: bool,
}

impl Service<RoleClient> for Client {
    async fn handle_request(
        &self,
        request: ServerRequest,
        _: RequestContext<RoleClient>,
    ) -> Result<ClientResult, ErrorData> {
        if matches!(request, ServerRequest::PingRequest(_)) {
            return Ok(ClientResult::empty(()));
        }
        // A request does not say which call it is for. The newest is the likeliest.
        let events =
            self.calls.under_way.lock().iter().rev().find_map(|(_, events)| events.upgrade());
        let answer = ask_client(&self.toolbox, &self.server, json!(request), events.as_ref()).await;
        answer
            .map(|it| ClientResult::CustomResult(CustomResult(it)))
            .map_err(|it| ErrorData::invalid_request(it, None))
    }

    async fn handle_notification(
        &self,
        _: ServerNotification,
        _: NotificationContext<RoleClient>,
    ) -> Result<(), ErrorData> {
        Ok(())
    }

    fn get_info(&self) -> ClientConfig {
        let profile = self.toolbox.caller().profile;
        let granted =
            profile.tool_servers.get(&self.server).into_iter().flat_map(|it| &it.client_requests);
        let capabilities =
            granted.filter_map(|it| Some((json!(it).as_str()?.to_owned(), json!({}))));
        let capabilities =
            serde_json::from_value(Value::Object(capabilities.collect())).unwrap_or_default();
        let mut config = ClientConfig::new(
            capabilities,
            Implementation::new("redoubt", env!("CARGO_PKG_VERSION")),
        );
        if self.is_legacy {
            config.protocol_version = ProtocolVersion::LATEST_WITH_INITIALIZE;
        }
        config
    }
}

/// Takes a server's `request` through the gate to the client of the call that `events` is for.
pub async fn ask_client(
    toolbox: &Toolbox,
    server: &str,
    request: Value,
    events: Option<&mpsc::Sender<Event>>,
) -> Result<Value, String> {
    let _turn =
        toolbox.asking.try_acquire().map_err(|_| "too many requests are waiting for the client")?;
    let (caller, method) =
        (toolbox.caller(), clip(request["method"].as_str().unwrap_or_default(), 64).into_owned());
    let mut granted =
        caller.profile.tool_servers.get(server).into_iter().flat_map(|it| &it.client_requests);
    let judged = match granted.any(|it| it.method() == method) {
        true => Ok(Allowed {
            ruling: Ruling::plain(format!("tool_servers[{server}].client_requests")),
            subject: Subject {
                tool: Some((server.into(), method.clone())),
                args: Some(Arc::new(request.get("params").cloned().unwrap_or(json!({})))),
                ..Subject::default()
            },
            detail: Vec::new(),
        }),
        false => Err(Denial::new(
            rule::DEFAULT_DENY,
            Advice::Ask,
            format!("`client_requests` does not let {server} ask for {method}"),
        )),
    };
    let record = caller
        .record(kind::CLIENT_REQUEST, &method)
        .with("server", server)
        .with_content(&request["params"]);
    let crossed = caller
        .cross(
            record,
            caller.span(&method, None),
            Settled::new(judged, Some(request["params"].clone())),
        )
        .await;
    let (mut permit, ()) = crossed.map_err(|denial| format!("Redoubt refused this: {denial}"))?;
    let ask = async {
        let (reply, answer) = oneshot::channel();
        events?.send(Event::Ask(request, reply)).await.ok()?;
        unheld_timeout(ANSWER_LIMIT, answer).await?.ok()
    };
    let Some(answer) = permit.run(ask).await.map_err(|denial| denial.to_string())? else {
        permit.settle(Outcome::Failed);
        return Err("the agent's client did not answer, or cannot".into());
    };
    permit.content = Some(answer.clone());
    permit.settle(Outcome::Completed);
    Ok(answer)
}
