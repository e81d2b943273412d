//! Pruned orders, beside the same orders kept whole.

#![cfg(test)]

use rand::{
    Rng, SeedableRng,
    seq::{IndexedRandom, SliceRandom},
};
use rand_chacha::ChaCha8Rng;
use redoubt_model::{
    autonomy::RUNG,
    freeze::{Action, Order, OrderId, OrderSet, Remnant, Terms},
    scope::Scope,
    token::RunToken,
    tripwire,
};
use serde_json::{Value, json};

const SCOPES: [&str; 5] = ["/", "a", "a/x", "a/run-1", "b"];
const SETTINGS: [&str; 4] = ["spend", "requests", RUNG, tripwire::SETTING];

#[derive(Default)]
struct History {
    given: Vec<Order>,
    whole: OrderSet,
    tokens: Vec<RunToken>,
}

fn scope(text: &str) -> Scope {
    text.parse().unwrap()
}

fn order(number: usize, action: Action, scope: &Scope) -> Order {
    let time = jiff::Timestamp::from_second(number as i64).unwrap();
    let serial = if action.only_stops() { 0 } else { number as u64 };
    let (reason, nonce, jwt, receipt, revoked_people) = Default::default();
    let terms = Terms { action, scope: scope.clone(), reason, time, nonce, drill: None };
    let id = format!("order-{number:024x}");
    Order { id, by: "ana".into(), terms, jwt, receipt, serial, revoked_people }
}

impl History {
    fn give(&mut self, action: Action, scope: &Scope, drill: Option<Value>) -> OrderId {
        let mut order = order(self.given.len() + 1, action, scope);
        order.terms.drill = drill;
        self.whole.insert(order.clone());
        self.given.push(order.clone());
        order.id
    }

    fn issue(&mut self, scope: &Scope) -> Scope {
        let run = format!("run-t{}", self.tokens.len());
        let scope = scope.child(&run).unwrap();
        let so_far = self.whole.freezes_so_far(&scope);
        let token = json!({
            "jti": run, "run": run, "scope": scope, "profile": "", "launched_by": "", "signed_by": "",
            "freezes": so_far.latest, "thawed_through": so_far.thawed_through,
            "unsandboxed": {"working_directory": "", "user_home": "", "caller_state": ""},
        });
        self.tokens.push(serde_json::from_value(token).unwrap());
        scope
    }

    fn random(random: &mut ChaCha8Rng) -> Self {
        let mut history = Self::default();
        for _ in 0..700 {
            let own = scope(SCOPES.choose(random).unwrap());
            let lifts = history.give(Action::Freeze, &own, None);
            // Some are never thawed, and some only by a key with too narrow a scope.
            let by = if random.random_bool(0.02) { scope("b/narrow") } else { own.clone() };
            let drill =
                random.random_bool(0.05).then(|| json!({"passed": random.random_bool(0.5)}));
            history.give(Action::Thaw { lifts }, &by, drill);
            let of_token = history.issue(&own);
            if random.random_bool(0.7) {
                history.give(Action::RevokeToken, &of_token, None);
            }
            let lifts = history.give(Action::Guard { rules: json!({}) }, &own, None);
            history.give(Action::Unguard { lifts }, &by, None);
            for _ in 0..2 {
                let setting = *SETTINGS.choose(random).unwrap();
                let standing = history.whole.settings();
                let same = standing.filter(|it| it.0.terms.scope == own && it.1 == setting);
                let replaces = same.map(|it| it.0.id.clone()).collect();
                let value = if random.random_bool(0.2) { Value::Null } else { json!(1) };
                history.give(Action::Set { setting: setting.into(), value, replaces }, &own, None);
            }
        }
        history
    }

    /// All that the services ask of a set of orders.
    fn answers(&self, set: &OrderSet) -> Value {
        let ids = |orders: &mut dyn Iterator<Item = &Order>| {
            Vec::from_iter(orders.map(|it| it.id.clone()))
        };
        let of_scope = |text| {
            let so_far = set.freezes_so_far(&scope(text));
            json!([so_far.latest, so_far.thawed_through, set.count_freezes(&scope(text))])
        };
        let of_token =
            |token| Vec::from_iter(set.revoking(token).map(|id| (id, set.is_freeze(id))));
        let last_drill = |passed: bool| {
            let drills = set.drills().filter(|it| it.1["passed"] == passed);
            drills.max_by_key(|it| it.0.terms.time).map(|it| it.0.id.clone())
        };
        json!({
            "standing": ids(&mut set.standing()),
            "guardrails": ids(&mut set.guardrails().map(|it| it.0)),
            "settings": ids(&mut set.settings().map(|it| it.0)),
            "histories": ([RUNG, tripwire::SETTING].map(|it| ids(&mut set.history_of(it)))),
            "drills": ([true, false].map(last_drill)),
            "scopes": SCOPES.map(of_scope),
            "tokens": Vec::from_iter(self.tokens.iter().step_by(7).map(of_token)),
        })
    }
}

