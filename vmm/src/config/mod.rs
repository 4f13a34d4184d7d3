//! The one description of a VM, which every way of asking for one turns into.

mod builder;
mod check;

use std::path::PathBuf;

pub use builder::VmBuilder;

use crate::machine::layout::MIB;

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
    /// An ext2, ext3, ext4, EROFS or SquashFS image, with no partition table.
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

/// A raw disk image or a block device.
#[derive(Clone, Debug)]
pub struct Disk {
    pub(crate) path: PathBuf,
    pub(crate) read_only: bool,
}

impl Disk {
    /// A writable disk, which no other VM can use at the same time.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), read_only: false }
    }

    /// Many VMs can share a read-only disk.
    pub fn read_only(self, read_only: bool) -> Self {
        Self { read_only, ..self }
    }
}

/// A host directory for the guest, over virtio-fs.
#[derive(Clone, Debug)]
pub struct Share {
    pub(crate) directory: PathBuf,
    pub(crate) target: Target,
    pub(crate) read_only: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Target {
    MountPoint(PathBuf),
    Tag(String),
}

impl Share {
    /// Mounts `directory` at the guest's absolute path `mount_point`.
    pub fn new(directory: impl Into<PathBuf>, mount_point: impl Into<PathBuf>) -> Self {
        let target = Target::MountPoint(mount_point.into());
        Self { directory: directory.into(), target, read_only: false }
    }

    /// Offers `directory` under a `tag` of 1 to 36 bytes, for the guest to mount by itself.
    pub fn tagged(directory: impl Into<PathBuf>, tag: impl Into<String>) -> Self {
        Self { directory: directory.into(), target: Target::Tag(tag.into()), read_only: false }
    }

    /// The host refuses every change to a read-only share, whatever the guest does.
    pub fn read_only(self, read_only: bool) -> Self {
        Self { read_only, ..self }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct MemoryConfig {
    pub size: u64,
    pub shared: bool,
    pub huge_pages: HugePages,
}

/// What the kernel starts.
#[derive(Clone, Debug)]
pub(crate) enum Init {
    /// Ringlet's agent, which runs commands in this root.
    Agent(Root),
    /// Whatever the guest brings, from an initramfs or a disk.
    Own { initramfs: Option<PathBuf> },
}

#[derive(Clone, Debug)]
pub(crate) struct VmConfig {
    pub cpus: u32,
    pub memory: MemoryConfig,
    pub ring: Ring,
    pub kernel: Option<PathBuf>,
    pub command_line: String,
    pub init: Init,
    pub disks: Vec<Disk>,
    pub shares: Vec<Share>,
    /// The guest's CID and the host's socket.
    pub vsock: Option<(u32, PathBuf)>,
    pub entropy_source: PathBuf,
    pub serial: Console,
    pub console: Console,
}

impl Default for VmConfig {
    fn default() -> Self {
        Self {
            cpus: 1,
            memory: MemoryConfig { size: 512 * MIB, shared: false, huge_pages: Default::default() },
            ring: Ring::default(),
            kernel: None,
            command_line: String::new(),
            init: Init::Agent(Root::default()),
            disks: Vec::new(),
            shares: Vec::new(),
            vsock: None,
            entropy_source: "/dev/urandom".into(),
            serial: Console::Off,
            console: Console::Off,
        }
    }
}
