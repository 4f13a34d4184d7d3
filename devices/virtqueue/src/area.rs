//! Atomic access to a virtqueue's areas, whose guest addresses are translated only once.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering};

use crate::error::Error;
use crate::features;
use crate::memory::Memory;
#[cfg(loom)]
use crate::memory::shadow;

pub(crate) const DESCRIPTOR_SIZE: usize = 16;
/// Drivers may put more descriptors in an indirect table than a small ring has, so a chain may
/// always have this many.
const MIN_DESCRIPTOR_LIMIT: usize = 1024;

/// The most descriptors that an indirect table may have in a ring of `size`.
#[inline]
fn descriptor_limit(size: u16) -> usize {
    usize::from(size).max(MIN_DESCRIPTOR_LIMIT)
}

/// Orders earlier stores before later loads.
///
/// The driver and the device each publish their progress, and then read whether the other wants a
/// notification. Without this barrier in between, each could miss the other's store, and the
/// notification would be lost.
#[inline]
pub fn full_barrier() {
    #[cfg(loom)]
    loom::sync::atomic::fence(Ordering::SeqCst);
    #[cfg(not(loom))]
    std::sync::atomic::fence(Ordering::SeqCst);
}

/// A range of guest memory that the other end of a virtqueue may change at any time.
///
/// The accessors panic if an offset is out of range or misaligned. A guest can't cause that, since
/// offsets come from the ring's own cursors.
pub struct Area {
    host: usize,
    len: usize,
    memory: Memory,
}

macro_rules! accessors {
    ($load:ident, $store:ident, $integer:ty, $atomic:ty) => {
        /// Loads the integer at `offset`.
        #[inline]
        pub fn $load(&self, offset: usize, order: Ordering) -> $integer {
            let pointer = self.pointer::<$integer>(offset);
            #[cfg(loom)]
            return shadow::cell(&self.memory, pointer).load(order) as $integer;
            #[cfg(not(loom))]
            // SAFETY: `pointer` checked bounds and alignment, and `self.memory` keeps it mapped.
            unsafe { <$atomic>::from_ptr(pointer) }.load(order)
        }

        /// Stores an integer at `offset`.
        #[inline]
        pub fn $store(&self, offset: usize, value: $integer, order: Ordering) {
            let pointer = self.pointer::<$integer>(offset);
            // SAFETY: `pointer` checked bounds and alignment, and `self.memory` keeps it mapped.
            unsafe { <$atomic>::from_ptr(pointer) }.store(value, order);
            #[cfg(loom)]
            shadow::cell(&self.memory, pointer).store(value.into(), order);
        }
    };
}

impl Area {
    /// Checks that `len` bytes at `address` lie in one region and start on a multiple of `align`.
    pub fn new(memory: &Memory, address: u64, len: usize, align: usize) -> Result<Self, Error> {
        let host = memory.translate(address, len as u64)?;
        if !host.is_multiple_of(align) {
            return Err(Error::Misaligned(address));
        }
        Ok(Self { host, len, memory: memory.clone() })
    }

    #[inline]
    pub(crate) fn memory(&self) -> &Memory {
        &self.memory
    }

    #[inline]
    pub(crate) fn as_table(&self) -> Table<'_> {
        Table { host: self.host, entries: self.len / DESCRIPTOR_SIZE, memory: PhantomData }
    }

    #[inline]
    fn pointer<T>(&self, offset: usize) -> *mut T {
        assert!(offset.checked_add(size_of::<T>()).is_some_and(|end| end <= self.len));
        let pointer = std::ptr::with_exposed_provenance_mut::<T>(self.host + offset);
        assert!(pointer.is_aligned());
        pointer
    }

    accessors!(load_u16, store_u16, u16, AtomicU16);
    accessors!(load_u32, store_u32, u32, AtomicU32);
    accessors!(load_u64, store_u64, u64, AtomicU64);
}

/// A table of 16-byte descriptors in guest memory, which need not be aligned.
#[derive(Clone, Copy)]
pub(crate) struct Table<'a> {
    host: usize,
    entries: usize,
    memory: PhantomData<&'a Memory>,
}

impl<'a> Table<'a> {
    /// The indirect table that a descriptor points to, in a ring of `size` with these `features`.
    #[inline]
    pub(crate) fn indirect(
        memory: &'a Memory,
        (address, len): (u64, u32),
        size: u16,
        features: u64,
    ) -> Result<Self, Error> {
        let entries = len as usize / DESCRIPTOR_SIZE;
        if features & features::INDIRECT == 0
            || !(len as usize).is_multiple_of(DESCRIPTOR_SIZE)
            || !(1..=descriptor_limit(size)).contains(&entries)
        {
            return Err(Error::Indirect);
        }
        Ok(Self { host: memory.translate(address, len.into())?, entries, memory: PhantomData })
    }

    #[inline]
    pub(crate) fn entries(self) -> usize {
        self.entries
    }

    /// Reads the descriptor at `index`, as two words.
    #[inline]
    pub(crate) fn get(self, index: usize) -> Option<[u64; 2]> {
        #[derive(Clone, Copy)]
        #[repr(C, packed)]
        struct Unaligned(u64);

        let table = std::ptr::with_exposed_provenance::<Unaligned>(self.host);
        // SAFETY: the entry is in the table, and the whole table in the memory that `self` borrows.
        let read = |word| unsafe { table.add(2 * index + word).read_volatile().0 };
        (index < self.entries).then(|| [read(0), read(1)])
    }
}
