//! What the command's REST server needs of a description, none of which is the library's interface.
//! Its JSON is Cloud Hypervisor's `VmConfig`.

use std::path::Path;

use ringlet_devices::fs::IdRange;
use ringlet_devices::net::{OFFLOAD_CHECKSUM, OFFLOAD_TCP, OFFLOAD_UDP, QUEUE_SIZE};
use serde_json::{Value, json};

use super::{
    Connection, Console, Disk, HugePages, Init, Network, Passthrough, Pmem, Share, Target,
    VmConfig, Vsock,
};
use crate::{Device, Result, Vm, VmBuilder};

/// JSON has no room for a path that isn't UTF-8.
fn text(path: &Path) -> String {
    path.to_string_lossy().into()
}

/// The path under whichever key applies: that of a file, or that of a daemon's socket.
fn file_or_socket(path: &Path, vhost_user: bool) -> [Option<String>; 2] {
    [!vhost_user, vhost_user].map(|applies| applies.then(|| text(path)))
}

fn disk(disk: &Disk) -> Value {
    let [path, socket] = file_or_socket(&disk.path, disk.vhost_user);
    json!({
        "id": disk.id, "path": path, "vhost_user": disk.vhost_user, "vhost_socket": socket,
        "readonly": disk.image.read_only, "direct": disk.image.direct, "num_queues": disk.queues,
        "serial": Some(&disk.serial).filter(|it| !it.is_empty()),
        "image_type": disk.image.raw.then_some("Raw"),
    })
}

fn pmem(pmem: &Pmem) -> Value {
    json!({
        "id": pmem.id, "file": text(&pmem.path), "size": pmem.size, "readonly": pmem.read_only,
        "discard_writes": pmem.discard_writes, "image_type": pmem.raw.then_some("Raw"),
    })
}

fn network(network: &Network) -> Value {
    let (tap, socket) = match &network.connection {
        Connection::Tap(name) => (Some(name), None),
        Connection::VhostUser(socket) => (None, Some(text(socket))),
        Connection::User | Connection::TapQueues(_) => (None, None),
    };
    let offers = |offload| network.withheld_features() & offload == 0;
    json!({
        "id": network.id, "tap": tap, "vhost_user": socket.is_some(), "vhost_socket": socket,
        "mac": network.mac.map(|mac| mac.map(|byte| format!("{byte:02x}")).join(":")),
        "mtu": network.mtu, "num_queues": 2 * network.pairs, "queue_size": QUEUE_SIZE,
        "offload_csum": offers(OFFLOAD_CHECKSUM), "offload_tso": offers(OFFLOAD_TCP),
        "offload_ufo": offers(OFFLOAD_UDP), "vhost": network.vhost,
    })
}

fn ranges(ranges: &[IdRange]) -> Option<String> {
    let each = ranges.iter().map(|it| format!("{}:{}:{}", it.guest, it.host, it.count));
    (!ranges.is_empty()).then(|| each.collect::<Vec<_>>().join("+"))
}

fn share(share: &Share) -> Value {
    let [path, socket] = file_or_socket(&share.path, share.vhost_user);
    let tag = if let Target::Tag(tag) = &share.target { Some(tag) } else { None };
    json!({
        "id": share.id, "tag": tag, "path": path, "socket": socket, "readonly": share.read_only,
        "num_queues": share.queues, "queue_size": ringlet_devices::fs::queue_sizes(1)[1],
        "cache": share.cache.map(|it| format!("{it:?}").to_lowercase()), "dax": share.window,
        "timeout": share.timeout.map(|it| it.as_secs_f64()), "writeback": share.writeback,
        "owners": share.owners.map(|owners| format!("{owners:?}").to_lowercase()),
        "uidmap": ranges(&share.users), "gidmap": ranges(&share.groups),
    })
}

fn vsock(vsock: &Vsock) -> Value {
    match &vsock.daemon {
        Some(socket) => json!({ "id": vsock.id, "vhost_user": true, "socket": text(socket) }),
        None => json!({
            "id": vsock.id, "cid": vsock.cid, "socket": vsock.options.socket.as_deref().map(text),
            "vhost": vsock.vhost,
        }),
    }
}

