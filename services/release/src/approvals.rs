//! An approval's life, as a door sees it. Each change of state is one guarded statement, so two
//! doors, or two replicas of this service, cannot both use one approval.
//!
//! `pending` becomes `approved` or `denied`, and `approved` becomes `used`. Until then it can
//! become `expired`, `cancelled` or `void`.

use std::{sync::Arc, time::Duration};

use redoubt_chassis::{
    approval::{Terms, crossing_digest},
    random_hex,
};
use redoubt_model::{
    freeze::Verdict,
    policy::rule,
    record::{Decision, Record, kind},
    token::RunToken,
};
use redoubt_proto::{Approval, AskRequest};
use serde_json::json;
use sqlx::{AssertSqlSafe, Row as _, postgres::PgRow};
use tonic::Status;

use crate::{
    admission::Release,
    database::{bounded, quoted, unquoted},
    seals::{Once, Sealed},
};

const MAX_OPEN_FOR_A_RUN: i64 = 32;
const MAX_ARGS_BYTES: usize = 8 << 20;
/// The most that a profile can give one. The door checks the profile's own.
const MAX_LIFE_SECONDS: u64 = 7 * 86_400;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// What the agent left for a person outlasts its run.
const HAND_OVER: &str = "redoubt__hand_over";

/// All but the arguments, which may be large.
pub const COLUMNS: &str = "id, claims, kind, target, reason, other_approver, state, decided_by, note, claim, repeats,
    digest, seal, signature, signed,
    extract(epoch FROM created)::bigint AS created_at, ceil(extract(epoch FROM expires))::bigint AS expires_at,
    expires <= now() AS is_late";

pub fn moment(seconds: i64) -> String {
    jiff::Timestamp::from_second(seconds).unwrap_or_default().to_string()
}

pub struct Stored {
    pub approval: Approval,
    pub run: RunToken,
    claim: Option<String>,
    is_late: bool,
    /// Why it is void, if that is for no freeze.
    fault: Option<String>,
}

impl Stored {
    pub fn is_open(&self) -> bool {
        matches!(&*self.approval.state, "pending" | "approved")
    }
}

impl Release {
    /// With the state that it has by now, whether or not that has been stored yet.
    pub fn read_approval(&self, row: &PgRow) -> Result<Stored, Status> {
        let read = || -> anyhow::Result<Stored> {
            let run: RunToken = serde_json::from_str(row.try_get("claims")?)?;
            let approval = Approval {
                id: row.try_get("id")?,
                run: run.run.clone(),
                scope: run.scope.to_string(),
                kind: row.try_get("kind")?,
                target: unquoted(row.try_get("target")?),
                args: row.try_get("args").unwrap_or_default(),
                state: row.try_get("state")?,
                decided_by: row.try_get("decided_by")?,
                note: row.try_get("note")?,
                reason: row.try_get("reason")?,
                launched_by: run.launched_by.clone(),
                created: moment(row.try_get("created_at")?),
                expires: moment(row.try_get("expires_at")?),
                other_approver: row.try_get("other_approver")?,
                repeats: row.try_get("repeats")?,
                digest: row.try_get("digest")?,
                signature: row.try_get("signature")?,
                signed: row.try_get::<Vec<u8>, _>("signed")?.into(),
            };
            let sealed = Sealed::approval(&approval.id, row.try_get("claims")?, &approval.digest);
            let (digest, other_approver) = (&*approval.digest, approval.other_approver);
            let terms = Terms { run: &run, digest, other_approver, life_seconds: MAX_LIFE_SECONDS };
            let fault = match &*approval.state {
                "pending" | "approved" if !self.seals.fits(&sealed, row.try_get("seal")?) => {
                    Some("it was changed in the database".into())
                }
                "approved" => {
                    terms.approver(&self.node.trust, &approval).err().map(|it| it.to_string())
                }
                _ => None,
            };
            Ok(Stored {
                fault,
                approval,
                run,
                claim: row.try_get("claim")?,
                is_late: row.try_get("is_late")?,
            })
        };
        let mut stored = read()
            .map_err(|error| Status::data_loss(format!("an approval is damaged: {error}")))?;
        // A freeze also cuts the waiting call, whose cancellation may be heard of first.
        let is_frozen =
            matches!(self.enforcer.pass(stored.run.clone()).verdict(), Verdict::Frozen(_));
        if stored.fault.is_some()
            || is_frozen && (stored.is_open() || stored.approval.state == "cancelled")
        {
            stored.approval.state = "void".into();
        } else if stored.is_late && stored.is_open() {
            stored.approval.state = "expired".into();
        }
        Ok(stored)
    }

