//! What a person asks to change about a name, checked and recorded.

use std::time::Duration;

use redoubt_chassis::{access::Caller, package::Envelope};
use redoubt_model::{
    identity::Role,
    profile::EgressGrant,
    release::{Alias, Change, Opening, Plan, Round, Verdict, check_name},
    text::clip,
};
use redoubt_proto::{AliasState, ChangeRequest, change_request::Kind};
use serde_json::json;
use tonic::{Request, Status};

use super::{aliases::Stored, packages::refusal};
use crate::{admission::Release, database::Answer};

const MAX_PARTICIPANTS: usize = 32;
const LONGEST_ROUND: Duration = Duration::from_secs(30 * 86_400);
const MAX_PATH_BYTES: usize = 4096;

impl Release {
    /// Another release may have become stable since this one was compared. What it permits beyond that one
    /// needs an approval too.
    async fn compare_again(
        &self,
        stored: &Stored,
        version: &str,
        record: redoubt_model::record::Record,
    ) -> Result<(), Status> {
        let (manifest, known) = (
            self.runnable(stored, version).await?.manifest,
            &stored.alias.entry(version).map_err(Status::not_found)?.growth,
        );
        let growth = if stored.alias.stables.is_empty() {
            Vec::new()
        } else {
            self.growth(Some(&stored.alias), &manifest).await?
        };
        if growth.iter().all(|it| known.contains(it)) {
            return Ok(());
        }
        self.change_alias(
            record.with("growth", growth.clone()),
            Change::Grow(version.into(), growth),
        )
        .await
    }

    /// It begins with a shadow, which would fail for want of a host that it cannot be let through to.
    async fn default_plan(&self, stored: &Stored, version: &str) -> Result<Plan, Status> {
        let grants = self.runnable(stored, version).await?.manifest.profile.all_egress();
        let is_opaque = |it: &&EgressGrant| {
            it.effect.is_none()
                && !grants.iter().any(|own| own.inspects() && own.shares_a_port_with(it))
        };
        match grants.iter().find(is_opaque).filter(|_| !stored.alias.stables.is_empty()) {
            None => Ok(Plan::default()),
            Some(it) => Err(Status::failed_precondition(format!(
                "a shadow could not tell a read of {} from a write, and would be refused both. Give that grant `methods` or an `effect`, or give --plan",
                it.host
            ))),
        }
    }

    async fn opening(
        &self,
        by: &str,
        stored: &Stored,
        asked: redoubt_proto::Opening,
    ) -> Result<Opening, Status> {
        let redoubt_proto::Opening { key_digest, working_directory, user_home, caller_state } =
            asked;
        if key_digest.len() != 64
            || working_directory.len() + user_home.len() + caller_state.len() > MAX_PATH_BYTES
        {
            return Err(Status::invalid_argument("give a key's digest, and paths of up to 4 KiB"));
        }
        if self
            .manifest(&stored.alias.stable().map_err(Status::failed_precondition)?.digest)
            .await?
            .profile
            .ingress
            .is_none()
        {
            return Err(Status::failed_precondition(
                "its stable release takes no requests; a profile grants that with `[ingress]` and a `port`",
            ));
        }
        Ok(Opening { by: by.into(), key: key_digest, working_directory, user_home, caller_state })
    }

    fn round(&self, alias: &Alias, names: Vec<String>, length: Duration) -> Result<Round, Status> {
        let (keys, unfit) = (self.node.trust.keys().map_err(refusal)?, |reason: String| {
            Status::failed_precondition(reason)
        });
        self.enforcer
            .orders(|it| {
                redoubt_model::autonomy::require(
                    redoubt_model::autonomy::Rung::Tune,
                    &alias.scope,
                    it,
                )
            })
            .map_err(|it| unfit(it.reason))?;
        if !(1..=MAX_PARTICIPANTS).contains(&names.len()) || length > LONGEST_ROUND {
            return Err(Status::invalid_argument(
                "a round has from 1 to 32 participants, and lasts up to 30 days",
            ));
        }
        let may_join = |name: &&String| {
            check_name(name).is_ok()
                && keys.iter().any(|it| {
                    !it.revoked
                        && it.person.name == **name
                        && it.person.may(Role::Operator, &alias.scope).is_ok()
                })
        };
        if let Some(name) = names.iter().find(|it| !may_join(it)) {
            return Err(unfit(format!(
                "{:?} is no operator of {}; `redoubt people list` shows them",
                clip(name, 64),
                alias.scope
            )));
        }
        Ok(Round {
            parent: alias.stable().map_err(unfit)?.digest.clone(),
            participants: names.into_iter().map(|it| (it, None)).collect(),
            deadline: jiff::Timestamp::now() + length,
            freezes: Default::default(),
        })
    }

