//! The RPCs of `monitor`.

use std::sync::Arc;

use redoubt_chassis::access::Caller;
use redoubt_proto::{
    Alert, AlertsRequest, AlertsResponse, Episode, Foresight, MonitorState, PulseRequest,
    RecordedEpisode, ReportResponse, ReviewRequest, Telemetry, WorldSample, monitor_server,
};
use tonic::{Request, Response, Status};

use crate::Monitor;

type Answer<T> = Result<Response<T>, Status>;

pub struct Service(pub(crate) Arc<Monitor>);

#[tonic::async_trait]
impl monitor_server::Monitor for Service {
    async fn pulse(&self, _: Request<PulseRequest>) -> Answer<MonitorState> {
        let config = &self.0.node.config;
        Ok(Response::new(MonitorState {
            live_ms: if self.0.is_live() { config.lease.0.as_millis() as u64 } else { 0 },
            scopes: self.0.scopes().iter().map(ToString::to_string).collect(),
            judges: config.judges.keys().cloned().collect(),
        }))
    }

    async fn state(&self, request: Request<PulseRequest>) -> Answer<MonitorState> {
        self.pulse(request).await
    }

    async fn report(&self, request: Request<Telemetry>) -> Answer<ReportResponse> {
        let run = self.0.node.trust.run_token(&request.get_ref().token);
        self.0.foresee(
            &run.map_err(|error| Status::invalid_argument(error.to_string()))?,
            request.get_ref(),
        );
        Ok(Response::new(ReportResponse {}))
    }

    async fn watch(&self, request: Request<WorldSample>) -> Answer<Foresight> {
        Ok(Response::new(Foresight {
            stop: self.0.watch(&Caller::of(&request)?, request.into_inner())?,
        }))
    }

    async fn conclude(&self, request: Request<Episode>) -> Answer<RecordedEpisode> {
        Ok(Response::new(RecordedEpisode {
            index: self.0.conclude(&Caller::of(&request)?, request.into_inner()).await?,
        }))
    }

    async fn alerts(&self, request: Request<AlertsRequest>) -> Answer<AlertsResponse> {
        Ok(Response::new(AlertsResponse {
            alerts: self.0.alerts(&Caller::of(&request)?.person, 0).await?,
        }))
    }

    async fn review(&self, request: Request<ReviewRequest>) -> Answer<Alert> {
        self.0.review(&Caller::of(&request)?, request.into_inner()).await.map(Response::new)
    }
}
