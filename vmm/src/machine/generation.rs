//! The VM generation ID, whose change tells a guest that it is a copy and needs new randomness.

use std::io;

use kvm_ioctls::VmFd;
use ringlet_virtqueue::Memory;
use vm_memory::{Bytes, GuestAddress};

use super::ioctl::Named;
use super::layout::{GENERATION_ID, GENERATION_IRQ};
use crate::random;

pub fn renew(memory: &Memory) -> io::Result<()> {
    let id = random::bytes::<16>()?;
    memory.mapping().write_slice(&id, GuestAddress(GENERATION_ID)).map_err(io::Error::other)
}

/// Unlike an eventfd, this has the interrupt pending on return.
pub fn announce(vm: &VmFd) -> io::Result<()> {
    [true, false]
        .into_iter()
        .try_for_each(|level| vm.set_irq_line(GENERATION_IRQ, level).named("KVM_IRQ_LINE"))
}
