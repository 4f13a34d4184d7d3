//! A link that drops every frame and receives none, for benchmarks.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{hint, io, mem};

use ringlet_virtqueue::Readable;

use super::{Header, Link, MAX_FRAME, ReceiveSpace};

/// What sinks have dropped.
#[derive(Debug, Default)]
pub struct Counters {
    /// The number of frames.
    pub frames: AtomicU64,
    /// Their bytes, without the virtio header.
    pub bytes: AtomicU64,
}

/// Copies each frame out of guest memory, as a real link must, and drops it.
pub struct Sink {
    buffer: Vec<u8>,
    frames: u64,
    bytes: u64,
    counters: Arc<Counters>,
}

impl Sink {
    /// A sink that adds to `counters`.
    pub fn new(counters: Arc<Counters>) -> Self {
        Self { buffer: vec![0; MAX_FRAME], frames: 0, bytes: 0, counters }
    }
}

impl Link for Sink {
    fn can_receive(&self) -> bool {
        false
    }

    fn send(&mut self, frame: Readable) -> io::Result<()> {
        self.bytes += frame.skip(Header::SIZE).copy_to(&mut self.buffer) as u64;
        self.frames += 1;
        hint::black_box(&self.buffer);
        Ok(())
    }

    fn receive(&mut self, _: ReceiveSpace) -> io::Result<(Header, usize)> {
        Err(io::ErrorKind::WouldBlock.into())
    }

    fn flush(&mut self) {
        self.counters.frames.fetch_add(mem::take(&mut self.frames), Relaxed);
        self.counters.bytes.fetch_add(mem::take(&mut self.bytes), Relaxed);
    }
}
