//! Lets devices of the host into a machine's memory, and the machine into theirs.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, Weak};

use kvm_bindings::{kvm_create_device, kvm_device_type_KVM_DEV_TYPE_VFIO};
use ringlet_vfio::Location;
use ringlet_virtqueue::{Memory, Pinned};
use rustix::mm::{MapFlags, ProtFlags, mmap};
use vfio_ioctls::{VfioContainer, VfioDeviceFd, VfioError};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion, MmapRegion};

use super::ioctl::Named;
use super::layout::MIB;
use super::memory::VmWithMemory;
use super::movable::Movable;
use crate::pci::{Passthrough, Placeable, Wiring};

/// All of RAM, mapped for DMA at the guest's own addresses. Devices share it, so that the memory
/// counts once against the limit, and it goes with the last of them.
struct Dma {
    container: Arc<VfioContainer>,
    _pinned: Pinned,
}

#[derive(Default)]
pub struct HostDevices {
    /// Through this KVM learns of them. A VM gets only one.
    kvm: Option<Arc<VfioDeviceFd>>,
    /// Those that are open, or were.
    open: Vec<(Location, Weak<Arc<Dma>>)>,
}

impl HostDevices {
    /// The device is reset now, and again when the result is dropped.
    pub fn open(
        &mut self,
        vm: &VmWithMemory,
        location: &Location,
        wiring: Arc<dyn Wiring>,
    ) -> io::Result<Passthrough> {
        self.open.retain(|(_, share)| share.strong_count() > 0);
        // VFIO would let one device be opened twice.
        if self.open.iter().any(|(other, _)| other == location) {
            return Err(io::Error::other("the VM has it already"));
        }
        let known = self.open.first().and_then(|(_, share)| share.upgrade());
        let dma = match &known {
            Some(share) => Arc::clone(&**share),
            None => {
                let container = location.open_container(Some(self.kvm(vm)?))?;
                Arc::new(Dma { container, _pinned: vm.memory.pin() })
            }
        };
        let device = location.open(dma.container.clone())?;
        // A container takes mappings only once it has a device.
        if known.is_none() {
            // SAFETY: this is guest memory, which the pin keeps until the container has gone.
            let mapped = unsafe { dma.container.vfio_map_guest_memory(vm.memory.mapping()) };
            mapped.map_err(|error| explain(error, &vm.memory))?;
        }
        let share = Arc::new(dma);
        self.open.push((location.clone(), Arc::downgrade(&share)));
        Passthrough::new(location.name(), device, share, wiring)
    }

    fn kvm(&mut self, vm: &VmWithMemory) -> io::Result<Arc<VfioDeviceFd>> {
        let mut request =
            kvm_create_device { type_: kvm_device_type_KVM_DEV_TYPE_VFIO, fd: 0, flags: 0 };
        let create = || {
            vm.fd
                .create_device(&mut request)
                .named("KVM_CREATE_DEVICE")
                .map(VfioDeviceFd::new_from_kvm)
                .map(Arc::new)
        };
        let device = self.kvm.take().map_or_else(create, Ok)?;
        Ok(self.kvm.insert(device).clone())
    }
}

fn explain(error: VfioError, memory: &Memory) -> io::Error {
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

pub fn map_bar(
    vm: &Arc<VmWithMemory>,
    file: &dyn AsRawFd,
    offsets: Range<u64>,
) -> io::Result<Box<dyn Placeable>> {
    let size = offsets.end - offsets.start;
    let reservation: MmapRegion = MmapRegion::new(size as usize).map_err(io::Error::other)?;
    let (start, access) = (reservation.as_ptr(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the file is borrowed, and its pages replace the reservation, which nothing else uses.
    unsafe {
        let file = BorrowedFd::borrow_raw(file.as_raw_fd());
        mmap(
            start.cast(),
            size as usize,
            access,
            MapFlags::SHARED | MapFlags::FIXED,
            file,
            offsets.start,
        )?;
        Ok(Box::new(Movable::new(vm, start.addr(), size, 0, reservation)))
    }
}
