//! `redoubt diff`: what a run changed in its workspace, and what is held back from it.

use std::io::{IsTerminal, stdin};

use anyhow::{Result, ensure};
use redoubt_chassis::within;
use redoubt_model::text::inert;
use redoubt_proto::{ApplyRequest, Change, Changes, RunRequest};
use serde_json::{Value, json};

use super::{CALL_LIMIT, at_its_runner, git_folder, named, paths_request};
use crate::{
    approvals,
    args::DiffArgs,
    client::{Client, Runner},
    print::{self, Printer, count},
};

const AWAITS_APPROVAL: u8 = 3;

pub async fn diff(client: &Client, args: DiffArgs, out: Printer) -> Result<u8> {
    if args.discard {
        return discard(client, &args.run, out).await.map(|()| 0);
    }
    let asked = paths_request(&args.run, args.paths)?;
    let (runner, changes) = at_its_runner(client, |mut it| {
        client
            .sign_for(it.enrolment.as_ref(), "Runner/Diff", asked.clone())
            .map(|request| async move { it.api.diff(request).await })
    })
    .await?;
    if args.apply {
        return apply(client, runner, &asked, &changes, out).await;
    }
    section(&changes.made, false, out)?;
    if !out.json && !changes.made.is_empty() && !changes.changes.is_empty() {
        out.result(Value::Null, String::new)?;
    }
    section(&changes.changes, true, out)?;
    footer(&asked, &changes).iter().for_each(|line| print::note(line));
    Ok(0)
}

fn section(changes: &[Change], is_held: bool, out: Printer) -> Result<()> {
    if !out.json && !changes.is_empty() {
        let heading =
            if is_held { "Held back from the workspace:" } else { "Changed in the workspace:" };
        out.result(Value::Null, || heading.into())?;
    }
    for it in changes {
        let json = json!({
            "path": it.path, "change": it.change, "entry": it.entry, "patch": it.patch,
            "conflict": it.conflict, "held": is_held, "not_kept": it.not_kept, "undone": it.undone,
            "drops_credentials": it.drops_credentials, "has_placeholder": it.has_placeholder,
        });
        out.result(json, || in_full(it, is_held))?;
    }
    Ok(())
}

fn in_full(it: &Change, is_held: bool) -> String {
    let entry =
        if it.entry.is_empty() { String::new() } else { format!(" ({})", inert(&it.entry)) };
    let mut lines = vec![format!("=== {} {}{entry}", inert(&it.change), inert(&it.path))];
    let remarks = [
        (it.conflict && is_held, "! CONFLICT: the workspace has changed here too"),
        (it.conflict && !is_held, "! CONFLICT: it has changed again since, so undo leaves it"),
        (
            it.has_placeholder,
            "! PLACEHOLDER: it would overwrite a real value, so make this edit yourself",
        ),
        (
            it.drops_credentials && !it.has_placeholder,
            "! CREDENTIALS: this removes real values. Any copy that the run made has only placeholders",
        ),
        (it.not_kept, "! NOT KEPT: what was here was too large to keep, so undo leaves it"),
        (it.undone, "! UNDONE: it is again as it was before the run"),
        (it.patch.is_none(), "! Its content is not shown: it is not text, or is too large."),
    ];
    lines.extend(remarks.into_iter().filter(|it| it.0).map(|it| it.1.to_owned()));
    let patch = it.patch.as_deref().unwrap_or_default().trim_end_matches('\n');
    lines.extend((!patch.is_empty()).then(|| patch.replace('\t', "    ")));
    lines.join("\n")
}

fn at_those_paths(asked: &RunRequest) -> &'static str {
    if asked.paths.is_empty() { "" } else { " at those paths" }
}

