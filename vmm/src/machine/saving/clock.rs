//! A guest's two clocks, across the time that it spends in a snapshot.
//!
//! Both are saved as the guest sees them, so the host's uptime and counter never enter. The wall
//! clock only says how long the guest was away. That is read once, and is never negative.

use std::io;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use kvm_bindings::kvm_clock_data;
use kvm_ioctls::{Cap, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

use super::msrs::{self, TSC};
use crate::machine::ioctl::Named;

/// Two boots of one host measure its counter a little differently.
const TOLERANCE: f64 = 0.001;

#[derive(Deserialize, Serialize)]
pub struct Clock {
    /// In nanoseconds.
    kvmclock: u64,
    /// The furthest of the vCPUs.
    tsc: u64,
    tsc_khz: u32,
    /// In nanoseconds since 1970.
    saved_at: u64,
}

fn wall_time() -> u64 {
    UNIX_EPOCH.elapsed().map_or(0, |it| it.as_nanos() as u64)
}

impl Clock {
    pub fn saved_at(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_nanos(self.saved_at)
    }

    pub fn save(vm: &VmFd, vcpus: &[&VcpuFd]) -> io::Result<Self> {
        let furthest = |tsc: u64, vcpu: &&VcpuFd| msrs::get(vcpu, TSC).map(|it| tsc.max(it));
        let tsc = vcpus.iter().try_fold(0, furthest)?;
        let (kvmclock, saved_at) = (vm.get_clock().named("KVM_GET_CLOCK")?.clock, wall_time());
        Ok(Self {
            kvmclock,
            tsc,
            tsc_khz: vcpus[0].get_tsc_khz().named("KVM_GET_TSC_KHZ")?,
            saved_at,
        })
    }

    pub fn restore(&self, vm: &VmFd, vcpus: &[&VcpuFd]) -> io::Result<()> {
        self.match_frequency(vm, vcpus)?;
        let clock = self.kvmclock.saturating_add(wall_time().saturating_sub(self.saved_at));
        vm.set_clock(&kvm_clock_data { clock, ..Default::default() }).named("KVM_SET_CLOCK")?;
        // KVM takes a value within a second of the last for a wish to be in step with that. This
        // keeps the vCPUs together. But before Linux 6.7, the 0 of their creation counted too.
        msrs::set(vcpus[0], TSC, self.tsc ^ 1 << 62)?;
        for vcpu in vcpus {
            let away = vm.get_clock().named("KVM_GET_CLOCK")?.clock.saturating_sub(self.kvmclock);
            let cycles = u128::from(away) * u128::from(self.tsc_khz) / 1_000_000;
            msrs::set(vcpu, TSC, self.tsc.saturating_add(cycles as u64))?;
        }
        Ok(())
    }

    fn match_frequency(&self, vm: &VmFd, vcpus: &[&VcpuFd]) -> io::Result<()> {
        let (ours, saved) = (vcpus[0].get_tsc_khz().named("KVM_GET_TSC_KHZ")?, self.tsc_khz);
        if ours != saved && vm.check_extension(Cap::TscControl) {
            vcpus.iter().try_for_each(|vcpu| vcpu.set_tsc_khz(saved).named("KVM_SET_TSC_KHZ"))?;
        } else if f64::from(ours.abs_diff(saved)) > TOLERANCE * f64::from(saved) {
            return Err(io::Error::other(format!(
                "its processor counts {saved} kHz, and this one {ours} without scaling; restore it \
                 on a host like the one that saved it"
            )));
        }
        Ok(())
    }
}
