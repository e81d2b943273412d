//! Follows HTTP/1 requests on their way to hyper, for two that it would handle without a word: one that
//! gives its length twice, and one whose head is too long.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

pub const CONFLICT: &str = "this request has both Content-Length and Transfer-Encoding, which readers resolve differently; send one";
pub const MAX_HEAD_BYTES: usize = 128 << 10;
/// How much of one is read over HTTP/2, so that it can be refused with the reason.
pub const HTTP2_HEAD_BYTES: u32 = 1 << 20;
/// These two are hyper's own.
pub const MAX_HEADERS: usize = 100;
const MAX_REQUEST_LINE_BYTES: usize = 65_000;
pub const TOO_LONG: &str =
    "a request's head has at most 128 KiB, 100 headers, and 65,000 bytes in its first line";
/// Of a head that is too long, how much is read so that its sender gets to read the answer.
const MAX_DISCARDED_BYTES: usize = 16 << 20;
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
    was_too_long: AtomicBool,
}

/// For HTTP/2, whose heads `follow` does not see.
pub fn is_too_long(headers: &hyper::HeaderMap) -> bool {
    headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum::<usize>()
        > MAX_HEAD_BYTES
}

/// A refusal that closes its connection.
pub(crate) fn last_answer(status: &str, rule: &str, reason: &str) -> String {
    let body = format!("Redoubt refused this: {reason}\n");
    format!(
        "HTTP/1.1 {status}\r\nconnection: close\r\nredoubt-rule: {rule}\r\n\
         content-type: text/plain; charset=utf-8\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    )
}

pub(crate) fn too_long_answer() -> String {
    last_answer(
        "431 Request Header Fields Too Large",
        redoubt_model::policy::rule::MALFORMED,
        TOO_LONG,
    )
}

impl Requests {
    /// Whether the connection ended with a head that was too long. That has been answered.
    pub fn was_too_long(&self) -> bool {
        self.was_too_long.load(SeqCst)
    }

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
    /// Of the head that is being read.
    head_bytes: usize,
    headers: usize,
    /// After a request to change protocols, what looks like a head may be none.
    may_be_upgraded: bool,
    /// Once a head is too long: which request it is, and what is left to write of the answer.
    refusal: Option<(u64, Vec<u8>)>,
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
        head_bytes: 0,
        headers: 0,
        may_be_upgraded: false,
        refusal: None,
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
            self.measure(end.map_or(bytes.len(), |end| end + 1));
            let Some(end) = end else { return };
            bytes = &bytes[end + 1..];
            let line =
                String::from_utf8_lossy(&std::mem::take(&mut self.line)).to_ascii_lowercase();
            self.may_be_upgraded |= match self.expecting {
                Expecting::RequestLine => line.starts_with("connect"),
                _ => line.starts_with("upgrade:"),
            };
            self.expecting = self.after(&line);
            match self.expecting {
                Expecting::Header { .. } => self.headers += 1,
                _ => (self.head_bytes, self.headers) = (0, 0),
            }
        }
    }

    fn measure(&mut self, more: usize) {
        let (most, request) = match self.expecting {
            Expecting::RequestLine => (MAX_REQUEST_LINE_BYTES, self.begun + 1),
            Expecting::Header { .. } => (MAX_HEAD_BYTES - 1, self.begun),
            _ => return,
        };
        self.head_bytes += more;
        // The request line is counted among the headers.
        if (self.head_bytes > most || self.headers > MAX_HEADERS + 1) && !self.may_be_upgraded {
            self.refusal.get_or_insert_with(|| (request, too_long_answer().into()));
        }
    }

    fn is_discarding(&self) -> bool {
        let is_of_it = |it: &(u64, _)| self.begun <= it.0;
        self.refusal.as_ref().is_some_and(is_of_it)
            && (1..MAX_DISCARDED_BYTES).contains(&self.head_bytes)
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

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for Followed<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (own, before) = (&mut *self, buf.filled().len());
        while own.refusal.is_none() || own.is_discarding() {
            ready!(Pin::new(&mut own.stream).poll_read(cx, buf))?;
            own.take(&buf.filled()[before..]);
            if own.refusal.is_none() {
                return Poll::Ready(Ok(()));
            }
            own.requests.was_too_long.store(true, SeqCst);
            if buf.filled().len() == before {
                own.head_bytes = 0;
            }
            buf.set_filled(before);
        }
        while let Some((_, answer)) = own.refusal.as_mut().filter(|it| !it.1.is_empty()) {
            let written = ready!(Pin::new(&mut own.stream).poll_write(cx, answer))?;
            answer.drain(..if written == 0 { answer.len() } else { written });
        }
        ready!(Pin::new(&mut own.stream).poll_shutdown(cx))?;
        Poll::Ready(Err(io::Error::other(TOO_LONG)))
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
