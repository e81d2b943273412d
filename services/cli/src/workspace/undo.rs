//! `redoubt undo`: puts back what a run changed in its workspace.

use anyhow::Result;
use redoubt_model::text::inert;
use redoubt_proto::UndoResponse;
use serde_json::json;

use super::{at_its_runner, git_folder, named, paths_request};
use crate::{
    args::UndoArgs,
    client::Client,
    print::{Printer, count},
};

const SOME_LEFT: u8 = 3;
const MAX_LISTED: usize = 50;

pub async fn undo(client: &Client, UndoArgs { run, paths }: UndoArgs, out: Printer) -> Result<u8> {
    let asked = paths_request(&run, paths)?;
    let (_, answer) = at_its_runner(client, |mut it| {
        client
            .sign_for(it.enrolment.as_ref(), "Runner/Undo", asked.clone())
            .map(|request| async move { it.api.undo(request).await })
    })
    .await?;
    let json = json!({
        "run": run, "undone": answer.undone, "conflicts": answer.conflicts, "not_kept": answer.not_kept,
        "output_folders": answer.output_folders, "left_git": answer.left_git,
    });
    out.result(json, || in_words(&run, &answer))?;
    Ok(if answer.conflicts.is_empty() && answer.not_kept.is_empty() { 0 } else { SOME_LEFT })
}

fn in_words(run: &str, answer: &UndoResponse) -> String {
    let workspace = inert(&answer.workspace);
    let mut lines = vec![match answer.undone.len() {
        0 => format!("Nothing was put back in {workspace}."),
        undone => format!("Put back {} in {workspace}.", count(undone, "path")),
    }];
    lines.extend(left(
        &answer.conflicts,
        "someone else changed it after the run did, and that is kept",
    ));
    lines.extend(left(&answer.not_kept, "what was there before was too large to keep"));
    if !answer.output_folders.is_empty() {
        let folders = named(&answer.output_folders, answer.output_folders.len());
        lines.push(format!("Build output is not kept, and stays as it is: {folders}"));
    }
    if answer.left_git {
        lines.push(format!(
            "The run's commits and branches stay. To take those back too: redoubt undo {run} {}",
            git_folder(&answer.workspace)
        ));
    }
    lines.join("\n")
}

fn left(paths: &[String], why: &str) -> Vec<String> {
    if paths.is_empty() {
        return Vec::new();
    }
    let mut lines = vec![format!("Not undone, since {why}:")];
    lines.extend(paths.iter().take(MAX_LISTED).map(|path| format!("  {}", inert(path))));
    if paths.len() > MAX_LISTED {
        lines.push(format!("  and {} more; --json lists them all", paths.len() - MAX_LISTED));
    }
    lines
}
