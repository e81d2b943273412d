//! Process 1. When it exits the kernel ends everything else in the sandbox, so each failure here
//! is simply an exit.

use std::{
    fs,
    io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write},
    mem::MaybeUninit,
    net::{Ipv4Addr, TcpListener},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::{fs::MetadataExt, net::UnixStream},
    },
    process::Command,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use redoubt_init::protocol::{
    self, CONTAINER_FOLDER, CONTAINER_SOCKET, EGRESS_PORT, GATEWAY_PORT, Order, Report, Setup,
};
use rustix::{
    fs::Mode,
    io::Errno,
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags,
    },
    process::{
        self, DumpableBehavior, Pid, PidfdFlags, Resource, Rlimit, Signal, WaitId, WaitIdOptions,
        WaitOptions,
    },
};

use crate::{confine, guard, stdio, sys};

const WAIT: Duration = Duration::from_secs(1);
/// Waits are counted, not time, so that a run which was paused for a week wakes up alive.
const SILENT_WAITS: u32 = 5;
const MAX_OPEN_FILES: u64 = 65_536;

/// Whether the runner has paused the sandbox by signal.
static HELD: AtomicBool = AtomicBool::new(false);

fn become_init() -> Result<()> {
    ensure!(process::getpid() == Pid::INIT, "init runs only as a sandbox's process 1");
    // The workload has the same user id, and must not reach the control socket through /proc.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    Ok(sys::close_from(protocol::FIRST_FILE_FD)?)
}

pub fn run() -> Result<()> {
    become_init()?;
    serve(&UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?), None)
}

pub fn run_in_container() -> Result<()> {
    become_init()?;
    let control = UnixStream::connect(format!("{CONTAINER_FOLDER}/{CONTAINER_SOCKET}"))?;
    let cgroup = fs::File::open("/sys/fs/cgroup").context("cannot open /sys/fs/cgroup");
    cgroup
        .and_then(|cgroup| serve(&control, Some(cgroup)))
        .or_else(|error| report(&control, &Report::Failed(format!("{error:#}")), &[]))
}

fn serve(control: &UnixStream, cgroup: Option<fs::File>) -> Result<()> {
    let setup: Setup = protocol::read_frame(control)?;
    let store = setup.guard.as_ref().map(|_| receive_store(control)).transpose()?;
    control.set_read_timeout(Some(WAIT))?;

    let (ingress, theirs) = setup.ingress.then(UnixStream::pair).transpose()?.unzip();
    let stdio = prepare(
        control,
        &setup,
        store,
        theirs.iter().map(AsFd::as_fd).chain(cgroup.as_ref().map(AsFd::as_fd)).collect(),
    )?;
    drop(theirs);
    wait_for_go(control)?;
    let workload = match spawn(&setup, stdio) {
        Ok(workload) => workload,
        Err(error) => {
            let exit_code = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
            let exists = setup
                .command
                .first()
                .is_some_and(|program| program.contains('/') && fs::metadata(program).is_ok());
            let hint = match error.kind() {
                ErrorKind::NotFound if exists => {
                    "; its #! line names a missing program, or ends in CRLF"
                }
                ErrorKind::NotFound => "; install it, or put it on your PATH",
                ErrorKind::PermissionDenied => {
                    "; it is not executable, or lies in a no_execute place"
                }
                _ => "",
            };
            return report(
                control,
                &Report::NotStarted { exit_code, reason: format!("{error}{hint}") },
                &[],
            );
        }
    };
    ingress
        .map(|runner| thread::Builder::new().spawn(move || crate::ingress::supply(runner)))
        .transpose()?;
    let orders = control.try_clone()?;
    let obeying = thread::Builder::new().spawn(move || {
        if let Err(error) = obey(&orders, workload) {
            let _ = writeln!(io::stderr(), "{error:#}");
        }
        std::process::exit(125);
    })?;
    report(control, &Report::Started, &[])?;
    let exit_code = reap_until(workload, setup.terminal.map(|_| control))?;
    if setup.guard.is_some() {
        sys::signal_all(Signal::KILL);
        guard::finish();
    }
    report(control, &Report::Exited(exit_code), &[])?;
    // Docker removes the cgroup with init, and the runner has yet to read what it counted.
    if cgroup.is_some() {
        sys::signal_all(Signal::KILL);
        let _ = obeying.join();
    }
    Ok(())
}

