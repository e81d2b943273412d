//! A backup is a tar file: `files/` as they lay, `database/` with a file for each table, and last a
//! manifest with the digest of each.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Read, Write},
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use redoubt_chassis::{files, package};
use serde::{Deserialize, Serialize};

use crate::{Database, Table};

const FORMAT: u32 = 1;
const MANIFEST: &str = "manifest.json";
pub const FILES: &str = "files";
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
            json["redoubt_backup"] == FORMAT,
            "it is from a newer Redoubt; restore it with that"
        );
        Ok(serde_json::from_value(json)?)
    }
}

/// What a backup takes besides the database.
pub struct Source<'a> {
    pub deployment: String,
    pub homes: bool,
    pub root: &'a Path,
    /// Relative to `root`.
    pub files: Vec<PathBuf>,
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
    let manifest = Manifest {
        redoubt_backup: FORMAT,
        deployment: source.deployment,
        time: jiff::Timestamp::now(),
        homes: source.homes,
        tables,
        digests: digests.collect::<Result<_>>()?,
    };
    files::replace(&stage.path().join(MANIFEST), serde_json::to_vec(&manifest)?)?;
    let mut tar = tar::Builder::new(io::BufWriter::new(to));
    for name in names.iter().map(PathBuf::as_path).chain([MANIFEST.as_ref()]) {
        tar.append_path_with_name(stage.path().join(name), name)?;
    }
    tar.into_inner()?.flush()?;
    Ok(manifest)
}

/// Unpacks a backup into an empty folder, and checks all of it.
pub fn unpack(from: impl Read, folder: &Path) -> Result<Manifest> {
    let is_plain = |name: &Path| name.components().all(|part| matches!(part, Component::Normal(_)));
    for entry in tar::Archive::new(from).entries()? {
        let mut entry = entry.ok().context("it is cut short, or not from `redoubt backup`")?;
        let name = entry.path()?.into_owned();
        if !entry.header().entry_type().is_file() || !is_plain(&name) {
            bail!("it holds {}, which `redoubt backup` does not write", name.display());
        }
        files::make_private_dir(folder.join(&name).parent().unwrap_or(folder))?;
        let mut file = File::create(folder.join(&name))?;
        io::copy(&mut entry, &mut file)?;
        file.sync_all()?;
    }
    let manifest = Manifest::read(folder)?;
    for (name, expected) in &manifest.digests {
        ensure!(
            is_plain(name) && digest(&folder.join(name))? == *expected,
            "its {} is damaged",
            name.display()
        );
    }
    Ok(manifest)
}
