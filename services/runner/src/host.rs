//! What this machine offers for making sandboxes.

use std::{
    ffi::OsStr,
    fs::{self, Permissions},
    io,
    os::unix::{ffi::OsStrExt, fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Stdio,
    sync::OnceLock,
};

use anyhow::{Context, Result};
use redoubt_chassis::{files, home::Home};
use redoubt_init::protocol::Confinement;
use tokio::{
    process::{Child, Command},
    sync::{mpsc, oneshot},
};

use crate::{
    cgroup::{Cgroups, Own},
    view::{SearchedTools, SystemSettings},
};

const INIT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/init"));
/// The user and group of a workload whose runner is root. No distribution hands this id out, and
/// unlike `nobody` it is shared with no daemon.
pub const UNPRIVILEGED_ID: u32 = 65_530;

type Spawn = (Command, oneshot::Sender<io::Result<Child>>);

pub struct Host {
    pub init: PathBuf,
    pub cgroups: Cgroups,
    pub confinement: Confinement,
    /// The id that workloads take, when this process is root.
    pub drop_to: Option<u32>,
    /// Folders that no sandbox sees, whatever it is granted.
    pub masked: Vec<PathBuf>,
    /// Where homes that outlast a run are kept.
    pub homes: PathBuf,
    /// Where the checkouts that lie in others are marked.
    pub checkouts: PathBuf,
    /// Where reviewed workspaces are kept until they are applied or discarded.
    pub reviews: PathBuf,
    /// Where the journals of runs are kept, with what undo needs.
    pub workspaces: PathBuf,
    /// Where shadows' copies are, while they run.
    pub shadows: PathBuf,
    /// Where containers' inits dial.
    pub sockets: PathBuf,
    pub system_settings: SystemSettings,
    pub searched_tools: std::sync::Arc<SearchedTools>,
    cannot_guard: OnceLock<Option<String>>,
    spawner: mpsc::Sender<Spawn>,
    /// Removes the cgroups when its input closes, which it does however this process ends.
    _sweeper: std::process::Child,
}

impl Host {
    pub fn prepare(home: &Home, state: &Path) -> Result<Self> {
        files::make_private_dir(state)?;
        let state = state.canonicalize()?;
        let init = state.join("init");
        if fs::read(&init).ok().as_deref() != Some(INIT) {
            files::replace(&init, INIT)?;
        }
        fs::set_permissions(&init, Permissions::from_mode(0o755))?;

        // In case the last sweeper was killed with its runner.
        let list = state.join("cgroups");
        let stale = fs::read(&list).unwrap_or_default();
        let stale =
            stale.split(|byte| *byte == 0).filter(|path| !path.is_empty()).map(OsStr::from_bytes);
        redoubt_init::sweep::sweep(&stale.collect::<Vec<_>>());
        let shadows = state.join("shadows");
        let _ = redoubt_chassis::files::remove_all(&shadows);
        let cgroups = Cgroups::prepare(
            &Own::discover(),
            &format!("redoubt-{}", redoubt_chassis::random_hex(4)),
        );
        let groups = cgroups.groups();
        files::replace(
            &list,
            groups.iter().map(|group| group.as_os_str().as_bytes()).collect::<Vec<_>>().join(&0),
        )?;
        let mut sweeper = std::process::Command::new(&init);
        sweeper
            .arg("sweep")
            .args(&groups)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .process_group(0);
        let sweeper = sweeper.spawn().inspect_err(|_| cgroups.remove()).with_context(|| {
            format!(
                "cannot run {}; REDOUBT_HOME must be on a filesystem that allows execution",
                init.display()
            )
        })?;

        Ok(Self {
            init,
            cgroups,
            confinement: redoubt_init::kernel::confinement(),
            drop_to: rustix::process::geteuid().is_root().then_some(UNPRIVILEGED_ID),
            masked: [home.path().to_owned()].into_iter().chain(Home::default_path()).collect(),
            homes: state.join("homes"),
            checkouts: state.join("checkouts"),
            reviews: state.join("reviews"),
            workspaces: state.join("workspaces"),
            cannot_guard: OnceLock::new(),
            shadows,
            sockets: state.join("sockets"),
            system_settings: SystemSettings::new(state.join("etc")),
            searched_tools: Default::default(),
            spawner: start_spawner()?,
            _sweeper: sweeper,
        })
    }

    /// Why no sandbox here can have a guard, if none can.
    pub fn cannot_guard(&self) -> Option<&str> {
        self.cannot_guard.get_or_init(|| guard_fault(&self.init)).as_deref()
    }

    /// With the homes that hold the launcher's own keys, which need not be the runner's.
    pub fn masked_for(&self, launch: &redoubt_proto::Launch) -> Vec<PathBuf> {
        let theirs = [
            launch.caller_state.clone().into(),
            Path::new(&launch.user_home).join(".local/state/redoubt"),
        ];
        self.masked
            .iter()
            .cloned()
            .chain(theirs.into_iter().filter(|it| it.is_absolute()))
            .collect()
    }

    pub async fn spawn(&self, command: Command) -> io::Result<Child> {
        let (reply, child) = oneshot::channel();
        self.spawner.send((command, reply)).await.map_err(|_| io::ErrorKind::BrokenPipe)?;
        child.await.map_err(|_| io::ErrorKind::BrokenPipe)?
    }

    /// Before 0.12, bubblewrap follows a link that is put in its way while it makes mount points, and
    /// then makes them on the host (CVE-2026-87766).
    pub fn has_safe_mount_points(&self) -> bool {
        let ask = |program| std::process::Command::new(program).arg("--version").output().ok();
        let said = self.bubblewrap().ok().and_then(ask).map(|ran| ran.stdout).unwrap_or_default();
        let said = String::from_utf8_lossy(&said);
        let numbers = said.trim().split([' ', '.']).filter_map(|word| word.parse::<u32>().ok());
        numbers.ge([0, 12])
    }

    /// Looked for at each launch, so that installing it needs no restart.
    pub fn bubblewrap(&self) -> Result<PathBuf> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let folders = std::env::split_paths(&path).filter(|folder| folder.is_absolute());
        let mut candidates = folders.chain(["/usr/bin".into()]).map(|folder| folder.join("bwrap"));
        candidates.find(|path| path.is_file()).context(
            "bubblewrap is not installed: `sudo apt-get install bubblewrap`, \
             or your system's equivalent",
        )
    }
}

fn guard_fault(init: &Path) -> Option<String> {
    let said = match std::process::Command::new(init).arg("check-guard").output() {
        Ok(ran) if ran.status.success() => return None,
        Ok(ran) => String::from_utf8_lossy(&ran.stderr).trim().to_owned(),
        Err(error) => error.to_string(),
    };
    Some(format!("this machine cannot guard a workspace ({said})"))
}

/// `--die-with-parent` ties a sandbox to the thread that started it, not to the process. So all
/// start from this one thread, which never retires.
fn start_spawner() -> io::Result<mpsc::Sender<Spawn>> {
    let ((spawner, mut requests), runtime) =
        (mpsc::channel::<Spawn>(64), tokio::runtime::Handle::current());
    std::thread::Builder::new().name("spawner".into()).spawn(move || {
        let _runtime = runtime.enter();
        while let Some((mut command, reply)) = requests.blocking_recv() {
            let _ = reply.send(command.spawn());
        }
    })?;
    Ok(spawner)
}