    fn check_signature(
        &self,
        caller: &Caller,
        alias: &Alias,
        version: &str,
        envelope: &str,
    ) -> Result<Envelope, Status> {
        let envelope = Envelope::read(envelope).map_err(refusal)?;
        let (verified, entry) = (
            self.verify(&envelope, true).map_err(refusal)?,
            alias.entry(version).map_err(Status::not_found)?,
        );
        if (&verified.released.digest, &verified.signed_by) != (&entry.digest, &caller.person.name)
        {
            return Err(Status::invalid_argument("this is not your signature on that candidate"));
        }
        Ok(envelope)
    }

    /// A person approves evidence that is there, so no approval is given ahead of it.
    fn passed_trial(&self, alias: &Alias) -> Result<String, Status> {
        let has_passed = |trial: &String| {
            self.reports.lock().get(trial).is_some_and(|it| it.verdict == Verdict::Pass)
        };
        let trial = alias.rollout.as_ref().map(|it| it.trial.clone()).filter(has_passed);
        trial.ok_or_else(|| {
            Status::failed_precondition(
                "no step whose gates have passed waits for a person; see `redoubt release status`",
            )
        })
    }

    pub(super) async fn change_name(&self, request: Request<ChangeRequest>) -> Answer<AliasState> {
        let (caller, kind) = (Caller::of(&request)?, request.get_ref().kind());
        let ChangeRequest {
            name,
            version,
            plan,
            reason,
            envelope,
            opening,
            participants,
            deadline_seconds,
            ..
        } = request.into_inner();
        let (stored, reason) = (self.alias(&name).await?, clip(&reason, 1000).into_owned());
        let alias = &stored.alias;
        let role = match kind {
            Kind::Approve | Kind::Advance => Role::Approver,
            Kind::RollBack | Kind::Close => self.require_either(&caller, &alias.scope)?,
            Kind::Open | Kind::Convene | Kind::CancelRound => Role::Operator,
            _ => Role::Owner,
        };
        caller.require(&self.node, role, &alias.scope)?;
        let named = || {
            version
                .clone()
                .filter(|it| check_name(it).is_ok())
                .ok_or_else(|| Status::invalid_argument("name the version, as in NAME@VERSION"))
        };
        let record = |change| {
            self.release_record(&caller.person.name, &name, &alias.scope, change)
                .allowed_as(role)
                .with("reason", &*reason)
        };
        let (record, change) = match kind {
            Kind::Approve => (record("approve"), Change::Approve(named()?)),
            Kind::Promote => {
                let plan = if plan.is_empty() {
                    self.default_plan(&stored, &named()?).await?
                } else {
                    serde_json::from_str(&plan)
                        .map_err(|error| Status::invalid_argument(error.to_string()))?
                };
                self.compare_again(&stored, &named()?, record("compare")).await?;
                (
                    record("promote").with("plan", json!(plan)),
                    Change::Promote { version: named()?, plan, is_unattended: false },
                )
            }
            Kind::Sign => {
                let signed = self.check_signature(&caller, alias, &named()?, &envelope)?;
                let record = redoubt_model::record::Record {
                    signed_by: Some(caller.person.name.clone()),
                    content: Some(signed.text()),
                    ..record("sign")
                };
                // After its record, since it is the stored signature that lets it run.
                self.change_alias(record, Change::Sign(named()?)).await?;
                self.store_envelope(
                    &alias.entry(&named()?).map_err(Status::not_found)?.digest,
                    &signed,
                )
                .await?;
                return self.state_of(&name).await;
            }
            Kind::Open => (
                record("open"),
                Change::Open(Some(
                    self.opening(&caller.person.name, &stored, opening.unwrap_or_default()).await?,
                )),
            ),
            Kind::Close => (record("close"), Change::Open(None)),
            Kind::Convene => (
                record("round").with("participants", participants.clone()),
                Change::Convene(
                    named()?,
                    self.round(alias, participants, Duration::from_secs(deadline_seconds))?,
                ),
            ),
            Kind::CancelRound => (record("cancel_round"), Change::CancelRound(named()?)),
            Kind::MarkSafe => (record("mark_safe"), Change::MarkSafe(named()?)),
            Kind::Resume => (record("resume"), Change::Resume),
            Kind::Advance => (record("advance"), Change::Advance(self.passed_trial(alias)?)),
            Kind::RollBack => (
                record("rollback"),
                Change::RollBack {
                    version: version.clone(),
                    reason: format!("by {}: {reason}", caller.person.name)
                        .trim_end_matches([':', ' '])
                        .into(),
                },
            ),
            Kind::Unspecified => return Err(Status::invalid_argument("name the change")),
        };
        self.change_alias(record, change).await?;
        self.state_of(&name).await
    }
}
