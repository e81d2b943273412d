//! What holds a run's processes together, for its limits, its pause and its end.

use std::{collections::BTreeSet, time::Duration};

use crate::{
    cgroup::Group,
    container::{self, Containers},
};

pub enum Enclosure {
    Cgroup(Group),
    Containers(Containers),
}

/// The same call on either.
macro_rules! either {
    ($self:ident, $it:ident => $call:expr) => {
        match $self {
            Self::Cgroup($it) => $call,
            Self::Containers($it) => $call,
        }
    };
}

impl Enclosure {
    pub fn containers(&self) -> Option<&Containers> {
        match self {
            Self::Cgroup(_) => None,
            Self::Containers(containers) => Some(containers),
        }
    }

    pub fn memory_bytes(&self) -> Option<u64> {
        either!(self, it => it.memory_bytes)
    }

    pub fn processes(&self) -> Option<u32> {
        either!(self, it => it.processes)
    }

    /// Why the kernel cannot pause it, if it cannot.
    pub fn cannot_pause(&self) -> Option<&str> {
        match self {
            Self::Cgroup(group) => group.unified.as_ref().err().map(String::as_str),
            Self::Containers(_) => None,
        }
    }

    /// Whether the kernel has the order now. If not, init must do what it can by signals.
    pub fn set_paused(&self, paused: bool) -> bool {
        match self {
            Self::Cgroup(group) => group.set_paused(paused),
            Self::Containers(containers) => {
                containers.set_paused(paused);
                false
            }
        }
    }

    pub fn is_paused(&self) -> bool {
        either!(self, it => it.is_paused())
    }

    /// A pause that is not complete by then becomes an end.
    pub fn pause_limit(&self) -> Duration {
        self.containers().map_or(Duration::from_secs(1), |_| container::PAUSE_LIMIT)
    }

    /// Resolves if a pause could not be carried out, or undone.
    pub async fn out_of_hand(&self) {
        match self.containers() {
            Some(containers) => containers.out_of_hand.cancelled().await,
            None => std::future::pending().await,
        }
    }

    pub fn kill(&self) {
        either!(self, it => it.kill())
    }

    pub fn ran_out_of_memory(&self) -> bool {
        either!(self, it => it.ran_out_of_memory())
    }

    /// Over all its processes, living or not.
    pub fn cpu_time(&self) -> Option<Duration> {
        either!(self, it => it.cpu_time())
    }

    pub fn memory_peak(&self) -> Option<u64> {
        either!(self, it => it.memory_peak())
    }

    /// By their numbers on the host.
    pub fn processes_now(&self) -> Option<BTreeSet<u32>> {
        let Self::Cgroup(Group { unified: Ok(group), .. }) = self else { return None };
        Some(
            std::fs::read_to_string(group.join("cgroup.procs"))
                .ok()?
                .lines()
                .flat_map(str::parse)
                .collect(),
        )
    }

    pub fn refused_a_process(&self) -> bool {
        either!(self, it => it.refused_a_process())
    }

    pub async fn remove(&self) {
        match self {
            Self::Cgroup(group) => group.remove().await,
            Self::Containers(containers) => containers.kill(),
        }
    }
}
