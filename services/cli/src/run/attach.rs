//! Stands in for the workload: its input, output, signals and exit status.

use std::{
    cell::Cell,
    io,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use futures::{Stream, StreamExt, stream};
use redoubt_chassis::within;
use redoubt_proto::{
    ControlRequest, Ending, Launch, LaunchInput, Output, Run, RunEvent,
    control_request::Kind as Control, launch_input, run_event::Kind,
};
use rustix::process::Signal;
use serde_json::json;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use super::{
    ENDED, own_status,
    stdio::{self, Filters, RawTerminal},
    summarise,
};
use crate::{
    client::{Client, PATIENT, QUICK, Runner},
    print::{self, Printer},
};

/// Between one event and the next. A runner that is slow to start a run keeps saying so.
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
    runner: Runner,
    run: String,
    /// Since when a write has been waiting for its reader.
    writing: Cell<Option<Instant>>,
    output_lost: Cell<bool>,
    interrupted: Cell<bool>,
}

pub async fn launch(
    client: &Client,
    mut runner: Runner,
    launch: Launch,
    out: Printer,
) -> Result<u8> {
    let (detach, terminal) = (launch.detach, launch.terminal);
    let (input, mut events) = open(client, &mut runner, launch).await?;
    let mut signals = listen(terminal.is_none() && stdio::is_a_job())?;

    let is_fatal =
        |signal: &Signal| std::future::ready(![Signal::WINCH, Signal::TSTP].contains(signal));
    let mut fatal = signals.by_ref().filter(is_fatal);
    let mut filters = Filters::for_terminals();
    let started = tokio::select! {
        biased;
        started = until_started(&mut events, &mut filters) => started?,
        // There is no workload to pass it to yet, and hanging up cancels the launch.
        Some(signal) = fatal.next() => return Ok(128 + signal.as_raw() as u8),
    };
    let run = match started {
        Ok(run) => {
            client.remember(&run);
            run.id
        }
        Err(ending) => return Ok(summarise(&ending)),
    };
    if detach {
        out.result(json!({ "run": run }), || run.clone())?;
        return Ok(0);
    }

    let mut raw = terminal.map(|_| RawTerminal::enter()).transpose()?;
    stdio::forward_input(input, raw.is_some());
    let attached = Attached {
        client,
        runner,
        run,
        writing: Cell::default(),
        output_lost: Cell::default(),
        interrupted: Cell::default(),
    };
    let forward = async {
        // The size may have changed since the launch was sent.
        if terminal.is_some() && stdio::terminal() != terminal {
            attached.forward(Signal::WINCH).await?;
        }
        attached.forward_until_stuck(signals).await
    };
    let ending = tokio::select! {
        ending = attached.relay(events, filters, raw.as_mut()) => ending,
        stuck = forward => match stuck {
            Ok(signal) => return Ok(128 + signal.as_raw() as u8),
            Err(error) => Err(error),
        },
    };
    drop(raw);
    let code = match ending {
        Ok(ending) => summarise(&ending).max(attached.output_lost.get().into()),
        Err(error) => {
            print::note(&format!("the run ended with its runner: {}", print::explain(&error)));
            print::note(&format!(
                "once that is back, `redoubt diff {}` shows what the run changed",
                attached.run
            ));
            ENDED
        }
    };
    if code == 128 + Signal::INT.as_raw() as u8 {
        stdio::die_of_ctrl_c(attached.interrupted.get())?;
    }
    Ok(code)
}

/// Runs it to its end with no input, and gives its id, the start of its output, and its ending.
pub async fn capture(
    client: &Client,
    mut runner: Runner,
    launch: Launch,
) -> Result<(String, String, Ending)> {
    const MAX_BYTES: usize = 64 << 10;
    let ((_, mut events), mut run, mut output) =
        (open(client, &mut runner, launch).await?, String::new(), Vec::new());
    loop {
        match timeout(START_LIMIT, events.message())
            .await
            .context("the run did not end in time")??
            .context("the runner hung up")?
            .kind
        {
            Some(Kind::Started(started)) => run = started.id,
            Some(Kind::Output(piece)) if output.len() < MAX_BYTES => output.extend(piece.data),
            Some(Kind::Ending(ending)) => {
                return Ok((run, String::from_utf8_lossy(&output).into_owned(), ending));
            }
            _ => {}
        }
    }
}

async fn open(
    client: &Client,
    runner: &mut Runner,
    launch: Launch,
) -> Result<(mpsc::Sender<LaunchInput>, Streaming<RunEvent>)> {
    let (input, inputs) = mpsc::channel(2);
    let first = LaunchInput { kind: Some(launch_input::Kind::Launch(launch)) };
    let request = client.sign_for(runner.enrolment.as_ref(), "Runner/Launch", first)?;
    let request = request.map(|first| stream::iter([first]).chain(ReceiverStream::new(inputs)));
    Ok((input, within(PATIENT, runner.api.launch(request)).await?))
}

/// Starts a run that goes on by itself, and gives its id.
pub async fn detach(client: &Client, mut runner: Runner, launch: Launch) -> Result<String> {
    let (_input, mut events) = open(client, &mut runner, Launch { detach: true, ..launch }).await?;
    match until_started(&mut events, &mut Filters::for_terminals()).await? {
        Ok(run) => Ok(run.id),
        Err(ending) => bail!(ending.detail),
    }
}

/// A run with no input, which lasts no longer than this.
pub struct Followed {
    pub run: Run,
    pub events: Streaming<RunEvent>,
}

