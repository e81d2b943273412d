//! Runners and interlocks on other hosts.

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
    args::{OrderArgs, RunnersCommand},
    client::{Client, PATIENT, own_key},
    freeze::amend,
    invitation::Invitation,
    print::{self, Printer},
};

/// How the commands about such a service start.
fn commands(service: Service) -> &'static str {
    if service == Service::Interlock { "redoubt pi" } else { "redoubt runners" }
}

pub async fn list(client: &Client, service: Service, out: Printer) -> Result<()> {
    let mut roster = client.freeze_state().await?.roster;
    roster.retain(|it| it.service == service.name());
    let row = |it: &redoubt_proto::Enrolment| {
        let mut row = json!({ "id": it.id, "address": it.public.as_ref().unwrap_or(&it.address), "leased": it.leased });
        it.scope.iter().for_each(|scope| row["scope"] = json!(scope));
        row
    };
    let columns =
        &["id", "address", "leased", "scope"][..3 + usize::from(service == Service::Interlock)];
    Ok(out.list(columns, &Vec::from_iter(roster.iter().map(row)))?)
}

/// With the id that its holder will have.
pub async fn invitation(client: &Client, service: Service) -> Result<(String, Invitation)> {
    let (key, mut release) =
        (NewKey::generate()?, ReleaseClient::new(client.reach(Service::Release).await));
    let request = |rpc| client.sign(rpc, CertifyRequest { public_key: key.public(), host: None });
    let issued = match service {
        Service::Interlock => {
            within(PATIENT, release.invite_interlock(request("Release/InviteInterlock")?)).await?
        }
        _ => within(PATIENT, release.invite_runner(request("Release/InviteRunner")?)).await?,
    };
    let (id, mut invitation) =
        (format!("{service}-{}", issued.instance), Invitation::to(&client.home, &client.config)?);
    invitation.trust = issued.trust.into_iter().collect();
    *invitation.identity(service) = Some((issued.instance, key.with(&issued.certificate)));
    Ok((id, invitation))
}

pub async fn invite(client: &Client, service: Service, out: Printer) -> Result<()> {
    let (id, invitation) = invitation(client, service).await?;
    print::note(&format!("this invites {id}. If it leaks: {} retire {id}", commands(service)));
    invitation.print(out)
}

/// A home that has joined needs no invitation, so the same command serves after every restart.
pub fn join(
    home: &Home,
    service: Service,
    address: Address,
    listen: Option<Address>,
) -> Result<()> {
    ensure!(
        !["0.0.0.0:", "[::]:"].iter().any(|any| address.to_string().starts_with(any)),
        "--address is where others reach this host; give {address} as --listen"
    );
    let has_joined = home.is_remote()
        && Identity::load(home, service).is_ok_and(|it| it.expires > jiff::Timestamp::now());
    if has_joined {
        print::note(
            "this home has joined already, so no invitation is read. To join anew after being retired, use an empty REDOUBT_HOME",
        );
    } else {
        let mut invitation = Invitation::read(&format!("{} invite", commands(service)))?;
        let own = invitation.identity(service).take();
        let (instance, identity) =
            own.with_context(|| format!("this invitation is for `{}`", invitation.purpose()))?;
        invitation.furnish(home)?;
        files::replace(&home.state(service.name()).join("instance"), instance)?;
        Identity::save(home, service, &identity)?;
    }
    let mut settings: toml::Table = files::read(&home.config())?.parse()?;
    let mut own = &mut settings;
    for key in ["serve", service.name()] {
        let table = own.entry(key).or_insert_with(|| toml::Table::new().into());
        own = table
            .as_table_mut()
            .with_context(|| format!("{key} must be a table in config.toml"))?;
    }
    own.insert("listen".into(), listen.as_ref().unwrap_or(&address).to_string().into());
    own.insert("address".into(), address.to_string().into());
    files::replace(&home.config(), settings.to_string())
}

pub async fn strike_off(client: &Client, id: &str, reason: &str) -> Result<()> {
    amend(client, &orders::terms(Action::Retire { enforcer: id.into() }, Scope::ALL, reason))
        .await?;
    // For the roster that comes with it.
    let _ = client.freeze_state().await;
    Ok(())
}

pub async fn retire(
    home: Home,
    service: Service,
    id: String,
    order: OrderArgs,
    out: Printer,
) -> Result<()> {
    let client = Client::with_key(home.clone(), order.key.unwrap_or_else(|| own_key(&home)))?;
    if !client.freeze_state().await?.roster.iter().any(|it| it.id == id) {
        print::note(&format!(
            "{id} is not on the roster; `{} list` shows those that are",
            commands(service)
        ));
    }
    strike_off(&client, &id, &order.reason).await?;
    Ok(out.result(json!({ "retired": id }), || {
        format!("{id} is retired: it gets no lease again, and no freeze waits for it.")
    })?)
}

pub async fn dispatch(command: RunnersCommand, out: Printer) -> Result<()> {
    let (home, runner) = (Home::from_env()?, Service::Runner);
    match command {
        RunnersCommand::List => list(&Client::open(home)?, runner, out).await,
        RunnersCommand::Invite => invite(&Client::open(home)?, runner, out).await,
        RunnersCommand::Join { address, listen } => {
            join(&home, runner, address, listen)?;
            crate::serve(runner, home).await
        }
        RunnersCommand::Retire { id, order } => retire(home, runner, id, order, out).await,
    }
}
