//! ACPI's PM timer, which firmware needs.

use std::time::Instant;

use ringlet_bus::{BusDevice, GuestRequest};

const PM_TIMER_HZ: u128 = 3_579_545;
const PM_TIMER_MASK: u32 = 0xff_ffff;

/// Counts from this instant. It wraps every few seconds, so its users only take differences, and a
/// snapshot need not have it.
pub struct PmTimer(pub Instant);

impl BusDevice for PmTimer {
    fn read(&self, _offset: u64, data: &mut [u8]) {
        if let Ok(data) = <&mut [u8; 4]>::try_from(data) {
            let ticks = self.0.elapsed().as_nanos() * PM_TIMER_HZ / 1_000_000_000;
            *data = (ticks as u32 & PM_TIMER_MASK).to_le_bytes();
        }
    }

    fn write(&self, _offset: u64, _data: &[u8]) -> Option<GuestRequest> {
        None
    }
}
