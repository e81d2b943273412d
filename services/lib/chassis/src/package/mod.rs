//! A release as it is on disk, and the signed envelope that says what it must hold.

mod describe;
mod envelope;
pub mod formats;
pub mod transfer;

use std::{collections::BTreeMap, fs, io, os::unix::fs::PermissionsExt, path::Path};

use anyhow::{Context, Result, bail, ensure};
use redoubt_model::release::{File, MAX_BYTES, MAX_FILES};
use sha2::{Digest, Sha256};
use walkdir::WalkDir;

pub use self::{describe::describe, envelope::Envelope};

/// In a package's folder. It is no part of the package.
pub const ENVELOPE: &str = "release.dsse.json";
/// Of a file, as it is sent and stored.
pub const PIECE_BYTES: usize = 1 << 20;

pub fn digest(mut from: impl io::Read) -> io::Result<(String, u64)> {
    let mut hash = Sha256::new();
    let bytes = io::copy(&mut from, &mut hash)?;
    Ok((hex::encode(hash.finalize()), bytes))
}

/// Every file and link below `folder`, but its envelope and a repository's `.git`.
pub fn scan(folder: &Path) -> Result<BTreeMap<String, File>> {
    let (mut files, mut entries, mut size) = (BTreeMap::new(), 0, 0_u64);
    let is_part = |it: &walkdir::DirEntry| {
        it.depth() != 1 || it.file_name() != ENVELOPE && it.file_name() != ".git"
    };
    for entry in WalkDir::new(folder).min_depth(1).into_iter().filter_entry(is_part) {
        let (entry, text) = (entry?, |path: &Path| {
            path.to_str()
                .map(str::to_owned)
                .with_context(|| format!("{path:?} is not UTF-8; rename it"))
        });
        let (path, kind) = (entry.path(), entry.file_type());
        // Before anything is read, since a file can be far longer than the room that it takes.
        (entries, size) = (
            entries + 1,
            size.saturating_add(if kind.is_file() { entry.metadata()?.len() } else { 0 }),
        );
        ensure!(
            entries <= 2 * MAX_FILES && size <= MAX_BYTES,
            "a package has at most {MAX_FILES} files and {} GiB",
            MAX_BYTES >> 30
        );
        let file = match kind {
            _ if kind.is_dir() => continue,
            _ if kind.is_symlink() => File::Link { link: text(&fs::read_link(path)?)? },
            _ if kind.is_file() => {
                let (sha256, bytes) = fs::File::open(path)
                    .and_then(digest)
                    .with_context(|| format!("cannot read {path:?}"))?;
                File::Plain {
                    sha256,
                    bytes,
                    executable: entry.metadata()?.permissions().mode() & 0o100 != 0,
                }
            }
            _ => bail!("{path:?} is no file, folder or link; remove it"),
        };
        files.insert(text(path.strip_prefix(folder)?)?, file);
    }
    Ok(files)
}

/// Names the first file in which `folder` differs from what was signed.
pub fn verify(folder: &Path, signed: &BTreeMap<String, File>) -> Result<()> {
    let found = scan(folder)?;
    for path in signed.keys().chain(found.keys()) {
        match (signed.get(path), found.get(path)) {
            (Some(_), None) => bail!("{path:?} was signed, and is missing"),
            (None, _) => bail!("{path:?} is extra: it was not signed"),
            (signed, found) => ensure!(signed == found, "{path:?} has changed since it was signed"),
        }
    }
    Ok(())
}
