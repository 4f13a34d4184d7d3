//! A KVM VM, with the guest memory that must outlive it.

use std::io;
use std::time::Duration;

use kvm_bindings::{KVM_CAP_HALT_POLL, kvm_enable_cap};
use kvm_ioctls::{Kvm, VmFd};
use ringlet_virtqueue::Memory;

use super::teardown;
use crate::arch;
use crate::error::IoctlContext;

/// Every vCPU thread holds a reference to this, so RAM stays mapped while any guest code can run.
pub struct KvmVm {
    // Fields are dropped in this order, so KVM lets go of the memory before it is unmapped.
    pub irqchip: arch::Irqchip,
    pub fd: VmFd,
    last_reference: Option<io_uring::IoUring>,
    pub memory: Memory,
}

impl KvmVm {
    /// Creates the VM and its interrupt controller. It has no memslots yet.
    pub fn new(kvm: &Kvm, memory: Memory) -> io::Result<Self> {
        // A signal can interrupt this ioctl while it takes the locks of all the process's mappings.
        let fd = loop {
            match kvm.create_vm() {
                Err(error) if error.errno() == libc::EINTR => {}
                result => break result.ioctl("KVM_CREATE_VM")?,
            }
        };
        Ok(Self { irqchip: arch::create_irqchip(&fd)?, fd, last_reference: None, memory })
    }

    /// Overrides the host's `halt_poll_ns` for this VM.
    pub fn set_halt_polling(&self, limit: Duration) -> io::Result<()> {
        let args = [limit.as_nanos() as u64, 0, 0, 0];
        let cap = kvm_enable_cap { cap: KVM_CAP_HALT_POLL, args, ..Default::default() };
        self.fd.enable_cap(&cap).ioctl("KVM_ENABLE_CAP")
    }
}

impl Drop for KvmVm {
    fn drop(&mut self) {
        self.last_reference = teardown::last_reference(&self.fd);
    }
}
