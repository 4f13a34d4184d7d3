//! Saves the virtual counter, and advances it by the time that the guest spent in its snapshot.
//!
//! All vCPUs share the counter. The host's wall clock only gives the elapsed time, which is never negative.
#![allow(unsafe_code)]

use std::io;

use kvm_ioctls::VcpuFd;
use ringlet_state::aarch64::Clock;

use crate::arch::aarch64::one_reg::{self, VIRTUAL_COUNTER};
use crate::arch::wall_time;

pub fn counter_hz() -> u64 {
    let hz;
    // SAFETY: Linux lets any program read this register, which has no effect.
    unsafe { std::arch::asm!("mrs {}, cntfrq_el0", out(reg) hz, options(nomem, nostack)) };
    hz
}

/// No Arm host can scale the counter.
pub fn check_frequency(saved_hz: u64) -> io::Result<()> {
    let hz = counter_hz();
    if hz != saved_hz {
        return Err(io::Error::other(format!(
            "its processor counts {saved_hz} Hz, and this one {hz}; restore it on a host like the one that \
             saved it"
        )));
    }
    Ok(())
}

pub fn save(vcpu: &VcpuFd) -> io::Result<Clock> {
    Ok(Clock {
        counter: one_reg::get(vcpu, VIRTUAL_COUNTER)?,
        hz: counter_hz(),
        saved_at: wall_time(),
    })
}

pub fn restore(vcpu: &VcpuFd, saved: &Clock) -> io::Result<()> {
    check_frequency(saved.hz)?;
    let stopped_ns = wall_time().saturating_sub(saved.saved_at);
    let cycles = u128::from(stopped_ns) * u128::from(saved.hz) / 1_000_000_000;
    one_reg::set(vcpu, VIRTUAL_COUNTER, saved.counter.saturating_add(cycles as u64))
}
