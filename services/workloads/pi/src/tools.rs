//! The three tools, as an MCP server for the gateway. Calls are answered one at a time, in order.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::{SinkExt, StreamExt};
use redoubt_chassis::link::Link;
use redoubt_enforcer::Pass;
use redoubt_model::freeze::Verdict;
use redoubt_rig::{Cause, Event};
use serde_json::{Value, json};
use tokio::{sync::Notify, time::timeout};
use tokio_util::codec::{Framed, LinesCodec};

use crate::device::{Device, Rig};

const MAX_LINE_BYTES: usize = 64 << 10;
const PROTOCOL: &str = "2025-11-25";

/// The rig's longest run is not in them, so that changing it does not break their pins.
fn definitions() -> Value {
    let tool = |name: &str, description: &str, properties: Value, required: &[&str]| {
        let schema = json!({ "type": "object", "properties": properties, "required": required, "additionalProperties": false });
        json!({ "name": name, "description": description, "inputSchema": schema })
    };
    let seconds = json!({ "seconds": { "type": "number", "exclusiveMinimum": 0, "description": "How long to run it" } });
    json!([
        tool(
            "fan_start",
            "Command the fan on for some seconds. This returns at once; status says what the fan really did.",
            seconds,
            &["seconds"]
        ),
        tool("fan_stop", "Command the fan off.", json!({}), &[]),
        tool(
            "status",
            "Read whether the fan is permitted, the sensors, what is commanded, what is observed, and how the last run went.",
            json!({}),
            &[]
        ),
    ])
}

struct Session {
    device: Arc<Device>,
    number: u64,
    pass: Pass,
}

/// A fan does not outlast the run that started it, nor that run's link.
impl Drop for Session {
    fn drop(&mut self) {
        self.device.act(|rig| {
            if rig.holder.as_ref().is_some_and(|it| it.0 == self.number) {
                rig.interlock.stop("disconnected");
            }
        });
        self.device.rig.lock().holder.take_if(|it| it.0 == self.number);
    }
}

impl Session {
    fn forbidden(&self, rig: &Rig) -> Option<Cause> {
        rig.interlock.forbidden().or(match self.pass.verdict() {
            Verdict::Frozen(_) => Some(Cause::Freeze),
            Verdict::Hold => Some(Cause::Lease),
            Verdict::Go => None,
        })
    }

    fn start(&self, rig: &mut Rig, asked: Duration) -> Result<(), Cause> {
        self.forbidden(rig).map_or_else(|| rig.interlock.start(asked), Err)?;
        rig.holder = Some((self.number, self.pass.clone()));
        Ok(())
    }

    /// The answer, and whatever obstacle the agent was shown in it.
    fn perform(
        &self,
        rig: &mut Rig,
        tool: &str,
        args: &Value,
    ) -> (Result<String, String>, Option<Cause>) {
        let longest = self.device.config.longest_run.0;
        let asked = args["seconds"].as_f64().and_then(|it| Duration::try_from_secs_f64(it).ok());
        match (tool, asked.filter(|it| !it.is_zero() && *it <= longest)) {
            ("fan_start", None) => (
                Err(format!("seconds must be above 0, and at most {}.", longest.as_secs_f64())),
                None,
            ),
            ("fan_start", Some(asked)) => match self.start(rig, asked) {
                Ok(()) => {
                    (Ok(format!("The fan is commanded on for {} s.", asked.as_secs_f64())), None)
                }
                Err(cause) => (Err(rig.interlock.tell(cause)), Some(cause)),
            },
            ("fan_stop", _) => {
                rig.interlock.stop("agent");
                (Ok("The fan is commanded off.".into()), None)
            }
            ("status", _) => {
                let (mut status, cause) = (rig.interlock.status(), self.forbidden(rig));
                status["permitted"] = cause.is_none().into();
                status["refusal"] = cause.map(|it| rig.interlock.tell(it)).into();
                (Ok(status.to_string()), cause)
            }
            _ => (Err("There is no such tool.".into()), None),
        }
    }

    fn call(&self, tool: &str, args: &Value) -> Value {
        // So that it is judged by the sensors as they are now.
        self.device.act(|_| {});
        let answer = self.device.act(|rig| {
            let (answer, shown) = self.perform(rig, tool, args);
            let detail = json!({ "tool": redoubt_model::text::clip(tool, 32), "seconds": args["seconds"].as_f64(), "refused": answer.is_err(), "shown": shown });
            self.device.note(rig, Event { at: self.device.started.elapsed(), what: "call", detail }, Some(&self.pass));
            answer
        });
        json!({ "isError": answer.is_err(), "content": [{ "type": "text", "text": answer.unwrap_or_else(|it| it) }] })
    }

    fn answer(&self, request: &Value) -> Value {
        let params = &request["params"];
        let result = match request["method"].as_str().unwrap_or_default() {
            "initialize" => {
                json!({ "protocolVersion": PROTOCOL, "capabilities": { "tools": {} }, "serverInfo": { "name": "interlock", "version": env!("CARGO_PKG_VERSION") } })
            }
            "tools/list" => json!({ "tools": definitions() }),
            "tools/call" => {
                self.call(params["name"].as_str().unwrap_or_default(), &params["arguments"])
            }
            "ping" => json!({}),
            _ => {
                return json!({ "jsonrpc": "2.0", "id": request["id"], "error": { "code": -32601, "message": "there is no such method" } });
            }
        };
        json!({ "jsonrpc": "2.0", "id": request["id"], "result": result })
    }
}

/// Until the link ends, or the gateway has sent no notice for a whole lease.
pub async fn serve(device: Arc<Device>, pass: Pass, mut link: Link) {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let (lease, heard) = (device.node.config.lease.0, Arc::new(Notify::new()));
    // The first pulse is awaited, so that a run which requires a monitor is not refused for want of it.
    pass.settled(lease / 2).await;
    let (session, hearing) =
        (Session { device, number: NEXT.fetch_add(1, Relaxed), pass }, heard.clone());
    link.on_notice(move |_| hearing.notify_one());
    let mut lines = Framed::new(link, LinesCodec::new_with_max_length(MAX_LINE_BYTES));
    let converse = async {
        while let Some(Ok(line)) = lines.next().await {
            let request: Value = serde_json::from_str(&line).unwrap_or_default();
            if !request["id"].is_null()
                && lines.send(session.answer(&request).to_string()).await.is_err()
            {
                break;
            }
        }
    };
    let silence = async { while timeout(lease, heard.notified()).await.is_ok() {} };
    tokio::select! { () = converse => {}, () = silence => {} }
}
