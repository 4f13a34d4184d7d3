//! The emulated MSI-X table and PBA of a passed-through device. The real ones belong to the host.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use crate::hypervisor::Hypervisor;
use crate::pci::config_space::{ConfigSpace, SIZE, find_capability};
use crate::pci::msix::{CAPABILITY_ID, ENTRY_SIZE, Msix};

const CAPABILITY_SIZE: usize = 12;
const CONTROL: usize = 2;
const TABLE_LOCATION: usize = 4;
const PBA_LOCATION: usize = 8;
/// The field of Message Control that holds the number of vectors, less one.
const TABLE_SIZE: u16 = 0x7ff;

/// Where the table or the PBA is.
struct BarRange {
    bar: usize,
    offsets: Range<u64>,
}

impl BarRange {
    /// Decodes a register that has the BAR in its low three bits, and the offset in the others.
    fn new(register: u32, len: usize) -> Self {
        let start = u64::from(register & !7);
        Self { bar: register as usize & 7, offsets: start..start + len as u64 }
    }

    /// The offset of an access in this range, if it lies here.
    fn locate(&self, bar: usize, offset: u64) -> Option<usize> {
        let is_inside = self.bar == bar && self.offsets.contains(&offset);
        is_inside.then(|| (offset - self.offsets.start) as usize)
    }
}

pub struct VfioMsix {
    pub emulated: Msix,
    /// The capability's offsets in the configuration space.
    pub capability: Range<usize>,
    table: BarRange,
    pba: BarRange,
}

impl VfioMsix {
    /// Gives `space` an MSI-X capability like that in the `physical` one, if that has any.
    pub fn new(
        physical: &[u8; SIZE],
        space: &mut ConfigSpace,
        hypervisor: Arc<dyn Hypervisor>,
    ) -> io::Result<Option<Self>> {
        let Some(start) = find_capability(physical, CAPABILITY_ID, CAPABILITY_SIZE) else {
            return Ok(None);
        };
        let capability = start..start + CAPABILITY_SIZE;
        space.set(start, &physical[capability.clone()]);
        let last_vector = u16::from_le_bytes(space.get(start + CONTROL)) & TABLE_SIZE;
        space.set(start + CONTROL, &last_vector.to_le_bytes());
        let vectors = usize::from(last_vector) + 1;
        let register = |offset| u32::from_le_bytes(space.get(start + offset));
        let table = BarRange::new(register(TABLE_LOCATION), vectors * ENTRY_SIZE);
        let pba = BarRange::new(register(PBA_LOCATION), vectors.div_ceil(64) * 8);
        let emulated = Msix::emulate(space, start, last_vector + 1, hypervisor)?;
        Ok(Some(Self { emulated: emulated.with_fixed_vectors(), capability, table, pba }))
    }

    /// The parts of a BAR that must not be mapped into the guest.
    pub fn trapped_ranges(&self, bar: usize) -> impl Iterator<Item = Range<u64>> {
        let ranges = [&self.table, &self.pba].into_iter().filter(move |range| range.bar == bar);
        ranges.map(|range| range.offsets.clone())
    }

    /// Returns false if the read is for the device itself.
    pub fn read(&self, bar: usize, offset: u64, data: &mut [u8]) -> bool {
        if let Some(offset) = self.table.locate(bar, offset) {
            self.emulated.read_table(offset, data);
        } else if let Some(offset) = self.pba.locate(bar, offset) {
            self.emulated.read_pba(offset, data);
        } else {
            return false;
        }
        true
    }

    /// Returns false if the write is for the device itself.
    pub fn write(&mut self, bar: usize, offset: u64, data: &[u8]) -> bool {
        let Some(offset) = self.table.locate(bar, offset) else { return false };
        self.emulated.write_table(offset, data);
        true
    }
}
