//! The instructions that the agent finds in its initramfs.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use ringlet_agent::protocol::{DeviceNode, Interface, Mount, MountSource, PORT, Setup, Transport};
use ringlet_devices::net::firewall::GATEWAY;
use ringlet_kernel::{Modules, module_index};

use super::initramfs::{Archives, initramfs};
use super::root_image::FileSystem;
use super::{DRIVERS, ROOT_TAG, host_root};
use crate::config::{GuestConfig, Network, RESERVED_TAG_PREFIX, Share, Tmpfs};
use crate::error::Result;
use crate::passt;

/// What a VM's agent will mount and configure, and the kernel modules that it needs for that.
pub struct AgentSetup {
    setup: Setup,
    drivers: Vec<&'static str>,
    networks: usize,
}

fn mount(source: &str, fs_type: &str, read_only: bool) -> Mount {
    Mount { source: source.into(), fs_type: fs_type.into(), options: String::new(), read_only }
}

fn disk_name(index: usize) -> String {
    let letter = char::from(b'a' + (index % 26) as u8);
    format!("/dev/vd{}{letter}", "a".repeat(index / 26))
}

impl AgentSetup {
    fn new(root: Mount, files: Vec<(String, String)>) -> Self {
        let setup = Setup { files, ..Setup::new(Transport::Vsock, root) };
        Self { setup, drivers: DRIVERS.into(), networks: 0 }
    }

    /// The root is the virtio-fs with [`ROOT_TAG`], which may be the [host's own files](host_root::view).
    pub fn on_shared_root(is_host: bool) -> Self {
        let files = if is_host { host_root::files() } else { Vec::new() };
        Self::new(mount(ROOT_TAG, "virtiofs", true), files)
    }

    /// The root is on the disk with this index.
    pub fn on_disk(index: usize, file_system: &FileSystem) -> Self {
        Self::on_image(mount(&disk_name(index), file_system.name, true), file_system)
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

    /// Writes to the root go to the disk with this index. A disk that `is_kept` has a journal.
    pub fn add_scratch_disk(&mut self, index: usize, is_kept: bool) {
        // A new disk has nothing worth reading ahead, and its inode tables are zeroes already.
        let common = "noinit_itable,no_prefetch_block_bitmaps";
        let own =
            if is_kept { "discard" } else { "nobarrier,noauto_da_alloc,inode_readahead_blks=0" };
        let options = format!("{common},{own}");
        self.setup.scratch = Some(Mount { options, ..mount(&disk_name(index), "ext4", false) });
        self.setup.is_scratch_kept = is_kept;
        self.drivers.extend(["crc32c_generic?", "ext4"]);
    }

    /// Linux names the interfaces in the order of these calls.
    pub fn add_network(&mut self, network: &Network) {
        let name = format!("eth{}", self.networks);
        let Network { addresses, routes, .. } = network.clone();
        let mut interface = Interface { name, addresses, routes };
        self.networks += 1;
        if network.is_user() {
            passt::configure(&mut interface, network.mtu);
            self.setup.resolv_conf = Some(passt::guest_resolv_conf());
        }
        if !network.host_ports.is_empty() {
            self.setup.hosts = format!("{} {}\n", GATEWAY.v4, passt::HOST_NAME);
            let forward = |&port| (port, GATEWAY.v4.into());
            self.setup.forwarded_ports = network.host_ports.iter().map(forward).collect();
        }
        if network.is_set_up_by_agent() {
            self.setup.interfaces.push(interface);
        }
    }

    pub fn configure(&mut self, guest: &GuestConfig) {
        self.setup.hostname = guest.hostname().into();
        for Tmpfs { mount_point, options } in &guest.tmpfs {
            let tmpfs = Mount { options: options.clone(), ..mount("tmpfs", "tmpfs", false) };
            self.add_mount(MountSource::FileSystem(tmpfs), mount_point);
        }
    }

    /// Mounts a share, or only its `file`. Returns the tag that the share must have.
    pub fn mount_share(&mut self, share: &Share, file: Option<&OsStr>, target: &Path) -> String {
        let tag = format!("{RESERVED_TAG_PREFIX}{}", self.setup.mounts.len());
        let options = if share.window.is_some() { "dax" } else { "" }.into();
        let virtiofs = Mount { options, ..mount(&tag, "virtiofs", share.is_served_read_only()) };
        let source = match file {
            Some(name) => MountSource::File(virtiofs, name.into()),
            None if share.is_overlay => MountSource::Overlay(virtiofs, share.id.clone()),
            None => MountSource::FileSystem(virtiofs),
        };
        self.add_mount(source, target);
        tag
    }

    /// Returns the host's vsock port to which the socket's connections go.
    pub fn mount_socket(&mut self, target: &Path) -> u32 {
        let port = PORT - 1 - self.setup.mounts.len() as u32;
        self.add_mount(MountSource::Socket(port), target);
        port
    }

    fn add_mount(&mut self, source: MountSource, target: &Path) {
        self.setup.mounts.push((source, target.into()));
        // A mount that lies in another comes after it.
        self.setup.mounts.sort_by_key(|(_, target)| PathBuf::from(target));
    }

    /// `drivers` are the kernel modules of the devices, beyond what the agent needs itself.
    pub fn initramfs(
        &mut self,
        modules: Option<&Modules>,
        drivers: &[&'static str],
    ) -> Result<Archives> {
        let convert = |module_index::DeviceNode { path, is_block, major, minor }| DeviceNode {
            path,
            is_block,
            major,
            minor,
        };
        self.setup.modules_on_demand =
            modules.map(|modules| modules.device_nodes().into_iter().map(convert).collect());
        initramfs(&self.setup, modules, &[&self.drivers, drivers].concat())
    }
}
