//! A driver that writes anything into a ring, at any time.

use arbitrary::{Arbitrary, Result, Unstructured};
use ringlet_virtqueue::{Chain, Position, Ring, RingConfig, features};
use vm_memory::{Bytes, GuestAddress};

const MEMORY: usize = 4096;

#[derive(Arbitrary)]
enum Step<'a> {
    Write(u16, &'a [u8]),
    /// Writes a descriptor whose address is likely to be in guest memory, into the ring or an
    /// indirect table.
    WriteDescriptor {
        index: u8,
        address: u16,
        len: u8,
        rest: u32,
    },
    Pop,
    Unpop,
    Complete(u8),
    Publish,
    Sleep,
}

pub fn memory<R: Ring>(input: &mut Unstructured) -> Result<()> {
    let memory = ringlet_test_driver::memory(MEMORY);
    let accepted = input.arbitrary::<u64>()? & features::ALL;
    let config = RingConfig {
        size: input.int_in_range(0..=33)?,
        descriptors: 0,
        driver_area: 1024,
        device_area: 2048,
    };
    let position = input
        .arbitrary::<Option<_>>()?
        .map(|(next_available, next_used)| Position { next_available, next_used });
    let Ok(mut ring) = R::new(&memory, &config, accepted, position) else { return Ok(()) };
    let write =
        |bytes: &[u8], at: u64| _ = memory.mapping().write(bytes, GuestAddress(at % MEMORY as u64));
    let mut popped = Vec::<Chain>::new();
    let mut can_unpop = 0;
    for step in input.arbitrary_iter()? {
        match step? {
            Step::Write(at, bytes) => write(bytes, at.into()),
            Step::WriteDescriptor { index, address, len, rest } => {
                let descriptor =
                    u128::from(address) | u128::from(len) << 64 | u128::from(rest) << 96;
                write(&descriptor.to_le_bytes(), 16 * u64::from(index));
            }
            Step::Pop => {
                let mut chain = Chain::default();
                match ring.pop(&mut chain) {
                    Ok(true) => {
                        let readable = chain.readable();
                        let writable = chain.writable();
                        assert_eq!(readable.copy_to(&mut [0; MEMORY]), readable.len().min(MEMORY));
                        assert_eq!(writable.copy_from(&[0; 64]), writable.len().min(64));
                        popped.push(chain);
                        assert!(popped.len() <= config.size.into());
                        can_unpop += 1;
                    }
                    Ok(false) => {}
                    Err(_) => break,
                }
            }
            Step::Unpop if can_unpop > 0 => {
                ring.unpop(popped.pop().unwrap().ticket());
                can_unpop -= 1;
            }
            Step::Complete(which) if !popped.is_empty() => {
                let choices = if accepted & features::IN_ORDER == 0 { popped.len() } else { 1 };
                let chain = popped.remove(usize::from(which) % choices);
                ring.complete(chain.ticket(), chain.writable().len() as u32);
                can_unpop = 0;
            }
            Step::Publish => _ = ring.publish(),
            Step::Sleep => _ = ring.enable_kicks(),
            Step::Unpop | Step::Complete(_) => {}
        }
    }
    let _ = ring.publish();
    assert!(R::new(&memory, &config, accepted, Some(ring.position())).is_ok());
    Ok(())
}
