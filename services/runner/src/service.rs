//! The runner's RPCs.

use std::{sync::Arc, time::Duration};

use redoubt_chassis::{
    access::Caller,
    link::{Frames, Link},
};
use redoubt_init::protocol::Order;
use redoubt_model::{identity::Role, record::kind, text::clip};
use redoubt_proto::{
    self as proto, ApplyRequest, ApplyResponse, Changes, ControlRequest, ControlResponse, Ending,
    Frame, LaunchInput, ListKeptRequest, ListKeptResponse, ListRequest, ListResponse, LogsRequest,
    ReissueRequest, RemoveKeptRequest, RunEvent, RunRequest, UndoResponse, control_request,
    launch_input, runner_server,
};
use rustix::process::Signal;
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use crate::{
    Runner, launch,
    run::{Cause, Run, State},
    tool_server::ToolServer,
    workspace,
};

const CALL_LIMIT: Duration = Duration::from_secs(10);

pub struct Service(pub Arc<Runner>);

type Stream<T> = ReceiverStream<Result<T, Status>>;

/// Even if the caller hangs up.
async fn to_its_end<T: Send + 'static>(
    work: impl Future<Output = Result<T, Status>> + Send + 'static,
) -> Result<Response<T>, Status> {
    tokio::spawn(work)
        .await
        .map_err(|error| Status::internal(error.to_string()))?
        .map(Response::new)
}

impl Service {
    /// The run, if the caller is an operator over it.
    fn run<T>(&self, request: &Request<T>, id: &str) -> Result<(Arc<Run>, Caller), Status> {
        let unknown = || {
            Status::not_found(format!(
                "this runner knows no run {:?}; `redoubt ps --all` lists them",
                clip(id, 64)
            ))
        };
        let (caller, run) = (Caller::of(request)?, self.0.runs.get(id).ok_or_else(unknown)?);
        caller.require(&self.0.node, Role::Operator, &run.scope)?;
        Ok((run, caller))
    }
}

#[tonic::async_trait]
impl runner_server::Runner for Service {
    type LaunchStream = Stream<RunEvent>;
    type LogsStream = Stream<proto::Output>;
    type OpenToolServerStream = Frames;
    type ServeStream = Stream<RunEvent>;
    type EnterStream = Frames;

    async fn launch(
        &self,
        request: Request<Streaming<LaunchInput>>,
    ) -> Result<Response<Self::LaunchStream>, Status> {
        let (caller, mut input) = (Caller::of(&request)?, request.into_inner());
        let first = timeout(CALL_LIMIT, input.message()).await.unwrap_or(Ok(None))?;
        let Some(LaunchInput { kind: Some(launch_input::Kind::Launch(first)) }) = first else {
            return Err(Status::invalid_argument("the stream must start with `launch`"));
        };
        let (events, stream) = mpsc::channel(8);
        tokio::spawn(launch::launch(self.0.clone(), caller, first, input, events));
        Ok(Response::new(ReceiverStream::new(stream)))
    }

    async fn serve(
        &self,
        request: Request<proto::ServeRequest>,
    ) -> Result<Response<Self::ServeStream>, Status> {
        let (proto::ServeRequest { issued, launch }, (events, stream)) =
            (request.into_inner(), mpsc::channel(8));
        tokio::spawn(launch::serve(
            self.0.clone(),
            launch.unwrap_or_default(),
            issued.unwrap_or_default(),
            events,
        ));
        Ok(Response::new(ReceiverStream::new(stream)))
    }

    async fn enter(&self, request: Request<Streaming<Frame>>) -> Result<Response<Frames>, Status> {
        let (open, link, router, frames) = Link::accept(request.into_inner()).await?;
        let claims = self
            .0
            .node
            .trust
            .run_token(&open.token)
            .map_err(|error| Status::unauthenticated(format!("{error:#}")))?;
        let run = self
            .0
            .runs
            .get_live(&claims.run)
            .ok_or_else(|| Status::not_found("the run is over"))?;
        let port = run
            .profile
            .ingress
            .ok_or_else(|| Status::permission_denied("its profile grants no ingress"))?
            .port;
        tokio::spawn(crate::ingress::carry(run, port, link, router));
        Ok(Response::new(frames))
    }

