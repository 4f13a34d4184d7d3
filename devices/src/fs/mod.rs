//! The file system device (virtio 1.2, section 5.11), which passes a host directory through.
//!
//! The guest stays inside the directory because the server only ever resolves one checked name at
//! a time, relative to a descriptor, and follows no symbolic link.

mod attributes;
mod creation;
mod dax;
mod dispatch;
mod files;
mod ids;
mod listing;
mod locks;
mod names;
mod nodes;
mod options;
pub mod protocol;
mod requests;
mod saving;
mod server;
mod versions;
mod view;
mod xattrs;

use std::io;
use std::path::Path;
use std::sync::Arc;

pub use ids::{IdMap, IdRange};
use nodes::Root;
pub use options::{Access, Cache, DEFAULT_TIMEOUT, DEFAULT_WINDOW, Options, check_window};
use requests::Requests;
use server::Server;
pub use versions::VersionTable;
pub use view::View;
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;

use crate::regions::Region;
use crate::sandbox::{self, Role, Rule};
use crate::{Activation, Device, Worker};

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

/// A host directory that a guest mounts by its tag.
pub struct Fs {
    config: Vec<u8>,
    root: Root,
    options: Options,
    rules: Vec<Rule>,
}

impl Fs {
    /// Opens `directory`. The tag has 1 to [`MAX_TAG_LEN`] bytes.
    pub fn new(tag: &str, directory: &Path, options: Options) -> io::Result<Self> {
        let config = config(tag, options.queues)?;
        options.check().map_err(io::Error::other)?;
        let root = Root::open(directory, options.descriptor_directory)?;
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

    /// What a sandbox must allow the device, and a process that has it.
    pub fn rules(&self) -> Vec<Rule> {
        let table = match &self.options.cache {
            Cache::Shared(table) => Some(Rule::to_remove(table.path())),
            _ => None,
        };
        self.rules.iter().cloned().chain(table).collect()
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
        let has_table = matches!(self.options.cache, Cache::Shared(_));
        regions(self.options.window, has_table.then_some(versions::SIZE))
    }

    fn workers(&self, activation: &Activation) -> Vec<Worker> {
        let (root, options) = (self.root.clone(), self.options.clone());
        let server = Arc::new(Server::new(root, options, activation.mapper.clone()));
        let requests = |is_first| Requests::new(server.clone(), is_first);
        let further = (2..=self.options.queues.into())
            .map(|queue| Worker::new("virtio-fs", [queue], requests(false)));
        let all = [Worker::new("virtio-fs", [0, 1], requests(true))].into_iter().chain(further);
        all.map(|worker| worker.in_role(Role::Files(self.rules.clone()))).collect()
    }
}
