//! A device of the host, through VFIO. The guest gets stand-ins for what holds the host's addresses:
//! the BARs' registers, MSI and MSI-X. All else goes to the device, as far as VFIO allows.

mod msi;
mod table;

use std::io;
use std::ops::Range;
use std::sync::Arc;

use msi::Msi;
use rangemap::RangeSet;
use ringlet_sys::event::EventFd;
use ringlet_sys::{event, warn_limited};
use table::Table;
use vfio_bindings::bindings::vfio::*;
use vfio_ioctls::{VfioDevice, VfioError, VfioRegionInfoCap};

use super::config_space::{BAR, BARS, Bar, COMMAND, ConfigSpace, Identity, SIZE, find_capability};
use super::virtio::VirtioState;
use super::{Function, Placeable, Wiring};

const CONFIG: u32 = VFIO_PCI_CONFIG_REGION_INDEX;
const PAGE: u64 = 4096;

/// These all read as zero, apart from the BARs for memory: a lone function, with no ports, no ROM and
/// no interrupt pin.
const STAND_INS: [Range<usize>; 4] = [0x0e..0x0f, BAR..BAR + 4 * BARS, 0x30..0x34, 0x3c..0x3e];

const POWER_CAPABILITY: u8 = 0x01;
const POWER_CONTROL: usize = 4;
const POWER_STATE_OFF: u8 = 3;

/// Pages of a BAR that the guest reaches without an exit.
struct Mapped {
    bar: usize,
    offset: u64,
    pages: Box<dyn Placeable>,
}

pub struct Passthrough {
    // Dropped before the device, which they would keep open.
    mapped: Vec<Mapped>,
    device: VfioDevice,
    name: String,
    space: ConfigSpace,
    msi: Option<Msi>,
    table: Option<Table>,
    power_control: Option<usize>,
    /// The kind of interrupt that the host has turned on, and how many.
    armed: Option<(u32, Vec<Arc<EventFd>>)>,
    wiring: Arc<dyn Wiring>,
    /// Keeps the guest's memory where the device expects it.
    _dma: Arc<dyn Send + Sync>,
}

/// The whole pages of a BAR that can be mapped, and have nothing that is `trapped`.
fn mappable(
    device: &VfioDevice,
    bar: u32,
    trapped: impl Iterator<Item = Range<u64>>,
) -> RangeSet<u64> {
    let sparse = device.get_region_caps(bar).into_iter().find_map(|it| match it {
        VfioRegionInfoCap::SparseMmap(it) => Some(it.areas),
        _ => None,
    });
    let areas: Vec<_> = match sparse {
        _ if device.get_region_flags(bar) & VFIO_REGION_INFO_FLAG_MMAP == 0 => Vec::new(),
        Some(areas) => areas.iter().map(|it| (it.offset, it.size)).collect(),
        None => vec![(0, device.get_region_size(bar))],
    };
    let pages = areas.iter().map(|(at, size)| at.next_multiple_of(PAGE)..(at + size) / PAGE * PAGE);
    let mut pages: RangeSet<_> = pages.filter(|it| !it.is_empty()).collect();
    trapped.for_each(|it| pages.remove(it.start / PAGE * PAGE..it.end.next_multiple_of(PAGE)));
    pages
}

impl Passthrough {
    pub fn new(
        name: String,
        device: VfioDevice,
        dma: Arc<dyn Send + Sync>,
        wiring: Arc<dyn Wiring>,
    ) -> io::Result<Self> {
        let mut real = [0; SIZE];
        device.region_read(CONFIG, &mut real, 0);
        // The guest is to find it turned off, as its stand-in is.
        device.region_write(CONFIG, &[0; 2], COMMAND as u64);
        let mut space = ConfigSpace::new(&Identity::default());
        let msi = Msi::copy(&real, &mut space)?;
        let table = Table::copy(&real, &mut space, wiring.clone())?;
        if msi.is_none() && table.is_none() {
            tracing::warn!("{name} has neither MSI nor MSI-X, so its driver will have to poll");
        }
        let mut mapped = Vec::new();
        for bar in 0..BARS {
            let size = device.get_region_size(bar as u32);
            let Some(kind) = Bar::like(real[BAR + 4 * bar], size) else { continue };
            space.add_bar(bar, kind);
            let base = device.get_region_offset(bar as u32);
            for it in mappable(&device, bar as u32, table.iter().flat_map(|it| it.areas_in(bar))) {
                let pages = wiring.map_bar(&device, base + it.start..base + it.end)?;
                mapped.push(Mapped { bar, offset: it.start, pages });
            }
        }
        let power_control =
            find_capability(&real, POWER_CAPABILITY, 8).map(|it| it + POWER_CONTROL);
        Ok(Self {
            mapped,
            device,
            name,
            space,
            msi,
            table,
            power_control,
            armed: None,
            wiring,
            _dma: dma,
        })
    }

