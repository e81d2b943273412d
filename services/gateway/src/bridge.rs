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
use tokio_util::codec::{Decoder, FramedRead};

use crate::{
    endpoint::json_rpc_error,
    handler::Handler,
    intake::{self, MAX_BODY_BYTES},
    request_id::IdFinder,
    toolbox::Toolbox,
};

/// What the bridge's `Upgrade` header asks for.
pub const PROTOCOL: &str = "mcp-stdio";

/// Of a line that is too long it gives only the id, and no error, which would end the stream.
#[derive(Default)]
struct Lines {
    /// How much of the buffer is known to hold no end of a line.
    searched: usize,
    too_long: Option<IdFinder>,
}

impl Decoder for Lines {
    type Item = Result<Bytes, Value>;
    type Error = std::io::Error;

    fn decode(&mut self, bytes: &mut BytesMut) -> std::io::Result<Option<Self::Item>> {
        let end =
            bytes[self.searched..].iter().position(|it| *it == b'\n').map(|it| it + self.searched);
        let length = end.map_or(bytes.len(), |end| end + 1);
        self.searched = 0;
        if self.too_long.is_some() || end.unwrap_or(length) > MAX_BODY_BYTES {
            self.too_long.get_or_insert_default().feed(&bytes.split_to(length));
            return Ok(self.too_long.take_if(|_| end.is_some()).map(|it| Err(it.id())));
        }
        if end.is_none() {
            self.searched = length;
        }
        Ok(end.map(|_| Ok(bytes.split_to(length).freeze())))
    }

    fn decode_eof(&mut self, bytes: &mut BytesMut) -> std::io::Result<Option<Self::Item>> {
        if self.too_long.is_some() || !bytes.is_empty() && !bytes.ends_with(b"\n") {
            bytes.extend_from_slice(b"\n");
        }
        self.decode(bytes)
    }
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
        let mut lines = FramedRead::new(reader, Lines::default());
        while let Some(Ok(line)) = lines.next().await {
            let taken = match &line {
                Ok(line) if line.trim_ascii().is_empty() => continue,
                Ok(line) => take_in(toolbox, line).await,
                Err(_) => Err((ErrorCode::INVALID_REQUEST, intake::too_long().1)),
            };
            match taken {
                Ok(message) => drop(incoming.send(message).await),
                Err((code, reason)) => {
                    let id = line.map_or_else(|id| id, |line| IdFinder::of(&line).id());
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
