//! Runners on other hosts.

use anyhow::{Context, Result, ensure};
use redoubt_chassis::{
    certificate::{Identity, NewKey},
    files,
    home::Home,
    net::Address,
    orders, within,
};
use redoubt_model::{freeze::Action, identity::Service, scope::Scope};
use redoubt_proto::{CertifyRequest, release_client::ReleaseClient};
use serde_json::json;

use crate::{
    args::RunnersCommand,
    client::{Client, PATIENT, own_key},
    freeze::amend,
    invitation::Invitation,
    print::{self, Printer},
};

async fn list(client: &Client, out: Printer) -> Result<()> {
    let mut roster = client.freeze_state().await?.roster;
    roster.retain(|it| it.service == Service::Runner.name());
    let row = |it: &redoubt_proto::Enrolment| json!({ "id": it.id, "address": it.public.as_ref().unwrap_or(&it.address), "leased": it.leased });
    Ok(out.list(&["id", "address", "leased"], &Vec::from_iter(roster.iter().map(row)))?)
}

async fn invite(client: &Client, out: Printer) -> Result<()> {
    let (key, mut release) =
        (NewKey::generate()?, ReleaseClient::new(client.reach(Service::Release).await));
    let request =
        client.sign("Release/InviteRunner", CertifyRequest { public_key: key.public() })?;
    let issued = within(PATIENT, release.invite_runner(request)).await?;
    let mut invitation = Invitation::to(&client.home, &client.config)?;
    let id = format!("{}-{}", Service::Runner, issued.instance);
    print::note(&format!("this invites {id}. If it leaks: redoubt runners retire {id}"));
    invitation.trust = issued.trust.into_iter().collect();
    invitation.runner = Some((issued.instance, key.with(&issued.certificate)));
    invitation.print(out)
}

/// A home that has joined needs no invitation, so the same command serves after every restart.
async fn join(home: Home, address: Address, listen: Option<Address>) -> Result<()> {
    ensure!(
        !["0.0.0.0:", "[::]:"].iter().any(|any| address.to_string().starts_with(any)),
        "--address is where others reach this host; give {address} as --listen"
    );
    let has_joined = home.is_remote()
        && Identity::load(&home, Service::Runner)
            .is_ok_and(|it| it.expires > jiff::Timestamp::now());
    if !has_joined {
        let invitation = Invitation::read("redoubt runners invite")?;
        let (instance, identity) =
            invitation.runner.as_ref().context("this invitation is for `redoubt enrol`")?;
        invitation.furnish(&home)?;
        files::replace(&home.state(Service::Runner.name()).join("instance"), instance)?;
        Identity::save(&home, Service::Runner, identity)?;
    }
    let mut settings: toml::Table = files::read(&home.config())?.parse()?;
    let mut own = &mut settings;
    for key in ["serve", Service::Runner.name()] {
        let table = own.entry(key).or_insert_with(|| toml::Table::new().into());
        own = table
            .as_table_mut()
            .with_context(|| format!("{key} must be a table in config.toml"))?;
    }
    own.insert("listen".into(), listen.as_ref().unwrap_or(&address).to_string().into());
    own.insert("address".into(), address.to_string().into());
    files::replace(&home.config(), settings.to_string())?;
    crate::serve(Service::Runner, home).await
}

pub async fn dispatch(command: RunnersCommand, out: Printer) -> Result<()> {
    let home = Home::from_env()?;
    match command {
        RunnersCommand::List => list(&Client::open(home)?, out).await,
        RunnersCommand::Invite => invite(&Client::open(home)?, out).await,
        RunnersCommand::Join { address, listen } => join(home, address, listen).await,
        RunnersCommand::Retire { id, order } => {
            let client =
                Client::with_key(home.clone(), order.key.unwrap_or_else(|| own_key(&home)))?;
            if !client.freeze_state().await?.roster.iter().any(|it| it.id == id) {
                print::note(&format!(
                    "{id} is not on the roster; `redoubt runners list` shows those that are"
                ));
            }
            let action = Action::Retire { enforcer: id.clone() };
            amend(&client, &orders::terms(action, Scope::ALL, &order.reason)).await?;
            let _ = client.freeze_state().await;
            Ok(out.result(json!({ "retired": id }), || {
                format!("{id} is retired: it gets no lease again, and no freeze waits for it.")
            })?)
        }
    }
}
