//! `backup` and `restore`.

mod root;

use std::{
    fs::{self, File},
    io::{self, IsTerminal, Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use redoubt_chassis::{
    files,
    home::Home,
    provision::{Homes, STORING},
    within,
};
use redoubt_ledger::{CHECKPOINT_FILE, RESTORED_FILE};
use redoubt_model::identity::Service;
use redoubt_proto::{AcceptRestoreRequest, ledger_client::LedgerClient};
use redoubt_store::{
    Database, SUPERUSER,
    archive::{self, Manifest, Source},
};
use serde_json::json;

pub use self::root::Root;
use crate::{
    args::{Place, RestoreArgs},
    client::{Client, PATIENT},
    local,
    print::{self, Printer, count},
    setup,
};

/// In the scratch folder, an unpacked backup whose database has yet to be loaded.
const WAITING: &str = "restoring";

fn root(homes: Option<PathBuf>) -> Result<Root> {
    let Some(folder) = homes else {
        let home = Home::from_env()?;
        local::require_local(&home)
            .context("backups are made and restored where the services' files are")?;
        return Ok(Root::Home(home));
    };
    Ok(Root::Homes(Homes(folder)))
}

async fn write(root: &Root, database: &Database, to: impl Write) -> Result<Manifest> {
    let (deployment, scratch) = (root.deployment()?, root.scratch()?);
    let homes = matches!(root, Root::Homes(_));
    let source = Source { deployment, homes, root: root.path(), files: root.files()? };
    archive::write(source, database, &scratch, to).await
}

/// Written aside, so that a failure leaves an earlier backup of that name whole.
async fn write_file(root: &Root, database: &Database, path: &Path) -> Result<Manifest> {
    let folder = std::path::absolute(path)?.parent().map(PathBuf::from).unwrap_or_default();
    let mut file = tempfile::NamedTempFile::new_in(&folder)
        .with_context(|| format!("cannot write in {}", folder.display()))?;
    let manifest = write(root, database, &mut file).await?;
    file.as_file().sync_all()?;
    file.persist(path).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(manifest)
}

pub async fn backup(path: &Path, place: Place, out: Printer) -> Result<()> {
    let root = root(place.homes)?;
    root.deployment()?;
    let database = match (&root, &place.database) {
        (Root::Homes(homes), Some(url)) => setup::database(url, homes)?,
        (Root::Homes(_), None) => bail!("--homes needs --database"),
        (Root::Home(_), Some(url)) => Database::at(url)?,
        (Root::Home(home), None) => {
            ensure!(
                local::postgres_pid(home).is_some(),
                "Postgres is not running; `redoubt up` starts it"
            );
            Database::private(home, SUPERUSER)?
        }
    };
    let told = |it: &Manifest| {
        format!(
            "The backup holds {} and the private keys; keep it as you would those.",
            count(it.records() as usize, "record")
        )
    };
    if path == Path::new("-") {
        ensure!(!io::stdout().is_terminal(), "a backup is not for a terminal; send it to a file");
        print::note(&told(&write(&root, &database, io::stdout()).await?));
        return Ok(());
    }
    let manifest = write_file(&root, &database, path).await?;
    let json = json!({ "backup": path.to_string_lossy(), "deployment": manifest.deployment, "records": manifest.records() });
    Ok(out.result(json, || told(&manifest))?)
}

/// Loads the database of a restore that waits, after making a backup of the one that it replaces.
pub async fn load_waiting(root: &Root, database: &Database) -> Result<()> {
    let waiting = root.scratch()?.join(WAITING);
    if !waiting.exists() {
        return Ok(());
    }
    root.require_stopped(&STORING).context("a restore waits to be loaded")?;
    if database.records().await? > 0 {
        let path = waiting
            .with_file_name(format!("replaced-{}.tar", jiff::Timestamp::now().as_millisecond()));
        write_file(root, database, &path).await?;
        print::note(&format!("the database that is being replaced is kept in {}", path.display()));
    }
    database.load(&waiting.join(archive::DATABASE), &Manifest::read(&waiting)?.tables).await?;
    Ok(fs::remove_dir_all(waiting)?)
}

/// Puts back only the files that are missing. Those that are there are newer, and hold the freezes
/// and revocations made since.
fn put_back(root: &Root, unpacked: &Path, manifest: &Manifest) -> Result<()> {
    let mut names: Vec<_> =
        manifest.digests.keys().filter_map(|it| it.strip_prefix(archive::FILES).ok()).collect();
    // As when it was founded, the file that says that the keys are whole goes last.
    names.sort_by_key(|name| name.ends_with("deployment"));
    let homes = root.homes()?;
    for name in names {
        let (path, folder) = (root.path().join(name), name.iter().next().unwrap_or_default());
        let is_unused_replica = manifest.homes
            && folder.to_string_lossy().contains('-')
            && !homes.iter().any(|(_, home)| home.path().ends_with(folder));
        if path.exists() || is_unused_replica {
            continue;
        }
        if name.ends_with("freeze/orders.journal") {
            files::replace(&path.with_file_name(redoubt_freeze::UNMERGED_FILE), "")?;
        }
        files::replace(&path, fs::read(unpacked.join(archive::FILES).join(name))?)?;
    }
    for state in root.states(Service::Ledger)? {
        if !state.join(CHECKPOINT_FILE).exists() {
            files::replace(&state.join(RESTORED_FILE), "")?;
        }
    }
    Ok(())
}

fn unpack(root: &Root, path: &Path) -> Result<Manifest> {
    root.require_stopped(&Service::ALL)?;
    let from: Box<dyn Read> = match path == Path::new("-") {
        true => Box::new(io::stdin()),
        false => {
            Box::new(File::open(path).with_context(|| format!("cannot read {}", path.display()))?)
        }
    };
    let stage = tempfile::tempdir_in(root.scratch()?)?;
    let manifest =
        archive::unpack(from, stage.path()).context("nothing is restored from this backup")?;
    ensure!(
        manifest.homes == matches!(root, Root::Homes(_)),
        "this backup was made {} --homes, and is restored the same way",
        if manifest.homes { "with" } else { "without" }
    );
    if let Some(own) = root.deployment().ok().filter(|own| *own != manifest.deployment) {
        bail!(
            "this backup is of the deployment {}, and {} holds {own}; restore it into an empty place",
            manifest.deployment,
            root.path().display()
        );
    }
    let waiting = root.scratch()?.join(WAITING);
    let _ = fs::remove_dir_all(&waiting);
    fs::rename(stage.keep(), &waiting)?;
    put_back(root, &waiting, &manifest)?;
    Ok(manifest)
}

pub async fn restore(args: RestoreArgs, out: Printer) -> Result<()> {
    let Some(path) = args.file else { return accept(&args.reason.unwrap_or_default(), out).await };
    let root = root(args.homes)?;
    let manifest = match &root {
        Root::Homes(homes) => unpack(&root, &path).and_then(|it| homes.hand_over().map(|()| it))?,
        Root::Home(home) => {
            let _lock = local::lock(home).await?;
            let manifest = unpack(&root, &path)?;
            local::ensure_postgres(home).await?;
            load_waiting(&root, &Database::private(home, SUPERUSER)?).await?;
            manifest
        }
    };
    let json = json!({ "deployment": manifest.deployment, "records": manifest.records(), "time": manifest.time });
    Ok(out.result(json, || {
        format!(
            "Restored the backup of {}, with {}. Now start the deployment.\nIf records may have come after it, the ledger \
             takes none until an owner decides:\n  redoubt restore --accept --reason 'why'",
            manifest.time,
            count(manifest.records() as usize, "record")
        )
    })?)
}

/// Each replica of the ledger keeps its own checkpoint, so each is told.
async fn accept(reason: &str, out: Printer) -> Result<()> {
    let (client, mut accepted) = (Client::open(Home::from_env()?)?, Vec::new());
    for replica in client.channels(Service::Ledger) {
        let request =
            client.sign("Ledger/AcceptRestore", AcceptRestoreRequest { reason: reason.into() })?;
        let answer = within(PATIENT, LedgerClient::new(replica).accept_restore(request)).await?;
        accepted.extend(answer.index.map(|index| (index, answer.signed_records)));
    }
    let Some((index, signed)) = accepted.first() else {
        bail!("the ledger is refusing nothing, so there is nothing to decide")
    };
    // This CLI is a witness too, and its checkpoint is of the history that is now given up.
    let own = client.state(CHECKPOINT_FILE);
    let _ = fs::rename(&own, own.with_extension(format!("before-{index}")));
    Ok(out.result(json!({ "index": index, "signed_records": signed }), || {
        let lost = signed.map_or("Whether any records are lost is not known".into(), |size| {
            format!("The ledger had signed {size} records")
        });
        format!(
            "The ledger goes on from the restored database, and record {index} says so. {lost}."
        )
    })?)
}
