//! An address space in which devices register ranges. A machine has one for port I/O and one for MMIO.

use std::ops::Range;
use std::sync::Arc;

/// What a guest asks of the VMM itself, by writing to a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GuestRequest {
    /// Turn the machine off.
    PowerOff,
    /// Reset the machine.
    Reset,
    /// Stop, because the guest's kernel has panicked.
    Panic,
    /// Remove the PCI devices that the guest has [ejected](crate::pci::Hotplug::take_ejected).
    Eject,
    /// Stop the vCPUs that the guest has ejected.
    EjectCpu,
}

/// A device on a [`Bus`]. Any vCPU thread may call it, with any offset in its range and any length.
pub trait BusDevice: Send + Sync {
    /// Handles a read. `data` starts as all ones, which is what an absent register reads as.
    fn read(&self, _offset: u64, _data: &mut [u8]) {}

    /// Handles a write.
    fn write(&self, offset: u64, data: &[u8]) -> Option<GuestRequest>;
}

/// Routes each access to the device whose range has its first byte.
///
/// Devices register before the vCPUs start, so an access takes no lock. PCI functions come, go and
/// move behind the host bridge's windows.
#[derive(Default)]
pub struct Bus {
    devices: Vec<(Range<u64>, Arc<dyn BusDevice>)>,
}

impl Bus {
    /// Registers `device` for `range`.
    ///
    /// # Panics
    /// If another device has a part of the range, which would be a mistake in the machine's layout.
    pub fn register(&mut self, range: Range<u64>, device: Arc<dyn BusDevice>) {
        for (taken, _) in &self.devices {
            assert!(range.end <= taken.start || taken.end <= range.start, "{range:x?} is taken");
        }
        self.devices.push((range, device));
    }

    fn resolve(&self, address: u64) -> Option<(&dyn BusDevice, u64)> {
        let (range, device) = self.devices.iter().find(|(range, _)| range.contains(&address))?;
        Some((device.as_ref(), address - range.start))
    }

    /// Reads from the device at `address`, or all ones if there is none.
    pub fn read(&self, address: u64, data: &mut [u8]) {
        data.fill(0xff);
        if let Some((device, offset)) = self.resolve(address) {
            device.read(offset, data);
        }
    }

    /// Writes to the device at `address`, if there is one.
    pub fn write(&self, address: u64, data: &[u8]) -> Option<GuestRequest> {
        let (device, offset) = self.resolve(address)?;
        device.write(offset, data)
    }
}

/// Fills `data` from `registers` at `offset`. Bytes past the end read as zero.
pub(crate) fn read_registers(registers: &[u8], offset: usize, data: &mut [u8]) {
    let available = registers.get(offset..).unwrap_or_default();
    let len = available.len().min(data.len());
    data[..len].copy_from_slice(&available[..len]);
    data[len..].fill(0);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads as the offset, and asks for a reset on a write to offset 1.
    struct Probe;

    impl BusDevice for Probe {
        fn read(&self, offset: u64, data: &mut [u8]) {
            data[0] = offset as u8;
        }

        fn write(&self, offset: u64, _data: &[u8]) -> Option<GuestRequest> {
            (offset == 1).then_some(GuestRequest::Reset)
        }
    }

    #[test]
    fn an_access_reaches_the_device_that_has_its_address() {
        let mut bus = Bus::default();
        bus.register(0x10..0x14, Arc::new(Probe));
        bus.register(0x14..0x15, Arc::new(Probe));
        let read = |address| {
            let mut data = [0; 2];
            bus.read(address, &mut data);
            data
        };
        let expected = [[0xff, 0xff], [3, 0xff], [0, 0xff], [0xff, 0xff]];
        assert_eq!([0x0f, 0x13, 0x14, 0x15].map(read), expected);
        assert_eq!(bus.write(0x11, &[0]), Some(GuestRequest::Reset));
        assert_eq!(bus.write(0x01, &[0]), None);
    }

    #[test]
    #[should_panic(expected = "is taken")]
    fn ranges_must_not_overlap() {
        let mut bus = Bus::default();
        bus.register(0x10..0x14, Arc::new(Probe));
        bus.register(0x13..0x20, Arc::new(Probe));
    }
}