fn receive_store(control: &UnixStream) -> Result<[OwnedFd; 2]> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(
        control,
        &mut [IoSliceMut::new(&mut [0])],
        &mut attached,
        RecvFlags::CMSG_CLOEXEC,
    )?;
    let Some(RecvAncillaryMessage::ScmRights(descriptors)) = attached.drain().next() else {
        bail!("the folder for the journal did not arrive")
    };
    Vec::from_iter(descriptors).try_into().ok().context("the guards' lock did not arrive")
}

/// Does all but start the workload, and hands the runner its ends of everything.
fn prepare(
    control: &UnixStream,
    setup: &Setup,
    store: Option<[OwnedFd; 2]>,
    others: Vec<BorrowedFd<'_>>,
) -> Result<[OwnedFd; 3]> {
    for (path, device, inode) in &setup.expected {
        let found = fs::metadata(path).with_context(|| format!("cannot see {}", path.display()))?;
        ensure!(
            (found.dev(), found.ino()) == (*device, *inode),
            "{} was replaced while the sandbox started",
            path.display()
        );
    }
    for (mask, inner) in &setup.masks {
        // Docker gives it the mode of what it covers. One that cannot be entered shows nothing, but one that
        // only cannot be listed may let a file be opened by its name.
        if rustix::fs::access(mask, rustix::fs::Access::EXEC_OK) == Err(rustix::io::Errno::ACCESS) {
            continue;
        }
        let entries = fs::read_dir(mask)
            .with_context(|| format!("cannot check the mask over {}", mask.display()))?;
        for entry in entries {
            let path = entry?.path();
            ensure!(
                inner.iter().any(|it| it.starts_with(&path)),
                "the mask over {} is not empty",
                mask.display()
            );
        }
    }
    let directory = &setup.working_directory;
    std::env::set_current_dir(directory)
        .with_context(|| format!("cannot enter {}", directory.display()))?;
    process::umask(Mode::from_raw_mode(setup.umask & 0o777));
    setup.home.iter().try_for_each(crate::home::fill)?;
    // A core dump can be piped to a program on the host.
    process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    let maximum = process::getrlimit(Resource::Nofile).maximum;
    process::setrlimit(
        Resource::Nofile,
        Rlimit { current: maximum.map(|most| most.min(MAX_OPEN_FILES)), maximum },
    )?;

    let stdio = stdio::open(setup.terminal, setup.merge_errors)
        .context("cannot make the workload's input and output")?;
    let ports = if setup.gateway { &[EGRESS_PORT, GATEWAY_PORT][..] } else { &[EGRESS_PORT] };
    let listen = |port: &u16| TcpListener::bind((Ipv4Addr::LOCALHOST, *port));
    let doors = ports
        .iter()
        .chain(&setup.forwards)
        .map(listen)
        .collect::<io::Result<Vec<_>>>()
        .context("cannot listen on loopback")?;
    let own = process::pidfd_open(Pid::INIT, PidfdFlags::empty())?;
    let confinement = confine::apply(&setup.writable, store.as_ref().map(|[it, _]| it.as_fd()))?;
    report(control, &Report::Measured(crate::measure::measure()), &[])?;
    if let Some((plan, store)) = setup.guard.clone().zip(store) {
        guard::start(plan, setup.umask & 0o777, store)?;
    }
    let descriptors = [own.as_fd()]
        .into_iter()
        .chain(stdio.runner.iter().map(AsFd::as_fd))
        .chain(doors.iter().map(AsFd::as_fd))
        .chain(others);
    report(control, &Report::Ready(confinement), &descriptors.collect::<Vec<_>>())?;
    Ok(stdio.workload)
}

