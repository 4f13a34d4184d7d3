//! The pvpanic device, through which a guest's kernel reports its panic.

use ringlet_bus::{BusDevice, GuestRequest};

const PANICKED: u8 = 1;

pub struct PvPanic;

impl BusDevice for PvPanic {
    fn read(&self, _offset: u64, data: &mut [u8]) {
        if let [supported_events] = data {
            *supported_events = PANICKED;
        }
    }

    fn write(&self, _offset: u64, data: &[u8]) -> Option<GuestRequest> {
        matches!(data, [events] if events & PANICKED != 0).then_some(GuestRequest::Panic)
    }
}
