//! A private home that outlasts its run, so that an agent's login does.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use redoubt_chassis::{files, random_hex};
use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags};

use super::{Place, View};

/// Each person has their own homes, so that nobody launches into another's login.
pub fn homes_of(homes: &Path, person: &str) -> PathBuf {
    homes.join(&redoubt_model::digest(person)[..16])
}

pub fn kept_home(homes: &Path, person: &str, name: &str) -> Result<PathBuf> {
    let folder = homes_of(homes, person).join(name);
    files::make_private_dir(&folder)?;
    Ok(folder)
}

impl View {
    /// An earlier workload wrote what is in `folder`, and mount points are about to be made in it,
    /// so no link of its making may lie on their way.
    pub fn keep_home_in(&mut self, folder: PathBuf) -> Result<()> {
        ensure!(
            self.places.get(&self.home) == Some(&Place::Private),
            "a kept home cannot stand where a grant does; drop one of them"
        );
        for (path, place) in &self.places {
            let directly_in_home = path
                .parent()
                .and_then(|parent| self.holder(parent))
                .is_some_and(|(at, _)| at == self.home);
            let Some(inside) = path.strip_prefix(&self.home).ok().filter(|_| directly_in_home)
            else {
                continue;
            };
            // An earlier run's links and mount points stay behind, and the user's tools change.
            let is_a_tool = self.tools.contains(path) || matches!(place, Place::Link(_));
            for part in Vec::from_iter(inside.ancestors().filter(|_| is_a_tool)).into_iter().rev() {
                let is_stale = fs::symlink_metadata(folder.join(part)).is_ok_and(|left| {
                    left.is_symlink()
                        || part == inside
                            && (matches!(place, Place::Link(_)) || left.is_dir() != path.is_dir())
                });
                if is_stale {
                    remove_beneath(&folder, part);
                }
            }
            let planted = inside
                .ancestors()
                .map(|part| folder.join(part))
                .find(|part| fs::read_link(part).is_ok());
            if let Some(link) = planted {
                return Err(anyhow::anyhow!("remove {}", link.display())).with_context(|| {
                    format!("the kept home has a link on the way to {}", path.display())
                });
            }
        }
        self.places.insert(self.home.clone(), Place::Kept(folder));
        Ok(())
    }
}

/// Removes the link or mount point that an earlier run left where a link is to be made. A folder with
/// files in it is moved aside.
fn remove_beneath(folder: &Path, inside: &Path) {
    let path = folder.join(inside);
    let Some((parent, name)) = path.parent().zip(path.file_name()) else { return };
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    if let Ok(parent) = rustix::fs::openat2(
        rustix::fs::CWD,
        parent,
        flags,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    ) {
        let aside = format!("{}.redoubt-moved-{}", name.display(), random_hex(4));
        let _ = rustix::fs::unlinkat(&parent, name, AtFlags::empty())
            .or_else(|_| rustix::fs::unlinkat(&parent, name, AtFlags::REMOVEDIR))
            .or_else(|_| rustix::fs::renameat(&parent, name, &parent, &aside));
    }
}