    /// `condition` is SQL of this crate's own, over `values`.
    pub async fn approvals_where(
        &self,
        condition: &'static str,
        values: &[&str],
    ) -> Result<Vec<Stored>, Status> {
        self.adopt_rows().await?;
        let select = sqlx::query(AssertSqlSafe(format!(
            "SELECT {COLUMNS} FROM release.approvals WHERE {condition}"
        )));
        let select = values.iter().fold(select, |select, value| select.bind(*value));
        bounded(select.fetch_all(&self.pool))
            .await?
            .iter()
            .map(|row| self.read_approval(row))
            .collect()
    }

    pub fn approval_record(&self, it: &Stored) -> Record {
        let record = self.node.recorder.record(kind::APPROVAL, &it.approval.target);
        record.in_run(&it.run).with("approval", &*it.approval.id)
    }

    /// Ends one that is still stored as open, and records that.
    pub async fn close_approval(&self, it: &Stored, state: &str) -> Result<(), Status> {
        let update = sqlx::query(
            "UPDATE release.approvals SET state = $2 WHERE id = $1 AND state IN ('pending', 'approved')",
        );
        if bounded(update.bind(&it.approval.id).bind(state).execute(&self.pool))
            .await?
            .rows_affected()
            > 0
        {
            let rule = match state {
                "expired" => rule::APPROVAL_EXPIRED,
                "void" if it.fault.is_none() => rule::FREEZE,
                _ => rule::APPROVAL,
            };
            self.node.recorder.keep(
                self.approval_record(it)
                    .denied(
                        rule,
                        &it.fault.as_ref().map_or(format!("it is {state}"), |fault| {
                            format!("it is {state}: {fault}")
                        }),
                    )
                    .with("state", state),
            );
        }
        Ok(())
    }

    async fn claim(&self, sql: &'static str, id: &str, claim: &str) -> Result<bool, Status> {
        Ok(bounded(sqlx::query(sql).bind(id).bind(claim).execute(&self.pool))
            .await?
            .rows_affected()
            > 0)
    }

    pub async fn ask_for(&self, request: &AskRequest) -> Result<Approval, Status> {
        let run = self.run_of(&request.token)?;
        if matches!(self.enforcer.pass(run.clone()).verdict(), Verdict::Frozen(_)) {
            return Err(Status::failed_precondition("the run is frozen"));
        }
        let digest = match &request.again {
            Some(id) => {
                let select =
                    sqlx::query_scalar("SELECT digest FROM release.approvals WHERE id = $1");
                bounded(select.bind(id).fetch_optional(&self.pool)).await?.unwrap_or_default()
            }
            None => crossing_digest(&request.kind, &request.target, &request.args),
        };
        // A turn is lost only to another call for the same crossing.
        for _ in 0..8 {
            let order = "token = $1 AND digest = $2 ORDER BY claim IS NOT DISTINCT FROM $3 DESC, created DESC LIMIT 1";
            let mut repeats = None;
            if let Some(last) =
                self.approvals_where(order, &[&run.jti, &digest, &request.claim]).await?.pop()
            {
                let id = &last.approval.id;
                match &*last.approval.state {
                    "used"
                        if last.claim.as_ref() == Some(&request.claim)
                            && !self.seals.spend(Once::Approval(id), &request.claim) =>
                    {
                        let sql = "UPDATE release.approvals SET state = 'void', claim = NULL WHERE id = $1 AND claim = $2";
                        self.claim(sql, id, &request.claim).await?;
                        let reason =
                            "it had been used or denied, and was approved again in the database";
                        let record = self.approval_record(&last).denied(rule::APPROVAL, reason);
                        self.node.recorder.keep(record.with("state", "void"));
                    }
                    "void" => self.close_approval(&last, "void").await?,
                    _ if last.claim.as_ref() == Some(&request.claim) => return Ok(last.approval),
                    "pending" => return Ok(last.approval),
                    "denied" if !last.is_late => return Ok(last.approval),
                    "approved" => {
                        let sql = "UPDATE release.approvals SET state = 'used', claim = $2 WHERE id = $1 AND state = 'approved' AND expires > now()";
                        self.claim(sql, id, &request.claim).await?;
                        continue;
                    }
                    "expired" if last.claim.is_none() => {
                        self.close_approval(&last, "expired").await?;
                        let sql = "UPDATE release.approvals SET claim = $2 WHERE id = $1 AND claim IS NULL";
                        self.claim(sql, id, &request.claim).await?;
                        continue;
                    }
                    "used" => repeats = Some(id.clone()),
                    _ => {}
                }
            }
            if request.again.is_some() {
                return Err(Status::not_found("that approval is closed; send the arguments"));
            }
            self.open_approval(request, &run, &digest, repeats).await?;
        }
        Err(Status::aborted("too many of the same call are being made at once"))
    }

