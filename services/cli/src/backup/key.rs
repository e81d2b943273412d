//! The key that backups are encrypted for. Making one takes only its public half.

use std::path::{Path, PathBuf};

use age::{Identity, IdentityFile, pq, secrecy::ExposeSecret};
use anyhow::{Context, Result};
use redoubt_chassis::{files, home::Home};
use redoubt_store::archive::Recipient;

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
        let mut text = Vec::new();
        IdentityFile::from_buffer(files::read(&private)?.as_bytes())?
            .write_recipients_file(&mut text)?;
        files::replace(&public, text)?;
    }
    files::read(&public)?.parse().with_context(|| format!("{} is wrong", public.display()))
}

/// From `given`, or else the environment, or else the home.
pub fn load(home: &Home, given: Option<&Path>) -> Result<Vec<Box<dyn Identity + Send + Sync>>> {
    let text = match (given, std::env::var(VARIABLE).ok().filter(|it| !it.is_empty())) {
        (Some(path), _) => files::read(path)?,
        (None, Some(text)) => text,
        (None, None) => files::read_if_present(&private_path(home))?.with_context(|| {
            format!("it is encrypted. Give the key that `redoubt backup --print-key` printed, with --key FILE or in {VARIABLE}")
        })?,
    };
    let lines = String::from_iter(text.lines().map(|line| format!("{}\n", line.trim())));
    let keys =
        IdentityFile::from_buffer(lines.as_bytes()).ok().and_then(|it| it.into_identities().ok());
    keys.filter(|it| !it.is_empty()).context("the key is not one of age's, AGE-SECRET-KEY-…")
}
