//! Guest memory that a device provides, such as pmem or a DAX window. Buffers may lie in it.
//!
//! A page of it can disappear at any time, for instance when its file is truncated, and a direct
//! access would then raise SIGBUS or SIGSEGV. So it is accessed only through system calls, which
//! fail with EFAULT instead.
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

    /// Called when a popped request has a buffer in this memory, before the buffer is used.
    fn prepare(&self) {}
}

/// An address that no x86-64 or Arm process can map, so system calls on it fail with EFAULT.
pub(crate) const INVALID_HOST_ADDRESS: usize = 1 << 63;

fn iovec(start: *const u8, iov_len: usize) -> libc::iovec {
    libc::iovec { iov_base: start.cast_mut().cast(), iov_len }
}

/// Fills `target` from any address of this process, and returns whether the whole source was
/// readable.
pub fn try_read(source: usize, target: &mut [u8]) -> bool {
    let from = iovec(ptr::with_exposed_provenance(source), target.len());
    let to = iovec(target.as_mut_ptr(), target.len());
    // SAFETY: this writes only to `target`, and the kernel checks the source.
    unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) == target.len() as isize }
}

/// Copies `source` to `target`, up to the first page that is unmapped or read-only, and returns
/// whether that was all of it.
///
/// # Safety
///
/// No reference may point to the bytes at `target`.
pub unsafe fn try_write(source: &[u8], target: *mut u8) -> bool {
    let from = iovec(source.as_ptr(), source.len());
    let to = iovec(target, source.len());
    // SAFETY: the caller guarantees that nothing refers to the target, and the kernel checks that
    // it is mapped.
    unsafe { libc::process_vm_writev(libc::getpid(), &from, 1, &to, 1, 0) == source.len() as isize }
}
