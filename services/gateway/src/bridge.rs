//! MCP as a stdio server speaks it, one message to a line. The bridge in a sandbox only copies
//! bytes to here.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures::{SinkExt, StreamExt, channel::mpsc};
use redoubt_chassis::web::Io;
use rmcp::{
    ServiceExt,
    model::{ClientJsonRpcMessage, ErrorCode, GetExtensions, JsonRpcMessage, ServerJsonRpcMessage},
};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio_util::codec::{AnyDelimiterCodec, Decoder, FramedRead};

use crate::{
    endpoint::json_rpc_error,
    handler::Handler,
    intake::{self, MAX_BODY_BYTES},
    toolbox::Toolbox,
};

/// What the bridge's `Upgrade` header asks for.
pub const PROTOCOL: &str = "mcp-stdio";

/// A line that is too long is `None`, and no error, which would end the stream.
struct Lines(AnyDelimiterCodec);

impl Decoder for Lines {
    type Item = Option<Bytes>;
    type Error = std::io::Error;

    fn decode(&mut self, bytes: &mut BytesMut) -> std::io::Result<Option<Self::Item>> {
        Ok(self.0.decode(bytes).map_or(Some(None), |line| line.map(Some)))
    }

    fn decode_eof(&mut self, bytes: &mut BytesMut) -> std::io::Result<Option<Self::Item>> {
        Ok(self.0.decode_eof(bytes).map_or(Some(None), |line| line.map(Some)))
    }
}

/// So that the client does not wait for the answer to a request that is refused.
fn id_of(line: &[u8]) -> Option<Value> {
    #[derive(serde::Deserialize)]
    struct Message {
        id: rmcp::model::RequestId,
    }
    serde_json::from_slice::<Message>(line).ok().map(|it| json!(it.id))
}

async fn take_in(
    toolbox: &Toolbox,
    line: &[u8],
) -> Result<ClientJsonRpcMessage, (ErrorCode, String)> {
    let invalid = |(_, reason)| (ErrorCode::INVALID_REQUEST, reason);
    intake::check(line).map_err(invalid)?;
    let mut message: ClientJsonRpcMessage = serde_json::from_slice(line).map_err(|error| {
        let code =
            if error.is_data() { ErrorCode::INVALID_REQUEST } else { ErrorCode::PARSE_ERROR };
        (code, "this line is not a JSON-RPC message".to_owned())
    })?;
    if let JsonRpcMessage::Request(it) = &mut message {
        it.request
            .extensions_mut()
            .insert(toolbox.intake.ticket(Some(line.len() as u64)).await.map_err(invalid)?);
    }
    Ok(message)
}

/// Says whether the connection ended in good order.
pub async fn serve(client: impl Io, toolbox: &Arc<Toolbox>) -> bool {
    let ((mut incoming, from_client), (to_client, outgoing)) =
        (mpsc::channel(1), mpsc::channel::<ServerJsonRpcMessage>(1));
    let ((mut complain, complaints), (reader, mut writer)) =
        (mpsc::channel(1), tokio::io::split(client));
    let read = async move {
        let codec =
            AnyDelimiterCodec::new_with_max_length(b"\n".to_vec(), Vec::new(), MAX_BODY_BYTES);
        let mut lines = FramedRead::new(reader, Lines(codec));
        while let Some(Ok(line)) = lines.next().await {
            let taken = match &line {
                Some(line) if line.trim_ascii().is_empty() => continue,
                Some(line) => take_in(toolbox, line).await,
                None => Err((ErrorCode::INVALID_REQUEST, intake::too_long().1)),
            };
            match taken {
                Ok(message) => drop(incoming.send(message).await),
                Err((code, reason)) => {
                    let id = line.and_then(|it| id_of(&it)).unwrap_or_default();
                    let _ = complain.send(json_rpc_error(code, &reason, &id)).await;
                    toolbox.record_malformed(None, reason).await;
                }
            }
        }
    };
    let converse = async {
        if let Ok(running) =
            Box::pin(Handler(toolbox.clone()).serve((to_client, from_client))).await
        {
            let _ = running.waiting().await;
        }
    };
    let write = async {
        let mut messages = futures::stream::select(outgoing.map(|it| json!(it)), complaints);
        while let Some(message) = messages.next().await {
            writer.write_all(format!("{message}\n").as_bytes()).await?;
        }
        writer.shutdown().await
    };
    tokio::select! { written = write => written.is_ok(), () = async { tokio::join!(read, converse); std::future::pending().await } => false }
}
