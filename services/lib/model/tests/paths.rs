//! The path matcher, against the ways in which origins read a path.
#![cfg(test)]

use percent_encoding::percent_decode_str;
use rand::{Rng, SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;
use redoubt_model::path::{PathPattern, Readings};

const PIECES: [&str; 22] = [
    "/", "/", "/", "//", "api", "api", "admin", "ADMIN", "%61pi", "%61dmin", "a", ".", "..", "%2e",
    "%2E", "%252e", "%2f", "%252F", "\\", "%5c", ";x", "%",
];

fn paths(seed: u64) -> impl Iterator<Item = String> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    (0..20_000).map(move |_| {
        let start = *["/", "/api/", "/api/admin"].choose(&mut random).unwrap();
        (0..random.random_range(0..6))
            .fold(start.to_owned(), |path, _| path + PIECES.choose(&mut random).unwrap())
    })
}

/// What an origin makes of a path, with the habits that the bits of `habits` give it.
fn as_read(path: &str, habits: u8) -> String {
    let has = |bit: u8| habits >> bit & 1 == 1;
    let decode = |text: String| percent_decode_str(&text).decode_utf8_lossy().into_owned();
    let mut text = (0..habits & 3).fold(path.to_owned(), |text, _| decode(text));
    if has(2) {
        text = text.replace('\\', "/");
    }
    let mut segments = Vec::new();
    for segment in text[1..].split('/') {
        match if has(3) { segment.split(';').next().unwrap() } else { segment } {
            "." => {}
            ".." => drop(segments.pop()),
            "" if has(4) => {}
            name => segments.push(name),
        }
    }
    format!("/{}/", segments.join("/"))
}

#[test]
fn what_is_granted_stays_inside_the_grant_for_every_origin() {
    let (pattern, mut granted): (PathPattern, _) = ("/api/*".parse().unwrap(), 0);
    for path in paths(1).filter(|path| pattern.grants(&Readings::of(path))) {
        for habits in 0..32 {
            // Every origin decodes letters.
            assert!(
                as_read(&path, habits).replace("%61", "a").starts_with("/api/"),
                "{path} with {habits}"
            );
        }
        assert!(pattern.restricts(&Readings::of(&path)), "{path}");
        granted += 1;
    }
    let escapes =
        |path: &String| path.starts_with("/api/") && !as_read(path, 31).starts_with("/api/");
    assert!(granted > 1000 && paths(1).filter(escapes).count() > 20);
}

#[test]
fn no_spelling_gets_past_a_restriction() {
    let (pattern, mut spared): (PathPattern, _) = ("/api/admin/*".parse().unwrap(), 0);
    for path in paths(2).filter(|path| !pattern.restricts(&Readings::of(path))) {
        for habits in 0..32 {
            assert!(
                !as_read(&path, habits).to_lowercase().starts_with("/api/admin/"),
                "{path} with {habits}"
            );
        }
        spared += 1;
    }
    assert!(spared > 1000);
}

#[test]
fn a_slash_hidden_in_a_parameter_is_ambiguous() {
    assert!(
        Readings::of("/admin;%2Fx/delete").ambiguous && !Readings::of("/admin;x/a%2Fb").ambiguous
    );
}

#[test]
fn a_pattern_means_what_it_says() {
    let grants =
        |pattern: &str, path| pattern.parse::<PathPattern>().unwrap().grants(&Readings::of(path));
    assert!(
        grants("/v1/*", "/v1/a/b") && grants("/*/x", "/a/x") && grants("/p/a%2fb/*", "/p/a%2Fb/c")
    );
    assert!(
        !grants("/v1/*", "/v1")
            && !grants("/v1", "/v1/")
            && !grants("/v1", "/V1")
            && !grants("/*.txt", "/secret;.txt")
    );
    for wrong in ["v1", "https://a.test/v1", "/a?b", "/a/../b", "/a b", "/%2A"] {
        assert!(wrong.parse::<PathPattern>().is_err(), "{wrong}");
    }
}
