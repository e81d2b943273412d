//! The tool door: MCP over streamable HTTP, in front of a run's stdio tool servers.

mod catalog;
mod endpoint;
mod handler;
mod intake;
mod stdio;
mod supervisor;
mod toolbox;

use std::sync::Arc;

use anyhow::Result;
use redoubt_chassis::{
    Node,
    link::{Frames, Link},
};
use redoubt_enforcer::Enforcer;
use redoubt_gate::Gate;
use redoubt_model::record::kind;
use redoubt_proto::{Frame, gateway_server};
use tonic::{Request, Response, Status, Streaming};

struct Gateway {
    gate: Gate,
    toolboxes: toolbox::Toolboxes,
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
        let toolbox = self.toolboxes.of(caller.clone(), open);
        tokio::spawn(async move {
            caller.attend(kind::TOOL, endpoint::serve(link, toolbox), sideband).await
        });
        Ok(Response::new(frames))
    }
}

pub async fn serve(node: Arc<Node>) -> Result<()> {
    let enforcer = Enforcer::open(&node)?;
    let gateway = Gateway {
        gate: Gate::new(node.clone(), enforcer.clone()),
        toolboxes: toolbox::Toolboxes::new(node.clone()),
    };
    node.serve(
        enforcer.start(None).add_service(gateway_server::GatewayServer::new(gateway)),
        async {},
    )
    .await
}
