//! People's keys. Each change is a signed order, so it is recorded, and reaches every service.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use redoubt_chassis::{
    home::Home,
    keys::{PublicKey, SigningKey},
    orders, within,
};
use redoubt_model::{
    freeze::Action,
    identity::{Key, Person, Role, Service},
    scope::Scope,
};
use redoubt_proto::{self as proto, PeopleRequest, freeze_client::FreezeClient};
use serde_json::{Value, json};
use tonic::{Code, Status};

use crate::{
    args::{OrderArgs, PeopleCommand},
    client::{Client, QUICK, own_key, user_name},
    freeze::{AWAITS_SECOND_KEY, Amended, amend},
    invitation::Invitation,
    print::{Printer, count},
};

fn row(key: &proto::Key) -> Value {
    json!({ "name": key.name, "id": key.id, "roles": key.roles, "scopes": key.scopes, "revoked": key.revoked })
}

async fn keys(client: &Client) -> Result<Vec<proto::Key>> {
    let mut freeze = FreezeClient::new(client.reach(Service::Freeze).await);
    let listed = within(QUICK, freeze.people(client.sign("Freeze/People", PeopleRequest {})?));
    Ok(listed.await.context("freeze did not list the keys")?.keys)
}

fn key_path(home: &Home, order: &OrderArgs, emergency: bool) -> PathBuf {
    order
        .key
        .clone()
        .unwrap_or_else(|| if emergency { home.emergency_key() } else { own_key(home) })
}

/// The narrowest scope that covers them all, under which a change is recorded.
fn common<'a>(scopes: impl Iterator<Item = &'a Scope> + Clone) -> Scope {
    let above_first = scopes.clone().take(1).flat_map(Scope::lineage);
    above_first
        .filter(|above| scopes.clone().all(|scope| above.covers(scope)))
        .last()
        .unwrap_or(Scope::ALL)
}

fn person_of(key: &proto::Key) -> Result<Person> {
    Ok(serde_json::from_value(row(key))?)
}

/// Loads the key that an interrupted try left, since the deployment may trust it already.
fn load_or_make(path: &Path) -> Result<SigningKey> {
    if !path.exists() {
        SigningKey::generate()?.save(path)?;
    }
    SigningKey::load(path)
}

fn is_untrusted(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Status>().is_some_and(|status| status.code() == Code::Unauthenticated)
}

async fn add(client: &Client, key: Key, reason: &str, out: Printer) -> Result<u8> {
    let (id, person) = (key.public.parse::<PublicKey>()?.id(), key.person.clone());
    let action = Action::Enrol { keys: vec![key], replaces: Vec::new() };
    let amended = amend(client, &orders::terms(action, common(person.scopes.iter()), reason)).await;
    let waiting = match amended.context("the key is not added")? {
        Amended::Done { .. } => None,
        Amended::Waiting(notice) => Some(notice),
    };
    out.result(json!({ "name": person.name, "id": id, "added": waiting.is_none() }), || {
        match &waiting {
            None => format!("Added {}'s key {id}.", person.name),
            Some(notice) => format!("NOT YET ADDED: {notice}."),
        }
    })?;
    Ok(waiting.map_or(0, |_| AWAITS_SECOND_KEY))
}

/// The new key is on disk before the old one is revoked, and takes its place only after.
async fn rotate(home: Home, path: PathBuf, reason: &str, out: Printer) -> Result<()> {
    let next = PathBuf::from(format!("{}.next", path.display()));
    let (client, new) =
        (Client::with_key(home.clone(), path.clone())?, load_or_make(&next)?.public());
    let own = match client.freeze_state().await {
        Ok(state) => {
            let own = state.caller.context("freeze did not say whose key this is")?;
            let person = person_of(&own)?;
            let scope = common(person.scopes.iter());
            let keys = vec![Key { public: new.to_string(), person }];
            let action = Action::Enrol { keys, replaces: vec![own.id.clone()] };
            amend(&client, &orders::terms(action, scope, reason))
                .await
                .context("run this again to finish")?;
            own
        }
        Err(error) if is_untrusted(&error) => {
            let finished = Client::with_key(home, next.clone())?.freeze_state().await;
            finished.ok().and_then(|state| state.caller).ok_or(error)?
        }
        Err(error) => return Err(error),
    };
    std::fs::rename(&next, &path)?;
    Ok(out.result(json!({ "name": own.name, "id": new.id() }), || {
        format!(
            "{} now holds {}'s key {}. The old one is revoked, so sign again any profile that it signed, and any release that is yet to be submitted.",
            path.display(),
            own.name,
            new.id()
        )
    })?)
}

