//! Tells the operator what stopped, what did not confirm, and what to do next.

use std::io;

use redoubt_chassis::live_runs;
use redoubt_model::{
    freeze::{Confirmation, Reply, steps},
    identity::Service,
    scope::Scope,
    text::inert,
};
use serde_json::{Value, json};

use super::send::Sent;
use crate::{
    client::Client,
    local,
    print::{Printer, count},
};

const RUNNER_BOUND: &str = "its runs ended with it if it is dead, end within 5s if it is hung, \
    and are paused within one lease if it is cut off";
const INTERLOCK_BOUND: &str = "its fan is off within one lease if it is cut off; if it is dead or \
    hung, only its watchdog relay stops the fan";
const FREEZE_BOUND: &str = "the enforcers that confirmed hold the order, \
    and this CLI resends it until it is stored";

pub fn suggestions(near: &[String]) -> String {
    let commands: String =
        near.iter().map(|scope| format!("\n  redoubt emergency_freeze {scope}")).collect();
    if near.is_empty() { commands } else { format!("\nDid you mean:{commands}") }
}

/// Each who did not confirm, how long it can go on acting, and the next step.
fn unconfirmed(client: &Client, sent: &Sent) -> Vec<Value> {
    let roster = super::roster(client);
    let is_here = |service, id: &str| {
        let own = client.addresses(service);
        let listed = roster.iter().find(|it| it.id == id);
        !client.home.is_remote()
            && !local::runs_elsewhere(&client.home, service)
            && own.len() == 1
            && listed.is_none_or(|it| own[0] == it.for_people())
    };
    let next = |service: Service, id: &str| {
        match local::pid(&client.home, service) {
        _ if service == Service::Interlock => {
                format!("cut the fan's power by hand; if the device is gone for good, `redoubt pi retire {id}`")
            }
            _ if !is_here(service, id) && service == Service::Freeze => {
            "start it on its host, as with `docker compose start freeze`; then `redoubt status` resends the order".to_owned()
        }
        _ if !is_here(service, id) => {
            format!("end it on its host, as with `docker compose kill {service}`; if it is gone for good, `redoubt runners retire {id}`")
        }
        Some(pid) => format!("`kill -9 {pid}` ends it at once; then `redoubt up`"),
        None => "it is not running; `redoubt up` starts it, under this freeze".to_owned(),
    }
    };
    let enforcer = |it: &Confirmation| {
        let bound = match it.service {
            Service::Runner => RUNNER_BOUND.into(),
            Service::Interlock => INTERLOCK_BOUND.into(),
            _ => format!(
                "it holds everything within one lease ({}) of its last renewal, and any later lease brings this order once freeze has stored it",
                redoubt_model::amount::Span(client.lease())
            ),
        };
        json!({ "name": it.service, "id": it.enforcer, "error": it.error, "bound": bound, "next": next(it.service, &it.enforcer) })
    };
    let keeper = sent.stored_ms.is_none().then(|| {
        json!({
            "name": Service::Freeze, "id": Service::Freeze, "error": sent.unstored,
            "bound": FREEZE_BOUND, "next": next(Service::Freeze, ""),
        })
    });
    keeper
        .into_iter()
        .chain(sent.confirmations.iter().filter(|it| !it.stopped()).map(enforcer))
        .collect()
}

pub fn show(
    client: &Client,
    scope: &Scope,
    sent: &Sent,
    near: &[String],
    out: Printer,
) -> io::Result<()> {
    let (runs, steps, unconfirmed) =
        (sent.runs(), steps(&sent.confirmations, sent.stored_ms), unconfirmed(client, sent));
    let enforcers: Vec<_> = sent
        .confirmations
        .iter()
        .map(|it| json!({ "name": it.service, "id": it.enforcer, "reply": it.reply, "ms": it.ms }))
        .collect();
    let notes = Vec::from_iter(sent.confirmations.iter().flat_map(|it| &it.notes));
    let json = json!({
        "id": sent.id, "scope": scope, "runs": runs.len(), "run_ids": runs, "releases": sent.releases(), "devices": sent.devices, "ms": sent.ms, "steps": steps,
        "unconfirmed": unconfirmed, "enforcers": enforcers, "in_ledger": sent.in_ledger, "near": near,
        "deployment": client.deployment, "notes": notes,
    });
    out.result(json, || {
        let state = if sent.is_whole() { "Frozen" } else { "Frozen, NOT FULLY CONFIRMED" };
        let mut lines = vec![format!(
            "{state}: {scope}. {} stopped in {:.0} ms.",
            count(runs.len(), "run"),
            sent.ms
        )];
        let names = Vec::from_iter(sent.releases().into_iter().take(8).map(String::as_str)).join(", ");
let names = if names.is_empty() { names } else { format!("  ({names})") };
for step in &steps {
            let remark = match step.name {
                "audit_appended" if !sent.in_ledger => {
                    "  (journalled; in the ledger when that answers)"
                }
                "releases_read_only" if !names.is_empty() => &names,
"releases_read_only" | "router_safe_mode" | "candidates_paused" if names.is_empty() => {
                    "  (none exist to act on)"
                }
                _ => "",
            };
            lines.push(if step.confirmed {
                format!("  {:20} confirmed {:6.1} ms{remark}", step.name, step.ms)
            } else {
                format!("  {:20} NOT CONFIRMED", step.name)
            });
        }
        lines.extend(notes.iter().map(|note| format!("{}.", inert(note))));
        let is_off = |it: &&Confirmation| it.stopped() && sent.devices.contains(&it.enforcer);
        for device in sent.confirmations.iter().filter(is_off) {
            lines.push(format!("{} has commanded its fan off.", device.enforcer));
        }
for lapsed in sent.confirmations.iter().filter(|it| it.reply == Reply::Lapsed) {
            lines.push(format!(
                "{} was silent for a whole lease, and so counts as stopped.",
                lapsed.service
            ));
        }
        for it in &unconfirmed {
            let [id, error, bound, next] =
                ["id", "error", "bound", "next"].map(|key| it[key].as_str().unwrap_or_default());
            lines
                .push(format!("{id} did not confirm: {error}\n  Bound: {bound}.\n  Next: {next}."));
        }
        let listed = live_runs::read(&client.home).iter().any(|(_, own)| scope.covers(own));
        if sent.matched_nothing() && (sent.is_whole() || !listed) {
            lines.push(format!(
                "The freeze stands, but {scope} matched no run, release or device, so NOTHING WAS STOPPED.{}",
                suggestions(near)
            ));
        }
        lines.push(format!("To lift it: redoubt thaw {}", sent.id));
        lines.join("\n")
    })
}
