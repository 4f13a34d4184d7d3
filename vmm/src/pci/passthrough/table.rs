//! The MSI-X table of a host's device. The real one is the host's, so the guest gets a stand-in.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use crate::pci::Wiring;
use crate::pci::config_space::{ConfigSpace, SIZE, find_capability};
use crate::pci::msix::{CAPABILITY_ID, ENTRY_SIZE, Msix};

const CAPABILITY_SIZE: usize = 12;
const LAST_VECTOR: u16 = 0x7ff;

/// A BAR, and offsets in it.
type Area = (usize, Range<u64>);

pub struct Table {
    pub msix: Msix,
    /// The capability's place in the configuration space.
    pub bytes: Range<usize>,
    entries: Area,
    pending: Area,
}

fn offset_in((its_bar, offsets): &Area, bar: usize, offset: u64) -> Option<usize> {
    (*its_bar == bar && offsets.contains(&offset)).then(|| (offset - offsets.start) as usize)
}

impl Table {
    /// Gives `space` the capability that the `real` one has.
    pub fn copy(
        real: &[u8; SIZE],
        space: &mut ConfigSpace,
        wiring: Arc<dyn Wiring>,
    ) -> io::Result<Option<Self>> {
        let Some(start) = find_capability(real, CAPABILITY_ID, CAPABILITY_SIZE) else {
            return Ok(None);
        };
        let bytes = start..start + CAPABILITY_SIZE;
        space.set(start, &real[bytes.clone()]);
        let last = u16::from_le_bytes(space.get(start + 2)) & LAST_VECTOR;
        space.set(start + 2, &last.to_le_bytes());
        let area = |field, len: usize| {
            let word = u64::from(u32::from_le_bytes(space.get(start + field)));
            (word as usize & 7, word & !7..(word & !7) + len as u64)
        };
        let count = usize::from(last) + 1;
        let (entries, pending) = (area(4, count * ENTRY_SIZE), area(8, count.div_ceil(64) * 8));
        let msix = Msix::at(space, start, last + 1, wiring)?.one_to_one();
        Ok(Some(Self { msix, bytes, entries, pending }))
    }

    /// The parts of a BAR that the guest must not reach directly.
    pub fn areas_in(&self, bar: usize) -> impl Iterator<Item = Range<u64>> {
        [&self.entries, &self.pending]
            .into_iter()
            .filter(move |it| it.0 == bar)
            .map(|it| it.1.clone())
    }

    /// Returns false if the access is for the device itself.
    pub fn read(&self, bar: usize, offset: u64, data: &mut [u8]) -> bool {
        (offset_in(&self.entries, bar, offset).map(|at| self.msix.read_table(at, data)))
            .or_else(|| {
                offset_in(&self.pending, bar, offset).map(|at| self.msix.read_pending(at, data))
            })
            .is_some()
    }

    /// Likewise.
    pub fn write(&mut self, bar: usize, offset: u64, data: &[u8]) -> bool {
        offset_in(&self.entries, bar, offset).map(|at| self.msix.write_table(at, data)).is_some()
    }
}
