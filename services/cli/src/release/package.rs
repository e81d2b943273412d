//! Signing a folder, sending it, and getting one back.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use redoubt_chassis::{
    home::Home,
    package::{self, ENVELOPE, Envelope, transfer},
    within,
};
use redoubt_model::release::Manifest;
use redoubt_proto::{AliasState, InspectRequest, PackagePiece, package_piece::Kind};
use serde_json::json;
use tonic::Streaming;

use crate::{
    args::{Named, Versioned},
    client::{Client, PATIENT},
    local,
    print::{Printer, count},
};

pub async fn sign(folder: &Path, out: Printer) -> Result<()> {
    let manifest = package::describe(folder).context("nothing is signed")?;
    let (home, path) = (Home::from_env()?, folder.join(ENVELOPE));
    // Signing needs only a key, which a first start makes.
    let client = if crate::client::own_key(&home).exists() {
        Client::open(home)?
    } else {
        local::ensure_up(home).await?
    };
    let envelope = Envelope::of(&manifest)?.signed(&client.key)?;
    // Not through a link that came with the folder.
    let _ = fs::remove_file(&path);
    fs::write(&path, envelope.text())
        .with_context(|| format!("cannot write {}", path.display()))?;
    let Manifest { name, version, files, .. } = &manifest;
    let json = json!({ "name": name, "version": version, "digest": envelope.manifest()?.1, "envelope": path.to_string_lossy() });
    Ok(out.result(json, || {
        format!(
            "Signed {name}@{version}, of {}. Next: redoubt release submit {}",
            count(files.len(), "file"),
            folder.display()
        )
    })?)
}

/// Gives the alias, and the version that it now has.
pub async fn submit(folder: &Path) -> Result<(AliasState, String)> {
    let text = fs::read_to_string(folder.join(ENVELOPE)).with_context(|| {
        format!("{} is not signed; `redoubt release sign` does that", folder.display())
    })?;
    let (manifest, _) = Envelope::read(&text)?.manifest()?;
    package::verify(folder, &manifest.files).context("nothing is submitted")?;
    let client = local::ensure_up(Home::from_env()?).await?;
    let first = PackagePiece { kind: Some(Kind::Envelope(text.clone())) };
    let request = client.sign("Releases/Submit", first)?;
    let request = request.map(|_| transfer::send(Kind::Envelope(text), folder, &manifest));
    Ok((
        within(transfer::WHOLE_LIMIT, super::connect(&client).await.submit(request)).await?,
        manifest.version,
    ))
}

/// Its envelope, and its files to come.
pub async fn inspect(
    client: &Client,
    Versioned(Named { name, version }): Versioned,
) -> Result<(Envelope, Streaming<PackagePiece>)> {
    let request = client
        .sign("Releases/Inspect", InspectRequest { name, version: version.unwrap_or_default() })?;
    let mut pieces = within(PATIENT, super::connect(client).await.inspect(request)).await?;
    Ok((transfer::envelope(&mut pieces).await?, pieces))
}

pub async fn fetch(client: &Client, release: Versioned, folder: &Path, out: Printer) -> Result<()> {
    let (envelope, mut pieces) = inspect(client, release).await?;
    let (manifest, digest) = envelope.manifest()?;
    fs::create_dir(folder).with_context(|| {
        format!("cannot make {}; name a folder that does not exist yet", folder.display())
    })?;
    fs::write(folder.join(ENVELOPE), envelope.text())?;
    transfer::unpack(&mut pieces, &manifest, folder).await?;
    package::verify(folder, &manifest.files)?;
    let json = json!({ "digest": digest, "folder": folder.to_string_lossy(), "lineage": manifest.lineage });
    Ok(out.result(json, || {
        format!("{} are in {}.", count(manifest.files.len(), "file"), folder.display())
    })?)
}
