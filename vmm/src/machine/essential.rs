//! Ends a VM whose device stops for want of descriptors, threads or memory. Linux would not
//! notice that the device needs a reset, and would wait for it for good.

use std::sync::Arc;

use ringlet_devices::{Activation, Active, Description, Fault, GuestDevice, LiveConfig};
use ringlet_sys::resource_exhaustion;
use ringlet_virtqueue::Layout;

use super::{Report, Reporter};
use crate::Error;

pub struct Essential {
    pub device: Arc<dyn GuestDevice>,
    pub reporter: Reporter,
}

impl GuestDevice for Essential {
    fn describe(&self, ring: Layout) -> Description {
        self.device.describe(ring)
    }

    fn live_config(&self) -> Option<&dyn LiveConfig> {
        self.device.live_config()
    }

    fn activate(&self, activation: Activation) -> Result<Box<dyn Active>, Fault> {
        let (reporter, tell_driver) = (self.reporter.clone(), activation.on_fault.clone());
        let on_fault = Arc::new(move |fault: &Fault| {
            end_on_shortage(&reporter, fault);
            tell_driver(fault);
        });
        let active = self.device.activate(Activation { on_fault, ..activation });
        active.inspect_err(|fault| end_on_shortage(&self.reporter, fault))
    }
}

fn end_on_shortage(reporter: &Reporter, fault: &Fault) {
    if let Fault::Host(error) = fault
        && let Some(source) = resource_exhaustion(error)
    {
        reporter(Report::Ended(Err(Error::System { task: "keep a device running", source })));
    }
}
