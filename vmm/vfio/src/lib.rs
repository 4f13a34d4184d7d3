//! Opens devices through VFIO, and reads their capabilities, on any architecture.

mod capability;
mod ebcdic;
mod info;
mod opening;
mod query;
mod reader;
#[cfg(test)]
mod tests;

pub use capability::{Capability, ZpciBase, ZpciGroup};
pub use info::{DeviceInfo, Info, InterruptInfo, IommuInfo, RegionInfo};
pub use opening::{CONTAINER, GROUPS, Location};
pub use query::info;
pub use reader::{ByteOrder, Malformed};
