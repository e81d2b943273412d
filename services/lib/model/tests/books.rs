//! The books, under seeded interleavings of doors that reserve, settle and die.

#![cfg(test)]

use jiff::Timestamp;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use redoubt_model::budget::{Ask, Books, Budget, Held, Line, Measure, Window};

fn budget(scope: &str, per: Window, limit: u64) -> Budget {
    Budget { scope: scope.parse().unwrap(), measure: Measure::Spend, per, limit }
}

fn at(text: &str) -> Timestamp {
    text.parse().unwrap()
}

/// Whether any account passed its limit.
fn simulate(seed: u64, regardless: bool) -> bool {
    let (mut random, mut books, mut now) =
        (ChaCha8Rng::seed_from_u64(seed), Books::default(), at("2026-01-31T23:59:00Z"));
    let (mut holds, mut bill) = (Vec::<Held>::new(), 0);
    let shared = [budget("/", Window::Total, 50_000), budget("a", Window::Minute, 9000)];
    for _ in 0..600 {
        now += std::time::Duration::from_millis(random.random_range(0..900));
        if holds.is_empty() || random.random_bool(0.55) {
            let (base, per_million_units) =
                (random.random_range(0..300), random.random_range(0..3_000_000));
            let own = budget(&format!("a/{}", random.random_range(0..4)), Window::Total, 20_000);
            let lines = shared
                .iter()
                .cloned()
                .chain([own])
                .map(|budget| Line { budget, base, per_million_units })
                .collect();
            let ask = Ask {
                lines,
                least: 1,
                enough: random.random_range(0..50),
                most: random.random_range(1..900),
                is_block: random.random(),
                regardless,
            };
            if let Ok((units, held)) = books.reserve(&ask, now) {
                assert!((ask.least..=ask.most).contains(&units), "seed {seed}");
                holds.push(held);
            }
            continue;
        }
        let held = holds.swap_remove(random.random_range(0..holds.len()));
        if random.random_bool(0.1) {
            bill += books.expire(&held)[&Measure::Spend];
            continue;
        }
        let used = random.random_range(0..=held[0].1);
        books.settle(&held, &[(Measure::Spend, used)].into(), false);
        bill += used;
    }
    let total = books.0.values().next().unwrap();
    assert_eq!(
        (total.spent, total.held),
        (bill, holds.iter().map(|it| it[0].1).sum()),
        "seed {seed}"
    );
    books.0.values().any(|it| it.peak > it.limit)
}

#[test]
fn p7_no_interleaving_passes_a_limit_and_the_books_balance() {
    assert!((0..100).all(|seed| !simulate(seed, false)));
    assert!((0..10).all(|seed| simulate(seed, true)));
}

#[test]
fn a_call_is_capped_to_what_is_left_and_waits_rather_than_take_a_sliver() {
    let (mut books, now) = (Books::default(), at("2026-01-01T00:00:00Z"));
    let line =
        Line { budget: budget("a", Window::Total, 1000), base: 100, per_million_units: 2_000_000 };
    let ask =
        |enough, most| Ask { lines: vec![line.clone()], least: 1, enough, most, ..Ask::default() };
    let (units, first) = books.reserve(&ask(300, 390), now).unwrap();
    assert_eq!((units, first[0].1), (390, 880));
    assert!(books.reserve(&ask(300, 390), now).unwrap_err().is_busy);
    books.settle(&first, &[(Measure::Spend, 800)].into(), false);
    let (units, second) = books.reserve(&ask(300, 390), now).unwrap();
    books.expire(&second);
    assert!(units == 50 && !books.reserve(&ask(0, 390), now).unwrap_err().is_busy);
}

#[test]
fn a_call_that_is_not_alone_leaves_room_for_the_next() {
    let lines = vec![Line::counting(budget("a", Window::Total, 1000))];
    let (mut books, ask) =
        (Books::default(), Ask { lines, least: 1, enough: 40, most: 600, ..Ask::default() });
    let units = [(); 5].map(|()| books.reserve(&ask, at("2026-01-01T00:00:00Z")).unwrap().0);
    assert_eq!(units, [600, 200, 100, 50, 40]);
}

#[test]
fn the_end_of_a_rate_is_waited_out_and_cuts_no_answer_short() {
    let line = Line { base: 100, ..Line::counting(budget("a", Window::Minute, 1000)) };
    let (mut books, ask) = (
        Books::default(),
        Ask { lines: vec![line], least: 1, enough: 4096, most: 700, ..Ask::default() },
    );
    let (_, held) = books.reserve(&ask, at("2026-01-01T00:00:00Z")).unwrap();
    books.expire(&held);
    assert_eq!(
        books.reserve(&ask, at("2026-01-01T00:00:59Z")).unwrap_err().resets_in_ms,
        Some(1000)
    );
    assert_eq!(books.reserve(&ask, at("2026-01-01T00:01:00Z")).unwrap().0, 700);
}

#[test]
fn windows_end_by_the_calendar() {
    let ends = [Window::Second, Window::Day, Window::Month]
        .map(|it| it.end(at("2028-02-28T23:59:58.5Z")).unwrap().to_string());
    assert_eq!(ends, ["2028-02-28T23:59:59Z", "2028-02-29T00:00:00Z", "2028-03-01T00:00:00Z"]);
    assert_eq!(Window::Month.end(at("2026-12-01T00:00:00Z")), Some(at("2027-01-01T00:00:00Z")));
}
