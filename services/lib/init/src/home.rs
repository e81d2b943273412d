//! Copies the launcher's settings into the sandbox's home. An earlier workload may have left anything
//! there, so no link is followed and no mount is entered.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs::File,
    io::{self, Read, Write},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result};
use redoubt_init::protocol::HomeFiles;
use rustix::{
    fs::{self, AtFlags, Mode, OFlags, ResolveFlags},
    io::Errno,
};

/// The files that the last run copied in, with their versions.
const LIST: &str = ".redoubt-copied.json";
const MAX_LIST_BYTES: u64 = 4 << 20;

type List = BTreeMap<PathBuf, Option<String>>;

pub fn fill(HomeFiles { home, files }: &HomeFiles) -> Result<()> {
    let home = OwnedFd::from(File::open(home).context("cannot open the home")?);
    let mut list = read_list(&home).unwrap_or_default();
    let (files, absent): (BTreeMap<_, _>, BTreeMap<_, _>) =
        files.iter().partition(|(_, file)| !file.text.is_empty());
    if files.is_empty() && list.is_empty() {
        return Ok(());
    }
    // What the user has deleted must not go on instructing the agent. A file with a version stays for
    // a run that does not speak of it, since a named home may serve several agents.
    let is_gone = |path: &PathBuf, version: &mut Option<String>| {
        !files.contains_key(path) && (version.is_none() || absent.contains_key(path))
    };
    for (path, _) in list.extract_if(.., is_gone) {
        if let (Ok(folder), Some(name)) = (folder_of(&home, &path), path.file_name()) {
            let _ = fs::unlinkat(folder, name, AtFlags::empty());
        }
    }
    for (path, file) in files {
        let earlier = list.insert(path.clone(), file.version.clone());
        let is_there = open(&home, path, OFlags::PATH).is_ok();
        let is_current = earlier.as_ref() == Some(&file.version);
        if is_there && is_current && file.version.is_some() {
            continue;
        }
        // It was made in this home, and there may be no other copy.
        if is_there && earlier.is_none() {
            let _ = folder_of(&home, path)
                .map(|folder| path.file_name().map(|name| move_aside(&folder, name)));
        }
        match write(&home, path, file.text.as_bytes(), file.executable) {
            // A grant stands there, and shows the user's own file.
            Err(error)
                if matches!(Errno::from_io_error(&error), Some(Errno::XDEV | Errno::BUSY)) => {}
            written => written.with_context(|| {
                format!("cannot copy ~/{} in; `--home NAME` starts from a new home", path.display())
            })?,
        }
    }
    write(&home, LIST.as_ref(), &serde_json::to_vec(&list)?, false)
        .context("cannot write to the home")
}

fn open(folder: &OwnedFd, path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let within = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    fs::openat2(folder, path, flags | OFlags::CLOEXEC, Mode::empty(), within)
}

fn read_list(home: &OwnedFd) -> Option<List> {
    let file = File::from(open(home, LIST.as_ref(), OFlags::NONBLOCK).ok()?);
    serde_json::from_reader(io::BufReader::new(file.take(MAX_LIST_BYTES))).ok()
}

/// Two runs can share a kept home, and each is process 1 to itself.
fn unused_name(kind: &str) -> String {
    format!(".redoubt-{kind}-{}", SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos())
}

fn move_aside(folder: &OwnedFd, name: &OsStr) -> rustix::io::Result<()> {
    let mut aside = name.to_owned();
    aside.push(unused_name("moved"));
    fs::renameat(folder, name, folder, aside)
}

/// Makes the folders above `path`, and opens the last.
fn folder_of(home: &OwnedFd, path: &Path) -> io::Result<OwnedFd> {
    let mut folder = home.try_clone()?;
    for name in path.parent().into_iter().flatten() {
        let enter = || {
            let _ = fs::mkdirat(&folder, name, Mode::RWXU);
            open(&folder, name.as_ref(), OFlags::DIRECTORY)
        };
        folder = match enter() {
            Err(Errno::LOOP | Errno::NOTDIR) => move_aside(&folder, name).and_then(|()| enter()),
            entered => entered,
        }?;
    }
    Ok(folder)
}

fn write(home: &OwnedFd, path: &Path, bytes: &[u8], executable: bool) -> io::Result<()> {
    let (folder, new) = (folder_of(home, path)?, unused_name("new"));
    let name = path.file_name().ok_or(io::ErrorKind::InvalidInput)?;
    let mode = if executable { Mode::RWXU } else { Mode::RUSR | Mode::WUSR };
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    File::from(fs::openat(&folder, &new, flags, mode)?).write_all(bytes)?;
    let put = || fs::renameat(&folder, &new, &folder, name);
    let renamed = match put() {
        Err(Errno::ISDIR) => move_aside(&folder, name).and_then(|()| put()),
        renamed => renamed,
    };
    Ok(renamed.inspect_err(|_| _ = fs::unlinkat(&folder, &new, AtFlags::empty()))?)
}
