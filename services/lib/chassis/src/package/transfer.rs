//! A package as a stream: one piece that says what it holds, and then its files in the manifest's order.

use std::{
    fs,
    io::Read,
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use redoubt_model::release::{File, Manifest};
use redoubt_proto::{PackagePiece, package_piece::Kind};
use tokio::{io::AsyncWriteExt, sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use super::{Envelope, PIECE_BYTES};

pub const PIECE_LIMIT: Duration = Duration::from_secs(30);
pub const WHOLE_LIMIT: Duration = Duration::from_secs(3600);

/// A file that cannot be read ends the stream, and is then refused by name.
pub fn send(first: Kind, folder: &Path, manifest: &Manifest) -> ReceiverStream<PackagePiece> {
    let plain = manifest.files.iter().filter(|it| matches!(it.1, File::Plain { .. }));
    let (paths, (to, pieces)) =
        (Vec::from_iter(plain.map(|it| folder.join(it.0))), mpsc::channel(2));
    tokio::task::spawn_blocking(move || {
        let send = |kind| to.blocking_send(PackagePiece { kind: Some(kind) }).ok();
        send(first)?;
        for path in paths {
            let (file, mut data) = (fs::File::open(path).ok()?, Vec::new());
            while (&file).take(PIECE_BYTES as u64).read_to_end(&mut data).ok()? > 0 {
                send(Kind::Data(std::mem::take(&mut data).into()))?;
            }
        }
        Some(())
    });
    ReceiverStream::new(pieces)
}

pub async fn next(pieces: &mut Streaming<PackagePiece>) -> Result<Option<Kind>> {
    Ok(timeout(PIECE_LIMIT, pieces.message())
        .await
        .context("the package did not arrive")??
        .and_then(|it| it.kind))
}

pub async fn envelope(pieces: &mut Streaming<PackagePiece>) -> Result<Envelope> {
    let Some(Kind::Envelope(text)) = next(pieces).await? else {
        bail!("the stream must start with `envelope`")
    };
    Envelope::read(&text)
}

/// Into an empty folder, which anyone who can reach it can read: a container's user is not its maker.
pub async fn unpack(
    pieces: &mut Streaming<PackagePiece>,
    manifest: &Manifest,
    into: &Path,
) -> Result<()> {
    for (path, file) in &manifest.files {
        let path = into.join(path);
        fs::create_dir_all(path.parent().unwrap_or(into))?;
        let (mut left, mode) = match file {
            File::Link { link } => {
                symlink(link, &path)?;
                continue;
            }
            File::Plain { bytes, executable, .. } => {
                (*bytes, if *executable { 0o755 } else { 0o644 })
            }
        };
        let mut file = tokio::fs::File::create_new(&path).await?;
        while left > 0 {
            let Some(Kind::Data(data)) = next(pieces).await? else { bail!("it was cut short") };
            file.write_all(&data).await?;
            left = left.saturating_sub(data.len().max(1) as u64);
        }
        file.flush().await?;
        file.set_permissions(fs::Permissions::from_mode(mode)).await?;
    }
    for folder in
        walkdir::WalkDir::new(into).into_iter().flatten().filter(|it| it.file_type().is_dir())
    {
        fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o755))?;
    }
    Ok(())
}
