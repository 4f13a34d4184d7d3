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
mod xattrs;

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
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
    /// Not at all.
    Never,
    /// Names and attributes for a second, and contents until a file is opened again.
    #[default]
    Auto,
    /// For good, which suits a directory that doesn't change.
    Always,
}

/// How a directory is served.
#[derive(Clone)]
pub struct Options {
    /// What the guest may do. The host enforces it.
    pub access: Access,
    /// What the guest may cache.
    pub cache: Cache,
    /// Lets the guest gather writes in its cache. Nobody else should change the files then.
    pub writeback: bool,
    /// Passes extended attributes through.
    pub xattr: bool,
    /// The number of request queues, each with a thread.
    pub queues: u16,
    /// Where this process finds its descriptors, for a sandbox that has no `/proc`.
    pub descriptor_directory: &'static str,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            access: Access::default(),
            cache: Cache::default(),
            writeback: false,
            xattr: false,
            queues: 1,
            descriptor_directory: "/proc/self/fd",
        }
    }
}

/// The sizes of the priority queue, and of request queues with room for a whole write of 1 MiB.
pub fn queue_sizes(request_queues: u16) -> Vec<u16> {
    [vec![256], vec![1024; request_queues.into()]].concat()
}

/// The configuration space. The tag has 1 to [`MAX_TAG_LEN`] bytes.
pub fn config(tag: &str, request_queues: u16) -> io::Result<Vec<u8>> {
    if !(1..=MAX_TAG_LEN).contains(&tag.len()) {
        return Err(io::Error::other(format!("a tag has 1 to {MAX_TAG_LEN} bytes")));
    }
    let padding = vec![0; MAX_TAG_LEN - tag.len()];
    Ok([tag.as_bytes(), &padding, &u32::from(request_queues).to_le_bytes()].concat())
}

/// A host directory that a guest mounts by its tag.
pub struct Fs {
    config: Vec<u8>,
    root: nodes::Root,
    options: Options,
}

impl Fs {
    /// Opens `directory`. The tag has 1 to [`MAX_TAG_LEN`] bytes.
    pub fn new(tag: &str, directory: &Path, options: Options) -> io::Result<Self> {
        let config = config(tag, options.queues)?;
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root: OwnedFd = rustix::fs::open(directory, flags, Mode::empty())?;
        Ok(Self { config, root: nodes::Root::new(root)?, options })
    }
}

impl Device for Fs {
    fn id(&self) -> u32 {
        VIRTIO_ID_FS
    }

    fn features(&self) -> u64 {
        0
    }

    fn queue_sizes(&self) -> Vec<u16> {
        queue_sizes(self.options.queues)
    }

    fn config(&self) -> Vec<u8> {
        self.config.clone()
    }

    fn workers(&self, _features: u64) -> Vec<Worker> {
        let server = Arc::new(Mutex::new(Server::new(self.root.clone(), self.options.clone())));
        let requests = || Requests { server: server.clone(), chain: Chain::default() };
        let further = (2..=self.options.queues.into())
            .map(|queue| Worker::new("virtio-fs", [queue], requests()));
        [Worker::new("virtio-fs", [0, 1], requests())].into_iter().chain(further).collect()
    }
}

struct Requests {
    server: Arc<Mutex<Server>>,
    chain: Chain,
}

impl<const N: usize> Handler<N> for Requests {
    fn process<R: Ring>(&mut self, queues: &mut [Queue<R>; N], _: &Poller) -> Result<(), Fault> {
        for queue in queues {
            while queue.pop(&mut self.chain)? {
                let (request, room) = (self.chain.readable(), self.chain.writable());
                queue.complete(&self.chain, server::handle(&self.server, request, room));
            }
        }
        Ok(())
    }
}
