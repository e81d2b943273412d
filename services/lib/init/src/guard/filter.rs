//! The calls that come to the guard, and what their arguments mean.

use std::{
    os::fd::{AsFd, OwnedFd},
    process::Command,
    sync::mpsc,
    thread,
};

use anyhow::{Context, Result, ensure};
use landlock::{ABI, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, path_beneath_rules};
use libc::{AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW};
use rustix::fs::{OFlags, RenameFlags};
use seccompiler::{SeccompAction, SeccompCmpOp, SeccompRule};

use super::locate::Follow;
use crate::{
    confine::{Rules, SYS_FCHMODAT2, compare, compile, has_bits},
    sys,
};

/// A path in the caller's memory, from one of its descriptors.
#[derive(Clone, Copy)]
pub struct At {
    pub folder: i32,
    /// `None` for the descriptor's own file.
    pub path: Option<u64>,
    pub follow: Follow,
    /// Whether an empty path means the descriptor's own file.
    pub may_be_empty: bool,
}

impl At {
    /// For a name from the working directory, whose text is given apart.
    pub const NAME: Self =
        Self { folder: AT_FDCWD, path: None, follow: Follow::Never, may_be_empty: false };
}

pub enum New {
    Folder { mode: u32 },
    Node { mode: u32 },
    Link { target: u64 },
}

pub enum Attribute {
    Mode(u32),
    Times(u64),
    Extended { name: u64, value: u64, size: u64, flags: u32 },
    NoExtended { name: u64 },
}

pub enum Question {
    Stat {
        buffer: u64,
    },
    Statx {
        mask: u32,
        buffer: u64,
    },
    Access {
        mode: u32,
    },
    Target {
        buffer: u64,
        size: u64,
    },
    /// An extended attribute, of which a stand-in has none.
    Extended,
    /// A call that has nothing to tell of a stand-in, or to do to one.
    Nothing,
}

pub enum Call {
    Open { at: At, flags: OFlags, mode: u32 },
    Truncate { at: At, length: u64 },
    Make { at: At, what: New },
    Remove { at: At, is_folder: bool },
    Link { from: At, to: At },
    Rename { from: At, to: At, flags: RenameFlags },
    Set { at: At, attribute: Attribute },
    Look { at: At, question: Question },
    List { folder: i32, buffer: u64, size: u64 },
    Execute { at: At },
    Allocate { file: i32, length: u64 },
    Bind { socket: i32, address: u64, length: u32 },
    Umask,
    Limit { process: i32 },
    CatchChildren { action: u64 },
}

const HERE: u64 = AT_FDCWD as u64;
const NO_FOLLOW: u64 = AT_SYMLINK_NOFOLLOW as u64;

/// With the `AT_` flags of the call.
fn at(folder: u64, path: u64, flags: u64) -> At {
    let follow = if flags & NO_FOLLOW == 0 { Follow::Always } else { Follow::BeforeSlash };
    let may_be_empty = flags & AT_EMPTY_PATH as u64 != 0;
    At { folder: folder as i32, path: Some(path), follow, may_be_empty }
}

/// A name in a folder, and never what it leads to.
fn name(folder: u64, path: u64) -> At {
    At { follow: Follow::Never, ..at(folder, path, 0) }
}

fn own(file: u64) -> At {
    At { path: None, ..at(file, 0, 0) }
}

