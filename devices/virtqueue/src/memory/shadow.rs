//! Lets loom see the first bytes of guest memory, so that it explores the real ring code.
//!
//! Each even address has a loom atomic, which is faithful because a ring accesses each field with
//! one width. Loads come from there, and so may be stale in every way the memory model allows.

use loom::sync::atomic::AtomicU64;

use crate::Memory;

const SHADOWED_BYTES: usize = 128;

pub(crate) struct Shadow([AtomicU64; SHADOWED_BYTES / 2]);

impl Default for Shadow {
    fn default() -> Self {
        Self(std::array::from_fn(|_| AtomicU64::new(0)))
    }
}

pub(super) fn cell<T>(memory: &Memory, pointer: *mut T) -> &AtomicU64 {
    let start = memory.translate(0, 1).expect("memory under loom starts at 0");
    &memory.shadow().0[(pointer.addr() - start) / 2]
}
