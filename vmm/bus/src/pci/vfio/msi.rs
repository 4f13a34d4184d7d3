//! The emulated MSI capability of a passed-through device.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use ringlet_sys::event::EventFd;

use crate::hypervisor::{Hypervisor, MsiMessage};
use crate::pci::config_space::{ConfigSpace, SIZE, find_capability};
use crate::pci::irqfd::Irqfd;

const CAPABILITY_ID: u8 = 0x05;
const CONTROL: usize = 2;
const ADDRESS: usize = 4;

// The fields of Message Control.
const ENABLE: u16 = 1 << 0;
const MULTIPLE_MESSAGE_CAPABLE: u16 = 7 << 1;
const MULTIPLE_MESSAGE_ENABLE: u16 = 7 << 4;
const HAS_64_BIT_ADDRESS: u16 = 1 << 7;
const HAS_PER_VECTOR_MASKING: u16 = 1 << 8;

/// All offsets are in the configuration space.
pub struct VfioMsi {
    pub capability: Range<usize>,
    data_offset: usize,
    /// The pending bits follow the mask bits.
    mask_offset: Option<usize>,
    irqfds: Vec<Irqfd>,
    enabled_vectors: usize,
}

/// Decodes one of the two "multiple message" fields, which hold a logarithm.
fn vector_count(control: u16, field: u16) -> usize {
    1 << ((control & field) >> field.trailing_zeros()).min(5)
}

impl VfioMsi {
    /// Gives `space` an MSI capability like that in the `physical` one, if that has any.
    pub fn new(physical: &[u8; SIZE], space: &mut ConfigSpace) -> io::Result<Option<Self>> {
        let Some(start) = find_capability(physical, CAPABILITY_ID, ADDRESS) else {
            return Ok(None);
        };
        let control =
            u16::from_le_bytes([physical[start + CONTROL], physical[start + CONTROL + 1]])
                & (MULTIPLE_MESSAGE_CAPABLE | HAS_64_BIT_ADDRESS | HAS_PER_VECTOR_MASKING);
        let address_len = if control & HAS_64_BIT_ADDRESS == 0 { 4 } else { 8 };
        let data_offset = start + ADDRESS + address_len;
        let mask_offset = (control & HAS_PER_VECTOR_MASKING != 0).then_some(data_offset + 4);
        let capability = start..mask_offset.map_or(data_offset + 2, |offset| offset + 8);
        if capability.end > SIZE {
            return Err(io::Error::other("its MSI capability is cut short"));
        }
        space.set(start, &physical[start..start + CONTROL]);
        space.set(start + CONTROL, &control.to_le_bytes());
        space.set_writable(start + CONTROL, &(ENABLE | MULTIPLE_MESSAGE_ENABLE).to_le_bytes());
        space.set_writable(start + ADDRESS, &(!3u64).to_le_bytes()[..address_len]);
        space.set_writable(data_offset, &[0xff; 2]);
        let vectors = vector_count(control, MULTIPLE_MESSAGE_CAPABLE);
        if let Some(offset) = mask_offset {
            space.set_writable(offset, &(u32::MAX >> (32 - vectors)).to_le_bytes());
        }
        let irqfds = (0..vectors).map(|_| Irqfd::new()).collect::<io::Result<_>>()?;
        Ok(Some(Self { capability, data_offset, mask_offset, irqfds, enabled_vectors: 0 }))
    }

    /// Applies the capability after a configuration write.
    pub fn update(&mut self, space: &ConfigSpace, hypervisor: &dyn Hypervisor) {
        let control = u16::from_le_bytes(space.get(self.capability.start + CONTROL));
        self.enabled_vectors = match control & ENABLE {
            0 => 0,
            _ => vector_count(control, MULTIPLE_MESSAGE_ENABLE).min(self.irqfds.len()),
        };
        let address_offset = self.capability.start + ADDRESS;
        let mut address = [0; 8];
        space.read(address_offset, &mut address[..self.data_offset - address_offset]);
        let address = u64::from_le_bytes(address);
        let data = u32::from(u16::from_le_bytes(space.get(self.data_offset)));
        let mask = self.mask_offset.map_or(0, |offset| u32::from_le_bytes(space.get(offset)));
        let enabled = self.enabled_vectors as u32;
        for (vector, irqfd) in (0..).zip(&mut self.irqfds) {
            let is_unmasked = vector < enabled && mask >> vector & 1 == 0;
            // The vector's number replaces the low bits of the data.
            let message = || MsiMessage { address, data: data & !(enabled - 1) | vector };
            irqfd.route(hypervisor, is_unmasked.then(message));
        }
    }

    pub fn update_pending_bits(&self, space: &mut ConfigSpace) {
        let Some(mask_offset) = self.mask_offset else { return };
        let mut pending = 0u32;
        for (vector, irqfd) in self.irqfds.iter().enumerate() {
            pending |= u32::from(irqfd.is_pending()) << vector;
        }
        space.set(mask_offset + 4, &pending.to_le_bytes());
    }

    pub fn enabled_events(&self) -> Vec<Arc<EventFd>> {
        self.irqfds[..self.enabled_vectors].iter().map(|irqfd| irqfd.event.clone()).collect()
    }
}
