//! The bus in a snapshot.

use std::io;

use serde::{Deserialize, Serialize};

use super::virtio::VirtioState;
use super::{Function, PciBus, Relaxed};

#[derive(Deserialize, Serialize)]
pub struct BusState {
    config_address: u32,
    /// Of the slots that have one.
    functions: Vec<FunctionState>,
    #[serde(default)]
    hotplug_news: [u32; 2],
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
        let save = |function: &mut dyn Function| {
            let config_space = function.config_space().save();
            Ok(FunctionState { config_space, virtio: function.suspend()? })
        };
        Ok(BusState {
            config_address: self.config_address.load(Relaxed),
            functions: self
                .slots
                .iter()
                .filter_map(|it| it.with(save))
                .collect::<io::Result<_>>()?,
            hotplug_news: self.hotplug.news(),
        })
    }

    pub fn resume(&self) {
        self.slots.iter().for_each(|slot| _ = slot.with(|function| function.resume()));
    }

    pub fn restore(&self, state: &BusState) -> io::Result<()> {
        let slots: Vec<_> = self.slots.iter().filter(|it| it.function.lock().is_some()).collect();
        if state.functions.len() != slots.len() {
            return Err(ringlet_state::malformed("it has other devices than it lists"));
        }
        self.config_address.store(state.config_address, Relaxed);
        self.hotplug.restore(state.hotplug_news);
        let mut slots: Vec<_> = slots.into_iter().zip(&state.functions).collect();
        // The others may have requests that point into a region.
        slots.sort_by_key(|(slot, _)| slot.with(|it| !it.config_space().has_regions()));
        for (slot, FunctionState { config_space, virtio }) in slots {
            let restored = slot.with(|function| {
                function.restore(config_space, virtio.as_ref()).map(|()| slot.follow(function))
            });
            restored.transpose()?;
        }
        Ok(())
    }
}
