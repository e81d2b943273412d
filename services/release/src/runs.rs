//! The table of runs: whose each is, and whether it lives. A token is never made from what it holds,
//! and a run lives only while its row has a seal, so a write to it gives nobody a token.

use redoubt_chassis::{access::calling_subject, random_hex};
use redoubt_model::{
    digest,
    freeze::{Action, Order, Verdict},
    token::RunToken,
};
use serde_json::json;
use tonic::{Request, Status};

use crate::{
    admission::Release,
    database::bounded,
    seals::{Once, Sealed},
};

const MAX_LISTED: i64 = 100_000;
/// Gives the request `$1` the effect `$2`, unless it has another.
const TAKE: &str = "request AS (
    INSERT INTO release.requests (id, effect) VALUES ($1, $2)
    ON CONFLICT (id) DO UPDATE SET effect = $2 WHERE requests.effect = $2 RETURNING id
)";
/// A paused run can be resumed long after its token has expired.
pub const SWEEP: &str = "DELETE FROM release.requests WHERE taken < now() - interval '1 hour';
    UPDATE release.runs SET profile = NULL WHERE profile IS NOT NULL AND expires < now();
    DELETE FROM release.runs WHERE ended < now() - interval '7 days'
        OR expires < now() - CASE WHEN runner IS NULL THEN interval '7 days' ELSE interval '91 days' END";

/// The runner that is calling.
pub struct Runner {
    pub id: String,
    /// Its certificate is its own. The others share one, and say for themselves which they are.
    pub has_joined: bool,
}

impl Runner {
    pub fn of<T>(request: &Request<T>, stated: &str) -> Result<Self, Status> {
        let certified = calling_subject(request)?.enforcer();
        let stated = redoubt_model::text::clip(stated, 128).replace('\0', "");
        Ok(Self { has_joined: certified.is_some(), id: certified.unwrap_or(stated) })
    }

    /// As the table has it, where no runner can take the name of one that joined.
    pub fn name(&self) -> String {
        format!("{} {}", if self.has_joined { "joined" } else { "own" }, self.id)
    }
}

/// One request and the token that it yields. A retry comes to the same ids, and so is recorded once.
pub struct Grant {
    request: String,
    effect: String,
}

impl Grant {
    /// `request` is empty unless a runner has passed it on.
    pub fn new(request: &str, runner: &str, token: &RunToken) -> Self {
        let request = if request.is_empty() { &random_hex(16) } else { request };
        // A task and its shadow come of one request.
        let request = digest(json!([request, token.is_shadow()]).to_string());
        let terms = RunToken { expires: None, traceparent: None, ..token.clone() };
        Self { effect: digest(json!([request, runner, terms]).to_string()), request }
    }

    pub fn token_id(&self) -> String {
        self.effect[..16].into()
    }

    pub fn record_id(&self) -> String {
        format!("grant-{}", &self.effect[16..])
    }
}

fn taken() -> Status {
    Status::permission_denied("this request has been taken already, or the run's id is in use")
}

fn not_its_own() -> Status {
    Status::permission_denied("this run has ended, or is another runner's")
}

impl Release {
    /// Only a token's profile is kept, since a sandbox's runner has its own. Gives when the token expires, which a retry keeps.
    pub async fn add_run(
        &self,
        grant: &Grant,
        runner: &str,
        token: &RunToken,
        profile: &str,
    ) -> Result<i64, Status> {
        let insert = sqlx::query_as(sqlx::AssertSqlSafe(format!(
            "WITH {TAKE} INSERT INTO release.runs (id, runner, token, claims, expires, profile, seal)
             SELECT $3, $4, $5, $6, to_timestamp($7), $8, $9 FROM request
             ON CONFLICT (id) DO UPDATE SET token = $5 WHERE runs.token = $5 AND runs.ended IS NULL
             RETURNING extract(epoch FROM expires)::bigint, seal"
        )));
        let insert = (insert.bind(&grant.request).bind(&grant.effect).bind(&token.run))
            .bind(token.unsandboxed.is_none().then_some(runner))
            .bind(&token.jti)
            .bind(json!(token).to_string())
            .bind(token.expires.map(|it| it as f64))
            .bind(token.unsandboxed.as_ref().map(|_| profile))
            .bind(self.seals.of(&Sealed::run(&token.run, runner)));
        let row: Option<(i64, Vec<u8>)> = bounded(insert.fetch_optional(&self.pool)).await?;
        let (expires, _) =
            row.filter(|it| self.lives(&token.run, runner, &it.1)).ok_or_else(taken)?;
        self.mark_taken(grant).map(|()| expires)
    }

    fn lives(&self, run: &str, runner: &str, seal: &[u8]) -> bool {
        self.seals.fits(&Sealed::run(run, runner), seal) && !self.seals.is_spent(Once::Run(run))
    }

    fn mark_taken(&self, grant: &Grant) -> Result<(), Status> {
        self.seals
            .spend(Once::Request(&grant.request), &grant.effect)
            .then_some(())
            .ok_or_else(taken)
    }

    /// For a run that lives in a sandbox. It is empty until a router's runner first asks.
    async fn runner_of(&self, run: &str) -> Result<Option<String>, Status> {
        let select = sqlx::query_as(
            "SELECT runner, seal FROM release.runs WHERE id = $1 AND runner IS NOT NULL",
        );
        let row: Option<(String, Vec<u8>)> =
            bounded(select.bind(run).fetch_optional(&self.pool)).await?;
        Ok(row.filter(|(runner, seal)| self.lives(run, runner, seal)).map(|it| it.0))
    }

