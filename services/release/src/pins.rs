//! A tool's definition is pinned when a profile's scope first meets it. An agent reads definitions as
//! instructions, so one that has changed is withheld until an owner has read it too.

use std::{collections::HashMap, time::Instant};

use futures::FutureExt;
use redoubt_chassis::access::Caller;
use redoubt_model::{digest, identity::Role, policy::rule, record::kind, tool_name};
use redoubt_proto::{
    AcceptRequest, ChangesRequest, CheckPinsRequest, CheckPinsResponse, PinChange, pins_server,
};
use redoubt_store::Pool;
use serde_json::{Value, json};
use tonic::{Request, Response, Status};

use crate::{
    admission::Release,
    database::{Answer, Rows, bounded, one_by_one, quoted, stored_scope, unquoted},
    seals::{Sealed, Seals},
};

/// In place of a definition that was lost or altered, so that whatever is offered differs from it.
const UNKNOWN: &str = "null";

/// The scope, server, tool, both definitions, key, revision and seal.
type Row = (String, String, String, String, String, String, i64, Vec<u8>);

fn change_id(key: &str, offered: &str) -> String {
    format!("change-{}", &digest(format!("{key}{offered}"))[..24])
}

/// With its pin's key and revision. One whose row is not as this service wrote it is not there.
async fn change(
    pool: &Pool,
    seals: &Seals,
    id: String,
) -> Result<Option<(PinChange, String, i64)>, Status> {
    let select = sqlx::query_as(
        "SELECT scope, server, tool, pinned, offered, key, revision, seal FROM release.pins WHERE change = $1",
    );
    let asked = Instant::now();
    let Some((scope, server, tool, pinned, offered, key, revision, seal)): Option<Row> =
        bounded(select.bind(&id).fetch_optional(pool)).await?
    else {
        return Ok(None);
    };
    let is_true = id == change_id(&key, &offered)
        && seals.is_true(&Sealed::pin(&key, &scope, &pinned, revision), &seal, asked);
    Ok(is_true.then(|| {
        (PinChange { id, scope, server, tool: unquoted(&tool), pinned, offered }, key, revision)
    }))
}

fn both(change: &PinChange) -> Value {
    let [pinned, offered] = [&change.pinned, &change.offered]
        .map(|it| serde_json::from_str::<Value>(it).unwrap_or_default());
    json!({ "pinned": pinned, "offered": offered })
}

#[tonic::async_trait]
impl pins_server::Pins for Release {
    type ChangesStream = Rows<PinChange>;

    async fn check(&self, request: Request<CheckPinsRequest>) -> Answer<CheckPinsResponse> {
        let CheckPinsRequest { token, server, identity, tools } = request.into_inner();
        let run = self.run_of(&token)?;
        let scope =
            run.scope.segments().split_last().map_or(String::new(), |(_, own)| own.join("/"));
        let scope = if scope.is_empty() { "/".to_owned() } else { scope };
        let key = |name: &String| digest(json!([scope, server, identity, name]).to_string());
        let (names, definitions): (Vec<_>, Vec<_>) =
            std::collections::BTreeMap::from_iter(tools).into_iter().unzip();
        let (keys, stored_names) = (
            Vec::from_iter(names.iter().map(key)),
            Vec::from_iter(names.iter().map(|it| quoted(it))),
        );
        self.adopt_rows().await?;
        // One that this replica has seen, and that is gone, is not pinned anew.
        let first = Vec::from_iter(keys.iter().zip(&definitions).map(|(key, definition)| {
            let marked = self.seals.marked(&Sealed::pin(key, "", "", 0).row);
            let (pinned, revision) = marked.map_or((&**definition, 0), |it| (UNKNOWN, it + 1));
            (pinned, revision, self.seals.of(&Sealed::pin(key, &scope, pinned, revision)))
        }));
        let (pinned, revisions, seals): (Vec<_>, Vec<_>, Vec<_>) = first.into_iter().collect();
        let insert = sqlx::query(
            "INSERT INTO release.pins (key, tool, pinned, revision, seal, scope, server)
             SELECT *, $6, $7 FROM unnest($1::text[], $2::text[], $3::text[], $4::bigint[], $5::bytea[]) ON CONFLICT DO NOTHING",
        );
        let insert =
            insert.bind(&keys).bind(&stored_names).bind(pinned).bind(revisions).bind(seals);
        bounded(insert.bind(&scope).bind(&server).execute(&self.pool)).await?;
        let select = sqlx::query_as(
            "SELECT key, pinned, change, revision, seal FROM release.pins WHERE key = ANY($1)",
        );
        let asked = Instant::now();
        let rows: Vec<(String, String, Option<String>, i64, Vec<u8>)> =
            bounded(select.bind(&keys).fetch_all(&self.pool)).await?;
        let mut rows =
            HashMap::<_, _>::from_iter(rows.into_iter().map(|it| (it.0, (it.1, it.2, it.3, it.4))));
        let mut withheld = HashMap::new();
        for ((key, tool), offered) in keys.iter().zip(names).zip(definitions) {
            let (mut pinned, mut known, mut revision, seal) = rows.remove(key).unwrap_or_default();
            let mut sealed = Sealed::pin(key, &scope, &pinned, revision);
            if !self.seals.is_true(&sealed, &seal, asked) {
                (pinned, known) = (UNKNOWN.into(), None);
                revision = self.seals.marked(&sealed.row).map_or(0, |it| it + 1);
                sealed = Sealed::pin(key, &scope, UNKNOWN, revision);
            } else if pinned == offered {
                continue;
            }
            let id = change_id(key, &offered);
            if known.as_ref() != Some(&id) {
                let update = sqlx::query(
                    "UPDATE release.pins SET offered = $2, change = $3, pinned = $4, revision = $5, seal = $6,
                        scope = $8, server = $9, tool = $10
                     WHERE key = $1 AND seal = $7",
                );
                let update = update.bind(key).bind(&offered).bind(&id).bind(&pinned).bind(revision);
                let update =
                    update.bind(self.seals.of(&sealed)).bind(&seal).bind(&scope).bind(&server);
                bounded(update.bind(quoted(&tool)).execute(&self.pool)).await?;
                let reason = match &*pinned {
                    UNKNOWN => "its pin was changed in the database, or restored",
                    _ => "its definition has changed",
                };
                let record = self
                    .node
                    .recorder
                    .record(kind::PIN, &tool_name::exposed(&server, &tool))
                    .in_run(&run);
                let record = record
                    .with_content(&both(&PinChange { pinned, offered, ..PinChange::default() }))
                    .abridged();
                self.node.recorder.keep(record.denied(rule::PIN, reason).with("change", &*id));
            }
            withheld.insert(tool, id);
        }
        Ok(Response::new(CheckPinsResponse { withheld }))
    }

