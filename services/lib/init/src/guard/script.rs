//! Running a script that is a stand-in, such as a hook that the run has made. The kernel cannot find it,
//! so the caller is made to run this program, which asks the guard what was meant and starts its
//! interpreter.

use std::{
    collections::HashMap,
    env,
    ffi::{OsStr, OsString},
    fs, io,
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        process::CommandExt,
    },
    process::Command,
};

use anyhow::{Context, Result};
use redoubt_workspace::tree::read_start;
use rustix::{
    fs::{Access, AtFlags, StatVfsMountFlags},
    io::Errno,
};

use super::{Answer, Guard, caller::Caller, fail, filter::At, workspace::Seen};

/// This program, spelt as nobody else would.
pub const PROGRAM: &std::ffi::CStr = c"//.redoubt-init";
/// What it opens to learn the script's path.
pub const QUESTION: &str = "/.redoubt-init/script";
/// The kernel reads no more of a script's first line.
const FIRST_LINE_BYTES: u64 = 256;
const MAX_STARTING: usize = 1024;

/// The path that each process meant to run.
#[derive(Default)]
pub struct Scripts(HashMap<i32, Vec<u8>>);

impl Scripts {
    pub(super) fn take(&mut self, caller: &Caller) -> io::Result<Vec<u8>> {
        Ok(self.0.remove(&caller.thread).ok_or(Errno::NOTDIR)?)
    }
}

impl Guard {
    pub(super) fn execute(&mut self, caller: &Caller, at: At) -> io::Result<Answer> {
        let (workspace, address) = (&mut self.workspace, at.path.unwrap_or_default());
        let path = workspace.stand_ins.has_changed().then(|| caller.text(address).ok()).flatten();
        let Some((path, (spot, seen))) =
            path.and_then(|it| Some((it.clone(), workspace.look_up(caller, at, it)?)))
        else {
            return Ok(Answer::Continue);
        };
        let allowed = |folder, name: &OsStr| {
            rustix::fs::accessat(folder, name, Access::EXEC_OK, AtFlags::empty())
        };
        match seen {
            Seen::Absent => return fail(Errno::NOENT),
            Seen::StandIn(number) if workspace.stand_ins.link_at(&spot.path).is_some() => {
                allowed(&workspace.stand_ins.store, number.to_string().as_ref())?
            }
            // It is the host's own, behind a link that is not.
            Seen::Real(_) if workspace.stand_ins.link_at(&named(caller, at, &path)).is_some() => {
                allowed(&spot.folder, &spot.name)?
            }
            _ => return Ok(Answer::Continue),
        }
        let is_forbidden =
            rustix::fs::fstatvfs(&spot.folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC);
        if is_forbidden || path.len() < PROGRAM.count_bytes() {
            return fail(Errno::ACCESS);
        }
        if self.scripts.0.len() >= MAX_STARTING {
            self.scripts.0.clear();
        }
        self.scripts.0.insert(caller.process()?, path);
        caller.write(address, PROGRAM.to_bytes_with_nul()).map(|()| Answer::Continue)
    }
}

fn named(caller: &Caller, at: At, path: &[u8]) -> std::path::PathBuf {
    let here = fs::read_link(caller.link_to(at.folder)).unwrap_or_default();
    here.join(OsStr::from_bytes(path)).components().collect()
}

/// Becomes the script's interpreter, as the kernel would have.
pub fn run() -> Result<()> {
    let script = OsString::from_vec(fs::read(QUESTION)?);
    let start = read_start(script.as_ref(), FIRST_LINE_BYTES).unwrap_or_default();
    let line = start.strip_prefix(b"#!").and_then(|it| it.split(|byte| *byte == b'\n').next());
    let mut words = line.unwrap_or(b"/bin/sh").trim_ascii().splitn(2, u8::is_ascii_whitespace);
    let interpreter = OsStr::from_bytes(words.next().unwrap_or_default());
    let option = words.map(|it| OsStr::from_bytes(it.trim_ascii()));
    let error =
        Command::new(interpreter).args(option).arg(&script).args(env::args_os().skip(1)).exec();
    Err(error).with_context(|| format!("cannot run {}", script.display()))
}