pub async fn follow(client: &Client, launch: Launch) -> Result<Followed> {
    let mut runner = client.default_runner().await;
    let (_, mut events) = open(client, &mut runner, launch).await?;
    let started = until_started(&mut events, &mut Filters::for_terminals()).await?;
    Ok(Followed { run: started.map_err(|ending| anyhow::anyhow!(ending.detail))?, events })
}

/// With `suspends`, Ctrl-Z is heard here, since the workload has no terminal of its own to type it on.
fn listen(suspends: bool) -> io::Result<impl Stream<Item = Signal> + Unpin> {
    // Under nohup a hang-up is meant to be ignored.
    let nohup = own_status("SigIgn:", 16).is_some_and(|ignored| ignored & 1 == 1);
    let listen = |own: Signal| {
        let mut arrivals = signal(SignalKind::from_raw(own.as_raw()))?;
        Ok(stream::poll_fn(move |cx| arrivals.poll_recv(cx)).map(move |()| own))
    };
    let each = FORWARDED
        .into_iter()
        .filter(|signal| !(nohup && *signal == Signal::HUP))
        .chain(suspends.then_some(Signal::TSTP))
        .map(listen);
    each.collect::<io::Result<Vec<_>>>().map(stream::select_all)
}

/// The run, or its ending if its workload could not be executed.
async fn until_started(
    events: &mut Streaming<RunEvent>,
    filters: &mut Filters,
) -> Result<Result<Run, Ending>> {
    while let Some(event) =
        timeout(START_LIMIT, events.message()).await.context("the run did not start in time")??
    {
        match event.kind {
            Some(Kind::Started(run)) => return Ok(Ok(run)),
            Some(Kind::Ending(ending)) => return Ok(Err(ending)),
            Some(Kind::Note(note)) => print::note(&note),
            Some(Kind::Output(output)) => stdio::write_all(filters.clean(output)).await?,
            Some(Kind::Suspended(_)) | None => {}
        }
    }
    bail!("the runner hung up before the run started")
}

impl Attached<'_> {
    async fn control(&self, kind: Control) -> Result<()> {
        let request = self.client.sign_for(
            self.runner.enrolment.as_ref(),
            "Runner/Control",
            ControlRequest { run: self.run.clone(), kind: Some(kind) },
        )?;
        within(QUICK * 3, self.runner.api.clone().control(request)).await?;
        Ok(())
    }

    async fn forward(&self, signal: Signal) -> Result<()> {
        match (signal, stdio::terminal()) {
            (Signal::WINCH, Some(size)) => self.control(Control::Resize(size)).await,
            (Signal::WINCH, None) => Ok(()),
            (Signal::TSTP, _) => {
                self.control(Control::Signal(signal.as_raw())).await?;
                rustix::process::kill_process(rustix::process::getpid(), Signal::STOP)?;
                let _ = self.control(Control::Signal(Signal::CONT.as_raw())).await;
                Ok(())
            }
            _ => self.control(Control::Signal(signal.as_raw())).await,
        }
    }

    /// If the run ends meanwhile, its ending says why, so a call that fails is not reported here.
    async fn suspend(&self, terminal: &mut RawTerminal) -> Result<()> {
        terminal.suspend()?;
        // The shell had the terminal, so this process has heard of no resize.
        let _ = self.forward(Signal::WINCH).await;
        terminal.set_modes_again()?;
        let _ = self.forward(Signal::CONT).await;
        Ok(())
    }

    /// Returns only if this process was asked to end, and is kept from it by a reader that has
    /// stopped reading.
    async fn forward_until_stuck(
        &self,
        mut signals: impl Stream<Item = Signal> + Unpin,
    ) -> Result<Signal> {
        let mut asked = None;
        loop {
            tokio::select! {
                Some(signal) = signals.next() => {
                    self.interrupted.update(|earlier| earlier || signal == Signal::INT);
                    self.forward(signal).await?;
                    asked = asked.or(Some(signal).filter(|it| [Signal::TERM, Signal::HUP].contains(it)));
                }
                () = sleep(QUICK / 4), if asked.is_some() => {}
            }
            if let Some(signal) =
                asked.filter(|_| self.writing.get().is_some_and(|since| since.elapsed() > QUICK))
            {
                return Ok(signal);
            }
        }
    }

    async fn write(&self, output: Output) -> Result<()> {
        let fd = 1 + u32::from(output.stderr);
        self.writing.set(Some(Instant::now()));
        let written = stdio::write_all(output).await;
        self.writing.set(None);
        let Err(error) = written else { return Ok(()) };
        if error.kind() != io::ErrorKind::BrokenPipe && !self.output_lost.replace(true) {
            print::note(&format!("the run's output was lost: {error}"));
        }
        // The workload then gets a broken pipe, as it would with no sandbox between.
        self.control(Control::CloseOutput(fd)).await
    }

    async fn relay(
        &self,
        mut events: Streaming<RunEvent>,
        mut filters: Filters,
        mut terminal: Option<&mut RawTerminal>,
    ) -> Result<Ending> {
        while let Some(event) = events.next().await {
            match event?.kind {
                Some(Kind::Output(output)) => {
                    let output = filters.clean(output);
                    if let Some(terminal) = terminal.as_mut().filter(|_| !output.stderr) {
                        terminal.screen.follow(&output.data);
                    }
                    self.write(output).await?
                }
                Some(Kind::Suspended(_)) => {
                    if let Some(terminal) = &mut terminal {
                        self.suspend(terminal).await?;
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
