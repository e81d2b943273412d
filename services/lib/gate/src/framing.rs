//! Finds the HTTP/1 request that gives its length twice. hyper drops `Content-Length` from such a
//! request without a word, so the bytes are followed on their way to it.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

pub const CONFLICT: &str = "this request has both Content-Length and Transfer-Encoding, which readers resolve differently; send one";
/// Of each line, enough to know it by.
const KEPT_BYTES: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Expecting {
    RequestLine,
    Header {
        length: Option<u64>,
        chunked: bool,
    },
    ChunkSize,
    Trailer,
    /// What follows is not HTTP/1, or will be refused.
    Nothing,
}

/// For whoever answers the requests.
#[derive(Default)]
pub struct Requests {
    answered: AtomicU64,
    /// Counted from 1.
    conflicting: AtomicU64,
}

impl Requests {
    /// Call this once for each request, in order.
    pub fn next_conflicts(&self) -> bool {
        self.answered.fetch_add(1, SeqCst) + 1 == self.conflicting.load(SeqCst)
    }
}

pub struct Followed<S> {
    stream: S,
    requests: Arc<Requests>,
    expecting: Expecting,
    begun: u64,
    line: Vec<u8>,
    /// Body bytes before the next line.
    skip: u64,
}

pub fn follow<S>(stream: S) -> (Followed<S>, Arc<Requests>) {
    let requests = Arc::<Requests>::default();
    let followed = Followed {
        stream,
        requests: requests.clone(),
        expecting: Expecting::RequestLine,
        begun: 0,
        line: Vec::new(),
        skip: 0,
    };
    (followed, requests)
}

impl<S> Followed<S> {
    fn take(&mut self, mut bytes: &[u8]) {
        while self.expecting != Expecting::Nothing {
            let skipped = self.skip.min(bytes.len() as u64);
            (self.skip, bytes) = (self.skip - skipped, &bytes[skipped as usize..]);
            let end = bytes.iter().position(|byte| *byte == b'\n');
            let part =
                bytes[..end.unwrap_or(bytes.len())].iter().filter(|it| !it.is_ascii_whitespace());
            self.line.extend(part.take(KEPT_BYTES - self.line.len()));
            let Some(end) = end else { return };
            bytes = &bytes[end + 1..];
            let line =
                String::from_utf8_lossy(&std::mem::take(&mut self.line)).to_ascii_lowercase();
            self.expecting = self.after(&line);
        }
    }

    /// `line` is in lower case, without its spaces.
    fn after(&mut self, line: &str) -> Expecting {
        use Expecting::*;
        match (self.expecting, line) {
            (RequestLine | Trailer, "") => RequestLine,
            (RequestLine, "pri*http/2.0") => Nothing,
            (RequestLine, _) => {
                self.begun += 1;
                Header { length: None, chunked: false }
            }
            (Header { length: Some(_), chunked: true }, "") => {
                self.requests.conflicting.store(self.begun, SeqCst);
                Nothing
            }
            (Header { chunked: true, .. } | ChunkSize, "") => ChunkSize,
            (Header { length, .. }, "") => {
                self.skip = length.unwrap_or(0);
                RequestLine
            }
            (Header { length, chunked }, _) => Header {
                length: line
                    .strip_prefix("content-length:")
                    .map(|it| it.parse().unwrap_or(0))
                    .or(length),
                chunked: chunked || line.starts_with("transfer-encoding:"),
            },
            (ChunkSize, _) => {
                match u64::from_str_radix(line.split(';').next().unwrap_or_default(), 16) {
                    Ok(0) => Trailer,
                    Ok(size) => {
                        self.skip = size;
                        ChunkSize
                    }
                    Err(_) => Nothing,
                }
            }
            (same @ (Trailer | Nothing), _) => same,
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Followed<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buf))?;
        self.take(&buf.filled()[before..]);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Followed<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

/// The stream as it was, with `read` put back in front.
pub fn unread<S: AsyncRead + AsyncWrite>(
    read: Vec<u8>,
    stream: S,
) -> impl AsyncRead + AsyncWrite + Unpin {
    let (from, to) = tokio::io::split(stream);
    tokio::io::join(tokio::io::AsyncReadExt::chain(io::Cursor::new(read), from), to)
}

#[cfg(test)]
mod tests {
    #[test]
    fn finds_the_conflicting_request_however_the_bytes_are_split_and_none_in_a_body() {
        let both = "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\ncontent-LENGTH:  5\r\n\r\n";
        let sized = format!("POST / HTTP/1.1\r\nContent-Length: {}\r\n\r\n{both}", both.len());
        let chunked = format!(
            "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n{:x};a\r\n{both}\r\n0\r\nT: 1\r\n\r\n",
            both.len()
        );
        let stream = format!("GET / HTTP/1.1\r\n\r\n{sized}{chunked}{both}");
        for size in 1..=stream.len() {
            let (mut followed, requests) = super::follow(());
            stream.as_bytes().chunks(size).for_each(|piece| followed.take(piece));
            assert_eq!([(); 4].map(|()| requests.next_conflicts()), [false, false, false, true]);
        }
    }
}
