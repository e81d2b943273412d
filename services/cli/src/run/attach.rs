//! Stands in for the workload: its input, output, signals and exit status.

use std::{io, time::Duration};

use anyhow::{Context, Result, bail};
use futures::{StreamExt, stream};
use redoubt_chassis::within;
use redoubt_proto::{
    ControlRequest, Ending, Launch, LaunchInput, Run, RunEvent, control_request::Kind as Control,
    launch_input, run_event::Kind, runner_client::RunnerClient,
};
use rustix::process::Signal;
use serde_json::json;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
    time::timeout,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Streaming, transport::Channel};

use super::{ENDED, own_status, stdio, summarise};
use crate::{
    client::{Client, PATIENT, QUICK},
    print::{self, Printer},
};

const START_LIMIT: Duration = Duration::from_secs(90);
const FORWARDED: [Signal; 7] = [
    Signal::INT,
    Signal::TERM,
    Signal::HUP,
    Signal::QUIT,
    Signal::USR1,
    Signal::USR2,
    Signal::WINCH,
];

struct Attached<'a> {
    client: &'a Client,
    runner: RunnerClient<Channel>,
    run: String,
}

pub async fn launch(client: &Client, launch: Launch, out: Printer) -> Result<u8> {
    let (detach, terminal) = (launch.detach, launch.terminal);
    let ((input, inputs), mut runner) = (mpsc::channel(2), client.runner());
    input.send(LaunchInput { kind: Some(launch_input::Kind::Launch(launch)) }).await?;
    let mut events =
        within(PATIENT, runner.launch(client.sign("Runner/Launch", ReceiverStream::new(inputs))?))
            .await?;
    let mut signals = listen()?;

    let mut fatal = signals.by_ref().filter(|signal| std::future::ready(*signal != Signal::WINCH));
    let started = tokio::select! {
        biased;
        started = timeout(START_LIMIT, until_started(&mut events)) => started.context("the run did not start in time")??,
        // There is no workload to pass it to yet, and hanging up cancels the launch.
        Some(signal) = fatal.next() => return Ok(128 + signal.as_raw() as u8),
    };
    let run = match started {
        Ok(run) => run.id,
        Err(ending) => return Ok(summarise(&ending)),
    };
    if detach {
        out.result(json!({ "run": run }), || run.clone())?;
        return Ok(0);
    }

    let raw = terminal.map(|_| stdio::RawMode::enter()).transpose()?;
    stdio::forward_input(input);
    let attached = Attached { client, runner, run };
    let forward = async {
        // The size may have changed since the launch was sent.
        let mut next = (stdio::terminal() != terminal).then_some(Signal::WINCH);
        while let Some(signal) = if next.is_some() { next.take() } else { signals.next().await } {
            attached.forward(signal).await?;
        }
        anyhow::Ok(())
    };
    let ending = tokio::select! {
        ending = attached.relay(events) => ending,
        Err(error) = forward => Err(error),
    };
    drop(raw);
    Ok(ending.map_or_else(
        |error| {
            print::note(&format!("the run ended with its runner: {}", print::explain(&error)));
            ENDED
        },
        |ending| summarise(&ending),
    ))
}

fn listen() -> io::Result<impl futures::Stream<Item = Signal> + Unpin> {
    // Under nohup a hang-up is meant to be ignored.
    let nohup = own_status("SigIgn:", 16).is_some_and(|ignored| ignored & 1 == 1);
    let listen = |own: Signal| {
        let mut arrivals = signal(SignalKind::from_raw(own.as_raw()))?;
        Ok(stream::poll_fn(move |cx| arrivals.poll_recv(cx)).map(move |()| own))
    };
    let each =
        FORWARDED.into_iter().filter(|signal| !(nohup && *signal == Signal::HUP)).map(listen);
    each.collect::<io::Result<Vec<_>>>().map(stream::select_all)
}

/// The run, or its ending if its workload could not be executed.
async fn until_started(events: &mut Streaming<RunEvent>) -> Result<Result<Run, Ending>> {
    while let Some(event) = events.message().await? {
        match event.kind {
            Some(Kind::Started(run)) => return Ok(Ok(run)),
            Some(Kind::Ending(ending)) => return Ok(Err(ending)),
            Some(Kind::Note(note)) => print::note(&note),
            Some(Kind::Output(output)) => stdio::write_all(output).await?,
            None => {}
        }
    }
    bail!("the runner hung up before the run started")
}

impl Attached<'_> {
    async fn control(&self, kind: Control) -> Result<()> {
        let request = self
            .client
            .sign("Runner/Control", ControlRequest { run: self.run.clone(), kind: Some(kind) })?;
        within(QUICK * 3, self.runner.clone().control(request)).await?;
        Ok(())
    }

    async fn forward(&self, signal: Signal) -> Result<()> {
        match (signal, stdio::terminal()) {
            (Signal::WINCH, Some(size)) => self.control(Control::Resize(size)).await,
            (Signal::WINCH, None) => Ok(()),
            _ => self.control(Control::Signal(signal.as_raw())).await,
        }
    }

    async fn relay(&self, mut events: Streaming<RunEvent>) -> Result<Ending> {
        while let Some(event) = events.next().await {
            match event?.kind {
                Some(Kind::Output(output)) => {
                    let fd = 1 + u32::from(output.stderr);
                    // The workload then gets the broken pipe, as it would with no sandbox between.
                    if stdio::write_all(output).await.is_err() {
                        self.control(Control::CloseOutput(fd)).await?;
                    }
                }
                Some(Kind::Note(note)) => print::note(&note),
                Some(Kind::Ending(ending)) => return Ok(ending),
                Some(Kind::Started(_)) | None => {}
            }
        }
        bail!("it hung up")
    }
}
