//! The parts of the transport that Linux doesn't exercise.

use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::AsRawFd;

use parking_lot::Mutex;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ringlet_devices::rng::Rng;
use ringlet_devices::{Activation, Device, Worker};
use ringlet_sys::event::EventFd;
use ringlet_virtqueue::features;

use super::*;
use crate::bus::{Bus, BusDevice};
use crate::hypervisor::{MappedBar, MsiMessage, SharedMemory};
use crate::pci::{BarWindow, ConfigIo, PciBus};

const BAR: u64 = 0xc000_0000;
const STATUS: u64 = 20;
const MSIX_CONTROL: u32 = 0x8a;

/// Records what is registered, and asserts that nothing is registered or unregistered twice.
#[derive(Default)]
struct Recorder {
    interrupts: Mutex<HashMap<i32, MsiMessage>>,
    kicks: Mutex<HashMap<i32, u64>>,
}

impl Hypervisor for Recorder {
    fn create_shared_memory(&self, _: &[Region]) -> io::Result<Arc<dyn SharedMemory>> {
        unreachable!("an entropy device has none")
    }

    fn map_bar(&self, _: &dyn AsRawFd, _: Range<u64>) -> io::Result<Box<dyn MappedBar>> {
        unreachable!("only a passed-through device has any")
    }

    fn register_irqfd(&self, event: &EventFd, message: MsiMessage) -> io::Result<()> {
        assert_eq!(self.interrupts.lock().insert(event.as_raw_fd(), message), None);
        Ok(())
    }

    fn unregister_irqfd(&self, event: &EventFd) -> io::Result<()> {
        assert!(self.interrupts.lock().remove(&event.as_raw_fd()).is_some());
        Ok(())
    }

    fn register_ioeventfd(&self, event: &EventFd, address: u64) -> io::Result<()> {
        assert_eq!(self.kicks.lock().insert(event.as_raw_fd(), address), None);
        Ok(())
    }

    fn register_ioeventfd_for_value(&self, _: &EventFd, _: u64, _: u32) -> io::Result<()> {
        unreachable!("only virtio-mmio has these")
    }

    fn unregister_ioeventfd(&self, event: &EventFd, address: u64) -> io::Result<()> {
        assert_eq!(self.kicks.lock().remove(&event.as_raw_fd()), Some(address));
        Ok(())
    }
}

/// A bus with one device, in slot 1, whose BAR is enabled.
struct Guest {
    pci: Arc<PciBus>,
    config_io: ConfigIo,
    mmio: Bus,
    hypervisor: Arc<Recorder>,
}

impl Guest {
    fn new(ring: Layout) -> Self {
        Self::with_device(Arc::new(Rng::open("/dev/zero".as_ref()).unwrap()), ring)
    }

    fn with_device(device: Arc<dyn GuestDevice>, ring: Layout) -> Self {
        let pci = Arc::<PciBus>::default();
        let hypervisor = Arc::<Recorder>::default();
        let memory = ringlet_test_driver::memory(1 << 16);
        pci.insert(1, VirtioPci::new(device, ring, &memory, hypervisor.clone()).unwrap());
        pci.assign_bars(BAR, 1 << 32);
        let mut mmio = Bus::default();
        mmio.register(BAR..1 << 32, Arc::new(BarWindow { bus: pci.clone(), start: BAR }));
        let guest = Self { config_io: ConfigIo(pci.clone()), pci, mmio, hypervisor };
        guest.set_config(4, 1, 0b110);
        guest
    }

    fn select(&self, offset: u32) -> u64 {
        self.config_io.write(0, &(1 << 31 | 1 << 11 | offset & 0xfc).to_le_bytes());
        4 + u64::from(offset) % 4
    }

    fn config(&self, offset: u32, len: usize) -> u64 {
        let mut bytes = [0; 8];
        self.config_io.read(self.select(offset), &mut bytes[..len]);
        u64::from_le_bytes(bytes)
    }

    fn set_config(&self, offset: u32, len: usize, value: u64) {
        self.config_io.write(self.select(offset), &value.to_le_bytes()[..len]);
    }

    fn get(&self, offset: u64, len: usize) -> u64 {
        let mut bytes = [0; 8];
        self.mmio.read(BAR + offset, &mut bytes[..len]);
        u64::from_le_bytes(bytes)
    }

    fn set(&self, offset: u64, len: usize, value: u64) {
        self.mmio.write(BAR + offset, &value.to_le_bytes()[..len]);
    }

    /// Returns whether the device agreed.
    fn negotiate(&self, features: u64) -> bool {
        self.set(STATUS, 1, 0);
        for select in 0..2 {
            self.set(8, 4, select);
            self.set(12, 4, features >> (32 * select));
        }
        self.set(STATUS, 1, 0b1011);
        self.get(STATUS, 1) == 0b1011
    }
}

