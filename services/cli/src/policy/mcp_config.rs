//! `--mcp-config`: reads the file, with this machine's variables and programs.

use std::{env, path::Path};

use anyhow::{Context, Result};
use redoubt_chassis::files;
use redoubt_model::{
    mcp_config::{self, Caller, Secrets},
    profile::Profile,
};
use redoubt_proto::ShownFile;
use redoubt_runner::{INIT, inspect};
use serde_json::Value;

use crate::print;

struct ThisMachine;

impl Caller for ThisMachine {
    fn variable(&self, name: &str) -> Option<String> {
        env::var(name).ok()
    }

    fn installation(&self, program: &str, path: &str) -> Result<Vec<String>> {
        let (here, home) = (env::current_dir()?, env::home_dir().unwrap_or_default());
        let folders =
            inspect::installation(program, path, &here.to_string_lossy(), &home.to_string_lossy());
        Ok(folders.unwrap_or_default().iter().map(|it| it.to_string_lossy().into_owned()).collect())
    }

    fn note(&self, text: &str) {
        print::note(text);
    }
}

fn read(path: &Path) -> Result<Value> {
    mcp_config::parse(&files::read_bounded(path, mcp_config::MAX_BYTES)?)
}

pub fn take(
    path: &Path,
    allowed: &[String],
    profile: &mut Profile,
    secrets: &mut Secrets,
) -> Result<ShownFile> {
    let file = path.to_string_lossy();
    let config = read(path).with_context(|| format!("cannot read {file}"))?;
    let shown = mcp_config::take(&file, config, allowed, INIT, &ThisMachine, profile, secrets)?;
    Ok(ShownFile {
        path: std::path::absolute(path)?.to_string_lossy().into_owned(),
        text: format!("{shown:#}\n"),
    })
}
