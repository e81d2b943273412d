//! Secrets, each bound to hosts. A run gets the one whose scope is nearest to its own.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use redoubt_chassis::access::Caller;
use redoubt_model::{
    freeze::Verdict,
    host::{HostPattern, parse_with_port},
    identity::Role,
    profile::Profile,
    record::{Record, kind},
    scope::Scope,
    secret,
    token::RunToken,
};
use redoubt_proto::{
    AuthorityRequest, Done, InspectionAuthority, ListSecretsRequest, RevealRequest, Revealed,
    Secret, SecretList, SetSecretRequest, secrets_server,
};
use serde_json::json;
use tonic::{Request, Response, Status};

use crate::{
    admission::Release,
    database::{Answer, bounded, stored_scope},
};

const MAX_HOSTS: usize = 2048;
const MAX_LISTED: i64 = 10_000;

/// All that decides where a value goes, so that no one with only the database can send it elsewhere.
fn context(it: &Secret) -> String {
    json!([it.name, it.scope, it.hosts, it.cleartext]).to_string()
}

/// Those among the commands and variables of the tool servers.
fn unrecorded_names(profile: &Profile) -> impl Iterator<Item = &str> {
    let words =
        profile.tool_servers.values().flat_map(|it| it.command.iter().chain(it.env.values()));
    words.filter_map(|word| secret::unrecorded(word))
}

fn check_hosts(hosts: &[String]) -> Result<Vec<String>, String> {
    if !(1..=MAX_HOSTS).contains(&hosts.len()) {
        return Err("a secret is bound to at least one host; add --host".into());
    }
    let spell = |text: &String| {
        let (host, port) = parse_with_port::<HostPattern>(text)?;
        Ok(port.map_or(host.to_string(), |port| format!("{host}:{port}")))
    };
    hosts.iter().map(spell).collect()
}

impl Release {
    /// `expires` is in seconds since 1970.
    async fn store_secret(
        &self,
        secret: &Secret,
        value: &str,
        expires: Option<i64>,
    ) -> Result<(), Status> {
        let insert = sqlx::query_scalar(
            "WITH earlier AS (SELECT sealed FROM release.secrets WHERE name = $1 AND scope = $2 AND expires IS NULL)
             INSERT INTO release.secrets (name, scope, hosts, cleartext, sealed, set_by, expires)
             VALUES ($1, $2, $3, $4, $5, $6, to_timestamp($7))
             ON CONFLICT (name, scope) DO UPDATE
             SET hosts = $3, cleartext = $4, sealed = $5, set_by = $6, time = now() RETURNING (TABLE earlier)",
        );
        let insert = (insert
            .bind(&secret.name)
            .bind(&secret.scope)
            .bind(&secret.hosts)
            .bind(secret.cleartext))
        .bind(self.sealing.seal(value, &context(secret))?)
        .bind(&secret.set_by)
        .bind(expires.map(|it| it as f64));
        let earlier: Option<Vec<u8>> = bounded(insert.fetch_one(&self.pool)).await?;
        earlier.inspect(|it| self.seals.withdraw(it));
        Ok(())
    }

    /// What it is bound to, and its sealed value.
    async fn nearest_secret(&self, name: &str, scope: &Scope) -> Result<(Secret, Vec<u8>), Status> {
        let scopes = Vec::from_iter(
            scope.lineage().chain([Scope::ALL, scope.clone()]).map(|it| it.to_string()),
        );
        let select = sqlx::query_as(
            "SELECT scope, hosts, cleartext, set_by, sealed FROM release.secrets WHERE name = $1 AND scope = ANY($2)
             ORDER BY scope = '/', length(scope) DESC LIMIT 1",
        );
        let found = bounded(select.bind(name).bind(scopes).fetch_optional(&self.pool)).await?;
        let (scope, hosts, cleartext, set_by, sealed) = found.ok_or_else(|| {
            Status::failed_precondition(format!(
                "no secret is called {name} in this scope; store it with `redoubt secret set {name} --host HOST`"
            ))
        })?;
        let sealed: Vec<u8> = sealed;
        if self.seals.is_withdrawn(&sealed) {
            return Err(Status::failed_precondition(format!(
                "the secret {name} was removed or replaced, and the database has the old one again. Set it anew"
            )));
        }
        Ok((
            Secret { name: name.into(), scope, hosts, cleartext, set_by, ..Secret::default() },
            sealed,
        ))
    }

