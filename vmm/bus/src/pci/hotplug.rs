//! The ACPI PCI hotplug controller: three registers that the guest's AML uses.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use crate::bus::{BusDevice, GuestRequest};

const ADDED: u64 = 0;
const EJECT_REQUESTED: u64 = 4;
const EJECTED: u64 = 8;

/// Each register has a bit for each slot. The first two are cleared when the guest reads them.
#[derive(Default)]
pub struct Hotplug {
    added: AtomicU32,
    eject_requested: AtomicU32,
    ejected: AtomicU32,
}

impl Hotplug {
    /// Records that `slot` has a new device. The caller raises the interrupt.
    pub fn report_added(&self, slot: u8) {
        let (device, _) = super::device_and_function(slot);
        self.added.fetch_or(1 << device, SeqCst);
    }

    /// Asks the guest to eject the device in `slot`. The caller raises the interrupt.
    pub fn request_eject(&self, slot: u8) {
        self.eject_requested.fetch_or(1 << slot, SeqCst);
    }

    /// Whether there is an event that the guest has not read.
    pub fn has_pending_events(&self) -> bool {
        self.save() != [0; 2]
    }

    /// The slots that the guest has ejected since the last call.
    pub fn take_ejected(&self) -> impl Iterator<Item = u8> + use<> {
        let slots = self.ejected.swap(0, SeqCst);
        (0..32).filter(move |slot| slots & 1 << slot != 0)
    }

    /// Drops the events of an emptied slot, so that they can't apply to its next device.
    pub(super) fn clear_events(&self, slot: u8) {
        self.added.fetch_and(!(1 << slot), SeqCst);
        self.eject_requested.fetch_and(!(1 << slot), SeqCst);
    }

    pub(super) fn save(&self) -> [u32; 2] {
        [self.added.load(SeqCst), self.eject_requested.load(SeqCst)]
    }

    pub(super) fn restore(&self, [added, eject_requested]: [u32; 2]) {
        self.added.store(added, SeqCst);
        self.eject_requested.store(eject_requested, SeqCst);
    }
}

impl BusDevice for Hotplug {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let register = match (offset, data.len()) {
            (ADDED, 4) => &self.added,
            (EJECT_REQUESTED, 4) => &self.eject_requested,
            _ => return,
        };
        data.copy_from_slice(&register.swap(0, SeqCst).to_le_bytes());
    }

    fn write(&self, offset: u64, data: &[u8]) -> Option<GuestRequest> {
        let slots = u32::from_le_bytes(data.try_into().ok()?);
        if offset != EJECTED || slots == 0 {
            return None;
        }
        // One request covers all slots until they are taken, so a guest can't flood the VMM.
        let is_first = self.ejected.fetch_or(slots, SeqCst) == 0;
        is_first.then_some(GuestRequest::Eject)
    }
}
