//! A shadow writes to copies, which are thrown away once what it changed in them is recorded.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use redoubt_chassis::files::remove_all;
use redoubt_model::{policy::rule, record::kind};
use redoubt_workspace::tree::spelt;
use serde_json::json;

use crate::{
    Runner,
    run::Run,
    view::View,
    workspace::{
        copy::{Order, PrivateCopy, tree_in},
        describe::{self, Patcher},
    },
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
        let folder = &folder(runner, run).join(position.to_string());
        crate::launch::require_owner(container_user)?;
        view.review_in(&root, tree_in(folder))?;
        let (plan, skipped) = (&view.guard_plan(), view.withheld());
        Order { folder, workspace: &root, skipped, plan, token: "", profile: "" }
            .make(&Default::default())
    };
    let copied = view_roots.into_iter().enumerate().try_for_each(copy);
    copied.inspect_err(|_| _ = remove_all(&folder(runner, run))).context(Uncopied)
}

pub fn conclude(runner: &Runner, run: &Run) {
    let (folder, recorder) = (folder(runner, &run.id), &runner.node.recorder);
    for copy in (0..).map_while(|position: usize| {
        PrivateCopy::load(&folder.join(position.to_string())).ok().flatten()
    }) {
        let shown = match copy.steps(&run.view.guard_plan()) {
            Ok(steps) if steps.is_empty() => continue,
            Ok(steps) => {
                let (mut patcher, name) = (Patcher::default(), |it: &Path| {
                    spelt(it.strip_prefix(&copy.workspace).unwrap_or(it))
                });
                json!({ "changes": Vec::from_iter(steps.iter().map(|it| describe::row(&patcher.held(name(&it.path), it)))) })
            }
            Err(error) => json!({ "not_shown": format!("{error:#}") }),
        };
        let record = recorder
            .record(kind::WORKSPACE, &copy.workspace.to_string_lossy())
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
