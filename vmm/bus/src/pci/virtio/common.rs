//! The common configuration structure, through which a PCI driver sets a device up.

use std::mem::offset_of;

use ringlet_virtqueue::RingConfig;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::VirtioPci;
use crate::bus::read_registers;
use crate::virtio::QueueConfig;

pub const SIZE: usize = size_of::<Registers>();

/// The MSI-X source for configuration changes. Queue `n` has the source `n + 1`.
pub const CONFIG_SOURCE: usize = 0;

/// `virtio_pci_common_cfg`
#[derive(Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Registers {
    device_feature_select: u32,
    device_feature: u32,
    driver_feature_select: u32,
    driver_feature: u32,
    config_msix_vector: u16,
    num_queues: u16,
    device_status: u8,
    config_generation: u8,
    queue_select: u16,
    queue_size: u16,
    queue_msix_vector: u16,
    queue_enable: u16,
    queue_notify_off: u16,
    queue_desc: u64,
    queue_driver: u64,
    queue_device: u64,
}

const DEVICE_FEATURE_SELECT: usize = offset_of!(Registers, device_feature_select);
const DRIVER_FEATURE_SELECT: usize = offset_of!(Registers, driver_feature_select);
const DRIVER_FEATURE: usize = offset_of!(Registers, driver_feature);
const CONFIG_MSIX_VECTOR: usize = offset_of!(Registers, config_msix_vector);
const DEVICE_STATUS: usize = offset_of!(Registers, device_status);
const QUEUE_SELECT: usize = offset_of!(Registers, queue_select);
const QUEUE_SIZE: usize = offset_of!(Registers, queue_size);

impl VirtioPci {
    fn registers(&self) -> Registers {
        let Self { virtio, msix, .. } = self;
        let selected = virtio.selectors;
        let queue = virtio.selected_queue();
        let QueueConfig { ring, is_enabled } = queue.unwrap_or_default();
        Registers {
            device_feature_select: selected.device_features,
            device_feature: virtio.device_features(),
            driver_feature_select: selected.driver_features,
            driver_feature: virtio.driver_features(),
            config_msix_vector: msix.vector(CONFIG_SOURCE),
            num_queues: virtio.offer.queue_sizes.len() as u16,
            device_status: virtio.status(),
            config_generation: virtio.config_generation(),
            queue_select: selected.queue,
            queue_size: ring.size,
            queue_msix_vector: queue.map_or(0, |_| msix.vector(1 + usize::from(selected.queue))),
            queue_enable: is_enabled.into(),
            queue_notify_off: selected.queue,
            queue_desc: ring.descriptors,
            queue_driver: ring.driver_area,
            queue_device: ring.device_area,
        }
    }

    pub(super) fn read_common(&self, offset: usize, data: &mut [u8]) {
        read_registers(self.registers().as_bytes(), offset, data);
    }

    pub(super) fn write_common(&mut self, offset: usize, data: &[u8]) {
        let mut new = self.registers();
        let Some(bytes) = new.as_mut_bytes().get_mut(offset..offset + data.len()) else { return };
        bytes.copy_from_slice(data);
        let selectors = &mut self.virtio.selectors;
        match offset {
            DEVICE_FEATURE_SELECT => selectors.device_features = new.device_feature_select,
            DRIVER_FEATURE_SELECT => selectors.driver_features = new.driver_feature_select,
            DRIVER_FEATURE => self.virtio.set_driver_features(new.driver_feature),
            CONFIG_MSIX_VECTOR => self.msix.set_vector(CONFIG_SOURCE, new.config_msix_vector),
            DEVICE_STATUS if new.device_status == 0 => self.reset(),
            DEVICE_STATUS => self.virtio.add_status(new.device_status),
            QUEUE_SELECT => selectors.queue = new.queue_select,
            QUEUE_SIZE.. => self.set_queue(&new),
            _ => {}
        }
    }

    fn set_queue(&mut self, new: &Registers) {
        if self.virtio.selected_queue().is_none() {
            return;
        }
        self.msix.set_vector(1 + usize::from(self.virtio.selectors.queue), new.queue_msix_vector);
        let ring = RingConfig {
            size: new.queue_size,
            descriptors: new.queue_desc,
            driver_area: new.queue_driver,
            device_area: new.queue_device,
        };
        self.virtio.set_queue(QueueConfig { ring, is_enabled: new.queue_enable == 1 });
    }

    pub(super) fn reset(&mut self) {
        self.virtio.reset();
        self.msix.reset_sources();
    }
}