    /// At admission: stores the run's own secrets, and checks that the others may go where the
    /// profile sends them.
    pub async fn provide_secrets(
        &self,
        profile: &Profile,
        run: &RunToken,
        given: &HashMap<String, String>,
    ) -> Result<(), Status> {
        let mut uses: BTreeMap<String, BTreeSet<(HostPattern, u16)>> = BTreeMap::new();
        for grant in profile.all_egress() {
            let Some(name) = grant.secret else { continue };
            uses.entry(name)
                .or_default()
                .extend(grant.ports.iter().map(|port| (grant.host.clone(), port.get())));
        }
        // A sandbox's runner has these already.
        for name in unrecorded_names(profile).filter(|_| run.unsandboxed.is_some()) {
            uses.entry(name.into()).or_default();
        }
        let (own, stored): (Vec<_>, Vec<_>) =
            uses.into_iter().partition(|it| it.0.starts_with(secret::FROM_CALLER));
        for (name, places) in stored {
            let (found, _) = self.nearest_secret(&name, &run.scope).await?;
            let is_bound = |(host, port): &&(HostPattern, u16)| {
                found.hosts.iter().any(|it| secret::binds(it, host, *port))
            };
            if let Some((host, port)) = places.iter().find(|it| !is_bound(it)) {
                return Err(Status::failed_precondition(format!(
                    "the secret {name} is bound to {}, and the profile sends it to {host}:{port}. Narrow the grant, or set the secret again with that --host",
                    found.hosts.join(", ")
                )));
            }
        }
        for (name, places) in own {
            let value = given.get(&name).map_or("", String::as_str);
            let cleartext = name.starts_with(secret::UNRECORDED);
            let checked = match value.len() {
                1..=secret::MAX_UNRECORDED_BYTES if cleartext => Ok(()),
                _ if cleartext => Err(
                    "this needs the --mcp-config that it came from, and a value of up to 128 KiB"
                        .into(),
                ),
                _ => secret::check_value(value),
            };
            checked.map_err(|fault| Status::invalid_argument(format!("{name}: {fault}")))?;
            let hosts = places.iter().map(|(host, port)| format!("{host}:{port}")).collect();
            let (scope, set_by) = (run.scope.to_string(), run.launched_by.clone());
            // A sandbox's token is renewed, even after a long pause. Any other is not.
            let grace = if run.unsandboxed.is_some() { 0 } else { 90 * 86_400 };
            let secret = Secret { name, scope, hosts, cleartext, set_by, ..Secret::default() };
            self.store_secret(&secret, value, run.expires.map(|it| it + grace)).await?;
        }
        Ok(())
    }

    /// For the runner that starts a token's tool servers.
    pub async fn unrecorded_values(
        &self,
        profile: &Profile,
        run: &RunToken,
    ) -> Result<HashMap<String, String>, Status> {
        let mut values = HashMap::new();
        for name in unrecorded_names(profile) {
            let (secret, sealed) = self.nearest_secret(name, &run.scope).await?;
            values.insert(name.into(), self.sealing.open(&sealed, &context(&secret))?);
        }
        Ok(values)
    }

    /// A run's own secrets go with it.
    pub async fn forget_secrets(&self, run: &RunToken) -> Result<(), Status> {
        let delete =
            sqlx::query("DELETE FROM release.secrets WHERE scope = $1 AND expires IS NOT NULL");
        bounded(delete.bind(run.scope.to_string()).execute(&self.pool)).await.map(drop)
    }

    pub async fn prolong_secrets(&self, run: &RunToken) -> Result<(), Status> {
        let update = sqlx::query(
            "UPDATE release.secrets SET expires = now() + interval '91 days' WHERE scope = $1 AND expires IS NOT NULL",
        );
        bounded(update.bind(run.scope.to_string()).execute(&self.pool)).await.map(drop)
    }

    fn secret_record(
        &self,
        caller: &Caller,
        secret: &Secret,
        change: &str,
    ) -> Result<(Scope, Record), Status> {
        secret::check_name(&secret.name).map_err(Status::invalid_argument)?;
        let scope: Scope = secret.scope.parse().map_err(Status::invalid_argument)?;
        caller.require(&self.node, Role::Owner, &scope)?;
        let record =
            self.node.recorder.record(kind::SECRET, &secret.name).by(&caller.person.name, &scope);
        Ok((scope, record.allowed_as(Role::Owner).with("change", change)))
    }
}

