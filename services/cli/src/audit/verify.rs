//! `audit verify`. The checking happens here, so the ledger service need not be trusted.

use std::{io, path::Path};

use anyhow::{Context, Result, anyhow, ensure};
use redoubt_chassis::{
    config::Config, cosignature::WitnessKey, files, home::Home, webhook::Sender,
};
use redoubt_ledger::{
    checkpoint::{Checkpoint, LedgerKey},
    verify::{Fault, Verifier},
};
use redoubt_model::url::Url;
use redoubt_proto::{ExportRequest, Row};
use serde_json::{Value, json};

use super::{bundle, export::Export, own_key, progress};
use crate::{
    args::VerifyArgs,
    client::Client,
    print::{self, Printer, count},
};

const TAMPERED: u8 = 1;
const UNSUPPORTED: u8 = 3;

/// All that a check believes.
pub struct Trusted {
    pub key: LedgerKey,
    /// Each with the name of where it was kept.
    pub earlier: Vec<(String, Checkpoint)>,
    witnesses: Vec<WitnessKey>,
}

#[derive(Default)]
pub struct Verified {
    pub records: u64,
    pub erased: u64,
    /// One past the last record's index.
    pub end: u64,
    pub latest: Option<Checkpoint>,
    /// For a part, what the ledger says that it is.
    pub selection: Option<Value>,
    pub witnessed: Vec<Value>,
}

impl Verified {
    pub fn count(&mut self, row: &Row) {
        (self.records, self.end, self.erased) =
            (self.records + 1, self.end + 1, self.erased + u64::from(row.erased_by.is_some()));
    }
}

impl Trusted {
    /// Those by witnesses that the caller did not name show nothing, and are passed over.
    pub fn take_cosigned(&mut self, notes: &[String]) -> Result<()> {
        for witness in &self.witnesses {
            for note in notes.iter().filter(|it| witness.cosigned(it).is_some()) {
                let name = format!("what the witness {} cosigned", witness.name);
                self.earlier.push((name.clone(), self.key.open(note).context(name)?));
            }
        }
        Ok(())
    }

    /// Takes `KEY`, or `KEY@URL` and then asks it.
    async fn add_witness(&mut self, text: &str) -> Result<()> {
        let (key, url) = text
            .split_once("@http")
            .map_or((text, None), |(key, rest)| (key, Some(format!("http{rest}"))));
        let witness = WitnessKey::try_from(key.to_owned()).map_err(|fault| anyhow!(fault))?;
        self.witnesses.push(witness.clone());
        let Some(url) =
            url.map(|it| it.parse::<Url>()).transpose().map_err(|fault| anyhow!(fault))?
        else {
            return Ok(());
        };
        let request = http::Request::get(format!(
            "{}/{}/checkpoint",
            url.target.trim_end_matches('/'),
            redoubt_model::digest(self.key.origin())
        ));
        let (status, note) =
            Sender::new(&Config::load(&Home::from_env()?)?)?.send(&url, request, "").await?;
        let note = String::from_utf8_lossy(&note).into_owned();
        ensure!(
            status == 200 && witness.cosigned(&note).is_some(),
            "it has cosigned nothing of this ledger with that key (it answered {status})"
        );
        self.take_cosigned(&[note])
    }

    /// A witness that is asked long after an export has seen more than the bundle can be compared with.
    pub fn require_reach(&self, size: u64) -> Result<()> {
        let ahead = self.witnesses.iter().find(|own| {
            self.earlier.iter().any(|(_, it)| it.size > size && own.cosigned(&it.note).is_some())
        });
        ahead.map_or(Ok(()), |it| Err(anyhow!("{} has cosigned more than this bundle holds, which is either older or cut; export it again, or give the key without a URL", it.name)))
    }

    /// Once the history is known to contain all of `earlier`.
    pub fn conclude(self, mut verified: Verified) -> Result<Verified> {
        for witness in &self.witnesses {
            let cosigned = self
                .earlier
                .iter()
                .filter_map(|(_, it)| Some((it.size, witness.cosigned(&it.note)?)))
                .max();
            let reason = format!(
                "the witness {} has not cosigned this history; ask it, with --witness KEY@URL",
                witness.name
            );
            let (size, time) = cosigned.ok_or(Fault::Tampered {
                first: 0,
                last: verified.end.saturating_sub(1),
                reason,
            })?;
            verified.witnessed.push(json!({ "witness": witness.name, "size": size, "time": time, "covers_all": size >= verified.end }));
        }
        Ok(verified)
    }
}