    fn is_stand_in(&self, offset: usize) -> bool {
        (STAND_INS.iter().chain(self.msi.iter().map(|it| &it.bytes)))
            .chain(self.table.iter().map(|it| &it.bytes))
            .any(|bytes| bytes.contains(&offset))
    }

    fn is_awake(&self) -> bool {
        let mut control = [0];
        self.power_control.inspect(|&at| self.device.region_read(CONFIG, &mut control, at as u64));
        control[0] & POWER_STATE_OFF != POWER_STATE_OFF
    }

    fn follow_config_space(&mut self) {
        // VFIO takes the pages of a sleeping device away, and a touch would then end the VM.
        let is_awake = self.is_awake();
        for Mapped { bar, offset, pages } in &self.mapped {
            let address = self.space.decoded(*bar).filter(|_| is_awake).map(|it| it.start + offset);
            if let Err(error) = pages.place(address) {
                warn_limited!("can't put a BAR of {} where the guest wants it: {error}", self.name);
            }
        }
        self.msi.iter_mut().for_each(|msi| msi.update(&self.space, &*self.wiring));
        self.table.iter_mut().for_each(|table| table.msix.update_control(&self.space));
        if let Err(error) = self.arm() {
            warn_limited!("can't give {} the interrupts that the guest wants: {error}", self.name);
        }
    }

    /// Has the host signal the eventfds of the interrupts that the guest has turned on.
    fn arm(&mut self) -> Result<(), VfioError> {
        let msix = self.table.as_ref().map(|it| (VFIO_PCI_MSIX_IRQ_INDEX, it.msix.events_in_use()));
        let msi = self.msi.as_ref().map(|it| (VFIO_PCI_MSI_IRQ_INDEX, it.events_in_use()));
        let wanted = msix.into_iter().chain(msi).find(|(_, events)| !events.is_empty());
        let shape =
            |it: &Option<(u32, Vec<_>)>| it.as_ref().map(|(kind, events)| (*kind, events.len()));
        if shape(&wanted) == shape(&self.armed) {
            return Ok(());
        }
        if let Some((kind, events)) = self.armed.take() {
            self.device.disable_irq(kind)?;
            events.iter().for_each(|it| _ = event::take(it));
        }
        if let Some((kind, events)) = &wanted {
            self.device.enable_irq(*kind, events.iter().map(|event| &***event).collect())?;
        }
        self.armed = wanted;
        Ok(())
    }
}

impl Function for Passthrough {
    fn config_space(&mut self) -> &mut ConfigSpace {
        &mut self.space
    }

    fn read_config(&mut self, offset: usize, data: &mut [u8]) {
        self.device.region_read(CONFIG, data, offset as u64);
        let msi = self.msi.iter().filter(|it| it.bytes.contains(&offset));
        msi.for_each(|it| it.show_pending(&mut self.space));
        for (offset, byte) in (offset..).zip(data.chunks_mut(1)).filter(|it| self.is_stand_in(it.0))
        {
            self.space.read(offset, byte);
        }
    }

    fn write_config(&mut self, offset: usize, data: &[u8]) {
        self.space.write(offset, data);
        if !(offset..offset + data.len()).all(|it| self.is_stand_in(it)) {
            self.device.region_write(CONFIG, data, offset as u64);
        }
        self.follow_config_space();
    }

    fn read_bar(&mut self, bar: usize, offset: u64, data: &mut [u8]) {
        if !self.table.as_ref().is_some_and(|it| it.read(bar, offset, data)) {
            self.device.region_read(bar as u32, data, offset);
        }
    }

    fn write_bar(&mut self, bar: usize, offset: u64, data: &[u8]) {
        if !self.table.as_mut().is_some_and(|it| it.write(bar, offset, data)) {
            self.device.region_write(bar as u32, data, offset);
        }
    }

    /// Closing the device does the rest, and resets it.
    fn unplug(&mut self) {
        self.space.write(0, &[0; SIZE]);
        self.follow_config_space();
    }

    fn suspend(&mut self) -> io::Result<Option<VirtioState>> {
        Err(io::Error::other(format!(
            "the host's device {} is passed through, and its state can't be saved; remove it first",
            self.name
        )))
    }
}
