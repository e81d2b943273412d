//! The life of a run: admitted, planned, recorded, started, watched and cleared away.

mod ending;
mod files;
mod hosted;
mod plan;
mod prepare;
mod start;

use std::{
    collections::BTreeSet, future::pending, os::fd::AsFd, path::Path, sync::Arc, time::Duration,
};

use futures::{StreamExt, future::join_all};
use redoubt_chassis::{files::is_below, telemetry::Span};
use redoubt_init::protocol::{Confinement, HomeFile, HomeFiles, Terminal};
use redoubt_model::{
    freeze::Verdict,
    identity::Service,
    policy::rule,
    record::{NOT_STARTED, Record, kind},
};
use redoubt_proto::{SettingsFile, run_event::Kind};
use serde_json::json;
use tokio::{io::AsyncWriteExt, net::unix::pipe, time::sleep};
use tokio_util::sync::CancellationToken;
use tonic::Status;

pub use self::{
    files::require_owner,
    hosted::host_tools,
    start::{launch, serve},
};
use crate::{
    Runner,
    doors::Door,
    output::{Events, event},
    run::{Cause, Run},
    sandbox::{Ends, Sandbox, Spec, environment},
};

const MEMORY_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// What a run is to read.
type Input = futures::stream::BoxStream<'static, bytes::Bytes>;

/// Until the run is over and whoever is attached has heard how it ended.
async fn live(runner: Arc<Runner>, run: Arc<Run>, input: Input, events: Events, mut span: Span) {
    span.set("gen_ai.agent.id", run.id.clone());
    span.set("redoubt.scope", run.scope.to_string());
    let started = async {
        files::furnish(&run, Some(&events))
            .await
            .map_err(|status| (!run.over.is_cancelled()).then_some((rule::SANDBOX, status)))?;
        let (sandbox, ends) = tokio::select! {
            biased;
            () = run.over.cancelled() => Err(None),
            () = events.closed() => Err(None),
            made = make_sandbox(&runner, &run) => made.map_err(Some),
        }?;
        // Never cancelled, so that a record which lands always gets its outcome.
        let opening =
            record_sandbox(&runner, &run, Some((sandbox.confinement, sandbox.measured.clone())))
                .await
                .map_err(Some)?;
        Ok((sandbox, ends, opening))
    };
    let (mut sandbox, ends, opening) = match started.await {
        Ok(started) => started,
        Err(refusal) => {
            run.end(Cause::Disconnected);
            run.gone.cancel();
            let status = ending::never_started(&runner, &run, refusal).await;
            return drop(events.send(Err(status)).await);
        }
    };

    let Ends { input: to_workload, output, errors, egress, gateway, entrance } = ends;
    entrance.map(|it| run.entrance.set(it));
    let door = |service| Door {
        runner: runner.clone(),
        run: run.clone(),
        service,
        tool_server: String::new(),
    };
    let (attached, announced) = (!run.launch.detach, CancellationToken::new());
    let life = async {
        let gateway = async {
            if !run.profile.tools.is_empty() {
                door(Service::Gateway).knock().await;
            }
            door(Service::Gateway)
                .serve_all(gateway.map(|listener| (listener, String::new())))
                .await
        };
        let serve = async {
            tokio::join!(
                door(Service::Egress).serve_all(egress),
                gateway,
                feed(&run, input, to_workload)
            )
        };
        let cause = tokio::select! {
            biased;
            () = run.over.cancelled() => Cause::Lost,
            cause = watch(&runner, &run, &mut sandbox, &events, &announced) => cause,
            _ = serve => Cause::Lost,
        };
        // The kernel kills for memory like anything else, so only its count tells.
        run.end(if !run.over.is_cancelled() && run.group.ran_out_of_memory() {
            Cause::Memory
        } else {
            cause
        });
        join_all(run.sandboxes().iter().map(|sandbox| sandbox.gone())).await;
        run.gone.cancel();
        if matches!(run.cause(), Some(Cause::Freeze(_))) {
            runner.runs.make_way_for_freezes().await;
        }
        ending::conclude(&runner, &run, &opening, sandbox.finish().await).await
    };
    let relay = async {
        // Whoever is attached hears that the run has started before they hear from it.
        tokio::select! { () = announced.cancelled() => {}, () = run.over.cancelled() => {} }
        run.output.relay(output, errors).await;
    };
    let (ending, ()) = tokio::join!(life, relay);
    span.set("process.exit.code", i64::from(ending.exit_code));
    span.set("redoubt.outcome", ending.cause.clone());
    if attached || !announced.is_cancelled() {
        let _ = events.send(event(Kind::Ending(ending))).await;
    }
}

