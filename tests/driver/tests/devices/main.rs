//! Each device under the test driver, on both layouts. Real guests use them in `tests/guests`.

mod balloon;
mod block;
mod console;
mod egress;
mod fs;
mod images;
mod net;
mod pmem;
mod rng;
mod vsock;

/// A byte pattern in which any shift or repetition is visible.
fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251 + index / 251 % 5) as u8).collect()
}
