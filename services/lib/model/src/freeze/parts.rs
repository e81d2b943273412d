//! Orders by their ids, in parts that each have a digest. Two holders then find what one of them lacks
//! without listing all that they have.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::OnceLock,
};

use super::{Action, Order, OrderId, number_of, order::id_of};

const PARTS: u32 = 1024;
/// The ids of a part with no more orders than this are listed unasked.
const FEW: usize = 2;
/// How many orders one answer brings, besides enrolments.
const PAGE: usize = 4096;
const DIGEST_CHARS: usize = 32;

#[derive(Clone, Debug, Default)]
pub(super) struct Parts {
    parts: BTreeMap<u32, Part>,
    digest: OnceLock<String>,
}

#[derive(Clone, Debug, Default)]
struct Part {
    orders: BTreeMap<OrderId, Box<Order>>,
    /// Those that only the journal has whole.
    archived: BTreeSet<u128>,
    digest: OnceLock<String>,
}

/// What one holder has: the digests of some parts, and the ids in all the others.
#[derive(Clone, Debug, Default)]
pub struct Inventory {
    pub digests: BTreeMap<u32, String>,
    pub ids: BTreeSet<OrderId>,
}

/// How another holder's set differs from this one.
#[derive(Clone, Debug, Default)]
pub struct Difference {
    /// Orders that the other lacks.
    pub missing: Vec<Order>,
    /// More of them, which must be read from the journal.
    pub archived: Vec<OrderId>,
    /// Orders that only the other has.
    pub wanted: Vec<OrderId>,
    /// Parts that differ, and whose ids the other must list before more can be said.
    pub unlisted: BTreeSet<u32>,
    /// Whether those two have every order that the other lacks. Only then may a lease go with it.
    pub is_whole: bool,
}

fn part_of(id: &str) -> u32 {
    id.bytes().fold(0, |sum, byte| (sum * 31 + u32::from(byte)) % PARTS)
}

fn digest_of<'a>(texts: impl Iterator<Item = &'a str>) -> String {
    crate::digest(Vec::from_iter(texts).join(" "))[..DIGEST_CHARS].to_owned()
}

impl Part {
    fn digest(&self) -> &str {
        self.digest
            .get_or_init(|| digest_of(BTreeSet::from_iter(self.ids()).iter().map(String::as_str)))
    }

    fn archived(&self) -> impl Iterator<Item = OrderId> {
        self.archived.iter().copied().map(id_of)
    }

    fn ids(&self) -> impl Iterator<Item = OrderId> {
        self.orders.keys().cloned().chain(self.archived())
    }
}

impl Parts {
    /// For an order that is not there yet.
    pub fn insert(&mut self, order: Order) {
        let part = self.parts.entry(part_of(&order.id)).or_default();
        part.orders.insert(order.id.clone(), order.into());
        part.digest.take();
        self.digest.take();
    }

    pub fn remove(&mut self, id: &str) -> Option<Box<Order>> {
        let part = self.parts.get_mut(&part_of(id))?;
        let order = part.orders.remove(id)?;
        part.digest.take();
        self.digest.take();
        // Or the digest would differ from that of a holder who never had the order.
        if part.orders.is_empty() && part.archived.is_empty() {
            self.parts.remove(&part_of(id));
        }
        Some(order)
    }

    pub fn get(&self, id: &str) -> Option<&Order> {
        self.parts.get(&part_of(id))?.orders.get(id).map(AsRef::as_ref)
    }

    pub fn has(&self, id: &str) -> bool {
        let is_in = |part: &Part| {
            part.orders.contains_key(id)
                || number_of(id).is_some_and(|it| part.archived.contains(&it))
        };
        self.parts.get(&part_of(id)).is_some_and(is_in)
    }

    /// No digest changes.
    pub fn archive(&mut self, id: &str) {
        if let Some((part, number)) = self.parts.get_mut(&part_of(id)).zip(number_of(id))
            && part.orders.remove(id).is_some()
        {
            part.archived.insert(number);
        }
    }

    pub fn ids(&self) -> impl Iterator<Item = OrderId> {
        self.parts.values().flat_map(Part::ids)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Order> {
        self.parts.values().flat_map(|part| part.orders.values()).map(AsRef::as_ref)
    }

    pub fn digest(&self) -> &str {
        self.digest.get_or_init(|| digest_of(self.parts.values().map(Part::digest)))
    }

    pub fn inventory(&self, listed: &BTreeSet<u32>) -> Inventory {
        let mut inventory = Inventory::default();
        for (number, part) in &self.parts {
            if part.orders.len() + part.archived.len() <= FEW || listed.contains(number) {
                inventory.ids.extend(part.ids());
            } else {
                inventory.digests.insert(*number, part.digest().to_owned());
            }
        }
        inventory
    }

    /// `is_known` tells which of the other's orders are not wanted.
    pub fn compare(
        &self,
        digest: &str,
        inventory: Option<&Inventory>,
        is_known: impl Fn(&str) -> bool,
    ) -> Difference {
        let is_same = digest == self.digest();
        let Some(Inventory { digests, ids }) = inventory.filter(|_| !is_same) else {
            return Difference { is_whole: is_same, ..Difference::default() };
        };
        let differs = |(number, digest): &(&u32, &String)| {
            self.parts.get(number).is_none_or(|part| part.digest() != *digest)
        };
        let unlisted = BTreeSet::from_iter(digests.iter().filter(differs).map(|it| *it.0));
        if !unlisted.is_empty() {
            return Difference { unlisted, ..Difference::default() };
        }
        let listed = self.parts.iter().filter(|(number, _)| !digests.contains_key(number));
        let archived = listed.clone().flat_map(|it| it.1.archived()).filter(|id| !ids.contains(id));
        let lacked = listed
            .flat_map(|it| it.1.orders.values())
            .map(AsRef::<Order>::as_ref)
            .filter(|it| !ids.contains(&it.id));
        // An enrolled key may have signed any other order, so no enrolment waits for a later page.
        let (enrolments, rest): (Vec<&Order>, Vec<_>) =
            lacked.partition(|it| matches!(it.terms.action, Action::Enrol { .. }));
        let wanted = ids.iter().filter(|id| !is_known(id));
        let room = PAGE.saturating_sub(rest.len());
        let mut archived = Vec::from_iter(archived.take(room + 1));
        let is_whole = rest.len() + archived.len() <= PAGE;
        archived.truncate(room);
        Difference {
            is_whole,
            archived,
            missing: enrolments.into_iter().chain(rest.into_iter().take(PAGE)).cloned().collect(),
            wanted: wanted.take(PAGE).cloned().collect(),
            unlisted,
        }
    }
}

/// The asking side of an exchange: which parts it has been told to list, once the digests differ.
#[derive(Clone, Debug, Default)]
pub struct Listing(pub(super) Option<BTreeSet<u32>>);

impl Listing {
    /// Takes an answer that was not whole. Says whether the next request will tell more than the last.
    pub fn widen(&mut self, unlisted: impl IntoIterator<Item = u32>) -> bool {
        let before = self.0.as_ref().map(BTreeSet::len);
        self.0.get_or_insert_default().extend(unlisted);
        before != self.0.as_ref().map(BTreeSet::len)
    }
}
