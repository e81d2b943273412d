//! Reads profiles, and says what they would decide.

mod effective;
mod explain;
mod guardrails;
mod history;
mod init;
mod mcp_config;
mod protected;
mod signed;

use std::{
    cell::RefCell,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use redoubt_chassis::files;
use redoubt_model::profile::{self, Profile, Source};
use serde_json::json;

pub use self::{
    effective::{effective, granted},
    init::init,
};
use crate::{
    agents::{self, Agent},
    args::PolicyCommand,
    print::{self, Printer, count},
};

const DENIED: u8 = 3;

pub fn read(path: &Path) -> Result<Source> {
    let bytes = files::read_bounded(path, profile::MAX_BYTES)
        .with_context(|| format!("cannot read the profile {}", path.display()))?;
    if bytes.trim_ascii().is_empty() {
        print::note(&format!("{} is empty, so every key has its default", path.display()));
    }
    Ok(Source { name: path.to_string_lossy().into_owned(), bytes })
}

pub fn expand(path: &str) -> PathBuf {
    let in_home = Path::new(path).strip_prefix("~").ok().zip(std::env::home_dir());
    in_home.map_or_else(|| path.into(), |(rest, home)| home.join(rest))
}

/// With its signature, if it is a signed one, and the files that it was made from.
fn load(path: &Path) -> Result<(Profile, Option<signed::Signed>, Vec<PathBuf>)> {
    let sources = RefCell::new(Vec::from_iter(protected::as_given(path)));
    let find = |from: &str, name: &str| {
        if let Some(preset) = name.strip_prefix(agents::IN_EXTENDS) {
            return Agent::named(preset, &[])
                .and_then(|agent| agent.as_source())
                .map_err(|error| format!("{error:#}"));
        }
        // Beside the file itself, and not beside a link to it.
        let from = Path::new(from).canonicalize().unwrap_or_else(|_| from.into());
        let named = from.with_file_name("").join(expand(name));
        sources.borrow_mut().extend(protected::as_given(&named));
        // The first file keeps the name that its user gave it.
        let named = match named.canonicalize() {
            Ok(real) if path.canonicalize().is_ok_and(|first| first == real) => path.to_owned(),
            real => real.unwrap_or(named),
        };
        read(&named).map_err(|error| format!("{error:#}"))
    };
    let source = read(path)?;
    anyhow::ensure!(
        guardrails::parse(&source).is_err(),
        "{} holds guardrails, and is no profile; `redoubt policy guard --dry-run` checks it",
        source.name
    );
    let signed = signed::Signed::read(&source)?;
    let profile = match &signed {
        Some(signed) => Profile::from_json(&signed.profile)
            .map_err(|fault| anyhow!("{}: {fault}", source.name))?,
        None => Profile::compose(source, &find)?,
    };
    Ok((profile, signed, sources.take()))
}

pub async fn dispatch(command: PolicyCommand, out: Printer) -> Result<u8> {
    match command {
        PolicyCommand::Check { file } => {
            let (profile, ..) = load(&file)?;
            profile.to_json().map_err(|reason| anyhow!(reason))?;
            let grants = [
                count(profile.egress.len(), "egress grant"),
                count(profile.tools.len(), "tool grant"),
            ]
            .join(", ");
            out.result(json!({ "valid": true, "profile": profile.spelt_out() }), || {
                format!("{} is valid: scope {}, {grants}.", file.display(), profile.scope)
            })?;
            Ok(0)
        }
        PolicyCommand::Schema => {
            let (schema, text) =
                (Profile::schema(), serde_json::to_string_pretty(&Profile::schema())?);
            out.result(schema, || text)?;
            Ok(0)
        }
        PolicyCommand::Learn { run } => history::learn(run, out).await.map(|()| 0),
        PolicyCommand::Replay { file, run, scope, since } => {
            let changed = history::replay(&load(&file)?.0, run, scope, since, out).await?;
            Ok(if changed { DENIED } else { 0 })
        }
        PolicyCommand::Explain { grants, target, args, method } => {
            explain::explain(&effective::granted(*grants)?.profile, &target, &args, &method, out)
                .await
        }
        PolicyCommand::Sign { file, output } => signed::sign(
            &load(&file)?.0,
            &output.unwrap_or_else(|| file.with_extension("signed.json")),
            out,
        )
        .await
        .map(|()| 0),
        PolicyCommand::Guard { file, scope, reason, dry_run } => {
            guardrails::guard(&read(&file)?, scope, &reason, dry_run, out).await.map(|()| 0)
        }
        PolicyCommand::Withdraw { from, target, reason } => {
            guardrails::withdraw(&from, &target, &reason, out).await
        }
        PolicyCommand::Guardrails => guardrails::list(out).await.map(|()| 0),
        PolicyCommand::Lift { id, reason } => guardrails::lift(id, &reason, out).await.map(|()| 0),
    }
}
