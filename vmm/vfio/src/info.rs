//! The replies to VFIO's `GET_INFO` ioctls.

use serde::Serialize;
use vfio_bindings::bindings::vfio::*;

use crate::capability::{self, Capability, hex};
use crate::reader::{ByteOrder, Reader, Result};

/// Everything that VFIO reports about a device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Info {
    /// The device's name in sysfs, which for a PCI device is its address.
    pub name: String,
    /// The number of the device's IOMMU group.
    pub group: u32,
    /// The device's IOMMU.
    pub iommu: IommuInfo,
    /// The device as a whole.
    pub device: DeviceInfo,
    /// The regions that aren't empty.
    pub regions: Vec<RegionInfo>,
    /// The kinds of interrupt that the device has.
    pub interrupts: Vec<InterruptInfo>,
}

/// The reply to `VFIO_IOMMU_GET_INFO`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct IommuInfo {
    /// Each set bit is a page size that can be mapped.
    #[serde(serialize_with = "hex")]
    pub page_sizes: u64,
    /// The capability chain.
    pub capabilities: Vec<Capability>,
}

/// The reply to `VFIO_DEVICE_GET_INFO`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Whether the device can be reset on its own.
    pub can_reset: bool,
    /// The number of region indices.
    #[serde(skip)]
    pub region_indices: u32,
    /// The number of IRQ indices.
    #[serde(skip)]
    pub interrupt_indices: u32,
    /// The capability chain.
    pub capabilities: Vec<Capability>,
}

/// The reply to `VFIO_DEVICE_GET_REGION_INFO`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RegionInfo {
    /// For PCI, 0 to 5 are the BARs, 6 is the ROM and 7 the configuration space.
    pub index: u32,
    /// The size in bytes.
    pub size: u64,
    /// Whether the region can be read.
    pub readable: bool,
    /// Whether the region can be written.
    pub writable: bool,
    /// Whether any part of the region can be mapped.
    pub mappable: bool,
    /// The capability chain.
    pub capabilities: Vec<Capability>,
}

/// One kind of interrupt.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct InterruptInfo {
    /// For PCI, 0 is INTx, 1 is MSI and 2 is MSI-X. 3 reports errors, and 4 the host's requests.
    pub index: u32,
    /// The number of vectors.
    pub count: u32,
}

/// A reply has the offset of a capability chain only if its `flag` is set.
fn offset_of_chain(fields: &mut Reader, flag: u32) -> Result<u32> {
    if flag == 0 { Ok(0) } else { fields.u32() }
}

impl IommuInfo {
    /// Decodes a whole reply, which may come from any machine.
    pub fn decode(reply: &[u8], order: ByteOrder) -> Result<Self> {
        let mut fields = Reader::new(reply, order)?;
        let flags = fields.u32()?;
        let page_sizes = fields.u64()?;
        let first = offset_of_chain(&mut fields, flags & VFIO_IOMMU_INFO_CAPS)?;
        Ok(Self {
            page_sizes: if flags & VFIO_IOMMU_INFO_PGSIZES == 0 { 0 } else { page_sizes },
            capabilities: capability::chain(fields, first, capability::of_iommu)?,
        })
    }
}

impl DeviceInfo {
    /// Decodes a whole reply, which may come from any machine.
    pub fn decode(reply: &[u8], order: ByteOrder) -> Result<Self> {
        let mut fields = Reader::new(reply, order)?;
        let flags = fields.u32()?;
        let region_indices = fields.u32()?;
        let interrupt_indices = fields.u32()?;
        let first = offset_of_chain(&mut fields, flags & VFIO_DEVICE_FLAGS_CAPS)?;
        Ok(Self {
            can_reset: flags & VFIO_DEVICE_FLAGS_RESET != 0,
            region_indices,
            interrupt_indices,
            capabilities: capability::chain(fields, first, capability::of_device)?,
        })
    }
}

impl RegionInfo {
    /// Decodes a whole reply, which may come from any machine.
    pub fn decode(reply: &[u8], order: ByteOrder) -> Result<Self> {
        let mut fields = Reader::new(reply, order)?;
        let flags = fields.u32()?;
        let index = fields.u32()?;
        let first = fields.u32()?;
        let size = fields.u64()?;
        let _offset_in_file = fields.u64()?;
        let first = if flags & VFIO_REGION_INFO_FLAG_CAPS == 0 { 0 } else { first };
        Ok(Self {
            index,
            size,
            readable: flags & VFIO_REGION_INFO_FLAG_READ != 0,
            writable: flags & VFIO_REGION_INFO_FLAG_WRITE != 0,
            mappable: flags & VFIO_REGION_INFO_FLAG_MMAP != 0,
            capabilities: capability::chain(fields, first, capability::of_region)?,
        })
    }
}
