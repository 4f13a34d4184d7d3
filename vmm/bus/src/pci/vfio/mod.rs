//! A host PCI device, passed through with VFIO.
//!
//! The registers that hold host addresses are emulated: the BARs, MSI and MSI-X. Every other access
//! goes to the device, as far as VFIO allows.

mod host_irqs;
mod msi;
mod msix;

use std::io;
use std::ops::Range;
use std::sync::Arc;

use msi::VfioMsi;
use msix::VfioMsix;
use rangemap::RangeSet;
use ringlet_sys::event::EventFd;
use ringlet_sys::{event, page_size, warn_limited};
use vfio_bindings::bindings::vfio::*;
use vfio_ioctls::{VfioDevice, VfioRegionInfoCap};

use super::PciFunction;
use super::config_space::{
    BAR0, Bar, COMMAND, ConfigSpace, Identity, NUM_BARS, SIZE, find_capability,
};
use crate::hypervisor::{Hypervisor, MappedBar};

const CONFIG_REGION: u32 = VFIO_PCI_CONFIG_REGION_INDEX;

/// The header type, the BARs, the ROM's address, and the interrupt line and pin. All but the memory
/// BARs read as zero, so the guest sees a single function with no I/O BAR, ROM or INTx.
const EMULATED_HEADER: [Range<usize>; 4] =
    [0x0e..0x0f, BAR0..BAR0 + 4 * NUM_BARS, 0x30..0x34, 0x3c..0x3e];

const POWER_MANAGEMENT_ID: u8 = 0x01;
/// The offset of the control and status register in that capability.
const PMCSR: usize = 4;
const D3HOT: u8 = 3;

/// A part of a BAR that the guest accesses without an exit.
struct BarMapping {
    bar: usize,
    offset: u64,
    pages: Box<dyn MappedBar>,
}

/// The interrupts of one VFIO IRQ index: MSI or MSI-X.
struct Irqs {
    index: u32,
    events: Vec<Arc<EventFd>>,
}

/// A passed-through device. Dropping it resets the device.
pub struct VfioPci {
    // Dropped before the device, which the mappings would keep open.
    mappings: Vec<BarMapping>,
    device: VfioDevice,
    name: String,
    space: ConfigSpace,
    msi: Option<VfioMsi>,
    msix: Option<VfioMsix>,
    pmcsr: Option<usize>,
    /// The interrupts that are enabled on the host.
    enabled_irqs: Option<Irqs>,
    hypervisor: Arc<dyn Hypervisor>,
    /// Keeps guest RAM mapped for DMA.
    _dma: Arc<dyn Send + Sync>,
}

/// The whole pages of a BAR that VFIO can mmap, without those that touch a `trapped` range.
fn mappable_pages(
    device: &VfioDevice,
    bar: u32,
    trapped: impl Iterator<Item = Range<u64>>,
) -> RangeSet<u64> {
    let mut pages = RangeSet::new();
    if device.get_region_flags(bar) & VFIO_REGION_INFO_FLAG_MMAP == 0 {
        return pages;
    }
    let sparse = device.get_region_caps(bar).into_iter().find_map(|capability| match capability {
        VfioRegionInfoCap::SparseMmap(sparse) => Some(sparse.areas),
        _ => None,
    });
    let areas = match sparse {
        Some(areas) => areas.iter().map(|area| (area.offset, area.size)).collect(),
        None => vec![(0, device.get_region_size(bar))],
    };
    for (offset, size) in areas {
        let whole =
            offset.next_multiple_of(page_size())..(offset + size) / page_size() * page_size();
        if !whole.is_empty() {
            pages.insert(whole);
        }
    }
    for range in trapped {
        pages.remove(
            range.start / page_size() * page_size()..range.end.next_multiple_of(page_size()),
        );
    }
    pages
}

impl VfioPci {
    /// `name` is for messages, and `dma` is kept for as long as the device is open.
    pub fn new(
        name: String,
        device: VfioDevice,
        dma: Arc<dyn Send + Sync>,
        hypervisor: Arc<dyn Hypervisor>,
    ) -> io::Result<Self> {
        let mut physical = [0; SIZE];
        device.region_read(CONFIG_REGION, &mut physical, 0);
        // The device starts disabled, like its emulated configuration space.
        device.region_write(CONFIG_REGION, &[0; 2], COMMAND as u64);
        let mut space = ConfigSpace::new(&Identity::default());
        let msi = VfioMsi::new(&physical, &mut space)?;
        let msix = VfioMsix::new(&physical, &mut space, hypervisor.clone())?;
        if msi.is_none() && msix.is_none() {
            tracing::warn!("{name} has neither MSI nor MSI-X, so its driver will have to poll");
        }
        let mut mappings = Vec::new();
        for bar in 0..NUM_BARS {
            let size = device.get_region_size(bar as u32);
            let Some(kind) = Bar::from_register(physical[BAR0 + 4 * bar], size) else { continue };
            space.add_bar(bar, kind);
            let base = device.get_region_offset(bar as u32);
            let trapped = msix.iter().flat_map(|msix| msix.trapped_ranges(bar));
            for range in mappable_pages(&device, bar as u32, trapped) {
                let pages = hypervisor.map_bar(&device, base + range.start..base + range.end)?;
                mappings.push(BarMapping { bar, offset: range.start, pages });
            }
        }
        let pmcsr = find_capability(&physical, POWER_MANAGEMENT_ID, 8).map(|start| start + PMCSR);
        Ok(Self {
            mappings,
            device,
            name,
            space,
            msi,
            msix,
            pmcsr,
            enabled_irqs: None,
            hypervisor,
            _dma: dma,
        })
    }

