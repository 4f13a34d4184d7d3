//! The split ring's walker beside that of the `virtio-queue` crate, on random descriptor tables.

use proptest::prelude::*;
use ringlet_test_driver::{memory, ring};
use ringlet_virtqueue::*;
use virtio_queue::desc::split::Descriptor;
use virtio_queue::{Queue, QueueState, QueueT};
use vm_memory::{Bytes, GuestAddress};

const MEMORY_SIZE: u64 = 1 << 16;
const SIZE: u16 = 8;
/// Where indirect tables point, at a multiple of 16 bytes further on.
const TABLES: u64 = 0x4000;
const BUFFERS: u64 = 0x8000;
const NEXT: u16 = 1;
const WRITE: u16 = 2;
const INDIRECT: u16 = 4;

/// A request's id, its readable bytes, and the bytes that its writable buffers now hold.
type Request = (u16, Vec<u8>, Vec<u8>);

fn descriptor() -> impl Strategy<Value = Descriptor> {
    let flags = prop::sample::select(vec![0, NEXT, NEXT, WRITE, WRITE, WRITE | NEXT]);
    // Some of these lie outside memory, or link to no entry.
    let address = prop_oneof![20 => BUFFERS..BUFFERS + 200, 1 => MEMORY_SIZE - 8..MEMORY_SIZE + 8];
    let buffer = (address, 1..16u32, flags, 0..=SIZE);
    let table =
        (0..4u64, prop_oneof![9 => (0..9u32).prop_map(|n| 16 * n), 1 => 0..128u32], 0..2u16);
    prop_oneof![
        4 => buffer.prop_map(|(address, len, flags, next)| Descriptor::new(address, len, flags, next)),
        1 => table.prop_map(|(at, len, write)| {
            Descriptor::new(TABLES + 16 * at, len, INDIRECT | (write * WRITE), 0)
        }),
    ]
}

fn walk(memory: &Memory, config: &RingConfig) -> Option<Request> {
    let mut chain = Chain::default();
    let mut ring = SplitRing::new(memory, config, features::INDIRECT, None).unwrap();
    assert!(ring.pop(&mut chain).ok()?);
    let mut readable = vec![0; chain.readable().len()];
    chain.readable().copy_to(&mut readable);
    let numbers: Vec<_> = (0..chain.writable().len()).map(|index| index as u8).collect();
    chain.writable().copy_from(&numbers);
    Some((chain.ticket().id(), readable, buffers(memory)))
}

/// The crate stops silently at a bad descriptor, and leaves their order to its caller.
fn walk_with_reference(memory: &Memory, config: &RingConfig) -> Option<Request> {
    let state = QueueState {
        max_size: SIZE,
        size: SIZE,
        ready: true,
        desc_table: config.descriptors,
        avail_ring: config.driver_area,
        used_ring: config.device_area,
        ..QueueState::default()
    };
    let chain = Queue::try_from(state).unwrap().pop_descriptor_chain(memory.mapping()).unwrap();
    let id = chain.head_index();
    let descriptors: Vec<_> = chain.collect();
    if descriptors.last()?.has_next() || !descriptors.is_sorted_by_key(Descriptor::is_write_only) {
        return None;
    }
    let addresses = |writable| {
        let chosen = descriptors.iter().filter(move |each| each.is_write_only() == writable);
        chosen.flat_map(|each| (each.addr().0..).take(each.len() as usize).map(GuestAddress))
    };
    let readable = addresses(false).map(|address| memory.mapping().read_obj::<u8>(address).ok());
    let readable = readable.collect::<Option<_>>()?;
    for (index, address) in addresses(true).enumerate() {
        memory.mapping().write_obj(index as u8, address).ok()?;
    }
    Some((id, readable, buffers(memory)))
}

fn buffers(memory: &Memory) -> Vec<u8> {
    let mut bytes = vec![0; 256];
    memory.mapping().read_slice(&mut bytes, GuestAddress(BUFFERS)).unwrap();
    bytes
}

proptest! {
    #![proptest_config(crate::seeded(5000))]

    #[test]
    fn both_walkers_accept_the_same_chains_and_find_the_same_bytes(
        direct in prop::collection::vec(descriptor(), usize::from(SIZE)),
        indirect in prop::collection::vec(descriptor(), 12),
        head in 0..=SIZE,
    ) {
        let (config, _) = ring::place(0x1000, SIZE, 16);
        let prepare = || {
            let memory = memory(MEMORY_SIZE as usize);
            let ram = memory.mapping();
            for (start, table) in [(config.descriptors, &direct), (TABLES, &indirect)] {
                for (address, descriptor) in (start..).step_by(16).zip(table) {
                    ram.write_obj(*descriptor, GuestAddress(address)).unwrap();
                }
            }
            ram.write_obj([0, 1, head], GuestAddress(config.driver_area)).unwrap();
            ram.write_slice(&Vec::from_iter((0..=255).rev()), GuestAddress(BUFFERS)).unwrap();
            memory
        };
        prop_assert_eq!(walk(&prepare(), &config), walk_with_reference(&prepare(), &config));
    }
}
