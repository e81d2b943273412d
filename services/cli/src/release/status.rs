//! `redoubt release status`.

use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};

use crate::{
    client::Client,
    print::{self, Printer, cell, table},
};

const LOOK_INTERVAL: Duration = Duration::from_millis(500);

fn words(alias: &Value) -> String {
    let (rollout, of) = (&alias["rollout"], |key: &str| cell(&alias[key]));
    let mut lines = vec![format!(
        "{} in {}: stable {}, safe {}",
        of("name"),
        of("scope"),
        of("stable"),
        of("safe")
    )];
    lines.extend(
        (alias["frozen"] == true)
            .then(|| "FROZEN: only the safe release answers, and nothing can be changed.".into()),
    );
    lines.extend(alias["url"].as_str().map(|_| format!("It is open at {}", of("url"))));
    for round in alias["rounds"].as_array().into_iter().flatten() {
        let state = round["halted"].as_str().map_or_else(
            || format!("waits for {}", cell(&round["waits_for"])),
            |it| format!("is halted: {it}"),
        );
        lines.push(format!("The round for {} {state}", cell(&round["version"])));
    }
    if rollout.is_null() {
        let last = super::releases(alias).last().filter(|it| it["stage"] == "rolled_back");
        lines.extend(last.map(|it| {
            format!("{} was rolled back: {}", cell(&it["version"]), cell(&it["reason"]))
        }));
        return lines.join("\n");
    }
    let of = |key: &str| cell(&rollout[key]);
    lines.push(format!(
        "{} is at step {} of {}, {} {}% of the tasks. It has had {}, of a cap of {}.",
        of("version"),
        of("step"),
        of("steps"),
        if rollout["shadow"] == true { "as a shadow of" } else { "with" },
        of("weight"),
        of("tasks"),
        of("cap")
    ));
    let share = |it: &Value| format!("{} bad of {}", it["bad"], it["tasks"]);
    let row = |it: &Value| json!({ "gate": it["metric"], "verdict": it["verdict"], "canary": share(&it["canary"]), "stable": share(&it["stable"]) });
    let gates = Vec::from_iter(rollout["gates"].as_array().into_iter().flatten().map(row));
    lines.extend(
        (!gates.is_empty()).then(|| table(&["gate", "verdict", "canary", "stable"], &gates)),
    );
    lines.extend((rollout["answers"]["tasks"].as_u64() > Some(0)).then(|| {
        format!(
            "{} of {} answers differ from the stable release's.",
            rollout["answers"]["bad"], rollout["answers"]["tasks"]
        )
    }));
    lines.push(format!("Waiting for {}. Its deadline is {}.", of("waits_for"), of("deadline")));
    lines.join("\n")
}

pub fn print(alias: &Value, out: Printer) -> Result<()> {
    Ok(out.result(alias.clone(), || words(alias))?)
}

pub async fn show(client: &Client, name: Option<String>, watch: bool, out: Printer) -> Result<()> {
    let mut shown = Vec::new();
    loop {
        let all = super::aliases(client, name.clone()).await?;
        all.iter().filter(|it| !shown.contains(*it)).try_for_each(|it| print(it, out))?;
        if all.is_empty() {
            print::note("there are no releases; `redoubt release sign` and `submit` make one");
        }
        if !watch || all.iter().all(|it| it["rollout"].is_null()) {
            return Ok(());
        }
        shown = all;
        tokio::time::sleep(LOOK_INTERVAL).await;
    }
}
