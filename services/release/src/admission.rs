//! Who may run what, and the token that says so.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::Context;
use redoubt_chassis::{
    Node, access,
    certificate::Issuing,
    keys::{ProfileSignature, SigningKey},
    signed_request::SignedRequest,
};
use redoubt_enforcer::{Enforcer, LEASE_PATIENCE};
use redoubt_model::{
    freeze::{FreezesSoFar, OrderId, Verdict},
    identity::{Person, Role},
    policy::rule,
    profile::Profile,
    record::{Record, kind},
    scope::Scope,
    token::{self, RunToken, Unsandboxed},
};
use redoubt_proto::{AdmitRequest, IssuedToken};
use redoubt_store::Pool;
use serde_json::json;
use tonic::{Response, Status};

use crate::{
    releases::{Known, Reports, Routed},
    runs::{Grant, Runner},
};

pub struct Release {
    pub node: Arc<Node>,
    pub enforcer: Arc<Enforcer>,
    pub key: SigningKey,
    pub issuing: Issuing,
    pub sealing: crate::sealing::Sealing,
    pub seals: Arc<crate::seals::Seals>,
    pub adoption: tokio::sync::OnceCell<()>,
    pub pool: Pool,
    pub feed: redoubt_chassis::feed::Feed,
    pub reports: Reports,
    pub known: Known,
}