    async fn control(
        &self,
        request: Request<ControlRequest>,
    ) -> Result<Response<ControlResponse>, Status> {
        let (run, caller) = self.run(&request, &request.get_ref().run)?;
        let invalid = || Status::invalid_argument("that is no signal, size or output");
        match request.into_inner().kind.ok_or_else(invalid)? {
            control_request::Kind::Signal(signal) => {
                if [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT]
                    .map(Signal::as_raw)
                    .contains(&signal)
                {
                    run.end_if_suspended(&caller.person.name);
                }
                let order = Order::Signal(signal.try_into().map_err(|_| invalid())?);
                if let Some(workload) = run.sandboxes().first() {
                    workload.send(order);
                }
            }
            control_request::Kind::Resize(size) => {
                let (rows, columns) = size
                    .rows
                    .try_into()
                    .ok()
                    .zip(size.columns.try_into().ok())
                    .ok_or_else(invalid)?;
                run.output.resize(rows, columns);
            }
            control_request::Kind::CloseOutput(fd) => {
                run.output.unread.get((fd as usize).wrapping_sub(1)).ok_or_else(invalid)?.cancel();
            }
        }
        Ok(Response::new(ControlResponse {}))
    }

    async fn list(&self, request: Request<ListRequest>) -> Result<Response<ListResponse>, Status> {
        let (person, mut runs) = (Caller::of(&request)?.person, self.0.runs.all());
        runs.retain(|run| {
            person.sees(&run.scope) && (request.get_ref().ended || !run.gone.is_cancelled())
        });
        runs.sort_by_key(|run| run.started);
        let row = |run: &Arc<Run>| proto::Run { runner: self.0.node.id(), ..run.row() };
        Ok(Response::new(ListResponse { runs: runs.iter().map(row).collect() }))
    }

    async fn logs(
        &self,
        request: Request<LogsRequest>,
    ) -> Result<Response<Self::LogsStream>, Status> {
        let ((run, _), follow) =
            (self.run(&request, &request.get_ref().run)?, request.get_ref().follow);
        let ((to, stream), mut tail) = (mpsc::channel(8), run.output.tail.subscribe());
        // What a run printed last may still be in its pipes.
        let follow = follow || run.launch.detach && run.over.is_cancelled();
        tokio::spawn(async move {
            let mut next = 0;
            loop {
                let complete = tail.borrow_and_update().complete;
                let (pieces, after) = tail.borrow().since(next);
                next = after;
                for piece in pieces {
                    let _ = to.send(Ok(piece)).await;
                }
                if complete || !follow {
                    break;
                }
                tokio::select! { Ok(()) = tail.changed() => {}, () = to.closed() => break }
            }
        });
        Ok(Response::new(ReceiverStream::new(stream)))
    }

    async fn wait(&self, request: Request<RunRequest>) -> Result<Response<Ending>, Status> {
        Ok(Response::new(self.run(&request, &request.get_ref().run)?.0.ended().await))
    }

    /// Stopping does not wait for its record.
    async fn stop(&self, request: Request<RunRequest>) -> Result<Response<Ending>, Status> {
        let (run, caller) = self.run(&request, &request.get_ref().run)?;
        if run.state() != State::Ended {
            run.end(Cause::Stopped { by: caller.person.name.clone() });
            let recorder = &self.0.node.recorder;
            let record = recorder.record(kind::STOP, &run.id).in_run(run.credentials().1.token());
            recorder.keep(record.by(&caller.person.name, &run.scope).allowed_as(Role::Operator));
        }
        let stuck = |_| {
            Status::aborted(
                "the run was sent SIGKILL and has not ended; a process is stuck in the kernel",
            )
        };
        timeout(CALL_LIMIT, run.ended()).await.map(Response::new).map_err(stuck)
    }

