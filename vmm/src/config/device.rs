//! The devices that can be hotplugged, and their ids.

use std::collections::BTreeSet;
use std::path::Path;

use super::{Disk, Network, Passthrough, Pmem, Share, Source, Transport, VmConfig, Vsock};
use crate::arch::Feature;
use crate::error::{Error, Result, invalid};

const MAX_ID_LEN: usize = 64;
/// Starts the ids of the devices that can't be removed, such as `__rng`.
const BUILT_IN_PREFIX: &str = "__";

/// What [`Vm::add_device`](crate::Vm::add_device) takes. Each variant's type converts into this.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Device {
    /// A disk.
    Disk(Disk),
    /// Persistent memory.
    Pmem(Pmem),
    /// A shared directory.
    Share(Share),
    /// A network card.
    Network(Network),
    /// The vsock device, of which a VM has at most one.
    Vsock(Vsock),
    /// A PCI device of the host.
    Passthrough(Passthrough),
}

macro_rules! device_types {
    ($($type:ident)*) => {$(
        impl From<$type> for Device {
            fn from(device: $type) -> Self {
                Self::$type(device)
            }
        }

        impl $type {
            /// Names the device in counters, and for its [removal](crate::Vm::remove_device). An id
            /// has up to 64 bytes. The default is like `_disk0`, with the first number that is free.
            pub fn id(mut self, id: impl Into<String>) -> Self {
                self.id = id.into();
                self
            }
        }
    )*};
}
device_types!(Disk Pmem Share Network Vsock Passthrough);

