//! Writes several frames to a tap with one system call.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use io_uring::register::Restriction;
use io_uring::{IoUring, opcode, types};
use ringlet_virtqueue::Readable;

use super::link::SEND_BATCH;

/// An io_uring that can do nothing but `writev`, so that it adds nothing to what its thread may do.
pub(super) struct BatchWriter {
    ring: IoUring,
    /// The frames' `iovec`s, as integers that may move between threads.
    vectors: Vec<[usize; 2]>,
}

impl BatchWriter {
    pub(super) fn new() -> io::Result<Self> {
        // The tap is not registered. A ring releases its files late, which would keep the tap busy.
        let ring = IoUring::builder().setup_r_disabled().build(SEND_BATCH as u32)?;
        ring.submitter().register_restrictions(&mut [Restriction::sqe_op(opcode::Writev::CODE)])?;
        ring.submitter().register_enable_rings()?;
        Ok(Self { ring, vectors: Vec::new() })
    }

    /// Writes each frame in turn, and calls `dropped` with the index of each that the tap refuses. A
    /// write to `tap` must never have to wait. After an error, the writer must not be used again.
    pub(super) fn write<'a>(
        &mut self,
        tap: BorrowedFd,
        frames: impl ExactSizeIterator<Item = Readable<'a>>,
        dropped: &mut dyn FnMut(usize, io::Error),
    ) -> io::Result<()> {
        let count = frames.len();
        let mut ends = [0; SEND_BATCH];
        self.vectors.clear();
        for (end, frame) in ends.iter_mut().zip(frames) {
            let vectors = frame.vectors();
            self.vectors.extend(
                vectors.map(|vector| [vector.iov_base.expose_provenance(), vector.iov_len]),
            );
            *end = self.vectors.len();
        }
        let mut start = 0;
        let mut queue = self.ring.submission();
        for (index, &end) in (0..).zip(&ends[..count]) {
            let vectors = &self.vectors[start..end];
            let write = opcode::Writev::new(
                types::Fd(tap.as_raw_fd()),
                vectors.as_ptr().cast(),
                vectors.len() as u32,
            );
            // SAFETY: the iovecs and the frames stay borrowed until every write has completed. If
            // the submission fails, the entries are never submitted. The kernel only reads the frames.
            unsafe { queue.push(&write.offset(u64::MAX).build().user_data(index)) }
                .map_err(io::Error::other)?;
            start = end;
        }
        drop(queue);
        while self.ring.completion().len() < count {
            match self.ring.submit_and_wait(count) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
        }
        for completion in self.ring.completion().filter(|completion| completion.result() < 0) {
            dropped(
                completion.user_data() as usize,
                io::Error::from_raw_os_error(-completion.result()),
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixDatagram;

    use ringlet_virtqueue::HeapChain;

    use super::*;

    #[test]
    fn a_refused_frame_is_reported_and_the_others_keep_their_order() {
        let (sender, receiver) = UnixDatagram::pair().unwrap();
        let too_long = vec![0; 64 << 20];
        let contents: [&[u8]; 3] = [b"first", &too_long, b"last"];
        let mut heap = contents.map(|_| HeapChain::new(0));
        let frames = Vec::from_iter(
            heap.iter_mut().zip(contents).map(|(chain, bytes)| chain.fill(bytes).readable()),
        );
        let mut dropped = Vec::new();
        let mut writer = BatchWriter::new().unwrap();
        writer
            .write(sender.as_fd(), frames.into_iter(), &mut |index, error| {
                dropped.push((index, error.raw_os_error()))
            })
            .unwrap();
        assert_eq!(dropped, [(1, Some(libc::EMSGSIZE))]);
        let mut buffer = [0; 16];
        for expected in [contents[0], contents[2]] {
            let len = receiver.recv(&mut buffer).unwrap();
            assert_eq!(&buffer[..len], expected);
        }
    }

    #[test]
    fn the_ring_can_do_nothing_else() {
        let BatchWriter { mut ring, .. } = BatchWriter::new().unwrap();
        // SAFETY: the entry refers to no memory.
        unsafe {
            ring.submission().push(&opcode::Socket::new(libc::AF_INET, libc::SOCK_DGRAM, 0).build())
        }
        .unwrap();
        ring.submit_and_wait(1).unwrap();
        assert!(ring.completion().next().unwrap().result() < 0);
    }
}
