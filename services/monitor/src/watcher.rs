//! Shows each record to the tripwires over it.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use jiff::Timestamp;
use redoubt_chassis::feed::{Entry, Page, RETRY_PAUSE};
use redoubt_model::{
    record::{Record, kind},
    tripwire::{Event, Finding, Trigger, Watch},
};
use tokio::time::{Instant, sleep};

use crate::{
    Monitor,
    bookmark::Bookmark,
    rules::{Rule, Rules},
    trip::Trip,
};

const KINDS: [&str; 7] = [
    kind::TRIPWIRE,
    kind::TOOL,
    kind::RESOURCE,
    kind::PROMPT,
    kind::EGRESS,
    kind::OUTCOME,
    kind::QUOTA,
];
/// Between pages, so that a busy ledger is read in batches. With no tripwire there is less hurry.
const PAUSE: Duration = Duration::from_millis(20);
const IDLE_PAUSE: Duration = Duration::from_millis(250);
const SAVE_INTERVAL: Duration = Duration::from_secs(2);
/// An order is recorded just before it is in force, if it comes to be.
const ORDER_PATIENCE: Duration = Duration::from_secs(3);
const MARK_INTERVAL: Duration = Duration::from_secs(10);
/// Of the openings whose outcomes are awaited. Past it, the oldest are forgotten.
const MAX_OPEN_BYTES: usize = 128 << 20;

#[derive(Default)]
struct Memory {
    /// By their orders and names, so that each keeps its counts for as long as it stands.
    watches: BTreeMap<(String, String), (Rule, Watch)>,
    version: usize,
    open: HashMap<String, (u64, Record)>,
    open_bytes: usize,
    /// Places to read again from after a restart, which brings all this back.
    marks: VecDeque<(u64, Timestamp)>,
}

fn weight(record: &Record) -> usize {
    2048 + record.content.as_ref().map_or(0, String::len)
}

impl Memory {
    fn follow(&mut self, rules: &Rules) {
        if std::mem::replace(&mut self.version, rules.version) == rules.version {
            return;
        }
        let mut earlier = std::mem::take(&mut self.watches);
        for rule in rules.all.iter().filter(|it| it.tripwire.on != Trigger::Prediction) {
            let key = (rule.order.clone(), rule.tripwire.name.clone());
            let watch = match earlier.remove(&key) {
                Some((known, watch)) => (Rule { until: rule.until, ..known }, watch),
                None => (rule.clone(), Watch::new(rule.tripwire.clone())),
            };
            self.watches.insert(key, watch);
        }
    }

    fn see(
        &mut self,
        Entry { index, recorded, record }: &Entry,
        size: u64,
    ) -> Vec<(Rule, Finding)> {
        let opening = record.of.as_ref().and_then(|id| self.open.remove(id)).map(|it| it.1);
        self.open_bytes -= opening.as_ref().map_or(0, weight);
        let (event, mut findings, mut is_awaited) =
            (Event { recorded: *recorded, record, opening: opening.as_ref() }, Vec::new(), false);

        let applies = |rule: &Rule| {
            rule.scope.covers(&record.scope) && record.run.is_some() && rule.stood_at(*index, size)
        };
        for (rule, watch) in self.watches.values_mut().filter(|it| applies(&it.0)) {
            findings.extend(watch.see(&event).map(|finding| (rule.clone(), finding)));
            is_awaited |= rule.tripwire.reads_result_of(&record.target)
                || rule.tripwire.on == Trigger::Loop && record.kind == kind::EGRESS;
        }
        if is_awaited && record.opens {
            self.remember(*index, record);
        }
        self.mark(*index, *recorded);
        findings
    }

    fn remember(&mut self, index: u64, opening: &Record) {
        if self.open_bytes > MAX_OPEN_BYTES {
            let mut ages = Vec::from_iter(self.open.values().map(|it| it.0));
            let middle = *ages.select_nth_unstable(self.open.len() / 2).1;
            self.open.retain(|_, it| it.0 > middle);
            self.open_bytes = self.open.values().map(|it| weight(&it.1)).sum();
        }
        self.open_bytes += weight(opening);
        self.open.insert(opening.id.clone(), (index, opening.clone()));
    }