    fn is_emulated(&self, offset: usize) -> bool {
        EMULATED_HEADER.iter().any(|range| range.contains(&offset))
            || self.msi.as_ref().is_some_and(|msi| msi.capability.contains(&offset))
            || self.msix.as_ref().is_some_and(|msix| msix.capability.contains(&offset))
    }

    fn is_in_d3hot(&self) -> bool {
        let Some(pmcsr) = self.pmcsr else { return false };
        let mut state = [0];
        self.device.region_read(CONFIG_REGION, &mut state, pmcsr as u64);
        state[0] & D3HOT == D3HOT
    }

    /// Whether this configuration write puts the device in D3hot.
    fn enters_d3hot(&self, offset: usize, data: &[u8]) -> bool {
        let state = self.pmcsr.and_then(|pmcsr| data.get(pmcsr.checked_sub(offset)?));
        state.is_some_and(|state| state & D3HOT == D3HOT)
    }

    /// Removes the memslots of the BARs that are disabled. VFIO revokes the mappings of such BARs, and
    /// of a device in D3hot, and a guest access to a revoked mapping would end the VM.
    fn unmap_disabled_bars(&self, is_powered: bool) {
        for BarMapping { bar, pages, .. } in &self.mappings {
            if (!is_powered || self.space.enabled_bar(*bar).is_none())
                && let Err(error) = pages.set_address(None)
            {
                warn_limited!("can't unmap a BAR of {}: {error}", self.name);
            }
        }
    }

    /// Brings memslots and interrupts in line with the configuration space.
    fn apply_config(&mut self) {
        let is_powered = !self.is_in_d3hot();
        for BarMapping { bar, offset, pages } in &self.mappings {
            let bar = self.space.enabled_bar(*bar).filter(|_| is_powered);
            if let Err(error) = pages.set_address(bar.map(|bar| bar.start + offset)) {
                warn_limited!("can't put a BAR of {} where the guest wants it: {error}", self.name);
            }
        }
        if let Some(msi) = &mut self.msi {
            msi.update(&self.space, &*self.hypervisor);
        }
        if let Some(msix) = &mut self.msix {
            msix.emulated.update_control(&self.space);
        }
        if let Err(error) = self.update_host_irqs() {
            warn_limited!("can't give {} the interrupts that the guest wants: {error}", self.name);
        }
    }

    /// The interrupts that the guest has enabled. MSI-X wins over MSI.
    fn wanted_irqs(&self) -> Option<Irqs> {
        let msix = self.msix.as_ref().map(|msix| Irqs {
            index: VFIO_PCI_MSIX_IRQ_INDEX,
            events: msix.emulated.enabled_events(),
        });
        let msi = (self.msi.as_ref())
            .map(|msi| Irqs { index: VFIO_PCI_MSI_IRQ_INDEX, events: msi.enabled_events() });
        msix.into_iter().chain(msi).find(|irqs| !irqs.events.is_empty())
    }

    /// Has VFIO signal the eventfds of the interrupts that the guest has enabled.
    fn update_host_irqs(&mut self) -> io::Result<()> {
        let wanted = self.wanted_irqs();
        let index_and_count = |irqs: &Irqs| (irqs.index, irqs.events.len());
        if wanted.as_ref().map(index_and_count) == self.enabled_irqs.as_ref().map(index_and_count) {
            return Ok(());
        }
        if let Some(Irqs { index, events }) = self.enabled_irqs.take() {
            self.device.disable_irq(index).map_err(io::Error::other)?;
            for event in &events {
                event::take(event);
            }
        }
        if let Some(Irqs { index, events }) = &wanted {
            let enabled = host_irqs::enable(&self.device, *index, events)?;
            if enabled < events.len() {
                warn_limited!(
                    "the host has only {enabled} of the {} interrupt vectors of {}; have the \
                     guest's driver use no more than those",
                    events.len(),
                    self.name
                );
            }
        }
        self.enabled_irqs = wanted;
        Ok(())
    }
}

impl PciFunction for VfioPci {
    fn config_space(&mut self) -> &mut ConfigSpace {
        &mut self.space
    }

    fn read_config(&mut self, offset: usize, data: &mut [u8]) {
        self.device.region_read(CONFIG_REGION, data, offset as u64);
        if let Some(msi) = &self.msi
            && msi.capability.contains(&offset)
        {
            msi.update_pending_bits(&mut self.space);
        }
        for (offset, byte) in (offset..).zip(data.chunks_mut(1)) {
            if self.is_emulated(offset) {
                self.space.read(offset, byte);
            }
        }
    }

    fn write_config(&mut self, offset: usize, data: &[u8]) {
        self.space.write(offset, data);
        if !(offset..offset + data.len()).all(|offset| self.is_emulated(offset)) {
            // First, since another vCPU may access a BAR at any time.
            self.unmap_disabled_bars(!self.enters_d3hot(offset, data));
            self.device.region_write(CONFIG_REGION, data, offset as u64);
        }
        self.apply_config();
    }

    fn read_bar(&mut self, bar: usize, offset: u64, data: &mut [u8]) {
        if !self.msix.as_ref().is_some_and(|msix| msix.read(bar, offset, data)) {
            self.device.region_read(bar as u32, data, offset);
        }
    }

    fn write_bar(&mut self, bar: usize, offset: u64, data: &[u8]) {
        if !self.msix.as_mut().is_some_and(|msix| msix.write(bar, offset, data)) {
            self.device.region_write(bar as u32, data, offset);
        }
    }

    fn unplug(&mut self) {
        self.space.write(0, &[0; SIZE]);
        self.apply_config();
    }

    fn suspend(&mut self) -> io::Result<Option<ringlet_state::virtio::Virtio>> {
        Err(io::Error::other(format!(
            "the host's device {} is passed through, and its state can't be saved; remove it first",
            self.name
        )))
    }
}
