//! A migration's socket. Every wait on it has a timeout, and can be cancelled.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use ringlet_sys::event::{self, EventFd};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, ioctl_fionbio, retry_on_intr};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use vm_memory::VolatileSlice;

/// How long the other side may be silent.
pub const TIMEOUT: Duration = Duration::from_secs(30);
/// The sender passes one fd with each message, and the receiver takes each at once.
const MAX_WAITING_FDS: usize = 4;

/// Ends a migration from another thread.
pub struct Canceller {
    is_cancelled: AtomicBool,
    event: Arc<EventFd>,
}

impl Canceller {
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { is_cancelled: false.into(), event: event::new()? }))
    }

    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
        event::signal(&self.event).expect("an eventfd of our own takes a write");
    }

    pub fn check(&self) -> io::Result<()> {
        if self.is_cancelled.load(Relaxed) {
            Err(io::Error::other("it was cancelled"))
        } else {
            Ok(())
        }
    }

    /// Waits until `fd` is ready.
    pub fn wait(
        &self,
        fd: impl AsFd,
        flags: PollFlags,
        timeout: Option<Duration>,
    ) -> io::Result<()> {
        let mut events = [PollFd::new(&fd, flags), PollFd::new(&*self.event, PollFlags::IN)];
        let limit = timeout.and_then(|timeout| timeout.try_into().ok());
        if retry_on_intr(|| poll(&mut events, limit.as_ref()))? == 0 {
            let cause =
                format!("the other side has been silent for {:?}", timeout.unwrap_or_default());
            return Err(io::Error::new(io::ErrorKind::TimedOut, cause));
        }
        self.check()
    }
}

pub struct Socket {
    fd: OwnedFd,
    canceller: Arc<Canceller>,
    pub timeout: Duration,
    pub received_fds: VecDeque<OwnedFd>,
}

fn checked(result: isize) -> rustix::io::Result<usize> {
    let errno = || Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO);
    result.try_into().map_err(|_| errno())
}

impl Socket {
    pub fn new(fd: impl Into<OwnedFd>, canceller: Arc<Canceller>) -> io::Result<Self> {
        let fd = fd.into();
        ioctl_fionbio(&fd, true)?;
        Ok(Self { fd, canceller, timeout: TIMEOUT, received_fds: VecDeque::new() })
    }

    fn when_ready<T>(
        &self,
        flags: PollFlags,
        mut call: impl FnMut() -> rustix::io::Result<T>,
    ) -> io::Result<T> {
        loop {
            match call() {
                Err(Errno::AGAIN) => self.canceller.wait(&self.fd, flags, Some(self.timeout))?,
                result => return Ok(result?),
            }
        }
    }

    /// Sends the first part of `bytes`, with `fd` attached.
    pub fn write_with_fd(&mut self, bytes: &[u8], fd: BorrowedFd) -> io::Result<usize> {
        let fds = [fd];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&fds));
        self.when_ready(PollFlags::OUT, || {
            net::sendmsg(&self.fd, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)
        })
    }

    /// Sends the first part of `memory` without copying it in this process.
    pub fn write_memory(&mut self, memory: &VolatileSlice) -> io::Result<usize> {
        let source = memory.ptr_guard();
        // SAFETY: the slice is mapped for its length.
        let send = || unsafe {
            libc::send(
                self.fd.as_raw_fd(),
                source.as_ptr().cast(),
                memory.len(),
                libc::MSG_NOSIGNAL,
            )
        };
        self.when_ready(PollFlags::OUT, || checked(send()))
    }

    /// Fills the first part of `memory` without copying it in this process.
    pub fn read_memory(&mut self, memory: &VolatileSlice) -> io::Result<usize> {
        let target = memory.ptr_guard_mut();
        // SAFETY: the slice is mapped for its length, and no reference points into it.
        let receive =
            || unsafe { libc::recv(self.fd.as_raw_fd(), target.as_ptr().cast(), memory.len(), 0) };
        self.when_ready(PollFlags::IN, || checked(receive()))
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = self.when_ready(PollFlags::IN, || {
            let buffers = &mut [IoSliceMut::new(buffer)];
            net::recvmsg(&self.fd, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(fds) = message {
                self.received_fds.extend(fds);
            }
        }
        self.received_fds.truncate(MAX_WAITING_FDS);
        Ok(received.bytes)
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::OUT, || net::send(&self.fd, bytes, SendFlags::NOSIGNAL))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
