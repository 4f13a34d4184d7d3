//! The VM generation ID. A change tells a guest that it is a clone, and must reseed its RNG.

use std::io;

use ringlet_virtqueue::Memory;
use vm_memory::{Bytes, GuestAddress};

use crate::arch::layout::{VMGENID, VMGENID_GSI};
use crate::kvm::IrqRouting;
use crate::random;

/// Writes a new random ID to guest memory.
pub fn renew(memory: &Memory) -> io::Result<()> {
    let id = random::bytes::<16>()?;
    memory.mapping().write_slice(&id, GuestAddress(VMGENID)).map_err(io::Error::other)
}

/// Raises the ID's GED interrupt, which is pending before the guest runs its next instruction.
pub fn notify_guest(irq_routing: &IrqRouting) -> io::Result<()> {
    irq_routing.pulse_pin(VMGENID_GSI)
}