/// The rule for the record, and the answer for the caller.
type Refusal = (&'static str, Status);

/// A home that is a grant is the user's own, and has their settings already.
fn home_files(run: &Run) -> Option<HomeFiles> {
    let given = run.take_home_files().into_iter().filter(|file| is_below(&file.path));
    let files = given.filter_map(|file| {
        let version = file.keeps_edits.then(|| redoubt_model::digest(&file.text));
        let place = run.view.place_in_home(&file.path)?;
        Some((place, HomeFile { text: file.text, executable: file.executable, version }))
    });
    run.view
        .has_own_home()
        .then(|| HomeFiles { home: run.view.home.clone(), files: files.collect() })
}

/// The workload has yet to start.
async fn make_sandbox(runner: &Runner, run: &Run) -> Result<(Sandbox, Ends), Refusal> {
    let (launch, profile) = (&run.launch, &run.profile);
    let size = |count: u32| u16::try_from(count).unwrap_or(u16::MAX);
    let terminal = launch.terminal.filter(|_| !launch.detach);
    let spec = Spec {
        view: &run.view,
        store: run.store.as_ref(),
        group: &run.group,
        command: launch.command.clone(),
        env: environment(
            &run.id,
            &run.view,
            launch,
            &profile.pass_env,
            (&profile.env, &profile.egress),
            true,
        ),
        user: &launch.user_name,
        umask: run.umask(),
        terminal: terminal.map(|it| Terminal { rows: size(it.rows), columns: size(it.columns) }),
        merge_errors: launch.merge_errors && !launch.detach,
        egress: &profile.egress,
        ingress: profile.ingress.is_some(),
        home: home_files(run),
        of_run: None,
    };
    let refused = |error| (rule::SANDBOX, Status::failed_precondition(format!("{error:#}")));
    let (sandbox, ends) = Sandbox::start(&runner.host, spec).await.map_err(refused)?;
    run.adopt(&sandbox.handle);
    if runner.host.confinement.landlock && !sandbox.confinement.landlock {
        run.output.note(
            "this container has no Landlock, which the host has; a newer Docker allows it".into(),
        );
    }
    if terminal.is_some() {
        *run.output.terminal.lock() = ends.output.as_fd().try_clone_to_owned().ok();
    }

    Ok((sandbox, ends))
}

/// Records what the sandbox really enforces.
async fn record_sandbox(
    runner: &Runner,
    run: &Run,
    seen: Option<(Confinement, serde_json::Value)>,
) -> Result<Record, Refusal> {
    let (confinement, measured) = seen.unzip();
    let (profile, containers) = (&run.profile, run.group.containers());
    let granted = |writable| {
        let grants = run.view.grants().filter(|grant| grant.1 == writable).map(|grant| grant.0);
        let named = run
            .view
            .named_for_writing()
            .iter()
            .map(AsRef::as_ref)
            .filter(|it| writable && run.view.may_write(it));
        Vec::from_iter(
            BTreeSet::from_iter(grants.chain(named)).into_iter().map(Path::to_string_lossy),
        )
    };
    let opening = (ending::record(runner, run, kind::SANDBOX).allowed("profile").opening())
        .with("backend", if containers.is_some() { "container" } else { "process" })
        .with("runner", runner.node.id())
        .with("confinement", json!(confinement))
        .with("guard", run.view.has_guard())
        .with("pause", if run.group.cannot_pause().is_none() { "cgroup" } else { "signal" })
        .with("memory_bytes", run.group.memory_bytes())
        .with("processes", run.group.processes())
        .with("wall_time", profile.limits.wall_time.map(|span| span.to_string()))
        .with("home", plan::home_name(profile, &run.view))
        .with("passed_env", profile.pass_env.clone())
        .with("write", granted(true))
        .with("read", granted(false));
    let opening = if run.has_private_copy() { opening.with("reviewed", true) } else { opening };
    // A folder of skills can have thousands of files, so each is named by the first two parts of its path.
    let place = |file: &SettingsFile| {
        Vec::from_iter(
            file.path.split_inclusive('/').take(2 + 2 * usize::from(file.path.starts_with('/'))),
        )
        .concat()
    };
    let copied = BTreeSet::from_iter(run.launch.settings.iter().map(place));
    let opening = if copied.is_empty() { opening } else { opening.with("settings", json!(copied)) };
    let limits = json!(profile.limits);
    let others = ["cpus", "cpu_time", "disk", "gpu_time", "vram"]
        .into_iter()
        .filter_map(|key| Some((key, limits.get(key)?)));
    let opening = others.fold(opening, |opening, (key, limit)| opening.with(key, limit.clone()));
    let opening =
        if profile.gpus.is_empty() { opening } else { opening.with("gpus", profile.gpus.clone()) };
    let opening = match containers {
        Some(it) => opening
            .with("image", &*it.image.name)
            .with("image_id", &*it.image.id)
            .with("user", it.user.0),
        None => opening,
    };
    let opening =
        opening.traced(run.credentials().1.token().traceparent.clone()).with("measured", measured);
    runner.node.recorder.commit(opening.clone()).await.map_err(|error| {
        runner.node.recorder.keep(opening.outcome(jiff::Timestamp::now(), NOT_STARTED));
        (
            rule::LEDGER_UNAVAILABLE,
            Status::unavailable(format!(
                "nothing starts off the record: {error}; see `redoubt status`"
            )),
        )
    })?;
    Ok(opening)
}

/// Lets the workload go, and waits for a reason to end the run.
async fn watch(
    runner: &Runner,
    run: &Run,
    sandbox: &mut Sandbox,
    events: &Events,
    announced: &CancellationToken,
) -> Cause {
    let go = async {
        // From here a freeze finds a running run, and ends or pauses it with or without its go.
        let (_, pass) = run.credentials();
        if pass.settled(redoubt_enforcer::LEASE_PATIENCE).await == Verdict::Hold {
            return Err(Cause::NotStarted {
                exit_code: 125,
                reason: prepare::held(&pass).1.into(),
            });
        }
        pass.guard(async { run.mark_running() }).await.map_err(|frozen| Cause::Freeze(frozen.0))?;
        sandbox
            .go()
            .await
            .map_err(|it| Cause::NotStarted { exit_code: it.exit_code, reason: it.reason })
    };
    tokio::select! {
        biased;
        () = events.closed() => return Cause::Disconnected,
        went = go => if let Err(cause) = went {
            return cause;
        },
    }
    let caller_left = async {
        let _ = events.send(event(Kind::Started(run.row()))).await;
        announced.cancel();
        if run.launch.detach { pending().await } else { events.closed().await }
    };
    tokio::select! {
        biased;
        () = caller_left => Cause::Disconnected,
        code = sandbox.exited(|| run.output.suspended.notify_one()) => code.map_or(Cause::Lost, Cause::Exited),
        cause = limits(runner, run) => cause,
    }
}

/// Waits for the run to reach a limit, or to be no longer in hand.
async fn limits(runner: &Runner, run: &Run) -> Cause {
    let wall_time = async {
        match run.profile.limits.wall_time {
            Some(span) => sleep(span.0).await,
            None => pending().await,
        }
    };
    // On cgroup v1 the kernel kills one process and lets the rest go on.
    let memory = async {
        loop {
            sleep(MEMORY_CHECK_INTERVAL).await;
            if run.group.ran_out_of_memory() {
                break;
            }
        }
    };
    tokio::select! {
        biased;
        () = run.group.out_of_hand() => Cause::Unpaused,
        () = wall_time => Cause::WallTime,
        () = memory => Cause::Memory,
        cause = crate::sampling::limits(&runner.node, run) => cause,
    }
}

/// Passes the caller's input on, and closes the workload's when it ends.
async fn feed(run: &Run, mut input: Input, mut to_workload: pipe::Sender) {
    const CTRL_C: u8 = 3;
    while !run.launch.detach
        && let Some(bytes) = input.next().await
    {
        if run.launch.terminal.is_some() && bytes.contains(&CTRL_C) {
            run.end_if_suspended(&run.launched_by);
        }
        if to_workload.write_all(&bytes).await.is_err() {
            break;
        }
    }
}
