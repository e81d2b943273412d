//! The candidate factory: jobs that make releases, and what becomes of those.

use jiff::Timestamp;
use redoubt_chassis::package::{Envelope, transfer};
use redoubt_model::{
    autonomy::{self, Rung},
    freeze::Verdict,
    identity::{Person, Role},
    policy::rule,
    profile::Profile,
    record::Record,
    release::{Change, Lineage, Manifest, check_name},
    scope::Scope,
    token::{Job, Mode, Released, RunToken},
};
use redoubt_proto::{
    AdmitRequest, IssuedToken, PackagePiece, Product, Route, package_piece::Kind, route::Purpose,
};
use serde_json::json;
use tonic::{Status, Streaming};

use super::{Routed, aliases::Stored, packages::refusal};
use crate::admission::Release;

fn unfit(reason: impl Into<String>) -> Status {
    Status::failed_precondition(reason)
}

impl Release {
    pub fn require_rung(&self, needed: Rung, scope: &Scope) -> Result<(), Status> {
        self.enforcer
            .orders(|orders| autonomy::require(needed, scope, orders))
            .map_err(|denial| unfit(denial.reason))
    }

    /// The digest of the release that a job begins with.
    fn plan_job(
        &self,
        launcher: &Person,
        Stored { name, alias, .. }: &Stored,
        route: &Route,
    ) -> Result<(String, Job), Status> {
        let (version, is_contribution) =
            (route.version.clone().unwrap_or_default(), route.purpose() == Purpose::Contribution);
        check_name(&version).map_err(Status::invalid_argument)?;
        if alias.releases.contains_key(&version) {
            return Err(unfit(format!(
                "{name}@{version} exists; give the candidate another version"
            )));
        }
        let (parent, inputs) = match alias.rounds.get(&version) {
            Some(round) => {
                round
                    .halt(&self.freezes_over(&alias.scope), Timestamp::now())
                    .map_or(Ok(()), |it| Err(unfit(it)))?;
                let inputs = if is_contribution {
                    round.expects(&launcher.name).map(|()| Default::default())
                } else {
                    round.parts()
                };
                (round.parent.clone(), inputs.map_err(unfit)?)
            }
            None if is_contribution => {
                return Err(unfit(format!(
                    "there is no round for {name}@{version}; `redoubt candidate round` opens one"
                )));
            }
            None => (alias.stable().map_err(unfit)?.digest.clone(), Default::default()),
        };
        Ok((parent, Job { version, is_contribution, inputs }))
    }

    pub(super) async fn admit_job(
        &self,
        launcher: &Person,
        request: AdmitRequest,
        stored: &Stored,
        route: &Route,
    ) -> Result<IssuedToken, Status> {
        let (scope, profile) = (
            &stored.alias.scope,
            Profile::from_json(&request.profile).map_err(Status::invalid_argument)?,
        );
        let planned = async {
            launcher.may(Role::Operator, scope).map_err(Status::permission_denied)?;
            if profile.scope != *scope || request.command.is_empty() {
                return Err(unfit(format!(
                    "a job for {} has a command, and runs in its scope, {scope}",
                    stored.name
                )));
            }
            let signed_by = self
                .signer(&request.signature, &redoubt_model::digest(&request.profile), scope)
                .map_err(|it| it.1)?
                .name;
            self.require_writable(scope).await?;
            let (parent, job) = self.plan_job(launcher, stored, route)?;
            let released = self
                .verified(&parent)
                .await?
                .map_err(|error| {
                    unfit(format!("the release that it would begin with may not run: {error:#}"))
                })?
                .released;
            let detail = vec![
                ("alias", json!(stored.name)),
                ("makes", json!(job.version)),
                ("parent", json!(parent)),
                ("stage", json!("research")),
            ];
            Ok(Routed {
                signed_by,
                released: Released { mode: Mode::Job(job), ..released },
                detail,
            })
        };
        let routed = self.unless_refused(launcher, stored, rule::RELEASE, planned.await).await?;
        self.unless_refused(launcher, stored, rule::AUTONOMY, self.require_rung(Rung::Tune, scope))
            .await?;
        self.admit_routed(launcher, request, &profile, routed).await
    }

