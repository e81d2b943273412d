//! A shadow writes to copies, which are thrown away once what it changed in them is recorded.

use std::path::PathBuf;

use anyhow::{Context, Result};
use redoubt_model::{policy::rule, record::kind};
use serde_json::json;

use crate::{
    Runner,
    review::{Review, remove_all},
    run::Run,
    view::View,
};

#[derive(Debug)]
pub struct Uncopied;

impl std::fmt::Display for Uncopied {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a shadow needs a copy of each folder that it may write to")
    }
}

fn folder(runner: &Runner, run: &str) -> PathBuf {
    runner.host.shadows.join(run)
}

pub fn begin(
    runner: &Runner,
    run: &str,
    view: &mut View,
    container_user: Option<u32>,
) -> Result<()> {
    let view_roots = view.writable_roots();
    let copy = |(position, root): (usize, PathBuf)| {
        Review::begin(
            folder(runner, run).join(position.to_string()),
            root,
            view,
            container_user,
            ("", ""),
        )
    };
    let copied = view_roots.into_iter().enumerate().try_for_each(copy);
    copied.inspect_err(|_| _ = remove_all(&folder(runner, run))).context(Uncopied)
}

pub fn conclude(runner: &Runner, run: &Run) {
    let (folder, recorder) = (folder(runner, &run.id), &runner.node.recorder);
    for review in (0..)
        .map_while(|position: usize| Review::load(&folder, &position.to_string()).ok().flatten())
    {
        let shown = match review.steps().and_then(|steps| review.describe(&steps)) {
            Ok(it) if it.changes.is_empty() => continue,
            Ok(it) => {
                json!({ "changes": Vec::from_iter(it.changes.iter().map(|it| json!({ "path": it.path, "change": it.change, "entry": it.entry, "patch": it.patch }))) })
            }
            Err(error) => json!({ "not_shown": format!("{error:#}") }),
        };
        let record = recorder
            .record(kind::WORKSPACE, &review.workspace.to_string_lossy())
            .in_run(run.credentials().1.token());
        recorder.keep(
            record
                .with_content(&shown)
                .abridged()
                .denied(rule::SHADOW, "this run is a shadow, so it wrote to a copy"),
        );
    }
    let _ = remove_all(&folder);
}
