//! Turns a device's lack of file descriptors, threads or memory into an error.
//!
//! Linux ignores `DEVICE_NEEDS_RESET`, so a guest would wait for such a device for ever.

use std::sync::{Arc, RwLock};
use std::thread;

use ringlet_devices::{Activation, Active, Description, Fault, GuestDevice, LiveConfig};
use ringlet_sys::resource_exhaustion;
use ringlet_virtqueue::Layout;

use super::{Backend, OpenDevice};
use crate::error::{Context, Error, Result};

/// Ends the VM with an error.
pub type FatalErrorSink = Arc<dyn Fn(Error) + Send + Sync>;

/// A device that ends the VM when it runs into a limit of the host.
pub struct FatalOnExhaustion {
    pub device: Arc<dyn GuestDevice>,
    pub on_fatal_error: FatalErrorSink,
}

impl GuestDevice for FatalOnExhaustion {
    fn describe(&self, ring: Layout) -> Description {
        self.device.describe(ring)
    }

    fn live_config(&self) -> Option<&dyn LiveConfig> {
        self.device.live_config()
    }

    fn activate(&self, activation: Activation) -> Result<Box<dyn Active>, Fault> {
        let on_fatal_error = self.on_fatal_error.clone();
        let tell_driver = activation.on_fault.clone();
        let on_fault = Arc::new(move |fault: &Fault| {
            report_exhaustion(&on_fatal_error, fault);
            tell_driver(fault);
        });
        let active = self.device.activate(Activation { on_fault, ..activation });
        active.inspect_err(|fault| report_exhaustion(&self.on_fatal_error, fault))
    }
}

fn report_exhaustion(on_fatal_error: &FatalErrorSink, fault: &Fault) {
    if let Fault::Host(error) = fault
        && let Some(source) = resource_exhaustion(error)
    {
        on_fatal_error(Error::System { task: "keep a device running", source });
    }
}

/// Checks that the host's limits leave room for a worker on each of the device's queues.
///
/// Workers start only when the guest's driver is ready, and a failure then ends the VM. This lets
/// a hotplug fail instead, while its caller is still waiting.
pub fn check_threads_available(device: &OpenDevice) -> Result<()> {
    let Backend::Virtio(virtio) = &device.backend else { return Ok(()) };
    let queues = virtio.describe(Layout::Split).queue_sizes.len();
    let barrier = RwLock::new(());
    thread::scope(|scope| {
        // The threads wait for this guard, so that they all exist at once.
        let _all_started = barrier.write();
        for _ in 0..queues {
            let wait = || drop(barrier.read());
            let spawned = thread::Builder::new().spawn_scoped(scope, wait);
            spawned.map_err(|error| resource_exhaustion(&error).unwrap_or(error))?;
        }
        std::io::Result::Ok(())
    })
    .context("start the device's threads")
}
