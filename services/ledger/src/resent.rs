//! Finds the records of a batch that are stored already.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};
use redoubt_model::{identity::Service, record::Record};
use sqlx::PgConnection;
use tlog_tiles::tlog;

use crate::{
    history::{self, Contradiction},
    leaf::{self, Leaf},
    tree::Edge,
};

/// A sender and an id.
pub type Key = (String, String);
pub type Stored = HashMap<Key, u64>;

fn key(sender: Service, id: &str) -> Key {
    (sender.to_string(), leaf::column(id))
}

/// What the outcomes among `records` close, apart from others among them.
pub fn earlier_openings<'a>(
    records: impl Iterator<Item = (Service, &'a Record)> + Clone,
) -> Vec<Key> {
    let own: HashSet<_> = records.clone().map(|(sender, record)| (sender, &record.id)).collect();
    let closed = records.filter_map(|(sender, record)| Some((sender, record.of.as_ref()?)));
    closed.filter(|it| !own.contains(it)).map(|(sender, id)| key(sender, id)).collect()
}

/// Looks up the records' own ids, and those that their outcomes close.
///
/// "It is stored already" lets an effect go ahead with no new record, so for a record's own id the
/// database's word is not enough: the leaf must prove into the signed tree.
pub async fn find(
    db: &mut PgConnection,
    edge: &Edge,
    records: Vec<(Service, &Record)>,
) -> Result<Stored> {
    let own: HashSet<_> = records.iter().map(|(sender, record)| key(*sender, &record.id)).collect();
    let closed = earlier_openings(records.into_iter());
    let (senders, ids): (Vec<_>, Vec<_>) = own.iter().cloned().chain(closed).unzip();
    // LATERAL with LIMIT pins the plan to the index: one cached while the table was empty would
    // otherwise scan it for ever.
    let rows: Vec<(String, String, i64, Vec<u8>)> = sqlx::query_as(
        "SELECT wanted.sender, wanted.id, found.index, found.leaf
         FROM unnest($1::text[], $2::text[]) AS wanted (sender, id), LATERAL (
             SELECT index, leaf FROM ledger.records WHERE sender = wanted.sender AND id = wanted.id LIMIT 1
         ) AS found",
    )
    .bind(senders)
    .bind(ids)
    .fetch_all(&mut *db)
    .await?;
    let found: HashMap<_, _> = rows
        .into_iter()
        .map(|(sender, id, index, leaf)| ((sender, id), (index as u64, leaf)))
        .collect();
    let resent: Vec<_> = found.iter().filter(|(key, _)| own.contains(*key)).collect();
    if !resent.is_empty() {
        prove(db, edge, &resent).await?;
    }
    Ok(found.into_iter().map(|(key, (index, _))| (key, index)).collect())
}

async fn prove(
    db: &mut PgConnection,
    edge: &Edge,
    claims: &[(&Key, &(u64, Vec<u8>))],
) -> Result<()> {
    let (size, root) = (edge.size(), edge.root()?);
    let places = history::places_for(|asked| {
        claims.iter().for_each(|(_, (index, _))| drop(tlog::prove_record(size, *index, asked)))
    });
    let nodes = history::read_nodes(db, places).await?;
    for ((sender, id), (index, bytes)) in claims {
        let proof = tlog::prove_record(size, *index, &nodes);
        let signed = proof
            .and_then(|proof| {
                tlog::check_record(&proof, size, root, *index, tlog::record_hash(bytes))
            })
            .is_ok();
        let same =
            Leaf::parse(bytes).is_ok_and(|leaf| leaf.sender == *sender && leaf.record.id == *id);
        ensure!(
            signed && same,
            Contradiction(format!("row {index} is not the record that it claims to be"))
        );
    }
    Ok(())
}
