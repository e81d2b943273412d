//! MCP's stdio framing, one JSON message to a line, from a server that cannot be trusted to keep
//! to it.

use futures::{SinkExt, StreamExt, channel::mpsc};
use redoubt_chassis::link::Link;
use redoubt_model::text::{clip, inert};
use rmcp::model::{ClientJsonRpcMessage, ServerJsonRpcMessage};
use tokio::io::AsyncWriteExt;
use tokio_util::codec::{AnyDelimiterCodec, AnyDelimiterCodecError, FramedRead};

pub const MAX_MESSAGE_BYTES: usize = 16 << 20;
const NOISE_LINES_LOGGED: usize = 20;

/// What an `rmcp` client takes as its transport.
pub type Transport = (mpsc::Sender<ClientJsonRpcMessage>, mpsc::Receiver<ServerJsonRpcMessage>);

pub enum Closed {
    /// The runner took the server away, with its run.
    ByRunner,
    ByServer(String),
}

/// The future does all the reading and writing, so whoever stops polling it stops the traffic.
pub fn connect<'a>(
    link: &'a mut Link,
    label: &'a str,
) -> (Transport, impl Future<Output = Closed> + 'a) {
    let ((to_server, mut outgoing), (mut incoming, from_server)) =
        (mpsc::channel(1), mpsc::channel(1));
    let (reader, mut writer) = tokio::io::split(link);
    let write = async move {
        while let Some(message) = outgoing.next().await {
            let Ok(mut line) = serde_json::to_vec(&message) else { continue };
            line.push(b'\n');
            if writer.write_all(&line).await.is_err() {
                break;
            }
        }
        // The reader learns why.
        std::future::pending().await
    };
    let read = async move {
        let codec =
            AnyDelimiterCodec::new_with_max_length(b"\n".to_vec(), Vec::new(), MAX_MESSAGE_BYTES);
        let (mut lines, mut noise) = (FramedRead::new(reader, codec), 0);
        loop {
            let line = match lines.next().await {
                Some(Ok(line)) => line,
                Some(Err(AnyDelimiterCodecError::Io(_))) => return Closed::ByRunner,
                Some(Err(_)) => {
                    return Closed::ByServer(format!(
                        "it sent a line over {} MiB",
                        MAX_MESSAGE_BYTES >> 20
                    ));
                }
                None => return Closed::ByServer("it exited".into()),
            };
            match serde_json::from_slice(&line) {
                Ok(message) => drop(incoming.send(message).await),
                Err(_) if line.trim_ascii().is_empty() || noise >= NOISE_LINES_LOGGED => {}
                Err(_) => {
                    noise += 1;
                    let more =
                        if noise == NOISE_LINES_LOGGED { " (no more will be logged)" } else { "" };
                    tracing::warn!(
                        "{label} printed noise: {}{more}",
                        inert(&clip(&String::from_utf8_lossy(&line), 200))
                    );
                }
            }
            // A server that floods its output must not keep this thread to itself.
            tokio::task::coop::consume_budget().await;
        }
    };
    ((to_server, from_server), async {
        tokio::select! { closed = read => closed, closed = write => closed }
    })
}