/// What the sections come to, what they leave out, and what can be done next.
fn footer(asked: &RunRequest, changes: &Changes) -> Vec<String> {
    let (run, workspace) = (inert(&asked.run), inert(&changes.workspace));
    // Without its paths, a command that is offered would do more than was shown.
    let quoted = |path: &String| format!(" {}", shlex::try_quote(&inert(path)).unwrap_or_default());
    let paths = String::from_iter(asked.paths.iter().map(quoted));
    let mut lines = Vec::new();
    if !changes.made.is_empty() {
        let made = format!("{} made in {workspace}", count(changes.made.len(), "change"));
        let can_undo = changes.made.iter().any(|it| !(it.undone || it.conflict || it.not_kept));
        lines.push(match can_undo {
            true => format!("{made}. To put back what was there: redoubt undo {run}{paths}"),
            false if changes.made.iter().all(|it| it.undone) => format!("{made}, and undone"),
            false => made,
        });
    }
    if !changes.changes.is_empty() {
        let held = count(changes.changes.len(), "change");
        let next = if paths.is_empty() { "--apply or --discard" } else { "--apply" };
        lines.push(format!("{held} to {workspace} held back. Next, {next}"));
    }
    if lines.is_empty() {
        let place = at_those_paths(asked);
        lines.push(format!("the run changed no file{place} in {workspace}, and none is held back"));
    }
    if !changes.output_folders.is_empty() {
        let folders = named(&changes.output_folders, changes.output_folders.len());
        lines.push(format!("build output, not listed or kept: {folders}"));
    }
    if changes.changed_git && asked.paths.is_empty() {
        let git = git_folder(&changes.workspace);
        lines.push(format!(
            "it also changed git's own files, as a commit does. To list them: redoubt diff {run} {git}"
        ));
    }
    lines
}

async fn discard(client: &Client, run: &str, out: Printer) -> Result<()> {
    at_its_runner(client, |mut it| {
        client
            .sign_for(
                it.enrolment.as_ref(),
                "Runner/Discard",
                RunRequest { run: run.to_owned(), ..RunRequest::default() },
            )
            .map(|request| async move { it.api.discard(request).await })
    })
    .await?;
    Ok(out.result(json!({ "run": run, "discarded": true }), || {
        "The changes that were held back are discarded.".into()
    })?)
}

async fn apply(
    client: &Client,
    mut runner: Runner,
    asked: &RunRequest,
    changes: &Changes,
    out: Printer,
) -> Result<u8> {
    let (run, held) = (&asked.run, &changes.changes);
    ensure!(!held.is_empty(), "no changes are held for that run{}", at_those_paths(asked));
    if !out.json {
        section(held, true, out)?;
    }
    let summary = format!("{} to {}", count(held.len(), "change"), inert(&changes.workspace));
    let request = ApplyRequest {
        run: run.clone(),
        digest: changes.digest.clone(),
        paths: asked.paths.clone(),
        working_directory: asked.working_directory.clone(),
    };
    loop {
        let signed = client.sign_for(runner.enrolment.as_ref(), "Runner/Apply", request.clone())?;
        let answer = within(CALL_LIMIT, runner.api.apply(signed)).await?;
        let left = answer.left as usize;
        let json = json!({ "run": run, "applied": answer.applied, "pending": answer.pending, "left": left });
        let Some(id) = answer.pending else {
            out.result(json, || match left {
                0 => format!("Applied {summary}."),
                _ => format!(
                    "Applied {summary}.\n{} still held back: redoubt diff {run}",
                    count(left, "change")
                ),
            })?;
            return Ok(0);
        };
        if !out.json
            && stdin().is_terminal()
            && print::ask(format!("Approve {summary}? y or n:")).await?.is_some_and(|it| it == "y")
        {
            match approvals::decide(client, &id, true, "").await {
                Ok(_) => continue,
                Err(error) => print::note(&print::explain(&error)),
            }
        }
        out.result(json, || format!("Nothing is applied yet. After `redoubt approvals approve {id}`, give this command again."))?;
        return Ok(AWAITS_APPROVAL);
    }
}