/// The rule for the record, and the answer for the caller.
pub struct Refused(pub &'static str, pub Status);

fn lacks_role(reason: impl ToString) -> Refused {
    Refused(rule::ROLE, Status::permission_denied(reason.to_string()))
}

fn unrecorded(cause: impl std::fmt::Display) -> Refused {
    let reason = format!("nothing starts off the record, and {cause}; see `redoubt status`");
    Refused(rule::LEDGER_UNAVAILABLE, Status::unavailable(reason))
}

fn unstored(status: Status) -> Refused {
    match status.code() {
        tonic::Code::PermissionDenied => Refused(rule::TOKEN, status),
        _ => {
            let reason = format!("nothing starts off the record, and {}", status.message());
            Refused(rule::LEDGER_UNAVAILABLE, Status::unavailable(reason))
        }
    }
}

impl Release {
    /// Who asked `runner` for `rpc` with this message, and what tells that request from all others.
    pub fn requester(
        &self,
        runner: &Runner,
        rpc: &str,
        (jwt, message): (&str, &[u8]),
    ) -> Result<(Person, String), Status> {
        let verify = || {
            let (person, request) = SignedRequest::verify(&self.node.trust, jwt, rpc)?;
            request.check(&runner.id, message)?;
            // Any other request names its run, which is one runner's.
            anyhow::ensure!(
                request.to.is_some() || !runner.has_joined || rpc != "Runner/Launch",
                "a launch on a runner that has joined must name it; add --runner {}",
                runner.id
            );
            let id = request.id(&person.name).context("this request has no nonce")?;
            Ok((person, id))
        };
        verify().map_err(|error| {
            let status = Status::failed_precondition(format!("{error:#}"));
            access::refuse(&self.node, rpc, &runner.id, &Scope::ALL, status)
        })
    }

    /// The owner who signed this profile.
    pub fn signer(&self, signature: &str, digest: &str, scope: &Scope) -> Result<Person, Refused> {
        let unsigned = |cause: String| {
            lacks_role(format!("a profile must be signed by an owner of its scope: {cause}"))
        };
        let (signer, signed) = self
            .node
            .trust
            .person::<ProfileSignature>(signature)
            .map_err(|e| unsigned(e.to_string()))?;
        if signed.digest != digest {
            return Err(unsigned("the signature is for another profile".into()));
        }
        signer.may(Role::Owner, scope).map_err(unsigned)?;
        Ok(signer)
    }

    pub async fn freeze_check(&self, scope: &Scope) -> Result<FreezesSoFar, Refused> {
        self.enforcer.issue(scope, LEASE_PATIENCE).await.map_err(|verdict| match verdict {
            Verdict::Frozen(id) => {
                let by = self
                    .enforcer
                    .order(&id)
                    .map(|order| format!(" ({}, by {})", order.terms.scope, order.by));
                let reason = format!(
                    "this scope is frozen by {id}{}; `redoubt thaw {id}` lifts it",
                    by.unwrap_or_default()
                );
                Refused(rule::FREEZE, Status::failed_precondition(reason))
            }
            _ => Refused(
                rule::LEASE,
                Status::unavailable(
                    "nothing starts while the freeze service is away; see `redoubt status`",
                ),
            ),
        })
    }

    /// Those that a new token lists. Only a run in safe mode gets one under a freeze.
    async fn freezes_for(
        &self,
        scope: &Scope,
        is_safe_mode: bool,
    ) -> Result<FreezesSoFar, Refused> {
        match self.freeze_check(scope).await {
            Err(Refused(rule::FREEZE, _)) if is_safe_mode => {
                Ok(self.enforcer.orders(|orders| orders.freezes_so_far(scope)))
            }
            checked => checked,
        }
    }

    /// Those of the people's earlier keys.
    fn revocations<'a>(&self, people: impl Iterator<Item = &'a String>) -> BTreeSet<OrderId> {
        let (people, marked) =
            (Vec::from_iter(people), self.node.trust.withdrawn().unwrap_or_default());
        let marked = marked.into_iter().filter(|it| people.contains(&&it.0)).map(|it| it.1);
        self.enforcer.orders(|orders| {
            let ordered = people.iter().flat_map(|name| orders.revocations_of(name));
            ordered.map(|it| it.id.clone()).chain(marked).collect()
        })
    }

    /// Records the grant, and then issues the token unless a freeze came meanwhile.
    async fn issue(
        &self,
        grant: &Grant,
        record: Record,
        token: RunToken,
    ) -> Result<IssuedToken, Refused> {
        let record = Record { id: grant.record_id(), ..record };
        let committed = self
            .node
            .recorder
            .commit(record.allowed_as(Role::Operator).with("token", &*token.jti))
            .await;
        committed
            .map_err(|error| unrecorded(format!("the ledger is not taking records ({error})")))?;
        self.freezes_for(&token.scope, token.is_safe_mode()).await?;
        self.sign(&token).map_err(|status| Refused(rule::MALFORMED, status))
    }

    fn sign(&self, token: &RunToken) -> Result<IssuedToken, Status> {
        let token = self.key.sign(&self.node.trust.deployment, token);
        let token = token.map_err(|error| Status::internal(error.to_string()))?;
        Ok(IssuedToken { token, ..IssuedToken::default() })
    }

    async fn answer(
        &self,
        attempt: Record,
        issued: Result<IssuedToken, Refused>,
    ) -> Result<Response<IssuedToken>, Status> {
        let Refused(rule, status) = match issued {
            Ok(token) => return Ok(Response::new(token)),
            Err(refused) => refused,
        };
        self.node.recorder.refuse(attempt, rule, status.message()).await;
        Err(status)
    }

    /// `outside` is for an agent that Redoubt does not start, and how long its token is to last. In
    /// `request`, the authorization and the runner are as `requester` and `Runner::name` give them.
    pub async fn admit_for(
        &self,
        launcher: &Person,
        request: AdmitRequest,
        outside: Option<(Unsandboxed, Duration)>,
        routed: Option<Routed>,
    ) -> Result<Response<IssuedToken>, Status> {
        let (unsandboxed, life) = outside.unzip();
        let profile = Profile::from_json(&request.profile).map_err(Status::invalid_argument)?;
        if profile.filesystem.review && life.is_some() {
            return Err(Status::invalid_argument(
                "a review needs a sandbox, which a token does not make; remove it",
            ));
        }
        let scope = profile.scope.child(&request.run).map_err(Status::invalid_argument)?;
        let digest = redoubt_model::digest(&request.profile);
        let command = redoubt_model::secret::remove_from_command(&request.command);
        let program = command.first().map(String::as_str).unwrap_or_default();
        let content = json!({
            "command": command,
            "working_directory": request.working_directory,
            "profile": request.profile,
            "signature": request.signature,
        });
        let (kind, target) =
            if life.is_some() { (kind::TOKEN, "issue") } else { (kind::RUN, program) };
        let attempt = self.node.recorder.record(kind, target).by(&launcher.name, &scope);
        let expires = expiry(life.unwrap_or(token::LIFE));
        let attempt = Record { run: Some(request.run.clone()), ..attempt }
            .with("profile", &*digest)
            .with("expires", expires)
            .with("class", json!(profile.class()))
            .with("jurisdictions", json!(profile.allowed_jurisdictions()))
            .traced(request.traceparent.clone())
            .with_content(&content);
        let attempt = routed
            .iter()
            .flat_map(|it| it.detail.clone())
            .fold(attempt, |attempt, (key, value)| attempt.with(key, value));
        let (signed_by, release) = routed.map(|it| (it.signed_by, it.released)).unzip();
        let issued = async {
            launcher.may(Role::Operator, &profile.scope).map_err(lacks_role)?;
            let signed_by = match signed_by {
                Some(name) => name,
                None => self.signer(&request.signature, &digest, &profile.scope)?.name,
            };
            let is_safe_mode = release.as_ref().is_some_and(|it| it.mode == token::Mode::Safe);
            let freezes = self.freezes_for(&scope, is_safe_mode).await?;
            let mut token = RunToken {
                jti: String::new(),
                run: request.run.clone(),
                signed_by,
                freezes: freezes.latest,
                thawed_through: freezes.thawed_through,
                revocations: BTreeSet::new(),
                release,
                launched_by: launcher.name.clone(),
                profile: digest,
                expires,
                unsandboxed,
                monitored: profile.require_monitor,
                traceparent: request.traceparent.clone(),
                scope,
            };
            token.revocations = self.revocations(token.people());
            // After that, since a revocation that has come meanwhile is among them.
            if let Some(name) = token.people().find(|name| !self.node.trust.is_trusted(name)) {
                return Err(lacks_role(format!("{name}'s key is revoked")));
            }
            let grant = Grant::new(&request.authorization, &request.runner, &token);
            token.jti = grant.token_id();
            let stored = self.add_run(&grant, &request.runner, &token, &request.profile).await;
            token.expires = token.expires.min(Some(stored.map_err(unstored)?));
            let issued = async {
                let authority = self
                    .authority_for(&profile)
                    .await
                    .map_err(|it| Refused(rule::INSPECTION, it))?;
                self.provide_secrets(&profile, &token, &request.secrets)
                    .await
                    .map_err(|it| Refused(rule::SECRET, it))?;
                let issued =
                    self.issue(&grant, attempt.clone().in_run(&token), token.clone()).await?;
                Ok(IssuedToken { authority, ..issued })
            };
            let issued = issued.await;
            if issued.is_err() {
                let _ = tokio::join!(self.forget_secrets(&token), self.remove_run(&token));
            }
            issued
        };
        let issued = issued.await;
        self.answer(attempt, issued).await
    }

    /// `to_apply` is for a run that is over, and whose workspace is to be applied.
    pub async fn resume(
        &self,
        (resumer, request): (Person, String),
        runner: Runner,
        old: RunToken,
        to_apply: bool,
    ) -> Result<Response<IssuedToken>, Status> {
        let (kind, target) =
            if to_apply { (kind::TOKEN, "apply") } else { (kind::RESUME, &*old.run) };
        let attempt =
            self.node.recorder.record(kind, target).in_run(&old).by(&resumer.name, &old.scope);
        let issued = async {
            resumer.may(Role::Operator, &old.scope).map_err(lacks_role)?;
            if old.job().is_some() {
                self.require_rung(redoubt_model::autonomy::Rung::Tune, &old.scope.parent())
                    .map_err(|it| Refused(rule::AUTONOMY, it))?;
            }
            // What a revoked person's run has left can still be applied by another.
            let revocations = match to_apply {
                true => self.revocations(old.people()),
                false => old.revocations.clone(),
            };
            let FreezesSoFar { latest: freezes, thawed_through } =
                self.freeze_check(&old.scope).await?;
            let expires = expiry(token::LIFE);
            let mut token = RunToken { freezes, thawed_through, revocations, expires, ..old };
            let grant = Grant::new(&request, &runner.name(), &token);
            token.jti = grant.token_id();
            self.take_request(&grant).await.map_err(unstored)?;
            match to_apply {
                true => self.end_run(&runner, &token.run).await.map_err(unstored)?,
                false => self.renew_run(&runner, &token).await.map_err(unstored)?,
            }
            self.issue(&grant, attempt.clone(), token).await
        };
        let issued = issued.await;
        self.answer(attempt, issued).await
    }

    /// The same token in all but its expiry, so it gains no authority and outlives no freeze.
    pub async fn prolong(
        &self,
        runner: Runner,
        old: RunToken,
    ) -> Result<Response<IssuedToken>, Status> {
        if self.enforcer.pass(old.clone()).settled(LEASE_PATIENCE).await != Verdict::Go {
            return Err(Status::failed_precondition("this token is revoked, or held"));
        }
        let (token, recorder) =
            (RunToken { expires: expiry(token::LIFE), ..old }, &self.node.recorder);
        self.renew_run(&runner, &token).await?;
        let record = recorder.record(kind::TOKEN, "renew").in_run(&token).allowed("renewal");
        recorder.keep(record.with("token", &*token.jti).with("expires", token.expires));
        let _ = self.prolong_secrets(&token).await;
        self.sign(&token).map(Response::new)
    }
}

fn expiry(life: Duration) -> Option<i64> {
    Some((jiff::Timestamp::now() + life).as_second())
}
