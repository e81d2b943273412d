//! To hand over a descriptor, the kernel wakes the caller and then the guard, each on whatever processor
//! is idle. Waking a processor takes several times as long as the rest of an `open`.

use rustix::{
    process::Pid,
    thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity},
};

/// Keeps a thread on the guard's present processor until it is dropped. The thread must be waiting for
/// its answer all that time, or its children would inherit this.
pub struct Pin {
    thread: Option<Pid>,
    usual: CpuSet,
}

impl Pin {
    /// `None` stands for the guard.
    pub fn new(thread: Option<Pid>) -> Option<Self> {
        let (usual, processor) = (sched_getaffinity(thread).ok()?, sched_getcpu());
        let mut here = CpuSet::new();
        (processor < CpuSet::MAX_CPU && usual.is_set(processor)).then(|| here.set(processor))?;
        sched_setaffinity(thread, &here).ok().map(|()| Self { thread, usual })
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let _ = sched_setaffinity(self.thread, &self.usual);
    }
}
