//! Questions about files, which the kernel answers unless they are about a stand-in.

use std::{
    ffi::OsStr,
    fs, io,
    mem::offset_of,
    os::{fd::AsFd, unix::ffi::OsStrExt},
};

use redoubt_workspace::{detect, git_index, journal::look_at};
use rustix::{
    fs::{Access, AtFlags},
    io::Errno,
};

use super::{
    Answer, DONE, Guard,
    caller::Caller,
    fail,
    filter::{At, Question},
    locate::{Spot, Target, last_name},
    stand_ins::Hides,
    workspace::{Seen, Workspace},
};
use crate::sys;

const MAX_LISTING_BYTES: u64 = 1 << 20;
/// Of a `linux_dirent64`: its inode, the next one's position, its length and its type.
const HEAD_BYTES: usize = 19;
const LENGTH_AT: usize = 16;

impl Workspace {
    /// What the run sees at a path that may have a stand-in. `None` if the kernel would say the same.
    pub fn look_up(&mut self, caller: &Caller, at: At, path: Vec<u8>) -> Option<(Spot, Seen)> {
        let name = last_name(&path);
        let may_differ = self.stand_ins.may_be_called(name)
            || self.stand_ins.has_links()
            || self.rules.hides_any()
            || detect::is_suspect(name);
        let Target::Named(spot) =
            may_differ.then(|| self.locate_text(caller, at, Some(path)))?.ok()?
        else {
            return None;
        };
        let seen = match self.class_for_reading(&spot.path).ok()? {
            Some(class) => self.see(&spot, &class, false).ok()?,
            None => Seen::StandIn(self.shown_at(&spot.path)?),
        };
        let is_plain = matches!(seen, Seen::Real(_)) && !self.stand_ins.has_links();
        (!is_plain).then_some((spot, seen))
    }
}

impl Workspace {
    /// Git must not take a masked copy for a change, or it would commit the placeholders.
    fn stat_for_git(&self, spot: &Spot) -> io::Result<Option<Vec<u8>>> {
        let copy = self.stand_ins.get(&spot.path).filter(|it| !it.was_changed && !spot.has_slash);
        let Some(copy) = copy.filter(|_| self.is_for_git()) else { return Ok(None) };
        let mut stat = sys::stat(spot.folder.as_fd(), &spot.name, None)?;
        if copy.hides == Hides::Nothing {
            return Ok(Some(stat));
        }
        let Some(staged) = git_index::staged_stat(&spot.path) else { return Ok(None) };
        let long = |at: usize, field: usize| (at, u64::from(staged[field]).to_ne_bytes().to_vec());
        let short = |at: usize, field: usize| (at, staged[field].to_ne_bytes().to_vec());
        for (at, bytes) in [
            long(offset_of!(libc::stat, st_ctime), 0),
            long(offset_of!(libc::stat, st_ctime_nsec), 1),
            long(offset_of!(libc::stat, st_mtime), 2),
            long(offset_of!(libc::stat, st_mtime_nsec), 3),
            long(offset_of!(libc::stat, st_dev), 4),
            long(offset_of!(libc::stat, st_ino), 5),
            short(offset_of!(libc::stat, st_uid), 7),
            short(offset_of!(libc::stat, st_gid), 8),
            long(offset_of!(libc::stat, st_size), 9),
        ] {
            stat[at..at + bytes.len()].copy_from_slice(&bytes);
        }
        Ok(Some(stat))
    }
}

fn entry(name: &OsStr, inode: u64, kind: u8) -> Vec<u8> {
    let length = (HEAD_BYTES + name.len() + 1).next_multiple_of(8);
    let mut entry = [
        &inode.to_ne_bytes()[..],
        &[0; 8],
        &(length as u16).to_ne_bytes(),
        &[kind],
        name.as_bytes(),
    ]
    .concat();
    entry.resize(length, 0);
    entry
}

/// Each of the entries that the kernel has listed, with its name.
fn entries(mut listed: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    std::iter::from_fn(move || {
        let length = u16::from_ne_bytes(listed.get(LENGTH_AT..LENGTH_AT + 2)?.try_into().ok()?);
        let entry;
        (entry, listed) = listed.split_at_checked(length.into())?;
        Some((entry, entry.get(HEAD_BYTES..)?.split(|byte| *byte == 0).next()?))
    })
}

