//! One static program with several parts, which the runner embeds:
//!
//! - `jail` joins the run's cgroups, stages its mounts, gives up root, and becomes bubblewrap.
//! - `init` is the sandbox's process 1.
//! - `container` is the same in a container, where it dials the runner.
//! - `mcp` and `connect HOST PORT` are for the workload: each joins its input and output to a door.
//! - `probe WHAT PATH` is the workload of `redoubt probe`.
//! - `check-guard` fails, and says why, if this machine cannot guard a workspace.
//! - `sweep GROUP…` waits for the runner to end, however it does, and removes its cgroups.
//!
//! All of Redoubt's `unsafe` is in `sys`.

mod bridge;
mod confine;
mod guard;
mod home;
mod ingress;
mod init;
mod jail;
mod measure;
mod probe;
mod stdio;
#[allow(unsafe_code)]
mod sys;

use std::{env, io, process::ExitCode};

use anyhow::{Result, bail, ensure};

fn run() -> Result<()> {
    if rustix::param::linux_execfn() == guard::script::PROGRAM {
        return guard::script::run();
    }
    let mut args = env::args_os().skip(1);
    match args.next().as_ref().and_then(|part| part.to_str()) {
        Some("jail") => jail::enter(),
        Some("init") => init::run(),
        Some("container") => init::run_in_container(),
        Some("mcp") => bridge::mcp(),
        Some("connect") => match (args.next(), args.next()) {
            (Some(host), Some(port)) => {
                bridge::connect(&host.to_string_lossy(), &port.to_string_lossy())
            }
            _ => bail!("connect takes a host and a port"),
        },
        Some("probe") => {
            let [what, path] = [args.next(), args.next()].map(Option::unwrap_or_default);
            probe::attempt(&what.to_string_lossy(), &path.to_string_lossy())
        }
        Some("check-guard") if args.next().is_some() => {
            rustix::process::umask(rustix::fs::Mode::empty());
            Ok(())
        }
        Some("check-guard") => {
            let mut child = std::process::Command::new(env::current_exe()?);
            child.args(["check-guard", "child"]);
            guard::check(child)
        }
        Some("sweep") => {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            ensure!(
                redoubt_init::sweep::sweep(&args.collect::<Vec<_>>()),
                "some cgroups could not be removed"
            );
            Ok(())
        }
        _ => bail!("this program is part of Redoubt's runner, and is not for running by hand"),
    }
}

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("{error:#}");
    ExitCode::from(125)
}
