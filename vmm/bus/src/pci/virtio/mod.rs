//! The virtio-pci transport (virtio 1.2, section 4.1). Its only interrupts are MSI-X.

mod capabilities;
mod common;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;

use capabilities::*;
use common::CONFIG_SOURCE;
use ringlet_devices::regions::Region;
use ringlet_devices::{Counts, GuestDevice};
use ringlet_state::pci::Function;
use ringlet_state::virtio as saved;
use ringlet_sys::warn_limited;
use ringlet_virtqueue::{Layout, Memory};
use virtio_bindings::virtio_ids::{VIRTIO_ID_BLOCK, VIRTIO_ID_FS, VIRTIO_ID_NET};

use super::PciFunction;
use super::config_space::{Bar, ConfigSpace, Identity};
use super::msix::Msix;
use crate::bus::read_registers;
use crate::hypervisor::Hypervisor;
use crate::virtio::{Interrupts, Virtio};

const ISR_CONFIG_CHANGED: u8 = 1 << 1;

/// A virtio device as a PCI function.
pub struct VirtioPci {
    space: ConfigSpace,
    /// The configuration space before the shared memory regions were added to it.
    base_space: ConfigSpace,
    /// The offsets of two capabilities in the configuration space.
    pci_config_cap: usize,
    device_config_cap: Option<usize>,
    virtio: Virtio,
    msix: Msix,
    hypervisor: Arc<dyn Hypervisor>,
    /// The address that BAR 0 had when the ioeventfds were registered.
    ioeventfd_base: Option<u64>,
}

fn identity(device_id: u32) -> Identity {
    // Linux leaves the BARs of a device in class 0 alone, so the default class is "unassigned".
    let class = match device_id {
        VIRTIO_ID_BLOCK | VIRTIO_ID_FS => 0x01_80_00,
        VIRTIO_ID_NET => 0x02_00_00,
        _ => 0xff_00_00,
    };
    Identity { vendor: 0x1af4, device: 0x1040 + device_id as u16, class, revision: 1 }
}

impl VirtioPci {
    /// Offers the ring layout `ring`, if the device supports it.
    pub fn new(
        device: Arc<dyn GuestDevice>,
        ring: Layout,
        memory: &Memory,
        hypervisor: Arc<dyn Hypervisor>,
    ) -> io::Result<Self> {
        let offer = device.describe(ring);
        let queues = offer.queue_sizes.len();
        let mut space = ConfigSpace::new(&identity(offer.id));
        space.add_bar(REGISTER_BAR, Bar::non_prefetchable(REGISTER_BAR_SIZE.into()));

        let mut add = |kind, offset, len, extra: &[u8]| add(&mut space, kind, offset, len, extra);
        add(CapType::CommonConfig, COMMON_CONFIG, common::SIZE, &[]);
        add(CapType::IsrStatus, ISR_STATUS, 1, &[]);
        let notify_len = queues * NOTIFY_OFF_MULTIPLIER as usize;
        add(CapType::Notify, NOTIFY, notify_len, &NOTIFY_OFF_MULTIPLIER.to_le_bytes());
        let device_config_cap = (!offer.config.is_empty())
            .then(|| add(CapType::DeviceConfig, DEVICE_CONFIG, offer.config.len(), &[]));
        let pci_config_cap = add(CapType::PciConfig, 0, 0, &[0; 4]);

        let vectors = queues as u16 + 1;
        let msix = Msix::add(&mut space, vectors, [MSIX_TABLE, MSIX_PBA], hypervisor.clone())?;
        let interrupts = Interrupts {
            config: msix.event(CONFIG_SOURCE),
            queues: (1..=queues).map(|source| msix.event(source)).collect(),
        };
        Ok(Self {
            space: with_regions(&space, &offer.regions),
            base_space: space,
            pci_config_cap,
            device_config_cap,
            virtio: Virtio::new(device, offer, memory, &*hypervisor, interrupts)?,
            msix,
            hypervisor,
            ioeventfd_base: None,
        })
    }

    /// Makes the guest look for further functions of this PCI device.
    pub fn set_multifunction(&mut self) {
        self.space.set_multifunction();
        self.base_space.set_multifunction();
    }

    /// Makes the BAR of the registers a 32-bit one. Firmware would move a 64-bit one out of the window.
    pub fn keep_registers_below_4_gib(&mut self) {
        for space in [&mut self.space, &mut self.base_space] {
            space.add_bar(REGISTER_BAR, Bar::below_4_gib(REGISTER_BAR_SIZE.into()));
        }
    }

    /// Brings irqfds, ioeventfds and memslots in line with the configuration space.
    fn apply_config(&mut self) {
        self.msix.update_control(&self.space);
        self.move_ioeventfds();
        self.move_regions();
    }

    /// A kick that comes while its queue has no ioeventfd arrives in `write_bar`.
    fn move_ioeventfds(&mut self) {
        let new = self.space.enabled_bar(REGISTER_BAR).map(|bar| bar.start);
        let old = std::mem::replace(&mut self.ioeventfd_base, new);
        if old == new {
            return;
        }
        let hypervisor = &self.hypervisor;
        let offsets = (u64::from(NOTIFY)..).step_by(NOTIFY_OFF_MULTIPLIER as usize);
        for (offset, kick) in offsets.zip(&self.virtio.kicks) {
            let removed =
                old.map_or(Ok(()), |base| hypervisor.unregister_ioeventfd(kick, base + offset));
            let added =
                new.map_or(Ok(()), |base| hypervisor.register_ioeventfd(kick, base + offset));
            if let Err(error) = removed.and(added) {
                warn_limited!("can't route a queue's kicks: {error}");
            }
        }
    }

