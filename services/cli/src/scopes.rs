//! The tree of scopes, with its runs and freezes.

use std::collections::BTreeMap;

use anyhow::Result;
use redoubt_chassis::live_runs;
use redoubt_model::{scope::Scope, text::inert};
use redoubt_proto::{Run, StandingFreeze};
use serde_json::json;

use crate::{
    client::Client,
    print::{self, Printer},
    runs, status,
};

#[derive(Default)]
pub struct Branch {
    /// Those launched in this very scope.
    pub runs: Vec<Run>,
    /// How many runs a freeze here would stop.
    pub runs_below: usize,
    pub freezes: Vec<StandingFreeze>,
}

/// A scope sorts directly before those below it.
pub type Tree = BTreeMap<Scope, Branch>;

pub fn tree(runs: Vec<Run>, freezes: Vec<StandingFreeze>) -> Tree {
    let mut tree = Tree::from([(Scope::ALL, Branch::default())]);
    for run in runs {
        let Ok(own) = run.scope.parse::<Scope>() else { continue };
        let above: Vec<_> =
            [Scope::ALL].into_iter().chain(own.lineage().filter(|scope| *scope != own)).collect();
        above.iter().for_each(|scope| tree.entry(scope.clone()).or_default().runs_below += 1);
        tree.entry(above.last().cloned().unwrap_or(Scope::ALL)).or_default().runs.push(run);
    }
    for freeze in freezes {
        let Ok(scope) = freeze.scope.parse::<Scope>() else { continue };
        scope.lineage().for_each(|above| _ = tree.entry(above).or_default());
        tree.entry(scope).or_default().freezes.push(freeze);
    }
    tree
}

/// When the runner does not answer, its runs are those that it last listed on disk.
pub async fn gather(client: &Client) -> Tree {
    let (runs, freezes) = tokio::join!(client.runs(false), status::standing_freezes(client));
    let runs = runs.unwrap_or_else(|error| {
        print::note(&print::explain(&error));
        let unknown = |(id, scope): (String, Scope)| Run {
            id,
            scope: scope.to_string(),
            state: "unknown".into(),
            ..Run::default()
        };
        live_runs::read(&client.home).into_iter().map(unknown).collect()
    });
    tree(runs, freezes.unwrap_or_default())
}

pub fn show(tree: &Tree, out: Printer) -> Result<()> {
    for (scope, branch) in tree {
        let frozen =
            tree.iter().any(|(above, branch)| above.covers(scope) && !branch.freezes.is_empty());
        let json = json!({
            "scope": scope, "frozen": frozen,
            "runs": branch.runs.iter().map(runs::row).collect::<Vec<_>>(),
            "freezes": branch.freezes.iter().map(status::freeze_row).collect::<Vec<_>>(),
        });
        out.result(json, || {
            let indent = "  ".repeat(scope.segments().len());
            let freezes = branch.freezes.iter().map(|it| {
                format!("\n{indent}  FROZEN by {} ({}) {}", it.id, inert(&it.by), inert(&it.reason))
            });
            let runs = branch.runs.iter().map(|run| {
                format!("\n{indent}  {}  {}  {}", run.id, run.state, inert(&run.command.join(" ")))
            });
            format!("{indent}{scope}{}", freezes.chain(runs).collect::<String>())
        })?;
    }
    Ok(())
}

pub async fn scopes(client: &Client, out: Printer) -> Result<()> {
    show(&gather(client).await, out)
}