    fn mark(&mut self, index: u64, recorded: Timestamp) {
        if self.marks.back().is_none_or(|last| last.1 + MARK_INTERVAL < recorded) {
            self.marks.push_back((index, recorded));
        }
        let longest =
            self.watches.values().map(|it| it.0.tripwire.window()).max().unwrap_or_default();
        while self.marks.get(1).is_some_and(|it| it.1 + longest < recorded) {
            self.marks.pop_front();
        }
    }
}

struct Watcher {
    monitor: Arc<Monitor>,
    memory: Memory,
    next: u64,
    /// What comes before this was acted on in an earlier life.
    acted: u64,
}

impl Watcher {
    /// Whether anything was found.
    async fn read(&mut self, page: Page) -> bool {
        let mut has_found = false;
        self.next = page.next;
        for entry in page.entries {
            let Entry { index, record, .. } = &entry;
            if record.kind == kind::TRIPWIRE && record.opens {
                let deadline = Instant::now() + ORDER_PATIENCE;
                while self.monitor.enforcer.order(&record.id).is_none() && Instant::now() < deadline
                {
                    sleep(PAUSE).await;
                }
                // The rest of the page may have been chosen for other tripwires.
                self.next = index + 1;
                break;
            }
            let findings = self.memory.see(&entry, page.size);
            for (rule, finding) in findings.into_iter().filter(|_| *index >= self.acted) {
                has_found = true;
                let (monitor, trip) = (&self.monitor, Trip::by_record(rule, &entry));
                match finding {
                    Finding::Tripped(reason) => monitor.act(Trip { reason, ..trip }).await,
                    Finding::Unchecked(reason) => monitor.act(trip.unchecked(reason)).await,
                    Finding::Question(call) if trip.rule.tripwire.on == Trigger::Judge => {
                        monitor.ask_judge(trip, call)
                    }
                    Finding::Question(call) => monitor.check(trip, call).await,
                }
            }
        }
        self.monitor.read_to.store(self.next, Relaxed);
        self.acted = self.acted.max(self.next).min(page.size);
        has_found
    }
}

pub async fn watch_for_ever(monitor: Arc<Monitor>) {
    let mut bookmark = Bookmark::<2>::open(monitor.node.state().join("read"), &monitor.feed).await;
    let ([next, acted], mut saved) = (bookmark.saved, Instant::now());
    let mut watcher = Watcher { monitor: monitor.clone(), memory: Memory::default(), next, acted };
    loop {
        monitor.node.set_ready(monitor.is_live()).await;
        // Without a lease it may lack a tripwire, and could not freeze.
        let is_leased = monitor.enforcer.is_leased();
        watcher.memory.follow(&monitor.rules());
        let is_idle = watcher
            .memory
            .watches
            .values()
            .all(|it| it.0.until.is_some_and(|until| until < watcher.next));
        let (kinds, asked) = (if is_idle { &KINDS[..1] } else { &KINDS }, Instant::now());
        let page =
            if is_leased { monitor.feed.page(Some(watcher.next), kinds).await.ok() } else { None };
        let Some(page) = page else {
            sleep(RETRY_PAUSE).await;
            continue;
        };
        let (size, has_found) = (page.size, watcher.read(page).await);
        // What a freeze that is still on its way came from must be read again after a crash.
        if (has_found || saved.elapsed() > SAVE_INTERVAL) && monitor.freezing.lock().is_empty() {
            let calls =
                watcher.memory.open.values().filter(|it| it.1.kind == kind::TOOL).map(|it| it.0);
            let again = calls
                .chain(watcher.memory.marks.front().map(|it| it.0))
                .filter(|_| !is_idle)
                .fold(watcher.next, u64::min);
            bookmark.save([again, watcher.acted]).await;
            saved = Instant::now();
        }
        if watcher.next >= size {
            *monitor.caught_up.lock() = Some(asked);
            monitor.node.set_ready(monitor.is_live()).await;
            sleep(if is_idle { IDLE_PAUSE } else { PAUSE }).await;
        }
    }
}
