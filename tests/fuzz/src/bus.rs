//! Any accesses to the PCI bus, and to the registers of both transports.

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use arbitrary::{Arbitrary, Result, Unstructured};
use ringlet_bus::BusDevice;
use ringlet_bus::hypervisor::{Hypervisor, MappedBar, MsiMessage, SharedMemory};
use ringlet_bus::mmio::VirtioMmio;
use ringlet_bus::pci::{BarWindow, ConfigIo, Ecam, PciBus, VirtioPci};
use ringlet_devices::GuestDevice;
use ringlet_devices::balloon::Balloon;
use ringlet_devices::regions::Region;
use ringlet_devices::rng::Rng;
use ringlet_sys::event::{self, EventFd};
use ringlet_virtqueue::Layout;
use vm_memory::{Bytes, GuestAddress};

const BARS: u64 = 0xc000_0000;

struct NoHypervisor;

impl Hypervisor for NoHypervisor {
    fn create_shared_memory(&self, _: &[Region]) -> io::Result<Arc<dyn SharedMemory>> {
        unreachable!("these devices have none")
    }

    fn map_bar(&self, _: &dyn AsRawFd, _: Range<u64>) -> io::Result<Box<dyn MappedBar>> {
        unreachable!("these devices have none")
    }

    fn register_irqfd(&self, _: &EventFd, _: MsiMessage) -> io::Result<()> {
        Ok(())
    }

    fn unregister_irqfd(&self, _: &EventFd) -> io::Result<()> {
        Ok(())
    }

    fn register_ioeventfd(&self, _: &EventFd, _: u64) -> io::Result<()> {
        Ok(())
    }

    fn register_ioeventfd_for_value(&self, _: &EventFd, _: u64, _: u32) -> io::Result<()> {
        Ok(())
    }

    fn unregister_ioeventfd(&self, _: &EventFd, _: u64) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Arbitrary)]
enum Target {
    Port(u8),
    Config(u8, u16),
    Register(u8, u8),
    Anywhere(u64),
    Hotplug(u8),
    /// A read saves and restores the bus instead.
    Ram(u16),
}

pub fn accesses(input: &mut Unstructured) -> Result<()> {
    let bus = Arc::<PciBus>::default();
    let memory = ringlet_test_driver::memory(1 << 16);
    let devices: [Arc<dyn GuestDevice>; 2] = [
        Arc::new(Rng::open("/dev/zero".as_ref()).unwrap()),
        Arc::new(Balloon::new(Default::default()).unwrap()),
    ];
    for (slot, device) in (1..).zip(devices) {
        bus.insert(
            slot,
            VirtioPci::new(device, Layout::Packed, &memory, Arc::new(NoHypervisor)).unwrap(),
        );
    }
    bus.assign_bars(BARS, 1 << 32);
    let config_io = ConfigIo(bus.clone());
    let ecam = Ecam(bus.clone());
    let mmio = BarWindow { bus: bus.clone(), start: 0 };
    // Enable both devices, and negotiate VIRTIO_F_VERSION_1.
    for slot in [1, 2] {
        ecam.write(slot << 15 | 4, &[0b110]);
        for (offset, value) in [(8, 1), (12, 1), (20, 0b1011)] {
            mmio.write(BARS + (slot - 1) * 0x8000 + offset, &[value]);
        }
    }
    for access in input.arbitrary_iter::<(Target, u8, Option<u64>)>()?.take(200) {
        let (target, len, value) = access?;
        let mut bytes = value.unwrap_or(0).to_le_bytes();
        let data = &mut bytes[..=usize::from(len % 8)];
        let (device, offset): (&dyn BusDevice, u64) = match target {
            Target::Port(port) => (&config_io, u64::from(port % 8)),
            Target::Config(slot, offset) => (&ecam, in_ecam(slot, offset)),
            Target::Register(page, offset) => (&mmio, in_bar(page, offset)),
            Target::Anywhere(address) => (&mmio, address),
            Target::Hotplug(port) => (&**bus.hotplug(), port.into()),
            Target::Ram(address) if value.is_some() => {
                let _ = memory.mapping().write(data, GuestAddress(address.into()));
                continue;
            }
            Target::Ram(_) => {
                let state = bus.suspend();
                bus.resume();
                let _ = state.map(|state| bus.restore(&state));
                continue;
            }
        };
        if value.is_some() {
            device.write(offset, data);
        } else {
            device.read(offset, data);
        }
    }
    Ok(())
}

pub fn mmio_accesses(input: &mut Unstructured) -> Result<()> {
    let memory = ringlet_test_driver::memory(1 << 16);
    let balloon = Arc::new(Balloon::new(Default::default()).unwrap());
    let interrupt = event::new().unwrap();
    let device =
        VirtioMmio::new(balloon, Layout::Packed, &memory, &NoHypervisor, 0, interrupt).unwrap();
    // Negotiate VIRTIO_F_VERSION_1.
    for (offset, value) in [(0x24, 1u32), (0x20, 1), (0x70, 0b1011)] {
        device.write(offset, &value.to_le_bytes());
    }
    for access in input.arbitrary_iter::<(u8, u8, Option<(u16, u8)>)>()?.take(200) {
        let (register, shape, value) = access?;
        // Most accesses are aligned words, and most values are small.
        let (misalignment, len) = if shape < 224 { (0, 4) } else { (shape % 4, 1 + shape / 4 % 8) };
        let offset = 4 * u64::from(register % 72) + u64::from(misalignment);
        let word = value.map(|(number, shift)| u64::from(number) >> (shift % 16));
        let data = &mut word.unwrap_or(0).to_le_bytes()[..len.into()];
        if register == u8::MAX {
            let state = device.suspend();
            device.resume();
            let _ = state.map(|state| device.restore(&state).and_then(|()| device.restart(&state)));
        } else if word.is_some() {
            device.write(offset, data);
        } else {
            device.read(offset, data);
        }
    }
    Ok(())
}

fn in_ecam(slot: u8, offset: u16) -> u64 {
    u64::from(slot % 4) << 15 | u64::from(offset & 0x11ff)
}

fn in_bar(page: u8, offset: u8) -> u64 {
    BARS + (u64::from(page % 16) << 12) + u64::from(offset)
}
