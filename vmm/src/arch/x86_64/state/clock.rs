//! Saves kvmclock and the TSC, and advances both by the time that the guest spent in its snapshot.
//!
//! Both are saved as the guest sees them, so the host's uptime and TSC don't matter. The host's wall
//! clock only gives the elapsed time, which is read once and is never negative.

use std::io;
use std::time::UNIX_EPOCH;

use kvm_bindings::kvm_clock_data;
use kvm_ioctls::{Cap, VcpuFd, VmFd};
use ringlet_state::x86_64::Clock;

use crate::arch::x86_64::msr::{self, TSC};
use crate::error::IoctlContext;

/// Two boots of one host calibrate its TSC a little differently.
const FREQUENCY_TOLERANCE: f64 = 0.001;

/// In nanoseconds since 1970.
pub fn wall_time() -> u64 {
    UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_nanos() as u64)
}

fn kvmclock(vm: &VmFd) -> io::Result<u64> {
    Ok(vm.get_clock().ioctl("KVM_GET_CLOCK")?.clock)
}

pub fn save_clock(vm: &VmFd, vcpus: &[&VcpuFd]) -> io::Result<Clock> {
    let mut tsc = 0;
    for vcpu in vcpus {
        tsc = tsc.max(msr::get(vcpu, TSC)?);
    }
    Ok(Clock { tsc, kvmclock: kvmclock(vm)?, saved_at: wall_time(), tsc_khz: tsc_khz(vcpus[0])? })
}

pub fn restore_clock(vm: &VmFd, vcpus: &[&VcpuFd], saved: &Clock) -> io::Result<()> {
    set_tsc_frequency(vm, vcpus, saved.tsc_khz)?;
    let clock = saved.kvmclock.saturating_add(wall_time().saturating_sub(saved.saved_at));
    vm.set_clock(&kvm_clock_data { clock, ..Default::default() }).ioctl("KVM_SET_CLOCK")?;
    // KVM synchronizes a TSC write with the previous one if the two are within a second, which keeps
    // the vCPUs in step. Before Linux 6.7, the 0 from a vCPU's creation counted as a previous write.
    // So write a distant value first.
    msr::set(vcpus[0], TSC, saved.tsc ^ 1 << 62)?;
    for vcpu in vcpus {
        let elapsed_ns = kvmclock(vm)?.saturating_sub(saved.kvmclock);
        let cycles = u128::from(elapsed_ns) * u128::from(saved.tsc_khz) / 1_000_000;
        msr::set(vcpu, TSC, saved.tsc.saturating_add(cycles as u64))?;
    }
    Ok(())
}

pub fn set_tsc_frequency(vm: &VmFd, vcpus: &[&VcpuFd], saved_khz: u32) -> io::Result<()> {
    let host_khz = tsc_khz(vcpus[0])?;
    if host_khz != saved_khz && vm.check_extension(Cap::TscControl) {
        for vcpu in vcpus {
            vcpu.set_tsc_khz(saved_khz).ioctl("KVM_SET_TSC_KHZ")?;
        }
    } else if f64::from(host_khz.abs_diff(saved_khz)) > FREQUENCY_TOLERANCE * f64::from(saved_khz) {
        return Err(io::Error::other(format!(
            "its processor counts {saved_khz} kHz, and this one {host_khz} without scaling; restore \
             it on a host like the one that saved it"
        )));
    }
    Ok(())
}

pub fn tsc_khz(vcpu: &VcpuFd) -> io::Result<u32> {
    // For this one ioctl, kvm-ioctls reports the return value instead of errno.
    vcpu.get_tsc_khz().map_err(|_| kvm_ioctls::Error::last()).ioctl("KVM_GET_TSC_KHZ")
}
