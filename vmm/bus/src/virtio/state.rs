//! Saves and restores what a driver has set up.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use ringlet_state::virtio as saved;
use ringlet_sys::{event, warn_limited};
use ringlet_virtqueue::RingConfig;
use virtio_bindings::virtio_ids::*;

use super::{DeviceFlags, QueueConfig, Selectors, State, Virtio};

fn save_queue(&QueueConfig { ring, is_enabled }: &QueueConfig) -> saved::Virtqueue {
    let addresses = [ring.descriptors, ring.driver_area, ring.device_area];
    saved::Virtqueue { size: ring.size, addresses, enabled: is_enabled }
}

fn restore_queue(&saved::Virtqueue { size, addresses, enabled }: &saved::Virtqueue) -> QueueConfig {
    let [descriptors, driver_area, device_area] = addresses;
    let ring = RingConfig { size, descriptors, driver_area, device_area };
    QueueConfig { ring, is_enabled: enabled }
}

impl Virtio {
    pub fn suspend(&mut self) -> io::Result<saved::Virtio> {
        let device = self.state.active.as_mut().map(|active| active.suspend()).transpose()?;
        let state = &self.state;
        Ok(saved::Virtio {
            status: state.status,
            device_feature_select: self.selectors.device_features,
            driver_feature_select: self.selectors.driver_features,
            driver_features: state.driver_features,
            queue_select: self.selectors.queue,
            queues: state.queues.iter().map(save_queue).collect(),
            needs_reset: state.flags.needs_reset.load(SeqCst),
            config_changed: state.flags.config_changed.load(SeqCst),
            config_generation: state.flags.config_generation.load(SeqCst),
            device_config: self.device_config(),
            msix: None,
            device,
        })
    }

    pub fn resume(&mut self) {
        if let Some(active) = &mut self.state.active
            && let Err(fault) = active.resume()
        {
            warn_limited!("a virtio device of type {} can't resume: {fault}", self.offer.id);
            self.needs_reset_notifier()();
        }
    }

    /// See [`Active::follow_dirty_log`](ringlet_devices::Active::follow_dirty_log).
    pub fn follow_dirty_log(&mut self) -> io::Result<()> {
        let Some(active) = &mut self.state.active else { return Ok(()) };
        active.follow_dirty_log().map_err(io::Error::other)
    }

    /// The error for a device that differs from the one in the snapshot.
    pub fn mismatch(&self) -> io::Error {
        let (name, properties) = match self.offer.id {
            VIRTIO_ID_BLOCK => ("a disk", "size, queues and write access"),
            VIRTIO_ID_NET => ("a network card", "address, MTU, queues and offloads"),
            VIRTIO_ID_FS => ("a share", "tag, queues, DAX window and cache mode"),
            VIRTIO_ID_PMEM => ("a pmem image", "size"),
            VIRTIO_ID_VSOCK => ("the vsock device", "CID"),
            _ => ("a device", "options"),
        };
        io::Error::other(format!(
            "{name} differs from the one that the guest knows; give it the same {properties}"
        ))
    }

    fn may_config_change(&self) -> bool {
        self.device.live_config().is_some_and(|config| config.may_change_at_restore())
    }

    /// Whether the device still has all that the saved driver relies on.
    fn is_compatible(&self, saved: &saved::Virtio) -> bool {
        let is_running = saved.device.is_some();
        let lacks_features = is_running && saved.driver_features & !self.offer.features != 0;
        let has_same_config = if self.may_config_change() {
            saved.device_config.len() <= self.offer.config.len()
        } else {
            // The fields that a later release appends are beyond what the driver reads.
            self.offer.config.starts_with(&saved.device_config)
        };
        !lacks_features && has_same_config && saved.queues.len() == self.offer.queue_sizes.len()
    }

    /// The device itself stays stopped until [`restart_device`](Self::restart_device).
    pub fn restore_registers(&mut self, saved: &saved::Virtio) -> io::Result<()> {
        if !self.is_compatible(saved) {
            return Err(self.mismatch());
        }
        self.offer.config.truncate(saved.device_config.len());
        self.selectors = Selectors {
            device_features: saved.device_feature_select,
            driver_features: saved.driver_feature_select,
            queue: saved.queue_select,
        };
        self.state = State {
            active: None,
            status: saved.status,
            driver_features: saved.driver_features,
            queues: saved.queues.iter().map(restore_queue).collect(),
            flags: Arc::new(DeviceFlags {
                needs_reset: saved.needs_reset.into(),
                config_changed: saved.config_changed.into(),
                config_generation: saved.config_generation.into(),
            }),
        };
        self.reset_device_config();
        // Byte by byte, since the device accepts only those that a driver may write.
        for (offset, byte) in saved.device_config.chunks(1).enumerate() {
            self.write_device_config(offset, byte);
        }
        Ok(())
    }

    /// Shows a configuration change, if the device is one whose configuration may have changed
    /// since the snapshot. A driver with a single interrupt learns of that in no other way.
    pub fn show_possible_config_change(&self) {
        self.state.flags.config_changed.fetch_or(self.may_config_change(), SeqCst);
    }

    /// Starts the device where it stopped, if it was running.
    pub fn restart_device(&mut self, saved: &saved::Virtio) -> io::Result<()> {
        let Some(device) = saved.device.clone() else { return Ok(()) };
        let active = self.device.activate(self.activation().after(device));
        self.state.active = Some(active.map_err(io::Error::other)?);
        // An interrupt may have been in flight, and a spurious one for a queue does no harm. A spurious
        // configuration interrupt crashes the console driver of Linux 6.1.
        if saved.config_changed || self.may_config_change() {
            event::signal(&self.interrupts.config)?;
        }
        let queues = self.state.queues.iter().zip(&self.interrupts.queues);
        queues.filter(|(queue, _)| queue.is_enabled).try_for_each(|(_, irqfd)| event::signal(irqfd))
    }
}
