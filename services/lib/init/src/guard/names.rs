//! Making and removing names: folders, links, pipes.

use std::{
    ffi::OsString,
    io,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::PathBuf,
};

use redoubt_init::protocol::Access;
use redoubt_workspace::{Class, tree::by_descriptor};
use rustix::{
    fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags},
    io::Errno,
};

use super::{
    Answer, DONE, Guard,
    caller::Caller,
    fail,
    filter::{At, New},
    locate::{Spot, Target},
    publish::is_to_do_list,
    stand_ins::Hides,
    workspace::{Seen, Workspace},
};

const MAX_TWINS: usize = 100_000;

impl Guard {
    pub(super) fn make_name(&mut self, caller: &Caller, at: At, what: New) -> io::Result<Answer> {
        let (target, mode) = match what {
            New::Link { target } => (PathBuf::from(OsString::from_vec(caller.text(target)?)), 0),
            New::Folder { mode } | New::Node { mode } => (PathBuf::new(), mode),
        };
        let (spot, is_folder) =
            (self.workspace.locate_name(caller, at)?, matches!(what, New::Folder { .. }));
        let class = self.workspace.class_for_new(&spot, is_folder)?;
        let final_mode = self.umask.adopt(caller, mode)?;
        let kind = if mode & libc::S_IFMT == 0 {
            FileType::RegularFile
        } else {
            FileType::from_raw_mode(mode)
        };
        let (folder, name, mode) = (&spot.folder, &spot.name, Mode::from_raw_mode(mode & 0o1777));
        let make = || match what {
            New::Folder { .. } => rustix::fs::mkdirat(folder, name, mode),
            New::Node { .. } => rustix::fs::mknodat(folder, name, kind, mode, 0),
            New::Link { .. } => rustix::fs::symlinkat(&target, folder, name),
        };
        let Some(class) = class else { return make().map_or_else(fail, |()| DONE) };
        let workspace = &mut self.workspace;
        match what {
            // The run has removed it, and the host has it still.
            New::Folder { .. } if spot.kind() == Some(FileType::Directory) => {
                workspace.release(&spot.path)?
            }
            New::Link { .. } if workspace.holds(&spot, &class, true) => {
                let number = workspace.stand_ins.make_link(&target)?;
                workspace.hold(&spot, Some(number), Some(target.clone()))?;
            }
            New::Node { .. } if kind.is_file() && workspace.holds(&spot, &class, false) => {
                let number = workspace.stand_ins.make(final_mode, OFlags::WRONLY)?.0;
                workspace.hold(&spot, Some(number), None)?;
            }
            New::Node { .. } if !kind.is_file() && workspace.holds(&spot, &class, true) => {
                return fail(Errno::PERM);
            }
            _ => workspace.record(&spot, make)?,
        }
        DONE
    }

    pub(super) fn remove(
        &mut self,
        caller: &Caller,
        at: At,
        is_folder: bool,
    ) -> io::Result<Answer> {
        let (workspace, flags) =
            (&mut self.workspace, if is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() });
        let spot = workspace.locate_name(caller, at)?;
        if spot.has_slash && spot.kind().is_some_and(|it| !it.is_dir()) {
            return fail(Errno::NOTDIR);
        }
        let remove = || rustix::fs::unlinkat(&spot.folder, &spot.name, flags);
        let Some(class) = workspace.class_for_changing(&spot.path)?.filter(|_| spot.name != ".")
        else {
            return remove().map_or_else(fail, |()| DONE);
        };
        let seen = workspace.see(&spot, &class, false)?;
        let is_a_folder = matches!(seen, Seen::Real(_)) && spot.kind() == Some(FileType::Directory);
        match seen {
            Seen::Absent => return fail(Errno::NOENT),
            _ if is_folder != is_a_folder => {
                return fail(if is_folder { Errno::NOTDIR } else { Errno::ISDIR });
            }
            _ if is_folder => workspace.remove_folder(&spot)?,
            _ => workspace.remove_file(&spot, &class)?,
        }
        DONE
    }

    pub(super) fn link(&mut self, caller: &Caller, from: At, to: At) -> io::Result<Answer> {
        let workspace = &mut self.workspace;
        let (from, to) = (workspace.locate(caller, from)?, workspace.locate_name(caller, to)?);
        let to_class = workspace.class_for_new(&to, false)?;
        let from = match from {
            Target::Named(from) if from.has_slash && from.kind().is_some_and(|it| !it.is_dir()) => {
                return fail(Errno::NOTDIR);
            }
            Target::Named(from) => from,
            Target::Nameless { file, was_granted: false } if to_class.is_none() => {
                rustix::fs::linkat(
                    CWD,
                    by_descriptor(&file),
                    &to.folder,
                    &to.name,
                    AtFlags::SYMLINK_FOLLOW,
                )?;
                return DONE;
            }
            Target::Nameless { .. } => return fail(Errno::XDEV),
        };
        let link =
            || rustix::fs::linkat(&from.folder, &from.name, &to.folder, &to.name, AtFlags::empty());
        let (from_class, to_class) = match (workspace.access(&from.path), to_class) {
            (Access::Own, None) => return link().map_or_else(fail, |()| DONE),
            (Access::Write, Some(class)) => {
                (workspace.class_for_changing(&from.path)?.unwrap_or_default(), class)
            }
            _ => return fail(if from.found.is_some() { Errno::XDEV } else { Errno::NOENT }),
        };
        let is_link = from.kind() == Some(FileType::Symlink);
        match workspace.see(&from, &from_class, true)? {
            Seen::Real(_) if from.kind() == Some(FileType::Directory) => return fail(Errno::PERM),
            Seen::Real(_)
                if !workspace.holds(&from, &from_class, is_link)
                    && !workspace.holds(&to, &to_class, is_link) =>
            {
                workspace.before(&to)?;
                link().inspect_err(|_| workspace.recorder.undone(&to.path))?;
                let moved = workspace.recorder.about_to_move(&from);
                workspace.recorder.arrived(&moved, &to.path, &mut workspace.chores);
                if let Some(stamp) =
                    from.stamp().filter(|_| !from_class.in_git && workspace.twins.len() < MAX_TWINS)
                {
                    let names = workspace.twins.entry(stamp.inode).or_default();
                    names.retain(|it| *it != from.path && *it != to.path);
                    names.extend([from.path.clone(), to.path.clone()]);
                }
            }
            seen => workspace.copy(&from, seen, &to, &to_class)?,
        }
        DONE
    }
}