/// The calls that newer architectures have only in their `at` form, as that.
#[cfg(target_arch = "x86_64")]
fn modernised(number: i64, args: [u64; 6]) -> (i64, [u64; 6]) {
    let [a, b, c, ..] = args;
    let (number, [a, b, c, d]) = match number {
        libc::SYS_open => (libc::SYS_openat, [HERE, a, b, c]),
        libc::SYS_creat => (
            libc::SYS_openat,
            [HERE, a, (libc::O_CREAT | libc::O_WRONLY | libc::O_TRUNC) as u64, b],
        ),
        libc::SYS_mkdir => (libc::SYS_mkdirat, [HERE, a, b, 0]),
        libc::SYS_mknod => (libc::SYS_mknodat, [HERE, a, b, c]),
        libc::SYS_symlink => (libc::SYS_symlinkat, [a, HERE, b, 0]),
        libc::SYS_unlink => (libc::SYS_unlinkat, [HERE, a, 0, 0]),
        libc::SYS_rmdir => (libc::SYS_unlinkat, [HERE, a, libc::AT_REMOVEDIR as u64, 0]),
        libc::SYS_link => (libc::SYS_linkat, [HERE, a, HERE, b]),
        libc::SYS_rename => (libc::SYS_renameat2, [HERE, a, HERE, b]),
        libc::SYS_chmod => (libc::SYS_fchmodat, [HERE, a, b, 0]),
        libc::SYS_stat => (libc::SYS_newfstatat, [HERE, a, b, 0]),
        libc::SYS_lstat => (libc::SYS_newfstatat, [HERE, a, b, NO_FOLLOW]),
        libc::SYS_access => (libc::SYS_faccessat, [HERE, a, b, 0]),
        libc::SYS_readlink => (libc::SYS_readlinkat, [HERE, a, b, c]),
        libc::SYS_chown | libc::SYS_lchown => (libc::SYS_fchownat, [HERE, a, b, c]),
        _ => return (number, args),
    };
    (number, [a, b, c, d, 0, 0])
}

#[cfg(not(target_arch = "x86_64"))]
fn modernised(number: i64, args: [u64; 6]) -> (i64, [u64; 6]) {
    (number, args)
}

/// The C library's crate names it for only some architectures.
const SYS_RENAMEAT: i64 = if cfg!(target_arch = "x86_64") { 264 } else { 38 };

