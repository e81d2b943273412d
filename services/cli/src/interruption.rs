//! For a command that must tidy up before it ends.

use std::io;

use futures::future::select_all;
use tokio::signal::unix::{SignalKind, signal};

/// From this call on, none of these signals ends the process. The future resolves at the first.
pub fn listen() -> io::Result<impl Future<Output = ()>> {
    let kinds = [
        SignalKind::interrupt(),
        SignalKind::terminate(),
        SignalKind::hangup(),
        SignalKind::quit(),
    ];
    let mut all = kinds.into_iter().map(signal).collect::<io::Result<Vec<_>>>()?;
    Ok(async move { drop(select_all(all.iter_mut().map(|it| Box::pin(it.recv()))).await) })
}
