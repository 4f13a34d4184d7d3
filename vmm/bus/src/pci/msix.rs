//! MSI-X: the table, the pending bit array (PBA), and the irqfds that raise the vectors.

use std::io;
use std::sync::Arc;

use ringlet_state::{malformed, virtio as saved};
use ringlet_sys::event::{self, EventFd};

use super::config_space::ConfigSpace;
use super::irqfd::Irqfd;
use crate::bus::read_registers;
use crate::hypervisor::{Hypervisor, MsiMessage};

pub const CAPABILITY_ID: u8 = 0x11;
pub const ENTRY_SIZE: usize = 16;
const NO_VECTOR: u16 = 0xffff;

/// The offset of Message Control in the capability.
const CONTROL: usize = 2;
const CONTROL_ENABLE: u16 = 1 << 15;
const CONTROL_FUNCTION_MASK: u16 = 1 << 14;
/// In a table entry, the mask bit follows the 64-bit address and the 32-bit data.
const ENTRY_MASKED: u128 = 1 << 96;

/// Something that interrupts, such as a virtqueue. A virtio driver chooses each source's vector,
/// and sources may share one.
struct Source {
    irqfd: Irqfd,
    vector: u16,
}

pub struct Msix {
    hypervisor: Arc<dyn Hypervisor>,
    /// The capability's offset in the configuration space.
    capability: usize,
    control: u16,
    table: Vec<[u8; ENTRY_SIZE]>,
    sources: Vec<Source>,
}

impl Msix {
    /// Adds a capability with `count` vectors and as many sources. The table and the PBA are at the
    /// given offsets in BAR 0.
    pub fn add(
        space: &mut ConfigSpace,
        count: u16,
        [table, pba]: [u32; 2],
        hypervisor: Arc<dyn Hypervisor>,
    ) -> io::Result<Self> {
        let body = [&(count - 1).to_le_bytes()[..], &table.to_le_bytes(), &pba.to_le_bytes()];
        let capability = space.add_capability(CAPABILITY_ID, &body.concat(), &[]);
        Self::emulate(space, capability, count, hypervisor)
    }

    /// Emulates a capability that `space` already has.
    pub fn emulate(
        space: &mut ConfigSpace,
        capability: usize,
        count: u16,
        hypervisor: Arc<dyn Hypervisor>,
    ) -> io::Result<Self> {
        let writable = CONTROL_ENABLE | CONTROL_FUNCTION_MASK;
        space.set_writable(capability + CONTROL, &writable.to_le_bytes());
        let new_source = |_| Ok(Source { irqfd: Irqfd::new()?, vector: NO_VECTOR });
        Ok(Self {
            hypervisor,
            capability,
            control: 0,
            table: vec![ENTRY_MASKED.to_le_bytes(); count.into()],
            sources: (0..count).map(new_source).collect::<io::Result<_>>()?,
        })
    }

    /// Fixes source `n` to vector `n`, as in a physical device.
    pub fn with_fixed_vectors(mut self) -> Self {
        for (vector, source) in (0..).zip(&mut self.sources) {
            source.vector = vector;
        }
        self
    }

    /// The eventfd of every source, or none while MSI-X is disabled.
    pub fn enabled_events(&self) -> Vec<Arc<EventFd>> {
        if self.control & CONTROL_ENABLE == 0 {
            return Vec::new();
        }
        self.sources.iter().map(|source| source.irqfd.event.clone()).collect()
    }

    pub fn event(&self, source: usize) -> Arc<EventFd> {
        self.sources[source].irqfd.event.clone()
    }

    pub fn vector(&self, source: usize) -> u16 {
        self.sources[source].vector
    }

    pub fn set_vector(&mut self, source: usize, vector: u16) {
        let exists = usize::from(vector) < self.table.len();
        self.sources[source].vector = if exists { vector } else { NO_VECTOR };
        self.update_routes();
    }

    /// Takes every source off its vector, and drops pending interrupts.
    pub fn reset_sources(&mut self) {
        for source in 0..self.sources.len() {
            self.set_vector(source, NO_VECTOR);
            event::take(&self.sources[source].irqfd.event);
        }
    }

    /// Applies Message Control after a configuration write.
    pub fn update_control(&mut self, space: &ConfigSpace) {
        self.control = u16::from_le_bytes(space.get(self.capability + CONTROL));
        self.update_routes();
    }

    pub fn read_table(&self, offset: usize, data: &mut [u8]) {
        read_registers(self.table.as_flattened(), offset, data);
    }

    pub fn write_table(&mut self, offset: usize, data: &[u8]) {
        if let Some(bytes) = self.table.as_flattened_mut().get_mut(offset..offset + data.len()) {
            bytes.copy_from_slice(data);
            self.update_routes();
        }
    }

    fn sources_with_vector(&self) -> impl Iterator<Item = &Source> {
        self.sources.iter().filter(|source| source.vector != NO_VECTOR)
    }

    pub fn read_pba(&self, offset: usize, data: &mut [u8]) {
        let mut bits = vec![0; self.table.len().div_ceil(8)];
        for source in self.sources_with_vector() {
            if source.irqfd.is_pending() {
                bits[usize::from(source.vector / 8)] |= 1 << (source.vector % 8);
            }
        }
        read_registers(&bits, offset, data);
    }

    pub fn save(&self) -> saved::Msix {
        let vectors = self.sources.iter().map(|source| source.vector).collect();
        saved::Msix { table: self.table.concat(), vectors }
    }

    /// No irqfd is registered until [`update_control`](Self::update_control).
    pub fn restore(&mut self, saved::Msix { table, vectors }: &saved::Msix) -> io::Result<()> {
        if table.len() != self.table.len() * ENTRY_SIZE || vectors.len() != self.sources.len() {
            return Err(malformed("an MSI-X table has another size"));
        }
        self.write_table(0, table);
        for (source, &vector) in vectors.iter().enumerate() {
            self.set_vector(source, vector);
        }
        Ok(())
    }

    fn update_routes(&mut self) {
        let is_unmasked = self.control & (CONTROL_ENABLE | CONTROL_FUNCTION_MASK) == CONTROL_ENABLE;
        for source in &mut self.sources {
            let message = (self.table.get(usize::from(source.vector)))
                .map(|entry| u128::from_le_bytes(*entry))
                .filter(|entry| is_unmasked && entry & ENTRY_MASKED == 0)
                .map(|entry| MsiMessage { address: entry as u64, data: (entry >> 64) as u32 });
            source.irqfd.route(&*self.hypervisor, message);
        }
    }
}
