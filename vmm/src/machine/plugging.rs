//! Puts devices in a machine's slots, and takes them out.

use std::sync::Arc;

use ringlet_devices::GuestDevice;
use ringlet_sys::event;
use ringlet_vfio::Location;
use ringlet_virtqueue::Layout;

use super::essential::Essential;
use super::{Machine, PmemRange, Reporter};
use crate::error::Doing;
use crate::passt::Passt;
use crate::pci::VirtioPci;
use crate::{Error, Result};

/// What does a device's work.
pub enum Backend {
    Virtio(Arc<dyn GuestDevice>),
    /// Each machine opens it anew, which resets it.
    Host(Location),
}

/// A device, and what lasts as long as it does.
pub struct Attached {
    pub id: String,
    pub backend: Backend,
    pub pmem: Option<PmemRange>,
    pub passt: Option<Passt>,
}

impl Machine {
    /// Leaves the slot empty after an error. The machine must be paused if the device is pmem.
    /// Only a device that the guest starts with has a `reporter`, since the VM can't do without it.
    pub(super) fn attach(
        &mut self,
        slot: u8,
        it: &Attached,
        ring: Layout,
        reporter: Option<Reporter>,
    ) -> Result<()> {
        let device = match &it.backend {
            Backend::Virtio(device) => device.clone(),
            Backend::Host(location) => {
                let function = self.host_devices.open(&self.vm, location, self.wiring.clone());
                let function = function.map_err(Error::passing_through(location.name()))?;
                self.platform.pci.insert(slot, function);
                return Ok(());
            }
        };
        let device = self.keeper.as_ref().map_or(device.clone(), |keeper| keeper.keep(device));
        let device = reporter
            .into_iter()
            .fold(device, |device, reporter| Arc::new(Essential { device, reporter }));
        let function = VirtioPci::new(device, ring, &self.vm.memory, self.wiring.clone());
        let function = function.doing("create a virtio device")?;
        if let Some(pmem) = &it.pmem {
            super::check_reach(self.reach, pmem.end(), "pmem")?;
            let registered = pmem.register(&self.vm).doing("give KVM the pmem")?;
            self.platform.pmem.write().insert(slot, registered);
        }
        self.platform.pci.insert(slot, function);
        Ok(())
    }

    /// The guest chooses the addresses of a device that it is told of.
    pub fn plug(&mut self, slot: u8, device: &Attached, ring: Layout) -> Result<()> {
        self.attach(slot, device, ring, None)?;
        self.platform.pci.hotplug.announce(slot);
        self.tell_news();
        Ok(())
    }

    /// Asks the guest to eject a device.
    pub fn recall(&self, slot: u8) {
        self.platform.pci.hotplug.recall(slot);
        self.tell_news();
    }

    pub fn has_news(&self) -> bool {
        self.platform.pci.hotplug.news() != [0; 2]
    }

    pub fn tell_news(&self) {
        event::signal(&self.hotplug_interrupt).expect("an eventfd of our own takes a write");
    }

    pub fn take_ejected(&self) -> impl Iterator<Item = u8> + use<> {
        self.platform.pci.hotplug.take_ejected()
    }

    pub fn unplug(&mut self, slot: u8) {
        self.platform.pci.remove(slot);
        let pmem = self.platform.pmem.write().remove(&slot);
        pmem.into_iter().for_each(|it| it.unregister(&self.vm));
    }
}
