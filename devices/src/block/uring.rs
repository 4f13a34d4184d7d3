//! Reads and writes through io_uring, straight between the image and guest memory.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use io_uring::{IoUring, opcode, types};

use super::disk::Disk;
use super::request::{Operation, Request, data, room};

/// The most requests in flight.
const DEPTH: usize = 256;

/// An `iovec`, as integers that may move between threads.
type Vector = [usize; 2];

/// What the kernel may be using, and so must be left alone until it says otherwise.
#[derive(Default)]
struct Slot {
    request: Option<Request>,
    vectors: Vec<Vector>,
    len: usize,
}

pub(super) struct Uring {
    ring: IoUring,
    disk: Arc<Disk>,
    slots: Vec<Slot>,
    free: Vec<usize>,
}

impl Uring {
    pub(super) fn new(disk: Arc<Disk>) -> io::Result<Self> {
        let ring = IoUring::new(DEPTH as u32)?;
        let slots = (0..DEPTH).map(|_| Slot::default()).collect();
        Ok(Self { ring, disk, slots, free: (0..DEPTH).rev().collect() })
    }

    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.free.is_empty()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.free.len() == DEPTH
    }

    /// Queues a read or a write for the next [`submit`](Self::submit), and hands back all else.
    #[inline]
    pub(super) fn push(&mut self, request: Request) -> Option<Request> {
        let (Operation::Read { offset } | Operation::Write { offset }) = request.operation else {
            return Some(request);
        };
        let Some(index) = self.free.pop() else { return Some(request) };
        let Slot { request: held, vectors, len } = &mut self.slots[index];
        let plain = |vector: libc::iovec| [vector.iov_base.expose_provenance(), vector.iov_len];
        let reads = matches!(request.operation, Operation::Read { .. });
        vectors.clear();
        match reads {
            true => vectors.extend(room(&request.chain).vectors().map(plain)),
            false => vectors.extend(data(&request.chain).vectors().map(plain)),
        }
        (*len, *held) = (vectors.iter().map(|[_, len]| len).sum(), Some(request));

        let file = types::Fd(self.disk.image.file.as_raw_fd());
        let (list, count) = (vectors.as_ptr().cast(), vectors.len() as u32);
        let entry = match (reads, &vectors[..]) {
            (true, &[[start, len]]) => {
                opcode::Read::new(file, start as _, len as u32).offset(offset).build()
            }
            (true, _) => opcode::Readv::new(file, list, count).offset(offset).build(),
            (false, _) => opcode::Writev::new(file, list, count).offset(offset).build(),
        };
        // SAFETY: the slot keeps the vectors and the chain's memory until the completion comes,
        // which `drop` waits for, and no reference to guest memory exists.
        let pushed = unsafe { self.ring.submission().push(&entry.user_data(index as u64)) };
        pushed.expect("the ring has an entry for each slot");
        None
    }

    /// Starts what was pushed, and waits for `completions`.
    #[inline]
    pub(super) fn submit(&mut self, completions: usize) -> io::Result<()> {
        if completions == 0 && self.ring.submission().is_empty() {
            return Ok(());
        }
        match self.ring.submit_and_wait(completions) {
            // The entries stay queued, and `has_work` brings another try.
            Err(error) if matches!(error.raw_os_error(), Some(libc::EINTR | libc::EAGAIN)) => {
                Ok(())
            }
            outcome => outcome.map(drop),
        }
    }

    #[inline]
    pub(super) fn has_work(&mut self) -> bool {
        !self.ring.completion().is_empty() || !self.ring.submission().is_empty()
    }

    /// Hands over each request that the kernel is done with, and whether it moved every byte.
    #[inline]
    pub(super) fn collect(&mut self, mut each: impl FnMut(Request, bool)) {
        for entry in self.ring.completion() {
            let index = entry.user_data() as usize;
            let slot = &mut self.slots[index];
            self.free.push(index);
            let request = slot.request.take().expect("an entry completes once");
            each(request, usize::try_from(entry.result()) == Ok(slot.len));
        }
    }
}

impl AsFd for Uring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the ring owns the descriptor, and is borrowed for as long.
        unsafe { BorrowedFd::borrow_raw(self.ring.as_raw_fd()) }
    }
}

impl Drop for Uring {
    fn drop(&mut self) {
        while !self.is_idle() {
            if self.submit(1).is_err() {
                // The kernel may still write to that memory, so it must never be reused.
                return std::mem::forget(std::mem::take(&mut self.slots));
            }
            self.collect(|_, _| {});
        }
    }
}
