//! The replies to VFIO's requests for information.

use serde::Serialize;
use vfio_bindings::bindings::vfio::*;

use crate::capability::{self, hex};
use crate::reader::{Reader, Result};
use crate::{ByteOrder, Capability};

/// All that VFIO says of a device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Info {
    /// Its name in sysfs, which for a PCI device is its address.
    pub name: String,
    /// The number of its IOMMU group.
    pub group: u32,
    /// Its IOMMU.
    pub iommu: IommuInfo,
    /// The device as a whole.
    pub device: DeviceInfo,
    /// The regions that aren't empty.
    pub regions: Vec<RegionInfo>,
    /// The kinds of interrupt that it has.
    pub interrupts: Vec<InterruptInfo>,
}

/// The reply to `VFIO_IOMMU_GET_INFO`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct IommuInfo {
    /// Each bit is a size of page that can be mapped.
    #[serde(serialize_with = "hex")]
    pub page_sizes: u64,
    /// Its chain.
    pub capabilities: Vec<Capability>,
}

/// The reply to `VFIO_DEVICE_GET_INFO`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Whether it can be reset by itself.
    pub can_reset: bool,
    /// How many indices its regions have.
    #[serde(skip)]
    pub region_indices: u32,
    /// How many its interrupts have.
    #[serde(skip)]
    pub interrupt_indices: u32,
    /// Its chain.
    pub capabilities: Vec<Capability>,
}

/// The reply to `VFIO_DEVICE_GET_REGION_INFO`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RegionInfo {
    /// For PCI, 0 to 5 are the BARs, 6 is the ROM and 7 the configuration space.
    pub index: u32,
    /// In bytes.
    pub size: u64,
    /// Whether it can be read.
    pub readable: bool,
    /// Whether it can be written.
    pub writable: bool,
    /// Whether any of it can be mapped.
    pub mappable: bool,
    /// Its chain.
    pub capabilities: Vec<Capability>,
}

/// One kind of interrupt.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct InterruptInfo {
    /// For PCI, 0 is INTx, 1 is MSI and 2 is MSI-X. 3 and 4 tell of errors and of the host's requests.
    pub index: u32,
    /// How many there are.
    pub count: u32,
}

/// The offset of a chain is there only with its flag.
fn offset_of_chain(fields: &mut Reader, flag: u32) -> Result<u32> {
    if flag == 0 { Ok(0) } else { fields.u32() }
}

impl IommuInfo {
    /// Decodes a whole reply, which may come from any machine.
    pub fn decode(reply: &[u8], order: ByteOrder) -> Result<Self> {
        let mut fields = Reader::new(reply, order)?;
        let (flags, page_sizes) = (fields.u32()?, fields.u64()?);
        let first = offset_of_chain(&mut fields, flags & VFIO_IOMMU_INFO_CAPS)?;
        Ok(Self {
            page_sizes: if flags & VFIO_IOMMU_INFO_PGSIZES == 0 { 0 } else { page_sizes },
            capabilities: fields.chain(first, capability::of_iommu)?,
        })
    }
}

impl DeviceInfo {
    /// Decodes a whole reply, which may come from any machine.
    pub fn decode(reply: &[u8], order: ByteOrder) -> Result<Self> {
        let mut fields = Reader::new(reply, order)?;
        let (flags, region_indices, interrupt_indices) =
            (fields.u32()?, fields.u32()?, fields.u32()?);
        let first = offset_of_chain(&mut fields, flags & VFIO_DEVICE_FLAGS_CAPS)?;
        Ok(Self {
            can_reset: flags & VFIO_DEVICE_FLAGS_RESET != 0,
            region_indices,
            interrupt_indices,
            capabilities: fields.chain(first, capability::of_device)?,
        })
    }
}

impl RegionInfo {
    /// Decodes a whole reply, which may come from any machine.
    pub fn decode(reply: &[u8], order: ByteOrder) -> Result<Self> {
        let mut fields = Reader::new(reply, order)?;
        let (flags, index, first) = (fields.u32()?, fields.u32()?, fields.u32()?);
        let (size, _offset_in_file) = (fields.u64()?, fields.u64()?);
        let first = if flags & VFIO_REGION_INFO_FLAG_CAPS == 0 { 0 } else { first };
        Ok(Self {
            index,
            size,
            readable: flags & VFIO_REGION_INFO_FLAG_READ != 0,
            writable: flags & VFIO_REGION_INFO_FLAG_WRITE != 0,
            mappable: flags & VFIO_REGION_INFO_FLAG_MMAP != 0,
            capabilities: fields.chain(first, capability::of_region)?,
        })
    }
}
