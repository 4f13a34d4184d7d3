//! Linux's boot protocol for arm64: an image, and a device tree that has everything else.

mod device_tree;
mod kernel;

use std::io;
use std::ops::Range;

pub use kernel::{Entry, Kernel};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::layout::{DEVICE_TREE, WARM_REBOOT_FLAG};
use super::power::{panic_parameters, reboots_warm};
use crate::arch::BootImages;
use crate::error::{Context, Result};
use crate::random;

/// The counter runs on during a pause or in a snapshot, and nothing tells the guest why. So it would report
/// a stall or a lockup afterwards.
const NO_STALL_REPORTS: &str = "rcupdate.rcu_cpu_stall_suppress=1";
/// Ringlet's kernel has no lockup detector.
const NO_LOCKUP_REPORTS: &str = " watchdog_thresh=0";

impl BootImages {
    pub(in crate::arch) fn describe_machine(
        &self,
        ram: &GuestMemoryMmap,
        cpus: u8,
        _: &Entry,
        initramfs: Range<u64>,
    ) -> Result<()> {
        let chosen = device_tree::Chosen {
            command_line: self.full_command_line(),
            initramfs,
            kaslr_seed: random::bytes().context("choose the kernel's address")?,
            rng_seed: random::bytes().context("choose the kernel's seed")?,
        };
        let tree = device_tree::build(&self.board, cpus, self.ram_size, &chosen);
        let tree = tree.map_err(io::Error::other).context("make the device tree")?;
        let flag = u8::from(reboots_warm(&self.command_line));
        ram.write_slice(&tree, GuestAddress(DEVICE_TREE))
            .and_then(|()| ram.write_obj(flag, GuestAddress(WARM_REBOOT_FLAG)))
            .expect("both lie below the kernel");
        Ok(())
    }

    /// Ringlet's parameters come first, so that the user's override them.
    pub(in crate::arch) fn full_command_line(&self) -> String {
        let panic = panic_parameters(reboots_warm(&self.command_line));
        let lockups = if self.kernel.is_ringlets() { "" } else { NO_LOCKUP_REPORTS };
        format!("{panic} {NO_STALL_REPORTS}{lockups} {}\0", self.command_line)
    }
}
