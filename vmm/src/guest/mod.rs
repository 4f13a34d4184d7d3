//! The host's side of the agent: its initramfs, its root file system, and the commands that it runs.

mod connection;
mod control;
pub mod ext4;
mod host_root;
mod initramfs;
mod module_server;
mod process;
mod root_image;
mod setup;
mod share_requests;

pub use connection::AgentConnection;
pub use control::Control;
pub use host_root::view as host_view;
pub use initramfs::initramfs;
pub use module_server::ModuleServer;
pub use process::{Capabilities, Child, Command, Container, Observer, Process, Remote, Stdio};
pub use root_image::identify;
pub use setup::AgentSetup;
pub use share_requests::ShareRequests;

/// The kernel modules that the agent itself needs. A name that ends in `?` is optional.
pub const DRIVERS: &[&str] =
    &["virtio_pci", "vmw_vsock_virtio_transport", "virtiofs", "overlay", "virtio_rng?", "vmgenid?"];
pub const BALLOON_DRIVER: &str = "virtio_balloon?";
pub const CONSOLE_DRIVER: &str = "virtio_console?";
pub const DISK_DRIVER: &str = "virtio_blk";
pub const PMEM_DRIVERS: [&str; 2] = ["nd_pmem", "virtio_pmem"];
/// A kernel without pmem can still take other devices by hotplug.
pub const HOTPLUG_DRIVERS: [&str; 4] = [DISK_DRIVER, NETWORK_DRIVER, "nd_pmem?", "virtio_pmem?"];
pub const MEM_DRIVER: &str = "virtio_mem?";
pub const MMIO_DRIVER: &str = "virtio_mmio";
pub const NETWORK_DRIVER: &str = "virtio_net";

/// The virtio-fs tag of a root that is a host directory.
pub const ROOT_TAG: &str = "ringlet.root";
