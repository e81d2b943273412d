//! A backup is a tar file, encrypted with age: `files/` as they lay, `database/` with a file for each table,
//! `kept/` with what the runner keeps for people, and last a manifest. Format 1 was not encrypted.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufRead, Read, Write},
    path::{Component, Path, PathBuf},
    str::FromStr,
    sync::Arc,
};

use age::{Decryptor, Encryptor, Identity};
use anyhow::{Context, Result, bail, ensure};
use redoubt_chassis::{files, package};
use rustix::thread::{CapabilitySet, capabilities};
use serde::{Deserialize, Serialize};
use tar::EntryType;

use crate::{Database, Table, trees::Packer};

const FORMAT: u32 = 2;
const DAMAGED: &str = "it is damaged, cut short, or not from `redoubt backup`";
const MANIFEST: &str = "manifest.json";
pub const FILES: &str = "files";
const KEPT: &str = "kept";
/// Where that is unpacked, so that no link in it can stand in for another part of the backup.
pub const TREES: &str = "trees";
const ENCRYPTED: &[u8] = b"age-encryption.org/";
pub const DATABASE: &str = "database";

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    redoubt_backup: u32,
    pub deployment: String,
    pub time: jiff::Timestamp,
    /// Whether it is of a folder of homes, and not of one home.
    pub homes: bool,
    pub tables: Vec<Table>,
    pub digests: BTreeMap<PathBuf, String>,
    /// The folders under `kept/`, each of which is restored whole or not at all.
    #[serde(default)]
    pub trees: Vec<PathBuf>,
    /// What in them could not be read.
    #[serde(default)]
    pub left_out: Vec<String>,
}

fn digest(path: &Path) -> Result<String> {
    let read = File::open(path).and_then(package::digest);
    Ok(read.with_context(|| format!("cannot read {}", path.display()))?.0)
}

impl Manifest {
    pub fn records(&self) -> u64 {
        self.tables
            .iter()
            .find(|table| table.name == "ledger.records")
            .map_or(0, |table| table.rows)
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let text = files::read_if_present(&folder.join(MANIFEST))?;
        let json: serde_json::Value =
            serde_json::from_str(&text.context("it is cut short, or not from `redoubt backup`")?)?;
        ensure!(
            json["redoubt_backup"].as_u64().is_some_and(|it| it <= FORMAT.into()),
            "it is from a newer Redoubt; restore it with that"
        );
        Ok(serde_json::from_value(json)?)
    }
}

/// A public key of age's.
#[derive(Clone)]
pub struct Recipient {
    key: Arc<dyn age::Recipient + Send + Sync>,
    /// Its start, which is enough to tell it by.
    pub name: String,
}

impl FromStr for Recipient {
    type Err = anyhow::Error;

    #[expect(deprecated, reason = "the keys that people already have are X25519 alone")]
    fn from_str(text: &str) -> Result<Self> {
        let (text, name) = (text.trim(), format!("{:.24}…", text.trim()));
        let key: Arc<dyn age::Recipient + Send + Sync> =
            match text.parse::<age::x25519::Recipient>() {
                Ok(classic) => Arc::new(classic),
                Err(_) => Arc::new(
                    text.parse::<age::pq::Recipient>()
                        .ok()
                        .context("this is not a public key of age's, age1…")?,
                ),
            };
        Ok(Self { key, name })
    }
}

/// What a backup takes besides the database.
pub struct Source<'a> {
    pub deployment: String,
    pub homes: bool,
    pub root: &'a Path,
    /// Relative to `root`.
    pub files: Vec<PathBuf>,
    pub trees: Vec<PathBuf>,
    /// Each of their keys can open it.
    pub recipients: &'a [Recipient],
}

