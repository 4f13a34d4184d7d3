//! What a driver has set up, in a snapshot.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use ringlet_state::device::DeviceState;
use ringlet_sys::warn_limited;
use ringlet_virtqueue::RingConfig;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::*;

use super::{Common, Health, State};
use crate::pci::msix::MsixState;

#[derive(Deserialize, Serialize)]
pub struct VirtioState {
    status: u8,
    device_feature_select: u32,
    driver_feature_select: u32,
    features: u64,
    queue_select: u16,
    queues: Vec<QueueState>,
    needs_reset: bool,
    config_changed: bool,
    config_generation: u8,
    #[serde(with = "serde_bytes")]
    config: Vec<u8>,
    msix: MsixState,
    /// Unless the driver has yet to start it.
    device: Option<DeviceState>,
}

#[derive(Deserialize, Serialize)]
struct QueueState {
    size: u16,
    /// The descriptors, the driver's area and the device's.
    addresses: [u64; 3],
    enabled: bool,
}

impl Common {
    pub fn suspend(&mut self) -> io::Result<VirtioState> {
        let device = self.state.running.as_mut().map(|it| it.suspend()).transpose()?;
        let (state, health) = (&self.state, &self.state.health);
        let queues = state.queues.iter().map(|&(ring, enabled)| {
            let addresses = [ring.descriptors, ring.driver_area, ring.device_area];
            QueueState { size: ring.size, addresses, enabled }
        });
        Ok(VirtioState {
            status: state.status,
            device_feature_select: state.device_feature_select,
            driver_feature_select: state.driver_feature_select,
            features: state.accepted,
            queue_select: state.queue_select,
            queues: queues.collect(),
            needs_reset: health.needs_reset.load(SeqCst),
            config_changed: health.config_changed.load(SeqCst),
            config_generation: health.config_generation.load(SeqCst),
            config: self.device.live_config().map_or(self.offer.config.clone(), |it| it.read()),
            msix: self.msix.save(),
            device,
        })
    }

    pub fn resume(&mut self) {
        if let Some(Err(fault)) = self.state.running.as_mut().map(|it| it.resume()) {
            warn_limited!("a virtio device of type {} can't go on: {fault}", self.offer.id);
            self.fault_report()();
        }
    }

    /// The error for a device that is not what the guest knows.
    pub fn mismatch(&self) -> io::Error {
        let (name, traits) = match self.offer.id {
            VIRTIO_ID_BLOCK => ("a disk", "size, queues and write access"),
            VIRTIO_ID_NET => ("a network card", "address, MTU, queues and offloads"),
            VIRTIO_ID_FS => ("a share", "tag, queues, DAX window and cache mode"),
            VIRTIO_ID_PMEM => ("a pmem image", "size"),
            VIRTIO_ID_VSOCK => ("the vsock device", "CID"),
            _ => ("a device", "options"),
        };
        io::Error::other(format!(
            "{name} differs from the one that the guest knows; give it the same {traits}"
        ))
    }

    /// Takes up the registers. Nothing runs yet.
    pub fn restore(&mut self, saved: &VirtioState) -> io::Result<()> {
        let live_config = self.device.live_config();
        if saved.features & !self.offer.features != 0 && saved.device.is_some()
            || saved.queues.len() != self.offer.queue_sizes.len()
            || live_config.is_none() && saved.config != self.offer.config
        {
            return Err(self.mismatch());
        }
        let queues = saved.queues.iter().map(|&QueueState { size, addresses, enabled }| {
            let [descriptors, driver_area, device_area] = addresses;
            (RingConfig { size, descriptors, driver_area, device_area }, enabled)
        });
        self.state = State {
            running: None,
            status: saved.status,
            device_feature_select: saved.device_feature_select,
            driver_feature_select: saved.driver_feature_select,
            accepted: saved.features,
            queue_select: saved.queue_select,
            queues: queues.collect(),
            health: Arc::new(Health {
                needs_reset: saved.needs_reset.into(),
                config_changed: saved.config_changed.into(),
                config_generation: saved.config_generation.into(),
            }),
        };
        self.reset_config();
        // The device takes those bytes that are the driver's to write.
        for (offset, byte) in saved.config.chunks(1).enumerate() {
            live_config.inspect(|config| config.write(offset, byte));
        }
        self.msix.restore(&saved.msix)
    }

    /// Starts the device where it stopped.
    pub fn go_on(&mut self, saved: &VirtioState) -> io::Result<()> {
        let Some(device) = saved.device.clone() else { return Ok(()) };
        let running = self.device.activate(self.activation().after(device));
        self.state.running = Some(running.map_err(io::Error::other)?);
        // An interrupt may have been on its way, and one too many does no harm.
        self.msix.signal_all()
    }
}
