//! The config of guest RAM.

use std::ops::Range;

use ringlet_devices::mem::BLOCK_SIZE;
use ringlet_sys::HUGE_PAGE_SIZE;
use serde::{Deserialize, Serialize};

use super::formats::Size;
use crate::arch::layout::{self, GIB, MIB};
use crate::error::{Result, invalid};

const MIN_SIZE: u64 = 64 * MIB;
const MAX_SIZE: u64 = 1 << 40;
/// Linux adds memory in sections of this size.
const SECTION_SIZE: u64 = 128 * MIB;
/// The guest may choose its blocks among this much more than it is asked to plug.
const USABLE_SLACK: u64 = 2 * SECTION_SIZE;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(inline))]
enum HotplugMethod {
    #[serde(rename = "VirtioMem")]
    VirtioMem,
    #[serde(rename = "Acpi")]
    Acpi,
}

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
    /// The size of a hugetlb page, which must be 2M.
    #[serde(rename = "hugepage_size", with = "Size")]
    huge_page_size: Option<u64>,
    /// Let the host merge equal pages (KSM), through which VMs can learn of each other's contents.
    #[serde(rename = "mergeable")]
    pub mergeable: bool,
    /// Allocate all of the initial size at the start.
    #[serde(rename = "prefault")]
    pub prefault: bool,
    /// Have the host account for all private RAM at the start, as its overcommit policy says.
    #[serde(rename = "reserve")]
    pub reserve: bool,
    /// How much a resize can add to the size: a multiple of 128 MiB.
    #[serde(rename = "hotplug_size", with = "Size")]
    pub hotplug_size: Option<u64>,
    /// How much of that the guest is asked to have.
    #[serde(rename = "hotplugged_size", with = "Size")]
    pub hotplugged_size: Option<u64>,
    /// How memory is added. Only virtio-mem is supported, which is the default.
    #[serde(rename = "hotplug_method")]
    hotplug_method: Option<HotplugMethod>,
    /// The largest that `hotplugged_size` has been.
    #[serde(rename = "_hotplugged_peak")]
    #[cfg_attr(test, schemars(skip))]
    hotplugged_peak: u64,
}

impl Default for MemoryConfig {
    fn default() -> Self {
        Self {
            size: 512 * MIB,
            shared: None,
            hugetlb: false,
            transparent_huge_pages: true,
            huge_page_size: None,
            mergeable: false,
            prefault: false,
            reserve: false,
            hotplug_size: None,
            hotplugged_size: None,
            hotplug_method: None,
            hotplugged_peak: 0,
        }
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

    /// The guest physical addresses of the memory that virtio-mem manages.
    pub(crate) fn hotplug_region(&self) -> Option<Range<u64>> {
        let size = self.hotplug_size.filter(|&size| size > 0)?;
        // A large guest adds memory in aligned blocks of 2 GiB.
        let start = layout::above_ram(self.size).next_multiple_of(2 * GIB);
        Some(start..start.saturating_add(size))
    }

    /// The end of the part of that region which the guest can touch.
    pub(crate) fn usable_end(&self) -> Option<u64> {
        let Range { start, end } = self.hotplug_region()?;
        Some(match self.hotplugged_peak.max(self.hotplugged_size.unwrap_or(0)) {
            0 => start,
            peak => {
                start.saturating_add(peak.next_multiple_of(SECTION_SIZE) + USABLE_SLACK).min(end)
            }
        })
    }

    /// The guest physical addresses of all RAM that the guest can touch.
    pub(crate) fn usable_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let added = self.hotplug_region().zip(self.usable_end());
        let added = added.map(|(region, end)| region.start..end).filter(|range| !range.is_empty());
        layout::ram(self.size).chain(added)
    }

    /// The first guest physical address that is free for pmem.
    pub(crate) fn pmem_start(&self) -> u64 {
        let after_region = self.hotplug_region().map(|region| region.end.next_multiple_of(GIB));
        after_region.unwrap_or(layout::above_ram(self.size))
    }

    /// The size that the guest is asked to have.
    pub(crate) fn requested_size(&self) -> u64 {
        self.size + self.hotplugged_size.unwrap_or(0)
    }

    /// Sets the size that the guest is asked to have.
    pub(crate) fn resize(&mut self, total: u64) -> Result<()> {
        let most = self.size + self.hotplug_size.unwrap_or(0);
        if most == self.size && total != most {
            invalid!(
                "the size of this VM's memory is fixed; start it with a hotplug_size, or resize the \
                 balloon instead"
            );
        }
        if !(self.size..=most).contains(&total) || !(total - self.size).is_multiple_of(BLOCK_SIZE) {
            invalid!(
                "this VM's memory goes from {} to {} MiB in steps of 2 MiB, unlike {} MiB",
                self.size / MIB,
                most / MIB,
                total as f64 / MIB as f64
            );
        }
        self.hotplugged_peak = self.hotplugged_peak.max(self.hotplugged_size.unwrap_or(0));
        self.hotplugged_size = Some(total - self.size).filter(|&size| size > 0);
        Ok(())
    }

    fn check_hotplug(&self) -> Result<()> {
        let most = self.hotplug_size.unwrap_or(0);
        if most > MAX_SIZE || self.hotplugged_peak > most || !most.is_multiple_of(SECTION_SIZE) {
            invalid!("hotplug_size is a multiple of 128 MiB up to 1 TiB, unlike {most} bytes");
        }
        if most > 0 && self.hotplug_method == Some(HotplugMethod::Acpi) {
            invalid!("Ringlet has no ACPI memory hotplug; use hotplug_method=virtio-mem");
        }
        if most > 0 && self.hugetlb {
            invalid!("hugetlb pages are all reserved at the start; leave out hotplug_size");
        }
        let plugged = self.hotplugged_size.unwrap_or(0);
        if plugged > most || !plugged.is_multiple_of(BLOCK_SIZE) {
            invalid!("hotplugged_size is a multiple of 2 MiB, up to hotplug_size");
        }
        Ok(())
    }

    pub(super) fn check(&self) -> Result<()> {
        self.check_hotplug()?;
        if self.huge_page_size.is_some_and(|size| size != HUGE_PAGE_SIZE) {
            invalid!("Ringlet has no hugetlb pages but those of 2 MiB; give hugepage_size=2M");
        }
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
