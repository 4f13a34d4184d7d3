//! The transport's corners, which Linux doesn't visit.

use std::collections::HashMap;
use std::os::fd::AsRawFd;

use parking_lot::Mutex;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ringlet_devices::rng::Rng;
use ringlet_sys::event::EventFd;
use ringlet_virtqueue::features;

use std::ops::Range;

use super::*;
use crate::pci::Placeable;
use crate::pci::{MsiMessage, PciBus, Regions};

const BAR: u64 = 0xc000_0000;
const STATUS: u64 = 20;
const MSIX_CONTROL: u32 = 0x8a;

/// Keeps what is connected, and insists that connecting and disconnecting alternate.
#[derive(Default)]
struct Recorder {
    interrupts: Mutex<HashMap<i32, MsiMessage>>,
    kicks: Mutex<HashMap<i32, u64>>,
}

impl Wiring for Recorder {
    fn add_regions(&self, _: &[Region]) -> io::Result<Arc<dyn Regions>> {
        unreachable!("an entropy device has none")
    }

    fn map_bar(&self, _: &dyn AsRawFd, _: Range<u64>) -> io::Result<Box<dyn Placeable>> {
        unreachable!("only a device of the host has any")
    }

    fn connect_interrupt(&self, event: &EventFd, message: MsiMessage) -> io::Result<()> {
        assert_eq!(self.interrupts.lock().insert(event.as_raw_fd(), message), None);
        Ok(())
    }

    fn disconnect_interrupt(&self, event: &EventFd) -> io::Result<()> {
        assert!(self.interrupts.lock().remove(&event.as_raw_fd()).is_some());
        Ok(())
    }

    fn connect_kick(&self, event: &EventFd, address: u64) -> io::Result<()> {
        assert_eq!(self.kicks.lock().insert(event.as_raw_fd(), address), None);
        Ok(())
    }

    fn disconnect_kick(&self, event: &EventFd, address: u64) -> io::Result<()> {
        assert_eq!(self.kicks.lock().remove(&event.as_raw_fd()), Some(address));
        Ok(())
    }
}

/// An entropy device in slot 1, with its BAR turned on.
struct Guest(PciBus, Arc<Recorder>);

impl Guest {
    fn new(ring: Layout) -> Self {
        let (bus, wiring) = (PciBus::new(), Arc::<Recorder>::default());
        let device = Arc::new(Rng::open("/dev/zero".as_ref()).unwrap());
        let memory = ringlet_test_driver::memory(1 << 16);
        bus.insert(1, VirtioPci::new(device, ring, &memory, wiring.clone()).unwrap());
        bus.place_bars(BAR, 1 << 32);
        let guest = Self(bus, wiring);
        guest.set_config(4, 1, 0b110);
        guest
    }

    fn select(&self, offset: u32) -> u16 {
        self.0.write_port(0, &(1 << 31 | 1 << 11 | offset & 0xfc).to_le_bytes());
        4 + offset as u16 % 4
    }

    fn config(&self, offset: u32, len: usize) -> u64 {
        let mut bytes = [0; 8];
        self.0.read_port(self.select(offset), &mut bytes[..len]);
        u64::from_le_bytes(bytes)
    }

    fn set_config(&self, offset: u32, len: usize, value: u64) {
        self.0.write_port(self.select(offset), &value.to_le_bytes()[..len]);
    }

    fn get(&self, offset: u64, len: usize) -> u64 {
        let mut bytes = [0; 8];
        self.0.read_memory(BAR + offset, &mut bytes[..len]);
        u64::from_le_bytes(bytes)
    }

    fn set(&self, offset: u64, len: usize, value: u64) {
        self.0.write_memory(BAR + offset, &value.to_le_bytes()[..len]);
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
    assert_eq!([(); 2].map(|()| guest.get(INTERRUPT_STATUS.into(), 1)), [2, 0]);
    assert_eq!(guest.get(MSIX_PENDING.into(), 8), 0b10);
    assert!(guest.1.interrupts.lock().is_empty());

    guest.set(u64::from(MSIX_TABLE) + 16, 8, 0xfee0_0000);
    guest.set(u64::from(MSIX_TABLE) + 24, 8, 0x41);
    let messages: Vec<_> = guest.1.interrupts.lock().values().copied().collect();
    assert_eq!(messages, [MsiMessage { address: 0xfee0_0000, data: 0x41 }]);

    guest.set(STATUS, 1, 0);
    assert_eq!((guest.get(STATUS, 1), guest.get(16, 2)), (0, 0xffff));
    assert!(guest.1.interrupts.lock().is_empty());
}

#[test]
fn kicks_follow_the_bar() {
    let guest = Guest::new(Layout::Packed);
    guest.set_config(0x10, 4, 0xffff_ffff);
    assert_eq!(guest.config(0x10, 4), 0xffff_8004);
    guest.set_config(0x10, 4, BAR + 0x10_0000);
    assert_eq!(guest.1.kicks.lock().values().collect::<Vec<_>>(), [&(BAR + 0x10_3000)]);
    assert_eq!((guest.get(18, 2), guest.get(0x10_0000 + 18, 2)), (0xffff, 1));
}

#[test]
fn the_bar_is_reachable_through_configuration_space() {
    let (guest, window) = (Guest::new(Layout::Packed), 0x74);
    assert_eq!(guest.config(window + 3, 1), Structure::Window as u64);
    guest.set_config(window + 8, 4, STATUS);
    guest.set_config(window + 12, 4, 1);
    guest.set_config(window + 16, 1, 3);
    assert_eq!((guest.get(STATUS, 1), guest.config(window + 16, 1)), (3, 3));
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
