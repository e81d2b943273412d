//! The record, for elsewhere: as a bundle, as a file of rows, or as a feed.

use std::{
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use redoubt_audit::{Entry, formats};
use redoubt_chassis::{files, within};
use redoubt_ledger::bundle::{Header, Line, Trailer};
use redoubt_proto::{
    ExportRequest, ExportResponse, QueryRequest, Row,
    export_response::{Head, Item},
};
use serde_json::json;
use tonic::Streaming;

use super::{log::Entries, own_key, verify::read_checkpoint};
use crate::{
    args::Format,
    client::{Client, PATIENT},
    print::{Printer, count, inert_json},
};

const ROW_LIMIT: Duration = Duration::from_secs(90);
/// A feed saves its place after so many records, and whenever it has been idle for so long.
const SAVE_EVERY: u64 = 1000;
const IDLE: Duration = Duration::from_millis(200);

/// The ledger, or a part of it, up to one pinned head.
pub struct Export {
    pub head: Head,
    items: Streaming<ExportResponse>,
    seal: Option<String>,
}

impl Export {
    pub async fn open(client: &Client, request: ExportRequest) -> Result<Self> {
        let is_a_part = request.query.is_some();
        let mut items =
            within(PATIENT, client.ledger().await.export(client.sign("Ledger/Export", request)?))
                .await?;
        let Some(Item::Head(head)) = Self::item(&mut items).await? else {
            bail!("the ledger sent no head")
        };
        ensure!(
            is_a_part == head.checkpoint.is_some(),
            "this ledger is of an older Redoubt, which exports only its whole self"
        );
        Ok(Self { head, items, seal: None })
    }

    async fn item(items: &mut Streaming<ExportResponse>) -> Result<Option<Item>> {
        let next = tokio::time::timeout(ROW_LIMIT, items.message())
            .await
            .context("the ledger stopped answering")??;
        Ok(next.and_then(|response| response.item))
    }

    pub async fn next(&mut self) -> Result<Option<Row>> {
        match Self::item(&mut self.items).await? {
            Some(Item::Row(row)) => return Ok(Some(row)),
            Some(Item::Head(_)) => bail!("the ledger sent a second head"),
            Some(Item::Seal(seal)) => self.seal = Some(seal),
            None => {}
        }
        Ok(None)
    }

    async fn write(mut self, to: &mut impl Write) -> Result<u64> {
        writeln!(to, "{}", serde_json::to_string(&Header::new(&self.head, own_key()?.text()))?)?;
        let mut records = 0;
        while let Some(row) = self.next().await? {
            let mut line = Line::from(row);
            line.place = self.head.checkpoint.as_ref().map(|_| records);
            writeln!(to, "{}", serde_json::to_string(&line)?)?;
            records += 1;
        }
        self.seal.map(|seal| writeln!(to, "{}", json!(Trailer { seal }))).transpose()?;
        Ok(records)
    }
}

fn row(entry: &Entry, format: Format) -> String {
    match format {
        Format::Csv => formats::csv(entry) + "\r",
        Format::Ocsf => inert_json(&formats::ocsf(entry)),
        Format::Jsonl | Format::Bundle => inert_json(&entry.to_json()),
    }
}

async fn write(
    client: &Client,
    (query, earlier): (QueryRequest, Vec<u64>),
    format: Format,
    to: impl Write,
) -> Result<u64> {
    let (mut to, mut records) = (BufWriter::new(to), 0);
    if format == Format::Bundle {
        let query = Some(query).filter(|it| *it != QueryRequest::default());
        records =
            Export::open(client, ExportRequest { query, earlier }).await?.write(&mut to).await?;
    } else {
        let mut entries = Entries::open(client, query).await?;
        if format == Format::Csv {
            writeln!(to, "{}\r", formats::CSV_COLUMNS.join(","))?;
        }
        while let Some(entry) = entries.next().await? {
            writeln!(to, "{}", row(&entry, format))?;
            records += 1;
        }
    }
    to.flush()?;
    Ok(records)
}

pub async fn export(
    client: &Client,
    query: QueryRequest,
    checkpoints: &[PathBuf],
    (format, output): (Format, Option<PathBuf>),
    out: Printer,
) -> Result<()> {
    let earlier = checkpoints
        .iter()
        .map(|it| Ok(read_checkpoint(&own_key()?, it)?.1.size))
        .collect::<Result<_>>()?;
    let Some(path) = output else {
        return write(client, (query, earlier), format, io::stdout()).await.map(drop);
    };
    let mut output = crate::output::Output::to(&path)?;
    let records = write(client, (query, earlier), format, &mut output.file).await?;
    output.finish()?;
    let path = path.to_string_lossy();
    Ok(out.result(json!({ "bundle": path, "records": records }), || {
        format!("{path} holds {}.", count(records as usize, "record"))
    })?)
}

/// The place is saved after its records are written, so a crash can repeat some, and loses none.
pub async fn feed(
    client: &Client,
    query: QueryRequest,
    cursor: &Path,
    format: Format,
) -> Result<()> {
    ensure!(matches!(format, Format::Jsonl | Format::Ocsf), "a feed is in ocsf or jsonl");
    let mut place =
        files::read_if_present(cursor)?.unwrap_or_else(|| format!("{} 0 -\n", client.deployment));
    let mut next = match place.split_whitespace().collect::<Vec<_>>()[..] {
        [deployment, next, _] if deployment == client.deployment => next.parse::<u64>().ok(),
        _ => None,
    }
    .with_context(|| {
        format!("{} is no cursor of this deployment's; name another file", cursor.display())
    })?;
    let after = |entry: &Entry| {
        format!(
            "{} {} {}\n",
            client.deployment,
            entry.index + 1,
            redoubt_model::digest(&entry.record.id)
        )
    };
    if let Some(index) = next.checked_sub(1) {
        let last = Entries::open(
            client,
            QueryRequest { first: Some(index), last: Some(index), ..QueryRequest::default() },
        )
        .await?
        .next()
        .await?;
        ensure!(
            last.is_some_and(|it| after(&it) == place),
            "record {index} is no longer the one that was fed last, as after a restore; remove {} to feed everything again",
            cursor.display()
        );
    }
    let (mut saved, save) = (next, |place: &str| files::replace(cursor, place));
    save(&place)?;
    let mut entries = Entries::open(client, QueryRequest { first: Some(next), ..query }).await?;
    loop {
        match tokio::time::timeout(IDLE, entries.next()).await {
            Ok(Ok(Some(entry))) => {
                writeln!(io::stdout(), "{}", row(&entry, format))?;
                (next, place) = (entry.index + 1, after(&entry));
                if next.abs_diff(saved) < SAVE_EVERY {
                    continue;
                }
            }
            Ok(ended) => return save(&place).and(ended.map(drop)),
            Err(_) if next == saved => continue,
            Err(_) => {}
        }
        save(&place)?;
        saved = next;
    }
}
