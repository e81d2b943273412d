//! `redoubt autonomy`.

use std::time::Duration;

use anyhow::Result;
use redoubt_chassis::within;
use redoubt_model::{
    autonomy::{DELEGATION, MODELS, RUNG},
    release::Plan,
    scope::Scope,
};
use redoubt_proto::AutonomyRequest;
use serde_json::{Value, json};

use crate::{
    args::AutonomyCommand,
    client::Client,
    print::{Printer, cell},
    setting,
};

/// It reads days of the ledger.
const READING_LIMIT: Duration = Duration::from_secs(600);

/// With the setting for a move, if one is asked for.
async fn ask(client: &Client, scope: &Scope, to: Option<String>) -> Result<(Value, Value)> {
    let request =
        client.sign("Releases/Autonomy", AutonomyRequest { scope: scope.to_string(), to })?;
    let answer = within(READING_LIMIT, super::connect(client).await.autonomy(request)).await?;
    Ok((
        serde_json::from_str(&answer.json)?,
        serde_json::from_str(&answer.setting).unwrap_or_default(),
    ))
}

async fn status(client: &Client, scope: &Scope, out: Printer) -> Result<()> {
    let (mut state, standing) =
        (ask(client, scope, None).await?.0, setting::standing(client).await?);
    let lists = standing.iter().filter(|it| it.name == MODELS && it.scope.covers(scope));
    state["models"] = lists.map(|it| json!({ "scope": it.scope, "models": it.value })).collect();
    state["delegated_by"] = json!(
        standing
            .iter()
            .find(|it| it.name == DELEGATION && it.scope == *scope)
            .map(|it| &it.order.by)
    );
    let (of, evidence) = (|key: &str| cell(&state[key]), |key: &str| cell(&state["evidence"][key]));
    let mut lines = vec![format!("{scope} is on the rung `{}`.", of("rung"))];
    lines.extend(
        state["models"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|it| format!("Models of {}: {}", cell(&it["scope"]), cell(&it["models"]))),
    );
    lines.extend(state["delegated_by"].as_str().map(|_| {
        format!("{}'s delegation signs for it while it is on `ship`.", of("delegated_by"))
    }));
    let since = state["evidence"]["clean_since"].as_str().map(|it| format!(", since {it}"));
    lines.push(format!(
        "Clean tasks: {}{}. A climb takes {} over {}.",
        evidence("tasks"),
        since.unwrap_or_default(),
        evidence("needs_tasks"),
        evidence("needs_period")
    ));
    lines.extend(
        state["evidence"]["after"].as_str().map(|it| format!("The count began after {it}.")),
    );
    lines.extend(
        state["may_climb_to"]
            .as_str()
            .map(|it| format!("An owner can take it to `{it}`: redoubt autonomy climb {scope}")),
    );
    Ok(out.result(state.clone(), || lines.join("\n"))?)
}

pub async fn dispatch(client: &Client, command: AutonomyCommand, out: Printer) -> Result<()> {
    let (scope, to, why) = match command {
        AutonomyCommand::Status { scope } => return status(client, &scope, out).await,
        AutonomyCommand::Climb { scope, why } => (scope, "up".into(), why),
        AutonomyCommand::Lower { scope, rung, why } => (scope, rung, why),
        AutonomyCommand::Models { scope, models, any, why } => {
            let value = if any { Value::Null } else { json!(models) };
            setting::set(client, &scope, MODELS, value.clone(), &why.reason).await?;
            return Ok(out.result(json!({ "scope": scope, "models": value }), || match any {
                true => format!("{scope} has no list of models."),
                false => {
                    format!("{scope} may pick only these models, on each grant that has a `meter`.")
                }
            })?);
        }
        AutonomyCommand::Delegate { scope, plan, revoke, why } => {
            let plan = if revoke {
                Value::Null
            } else {
                json!(plan.as_deref().map_or(Ok(Plan::default()), super::read_plan)?)
            };
            setting::set(client, &scope, DELEGATION, plan.clone(), &why.reason).await?;
            return Ok(out.result(json!({ "scope": scope, "plan": plan }), || match revoke {
true => format!("Nothing signs for {scope} now."),
false => format!("Candidates of {scope} whose permissions did not grow are now signed for you, and rolled out."),
})?);
        }
    };
    let (state, placing) = ask(client, &scope, Some(to)).await?;
    setting::set(client, &scope, RUNG, placing, &why.reason).await?;
    Ok(out.result(state.clone(), || {
        format!("{scope} is now on the rung `{}`.", cell(&state["rung"]))
    })?)
}
