//! The speed of the time stamp counter, which QEMU passes on to an emulated host.
//!
//! Left to itself, Linux makes a rough guess and corrects it a second later. If KVM has started in
//! between and the guess was low, its guests' timers stop.
#![allow(unsafe_code)]

use std::thread::sleep;
use std::time::{Duration, Instant};

/// The counter at a known time. Of several tries, some weren't interrupted.
fn sample() -> (Instant, u64) {
    let tries = (0..8).map(|_| {
        // SAFETY: this only reads the counter.
        let (before, count) = (Instant::now(), unsafe { std::arch::x86_64::_rdtsc() });
        (before.elapsed(), (before, count))
    });
    tries.min().expect("there are some").1
}

pub fn khz(instruction_time: bool) -> u128 {
    if instruction_time {
        return 1_000_000;
    }
    let (start, first) = sample();
    sleep(Duration::from_millis(20));
    let (end, last) = sample();
    u128::from(last.wrapping_sub(first)) * 1_000_000 / (end - start).as_nanos()
}
