//! Tells a row that this service wrote from one that somebody with only the database did.
//!
//! A seal is a MAC over a row's content and its revision. Each replica also marks, on its own disk, the
//! latest revision that it has seen, so that an earlier row cannot be put back, nor a row be deleted.

use std::{
    collections::{HashMap, HashSet},
    sync::mpsc::{SyncSender, sync_channel},
    time::Instant,
};

use aws_lc_rs::hmac;
use parking_lot::Mutex;
use redoubt_chassis::{Node, journal::Journal, keys::SigningKey};
use serde::{Deserialize, Serialize};
use serde_json::json;

const MAX_UNWRITTEN: usize = 1 << 14;
/// Longer than any approval lasts.
const SPENT_SECONDS: i64 = 8 * 86_400;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Mark {
    Row(String, i64),
    /// An approval, the call that used it, and when.
    Spent(String, String, i64),
    /// The digest of a secret, as it was stored, that has been removed or replaced.
    Withdrawn(String),
    /// The rows were taken as they stood, and every earlier `Row` is void.
    Accepted,
}

struct Marks {
    /// To a thread, so that a slow disk holds up nothing.
    journal: SyncSender<Mark>,
    /// With when each was marked.
    rows: HashMap<String, (i64, Instant)>,
    spent: HashMap<String, (String, i64)>,
    withdrawn: HashSet<String>,
    has_accepted: bool,
}

impl Marks {
    fn learn(&mut self, mark: Mark) {
        match mark {
            Mark::Row(row, revision) => _ = self.rows.insert(row, (revision, Instant::now())),
            Mark::Spent(id, claim, time) => _ = self.spent.insert(id, (claim, time)),
            Mark::Withdrawn(digest) => _ = self.withdrawn.insert(digest),
            Mark::Accepted => (self.rows, self.has_accepted) = (HashMap::new(), true),
        }
    }

    fn forget_old_approvals(&mut self) {
        let now = jiff::Timestamp::now().as_second();
        self.spent.retain(|_, it| it.1 + SPENT_SECONDS > now);
    }

    fn all(&self) -> Vec<Mark> {
        let rows = self.rows.iter().map(|(row, it)| Mark::Row(row.clone(), it.0));
        let spent = self.spent.iter().map(|(id, it)| Mark::Spent(id.clone(), it.0.clone(), it.1));
        let withdrawn = self.withdrawn.iter().cloned().map(Mark::Withdrawn);
        self.has_accepted
            .then_some(Mark::Accepted)
            .into_iter()
            .chain(rows)
            .chain(spent)
            .chain(withdrawn)
            .collect()
    }

    fn add(&mut self, mark: Mark) {
        if let Err(error) = self.journal.try_send(mark.clone()) {
            tracing::error!("a mark will not outlast this process: {error}");
        }
        self.learn(mark);
    }
}

pub struct Seals {
    key: hmac::Key,
    marks: Mutex<Marks>,
}

/// What a seal is of.
pub struct Sealed {
    /// Its table's word, and its key there.
    pub row: String,
    pub revision: i64,
    pub content: String,
}

impl Sealed {
    pub fn alias(name: &str, state: &str, revision: i64) -> Self {
        Self { row: format!("release {name}"), revision, content: state.into() }
    }

    pub fn pin(key: &str, scope: &str, pinned: &str, revision: i64) -> Self {
        Self { row: format!("pin {key}"), revision, content: format!("{scope} {pinned}") }
    }

    /// It is never marked, since what is sealed of it never changes.
    pub fn approval(id: &str, claims: &str, digest: &str) -> Self {
        Self { row: id.into(), revision: 0, content: format!("{digest} {claims}") }
    }

    fn text(&self) -> String {
        json!([self.row, self.revision]).to_string() + &self.content
    }
}

impl Seals {
    pub fn open(node: &Node, key: &SigningKey) -> anyhow::Result<Self> {
        let (mut file, contents) = Journal::open(&node.state().join("marks.journal"))?;
        let (journal, unwritten) = sync_channel(MAX_UNWRITTEN);
        let read = contents.entries.len();
        let mut marks = Marks {
            journal,
            rows: HashMap::new(),
            spent: HashMap::new(),
            withdrawn: HashSet::new(),
            has_accepted: false,
        };
        contents.entries.into_iter().for_each(|mark| marks.learn(mark));
        marks.forget_old_approvals();
        let all = marks.all();
        if all.len() < read / 2
            && let Err(error) = file.rewrite(all.iter())
        {
            tracing::error!("{error:#}");
        }
        std::thread::Builder::new().name("marks".into()).spawn(move || {
            while let Ok(first) = unwritten.recv() {
                let marks = Vec::from_iter([first].into_iter().chain(unwritten.try_iter()));
                if let Err(error) = file.commit(&marks) {
                    tracing::error!("a mark will not outlast this process: {error}");
                }
            }
        })?;
        let key = hmac::Key::new(hmac::HMAC_SHA256, key.derive("redoubt seals 1").as_ref());
        Ok(Self { key, marks: Mutex::new(marks) })
    }

    pub fn of(&self, it: &Sealed) -> Vec<u8> {
        hmac::sign(&self.key, it.text().as_bytes()).as_ref().into()
    }

    pub fn fits(&self, it: &Sealed, seal: &[u8]) -> bool {
        hmac::verify(&self.key, it.text().as_bytes(), seal).is_ok()
    }

    pub fn marked(&self, row: &str) -> Option<i64> {
        self.marks.lock().rows.get(row).map(|it| it.0)
    }

    pub fn marked_rows(&self) -> Vec<String> {
        self.marks.lock().rows.keys().cloned().collect()
    }

    /// Gives false if a later revision was known before the database was `asked`.
    pub fn mark(&self, it: &Sealed, asked: Instant) -> bool {
        let mut marks = self.marks.lock();
        match marks.rows.get(&it.row) {
            Some((latest, since)) if *latest >= it.revision => {
                *latest == it.revision || *since > asked
            }
            _ => {
                marks.add(Mark::Row(it.row.clone(), it.revision));
                true
            }
        }
    }

    pub fn is_true(&self, it: &Sealed, seal: &[u8], asked: Instant) -> bool {
        self.fits(it, seal) && self.mark(it, asked)
    }

    pub fn has_accepted(&self) -> bool {
        self.marks.lock().has_accepted
    }

    pub fn forget_rows(&self) {
        self.marks.lock().add(Mark::Accepted);
    }

    pub fn withdraw(&self, secret: &[u8]) {
        self.marks.lock().add(Mark::Withdrawn(redoubt_model::digest(secret)));
    }

    pub fn is_withdrawn(&self, secret: &[u8]) -> bool {
        self.marks.lock().withdrawn.contains(&redoubt_model::digest(secret))
    }

    /// Gives false if another claim has spent the approval.
    pub fn spend(&self, id: &str, claim: &str) -> bool {
        let mut marks = self.marks.lock();
        let earlier = marks.spent.get(id).map(|it| it.0 == claim);
        earlier.unwrap_or_else(|| {
            marks.add(Mark::Spent(id.into(), claim.into(), jiff::Timestamp::now().as_second()));
            true
        })
    }

    pub fn forget_old_approvals(&self) {
        self.marks.lock().forget_old_approvals();
    }
}
