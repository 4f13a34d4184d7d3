//! The file system device (virtio 1.2, section 5.11), which passes a host directory through.
//!
//! The guest stays inside the directory because the server only ever resolves one checked name at
//! a time, relative to a descriptor, and follows no symbolic link.

mod attributes;
mod files;
mod listing;
mod names;
mod nodes;
pub mod protocol;
mod server;
mod view;

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use ringlet_virtqueue::{Chain, Ring};
use rustix::fs::{Mode, OFlags};
use server::Server;
pub use view::View;
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;

use crate::{Device, Fault, Handler, Poller, Queue, Worker};

/// The longest tag, in bytes.
pub const MAX_TAG_LEN: usize = 36;

/// What a guest may do in the directory.
#[derive(Clone, Default)]
pub enum Access {
    /// Anything that the host process may.
    #[default]
    ReadWrite,
    /// Read everything.
    ReadOnly,
    /// Read a part.
    Partial(Arc<View>),
}

/// How long a guest trusts what it has seen.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Cache {
    /// Names and attributes for a second, and contents until a file is opened again.
    #[default]
    Auto,
    /// For good, which suits a directory that doesn't change.
    Always,
}

/// How a directory is served.
#[derive(Clone, Default)]
pub struct Options {
    /// What the guest may do. The host enforces it.
    pub access: Access,
    /// What the guest may cache.
    pub cache: Cache,
}

/// A host directory that a guest mounts by its tag.
pub struct Fs {
    tag: [u8; MAX_TAG_LEN],
    root: nodes::Root,
    options: Options,
}

impl Fs {
    /// Opens `directory`. The tag has 1 to [`MAX_TAG_LEN`] bytes.
    pub fn new(tag: &str, directory: &Path, options: Options) -> io::Result<Self> {
        let mut padded = [0; MAX_TAG_LEN];
        (padded.get_mut(..tag.len()).filter(|room| !room.is_empty()))
            .ok_or_else(|| io::Error::other(format!("a tag has 1 to {MAX_TAG_LEN} bytes")))?
            .copy_from_slice(tag.as_bytes());
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root: OwnedFd = rustix::fs::open(directory, flags, Mode::empty())?;
        Ok(Self { tag: padded, root: nodes::Root::new(root)?, options })
    }
}

impl Device for Fs {
    fn id(&self) -> u32 {
        VIRTIO_ID_FS
    }

    fn features(&self) -> u64 {
        0
    }

    fn queue_sizes(&self) -> &[u16] {
        // The priority queue, and a request queue with room for a whole write of 1 MiB.
        &[256, 1024]
    }

    fn config(&self) -> Vec<u8> {
        let request_queues = 1u32;
        [&self.tag[..], &request_queues.to_le_bytes()].concat()
    }

    fn workers(&self, _features: u64) -> Vec<Worker> {
        let server = Server::new(self.root.clone(), self.options.clone());
        vec![Worker::new("virtio-fs", [0, 1], Requests { server, chain: Chain::default() })]
    }
}

struct Requests {
    server: Server,
    chain: Chain,
}

impl Handler<2> for Requests {
    fn process<R: Ring>(&mut self, queues: &mut [Queue<R>; 2], _: &Poller) -> Result<(), Fault> {
        for queue in queues {
            while queue.pop(&mut self.chain)? {
                let written = self.server.handle(self.chain.readable(), self.chain.writable());
                queue.complete(&self.chain, written);
            }
        }
        Ok(())
    }
}
