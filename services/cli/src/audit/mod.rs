//! Reading, exporting and checking the ledger.

mod log;
mod verify;

use std::{
    io::{self, BufWriter, Write},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use redoubt_chassis::{home::Home, trust::Trust, within};
use redoubt_ledger::{
    bundle::{FORMAT, Header, Line},
    checkpoint::LedgerKey,
};
use redoubt_proto::{
    ExportRequest, ExportResponse, Row,
    export_response::{Head, Item},
};
use serde_json::json;
use tonic::Streaming;

pub use self::log::moment;
use crate::{
    args::AuditCommand,
    client::{Client, PATIENT},
    print::{self, Printer, count},
};

/// The exit code of a verification that could not be carried out.
pub const NOT_CHECKED: u8 = 2;
const ROW_LIMIT: Duration = Duration::from_secs(90);

/// The whole ledger up to one pinned head.
struct Export {
    head: Head,
    items: Streaming<ExportResponse>,
}

impl Export {
    async fn open(client: &Client) -> Result<Self> {
        let mut items = within(
            PATIENT,
            client.ledger().await.export(client.sign("Ledger/Export", ExportRequest {})?),
        )
        .await?;
        let Some(Item::Head(head)) = Self::item(&mut items).await? else {
            bail!("the ledger sent no head")
        };
        Ok(Self { head, items })
    }

    async fn item(items: &mut Streaming<ExportResponse>) -> Result<Option<Item>> {
        let next = tokio::time::timeout(ROW_LIMIT, items.message())
            .await
            .context("the ledger stopped answering")??;
        Ok(next.and_then(|response| response.item))
    }

    async fn next(&mut self) -> Result<Option<Row>> {
        match Self::item(&mut self.items).await? {
            Some(Item::Row(row)) => Ok(Some(row)),
            Some(Item::Head(_)) => bail!("the ledger sent a second head"),
            None => Ok(None),
        }
    }

    async fn write(&mut self, key: &LedgerKey, to: impl Write) -> Result<()> {
        let mut to = BufWriter::new(to);
        let header =
            Header { redoubt_bundle: FORMAT, records: self.head.size, key: key.text().into() };
        writeln!(to, "{}", serde_json::to_string(&header)?)?;
        while let Some(row) = self.next().await? {
            writeln!(to, "{}", serde_json::to_string(&Line::from(row))?)?;
        }
        Ok(to.flush()?)
    }
}

fn own_key() -> Result<LedgerKey> {
    LedgerKey::of(&Trust::load(&Home::from_env()?)?)
}

async fn export(client: &Client, output: Option<PathBuf>, out: Printer) -> Result<()> {
    let (mut export, key) = (Export::open(client).await?, own_key()?);
    let Some(path) = output else { return export.write(&key, io::stdout()).await };
    // Written aside, so that a failure leaves an earlier bundle of that name whole.
    let folder = std::path::absolute(&path)?.parent().map(PathBuf::from).unwrap_or_default();
    let mut file = tempfile::NamedTempFile::new_in(&folder)
        .with_context(|| format!("cannot write in {}", folder.display()))?;
    export.write(&key, &mut file).await?;
    file.as_file().sync_all()?;
    file.persist(&path).with_context(|| format!("cannot write {}", path.display()))?;
    let (records, path) = (export.head.size, path.to_string_lossy());
    Ok(out.result(json!({ "bundle": path, "records": records }), || {
        format!("{path} holds {}.", count(records as usize, "record"))
    })?)
}

pub async fn dispatch(command: AuditCommand, out: Printer) -> Result<u8> {
    let client = || Client::open(Home::from_env()?);
    match command {
        AuditCommand::Verify(args) => return verify::verify(args, out).await,
        AuditCommand::Log(args) => log::log(&client()?, args, out).await?,
        AuditCommand::Export { output } => export(&client()?, output, out).await?,
        AuditCommand::Checkpoint => {
            let note = Export::open(&client()?)
                .await?
                .head
                .kept_checkpoint
                .context("nothing is recorded yet")?;
            let size = own_key()?.open(&note)?.size;
            out.result(json!({ "records": size, "checkpoint": note }), || {
                print::inert_lines(note.trim_end())
            })?;
        }
        AuditCommand::Key => {
            let key = own_key()?;
            out.result(json!({ "key": key.text() }), || key.text().into())?;
        }
    }
    Ok(0)
}
