//! Where vCPUs run, and what they do when idle.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::Result;
use crate::error::{Context, invalid};

const MAX_HALT_POLLING: Duration = Duration::from_secs(1);

/// What an idle vCPU costs the host, against how soon it wakes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Latency {
    /// An idle vCPU gives its processor back.
    #[default]
    Normal,
    /// HLT and PAUSE don't leave the guest, where KVM allows that. Every vCPU must be
    /// [pinned](crate::VmBuilder::pin), and keeps its processor even when idle.
    Low,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Timing {
    /// The host's processors for each vCPU that is pinned.
    pub affinity: BTreeMap<u32, Vec<usize>>,
    pub halt_polling: Option<Duration>,
    pub latency: Latency,
}

/// The processors that a thread may ask for. Those include isolated ones, which none starts on.
fn available_cpus() -> Result<CpuSet> {
    let ask_for_all = || {
        let mut all = CpuSet::new();
        (0..CpuSet::MAX_CPU).for_each(|cpu| all.set(cpu));
        sched_setaffinity(None, &all).and_then(|()| sched_getaffinity(None))
    };
    let thread = thread::Builder::new().spawn(ask_for_all).context("start a thread")?;
    thread.join().expect("the thread doesn't panic").context("list the host's processors")
}

impl Timing {
    pub(super) fn check(&self, cpus: u32) -> Result<()> {
        if let Some(limit) = self.halt_polling.filter(|&it| it > MAX_HALT_POLLING) {
            invalid!("halt polling lasts at most a second, not {limit:?}");
        }
        if !self.affinity.is_empty() {
            self.check_affinity(cpus, &available_cpus()?)?;
        }
        let unpinned = (0..cpus).find(|vcpu| !self.affinity.contains_key(vcpu));
        if let Some(vcpu) = unpinned.filter(|_| self.latency == Latency::Low) {
            invalid!("low latency needs every vCPU pinned; give vCPU {vcpu} an affinity");
        }
        Ok(())
    }

    fn check_affinity(&self, cpus: u32, available: &CpuSet) -> Result<()> {
        let is_available = |&cpu: &usize| cpu < CpuSet::MAX_CPU && available.is_set(cpu);
        for (&vcpu, host_cpus) in &self.affinity {
            if vcpu >= cpus {
                invalid!("there is no vCPU {vcpu} to pin; they go from 0 to {}", cpus - 1);
            }
            if host_cpus.is_empty() {
                invalid!("vCPU {vcpu} is pinned to nothing; name a processor of the host");
            }
            if let Some(cpu) = host_cpus.iter().find(|it| !is_available(it)) {
                let others: Vec<_> = (0..CpuSet::MAX_CPU).filter(is_available).collect();
                invalid!(
                    "this process can't use the host's processor {cpu}; choose among {others:?}"
                );
            }
        }
        Ok(())
    }
}
