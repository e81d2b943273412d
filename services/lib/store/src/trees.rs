//! Puts a folder into a backup while an agent may be changing it. No link is followed, so nothing that
//! the agent swaps in leads to a file of the host's.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, Read, Write},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{Dir, Mode, OFlags, openat, readlinkat},
    io::Errno,
};
use tar::{Builder, Header};

const MAX_DEPTH: usize = 256;

pub struct Packer<'a, W: Write> {
    pub tar: &'a mut Builder<W>,
    /// Each with why it could not be read.
    pub left_out: Vec<String>,
}

/// A file that shrinks is filled up, since its size is written before it.
struct Padded(File, Option<io::Error>);

impl Read for Padded {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer).unwrap_or_else(|error| {
            self.1 = Some(error);
            0
        }) {
            0 => io::repeat(0).read(buffer),
            length => Ok(length),
        }
    }
}

impl<W: Write> Packer<'_, W> {
    /// `source` must not be the agent's to replace. Only a failure to write is an error.
    pub fn add_tree(&mut self, source: &Path, name: &Path) -> io::Result<()> {
        let parent = File::open(source.parent().unwrap_or(source))?.into();
        self.add(&parent, source.file_name().unwrap_or_default(), name.into(), 0)
    }

    fn leave_out(&mut self, name: &Path, error: io::Error) -> io::Result<()> {
        if error.kind() != io::ErrorKind::NotFound {
            self.left_out.push(format!("{} ({error})", name.display()));
        }
        Ok(())
    }

    fn add(
        &mut self,
        folder: &OwnedFd,
        own: &OsStr,
        name: PathBuf,
        depth: usize,
    ) -> io::Result<()> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let found =
            openat(folder, own, flags, Mode::empty()).map(File::from).map_err(io::Error::from);
        let (metadata, found) = match found.and_then(|it| Ok((it.metadata()?, OwnedFd::from(it)))) {
            Ok(found) => found,
            Err(error) => return self.leave_out(&name, error),
        };
        let mut header = Header::new_gnu();
        header.set_metadata(&metadata);
        if metadata.is_symlink() {
            let target = readlinkat(&found, "", Vec::new())?;
            return self.tar.append_link(&mut header, name, OsStr::from_bytes(target.as_bytes()));
        }
        // A socket or a pipe holds nothing.
        if !metadata.is_dir() && !metadata.is_file() {
            return Ok(());
        }
        let opened = match File::open(format!(
            "/proc/self/fd/{}",
            std::os::fd::AsRawFd::as_raw_fd(&found)
        )) {
            Ok(_) if depth > MAX_DEPTH => return self.leave_out(&name, Errno::NAMETOOLONG.into()),
            Ok(opened) => opened,
            Err(error) => return self.leave_out(&name, error),
        };
        if metadata.is_file() {
            let mut data = Padded(opened, None);
            self.tar.append_data(&mut header, &name, data.by_ref().take(metadata.len()))?;
            return data.1.map_or(Ok(()), |error| self.leave_out(&name, error));
        }
        self.tar.append_data(&mut header, &name, io::empty())?;
        for entry in Dir::new(opened)? {
            let entry = match entry {
                Ok(entry) => entry,
                Err(error) => return self.leave_out(&name, error.into()),
            };
            let own = OsStr::from_bytes(entry.file_name().to_bytes());
            if own != "." && own != ".." {
                self.add(&found, own, name.join(own), depth + 1)?;
            }
        }
        Ok(())
    }
}
