//! Renews runs' tokens, so that a run can outlast any number of them.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use redoubt_enforcer::Pass;
use redoubt_model::{freeze::Verdict, identity::Service};
use redoubt_proto::{ExtendRequest, ReissueRequest, release_client::ReleaseClient};
use tonic::Status;

use crate::{Runner, doors::Door};

/// Timers stop while a machine sleeps, so the clock is read often.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const CALL_LIMIT: Duration = Duration::from_secs(10);

/// A token that lists the freezes so far, which takes a person's word.
pub async fn reissue(runner: &Runner, request: &ReissueRequest) -> Result<(String, Pass), Status> {
    let reissue = |channel, request| async { ReleaseClient::new(channel).reissue(request).await };
    runner
        .take_token(runner.node.replicas(Service::Release).send(CALL_LIMIT, request, reissue).await)
}

pub async fn renew_for_ever(runner: Arc<Runner>) {
    let (release, mut failing) = (runner.node.replicas(Service::Release), false);
    loop {
        tokio::time::sleep(LOOK_INTERVAL).await;
        for run in runner.runs.live() {
            let (token, pass) = run.credentials();
            if !pass.token().is_due(Timestamp::now()) || pass.verdict() != Verdict::Go {
                continue;
            }
            let extend =
                |channel, request| async { ReleaseClient::new(channel).extend(request).await };
            let request = ExtendRequest { token, runner: runner.node.id() };
            let renewed = runner.take_token(release.send(CALL_LIMIT, &request, extend).await);
            let was_failing = std::mem::replace(&mut failing, renewed.is_err());
            match renewed {
                Ok((token, pass)) => {
                    run.renew(token, pass);
                    if run.doors.get().is_some() {
                        let gateway = Door {
                            runner: runner.clone(),
                            run,
                            service: Service::Gateway,
                            tool_server: String::new(),
                        };
                        tokio::spawn(async move {
                            tokio::join!(gateway.knock(), gateway.knock_at_proxies())
                        });
                    }
                }
                Err(_) if was_failing => {}
                Err(status) => {
                    tracing::warn!("{}'s token is not renewed: {}", run.id, status.message())
                }
            }
        }
    }
}
