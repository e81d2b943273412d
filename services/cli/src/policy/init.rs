//! `redoubt init`: a first profile, with which the command starts and reaches nothing.

use std::{env, fs::File, io::Write, path::Path};

use anyhow::{Context, Result};
use redoubt_model::scope::Scope;
use serde_json::json;
use toml::Value;

use crate::print::Printer;

/// A file's name as one segment of a scope.
fn plain_name(path: &Path) -> Option<String> {
    let name = path.file_name()?.to_string_lossy();
    let plain = |c: char| if c.is_ascii_alphanumeric() || "._-".contains(c) { c } else { '-' };
    Some(name.chars().map(plain).take(48).collect())
        .filter(|name: &String| Scope::ALL.child(name).is_ok())
}

fn draft(output: &Path, command: &[String]) -> Result<String> {
    let (here, home) = (
        env::current_dir().context("the working directory is gone")?,
        env::home_dir().unwrap_or_default(),
    );
    let (program, path) =
        (command.first().map_or("sh", String::as_str), env::var("PATH").unwrap_or_default());
    let needed = redoubt_runner::inspect::installation(
        program,
        &path,
        &here.to_string_lossy(),
        &home.to_string_lossy(),
    )?;
    let spelt = |path: &std::path::PathBuf| match path.strip_prefix(&home) {
        Ok(rest) => format!("~/{}", rest.display()),
        Err(_) => path.display().to_string(),
    };
    // A run that could write to its own profile could grant its next run anything.
    let own =
        Some(output).filter(|it| std::path::absolute(it).is_ok_and(|it| it.starts_with(&here)));
    let read = needed.iter().map(spelt).chain(own.map(|it| it.display().to_string()));
    let read = Value::from(read.collect::<Vec<_>>());
    let project = plain_name(&here).unwrap_or_else(|| "project".into());
    let agent =
        command.first().and_then(|it| plain_name(it.as_ref())).unwrap_or_else(|| "agent".into());
    Ok(format!(
        r#"version = 1
scope = "local/{project}"
# Its private home is kept under this name, so that a login lasts.
home = "{agent}"
# Redoubt's own tools, with which a blocked agent can see why, wait, and ask for a person.
builtin_tools = true

[filesystem]
# Where the command is installed, unless with the system's programs; and this file, so that a run
# cannot change it.
read = {read}
write = ["."]

# It can reach no host and no tool yet. After a run, `redoubt policy learn RUN` drafts what it tried.
# [[egress]]
# host = "api.example.com"
"#
    ))
}

pub fn init(output: &Path, command: &[String], out: Printer) -> Result<()> {
    let (text, name) = (draft(output, command)?, output.to_string_lossy());
    let mut file = File::create_new(output)
        .with_context(|| format!("cannot make {name}; name another file with --output"))?;
    file.write_all(text.as_bytes())?;
    let words = ["redoubt", "run", "--profile", &name, "--"]
        .into_iter()
        .chain(command.iter().map(String::as_str));
    let next = shlex::try_join(words)? + if command.is_empty() { " COMMAND" } else { "" };
    Ok(out.result(json!({ "profile": name, "next": next }), || {
        format!("Wrote {name}. Next:\n  {next}")
    })?)
}
