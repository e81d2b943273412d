//! Records each version of a trust file that a service loads.

use std::{fs::File, sync::Arc, time::Duration};

use anyhow::Result;
use redoubt_model::{record::kind, scope::Scope};
use serde_json::{Value, json};

use super::key_file::Keys;
use crate::{Node, files};

const LOOK_INTERVAL: Duration = Duration::from_millis(250);

/// The services of one home read the same files, so only the first to see a version records it.
fn record(node: &Node, name: &str, keys: &Keys) -> Result<()> {
    let row = |it: &super::key_file::Entry| json!({ "name": it.name, "id": it.public.id(), "roles": it.roles, "scopes": it.scopes, "revoked": it.revoked });
    let (now, folder) = (Vec::from_iter(keys.key.iter().map(row)), node.home.state("trust"));
    // A disk that fails must not keep the edit from being recorded.
    let _ = files::make_private_dir(&folder);
    let _turn = File::open(&folder).and_then(|turn| turn.lock().map(|()| turn));
    let path = folder.join(format!("{name}.json"));
    let before = files::read(&path).ok().and_then(|it| serde_json::from_str(&it).ok());
    let before: Vec<Value> = before.unwrap_or_default();
    if before == now {
        return Ok(());
    }
    let only_in = |own: &[Value], other: &[Value]| {
        Vec::from_iter(own.iter().filter(|it| !other.contains(it)).cloned())
    };
    let record = node.recorder.record(kind::TRUST, name).by(&node.id(), &Scope::ALL);
    let record =
        record.with("added", only_in(&now, &before)).with("removed", only_in(&before, &now));
    node.recorder.keep(record);
    files::replace(&path, json!(now).to_string())
}

/// It also keeps the last good emergency file recent, whether or not anyone signs anything.
pub(crate) async fn record_edits(node: &Arc<Node>) {
    loop {
        let trust = &node.trust;
        for file in [&trust.emergency, &trust.people, &trust.monitor] {
            let _ = file.read();
            for keys in file.take_loads() {
                let (node, name) = (node.clone(), file.name());
                let done = tokio::task::spawn_blocking(move || record(&node, &name, &keys));
                if let Ok(Err(error)) = done.await {
                    tracing::error!("an edit of a trust file may be recorded twice: {error:#}");
                }
            }
        }
        tokio::time::sleep(LOOK_INTERVAL).await;
    }
}