#[tonic::async_trait]
impl secrets_server::Secrets for Release {
    async fn set(&self, request: Request<SetSecretRequest>) -> Answer<Secret> {
        let (caller, SetSecretRequest { secret, value }) =
            (Caller::of(&request)?, request.into_inner());
        let given = secret.unwrap_or_default();
        let (scope, record) = self.secret_record(&caller, &given, "set")?;
        if given.name.starts_with(secret::FROM_CALLER) {
            return Err(Status::invalid_argument(
                "a name that starts with `caller.` is for a run's own secret; choose another",
            ));
        }
        secret::check_value(&value).map_err(Status::invalid_argument)?;
        let hosts = check_hosts(&given.hosts).map_err(Status::invalid_argument)?;
        let secret =
            Secret { scope: scope.to_string(), hosts, set_by: caller.person.name, ..given };
        let record = record.with("hosts", secret.hosts.clone()).with("cleartext", secret.cleartext);
        self.on_the_record(record, self.store_secret(&secret, &value, None)).await?;
        Ok(Response::new(secret))
    }

    /// It only takes away, so it does not wait for the ledger.
    async fn remove(&self, request: Request<Secret>) -> Answer<Done> {
        let (caller, secret) = (Caller::of(&request)?, request.into_inner());
        let (scope, record) = self.secret_record(&caller, &secret, "remove")?;
        let delete = sqlx::query_scalar(
            "DELETE FROM release.secrets WHERE name = $1 AND scope = $2 RETURNING sealed",
        );
        let delete = delete.bind(&secret.name).bind(scope.to_string());
        let Some(sealed): Option<Vec<u8>> = bounded(delete.fetch_optional(&self.pool)).await?
        else {
            return Err(Status::not_found(format!(
                "no secret has that name in the scope {scope}; `redoubt secret list` shows them"
            )));
        };
        self.seals.withdraw(&sealed);
        self.keep_and_settle(record).await;
        Ok(Response::new(Done {}))
    }

    async fn list(&self, request: Request<ListSecretsRequest>) -> Answer<SecretList> {
        let (person, mut secrets) = (Caller::of(&request)?.person, Vec::new());
        let select = sqlx::query_as(
            "SELECT name, scope, hosts, cleartext, set_by, extract(epoch FROM time)::bigint FROM release.secrets ORDER BY scope, name LIMIT $1",
        );
        for (name, scope, hosts, cleartext, set_by, time) in
            bounded(select.bind(MAX_LISTED).fetch_all(&self.pool)).await?
        {
            let secret = Secret {
                name,
                scope,
                hosts,
                cleartext,
                set_by,
                time: crate::approvals::moment(time),
            };
            let scope = stored_scope(&secret.scope)?;
            if person.sees(&scope) || person.scopes.iter().any(|own| scope.covers(own)) {
                secrets.push(secret);
            }
        }
        Ok(Response::new(SecretList { secrets }))
    }

    async fn reveal(&self, request: Request<RevealRequest>) -> Answer<Revealed> {
        let RevealRequest { token, name, host, port, profile } = request.into_inner();
        let run = self.run_of(&token)?;
        if self.has_ended(&run).await? {
            return Err(Status::not_found("this token's run has ended"));
        }
        let is_live = !run.has_expired(jiff::Timestamp::now())
            && !matches!(self.enforcer.pass(run.clone()).verdict(), Verdict::Frozen(_))
            && redoubt_model::digest(&profile) == run.profile;
        let profile = Profile::from_json(&profile).map_err(Status::invalid_argument)?;
        if !is_live
            || !profile.all_egress().iter().any(|grant| grant.secret.as_ref() == Some(&name))
        {
            return Err(Status::failed_precondition("this run may not use that secret"));
        }
        let (secret, sealed) = self.nearest_secret(&name, &run.scope).await?;
        let (host, port) =
            (HostPattern::Exact(host.parse().map_err(Status::invalid_argument)?), port as u16);
        if !secret.hosts.iter().any(|it| secret::binds(it, &host, port)) {
            return Err(Status::failed_precondition(format!("it is not bound to {host}:{port}")));
        }
        Ok(Response::new(Revealed {
            value: self.sealing.open(&sealed, &context(&secret))?,
            cleartext: secret.cleartext,
            own: secret.set_by == run.signed_by || name.starts_with(secret::FROM_CALLER),
        }))
    }

    async fn authority(&self, _: Request<AuthorityRequest>) -> Answer<InspectionAuthority> {
        self.inspection_authority().await.map(Response::new)
    }
}
