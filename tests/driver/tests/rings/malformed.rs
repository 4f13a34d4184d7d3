//! Rings that a hostile driver wrote.

use proptest::prelude::*;
use ringlet_test_driver::{memory, ring};
use ringlet_virtqueue::*;
use vm_memory::{Bytes, GuestAddress};

const MEMORY_SIZE: u64 = 1 << 16;
const TABLE: u64 = 0x8000;
const NEXT: u16 = 1;
const WRITE: u16 = 2;
const INDIRECT: u16 = 4;

/// Address, length and flags.
type Descriptor = (u64, u32, u16);

fn config(size: u16) -> RingConfig {
    ring::place(0x1000, size, 16).0
}

/// Writes `descriptors` to a ring of four entries, each linked to the next, and pops a request.
/// Returns the results for the packed and the split layout.
fn pop(features: u64, descriptors: &[Descriptor]) -> [Result<bool, Error>; 2] {
    let config = config(4);
    let write = |tail: &dyn Fn(u64, u64) -> u64| {
        let memory = memory(MEMORY_SIZE as usize);
        for (index, &(address, len, flags)) in (0..).zip(descriptors) {
            let words = [address, u64::from(len) | tail(index, flags.into()) << 32];
            memory
                .mapping()
                .write_obj(words, GuestAddress(config.descriptors + 16 * index))
                .unwrap();
        }
        memory.mapping().write_obj(1u16, GuestAddress(config.driver_area + 2)).unwrap();
        memory
    };
    let packed = write(&|_, flags| (flags | 0x80) << 16);
    let split = write(&|index, flags| flags | ((index + 1) % 4) << 16);
    [
        PackedRing::new(&packed, &config, features, None).unwrap().pop(&mut Chain::default()),
        SplitRing::new(&split, &config, features, None).unwrap().pop(&mut Chain::default()),
    ]
}

#[test]
fn a_chain_may_fill_the_ring_but_not_loop() {
    let link = (0, 1, NEXT);
    assert_eq!(pop(0, &[link, link, link, (0, 1, 0)]), [Ok(true); 2]);
    assert_eq!(pop(0, &[link; 4]), [Err(Error::Chain); 2]);
}

#[test]
fn buffers_must_be_in_memory() {
    assert_eq!(pop(0, &[(MEMORY_SIZE - 8, 8, 0)]), [Ok(true); 2]);
    for (address, len) in [(MEMORY_SIZE - 8, 9), (MEMORY_SIZE, 1), (u64::MAX, 2), (0, u32::MAX)] {
        let unmapped = Error::Unmapped { address, len: len.into() };
        assert_eq!(pop(0, &[(address, len, 0)]), [Err(unmapped); 2]);
    }
}

#[test]
fn readable_buffers_come_first() {
    assert_eq!(pop(0, &[(0, 1, WRITE | NEXT), (0, 1, 0)]), [Err(Error::Order); 2]);
}

#[test]
fn indirect_tables_are_checked() {
    let with_table = |len| pop(features::INDIRECT, &[(TABLE, len, INDIRECT)]);
    assert_eq!(with_table(16), [Ok(true); 2]);
    for len in [0, 15, 17, 16 << 16] {
        assert_eq!(with_table(len), [Err(Error::Indirect); 2]);
    }
    assert!(pop(features::INDIRECT, &[(MEMORY_SIZE, 16, INDIRECT)]).iter().all(Result::is_err));

    assert_eq!(pop(0, &[(TABLE, 16, INDIRECT)]), [Err(Error::Indirect); 2]);
    assert_eq!(pop(features::INDIRECT, &[(TABLE, 16, INDIRECT | NEXT)]), [Err(Error::Indirect); 2]);
    // Only a split ring's chain may end in a table.
    assert_eq!(
        pop(features::INDIRECT, &[(0, 1, NEXT), (TABLE, 16, INDIRECT)]),
        [Err(Error::Indirect), Ok(true)]
    );
}

