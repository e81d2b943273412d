//! A two-way byte stream inside a gRPC call, which keeps the difference between ending and
//! being cut.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures::{Stream, StreamExt, stream::BoxStream};
use redoubt_proto::{End, Frame, Notice, Open, frame::Kind, notice};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf},
    sync::mpsc,
    time::timeout,
};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::PollSender;
use tonic::{Response, Status, Streaming};

use crate::within;

const FRAME_BYTES: usize = 64 << 10;
const QUEUED_FRAMES: usize = 2;
const OPEN_LIMIT: Duration = Duration::from_secs(10);

/// What the serving side of a link returns from its handler.
pub type Frames = BoxStream<'static, Result<Frame, Status>>;

pub struct Link {
    inbound: Streaming<Frame>,
    outbound: PollSender<Frame>,
    unread: Bytes,
    read_ended: bool,
    write_ended: bool,
    on_notice: Box<dyn FnMut(notice::Kind) + Send>,
}

/// The sending side of a link, for what is not its bytes. It keeps the call open while it lives.
#[derive(Clone)]
pub struct Sideband(mpsc::Sender<Frame>);

impl Sideband {
    pub async fn notify(&self, kind: notice::Kind) {
        let _ = self.0.send(Kind::Notice(Notice { kind: Some(kind) }).into()).await;
    }

    /// Dropped if the link is busy.
    pub fn try_notify(&self, kind: notice::Kind) {
        let _ = self.0.try_send(Kind::Notice(Notice { kind: Some(kind) }).into());
    }

    /// Ends the bytes in this direction, as shutting the link down does.
    pub async fn end(&self) {
        let _ = self.0.send(Kind::End(End {}).into()).await;
    }

    /// Resolves when the other side has dropped the call.
    pub async fn closed(&self) {
        self.0.closed().await;
    }
}

impl Link {
    fn new(inbound: Streaming<Frame>, outbound: mpsc::Sender<Frame>) -> (Self, Sideband) {
        let link = Self {
            inbound,
            outbound: PollSender::new(outbound.clone()),
            unread: Bytes::new(),
            read_ended: false,
            write_ended: false,
            on_notice: Box::new(drop),
        };
        (link, Sideband(outbound))
    }

    pub async fn open<F>(
        open: Open,
        call: impl FnOnce(ReceiverStream<Frame>) -> F,
    ) -> Result<(Self, Sideband), Status>
    where
        F: Future<Output = Result<Response<Streaming<Frame>>, Status>>,
    {
        let (outbound, frames) = mpsc::channel(QUEUED_FRAMES);
        let _ = outbound.send(Kind::Open(open).into()).await;
        Ok(Self::new(within(OPEN_LIMIT, call(ReceiverStream::new(frames))).await?, outbound))
    }

    pub async fn accept(
        mut inbound: Streaming<Frame>,
    ) -> Result<(Open, Self, Sideband, Frames), Status> {
        let Ok(Ok(Some(Frame { kind: Some(Kind::Open(open)) }))) =
            timeout(OPEN_LIMIT, inbound.message()).await
        else {
            return Err(Status::invalid_argument("the stream must start with `open`"));
        };
        let (outbound, frames) = mpsc::channel(QUEUED_FRAMES);
        let (link, sideband) = Self::new(inbound, outbound);
        Ok((open, link, sideband, ReceiverStream::new(frames).map(Ok).boxed()))
    }

    /// Notices are heard in order with the bytes, as those are read.
    pub fn on_notice(&mut self, hear: impl FnMut(notice::Kind) + Send + 'static) {
        self.on_notice = Box::new(hear);
    }

    /// Discards bytes, still hearing notices, until the other side has dropped the call.
    pub async fn drain(&mut self) {
        while let Ok(Some(frame)) = self.inbound.message().await {
            if let Some(Kind::Notice(Notice { kind: Some(notice) })) = frame.kind {
                (self.on_notice)(notice);
            }
        }
    }

    fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        kind: impl FnOnce() -> Kind,
    ) -> Poll<io::Result<()>> {
        let is_sent = ready!(self.outbound.poll_reserve(cx)).is_ok()
            && self.outbound.send_item(kind().into()).is_ok();
        Poll::Ready(if is_sent { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) })
    }
}

impl AsyncRead for Link {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.unread.is_empty() && !self.read_ended {
            match ready!(Pin::new(&mut self.inbound).poll_next(cx)) {
                Some(Ok(frame)) => match frame.kind {
                    Some(Kind::Data(data)) => self.unread = data,
                    Some(Kind::End(_)) => self.read_ended = true,
                    Some(Kind::Notice(Notice { kind: Some(notice) })) => (self.on_notice)(notice),
                    _ => {}
                },
                Some(Err(_)) | None => {
                    return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
                }
            }
        }
        let length = self.unread.len().min(buf.remaining());
        buf.put_slice(&self.unread.split_to(length));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Link {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let part = &buf[..buf.len().min(FRAME_BYTES)];
        self.poll_send(cx, || Kind::Data(Bytes::copy_from_slice(part))).map_ok(|()| part.len())
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.write_ended {
            ready!(self.poll_send(cx, || Kind::End(End {})))?;
            self.write_ended = true;
        }
        Poll::Ready(Ok(()))
    }
}

/// Which end of a copy failed.
#[derive(Debug)]
pub enum Broken {
    Reader(io::Error),
    Writer(io::Error),
}

/// Copies to the end of `from`, and then ends `to`.
pub async fn pump(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
) -> Result<(), Broken> {
    // Most connections carry little, so the buffer grows only for those that fill it.
    let mut buffer = vec![0; 4 << 10];
    loop {
        let length =
            tokio::io::AsyncReadExt::read(&mut from, &mut buffer).await.map_err(Broken::Reader)?;
        if length == 0 {
            return to.shutdown().await.map_err(Broken::Writer);
        }
        to.write_all(&buffer[..length]).await.map_err(Broken::Writer)?;
        // TLS may keep back what its socket could not take.
        to.flush().await.map_err(Broken::Writer)?;
        if length == buffer.len() && length < FRAME_BYTES {
            buffer.resize(FRAME_BYTES, 0);
        }
    }
}
