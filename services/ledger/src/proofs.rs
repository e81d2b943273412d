//! Proofs from the stored tree, and the part of the ledger that they let stand alone.

use std::{collections::BTreeSet, sync::Arc};

use redoubt_chassis::keys::SigningKey;
use redoubt_proto::{
    ExportResponse,
    export_response::{Head, Item},
};
use tlog_tiles::{Hash, tlog};
use tokio::sync::mpsc;
use tonic::Status;

use crate::{
    checkpoint::Checkpoint,
    excerpt::Seal,
    history::{places_for, read_nodes},
    reader::{Reader, Selection, bounded},
    tree::Nodes,
};

fn damaged(error: impl std::fmt::Display) -> Status {
    Status::data_loss(format!(
        "the stored tree gives no proof ({error}); run `redoubt audit verify`"
    ))
}

pub fn joined(proof: &[Hash]) -> bytes::Bytes {
    proof.iter().flat_map(|it| it.0).collect()
}

impl Reader {
    /// The checkpoint of the last commit. `None` while the ledger is empty.
    pub async fn signed_head(&self) -> Result<Option<Checkpoint>, Status> {
        let select =
            sqlx::query_scalar("SELECT checkpoint FROM ledger.records ORDER BY index DESC LIMIT 1");
        let note: Option<Option<String>> = bounded(select.fetch_optional(&self.pool)).await?;
        note.map(|it| self.kept.key.open(&it.unwrap_or_default()).map_err(damaged)).transpose()
    }

    async fn nodes(&self, places: BTreeSet<u64>) -> Result<Nodes, Status> {
        bounded(async { Ok(read_nodes(&mut *self.pool.begin().await?, places).await) })
            .await?
            .map_err(damaged)
    }

    /// That the tree of `size` extends that of `old`.
    pub async fn consistency(&self, size: u64, old: u64) -> Result<Vec<Hash>, Status> {
        if old == 0 {
            return Ok(Vec::new());
        }
        let nodes =
            self.nodes(places_for(|asked| drop(tlog::prove_tree(size, old, asked)))).await?;
        tlog::prove_tree(size, old, &nodes).map_err(damaged)
    }

    /// `head` has the cosigned checkpoints, and `earlier` the sizes of any others.
    pub async fn send_excerpt(
        &self,
        (selection, last): (Selection, i64),
        (mut head, mut earlier): (Head, Vec<u64>),
        key: Arc<SigningKey>,
        to: &mpsc::Sender<Result<ExportResponse, Status>>,
    ) -> Result<(), Status> {
        let send = async |item| {
            to.send(Ok(ExportResponse { item: Some(item) }))
                .await
                .map_err(|_| Status::cancelled("the reader left"))
        };
        let tree = self
            .signed_head()
            .await?
            .ok_or_else(|| Status::not_found("nothing is recorded yet"))?;
        earlier
            .extend(head.cosigned.iter().filter_map(|it| Some(self.kept.key.open(it).ok()?.size)));
        for old in earlier.into_iter().filter(|it| *it <= tree.size) {
            head.consistency.insert(old, joined(&self.consistency(tree.size, old).await?));
        }
        let (mut seal, mut from) = (Seal::new(&selection.query, &selection.within, last), 0);
        send(Item::Head(Head { checkpoint: Some(tree.note.clone()), ..head })).await?;
        loop {
            let page = bounded(self.page(&selection, from, last)).await?;
            if page.is_empty() {
                break;
            }
            let nodes = self
                .nodes(
                    page.iter()
                        .flat_map(|row| {
                            places_for(|asked| {
                                drop(tlog::prove_record(tree.size, row.index as u64, asked))
                            })
                        })
                        .collect(),
                )
                .await?;
            for mut row in page {
                let proof =
                    tlog::prove_record(tree.size, row.index as u64, &nodes).map_err(damaged)?;
                (from, row.proof, row.nodes, row.checkpoint) =
                    (row.index + 1, joined(&proof), Default::default(), None);
                seal.add(&row);
                send(Item::Row(row)).await?;
            }
        }
        let text = seal.text(&tree);
        send(Item::Seal(self.kept.key.sign_note(&key, text.as_bytes()).map_err(damaged)?)).await
    }
}