/// The files go first: a record that then waits in a journal is in that copy or in the database's.
pub async fn write(
    source: Source<'_>,
    database: &Database,
    scratch: &Path,
    to: impl Write,
) -> Result<Manifest> {
    let stage = tempfile::tempdir_in(scratch)?;
    let mut names = Vec::new();
    for file in source.files {
        let name = Path::new(FILES).join(&file);
        files::make_private_dir(stage.path().join(&name).parent().unwrap_or(stage.path()))?;
        match fs::copy(source.root.join(&file), stage.path().join(&name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            copied => copied.with_context(|| format!("cannot copy {}", file.display()))?,
        };
        names.push(name);
    }
    files::make_private_dir(&stage.path().join(DATABASE))?;
    let tables = database.dump(&stage.path().join(DATABASE)).await?;
    names.extend(tables.iter().map(|table| Path::new(DATABASE).join(&table.name)));
    let digests = names.iter().map(|name| Ok((name.clone(), digest(&stage.path().join(name))?)));
    let mut manifest = Manifest {
        redoubt_backup: FORMAT,
        deployment: source.deployment,
        time: jiff::Timestamp::now(),
        homes: source.homes,
        tables,
        digests: digests.collect::<Result<_>>()?,
        trees: source.trees,
        left_out: Vec::new(),
    };
    let encryptor = Encryptor::with_recipients(source.recipients.iter().map(|it| &*it.key as _))?;
    let mut tar = tar::Builder::new(encryptor.wrap_output(io::BufWriter::new(to))?);
    for name in &names {
        tar.append_path_with_name(stage.path().join(name), name)?;
    }
    let mut packer = Packer { tar: &mut tar, left_out: Vec::new() };
    for tree in &manifest.trees {
        packer.add_tree(&source.root.join(tree), &Path::new(KEPT).join(tree))?;
    }
    manifest.left_out = packer.left_out;
    files::replace(&stage.path().join(MANIFEST), serde_json::to_vec(&manifest)?)?;
    tar.append_path_with_name(stage.path().join(MANIFEST), MANIFEST)?;
    tar.into_inner()?.finish()?.flush()?;
    Ok(manifest)
}

/// The tar file in a backup. `keys` is not called for one of format 1.
pub fn decrypt(
    from: impl Read + 'static,
    keys: impl FnOnce() -> Result<Vec<Box<dyn Identity + Send + Sync>>>,
) -> Result<Box<dyn Read>> {
    let mut from = io::BufReader::new(from);
    let mut start = Vec::new();
    from.by_ref().take(ENCRYPTED.len() as u64).read_to_end(&mut start)?;
    let is_encrypted = start == ENCRYPTED;
    let from: Box<dyn BufRead> = Box::new(io::Cursor::new(start).chain(from));
    if !is_encrypted {
        return Ok(from);
    }
    let (decryptor, keys) = (Decryptor::new_buffered(from).ok().context(DAMAGED)?, keys()?);
    match decryptor.decrypt(keys.iter().map(|it| &**it as _)) {
        Ok(plain) => Ok(Box::new(plain)),
        Err(age::DecryptError::NoMatchingKeys) => {
            bail!("it was encrypted for another key; name that one with --key")
        }
        Err(_) => bail!(DAMAGED),
    }
}

/// Unpacks a backup into an empty folder, and checks all of it.
pub fn unpack(from: impl Read, folder: &Path) -> Result<Manifest> {
    let is_plain = |name: &Path| name.components().all(|part| matches!(part, Component::Normal(_)));
    files::make_private_dir(&folder.join(TREES))?;
    let (mut tar, mut folders) = (tar::Archive::new(from), Vec::new());
    tar.set_preserve_ownerships(capabilities(None)?.effective.contains(CapabilitySet::CHOWN));
    for entry in tar.entries()? {
        let mut entry = entry.ok().context(DAMAGED)?;
        let name = entry.path()?.into_owned();
        if name.starts_with(KEPT) && is_plain(&name) {
            match entry.header().entry_type() {
                // Last, since one may be read-only.
                EntryType::Directory => folders.push(entry),
                EntryType::Regular | EntryType::Symlink => {
                    entry
                        .unpack_in(folder.join(TREES))
                        .with_context(|| format!("cannot unpack {name:?}"))?;
                }
                _ => bail!(DAMAGED),
            }
            continue;
        }
        ensure!(!name.starts_with(TREES), DAMAGED);
        if !entry.header().entry_type().is_file() || !is_plain(&name) {
            bail!("it holds {}, which `redoubt backup` does not write", name.display());
        }
        files::make_private_dir(folder.join(&name).parent().unwrap_or(folder))?;
        let mut file = File::create(folder.join(&name))?;
        io::copy(&mut entry, &mut file).context(DAMAGED)?;
        file.sync_all()?;
    }
    for mut entry in folders.into_iter().rev() {
        entry.unpack_in(folder.join(TREES))?;
    }
    // Only its end shows that nothing was cut off.
    io::copy(&mut tar.into_inner(), &mut io::sink()).ok().context(DAMAGED)?;
    let manifest = Manifest::read(folder)?;
    ensure!(manifest.trees.iter().all(|it| is_plain(it)), DAMAGED);
    for (name, expected) in &manifest.digests {
        ensure!(
            is_plain(name) && digest(&folder.join(name))? == *expected,
            "its {} is damaged",
            name.display()
        );
    }
    Ok(manifest)
}

/// Where `unpack` has put one of the manifest's trees.
pub fn tree_in(folder: &Path, tree: &Path) -> PathBuf {
    folder.join(TREES).join(KEPT).join(tree)
}
