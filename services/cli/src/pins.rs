//! `redoubt tools`: definitions that have changed since they were pinned.

use anyhow::{Context, Result};
use redoubt_chassis::within;
use redoubt_model::{identity::Service, text::inert, tool_name};
use redoubt_proto::{
    AcceptRequest, ChangesRequest, LARGE_MESSAGE_BYTES, PinChange, pins_client::PinsClient,
};
use serde_json::{Value, json};
use similar::TextDiff;

use crate::{
    args::ToolsCommand,
    client::{Client, PATIENT},
    print::{self, Printer},
};

fn show(it: &PinChange, last_line: String, out: Printer) -> Result<()> {
    let [pinned, offered] = [&it.pinned, &it.offered]
        .map(|json| serde_json::from_str::<Value>(json).unwrap_or_default());
    let json = json!({ "id": it.id, "scope": it.scope, "server": it.server, "tool": it.tool, "pinned": pinned, "offered": offered });
    Ok(out.result(json, || {
        let [pinned, offered] = [&pinned, &offered].map(|it| format!("{it:#}\n"));
        let patch = TextDiff::from_lines(&pinned, &offered).unified_diff().to_string();
        format!(
            "{} in {}:\n{patch}{last_line}",
            inert(&tool_name::exposed(&it.server, &it.tool)),
            it.scope
        )
    })?)
}

pub async fn dispatch(client: &Client, command: ToolsCommand, out: Printer) -> Result<()> {
    let mut release = PinsClient::new(client.reach(Service::Release).await)
        .max_decoding_message_size(LARGE_MESSAGE_BYTES);
    if let ToolsCommand::Accept { id } = command {
        let it = within(PATIENT, release.accept(client.sign("Pins/Accept", AcceptRequest { id })?))
            .await?;
        return show(&it, "It is accepted.".into(), out);
    }
    let (mut changes, mut count) = (
        within(PATIENT, release.changes(client.sign("Pins/Changes", ChangesRequest {})?)).await?,
        0,
    );
    while let Some(it) = tokio::time::timeout(PATIENT, changes.message())
        .await
        .context("release stopped answering")??
    {
        show(&it, format!("To accept it: redoubt tools accept {}\n", it.id), out)?;
        count += 1;
    }
    if count == 0 {
        print::note("no tool differs from its pin");
    }
    Ok(())
}
