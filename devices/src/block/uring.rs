//! Reads and writes through io_uring, straight between the image and guest memory.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use io_uring::{IoUring, opcode, types};

use super::disk::Disk;
use super::format::Extent;
use super::request::{Operation, Request, read_buffers, write_data};

/// The most requests in flight.
const DEPTH: usize = 256;

/// An `iovec`, as integers that may move between threads.
type Iovec = [usize; 2];

/// A request in flight. The kernel may use its iovecs and buffers until its CQE arrives.
#[derive(Default)]
struct InFlight {
    request: Option<Request>,
    vectors: Vec<Iovec>,
    len: usize,
}

pub(super) struct Uring {
    ring: IoUring,
    disk: Arc<Disk>,
    in_flight: Vec<InFlight>,
    free: Vec<usize>,
}

impl Uring {
    pub(super) fn new(disk: Arc<Disk>) -> io::Result<Self> {
        let ring = IoUring::new(DEPTH as u32)?;
        let in_flight = (0..DEPTH).map(|_| InFlight::default()).collect();
        Ok(Self { ring, disk, in_flight, free: (0..DEPTH).rev().collect() })
    }

    /// How many more requests may be in flight.
    #[inline]
    pub(super) fn room(&self) -> usize {
        self.free.len()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.free.len() == DEPTH
    }

    /// Queues a read or a write for the next [`submit`](Self::submit). Returns the request if it has
    /// no extent, or if the ring is full.
    #[inline]
    pub(super) fn push(&mut self, request: Request) -> Option<Request> {
        let Some(Extent { offset, .. }) = request.extent else { return Some(request) };
        let Some(index) = self.free.pop() else { return Some(request) };
        let InFlight { request: held, vectors, len } = &mut self.in_flight[index];
        let to_integers =
            |vector: libc::iovec| [vector.iov_base.expose_provenance(), vector.iov_len];
        let reads = matches!(request.operation, Operation::Read { .. });
        vectors.clear();
        if reads {
            vectors.extend(read_buffers(&request.chain).vectors().map(to_integers));
        } else {
            vectors.extend(write_data(&request.chain).vectors().map(to_integers));
        }
        *len = vectors.iter().map(|[_, len]| len).sum();
        *held = Some(request);

        let file = types::Fd(self.disk.image.file.as_raw_fd());
        let list = vectors.as_ptr().cast();
        let count = vectors.len() as u32;
        let entry = match (reads, &vectors[..]) {
            (true, &[[start, len]]) => {
                opcode::Read::new(file, start as _, len as u32).offset(offset).build()
            }
            (true, _) => opcode::Readv::new(file, list, count).offset(offset).build(),
            (false, _) => opcode::Writev::new(file, list, count).offset(offset).build(),
        };
        // SAFETY: `in_flight` keeps the iovecs and the chain's memory alive until the CQE arrives,
        // which `drop` waits for. No reference to guest memory exists.
        let pushed = unsafe { self.ring.submission().push(&entry.user_data(index as u64)) };
        pushed.expect("the ring has an SQE for each request");
        None
    }

    /// Submits the queued requests, and waits until at least `completions` have finished.
    #[inline]
    pub(super) fn submit(&mut self, completions: usize) -> io::Result<()> {
        if completions == 0 && self.ring.submission().is_empty() {
            return Ok(());
        }
        match self.ring.submit_and_wait(completions) {
            // The SQEs stay queued, so `has_work` is true and the next round tries again.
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

    /// Calls `each` with every finished request, and with whether all of its bytes were
    /// transferred.
    #[inline]
    pub(super) fn collect(&mut self, mut each: impl FnMut(Request, bool)) {
        for entry in self.ring.completion() {
            let index = entry.user_data() as usize;
            let in_flight = &mut self.in_flight[index];
            self.free.push(index);
            let request = in_flight.request.take().expect("an entry completes once");
            each(request, usize::try_from(entry.result()) == Ok(in_flight.len));
        }
    }
}

impl AsFd for Uring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the ring owns the fd, and stays borrowed for as long as the result exists.
        unsafe { BorrowedFd::borrow_raw(self.ring.as_raw_fd()) }
    }
}

impl Drop for Uring {
    fn drop(&mut self) {
        while !self.is_idle() {
            if self.submit(1).is_err() {
                // The kernel may still write to that memory, so it must never be reused.
                return std::mem::forget(std::mem::take(&mut self.in_flight));
            }
            self.collect(|_, _| {});
        }
    }
}