#[test]
fn only_offered_features_are_agreed() {
    let packed = features::VERSION_1 | features::PACKED;
    assert!(Guest::new(Layout::Packed).negotiate(packed));
    assert!(Guest::new(Layout::Packed).negotiate(features::VERSION_1));
    assert!(!Guest::new(Layout::Packed).negotiate(features::PACKED));
    assert!(!Guest::new(Layout::Split).negotiate(packed));
}

#[test]
fn a_bad_ring_needs_a_reset_and_its_interrupt_waits_while_masked() {
    let guest = Guest::new(Layout::Packed);
    assert!(guest.negotiate(features::VERSION_1));
    guest.set_config(MSIX_CONTROL, 2, 0x8000);
    guest.set(16, 2, 1);
    guest.set(32, 8, 1 << 40);
    guest.set(28, 2, 1);
    guest.set(STATUS, 1, 0b1111);
    assert_eq!(guest.get(STATUS, 1), 0x4f);
    assert_eq!([(); 2].map(|()| guest.get(ISR_STATUS.into(), 1)), [2, 0]);
    assert_eq!(guest.get(MSIX_PBA.into(), 8), 0b10);
    assert!(guest.hypervisor.interrupts.lock().is_empty());

    guest.set(u64::from(MSIX_TABLE) + 16, 8, 0xfee0_0000);
    guest.set(u64::from(MSIX_TABLE) + 24, 8, 0x41);
    let messages: Vec<_> = guest.hypervisor.interrupts.lock().values().copied().collect();
    assert_eq!(messages, [MsiMessage { address: 0xfee0_0000, data: 0x41 }]);

    guest.set(STATUS, 1, 0);
    assert_eq!((guest.get(STATUS, 1), guest.get(16, 2)), (0, 0xffff));
    assert!(guest.hypervisor.interrupts.lock().is_empty());
}

#[test]
fn kicks_follow_the_bar() {
    let guest = Guest::new(Layout::Packed);
    guest.set_config(0x10, 4, 0xffff_ffff);
    assert_eq!(guest.config(0x10, 4), 0xffff_8004);
    guest.set_config(0x10, 4, BAR + 0x10_0000);
    assert_eq!(guest.hypervisor.kicks.lock().values().collect::<Vec<_>>(), [&(BAR + 0x10_3000)]);
    assert_eq!((guest.get(18, 2), guest.get(0x10_0000 + 18, 2)), (0xffff, 1));
}

#[test]
fn the_bar_is_reachable_through_configuration_space() {
    let guest = Guest::new(Layout::Packed);
    let window = 0x74;
    assert_eq!(guest.config(window + 3, 1), CapType::PciConfig as u64);
    guest.set_config(window + 8, 4, STATUS);
    guest.set_config(window + 12, 4, 1);
    guest.set_config(window + 16, 1, 3);
    assert_eq!((guest.get(STATUS, 1), guest.config(window + 16, 1)), (3, 3));
}

/// A device that has nothing but this configuration space.
struct WithConfig(&'static [u8]);

impl Device for WithConfig {
    fn id(&self) -> u32 {
        VIRTIO_ID_BLOCK
    }

    fn features(&self) -> u64 {
        0
    }

    fn queue_sizes(&self) -> Vec<u16> {
        vec![8]
    }

    fn config(&self) -> Vec<u8> {
        self.0.into()
    }

    fn workers(&self, _: &Activation) -> Vec<Worker> {
        Vec::new()
    }
}

#[test]
fn a_device_configuration_may_grow_after_a_snapshot() {
    let guest = |config| Guest::with_device(Arc::new(WithConfig(config)), Layout::Packed);
    let saved = guest(b"abcd").pci.suspend().unwrap();
    let grown = guest(b"abcdefgh");
    grown.pci.restore(&saved).unwrap();
    assert_eq!(grown.get(DEVICE_CONFIG.into(), 8).to_le_bytes(), *b"abcd\0\0\0\0");
    // A snapshot of the restored guest still describes the device that the guest knows.
    guest(b"abcdefgh").pci.restore(&grown.pci.suspend().unwrap()).unwrap();
    for other in [&b"abcxefgh"[..], b"ab"] {
        let error = guest(other).pci.restore(&saved).unwrap_err();
        assert!(error.to_string().starts_with("a disk differs"), "{error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_reset_recovers_from_any_accesses(accesses in prop::collection::vec(
        (0..9u64, 0..0x100u64, 0..4u32, prop_oneof![0..16u64, any::<u64>()]),
        200,
    )) {
        let guest = Guest::new(Layout::Packed);
        guest.negotiate(features::VERSION_1);
        for (page, offset, order, value) in accesses {
            let len = 1 << order;
            if page == 8 {
                guest.set_config(offset as u32, len, value);
                guest.config(offset as u32, len);
            } else {
                let offset = page.saturating_sub(2) * u64::from(PAGE) + offset % 60;
                guest.set(offset, len, value);
                guest.get(offset, len);
            }
        }
        for (offset, value) in [(0x10, BAR), (0x14, 0), (4, 0b110)] {
            guest.set_config(offset, 4, value);
        }
        assert!(guest.negotiate(features::VERSION_1));
    }
}
