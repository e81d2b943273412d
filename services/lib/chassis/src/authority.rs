//! Who may give which order.

use redoubt_model::{
    freeze::{Action, Terms},
    identity::{Key, Person, Role},
    scope::Scope,
    text::clip,
};

use crate::{
    keys::{self, PublicKey},
    trust::{OnFault, Signer, Trust},
};

/// The signer's name as far as it is known, and whether they have the authority. With `live`, their
/// key must not have been revoked since.
pub(crate) fn of(
    trust: &Trust,
    jwt: &str,
    terms: &Terms,
    live: bool,
) -> (String, Result<(), String>) {
    let id = keys::signer_id(jwt).unwrap_or_default();
    let unlisted = || format!("key {}", clip(&id, 32));
    if let Some(founder) = trust.founder.as_ref().filter(|founder| founder.id() == id) {
        return ("founder".into(), as_founder(trust, founder, jwt, terms, live));
    }
    if let Some((key, scopes)) = trust.monitor(&id) {
        return ("monitor".into(), as_monitor(trust, &key, &scopes, jwt, terms));
    }
    if let Action::Prune { .. } = terms.action {
        let signed = trust.ledger.verify::<Terms>(&trust.deployment, jwt).map(drop);
        let actor = if signed.is_ok() { "ledger".into() } else { unlisted() };
        return (actor, signed.map_err(|_| "only the ledger prunes orders".into()));
    }
    if !matches!(terms.action, Action::Freeze | Action::Thaw { .. }) {
        return match trust.signer::<Terms>(jwt) {
            Ok((signer, _)) if signer.revoked && live => {
                (signer.person.name, Err("this key is revoked".into()))
            }
            Ok((signer, _)) => (signer.person.name.clone(), may_amend(trust, &signer, terms)),
            Err(error) => (unlisted(), Err(format!("{error:#}"))),
        };
    }
    let on_fault =
        if terms.action == Action::Freeze { OnFault::UseLastGood } else { OnFault::Deny };
    match trust.emergency_signer::<Terms>(jwt, on_fault) {
        Ok(Some((signer, _))) if signer.revoked && live => {
            (signer.person.name, Err("this emergency key is revoked".into()))
        }
        Ok(Some((Signer { person, .. }, _))) => {
            (person.name.clone(), person.may(Role::Emergency, &terms.scope))
        }
        Ok(None) => (
            trust.person::<Terms>(jwt).map_or_else(|_| unlisted(), |(person, _)| person.name),
            Err("this key does not have the emergency role; `redoubt people list` shows those that do".into()),
        ),
        Err(error) => ("unknown".into(), Err(format!("{error:#}"))),
    }
}

fn as_monitor(
    trust: &Trust,
    key: &PublicKey,
    scopes: &[Scope],
    jwt: &str,
    terms: &Terms,
) -> Result<(), String> {
    key.verify::<Terms>(&trust.deployment, jwt).map_err(|error| error.to_string())?;
    if terms.action != Action::Freeze {
        return Err("the monitor's key can only freeze".into());
    }
    match scopes.iter().any(|own| own.covers(&terms.scope)) {
        true => Ok(()),
        false => Err(format!(
            "the monitor may not freeze {}; its scopes are in trust/monitor.toml",
            terms.scope
        )),
    }
}

fn as_founder(
    trust: &Trust,
    key: &PublicKey,
    jwt: &str,
    terms: &Terms,
    live: bool,
) -> Result<(), String> {
    key.verify::<Terms>(&trust.deployment, jwt).map_err(|error| error.to_string())?;
    match &terms.action {
        _ if live && trust.is_revoked(&key.id()) => {
            Err("the first person is enrolled already; ask an owner for `redoubt people invite`"
                .into())
        }
        Action::Enrol { replaces, .. } if *replaces == [key.id()] => Ok(()),
        _ => Err("the founder's key can only enrol the first person".into()),
    }
}

/// Whether a key is only being swapped for another with the same name and rights.
pub fn is_rotation(signer: &Signer, keys: &[Key], replaces: &[String]) -> bool {
    matches!(keys, [key] if key.person == signer.person) && replaces == [signer.public.id()]
}

fn over_all(signer: &Person, role: Role, subject: &Person) -> Result<(), String> {
    subject.scopes.iter().try_for_each(|scope| signer.may(role, scope))
}

fn may_amend(trust: &Trust, signer: &Signer, terms: &Terms) -> Result<(), String> {
    let person = &signer.person;
    match &terms.action {
        Action::Enrol { keys, replaces } if is_rotation(signer, keys, replaces) => Ok(()),
        // An owner who could add emergency keys could thaw, and be both of two people.
        Action::Enrol { keys, replaces } if replaces.is_empty() && !keys.is_empty() => {
            keys.iter().try_for_each(|Key { person: new, .. }| {
                over_all(
                    person,
                    if new.is_emergency() { Role::Emergency } else { Role::Owner },
                    new,
                )
            })
        }
        // An emergency key cannot revoke another, or one that is stolen could disarm the rest.
        Action::Revoke { keys } if *keys == [signer.public.id()] => Ok(()),
        Action::Revoke { keys } if person.roles.contains(&Role::Owner) => {
            let known = trust.keys().map_err(|error| format!("{error:#}"))?;
            let mut revoked = known.iter().filter(|key| keys.contains(&key.public.id()));
            revoked.try_for_each(|key| over_all(person, Role::Owner, &key.person))
        }
        Action::RevokeToken => person.may(Role::Operator, &terms.scope),
        Action::Guard { .. }
        | Action::Unguard { .. }
        | Action::Set { .. }
        | Action::RevokeRelease { .. } => person.may(Role::Owner, &terms.scope),
        Action::Revoke { .. } | Action::Retire { .. } | Action::RevokeCertificates { .. } => {
            person.may(Role::Owner, &Scope::ALL)
        }
        _ => Err("a key is replaced only by its own holder, with the same rights".into()),
    }
}
