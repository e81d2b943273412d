//! Carries a sandbox's connections to the doors. Which listener a connection came from is its
//! identity, so the workload needs no token.

use std::{sync::Arc, time::Duration};

use redoubt_chassis::{
    link::{Broken, Link, pump},
    net,
    replicas::Replicas,
};
use redoubt_model::{identity::Service, policy::rule, record::kind};
use redoubt_proto::{Open, egress_client::EgressClient, gateway_client::GatewayClient};
use rustix::net::sockopt::set_socket_linger;
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    task::JoinSet,
    time::timeout,
};
use tonic::{Response, Status};

use crate::{Runner, run::Run};

/// For each door of each sandbox. Further connections wait in the listener's queue.
const MAX_CONNECTIONS: usize = 1024;
const LINGER_LIMIT: Duration = Duration::from_secs(5);
const OPEN_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Door {
    pub runner: Arc<Runner>,
    pub run: Arc<Run>,
    pub service: Service,
    /// Whose sandbox this is; empty for the workload's.
    pub tool_server: String,
}

impl Door {
    /// Never returns. Dropping it cuts every connection.
    pub async fn serve_all(self, listeners: impl IntoIterator<Item = (TcpListener, String)>) {
        let each = listeners.into_iter().map(|(listener, forward)| self.serve(listener, forward));
        futures::future::join_all(each).await;
    }

    async fn serve(&self, listener: TcpListener, forward: String) {
        let (slots, mut connections) = (Arc::new(Semaphore::new(MAX_CONNECTIONS)), JoinSet::new());
        loop {
            let (client, slot) = net::accept(&listener, &slots).await;
            while connections.try_join_next().is_some() {}
            let (door, forward) = (self.clone(), forward.clone());
            connections.spawn(async move {
                let (token, pass) = door.run.credentials();
                // Reset unless it ends in good order, so that a cut never looks like a whole answer.
                let _ = set_socket_linger(&client, Some(Duration::ZERO));
                let _ = pass.guard(Box::pin(door.carry(client, token, forward))).await;
                drop(slot);
            });
        }
    }

    /// Opens a connection and sends nothing, which has the gateway start the run's tool servers, and
    /// shows it the newest token. Says whether a gateway answered.
    pub async fn knock(&self) -> bool {
        let Ok(mut link) = self.open(self.run.credentials().0, String::new()).await else {
            return false;
        };
        let _ = link.shutdown().await;
        let _ = timeout(LINGER_LIMIT, link.drain()).await;
        true
    }

    /// Shows the newest token to each proxy, for the connections that are open there. Those of a remote
    /// tool server may be at any of them.
    pub async fn knock_at_proxies(&self) {
        let (token, profile) = (self.run.credentials().0, self.run.launch.profile.clone());
        let open = Open { token, profile, ..Open::default() };
        let knock = |channel| {
            Link::open(open.clone(), async |frames| EgressClient::new(channel).carry(frames).await)
        };
        futures::future::join_all(
            self.runner.node.channels(Service::Egress).into_iter().map(knock),
        )
        .await;
    }

    async fn open(&self, token: String, forward: String) -> Result<Link, Status> {
        let node = &self.runner.node;
        let open = Open {
            token,
            forward,
            profile: self.run.launch.profile.clone(),
            tool_server: self.tool_server.clone(),
            runner_address: node.address.to_string(),
        };
        // Runs are spread over the replicas, and each stays with its own until that one is silent.
        let spread = |door| Replicas::new(node.channels(door), usize::from(rand::random::<u16>()));
        let [gateway, egress] =
            self.run.doors.get_or_init(|| [Service::Gateway, Service::Egress].map(spread));
        let is_gateway = self.service == Service::Gateway;
        let dial = |channel| {
            let open = open.clone();
            async move {
                let opened = if is_gateway {
                    Link::open(open, async |frames| GatewayClient::new(channel).carry(frames).await)
                        .await
                } else {
                    Link::open(open, async |frames| EgressClient::new(channel).carry(frames).await)
                        .await
                };
                opened.map(Response::new)
            }
        };
        let (mut link, _) =
            if is_gateway { gateway } else { egress }.call(OPEN_LIMIT, dial).await?;
        if !is_gateway {
            self.run.used_proxies.note(egress);
        }
        let run = self.run.clone();
        link.on_notice(move |notice| run.hear(notice));
        Ok(link)
    }

    async fn carry(&self, mut client: TcpStream, token: String, forward: String) {
        let speaks_http = forward.is_empty();
        let _ = client.set_nodelay(true);
        let mut link = match self.open(token, forward).await {
            Ok(link) => link,
            Err(status) => return self.turn_away(client, &status, speaks_http).await,
        };
        let ((mut from_client, to_client), (from_door, to_door)) =
            (client.split(), tokio::io::split(&mut link));
        let outward = async {
            match pump(&mut from_client, to_door).await {
                // A door that has stopped reading may still have an answer to deliver.
                Err(Broken::Writer(_)) => discard(from_client).await,
                other => other?,
            }
            Ok(())
        };
        if tokio::try_join!(outward, pump(from_door, to_client)).is_ok() {
            let _ = set_socket_linger(&client, None);
            drop(client);
            // Hanging up first could discard the end of an upload that the door has yet to read.
            link.drain().await;
        }
    }

    /// But for a port forward, the workload can be told why.
    async fn turn_away(&self, mut client: TcpStream, status: &Status, speaks_http: bool) {
        let (recorder, reason) = (
            &self.runner.node.recorder,
            format!("{} is not answering: {}", self.service, status.message()),
        );
        let record = recorder.record(
            if self.service == Service::Gateway { kind::TOOL } else { kind::EGRESS },
            "unread request",
        );
        recorder.keep_refusal(
            record.in_run(self.run.credentials().1.token()).denied(rule::DOOR_UNAVAILABLE, &reason),
        );
        if !speaks_http {
            return;
        }
        let body = format!("Redoubt refused this: {reason}. Wait, then try again.\n");
        let head = format!(
            "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\nredoubt-rule: {}\r\ncontent-length: {}\r\n\r\n",
            rule::DOOR_UNAVAILABLE,
            body.len()
        );
        let _ = client.write_all((head + &body).as_bytes()).await;
        let _ = client.shutdown().await;
        let _ = set_socket_linger(&client, None);
        discard(client).await;
    }
}

/// Closing a socket with unread input resets it, which could destroy an answer on its way.
async fn discard(mut input: impl tokio::io::AsyncRead + Unpin) {
    let _ = timeout(LINGER_LIMIT, tokio::io::copy(&mut input, &mut tokio::io::sink())).await;
}
