//! Finds the id of a request that is refused unread, so that its client does not wait for an answer.
//! It may stand after megabytes of arguments, so only the outermost object is kept.

use serde::Deserialize;
use serde_json::{Value, json};

const MAX_KEPT_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct IdFinder {
    /// The message, with whatever is nested left empty.
    kept: Vec<u8>,
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl IdFinder {
    pub fn of(bytes: &[u8]) -> Self {
        let mut finder = Self::default();
        finder.feed(bytes);
        finder
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        for byte in bytes {
            let before = self.depth;
            match byte {
                _ if self.escaped => self.escaped = false,
                b'\\' if self.in_string => self.escaped = true,
                b'"' => self.in_string = !self.in_string,
                b'[' | b'{' if !self.in_string => self.depth += 1,
                b']' | b'}' if !self.in_string => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
            if before.min(self.depth) <= 1 && self.kept.len() < MAX_KEPT_BYTES {
                self.kept.push(*byte);
            }
        }
    }

    /// Null if there is none.
    pub fn id(&self) -> Value {
        #[derive(Deserialize)]
        struct Message {
            id: rmcp::model::RequestId,
        }
        serde_json::from_slice::<Message>(&self.kept).map(|it| json!(it.id)).unwrap_or_default()
    }
}