/// What serves a disk or a share.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Backend<'a> {
    /// The VMM, from this image or directory.
    InProcess(&'a Source),
    /// The daemon at this socket.
    VhostUser(&'a Path),
}

impl<'a> Backend<'a> {
    pub(super) fn either(path: &'a Option<Source>, socket: &'a Option<Source>) -> Result<Self> {
        match (path, socket) {
            (Some(path), None) => Ok(Self::InProcess(path)),
            (None, Some(socket)) => Ok(Self::VhostUser(socket)),
            (Some(_), Some(_)) => invalid!("`path=` and `socket=` exclude each other"),
            (None, None) => invalid!("`path=` or `socket=` is missing"),
        }
    }
}

impl Device {
    /// The device's kind, as default ids spell it, and its id.
    fn id_mut(&mut self) -> (&'static str, &mut String) {
        match self {
            Self::Disk(disk) => ("disk", &mut disk.id),
            Self::Pmem(pmem) => ("pmem", &mut pmem.id),
            Self::Share(share) => ("fs", &mut share.id),
            Self::Network(network) => ("net", &mut network.id),
            Self::Vsock(vsock) => ("vsock", &mut vsock.id),
            Self::Passthrough(device) => ("vfio", &mut device.id),
        }
    }
}

fn free_id(kind: &str, taken: &BTreeSet<String>) -> String {
    (0..)
        .map(|number| format!("_{kind}{number}"))
        .find(|id| !taken.contains(id))
        .expect("only finitely many ids are taken")
}

fn check_id(id: &str) -> Result<()> {
    if id.len() > MAX_ID_LEN || id.contains('/') || id.contains(char::is_control) {
        invalid!("an id has up to {MAX_ID_LEN} printable bytes and no `/`, unlike {id:?}");
    }
    // The counters use `vm` and `vcpuN` for KVM's statistics.
    let is_vcpu = id.strip_prefix("vcpu").is_some_and(|index| index.parse::<u8>().is_ok());
    if id.starts_with(BUILT_IN_PREFIX) || id == "vm" || is_vcpu {
        invalid!("the id {id:?} is Ringlet's own; choose another");
    }
    Ok(())
}

impl VmConfig {
    /// Each device's kind and id. An id is empty until it is assigned.
    fn ids_mut(&mut self) -> impl Iterator<Item = (&'static str, &mut String)> {
        (self.disks.iter_mut().map(|disk| ("disk", &mut disk.id)))
            .chain(self.pmem.iter_mut().map(|pmem| ("pmem", &mut pmem.id)))
            .chain(self.shares.iter_mut().map(|share| ("fs", &mut share.id)))
            .chain(self.networks.iter_mut().map(|network| ("net", &mut network.id)))
            .chain(self.vsock.iter_mut().map(|vsock| ("vsock", &mut vsock.id)))
            .chain(self.passthrough.iter_mut().map(|device| ("vfio", &mut device.id)))
    }

    /// Checks the ids that are given, and assigns the others. Returns all ids.
    pub(crate) fn assign_ids(&mut self) -> Result<BTreeSet<String>> {
        let mut taken = BTreeSet::new();
        for (_, id) in self.ids_mut().filter(|(_, id)| !id.is_empty()) {
            check_id(id)?;
            if !taken.insert(id.clone()) {
                invalid!("two devices have the id {id:?}; choose another");
            }
        }
        for (kind, id) in self.ids_mut().filter(|(_, id)| id.is_empty()) {
            *id = free_id(kind, &taken);
            taken.insert(id.clone());
        }
        Ok(taken)
    }

    pub(crate) fn insert(&mut self, device: Device) {
        match device {
            Device::Disk(disk) => self.disks.push(disk),
            Device::Pmem(pmem) => self.pmem.push(pmem),
            Device::Share(share) => self.shares.push(share),
            Device::Network(network) => self.networks.push(network),
            Device::Vsock(vsock) => self.vsock = Some(vsock),
            Device::Passthrough(device) => self.passthrough.push(device),
        }
    }

    /// Checks that the config stays valid if `device` is added. Assigns the device an id if it has
    /// none, and returns its id.
    pub(crate) fn admit(&self, device: &mut Device) -> Result<String> {
        if matches!(device, Device::Vsock(_)) && self.vsock.is_some() {
            invalid!("a VM has at most one vsock device; remove the other first");
        }
        let mut trial = self.clone();
        let taken = trial.assign_ids()?;
        let (kind, id) = device.id_mut();
        if id.is_empty() {
            *id = free_id(kind, &taken);
        }
        let id = id.clone();
        trial.insert(device.clone());
        if trial.memory.shared == Some(false) && trial.uses_daemons() {
            invalid!("a vhost-user daemon needs shared memory; start the VM with shared=on");
        }
        trial.check()?;
        trial.assign_ids()?;
        Ok(id)
    }

    pub(crate) fn check_hotplug(&self) -> Result<()> {
        if self.transport() == Transport::Mmio {
            invalid!(
                "this VM was started without hotplug, and virtio-mmio has none; start it with hotplug \
                 and the transport pci"
            );
        }
        if !self.hotplug {
            Feature::StandardHotplug.require()?;
            invalid!("this VM was started without hotplug; turn that on in its config");
        }
        Ok(())
    }

    /// Refuses to hotplug a device that needs Ringlet's agent, which sets devices up only at boot.
    pub(crate) fn check_pluggable(&self, device: &Device) -> Result<()> {
        match device {
            _ if !self.has_agent() => Ok(()),
            Device::Share(Share { mount_point: Some(path), .. }) => {
                invalid!("only a boot mounts shares; give {:?} a tag, and mount that", &**path)
            }
            Device::Network(network) if network.is_set_up_by_agent() => {
                invalid!("only a boot sets networks up; add a plain card, and configure that")
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn check_removable(&mut self, id: &str) -> Result<()> {
        let kind = self.ids_mut().find(|(_, other)| *other == id).map(|(kind, _)| kind);
        match kind {
            Some("vsock") if self.has_agent() => {
                invalid!("commands travel over vsock, so {id:?} stays")
            }
            Some("disk") if self.permanent_disks().any(|disk| disk.id == id) => {
                invalid!("{id:?} was added as a permanent disk, so it stays")
            }
            Some(_) => Ok(()),
            None => Err(self.no_device(id)),
        }
    }

    pub(crate) fn no_device(&mut self, id: &str) -> Error {
        let known = self.ids_mut().map(|(_, id)| id.clone()).collect();
        Error::NoDevice { id: id.into(), known }
    }

    pub(crate) fn remove(&mut self, id: &str) {
        self.disks.retain(|disk| disk.id != id);
        self.pmem.retain(|pmem| pmem.id != id);
        self.shares.retain(|share| share.id != id);
        self.networks.retain(|network| network.id != id);
        self.vsock.take_if(|vsock| vsock.id == id);
        self.passthrough.retain(|device| device.id != id);
    }
}
