//! The file system device (virtio 1.2, section 5.11), which passes a host directory through.
//!
//! The guest can't leave the directory, because the server resolves only one checked name at a
//! time, relative to a directory's file descriptor, and follows no symbolic link.

mod agent;
mod appends;
mod attributes;
mod caching;
mod creation;
mod databases;
mod dax;
mod dispatch;
mod files;
mod filter;
mod host_events;
mod ids;
mod layer;
mod listing;
mod locks;
mod migration;
mod moved_directories;
mod names;
mod nodes;
mod options;
mod owners;
mod page_merge;
mod proc_paths;
pub mod protocol;
mod requests;
mod saving;
mod server;
mod size_watcher;
mod stream;
mod unmapped;
mod versions;
mod view;
mod xattrs;

use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

pub use agent::{Agent, AgentRequest};
pub use filter::{Filter, Pattern};
pub use ids::{IdMap, IdRange};
pub use locks::LockFds;
pub use migration::ShareLocks;
use nodes::Root;
pub use options::{
    Access, Cache, DEFAULT_TIMEOUT, DEFAULT_WINDOW, MountTable, Options, Owners, check_window,
    open_mount_table,
};
pub use protocol::{TABLE_REGION, WINDOW_REGION};
use requests::RequestHandler;
use ringlet_sandbox::{self as sandbox, Rule};
use server::Server;
pub use view::View;
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;

use crate::regions::Region;
use crate::roles;
use crate::runtime::{Activation, Device, Handover, Worker};

/// The longest tag, in bytes.
pub const MAX_TAG_LEN: usize = 36;

/// The shared memory regions of a device, given the sizes of its DAX window and its version table.
pub fn regions(window: Option<u64>, table: Option<u64>) -> Vec<Region> {
    let window = window.map(|size| Region { id: WINDOW_REGION, size, writable: true });
    let table = table.map(|size| Region { id: TABLE_REGION, size, writable: false });
    window.into_iter().chain(table).collect()
}

/// The default size of a request queue, which has enough descriptors for a write of 1 MiB.
pub const QUEUE_SIZE: u16 = 1024;

/// The virtqueue sizes: the high-priority queue's, and then those of the request queues.
pub fn queue_sizes(request_queues: u16, size: u16) -> Vec<u16> {
    [vec![256], vec![size; request_queues.into()]].concat()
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
    root: Root,
    options: Options,
    rules: Vec<Rule>,
    locks: Arc<ShareLocks>,
}

impl Fs {
    /// Opens `directory`. The tag has 1 to [`MAX_TAG_LEN`] bytes.
    pub fn new(tag: &str, directory: &Path, mut options: Options) -> io::Result<Self> {
        let config = config(tag, options.queues)?;
        options.check().map_err(io::Error::other)?;
        let root = Root::open(directory, options.fd_directory)?;
        // A sandboxed process may be refused the mount table. Its guest then sees new mounts at the
        // next periodic revalidation.
        if options.cache == Cache::Shared && options.mount_table.is_none() {
            options.mount_table = open_mount_table().ok();
        }
        let whole = |access| Rule::for_open(root.fd.clone(), access);
        let rules = match &options.access {
            Access::ReadWrite => vec![whole(sandbox::Access::Write)],
            Access::ReadOnly => vec![whole(sandbox::Access::Read)],
            Access::Partial(view) => {
                let shown = view.shown(directory).into_iter();
                let shown = shown.map(|path| Rule::new(path, sandbox::Access::Read));
                shown.chain([whole(sandbox::Access::List)]).collect()
            }
        };
        Ok(Self { config, root, options, rules, locks: Arc::default() })
    }

    /// Serves one FUSE mount whose messages come on `socket`, until the peer closes the socket.
    pub fn serve_stream(&self, socket: &UnixStream) -> io::Result<()> {
        Server::new(self.root.clone(), self.options.clone(), None).serve_stream(socket)
    }

    /// The guest's locks, for a migration.
    pub fn locks(&self) -> Arc<ShareLocks> {
        self.locks.clone()
    }

    /// The paths that a sandbox must allow, both to the device's threads and to their process.
    pub fn rules(&self) -> Vec<Rule> {
        self.rules.clone()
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
        queue_sizes(self.options.queues, self.options.queue_size)
    }

    fn config(&self) -> Vec<u8> {
        self.config.clone()
    }

    fn regions(&self) -> Vec<Region> {
        let has_table = self.options.cache == Cache::Shared;
        regions(self.options.window_size(), has_table.then_some(versions::SIZE))
    }

    fn handover(&self) -> Option<&dyn Handover> {
        Some(&*self.locks)
    }

    fn workers(&self, activation: &Activation) -> Vec<Worker> {
        let root = self.root.clone();
        let options = self.options.clone();
        let server = Arc::new(Server::new(root, options, activation.mapper.clone()));
        self.locks.attach(&server, activation.starts_suspended);
        let handler = |is_first| RequestHandler::new(server.clone(), is_first);
        // The first worker also serves queue 0, the high-priority queue.
        let mut workers = vec![Worker::new("virtio-fs", [0, 1], handler(true))];
        for queue in 2..=self.options.queues.into() {
            workers.push(Worker::new("virtio-fs", [queue], handler(false)));
        }
        workers.into_iter().map(|worker| worker.in_role(roles::files(self.rules.clone()))).collect()
    }
}
