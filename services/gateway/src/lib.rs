//! The tool door: MCP and gRPC, in front of a run's tool servers.

mod bridge;
mod builtin;
mod call;
mod catalog;
mod endpoint;
mod grpc;
mod handler;
mod intake;
mod judge;
mod links;
mod remote;
mod request_id;
mod results;
mod sessions;
mod stdio;
mod supervisor;
mod toolbox;
mod upstream;

use std::sync::Arc;

use anyhow::Result;
use futures::FutureExt;
use redoubt_chassis::{
    Node,
    link::{Frames, Link},
    net::Address,
};
use redoubt_enforcer::Enforcer;
use redoubt_gate::{Gate, token_door::Shown};
use redoubt_model::record::kind;
use redoubt_proto::{Frame, gateway_server};
use tonic::{Request, Response, Status, Streaming};

struct Gateway {
    gate: Arc<Gate>,
    toolboxes: Arc<toolbox::Toolboxes>,
}

#[tonic::async_trait]
impl gateway_server::Gateway for Gateway {
    type CarryStream = Frames;

    async fn carry(&self, request: Request<Streaming<Frame>>) -> Result<Response<Frames>, Status> {
        let (open, link, sideband, frames) = Link::accept(request.into_inner()).await?;
        let caller = self.gate.identify(&open)?;
        if !open.tool_server.is_empty() {
            return Err(Status::permission_denied("a tool server may not call tools"));
        }
        let toolbox =
            self.toolboxes.of(caller.clone(), Some(Address::announced(&open.runner_address)));
        tokio::spawn(async move {
            caller
                .attend(
                    kind::TOOL,
                    async { _ = endpoint::serve(link, toolbox, None).await },
                    sideband,
                )
                .await
        });
        Ok(Response::new(frames))
    }
}

pub async fn serve(node: Arc<Node>) -> Result<()> {
    let enforcer = Enforcer::open(&node)?;
    let gate = Gate::new(node.clone(), enforcer.clone());
    let toolboxes = Arc::new(toolbox::Toolboxes::new(node.clone()));
    let shared = toolboxes.clone();
    let outsider = move |caller, shown: Shown, connection| {
        endpoint::serve(connection, shared.of(caller, None), Some(shown))
    };
    let (own, shared) = (gate.clone(), toolboxes.clone());
    let http2 = move |socket| grpc::serve_outsiders(socket, own.clone(), shared.clone()).boxed();
    gate.open_token_door(outsider, Some(Arc::new(http2))).await?;
    let routes = enforcer.start(Some(gate.clone()));
    let gateway = gateway_server::GatewayServer::new(Gateway { gate: gate.clone(), toolboxes });
    node.serve(routes.add_service(gateway), gate.close()).await
}
