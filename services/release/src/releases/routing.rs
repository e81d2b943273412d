//! Which release a task or a request goes to, and its admission.

use redoubt_chassis::random_hex;
use redoubt_model::{
    autonomy,
    identity::{Person, Role},
    policy::rule,
    profile::Profile,
    record::kind,
    release::{Arm, Rollout},
    token::{Mode, Released},
};
use redoubt_proto::{AdmitRequest, IssuedToken, Route, route::Purpose};
use serde_json::{Value, json};
use tonic::{Response, Status};

use super::{aliases::Stored, packages::Verified};
use crate::{
    admission::Release,
    database::{Answer, bounded},
};

/// What admission takes in place of a signed profile.
pub struct Routed {
    pub signed_by: String,
    pub released: Released,
    pub detail: Vec<(&'static str, Value)>,
}

/// One release for one task.
#[derive(Clone)]
pub struct Choice {
    pub version: String,
    pub mode: Mode,
    /// Its side of the trial, if it counts as evidence.
    arm: Option<Arm>,
    /// For a shadow, the task that it is a copy of.
    pub shadows: Option<String>,
}

impl Choice {
    fn new(version: &str, mode: Mode, arm: Option<Arm>) -> Self {
        Self { version: version.into(), mode, arm, shadows: None }
    }

    /// For a run that answers many requests, each of which is a task of its own.
    pub fn for_any_task(&self) -> Self {
        Self::new(&self.version, self.mode.clone(), None)
    }

    pub fn detail(&self, Stored { name, alias, .. }: &Stored) -> Vec<(&'static str, Value)> {
        let entry = alias.releases.get(&self.version);
        let stage = match self.mode {
            Mode::Service | Mode::Shadow => json!(entry.map(|it| it.stage)),
            Mode::Safe => json!("safe_mode"),
            Mode::Evaluation => json!("evaluation"),
            _ => json!("research"),
        };
        let mut detail = vec![
            ("alias", json!(name)),
            ("version", json!(self.version)),
            ("release", json!(entry.map(|it| &it.digest))),
            ("stage", stage),
        ];
        detail.extend(
            self.arm
                .zip(alias.rollout.as_ref())
                .into_iter()
                .flat_map(|(arm, it)| [("arm", json!(arm)), ("trial", json!(it.trial))]),
        );
        detail.extend(self.shadows.iter().map(|it| ("shadows", json!(it))));
        detail
    }
}

impl Release {
    /// Takes one of the cap's tasks, if one is left and the step is still the same.
    async fn take_canary_task(&self, name: &str, rollout: &Rollout) -> Result<bool, Status> {
        let update = sqlx::query(
            "UPDATE release.aliases SET canary_tasks = canary_tasks + 1 WHERE name = $1 AND canary_tasks < $2 AND trial = $3",
        );
        Ok(bounded(
            update.bind(name).bind(rollout.cap() as i64).bind(&rollout.trial).execute(&self.pool),
        )
        .await?
        .rows_affected()
            > 0)
    }

    /// The release that answers, and the shadow that gets a copy.
    pub async fn choose(
        &self,
        Stored { name, alias, canary_tasks }: &Stored,
        key: Option<&str>,
        may_be_copied: bool,
    ) -> Result<(Choice, Option<Choice>), Status> {
        if let Err(refused) = self.freeze_check(&alias.scope).await {
            let safe = alias.safe.as_ref().filter(|_| refused.0 == rule::FREEZE);
            let unanswered = || {
                Status::failed_precondition(format!(
                    "no release of {name} may answer: {}",
                    refused.1.message()
                ))
            };
            return Ok((Choice::new(safe.ok_or_else(unanswered)?, Mode::Safe, None), None));
        }
        let stable = alias.stables.last().ok_or_else(|| {
            Status::failed_precondition(format!(
                "{name} has no stable release; `redoubt release promote` makes one"
            ))
        })?;
        let stable = |arm| Choice::new(stable, Mode::Service, arm);
        let is_live = |it: &&Rollout| {
            it.freezes == self.freezes_over(&alias.scope)
                && *canary_tasks < it.cap()
                && (may_be_copied || !it.is_shadow())
        };
        let Some(rollout) = alias.rollout.as_ref().filter(is_live) else {
            return Ok((stable(None), None));
        };
        let new = |mode| Choice::new(&rollout.version, mode, Some(Arm::Canary));
        Ok(
            match (
                rollout.arm_of(&key.map_or_else(|| random_hex(8), str::to_owned)),
                rollout.is_shadow(),
            ) {
                (Arm::Stable, is_shadow) => (stable((!is_shadow).then_some(Arm::Stable)), None),
                _ if !self.take_canary_task(name, rollout).await? => (stable(None), None),
                (_, true) => (stable(Some(Arm::Stable)), Some(new(Mode::Shadow))),
                (_, false) => (new(Mode::Service), None),
            },
        )
    }

    pub async fn runnable(&self, stored: &Stored, version: &str) -> Result<Verified, Status> {
        let verified = self
            .verified(
                &stored
                    .alias
                    .entry(version)
                    .map_err(|fault| Status::not_found(format!("{}: {fault}", stored.name)))?
                    .digest,
            )
            .await?;
        verified.map_err(|error| {
            Status::failed_precondition(format!("{}@{version} may not run: {error:#}", stored.name))
        })
    }