pub fn decode(number: i64, args: [u64; 6]) -> Option<Call> {
    let (number, [a, b, c, d, e, _]) = modernised(number, args);
    let set = |at, attribute| Call::Set { at, attribute };
    let look = |at, question| Call::Look { at, question };
    let extended = Attribute::Extended { name: b, value: c, size: d, flags: e as u32 };
    Some(match number {
        libc::SYS_openat => {
            let flags = OFlags::from_bits_retain(c as u32);
            let is_exclusive = flags.contains(OFlags::CREATE | OFlags::EXCL);
            let no_follow = is_exclusive || flags.contains(OFlags::NOFOLLOW);
            Call::Open { at: at(a, b, NO_FOLLOW * u64::from(no_follow)), flags, mode: d as u32 }
        }
        libc::SYS_truncate => Call::Truncate { at: at(HERE, a, 0), length: b },
        libc::SYS_mkdirat => Call::Make { at: name(a, b), what: New::Folder { mode: c as u32 } },
        libc::SYS_mknodat => Call::Make { at: name(a, b), what: New::Node { mode: c as u32 } },
        libc::SYS_symlinkat => Call::Make { at: name(b, c), what: New::Link { target: a } },
        libc::SYS_unlinkat => {
            Call::Remove { at: name(a, b), is_folder: c & libc::AT_REMOVEDIR as u64 != 0 }
        }
        libc::SYS_linkat => {
            let no_follow = NO_FOLLOW * u64::from(e & libc::AT_SYMLINK_FOLLOW as u64 == 0);
            Call::Link { from: at(a, b, e & AT_EMPTY_PATH as u64 | no_follow), to: name(c, d) }
        }
        SYS_RENAMEAT => {
            Call::Rename { from: name(a, b), to: name(c, d), flags: RenameFlags::empty() }
        }
        libc::SYS_renameat2 => Call::Rename {
            from: name(a, b),
            to: name(c, d),
            flags: RenameFlags::from_bits_retain(e as u32),
        },
        libc::SYS_fchmod => set(own(a), Attribute::Mode(b as u32)),
        libc::SYS_fchmodat => set(at(a, b, 0), Attribute::Mode(c as u32)),
        SYS_FCHMODAT2 => set(at(a, b, d), Attribute::Mode(c as u32)),
        libc::SYS_utimensat => set(if b == 0 { own(a) } else { at(a, b, d) }, Attribute::Times(c)),
        libc::SYS_setxattr => set(at(HERE, a, 0), extended),
        libc::SYS_lsetxattr => set(at(HERE, a, NO_FOLLOW), extended),
        libc::SYS_fsetxattr => set(own(a), extended),
        libc::SYS_removexattr => set(at(HERE, a, 0), Attribute::NoExtended { name: b }),
        libc::SYS_lremovexattr => set(at(HERE, a, NO_FOLLOW), Attribute::NoExtended { name: b }),
        libc::SYS_fremovexattr => set(own(a), Attribute::NoExtended { name: b }),
        libc::SYS_newfstatat => look(at(a, b, d), Question::Stat { buffer: c }),
        libc::SYS_statx => look(at(a, b, c), Question::Statx { mask: d as u32, buffer: e }),
        libc::SYS_faccessat => look(at(a, b, 0), Question::Access { mode: c as u32 }),
        libc::SYS_faccessat2 => look(at(a, b, d), Question::Access { mode: c as u32 }),
        libc::SYS_readlinkat => look(at(a, b, NO_FOLLOW), Question::Target { buffer: c, size: d }),
        libc::SYS_getxattr | libc::SYS_lgetxattr => {
            look(at(HERE, a, NO_FOLLOW), Question::Extended)
        }
        libc::SYS_listxattr | libc::SYS_llistxattr => {
            look(at(HERE, a, NO_FOLLOW), Question::Nothing)
        }
        libc::SYS_fchownat => look(at(a, b, NO_FOLLOW), Question::Nothing),
        libc::SYS_getdents64 => Call::List { folder: a as i32, buffer: b, size: c },
        libc::SYS_execve => Call::Execute { at: at(HERE, a, 0) },
        libc::SYS_fallocate => Call::Allocate { file: a as i32, length: d },
        libc::SYS_bind => Call::Bind { socket: a as i32, address: b, length: c as u32 },
        libc::SYS_umask => Call::Umask,
        libc::SYS_prlimit64 => Call::Limit { process: a as i32 },
        libc::SYS_rt_sigaction => Call::CatchChildren { action: b },
        _ => return None,
    })
}

/// The first call that was made after this list was. Programs fall back on the older ones.
const FIRST_UNKNOWN: i64 = 463;
const LAST_POSSIBLE: i64 = 511;
/// The size of buffer that glibc's `realpath` asks with.
const REALPATH_BYTES: u64 = 1023;

fn guarded_calls() -> Result<Rules> {
    let known = (0..FIRST_UNKNOWN).filter(|number| decode(*number, [0; 6]).is_some());
    let mut rules = Rules::from_iter(known.map(|number| (number, Vec::new())));
    let mut only = |number, any_of: Vec<Vec<_>>| {
        let any_of = any_of.into_iter().map(SeccompRule::new).collect::<Result<_, _>>();
        any_of.map(|any_of| drop(rules.insert(number, any_of)))
    };
    let lacks = |position, bits: i32| compare(position, SeccompCmpOp::MaskedEq(bits as u64), 0);
    // A descriptor of a folder, or of a mere path, reads no file.
    let opens = |flags| {
        anyhow::Ok(vec![
            vec![lacks(flags, libc::O_PATH | libc::O_DIRECTORY)?],
            vec![lacks(flags, libc::O_PATH)?, has_bits(flags, libc::O_CREAT as u64)?],
            vec![lacks(flags, libc::O_PATH)?, has_bits(flags, libc::O_TMPFILE as u64)?],
        ])
    };
    // A compiler asks `realpath` about a thousand names for each file, none of them a stand-in's.
    let reads_link =
        |size| compare(size, SeccompCmpOp::Ne, REALPATH_BYTES).map(|it| vec![vec![it]]);
    only(libc::SYS_openat, opens(2)?)?;
    only(libc::SYS_readlinkat, reads_link(3)?)?;
    #[cfg(target_arch = "x86_64")]
    {
        only(libc::SYS_open, opens(1)?)?;
        only(libc::SYS_readlink, reads_link(2)?)?;
    }
    only(libc::SYS_newfstatat, vec![vec![lacks(3, AT_EMPTY_PATH)?]])?;
    only(libc::SYS_statx, vec![vec![lacks(2, AT_EMPTY_PATH)?]])?;
    only(libc::SYS_prlimit64, vec![vec![compare(0, SeccompCmpOp::Ne, 0)?]])?;
    only(libc::SYS_rt_sigaction, vec![vec![compare(0, SeccompCmpOp::Eq, libc::SIGCHLD as u64)?]])?;
    Ok(rules)
}

