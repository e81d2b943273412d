//! A copy of what the system's programs keep in `/etc`, without what holds a credential or describes the
//! machine. It is a copy so that a file is judged and shown as one and the same.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, Permissions},
    mem::MaybeUninit,
    os::{
        fd::OwnedFd,
        unix::fs::{MetadataExt, PermissionsExt, symlink},
    },
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
use md5::{Digest, Md5};
use parking_lot::Mutex;
use redoubt_chassis::files;
use redoubt_model::credentials;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use walkdir::WalkDir;
use wildmatch::WildMatch;

use redoubt_workspace::tree::read_start;

const ETC: &str = "/etc";
const PACKAGES: &str = "/var/lib/dpkg/status";
/// The machine's accounts, network, services and logins. A login shell's files would also reset `PATH`.
const THE_MACHINES: [&str; 52] = [
    "alternatives",
    "apparmor*",
    "bash.bashrc",
    "cloud",
    "containerd",
    "containers",
    "cron*",
    "crypttab",
    "dbus-1",
    "default",
    "dhcp",
    "docker",
    "environment*",
    "fonts",
    "fstab",
    "group*",
    "grub*",
    "gshadow*",
    "host*",
    "init*.d",
    "java*",
    "kubernetes",
    "logrotate*",
    "machine-id",
    "mtab",
    "netplan",
    "network*",
    "Network*",
    "nftables*",
    "openvpn",
    "pam*",
    "passwd*",
    "pki",
    "polkit*",
    "profile*",
    "rc*",
    "redoubt",
    "resolv*",
    "security",
    "shadow*",
    "skel",
    "ssh",
    "ssl",
    "sub?id*",
    "sudo*",
    "sysconfig",
    "sysctl*",
    "systemd",
    "udev",
    "wireguard",
    "wpa_*",
    "zsh",
];
/// How the name of a program's settings goes on after the program's own.
const ENDINGS: [&str; 6] = ["", "rc", ".conf", ".config", "config", ".d"];
const PROGRAM_FOLDERS: [&str; 5] =
    ["/usr/bin", "/usr/sbin", "/usr/lib", "/usr/share", "/usr/local/bin"];
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_BYTES: usize = 64 << 20;
const MAX_ENTRIES: usize = 20_000;

/// It is removed when the last run that shows it is forgotten.
pub struct Snapshot {
    folder: tempfile::TempDir,
    /// Hears of any change to what was copied. Without one, each run gets a new copy.
    changes: Option<OwnedFd>,
}

pub struct SystemSettings {
    copies: PathBuf,
    latest: Mutex<Option<Arc<Snapshot>>>,
}

impl SystemSettings {
    pub fn new(copies: PathBuf) -> Self {
        let _ = fs::remove_dir_all(&copies);
        Self { copies, latest: Mutex::default() }
    }

    pub fn current(&self) -> Result<Arc<Snapshot>> {
        let mut latest = self.latest.lock();
        latest.take_if(|snapshot| snapshot.is_stale());
        if let Some(snapshot) = &*latest {
            return Ok(snapshot.clone());
        }
        files::make_private_dir(&self.copies)?;
        let snapshot = Snapshot::take(&self.copies).context("cannot copy the settings in /etc")?;
        Ok(latest.insert(Arc::new(snapshot)).clone())
    }
}

/// The MD5 of each file of settings as its package brought it. Empty where there is no dpkg.
fn packaged() -> HashMap<PathBuf, String> {
    let status = fs::read_to_string(PACKAGES).unwrap_or_default();
    let entry = |line: &str| {
        let mut words = line.strip_prefix(" /etc/")?.split(' ');
        Some((Path::new(ETC).join(words.next()?), words.next()?.to_owned()))
    };
    status.lines().filter_map(entry).collect()
}

fn is_named_after_a_program(name: &str) -> bool {
    let stems = ENDINGS.iter().filter_map(|ending| name.strip_suffix(ending));
    { stems }.any(|stem| {
        !stem.is_empty()
            && PROGRAM_FOLDERS.iter().any(|folder| Path::new(folder).join(stem).exists())
    })
}

fn may_be_shown(path: &Path, content: &[u8], packaged: Option<&String>) -> bool {
    if packaged.is_some_and(|digest| *digest == hex::encode(Md5::digest(content))) {
        return true;
    }
    let mut names = path.iter().map(|name| name.to_string_lossy());
    !names.any(|name| credentials::is_their_file_name(&name))
        && str::from_utf8(content).is_ok_and(|text| !credentials::is_in(text))
}

impl Snapshot {
    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    fn is_stale(&self) -> bool {
        let mut buffer = [MaybeUninit::uninit(); 1024];
        self.changes.as_ref().is_none_or(|fd| inotify::Reader::new(fd, &mut buffer).next().is_ok())
    }

    fn take(copies: &Path) -> Result<Self> {
        let mut changes = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        let (folder, packaged) = (tempfile::tempdir_in(copies)?, packaged());
        let of_packages: HashSet<_> =
            packaged.keys().filter_map(|path| path.iter().nth(2)).collect();
        let the_machines = THE_MACHINES.map(WildMatch::new);
        let is_wanted = |entry: &walkdir::DirEntry| {
            let Some(name) = entry.file_name().to_str() else { return false };
            let is_a_programs = || {
                !the_machines.iter().any(|pattern| pattern.matches(name))
                    && (of_packages.contains(entry.file_name()) || is_named_after_a_program(name))
            };
            let is_public = || entry.metadata().is_ok_and(|found| found.mode() & 0o004 != 0);
            entry.depth() == 0 || (entry.depth() > 1 || is_a_programs()) && is_public()
        };
        let events = WatchFlags::CREATE
            | WatchFlags::DELETE
            | WatchFlags::MOVE
            | WatchFlags::MODIFY
            | WatchFlags::ATTRIB;
        let mut bytes = 0;
        for entry in
            WalkDir::new(ETC).into_iter().filter_entry(is_wanted).flatten().take(MAX_ENTRIES)
        {
            let (path, kind) = (entry.path(), entry.file_type());
            let copy = folder.path().join(path.strip_prefix(ETC)?);
            if kind.is_dir() {
                changes.take_if(|fd| inotify::add_watch(fd, path, events).is_err());
                fs::create_dir_all(&copy)?;
                fs::set_permissions(&copy, Permissions::from_mode(0o755))?;
            } else if let Ok(target) = fs::read_link(path) {
                symlink(path.with_file_name("").join(target), &copy)?;
            } else if kind.is_file()
                && bytes < MAX_BYTES
                && let Some(content) = read_start(path, MAX_FILE_BYTES + 1)
                && content.len() as u64 <= MAX_FILE_BYTES
                && may_be_shown(path, &content, packaged.get(path))
            {
                bytes += content.len();
                fs::write(&copy, content)?;
                let mode = entry.metadata().map_or(0o444, |found| found.mode() & 0o555);
                fs::set_permissions(&copy, Permissions::from_mode(mode | 0o400))?;
            }
        }
        Ok(Self { folder, changes })
    }
}
