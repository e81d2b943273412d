//! `backup` and `restore`.

mod key;
mod root;

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, IsTerminal, Read, Write},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};
use redoubt_chassis::{
    files::{self, remove_all},
    home::Home,
    provision::{Homes, STORING},
    within,
};
use redoubt_ledger::{CHECKPOINT_FILE, RESTORED_FILE};
use redoubt_model::{identity::Service, text::inert};
use redoubt_proto::{
    AcceptRestoreRequest, ledger_client::LedgerClient, release_client::ReleaseClient,
};
use redoubt_store::{
    Database, SUPERUSER,
    archive::{self, Manifest, Recipient, Source},
};
use serde_json::json;

pub use self::{key::ensure_key, root::Root};
use crate::{
    args::{BackupArgs, RestoreArgs},
    client::{Client, PATIENT},
    local,
    output::Output,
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

async fn write(
    root: &Root,
    database: &Database,
    recipients: &[Recipient],
    to: impl Write,
) -> Result<Manifest> {
    let (deployment, scratch) = (root.deployment()?, root.scratch()?);
    let homes = matches!(root, Root::Homes(_));
    let source = Source {
        deployment,
        homes,
        root: root.path(),
        files: root.files()?,
        trees: root.trees()?,
        recipients,
    };
    archive::write(source, database, &scratch, to).await
}

async fn write_file(
    root: &Root,
    database: &Database,
    recipients: &[Recipient],
    path: &Path,
) -> Result<Manifest> {
    let mut output = Output::to(path)?;
    let manifest = write(root, database, recipients, &mut output.file).await?;
    output.finish()?;
    Ok(manifest)
}

/// What its owner must know.
fn advice(
    root: &Root,
    manifest: &Manifest,
    recipients: &[Recipient],
    is_own_key: bool,
) -> Result<String> {
    let records = count(manifest.records() as usize, "record");
    let keys = Vec::from_iter(recipients.iter().map(|it| &*it.name)).join(", ");
    let mut text = format!(
        "The backup holds {records}, what runs have kept, and the private keys. It is encrypted for {keys}.\n\
         It cannot be restored without the private half of that key"
    );
    text += match is_own_key && key::private_path(&root.main()?).exists() {
        true => {
            ". `redoubt backup --print-key` prints it: keep a copy on another machine, apart from the backups."
        }
        false => ", so be sure that you have it.",
    };
    if let Some(first) = manifest.left_out.first() {
        text += &format!(
            "\nLEFT OUT: {} that cannot be read, such as {}",
            count(manifest.left_out.len(), "file"),
            inert(first)
        );
    }
    Ok(text)
}

fn print_key(home: &Home) -> Result<()> {
    ensure_key(home)?;
    let key = files::read_if_present(&key::private_path(home))?;
    Ok(io::stdout()
        .write_all(key.context("the key's private half is not on this machine")?.as_bytes())?)
}

pub async fn backup(args: BackupArgs, out: Printer) -> Result<()> {
    let BackupArgs { file, recipients, place, .. } = args;
    // Not by the parser of arguments, which would quote a private key that was given by mistake.
    let mut recipients = recipients
        .iter()
        .map(|it| it.parse())
        .collect::<Result<Vec<_>>>()
        .context("--recipient")?;
    let root = root(place.homes)?;
    root.deployment()?;
    let Some(path) = &file else { return print_key(&root.main()?) };
    let is_own_key = recipients.is_empty();
    if is_own_key {
        recipients.push(ensure_key(&root.main()?)?);
    }
    root.require_its_database(place.database.is_some())?;
    let database = match (&root, &place.database) {
        (Root::Homes(homes), Some(url)) => setup::database(url, homes)?,
        (Root::Homes(_), None) => bail!("--homes needs --database"),
        (Root::Home(home), Some(url)) => setup::database_of(url, home)?,
        (Root::Home(home), None) => {
            ensure!(
                local::postgres_pid(home).is_some(),
                "Postgres is not running; `redoubt up` starts it"
            );
            Database::private(home, SUPERUSER)?
        }
    };
    let told = |it: &Manifest| advice(&root, it, &recipients, is_own_key);
    if path == Path::new("-") {
        ensure!(!io::stdout().is_terminal(), "a backup is not for a terminal; send it to a file");
        print::note(&told(&write(&root, &database, &recipients, io::stdout()).await?)?);
        return Ok(());
    }
    let manifest = write_file(&root, &database, &recipients, path).await?;
    let json = json!({ "backup": path.to_string_lossy(), "deployment": manifest.deployment, "records": manifest.records(),
        "recipients": Vec::from_iter(recipients.iter().map(|it| &*it.name)), "left_out": manifest.left_out });
    let told = told(&manifest)?;
    if out.json {
        print::note(&told);
    }
    Ok(out.result(json, || told)?)
}

/// Loads the database of a restore that waits, after making a backup of the one that it replaces.
pub async fn load_waiting(root: &Root, database: &Database) -> Result<()> {
    let waiting = root.scratch()?.join(WAITING);
    if !waiting.exists() {
        return Ok(());
    }
    root.require_stopped(&STORING).context("a restore waits to be loaded")?;
    if database.records().await? > 0 {
        let path = waiting.with_file_name(format!(
            "replaced-{}.tar.age",
            jiff::Timestamp::now().as_millisecond()
        ));
        write_file(root, database, &[ensure_key(&root.main()?)?], &path).await?;
        print::note(&format!("the database that is being replaced is kept in {}", path.display()));
    }
    database.load(&waiting.join(archive::DATABASE), &Manifest::read(&waiting)?.tables).await?;
    remove_all(&waiting)
}

/// `mv` keeps owners and links from one volume to another. The tree gets its name only when it is whole.
fn move_tree(from: &Path, to: &Path) -> Result<()> {
    // It was removed while the backup was being made.
    if from.symlink_metadata().is_err() {
        return Ok(());
    }
    let aside = to.with_file_name(".restoring");
    files::make_private_dir(to.parent().unwrap_or(to))?;
    let _ = remove_all(&aside);
    let moved =
        Command::new("mv").arg("-T").args([from, &aside]).output().context("cannot run mv")?;
    ensure!(
        moved.status.success(),
        "cannot restore {}: {}",
        to.display(),
        inert(&String::from_utf8_lossy(&moved.stderr))
    );
    Ok(fs::rename(aside, to)?)
}

/// Puts back only the files that are missing. Those that are there are newer, and hold the freezes
/// and revocations made since.
fn put_back(root: &Root, unpacked: &Path, manifest: &Manifest) -> Result<()> {
    let mut names: Vec<_> =
        manifest.digests.keys().filter_map(|it| it.strip_prefix(archive::FILES).ok()).collect();
    // As when it was founded, the file that says that the keys are whole goes last.
    names.sort_by_key(|name| name.ends_with("deployment"));
    let homes = root.homes()?;
    let is_wanted = |name: &&Path| {
        let folder = name.iter().next().unwrap_or_default();
        let is_unused_replica = manifest.homes
            && folder.to_string_lossy().contains('-')
            && !homes.iter().any(|(_, home)| home.path().ends_with(folder));
        !root.path().join(name).exists() && !is_unused_replica
    };
    for tree in manifest.trees.iter().map(PathBuf::as_path).filter(is_wanted) {
        move_tree(&archive::tree_in(unpacked, tree), &root.path().join(tree))?;
    }
    let _ = remove_all(&unpacked.join(archive::TREES));
    for name in names.into_iter().filter(is_wanted) {
        let path = root.path().join(name);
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

fn unpack(root: &Root, path: &Path, key: Option<&Path>) -> Result<Manifest> {
    root.require_stopped(&Service::ALL)?;
    let from: Box<dyn Read> = match path == Path::new("-") {
        true => Box::new(io::stdin()),
        false => {
            Box::new(File::open(path).with_context(|| format!("cannot read {}", path.display()))?)
        }
    };
    let stage = tempfile::tempdir_in(root.scratch()?)?;
    let manifest = archive::decrypt(from, || key::load(&root.main()?, key))
        .and_then(|tar| archive::unpack(tar, stage.path()))
        .context("nothing is restored from this backup")?;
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
    let _ = remove_all(&waiting);
    fs::rename(stage.keep(), &waiting)?;
    put_back(root, &waiting, &manifest)?;
    key::adopt(&root.main()?, key)?;
    Ok(manifest)
}

pub async fn restore(args: RestoreArgs, out: Printer) -> Result<()> {
    let Some(path) = args.file else { return accept(&args.reason.unwrap_or_default(), out).await };
    let root = root(args.place.homes)?;
    let manifest = match &root {
        Root::Homes(homes) => unpack(&root, &path, args.key.as_deref())
            .and_then(|it| homes.hand_over().map(|()| it))?,
        Root::Home(home) => {
            let _lock = local::lock(home).await?;
            root.require_its_database(args.place.database.is_some())?;
            let manifest = unpack(&root, &path, args.key.as_deref())?;
            // Again, since the settings may have come with the backup.
            root.require_its_database(args.place.database.is_some())
                .context("the files are restored, and the database is not")?;
            let database = match &args.place.database {
                Some(url) => {
                    let database = setup::database_of(url, home)?;
                    database.migrate().await.map(|()| database)?
                }
                None => local::ensure_postgres(home)
                    .await
                    .and_then(|()| Database::private(home, SUPERUSER))?,
            };
            load_waiting(&root, &database).await?;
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
    if let Some((index, _)) = accepted.first() {
        // This CLI is a witness too, and its checkpoint is of the history that is now given up.
        let own = client.state(CHECKPOINT_FILE);
        let _ = fs::rename(&own, own.with_extension(format!("before-{index}")));
    }
    let mut names = BTreeSet::new();
    for replica in client.channels(Service::Release) {
        let request =
            client.sign("Release/AcceptRestore", AcceptRestoreRequest { reason: reason.into() })?;
        names.extend(
            within(PATIENT, ReleaseClient::new(replica).accept_restore(request)).await?.names,
        );
    }
    let taken = match names.is_empty() {
        true => String::new(),
        false => format!(
            "\nThese differed from what `release` last knew:\n  {}",
            Vec::from_iter(names.iter().map(|it| inert(it))).join("\n  ")
        ),
    };
    let Some((index, signed)) = accepted.first() else {
        ensure!(!names.is_empty(), "the ledger is refusing nothing, so there is nothing to decide");
        return Ok(out.result(json!({ "accepted": names }), || taken.trim().into())?);
    };
    Ok(out.result(json!({ "index": index, "signed_records": signed, "accepted": names }), || {
        let lost = signed.map_or("Whether any records are lost is not known".into(), |size| {
            format!("The ledger had signed {size} records")
        });
        format!(
            "The ledger goes on from the restored database, and record {index} says so. {lost}.{taken}"
        )
    })?)
}
