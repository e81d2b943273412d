//! Landlock and seccomp. Init applies them to itself, and the workload inherits them.

use std::{collections::BTreeMap, os::fd::BorrowedFd, path::PathBuf};

use anyhow::{Context, Result, ensure};
use landlock::{
    ABI, Access, AccessFs, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError,
    RulesetStatus, Scope, path_beneath_rules,
};
use redoubt_init::protocol::Confinement;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, sock_filter,
};

/// The first that can refuse a connection to a Unix socket.
const LANDLOCK: ABI = ABI::V9;

/// `store` is the guard's folder, if there is to be a guard.
pub fn apply(writable: &[PathBuf], store: Option<BorrowedFd<'_>>) -> Result<Confinement> {
    let confinement = landlock(writable, store).context("cannot apply Landlock")?;
    seccomp(store.is_some()).context("cannot apply the seccomp filter")?;
    Ok(confinement)
}

/// The mounts already decide what can be seen. This refuses writing a second time, and adds what
/// mounts cannot: no place has the right to connect to a socket that was made outside.
fn landlock(writable: &[PathBuf], store: Option<BorrowedFd<'_>>) -> Result<Confinement> {
    let confinement = redoubt_init::kernel::confinement();
    if !confinement.landlock {
        return Ok(confinement);
    }
    let everything = AccessFs::from_all(LANDLOCK) & !AccessFs::ResolveUnix;
    let status = Ruleset::default()
        .handle_access(AccessFs::from_all(LANDLOCK))?
        .scope(Scope::from_all(LANDLOCK))?
        .create()?
        .add_rules(path_beneath_rules(["/"], AccessFs::from_read(LANDLOCK)))?
        .add_rules(path_beneath_rules(writable, everything))?
        .add_rules(store.map(|it| Ok::<_, RulesetError>(PathBeneath::new(it, everything))))?
        .restrict_self()?;
    ensure!(status.ruleset != RulesetStatus::NotEnforced, "the kernel did not enforce it");
    Ok(confinement)
}

pub const SYS_FCHMODAT2: i64 = 452;
pub const SYS_OPEN_TREE_ATTR: i64 = 467;

/// Parts of the kernel that a workload has no use for, and that have often been the way out.
const FORBIDDEN: &[i64] = &[
    libc::SYS_add_key,
    libc::SYS_bpf,
    libc::SYS_delete_module,
    libc::SYS_finit_module,
    libc::SYS_fsconfig,
    libc::SYS_fsmount,
    libc::SYS_fsopen,
    libc::SYS_fspick,
    libc::SYS_init_module,
    libc::SYS_kexec_load,
    libc::SYS_keyctl,
    libc::SYS_mount,
    libc::SYS_mount_setattr,
    libc::SYS_move_mount,
    libc::SYS_open_by_handle_at,
    libc::SYS_open_tree,
    SYS_OPEN_TREE_ATTR,
    libc::SYS_perf_event_open,
    libc::SYS_pivot_root,
    libc::SYS_request_key,
    libc::SYS_setns,
    libc::SYS_syslog,
    libc::SYS_umount2,
    libc::SYS_userfaultfd,
];

/// Calls whose arguments a filter cannot see. Told that they do not exist, programs use the older
/// calls that it can.
const OPAQUE: &[i64] = &[
    libc::SYS_clone3,
    libc::SYS_openat2,
    libc::SYS_io_uring_setup,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
];

/// Calls that change a mode, with its position. Only a guard can tell a folder from a file for them.
const MODE_SETTERS: &[(i64, u8, Option<u8>)] = &[
    (libc::SYS_fchmod, 1, None),
    (libc::SYS_fchmodat, 2, None),
    (SYS_FCHMODAT2, 2, None),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chmod, 1, None),
];

/// Calls that make a file: the position of the mode, and of the flags that say whether it counts.
const FILE_MAKERS: &[(i64, u8, Option<u8>)] = &[
    (libc::SYS_mknodat, 2, None),
    (libc::SYS_openat, 3, Some(2)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_creat, 1, None),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_mknod, 1, None),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, 2, Some(1)),
];

pub type Rules = BTreeMap<i64, Vec<SeccompRule>>;

pub fn compare(position: u8, op: SeccompCmpOp, value: u64) -> Result<SeccompCondition> {
    Ok(SeccompCondition::new(position, SeccompCmpArgLen::Dword, op, value)?)
}

pub fn has_bits(position: u8, bits: u64) -> Result<SeccompCondition> {
    compare(position, SeccompCmpOp::MaskedEq(bits), bits)
}

fn refusals(has_guard: bool) -> Result<Rules> {
    let mut rules: Rules = FORBIDDEN.iter().map(|call| (*call, Vec::new())).collect();
    let mut refuse = |call, conditions| {
        SeccompRule::new(conditions).map(|rule| rules.entry(call).or_default().push(rule))
    };
    // A user namespace would hand the workload capabilities again.
    for call in [libc::SYS_clone, libc::SYS_unshare] {
        refuse(call, vec![has_bits(0, libc::CLONE_NEWUSER as u64)?])?;
    }
    for typing in [libc::TIOCSTI, libc::TIOCLINUX] {
        refuse(libc::SYS_ioctl, vec![compare(1, SeccompCmpOp::Eq, typing)?])?;
    }
    // Some families, vsock for one, ignore the network namespace and would be a third door.
    let families = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];
    for call in [libc::SYS_socket, libc::SYS_socketpair] {
        refuse(
            call,
            families
                .iter()
                .map(|family| compare(0, SeccompCmpOp::Ne, *family as u64))
                .collect::<Result<_>>()?,
        )?;
    }
    // A file written into a grant belongs to the grant's owner, who may be root.
    for &(call, mode, flags) in MODE_SETTERS.iter().filter(|_| !has_guard).chain(FILE_MAKERS) {
        for bit in [libc::S_ISUID, libc::S_ISGID] {
            let Some(flags) = flags else {
                refuse(call, vec![has_bits(mode, bit.into())?])?;
                continue;
            };
            for creating in [libc::O_CREAT, libc::O_TMPFILE] {
                refuse(call, vec![has_bits(mode, bit.into())?, has_bits(flags, creating as u64)?])?;
            }
        }
    }
    Ok(rules)
}

/// The x32 ABI has the same architecture tag and other call numbers, so it would pass the lists.
fn refuse_x32() -> BpfProgram {
    let instruction = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
    vec![
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        instruction(libc::BPF_JMP | libc::BPF_JGE | libc::BPF_K, 1, 0x4000_0000),
        instruction(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
    ]
}

/// A filter that answers `rules` with `action`, and allows the rest.
pub fn compile(rules: Rules, action: SeccompAction) -> Result<BpfProgram> {
    let arch = std::env::consts::ARCH.try_into()?;
    Ok(SeccompFilter::new(rules, SeccompAction::Allow, action, arch)?.try_into()?)
}

fn seccomp(has_guard: bool) -> Result<()> {
    let refuse = |rules, errno: i32| compile(rules, SeccompAction::Errno(errno as u32));
    // The guard needs this one itself, and takes it from the workload.
    let opaque = OPAQUE.iter().filter(|call| !has_guard || **call != libc::SYS_openat2);
    let opaque = refuse(opaque.map(|call| (*call, Vec::new())).collect(), libc::ENOSYS)?;
    seccompiler::apply_filter(&[refuse_x32(), opaque].concat())?;
    Ok(seccompiler::apply_filter(&refuse(refusals(has_guard)?, libc::EPERM)?)?)
}
