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

use crate::proxy::{Origin, Proxy};

struct Egress {
    gate: Arc<Gate>,
    resolver: Arc<resolve::Resolver>,
}

#[tonic::async_trait]
impl egress_server::Egress for Egress {
    type CarryStream = Frames;

    async fn carry(&self, request: Request<Streaming<Frame>>) -> Result<Response<Frames>, Status> {
        let (open, link, sideband, frames) = Link::accept(request.into_inner()).await?;
        let caller = self.gate.identify(&open)?;
        let origin = Origin::Sandbox { tool_server: open.tool_server, runner: sideband.clone() };
        let proxy = Proxy::new(caller.clone(), origin, self.resolver.clone());
        tokio::spawn(async move {
            caller.attend(kind::EGRESS, async { _ = proxy.serve(link).await }, sideband).await
        });
        Ok(Response::new(frames))
    }
}

pub async fn serve(node: Arc<Node>) -> Result<()> {
    let enforcer = Enforcer::open(&node)?;
    let resolver = Arc::new(resolve::Resolver::new(&node.config.dns));
    let (gate, shared) = (Gate::new(node.clone(), enforcer.clone()), resolver.clone());
    let outsider = move |caller, shown, connection| {
        let proxy = Proxy::new(caller, Origin::Outside(shown), shared.clone());
        async move { proxy.serve(connection).await }
    };
    gate.open_token_door(outsider).await?;
    let routes = enforcer.start(Some(gate.clone()));
    node.serve(
        routes.add_service(egress_server::EgressServer::new(Egress { gate, resolver })),
        async {},
    )
    .await
}
