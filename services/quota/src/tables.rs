//! Accounts and holds, as Postgres has them.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Result, anyhow};
use jiff::Timestamp;
use redoubt_model::{
    budget::{Account, Balance, Books, Held},
    scope::Scope,
};
use sqlx::{PgConnection, Row, postgres::PgRow};

const MAX_LISTED: i64 = 200;
const MAX_EXPIRED_AT_ONCE: i64 = 10_000;

/// One that is settled holds nothing. It stays until it expires, so that a copy of its request which
/// comes late does not make it again.
#[derive(Clone, PartialEq)]
pub struct Hold {
    pub scope: Scope,
    pub units: u64,
    pub held: Held,
}

/// Keeps other replicas out until the transaction ends. The time is the database's, so that they
/// all agree on where a window ends.
pub async fn lock(db: &mut PgConnection) -> Result<Timestamp> {
    sqlx::raw_sql("LOCK quota.holds IN EXCLUSIVE MODE").execute(&mut *db).await?;
    now(db).await
}

pub async fn now(db: &mut PgConnection) -> Result<Timestamp> {
    let select = sqlx::query_scalar("SELECT (extract(epoch FROM clock_timestamp()) * 1e6)::bigint");
    Ok(Timestamp::from_microsecond(select.fetch_one(db).await?)?)
}

fn parsed<T: std::str::FromStr<Err = String>>(row: &PgRow, column: &str) -> Result<T> {
    row.try_get::<&str, _>(column)?.parse().map_err(|fault| anyhow!("{column}: {fault}"))
}

fn number(row: &PgRow, column: &str) -> Result<u64> {
    Ok(row.try_get::<i64, _>(column)?.try_into()?)
}

fn account(row: &PgRow) -> Result<(Account, Balance)> {
    let ends =
        Some(row.try_get("ends")?).filter(|it| *it != 0).map(Timestamp::from_second).transpose()?;
    let account = Account {
        scope: parsed(row, "scope")?,
        measure: parsed(row, "measure")?,
        per: parsed(row, "per")?,
        ends,
    };
    let [limit, held, spent, estimated, peak] =
        ["last_limit", "held", "spent", "estimated", "peak"].map(|it| number(row, it));
    Ok((
        account,
        Balance { limit: limit?, held: held?, spent: spent?, estimated: estimated?, peak: peak? },
    ))
}

fn hold(row: &PgRow) -> Result<(String, Hold)> {
    let hold = Hold {
        scope: parsed(row, "scope")?,
        units: number(row, "units")?,
        held: serde_json::from_str(row.try_get("held")?)?,
    };
    Ok((row.try_get("id")?, hold))
}

fn key(it: &Account) -> serde_json::Value {
    serde_json::json!({ "scope": it.scope, "measure": it.measure, "per": it.per, "ends": it.ends.map_or(0, Timestamp::as_second) })
}

pub async fn accounts(db: &mut PgConnection, wanted: &BTreeSet<Account>) -> Result<Books> {
    let select = sqlx::query(
            "SELECT accounts.* FROM quota.accounts
         JOIN json_to_recordset($1::json) AS wanted (scope text, measure text, per text, ends bigint)
         USING (scope, measure, per, ends)",
);
    let rows = select
        .bind(serde_json::Value::from_iter(wanted.iter().map(key)).to_string())
        .fetch_all(db)
        .await?;
    rows.iter().map(account).collect::<Result<_>>().map(Books)
}

/// Those of runs' own limits, within one scope of each list.
pub async fn accounts_of_runs(
    db: &mut PgConnection,
    within: [&[Scope]; 2],
    run: Option<&str>,
) -> Result<Vec<(Account, Balance)>> {
    let prefix = |it: &Scope| if *it == Scope::ALL { String::new() } else { format!("{it}/") };
    let [first, second] = within.map(|all| Vec::from_iter(all.iter().map(prefix)));
    let select = sqlx::query(
        "SELECT * FROM quota.accounts
         WHERE per = 'total' AND scope ~ '(^|/)run-[0-9a-f]{12}$' AND right(scope, 16) = coalesce($3, right(scope, 16))
         AND scope || '/' ^@ ANY($1) AND scope || '/' ^@ ANY($2) ORDER BY updated DESC LIMIT $4",
);
    select
        .bind(first)
        .bind(second)
        .bind(run)
        .bind(MAX_LISTED)
        .fetch_all(db)
        .await?
        .iter()
        .map(account)
        .collect()
}