    fn move_regions(&self) {
        let Some(shared_memory) = &self.virtio.shared_memory else { return };
        for (bar, region) in region_bars(&self.virtio.offer.regions) {
            let address = self.space.enabled_bar(bar).map(|bar| bar.start);
            if let Err(error) = shared_memory.set_address(region.id, address) {
                warn_limited!("can't put a device's memory where the guest wants it: {error}");
            }
        }
    }

    /// If `offset` is in `pci_cfg_data`, the offset and length of the BAR access that it stands for.
    fn pci_config_access(&self, offset: usize) -> Option<(u64, usize)> {
        let cap = self.pci_config_cap;
        let field = |field| u32::from_le_bytes(self.space.get(cap + field));
        let len = field(CAP_LENGTH) as usize;
        let is_valid = self.space.get(cap + CAP_BAR) == [0] && matches!(len, 1 | 2 | 4);
        (is_valid && offset & !3 == cap + CAP_DATA).then(|| (field(CAP_OFFSET).into(), len))
    }

    /// Finds the configuration space and the regions that a saved guest knows, or `None` if it
    /// knows another device.
    ///
    /// The read-only bits tell the device's type, queues and regions. Since the snapshot, the device
    /// may have gained regions or a longer device configuration. The guest carries on without those.
    fn match_saved(
        &self,
        config_space: &[u8],
        virtio: &saved::Virtio,
    ) -> Option<(ConfigSpace, Vec<Region>)> {
        let mut base = self.base_space.clone();
        if let Some(cap) = self.device_config_cap {
            base.set(cap + CAP_LENGTH, &(virtio.device_config.len() as u32).to_le_bytes());
        }
        let offered = self.virtio.offer.regions.as_slice();
        // A device has at most two regions, so these are all the subsets.
        offered.chunks(1).chain([offered, &[]]).find_map(|regions| {
            let mut space = with_regions(&base, regions);
            space.write(0, config_space);
            (space.as_bytes() == config_space).then(|| (space, regions.to_vec()))
        })
    }
}

fn page_and_offset(offset: u64) -> (u32, usize) {
    (offset as u32 & !(PAGE - 1), offset as usize % PAGE as usize)
}

impl PciFunction for VirtioPci {
    fn config_space(&mut self) -> &mut ConfigSpace {
        &mut self.space
    }

    fn read_config(&mut self, offset: usize, data: &mut [u8]) {
        if let Some((bar_offset, len)) = self.pci_config_access(offset) {
            let mut value = [0; 4];
            self.read_bar(REGISTER_BAR, bar_offset, &mut value[..len]);
            self.space.set(self.pci_config_cap + CAP_DATA, &value);
        }
        self.space.read(offset, data);
    }

    fn write_config(&mut self, offset: usize, data: &[u8]) {
        self.space.write(offset, data);
        if let Some((bar_offset, len)) = self.pci_config_access(offset) {
            let value: [u8; 4] = self.space.get(self.pci_config_cap + CAP_DATA);
            self.write_bar(REGISTER_BAR, bar_offset, &value[..len]);
        }
        self.apply_config();
    }

    fn read_bar(&mut self, bar: usize, offset: u64, data: &mut [u8]) {
        if bar != REGISTER_BAR {
            return;
        }
        match page_and_offset(offset) {
            (COMMON_CONFIG, offset) => self.read_common(offset, data),
            (ISR_STATUS, 0) => {
                let status = if self.virtio.take_config_changed() { ISR_CONFIG_CHANGED } else { 0 };
                read_registers(&[status], 0, data);
            }
            (DEVICE_CONFIG, offset) => self.virtio.read_device_config(offset, data),
            (MSIX_TABLE, offset) => self.msix.read_table(offset, data),
            (MSIX_PBA, offset) => self.msix.read_pba(offset, data),
            _ => data.fill(0),
        }
    }

    fn write_bar(&mut self, bar: usize, offset: u64, data: &[u8]) {
        if bar != REGISTER_BAR {
            return;
        }
        match page_and_offset(offset) {
            (COMMON_CONFIG, offset) => self.write_common(offset, data),
            (DEVICE_CONFIG, offset) => self.virtio.write_device_config(offset, data),
            (NOTIFY, offset) => self.virtio.kick(offset / NOTIFY_OFF_MULTIPLIER as usize),
            (MSIX_TABLE, offset) => self.msix.write_table(offset, data),
            _ => {}
        }
    }

    fn unplug(&mut self) {
        self.reset();
        self.space.disable();
        self.apply_config();
    }

    fn queue_counts(&self) -> Vec<(usize, Counts)> {
        self.virtio.queue_counts()
    }

    fn suspend(&mut self) -> io::Result<Option<saved::Virtio>> {
        let state = self.virtio.suspend()?;
        Ok(Some(saved::Virtio { msix: Some(self.msix.save()), ..state }))
    }

    fn resume(&mut self) {
        self.virtio.resume();
    }

    fn follow_dirty_log(&mut self) -> io::Result<()> {
        self.virtio.follow_dirty_log()
    }

    fn restore(&mut self, state: &Function) -> io::Result<()> {
        let virtio = state.virtio.as_ref().ok_or_else(|| self.virtio.mismatch())?;
        (self.space, self.virtio.offer.regions) =
            self.match_saved(&state.config_space, virtio).ok_or_else(|| self.virtio.mismatch())?;
        self.virtio.restore_registers(virtio)?;
        self.msix.restore(virtio.msix.as_ref().ok_or_else(|| self.virtio.mismatch())?)?;
        self.apply_config();
        self.virtio.restart_device(virtio)
    }
}
