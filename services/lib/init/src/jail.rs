//! The host's side of starting a sandbox, and the only code that acts as root for a run.

use std::{
    collections::{HashMap, hash_map::Entry},
    ffi::CString,
    fs::{self, File},
    io::{self, Seek, Write},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::{fs::PermissionsExt, process::CommandExt},
    },
    path::Path,
    process::Command,
};

use anyhow::{Context, Result, ensure};
use redoubt_init::protocol::{self, FIRST_FILE_FD, FileSource, Idmap, Jail, STAGE, Staged};
use rustix::{
    fs::{CWD, FileType, Gid, MemfdFlags, Mode, OFlags, ResolveFlags, Uid},
    io::FdFlags,
    mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags},
    process::{self, Signal, WaitOptions},
    thread,
};

use crate::sys;

pub fn enter() -> Result<()> {
    sys::close_from(FIRST_FILE_FD)
        .context("this kernel lacks close_range; Redoubt needs Linux 5.14 or later")?;
    let jail: Jail = protocol::read_frame(File::from(io::stdin().as_fd().try_clone_to_owned()?))?;
    for procs in &jail.cgroups {
        fs::write(procs, "0")
            .with_context(|| format!("cannot join the cgroup of {}", procs.display()))?;
    }
    process::umask(Mode::from_raw_mode(0o022));
    if !jail.staged.is_empty() {
        enter_mount_namespace(jail.drop_to.is_none())?;
        stage(&jail.staged, jail.drop_to, jail.scratch_bytes)?;
    }
    if let Some(id) = jail.drop_to {
        become_unprivileged(id).with_context(|| format!("cannot become user {id}"))?;
    }
    let _files = (FIRST_FILE_FD..)
        .zip(&jail.files)
        .map(|(fd, source)| open_as(fd, source))
        .collect::<Result<Vec<_>>>()?;
    let error = Command::new(&jail.bubblewrap).args(&jail.args).exec();
    Err(error).with_context(|| format!("cannot run {}", jail.bubblewrap.display()))
}

fn enter_mount_namespace(unprivileged: bool) -> Result<()> {
    let (uid, gid) = (process::geteuid().as_raw(), process::getegid().as_raw());
    let enter = || -> io::Result<()> {
        sys::unshare_namespaces(unprivileged)?;
        if unprivileged {
            fs::write("/proc/self/setgroups", "deny")?;
            fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
            fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))?;
        }
        Ok(mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?)
    };
    enter().context("cannot make a mount namespace for staging")
}

fn stage(staged: &[Staged], workload: Option<u32>, scratch_bytes: Option<u64>) -> Result<()> {
    let mut mappings = Mappings { workload, by_owner: HashMap::new() };
    // All are taken hold of first, since the stage may cover some of them.
    let detach = |staged: &Staged| {
        staged.source.as_ref().map(|source| detach(source, staged, &mut mappings)).transpose()
    };
    let trees = staged.iter().map(detach).collect::<Result<Vec<_>>>()?;
    let private = MountFlags::NOSUID | MountFlags::NODEV;
    let options = CString::new(
        scratch_bytes.map_or("mode=755".into(), |bytes| format!("mode=755,size={bytes}")),
    )?;
    mount::mount("tmpfs", STAGE, "tmpfs", private, &*options)
        .with_context(|| format!("cannot mount over {STAGE}"))?;
    for (position, tree) in trees.iter().enumerate() {
        let target = protocol::staged_path(position);
        let Some(tree) = tree else {
            fs::create_dir(&target)?;
            // A folder of the stage itself, so that all of them share its size.
            fs::set_permissions(&target, fs::Permissions::from_mode(0o700))?;
            std::os::unix::fs::chown(&target, workload, workload)?;
            if staged[position].no_execute {
                mount::mount_bind(&target, &target)?;
                mount::mount_remount(&target, private | MountFlags::BIND | MountFlags::NOEXEC, "")?;
            }
            continue;
        };
        if FileType::from_raw_mode(rustix::fs::fstat(tree)?.st_mode).is_dir() {
            fs::create_dir(&target)?;
        } else {
            File::create(&target)?;
        }
        mount::move_mount(tree, "", CWD, &target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
            .with_context(|| format!("cannot stage a mount at {}", target.display()))?;
    }
    Ok(())
}

fn detach(source: &Path, staged: &Staged, mappings: &mut Mappings) -> Result<OwnedFd> {
    let name = source.display();
    // The runner resolved every link in this path, so one that is there now was swapped in.
    let place = rustix::fs::openat2(
        CWD,
        source,
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    )
    .with_context(|| format!("cannot open {name}"))?;
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE;
    let tree = mount::open_tree(&place, "", flags | OpenTreeFlags::AT_EMPTY_PATH)
        .with_context(|| format!("cannot mount {name}"))?;
    if staged.no_execute {
        sys::set_mount_attributes(tree.as_fd(), libc::MOUNT_ATTR_NOEXEC, None)
            .with_context(|| format!("cannot forbid execution in {name}"))?;
    }
    if staged.idmap != Idmap::No {
        let mapped =
            sys::set_mount_attributes(tree.as_fd(), 0, Some(mappings.for_owner_of(&tree)?.as_fd()));
        if staged.idmap == Idmap::Required {
            mapped.with_context(|| format!("cannot make an idmapped mount of {name}"))?;
        }
    }
    Ok(tree)
}

/// User namespaces that show one owner's files as the workload's.
struct Mappings {
    workload: Option<u32>,
    by_owner: HashMap<(u32, u32), File>,
}

impl Mappings {
    fn for_owner_of(&mut self, tree: &OwnedFd) -> Result<&File> {
        let (owner, workload) =
            (rustix::fs::fstat(tree)?, self.workload.context("only root can map ids")?);
        let vacant = match self.by_owner.entry((owner.st_uid, owner.st_gid)) {
            Entry::Occupied(known) => return Ok(known.into_mut()),
            Entry::Vacant(vacant) => vacant,
        };
        let holder = sys::spawn_in_user_namespace()
            .context("cannot make a user namespace for an id mapping")?;
        let folder = format!("/proc/{}", holder.as_raw_nonzero());
        let namespace =
            fs::write(format!("{folder}/uid_map"), format!("{} {workload} 1", owner.st_uid))
                .and_then(|()| {
                    fs::write(format!("{folder}/gid_map"), format!("{} {workload} 1", owner.st_gid))
                })
                .and_then(|()| File::open(format!("{folder}/ns/user")));
        process::kill_process(holder, Signal::KILL)?;
        process::waitpid(Some(holder), WaitOptions::empty())?;
        Ok(vacant.insert(
            namespace.with_context(|| format!("cannot become user {workload} in an id mapping"))?,
        ))
    }
}

fn become_unprivileged(id: u32) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    Ok(thread::set_thread_res_uid(uid, uid, uid)?)
}

/// The runner has already told bubblewrap which descriptor each file has.
fn open_as(fd: i32, source: &FileSource) -> Result<File> {
    let in_memory = |text: &str| {
        let mut file = File::from(rustix::fs::memfd_create("file", MemfdFlags::empty())?);
        file.write_all(text.as_bytes())?;
        file.rewind().map(|()| file)
    };
    let file = match source {
        FileSource::Text(text) => in_memory(text),
        FileSource::Copy(path) => File::open(path).or_else(|_| in_memory("")),
    }?;
    ensure!(file.as_raw_fd() == fd, "descriptor {fd} is already in use");
    rustix::io::fcntl_setfd(&file, FdFlags::empty())?;
    Ok(file)
}