    async fn open_approval(
        &self,
        request: &AskRequest,
        run: &RunToken,
        digest: &str,
        repeats: Option<String>,
    ) -> Result<(), Status> {
        let count = sqlx::query_scalar(
            "SELECT count(*) FROM release.approvals WHERE run = $1
             AND (state = 'pending' OR state = 'cancelled' AND created > now() - interval '1 minute')",
        );
        let open: i64 = bounded(count.bind(&run.run).fetch_one(&self.pool)).await?;
        if open >= MAX_OPEN_FOR_A_RUN || request.args.len() > MAX_ARGS_BYTES {
            return Err(Status::resource_exhausted(format!(
                "a run has at most {MAX_OPEN_FOR_A_RUN} pending or just cancelled, each of at most {} MiB",
                MAX_ARGS_BYTES >> 20
            )));
        }
        let (id, mut change) =
            (format!("approval-{}", random_hex(6)), bounded(self.pool.begin()).await?);
        let insert = sqlx::query(AssertSqlSafe(format!(
            "INSERT INTO release.approvals (id, token, digest, claims, run, kind, target, args, reason, other_approver, repeats, expires, seal)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, now() + $12 * interval '1 second', $13)
             ON CONFLICT DO NOTHING RETURNING {COLUMNS}"
        )));
        let insert = (insert
            .bind(&id)
            .bind(&run.jti)
            .bind(digest)
            .bind(json!(run).to_string())
            .bind(&run.run))
        .bind(&request.kind)
        .bind(quoted(&request.target))
        .bind(&request.args)
        .bind(request.reason.replace('\0', ""))
        .bind(request.other_approver)
        .bind(repeats)
        .bind(request.life_seconds as f64)
        .bind(self.seals.of(&Sealed::approval(&id, &json!(run).to_string(), digest)));
        let Some(row) = bounded(insert.fetch_optional(&mut *change)).await? else { return Ok(()) };
        self.queue_notices(&mut change, &self.read_approval(&row)?).await?;
        bounded(change.commit()).await?;
        let record = Record {
            decision: Some(Decision::Pending),
            rule: Some(rule::APPROVAL_PENDING.into()),
            detail: serde_json::from_str(&request.detail).unwrap_or_default(),
            content: Some(request.args.clone()),
            ..self.node.recorder.record(&request.kind, &request.target)
        };
        self.keep_and_settle(
            record.in_run(run).with("approval", id).with("reason", &*request.reason),
        )
        .await;
        Ok(())
    }

    /// What a run that is over had asked for can no longer be used.
    pub async fn withdraw_approvals(&self, run: &RunToken) -> Result<(), Status> {
        let open = self
            .approvals_where("token = $1 AND state IN ('pending', 'approved')", &[&run.jti])
            .await?;
        for it in open
            .iter()
            .filter(|it| it.approval.target != HAND_OVER && it.approval.kind != kind::WORKSPACE)
        {
            self.close_approval(it, if it.is_open() { "cancelled" } else { &it.approval.state })
                .await?;
        }
        Ok(())
    }

    async fn sweep(&self, is_thorough: bool) -> Result<(), Status> {
        let open = self
            .approvals_where("state IN ('pending', 'approved') ORDER BY expires LIMIT 10000", &[])
            .await?;
        for it in open.iter().filter(|it| !it.is_open()) {
            self.close_approval(it, &it.approval.state).await?;
        }
        // The ledger has the lasting account, in a form that can be erased.
        let old = "DELETE FROM release.approvals WHERE expires < now() - interval '7 days';
            DELETE FROM release.secrets WHERE expires < now();
            DELETE FROM release.notices WHERE due < now() - interval '7 days'";
        if is_thorough {
            bounded(sqlx::raw_sql(old).execute(&self.pool)).await?;
            bounded(sqlx::raw_sql(crate::runs::SWEEP).execute(&self.pool)).await?;
            self.seals.forget_old();
        }
        Ok(())
    }

    /// Records the approvals that have lapsed. No decision waits for this.
    pub async fn sweep_for_ever(self: Arc<Self>) {
        let mut swept = None;
        for turn in 0_u64.. {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            let _ = self.sweep(turn % 600 == 0).await;
            let orders = Some(self.enforcer.orders(|orders| orders.version()));
            if swept != orders && self.forget_dead_profiles().await.is_ok() {
                swept = orders;
            }
        }
    }
}
