//! `redoubt release`.

pub mod autonomy;
pub mod candidate;
pub mod holdout;
mod package;
mod status;

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use redoubt_chassis::{home::Home, keys::Evaluation, orders, random_hex, within};
use redoubt_model::{
    freeze::Action,
    identity::Service,
    profile::{Profile, read_toml},
    release::Plan,
    scope::Scope,
};
use redoubt_proto::{
    AliasState, AliasesRequest, ChangeRequest, EvaluateRequest, LARGE_MESSAGE_BYTES, Opening,
    change_request::Kind, releases_client::ReleasesClient,
};
use serde_json::{Value, json};
use tonic::transport::Channel;

use crate::{
    args::{Named, ReleaseCommand, Versioned},
    client::{Client, PATIENT},
    freeze::amend,
    policy,
    print::{Printer, cell},
};

async fn connect(client: &Client) -> ReleasesClient<Channel> {
    ReleasesClient::new(client.reach(Service::Release).await)
        .max_decoding_message_size(LARGE_MESSAGE_BYTES)
}

fn parsed(state: &AliasState) -> Result<Value> {
    Ok(serde_json::from_str(&state.json)?)
}

async fn aliases(client: &Client, name: Option<String>) -> Result<Vec<Value>> {
    let all = within(
        PATIENT,
        connect(client)
            .await
            .aliases(client.sign("Releases/Aliases", AliasesRequest { name: name.clone() })?),
    )
    .await?
    .aliases;
    anyhow::ensure!(
        name.is_none() || !all.is_empty(),
        "no release in your scopes has that name; `redoubt release list` shows them"
    );
    all.iter().map(parsed).collect()
}

/// Each of an alias's releases, with the alias's name and scope.
fn releases(alias: &Value) -> impl Iterator<Item = Value> {
    alias["releases"].as_array().into_iter().flatten().cloned().map(|mut row| {
        (row["name"], row["scope"]) = (alias["name"].clone(), alias["scope"].clone());
        row
    })
}

/// Its digest and its scope.
async fn find(
    client: &Client,
    Versioned(Named { name, version }): &Versioned,
) -> Result<(String, Scope)> {
    let all = aliases(client, Some(name.clone())).await?;
    let row = all
        .iter()
        .flat_map(releases)
        .find(|it| it["version"].as_str() == version.as_deref())
        .context("it has no such version; `redoubt release list` shows them")?;
    Ok((cell(&row["digest"]), cell(&row["scope"]).parse().map_err(|fault: String| anyhow!(fault))?))
}

fn read_plan(path: &Path) -> Result<Plan> {
    let source = policy::read(path)?;
    let plan: Plan = read_toml(&source.name, &source.bytes)?;
    plan.check().map_err(|fault| anyhow!("{}: {fault}", source.name))?;
    Ok(plan)
}

fn submitted(row: &Value) -> String {
    let release = format!("{}@{}", cell(&row["name"]), cell(&row["version"]));
    let grown: String = row["growth"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|it| format!("\n  {}", cell(it)))
        .collect();
    let next = match grown.is_empty() {
        true => format!(
            "Its permissions did not grow. To roll it out: redoubt release promote {release}"
        ),
        false => format!(
            "ITS PERMISSIONS GREW:{grown}\nIt goes no further until an approver gives: redoubt release approve {release}"
        ),
    };
    format!("{release} is in research. To try it: redoubt run --release {release}\n{next}")
}

fn show_submitted(alias: &Value, version: &str, out: Printer) -> Result<()> {
    let row = releases(alias).find(|it| it["version"] == version).unwrap_or_default();
    Ok(out.result(row.clone(), || submitted(&row))?)
}

fn request(kind: Kind, Named { name, version }: Named, reason: String) -> ChangeRequest {
    ChangeRequest { kind: kind.into(), name, version, reason, ..ChangeRequest::default() }
}

async fn change(client: &Client, request: ChangeRequest) -> Result<Value> {
    parsed(
        &within(PATIENT, connect(client).await.change(client.sign("Releases/Change", request)?))
            .await?,
    )
}

