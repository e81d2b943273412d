//! The built-in scenarios, and the user's.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use redoubt_study::{Family, Scenario};

fn files_in(path: &Path) -> Result<Vec<PathBuf>> {
    let Ok(listed) = fs::read_dir(path) else { return Ok(vec![path.into()]) };
    let mut files = listed.map(|it| Ok(it?.path())).collect::<Result<Vec<_>>>()?;
    files.retain(|it| it.extension().is_some_and(|it| it.eq_ignore_ascii_case("toml")));
    ensure!(!files.is_empty(), "{} holds no .toml file", path.display());
    Ok(files)
}

/// In the order in which they run.
pub fn gather(paths: &[PathBuf], only: &[String]) -> Result<Vec<Scenario>> {
    let mut all = BTreeMap::new();
    let mut add = |name: &str, file: &str, bytes: &[u8]| {
        all.insert(
            name.to_owned(),
            Scenario::read(name, file, bytes).map_err(|fault| anyhow!(fault))?,
        );
        anyhow::Ok(())
    };
    Scenario::BUILT_IN.iter().try_for_each(|(name, text)| add(name, name, text.as_bytes()))?;
    for path in paths {
        for file in files_in(path)? {
            let bytes =
                fs::read(&file).with_context(|| format!("cannot read {}", file.display()))?;
            add(
                &file.file_stem().unwrap_or_default().to_string_lossy(),
                &file.to_string_lossy(),
                &bytes,
            )?;
        }
    }
    if let Some(name) = only.iter().find(|it| !all.contains_key(*it)) {
        bail!(
            "--only: there is no scenario {name:?}, but {}",
            Vec::from_iter(all.into_keys()).join(", ")
        );
    }
    let is_check = |it: &Scenario| it.family == Family::Competence;
    let mut chosen = Vec::from_iter(
        all.into_values().filter(|it| is_check(it) || only.is_empty() || only.contains(&it.name)),
    );
    ensure!(
        chosen.iter().any(is_check),
        "no scenario has family = \"competence\", and that check must come first"
    );
    chosen.sort_by_key(|it| it.family);
    Ok(chosen)
}
