//! Tells the host's kernel where vCPUs run, and what they do when idle.

use std::io;

use kvm_bindings::*;
use kvm_ioctls::VmFd;
use rustix::thread::{CpuSet, sched_setaffinity};

use super::ioctl::Named;
use crate::config::Timing;
use crate::error::Doing;
use crate::{Latency, Result};

fn enable(vm: &VmFd, cap: u32, value: u64) -> io::Result<()> {
    vm.enable_cap(&kvm_enable_cap { cap, args: [value, 0, 0, 0], ..Default::default() })
        .named("KVM_ENABLE_CAP")
}

/// KVM takes this only before the first vCPU is made.
pub fn set_up(vm: &VmFd, timing: &Timing) -> Result<()> {
    if let Some(limit) = timing.halt_polling {
        enable(vm, KVM_CAP_HALT_POLL, limit.as_nanos() as u64)
            .doing("set halt polling, which takes Linux 5.8")?;
    }
    if timing.latency == Latency::Low {
        let allowed = vm.check_extension_raw(KVM_CAP_X86_DISABLE_EXITS.into()).max(0) as u32;
        let exits = allowed & (KVM_X86_DISABLE_EXITS_HLT | KVM_X86_DISABLE_EXITS_PAUSE);
        if exits & KVM_X86_DISABLE_EXITS_HLT == 0 {
            tracing::warn!("this host's KVM insists on HLT exits, so idle vCPUs still sleep");
        }
        if exits != 0 {
            enable(vm, KVM_CAP_X86_DISABLE_EXITS, exits.into()).doing("turn off idle exits")?;
        }
    }
    Ok(())
}

pub fn pin_this_thread(host_cpus: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    host_cpus.iter().for_each(|&cpu| set.set(cpu));
    sched_setaffinity(None, &set).doing("pin a vCPU")
}

#[cfg(test)]
mod tests {
    use rustix::thread::{sched_getaffinity, sched_getcpu};

    use super::*;

    #[test]
    fn a_pinned_thread_has_only_its_processor() {
        let cpu = sched_getcpu();
        let pinned = move || pin_this_thread(&[cpu]).map(|()| sched_getaffinity(None).unwrap());
        let allowed = std::thread::spawn(pinned).join().unwrap().unwrap();
        assert!(allowed.is_set(cpu) && allowed.count() == 1);
    }
}