/// The key is made here, and only its digest leaves.
async fn open(client: &Client, request: ChangeRequest, out: Printer) -> Result<()> {
    let (key, here) = (
        format!("redoubt-{}", random_hex(24)),
        crate::run::signed_launch(client, &Profile::default())?,
    );
    let opening = Opening {
        key_digest: redoubt_model::digest(&key),
        working_directory: here.working_directory,
        user_home: here.user_home,
        caller_state: here.caller_state,
    };
    let alias = change(client, ChangeRequest { opening: Some(opening), ..request }).await?;
    let url = cell(&alias["url"]);
    let authority = client.home.trust().join("authority.crt");
    let trust = match url.starts_with("https:") {
        true => format!("--cacert {} ", shlex::try_quote(&authority.to_string_lossy())?),
        false => String::new(),
    };
    Ok(out.result(json!({ "name": alias["name"], "url": url, "key": key }), || format!("It is open. This key replaces any other, and is not shown again:\n  curl {trust}-H 'Authorization: Bearer {key}' {url}"))?)
}

pub async fn dispatch(command: ReleaseCommand, out: Printer) -> Result<()> {
    let (client, mut plan) = (|| Client::open(Home::from_env()?), String::new());
    let (kind, named, why) = match command {
        ReleaseCommand::Sign { folder } => return package::sign(&folder, out).await,
        ReleaseCommand::Submit { folder } => {
            let (alias, version) = package::submit(&folder).await?;
            return show_submitted(&parsed(&alias)?, &version, out);
        }
        ReleaseCommand::Fetch { release, folder } => {
            return package::fetch(&client()?, release, &folder, out).await;
        }
        ReleaseCommand::Open { name, why } => {
            return open(
                &client()?,
                request(Kind::Open, Named { name, version: None }, why.reason),
                out,
            )
            .await;
        }
        ReleaseCommand::Close { name, why } => (Kind::Close, Named { name, version: None }, why),
        ReleaseCommand::Status { name, watch } => {
            return status::show(&client()?, name, watch, out).await;
        }
        ReleaseCommand::List { name } => {
            let rows = Vec::from_iter(aliases(&client()?, name).await?.iter().flat_map(releases));
            return Ok(out.list(
                &["name", "version", "stage", "signed_by", "awaits_approval", "revoked", "reason"],
                &rows,
            )?);
        }
        ReleaseCommand::Revoke { release, why } => {
            let client = client()?;
            let (digest, scope) = find(&client, &release).await?;
            amend(
                &client,
                &orders::terms(
                    Action::RevokeRelease { digest: digest.clone() },
                    scope,
                    &why.reason,
                ),
            )
            .await?;
            return Ok(out.result(json!({ "revoked": digest }), || {
                "It is revoked: its runs are ended, and no more start.".into()
            })?);
        }
        ReleaseCommand::Evaluate { release, check, result } => {
            let client = client()?;
            let evaluation = client.key.sign(
                &client.deployment,
                &Evaluation {
                    digest: find(&client, &release).await?.0,
                    check,
                    passed: result == "pass",
                },
            )?;
            let request = client
                .sign("Releases/Evaluate", EvaluateRequest { name: release.0.name, evaluation })?;
            return status::print(
                &parsed(&within(PATIENT, connect(&client).await.evaluate(request)).await?)?,
                out,
            );
        }
        ReleaseCommand::Promote { release, plan: file, why } => {
            plan = file
                .as_deref()
                .map(read_plan)
                .transpose()?
                .map(|it| json!(it).to_string())
                .unwrap_or_default();
            (Kind::Promote, release.0, why)
        }
        ReleaseCommand::Approve { release, why } => (Kind::Approve, release.0, why),
        ReleaseCommand::MarkSafe { release, why } => (Kind::MarkSafe, release.0, why),
        ReleaseCommand::Rollback { release, why } => (Kind::RollBack, release, why),
        ReleaseCommand::Advance { name, why } => {
            (Kind::Advance, Named { name, version: None }, why)
        }
        ReleaseCommand::Resume { name, why } => (Kind::Resume, Named { name, version: None }, why),
    };
    status::print(
        &change(&client()?, ChangeRequest { plan, ..request(kind, named, why.reason) }).await?,
        out,
    )
}
