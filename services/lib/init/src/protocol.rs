//! The conversation on a sandbox's control socket.
//!
//! The runner sends a [`Jail`] (except to a container) and a [`Setup`], each as JSON behind its length, and from then on
//! two-byte [`Order`]s. Init answers with [`Report`]s, one line of JSON each.

use std::{collections::BTreeMap, io, path::PathBuf};

use redoubt_workspace::{Effect, Rules};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// The doors' ports on the sandbox's own loopback, above the ephemeral range.
pub const EGRESS_PORT: u16 = 61_080;
pub const GATEWAY_PORT: u16 = 61_081;
/// The descriptor of the first of a jail's `files`.
pub const FIRST_FILE_FD: i32 = 3;
/// Covered with a private folder for staged mounts. No sandbox is given the host's own.
pub const STAGE: &str = "/dev/shm";
/// In a container: this program, and the folder of the socket on which the runner waits for it.
pub const CONTAINER_INIT: &str = "/.redoubt-init";
pub const CONTAINER_FOLDER: &str = "/.redoubt";
pub const CONTAINER_SOCKET: &str = "control";
/// What a probe prints when it gets through.
pub const REACHED: &str = "the probe got through";
/// The most that come with one report.
pub const MAX_DESCRIPTORS: usize = 24;
const MAX_FRAME_BYTES: u32 = 16 << 20;

/// What is done on the host's side, before bubblewrap.
#[derive(Serialize, Deserialize)]
pub struct Jail {
    /// The `cgroup.procs` of each group to join.
    pub cgroups: Vec<PathBuf>,
    /// For a runner that is root: the user and group id to become.
    pub drop_to: Option<u32>,
    /// Mounted at `staged_path` of their position.
    pub staged: Vec<Staged>,
    /// For all the staged folders that are in memory, together.
    pub scratch_bytes: Option<u64>,
    pub files: Vec<FileSource>,
    pub bubblewrap: PathBuf,
    pub args: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Staged {
    /// `None` for an empty folder in memory.
    pub source: Option<PathBuf>,
    pub idmap: Idmap,
    pub no_execute: bool,
}

/// Whether the files of the source's owner should appear as the workload's.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Idmap {
    No,
    /// Without it the workload reads what any user can, which is less and never more.
    IfPossible,
    Required,
}

#[derive(Serialize, Deserialize)]
pub enum FileSource {
    Text(String),
    /// Opened as the unprivileged user. One that cannot be read becomes empty.
    Copy(PathBuf),
}

pub fn staged_path(position: usize) -> PathBuf {
    format!("{STAGE}/{position}").into()
}

/// What is done inside the sandbox.
#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub working_directory: PathBuf,
    pub umask: u32,
    pub terminal: Option<Terminal>,
    /// Errors go where output does, in their true order.
    pub merge_errors: bool,
    /// Tool servers get no way to the gateway.
    pub gateway: bool,
    /// More ports to listen on, each of which leads to one destination.
    pub forwards: Vec<u16>,
    /// Whether the runner is to have a way in.
    pub ingress: bool,
    pub writable: Vec<PathBuf>,
    /// The device and inode that each grant had when it was planned.
    pub expected: Vec<(PathBuf, u64, u64)>,
    /// Each folder that a mask lies over, with all that may be in it: the places that lie further in.
    pub masks: Vec<(PathBuf, Vec<PathBuf>)>,
    /// Present if the home is the sandbox's own, and the workload's.
    pub home: Option<HomeFiles>,
    /// If present, one more byte follows, with two descriptors: the folder for the guard's journal, and
    /// the lock that all guards share.
    pub guard: Option<GuardPlan>,
}