fn report(control: &UnixStream, report: &Report, descriptors: &[BorrowedFd<'_>]) -> Result<()> {
    let line = serde_json::to_string(report)? + "\n";
    let mut space =
        [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(protocol::MAX_DESCRIPTORS))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    ensure!(
        descriptors.is_empty() || attached.push(SendAncillaryMessage::ScmRights(descriptors)),
        "too many descriptors"
    );
    rustix::net::sendmsg(
        control,
        &[IoSlice::new(line.as_bytes())],
        &mut attached,
        SendFlags::NOSIGNAL,
    )?;
    Ok(())
}

/// Fails at end of file, and when the runner has gone quiet.
fn next_order(mut control: &UnixStream) -> Result<Order> {
    let mut bytes = [0; 2];
    for _ in 0..SILENT_WAITS {
        match control.read(&mut bytes) {
            Ok(2) => return Order::decode(bytes).context("the runner sent an unknown order"),
            Ok(_) => bail!("the runner has gone"),
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(error) => return Err(error.into()),
        }
    }
    bail!("the runner gave no sign of life for {SILENT_WAITS} seconds")
}

fn wait_for_go(control: &UnixStream) -> Result<()> {
    let (mut go, mut held) = (false, false);
    while held || !go {
        match next_order(control)? {
            Order::Go => go = true,
            order @ (Order::Hold | Order::Continue) => held = order == Order::Hold,
            Order::Beat | Order::Signal(_) => {}
        }
    }
    Ok(())
}

fn spawn(setup: &Setup, [input, output, errors]: [OwnedFd; 3]) -> io::Result<Pid> {
    let (program, args) = setup.command.split_first().ok_or(ErrorKind::NotFound)?;
    // Init leads the session, as a shell would. The kernel lets Ctrl-Z stop a group only if a parent in
    // its session could continue it. In a container init leads one already.
    process::setsid()
        .map(drop)
        .or_else(|error| if error == Errno::PERM { Ok(()) } else { Err(error) })?;
    if setup.terminal.is_some() {
        process::ioctl_tiocsctty(&input)?;
    }
    let mut command = Command::new(program);
    command.args(args).env_clear().envs(&setup.env).stdin(input).stdout(output).stderr(errors);
    sys::as_foreground_job(&mut command, setup.terminal.is_some());
    command.spawn().map(|child| Pid::from_child(&child))
}

/// In a thread of its own, so that no storm of exiting children can keep a wait from running out.
fn obey(control: &UnixStream, workload: Pid) -> Result<()> {
    loop {
        match next_order(control)? {
            Order::Signal(number) => {
                Signal::from_named_raw(number.into())
                    .map(|signal| process::kill_process_group(workload, signal));
            }
            Order::Hold => HELD.store(true, SeqCst),
            Order::Continue => {
                sys::signal_all(Signal::CONT);
                HELD.store(false, SeqCst);
            }
            Order::Go | Order::Beat => {}
        }
        // Again at each beat, since a process can arrange to be continued.
        if HELD.load(SeqCst) {
            sys::signal_all(Signal::STOP);
        }
    }
}

/// A stop that was a hold's is not the workload's own, even if the hold has ended since.
fn has_stopped_itself(workload: Pid) -> bool {
    let continued = WaitIdOptions::CONTINUED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    !HELD.load(SeqCst) && matches!(process::waitid(WaitId::Pid(workload), continued), Ok(None))
}

/// `suspensions` is where to report that the workload has stopped.
fn reap_until(workload: Pid, suspensions: Option<&UnixStream>) -> Result<i32> {
    loop {
        match process::wait(WaitOptions::UNTRACED) {
            Ok(Some((pid, status))) if status.stopped() => {
                if let Some(control) = suspensions
                    && pid == workload
                    && has_stopped_itself(workload)
                {
                    report(control, &Report::Suspended, &[])?;
                }
            }
            Ok(Some((pid, status))) if pid == workload => {
                return status
                    .exit_status()
                    .or(status.terminating_signal().map(|signal| 128 + signal))
                    .context("no status");
            }
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}
