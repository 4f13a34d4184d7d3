//! The capabilities of `linux/vfio.h` and `linux/vfio_zdev.h`. A new version of a capability only adds fields.

use std::ops::RangeInclusive;

use serde::{Serialize, Serializer};
use vfio_bindings::bindings::vfio::*;

use crate::ebcdic;
use crate::reader::{Malformed, Reader, Result};

/// One entry of a capability chain.
///
/// Addresses, masks and bytes serialize as hexadecimal text, since a JSON number can't hold 64 bits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "name", rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's documentation covers its fields")]
pub enum Capability {
    /// The IOMMU can map only these IOVA `ranges`.
    #[non_exhaustive]
    IovaRanges {
        #[serde(serialize_with = "hex_ranges")]
        ranges: Vec<RangeInclusive<u64>>,
    },
    /// The IOMMU tracks dirty pages, of the sizes that are bits of `page_sizes`.
    #[non_exhaustive]
    DirtyTracking {
        #[serde(serialize_with = "hex")]
        page_sizes: u64,
        max_bitmap_bytes: u64,
    },
    /// The IOMMU has room for this many more `mappings`.
    #[non_exhaustive]
    DmaAvailable { mappings: u32 },
    /// An s390 PCI function.
    ZpciBase(ZpciBase),
    /// The group of an s390 PCI function.
    ZpciGroup(ZpciGroup),
    /// The name that an s390's administrator gave the device: `bytes` of EBCDIC, and the same as `text`.
    #[non_exhaustive]
    ZpciUtilityString {
        text: String,
        #[serde(serialize_with = "hex_bytes")]
        bytes: Vec<u8>,
    },
    /// The `segments` of the path to the device inside an s390.
    #[non_exhaustive]
    ZpciFunctionPath { segments: Vec<u8> },
    /// The device's root port completes atomic operations of these sizes in `bits`.
    #[non_exhaustive]
    AtomicCompleter { bits: Vec<u32> },
    /// Only these `areas` of the region can be mapped.
    #[non_exhaustive]
    SparseMmap {
        #[serde(serialize_with = "hex_ranges")]
        areas: Vec<RangeInclusive<u64>>,
    },
    /// The `kind` and `subtype` of a device-specific region.
    #[non_exhaustive]
    RegionType {
        #[serde(serialize_with = "hex")]
        kind: u32,
        subtype: u32,
    },
    /// The region can be mapped although it has the MSI-X table.
    MsixMappable,
    /// Any other `id`, with the `bytes` after its header.
    #[non_exhaustive]
    Unknown {
        id: u16,
        version: u16,
        #[serde(serialize_with = "hex_bytes")]
        bytes: Vec<u8>,
    },
}

/// `VFIO_DEVICE_INFO_CAP_ZPCI_BASE`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ZpciBase {
    /// The first address for DMA.
    #[serde(serialize_with = "hex")]
    pub dma_start: u64,
    /// The last address for DMA.
    #[serde(serialize_with = "hex")]
    pub dma_end: u64,
    /// The PCHID.
    #[serde(serialize_with = "hex")]
    pub physical_channel: u16,
    /// The number of the virtual function.
    pub virtual_function: u16,
    /// The size of the function's measurement block.
    pub measurement_block_bytes: u16,
    /// The PFT.
    pub function_type: u8,
    /// The id of the function's group.
    pub group: u8,
    /// The function's handle, from version 2 on.
    pub handle: Option<u32>,
}

/// `VFIO_DEVICE_INFO_CAP_ZPCI_GROUP`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ZpciGroup {
    /// The DMA address space mask.
    #[serde(serialize_with = "hex")]
    pub dma_mask: u64,
    /// Where MSIs are written.
    #[serde(serialize_with = "hex")]
    pub msi_address: u64,
    /// Whether the program has to refresh the TLB.
    pub refreshes_tlb: bool,
    /// How often the measurement block is updated.
    pub measurement_interval: u16,
    /// The most MSIs of a function.
    pub max_interrupts: u16,
    /// The longest store block.
    pub max_store_block: u16,
    /// The version of PCI.
    pub pci_version: u8,
    /// The longest store block that is interpreted, from version 2 on.
    pub max_interpreted_store_block: Option<u16>,
}

/// Decodes a capability by its id and version. Returns `None` for an unknown id.
type Decoder = fn(u16, u16, &mut Reader) -> Result<Option<Capability>>;

/// Follows the chain from the offset `next`. The kernel only ever appends to a chain, and insisting
/// on that bounds the work by the size of the reply.
pub(crate) fn chain(mut reply: Reader, mut next: u32, decode: Decoder) -> Result<Vec<Capability>> {
    let mut capabilities = Vec::new();
    while next != 0 {
        reply.skip_to(next as usize)?;
        let id = reply.u16()?;
        let version = reply.u16()?;
        next = reply.u32()?;
        let mut fields = reply.split_at((next != 0).then_some(next as usize))?;
        let bytes = fields.bytes();
        let known = decode(id, version, &mut fields)?;
        let unknown = || Capability::Unknown { id, version, bytes: bytes.into() };
        capabilities.push(known.unwrap_or_else(unknown));
    }
    Ok(capabilities)
}

