//! The host matcher on seeded names, against an oracle that works on lists of labels.
#![cfg(test)]

use rand::{Rng, SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;
use redoubt_model::host::{Host, HostPattern};

/// Few and alike, so that near misses are common.
const LABELS: [&str; 6] = ["a", "b", "ab", "a-b", "corp", "xcorp"];
const ROUNDS: usize = 20_000;

fn labels(rng: &mut ChaCha8Rng) -> Vec<&'static str> {
    (0..rng.random_range(1..=3)).map(|_| *LABELS.choose(rng).unwrap()).collect()
}

/// In any case, with or without a final dot.
fn spelt(rng: &mut ChaCha8Rng, labels: &[&str]) -> String {
    let name = labels.join(".") + if rng.random() { "." } else { "" };
    name.chars().map(|c| if rng.random() { c.to_ascii_uppercase() } else { c }).collect()
}

#[test]
fn a_pattern_matches_exactly_the_names_that_its_labels_say() {
    let (mut rng, mut matched) = (ChaCha8Rng::seed_from_u64(1), 0);
    for _ in 0..ROUNDS {
        let (own, other, name) = (labels(&mut rng), labels(&mut rng), labels(&mut rng));
        let (below, star) = (rng.random::<bool>(), |below| if below { "*." } else { "" });
        let pattern: HostPattern =
            format!("{}{}", star(below), spelt(&mut rng, &own)).parse().unwrap();
        let other: HostPattern =
            format!("{}{}", star(rng.random()), other.join(".")).parse().unwrap();
        let host: Host = spelt(&mut rng, &name).parse().unwrap();

        let expected =
            if below { name.len() > own.len() && name.ends_with(&own) } else { name == own };
        assert_eq!(pattern.matches(&host), expected, "{pattern} on {host}");
        assert!(
            !(expected && other.matches(&host)) || pattern.overlaps(&other),
            "{pattern} and {other}"
        );
        assert_eq!(pattern.overlaps(&other), other.overlaps(&pattern));
        matched += usize::from(expected);
    }
    assert!(matched > ROUNDS / 100);
}

#[test]
fn any_text_is_refused_or_has_one_plain_spelling() {
    let pieces = [
        "a", "B", ".", "*", "-", "0", "0x", "127", ":", "[", "]", "@", "/", "%", " ", "\0", "é",
        "。", "ａ", "xn--",
    ];
    let (mut rng, mut accepted) = (ChaCha8Rng::seed_from_u64(2), 0);
    for _ in 0..ROUNDS {
        let text: String =
            (0..rng.random_range(0..7)).map(|_| *pieces.choose(&mut rng).unwrap()).collect();
        let Ok(host) = text.parse::<Host>() else { continue };
        assert_eq!(host.to_string().parse().as_ref(), Ok(&host), "{text:?}");
        if let Host::Name(name) = &host {
            let plain = |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit() || b".-_".contains(&b);
            assert!(name.bytes().all(plain), "{text:?} became {name:?}");
        }
        accepted += 1;
    }
    assert!(accepted > ROUNDS / 100);
}
