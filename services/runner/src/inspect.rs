//! Finds out what this host can enforce by launching a real sandbox, as a run would.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use redoubt_chassis::home::Home;
use redoubt_init::protocol::Confinement;
use redoubt_model::profile::{Filesystem, Limits};
use serde::{Deserialize, Serialize};

use crate::{
    cgroup::{FIX, Group},
    enclosure::Enclosure,
    host::Host,
    sandbox::{Sandbox, Spec},
    view::{Found, View},
    workspace::Store,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Ok,
    /// Runs work, without something that a profile could ask for.
    Limited,
    Failed,
}

#[derive(Serialize, Deserialize)]
pub struct Check {
    pub name: String,
    pub state: Health,
    /// What was found, and if it is not ok, the fix.
    pub detail: String,
}

impl Check {
    /// `otherwise` is the state for an error.
    pub fn of(name: &str, found: Result<String>, otherwise: Health) -> Self {
        let (state, detail) = found
            .map_or_else(|error| (otherwise, format!("{error:#}")), |detail| (Health::Ok, detail));
        Self { name: name.into(), state, detail }
    }
}

pub async fn inspect(home: &Home) -> Result<Vec<Check>> {
    redoubt_chassis::files::make_private_dir(home.path())?;
    let (state, workspace) = (tempfile::tempdir_in(home.path())?, tempfile::tempdir()?);
    let host = Host::prepare(home, state.path())?;
    let group = Group::create(&host.cgroups, "doctor", &Limits::default(), (1, 1))
        .map_err(|reason| anyhow!(reason))?;
    let folders = [&group.memory, &group.pids, &group.unified].map(Clone::clone);
    let (enclosure, [memory, pids, unified]) = (Enclosure::Cgroup(group), folders);
    let launched =
        tokio::time::timeout(Duration::from_secs(40), launch(&host, &enclosure, workspace.path()))
            .await;
    host.cgroups.remove();
    let launched = launched.unwrap_or_else(|_| Err(anyhow!("the sandbox did not finish")));

    let started = launched
        .map(|()| "a sandbox started with bubblewrap and seccomp, and wrote to its grant".into());
    let mut checks = vec![
        Check::of("sandbox", started, Health::Failed),
        Check::of("landlock", landlock(host.confinement), Health::Limited),
        Check::of("workspace guard", guard(&host), Health::Limited),
    ];
    let cgroups = [
        ("memory limit", &memory, "limits.memory is refused"),
        ("process limit", &pids, "limits.processes is refused"),
        ("pause", &unified, "risk = \"low\" is refused, and a lapsed lease holds runs by signal"),
    ];
    for (name, own, loss) in cgroups {
        let found = own.as_ref().map(|own| {
            format!("enforced beneath {}", own.ancestors().nth(2).unwrap_or(own).display())
        });
        let found = found.map_err(|cause| anyhow!("{cause}, so {loss}. To have it, {FIX}"));
        checks.push(Check::of(name, found, Health::Limited));
    }
    Ok(checks)
}

/// The folders to grant for reading so that `program` starts from the caller's `PATH`.
pub fn installation(
    program: &str,
    path: &str,
    here: &str,
    user_home: &str,
) -> Result<Vec<PathBuf>> {
    let view = View::plan(&Filesystem::default(), here, user_home, &[], true)?;
    Ok(match view.find(program, path) {
        Found::Hidden { grants, .. } => grants,
        _ => Vec::new(),
    })
}

fn guard(host: &Host) -> Result<String> {
    match host.cannot_guard() {
        None => {
            Ok("protected paths are held back, credentials are masked, and changes can be undone"
                .into())
        }
        Some(cause) => Err(anyhow!("{cause}, so runs work on private copies")),
    }
}

fn landlock(confinement: Confinement) -> Result<String> {
    let gap = "a grant that holds a Unix socket at launch is refused, and one that gains a socket later is not noticed";
    ensure!(
        confinement.landlock,
        "Landlock is off or too old to use, so {gap}. It needs Linux 5.19, with landlock in the lsm= parameter"
    );
    ensure!(
        confinement.host_sockets_denied,
        "this Landlock is older than ABI 9, so {gap}. A newer kernel closes the gap"
    );
    Ok("writes are confined a second time, and the host's Unix sockets are denied".into())
}

async fn launch(host: &Host, group: &Enclosure, workspace: &std::path::Path) -> Result<()> {
    let mut view = View::plan(
        &Filesystem::default(),
        workspace.to_str().context("TMPDIR is not UTF-8")?,
        "/",
        &host.masked,
        true,
    )?;
    view.can_guard = host.cannot_guard().is_none();
    let store = Store::new(host, "doctor", workspace.into(), Default::default(), view.guard_plan());
    store.begin()?;

    let command = ["/bin/sh", "-c", "mkdir d && : > d/written && ln d/written written"]
        .map(String::from)
        .to_vec();
    let spec = Spec {
        view: &view,
        store: Some(&store),
        group,
        command,
        env: BTreeMap::new(),
        user: "",
        umask: 0o022,
        terminal: None,
        merge_errors: false,
        egress: &[],
        ingress: false,
        home: None,
        of_run: None,
    };
    let (mut sandbox, _ends) = Sandbox::start(host, spec).await?;
    sandbox.go().await.map_err(|failure| anyhow!("cannot run /bin/sh: {}", failure.reason))?;
    let code = sandbox.exited(|| ()).await;
    sandbox.finish().await;
    ensure!(
        code == Some(0) && workspace.join("written").exists(),
        "the sandbox could not write to {}",
        workspace.display()
    );
    Ok(())
}