    /// In place of the profile that `request` has.
    pub(super) async fn admit_routed(
        &self,
        launcher: &Person,
        request: AdmitRequest,
        profile: &Profile,
        routed: Routed,
    ) -> Result<IssuedToken, Status> {
        let (profile, command) = (
            profile
                .in_mode(&routed.released.mode)
                .to_json()
                .map_err(Status::failed_precondition)?,
            request.command.clone(),
        );
        let request = AdmitRequest {
            profile: profile.clone(),
            signature: String::new(),
            secrets: Default::default(),
            ..request
        };
        Ok(IssuedToken {
            profile,
            command,
            ..self.admit_for(launcher, request, None, Some(routed)).await?.into_inner()
        })
    }

    pub async fn admit_choice(
        &self,
        launcher: &Person,
        request: AdmitRequest,
        (stored, choice): (&Stored, &Choice),
        Verified { manifest, signed_by, released }: Verified,
    ) -> Result<IssuedToken, Status> {
        let routed = Routed {
            signed_by,
            released: Released { mode: choice.mode.clone(), ..released },
            detail: choice.detail(stored),
        };
        self.admit_routed(
            launcher,
            AdmitRequest { command: [manifest.command, request.command].concat(), ..request },
            &manifest.profile,
            routed,
        )
        .await
    }

    /// Research, or with holdout data an evaluation.
    async fn choose_for_research(
        &self,
        launcher: &Person,
        stored: &Stored,
        version: &str,
        holdout: &[String],
    ) -> Result<(Choice, Verified), Status> {
        let (scope, mut verified) = (&stored.alias.scope, self.runnable(stored, version).await?);
        if holdout.is_empty() {
            return Ok((Choice::new(version, Mode::Research, None), verified));
        }
        launcher.may(Role::Auditor, scope).map_err(Status::permission_denied)?;
        let marked = self.enforcer.orders(|orders| autonomy::holdouts(scope, orders));
        if let Some(path) = holdout.iter().find(|it| !marked.contains(it)) {
            return Err(Status::failed_precondition(format!(
                "{path:?} is no holdout of {scope}; `redoubt holdout list` shows them"
            )));
        }
        verified.manifest.profile.filesystem.read.extend_from_slice(holdout);
        Ok((Choice::new(version, Mode::Evaluation, None), verified))
    }

    async fn choose_for_task(
        &self,
        launcher: &Person,
        stored: &Stored,
        route: &Route,
    ) -> Result<((Choice, Verified), Option<Choice>), Status> {
        // First, so that a stranger to the scope cannot use up the cap.
        launcher.may(Role::Operator, &stored.alias.scope).map_err(Status::permission_denied)?;
        if let Some(version) = &route.version {
            return Ok((
                self.choose_for_research(launcher, stored, version, &route.holdout).await?,
                None,
            ));
        }
        let (choice, shadow) =
            self.choose(stored, route.key.as_deref(), route.purpose() == Purpose::Task).await?;
        let verified = self.runnable(stored, &choice.version).await?;
        Ok(((choice, verified), shadow))
    }

    /// Records a refusal that comes before admission.
    pub(super) async fn unless_refused<T>(
        &self,
        launcher: &Person,
        stored: &Stored,
        rule: &str,
        judged: Result<T, Status>,
    ) -> Result<T, Status> {
        if let Err(status) = &judged {
            let attempt = self
                .node
                .recorder
                .record(kind::RUN, &stored.name)
                .by(&launcher.name, &stored.alias.scope);
            self.node.recorder.refuse(attempt, rule, status.message()).await;
        }
        judged
    }

    pub async fn admit_release(
        &self,
        launcher: &Person,
        request: AdmitRequest,
        route: Route,
    ) -> Answer<IssuedToken> {
        let stored = self.alias(&route.alias).await?;
        if matches!(route.purpose(), Purpose::Candidate | Purpose::Contribution) {
            return self.admit_job(launcher, request, &stored, &route).await.map(Response::new);
        }
        // By the run and not by chance, so that a retry comes to the same release.
        let route = Route { key: route.key.or(Some(request.run.clone())), ..route };
        let chosen = self.choose_for_task(launcher, &stored, &route).await;
        let ((choice, verified), shadow) =
            self.unless_refused(launcher, &stored, rule::RELEASE, chosen).await?;
        let mut issued =
            self.admit_choice(launcher, request.clone(), (&stored, &choice), verified).await?;
        if let Some(shadow) = shadow
            && let Ok(verified) = self.runnable(&stored, &shadow.version).await
        {
            let (shadow, run) = (
                Choice { shadows: Some(request.run.clone()), ..shadow },
                format!("run-{}", &redoubt_model::digest(&request.run)[..12]),
            );
            issued.shadow = self
                .admit_choice(
                    launcher,
                    AdmitRequest { run, ..request },
                    (&stored, &shadow),
                    verified,
                )
                .await
                .ok()
                .map(Box::new);
        }
        Ok(Response::new(issued))
    }
}
