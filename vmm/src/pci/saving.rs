//! The bus in a snapshot.

use std::io;

use serde::{Deserialize, Serialize};

use super::virtio::VirtioState;
use super::{PciBus, REGISTERS, Relaxed, Slot};

#[derive(Deserialize, Serialize)]
pub struct BusState {
    config_address: u32,
    functions: Vec<FunctionState>,
}

#[derive(Deserialize, Serialize)]
struct FunctionState {
    #[serde(with = "serde_bytes")]
    config_space: Vec<u8>,
    virtio: Option<VirtioState>,
}

impl PciBus {
    /// Even after an error, [`resume`](Self::resume) must follow.
    pub fn suspend(&self) -> io::Result<BusState> {
        let functions = self.slots.iter().map(|slot| {
            let mut function = slot.function.lock();
            let config_space = function.config_space().save();
            Ok(FunctionState { config_space, virtio: function.suspend()? })
        });
        let functions = functions.collect::<io::Result<_>>()?;
        Ok(BusState { config_address: self.config_address.load(Relaxed), functions })
    }

    pub fn resume(&self) {
        self.slots.iter().for_each(|slot| slot.function.lock().resume());
    }

    pub fn restore(&self, state: &BusState) -> io::Result<()> {
        if state.functions.len() != self.slots.len() {
            return Err(ringlet_devices::state::malformed("it has other devices than it lists"));
        }
        self.config_address.store(state.config_address, Relaxed);
        let mut slots: Vec<(&Slot, _)> = self.slots.iter().zip(&state.functions).collect();
        // The others may have requests that point into a region.
        slots.sort_by_key(|(slot, _)| !slot.function.lock().config_space().has_regions());
        for (slot, FunctionState { config_space, virtio }) in slots {
            let mut function = slot.function.lock();
            function.restore(config_space, virtio.as_ref())?;
            *slot.decoded.write() = function.config_space().decoded(REGISTERS);
        }
        Ok(())
    }
}
