//! What VFIO reports about a device that could be [passed through](crate::Passthrough).
//!
//! ```no_run
//! use ringlet::vfio::{self, Capability};
//!
//! for capability in vfio::info("0000:01:00.0")?.iommu.capabilities {
//!     if let Capability::IovaRanges { ranges, .. } = capability {
//!         println!("DMA can reach {ranges:x?}");
//!     }
//! }
//! # Ok::<(), std::io::Error>(())
//! ```

pub use ringlet_vfio::{
    ByteOrder, Capability, DeviceInfo, Info, InterruptInfo, IommuInfo, Malformed, RegionInfo,
    ZpciBase, ZpciGroup, info,
};
