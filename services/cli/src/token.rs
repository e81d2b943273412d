//! Tokens, for agents that run elsewhere and only use the doors.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use redoubt_chassis::{files, home::Home, keys, orders, roster::door_url, web, within};
use redoubt_model::{
    amount::Span,
    freeze::Action,
    identity::Service,
    scope::Scope,
    token::{LONGEST_UNSANDBOXED_LIFE, RunToken},
};
use redoubt_proto::{IssueTokenRequest, IssuedToken, release_client::ReleaseClient};
use serde_json::json;

use crate::{
    args::{Grants, TokenCommand},
    client::{Client, PATIENT, own_key},
    freeze::amend,
    local, policy,
    print::{self, Printer},
};

/// The CLI's folder of the ids of the tokens that it issued.
const ISSUED: &str = "tokens";
/// The exit code when a revocation stands, and may have matched nothing.
const NOT_KNOWN: u8 = 4;

fn forget_expired(client: &Client) {
    for file in std::fs::read_dir(client.state(ISSUED)).into_iter().flatten().flatten() {
        let age =
            file.metadata().and_then(|it| it.modified()).ok().and_then(|it| it.elapsed().ok());
        if age.is_some_and(|it| it > LONGEST_UNSANDBOXED_LIFE) {
            let _ = std::fs::remove_file(file.path());
        }
    }
}

async fn issue(grants: Grants, ttl: Span, out: Printer) -> Result<()> {
    let effective = policy::effective(grants)?;
    let profile = &effective.profile;
    ensure!(
        profile.env.is_empty() && profile.pass_env.is_empty() && profile.home.is_none(),
        "env, pass_env and home need a sandbox, which a token does not make; remove them"
    );
    ensure!(
        profile.limits.wall_time.is_none(),
        "limits.wall_time needs a sandbox, which a token does not make; use --ttl"
    );
    ensure!(
        profile.egress.iter().all(|it| it.forward.is_none()),
        "forward needs a sandbox, which a token does not make; remove it"
    );
    ensure!(
        profile.ingress.is_none(),
        "ingress needs a sandbox, which a token does not make; remove it"
    );
    let client = local::ensure_up(Home::from_env()?).await?;
    let (launch, roster) = (effective.launch(&client)?, client.freeze_state().await?.roster);
    let door = |service: Service| {
        let mut own: Vec<_> = roster.iter().filter(|it| it.service == service.name()).collect();
        own.sort_by_key(|it| (!it.leased, &it.door));
        own.iter()
            .find_map(|it| it.door.as_deref().map(door_url))
            .with_context(|| format!("no {service} has a door for tokens"))
    };
    let (egress, gateway) = (door(Service::Egress)?, door(Service::Gateway)?);
    let request = IssueTokenRequest {
        profile: launch.profile,
        signature: launch.signature,
        life_seconds: ttl.0.as_secs(),
        working_directory: launch.working_directory,
        user_home: launch.user_home,
        caller_state: launch.caller_state,
        secrets: launch.secrets,
    };
    let mut release = ReleaseClient::new(client.reach(Service::Release).await);
    let IssuedToken { token, mut authority, .. } =
        within(PATIENT, release.issue_token(client.sign("Release/IssueToken", request)?)).await?;
    let RunToken { run, scope, expires, .. } = keys::unverified(&token)?;
    forget_expired(&client);
    let _ = files::replace(&client.state(ISSUED).join(&run), scope.to_string());
    let expires = jiff::Timestamp::from_second(expires.unwrap_or_default())?;
    let (proxy, mcp) =
        (egress.replace("://", &format!("://redoubt:{token}@")), format!("{gateway}/mcp"));
    let mut env = BTreeMap::from(
        ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"].map(|it| (it, &*proxy)),
    );
    let gateway_host =
        gateway.rsplit_once(':').and_then(|it| it.0.rsplit('/').next()).unwrap_or_default();
    env.extend([
        ("NO_PROXY", gateway_host),
        ("no_proxy", gateway_host),
        ("NODE_USE_ENV_PROXY", "1"),
    ]);
    env.extend([("REDOUBT_MCP_URL", &*mcp), ("REDOUBT_TOKEN", &token)]);
    let bundle = client.state("inspection-bundle.pem").to_string_lossy().into_owned();
    if [&egress, &gateway].iter().any(|it| it.starts_with("https:")) {
        authority += &files::read(&client.home.trust().join("authority.crt"))?;
    }
    if !authority.is_empty() {
        files::replace(bundle.as_ref(), web::bundle(&web::roots(&client.config)?, &authority))?;
        env.extend(web::BUNDLE_VARIABLES.map(|name| (name, &*bundle)));
    }
    let placeholders = Vec::from_iter(
        profile.egress.iter().filter_map(|it| it.secret_env.as_deref().zip(it.placeholder())),
    );
    env.extend(placeholders.iter().map(|(name, value)| (*name, &**value)));
    print::note(&format!(
        "this agent is NOT SANDBOXED: only what it sends through the doors is checked, and the profile's \
         files and limits hold only for its tool servers. The token lasts until {expires}, or:\n  redoubt token revoke {scope}"
    ));
    let json = json!({
        "id": scope, "run": run, "scope": scope, "token": token, "expires": expires,
        "proxy": proxy, "mcp_url": mcp, "env": env, "authority": authority,
    });
    let export = |(name, value): (&&str, &&str)| {
        format!("export {name}={}", shlex::try_quote(value).unwrap_or_default())
    };
    Ok(out.result(json, || Vec::from_iter(env.iter().map(export)).join("\n"))?)
}

async fn revoke(id: &str, reason: &str, out: Printer) -> Result<u8> {
    let named = keys::unverified::<RunToken>(id.trim()).map(|token| token.scope).ok();
    let home = Home::from_env()?;
    let (client, is_shown) = (Client::for_stopping(home.clone(), own_key(&home))?, named.is_some());
    let is_a_runs =
        |scope: &Scope| matches!(scope.segments(), [_, .., last] if last.starts_with("run-"));
    let scope = named.or_else(|| id.parse().ok().filter(is_a_runs)).context(
        "name the token by the whole id that `token issue` printed, as in acme/bot/run-3f2a9c01d4e7; \
         `redoubt audit log --kind token --target issue` lists them as scopes",
    )?;
    let terms = orders::terms(Action::RevokeToken, scope.clone(), reason);
    amend(&client, &terms).await?;
    let issued =
        scope.segments().last().and_then(|run| files::read(&client.state(ISSUED).join(run)).ok());
    let known = is_shown || issued == Some(scope.to_string());
    out.result(json!({ "revoked": scope, "known": known }), || match known {
        true => format!("The token {scope} is revoked."),
        false => format!(
            "Any token with the id {scope} is revoked, but this CLI issued none, so CHECK THE ID: \
             redoubt audit log --kind token --target issue --scope {scope}\nA sandboxed run is ended by `redoubt stop`."
        ),
    })?;
    Ok(if known { 0 } else { NOT_KNOWN })
}

pub async fn dispatch(command: TokenCommand, out: Printer) -> Result<u8> {
    match command {
        TokenCommand::Issue { grants, ttl } => issue(*grants, ttl, out).await.map(|()| 0),
        TokenCommand::Revoke { id, reason } => revoke(&id, &reason, out).await,
    }
}
