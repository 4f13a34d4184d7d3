//! Adds devices to a running VM, and removes them.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use ringlet_bus::pci::device_and_function;

use super::handle::Vm;
use super::supervisor::{NewDevice, Request, device_event_sink};
use crate::config::{Device, Disk};
use crate::device_manager::{DeviceOpener, check_threads_available};
use crate::error::{Error, Result};

const EJECT_TIMEOUT: Duration = Duration::from_secs(30);

/// A device that was [added](Vm::add_device).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plugged {
    /// The device's id.
    pub id: String,
    /// The device's PCI address, as Linux writes it: `0000:00:05.0`.
    pub bdf: String,
}

impl Vm {
    /// Gives the guest another device, which it finds a moment after it next runs. The VM needs
    /// [`hotplug`](crate::VmBuilder::hotplug). After an error, nothing has changed.
    ///
    /// The guest itself must mount a share or configure a network.
    pub fn add_device(&self, device: impl Into<Device>) -> Result<Plugged> {
        let mut device_config = device.into();
        let _one_at_a_time = self.hotplug_lock.lock();
        self.check_not_ended()?;
        let config = self.shared.config.lock().clone();
        config.check_hotplug()?;
        config.check_pluggable(&device_config)?;
        let id = config.admit(&mut device_config)?;

        let placement = self.shared.placement.lock().clone();
        let mut opener =
            DeviceOpener::new(&config, placement, device_event_sink(self.requests.clone()));
        opener.rate_limiters = self.rate_limiters.clone();
        self.threads.enter(|| opener.add_any(&mut device_config))?;
        let (slot, device) = opener.devices.pop_first().expect("one was added");
        check_threads_available(&device)?;

        let placement = opener.placement.devices[&id].clone();
        let new = NewDevice { config: device_config, device, placement, vsock: opener.vsock };
        self.ask(|reply| Request::AddDevice(Box::new(new), reply))??;
        let (device, function) = device_and_function(slot);
        Ok(Plugged { id, bdf: format!("0000:00:{device:02x}.{function}") })
    }

    /// Like [`add_device`](Self::add_device), for a disk that can't be removed. Eight such disks take
    /// the room of one other device, since they are functions of one PCI device.
    pub fn add_permanent_disk(&self, disk: Disk) -> Result<Plugged> {
        self.add_device(Disk { is_permanent: true, ..disk })
    }

    /// Asks the guest to eject the device `id`, and returns once the device's files are closed. The guest
    /// should have unmounted it.
    ///
    /// After 30 seconds this fails with [`Error::DeviceKept`]. The device is then removed when the
    /// guest does eject it, or reboots. An [event](Self::events) reports that.
    pub fn remove_device(&self, id: &str) -> Result<()> {
        let (reply, result) = mpsc::channel();
        drop(self.requests.send(Request::RemoveDevice(id.into(), reply)));
        result.recv_timeout(EJECT_TIMEOUT).map_err(|error| match error {
            RecvTimeoutError::Timeout => Error::DeviceKept { id: id.into() },
            RecvTimeoutError::Disconnected => self.disconnect_error(),
        })?
    }
}
