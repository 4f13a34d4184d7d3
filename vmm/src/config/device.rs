//! The devices that can come and go, their ids and their places.

use std::collections::BTreeSet;

use super::{Disk, Init, Network, Passthrough, Pmem, Share, Target, VmConfig, Vsock};
use crate::error::invalid;
use crate::{Error, Result};

const MAX_ID_LEN: usize = 64;
/// Begins the ids of the devices that stay.
const FIXED: &str = "__";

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
    /// The socket device, of which a VM has at most one.
    Vsock(Vsock),
    /// A PCI device of the host.
    Passthrough(Passthrough),
}

macro_rules! kinds {
    ($($kind:ident)*) => {$(
        impl From<$kind> for Device {
            fn from(device: $kind) -> Self {
                Self::$kind(device)
            }
        }

        impl $kind {
            /// Names the device in counters, and for its [removal](crate::Vm::remove_device). An id
            /// has up to 64 bytes. The default is like `_disk0`, with the first number that is free.
            pub fn id(self, id: impl Into<String>) -> Self {
                Self { id: id.into(), ..self }
            }
        }
    )*};
}
kinds!(Disk Pmem Share Network Vsock Passthrough);

impl Device {
    fn id_mut(&mut self) -> (&'static str, &mut String) {
        match self {
            Self::Disk(it) => ("disk", &mut it.id),
            Self::Pmem(it) => ("pmem", &mut it.id),
            Self::Share(it) => ("fs", &mut it.id),
            Self::Network(it) => ("net", &mut it.id),
            Self::Vsock(it) => ("vsock", &mut it.id),
            Self::Passthrough(it) => ("vfio", &mut it.id),
        }
    }
}

fn free_id(kind: &str, taken: &BTreeSet<String>) -> String {
    (0..)
        .map(|number| format!("_{kind}{number}"))
        .find(|id| !taken.contains(id))
        .expect("ids abound")
}

impl VmConfig {
    /// Each device's kind and id, which is empty until it is given one.
    fn ids_mut(&mut self) -> impl Iterator<Item = (&'static str, &mut String)> {
        (self.disks.iter_mut().map(|it| ("disk", &mut it.id)))
            .chain(self.pmem.iter_mut().map(|it| ("pmem", &mut it.id)))
            .chain(self.shares.iter_mut().map(|it| ("fs", &mut it.id)))
            .chain(self.networks.iter_mut().map(|it| ("net", &mut it.id)))
            .chain(self.vsock.iter_mut().map(|it| ("vsock", &mut it.id)))
            .chain(self.passthrough.iter_mut().map(|it| ("vfio", &mut it.id)))
    }

    /// Checks the ids that are given, and chooses the others. Returns them all.
    pub(crate) fn name_devices(&mut self) -> Result<BTreeSet<String>> {
        let mut taken = BTreeSet::new();
        for (_, id) in self.ids_mut().filter(|(_, id)| !id.is_empty()) {
            let is_vcpu = id.strip_prefix("vcpu").is_some_and(|it| it.parse::<u8>().is_ok());
            if id.len() > MAX_ID_LEN || id.contains(|it: char| it == '/' || it.is_control()) {
                invalid!("an id has up to {MAX_ID_LEN} printable bytes and no `/`, unlike {id:?}");
            } else if id.starts_with(FIXED) || id == "vm" || is_vcpu {
                invalid!("the id {id:?} is Ringlet's own; choose another");
            } else if !taken.insert(id.clone()) {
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
            Device::Disk(it) => self.disks.push(it),
            Device::Pmem(it) => self.pmem.push(it),
            Device::Share(it) => self.shares.push(it),
            Device::Network(it) => self.networks.push(it),
            Device::Vsock(it) => self.vsock = Some(it),
            Device::Passthrough(it) => self.passthrough.push(it),
        }
    }

    /// Checks that the VM can have `device` too, and returns the id that this then has.
    pub(crate) fn admit(&self, device: &mut Device) -> Result<String> {
        if matches!(device, Device::Vsock(_)) && self.vsock.is_some() {
            invalid!("a VM has at most one vsock device; remove the other first");
        }
        let mut trial = self.clone();
        let (taken, (kind, id)) = (trial.name_devices()?, device.id_mut());
        if id.is_empty() {
            *id = free_id(kind, &taken);
        }
        let id = id.clone();
        trial.insert(device.clone());
        if trial.memory.shared == Some(false) && trial.uses_daemons() {
            invalid!("a vhost-user daemon needs shared memory; start the VM with shared=on");
        }
        trial.check().and_then(|()| trial.name_devices()).map(|_| id)
    }

    pub(crate) fn check_hotplug(&self) -> Result<()> {
        if !self.hotplug {
            invalid!("this VM was started without hotplug; turn that on in its description");
        }
        Ok(())
    }

    /// Refuses what Ringlet's init sets up only at the boot.
    pub(crate) fn check_late_arrival(&self, device: &Device) -> Result<()> {
        match (device, &self.init) {
            (Device::Share(Share { target: Target::MountPoint(path), .. }), Init::Agent(_)) => {
                invalid!("only a boot mounts shares; give {path:?} a tag, and mount that")
            }
            (Device::Network(network), Init::Agent(_)) if network.is_set_up_by_agent() => {
                invalid!("only a boot sets networks up; add a plain card, and configure that")
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn check_removable(&mut self, id: &str) -> Result<()> {
        let has_agent = matches!(self.init, Init::Agent(_));
        let kind = self.ids_mut().find(|it| it.1 == id).map(|it| it.0);
        match kind {
            Some("vsock") if has_agent => invalid!("commands travel over vsock, so {id:?} stays"),
            Some(_) => Ok(()),
            None => {
                let known = self.ids_mut().map(|it| it.1.clone()).collect();
                Err(Error::NoDevice { id: id.into(), known })
            }
        }
    }

    pub(crate) fn remove(&mut self, id: &str) {
        self.disks.retain(|it| it.id != id);
        self.pmem.retain(|it| it.id != id);
        self.shares.retain(|it| it.id != id);
        self.networks.retain(|it| it.id != id);
        self.vsock.take_if(|it| it.id == id);
        self.passthrough.retain(|it| it.id != id);
    }
}
