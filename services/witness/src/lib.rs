//! A witness, for another team's machine. It speaks C2SP's tlog-witness protocol, and cosigns only a
//! checkpoint that extends the last one that it saw of that log.

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use axum::{
    Router,
    body::{Body, to_bytes},
    extract::{Path, State},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use parking_lot::Mutex;
use redoubt_chassis::{
    checkpoint::{Checkpoint, LedgerKey},
    cosignature::WitnessKey,
    files,
    keys::SigningKey,
};
use tlog_tiles::{Hash, tlog};
use tokio::{net::TcpListener, task::block_in_place, time::timeout};

const MAX_BODY_BYTES: usize = 16 << 10;
const MAX_PROOF_LINES: usize = 63;
const READ_LIMIT: Duration = Duration::from_secs(10);

struct Log {
    key: LedgerKey,
    /// Named by the SHA-256 of its origin.
    file: PathBuf,
    /// With this witness's cosignature.
    latest: Mutex<Option<Checkpoint>>,
}

pub struct Witness {
    pub key: WitnessKey,
    signer: SigningKey,
    logs: Vec<Log>,
    _lock: std::fs::File,
}

/// The old size, the proof, and the checkpoint.
fn parse(body: &str) -> Option<(u64, Vec<Hash>, &str)> {
    let (head, note) = body.split_once("\n\n")?;
    let mut lines = head.split('\n');
    let size = lines.next()?.strip_prefix("old ")?;
    let proof = lines
        .map(|it| Some(Hash(BASE64_STANDARD.decode(it).ok()?.try_into().ok()?)))
        .collect::<Option<Vec<_>>>()?;
    Some((
        size.parse()
            .ok()
            .filter(|it: &u64| it.to_string() == size && proof.len() <= MAX_PROOF_LINES)?,
        proof,
        note,
    ))
}

impl Witness {
    /// Makes its key on first use.
    pub fn open(folder: PathBuf, name: &str, logs: Vec<LedgerKey>) -> Result<Self> {
        files::make_private_dir(&folder)?;
        let (lock, key_file) = (std::fs::File::open(&folder)?, folder.join("witness.key"));
        ensure!(lock.try_lock().is_ok(), "another witness is using {}", folder.display());
        if !key_file.exists() {
            SigningKey::generate()?.save(&key_file)?;
        }
        let load = |key: LedgerKey| {
            let file = folder.join(redoubt_model::digest(key.origin()));
            let latest = files::read_if_present(&file)?
                .map(|note| key.open(&note))
                .transpose()
                .with_context(|| format!("{} is not this log's", file.display()))?;
            Ok(Log { key, file, latest: Mutex::new(latest) })
        };
        let signer = SigningKey::load(&key_file)?;
        Ok(Self {
            key: WitnessKey::new(name, &signer)?,
            signer,
            logs: logs.into_iter().map(load).collect::<Result<_>>()?,
            _lock: lock,
        })
    }

    /// The cosignature's line, for the body of a request to add a checkpoint.
    pub fn add(&self, body: &str) -> Result<String, (StatusCode, String)> {
        let refuse = |status, words: &str| (status, format!("{words}\n"));
        let (old, proof, note) = parse(body).ok_or_else(|| {
            refuse(
                StatusCode::BAD_REQUEST,
                "send `old SIZE`, a proof, an empty line and a checkpoint",
            )
        })?;
        let log =
            self.logs.iter().find(|it| note.lines().next() == Some(it.key.origin())).ok_or_else(
                || refuse(StatusCode::NOT_FOUND, "this witness does not know that log"),
            )?;
        let new = log
            .key
            .open(note)
            .map_err(|error| refuse(StatusCode::FORBIDDEN, &error.to_string()))?;
        if old > new.size {
            return Err(refuse(StatusCode::BAD_REQUEST, "the old size is above the checkpoint's"));
        }
        let mut latest = log.latest.lock();
        let size = latest.as_ref().map_or(0, |it| it.size);
        if old != size {
            return Err(refuse(StatusCode::CONFLICT, &size.to_string()));
        }
        let extends = match latest.as_ref().filter(|it| it.size > 0) {
            Some(it) => tlog::check_tree(&proof, new.size, new.root, it.size, it.root).is_ok(),
            // The empty tree has one root.
            None => proof.is_empty() && (new.size > 0 || new.root == tlog::EMPTY_HASH),
        };
        if !extends {
            // The log's own signature on two histories is the proof that it rewrote one.
            let _ =
                latest.as_ref().map(|_| files::replace(&log.file.with_extension("refused"), note));
            return Err(refuse(
                StatusCode::UNPROCESSABLE_ENTITY,
                "this does not extend the checkpoint that was cosigned before",
            ));
        }
        let failed =
            |error: anyhow::Error| refuse(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string());
        let line = self.key.cosign(&self.signer, note, jiff::Timestamp::now()).map_err(failed)?;
        let cosigned = Checkpoint { note: format!("{note}{line}"), ..new };
        log.key
            .open(&cosigned.note)
            .map_err(|error| refuse(StatusCode::BAD_REQUEST, &error.to_string()))?;
        files::replace(&log.file, &cosigned.note).map_err(failed)?;
        *latest = Some(cosigned);
        Ok(line)
    }

    /// `ready` is told where it listens.
    pub async fn serve(self, address: SocketAddr, ready: impl FnOnce(SocketAddr)) -> Result<()> {
        let listener = TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot listen on {address}"))?;
        ready(listener.local_addr()?);
        let routes = Router::new()
            .route("/add-checkpoint", post(add_checkpoint))
            .route("/{origin}/checkpoint", get(checkpoint));
        Ok(axum::serve(listener, routes.with_state(Arc::new(self))).await?)
    }
}

async fn add_checkpoint(State(witness): State<Arc<Witness>>, body: Body) -> Response {
    let body = timeout(READ_LIMIT, to_bytes(body, MAX_BODY_BYTES))
        .await
        .ok()
        .and_then(Result::ok)
        .unwrap_or_default();
    match block_in_place(|| witness.add(str::from_utf8(&body).unwrap_or_default())) {
        Err((StatusCode::CONFLICT, size)) => {
            (StatusCode::CONFLICT, [(header::CONTENT_TYPE, "text/x.tlog.size")], size)
                .into_response()
        }
        answer => answer.into_response(),
    }
}

async fn checkpoint(
    State(witness): State<Arc<Witness>>,
    Path(origin): Path<String>,
) -> Result<String, StatusCode> {
    let log = witness.logs.iter().find(|it| it.file.file_name() == Some(origin.as_ref()));
    log.and_then(|it| Some(it.latest.lock().as_ref()?.note.clone())).ok_or(StatusCode::NOT_FOUND)
}
