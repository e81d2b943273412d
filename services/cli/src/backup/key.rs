//! The key that backups are encrypted for. Making one takes only its public half.

use std::path::{Path, PathBuf};

use age::{Identity, IdentityFile, NoCallbacks, pq, secrecy::ExposeSecret};
use anyhow::{Context, Result, ensure};
use redoubt_chassis::{files, home::Home};
use redoubt_store::archive::Recipient;

const START: &str = "AGE-SECRET-KEY-";
const VARIABLE: &str = "REDOUBT_BACKUP_KEY";

pub fn private_path(home: &Home) -> PathBuf {
    home.keys().join("backup/backup.key")
}

/// Gives its public half.
pub fn ensure_key(home: &Home) -> Result<Recipient> {
    let (private, public) = (private_path(home), private_path(home).with_extension("pub"));
    if !public.exists() {
        if !private.exists() {
            let key = pq::Identity::generate().to_string();
            files::replace(&private, format!("{}\n", key.expose_secret()))?;
        }
        save_public_half(home, &files::read(&private)?)?;
    }
    files::read(&public)?.parse().with_context(|| format!("{} is wrong", public.display()))
}

fn save_public_half(home: &Home, private: &str) -> Result<()> {
    let mut text = Vec::new();
    parse(private)?.write_recipients_file(&mut text)?;
    let first = text.split_inclusive(|byte| *byte == b'\n').next().unwrap_or_default();
    files::replace(&private_path(home).with_extension("pub"), first)
}

fn parse(text: &str) -> Result<IdentityFile<NoCallbacks>> {
    let lines = String::from_iter(
        text.trim_start_matches('\u{feff}').lines().map(|line| format!("{}\n", line.trim())),
    );
    let keys = IdentityFile::from_buffer(lines.as_bytes()).ok().filter(|_| lines.contains(START));
    keys.context("the key is not one of age's, AGE-SECRET-KEY-…")
}

fn given(path: Option<&Path>) -> Result<Option<String>> {
    let Some(path) = path else {
        return Ok(std::env::var(VARIABLE).ok().filter(|it| !it.is_empty()));
    };
    ensure!(
        !path.to_string_lossy().contains(START),
        "--key takes a file. The key itself goes in {VARIABLE}"
    );
    files::read(path).map(Some).context("the key must be a file of UTF-8 text")
}

/// From `path`, or else the environment, or else the home.
pub fn load(home: &Home, path: Option<&Path>) -> Result<Vec<Box<dyn Identity + Send + Sync>>> {
    let text = given(path)?.or(files::read_if_present(&private_path(home))?).with_context(|| {
        format!("it is encrypted. Give the key that `redoubt backup --print-key` printed, with --key FILE or in {VARIABLE}")
    })?;
    Ok(parse(&text)?.into_identities()?)
}

/// After a restore onto a new host, later backups are for the key that its owner has shown that they hold.
pub fn adopt(home: &Home, path: Option<&Path>) -> Result<()> {
    match given(path).ok().flatten().filter(|it| parse(it).is_ok()) {
        Some(key) if !private_path(home).exists() => save_public_half(home, &key),
        _ => Ok(()),
    }
}