/// The error is a `Fault` if the check was made and failed.
async fn check_live(mut trusted: Trusted) -> Result<Verified> {
    let client = Client::open(Home::from_env()?)?;
    // Each verification leaves its checkpoint for the next, so this CLI is a witness too.
    let (own, key) = (client.state("checkpoint"), trusted.key.clone());
    if let Some(note) = files::read_if_present(&own)? {
        trusted.earlier.push((
            "the checkpoint of the last verification".into(),
            key.open(&note).with_context(|| own.display().to_string())?,
        ));
    }
    let mut export = Export::open(&client, ExportRequest::default()).await?;
    if let Some(note) = &export.head.kept_checkpoint {
        trusted.earlier.push((
            "the checkpoint kept outside Postgres".into(),
            key.open(note).context("the ledger's checkpoint")?,
        ));
    }
    trusted.take_cosigned(&export.head.cosigned)?;
    let (mut verifier, mut seen, progress) = (
        Verifier::new(key, trusted.earlier.clone()),
        Verified::default(),
        progress::bar(export.head.size),
    );
    while let Some(row) = export.next().await? {
        verifier.push(&row)?;
        seen.count(&row);
        progress.inc(1);
    }
    let verified =
        trusted.conclude(Verified { latest: verifier.finish(export.head.size)?, ..seen })?;
    if let Some(Err(error)) =
        verified.latest.as_ref().map(|latest| files::replace(&own, &latest.note))
    {
        print::note(&format!("{error:#}"));
    }
    Ok(verified)
}

/// Whoever rewrote the rest could have kept a cosignature from before it.
fn require_witnessed(verified: Verified) -> Result<Verified> {
    match verified.witnessed.iter().find(|it| it["covers_all"] != true) {
        Some(it) => Err(anyhow!(
            "it is not shown to be true: {} cosigned only the ledger's first {} records, and this has later ones",
            it["witness"],
            it["size"]
        )),
        None => Ok(verified),
    }
}

fn show(
    Verified { records, erased, latest, selection, witnessed, .. }: Verified,
    out: Printer,
) -> io::Result<()> {
    let root = latest
        .as_ref()
        .map(|it| format!(", under the signed root {}", it.root))
        .unwrap_or_default();
    let mut lines = vec![format!("Verified: {} intact{root}", count(records as usize, "record"))];
    lines.extend((erased > 0).then(|| format!("The content of {erased} is erased.")));
    lines.extend(selection.iter().map(|it| format!("This is a part of the ledger. That no record of its selection is left out is only the ledger's signed word: {it}")));
    for it in &witnessed {
        let rest = if it["covers_all"] == true { "" } else { ", AND NOT THE REST" };
        lines.push(format!(
            "{} cosigned the ledger's first {} records at {}{rest}.",
            print::cell(&it["witness"]),
            it["size"],
            print::cell(&it["time"])
        ));
    }
    let json = json!({ "ok": true, "records": records, "checkpoint": latest.map(|it| it.note), "erased": erased, "selection": selection, "witnessed": witnessed });
    out.result(json, || lines.join("\n"))
}

/// Mends what an editor or a mail client does to a checkpoint's line ends.
pub fn read_checkpoint(key: &LedgerKey, path: &Path) -> Result<(String, Checkpoint)> {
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
        Some(key) => LedgerKey::parse(key).context("--key names no file")?,
        None => own_key().context("give the ledger's public key with --key")?,
    };
    let earlier =
        args.checkpoint.iter().map(|path| read_checkpoint(&key, path)).collect::<Result<_>>()?;
    let mut trusted = Trusted { key, earlier, witnesses: Vec::new() };
    for witness in &args.witness {
        trusted.add_witness(witness).await.context("--witness")?;
    }
    let checked = match &args.bundle {
        Some(path) => {
            if args.checkpoint.is_empty() && args.witness.is_empty() {
                print::note(
                    "with no --checkpoint or --witness, a lost tail or a history signed anew cannot be seen",
                );
            }
            bundle::check(path, trusted).and_then(require_witnessed)
        }
        None => check_live(trusted).await,
    };
    let fault = match checked {
        Ok(verified) => return Ok(show(verified, out).map(|()| 0)?),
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
