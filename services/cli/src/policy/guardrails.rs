//! Guardrails and withdrawals. Both are signed orders, and reach every enforcer as a freeze does.

use anyhow::{Context, Result, anyhow, ensure};
use redoubt_chassis::{home::Home, orders, trust};
use redoubt_model::{
    freeze::Action,
    host::{HostPattern, parse_with_port},
    policy::guardrails::{Guardrails, Rule},
    profile::{Source, read_toml},
    scope::Scope,
    tool_name,
};
use redoubt_proto::StandingFreeze;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    client::Client,
    freeze::amend,
    local,
    print::{self, Printer},
};

/// An order holds 16 KiB, once it is encoded and signed.
const MAX_RULES_BYTES: usize = 8 << 10;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    version: Option<u32>,
    scope: Option<Scope>,
    forbid: Vec<Rule>,
    require_approval: Vec<Rule>,
}

/// Those that overlap the caller's scopes.
pub async fn standing(client: &Client) -> Result<Vec<(StandingFreeze, Guardrails)>> {
    let all = client.freeze_state().await?.guardrails.into_iter();
    Ok(all
        .map(|it| {
            (
                it.order.unwrap_or_default(),
                Guardrails::in_force(&serde_json::from_str(&it.rules).unwrap_or_default()),
            )
        })
        .collect())
}

/// For a question that can be answered without a deployment.
pub async fn over(scope: &Scope) -> Vec<(StandingFreeze, Guardrails)> {
    let Some(home) = Home::from_env().ok().filter(|home| trust::deployment_id(home).is_ok()) else {
        return Vec::new();
    };
    let mut all = async { standing(&Client::open(home)?).await }.await.unwrap_or_else(|_| {
        print::note("the deployment does not answer, so its guardrails are left out");
        Vec::new()
    });
    all.retain(|(order, _)| order.scope.parse::<Scope>().is_ok_and(|own| own.covers(scope)));
    all
}

fn lines(rules: &Guardrails) -> String {
    let forbidden = rules.forbid.iter().map(|it| format!("\n  forbid {it}"));
    forbidden
        .chain(rules.require_approval.iter().map(|it| format!("\n  require approval {it}")))
        .collect()
}

fn checked(rules: &Guardrails) -> Result<Value> {
    let json = json!(rules);
    Guardrails::from_json(&json).map_err(|fault| anyhow!(fault))?;
    ensure!(
        json.to_string().len() <= MAX_RULES_BYTES,
        "one set of guardrails has at most 8 KiB; split it over several files"
    );
    Ok(json)
}

async fn put_in_force(
    client: &Client,
    scope: Scope,
    rules: &Guardrails,
    reason: &str,
    out: Printer,
) -> Result<()> {
    let terms = orders::terms(Action::Guard { rules: checked(rules)? }, scope.clone(), reason);
    amend(client, &terms).await?;
    // Signing is deterministic, so this is the order that was sent.
    let id = orders::id_of(&client.key.sign(&client.deployment, &terms)?);
    Ok(out.result(json!({ "id": id, "scope": scope, "rules": rules }), || {
        format!("In force over {scope}:{}\nTo lift it: redoubt policy lift {id}", lines(rules))
    })?)
}

/// With the scope that the file names.
pub fn parse(source: &Source) -> Result<(Guardrails, Option<Scope>)> {
    let File { version, scope, forbid, require_approval } = read_toml(&source.name, &source.bytes)?;
    ensure!(version.is_none_or(|it| it == 1), "{}: this Redoubt reads version = 1", source.name);
    let rules = Guardrails { forbid, require_approval };
    checked(&rules).with_context(|| source.name.clone())?;
    Ok((rules, scope))
}

pub async fn guard(
    source: &Source,
    scope: Option<Scope>,
    reason: &str,
    dry_run: bool,
    out: Printer,
) -> Result<()> {
    let (rules, own) = parse(source)?;
    let scope = scope.or(own).with_context(|| {
        format!("{} names no scope; add scope = \"/\" for everything, or give --scope", source.name)
    })?;
    if dry_run {
        return Ok(out.result(json!({ "id": null, "scope": scope, "rules": rules }), || {
            format!("NOT in force. Over {scope}, this would:{}", lines(&rules))
        })?);
    }
    put_in_force(&local::ensure_up(Home::from_env()?).await?, scope, &rules, reason, out).await
}

pub async fn withdraw(from: &str, target: &str, reason: &str, out: Printer) -> Result<u8> {
    const MATCHED_NOTHING: u8 = 4;
    let rule = match tool_name::split(target) {
        Some((server, name)) => {
            Rule { server: Some(server.into()), names: Some(vec![name.into()]), ..Rule::default() }
        }
        None => {
            let (host, port) =
                parse_with_port::<HostPattern>(target).map_err(|reason| anyhow!(reason))?;
            ensure!(
                target.contains(['.', ':']) || !target.contains('_'),
                "name a tool as the agent sees it, with its server: SERVER__{target}"
            );
            Rule {
                host: Some(host),
                ports: port.and_then(|it| it.try_into().ok()).map(|it| vec![it]),
                ..Rule::default()
            }
        }
    };
    let client = Client::open(Home::from_env()?)?;
    let runs = client.runs(false).await.unwrap_or_default();
    let scope: Scope = match runs.iter().find(|run| run.id == from) {
        Some(run) => &run.scope,
        None if from.starts_with("run-") && !from.contains('/') => {
            return Err(anyhow!(
                "no live run has that id; `redoubt ps` lists them. For a token, give its whole id"
            ));
        }
        None => from,
    }
    .parse()
    .map_err(|reason: String| anyhow!(reason))?;
    let is_used = runs.iter().any(|run| run.scope.parse().is_ok_and(|it| scope.covers(&it)));
    put_in_force(
        &client,
        scope,
        &Guardrails { forbid: vec![rule], ..Guardrails::default() },
        reason,
        out,
    )
    .await?;
    if !is_used {
        print::note("it stands, but no sandboxed run is in that scope now, so CHECK THE SCOPE");
    }
    Ok(if is_used { 0 } else { MATCHED_NOTHING })
}

pub async fn list(out: Printer) -> Result<()> {
    let all = standing(&Client::open(Home::from_env()?)?).await?;
    if all.is_empty() {
        print::note("no guardrails stand");
    }
    for (StandingFreeze { id, scope, by, reason, time }, rules) in all {
        let json = json!({ "id": id, "scope": scope, "by": by, "reason": reason, "time": time, "rules": rules });
        out.result(json, || format!("{id} over {scope}, by {by} at {time}{}", lines(&rules)))?;
    }
    Ok(())
}

pub async fn lift(id: String, reason: &str, out: Printer) -> Result<()> {
    let client = Client::open(Home::from_env()?)?;
    let (order, _) =
        standing(&client).await?.into_iter().find(|it| it.0.id == id).context(
            "no guardrail that stands has that id; `redoubt policy guardrails` lists them",
        )?;
    let scope = order.scope.parse().map_err(|reason: String| anyhow!(reason))?;
    amend(&client, &orders::terms(Action::Unguard { lifts: id.clone() }, scope, reason)).await?;
    Ok(out.result(json!({ "lifted": id }), || format!("{id} is lifted."))?)
}