pub(crate) fn hex<S: Serializer>(
    number: &impl std::fmt::LowerHex,
    serializer: S,
) -> std::result::Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{number:#x}"))
}

fn hex_bytes<S: Serializer>(bytes: &[u8], serializer: S) -> std::result::Result<S::Ok, S::Error> {
    serializer.serialize_str(&bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>())
}

fn hex_ranges<S: Serializer>(
    ranges: &[RangeInclusive<u64>],
    serializer: S,
) -> std::result::Result<S::Ok, S::Error> {
    serializer
        .collect_seq(ranges.iter().map(|range| format!("{:#x}-{:#x}", range.start(), range.end())))
}

/// Reads a count, a reserved word, and that many pairs.
fn pairs(fields: &mut Reader) -> Result<Vec<(u64, u64)>> {
    let count = fields.u32()?;
    let _reserved = fields.u32()?;
    (0..count).map(|_| Ok((fields.u64()?, fields.u64()?))).collect()
}

fn sized_bytes(fields: &mut Reader) -> Result<Vec<u8>> {
    let size = fields.u32()?;
    Ok(fields.take(size as usize)?.into())
}

pub(crate) fn of_iommu(id: u16, _version: u16, fields: &mut Reader) -> Result<Option<Capability>> {
    Ok(Some(match id.into() {
        VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE => {
            let ranges = pairs(fields)?.into_iter().map(|(first, last)| first..=last).collect();
            Capability::IovaRanges { ranges }
        }
        VFIO_IOMMU_TYPE1_INFO_CAP_MIGRATION => {
            let _flags_and_padding = fields.u64()?;
            Capability::DirtyTracking { page_sizes: fields.u64()?, max_bitmap_bytes: fields.u64()? }
        }
        VFIO_IOMMU_TYPE1_INFO_DMA_AVAIL => Capability::DmaAvailable { mappings: fields.u32()? },
        _ => return Ok(None),
    }))
}

pub(crate) fn of_device(id: u16, version: u16, fields: &mut Reader) -> Result<Option<Capability>> {
    Ok(Some(match id.into() {
        VFIO_DEVICE_INFO_CAP_ZPCI_BASE => Capability::ZpciBase(ZpciBase {
            dma_start: fields.u64()?,
            dma_end: fields.u64()?,
            physical_channel: fields.u16()?,
            virtual_function: fields.u16()?,
            measurement_block_bytes: fields.u16()?,
            function_type: fields.u8()?,
            group: fields.u8()?,
            handle: (version >= 2).then(|| fields.u32()).transpose()?,
        }),
        VFIO_DEVICE_INFO_CAP_ZPCI_GROUP => Capability::ZpciGroup(ZpciGroup {
            dma_mask: fields.u64()?,
            msi_address: fields.u64()?,
            refreshes_tlb: fields.u64()? & 1 != 0,
            measurement_interval: fields.u16()?,
            max_interrupts: fields.u16()?,
            max_store_block: fields.u16()?,
            pci_version: fields.u8()?,
            max_interpreted_store_block: (version >= 2)
                .then(|| fields.u8().and_then(|_reserved| fields.u16()))
                .transpose()?,
        }),
        VFIO_DEVICE_INFO_CAP_ZPCI_UTIL => {
            let bytes = sized_bytes(fields)?;
            Capability::ZpciUtilityString { text: ebcdic::decode(&bytes), bytes }
        }
        VFIO_DEVICE_INFO_CAP_ZPCI_PFIP => {
            Capability::ZpciFunctionPath { segments: sized_bytes(fields)? }
        }
        VFIO_DEVICE_INFO_CAP_PCI_ATOMIC_COMP => {
            let flags = fields.u32()?;
            let bits = (0..3).filter(|bit| flags & 1 << bit != 0).map(|bit| 32 << bit).collect();
            Capability::AtomicCompleter { bits }
        }
        _ => return Ok(None),
    }))
}

pub(crate) fn of_region(id: u16, _version: u16, fields: &mut Reader) -> Result<Option<Capability>> {
    Ok(Some(match id.into() {
        VFIO_REGION_INFO_CAP_SPARSE_MMAP => {
            let areas = pairs(fields)?.into_iter().filter(|&(_, size)| size > 0);
            let areas = areas.map(|(start, size)| Some(start..=start.checked_add(size - 1)?));
            Capability::SparseMmap { areas: areas.collect::<Option<_>>().ok_or(Malformed::Short)? }
        }
        VFIO_REGION_INFO_CAP_TYPE => {
            Capability::RegionType { kind: fields.u32()?, subtype: fields.u32()? }
        }
        VFIO_REGION_INFO_CAP_MSIX_MAPPABLE => Capability::MsixMappable,
        _ => return Ok(None),
    }))
}
