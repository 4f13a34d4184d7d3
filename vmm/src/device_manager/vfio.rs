//! Opens passed-through devices, and maps guest RAM for their DMA.
#![allow(unsafe_code)]

use std::io;
use std::sync::{Arc, Weak};

use kvm_bindings::{kvm_create_device, kvm_device_type_KVM_DEV_TYPE_VFIO};
use ringlet_bus::pci::VfioPci;
use ringlet_vfio::Location;
use ringlet_virtqueue::{Memory, Pinned};
use vfio_ioctls::{VfioContainer, VfioDeviceFd, VfioError};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use super::hypervisor::KvmHypervisor;
use crate::arch::layout::MIB;
use crate::error::IoctlContext;
use crate::kvm::KvmVm;

/// A VFIO container in which all of RAM is mapped at its guest physical addresses.
///
/// A VM's devices share it, so that RAM counts only once against the memlock limit. It is dropped
/// with the last device. Until then RAM is pinned, and the balloon releases no page.
struct Dma {
    container: Arc<VfioContainer>,
    _pinned: Pinned,
}

#[derive(Default)]
pub struct VfioDevices {
    /// The KVM device that is told of each VFIO group. A VM can have only one.
    kvm_device: Option<Arc<VfioDeviceFd>>,
    /// Each device's own reference to the DMA mapping, which also shows whether it is still open.
    devices: Vec<(Location, Weak<Arc<Dma>>)>,
}

impl VfioDevices {
    /// The device is reset now, and again when the result is dropped.
    pub fn open(
        &mut self,
        location: &Location,
        hypervisor: &Arc<KvmHypervisor>,
    ) -> io::Result<VfioPci> {
        let vm = &hypervisor.vm;
        self.devices.retain(|(_, dma)| dma.strong_count() > 0);
        // VFIO would let one device be opened twice.
        if self.devices.iter().any(|(other, _)| other == location) {
            return Err(io::Error::other("the VM has it already"));
        }
        let existing = self.devices.first().and_then(|(_, dma)| dma.upgrade());
        let dma = match &existing {
            Some(dma) => Arc::clone(&**dma),
            None => {
                let container = location.open_container(Some(self.kvm_device(vm)?))?;
                Arc::new(Dma { container, _pinned: vm.memory.pin() })
            }
        };
        let device = location.open(dma.container.clone())?;
        // A container accepts mappings only once it has a device.
        if existing.is_none() {
            // SAFETY: this is guest RAM, which the pin keeps mapped until the container has gone.
            let mapped = unsafe { dma.container.vfio_map_guest_memory(vm.memory.mapping()) };
            mapped.map_err(|error| describe_dma_error(error, &vm.memory))?;
        }
        let reference = Arc::new(dma);
        self.devices.push((location.clone(), Arc::downgrade(&reference)));
        VfioPci::new(location.name(), device, reference, hypervisor.clone())
    }

    fn kvm_device(&mut self, vm: &KvmVm) -> io::Result<Arc<VfioDeviceFd>> {
        if let Some(device) = &self.kvm_device {
            return Ok(device.clone());
        }
        let mut request =
            kvm_create_device { type_: kvm_device_type_KVM_DEV_TYPE_VFIO, fd: 0, flags: 0 };
        let device = vm.fd.create_device(&mut request).ioctl("KVM_CREATE_DEVICE")?;
        Ok(self.kvm_device.insert(Arc::new(VfioDeviceFd::new_from_kvm(device))).clone())
    }
}

fn describe_dma_error(error: VfioError, memory: &Memory) -> io::Error {
    let mib = memory.mapping().iter().map(GuestMemoryRegion::len).sum::<u64>() / MIB;
    io::Error::other(match error {
        VfioError::IommuDmaMap(cause) if cause.errno() == libc::ENOMEM => format!(
            "all {mib} MiB of the guest's memory must be locked, which is over the memlock limit \
             or more than is free; raise the limit with `ulimit -l {}`, or LimitMEMLOCK={mib}M in \
             a systemd unit",
            mib << 10
        ),
        VfioError::IommuDmaMap(cause) if cause.errno() == libc::EINVAL => {
            "its IOMMU can't map all of the guest's memory; `ringlet vfio info` shows what it can"
                .into()
        }
        other => other.to_string(),
    })
}
