//! The description of a balloon.

use ringlet_devices::balloon::{self, Options};

use super::{HugePages, VmConfig};
use crate::Result;
use crate::arch::layout::MIB;
use crate::error::invalid;

/// When the host gets the pages that a guest gives up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reclaim {
    /// At once.
    #[default]
    Eager,
    /// When it runs short. Until then they count as the VM's, and are cheap to use again. This
    /// doesn't go with shared memory.
    Lazy,
}

/// A device through which the guest gives memory back to the host.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Balloon {
    pub(crate) size: u64,
    pub(crate) options: Options,
}

impl Balloon {
    /// An empty balloon, which takes only what it is [told to](crate::Vm::resize_balloon).
    pub fn new() -> Self {
        Self::default()
    }

    /// The bytes that the guest is asked for at the start.
    pub fn size(self, bytes: u64) -> Self {
        Self { size: bytes, ..self }
    }

    /// Lets the guest take memory out of the balloon, rather than kill a process.
    pub fn deflate_on_oom(mut self, deflate: bool) -> Self {
        self.options.deflate_on_oom = deflate;
        self
    }

    /// Has the guest hand over its free memory by itself, and take it again when it needs to.
    pub fn free_page_reporting(mut self, reporting: bool) -> Self {
        self.options.free_page_reporting = reporting;
        self
    }

    /// When the host gets the pages.
    pub fn reclaim(mut self, reclaim: Reclaim) -> Self {
        self.options.reclaim = match reclaim {
            Reclaim::Eager => balloon::Reclaim::Eager,
            Reclaim::Lazy => balloon::Reclaim::Lazy,
        };
        self
    }

    pub(crate) fn check_size(size: u64, memory: u64) -> Result<()> {
        if size >= memory {
            let (size, memory) = (size / MIB, memory / MIB);
            invalid!("a balloon of {size} MiB leaves nothing of {memory} MiB; make it smaller");
        }
        Ok(())
    }

    pub(super) fn check(&self, config: &VmConfig) -> Result<()> {
        if config.memory.huge_pages == HugePages::Reserved {
            invalid!(
                "a balloon doesn't go with reserved huge pages, which the guest might never get \
                 back from the pool; use transparent ones"
            );
        }
        let is_shared = config.memory.shared.unwrap_or(config.uses_daemons());
        if is_shared && self.options.reclaim == balloon::Reclaim::Lazy {
            invalid!("shared memory, which daemons need too, can't be reclaimed lazily; use eager");
        }
        Self::check_size(self.size, config.memory.size)
    }
}