    async fn changes(&self, request: Request<ChangesRequest>) -> Answer<Self::ChangesStream> {
        let (person, pool) = (Caller::of(&request)?.person, self.pool.clone());
        let select = sqlx::query_as(
            "SELECT change, scope FROM release.pins WHERE change IS NOT NULL ORDER BY scope, server, tool LIMIT 10000",
        );
        let all: Vec<(String, String)> = bounded(select.fetch_all(&pool)).await?;
        let seen =
            all.into_iter().filter(|(_, scope)| scope.parse().is_ok_and(|it| person.sees(&it)));
        self.adopt_rows().await?;
        let seals = self.seals.clone();
        let fetch = move |id| {
            let (pool, seals) = (pool.clone(), seals.clone());
            async move { Ok(change(&pool, &seals, id).await?.map(|it| it.0)) }.boxed()
        };
        Ok(Response::new(one_by_one(seen.map(|it| it.0).collect(), fetch)))
    }

    async fn accept(&self, request: Request<AcceptRequest>) -> Answer<PinChange> {
        let unknown = || {
            Status::not_found(
                "no change that waits has that id; `redoubt tools changes` shows them",
            )
        };
        let (caller, id) = (Caller::of(&request)?, request.into_inner().id.replace('\0', ""));
        self.adopt_rows().await?;
        let (change, key, revision) =
            change(&self.pool, &self.seals, id).await?.ok_or_else(unknown)?;
        let scope = stored_scope(&change.scope)?;
        caller.require(&self.node, Role::Owner, &scope)?;
        let record =
            self.node.recorder.record(kind::PIN, &tool_name::exposed(&change.server, &change.tool));
        let record = record
            .by(&caller.person.name, &scope)
            .allowed_as(Role::Owner)
            .with("change", &*change.id);
        let update = async {
            let sealed = Sealed::pin(&key, &change.scope, &change.offered, revision + 1);
            let update = sqlx::query(
                "UPDATE release.pins SET pinned = $2, revision = $3, seal = $4, offered = NULL, change = NULL WHERE change = $1",
            );
            let update = update
                .bind(&change.id)
                .bind(&change.offered)
                .bind(sealed.revision)
                .bind(self.seals.of(&sealed));
            let updated = bounded(update.execute(&self.pool)).await?;
            (updated.rows_affected() > 0)
                .then(|| _ = self.seals.mark(&sealed, Instant::now()))
                .ok_or_else(unknown)
        };
        self.on_the_record(record.with_content(&both(&change)), update).await?;
        Ok(Response::new(change))
    }
}
