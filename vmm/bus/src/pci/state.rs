//! Saves and restores the bus.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use ringlet_state::{malformed, pci as saved};

use super::{PciBus, PciFunction};

fn suspend_function(function: &mut dyn PciFunction) -> io::Result<saved::Function> {
    let config_space = function.config_space().as_bytes().to_vec();
    Ok(saved::Function { config_space, virtio: function.suspend()? })
}

impl PciBus {
    /// Stops every device, and returns the state. Call [`resume`](Self::resume) even after an error.
    pub fn suspend(&self) -> io::Result<saved::Bus> {
        let functions = self.all_slots().filter_map(|slot| slot.with_function(suspend_function));
        Ok(saved::Bus {
            config_address: self.config_address.load(Relaxed),
            functions: functions.collect::<io::Result<_>>()?,
            pending_hotplug: self.hotplug.save(),
        })
    }

    /// Restarts the devices.
    pub fn resume(&self) {
        for slot in self.all_slots() {
            slot.with_function(|function| function.resume());
        }
    }

    /// Has every device mark its writes in the dirty log that guest memory has now, if any.
    pub fn follow_dirty_log(&self) -> io::Result<()> {
        let slots = self.all_slots();
        let results =
            slots.filter_map(|slot| slot.with_function(|function| function.follow_dirty_log()));
        // One device's failure must not leave the others logging.
        results.fold(Ok(()), Result::and)
    }

    /// Gives a saved state to a bus that has the same devices in the same slots.
    pub fn restore(&self, state: &saved::Bus) -> io::Result<()> {
        let occupied = self.all_slots().filter(|slot| slot.function.lock().is_some());
        if occupied.clone().count() != state.functions.len() {
            return Err(malformed("it has other devices than it lists"));
        }
        self.config_address.store(state.config_address, Relaxed);
        self.hotplug.restore(state.pending_hotplug);
        let mut slots: Vec<_> = occupied.zip(&state.functions).collect();
        // Shared memory regions come first, since other devices' requests may point into them.
        slots.sort_by_key(|(slot, _)| {
            slot.with_function(|function| !function.config_space().has_prefetchable_bar())
        });
        for (slot, saved) in slots {
            let restored = slot.with_function(|function| {
                function.restore(saved).map(|()| slot.update_bars(function))
            });
            restored.transpose()?;
        }
        Ok(())
    }
}
