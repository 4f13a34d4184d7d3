//! The PSCI calls with which a guest powers off or resets, and how a panic is told from a reset.
//!
//! pvpanic needs its driver, which distributions ship as a module. So Ringlet also has Linux reset after a
//! panic, with the kind of reset, warm or cold, that its ordinary reboots don't use.

use kvm_bindings::{
    KVM_SYSTEM_EVENT_RESET, KVM_SYSTEM_EVENT_RESET_FLAG_PSCI_RESET2, KVM_SYSTEM_EVENT_SHUTDOWN,
};
use kvm_ioctls::VcpuExit;
use ringlet_virtqueue::Memory;
use vm_memory::{Bytes, GuestAddress};

use super::layout::WARM_REBOOT_FLAG;
use crate::exit::Exit;

/// Whether Linux's ordinary reboots are warm with this command line. It reads one letter of each mode.
pub fn reboots_warm(command_line: &str) -> bool {
    let words = command_line.split_whitespace().take_while(|word| *word != "--");
    let modes =
        words.filter_map(|word| word.strip_prefix("reboot=")).flat_map(|list| list.split(','));
    let is_warm = |mode: &str| match mode.as_bytes() {
        [b'w', ..] | [b's'] | [b's', b'o', ..] => Some(true),
        [b'c' | b'h' | b'g', ..] => Some(false),
        _ => None,
    };
    modes.filter_map(is_warm).last().unwrap_or(false)
}

pub fn panic_parameters(reboots_warm: bool) -> &'static str {
    if reboots_warm { "panic=-1 reboot=panic_cold" } else { "panic=-1 reboot=panic_warm" }
}

/// How the guest has ended, if that is what `exit` means.
pub fn guest_exit(exit: &VcpuExit, memory: &Memory) -> Option<Exit> {
    match *exit {
        VcpuExit::SystemEvent(KVM_SYSTEM_EVENT_SHUTDOWN, _) => Some(Exit::PowerOff),
        // A KVM that gives no flags has only cold resets.
        VcpuExit::SystemEvent(KVM_SYSTEM_EVENT_RESET, []) => Some(Exit::Reset),
        VcpuExit::SystemEvent(KVM_SYSTEM_EVENT_RESET, [flags, ..]) => {
            let is_warm = flags & u64::from(KVM_SYSTEM_EVENT_RESET_FLAG_PSCI_RESET2) != 0;
            let flag: u8 = memory.mapping().read_obj(GuestAddress(WARM_REBOOT_FLAG)).ok()?;
            Some(if is_warm == (flag == 1) { Exit::Reset } else { Exit::Panic })
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_last_mode_for_ordinary_reboots_counts() {
        for line in
            ["reboot=warm", "a reboot=c,w", "reboot=soft,force", "reboot=w reboot=panic_cold"]
        {
            assert!(super::reboots_warm(line), "{line}");
        }
        for line in ["", "reboot=panic_warm", "reboot=w reboot=cold", "reboot=smp1", "-- reboot=w"]
        {
            assert!(!super::reboots_warm(line), "{line}");
        }
    }
}