    /// For one whose admission has failed.
    pub async fn remove_run(&self, token: &RunToken) -> Result<(), Status> {
        let delete = sqlx::query("DELETE FROM release.runs WHERE id = $1 AND token = $2");
        bounded(delete.bind(&token.run).bind(&token.jti).execute(&self.pool)).await.map(drop)
    }

    /// Gives a run that lives a later token, for its own runner alone.
    pub async fn renew_run(&self, runner: &Runner, token: &RunToken) -> Result<(), Status> {
        let (name, known) = (runner.name(), self.runner_of(&token.run).await?);
        let known = known.filter(|it| it.is_empty() || *it == name).ok_or_else(not_its_own)?;
        let update = sqlx::query(
            "UPDATE release.runs SET runner = $2, token = $3, claims = $4, expires = to_timestamp($5), seal = $6
             WHERE id = $1 AND runner IN ($2, $7) AND ended IS NULL",
        );
        let update = (update.bind(&token.run).bind(&name).bind(&token.jti))
            .bind(json!(token).to_string())
            .bind(token.expires.map(|it| it as f64))
            .bind(self.seals.of(&Sealed::run(&token.run, &name)))
            .bind(known);
        let renewed = bounded(update.execute(&self.pool)).await?.rows_affected();
        (renewed > 0).then_some(()).ok_or_else(not_its_own)
    }

    pub async fn take_request(&self, grant: &Grant) -> Result<(), Status> {
        let insert =
            sqlx::query(sqlx::AssertSqlSafe(format!("WITH {TAKE} SELECT id FROM request")));
        let insert = insert.bind(&grant.request).bind(&grant.effect);
        bounded(insert.fetch_optional(&self.pool)).await?.ok_or_else(taken)?;
        self.mark_taken(grant)
    }

    /// Fails for another runner's. A run that is too old to be in the table has ended.
    pub async fn end_run(&self, runner: &Runner, run: &str) -> Result<(), Status> {
        let update = sqlx::query_scalar(
            "WITH own AS (
                UPDATE release.runs SET ended = coalesce(ended, now()), seal = ''
                WHERE id = $1 AND runner IN ('', $2) RETURNING id
             )
             SELECT EXISTS (SELECT FROM own) OR NOT EXISTS (SELECT FROM release.runs WHERE id = $1)",
        );
        let is_over: bool =
            bounded(update.bind(run).bind(runner.name()).fetch_one(&self.pool)).await?;
        is_over.then(|| _ = self.seals.spend(Once::Run(run), "")).ok_or_else(not_its_own)
    }

    pub async fn has_ended(&self, token: &RunToken) -> Result<bool, Status> {
        Ok(token.unsandboxed.is_none() && self.runner_of(&token.run).await?.is_none())
    }

    /// A token that was revoked or frozen is so for good, and only the ledger has its profile from then on.
    pub async fn forget_dead_profiles(&self) -> Result<(), Status> {
        let select = sqlx::query_scalar(
            "SELECT claims FROM release.runs WHERE profile IS NOT NULL LIMIT $1",
        );
        let claims: Vec<String> = bounded(select.bind(MAX_LISTED).fetch_all(&self.pool)).await?;
        let tokens = claims.iter().filter_map(|it| serde_json::from_str::<RunToken>(it).ok());
        let dead = tokens
            .filter(|it| matches!(self.enforcer.pass(it.clone()).verdict(), Verdict::Frozen(_)));
        let update = sqlx::query("UPDATE release.runs SET profile = NULL WHERE id = ANY($1)");
        bounded(update.bind(Vec::from_iter(dead.map(|it| it.run))).execute(&self.pool))
            .await
            .map(drop)
    }

    /// That of an agent outside a sandbox, while its token lives.
    pub async fn live_profile(&self, token: &RunToken) -> Result<String, Status> {
        let select = sqlx::query_scalar(
            "SELECT profile FROM release.runs WHERE id = $1 AND profile IS NOT NULL",
        );
        let found: Option<String> =
            bounded(select.bind(&token.run).fetch_optional(&self.pool)).await?;
        let found = found.filter(|profile| digest(profile) == token.profile);
        found.ok_or_else(|| {
            Status::not_found("this token's run has ended, or its profile is not stored")
        })
    }

    /// The tokens, of agents outside sandboxes, that the revocation of a person has ended. No door
    /// knows of one that has yet to be shown to it.
    pub async fn tokens_ended_by(&self, order: &Order) -> Result<Vec<String>, Status> {
        if !matches!(order.terms.action, Action::Revoke { .. }) {
            return Ok(Vec::new());
        }
        let select = sqlx::query_scalar(
            "SELECT claims FROM release.runs WHERE runner IS NULL AND expires > now()
             AND ARRAY[claims::jsonb ->> 'launched_by', claims::jsonb ->> 'signed_by'] && $1 LIMIT $2",
        );
        let select = select.bind(&order.revoked_people).bind(MAX_LISTED);
        let claims: Vec<String> = bounded(select.fetch_all(&self.pool)).await?;
        let tokens = claims.iter().filter_map(|it| serde_json::from_str::<RunToken>(it).ok());
        let was_live_until_now = |token: &RunToken| self.enforcer.has_ended(order, token);
        Ok(tokens.filter(was_live_until_now).map(|token| token.run).collect())
    }
}