impl Guard {
    pub(super) fn look(
        &mut self,
        caller: &Caller,
        at: At,
        question: Question,
    ) -> io::Result<Answer> {
        let workspace = &mut self.workspace;
        let is_about_content = matches!(question, Question::Stat { .. } | Question::Statx { .. });
        let path = (is_about_content || workspace.stand_ins.has_changed())
            .then(|| caller.text(at.path?).ok());
        let Some((spot, seen)) =
            path.flatten().and_then(|path| workspace.look_up(caller, at, path))
        else {
            return Ok(Answer::Continue);
        };
        if let (Question::Stat { buffer }, Seen::StandIn(_)) = (&question, &seen)
            && let Some(stat) = workspace.stat_for_git(&spot)?
        {
            return caller.write(*buffer, &stat).and(DONE);
        }
        let (folder, name) = match seen {
            Seen::Absent => return fail(Errno::NOENT),
            Seen::StandIn(_) if spot.has_slash => return fail(Errno::NOTDIR),
            Seen::StandIn(number) => (workspace.stand_ins.store.as_fd(), number.to_string().into()),
            _ if spot.has_slash || matches!(question, Question::Extended | Question::Nothing) => {
                return Ok(Answer::Continue);
            }
            _ => (spot.folder.as_fd(), spot.name.clone()),
        };
        match question {
            Question::Stat { buffer } => caller.write(buffer, &sys::stat(folder, &name, None)?)?,
            Question::Statx { mask, buffer } => {
                caller.write(buffer, &sys::stat(folder, &name, Some(mask))?)?
            }
            Question::Access { mode } => rustix::fs::accessat(
                folder,
                &name,
                Access::from_bits_retain(mode),
                AtFlags::SYMLINK_NOFOLLOW,
            )?,
            Question::Target { buffer, size } => {
                let target = rustix::fs::readlinkat(folder, &name, Vec::new())?.into_bytes();
                let target = &target[..target.len().min(size as u32 as usize)];
                return caller.write(buffer, target).map(|()| Answer::Value(target.len() as i64));
            }
            Question::Extended => return fail(Errno::NODATA),
            Question::Nothing => {}
        }
        DONE
    }

    /// Stand-ins are listed first, and what the host has under their names not at all.
    pub(super) fn list(
        &self,
        caller: &Caller,
        folder: i32,
        buffer: u64,
        size: u64,
    ) -> io::Result<Answer> {
        let stand_ins = &self.workspace.stand_ins;
        let path =
            stand_ins.has_changed().then(|| fs::read_link(caller.link_to(folder)).ok()).flatten();
        let held = Vec::from_iter(path.iter().flat_map(|path| stand_ins.changed_in(path)));
        let Some(folder) = (!held.is_empty()).then(|| caller.descriptor(folder).ok()).flatten()
        else {
            return Ok(Answer::Continue);
        };
        let (size, mut listed) =
            (u64::from(size as u32).min(MAX_LISTING_BYTES) as usize, Vec::new());
        if rustix::fs::tell(&folder)? == 0 {
            for (name, stand_in) in &held {
                let Some(number) = stand_in.number else { continue };
                let inode =
                    look_at(&stand_ins.store, number.to_string())?.map_or(1, |it| it.stx_ino);
                let entry = entry(
                    name,
                    inode,
                    if stand_in.link.is_some() { libc::DT_LNK } else { libc::DT_REG },
                );
                // The rest of the room is for one of the host's, so that the position moves on.
                if listed.len() + entry.len() + HEAD_BYTES + 264 <= size {
                    listed.extend(entry);
                }
            }
        }
        let mut real = vec![0; size - listed.len()];
        loop {
            let length = sys::list_folder(folder.as_fd(), &mut real)?;
            let shown = entries(&real[..length])
                .filter(|(_, name)| !held.iter().any(|it| it.0.as_bytes() == *name));
            listed.extend(shown.flat_map(|(entry, _)| entry));
            if length == 0 || !listed.is_empty() {
                return caller.write(buffer, &listed).map(|()| Answer::Value(listed.len() as i64));
            }
        }
    }
}