impl Workspace {
    /// For a name that must not be there yet.
    pub fn class_for_new(&mut self, spot: &Spot, is_folder: bool) -> io::Result<Option<Class>> {
        let held = self.stand_ins.get(&spot.path).filter(|it| it.is_changed);
        if held.map_or(spot.found.is_some(), |it| it.number.is_some()) {
            return fail(Errno::EXIST);
        }
        if spot.has_slash && !is_folder {
            return fail(Errno::NOENT);
        }
        let class = self.class_for_changing(&spot.path)?;
        if let Some(class) = &class {
            self.see(spot, class, false)?;
            self.prepare_for_name(spot, class)?;
        }
        Ok(class)
    }

    /// Before something comes to be at `spot`.
    pub fn prepare_for_name(&mut self, spot: &Spot, class: &Class) -> io::Result<()> {
        let is_removed = |folder: &&std::path::Path| self.stand_ins.link_at(folder).is_some();
        if spot.path.parent().filter(is_removed).is_some() {
            return fail(Errno::NOENT);
        }
        self.refuse_new_repository(spot, class)
    }

    /// Whatever the run sees at `spot`, which is no folder.
    pub fn remove_file(&mut self, spot: &Spot, class: &Class) -> io::Result<()> {
        let Some(kind) = spot.kind().filter(|it| !it.is_dir()) else {
            return self.release(&spot.path);
        };
        let is_protected =
            if kind.is_symlink() { class.protects_link() } else { class.protects_file() };
        let known = self.stand_ins.get(&spot.path);
        let is_masked =
            known.is_some_and(|it| it.hides != Hides::Nothing || it.base != spot.stamp());
        // Without these, git obeys nothing that it did not obey before.
        let may_go = is_to_do_list(&spot.path)
            || kind.is_file() && (spot.name == "commondir" || spot.name == ".git");
        let is_the_users = is_masked || is_protected && (class.is_named_by_user || !may_go);
        if is_the_users && !self.recorder.is_made(spot) {
            return self.hold(spot, None, None);
        }
        self.record(spot, || rustix::fs::unlinkat(&spot.folder, &spot.name, AtFlags::empty()))?;
        self.settings.remove(&spot.path);
        self.release(&spot.path)
    }

    /// One that is empty only as the run sees it stays on the host.
    fn remove_folder(&mut self, spot: &Spot) -> io::Result<()> {
        let held = Vec::from_iter(self.stand_ins.changed_in(&spot.path));
        if held.iter().any(|(_, it)| it.number.is_some()) {
            return fail(Errno::NOTEMPTY);
        }
        if held.is_empty() {
            return self.record(spot, || {
                rustix::fs::unlinkat(&spot.folder, &spot.name, AtFlags::REMOVEDIR)
            });
        }
        for entry in Dir::new(spot.open(OFlags::DIRECTORY)?)? {
            let entry = entry?;
            let name = entry.file_name().to_bytes();
            if name != b"." && name != b".." && !held.iter().any(|(own, _)| own.as_bytes() == name)
            {
                return fail(Errno::NOTEMPTY);
            }
        }
        self.hold(spot, None, None)
    }
}
