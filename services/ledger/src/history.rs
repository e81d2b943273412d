//! Keeps the ledger from extending a history other than the one it signed.

use std::{
    cell::RefCell,
    collections::{BTreeSet, HashMap},
    path::PathBuf,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use redoubt_chassis::{Node, files};
use redoubt_model::record::Record;
use sqlx::PgConnection;
use tlog_tiles::{HASH_SIZE, Hash, HashReader, tlog};
use tokio::sync::watch;

use crate::{
    CHECKPOINT_FILE, RESTORED_FILE,
    checkpoint::{Checkpoint, LedgerKey},
    tree::{self, Edge, Nodes},
};

/// Saving takes two syncs, which would compete with Postgres's if done for every commit.
const SAVE_INTERVAL: Duration = Duration::from_millis(200);

/// The last checkpoint, kept outside Postgres.
pub struct KeptCheckpoint {
    pub key: LedgerKey,
    pub latest: watch::Sender<Option<Checkpoint>>,
    path: PathBuf,
    restored_mark: PathBuf,
    /// Whether the database was last found to contradict it.
    pub refusing: AtomicBool,
    /// A person's decision to go on regardless, until its record is committed.
    pub decision: Mutex<Option<Record>>,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "the database contradicts what the ledger signed ({0}), so nothing is added to it; run `redoubt audit verify`, or after a restore, `redoubt restore --accept`"
)]
pub struct Contradiction(pub String);

impl KeptCheckpoint {
    pub fn open(node: &Node) -> Result<Self> {
        let (key, path) = (LedgerKey::of(&node.trust)?, node.state().join(CHECKPOINT_FILE));
        let latest = files::read_if_present(&path)?.map(|note| key.open(&note)).transpose();
        Ok(Self {
            latest: watch::Sender::new(latest.with_context(|| path.display().to_string())?),
            key,
            path,
            restored_mark: node.state().join(RESTORED_FILE),
            refusing: AtomicBool::new(false),
            decision: Mutex::default(),
        })
    }

    pub fn get(&self) -> Option<Checkpoint> {
        self.latest.borrow().clone()
    }

    pub fn save(&self) -> Result<()> {
        self.get().map_or(Ok(()), |checkpoint| files::replace(&self.path, checkpoint.note))
    }

    /// Once the decision's record is in the history that `latest` signs.
    pub fn conclude_restore(&self) -> Result<()> {
        self.save()?;
        let _ = std::fs::remove_file(&self.restored_mark);
        self.decision.lock().take();
        Ok(())
    }

    pub async fn save_for_ever(self: Arc<Self>) {
        let mut changed = self.latest.subscribe();
        while changed.changed().await.is_ok() {
            tokio::time::sleep(SAVE_INTERVAL).await;
            changed.mark_unchanged();
            let kept = self.clone();
            if let Ok(Err(error)) = tokio::task::spawn_blocking(move || kept.save()).await {
                tracing::error!("{error:#}");
            }
        }
    }

    /// Reads the edge of the stored tree, after a start or another writer's commit. The tree must
    /// be signed by this key, and provably extend the kept checkpoint unless that is being `abandoned`.
    pub async fn adopt(&self, db: &mut PgConnection, size: u64, abandoned: bool) -> Result<Edge> {
        ensure!(
            abandoned || !self.restored_mark.exists(),
            Contradiction("it was restored from a backup, and may lack later records".into())
        );
        let kept = self.get().filter(|_| !abandoned);
        let kept_size = kept.as_ref().map_or(0, |kept| kept.size);
        ensure!(
            size >= kept_size,
            Contradiction(format!("it has {size} records, not {kept_size}"))
        );
        let Some(last) = size.checked_sub(1) else { return Ok(Edge::default()) };
        let stored = note_of(db, last as i64)
            .await?
            .and_then(|note| self.key.open(&note).ok())
            .filter(|stored| stored.size == size);
        let stored =
            stored.ok_or_else(|| Contradiction(format!("record {last} is missing or unsigned")))?;

        let mut places = places_for(|asked| drop(tlog::prove_tree(size, kept_size.max(1), asked)));
        places.extend(tree::edge_places(size));
        let nodes = read_nodes(db, places).await?;
        let extends = |kept: &Checkpoint| {
            let proof = tlog::prove_tree(size, kept.size, &nodes);
            proof
                .and_then(|proof| tlog::check_tree(&proof, size, stored.root, kept.size, kept.root))
                .is_ok()
        };
        let sound = kept.as_ref().is_none_or(extends);
        let edge = Edge::new(size, nodes);
        ensure!(
            sound && edge.root().ok() == Some(stored.root),
            Contradiction("its tree is another".into())
        );
        if !abandoned {
            self.latest.send_replace(Some(stored));
        }
        Ok(edge)
    }
}

pub async fn note_of(db: &mut PgConnection, index: i64) -> sqlx::Result<Option<String>> {
    let select = sqlx::query_scalar("SELECT checkpoint FROM ledger.records WHERE index = $1");
    Ok(select.bind(index).fetch_optional(db).await?.flatten())
}

/// The hashes that `prove` would read. `tlog_tiles` cannot wait for them, so it is asked twice.
pub fn places_for(prove: impl FnOnce(&Asked)) -> BTreeSet<u64> {
    let asked = Asked(RefCell::default());
    prove(&asked);
    asked.0.into_inner()
}

pub struct Asked(RefCell<BTreeSet<u64>>);

impl HashReader for Asked {
    fn read_hashes(&self, places: &[u64]) -> Result<Vec<Hash>, tlog::Error> {
        self.0.borrow_mut().extend(places);
        Err(tlog::Error::IndexesNotInTree)
    }
}

/// Leaves out the hashes that the database lacks.
pub async fn read_nodes(db: &mut PgConnection, places: BTreeSet<u64>) -> Result<Nodes> {
    let indexes: Vec<i64> = places.iter().map(|place| tree::locate(*place).0 as i64).collect();
    let rows: Vec<(i64, Vec<u8>)> =
        sqlx::query_as("SELECT index, nodes FROM ledger.records WHERE index = ANY($1)")
            .bind(indexes)
            .fetch_all(db)
            .await?;
    let rows: HashMap<_, _> = rows.into_iter().collect();
    let read = |place| {
        let (index, start) = tree::locate(place);
        let nodes = rows.get(&(index as i64))?;
        Some((place, Hash(nodes.get(start..start + HASH_SIZE)?.try_into().ok()?)))
    };
    Ok(Nodes(places.into_iter().filter_map(read).collect()))
}