/// What the guard does with the files of a place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    /// Protects, masks and records.
    Write,
    /// Masks, and refuses every change.
    Read,
    /// Refuses to open or change anything.
    Withheld,
    /// Nothing: they are the sandbox's own, or the system's.
    Own,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct GuardPlan {
    /// A folder comes before the places in it.
    pub places: Vec<(PathBuf, Access)>,
    pub home: PathBuf,
    /// Globs, which hold in every folder unless they are absolute.
    pub protect: Vec<String>,
    pub hide: Vec<String>,
    /// From the top of each repository, unless they are absolute.
    pub protected_paths: Vec<PathBuf>,
    /// What `write` names, and what `read` does.
    pub lifted: Vec<PathBuf>,
    pub unmasked: Vec<PathBuf>,
    /// A file, and the text that the run reads in its place.
    pub shown: Option<(PathBuf, String)>,
}

impl GuardPlan {
    pub fn rules(&self) -> Rules {
        let mut rules = Rules::default();
        self.protect.iter().for_each(|glob| rules.add_glob(glob, Effect::Protect));
        self.hide.iter().for_each(|glob| rules.add_glob(glob, Effect::Hide));
        self.shown.iter().for_each(|(path, _)| rules.add_path(path, Effect::Mask));
        (rules.lifted, rules.unmasked) = (self.lifted.clone(), self.unmasked.clone());
        rules
    }
}

/// How much of a disk of this size no run may take.
pub fn disk_floor(size: u64) -> u64 {
    (size / 10).min(1 << 30)
}

#[derive(Serialize, Deserialize)]
pub struct HomeFiles {
    pub home: PathBuf,
    /// By their paths from the home.
    pub files: BTreeMap<PathBuf, HomeFile>,
}

#[derive(Serialize, Deserialize)]
pub struct HomeFile {
    /// Empty if the user has no such file.
    pub text: String,
    pub executable: bool,
    /// With a version, a file that is there already is left as it is if an earlier run copied in
    /// the same version.
    pub version: Option<String>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Terminal {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// Start the workload. Nothing else does, end of file included.
    Go,
    Beat,
    /// For the workload's process group.
    Signal(u8),
    /// A pause by signal, for hosts with no cgroup to freeze.
    Hold,
    Continue,
}

impl Order {
    pub fn encode(self) -> [u8; 2] {
        match self {
            Self::Go => [b'g', 0],
            Self::Beat => [b'b', 0],
            Self::Signal(signal) => [b's', signal],
            Self::Hold => [b'h', 0],
            Self::Continue => [b'c', 0],
        }
    }

    pub fn decode(bytes: [u8; 2]) -> Option<Self> {
        [Self::Go, Self::Beat, Self::Signal(bytes[1]), Self::Hold, Self::Continue]
            .into_iter()
            .find(|order| order.encode() == bytes)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// Comes with descriptors: init's pidfd; the other ends of the workload's input, output and
    /// error; the egress listener; the gateway's, if there is one; each forward's; the way in, if
    /// there is one, which answers each byte with a new TCP socket of the sandbox's; and in a container, its
    /// `/sys/fs/cgroup`.
    Ready(Confinement),
    /// What init sees of its own confinement, just before `Ready`.
    Measured(serde_json::Value),
    /// In a container, where nobody reads init's errors.
    Failed(String),
    Started,
    NotStarted {
        exit_code: i32,
        reason: String,
    },
    /// The workload has stopped, and not by a `Hold`. It is told only where there is a terminal.
    Suspended,
    /// As a shell would give it: 128 plus the signal for one that was killed.
    Exited(i32),
}

/// What the kernel could enforce.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Confinement {
    pub landlock: bool,
    /// Whether Landlock refuses connections to Unix sockets made outside the sandbox.
    pub host_sockets_denied: bool,
}

pub fn frame(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let json = serde_json::to_vec(message)?;
    Ok([&(json.len() as u32).to_le_bytes(), &*json].concat())
}

/// Reads no further than the frame, since the next one is for the next program.
pub fn read_frame<T: DeserializeOwned>(mut from: impl io::Read) -> io::Result<T> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let mut json = vec![0; u32::from_le_bytes(length).min(MAX_FRAME_BYTES) as usize];
    from.read_exact(&mut json)?;
    Ok(serde_json::from_slice(&json)?)
}
