//! This machine's TSC, which QEMU passes on to an emulated host.
#![allow(unsafe_code)]

use std::thread::sleep;
use std::time::{Duration, Instant};

/// The kernel parameter with the TSC's frequency. Left to itself, Linux makes a rough guess and corrects it
/// a second later. If KVM has started in between and the guess was low, its guests' timers stop.
pub fn emulated_clock_parameters(instruction_time: bool) -> String {
    format!("tsc_early_khz={}", if instruction_time { 1_000_000 } else { measure_tsc_khz() })
}

fn measure_tsc_khz() -> u128 {
    let (start, first) = sample_tsc();
    sleep(Duration::from_millis(20));
    let (end, last) = sample_tsc();
    u128::from(last.wrapping_sub(first)) * 1_000_000 / (end - start).as_nanos()
}

/// The TSC at a known time. The fastest of several tries is one that wasn't interrupted.
fn sample_tsc() -> (Instant, u64) {
    let tries = (0..8).map(|_| {
        let before = Instant::now();
        // SAFETY: this only reads the TSC.
        let tsc = unsafe { std::arch::x86_64::_rdtsc() };
        (before.elapsed(), (before, tsc))
    });
    tries.min().expect("there are some").1
}
