//! Mirrors the first bytes of guest memory in loom's atomics, so that loom checks the real ring
//! code.
//!
//! There is one atomic for each even address. That is faithful, because a ring always accesses a
//! field with the same width. Loads read the mirror, so they can be stale in every way that the
//! memory model allows.

use loom::sync::atomic::AtomicU64;

use super::Memory;

const SHADOWED_BYTES: usize = 128;

pub(crate) struct Shadow([AtomicU64; SHADOWED_BYTES / 2]);

impl Default for Shadow {
    fn default() -> Self {
        Self(std::array::from_fn(|_| AtomicU64::new(0)))
    }
}

pub(crate) fn cell<T>(memory: &Memory, pointer: *mut T) -> &AtomicU64 {
    let start = memory.translate(0, 1).expect("memory under loom starts at 0");
    &memory.shadow().0[(pointer.addr() - start) / 2]
}
