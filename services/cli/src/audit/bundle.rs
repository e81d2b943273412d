//! Checks a bundle, whole or a part, with no server.

use std::{
    fs::File,
    io::{BufRead, BufReader, Read},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use redoubt_ledger::{
    bundle::{FORMAT, Header, Line, MAX_LINE_BYTES, PLAIN_FORMAT, Trailer},
    excerpt,
    verify::{Fault, Verifier, at},
};
use redoubt_proto::Row;

use super::{
    progress,
    verify::{Trusted, Verified},
};

struct Lines(BufReader<File>, indicatif::ProgressBar);

impl Lines {
    fn next(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            let mut line = Vec::new();
            if self.0.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? == 0 {
                return Ok(None);
            }
            self.1.inc(line.len() as u64);
            if !line.trim_ascii().is_empty() {
                return Ok(Some(line));
            }
        }
    }
}

/// With its place, if it has one. `index` is where it was expected.
fn read(line: &[u8], index: u64) -> Result<(Option<u64>, Row), Fault> {
    let read = || {
        serde_json::from_slice::<Line>(line)
            .map_err(Into::into)
            .and_then(|it| anyhow::Ok((it.place, it.try_into()?)))
    };
    read().map_err(|error| at(index, format!("its line is cut or altered: {error}")))
}

fn check_part(mut lines: Lines, header: &Header, note: &str, trusted: Trusted) -> Result<Verified> {
    let tree = trusted.key.open(note).map_err(|error| at(0, format!("bad checkpoint: {error}")))?;
    let mut verifier = excerpt::Verifier::new(tree.clone());
    for (name, earlier) in &trusted.earlier {
        let proof = header.proof_from(earlier.size).or((earlier.size == tree.size).then(Vec::new));
        verifier.extends(name, earlier, &proof.with_context(|| format!("this bundle has no proof that it extends {name}; export it again, with --checkpoint"))?)?;
    }
    let mut seal = None;
    while let Some(line) = lines.next()? {
        ensure!(seal.is_none(), at(verifier.next(), "a line follows the seal"));
        if let Ok(Trailer { seal: note }) = serde_json::from_slice(&line) {
            seal = Some(note);
            continue;
        }
        let (place, row) = read(&line, verifier.next())?;
        let last = (row.index.max(1) as u64 - 1).max(verifier.next());
        ensure!(
            place == Some(verifier.records()),
            Fault::Tampered {
                first: verifier.next(),
                last,
                reason: format!("a line is missing or moved before that of record {}", row.index)
            }
        );
        verifier.push(&row)?;
    }
    let selection = Some(verifier.finish(&trusted.key, seal.as_deref())?);
    trusted.conclude(Verified {
        records: verifier.records(),
        erased: verifier.erased,
        end: verifier.next(),
        latest: Some(tree),
        selection,
        ..Verified::default()
    })
}

pub fn check(path: &Path, mut trusted: Trusted) -> Result<Verified> {
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    let progress = progress::bar(file.metadata()?.len());
    let mut lines = Lines(BufReader::new(file), progress);
    let first = lines.next()?.unwrap_or_default();
    let header: Header =
        serde_json::from_slice(first.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&first))
            .with_context(|| {
                format!("{} is not a bundle from `redoubt audit export`", path.display())
            })?;
    ensure!(
        [PLAIN_FORMAT, FORMAT].contains(&header.redoubt_bundle),
        Fault::Unsupported { index: 0, version: header.redoubt_bundle }
    );
    ensure!(
        header.key == trusted.key.text(),
        "this bundle is from another ledger than the key's; give that ledger's key with --key"
    );
    trusted.require_reach(header.records)?;
    trusted.take_cosigned(&header.cosigned)?;
    if let Some(note) = &header.checkpoint {
        return check_part(lines, &header, note, trusted);
    }
    let (mut verifier, mut seen) =
        (Verifier::new(trusted.key.clone(), trusted.earlier.clone()), Verified::default());
    while let Some(line) = lines.next()? {
        let (_, row) = read(&line, seen.records)?;
        verifier.push(&row)?;
        seen.count(&row);
    }
    trusted.conclude(Verified { latest: verifier.finish(header.records)?, ..seen })
}
