//! Keeps a migrated device from running until the guest is this process's.
//!
//! Before that the sender may yet go on, and must find its files, and in a local migration its memory,
//! as it has left them.

use std::sync::Arc;

use ringlet_devices::{Activation, Active, Description, Fault, GuestDevice, LiveConfig};
use ringlet_virtqueue::Layout;

/// A device that stays suspended after it has loaded a state.
pub struct HeldAfterLoad(pub Arc<dyn GuestDevice>);

impl GuestDevice for HeldAfterLoad {
    fn describe(&self, ring: Layout) -> Description {
        self.0.describe(ring)
    }

    fn live_config(&self) -> Option<&dyn LiveConfig> {
        self.0.live_config()
    }

    fn activate(&self, activation: Activation) -> Result<Box<dyn Active>, Fault> {
        self.0.activate(Activation { starts_suspended: activation.saved.is_some(), ..activation })
    }
}
