//! Spares a process that is about to exit the wait for KVM to destroy its VM.
//!
//! Closing the VM's fd waits for an RCU grace period, which takes longer than the rest of a short
//! run's exit. An io_uring releases its registered files on a kernel thread, so the last reference
//! to the fd is given to one.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use io_uring::IoUring;
use kvm_ioctls::VmFd;
use ringlet_sys::inotify;

static IS_DEFERRED: AtomicBool = AtomicBool::new(false);

/// Makes every VM of this process end sooner, by leaving its destruction to a kernel thread.
///
/// This is for a program that exits when its VM has ended, and can't be undone. Each VM then leaks a
/// few of KVM's own mappings, which only the exit removes.
pub fn defer_teardown() {
    IS_DEFERRED.store(true, Relaxed);
    inotify::defer_closing();
}

/// An io_uring that holds a reference to each of the `files`.
fn hold(files: &[RawFd]) -> Option<IoUring> {
    let ring = IoUring::new(1).ok()?;
    ring.submitter().register_files(files).ok().map(|()| ring)
}

/// A reference to `vm`, if teardown is deferred. Drop it after `vm`.
pub fn last_reference(vm: &VmFd) -> Option<IoUring> {
    IS_DEFERRED.load(Relaxed).then(|| hold(&[vm.as_raw_fd()]))?
}

/// Closes the inotify instances of dropped devices, whose close would also wait for a grace period.
pub fn close_inotify() {
    let instances = inotify::take_unclosed();
    if !instances.is_empty() {
        let ring = hold(&Vec::from_iter(instances.iter().map(AsRawFd::as_raw_fd)));
        drop(instances);
        drop(ring);
    }
}