fn passthrough(device: &Passthrough) -> Value {
    json!({ "id": device.id, "path": text(&device.path) })
}

fn console(console: &Console) -> Value {
    match console {
        Console::Off => json!({ "mode": "Off" }),
        Console::Null => json!({ "mode": "Null" }),
        Console::Stdio => json!({ "mode": "Tty" }),
        Console::File(path) => json!({ "mode": "File", "file": text(path) }),
    }
}

fn list(items: impl Iterator<Item = Value>) -> Option<Vec<Value>> {
    Some(items.collect::<Vec<_>>()).filter(|it| !it.is_empty())
}

#[doc(hidden)]
impl Device {
    pub fn to_json(&self) -> Value {
        match self {
            Self::Disk(it) => disk(it),
            Self::Pmem(it) => pmem(it),
            Self::Share(it) => share(it),
            Self::Network(it) => network(it),
            Self::Vsock(it) => vsock(it),
            Self::Passthrough(it) => passthrough(it),
        }
    }
}

#[doc(hidden)]
impl VmBuilder {
    pub fn to_json(&self) -> Value {
        self.config.to_json()
    }

    /// Finds what is wrong without opening a file, and gives each device its id.
    pub fn checked(mut self) -> Result<Self> {
        self.config.check().and_then(|()| self.config.name_devices()).map(|_| self)
    }

    pub fn add_device(&mut self, mut device: Device) -> Result<()> {
        self.config.admit(&mut device).map(|_| self.config.insert(device))
    }

    pub fn remove_device(&mut self, id: &str) -> Result<()> {
        self.config.check_removable(id).map(|()| self.config.remove(id))
    }
}

#[doc(hidden)]
impl Vm {
    /// Describes a boot of the VM as it is now.
    pub fn description(&self) -> VmBuilder {
        let config = self.shared.config.lock().clone();
        VmBuilder { config, ..Default::default() }
    }
}

impl VmConfig {
    pub(crate) fn to_json(&self) -> Value {
        let Self { cpus, memory, .. } = self;
        let affinity = self.timing.affinity.iter();
        let affinity = affinity.map(|(vcpu, cpus)| json!({ "vcpu": vcpu, "host_cpus": cpus }));
        let initramfs = match &self.init {
            Init::Own { initramfs } => initramfs.as_deref(),
            Init::Agent(_) => None,
        };
        let balloon = self.balloon.map(|it| {
            json!({
                "size": it.size, "deflate_on_oom": it.options.deflate_on_oom,
                "free_page_reporting": it.options.free_page_reporting,
                "reclaim": format!("{:?}", it.options.reclaim).to_lowercase(),
            })
        });
        json!({
            "cpus": {
                "boot_vcpus": cpus, "max_vcpus": cpus, "affinity": list(affinity),
                "halt_poll_ns": self.timing.halt_polling.map(|it| it.as_nanos() as u64),
            },
            "memory": {
                "size": memory.size, "shared": memory.shared.unwrap_or(self.uses_daemons()),
                "hugepages": memory.huge_pages == HugePages::Reserved,
                "thp": memory.huge_pages == HugePages::Transparent,
            },
            "payload": {
                "kernel": self.kernel.as_deref().map(text), "initramfs": initramfs.map(text),
                "cmdline": self.command_line,
            },
            "disks": list(self.disks.iter().map(disk)),
            "net": list(self.networks.iter().map(network)),
            "fs": list(self.shares.iter().map(share)),
            "pmem": list(self.pmem.iter().map(pmem)),
            "devices": list(self.passthrough.iter().map(passthrough)),
            "balloon": balloon,
            "vsock": self.vsock.as_ref().map(vsock),
            "rng": { "src": text(&self.entropy_source) },
            "serial": console(&self.serial),
            "console": console(&self.console),
        })
    }
}
