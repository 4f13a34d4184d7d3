//! The registers through which the guest's ACPI code hears of devices that come and go.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

/// Each register has a bit for each slot. Reading one of the first two clears it.
#[derive(Default)]
pub struct Hotplug {
    arrived: AtomicU32,
    recalled: AtomicU32,
    ejected: AtomicU32,
}

impl Hotplug {
    pub fn announce(&self, slot: u8) {
        self.arrived.fetch_or(1 << slot, SeqCst);
    }

    pub fn recall(&self, slot: u8) {
        self.recalled.fetch_or(1 << slot, SeqCst);
    }

    /// Forgets the news of a slot that is empty now, which must not reach its next device.
    pub fn forget(&self, slot: u8) {
        self.arrived.fetch_and(!(1 << slot), SeqCst);
        self.recalled.fetch_and(!(1 << slot), SeqCst);
    }

    /// The arrivals and the recalls that the guest has yet to read.
    pub fn news(&self) -> [u32; 2] {
        [&self.arrived, &self.recalled].map(|it| it.load(SeqCst))
    }

    pub(super) fn restore(&self, [arrived, recalled]: [u32; 2]) {
        self.arrived.store(arrived, SeqCst);
        self.recalled.store(recalled, SeqCst);
    }

    pub fn read(&self, offset: u16, data: &mut [u8]) {
        let register = match (offset, data.len()) {
            (0, 4) => &self.arrived,
            (4, 4) => &self.recalled,
            _ => return,
        };
        data.copy_from_slice(&register.swap(0, SeqCst).to_le_bytes());
    }

    /// Returns whether somebody must be told to [take](Self::take_ejected) the ejected slots.
    pub fn write(&self, offset: u16, data: &[u8]) -> bool {
        match (offset, data.try_into().map(u32::from_le_bytes)) {
            (8, Ok(slots @ 1..)) => self.ejected.fetch_or(slots, SeqCst) == 0,
            _ => false,
        }
    }

    pub fn take_ejected(&self) -> impl Iterator<Item = u8> + use<> {
        let slots = self.ejected.swap(0, SeqCst);
        (0..32).filter(move |slot| slots & 1 << slot != 0)
    }
}
