//! What an agent can ask of the gateway over MCP.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use redoubt_chassis::random_hex;
use redoubt_model::{policy::tools::Offer, record::TRACEPARENT};
use rmcp::{
    ErrorData, RoleServer, ServerHandler,
    model::{
        CallToolRequestParams, CallToolResponse, CustomRequest, CustomResult, ErrorCode,
        GetPromptRequestParams, GetPromptResponse, Implementation, InputRequiredResult,
        ListPromptsResult, ListResourceTemplatesResult, ListResourcesResult, ListToolsResult,
        PaginatedRequestParams, ProtocolVersion, ReadResourceRequestParams, ReadResourceResponse,
        ServerConfig, SubscriptionFilter,
    },
    service::{NotificationContext, RequestContext, SubscriptionContext},
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use crate::{
    builtin,
    call::{self, ANSWER_LIMIT, Done, Event, Events, Wish},
    intake::Ticket,
    results::text_result,
    toolbox::Toolbox,
};

const INPUT: &str = "input";

type Context = RequestContext<RoleServer>;
type Page = Option<PaginatedRequestParams>;

/// Calls whose server waits for the client, by the state that a stateless client comes back with.
#[derive(Default)]
pub struct Parked(Mutex<HashMap<String, (Events, oneshot::Sender<Value>)>>);

#[derive(Clone)]
pub struct Handler(pub Arc<Toolbox>);

fn typed<T: DeserializeOwned>(value: Value) -> Result<T, ErrorData> {
    redoubt_model::json::typed(&value).map_err(|error| {
        ErrorData::internal_error(format!("the tool server's answer is malformed: {error}"), None)
    })
}

fn ticket(context: &Context) -> Option<Ticket> {
    let head = context.extensions.get::<http::request::Parts>();
    head.and_then(|head| head.extensions.get::<Ticket>()).or(context.extensions.get()).cloned()
}

impl Toolbox {
    pub async fn tools(self: &Arc<Self>) -> Vec<Value> {
        let (catalogs, profile) = (self.catalogs().await, self.caller().profile);
        let theirs = catalogs.iter().flat_map(|catalog| catalog.tools().cloned());
        theirs.chain(builtin::definitions(&profile).cloned()).collect()
    }
}

impl Handler {
    /// The lists that this run has: always tools, and the others if any are granted.
    fn lists(&self) -> Vec<String> {
        let profile = self.0.caller().profile;
        let is_there = |offer: &Offer| {
            *offer == Offer::Tool || profile.tools.iter().any(|it| !offer.patterns(it).is_empty())
        };
        [Offer::Tool, Offer::Resource, Offer::Prompt]
            .iter()
            .filter(|it| is_there(it))
            .map(|it| format!("{}s", it.kind()))
            .collect()
    }

    fn list_changes(&self) -> impl Iterator<Item = rmcp::model::ServerNotification> + use<> {
        self.lists().into_iter().filter_map(|list| {
            typed(json!({ "method": format!("notifications/{list}/list_changed") })).ok()
        })
    }

    fn begin(
        &self,
        offer: Offer,
        mut params: Value,
        context: &Context,
    ) -> Result<Events, ErrorData> {
        if let Some(state) = params["requestState"].as_str() {
            let unknown = || {
                ErrorData::invalid_params(
                    "no call waits for this input; it may have been given up",
                    None,
                )
            };
            let (events, reply) = self.0.parked.0.lock().remove(state).ok_or_else(unknown)?;
            ticket(context).inspect(Ticket::punch);
            let _ = reply.send(params["inputResponses"][INPUT].clone());
            return Ok(events);
        }
        let head = context.extensions.get::<http::request::Parts>();
        let in_header = head.and_then(|head| head.headers.get(TRACEPARENT)?.to_str().ok());
        let (name, args) = match (offer, params["arguments"].take()) {
            (Offer::Resource, _) => (&params["uri"], json!({ "uri": params["uri"] })),
            (_, Value::Null) => (&params["name"], json!({})),
            (_, args) => (&params["name"], args),
        };
        let wish = Wish {
            offer,
            name: name.as_str().unwrap_or_default().into(),
            args,
            traceparent: context.meta.get_traceparent().or(in_header).map(str::to_owned),
            id: context.id.to_string(),
            ticket: ticket(context),
        };
        Ok(call::start(self.0.clone(), wish))
    }

    /// The call goes on while the client finds the answer, and is not judged or made a second time.
    fn park(
        &self,
        events: Events,
        request: Value,
        reply: oneshot::Sender<Value>,
    ) -> Result<InputRequiredResult, ErrorData> {
        let (state, toolbox) = (random_hex(16), self.0.clone());
        self.0.parked.0.lock().insert(state.clone(), (events, reply));
        let result = typed(
            json!({ "resultType": "input_required", "inputRequests": { INPUT: request }, "requestState": state }),
        );
        tokio::spawn(async move {
            let _ = tokio::time::timeout(ANSWER_LIMIT, toolbox.over.cancelled()).await;
            toolbox.parked.0.lock().remove(&state);
        });
        result
    }

    /// The result, or what the client must provide first.
    async fn carry<T: DeserializeOwned>(
        &self,
        offer: Offer,
        params: Value,
        context: Context,
    ) -> Result<Result<T, InputRequiredResult>, ErrorData> {
        let mut events = self.begin(offer, params, &context)?;
        let is_stateless = context
            .protocol_version()
            .is_some_and(|it| it.as_str() >= ProtocolVersion::V_2026_07_28.as_str());
        let can_answer = |request: &Value| {
            let capability =
                request["method"].as_str().and_then(|it| it.split('/').next()).unwrap_or_default();
            !json!(context.client_capabilities())[capability].is_null()
        };
        let failure = loop {
            match context.ct.run_until_cancelled(events.recv()).await.flatten() {
                None => break "the call was cancelled".to_owned(),
                Some(Event::Progress(mut progress)) => {
                    if let Some(token) = context.meta.get_progress_token() {
                        progress["progressToken"] = json!(token);
                        let _ = context.peer.notify_progress(typed(progress)?).await;
                    }
                }
                Some(Event::Ask(request, _)) if !can_answer(&request) => {}
                Some(Event::Ask(request, reply)) if is_stateless => {
                    return self.park(events, request, reply).map(Err);
                }
                Some(Event::Ask(request, mut reply)) => {
                    let asked =
                        context.ct.run_until_cancelled(context.peer.send_request(typed(request)?));
                    let answer = tokio::select! { answer = asked => answer.and_then(Result::ok), () = reply.closed() => None };
                    answer.map(|answer| reply.send(json!(answer)));
                }
                Some(Event::Done(Done::Result(result))) => return typed(result).map(Ok),
                Some(Event::Done(Done::Error(error))) => return Err(error),
                Some(Event::Done(Done::Refused(denial))) => {
                    break format!("Redoubt refused this: {denial}");
                }
                Some(Event::Done(Done::Failed(cause))) => break cause,
            }
        };
        match offer {
            // A result and not a protocol error, so that the model reads it.
            Offer::Tool => typed(text_result(failure, true)).map(Ok),
            _ => Err(ErrorData::invalid_params(failure, None)),
        }
    }
}

impl ServerHandler for Handler {
    fn get_info(&self) -> ServerConfig {
        let lists = self.lists().into_iter().map(|list| (list, json!({ "listChanged": true })));
        ServerConfig::new(typed(Value::Object(lists.collect())).unwrap_or_default())
            .with_server_info(Implementation::new("redoubt", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(&self, _: Page, _: Context) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(readable(self.0.tools().await.iter())))
    }

    async fn list_prompts(&self, _: Page, _: Context) -> Result<ListPromptsResult, ErrorData> {
        let catalogs = self.0.catalogs().await;
        Ok(ListPromptsResult::with_all_items(readable(
            catalogs.iter().flat_map(|it| it.listing.prompts.values()).map(|it| &it.definition),
        )))
    }

    async fn list_resources(&self, _: Page, _: Context) -> Result<ListResourcesResult, ErrorData> {
        Ok(ListResourcesResult::with_all_items(readable(
            self.0.catalogs().await.iter().flat_map(|it| &it.listing.resources),
        )))
    }

    async fn list_resource_templates(
        &self,
        _: Page,
        _: Context,
    ) -> Result<ListResourceTemplatesResult, ErrorData> {
        Ok(ListResourceTemplatesResult::with_all_items(readable(
            self.0.catalogs().await.iter().flat_map(|it| &it.listing.templates),
        )))
    }

    async fn call_tool(
        &self,
        params: CallToolRequestParams,
        context: Context,
    ) -> Result<CallToolResponse, ErrorData> {
        let carried = self.carry(Offer::Tool, json!(params), context).await?;
        Ok(carried.map_or_else(CallToolResponse::InputRequired, CallToolResponse::Complete))
    }

    async fn read_resource(
        &self,
        params: ReadResourceRequestParams,
        context: Context,
    ) -> Result<ReadResourceResponse, ErrorData> {
        let carried = self.carry(Offer::Resource, json!(params), context).await?;
        Ok(carried.map_or_else(ReadResourceResponse::InputRequired, ReadResourceResponse::Complete))
    }

    async fn get_prompt(
        &self,
        params: GetPromptRequestParams,
        context: Context,
    ) -> Result<GetPromptResponse, ErrorData> {
        let carried = self.carry(Offer::Prompt, json!(params), context).await?;
        Ok(carried.map_or_else(GetPromptResponse::InputRequired, GetPromptResponse::Complete))
    }

    /// A call whose parameters cannot be read comes here too.
    async fn on_custom_request(
        &self,
        request: CustomRequest,
        context: Context,
    ) -> Result<CustomResult, ErrorData> {
        if ![Offer::Tool, Offer::Resource, Offer::Prompt]
            .map(call::method)
            .contains(&&*request.method)
        {
            return Err(ErrorData::new(ErrorCode::METHOD_NOT_FOUND, request.method, None));
        }
        ticket(&context).inspect(Ticket::punch);
        let (reason, params) = (
            format!("these are not the parameters of {}", request.method),
            request.params.unwrap_or_default(),
        );
        self.0.record_malformed(params["name"].as_str(), reason.clone()).await;
        Err(ErrorData::invalid_params(reason, None))
    }

    fn accepted_subscription_filter(
        &self,
        requested: &SubscriptionFilter,
    ) -> Option<SubscriptionFilter> {
        Some(requested.clone())
    }

    async fn listen(&self, context: SubscriptionContext) -> Result<(), ErrorData> {
        let mut changed = self.0.changed.subscribe();
        let tell = async {
            while changed.changed().await.is_ok() {
                for notification in self.list_changes() {
                    let _ = context.sink().send(notification).await;
                }
            }
        };
        tokio::select! { () = tell => {}, () = context.cancelled() => {}, () = self.0.over.cancelled() => {} }
        Ok(())
    }

    async fn on_initialized(&self, context: NotificationContext<RoleServer>) {
        let (mut changed, own, peer) = (self.0.changed.subscribe(), self.clone(), context.peer);
        tokio::spawn(async move {
            let look = std::time::Duration::from_secs(5);
            while !peer.is_transport_closed() && !own.0.over.is_cancelled() {
                if tokio::time::timeout(look, changed.changed()).await.is_ok() {
                    for notification in own.list_changes() {
                        let _ = peer.send_notification(notification).await;
                    }
                }
            }
        });
    }
}

/// One malformed item costs only itself.
fn readable<'a, T: DeserializeOwned>(items: impl Iterator<Item = &'a Value>) -> Vec<T> {
    items.filter_map(|item| redoubt_model::json::typed(item).ok()).collect()
}
