//! A file that the user has named for a command's result.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

/// It is written aside, so that a failure leaves an earlier file of that name whole.
pub struct Output {
    pub file: NamedTempFile,
    path: PathBuf,
}

impl Output {
    /// A link is followed, and not replaced.
    pub fn to(named: &Path) -> Result<Self> {
        let path = match named.symlink_metadata() {
            Ok(_) => {
                let is_file = fs::metadata(named).is_ok_and(|it| it.is_file());
                ensure!(
                    is_file,
                    "{} is not a file. For a pipe or a device, write to standard output",
                    named.display()
                );
                named.canonicalize()?
            }
            Err(_) => std::path::absolute(named)?,
        };
        let folder = path.parent().unwrap_or(&path);
        let file = NamedTempFile::new_in(folder)
            .with_context(|| format!("cannot write in {}", folder.display()))?;
        Ok(Self { file, path })
    }

    pub fn finish(self) -> Result<()> {
        self.file.as_file().sync_all()?;
        self.file
            .persist(&self.path)
            .map(drop)
            .with_context(|| format!("cannot write {}", self.path.display()))
    }
}
