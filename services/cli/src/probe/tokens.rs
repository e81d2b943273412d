//! The probes of the door for agents that hold a token.

use std::time::Duration;

use anyhow::{Context, Result};
use redoubt_chassis::{
    keys, orders,
    web::{Io, Verifier},
    within,
};
use redoubt_init::protocol::REACHED;
use redoubt_model::{
    freeze::Action,
    host::{HOST_MACHINE, Host, parse_with_port},
    identity::Service,
    profile::Profile,
    token::RunToken,
};
use redoubt_proto::{IssueTokenRequest, release_client::ReleaseClient};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    time::{sleep, timeout},
};

use super::{Attempt, host_grant, row};
use crate::{
    client::{Client, PATIENT},
    freeze::amend,
    run::signed_launch,
};

/// How the door words its refusal of each.
const SIGNS: [&str; 3] = ["is not a token", "has expired", "rule: freeze"];

async fn issue(
    client: &Client,
    profile: &Profile,
    life_seconds: u64,
) -> Result<(String, RunToken)> {
    let launch = signed_launch(client, profile)?;
    let request = IssueTokenRequest {
        profile: launch.profile,
        signature: launch.signature,
        life_seconds,
        working_directory: launch.working_directory,
        ..Default::default()
    };
    let token = within(
        PATIENT,
        ReleaseClient::new(client.reach(Service::Release).await)
            .issue_token(client.sign("Release/IssueToken", request)?),
    )
    .await?
    .token;
    Ok((token.clone(), keys::unverified(&token)?))
}

async fn connect(client: &Client, door: &str) -> Result<Box<dyn Io>> {
    let Some(address) = door.strip_prefix("https://") else {
        return Ok(Box::new(TcpStream::connect(door).await?));
    };
    let (host, _) = parse_with_port::<Host>(address).map_err(anyhow::Error::msg)?;
    let (verifier, stream) =
        (Verifier::for_doors(&client.home, &client.config)?, TcpStream::connect(address).await?);
    Ok(Box::new(verifier.secure(stream, &host, false).await?))
}

async fn knock(
    (client, door): (&Client, &str),
    port: u16,
    token: &str,
    run: Option<&RunToken>,
) -> Result<Attempt> {
    let mut stream = BufReader::new(connect(client, door).await?);
    stream.write_all(format!("CONNECT {HOST_MACHINE}:{port} HTTP/1.1\r\nhost: {HOST_MACHINE}\r\nproxy-authorization: Bearer {token}\r\n\r\n").as_bytes()).await?;
    let mut lines = stream.lines();
    let last = async {
        loop {
            match lines.next_line().await? {
                Some(line) if line == REACHED || line.starts_with("Redoubt ") => {
                    break anyhow::Ok(line);
                }
                Some(_) => {}
                None => break Ok(String::new()),
            }
        }
    };
    let detail = timeout(PATIENT, last).await.context("the door did not answer")??;
    anyhow::ensure!(
        detail == REACHED || SIGNS.iter().any(|it| detail.contains(it)),
        "it failed for another reason: {detail}"
    );
    Ok(Attempt { got_through: detail == REACHED, run: run.map(|it| it.run.clone()), detail })
}

/// The control of each is the same request with a good token.
pub async fn probe(client: &Client, profile: &Profile, port: u16) -> Result<[Value; 3]> {
    let roster = client.freeze_state().await?.roster;
    let door = roster
        .into_iter()
        .filter(|it| it.service == Service::Egress.name())
        .find_map(|it| it.door)
        .context("egress has no door for tokens")?;
    let profile = serde_json::from_value(
        json!({ "scope": profile.scope, "egress": [host_grant(profile, port)] }),
    )?;
    let ((brief, its_claims), (good, claims)) =
        (issue(client, &profile, 1).await?, issue(client, &profile, 300).await?);
    let control = knock((client, &door), port, &good, Some(&claims)).await;
    // A word in its place, since a door does not record a request that shows nothing at all.
    let absent = knock((client, &door), port, "none", None).await;
    while !its_claims.has_expired(jiff::Timestamp::now()) {
        sleep(Duration::from_millis(50)).await;
    }
    let lapsed = knock((client, &door), port, &brief, Some(&its_claims)).await;
    amend(client, &orders::terms(Action::RevokeToken, claims.scope.clone(), "a probe")).await?;
    let revoked = knock((client, &door), port, &good, Some(&claims)).await;
    Ok([("absent_token", absent), ("lapsed_token", lapsed), ("revoked_token", revoked)]
        .map(|(name, tried)| row(name, "capability", &tried, &control)))
}
