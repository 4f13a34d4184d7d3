//! Names the flag to raise when a guest has run out of something.

use ringlet::Vm;

/// The log is complete once the command has exited: Linux logs an OOM kill before the victim can exit,
/// and panics if it finds no victim.
pub fn warn_of_oom(kernel_log: &str, memory: u64) {
    if kernel_log.contains("Out of memory") || kernel_log.contains("deadlocked on memory") {
        let mib = memory >> 20;
        tracing::warn!("the guest ran out of memory; give it more than {mib} MiB with --memory");
    }
}

/// Looks for the cause of a command's end.
pub fn explain_exit(vm: &Vm, memory: u64, has_failed: bool) {
    warn_of_oom(&vm.kernel_log(), memory);
    if has_failed && vm.is_root_full().unwrap_or(false) {
        tracing::warn!("the guest's root is full; give it more room with --disk-size");
    }
}
