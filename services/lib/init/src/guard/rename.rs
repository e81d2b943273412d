//! Renaming. A file that goes to or from a protected path is copied, so that no descriptor and no other
//! name leads to what arrives there.

use std::{
    ffi::OsString,
    fs, io,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use redoubt_workspace::Class;
use rustix::{
    fs::{AtFlags, FileType, Mode, OFlags, RenameFlags},
    io::Errno,
};

use super::{
    Answer, DONE, Guard,
    caller::Caller,
    fail,
    filter::At,
    locate::Spot,
    recorder::Moved,
    workspace::{Seen, Workspace},
};

/// A folder with more in it is not renamed, and `mv` copies it.
const MAX_MOVED: usize = 500_000;

fn rename(from: &Spot, to: &Spot, flags: RenameFlags) -> rustix::io::Result<()> {
    rustix::fs::renameat_with(&from.folder, &from.name, &to.folder, &to.name, flags)
}

impl Guard {
    pub(super) fn rename(
        &mut self,
        caller: &Caller,
        from: At,
        to: At,
        flags: RenameFlags,
    ) -> io::Result<Answer> {
        let workspace = &mut self.workspace;
        let (from, to) = (workspace.locate_name(caller, from)?, workspace.locate_name(caller, to)?);
        let is_folder = |spot: &Spot| spot.kind() == Some(FileType::Directory);
        if flags.contains(RenameFlags::WHITEOUT) {
            return fail(Errno::PERM);
        }
        if flags.contains(RenameFlags::NOREPLACE | RenameFlags::EXCHANGE) {
            return fail(Errno::INVAL);
        }
        // `mv` asks this way whether its target is there.
        let is_taken = to.found.is_some() && workspace.stand_ins.link_at(&to.path).is_none();
        if flags.contains(RenameFlags::NOREPLACE) && from.found.is_some() && is_taken {
            return fail(Errno::EXIST);
        }
        if (from.has_slash || to.has_slash) && from.found.is_some() && !is_folder(&from) {
            return fail(Errno::NOTDIR);
        }
        // The kernel lets the folders above a mount point be renamed, and the rules go by paths.
        let is_pinned = |spot: &Spot| spot.name == "." || workspace.holds_a_place(&spot.path);
        if is_pinned(&from) || is_pinned(&to) {
            return fail(Errno::BUSY);
        }
        if workspace.grant_of(&from.path) != workspace.grant_of(&to.path) {
            return fail(Errno::XDEV);
        }
        let classes =
            (workspace.class_for_changing(&from.path)?, workspace.class_for_changing(&to.path)?);
        let (Some(from_class), Some(to_class)) = classes else {
            return rename(&from, &to, flags).map_or_else(fail, |()| DONE);
        };
        let is_exchange = flags.contains(RenameFlags::EXCHANGE);
        let seen = workspace.see(&from, &from_class, true)?;
        let replaced = workspace.see(&to, &to_class, is_exchange)?;
        match (&seen, &replaced) {
            (Seen::Absent, _) => return fail(Errno::NOENT),
            (_, Seen::Absent) if is_exchange => return fail(Errno::NOENT),
            (_, Seen::Absent) => workspace.prepare_for_name(&to, &to_class)?,
            _ if flags.contains(RenameFlags::NOREPLACE) => return fail(Errno::EXIST),
            _ if from.path == to.path => return DONE,
            _ => {}
        }
        let is_plain = |workspace: &Workspace, it: &Spot| {
            let is_link = !it.kind().is_some_and(FileType::is_file);
            !workspace.holds(&from, &from_class, is_link)
                && !workspace.holds(&to, &to_class, is_link)
        };
        match (seen, replaced) {
            (Seen::Real(_), Seen::Real(_)) if is_exchange => {
                let are_alike = from_class == to_class && !from_class.in_git;
                let may_go = |it: &Spot| match is_folder(it) {
                    true => are_alike && workspace.stand_ins.changed_in(&it.path).next().is_none(),
                    false => is_plain(workspace, it),
                };
                if !(may_go(&from) && may_go(&to)) {
                    return fail(Errno::INVAL);
                }
                workspace.exchange(&from, &to)?;
            }
            // As on a filesystem that cannot exchange.
            _ if is_exchange => return fail(Errno::INVAL),
            (Seen::Real(_), Seen::StandIn(_)) if is_folder(&from) => return fail(Errno::NOTDIR),
            (Seen::Real(_), _) if is_folder(&from) => {
                workspace.move_folder(&from, &to, [&from_class, &to_class], flags)?
            }
            (_, Seen::Real(_)) if is_folder(&to) => return fail(Errno::ISDIR),
            (Seen::Real(_), _) if is_plain(workspace, &from) => {
                workspace.move_real(&from, &to, flags)?
            }
            (seen, _) => {
                workspace.copy(&from, seen, &to, &to_class)?;
                workspace.remove_file(&from, &from_class)?;
                // Git expects its next command to find what it has just set.
                workspace.publish(&to.path, false)?;
            }
        }
        DONE
    }
}

impl Workspace {
    /// What is in `folder`, from there, with each folder before what it holds.
    fn contents(&self, folder: &Spot) -> io::Result<Vec<PathBuf>> {
        let (grant, mut found) = (self.grant_of(&folder.path), Vec::new());
        let mut folders =
            Vec::from_iter((folder.kind() == Some(FileType::Directory)).then(PathBuf::new));
        while let Some(inside) = folders.pop() {
            let whole = folder.path.components().chain(inside.components()).collect::<PathBuf>();
            if self.recorder.output_folder(&grant, &whole).is_some() {
                continue;
            }
            for entry in fs::read_dir(whole).into_iter().flatten().flatten() {
                found.push(inside.join(entry.file_name()));
                folders.extend(
                    found.last().filter(|_| entry.file_type().is_ok_and(|it| it.is_dir())).cloned(),
                );
            }
            if found.len() > MAX_MOVED {
                return fail(Errno::XDEV);
            }
        }
        Ok(found)
    }

    /// Puts on the record that all that is at and in `from` is about to be at `to`. Gives the pairs.
    fn before_move(&mut self, from: &Spot, to: &Spot) -> io::Result<Vec<(Moved, PathBuf)>> {
        self.before(from)?;
        self.before(to)?;
        let mut pairs = vec![(self.recorder.about_to_move(from), to.path.clone())];
        for inside in self.contents(from)? {
            let Ok(old) = Spot::at(&from.path.join(&inside)) else { continue };
            let path = to.path.join(&inside);
            // Only an exchange finds anything there.
            let there = Spot::at(&path).ok().and_then(|it| it.found.is_some().then_some(it));
            self.before(&old)?;
            pairs.push((self.recorder.about_to_move(&old), path.clone()));
            self.before(&there.unwrap_or(Spot { path, found: None, ..old }))?;
        }
        Ok(pairs)
    }

    fn after_move(&mut self, pairs: Vec<(Moved, PathBuf)>, has_moved: bool) {
        if !has_moved {
            return pairs.iter().for_each(|(old, new)| {
                [&old.path, new].into_iter().for_each(|it| self.recorder.undone(it))
            });
        }
        let filled =
            std::collections::HashSet::<&PathBuf>::from_iter(pairs.iter().map(|(_, new)| new));
        for (old, new) in &pairs {
            if !filled.contains(&old.path) {
                self.recorder.leave(&old.path, None);
            }
            self.recorder.arrived(old, new, &mut self.chores);
        }
    }

    fn move_real(&mut self, from: &Spot, to: &Spot, flags: RenameFlags) -> io::Result<()> {
        // The kernel does nothing with two names of one file.
        if from.found.is_some()
            && from.stamp() == to.stamp()
            && from.kind() != Some(FileType::Directory)
        {
            return Ok(());
        }
        let pairs = self.before_move(from, to)?;
        let moved = rename(from, to, flags);
        self.after_move(pairs, moved.is_ok());
        if let Some(names) = from.stamp().and_then(|it| self.twins.get_mut(&it.inode)) {
            names
                .iter_mut()
                .filter(|it| moved.is_ok() && **it == from.path)
                .for_each(|it| it.clone_from(&to.path));
        }
        Ok(moved?)
    }

    fn exchange(&mut self, one: &Spot, other: &Spot) -> io::Result<()> {
        let mut pairs = self.before_move(one, other)?;
        pairs.extend(self.before_move(other, one)?);
        let moved = rename(one, other, RenameFlags::EXCHANGE);
        self.after_move(pairs, moved.is_ok());
        Ok(moved?)
    }

    /// Where the rules differ at its two ends, the answer is the one for two filesystems. `mv` then
    /// copies each file, and each meets the rules.
    fn move_folder(
        &mut self,
        from: &Spot,
        to: &Spot,
        classes: [&Class; 2],
        flags: RenameFlags,
    ) -> io::Result<()> {
        if to.path.starts_with(&from.path) {
            return fail(Errno::INVAL);
        }
        let has_commondir = |folder: &Path| folder.join("commondir").symlink_metadata().is_ok();
        // A `commondir` names the folder two above its own, which would become another.
        let holds_a_worktree = || {
            has_commondir(&from.path)
                || fs::read_dir(&from.path)
                    .into_iter()
                    .flatten()
                    .flatten()
                    .any(|it| has_commondir(&it.path()))
        };
        if classes[0] != classes[1]
            || classes[0].protects_beneath()
            || classes[0].in_git && holds_a_worktree()
            || self.stand_ins.link_at(&to.path).is_some()
            || self.stand_ins.changed_in(&to.path).next().is_some()
        {
            return fail(Errno::XDEV);
        }
        self.move_real(from, to, flags)?;
        for old in Vec::from_iter(self.stand_ins.beneath(&from.path).map(|(path, _)| path.clone()))
        {
            let new = to.path.join(old.strip_prefix(&from.path).unwrap_or(&old));
            match self
                .stand_ins
                .link_at(&old)
                .is_some()
                .then(|| self.stand_ins.take(&old))
                .flatten()
            {
                Some(stand_in) => {
                    self.recorder.write(&old, redoubt_workspace::journal::Event::Released)?;
                    self.put_changed(&new, stand_in)?;
                    self.chores.add(super::chores::Chore::Publish(new));
                }
                None => self.release(&old)?,
            }
        }
        Ok(())
    }

    /// Puts at `to` a copy of what the run sees at `from`, which is no folder.
    pub fn copy(&mut self, from: &Spot, seen: Seen, to: &Spot, class: &Class) -> io::Result<()> {
        let (file, link) = match (seen, from.kind()) {
            (Seen::Absent, _) => return fail(Errno::NOENT),
            (Seen::Unfinished(_), _) => return fail(Errno::BUSY),
            (Seen::StandIn(number), _) => match self.stand_ins.link_at(&from.path).flatten() {
                Some(target) => (None, target.to_owned()),
                None => (Some(self.stand_ins.open(number, OFlags::RDONLY)?), PathBuf::new()),
            },
            (Seen::Real(_), Some(FileType::RegularFile)) => {
                (Some(from.open(OFlags::RDONLY)?.into()), PathBuf::new())
            }
            (Seen::Real(_), Some(FileType::Symlink)) => {
                let target = rustix::fs::readlinkat(&from.folder, &from.name, Vec::new())?;
                (None, OsString::from_vec(target.into_bytes()).into())
            }
            (Seen::Real(_), _) => return fail(Errno::PERM),
        };
        if self.holds(to, class, file.is_none()) {
            return match file {
                Some(file) => {
                    self.copy_of(file).and_then(|number| self.hold(to, Some(number), None))
                }
                None => {
                    let number = self.stand_ins.make_link(&link)?;
                    self.hold(to, Some(number), Some(link))
                }
            };
        }
        self.before(to)?;
        let _ = rustix::fs::unlinkat(&to.folder, &to.name, AtFlags::empty());
        let made = match file {
            None => rustix::fs::symlinkat(&link, &to.folder, &to.name).map_err(Into::into),
            Some(mut file) => file.metadata().and_then(|own| {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mut copy =
                    fs::File::from(rustix::fs::openat(&to.folder, &to.name, flags, Mode::RUSR)?);
                io::copy(&mut file, &mut copy)?;
                let mode = std::os::unix::fs::MetadataExt::mode(&own) & 0o777;
                rustix::fs::fchmod(&copy, Mode::from_raw_mode(mode))?;
                copy.set_modified(own.modified()?)
            }),
        };
        self.recorder.after(to);
        made
    }
}
