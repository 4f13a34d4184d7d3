//! Memory that a guest has from a device, such as a mapped file, and may point requests at.
//!
//! Any page of it may vanish, and touching one that has would raise a signal. So only the kernel
//! touches it, which fails the system call instead.
#![allow(unsafe_code)]

use std::ptr;

/// A range of host addresses that a guest's requests may read and write.
///
/// # Safety
///
/// [`start`](Self::start) and [`size`](Self::size) must always give the same range. That range must
/// stay reserved until the value is dropped, and no reference may ever point into it.
///
/// ```compile_fail,E0200
/// struct Anywhere;
///
/// impl ringlet_virtqueue::DeviceMemory for Anywhere {
///     fn start(&self) -> usize { 4096 }
///     fn size(&self) -> u64 { 4096 }
/// }
/// ```
pub unsafe trait DeviceMemory: Send + Sync {
    /// The first address.
    fn start(&self) -> usize;

    /// The number of bytes.
    fn size(&self) -> u64;

    /// Called when a request is found to point here.
    fn prepare(&self) {}
}

/// No x86-64 or ARM process can have memory here.
pub(crate) const NOWHERE: usize = 1 << 63;

fn vector(start: *const u8, iov_len: usize) -> libc::iovec {
    libc::iovec { iov_base: start.cast_mut().cast(), iov_len }
}

/// Fills `target` from any address of this process, and returns whether all of it was there.
pub fn try_read(source: usize, target: &mut [u8]) -> bool {
    let from = vector(ptr::with_exposed_provenance(source), target.len());
    let to = vector(target.as_mut_ptr(), target.len());
    // SAFETY: this writes only to `target`, and the kernel checks the source.
    unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) == target.len() as isize }
}

/// Copies `source` as far as the target is there and writable.
///
/// # Safety
///
/// No reference may point to the bytes at `target`.
pub(crate) unsafe fn try_write(source: &[u8], target: *mut u8) {
    let (from, to) = (vector(source.as_ptr(), source.len()), vector(target, source.len()));
    // SAFETY: the caller vouches for the target, and the kernel checks it.
    unsafe { libc::process_vm_writev(libc::getpid(), &from, 1, &to, 1, 0) };
}
