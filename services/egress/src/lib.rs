//! The network door: a proxy for HTTP, CONNECT, SOCKS5 and port forwards.

mod answers;
mod destination;
mod forward;
mod headers;
pub mod hello;
mod inject;
mod metering;
mod mint;
mod opened;
mod proxy;
mod request;
mod resolve;
pub mod scrub;
mod shown;
mod sniff;
pub mod socks;
mod tap;
mod tunnel;
mod upstream;
pub mod websocket;

use std::sync::Arc;

use anyhow::Result;
use redoubt_chassis::{
    Node, access,
    link::{Frames, Link},
    web::Verifier,
};
use redoubt_enforcer::Enforcer;
use redoubt_gate::Gate;
use redoubt_model::{identity::Service, record::kind};
use redoubt_proto::{Frame, RunUsage, UsageRequest, egress_server};
use tonic::{Request, Response, Status, Streaming};

use crate::proxy::{Origin, Proxy};

struct Egress {
    gate: Arc<Gate>,
    outside: Arc<Outside>,
}

/// What every connection uses to reach the outside, and to stand in for it.
struct Outside {
    resolver: resolve::Resolver,
    verifier: Verifier,
    mint: mint::Mint,
    memory: metering::Memory,
}

#[tonic::async_trait]
impl egress_server::Egress for Egress {
    type CarryStream = Frames;

    async fn carry(&self, request: Request<Streaming<Frame>>) -> Result<Response<Frames>, Status> {
        let is_gateway = access::calling_service(&request)? == Service::Gateway;
        let (open, link, sideband, frames) = Link::accept(request.into_inner()).await?;
        let caller = self.gate.identify(&open)?.launched_from(sideband.clone());
        let is_remote =
            caller.profile.tool_servers.get(&open.tool_server).is_some_and(|it| it.url.is_some());
        if is_gateway != is_remote {
            return Err(Status::permission_denied(
                "the gateway speaks for remote tool servers, and no one else does",
            ));
        }
        let origin = Origin::Sandbox { tool_server: open.tool_server, runner: sideband.clone() };
        let proxy = Arc::new(Proxy {
            caller: caller.clone(),
            origin,
            is_remote,
            outside: self.outside.clone(),
        });
        tokio::spawn(async move {
            caller
                .attend(
                    kind::EGRESS,
                    async { _ = Box::pin(proxy.serve(link, &open.forward)).await },
                    sideband,
                )
                .await
        });
        Ok(Response::new(frames))
    }

    async fn take_usage(
        &self,
        request: Request<UsageRequest>,
    ) -> Result<Response<RunUsage>, Status> {
        self.gate.take_usage(request.get_ref()).await.map(Response::new)
    }
}

pub async fn serve(node: Arc<Node>) -> Result<()> {
    let enforcer = Enforcer::open(&node)?;
    let outside = Arc::new(Outside {
        resolver: resolve::Resolver::new(&node.config.dns),
        verifier: Verifier::new(&node.config)?,
        mint: mint::Mint::new(node.clone()),
        memory: metering::Memory::default(),
    });
    let (gate, shared) = (Gate::new(node.clone(), enforcer.clone()), outside.clone());
    let outsider = move |caller, shown, connection| {
        let proxy = Proxy {
            caller,
            origin: Origin::Outside(shown),
            is_remote: false,
            outside: shared.clone(),
        };
        Box::pin(Arc::new(proxy).serve(connection, ""))
    };
    gate.open_token_door(outsider, None).await?;
    let routes = enforcer.start(Some(gate.clone()));
    node.serve(
        routes
            .add_service(egress_server::EgressServer::new(Egress { gate: gate.clone(), outside })),
        gate.close(),
    )
    .await
}
