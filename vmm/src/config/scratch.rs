//! The config of the scratch disk, which takes the guest's writes to its root.

use serde::{Deserialize, Serialize};

use super::Source;
use crate::arch::layout::MIB;
use crate::error::{Result, invalid};

const DEFAULT_SIZE: u64 = 16 << 30;
const MIN_SIZE: u64 = 64 * MIB;
const MAX_SIZE: u64 = 1 << 40;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct ScratchDisk {
    #[serde(rename = "size")]
    pub size: u64,
    /// Whether its file system survives a crash.
    #[serde(rename = "journal")]
    pub has_journal: bool,
    /// A machine's own disk. Any other VM gets a temporary file, and so does one from a snapshot.
    #[serde(skip)]
    pub path: Option<Source>,
    /// Whether nobody has asked for it.
    #[serde(skip)]
    pub is_default: bool,
}

impl Default for ScratchDisk {
    fn default() -> Self {
        Self { size: DEFAULT_SIZE, has_journal: false, path: None, is_default: true }
    }
}

impl ScratchDisk {
    /// The device's id.
    pub const ID: &str = "__scratch";

    /// There is no disk of size 0.
    pub fn with_size(size: u64) -> Option<Self> {
        (size > 0).then_some(Self { size, is_default: false, ..Self::default() })
    }

    pub(super) fn check(&self) -> Result<()> {
        if !(MIN_SIZE..=MAX_SIZE).contains(&self.size) || !self.size.is_multiple_of(MIB) {
            invalid!("a disk size is whole MiB from 64M to 1T, not {} bytes", self.size);
        }
        Ok(())
    }
}
