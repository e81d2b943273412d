//! The `redoubt` command, which is also each of the services.

mod agents;
mod approvals;
mod args;
mod audit;
mod backup;
mod certificates;
mod client;
mod console;
mod demo;
mod doctor;
mod drill;
mod fleet;
mod freeze;
mod health;
mod interruption;
mod invitation;
mod local;
mod monitor;
mod output;
mod people;
mod pi;
mod pins;
mod policy;
mod print;
mod probe;
mod quota;
mod release;
mod run;
mod runs;
mod scopes;
mod secret;
mod setting;
mod setup;
mod sim;
mod status;
mod study;
mod token;
mod workspace;

use std::{io::ErrorKind, process::ExitCode};

use anyhow::Result;
use clap::{CommandFactory, Parser};
use redoubt_chassis::{Node, home::Home};
use redoubt_model::identity::Service;
use tokio::runtime::Builder;

use crate::{
    args::{Cli, Command, PiCommand, RunnersCommand},
    client::Client,
    print::Printer,
};

/// The system's took an eighth of a busy door's time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The niceness of the stop, so that a busy host does not keep it waiting.
const URGENT: i32 = -15;

/// What a shell reports for a program that wrote to a closed pipe.
const BROKEN_PIPE: u8 = 141;

async fn serve(service: Service, home: Home) -> Result<()> {
    let node = Node::start(service, home);
    match service {
        Service::Interlock => anyhow::bail!("an interlock is started with `redoubt pi serve`"),
        Service::Freeze => redoubt_freeze::serve(node.await?).await,
        Service::Ledger => redoubt_ledger::serve(node.await?).await,
        Service::Release => redoubt_release::serve(node.await?).await,
        Service::Gateway => redoubt_gateway::serve(node.await?).await,
        Service::Egress => redoubt_egress::serve(node.await?).await,
        Service::Runner => redoubt_runner::serve(node.await?).await,
        Service::Quota => redoubt_quota::serve(node.await?).await,
        Service::Monitor => redoubt_monitor::serve(node.await?).await,
    }
}

/// The exit code.
async fn dispatch(command: Command, out: Printer) -> Result<u8> {
    let client = || Client::open(Home::from_env()?);
    let stopper = || {
        Home::from_env().and_then(|home| Client::for_stopping(home.clone(), client::own_key(&home)))
    };
    match command {
        Command::Run(args) => return run::run(*args, out).await,
        Command::EmergencyFreeze(args) => return freeze::emergency_freeze(args, out).await,
        Command::Audit(command) => return audit::dispatch(*command, out).await,
        Command::Policy(command) => return policy::dispatch(command, out).await,
        Command::Diff(args) => return workspace::diff(&client()?, args, out).await,
        Command::Undo(args) => return workspace::undo(&client()?, args, out).await,
        Command::Kept(command) => workspace::kept(&client()?, command, out).await?,
        Command::Approvals(command) => approvals::dispatch(&client()?, command, out).await?,
        Command::Agents => agents::list(out)?,
        Command::Secret(command) => secret::dispatch(command, out).await?,
        Command::Quota { command } => quota::dispatch(command, out).await?,
        Command::Monitor { command } => monitor::dispatch(command, out).await?,
        Command::Release(command) => release::dispatch(command, out).await?,
        Command::Candidate(command) => return release::candidate::dispatch(*command, out).await,
        Command::Autonomy(command) => release::autonomy::dispatch(&client()?, command, out).await?,
        Command::Holdout(command) => release::holdout::dispatch(&client()?, command, out).await?,
        Command::Sim(args) => sim::sim(*args, out).await?,
        Command::SimAgent { seed, episode } => sim::kick(seed, episode).await?,
        Command::Pi(command) => pi::dispatch(command, out).await?,
        Command::Study(command) => study::dispatch(command, out).await?,
        Command::Tools(command) => pins::dispatch(&client()?, command, out).await?,
        Command::Init { output, command } => policy::init(&output, &command, out)?,
        Command::Doctor { host_only } => return doctor::doctor(host_only, out).await,
        Command::Wait { run } => return runs::wait(&client()?, run, out).await,
        Command::Up => status::up(Home::from_env()?, out).await?,
        Command::Down => local::down(&Home::from_env()?, out).await?,
        Command::Status => status::status(Home::from_env()?, out).await?,
        Command::Demo => demo::demo(out).await?,
        Command::DemoPart { part } => demo::play(part)?,
        Command::Ps { all } => runs::ps(&client()?, all, out).await?,
        Command::Scopes => scopes::scopes(&client()?, out).await?,
        Command::Logs { run, follow } => runs::logs(&client()?, run, follow, out).await?,
        Command::Stop { run } => runs::stop(&stopper()?, run, out).await?,
        Command::Resume { run, scope } => runs::resume(&client()?, run, scope, out).await?,
        Command::Thaw(args) => return freeze::thaw(args, out).await,
        Command::Drill(args) => return drill::drill(args, out).await,
        Command::People(command) => return people::dispatch(command, out).await,
        Command::Token(command) => return token::dispatch(command, out).await,
        Command::Runners(command) => fleet::dispatch(command, out).await?,
        Command::Certificates(command) => certificates::dispatch(command, out).await?,
        Command::Supervise => local::supervise(Home::from_env()?).await?,
        Command::Enrol { name } => people::enrol(name, out).await?,
        Command::Backup(args) => backup::backup(args, out).await?,
        Command::Restore(args) => backup::restore(args, out).await?,
        Command::Health { service } => health::require_ready(Home::from_env()?, service).await?,
        Command::Setup { homes, invite } => setup::setup(homes, invite, out)?,
        Command::Migrate { url, homes } => setup::migrate(&url, homes).await?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "redoubt", &mut script);
            std::io::Write::write_all(&mut std::io::stdout(), &script)?;
        }
        Command::Man { folder } => {
            std::fs::create_dir_all(&folder)?;
            clap_mangen::generate_to(Cli::command(), folder)?;
        }
        Command::Serve { other: Some(witness), .. } => audit::serve_witness(witness, out).await?,
        Command::Serve { service, .. } => {
            serve(service.ok_or_else(|| anyhow::anyhow!("name a service"))?, Home::from_env()?)
                .await?
        }
        Command::Console { port, no_open } => console::open(port, !no_open, out).await?,
        Command::Probe { profile, scope, image } => {
            return probe::probe(
                args::Grants { profile, scope, image, as_outside: true, ..Default::default() },
                out,
            )
            .await;
        }
    }
    Ok(0)
}

