//! The entropy device (virtio 1.2, section 5.4).

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use ringlet_virtqueue::{Chain, Ring, features};
use rustix::event::PollFlags;
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use crate::runtime::{Activation, Device, Fault, Handler, Poller, Queue, Worker};

/// virtio allows a short reply. The limit keeps one request from occupying the thread for long.
const MAX_REPLY: usize = 64 << 10;

/// Gives the guest bytes from a host file.
pub struct Rng {
    source: Arc<File>,
}

impl Rng {
    /// Reads from `source`, such as `/dev/urandom`.
    pub fn open(source: &Path) -> io::Result<Self> {
        let source = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(source)?;
        if source.metadata()?.is_dir() {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        Ok(Self { source: Arc::new(source) })
    }
}

impl Device for Rng {
    fn id(&self) -> u32 {
        VIRTIO_ID_RNG
    }

    fn features(&self) -> u64 {
        features::IN_ORDER
    }

    fn queue_sizes(&self) -> Vec<u16> {
        vec![64]
    }

    fn workers(&self, _: &Activation) -> Vec<Worker> {
        let handler = RngHandler { source: self.source.clone(), chain: Chain::default() };
        vec![Worker::new("virtio-rng", [0], handler)]
    }
}

struct RngHandler {
    source: Arc<File>,
    chain: Chain,
}

impl Handler<1> for RngHandler {
    fn process<R: Ring>(
        &mut self,
        [queue]: &mut [Queue<R>; 1],
        poller: &Poller,
    ) -> Result<(), Fault> {
        while queue.pop(&mut self.chain)? {
            let buffer = self.chain.writable().limit(MAX_REPLY);
            match buffer.read_from(&self.source) {
                // After an empty reply the driver would ask again, forever.
                Ok(0) if !buffer.is_empty() => {
                    return Err(io::Error::other("the entropy source has run out").into());
                }
                Ok(len) => queue.complete(&self.chain, len),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    queue.unpop(&self.chain);
                    if !poller.is_ready(&self.source, PollFlags::IN)? {
                        break;
                    }
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}
