//! The machine that QEMU emulates as a KVM host: an AMD CPU with SVM, on a Q35 chipset.
#![allow(unsafe_code)]

use std::thread::sleep;
use std::time::{Duration, Instant};

pub const QEMU: &str = "qemu-system-x86_64";
pub const MACHINE: &str = "q35,sata=off,smbus=off";
/// Copies without ERMS or FSRM, and page tables without a fifth level, are cheaper to emulate. QEMU's
/// versions differ in the default model, from which KVM derives features that a restore compares.
pub const CPU: &str = "max,family=15,model=107,stepping=1,-erms,-fsrm,-la57";
pub const IOMMU: &str = "intel-iommu,intremap=on,caching-mode=on";
pub const KVM_DRIVER: &str = "kvm_amd";

/// The emulated host's kernel parameters that are particular to x86.
///
/// They include the TSC's frequency. Left to itself, Linux makes a rough guess and corrects it a
/// second later. If KVM has started in between and the guess was low, its guests' timers stop.
pub fn kernel_parameters(instruction_time: bool, cpus: u32) -> String {
    let khz = if instruction_time { 1_000_000 } else { measure_tsc_khz() };
    // Only Ringlet's host kernel has this workaround. QEMU needs it whenever it often leaves its CPU
    // loop: when parallel CPUs kick each other, and when an instruction budget runs out.
    let workaround = if cpus > 1 || instruction_time { "kvm_amd.exit_after_irq=1" } else { "" };
    format!("no_timer_check intel_iommu=on tsc_early_khz={khz} {workaround}")
}

/// QEMU passes this machine's TSC on to the emulated host.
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
