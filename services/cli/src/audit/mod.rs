//! Reading, exporting and checking the ledger.

mod bundle;
mod export;
mod log;
mod progress;
mod questions;
mod verify;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use redoubt_chassis::{home::Home, trust::Trust, within};
use redoubt_ledger::checkpoint::LedgerKey;
use redoubt_proto::{EraseRequest, ExportRequest, QueryRequest};
use redoubt_witness::Witness;
use serde_json::json;

pub use self::log::{Entries, moment};
use crate::{
    args::{AuditCommand, Outsider},
    client::Client,
    print::{self, Printer, count},
};

/// The exit code of a verification that could not be carried out.
pub const NOT_CHECKED: u8 = 2;
const ERASE_LIMIT: Duration = Duration::from_secs(3600);

fn own_key() -> Result<LedgerKey> {
    LedgerKey::of(&Trust::load(&Home::from_env()?)?)
}

async fn erase(client: &Client, request: EraseRequest, out: Printer) -> Result<()> {
    ensure!(
        request.query.iter().any(|it| it.scope.is_some()),
        "nothing is erased: name a --scope, which you own"
    );
    let dry_run = request.dry_run;
    let erased =
        within(ERASE_LIMIT, client.ledger().await.erase(client.sign("Ledger/Erase", request)?))
            .await?
            .erased;
    let (records, fate) =
        (count(erased as usize, "record"), if dry_run { "would be" } else { "is" });
    Ok(out.result(json!({ "erased": erased, "dry_run": dry_run }), || {
        format!("The content of {records} {fate} erased. Backups and bundles keep their copies.")
    })?)
}

pub async fn serve_witness(
    Outsider::Witness { name, log, listen }: Outsider,
    out: Printer,
) -> Result<()> {
    let logs = log.iter().map(|it| LedgerKey::parse(it)).collect::<Result<_>>()?;
    let witness = Witness::open(Home::from_env()?.state("witness"), &name, logs)?;
    let key = witness.key.to_string();
    witness.serve(listen, |at| _ = out.result(json!({ "url": format!("http://{at}"), "key": key }), || format!("For the ledger's settings:\n[[witnesses]]\nurl = \"http://{at}\"\nkey = \"{key}\""))).await
}

pub async fn dispatch(command: AuditCommand, out: Printer) -> Result<u8> {
    let client = || Client::open(Home::from_env()?);
    match command {
        AuditCommand::Verify(args) => return verify::verify(args, out).await,
        AuditCommand::Log { filters, latest, before, follow } => {
            log::log(
                &client()?,
                QueryRequest {
                    follow,
                    latest,
                    last: before.map(|it| it - 1),
                    ..log::query(filters)?
                },
                out,
            )
            .await?
        }
        AuditCommand::Show { index } => questions::show(&client()?, index, out).await?,
        AuditCommand::Outbound(args) => questions::outbound(&client()?, args, out).await?,
        AuditCommand::Witness { run, html } => {
            questions::witness(&client()?, &run, html, out).await?
        }
        AuditCommand::Behaviour { run } => questions::behaviour(&client()?, &run, out).await?,
        AuditCommand::Export { filters, format, checkpoint, output } => {
            export::export(&client()?, log::query(filters)?, &checkpoint, (format, output), out)
                .await?
        }
        AuditCommand::Feed { filters, cursor, format, follow } => {
            export::feed(
                &client()?,
                QueryRequest { follow, ..log::query(filters)? },
                &cursor,
                format,
            )
            .await?
        }
        AuditCommand::Erase { filters, index, reason, dry_run } => {
            let query = Some(QueryRequest { first: index, last: index, ..log::query(filters)? });
            erase(&client()?, EraseRequest { query, reason, dry_run }, out).await?;
        }
        AuditCommand::Checkpoint => {
            let note = export::Export::open(&client()?, ExportRequest::default())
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
