//! The virtio-pci transport (virtio 1.2, section 4.1), with MSI-X as its only interrupts.

mod common;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;

use common::Common;
pub use common::VirtioState;
use ringlet_devices::regions::Region;
use ringlet_devices::{Counts, GuestDevice};
use ringlet_sys::{event, warn_limited};
use ringlet_virtqueue::{Layout, Memory};
use virtio_bindings::virtio_ids::{VIRTIO_ID_BLOCK, VIRTIO_ID_FS, VIRTIO_ID_NET};

use super::config_space::{Bar, ConfigSpace, Identity};
use super::msix::Msix;
use super::{Function, Wiring, read_registers};

/// The first BAR. Those of the regions follow, and each takes two indices.
const REGISTERS: usize = 0;

// It has a page for each of these.
const PAGE: u32 = 0x1000;
const COMMON: u32 = 0;
const INTERRUPT_STATUS: u32 = PAGE;
const DEVICE_CONFIG: u32 = 2 * PAGE;
const KICKS: u32 = 3 * PAGE;
const MSIX_TABLE: u32 = 4 * PAGE;
const MSIX_PENDING: u32 = 5 * PAGE;
const BAR_SIZE: u32 = 8 * PAGE;

const KICK_SPACING: u32 = 4;
const VENDOR_CAPABILITY: u8 = 0x09;

// Fields of the capability that reaches the BAR through configuration space.
const WINDOW_BAR: usize = 4;
const WINDOW_OFFSET: usize = 8;
const WINDOW_LENGTH: usize = 12;
const WINDOW_DATA: usize = 16;

#[derive(Clone, Copy)]
enum Structure {
    Common = 1,
    Kicks = 2,
    InterruptStatus = 3,
    DeviceConfig = 4,
    Window = 5,
    SharedMemory = 8,
}

pub struct VirtioPci {
    space: ConfigSpace,
    /// The same before the regions were added.
    bare_space: ConfigSpace,
    window: usize,
    common: Common,
    wiring: Arc<dyn Wiring>,
    /// The address of the BAR for which kicks are connected.
    kicks_at: Option<u64>,
}

fn describe(
    space: &mut ConfigSpace,
    kind: Structure,
    offset: u32,
    len: usize,
    extra: &[u8],
) -> usize {
    let header = [16 + extra.len() as u8, kind as u8, 0, 0, 0, 0];
    let body = [&header[..], &offset.to_le_bytes(), &(len as u32).to_le_bytes(), extra].concat();
    let writable = match kind {
        Structure::Window => [&[0, 0, 0xff, 0, 0, 0][..], &[0xff; 12]].concat(),
        _ => Vec::new(),
    };
    space.add_capability(VENDOR_CAPABILITY, &body, &writable)
}

fn with_bars(regions: &[Region]) -> impl Iterator<Item = (usize, &Region)> {
    (REGISTERS + 2..).step_by(2).zip(regions)
}

fn describe_region(space: &mut ConfigSpace, bar: usize, &Region { id, size, .. }: &Region) {
    space.add_bar(bar, Bar::of_memory(size));
    let header = [24, Structure::SharedMemory as u8, bar as u8, id, 0, 0];
    // The low halves of the offset and the length, and then the high ones.
    let place = [0, size as u32, 0, (size >> 32) as u32].map(u32::to_le_bytes);
    space.add_capability(VENDOR_CAPABILITY, &[&header, place.as_flattened()].concat(), &[]);
}

fn with_regions(bare: &ConfigSpace, regions: &[Region]) -> ConfigSpace {
    let mut space = bare.clone();
    with_bars(regions).for_each(|(bar, region)| describe_region(&mut space, bar, region));
    space
}

impl VirtioPci {
    pub fn new(
        device: Arc<dyn GuestDevice>,
        ring: Layout,
        memory: &Memory,
        wiring: Arc<dyn Wiring>,
    ) -> io::Result<Self> {
        let offer = device.describe(ring);
        // Linux leaves the BARs of a device in class 0 alone, so the rest are "unassigned".
        let class = match offer.id {
            VIRTIO_ID_BLOCK | VIRTIO_ID_FS => 0x01_80_00,
            VIRTIO_ID_NET => 0x02_00_00,
            _ => 0xff_00_00,
        };
        let id = Identity { vendor: 0x1af4, device: 0x1040 + offer.id as u16, class, revision: 1 };
        let mut space = ConfigSpace::new(&id);
        space.add_bar(REGISTERS, Bar::of_registers(BAR_SIZE.into()));
        let (queues, config_len) = (offer.queue_sizes.len(), offer.config.len());
        describe(&mut space, Structure::Common, COMMON, common::SIZE, &[]);
        describe(&mut space, Structure::InterruptStatus, INTERRUPT_STATUS, 1, &[]);
        let kicks_len = queues * KICK_SPACING as usize;
        describe(&mut space, Structure::Kicks, KICKS, kicks_len, &KICK_SPACING.to_le_bytes());
        if config_len > 0 {
            describe(&mut space, Structure::DeviceConfig, DEVICE_CONFIG, config_len, &[]);
        }
        let window = describe(&mut space, Structure::Window, 0, 0, &[0; 4]);
        let msix =
            Msix::new(&mut space, queues as u16 + 1, [MSIX_TABLE, MSIX_PENDING], wiring.clone())?;
        let bare_space = space;
        let space = with_regions(&bare_space, &offer.regions);
        let regions = (!offer.regions.is_empty()).then(|| wiring.add_regions(&offer.regions));
        let common = Common::new(device, offer, memory.clone(), regions.transpose()?, msix)?;
        Ok(Self { space, bare_space, window, common, wiring, kicks_at: None })
    }

