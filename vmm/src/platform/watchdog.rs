//! A watchdog timer, which the guest finds in ACPI's WDAT table. Its registers have 32 bits.

use parking_lot::Mutex;
use ringlet_bus::{BusDevice, GuestRequest};
use ringlet_state::machine as saved;

use crate::arch::registers::watchdog::{IS_RUNNING, TIMEOUT};

pub struct Watchdog(Mutex<saved::Watchdog>);

impl Watchdog {
    pub fn new(saved: Option<saved::Watchdog>) -> Self {
        Self(saved.unwrap_or_default().into())
    }

    pub fn save(&self) -> saved::Watchdog {
        *self.0.lock()
    }

    /// Counts a tick of the guest's running time. Returns whether the watchdog has expired.
    pub fn tick(&self) -> bool {
        let mut state = self.0.lock();
        // The first tick may have come at once, so it takes one more than the timeout.
        let has_expired = state.is_running && state.remaining == 0;
        state.remaining = state.remaining.saturating_sub(1);
        has_expired
    }
}

impl BusDevice for Watchdog {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let state = self.save();
        let value = match offset {
            IS_RUNNING => state.is_running.into(),
            TIMEOUT => state.timeout,
            _ => state.remaining,
        };
        if let Ok(data) = <&mut [u8; 4]>::try_from(data) {
            *data = value.to_le_bytes();
        }
    }

    fn write(&self, offset: u64, data: &[u8]) -> Option<GuestRequest> {
        let value = u32::from_le_bytes(data.try_into().ok()?);
        let mut state = self.0.lock();
        match offset {
            IS_RUNNING => state.is_running = value != 0,
            TIMEOUT => state.timeout = value,
            _ => {}
        }
        state.remaining = state.timeout;
        None
    }
}
