//! Adds devices to a running VM, and takes them away.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use crate::devices::Devices;
use crate::supervisor::{Arrival, Order};
use crate::{Device, Error, Result, Vm};

/// How long a guest has to let go of a device.
const PATIENCE: Duration = Duration::from_secs(30);

/// A device that was [added](Vm::add_device).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plugged {
    /// Its id.
    pub id: String,
    /// Its PCI address, as Linux writes it: `0000:00:05.0`.
    pub bdf: String,
}

impl Vm {
    /// Gives the guest another device, which it finds a moment after it next runs. The VM needs
    /// [`hotplug`](crate::VmBuilder::hotplug). After an error, nothing has changed.
    ///
    /// Mounting a share and setting a network up are then the guest's tasks.
    pub fn add_device(&self, device: impl Into<Device>) -> Result<Plugged> {
        let (mut device, _one_at_a_time) = (device.into(), self.plugging.lock());
        self.check_not_ended()?;
        let config = self.shared.config.lock().clone();
        config.check_hotplug().and_then(|()| config.check_late_arrival(&device))?;
        let id = config.admit(&mut device)?;
        let mut devices = Devices::new(&config, self.orders.clone());
        self.threads.enter(|| devices.add_any(&mut device))?;
        let (_, attached) = devices.attached.pop_first().expect("one was added");
        let place = devices.places[&id].clone();
        let bdf = format!("0000:00:{:02x}.0", place.slot);
        let arrival = Arrival { device, attached, place, vsock: devices.vsock };
        self.ask(|reply| Order::Plug(arrival.into(), reply))??;
        Ok(Plugged { id, bdf })
    }

    /// Asks the guest to let go of the device `id`, and returns once its files are closed. The guest
    /// should have unmounted it.
    ///
    /// After 30 seconds this fails with [`Error::DeviceKept`]. The device then goes when the guest
    /// gets round to it or reboots, which the [events](Self::events) tell.
    pub fn remove_device(&self, id: &str) -> Result<()> {
        let (done, outcome) = mpsc::channel();
        drop(self.orders.send(Order::Unplug(id.into(), done)));
        outcome.recv_timeout(PATIENCE).map_err(|error| match error {
            RecvTimeoutError::Timeout => Error::DeviceKept { id: id.into() },
            RecvTimeoutError::Disconnected => self.shared.ending.explain(),
        })?
    }
}
