//! A tool's definition is pinned when a profile's scope first meets it. An agent reads definitions as
//! instructions, so one that has changed is withheld until an owner has read it too.

use std::collections::HashMap;

use futures::FutureExt;
use redoubt_chassis::access::Caller;
use redoubt_model::{digest, identity::Role, policy::rule, record::kind, tool_name};
use redoubt_proto::{
    AcceptRequest, ChangesRequest, CheckPinsRequest, CheckPinsResponse, PinChange, pins_server,
};
use serde_json::{Value, json};
use sqlx::PgPool;
use tonic::{Request, Response, Status};

use crate::{
    admission::Release,
    database::{Answer, Rows, bounded, one_by_one, quoted, stored_scope, unquoted},
};

async fn change(pool: &PgPool, id: String) -> Result<Option<PinChange>, Status> {
    let select = sqlx::query_as(
        "SELECT scope, server, tool, pinned, offered FROM release.pins WHERE change = $1",
    );
    let found: Option<(_, _, String, _, _)> =
        bounded(select.bind(&id).fetch_optional(pool)).await?;
    Ok(found.map(|(scope, server, tool, pinned, offered)| PinChange {
        id,
        scope,
        server,
        tool: unquoted(&tool),
        pinned,
        offered,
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
        let insert = sqlx::query(
            "INSERT INTO release.pins (key, tool, pinned, scope, server) SELECT *, $4, $5 FROM unnest($1::text[], $2::text[], $3::text[]) ON CONFLICT DO NOTHING",
        );
        let insert =
            insert.bind(&keys).bind(&stored_names).bind(&definitions).bind(&scope).bind(&server);
        bounded(insert.execute(&self.pool)).await?;
        let select = sqlx::query_as(
            "SELECT key, pinned, change FROM release.pins JOIN unnest($1::text[], $2::text[]) AS now (key, definition) USING (key) WHERE pinned <> definition",
        );
        let changed: Vec<(String, String, Option<String>)> =
            bounded(select.bind(&keys).bind(&definitions).fetch_all(&self.pool)).await?;
        let mut withheld = HashMap::new();
        for (key, pinned, known) in changed {
            let Some(place) = keys.iter().position(|it| *it == key) else { continue };
            let (tool, offered) = (names[place].clone(), definitions[place].clone());
            let id = format!("change-{}", &digest(format!("{key}{offered}"))[..24]);
            if known.as_ref() != Some(&id) {
                let update =
                    sqlx::query("UPDATE release.pins SET offered = $2, change = $3 WHERE key = $1");
                bounded(update.bind(&key).bind(&offered).bind(&id).execute(&self.pool)).await?;
                let record = self
                    .node
                    .recorder
                    .record(kind::PIN, &tool_name::exposed(&server, &tool))
                    .in_run(&run);
                let record = record
                    .with_content(&both(&PinChange { pinned, offered, ..PinChange::default() }))
                    .abridged();
                self.node.recorder.keep(
                    record.denied(rule::PIN, "its definition has changed").with("change", &*id),
                );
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
        let fetch = move |id| {
            let pool = pool.clone();
            async move { change(&pool, id).await }.boxed()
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
        let change = change(&self.pool, id).await?.ok_or_else(unknown)?;
        let scope = stored_scope(&change.scope)?;
        caller.require(&self.node, Role::Owner, &scope)?;
        let record =
            self.node.recorder.record(kind::PIN, &tool_name::exposed(&change.server, &change.tool));
        let record = record
            .by(&caller.person.name, &scope)
            .allowed_as(Role::Owner)
            .with("change", &*change.id);
        let update = async {
            let update = sqlx::query(
                "UPDATE release.pins SET pinned = offered, offered = NULL, change = NULL WHERE change = $1",
            );
            let updated = bounded(update.bind(&change.id).execute(&self.pool)).await?;
            (updated.rows_affected() > 0).then_some(()).ok_or_else(unknown)
        };
        self.on_the_record(record.with_content(&both(&change)), update).await?;
        Ok(Response::new(change))
    }
}