fn listen(rules: Rules) -> Result<OwnedFd> {
    // The compiler has no word for a listener, so it is given another, which is then replaced.
    let mut program = compile(rules, SeccompAction::Trace(0))?;
    let answers = program.iter_mut().filter(|it| u32::from(it.code) == libc::BPF_RET | libc::BPF_K);
    for answer in answers.filter(|it| it.k == libc::SECCOMP_RET_TRACE) {
        answer.k = libc::SECCOMP_RET_USER_NOTIF;
    }
    rustix::thread::set_no_new_privs(true)?;
    sys::listen_to(&program).map_err(|error| match error.raw_os_error() {
        Some(libc::EBUSY) => anyhow::anyhow!("another program already listens to its system calls"),
        Some(libc::EINVAL) => anyhow::anyhow!("its kernel is older than Linux 5.19"),
        _ => error.into(),
    })
}

/// Confines the calling thread, and gives the listener on which its calls arrive.
pub fn apply() -> Result<OwnedFd> {
    // If a way to change a file were missing from the list, this would refuse it.
    if redoubt_init::kernel::confinement().landlock {
        let ruleset = Ruleset::default().handle_access(AccessFs::from_write(ABI::V3))?.create()?;
        ruleset.add_rules(path_beneath_rules(["/dev"], AccessFs::WriteFile))?.restrict_self()?;
    }
    // A workload's own Landlock rules would not bind the guard, and so would be off without a word.
    let missing =
        (FIRST_UNKNOWN..=LAST_POSSIBLE).filter(|it| *it != crate::confine::SYS_OPEN_TREE_ATTR);
    let missing = missing
        .chain([libc::SYS_landlock_create_ruleset, libc::SYS_openat2])
        .map(|it| (it, Vec::new()));
    seccompiler::apply_filter(&compile(
        missing.collect(),
        SeccompAction::Errno(libc::ENOSYS as u32),
    )?)?;
    // The guard must be able to read every caller's memory.
    let hides =
        SeccompRule::new(vec![compare(0, SeccompCmpOp::Eq, libc::PR_SET_DUMPABLE as u64)?])?;
    let hides = Rules::from([(libc::SYS_prctl, vec![hides])]);
    seccompiler::apply_filter(&compile(hides, SeccompAction::Errno(0))?)?;
    listen(guarded_calls()?)
}

/// Whether this machine lets a guard work. `child` starts a program that calls `umask`.
pub fn check(mut child: Command) -> Result<()> {
    let (give, take) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        let listener = listen(Rules::from([(libc::SYS_umask, Vec::new())]));
        let started = listener.and_then(|listener| Ok((listener, child.spawn()?)));
        drop(give.send(started));
    })?;
    let (listener, mut child) = take.recv()??;
    let call = sys::next_call(listener.as_fd())?;
    let read = sys::read_memory(call.pid as i32, call.data.instruction_pointer, &mut [0]);
    child.kill().and_then(|()| child.wait())?;
    let read = read
        .context("it lets no process read its children's memory; see kernel.yama.ptrace_scope")?;
    ensure!(read == 1, "a process cannot read its children's memory");
    Ok(())
}