#[test]
fn a_driver_cannot_have_more_outstanding_than_the_ring_holds() {
    fn overrun<R: Ring>(features: u64, refill: impl Fn(&Memory, &RingConfig)) {
        let memory = memory(MEMORY_SIZE as usize);
        let config = config(1);
        let buffer = ring::Buffer { address: 0, len: 1, writable: false };
        ring::new(&memory, &config, features).add(&[buffer], None).unwrap();
        let mut device = R::new(&memory, &config, features, None).unwrap();
        assert_eq!(device.pop(&mut Chain::default()), Ok(true));
        refill(&memory, &config);
        assert_eq!(device.pop(&mut Chain::default()), Err(Error::Overrun));
    }
    overrun::<PackedRing>(features::PACKED, |memory, config| {
        memory.mapping().write_obj(0x8000u16, GuestAddress(config.descriptors + 14)).unwrap();
    });
    overrun::<SplitRing>(0, |memory, config| {
        memory.mapping().write_obj(2u16, GuestAddress(config.driver_area + 2)).unwrap();
    });
}

#[test]
fn placement_size_and_position_are_checked() {
    let memory = memory(MEMORY_SIZE as usize);
    let errors = |config: RingConfig, position| {
        [
            PackedRing::new(&memory, &config, 0, position).err(),
            SplitRing::new(&memory, &config, 0, position).err(),
        ]
    };
    assert_eq!(errors(config(0), None), [Some(Error::Size(0)); 2]);
    assert_eq!(errors(config(3), None), [None, Some(Error::Size(3))]);
    let misaligned = RingConfig { descriptors: 0x1008, ..config(4) };
    assert_eq!(errors(misaligned, None), [Some(Error::Misaligned(0x1008)); 2]);
    let at_the_end = RingConfig { descriptors: MEMORY_SIZE - 48, ..config(4) };
    let unmapped = Error::Unmapped { address: MEMORY_SIZE - 48, len: 64 };
    assert_eq!(errors(at_the_end, None), [Some(unmapped); 2]);
    for (next_available, next_used) in [(5, 0), (0, 1)] {
        let position = Position { next_available, next_used };
        assert_eq!(errors(config(4), Some(position)), [Some(Error::Position); 2]);
    }
}

/// Serves a ring while random words are written into it. Every byte of an accepted chain must be
/// accessible.
fn serve_corrupted<R: Ring>(size: u16, features: u64, rounds: &[Vec<(u16, u16)>]) {
    let memory = memory(MEMORY_SIZE as usize);
    let (config, end) = ring::place(0x1000, size, 16);
    let mut device = R::new(&memory, &config, features, None).unwrap();
    let mut chain = Chain::default();
    let mut scratch = vec![0; 1 << 20];
    for writes in rounds {
        for &(at, value) in writes {
            let at = 0x1000 + u64::from(at) * 2 % (end - 0x1000);
            memory.mapping().write_obj(value, GuestAddress(at)).unwrap();
        }
        let mut served = 0;
        while device.pop(&mut chain) == Ok(true) {
            served += 1;
            assert!(served <= size);
            assert_eq!(chain.readable().copy_to(&mut scratch), chain.readable().len().min(1 << 20));
            device.complete(chain.ticket(), chain.writable().copy_from(&scratch) as u32);
        }
        assert!(!device.publish() || served > 0);
        let _ = device.enable_kicks();
    }
}

proptest! {
    #![proptest_config(crate::seeded(1000))]

    #[test]
    fn random_writes_cause_no_panic_and_no_endless_loop(
        features: u64,
        size in 1..9u16,
        rounds in prop::collection::vec(prop::collection::vec((any::<u16>(), prop_oneof![
            4 => Just(0),
            3 => 0..8u16,
            3 => (0..8u16).prop_map(|flags| flags | 0x80),
            2 => (0..8u16).prop_map(|flags| flags | 0x8000),
            2 => (0..4u16).prop_map(|entries| 16 * entries),
            1 => Just(0x1000),
            1 => any::<u16>(),
        ]), 8), 30),
    ) {
        serve_corrupted::<PackedRing>(size, features, &rounds);
        serve_corrupted::<SplitRing>(size.next_power_of_two(), features, &rounds);
    }
}
