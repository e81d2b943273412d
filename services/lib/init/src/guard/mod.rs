//! The guard: a thread of init that opens and changes files for the workload, which cannot do so itself.
//!
//! The kernel hands it each such call through a seccomp listener. It takes them one at a time, finds the
//! path that the call really means, and makes the call itself, so nothing can be swapped in between.
//! It lets the workload's own call go on only where that can neither change a file nor read one.

mod affinity;
mod attributes;
mod caller;
mod chores;
mod filter;
mod locate;
mod lookup;
mod names;
mod open;
mod pipes;
mod publish;
mod recorder;
mod rename;
mod repositories;
pub mod script;
mod sockets;
mod stand_ins;
mod workspace;

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::mpsc,
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use redoubt_init::protocol::GuardPlan;
use rustix::{
    event::{PollFd, PollFlags},
    fs::Mode,
    io::Errno,
    process::Pid,
};

pub use self::filter::check;
use self::{
    affinity::Pin,
    caller::{Caller, Umask},
    chores::Chore,
    filter::Call,
    workspace::Workspace,
};
use crate::sys;

/// How often a call is begun again because someone outside changed its file meanwhile.
const TRIES: u32 = 20;

enum Answer {
    Value(i64),
    /// The workload gets a descriptor of it, with or without close-on-exec.
    File(OwnedFd, bool),
    /// The kernel makes the call as it was asked.
    Continue,
    /// A chore will answer.
    Later,
}

const DONE: io::Result<Answer> = Ok(Answer::Value(0));

fn fail<T>(errno: Errno) -> io::Result<T> {
    Err(errno.into())
}

struct Guard {
    listener: OwnedFd,
    workspace: Workspace,
    umask: Umask,
    scripts: script::Scripts,
}

/// From here on the calling thread, and all that it starts, is guarded. `store` is the folder for the
/// journal, and `lock` a file that all the guards of a runner share.
pub fn start(plan: GuardPlan, umask: u32, [store, lock]: [OwnedFd; 2]) -> Result<()> {
    let workspace = Workspace::new(plan, store, lock).context("cannot begin the journal")?;
    let (give, take) = mpsc::channel();
    let serve = move || {
        let Ok(listener) = take.recv() else { return };
        let (umask, scripts) = (Umask::new(umask), Default::default());
        let error = Guard { listener, workspace, umask, scripts }.serve();
        eprintln!("the workspace's guard has failed: {error}");
        std::process::exit(125);
    };
    thread::Builder::new().name("guard".into()).spawn(serve)?;
    Ok(give.send(filter::apply().context("cannot guard the workspace")?)?)
}

/// For init's main thread, once the workload is dead. It returns when the guard has left nothing undone.
pub fn finish() {
    rustix::process::umask(Mode::empty());
}

impl Guard {
    fn serve(&mut self) -> io::Error {
        sys::wake_in_step(self.listener.as_fd(), true);
        sys::take_short_turns();
        loop {
            while let Some((chore, pause)) = self.workspace.chores.take_due() {
                self.attend_to(chore, pause);
            }
            if self.workspace.chores.wait().is_some_and(|wait| !self.has_a_call_within(wait)) {
                continue;
            }
            match sys::next_call(self.listener.as_fd()) {
                Ok(call) => self.answer(&Caller::new(call)),
                // The caller was interrupted, or has died.
                Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EINTR)) => {}
                Err(error) => return error,
            }
        }
    }

    fn has_a_call_within(&self, wait: Duration) -> bool {
        let mut listener = [PollFd::new(&self.listener, PollFlags::IN)];
        rustix::event::poll(&mut listener, wait.try_into().ok().as_ref())
            .is_ok_and(|ready| ready > 0)
    }

    fn attend_to(&mut self, chore: Chore, pause: Duration) {
        let again = match chore {
            Chore::Pipe(waiting) => self.look_at_pipe(waiting).map(Chore::Pipe),
            chore => self.workspace.attend_to(chore, false),
        };
        if let Some(chore) = again {
            self.workspace.chores.add_again(chore, pause);
        }
    }

    fn answer(&mut self, caller: &Caller) {
        let is_alone =
            std::mem::replace(&mut self.workspace.caller, caller.thread) == caller.thread;
        let mut answer = self.make(caller);
        for pause in 1..TRIES {
            let errno = answer.as_ref().err().and_then(io::Error::raw_os_error);
            if !matches!(errno, Some(libc::ESTALE | libc::EAGAIN)) {
                break;
            }
            thread::sleep(Duration::from_micros(50) * pause);
            answer = self.make(caller);
        }
        self.workspace.end_call();
        // A call that came while the guard was busy with another's is from another processor, and an
        // answer in step would bring both callers to this one.
        if is_alone {
            return self.send(caller.id, answer, Pid::from_raw(caller.thread));
        }
        sys::wake_in_step(self.listener.as_fd(), false);
        self.send(caller.id, answer, None);
        sys::wake_in_step(self.listener.as_fd(), true);
    }

    /// `here` is the caller, if it is to stay on the guard's processor.
    fn send(&self, id: u64, answer: io::Result<Answer>, here: Option<Pid>) {
        let listener = self.listener.as_fd();
        // It fails only if the caller has died.
        let _ = match answer {
            Ok(Answer::Value(value)) => sys::answer(listener, id, Some(Ok(value))),
            Ok(Answer::Continue) => sys::answer(listener, id, None),
            Ok(Answer::Later) => Ok(()),
            Ok(Answer::File(file, closes_on_exec)) => {
                let pins = here.map(|caller| [Some(caller), None].map(Pin::new));
                let number = sys::give_file(listener, id, file.as_fd(), closes_on_exec);
                drop((pins, file));
                return self.send(id, number.map(Answer::Value), None);
            }
            Err(error) => {
                sys::answer(listener, id, Some(Err(error.raw_os_error().unwrap_or(libc::EIO))))
            }
        };
    }

    fn make(&mut self, caller: &Caller) -> io::Result<Answer> {
        match filter::decode(caller.number, caller.args).ok_or(Errno::NOSYS)? {
            Call::Open { at, flags, mode } => self.open(caller, at, flags, mode),
            Call::Truncate { at, length } => self.truncate(caller, at, length),
            Call::Make { at, what } => self.make_name(caller, at, what),
            Call::Remove { at, is_folder } => self.remove(caller, at, is_folder),
            Call::Link { from, to } => self.link(caller, from, to),
            Call::Rename { from, to, flags } => self.rename(caller, from, to, flags),
            Call::Set { at, attribute } => self.set(caller, at, attribute),
            Call::Look { at, question } => self.look(caller, at, question),
            Call::List { folder, buffer, size } => self.list(caller, folder, buffer, size),
            Call::Bind { socket, address, length } => self.bind(caller, socket, address, length),
            Call::Execute { at } => self.execute(caller, at),
            Call::Allocate { file, length } => self.workspace.allocate(caller, file, length),
            Call::Umask if caller.thread == 1 => {
                self.workspace.finish();
                DONE
            }
            Call::Umask => {
                self.umask.forget();
                Ok(Answer::Continue)
            }
            // With a lower limit on files, the guard could keep nothing for undo.
            Call::Limit { process } if locate::is_init(process) => fail(Errno::PERM),
            Call::Limit { .. } => Ok(Answer::Continue),
            Call::CatchChildren { action } => {
                caller.restart_after_signal(action);
                Ok(Answer::Continue)
            }
        }
    }
}