fn prunes_for(set: &OrderSet) -> Vec<Order> {
    let lists = set.due_for_pruning().into_iter().enumerate();
    lists.map(|(at, orders)| order(1_000_000 + at, Action::Prune { orders }, &Scope::ALL)).collect()
}

#[test]
fn p5_pruning_changes_no_answer_whenever_it_arrives_and_whatever_is_sent_again() {
    for seed in 0..3 {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let history = History::random(&mut random);
        let (expected, prunes) = (history.answers(&history.whole), prunes_for(&history.whole));

        let mut pruned = history.whole.clone();
        for prune in &prunes {
            let Action::Prune { orders } = &prune.terms.action else { unreachable!() };
            assert!(pruned.agrees_with(orders), "seed {seed}");
            pruned.insert(prune.clone());
            // A newcomer may come after any of them.
            let newcomer = OrderSet::from_iter(pruned.iter().cloned());
            assert!(history.answers(&newcomer) == expected, "seed {seed}, after {}", prune.id);
        }
        assert!(prunes_for(&pruned).is_empty(), "seed {seed}");
        let is_gone = |it: &&Order| pruned.get(&it.id).is_none();
        let kinds = history.given.iter().filter(is_gone).map(|it| &it.terms.action);
        let kinds = std::collections::HashSet::<_>::from_iter(kinds.map(std::mem::discriminant));
        assert_eq!(kinds.len(), 6, "seed {seed}");
        assert!(history.given.iter().all(|it| !pruned.insert(it.clone())), "seed {seed}");
        assert!(history.answers(&pruned) == expected, "seed {seed}");

        let mut all = [history.given.clone(), prunes].concat();
        all.shuffle(&mut random);
        let shuffled = OrderSet::from_iter(all);
        assert!(history.answers(&shuffled) == expected, "seed {seed}");
        assert_eq!(shuffled.digest(), pruned.digest(), "seed {seed}");
    }
}

#[test]
fn c13_however_many_are_given_few_are_held_whole_and_every_list_fits_an_order() {
    let longest = scope(&vec!["x".repeat(64); 16].join("/"));
    for (own, most) in [(scope("a"), 2 * (256 + 250)), (longest, 2 * (256 + 10))] {
        let mut history = History::default();
        for _ in 0..2000 {
            let lifts = history.give(Action::Freeze, &own, None);
            history.give(Action::Thaw { lifts }, &own, None);
        }
        for prune in prunes_for(&history.whole) {
            assert!(serde_json::to_string(&prune.terms).unwrap().len() * 4 / 3 < 15 << 10);
            history.whole.insert(prune);
        }
        let gone = history.whole.archive(|_| true).len();
        let held = history.whole.iter().count();
        assert!((2 * 256..=most).contains(&held) && held + gone == 4000, "{held}, {gone}");
    }
}

#[test]
fn nothing_is_agreed_to_that_stands_or_would_let_something_stand_again() {
    let (mut history, own) = (History::default(), scope("a"));
    let set = |replaces: &[&OrderId]| Action::Set {
        setting: "spend".into(),
        value: json!(1),
        replaces: replaces.iter().copied().cloned().collect(),
    };
    let first = history.give(set(&[]), &own, None);
    let second = history.give(set(&[&first]), &own, None);
    let third = history.give(set(&[&second]), &own, None);
    let guardrail = history.give(Action::Guard { rules: json!({}) }, &own, None);
    let revocation = history.give(Action::Revoke { keys: Vec::new() }, &own, None);
    let standing = history.give(Action::Freeze, &own, None);
    let thawed = history.give(Action::Freeze, &own, None);
    history.give(Action::Thaw { lifts: thawed.clone() }, &own, None);

    let agrees = |list: Value| {
        history.whole.agrees_with(&serde_json::from_value::<Vec<Remnant>>(list).unwrap())
    };
    assert!(agrees(json!([[thawed, "a", 8], first, second])));
    for list in [
        json!([second]),
        json!([first, second, third]),
        json!([guardrail]),
        json!([revocation]),
        json!([[standing, "a", 8]]),
        json!([thawed]),
        json!([[thawed, "a"]]),
        json!([[thawed, "b", 8]]),
        json!([[thawed, "a", 1]]),
    ] {
        assert!(!agrees(list.clone()), "{list}");
    }
}
