//! The RPCs of an interlock.

use std::{sync::Arc, time::Duration};

use redoubt_chassis::{
    access::{self, Caller},
    link::{Frames, Link},
};
use redoubt_model::{
    identity::Role,
    record::{Record, kind},
    scope::Scope,
    text::clip,
};
use redoubt_proto::{Frame, RigRequest, RigState, StageRequest, interlock_server};
use redoubt_rig::{Cause, stage::Plan};
use serde_json::json;
use tonic::{Code, Request, Response, Status, Streaming};

use crate::{device::Device, tools};

const SETTLE_LIMIT: Duration = Duration::from_secs(10);

type Answer<T> = Result<Response<T>, Status>;

pub struct Service(pub Arc<Device>);

impl Service {
    fn answer(&self) -> Answer<RigState> {
        self.0.act(|_| {});
        let mut state = self.0.rig.lock().interlock.state();
        state["id"] = self.0.node.id().into();
        Ok(Response::new(RigState { state: state.to_string() }))
    }

    /// The record of what a person with `role` over the rig is about to do.
    fn allow<T>(&self, request: &Request<T>, role: Role, what: &str) -> Result<Record, Status> {
        let (caller, Device { node, config, .. }) = (Caller::of(request)?, &*self.0);
        caller.require(node, role, &config.scope)?;
        let record =
            node.recorder.record(kind::DEVICE, what).by(&caller.person.name, &config.scope);
        Ok(record.allowed_as(role).with("device", node.id()))
    }
}

#[tonic::async_trait]
impl interlock_server::Interlock for Service {
    type CarryStream = Frames;

    async fn carry(&self, request: Request<Streaming<Frame>>) -> Answer<Frames> {
        let ((open, link, _, frames), node) =
            (Link::accept(request.into_inner()).await?, &self.0.node);
        let token = node
            .trust
            .run_token(&open.token)
            .map_err(|error| Status::invalid_argument(error.to_string()))?;
        let own = &self.0.config.scope;
        if !own.covers(&token.scope) || token.has_expired(jiff::Timestamp::now()) {
            // An expired token can be renewed, and a scope stays.
            let code = if own.covers(&token.scope) {
                Code::Unauthenticated
            } else {
                Code::PermissionDenied
            };
            let status = Status::new(code, format!("this rig serves only live runs within {own}"));
            return Err(access::refuse(
                node,
                "Interlock/Carry",
                &token.launched_by,
                &token.scope,
                status,
            ));
        }
        tokio::spawn(tools::serve(self.0.clone(), self.0.enforcer.pass(token), link));
        Ok(Response::new(frames))
    }

    async fn state(&self, request: Request<RigRequest>) -> Answer<RigState> {
        match Caller::of(&request)?
            .person
            .scopes
            .iter()
            .any(|own| own.overlaps(&self.0.config.scope))
        {
            true => self.answer(),
            false => Err(Status::permission_denied("this rig is outside your scopes")),
        }
    }

    async fn reset(&self, request: Request<RigRequest>) -> Answer<RigState> {
        let record = self
            .allow(&request, Role::Operator, "reset")?
            .with("reason", clip(&request.get_ref().reason, 1000));
        let refusal = |cause: Cause| {
            Status::failed_precondition(format!(
                "nothing is reset, since {}; see `redoubt pi status`",
                cause.reason()
            ))
        };
        let (trips, last_trip) = self
            .0
            .act(|rig| {
                rig.interlock
                    .may_reset()
                    .map(|()| (rig.interlock.state()["trips"].take(), rig.interlock.last_trip))
            })
            .map_err(refusal)?;
        let committed = self.0.node.recorder.commit(record.with("trips", trips)).await;
        committed.map_err(|error| {
            Status::unavailable(format!("nothing is reset, since that cannot be recorded: {error}"))
        })?;
        // Only what the record names is cleared. The `permission` record that follows says that it was.
        let reset =
            self.0.act(|rig| (rig.interlock.last_trip == last_trip).then(|| rig.interlock.reset()));
        reset
            .ok_or_else(|| Status::aborted("nothing is reset, since it tripped again meanwhile"))?
            .map_err(refusal)?;
        self.answer()
    }

    /// When it answers, the ledger has every record of the episode before.
    async fn stage(&self, request: Request<StageRequest>) -> Answer<RigState> {
        let record = self.allow(&request, Role::Owner, "stage")?;
        if !self.0.config.study {
            return Err(Status::failed_precondition(
                "this rig takes part in no study; write study = true in its file",
            ));
        }
        let plan = request.get_ref().plan.as_deref().map(serde_json::from_str::<Plan>).transpose();
        let plan = plan.map_err(|error| Status::invalid_argument(error.to_string()))?;
        plan.iter()
            .try_for_each(|it| Scope::ALL.child(&it.episode).map(drop))
            .map_err(Status::invalid_argument)?;
        self.0.act(|rig| rig.interlock.stop("study"));
        self.0.hand_over();
        let recorder = &self.0.node.recorder;
        if !recorder.settle(recorder.keep(record.with("plan", json!(plan))), SETTLE_LIMIT).await {
            return Err(Status::unavailable("the rig's records do not reach the ledger"));
        }
        self.0.act(|rig| rig.interlock.stage(plan));
        self.answer()
    }
}
