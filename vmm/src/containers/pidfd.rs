//! A handle to a host process that stays valid when the PID is reused.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

pub struct PidFd(OwnedFd);

impl PidFd {
    pub fn open(pid: i32) -> io::Result<Self> {
        let pid = Pid::from_raw(pid).ok_or(io::ErrorKind::NotFound)?;
        Ok(Self(pidfd_open(pid, PidfdFlags::empty())?))
    }

    /// Does nothing for signal 0 and for real-time signals.
    pub fn signal(&self, number: i32) -> io::Result<()> {
        if let Some(signal) = Signal::from_named_raw(number) {
            pidfd_send_signal(&self.0, signal)?;
        }
        Ok(())
    }

    /// Waits for the process to exit, and returns false if the timeout comes first.
    pub fn wait(&self, timeout: Option<&Timespec>) -> io::Result<bool> {
        let wait = || poll(&mut [PollFd::new(&self.0, PollFlags::IN)], timeout);
        Ok(rustix::io::retry_on_intr(wait)? > 0)
    }

    pub fn has_exited(&self) -> io::Result<bool> {
        self.wait(Some(&Timespec::default()))
    }
}

impl AsFd for PidFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
