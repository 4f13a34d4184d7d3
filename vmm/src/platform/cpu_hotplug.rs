//! The ACPI CPU hotplug controller: a few byte-wide registers that the guest's AML uses.

use parking_lot::Mutex;
use ringlet_bus::{BusDevice, GuestRequest};
use ringlet_state::machine as saved;

use crate::arch::registers::cpu_hotplug::{EJECT, NEXT_ADDED, NEXT_TO_EJECT, NO_CPU};

pub struct CpuHotplug(Mutex<saved::CpuHotplug>);

impl CpuHotplug {
    /// At a boot, the first `count` vCPUs are present.
    pub fn new(count: u8, saved: Option<saved::CpuHotplug>) -> Self {
        let at_boot = || saved::CpuHotplug { present: (0..count).collect(), ..Default::default() };
        Self(saved.unwrap_or_else(at_boot).into())
    }

    pub fn save(&self) -> saved::CpuHotplug {
        self.0.lock().clone()
    }

    pub fn is_present(&self, index: u8) -> bool {
        self.0.lock().present.contains(&index)
    }

    /// Adds the first `count` vCPUs, and asks the guest to eject the others. The caller raises the
    /// interrupt.
    pub fn resize(&self, count: u8) {
        let state = &mut *self.0.lock();
        for index in 0..count {
            if state.present.insert(index) {
                state.added.insert(index);
            }
        }
        state.to_eject = state.present.range(count..).copied().collect();
    }

    /// Whether there is an event that the guest has not read.
    pub fn has_pending_events(&self) -> bool {
        let state = self.0.lock();
        !state.added.is_empty() || !state.to_eject.is_empty()
    }
}

impl BusDevice for CpuHotplug {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let [value] = data else { return };
        let mut state = self.0.lock();
        *value = match offset {
            ..NEXT_ADDED => {
                let first = 8 * offset as u8;
                state.present.range(first..=first + 7).map(|index| 1 << (index % 8)).sum()
            }
            NEXT_ADDED => state.added.pop_first().unwrap_or(NO_CPU),
            NEXT_TO_EJECT => state.to_eject.pop_last().unwrap_or(NO_CPU),
            _ => 0,
        };
    }

    fn write(&self, offset: u64, data: &[u8]) -> Option<GuestRequest> {
        let (EJECT, &[index @ 1..=u8::MAX]) = (offset, data) else { return None };
        self.0.lock().present.remove(&index).then_some(GuestRequest::EjectCpu)
    }
}