    async fn resume(&self, request: Request<RunRequest>) -> Result<Response<proto::Run>, Status> {
        let (run, caller) = self.run(&request, &request.get_ref().run)?;
        if run.state() != State::Paused {
            return Err(Status::failed_precondition(format!(
                "it is {}, and only a paused run can be resumed",
                run.row().state
            )));
        }
        let request = ReissueRequest {
            authorization: caller.jwt,
            token: run.credentials().0,
            to_apply: false,
            message: caller.message,
            runner: self.0.node.id(),
        };
        let (token, pass) = crate::renewal::reissue(&self.0, &request).await?;
        run.resume_with(token, pass);
        Ok(Response::new(run.row()))
    }

    async fn diff(&self, request: Request<RunRequest>) -> Result<Response<Changes>, Status> {
        workspace::diff(&self.0, &Caller::of(&request)?, request.into_inner())
            .await
            .map(Response::new)
    }

    async fn apply(
        &self,
        request: Request<ApplyRequest>,
    ) -> Result<Response<ApplyResponse>, Status> {
        let (runner, caller) = (self.0.clone(), Caller::of(&request)?);
        to_its_end(async move { workspace::apply(&runner, caller, request.into_inner()).await })
            .await
    }

    async fn undo(&self, request: Request<RunRequest>) -> Result<Response<UndoResponse>, Status> {
        let (runner, caller) = (self.0.clone(), Caller::of(&request)?);
        to_its_end(async move { workspace::undo(&runner, &caller, request.into_inner()).await })
            .await
    }

    async fn list_kept(
        &self,
        request: Request<ListKeptRequest>,
    ) -> Result<Response<ListKeptResponse>, Status> {
        let kept = workspace::kept::list(self.0.clone(), Caller::of(&request)?).await?;
        Ok(Response::new(ListKeptResponse { kept }))
    }

    async fn remove_kept(
        &self,
        request: Request<RemoveKeptRequest>,
    ) -> Result<Response<ControlResponse>, Status> {
        workspace::kept::remove(&self.0, &Caller::of(&request)?, &request.get_ref().id).await?;
        Ok(Response::new(ControlResponse {}))
    }

    async fn discard(
        &self,
        request: Request<RunRequest>,
    ) -> Result<Response<ControlResponse>, Status> {
        workspace::discard(&self.0, &Caller::of(&request)?, &request.get_ref().run).await?;
        Ok(Response::new(ControlResponse {}))
    }

    async fn open_tool_server(
        &self,
        request: Request<Streaming<Frame>>,
    ) -> Result<Response<Frames>, Status> {
        let (open, link, sideband, frames) = Link::accept(request.into_inner()).await?;
        let claims = self
            .0
            .node
            .trust
            .run_token(&open.token)
            .map_err(|error| Status::unauthenticated(format!("{error:#}")))?;
        let (runner, pass) = (self.0.clone(), self.0.enforcer.pass(claims));
        let run = runner.runs.get(&pass.token().run).filter(|_| pass.token().unsandboxed.is_none());
        if run.is_none() && pass.token().unsandboxed.is_none() {
            return Err(Status::not_found("the run is over"));
        }
        tokio::spawn(async move {
            let run = match run {
                Some(run) => Ok(run),
                None => launch::host_tools(&runner, &open, &pass).await,
            };
            match run {
                Ok(run) => {
                    ToolServer { runner, run, name: open.tool_server }
                        .serve(pass, link, sideband)
                        .await
                }
                Err(status) => {
                    tracing::warn!(
                        "no tool server starts for {}: {}",
                        pass.token().run,
                        status.message()
                    );
                    sideband.end().await;
                    let _ = timeout(CALL_LIMIT, sideband.closed()).await;
                }
            }
        });
        Ok(Response::new(frames))
    }
}
