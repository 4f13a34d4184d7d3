//! One guest, described once, and started under any VMM.

use std::time::{Duration, Instant};
use std::{fs, thread};

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::report::median;
use crate::vmm::{Guest, Vmm, firecracker_config};

/// The name of the tap, which must exist.
pub const TAP: &str = "tap0";
/// The disk's image, in the working directory.
pub const DISK: &str = "disk";
/// Time for the host to tear down the previous VM, or for a guest to become idle.
pub const SETTLE_TIME: Duration = Duration::from_secs(2);
const VSOCK: &str = "vsock";
const PARAMETERS: &str = "loglevel=2 pci=noearly";

/// Any other way that a VMM has to serve a device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub enum Engine {
    /// What the VMM does when it isn't told.
    #[default]
    Default,
    /// A disk under Firecracker, which otherwise makes blocking calls.
    IoUring,
    /// A disk under Cloud Hypervisor, which otherwise uses io_uring.
    Blocking,
    /// A network card under Ringlet, served by the kernel's vhost-net on split rings.
    VhostNet,
}

/// What a disk's image is.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum Image {
    /// The disk itself.
    Raw,
    /// qcow2, with all clusters allocated.
    Qcow2,
    /// An empty qcow2 image over a raw backing file.
    Overlay,
}

/// A guest with one vCPU, under a VMM that has its default sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[allow(missing_docs, reason = "the other fields are whether the guest has that device")]
pub struct Machine {
    pub vmm: Vmm,
    pub memory_mib: u32,
    /// Otherwise the transport is virtio-mmio. Cloud Hypervisor always has PCI, and entropy too.
    pub pci: bool,
    pub entropy: bool,
    pub disk: Option<Engine>,
    pub image: Image,
    pub network: Option<Engine>,
    pub vsock: bool,
    /// Whether the VMM listens at `api`, and is ready to save a sparse snapshot.
    pub api: bool,
}

impl Machine {
    /// A guest with 256 MiB and the fewest devices.
    pub const fn bare(vmm: Vmm) -> Self {
        Self {
            vmm,
            memory_mib: 256,
            pci: false,
            entropy: false,
            disk: None,
            image: Image::Raw,
            network: None,
            vsock: false,
            api: false,
        }
    }

    /// Writes any config file, and returns the arguments for [`Guest::start`].
    fn prepare(&self) -> (String, String) {
        let parameters = format!("{} {PARAMETERS}", self.vmm.console());
        for socket in [VSOCK, "api"] {
            let _ = fs::remove_file(socket);
        }
        match self.vmm {
            Vmm::Ringlet => {
                let transport = if self.pci { "pci" } else { "mmio" };
                let rng = if self.entropy { "" } else { "--rng off" };
                (format!("vm --transport {transport} {rng} {}", self.flags()), parameters)
            }
            Vmm::CloudHypervisor => (self.flags(), parameters),
            Vmm::Firecracker => {
                self.write_firecracker_config(&parameters);
                let pci = if self.pci { "--enable-pci" } else { "" };
                let api = if self.api { "--api-sock api" } else { "--no-api" };
                (format!("{api} --level Error {pci} --config-file"), "config".into())
            }
        }
    }

    /// Starts the guest, and waits until its init prints "ready".
    pub fn boot(&self) -> Guest {
        let (flags, last) = self.prepare();
        let mut guest = Guest::start(&flags, &[&last]);
        guest.expect("ready");
        guest
    }

    /// The median of three times from the VMM's start to "ready", in milliseconds.
    pub fn time_to_init(&self) -> f64 {
        let sample = |_| {
            let (flags, last) = self.prepare();
            thread::sleep(SETTLE_TIME);
            let start = Instant::now();
            let mut guest = Guest::start(&flags, &[&last]);
            guest.expect("ready");
            start.elapsed().as_secs_f64() * 1e3
        };
        median((0..3).map(sample)).unwrap()
    }

    /// Cloud Hypervisor's flags, which are Ringlet's too.
    fn flags(&self) -> String {
        let mut flags = format!(
            "--kernel kernel --initramfs initramfs --serial tty --console off --memory size={}M",
            self.memory_mib
        );
        if let Some(engine) = self.disk {
            let format = match self.image {
                Image::Raw => "raw",
                Image::Qcow2 => "qcow2",
                Image::Overlay => "qcow2,backing_files=on",
            };
            flags += &format!(" --disk path={DISK},image_type={format}");
            if engine == Engine::Blocking {
                flags += ",_disable_io_uring=on,_disable_aio=on";
            }
        }
        if let Some(engine) = self.network {
            flags += &format!(" --net tap={TAP}");
            if engine == Engine::VhostNet {
                flags += ",vhost=on --ring split";
            }
        }
        if self.vsock {
            flags += &format!(" --vsock cid=3,socket={VSOCK}");
        }
        if self.api {
            flags += " --api-socket api";
        }
        flags + " --cmdline"
    }

    fn write_firecracker_config(&self, parameters: &str) {
        let mut config = firecracker_config(parameters, self.memory_mib);
        config["machine-config"]["track_dirty_pages"] = self.api.into();
        if self.entropy {
            config["entropy"] = json!({});
        }
        if let Some(engine) = self.disk {
            let engine = if engine == Engine::IoUring { "Async" } else { "Sync" };
            config["drives"] = json!([{"drive_id": "disk", "path_on_host": DISK, "is_root_device": false, "io_engine": engine}]);
        }
        if self.network.is_some() {
            config["network-interfaces"] = json!([{"iface_id": "eth0", "host_dev_name": TAP}]);
        }
        if self.vsock {
            config["vsock"] = json!({"guest_cid": 3, "uds_path": VSOCK});
        }
        fs::write("config", config.to_string()).unwrap();
    }
}
