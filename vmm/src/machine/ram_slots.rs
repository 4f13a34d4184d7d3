//! Gives KVM a guest's RAM, with a read-only slot for each page whose writes are to be trapped.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use kvm_bindings::{KVM_MEM_READONLY, kvm_userspace_memory_region};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use super::ioctl::Named;
use super::memory::VmWithMemory;
use crate::protection::PAGE;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Piece {
    start: u64,
    len: u64,
    flags: u32,
}

pub struct RamSlots {
    vm: Arc<VmWithMemory>,
    slots: BTreeMap<Piece, u32>,
    spare: Vec<u32>,
}

fn cut(ram: Range<u64>, trapped: &BTreeSet<u64>) -> impl Iterator<Item = Piece> {
    let (mut pieces, mut start) = (Vec::new(), ram.start);
    for &page in trapped.range(ram.clone()) {
        pieces.push(Piece { start, len: page - start, flags: 0 });
        pieces.push(Piece { start: page, len: PAGE, flags: KVM_MEM_READONLY });
        start = page + PAGE;
    }
    pieces.push(Piece { start, len: ram.end - start, flags: 0 });
    pieces.into_iter().filter(|it| it.len > 0)
}

impl RamSlots {
    pub fn new(vm: Arc<VmWithMemory>) -> io::Result<Self> {
        let mut slots = Self { vm, slots: BTreeMap::new(), spare: Vec::new() };
        slots.trap(&BTreeSet::new()).map(|()| slots)
    }

    /// No vCPU may run meanwhile, since KVM can only remove a slot and add others in its place.
    pub fn trap(&mut self, pages: &BTreeSet<u64>) -> io::Result<()> {
        let ram = self.vm.memory.mapping().iter().map(|it| it.start_addr().0..it.last_addr().0 + 1);
        let wanted: BTreeSet<_> = ram.flat_map(|range| cut(range, pages)).collect();
        let stale = self.slots.iter().filter(|(piece, _)| !wanted.contains(piece));
        for (piece, slot) in stale.map(|(&piece, &slot)| (piece, slot)).collect::<Vec<_>>() {
            self.set(slot, Piece { len: 0, ..piece })?;
            self.slots.remove(&piece);
            self.spare.push(slot);
        }
        for piece in wanted {
            if !self.slots.contains_key(&piece) {
                let slot = self.spare.pop().unwrap_or_else(|| self.vm.new_slot());
                self.set(slot, piece)?;
                self.slots.insert(piece, slot);
            }
        }
        Ok(())
    }

    fn set(&self, slot: u32, Piece { start, len, flags }: Piece) -> io::Result<()> {
        let host = self.vm.memory.mapping().get_host_address(GuestAddress(start));
        let region = kvm_userspace_memory_region {
            slot,
            flags,
            guest_phys_addr: start,
            memory_size: len,
            userspace_addr: host.expect("each piece is in RAM") as u64,
        };
        // SAFETY: the piece lies within one range of RAM, which stays mapped while the VM exists.
        unsafe { self.vm.fd.set_user_memory_region(region) }.named("KVM_SET_USER_MEMORY_REGION")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_cover_a_range_once() {
        let trapped = [0, 1, 2, 5, 8, 9].map(|page| page * PAGE).into();
        let pieces = cut(PAGE..9 * PAGE, &trapped);
        let pieces: Vec<_> = pieces.map(|it| (it.start / PAGE, it.len / PAGE, it.flags)).collect();
        assert_eq!(pieces, [(1, 1, 2), (2, 1, 2), (3, 2, 0), (5, 1, 2), (6, 2, 0), (8, 1, 2)]);
    }
}
