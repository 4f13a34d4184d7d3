//! The MSI capability of a host's device, as the guest sees it.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use ringlet_sys::event::EventFd;

use crate::pci::config_space::{ConfigSpace, SIZE, find_capability};
use crate::pci::interrupt::Interrupt;
use crate::pci::{MsiMessage, Wiring};

const CAPABILITY_ID: u8 = 0x05;
const CONTROL: usize = 2;
const ADDRESS: usize = 4;

const ENABLED: u16 = 1 << 0;
/// These two hold logarithms.
const VECTORS_OFFERED: u16 = 7 << 1;
const VECTORS_IN_USE: u16 = 7 << 4;
const HAS_64_BITS: u16 = 1 << 7;
const HAS_MASKS: u16 = 1 << 8;

pub struct Msi {
    /// Its place in the configuration space.
    pub bytes: Range<usize>,
    data: usize,
    /// The pending bits follow these.
    masks: Option<usize>,
    interrupts: Vec<Interrupt>,
    in_use: usize,
}

fn count(control: u16, field: u16) -> usize {
    1 << ((control & field) >> field.trailing_zeros()).min(5)
}

impl Msi {
    /// Gives `space` the capability that the `real` one has.
    pub fn copy(real: &[u8; SIZE], space: &mut ConfigSpace) -> io::Result<Option<Self>> {
        let Some(start) = find_capability(real, CAPABILITY_ID, ADDRESS) else { return Ok(None) };
        let control = u16::from_le_bytes([real[start + CONTROL], real[start + CONTROL + 1]]);
        let control = control & (VECTORS_OFFERED | HAS_64_BITS | HAS_MASKS);
        let data = start + ADDRESS + if control & HAS_64_BITS == 0 { 4 } else { 8 };
        let masks = (control & HAS_MASKS != 0).then_some(data + 4);
        let bytes = start..masks.map_or(data + 2, |it| it + 8);
        if bytes.end > SIZE {
            return Err(io::Error::other("its MSI capability is cut short"));
        }
        space.set(start, &real[start..start + CONTROL]);
        space.set(start + CONTROL, &control.to_le_bytes());
        space.allow(start + CONTROL, &(ENABLED | VECTORS_IN_USE).to_le_bytes());
        space.allow(start + ADDRESS, &(!3u64).to_le_bytes()[..data - start - ADDRESS]);
        space.allow(data, &[0xff; 2]);
        let offered = count(control, VECTORS_OFFERED);
        masks.inspect(|&it| space.allow(it, &(u32::MAX >> (32 - offered)).to_le_bytes()));
        let interrupts = (0..offered).map(|_| Interrupt::new()).collect::<io::Result<_>>()?;
        Ok(Some(Self { bytes, data, masks, interrupts, in_use: 0 }))
    }

    /// Follows a write to the configuration space.
    pub fn update(&mut self, space: &ConfigSpace, wiring: &dyn Wiring) {
        let control = u16::from_le_bytes(space.get(self.bytes.start + CONTROL));
        let wanted = if control & ENABLED == 0 { 0 } else { count(control, VECTORS_IN_USE) };
        self.in_use = wanted.min(self.interrupts.len());
        let (mut address, at) = ([0; 8], self.bytes.start + ADDRESS);
        space.read(at, &mut address[..self.data - at]);
        let (address, data) =
            (u64::from_le_bytes(address), u16::from_le_bytes(space.get(self.data)));
        let masked = self.masks.map_or(0, |it| u32::from_le_bytes(space.get(it)));
        let in_use = self.in_use as u32;
        for (vector, interrupt) in (0..).zip(&mut self.interrupts) {
            // The vector's number takes the place of the data's low bits.
            let message = || MsiMessage { address, data: u32::from(data) & !(in_use - 1) | vector };
            interrupt.connect(wiring, (vector < in_use && masked >> vector & 1 == 0).then(message));
        }
    }

    pub fn show_pending(&self, space: &mut ConfigSpace) {
        let bits =
            self.interrupts.iter().enumerate().map(|(at, it)| u32::from(it.is_pending()) << at);
        if let Some(masks) = self.masks {
            space.set(masks + 4, &bits.sum::<u32>().to_le_bytes());
        }
    }

    pub fn events_in_use(&self) -> Vec<Arc<EventFd>> {
        self.interrupts[..self.in_use].iter().map(|it| it.event.clone()).collect()
    }
}