async fn revoke(client: &Client, who: &str, reason: &str, out: Printer) -> Result<()> {
    let mut keys = keys(client).await.context("nothing is revoked")?;
    // With those that were only rotated, which still vouch for the releases that they signed.
    let is_live = keys.iter().any(|key| !key.revoked && key.name == who);
    keys.retain(|key| is_live && key.name == who || key.id == who);
    ensure!(
        !keys.is_empty(),
        "no live key has the name or id {who:?}; `redoubt people list` shows them"
    );
    let people = keys.iter().map(person_of).collect::<Result<Vec<_>>>()?;
    let all = Vec::from_iter(keys.iter().map(|key| key.id.clone()));
    let ids = Vec::from_iter(
        keys.into_iter().filter(|key| !key.revoked || key.id == who).map(|key| key.id),
    );
    let scope = common(people.iter().flat_map(|person| &person.scopes));
    let terms = orders::terms(Action::Revoke { keys: all }, scope, reason);
    let proto::AmendResponse { ended, silent, .. } = match amend(client, &terms).await? {
        Amended::Done { answers, .. } => answers,
        Amended::Waiting(notice) => bail!(notice),
    };
    Ok(out.result(json!({ "revoked": ids, "ended": ended, "silent": silent }), || {
        let mut text = format!("Revoked {}.", count(ids.len(), "key"));
        text += &match ended.len() {
            0 => " No run or token was found to rest on it.".into(),
            _ => format!(" These runs and tokens have ended with it:\n  {}", ended.join("\n  ")),
        };
        if !silent.is_empty() {
            text += &format!(
                "\nThere may be more, since {} gave no list. Those are stopped within one lease.",
                silent.join(", ")
            );
        }
        text
    })?)
}

pub async fn dispatch(command: PeopleCommand, out: Printer) -> Result<u8> {
    let home = Home::from_env()?;
    let signer =
        |order, emergency| Client::with_key(home.clone(), key_path(&home, order, emergency));
    match &command {
        PeopleCommand::List => {
            let rows: Vec<_> = keys(&Client::open(home.clone())?).await?.iter().map(row).collect();
            out.list(&["name", "id", "roles", "scopes", "revoked"], &rows)?;
        }
        PeopleCommand::Invite => {
            Invitation::to(&home, &Client::open(home.clone())?.config)?.print(out)?
        }
        PeopleCommand::Add { name, public_key, roles, scopes, order } => {
            let public = match Path::new(public_key).is_file() {
                true => PublicKey::load(public_key.as_ref()),
                false => public_key.parse(),
            };
            let person =
                Person { name: name.clone(), roles: roles.clone(), scopes: scopes.clone() };
            let client = signer(order, person.is_emergency())?;
            return add(&client, Key { public: public?.to_string(), person }, &order.reason, out)
                .await;
        }
        PeopleCommand::Rotate { emergency, order } => {
            rotate(home.clone(), key_path(&home, order, *emergency), &order.reason, out).await?
        }
        PeopleCommand::Revoke { who, order } => {
            let client = Client::for_stopping(home.clone(), key_path(&home, order, false))?;
            revoke(&client, who, &order.reason, out).await?
        }
    }
    Ok(0)
}

/// Makes this person's keys here. The private halves never leave.
pub async fn enrol(name: Option<String>, out: Printer) -> Result<()> {
    let (home, invitation) = (Home::from_env()?, Invitation::read("redoubt people invite")?);
    ensure!(
        invitation.purpose() == "redoubt enrol",
        "this invitation is for `{}`",
        invitation.purpose()
    );
    invitation.furnish(&home)?;
    let (user, emergency) =
        (load_or_make(&home.user_key())?.public(), load_or_make(&home.emergency_key())?.public());
    let (name, mut client) =
        (name.unwrap_or_else(user_name), Client::with_key(home.clone(), home.user_key())?);
    let known = match client.freeze_state().await {
        Ok(state) => state.caller.map(|key| key.name),
        Err(error) if crate::print::explain(&error).ends_with("key is revoked") => {
            let advice =
                format!("for a new key, remove {} and enrol again", home.user_key().display());
            return Err(error.context(advice));
        }
        Err(error) if is_untrusted(&error) => None,
        Err(error) => {
            return Err(
                error.context("the keys are made; run this again when the deployment answers")
            );
        }
    };
    let enrolled = known.is_some() || invitation.founder.is_some();
    if let (None, Some(founder)) = (&known, &invitation.founder) {
        let key = |public: &PublicKey, roles: &[Role]| Key {
            public: public.to_string(),
            person: Person { name: name.clone(), roles: roles.to_vec(), scopes: vec![Scope::ALL] },
        };
        let every_role = [Role::Operator, Role::Approver, Role::Auditor, Role::Owner];
        let keys = vec![key(&user, &every_role), key(&emergency, &[Role::Emergency])];
        let founder =
            SigningKey::parse(founder).ok_or_else(|| anyhow!("the invitation is damaged"))?;
        let action = Action::Enrol { keys, replaces: vec![founder.public().id()] };
        let own = std::mem::replace(&mut client.key, founder);
        amend(&client, &orders::terms(action, Scope::ALL, "the first person")).await?;
        client.key = own;
        // For the roster, which a freeze needs if `freeze` is away.
        client.freeze_state().await?;
    }
    let name = known.unwrap_or(name);
    let json = json!({
        "deployment": client.deployment, "name": name, "enrolled": enrolled,
        "public_key": user.to_string(), "emergency_public_key": emergency.to_string(),
    });
    Ok(out.result(json, || match enrolled {
        true => format!(
            "{}: {name} is enrolled. Your keys are in {}, and nowhere else; keep a copy safe.\nNext: redoubt drill",
            client.name(),
            home.keys().join("user").display()
        ),
        false => {
            let name = shlex::try_quote(&name).unwrap_or_default();
            format!(
                "{}: your keys are made, and not yet trusted. Ask an owner to run, with your roles and scope:\n  \
                 redoubt people add {name} {user} --role operator,auditor --scope /\n\
                 and if you are to freeze:\n  redoubt people add {name} {emergency} --role emergency --scope /",
                client.name()
            )
        }
    })?)
}
