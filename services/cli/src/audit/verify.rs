//! `audit verify`. The checking happens here, so the ledger service need not be trusted.

use std::{
    fs::File,
    io::{BufRead, BufReader, Read},
    path::Path,
};

use anyhow::{Context, Result};
use redoubt_chassis::{files, home::Home};
use redoubt_ledger::{
    bundle::{FORMAT, Header, Line, MAX_LINE_BYTES},
    checkpoint::{Checkpoint, LedgerKey},
    verify::{Fault, Verifier},
};
use serde_json::json;

use super::{Export, own_key};
use crate::{
    args::VerifyArgs,
    client::Client,
    print::{self, Printer, count},
};

const TAMPERED: u8 = 1;
const UNSUPPORTED: u8 = 3;

type Earlier = Vec<(String, Checkpoint)>;

/// The error is a `Fault` if the check was made and failed.
async fn check_live(key: LedgerKey, mut earlier: Earlier) -> Result<Option<Checkpoint>> {
    let client = Client::open(Home::from_env()?)?;
    // Each verification leaves its checkpoint for the next, so this CLI is a witness too.
    let own = client.state("checkpoint");
    if let Some(note) = files::read_if_present(&own)? {
        earlier.push((
            "the checkpoint of the last verification".into(),
            key.open(&note).with_context(|| own.display().to_string())?,
        ));
    }
    let mut export = Export::open(&client).await?;
    if let Some(note) = &export.head.kept_checkpoint {
        earlier.push((
            "the checkpoint kept outside Postgres".into(),
            key.open(note).context("the ledger's checkpoint")?,
        ));
    }
    let mut verifier = Verifier::new(key, earlier);
    while let Some(row) = export.next().await? {
        verifier.push(&row)?;
    }
    let latest = verifier.finish(export.head.size)?;
    if let Some(Err(error)) = latest.as_ref().map(|latest| files::replace(&own, &latest.note)) {
        print::note(&format!("{error:#}"));
    }
    Ok(latest)
}

fn check_bundle(path: &Path, key: LedgerKey, earlier: Earlier) -> Result<Option<Checkpoint>> {
    let mut file = BufReader::new(
        File::open(path).with_context(|| format!("cannot read {}", path.display()))?,
    );
    let mut next_line = || loop {
        let mut line = Vec::new();
        if file.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? == 0 {
            return anyhow::Ok(None);
        }
        if !line.trim_ascii().is_empty() {
            return Ok(Some(line));
        }
    };
    let first = next_line()?.unwrap_or_default();
    let header: Header =
        serde_json::from_slice(first.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&first))
            .with_context(|| {
                format!("{} is not a bundle from `redoubt audit export`", path.display())
            })?;
    if header.redoubt_bundle != FORMAT {
        return Err(Fault::Unsupported { index: 0, version: header.redoubt_bundle }.into());
    }
    anyhow::ensure!(
        header.key == key.text(),
        "this bundle is from another ledger than the key's; give that ledger's key with --key"
    );
    let (mut verifier, mut index) = (Verifier::new(key, earlier), 0);
    while let Some(line) = next_line()? {
        let row =
            serde_json::from_slice::<Line>(&line).map_err(Into::into).and_then(TryInto::try_into);
        let unreadable = |error: anyhow::Error| Fault::Tampered {
            first: index,
            last: index,
            reason: format!("its line is cut or altered: {error}"),
        };
        verifier.push(&row.map_err(unreadable)?)?;
        index += 1;
    }
    Ok(verifier.finish(header.records)?)
}

/// Mends what an editor or a mail client does to a checkpoint's line ends.
fn read_checkpoint(key: &LedgerKey, path: &Path) -> Result<(String, Checkpoint)> {
    let text = files::read(path)?;
    let note: String = text
        .trim_start_matches('\u{feff}')
        .trim()
        .lines()
        .map(|line| format!("{}\n", line.trim_end()))
        .collect();
    let name = format!("the checkpoint in {}", path.display());
    Ok((name.clone(), key.open(&note).context(name)?))
}

pub async fn verify(args: VerifyArgs, out: Printer) -> Result<u8> {
    let key = match &args.key {
        Some(key) if Path::new(key).is_file() => LedgerKey::parse(&files::read(key.as_ref())?)?,
        Some(key) => LedgerKey::parse(key)?,
        None => own_key().context("give the ledger's public key with --key")?,
    };
    let earlier =
        args.checkpoint.iter().map(|path| read_checkpoint(&key, path)).collect::<Result<_>>()?;
    let checked = match &args.bundle {
        Some(path) => {
            if args.checkpoint.is_empty() {
                print::note(
                    "with no --checkpoint, a lost tail or a history signed anew cannot be seen",
                );
            }
            check_bundle(path, key, earlier)
        }
        None => check_live(key, earlier).await,
    };
    let fault = match checked {
        Ok(latest) => {
            let records = latest.as_ref().map_or(0, |latest| latest.size);
            let note = latest.as_ref().map(|latest| &latest.note);
            let json = json!({ "ok": true, "records": records, "checkpoint": note });
            let root = latest
                .map(|latest| format!(", under the signed root {}", latest.root))
                .unwrap_or_default();
            out.result(json, || {
                format!("Verified: {} intact{root}", count(records as usize, "record"))
            })?;
            return Ok(0);
        }
        Err(error) => error.downcast::<Fault>()?,
    };
    let (code, json, word) = match &fault {
        Fault::Tampered { first, last, reason } => (
            TAMPERED,
            json!({
                "ok": false, "fault": "tampered", "reason": reason,
                "first_bad_index": first, "last_suspect_index": last,
            }),
            "TAMPERED",
        ),
        Fault::Unsupported { index, version } => (
            UNSUPPORTED,
            json!({ "ok": false, "fault": "unsupported", "index": index, "version": version }),
            "Unsupported",
        ),
    };
    let _ = out.result(json, || format!("{word}: {fault}"));
    Ok(code)
}
