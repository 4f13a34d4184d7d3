//! The file system device (virtio 1.2, section 5.11), which passes a host directory through.
//!
//! The guest stays inside the directory because the server only ever resolves one checked name at
//! a time, relative to a descriptor, and follows no symbolic link.

mod agent;
mod appends;
mod attributes;
mod caching;
mod creation;
mod databases;
mod dax;
mod dispatch;
mod files;
mod ids;
mod layer;
mod listing;
mod locks;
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
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

pub use agent::{Agent, AgentRequest};
pub use ids::{IdMap, IdRange};
use nodes::Root;
pub use options::{Access, Cache, DEFAULT_TIMEOUT, DEFAULT_WINDOW, Options, Owners, check_window};
use requests::Requests;
use ringlet_sandbox::{self as sandbox, Rule};
use server::Server;
pub use view::View;
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;

use crate::regions::Region;
use crate::roles;
use crate::runtime::{Activation, Device, Worker};

/// The longest tag, in bytes.
pub const MAX_TAG_LEN: usize = 36;

/// The id of the DAX window's region.
pub const WINDOW_REGION: u8 = 0;
/// The id of the version table's region.
pub const TABLE_REGION: u8 = 1;

/// The regions of a device whose window and table have these sizes, if it has them.
pub fn regions(window: Option<u64>, table: Option<u64>) -> Vec<Region> {
    let window = window.map(|size| Region { id: WINDOW_REGION, size, writable: true });
    let table = table.map(|size| Region { id: TABLE_REGION, size, writable: false });
    window.into_iter().chain(table).collect()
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

/// A `mountinfo` file, which signals each change to the mounts of its namespace.
pub type MountTable = Arc<OwnedFd>;

/// Opens the mount table of this thread's namespace.
pub fn open_mount_table() -> io::Result<MountTable> {
    Ok(Arc::new(std::fs::File::open("/proc/thread-self/mountinfo")?.into()))
}

/// A host directory that a guest mounts by its tag.
pub struct Fs {
    config: Vec<u8>,
    root: Root,
    options: Options,
    rules: Vec<Rule>,
}

impl Fs {
    /// Opens `directory`. The tag has 1 to [`MAX_TAG_LEN`] bytes.
    pub fn new(tag: &str, directory: &Path, mut options: Options) -> io::Result<Self> {
        let config = config(tag, options.queues)?;
        options.check().map_err(io::Error::other)?;
        let root = Root::open(directory, options.descriptor_directory)?;
        // A sandboxed process may be refused this. Its guest sees new mounts at the next sweep.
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
        Ok(Self { config, root, options, rules })
    }

    /// Serves one FUSE mount whose messages come on `socket`, until that is closed.
    pub fn serve_stream(&self, socket: &UnixStream) -> io::Result<()> {
        Server::new(self.root.clone(), self.options.clone(), None).serve_stream(socket)
    }

    /// What a sandbox must allow the device, and a process that has it.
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
        queue_sizes(self.options.queues)
    }

    fn config(&self) -> Vec<u8> {
        self.config.clone()
    }

    fn regions(&self) -> Vec<Region> {
        let has_table = self.options.cache == Cache::Shared;
        regions(self.options.window_size(), has_table.then_some(versions::SIZE))
    }

    fn workers(&self, activation: &Activation) -> Vec<Worker> {
        let (root, options) = (self.root.clone(), self.options.clone());
        let server = Arc::new(Server::new(root, options, activation.mapper.clone()));
        let requests = |is_first| Requests::new(server.clone(), is_first);
        let further = (2..=self.options.queues.into())
            .map(|queue| Worker::new("virtio-fs", [queue], requests(false)));
        let all = [Worker::new("virtio-fs", [0, 1], requests(true))].into_iter().chain(further);
        all.map(|worker| worker.in_role(roles::files(self.rules.clone()))).collect()
    }
}
