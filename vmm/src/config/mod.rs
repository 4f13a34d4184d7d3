//! The one description of a VM, which every way of asking for one turns into.

mod balloon;
mod check;
mod device;
mod disk;
#[cfg(feature = "cli")]
mod json;
mod network;
mod passthrough;
mod pmem;
mod restoring;
mod saved;
mod share;
mod source;
mod timing;
mod vsock;

use std::path::PathBuf;

pub use balloon::{Balloon, Reclaim};
pub use device::Device;
pub use disk::Disk;
pub(crate) use network::Connection;
pub use network::Network;
pub use passthrough::Passthrough;
pub use pmem::Pmem;
pub(crate) use saved::SavedConfig;
pub use share::{Cache, Owners, Share};
pub(crate) use share::{RESERVED_TAG_PREFIX, Target};
pub(crate) use source::Source;
pub use timing::Latency;
pub(crate) use timing::Timing;
pub use vsock::Vsock;

use crate::arch::layout::MIB;

/// The layout of virtqueues that devices offer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ring {
    /// Packed rings. A guest that doesn't know them still gets split ones.
    #[default]
    Packed,
    /// Only split rings.
    Split,
}

/// The pages behind a guest's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum HugePages {
    /// Huge pages wherever the host's kernel gives them.
    #[default]
    Transparent,
    /// Pages of 2 MiB from the host's hugetlb pool, all reserved at the start.
    Reserved,
    /// Only small pages.
    Off,
}

/// The root file system in which commands run. Changes to it go to the guest's memory, and vanish.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Root {
    /// The host's programs and libraries, without home directories or anything private.
    #[default]
    Host,
    /// A directory of the host.
    Directory(PathBuf),
    /// An ext2, ext3, ext4, EROFS or SquashFS image, with no partition table. Where it can be, it
    /// is mapped with DAX, so that the guest caches none of its files.
    Image(PathBuf),
}

/// The host's end of the serial port or of the virtio console.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Console {
    /// Nothing. The virtio console is left out; the serial port still feeds the kernel log.
    #[default]
    Off,
    /// Output is dropped.
    Null,
    /// The process's standard input and output.
    Stdio,
    /// Output replaces the contents of this file.
    File(PathBuf),
}

#[derive(Clone, Debug)]
pub(crate) struct MemoryConfig {
    pub size: u64,
    /// If this is not given, memory is shared when a daemon needs that.
    pub shared: Option<bool>,
    pub huge_pages: HugePages,
}

impl MemoryConfig {
    pub(crate) fn is_in_a_file(&self) -> bool {
        self.shared == Some(true) || self.huge_pages == HugePages::Reserved
    }
}

/// What the kernel starts.
#[derive(Clone, Debug)]
pub(crate) enum Init {
    /// Ringlet's agent, which runs commands in this root.
    Agent(Root),
    /// Whatever the guest brings, from an initramfs or a disk.
    Own { initramfs: Option<Source> },
}

#[derive(Clone, Debug)]
pub(crate) struct VmConfig {
    pub cpus: u32,
    pub timing: Timing,
    pub memory: MemoryConfig,
    pub ring: Ring,
    pub kernel: Option<Source>,
    pub command_line: String,
    pub init: Init,
    pub disks: Vec<Disk>,
    pub pmem: Vec<Pmem>,
    pub balloon: Option<Balloon>,
    pub shares: Vec<Share>,
    pub networks: Vec<Network>,
    pub vsock: Option<Vsock>,
    pub passthrough: Vec<Passthrough>,
    pub entropy_source: PathBuf,
    pub serial: Console,
    pub console: Console,
    pub hotplug: bool,
    pub sandbox: bool,
}

impl VmConfig {
    pub(crate) fn uses_daemons(&self) -> bool {
        self.disks.iter().any(|disk| disk.vhost_user)
            || self.shares.iter().any(|share| share.vhost_user)
            || self.networks.iter().any(|it| matches!(it.connection, Connection::VhostUser(_)))
            || self.vsock.as_ref().is_some_and(|vsock| vsock.daemon.is_some())
    }

    /// Whether any device can't reach buffers that lie in pmem or in a DAX window.
    pub(crate) fn has_device_that_sees_only_ram(&self) -> bool {
        self.uses_daemons()
            || self.networks.iter().any(|it| it.vhost)
            || !self.passthrough.is_empty()
    }
}

impl Default for VmConfig {
    fn default() -> Self {
        Self {
            cpus: 1,
            timing: Timing::default(),
            memory: MemoryConfig { size: 512 * MIB, shared: None, huge_pages: Default::default() },
            ring: Ring::default(),
            kernel: None,
            command_line: String::new(),
            init: Init::Agent(Root::default()),
            disks: Vec::new(),
            pmem: Vec::new(),
            balloon: None,
            shares: Vec::new(),
            networks: Vec::new(),
            vsock: None,
            passthrough: Vec::new(),
            entropy_source: "/dev/urandom".into(),
            serial: Console::Off,
            console: Console::Off,
            hotplug: false,
            sandbox: true,
        }
    }
}
