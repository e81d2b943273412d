//! Small files that are private and never half written.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, ErrorKind, Read, Write},
    os::unix::fs::DirBuilderExt,
    path::{Component, Path},
};

use anyhow::{Context, Result};

pub fn make_private_dir(path: &Path) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.with_context(|| format!("cannot make {}", path.display()))
}

/// Whether a path stays beneath the folder that it starts from.
pub fn is_below(path: &str) -> bool {
    !path.is_empty()
        && Path::new(path).components().all(|part| matches!(part, Component::Normal(_)))
}

pub fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

pub fn read_if_present(path: &Path) -> Result<Option<String>> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some).with_context(|| format!("cannot read {}", path.display())),
    }
}

/// Stops one byte past `limit`, so that a parser can tell a file that is too long.
pub fn read_bounded(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Replaces the file in one step, durably, readable by its owner alone.
pub fn replace(path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    let write = || -> Result<()> {
        let path = std::path::absolute(path)?;
        let folder = path.parent().context("it has no folder")?;
        make_private_dir(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(bytes.as_ref())?;
        file.as_file().sync_all()?;
        file.persist(&path)?;
        Ok(File::open(folder)?.sync_all()?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Some tools leave folders that even their owner may not write to.
pub fn remove_all(folder: &Path) -> Result<()> {
    let open_up = |_| {
        for entry in
            walkdir::WalkDir::new(folder).into_iter().flatten().filter(|it| it.file_type().is_dir())
        {
            let _ = fs::set_permissions(
                entry.path(),
                std::os::unix::fs::PermissionsExt::from_mode(0o700),
            );
        }
        fs::remove_dir_all(folder)
    };
    fs::remove_dir_all(folder)
        .or_else(open_up)
        .with_context(|| format!("cannot remove {}", folder.display()))
}
