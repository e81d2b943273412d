//! The right edge of the Merkle tree: all that appending needs, in a few dozen hashes.

use std::collections::BTreeMap;

use tlog_tiles::{HASH_SIZE, Hash, HashReader, tlog};

/// Some of the tree's hashes, by their place in `tlog_tiles`' numbering.
#[derive(Clone, Default)]
pub struct Nodes(pub BTreeMap<u64, Hash>);

impl HashReader for Nodes {
    fn read_hashes(&self, places: &[u64]) -> Result<Vec<Hash>, tlog::Error> {
        let read = |place| self.0.get(place).copied().ok_or(tlog::Error::IndexesNotInTree);
        places.iter().map(read).collect()
    }
}

/// The places of the largest whole subtrees of a tree of `size`.
pub fn edge_places(size: u64) -> Vec<u64> {
    tlog::sub_tree_index(0, size, Vec::new())
}

/// The row that stores the hash at `place`, and where in its `nodes` that starts.
pub fn locate(place: u64) -> (u64, usize) {
    let (level, position) = tlog::split_stored_hash_index(place);
    (((position + 1) << level) - 1, usize::from(level) * HASH_SIZE)
}

#[derive(Clone, Default)]
pub struct Edge {
    size: u64,
    nodes: Nodes,
}

impl Edge {
    /// `nodes` must hold the `edge_places` of `size`.
    pub fn new(size: u64, nodes: Nodes) -> Self {
        Self { size, nodes }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn root(&self) -> Result<Hash, tlog::Error> {
        tlog::tree_hash(self.size, &self.nodes)
    }

    /// Adds a leaf, and gives its row's `nodes`.
    pub fn append(&mut self, leaf: &[u8]) -> Result<Vec<u8>, tlog::Error> {
        let hashes = tlog::stored_hashes(self.size, leaf, &self.nodes)?;
        self.nodes.0.extend((tlog::stored_hash_index(0, self.size)..).zip(hashes.iter().copied()));
        self.size += 1;
        let needed = edge_places(self.size);
        self.nodes.0.retain(|place, _| needed.contains(place));
        Ok(hashes.iter().flat_map(|hash| hash.0).collect())
    }
}
