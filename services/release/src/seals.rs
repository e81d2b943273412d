//! Tells a row that this service wrote from one that somebody with only the database did.
//!
//! A seal is a MAC over a row's content and its revision. Each replica also marks, on its own disk, the
//! latest revision that it has seen, so that an earlier row cannot be put back, nor a row be deleted.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    path::Path,
    sync::mpsc::{Receiver, SyncSender, sync_channel},
    time::{Duration, Instant},
};

use aws_lc_rs::{digest, hmac};
use parking_lot::Mutex;
use redoubt_chassis::{Node, journal::Journal, keys::SigningKey};
use serde::{Deserialize, Serialize};
use serde_json::json;

const MAX_UNWRITTEN: usize = 1 << 14;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Mark {
    Row(String, i64),
    /// What can be used once, what used it, and until when that matters.
    Spent(String, String, i64),
    /// The digest of a secret, as it was stored, that has been removed or replaced.
    Withdrawn(String),
    /// The rows were taken as they stood, and every earlier `Row` is void.
    Accepted,
}

/// What can be used once.
#[derive(Clone, Copy)]
pub enum Once<'a> {
    Approval(&'a str),
    Request(&'a str),
    /// It is used up when it ends.
    Run(&'a str),
}

impl Once<'_> {
    /// With a time that it cannot outlast.
    fn key(self) -> (String, Duration) {
        match self {
            Self::Approval(id) => (format!("approval {id}"), Duration::from_secs(8 * 86_400)),
            Self::Request(id) => (format!("request {id}"), Duration::from_secs(3600)),
            Self::Run(id) => (format!("run {id}"), redoubt_model::token::LIFE),
        }
    }
}

enum Write {
    One(Mark),
    /// In place of all before them but `Spent`, which only the journal has whole.
    Others(Vec<Mark>),
}

fn rewrite(file: &mut Journal<Mark>, path: &Path, marks: &[Mark]) -> anyhow::Result<()> {
    let (now, mut spent) = (jiff::Timestamp::now().as_second(), Vec::new());
    Journal::scan(path, |_, mark| {
        if matches!(mark, Mark::Spent(.., until) if until > now) {
            spent.push(mark);
        }
    })?;
    file.rewrite(spent.iter().chain(marks))
}

fn write_for_ever(mut file: Journal<Mark>, path: &Path, unwritten: &Receiver<Write>) {
    while let Ok(first) = unwritten.recv() {
        let (mut marks, mut are_all) = (Vec::new(), false);
        for write in [first].into_iter().chain(unwritten.try_iter()) {
            match write {
                Write::One(mark) => marks.push(mark),
                Write::Others(others) => {
                    marks.retain(|it| matches!(it, Mark::Spent(..)));
                    marks.extend(others);
                    are_all = true;
                }
            }
        }
        let written = match are_all {
            true => rewrite(&mut file, path, &marks),
            false => file.commit(&marks).map(drop).map_err(Into::into),
        };
        if let Err(error) = written {
            tracing::error!("a mark will not outlast this process: {error:#}");
        }
    }
}

/// Stands for a text in memory, where each run leaves two marks.
type Fingerprint = [u8; 16];

fn fingerprint(text: &str) -> Fingerprint {
    let whole = digest::digest(&digest::SHA256, text.as_bytes());
    whole.as_ref().first_chunk().copied().unwrap_or_default()
}

struct Marks {
    /// To a thread, so that a slow disk holds up nothing.
    journal: SyncSender<Write>,
    /// How many the journal has.
    written: usize,
    /// With when each was marked.
    rows: HashMap<String, (i64, Instant)>,
    spent: BTreeMap<Fingerprint, (Fingerprint, i64)>,
    withdrawn: HashSet<String>,
    has_accepted: bool,
}

impl Marks {
    fn learn(&mut self, mark: Mark) {
        self.written += 1;
        match mark {
            Mark::Row(row, revision) => _ = self.rows.insert(row, (revision, Instant::now())),
            Mark::Spent(id, claim, time) => {
                _ = self.spent.insert(fingerprint(&id), (fingerprint(&claim), time))
            }
            Mark::Withdrawn(digest) => _ = self.withdrawn.insert(digest),
            Mark::Accepted => (self.rows, self.has_accepted) = (HashMap::new(), true),
        }
    }

    fn forget_old(&mut self) {
        let now = jiff::Timestamp::now().as_second();
        self.spent.retain(|_, it| it.1 > now);
        let left = self.rows.len() + self.spent.len() + self.withdrawn.len();
        if left < self.written / 2 && self.journal.try_send(Write::Others(self.others())).is_ok() {
            self.written = left;
        }
    }

    fn others(&self) -> Vec<Mark> {
        let rows = self.rows.iter().map(|(row, it)| Mark::Row(row.clone(), it.0));
        let withdrawn = self.withdrawn.iter().cloned().map(Mark::Withdrawn);
        self.has_accepted
            .then_some(Mark::Accepted)
            .into_iter()
            .chain(rows)
            .chain(withdrawn)
            .collect()
    }

    fn add(&mut self, mark: Mark) {
        if let Err(error) = self.journal.try_send(Write::One(mark.clone())) {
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

    /// Of a run that lives. Its end is marked as `Once::Run`.
    pub fn run(id: &str, runner: &str) -> Self {
        Self { row: format!("run {id}"), revision: 0, content: runner.into() }
    }

    fn text(&self) -> String {
        json!([self.row, self.revision]).to_string() + &self.content
    }
}

impl Seals {
    pub fn open(node: &Node, key: &SigningKey) -> anyhow::Result<Self> {
        let path = node.state().join("marks.journal");
        let (file, contents) = Journal::open(&path)?;
        let (journal, unwritten) = sync_channel(MAX_UNWRITTEN);
        let mut marks = Marks {
            journal,
            written: 0,
            rows: HashMap::new(),
            spent: BTreeMap::new(),
            withdrawn: HashSet::new(),
            has_accepted: false,
        };
        contents.entries.into_iter().for_each(|mark| marks.learn(mark));
        marks.forget_old();
        std::thread::Builder::new()
            .name("marks".into())
            .spawn(move || write_for_ever(file, &path, &unwritten))?;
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

    /// Gives false if another claim has spent it.
    pub fn spend(&self, what: Once, claim: &str) -> bool {
        let (mut marks, (key, life)) = (self.marks.lock(), what.key());
        let earlier = marks.spent.get(&fingerprint(&key)).map(|it| it.0 == fingerprint(claim));
        earlier.unwrap_or_else(|| {
            marks.add(Mark::Spent(key, claim.into(), (jiff::Timestamp::now() + life).as_second()));
            true
        })
    }

    pub fn is_spent(&self, what: Once) -> bool {
        self.marks.lock().spent.contains_key(&fingerprint(&what.key().0))
    }

    pub fn forget_old(&self) {
        self.marks.lock().forget_old();
    }
}
