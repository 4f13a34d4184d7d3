//! Asks the kernel about a device.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use vfio_bindings::bindings::vfio::{VFIO_BASE, VFIO_TYPE};

use crate::info::{DeviceInfo, Info, InterruptInfo, IommuInfo, RegionInfo};
use crate::opening::Location;
use crate::reader::ByteOrder;

const DEVICE_INFO: u32 = 7;
const REGION_INFO: u32 = 8;
const IOMMU_INFO: u32 = 12;
/// No reply's fixed part is larger.
const FIRST_SIZE: u32 = 32;

/// Makes a `GET_INFO` ioctl, and repeats it with a larger buffer if the kernel asks for one. `index`
/// selects a region.
fn ask(file: &impl AsRawFd, request: u32, index: u32) -> io::Result<Vec<u8>> {
    let request = libc::_IO(VFIO_TYPE.into(), VFIO_BASE + request);
    let with_room = |size: u32| {
        let mut words = vec![0; size.div_ceil(4) as usize];
        (words[0], words[2]) = (size, index);
        // SAFETY: these requests follow no pointer, and write no more than the first word says.
        match unsafe { libc::ioctl(file.as_raw_fd(), request, words.as_mut_ptr()) } {
            ..0 => Err(io::Error::last_os_error()),
            _ => Ok(words),
        }
    };
    let words = with_room(FIRST_SIZE)?;
    let words = if words[0] > FIRST_SIZE { with_room(words[0])? } else { words };
    Ok(words.into_iter().flat_map(u32::to_ne_bytes).collect())
}

/// Reads everything that VFIO reports about a device, which is given by its PCI address or its path in sysfs.
///
/// The device must be bound to a VFIO driver and not be in use. Opening it resets it.
pub fn info(device: impl AsRef<Path>) -> io::Result<Info> {
    let location = Location::find(device.as_ref())?;
    let order = ByteOrder::NATIVE;
    let container = location.open_container(None)?;
    let file = location.open(container.clone())?;
    let device =
        DeviceInfo::decode(&ask(&file, DEVICE_INFO, 0)?, order).map_err(io::Error::other)?;
    let mut regions = Vec::new();
    for index in 0..device.region_indices {
        match ask(&file, REGION_INFO, index) {
            // A device without a VGA region answers EINVAL for that index.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {}
            reply => regions.push(RegionInfo::decode(&reply?, order).map_err(io::Error::other)?),
        }
    }
    regions.retain(|region| region.size > 0);
    let interrupts = (0..device.interrupt_indices)
        .filter_map(|index| file.get_irq_info(index).filter(|irq| irq.count > 0))
        .map(|irq| InterruptInfo { index: irq.index, count: irq.count });
    Ok(Info {
        name: location.name(),
        group: location.group,
        iommu: IommuInfo::decode(&ask(&*container, IOMMU_INFO, 0)?, order)
            .map_err(io::Error::other)?,
        interrupts: interrupts.collect(),
        regions,
        device,
    })
}
