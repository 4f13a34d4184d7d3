//! How a device leaves what it has locked on the host to another process.

use std::io;

/// A device that holds something which only one process can have. It must be suspended or inactive
/// during these calls.
pub trait Handover {
    /// Lets another process take over what the device has locked, after making all writes durable.
    fn release(&self) -> io::Result<()>;

    /// Undoes a release, if there was one. Fails with `ResourceBusy` while another process has the locks.
    fn acquire(&self) -> io::Result<()>;

    /// Like [`release`](Self::release), which must follow once the other process has loaded the device's
    /// state. Until then, the device keeps the locks that both can hold.
    fn begin_release(&self) -> io::Result<()> {
        self.release()
    }

    /// Like [`begin_release`](Self::begin_release), for a daemon, which never learns when the other has
    /// loaded the state. It keeps those locks until the device is reset.
    fn release_to_daemon(&self) -> io::Result<()> {
        self.release()
    }

    /// Passes the locks of this activation on to the next, which loads its state.
    fn keep_for_reload(&self) {}
}
