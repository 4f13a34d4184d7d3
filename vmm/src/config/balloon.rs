//! The config of the balloon.

use serde::{Deserialize, Serialize};

use super::formats::Size;
use super::{HugePages, VmConfig};
use crate::arch::layout::MIB;
use crate::error::{Result, invalid};

/// When the host reclaims the pages that a guest gives up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(inline))]
#[non_exhaustive]
pub enum Reclaim {
    /// At once.
    #[default]
    #[serde(rename = "eager")]
    Eager,
    /// Under memory pressure. Until then the pages are charged to the VM, and are cheap to use
    /// again. Shared memory can't be reclaimed lazily.
    #[serde(rename = "lazy")]
    Lazy,
}

/// A device through which the guest gives memory back to the host.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename = "Balloon", default)]
#[must_use]
pub struct Balloon {
    /// How many bytes the guest is asked to give up.
    #[serde(rename = "size", with = "Size")]
    pub(crate) size: u64,
    /// Let the guest deflate the balloon rather than run its OOM killer.
    #[serde(rename = "deflate_on_oom")]
    pub(crate) deflate_on_oom: bool,
    /// Have the guest hand over its free pages unasked.
    #[serde(rename = "free_page_reporting")]
    pub(crate) free_page_reporting: bool,
    /// Whether the host reclaims pages at once, or under memory pressure. Ringlet's own.
    #[serde(rename = "reclaim")]
    pub(crate) reclaim: Reclaim,
}

impl Balloon {
    /// An empty balloon, which inflates only when it is [resized](crate::Vm::resize_balloon).
    pub fn new() -> Self {
        Self::default()
    }

    /// How many bytes the guest is asked to give up at the start.
    pub fn size(self, bytes: u64) -> Self {
        Self { size: bytes, ..self }
    }

    /// Lets the guest deflate the balloon rather than run its OOM killer.
    pub fn deflate_on_oom(self, deflate: bool) -> Self {
        Self { deflate_on_oom: deflate, ..self }
    }

    /// Has the guest hand over its free pages unasked. It can use them again at any time.
    pub fn free_page_reporting(self, reporting: bool) -> Self {
        Self { free_page_reporting: reporting, ..self }
    }

    /// When the host reclaims the pages.
    pub fn reclaim(self, reclaim: Reclaim) -> Self {
        Self { reclaim, ..self }
    }

    pub(super) fn check(&self, config: &VmConfig) -> Result<()> {
        if config.memory.huge_pages() == HugePages::Reserved {
            invalid!(
                "a balloon doesn't go with reserved huge pages, which the guest might never get \
                 back from the pool; use transparent ones"
            );
        }
        if config.has_shared_memory() && self.reclaim == Reclaim::Lazy {
            invalid!("shared memory, which daemons need too, can't be reclaimed lazily; use eager");
        }
        config.check_balloon_can_take(self.size)?;
        Self::check_size(self.size, config.memory.requested_size())
    }

    pub(crate) fn check_size(size: u64, ram_size: u64) -> Result<()> {
        if size >= ram_size {
            invalid!(
                "a balloon of {} MiB leaves nothing of {} MiB; make it smaller",
                size / MIB,
                ram_size / MIB
            );
        }
        Ok(())
    }
}

impl VmConfig {
    /// Checks that no device keeps the balloon from taking `size` bytes.
    pub(crate) fn check_balloon_can_take(&self, size: u64) -> Result<()> {
        if !self.passthrough.is_empty() && size > 0 {
            invalid!(
                "a device that is passed through pins all memory, so the balloon could free none; \
                 keep the balloon's size at 0 while the VM has one"
            );
        }
        Ok(())
    }
}
