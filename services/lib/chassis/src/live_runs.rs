//! The local runner's runs, or the remote ones that a CLI last saw, as links from each id to its scope, so that an operator can find and
//! freeze a run while the runner does not answer.

use std::{fs, os::unix::fs::symlink, path::PathBuf};

use anyhow::Result;
use redoubt_model::scope::Scope;

use crate::{files, home::Home};

fn folder(home: &Home) -> PathBuf {
    home.run().join("runs")
}

/// For a runner that is starting: no run outlived the last one.
pub fn reset(home: &Home) -> Result<()> {
    let _ = fs::remove_dir_all(folder(home));
    files::make_private_dir(&folder(home))
}

pub fn add(home: &Home, id: &str, scope: &Scope) -> Result<()> {
    files::make_private_dir(&folder(home))?;
    Ok(symlink(scope.to_string(), folder(home).join(id))?)
}

pub fn remove(home: &Home, id: &str) {
    let _ = fs::remove_file(folder(home).join(id));
}

/// Each run's id and scope.
pub fn read(home: &Home) -> Vec<(String, Scope)> {
    let run = |link: fs::DirEntry| {
        Some((
            link.file_name().into_string().ok()?,
            fs::read_link(link.path()).ok()?.to_str()?.parse().ok()?,
        ))
    };
    fs::read_dir(folder(home)).into_iter().flatten().flatten().filter_map(run).collect()
}
