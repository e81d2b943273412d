//! `redoubt holdout`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use redoubt_model::autonomy::HOLDOUT;
use serde_json::{Value, json};

use crate::{args::HoldoutCommand, client::Client, print::Printer, setting};

/// It may exist only on a runner's host.
pub fn spelt(folder: &Path) -> Result<String> {
    let path = folder.canonicalize().or_else(|_| std::path::absolute(folder))?;
    path.to_str().map(str::to_owned).context("a holdout's path must be UTF-8")
}

pub async fn dispatch(client: &Client, command: HoldoutCommand, out: Printer) -> Result<()> {
    let (scope, folder, why, is_added) = match command {
        HoldoutCommand::Add { scope, folder, why } => (scope, folder, why, true),
        HoldoutCommand::Remove { scope, folder, why } => (scope, folder, why, false),
        HoldoutCommand::List => {
            let row = |it: &setting::Setting| {
                Some(
                    json!({ "scope": it.scope, "folder": it.name.strip_prefix(HOLDOUT)?, "by": it.order.by }),
                )
            };
            return Ok(out.list(
                &["scope", "folder", "by"],
                &Vec::from_iter(setting::standing(client).await?.iter().filter_map(row)),
            )?);
        }
    };
    // A slip in the name would protect nothing.
    ensure!(
        !is_added || folder.is_dir() || client.home.is_remote() && folder.is_absolute(),
        "{} is no folder",
        folder.display()
    );
    let folder = spelt(&folder)?;
    setting::set(
        client,
        &scope,
        &format!("{HOLDOUT}{folder}"),
        if is_added { json!(true) } else { Value::Null },
        &why.reason,
    )
    .await?;
    Ok(out.result(json!({ "scope": scope, "folder": folder, "holdout": is_added }), || {
        match is_added {
            true => format!(
                "No run of {scope} that starts from now on sees {folder}, but an evaluation."
            ),
            false => format!("{folder} is no longer holdout for {scope}."),
        }
    })?)
}
