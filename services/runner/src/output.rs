//! What a run prints: passed to whoever is attached, and its tail kept for `redoubt logs`.

use std::{collections::VecDeque, os::fd::OwnedFd};

use bytes::{Bytes, BytesMut};
use parking_lot::Mutex;
use redoubt_proto::{self as proto, RunEvent, run_event::Kind};
use rustix::termios::Winsize;
use sha2::{Digest, Sha256};
use tokio::{
    io::AsyncReadExt,
    net::unix::pipe,
    sync::{Notify, mpsc, watch},
};
use tokio_util::sync::CancellationToken;
use tonic::Status;

/// Someone attached has seen the output already, so less of it is kept.
const DETACHED_TAIL_BYTES: usize = 1 << 20;
const ATTACHED_TAIL_BYTES: usize = 64 << 10;
/// Counted against the tail for each piece, so that many tiny writes cannot outgrow it.
const PIECE_OVERHEAD: usize = 64;
/// More than a terminal holds.
const MAX_READS_AT_SUSPENSION: usize = 32;
const ANSWER_LIMIT: std::time::Duration = std::time::Duration::from_secs(10);

pub type Events = mpsc::Sender<Result<RunEvent, Status>>;

pub struct Output {
    /// Weak, so that the call ends with the run and not with the memory of it.
    attached: Option<mpsc::WeakSender<Result<RunEvent, Status>>>,
    pub tail: watch::Sender<Tail>,
    /// For standard output and standard error: nobody reads it any more.
    pub unread: [CancellationToken; 2],
    /// The master side of the run's terminal, while it has one.
    pub terminal: Mutex<Option<OwnedFd>>,
    /// The workload has stopped on that terminal.
    pub suspended: Notify,
    /// For a shadow and its original, a digest of standard output.
    answer: Mutex<Option<Sha256>>,
}

#[derive(Default)]
pub struct Tail {
    pieces: VecDeque<proto::Output>,
    bytes: usize,
    /// How many pieces have been let go.
    first: usize,
    pub complete: bool,
}

impl Tail {
    /// The pieces from number `from` on that are still kept, and the number after them.
    pub fn since(&self, from: usize) -> (Vec<proto::Output>, usize) {
        (
            self.pieces.iter().skip(from.saturating_sub(self.first)).cloned().collect(),
            self.first + self.pieces.len(),
        )
    }

    fn push(&mut self, piece: proto::Output, limit: usize) {
        self.bytes += piece.data.len() + PIECE_OVERHEAD;
        self.pieces.push_back(piece);
        while self.bytes > limit
            && let Some(oldest) = self.pieces.pop_front()
        {
            self.bytes -= oldest.data.len() + PIECE_OVERHEAD;
            self.first += 1;
        }
    }
}

pub fn event(kind: Kind) -> Result<RunEvent, Status> {
    Ok(RunEvent { kind: Some(kind) })
}

impl Output {
    pub fn new(attached: Option<&Events>) -> Self {
        Self {
            attached: attached.map(Events::downgrade),
            tail: watch::Sender::default(),
            unread: Default::default(),
            terminal: Mutex::default(),
            suspended: Notify::new(),
            answer: Mutex::default(),
        }
    }

    /// The salt is not kept, so the digest tells only whether two answers are the same.
    pub fn digest_with(&self, salt: &str) {
        *self.answer.lock() = Some(Sha256::new_with_prefix(salt));
    }

    /// `None` if its reader has yet to take it all.
    pub async fn answer(&self) -> Option<String> {
        self.answer.lock().as_ref()?;
        tokio::time::timeout(ANSWER_LIMIT, self.tail.subscribe().wait_for(|it| it.complete))
            .await
            .ok()?
            .ok()?;
        self.answer.lock().take().map(|it| format!("{:x}", it.finalize()))
    }

    fn attached(&self) -> Option<Events> {
        self.attached.as_ref()?.upgrade()
    }

    /// Never waits, since a freeze calls it.
    pub fn note(&self, note: String) {
        if let Some(events) = self.attached() {
            let _ = events.try_send(event(Kind::Note(note)));
        }
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
        self.terminal.lock().as_ref().map(|master| rustix::termios::tcsetwinsize(master, size));
    }

    /// Until both streams have ended. A slow reader slows the workload, as with any pipe.
    pub async fn relay(&self, output: pipe::Receiver, errors: pipe::Receiver) {
        tokio::join!(self.relay_one(output, false), self.relay_one(errors, true));
        self.close();
    }

    pub fn close(&self) {
        self.terminal.lock().take();
        self.tail.send_modify(|tail| tail.complete = true);
    }

    async fn relay_one(&self, mut from: pipe::Receiver, stderr: bool) {
        let relay = async {
            let mut buffer = BytesMut::with_capacity(32 << 10);
            loop {
                tokio::select! {
                    read = from.read_buf(&mut buffer) => match read {
                        Ok(1..) => self.pass_on(&buffer, stderr).await,
                        // A terminal ends with an error, not with end of file.
                        _ => break,
                    },
                    () = self.suspended.notified(), if !stderr => self.tell_of_suspension(&from).await,
                }
                buffer.clear();
            }
        };
        self.unread[usize::from(stderr)].run_until_cancelled(relay).await;
    }

    /// What the workload wrote before it stopped comes first, since that puts the screen back.
    async fn tell_of_suspension(&self, terminal: &pipe::Receiver) {
        let mut buffer = vec![0; 4 << 10];
        for _ in 0..MAX_READS_AT_SUSPENSION {
            let Ok(length @ 1..) = rustix::io::read(terminal, &mut buffer[..]) else { break };
            self.pass_on(&buffer[..length], false).await;
        }
        if let Some(events) = self.attached() {
            let _ = events.send(event(Kind::Suspended(proto::End {}))).await;
        }
    }

    async fn pass_on(&self, bytes: &[u8], stderr: bool) {
        let limit = if self.attached.is_some() { ATTACHED_TAIL_BYTES } else { DETACHED_TAIL_BYTES };
        let piece = proto::Output { data: Bytes::copy_from_slice(bytes), stderr };
        if let (Some(answer), false) = (&mut *self.answer.lock(), stderr) {
            answer.update(&piece.data);
        }
        self.tail.send_modify(|tail| tail.push(piece.clone(), limit));
        if let Some(events) = self.attached() {
            let _ = events.send(event(Kind::Output(piece))).await;
        }
    }
}