    fn follow_config_space(&mut self) {
        self.common.msix.update_control(&self.space);
        self.rewire_kicks();
        self.place_regions();
    }

    /// Has the hypervisor take kicks where the BAR is now. Those it misses arrive in `write_bar`.
    fn rewire_kicks(&mut self) {
        let wanted = self.space.decoded(REGISTERS).map(|bar| bar.start);
        let previous = std::mem::replace(&mut self.kicks_at, wanted);
        if previous == wanted {
            return;
        }
        for (offset, kick) in
            (u64::from(KICKS)..).step_by(KICK_SPACING as usize).zip(&self.common.kicks)
        {
            let old =
                previous.map_or(Ok(()), |bar| self.wiring.disconnect_kick(kick, bar + offset));
            let new = wanted.map_or(Ok(()), |bar| self.wiring.connect_kick(kick, bar + offset));
            if let Err(error) = old.and(new) {
                warn_limited!("can't route a queue's kicks: {error}");
            }
        }
    }

    fn place_regions(&self) {
        let Some(regions) = &self.common.regions else { return };
        for (bar, region) in with_bars(&self.common.offer.regions) {
            if let Err(error) = regions.place(region.id, self.space.decoded(bar).map(|it| it.start))
            {
                warn_limited!("can't put a device's memory where the guest wants it: {error}");
            }
        }
    }

    /// The access to the BAR that touching the configuration space at `offset` stands for.
    fn through_window(&self, offset: usize) -> Option<(u64, usize)> {
        let field = |at| u32::from_le_bytes(self.space.get(self.window + at));
        let len = field(WINDOW_LENGTH) as usize;
        let valid = self.space.get(self.window + WINDOW_BAR) == [0] && matches!(len, 1 | 2 | 4);
        (valid && offset & !3 == self.window + WINDOW_DATA)
            .then(|| (field(WINDOW_OFFSET).into(), len))
    }
}

fn page_and_offset(offset: u64) -> (u32, usize) {
    (offset as u32 & !(PAGE - 1), offset as usize % PAGE as usize)
}

impl Function for VirtioPci {
    fn config_space(&mut self) -> &mut ConfigSpace {
        &mut self.space
    }

    fn read_config(&mut self, offset: usize, data: &mut [u8]) {
        if let Some((at, len)) = self.through_window(offset) {
            let mut value = [0; 4];
            self.read_bar(REGISTERS, at, &mut value[..len]);
            self.space.set(self.window + WINDOW_DATA, &value);
        }
        self.space.read(offset, data);
    }

    fn write_config(&mut self, offset: usize, data: &[u8]) {
        self.space.write(offset, data);
        if let Some((at, len)) = self.through_window(offset) {
            self.write_bar(REGISTERS, at, &self.space.get::<4>(self.window + WINDOW_DATA)[..len]);
        }
        self.follow_config_space();
    }

    fn read_bar(&mut self, bar: usize, offset: u64, data: &mut [u8]) {
        match page_and_offset(offset) {
            _ if bar != REGISTERS => {}
            (COMMON, at) => self.common.read(at, data),
            (INTERRUPT_STATUS, 0) => {
                read_registers(&[self.common.take_interrupt_status()], 0, data)
            }
            (DEVICE_CONFIG, at) => self.common.read_device_config(at, data),
            (MSIX_TABLE, at) => self.common.msix.read_table(at, data),
            (MSIX_PENDING, at) => self.common.msix.read_pending(at, data),
            _ => data.fill(0),
        }
    }

    fn write_bar(&mut self, bar: usize, offset: u64, data: &[u8]) {
        match page_and_offset(offset) {
            _ if bar != REGISTERS => {}
            (COMMON, at) => self.common.write(at, data),
            (DEVICE_CONFIG, at) => self.common.write_device_config(at, data),
            (KICKS, at) => {
                drop(self.common.kicks.get(at / KICK_SPACING as usize).map(event::signal))
            }
            (MSIX_TABLE, at) => self.common.msix.write_table(at, data),
            _ => {}
        }
    }

    fn unplug(&mut self) {
        self.common.set_status(0);
        self.space.turn_off();
        self.follow_config_space();
    }

    fn counts(&self) -> Vec<(usize, Counts)> {
        self.common.counts()
    }

    fn suspend(&mut self) -> io::Result<Option<VirtioState>> {
        self.common.suspend().map(Some)
    }

    fn resume(&mut self) {
        self.common.resume();
    }

    fn restore(&mut self, config_space: &[u8], rest: Option<&VirtioState>) -> io::Result<()> {
        // The bits that no guest can write tell the device's type, its queues and its regions. The
        // guest may know fewer regions than the device has now, and goes on without the others.
        let offered = &self.common.offer.regions;
        let known = offered.chunks(1).chain([&offered[..], &[]]).find_map(|regions| {
            let mut space = with_regions(&self.bare_space, regions);
            space.write(0, config_space);
            (space.save() == config_space).then(|| (space, regions.to_vec()))
        });
        let (Some(saved), Some(known)) = (rest, known) else {
            return Err(self.common.mismatch());
        };
        (self.space, self.common.offer.regions) = known;
        self.common.restore(saved)?;
        self.follow_config_space();
        self.common.go_on(saved)
    }
}
