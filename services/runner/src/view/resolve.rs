//! Resolves a path as the kernel does, remembering the links on the way.

use std::{
    fs, io,
    path::{Component, Path, PathBuf},
};

use redoubt_workspace::tree::read_start;

const MAX_LINKS: usize = 40;

#[derive(Clone, Debug)]
pub struct Link {
    /// Where the link is, with no link in the folders above it.
    pub path: PathBuf,
    pub target: PathBuf,
    /// `path`, and what was left to resolve: the same file by way of this link.
    pub onward: PathBuf,
}

pub struct Resolved {
    pub path: PathBuf,
    pub links: Vec<Link>,
}

impl Resolved {
    pub fn locations(&self) -> impl Iterator<Item = &Path> {
        self.links.iter().map(|link| link.path.as_path()).chain([self.path.as_path()])
    }
}

/// The first lines of a file, or nothing.
pub fn start_of(path: &Path) -> String {
    String::from_utf8_lossy(&read_start(path, 4096).unwrap_or_default()).into_owned()
}

/// `path` must be absolute, and must exist.
pub fn resolve(path: &Path) -> io::Result<Resolved> {
    let (mut done, mut left, mut links) = (PathBuf::from("/"), path.to_owned(), Vec::new());
    loop {
        let mut parts = left.components();
        let Some(part) = parts.next() else { return Ok(Resolved { path: done, links }) };
        let mut rest = parts.as_path().to_owned();
        match part {
            Component::RootDir => done = "/".into(),
            Component::ParentDir => drop(done.pop()),
            Component::Normal(name) if fs::symlink_metadata(done.join(name))?.is_symlink() => {
                if links.len() == MAX_LINKS {
                    return Err(rustix::io::Errno::LOOP.into());
                }
                let path = done.join(name);
                let target = fs::read_link(&path)?;
                let onward = path.components().chain(rest.components()).collect();
                rest = target.join(rest);
                links.push(Link { path, target, onward });
            }
            Component::Normal(name) => done.push(name),
            Component::CurDir | Component::Prefix(_) => {}
        }
        left = rest;
    }
}