/// The exit code for a failure of Redoubt's own, where a command's contract gives it another than 1.
fn own_failure_code() -> Option<u8> {
    let words: Vec<_> =
        std::env::args_os().skip(1).filter(|word| word != "--json").take(2).collect();
    match (words.first()?.to_str()?, words.get(1).and_then(|word| word.to_str())) {
        ("run" | "wait", _) | ("candidate", Some("make" | "join" | "round")) => Some(run::REFUSED),
        ("emergency_freeze" | "emergency-freeze" | "freeze", _) => Some(freeze::NOT_ACCEPTED),
        ("audit", Some("verify")) => Some(audit::NOT_CHECKED),
        _ => None,
    }
}

fn main() -> ExitCode {
    if own_failure_code() == Some(freeze::NOT_ACCEPTED)
        || std::env::args_os().skip(1).eq(["serve", "freeze"])
    {
        // Before there are threads, each of which has its own. Most users may not, and go on as they are.
        let _ = rustix::process::setpriority_process(None, URGENT);
    }
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            if error.use_stderr() && own_failure_code() == Some(freeze::NOT_ACCEPTED) {
                print::note(
                    "NOTHING IS FROZEN. The form is: redoubt emergency_freeze SCOPE --reason 'why'",
                );
            }
            return if error.use_stderr() {
                own_failure_code().unwrap_or(2).into()
            } else {
                ExitCode::SUCCESS
            };
        }
    };
    // What the calling shell left open must not live on in a service.
    close_fds::set_fds_cloexec(3, &[]);
    let serving = matches!(
        cli.command,
        Command::Serve { .. }
            | Command::Pi(PiCommand::Serve { .. })
            | Command::Runners(RunnersCommand::Join { .. })
    );
    let runtime = if serving { Builder::new_multi_thread() } else { Builder::new_current_thread() }
        .enable_all()
        .build();
    let done = runtime.map_err(Into::into).and_then(|runtime| {
        let done = runtime.block_on(dispatch(cli.command, Printer { json: cli.json }));
        // A thread may be blocked on input that will never come.
        runtime.shutdown_background();
        done
    });
    done.map(ExitCode::from).unwrap_or_else(|error| {
        if error
            .downcast_ref::<std::io::Error>()
            .is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
        {
            return BROKEN_PIPE.into();
        }
        print::note(&print::explain(&error));
        own_failure_code().unwrap_or(1).into()
    })
}
