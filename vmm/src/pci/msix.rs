//! MSI-X: the table, and the eventfds that raise its vectors.

use std::io;
use std::sync::Arc;

use ringlet_sys::event;
use ringlet_sys::event::EventFd;
use serde::{Deserialize, Serialize};

use super::config_space::ConfigSpace;
use super::interrupt::Interrupt;
use super::{MsiMessage, Wiring, read_registers};

pub const NO_VECTOR: u16 = 0xffff;

pub const CAPABILITY_ID: u8 = 0x11;
const CONTROL_ENABLED: u16 = 1 << 15;
const CONTROL_ALL_MASKED: u16 = 1 << 14;
pub const ENTRY_SIZE: usize = 16;
/// The address, the data, and a set mask bit.
const MASKED_ENTRY: u128 = 1 << 96;

struct Source {
    interrupt: Interrupt,
    vector: u16,
}

pub struct Msix {
    wiring: Arc<dyn Wiring>,
    capability: usize,
    control: u16,
    table: Vec<[u8; ENTRY_SIZE]>,
    sources: Vec<Source>,
}

#[derive(Deserialize, Serialize)]
pub struct MsixState {
    #[serde(with = "serde_bytes")]
    table: Vec<u8>,
    /// Each source's.
    vectors: Vec<u16>,
}

impl Msix {
    /// Adds the capability for `count` vectors and as many sources. The table and the pending bits
    /// are at these offsets in the BAR.
    pub fn new(
        space: &mut ConfigSpace,
        count: u16,
        [table, pending]: [u32; 2],
        wiring: Arc<dyn Wiring>,
    ) -> io::Result<Self> {
        let body = [&(count - 1).to_le_bytes()[..], &table.to_le_bytes(), &pending.to_le_bytes()];
        let capability = space.add_capability(CAPABILITY_ID, &body.concat(), &[]);
        Self::at(space, capability, count, wiring)
    }

    /// Takes charge of a capability that is there already.
    pub fn at(
        space: &mut ConfigSpace,
        capability: usize,
        count: u16,
        wiring: Arc<dyn Wiring>,
    ) -> io::Result<Self> {
        space.allow(capability + 2, &(CONTROL_ENABLED | CONTROL_ALL_MASKED).to_le_bytes());
        let source = |_| Ok(Source { interrupt: Interrupt::new()?, vector: NO_VECTOR });
        Ok(Self {
            wiring,
            capability,
            control: 0,
            table: vec![MASKED_ENTRY.to_le_bytes(); count.into()],
            sources: (0..count).map(source).collect::<io::Result<_>>()?,
        })
    }

    /// Gives each source the vector of its own number.
    pub fn one_to_one(mut self) -> Self {
        (0..).zip(&mut self.sources).for_each(|(vector, source)| source.vector = vector);
        self
    }

    /// Every source's, if the guest has turned MSI-X on.
    pub fn events_in_use(&self) -> Vec<Arc<EventFd>> {
        let sources = self.sources.iter().filter(|_| self.control & CONTROL_ENABLED != 0);
        sources.map(|source| source.interrupt.event.clone()).collect()
    }

    pub fn event(&self, source: usize) -> Arc<EventFd> {
        self.sources[source].interrupt.event.clone()
    }

    pub fn vector(&self, source: usize) -> u16 {
        self.sources[source].vector
    }

    pub fn set_vector(&mut self, source: usize, vector: u16) {
        let exists = usize::from(vector) < self.table.len();
        self.sources[source].vector = if exists { vector } else { NO_VECTOR };
        self.rewire();
    }

    /// Takes every source off its vector, and forgets what is pending.
    pub fn clear_sources(&mut self) {
        for source in 0..self.sources.len() {
            self.set_vector(source, NO_VECTOR);
            event::take(&self.sources[source].interrupt.event);
        }
    }

    /// Follows a write to the configuration space.
    pub fn update_control(&mut self, space: &ConfigSpace) {
        self.control = u16::from_le_bytes(space.get(self.capability + 2));
        self.rewire();
    }

    pub fn read_table(&self, offset: usize, data: &mut [u8]) {
        read_registers(self.table.as_flattened(), offset, data);
    }

    pub fn write_table(&mut self, offset: usize, data: &[u8]) {
        if let Some(bytes) = self.table.as_flattened_mut().get_mut(offset..offset + data.len()) {
            bytes.copy_from_slice(data);
            self.rewire();
        }
    }

    pub fn read_pending(&self, offset: usize, data: &mut [u8]) {
        let mut bits = vec![0; self.table.len().div_ceil(8)];
        for source in self.sources.iter().filter(|source| source.vector != NO_VECTOR) {
            if source.interrupt.is_pending() {
                bits[usize::from(source.vector / 8)] |= 1 << (source.vector % 8);
            }
        }
        read_registers(&bits, offset, data);
    }

    pub fn save(&self) -> MsixState {
        let vectors = self.sources.iter().map(|source| source.vector).collect();
        MsixState { table: self.table.concat(), vectors }
    }

    /// Nothing is connected until [`update_control`](Self::update_control).
    pub fn restore(&mut self, MsixState { table, vectors }: &MsixState) -> io::Result<()> {
        if table.len() != self.table.len() * ENTRY_SIZE || vectors.len() != self.sources.len() {
            return Err(ringlet_state::malformed("an MSI-X table has another size"));
        }
        self.write_table(0, table);
        (0..).zip(vectors).for_each(|(source, &vector)| self.set_vector(source, vector));
        Ok(())
    }

    pub fn signal_all(&self) -> io::Result<()> {
        let mut used = self.sources.iter().filter(|source| source.vector != NO_VECTOR);
        used.try_for_each(|source| event::signal(&source.interrupt.event))
    }

    fn rewire(&mut self) {
        let live = self.control & (CONTROL_ENABLED | CONTROL_ALL_MASKED) == CONTROL_ENABLED;
        for source in &mut self.sources {
            let wanted = (self.table.get(usize::from(source.vector)))
                .map(|entry| u128::from_le_bytes(*entry))
                .filter(|entry| live && entry & MASKED_ENTRY == 0)
                .map(|entry| MsiMessage { address: entry as u64, data: (entry >> 64) as u32 });
            source.interrupt.connect(&*self.wiring, wanted);
        }
    }
}
