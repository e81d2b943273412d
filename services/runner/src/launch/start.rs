//! The ways that a run comes to start: a person launches it, it shadows one that they did, or the router
//! wants it.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use redoubt_chassis::{
    access::Caller,
    random_hex,
    telemetry::{Span, SpanKind},
};
use redoubt_proto::{IssuedToken, Launch, LaunchInput, launch_input};
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use super::{
    Input, live,
    prepare::{admit, prepare},
};
use crate::{
    Runner,
    output::Events,
    run::{Cause, Run},
};

/// How far a shadow may fall behind in reading, and how long it may outlive its original.
const SHADOW_PIECES: usize = 256;
const SHADOW_LIMIT: Duration = Duration::from_secs(3600);

/// How long a task waits for its shadow to be ready, before it starts without one.
const COPY_LIMIT: Duration = Duration::from_secs(10);

fn span(runner: &Runner, launch: &Launch) -> Span {
    let name = launch.route.as_ref().map_or(launch.program(), |it| &it.alias);
    let name = redoubt_model::text::clip(name, 128).into_owned();
    let mut span = runner.node.traces.span(
        &format!("invoke_agent {name}"),
        SpanKind::Server,
        launch.traceparent.as_deref(),
    );
    span.set("gen_ai.operation.name", "invoke_agent");
    span.set("gen_ai.agent.name", name);
    span
}

pub async fn launch(
    runner: Arc<Runner>,
    caller: Caller,
    mut launch: Launch,
    input: Streaming<LaunchInput>,
    events: Events,
) {
    let mut span = span(&runner, &launch);
    let prepared = async {
        let mut issued = admit(&runner, caller, &mut launch, span.traceparent()).await?;
        let (shadow, attached) = (
            issued.shadow.take().map(|it| (launch.clone(), *it)),
            (!launch.detach).then_some(&events),
        );
        Ok((prepare(&runner, launch, issued, attached, &events).await?, shadow))
    };
    let (run, shadow) = match prepared.await {
        Ok(prepared) => prepared,
        Err(status) => {
            span.fail("refused");
            return drop(events.send(Err(status)).await);
        }
    };
    let bytes = |it| match it {
        Ok(LaunchInput { kind: Some(launch_input::Kind::Stdin(bytes)) }) => Some(bytes),
        _ => None,
    };
    let mut input = tokio_stream::StreamExt::map_while(input, bytes).boxed();
    if let Some((launch, issued)) = shadow {
        input = start_shadow(&runner, (&run, &events), launch, issued, input).await;
    }
    live(runner, run, input, events, span).await;
}

/// Before its original starts, so that both find the same files. Gives the original's input back.
async fn start_shadow(
    runner: &Arc<Runner>,
    (original, its_events): (&Arc<Run>, &Events),
    launch: Launch,
    issued: IssuedToken,
    input: Input,
) -> Input {
    let ((events, mut unheard), (copies, copied)) =
        (mpsc::channel(8), mpsc::channel(SHADOW_PIECES));
    let ((ready, prepared), own, salt) = (oneshot::channel(), runner.clone(), random_hex(16));
    let same_salt = salt.clone();
    tokio::spawn(async move {
        let Ok(shadow) = prepare(&own, launch, issued, None, &events).await else { return };
        shadow.output.digest_with(&same_salt);
        if ready.send(shadow.clone()).is_err() {
            shadow.end(Cause::Disconnected);
        }
        live(own, shadow, ReceiverStream::new(copied).boxed(), events, Span::default()).await;
    });
    let shadow = tokio::select! { prepared = timeout(COPY_LIMIT, prepared) => prepared.ok().and_then(Result::ok), () = original.over.cancelled() => None, () = its_events.closed() => None };
    let Some(shadow) = shadow else { return input };
    original.output.digest_with(&salt);
    let (original, own) = (original.clone(), shadow.clone());
    tokio::spawn(async move {
        let overdue = async {
            original.over.cancelled().await;
            // Otherwise its input may have been cut short.
            if !matches!(original.cause(), Some(Cause::Disconnected | Cause::Stopped { .. })) {
                tokio::time::sleep(SHADOW_LIMIT).await;
            }
        };
        tokio::select! { () = overdue => own.end(Cause::Disconnected), () = async { while unheard.recv().await.is_some() {} own.over.cancelled().await } => {} }
    });
    let copy = move |bytes: &bytes::Bytes| {
        if let Err(mpsc::error::TrySendError::Full(_)) = copies.try_send(bytes.clone()) {
            shadow.end(Cause::Disconnected)
        }
    };
    input.inspect(copy).boxed()
}

pub async fn serve(runner: Arc<Runner>, launch: Launch, issued: IssuedToken, events: Events) {
    let span = span(&runner, &launch);
    match prepare(&runner, launch, issued, None, &events).await {
        Ok(run) => live(runner, run, stream::empty().boxed(), events, span).await,
        Err(status) => drop(events.send(Err(status)).await),
    }
}
