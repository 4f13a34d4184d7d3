//! The host's side of the agent: what it is told to mount, its initramfs, and the link with it.

mod control;
mod host_root;
mod image;
mod initramfs;
mod share_requests;

use std::fs::File;
use std::path::{Path, PathBuf};

pub use control::Control;
pub use host_root::view as host_view;
pub use image::{FileSystem, identify};
pub use initramfs::initramfs;
use ringlet_agent::protocol::{Interface, Mount, Setup, Transport};
pub use share_requests::ShareRequests;

use crate::{Network, Result, passt};

/// The kernel's errors go to the serial port, where the host keeps the last of them. On some
/// processors, the emulated one among them, the early scan of PCI would try all 256 buses twice.
pub const PARAMETERS: &str = "console=ttyS0 quiet pci=noearly";
/// The agent's own needs. A name that ends in `?` is loaded only by kernels that have it.
pub const DRIVERS: &[&str] =
    &["virtio_pci", "vmw_vsock_virtio_transport", "virtiofs", "overlay", "virtio_rng?"];
pub const BALLOON_DRIVER: &str = "virtio_balloon?";
pub const DISK_DRIVER: &str = "virtio_blk";
pub const PMEM_DRIVERS: [&str; 2] = ["nd_pmem", "virtio_pmem"];
pub const NETWORK_DRIVER: &str = "virtio_net";

pub const TAG_PREFIX: &str = "ringlet.";
pub const ROOT_TAG: &str = "ringlet.root";

/// What a VM's agent will do, and the drivers that it needs for that.
pub struct Plan {
    setup: Setup,
    drivers: Vec<&'static str>,
    networks: usize,
}

fn mount(source: &str, fs_type: &str, read_only: bool) -> Mount {
    Mount { source: source.into(), fs_type: fs_type.into(), options: String::new(), read_only }
}

impl Plan {
    fn new(root: Mount, files: Vec<(String, String)>) -> Self {
        let setup = Setup { files, ..Setup::new(Transport::Vsock, root) };
        Self { setup, drivers: DRIVERS.into(), networks: 0 }
    }

    /// The root is the virtio-fs with [`ROOT_TAG`], which may be the [`host_view`].
    pub fn on_shared_root(is_host: bool) -> Self {
        let files = if is_host { host_root::files() } else { Vec::new() };
        Self::new(mount(ROOT_TAG, "virtiofs", true), files)
    }

    /// The root is on the disk with this index.
    pub fn on_disk(index: usize, file_system: &FileSystem) -> Self {
        let letter = char::from(b'a' + (index % 26) as u8);
        let device = format!("/dev/vd{}{letter}", "a".repeat(index / 26));
        Self::on_image(mount(&device, file_system.name, true), file_system)
    }

    /// The root is on the pmem device with this index.
    pub fn on_pmem(index: usize, file_system: &FileSystem) -> Self {
        let root = mount(&format!("/dev/pmem{index}"), file_system.name, true);
        Self::on_image(Mount { options: "dax=always".into(), ..root }, file_system)
    }

    fn on_image(root: Mount, file_system: &FileSystem) -> Self {
        let mut plan = Self::new(root, Vec::new());
        plan.drivers.extend(["crc32c_generic?", file_system.name]);
        plan
    }

    /// Linux names the cards in the order of these calls.
    pub fn add_network(&mut self, network: &Network) {
        let name = format!("eth{}", self.networks);
        let Network { mut addresses, mut routes, .. } = network.clone();
        self.networks += 1;
        if network.is_user() {
            addresses.push(passt::ADDRESS);
            routes.push(passt::DEFAULT_ROUTE);
            let text = format!("nameserver {}\n", passt::NAME_SERVER);
            self.setup.files.push(("/etc/resolv.conf".into(), text));
        }
        self.setup.interfaces.extend(network.is_set_up_by_agent().then_some(Interface {
            name,
            addresses,
            routes,
        }));
    }

    /// Returns the tag that the share must have.
    pub fn mount_share(&mut self, target: &Path, read_only: bool, dax: bool) -> String {
        let tag = format!("{TAG_PREFIX}{}", self.setup.mounts.len());
        let options = if dax { "dax" } else { "" }.into();
        self.setup
            .mounts
            .push((Mount { options, ..mount(&tag, "virtiofs", read_only) }, target.into()));
        // A share that lies in another is mounted after it.
        self.setup.mounts.sort_by_key(|(_, target)| PathBuf::from(target));
        tag
    }

    /// `drivers` are those of the devices that the agent doesn't need itself.
    pub fn initramfs(&self, kernel: &Path, drivers: &[&'static str]) -> Result<File> {
        initramfs(&self.setup, kernel, &[&self.drivers, drivers].concat())
    }
}