pub async fn store_accounts(db: &mut PgConnection, changed: &[(&Account, &Balance)]) -> Result<()> {
    let row = |(account, balance): &(&Account, &Balance)| serde_json::json!({ "key": key(account), "balance": balance });
    let upsert = sqlx::query(
        r#"INSERT INTO quota.accounts (scope, measure, per, ends, last_limit, held, spent, estimated, peak)
         SELECT keys.*, balances.* FROM json_to_recordset($1::json) AS changed (key json, balance json),
         json_to_record(changed.key) AS keys (scope text, measure text, per text, ends bigint),
         json_to_record(changed.balance) AS balances ("limit" bigint, held bigint, spent bigint, estimated bigint, peak bigint)
         ON CONFLICT (scope, measure, per, ends) DO UPDATE SET last_limit = excluded.last_limit, held = excluded.held,
         spent = excluded.spent, estimated = excluded.estimated, peak = excluded.peak, updated = now()"#,
    );
    upsert
        .bind(serde_json::Value::from_iter(changed.iter().map(row)).to_string())
        .execute(db)
        .await?;
    Ok(())
}

pub async fn holds(db: &mut PgConnection, ids: &[&str]) -> Result<BTreeMap<String, Hold>> {
    sqlx::query("SELECT * FROM quota.holds WHERE id = ANY($1)")
        .bind(ids)
        .fetch_all(db)
        .await?
        .iter()
        .map(hold)
        .collect()
}

/// Gives the ids that are still there.
pub async fn renew(
    db: &mut PgConnection,
    ids: &[&str],
    life: Duration,
) -> Result<BTreeSet<String>> {
    let update = sqlx::query_scalar(
        "UPDATE quota.holds SET expires = clock_timestamp() + $2 * interval '1 second' WHERE id = ANY($1) RETURNING id",
    );
    Ok(update.bind(ids).bind(life.as_secs_f64()).fetch_all(db).await?.into_iter().collect())
}

pub async fn take_expired(db: &mut PgConnection) -> Result<Vec<(String, Hold)>> {
    let delete = sqlx::query(
        "DELETE FROM quota.holds WHERE id IN (SELECT id FROM quota.holds WHERE expires < now() LIMIT $1) RETURNING *",
    );
    delete.bind(MAX_EXPIRED_AT_ONCE).fetch_all(db).await?.iter().map(hold).collect()
}

pub async fn store_holds(
    db: &mut PgConnection,
    made: &[(&String, &Hold)],
    life: Duration,
) -> Result<()> {
    let row = |(id, it): &(&String, &Hold)| serde_json::json!({ "id": id, "scope": it.scope, "units": it.units, "held": it.held });
    let change = sqlx::query(
        "INSERT INTO quota.holds SELECT *, clock_timestamp() + $2 * interval '1 second'
         FROM json_to_recordset($1::json) AS made (id text, scope text, units bigint, held text)
         ON CONFLICT (id) DO UPDATE SET units = excluded.units, held = excluded.held, expires = excluded.expires",
);
    change
        .bind(serde_json::Value::from_iter(made.iter().map(row)).to_string())
        .bind(life.as_secs_f64())
        .execute(db)
        .await?;
    Ok(())
}

/// Days, months and totals are kept.
pub async fn forget_old_rates(db: &mut PgConnection) -> Result<()> {
    let delete = "DELETE FROM quota.accounts WHERE per IN ('second', 'minute', 'hour') AND held = 0
                  AND ends < extract(epoch FROM now()) - 3600";
    sqlx::raw_sql(delete).execute(db).await?;
    Ok(())
}
