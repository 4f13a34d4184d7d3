//! A VM's config: plain data, and its validation.
//!
//! Each option is one field of one serde type here. The field's `rename` is its key in the flag, in
//! the API's JSON and in snapshots, and its doc comment is its text in `--help` and in
//! `docs/openapi.json`. A key that starts with `_` exists only in snapshots: the library or a flag of
//! its own sets that field.
//!
//! Snapshots store these types, so never change a key, and give each new field a default that means
//! what Ringlet did before the field existed.

mod balloon;
mod check;
mod console;
mod cpus;
mod device;
mod disk;
mod formats;
mod guest;
mod memory;
mod network;
mod passthrough;
mod payload;
mod platform;
mod pmem;
mod rate_limit;
mod restore;
mod rng;
mod scratch;
mod share;
mod source;
#[cfg(test)]
mod tests;
mod topology;
mod vsock;

pub use balloon::{Balloon, Reclaim};
pub use console::Console;
pub(crate) use cpus::CpuConfig;
pub use cpus::{CoreScheduling, Latency};
pub(crate) use device::Backend;
pub use device::Device;
pub use disk::Disk;
pub(crate) use disk::{ImageFormat, LockGranularity};
#[cfg(feature = "api")]
pub(crate) use formats::NOT_A_SCALAR;
pub(crate) use guest::{GuestConfig, Tmpfs};
pub use memory::HugePages;
pub(crate) use memory::MemoryConfig;
pub(crate) use network::Connection;
pub use network::{AllowRule, Network};
pub use passthrough::Passthrough;
pub(crate) use payload::PayloadConfig;
pub use payload::Root;
pub use platform::Platform;
pub use pmem::Pmem;
pub(crate) use rate_limit::RateLimitGroup;
pub use rate_limit::{RateLimit, TokenBucket};
pub(crate) use rng::RngConfig;
pub(crate) use scratch::ScratchDisk;
use serde::{Deserialize, Serialize};
pub use share::{Cache, Owners, Share};
pub(crate) use share::{RESERVED_TAG_PREFIX, Target};
pub(crate) use source::Source;
pub use vsock::Vsock;
#[cfg(any(feature = "cli", test))]
pub(crate) use vsock::VsockForward;

/// The virtqueue layout that devices offer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Ring {
    /// Packed virtqueues. A guest that doesn't support them still gets split ones.
    #[default]
    #[serde(rename = "packed")]
    Packed,
    /// Only split virtqueues.
    #[serde(rename = "split")]
    Split,
}

/// How the guest reaches its virtio devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Transport {
    /// virtio-pci.
    #[default]
    #[serde(rename = "pci")]
    Pci,
    /// virtio-mmio, in a machine with no PCI bus, and so with no hotplug or passthrough. The guest
    /// boots sooner, but each interrupt costs it two more exits.
    #[serde(rename = "mmio")]
    Mmio,
}

/// A VM's config.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(extend("required" = ["payload"])))]
#[serde(rename = "VmConfig", default = "VmConfig::with_own_init")]
pub(crate) struct VmConfig {
    #[serde(rename = "payload")]
    pub payload: PayloadConfig,
    #[serde(rename = "cpus")]
    pub cpus: CpuConfig,
    #[serde(rename = "memory")]
    pub memory: MemoryConfig,
    #[serde(rename = "disks")]
    pub disks: Vec<Disk>,
    #[serde(rename = "pmem")]
    pub pmem: Vec<Pmem>,
    #[serde(rename = "fs")]
    pub shares: Vec<Share>,
    #[serde(rename = "net")]
    pub networks: Vec<Network>,
    #[serde(rename = "vsock")]
    pub vsock: Option<Vsock>,
    #[serde(rename = "devices")]
    pub passthrough: Vec<Passthrough>,
    #[serde(rename = "balloon")]
    pub balloon: Option<Balloon>,
    #[serde(rename = "rng")]
    pub rng: RngConfig,
    /// The serial port, ttyS0 or on Arm ttyAMA0.
    #[serde(rename = "serial")]
    pub serial: Console,
    /// The virtio console, hvc0.
    #[serde(rename = "console")]
    pub console: Console,
    #[serde(rename = "rate_limit_groups")]
    pub rate_limit_groups: Vec<RateLimitGroup>,
    #[serde(rename = "platform")]
    pub platform: Option<Platform>,
    /// Give the guest a watchdog timer, which resets it unless it is fed.
    #[serde(rename = "watchdog")]
    pub watchdog: bool,
    /// Whether the virtio console tells the guest its size.
    #[serde(rename = "_console_size")]
    #[cfg_attr(test, schemars(skip))]
    pub has_console_size: bool,
    /// The pseudo-terminals of the serial port and of the virtio console, once they exist.
    #[serde(skip)]
    pub pty_paths: [Option<std::path::PathBuf>; 2],
    /// If set, Ringlet's agent is the guest's init, and runs commands in this root.
    #[serde(rename = "_root")]
    #[cfg_attr(test, schemars(skip))]
    pub root: Option<Root>,
    /// Takes the writes to that root. Without it, they stay in guest RAM.
    #[serde(rename = "_scratch")]
    #[cfg_attr(test, schemars(skip))]
    pub scratch: Option<ScratchDisk>,
    #[serde(rename = "_guest")]
    #[cfg_attr(test, schemars(skip))]
    pub guest: GuestConfig,
    #[serde(rename = "_ring")]
    #[cfg_attr(test, schemars(skip))]
    pub ring: Ring,
    /// With `None`, Ringlet chooses when it prepares the VM.
    #[serde(rename = "_transport")]
    #[cfg_attr(test, schemars(skip))]
    pub transport: Option<Transport>,
    #[serde(rename = "_hotplug")]
    #[cfg_attr(test, schemars(skip))]
    pub hotplug: bool,
    /// Never saved: a snapshot must not be able to turn the sandbox off.
    #[serde(skip)]
    pub sandbox: bool,
}

