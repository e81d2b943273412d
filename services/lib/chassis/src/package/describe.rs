//! From a folder with a `release.toml` to its manifest.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use redoubt_model::{
    profile::{self, Profile, Source, read_toml},
    release::{File, Format, Manifest},
};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Description {
    name: String,
    version: String,
    command: Vec<String>,
    profile: PathBuf,
    #[serde(default)]
    models: BTreeMap<String, Format>,
}

/// Nothing outside the package has a say in it.
fn read_inside(folder: &Path, path: &Path) -> Result<Source> {
    let real = folder
        .join(path)
        .canonicalize()
        .with_context(|| format!("cannot read {path:?} in the package"))?;
    let name = real
        .strip_prefix(folder)
        .ok()
        .with_context(|| format!("{path:?} leaves the package; copy it in"))?;
    ensure!(real.is_file() && !name.starts_with(".git"), "{path:?} is no file of the package");
    let bytes = crate::files::read_bounded(&real, profile::MAX_BYTES)
        .with_context(|| format!("cannot read {path:?}"))?;
    Ok(Source { name: name.to_string_lossy().into_owned(), bytes })
}

pub fn describe(folder: &Path) -> Result<Manifest> {
    let folder =
        &folder.canonicalize().with_context(|| format!("cannot read {}", folder.display()))?;
    ensure!(
        folder.join("release.toml").is_file(),
        "{} has no release.toml, with `name`, `version`, `command` and `profile`",
        folder.display()
    );
    let (files, source) = (super::scan(folder)?, read_inside(folder, "release.toml".as_ref())?);
    let Description { name, version, command, profile, models } =
        read_toml(&source.name, &source.bytes)?;
    let find = |from: &str, name: &str| {
        read_inside(folder, &Path::new(from).with_file_name("").join(name))
            .map_err(|error| format!("{error:#}"))
    };
    let profile = Profile::compose(read_inside(folder, &profile)?, &find)?;
    let models = models
        .into_iter()
        .map(|(path, format)| (path.trim_start_matches("./").into(), format))
        .collect();
    let manifest = Manifest {
        redoubt_release: 1,
        name,
        version,
        command,
        profile,
        files,
        models,
        lineage: None,
    };
    manifest.check().map_err(|fault| anyhow!(fault))?;
    for (path, _) in manifest.files.iter().filter(|it| matches!(it.1, File::Plain { .. })) {
        super::formats::check(
            path,
            manifest.models.get(path).copied(),
            &fs::File::open(folder.join(path))?,
        )?;
    }
    Ok(manifest)
}
