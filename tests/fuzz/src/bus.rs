//! Any accesses to the PCI bus and to its devices' registers.

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use arbitrary::{Arbitrary, Result, Unstructured};
use ringlet_devices::GuestDevice;
use ringlet_devices::balloon::Balloon;
use ringlet_devices::regions::Region;
use ringlet_devices::rng::Rng;
use ringlet_sys::event::EventFd;
use ringlet_virtqueue::Layout;
use vm_memory::{Bytes, GuestAddress};

use crate::pci::{MsiMessage, PciBus, Placeable, Regions, VirtioPci, Wiring};

const BARS: u64 = 0xc000_0000;

struct Unwired;

impl Wiring for Unwired {
    fn add_regions(&self, _: &[Region]) -> io::Result<Arc<dyn Regions>> {
        unreachable!("these devices have none")
    }

    fn map_bar(&self, _: &dyn AsRawFd, _: Range<u64>) -> io::Result<Box<dyn Placeable>> {
        unreachable!("these devices have none")
    }

    fn connect_interrupt(&self, _: &EventFd, _: MsiMessage) -> io::Result<()> {
        Ok(())
    }

    fn disconnect_interrupt(&self, _: &EventFd) -> io::Result<()> {
        Ok(())
    }

    fn connect_kick(&self, _: &EventFd, _: u64) -> io::Result<()> {
        Ok(())
    }

    fn disconnect_kick(&self, _: &EventFd, _: u64) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Arbitrary)]
enum Place {
    Port(u8),
    Config(u8, u16),
    Register(u8, u8),
    Anywhere(u64),
    Hotplug(u8),
    /// A read saves and restores the bus instead.
    Ram(u16),
}

pub fn accesses(input: &mut Unstructured) -> Result<()> {
    let (bus, memory) = (PciBus::new(), ringlet_test_driver::memory(1 << 16));
    let devices: [Arc<dyn GuestDevice>; 2] = [
        Arc::new(Rng::open("/dev/zero".as_ref()).unwrap()),
        Arc::new(Balloon::new(Default::default()).unwrap()),
    ];
    for (slot, device) in (1..).zip(devices) {
        bus.insert(
            slot,
            VirtioPci::new(device, Layout::Packed, &memory, Arc::new(Unwired)).unwrap(),
        );
    }
    bus.place_bars(BARS, 1 << 32);
    // The devices are on, and have had all their features accepted.
    for slot in [1, 2] {
        bus.write_window(slot << 15 | 4, &[0b110]);
        [(8, 1), (12, 1), (20, 0b1011)]
            .into_iter()
            .for_each(|(at, value)| bus.write_memory(BARS + (slot - 1) * 0x8000 + at, &[value]));
    }
    for access in input.arbitrary_iter::<(Place, u8, Option<u64>)>()?.take(200) {
        let (place, len, value) = access?;
        let mut bytes = value.unwrap_or(0).to_le_bytes();
        let data = &mut bytes[..=usize::from(len % 8)];
        match (place, value.is_some()) {
            (Place::Port(port), true) => bus.write_port(u16::from(port % 8), data),
            (Place::Port(port), false) => bus.read_port(u16::from(port % 8), data),
            (Place::Config(slot, at), true) => bus.write_window(in_window(slot, at), data),
            (Place::Config(slot, at), false) => bus.read_window(in_window(slot, at), data),
            (Place::Register(page, at), true) => bus.write_memory(in_bar(page, at), data),
            (Place::Register(page, at), false) => bus.read_memory(in_bar(page, at), data),
            (Place::Anywhere(at), true) => bus.write_memory(at, data),
            (Place::Anywhere(at), false) => bus.read_memory(at, data),
            (Place::Hotplug(port), true) => _ = bus.hotplug.write(port.into(), data),
            (Place::Hotplug(port), false) => bus.hotplug.read(port.into(), data),
            (Place::Ram(at), true) => _ = memory.mapping().write(data, GuestAddress(at.into())),
            (Place::Ram(_), false) => {
                let state = bus.suspend();
                bus.resume();
                drop(state.map(|state| bus.restore(&state)));
            }
        }
    }
    Ok(())
}

fn in_window(slot: u8, offset: u16) -> u64 {
    u64::from(slot % 4) << 15 | u64::from(offset & 0x11ff)
}

fn in_bar(page: u8, offset: u8) -> u64 {
    BARS + (u64::from(page % 16) << 12) + u64::from(offset)
}