    /// A job's work as a manifest, if the scope may make that. The error has its rule.
    async fn judge_product(
        &self,
        token: &RunToken,
        job: &Job,
        parent: (&str, &Manifest),
        manifest: &str,
    ) -> Result<Manifest, (&'static str, Status)> {
        let (refused, scope) = (|status| (rule::RELEASE, status), &parent.1.profile.scope);
        let manifest =
            Manifest::read(manifest.as_bytes()).map_err(|fault| refused(unfit(fault)))?;
        if (&manifest.name, &manifest.profile.scope) != (&parent.1.name, scope) {
            return Err(refused(unfit("a candidate keeps its release's name and scope")));
        }
        self.require_writable(scope).await.map_err(refused)?;
        if matches!(self.enforcer.pass(token.clone()).verdict(), Verdict::Frozen(_)) {
            return Err(refused(unfit("the job's token is revoked")));
        }
        let (needed, changed) = manifest.rung_from(parent.1);
        let why = changed
            .map(|it| format!("it changed {it:?}, which is no declared model; "))
            .unwrap_or_default();
        self.require_rung(needed, scope)
            .map_err(|status| (rule::AUTONOMY, unfit(why + status.message())))?;
        let lineage = Lineage {
            parent: parent.0.into(),
            run: token.run.clone(),
            launched_by: token.launched_by.clone(),
            participants: job.inputs.clone(),
            delegation: None,
        };
        Ok(Manifest { version: job.version.clone(), lineage: Some(lineage), ..manifest })
    }

    /// Gives the news for whoever launched the job.
    pub(super) async fn take_product(
        &self,
        mut pieces: Streaming<PackagePiece>,
    ) -> Result<String, Status> {
        let Some(Kind::Product(Product { token, manifest })) =
            transfer::next(&mut pieces).await.map_err(refusal)?
        else {
            return Err(Status::invalid_argument("the stream must start with `product`"));
        };
        let token = self.run_of(&token)?;
        let (job, released) = token
            .job()
            .zip(token.release.as_ref())
            .ok_or_else(|| Status::invalid_argument("this run is no job"))?;
        let parent = self.manifest(&released.digest).await?;
        let change = if job.is_contribution { "contribute" } else { "candidate" };
        let record = Record {
            run: Some(token.run.clone()),
            ..self.release_record(&token.launched_by, &parent.name, &parent.profile.scope, change)
        };
        let manifest =
            match self.judge_product(&token, job, (&released.digest, &parent), &manifest).await {
                Ok(manifest) => manifest,
                Err((rule, status)) => {
                    self.node.recorder.refuse(record, rule, status.message()).await;
                    return Err(status);
                }
            };
        self.store_files(&manifest, &mut pieces).await?;
        if !job.is_contribution {
            return self.enter_candidate(record.allowed("autonomy"), manifest).await;
        }
        let envelope = Envelope::of(&manifest).map_err(refusal)?;
        let digest = envelope.manifest().map_err(refusal)?.1;
        self.store_envelope(&digest, &envelope).await?;
        self.change_alias(
            record.allowed("round").with("part", &*digest),
            Change::Contribute {
                version: job.version.clone(),
                parent: released.digest.clone(),
                part: digest,
            },
        )
        .await?;
        Ok(format!("your part of {}@{} is in", manifest.name, job.version))
    }

    /// Under a delegation it is signed, and its rollout begun, unless its permissions grew.
    async fn enter_candidate(&self, record: Record, manifest: Manifest) -> Result<String, Status> {
        let (Stored { name, alias, .. }, version) =
            (self.alias(&manifest.name).await?, manifest.version.clone());
        let growth = self.growth(Some(&alias), &manifest).await?;
        let delegation =
            self.enforcer.orders(|orders| autonomy::delegation(&alias.scope, orders)).filter(
                |_| growth.is_empty() && alias.is_made_of_the_stable(manifest.lineage.as_ref()),
            );
        let signed = delegation.and_then(|(order, plan)| {
            let lineage = manifest
                .lineage
                .clone()
                .map(|it| Lineage { delegation: Some(order.id.clone()), ..it });
            let envelope = Envelope::of(&Manifest { lineage, ..manifest.clone() })
                .and_then(|it| it.signed(&self.key))
                .ok()?;
            Some((self.verify(&envelope, true).ok()?.signed_by, envelope, order.id, plan))
        });
        let Some((owner, envelope, order, plan)) = signed else {
            let grown = if growth.is_empty() {
                String::new()
            } else {
                format!(" Its permissions grew: {}.", growth.join("; "))
            };
            self.enter(record, &Envelope::of(&manifest).map_err(refusal)?, None, growth).await?;
            return Ok(format!(
                "{name}@{version} is a candidate.{grown} It goes no further until an owner gives: redoubt candidate sign {name}@{version}"
            ));
        };
        self.enter(record, &envelope, Some(owner.clone()), growth).await?;
        let record = self
            .release_record("release", &name, &alias.scope, "promote")
            .allowed(&format!("delegation[{order}]"))
            .with("plan", json!(plan));
        let promoted = self
            .change_alias(
                Record { signed_by: Some(owner.clone()), ..record },
                Change::Promote { version: version.clone(), plan, is_unattended: true },
            )
            .await;
        let fate = promoted.map_or_else(
            |status| format!("stays in research: {}", status.message()),
            |()| "is being rolled out".into(),
        );
        Ok(format!("{name}@{version} is signed under {owner}'s delegation, and {fate}"))
    }
}
