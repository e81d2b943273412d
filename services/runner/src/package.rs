//! This runner's copies of releases. A run sees one read-only, and each is checked at every launch.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use redoubt_chassis::{
    files,
    package::{self, Envelope, transfer},
};
use redoubt_model::identity::Service;
use redoubt_proto::{FetchRequest, LARGE_MESSAGE_BYTES, releases_client::ReleasesClient};
use tokio::task::block_in_place;

use crate::Runner;

/// A copy that no run has started from for this long is removed.
const UNUSED: Duration = Duration::from_secs(7 * 86_400);
const FILES: &str = "files";

async fn fetch(runner: &Runner, request: FetchRequest, into: &Path) -> Result<()> {
    let ask = |channel, request| async {
        ReleasesClient::new(channel)
            .max_decoding_message_size(LARGE_MESSAGE_BYTES)
            .fetch(request)
            .await
    };
    let mut pieces =
        runner.node.replicas(Service::Release).send(transfer::PIECE_LIMIT, &request, ask).await?;
    let envelope = transfer::envelope(&mut pieces).await?;
    fs::write(into.join(package::ENVELOPE), envelope.text())?;
    fs::create_dir(into.join(FILES))?;
    transfer::unpack(&mut pieces, &envelope.manifest()?.0, &into.join(FILES)).await
}

/// A folder of the runner's, in which what is a week old, and no live run's, is removed.
pub fn shelf(runner: &Runner, name: &str) -> Result<PathBuf> {
    let shelf = runner.node.state().join(name);
    files::make_private_dir(&shelf)?;
    let in_use = |name: &str| {
        runner.runs.live().iter().any(|run| {
            let pass = run.credentials().1;
            run.id == name
                || pass.token().release.iter().any(|it| it.digest == name)
                || pass.token().job().is_some_and(|it| it.inputs.values().any(|it| it == name))
        })
    };
    for entry in fs::read_dir(&shelf)?.flatten() {
        let is_old = entry
            .metadata()
            .and_then(|it| it.modified())
            .is_ok_and(|it| it.elapsed().is_ok_and(|age| age > UNUSED));
        if is_old && !in_use(&entry.file_name().to_string_lossy()) {
            let _ = redoubt_chassis::files::remove_all(&entry.path());
        }
    }
    Ok(shelf.canonicalize()?)
}

fn check(copy: &Path, digest: &str) -> Result<()> {
    let (manifest, own) =
        Envelope::read(&files::read(&copy.join(package::ENVELOPE))?)?.manifest()?;
    ensure!(own == digest, "its manifest is not the one that the run was admitted with");
    package::verify(&copy.join(FILES), &manifest.files)?;
    Ok(fs::File::open(copy)?.set_modified(SystemTime::now())?)
}

/// The folder that holds exactly the package with this digest.
async fn provide(runner: &Runner, token: &str, digest: &str) -> Result<PathBuf> {
    let copies = block_in_place(|| shelf(runner, "releases"))?;
    let copy = copies.join(digest);
    if !copy.exists() {
        let aside = tempfile::tempdir_in(&copies)?;
        fetch(runner, FetchRequest { token: token.into(), digest: digest.into() }, aside.path())
            .await
            .context("the release cannot be fetched")?;
        // This fails if another launch was quicker, whose copy is as good.
        let _ = fs::rename(aside.path(), &copy);
    }
    block_in_place(|| check(&copy, digest)).map_err(|error| {
        if error
            .root_cause()
            .downcast_ref::<io::Error>()
            .is_some_and(|it| it.kind() != io::ErrorKind::NotFound)
        {
            return error;
        }
        // Not removed, since runs that are live have it mounted.
        let _ =
            fs::rename(&copy, copies.join(format!("{digest}.{}", redoubt_chassis::random_hex(4))));
        error.context("this runner's copy of the release is not what was signed, and is set aside")
    })?;
    Ok(copy.join(FILES))
}

/// Where a run finds its packages.
#[derive(Default)]
pub struct Packages {
    /// The release that it runs, or that a job begins with.
    pub own: Option<PathBuf>,
    /// A round's parts, by their participants.
    pub parts: Vec<(String, PathBuf)>,
}

pub async fn provide_all(
    runner: &Runner,
    jwt: &str,
    token: &redoubt_model::token::RunToken,
) -> Result<Packages> {
    let mut packages = Packages::default();
    if let Some(release) = &token.release {
        packages.own = Some(provide(runner, jwt, &release.digest).await?);
    }
    for (name, digest) in token.job().iter().flat_map(|it| &it.inputs) {
        packages.parts.push((name.clone(), provide(runner, jwt, digest).await?));
    }
    Ok(packages)
}
