//! Who may run what, and the token that says so.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use redoubt_chassis::{
    Node, access,
    keys::{ProfileSignature, SigningKey},
    random_hex,
};
use redoubt_enforcer::Enforcer;
use redoubt_model::{
    freeze::{OrderId, Verdict},
    identity::{Person, Role},
    policy::rule,
    profile::Profile,
    record::{Record, kind},
    scope::Scope,
    token::RunToken,
};
use redoubt_proto::{AdmitRequest, IssuedToken, ReissueRequest, release_server};
use serde_json::json;
use sqlx::PgPool;
use tokio::time::timeout;
use tonic::{Request, Response, Status};

const LEASE_PATIENCE: Duration = Duration::from_secs(3);
const STORE_LIMIT: Duration = Duration::from_secs(3);
const OPERATOR_RULE: &str = "role[operator]";

pub struct Release {
    pub node: Arc<Node>,
    pub enforcer: Arc<Enforcer>,
    pub key: SigningKey,
    pub pool: PgPool,
}

/// The rule for the record, and the answer for the caller.
struct Refused(&'static str, Status);

fn lacks_role(reason: impl ToString) -> Refused {
    Refused(rule::ROLE, Status::permission_denied(reason.to_string()))
}

fn unrecorded(cause: impl std::fmt::Display) -> Refused {
    let reason = format!("nothing starts off the record, and {cause}; see `redoubt status`");
    Refused(rule::LEDGER_UNAVAILABLE, Status::unavailable(reason))
}

impl Release {
    fn requester(&self, jwt: &str, rpc: &str) -> Result<Person, Status> {
        access::requester(&self.node.trust, jwt, rpc).map_err(|error| {
            access::refuse(
                &self.node,
                rpc,
                "unknown",
                &Scope::ALL,
                Status::failed_precondition(format!("{error:#}")),
            )
        })
    }

    /// The owner who signed this profile.
    fn signer(&self, signature: &str, digest: &str, scope: &Scope) -> Result<Person, Refused> {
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

    async fn freeze_check(&self, scope: &Scope) -> Result<BTreeSet<OrderId>, Refused> {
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

    async fn store(&self, request: &AdmitRequest, token: &RunToken) -> Result<(), Refused> {
        let insert = sqlx::query(
            "INSERT INTO release.profiles (digest, signed_by, profile, signature) VALUES ($1, $2, $3, $4)
             ON CONFLICT DO NOTHING",
        );
        let insert = insert
            .bind(&token.profile)
            .bind(&token.signed_by)
            .bind(&request.profile)
            .bind(&request.signature);
        match timeout(STORE_LIMIT, insert.execute(&self.pool)).await {
            Ok(Ok(_)) => Ok(()),
            Ok(Err(error)) => {
                Err(unrecorded(format!("Postgres did not store the profile ({error})")))
            }
            Err(_) => Err(unrecorded("Postgres does not answer")),
        }
    }

    /// Records the grant, and then issues the token unless a freeze came meanwhile.
    async fn issue(&self, record: Record, token: RunToken) -> Result<IssuedToken, Refused> {
        let committed = self
            .node
            .recorder
            .commit(record.allowed(OPERATOR_RULE).with("token", &*token.jti))
            .await;
        committed
            .map_err(|error| unrecorded(format!("the ledger is not taking records ({error})")))?;
        self.freeze_check(&token.scope).await?;
        let token = self.key.sign(&self.node.trust.deployment, &token);
        Ok(IssuedToken {
            token: token
                .map_err(|error| Refused(rule::MALFORMED, Status::internal(error.to_string())))?,
        })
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
}

#[tonic::async_trait]
impl release_server::Release for Release {
    async fn admit(&self, request: Request<AdmitRequest>) -> Result<Response<IssuedToken>, Status> {
        let request = request.into_inner();
        let launcher = self.requester(&request.authorization, "Runner/Launch")?;
        let profile = Profile::from_json(&request.profile).map_err(Status::invalid_argument)?;
        let scope = profile.scope.child(&request.run).map_err(Status::invalid_argument)?;
        let digest = redoubt_model::digest(&request.profile);
        let program = request.command.first().map(String::as_str).unwrap_or_default();
        let content = json!({
            "command": request.command,
            "working_directory": request.working_directory,
            "profile": request.profile,
            "signature": request.signature,
        });
        let attempt = self.node.recorder.record(kind::RUN, program).by(&launcher.name, &scope);
        let attempt = Record { run: Some(request.run.clone()), ..attempt }
            .with("profile", &*digest)
            .with_content(&content);
        let issued = async {
            launcher.may(Role::Operator, &profile.scope).map_err(lacks_role)?;
            let token = RunToken {
                jti: random_hex(8),
                run: request.run.clone(),
                signed_by: self.signer(&request.signature, &digest, &profile.scope)?.name,
                freezes: self.freeze_check(&scope).await?,
                launched_by: launcher.name.clone(),
                profile: digest,
                scope,
            };
            self.store(&request, &token).await?;
            self.issue(attempt.clone().in_run(&token), token).await
        };
        let issued = issued.await;
        self.answer(attempt, issued).await
    }

    async fn reissue(
        &self,
        request: Request<ReissueRequest>,
    ) -> Result<Response<IssuedToken>, Status> {
        let request = request.into_inner();
        let resumer = self.requester(&request.authorization, "Runner/Resume")?;
        let old = self
            .node
            .trust
            .run_token(&request.token)
            .map_err(|error| Status::invalid_argument(error.to_string()))?;
        let attempt = self
            .node
            .recorder
            .record(kind::RESUME, &old.run)
            .in_run(&old)
            .by(&resumer.name, &old.scope);
        let issued = async {
            resumer.may(Role::Operator, &old.scope).map_err(lacks_role)?;
            let token = RunToken {
                jti: random_hex(8),
                freezes: self.freeze_check(&old.scope).await?,
                ..old
            };
            self.issue(attempt.clone(), token).await
        };
        let issued = issued.await;
        self.answer(attempt, issued).await
    }
}
