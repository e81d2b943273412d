//! The network door: an HTTP proxy for CONNECT and plain requests.

mod destination;
mod forward;
mod hello;
mod proxy;
mod resolve;
mod tunnel;
mod upstream;

use std::sync::Arc;

use anyhow::Result;
use redoubt_chassis::{
    Node,
    link::{Frames, Link},
};
use redoubt_enforcer::Enforcer;
use redoubt_gate::Gate;
use redoubt_model::record::kind;
use redoubt_proto::{Frame, egress_server};
use tonic::{Request, Response, Status, Streaming};

struct Egress {
    gate: Gate,
    resolver: Arc<resolve::Resolver>,
}

#[tonic::async_trait]
impl egress_server::Egress for Egress {
    type CarryStream = Frames;

    async fn carry(&self, request: Request<Streaming<Frame>>) -> Result<Response<Frames>, Status> {
        let (open, link, sideband, frames) = Link::accept(request.into_inner()).await?;
        let caller = self.gate.identify(&open)?;
        let proxy = proxy::Proxy::new(
            caller.clone(),
            open.tool_server,
            self.resolver.clone(),
            sideband.clone(),
        );
        tokio::spawn(async move { caller.attend(kind::EGRESS, proxy.serve(link), sideband).await });
        Ok(Response::new(frames))
    }
}

pub async fn serve(node: Arc<Node>) -> Result<()> {
    let enforcer = Enforcer::open(&node)?;
    let resolver = Arc::new(resolve::Resolver::new(&node.config.dns));
    let egress = Egress { gate: Gate::new(node.clone(), enforcer.clone()), resolver };
    node.serve(enforcer.start(None).add_service(egress_server::EgressServer::new(egress)), async {})
        .await
}