/// The library's defaults: a VM that runs commands in [`Root::Host`].
impl Default for VmConfig {
    fn default() -> Self {
        Self {
            root: Some(Root::Host),
            scratch: Some(ScratchDisk::default()),
            serial: Console::Off,
            console: Console::Off,
            transport: None,
            ..Self::with_own_init()
        }
    }
}

impl VmConfig {
    /// The defaults of `ringlet vm` and of the API, which are Cloud Hypervisor's.
    pub(crate) fn with_own_init() -> Self {
        Self {
            payload: PayloadConfig::default(),
            cpus: CpuConfig::default(),
            memory: MemoryConfig::default(),
            disks: Vec::new(),
            pmem: Vec::new(),
            shares: Vec::new(),
            networks: Vec::new(),
            vsock: None,
            passthrough: Vec::new(),
            balloon: None,
            rng: RngConfig::default(),
            serial: Console::Null,
            console: Console::Stdio,
            rate_limit_groups: Vec::new(),
            platform: None,
            watchdog: false,
            has_console_size: false,
            pty_paths: [None, None],
            root: None,
            scratch: None,
            guest: GuestConfig::default(),
            ring: Ring::default(),
            transport: Some(Transport::Pci),
            hotplug: false,
            sandbox: true,
        }
    }

    /// Whether the guest's init is Ringlet's agent.
    pub(crate) fn has_agent(&self) -> bool {
        self.root.is_some()
    }

    /// The scratch disk, which only a guest with an agent has.
    pub(crate) fn scratch_disk(&self) -> Option<&ScratchDisk> {
        self.scratch.as_ref().filter(|_| self.has_agent())
    }

    /// The transport, which is PCI until one is chosen.
    pub(crate) fn transport(&self) -> Transport {
        self.transport.unwrap_or_default()
    }

    /// Whether virtio-mmio's faster start outweighs its dearer interrupts. It does for a VM that only
    /// has the devices which its agent needs.
    pub(crate) fn suits_mmio(&self) -> bool {
        self.has_agent() && !self.hotplug && self.listed_device_count() == 0 && self.vsock.is_none()
    }

    /// Whether any device has a vhost-user backend.
    pub(crate) fn uses_daemons(&self) -> bool {
        self.disks.iter().any(|disk| disk.vhost_user)
            || self.shares.iter().any(|share| share.socket.is_some())
            || self.networks.iter().any(|network| network.vhost_user)
            || self.vsock.as_ref().is_some_and(|vsock| vsock.vhost_user)
    }

    /// Whether guest RAM is shared, on request or because a daemon needs it.
    pub(crate) fn has_shared_memory(&self) -> bool {
        self.memory.shared.unwrap_or(self.uses_daemons())
    }

    /// Whether any device can't reach buffers that lie in pmem or in a DAX window.
    pub(crate) fn has_device_that_sees_only_ram(&self) -> bool {
        self.uses_daemons()
            || self.networks.iter().any(|network| network.vhost)
            || !self.passthrough.is_empty()
    }
}
