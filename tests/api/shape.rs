//! What each crate must not know, and that the promises cite real tests.

use std::{collections::BTreeSet, process::Command};

use redoubt_model::identity::Service;

use crate::deployment::repository;

/// Every crate that `package` links, at any depth.
fn links(package: &str) -> BTreeSet<String> {
    let tree = ["tree", "--offline", "--edges", "normal", "--prefix", "none", "--package", package];
    let listed = Command::new(env!("CARGO")).args(tree).current_dir(repository()).output().unwrap();
    assert!(listed.status.success(), "{listed:?}");
    String::from_utf8(listed.stdout)
        .unwrap()
        .lines()
        .skip(1)
        .filter_map(|line| Some(line.split(' ').next()?.to_owned()))
        .collect()
}

#[test]
fn no_service_links_another_and_only_those_that_store_link_sqlx() {
    let crates = Service::ALL.map(|service| format!("redoubt-{service}"));
    assert!(
        crates.iter().all(|it| !links("redoubt-pi").contains(it))
            && !links("redoubt-rig").contains("tokio")
    );
    for (service, name) in Service::ALL.iter().zip(&crates) {
        let links = links(name);
        assert!(crates.iter().all(|other| !links.contains(other)), "{name}");
        assert_eq!(
            links.contains("sqlx"),
            matches!(service, Service::Ledger | Service::Release | Service::Quota),
            "{name}"
        );
    }
}

#[test]
fn every_test_that_the_guarantees_cite_exists() {
    let read = |path: &std::path::Path| std::fs::read_to_string(path).unwrap_or_default();
    let files = ["tests", "services"]
        .into_iter()
        .flat_map(|folder| walkdir::WalkDir::new(repository().join(folder)));
    let source: String = files.map(|file| read(file.unwrap().path())).collect();
    let guarantees = read(&repository().join("docs/guarantees.md"));
    let cited: Vec<_> =
        guarantees.lines().filter_map(|line| line.strip_prefix("- `")?.strip_suffix('`')).collect();
    assert!(cited.len() > 30);
    for name in cited {
        assert!(source.contains(&format!(" {name}(")), "{name}");
    }
}

#[test]
fn the_model_knows_no_runtime_and_there_is_one_crypto_provider() {
    assert!(
        ["tokio", "tonic", "prost", "sqlx"]
            .iter()
            .all(|name| !links("redoubt-model").contains(*name))
    );
    let all = links("redoubt-cli");
    assert!(all.contains("aws-lc-rs") && !all.contains("ring") && !all.contains("openssl"));
}
