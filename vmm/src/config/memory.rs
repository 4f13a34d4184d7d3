//! The config of guest RAM.

use ringlet_sys::HUGE_PAGE_SIZE;
use serde::{Deserialize, Serialize};

use super::formats::Size;
use crate::arch::layout::MIB;
use crate::error::{Result, invalid};

const MIN_SIZE: u64 = 64 * MIB;
const MAX_SIZE: u64 = 1 << 40;

/// The host pages that back guest RAM.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum HugePages {
    /// Transparent huge pages, wherever the host's kernel gives them.
    #[default]
    Transparent,
    /// Pages of 2 MiB from the host's hugetlb pool, all reserved at the start.
    Reserved,
    /// Only small pages.
    Off,
}

/// Guest RAM.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename = "Memory", default)]
pub(crate) struct MemoryConfig {
    /// The size in bytes: whole MiB, from 64 MiB to 1 TiB.
    #[serde(rename = "size", with = "Size")]
    pub size: u64,
    /// Back RAM with a memfd. A vhost-user device implies this, but adding one later needs it.
    #[serde(rename = "shared")]
    pub shared: Option<bool>,
    /// Reserve 2 MiB pages from the host's hugetlb pool.
    #[serde(rename = "hugepages")]
    hugetlb: bool,
    /// Ask for transparent huge pages.
    #[serde(rename = "thp")]
    transparent_huge_pages: bool,
}

impl Default for MemoryConfig {
    fn default() -> Self {
        Self { size: 512 * MIB, shared: None, hugetlb: false, transparent_huge_pages: true }
    }
}

impl MemoryConfig {
    pub(crate) fn huge_pages(&self) -> HugePages {
        match (self.hugetlb, self.transparent_huge_pages) {
            (true, _) => HugePages::Reserved,
            (false, true) => HugePages::Transparent,
            (false, false) => HugePages::Off,
        }
    }

    pub(crate) fn set_huge_pages(&mut self, pages: HugePages) {
        self.hugetlb = pages == HugePages::Reserved;
        self.transparent_huge_pages = pages == HugePages::Transparent;
    }

    pub(crate) fn is_file_backed(&self) -> bool {
        self.shared == Some(true) || self.hugetlb
    }

    pub(super) fn check(&self) -> Result<()> {
        let size = self.size;
        let shown = match size % MIB {
            0 => format!("{} MiB", size / MIB),
            _ => format!("{size} bytes"),
        };
        if size < MIN_SIZE {
            invalid!("{shown} of memory is too little; a VM needs at least 64 MiB (64M)");
        }
        if size > MAX_SIZE {
            invalid!("{shown} of memory is too much; a VM has at most 1 TiB");
        }
        let unit = if self.hugetlb { HUGE_PAGE_SIZE } else { MIB };
        if !size.is_multiple_of(unit) {
            let next = size.next_multiple_of(unit) / MIB;
            invalid!("{shown} of memory is no multiple of {} MiB; {next} MiB would do", unit / MIB);
        }
        Ok(())
    }
}
