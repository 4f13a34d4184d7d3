//! Saves kvmclock and the TSC, and advances both by the time that the guest spent in its snapshot.
//!
//! Both are saved as the guest sees them, so the host's uptime and TSC don't matter. The host's wall
//! clock only gives the elapsed time, which is read once and is never negative.

use std::io;
use std::time::{Duration, Instant};

use kvm_bindings::kvm_clock_data;
use kvm_ioctls::{Cap, VcpuFd, VmFd};
use ringlet_state::x86_64::Clock;

use crate::arch::wall_time;
use crate::arch::x86_64::msr::{self, TSC};
use crate::error::IoctlContext;

/// Two boots of one host calibrate its TSC a little differently.
const FREQUENCY_TOLERANCE: f64 = 0.001;

/// Repeats `step` until one run is about as quick as this host can be.
///
/// No ioctl reads or sets both clocks. Any delay between the two shifts one against the other, and
/// Linux gives up a TSC that strays from kvmclock by half a millisecond.
fn without_delay<T>(mut step: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let mut limit = Duration::from_micros(20);
    loop {
        let start = Instant::now();
        let value = step()?;
        if start.elapsed() <= limit {
            return Ok(value);
        }
        limit += limit / 8;
    }
}

pub fn save_clock(vm: &VmFd, vcpus: &[&VcpuFd]) -> io::Result<Clock> {
    // No vCPU's TSC may go back, so all get that of the one that is ahead.
    let (mut leader, mut highest) = (vcpus[0], 0);
    for vcpu in vcpus {
        let tsc = msr::get(vcpu, TSC)?;
        if tsc > highest {
            (leader, highest) = (vcpu, tsc);
        }
    }
    let (tsc, kvmclock) = without_delay(|| {
        Ok((msr::get(leader, TSC)?, vm.get_clock().ioctl("KVM_GET_CLOCK")?.clock))
    })?;
    Ok(Clock { tsc, kvmclock, saved_at: wall_time(), tsc_khz: tsc_khz(vcpus[0])? })
}

pub fn restore_clock(vm: &VmFd, vcpus: &[&VcpuFd], saved: &Clock) -> io::Result<()> {
    set_tsc_frequency(vm, vcpus, saved.tsc_khz)?;
    let khz = u128::from(saved.tsc_khz.max(1));
    let stopped = Duration::from_nanos(wall_time().saturating_sub(saved.saved_at));
    let start = Instant::now();
    // KVM synchronizes a TSC write with the previous one if the two are within a second, which keeps
    // the vCPUs in step. Before Linux 6.7, the 0 from a vCPU's creation counted as a previous write.
    // So write a distant value first.
    msr::set(vcpus[0], TSC, saved.tsc ^ 1 << 62)?;
    for vcpu in vcpus {
        let cycles = (stopped + start.elapsed()).as_nanos() * khz / 1_000_000;
        msr::set(vcpu, TSC, saved.tsc.saturating_add(cycles as u64))?;
    }
    // That synchronization would undo any correction of the TSC, so kvmclock follows the TSC.
    without_delay(|| {
        let cycles = msr::get(vcpus[0], TSC)?.saturating_sub(saved.tsc);
        let clock = saved.kvmclock.saturating_add((u128::from(cycles) * 1_000_000 / khz) as u64);
        vm.set_clock(&kvm_clock_data { clock, ..Default::default() }).ioctl("KVM_SET_CLOCK")
    })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_that_was_held_up_is_repeated() {
        let mut runs = 0;
        let kept = without_delay(|| {
            runs += 1;
            if runs <= 3 {
                std::thread::sleep(Duration::from_millis(1));
            }
            Ok(runs)
        });
        assert!(kept.unwrap() > 3);
    }
}
