//! What one front end has set up, and the device's workers on it.
//!
//! A front end may change anything at any time. So each change takes the rings that it concerns
//! from their workers, and gives them back if they are still complete.

use std::io;
use std::net::Shutdown;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use parking_lot::Mutex;
use ringlet_devices::{Activation, Fault, QueueSetup, Running};
use ringlet_state::device::DeviceState;
use ringlet_sys::event;
use ringlet_sys::event::EventFd;
use ringlet_virtqueue::{Memory, Position, RingConfig, features};
use rustix::io::ioctl_fionbio;
use vhost::vhost_user::Backend as Channel;
use virtio_bindings::virtio_ids::{VIRTIO_ID_FS, VIRTIO_ID_NET};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};

use super::Backend;
use super::regions::RemoteRegions;
use crate::{PROTOCOL_FEATURES, RESUMES_FROM_JOURNAL, TAKES_REGION_ADDRESS};

#[derive(Clone, Default)]
pub(super) struct Ring {
    pub(super) config: RingConfig,
    pub(super) kick: Option<Arc<EventFd>>,
    pub(super) call: Option<Arc<EventFd>>,
    enabled: bool,
    base: u16,
    /// The base as the front end last set it.
    given_base: u16,
    /// Whether the front end has stopped the ring, and been told `base`.
    stopped: bool,
    /// Whether it ever has, and so knows where the ring stands.
    has_been_stopped: bool,
}

pub(super) struct Session {
    running: Option<Running>,
    backend: Backend,
    connection: UnixStream,
    features: u64,
    memory: Option<Memory>,
    regions: Option<Arc<RemoteRegions>>,
    rings: Vec<Ring>,
    error_events: Arc<Mutex<Vec<Option<OwnedFd>>>>,
    /// Why the connection was closed from this side.
    pub(super) failure: Option<io::Error>,
}

impl Session {
    pub(super) fn new(backend: Backend, connection: UnixStream) -> Self {
        let queues = backend.device.queue_sizes().len();
        Self {
            running: None,
            backend,
            connection,
            features: 0,
            memory: None,
            regions: None,
            rings: vec![Ring::default(); queues],
            error_events: Arc::new(Mutex::new((0..queues).map(|_| None).collect())),
            failure: None,
        }
    }

    pub(super) fn set_features(&mut self, features: u64) {
        // QEMU repeats this for each pair of a network card's queues.
        if features != self.features {
            self.change_all(|session| (session.features, session.running) = (features, None));
        }
    }

    pub(super) fn set_memory(&mut self, mapping: GuestMemoryMmap) -> io::Result<()> {
        for region in mapping.iter() {
            // Touching a mapping beyond the end of its file would raise SIGBUS.
            let source = region.file_offset().expect("the crate maps only files");
            let file = source.file().metadata()?;
            if file.is_file() && file.len().saturating_sub(source.start()) < region.len() {
                return Err(io::Error::other("a region of memory is larger than its file"));
            }
        }
        let memory = Memory::new(mapping);
        // Any program in the guest can write from another device's DAX window to a file.
        if self.backend.device.id() == VIRTIO_ID_FS {
            memory.set_incomplete();
        }
        self.regions.iter().for_each(|regions| regions.add_to(&memory));
        self.change_all(|session| {
            session.running.iter_mut().for_each(|running| running.set_memory(memory.clone()));
            session.memory = Some(memory);
        });
        Ok(())
    }

    /// Takes effect when the device next starts.
    pub(super) fn set_channel(&mut self, channel: Channel) {
        match RemoteRegions::new(channel, &self.backend.device.regions()) {
            Ok(regions) => self.regions = Some(Arc::new(regions)),
            Err(error) => self.fail(format!("can't reserve the device's regions: {error}")),
        }
    }

    pub(super) fn set_region_address(&mut self, address: u64) {
        if let Some(regions) = &self.regions {
            regions.set_address(address);
            self.memory.iter().for_each(|memory| regions.add_to(memory));
        }
    }

    fn fail(&mut self, cause: String) {
        self.failure = Some(io::Error::other(cause));
        let _ = self.connection.shutdown(Shutdown::Both);
    }

    pub(super) fn reset(&mut self) {
        (0..self.rings.len()).for_each(|index| self.stop_ring(index));
        self.running = None;
    }

    pub(super) fn set_error_event(&mut self, index: usize, event: Option<OwnedFd>) {
        self.error_events.lock()[index] = event.filter(|it| ioctl_fionbio(it, true).is_ok());
    }

    pub(super) fn set_enabled(&mut self, index: usize, enabled: bool) {
        if enabled != self.rings[index].enabled {
            self.change_ring(index, |ring| ring.enabled = enabled);
        }
    }

    pub(super) fn base(&self, index: usize) -> u16 {
        self.rings[index].base
    }

    pub(super) fn set_base(&mut self, index: usize, base: u16) {
        // Most front ends announce no reset. But after a mere pause, a ring goes on where it stopped.
        if self.rings[index].stopped && self.rings[index].base != base {
            self.change_all(|session| {
                session.running = None;
                session.rings.iter_mut().for_each(|ring| ring.stopped = false);
            });
        }
        self.change_ring(index, |ring| {
            (ring.base, ring.given_base, ring.stopped) = (base, base, false)
        });
    }

    pub(super) fn stop_ring(&mut self, index: usize) {
        let was_started = self.rings[index].kick.is_some();
        self.change_ring(index, |ring| {
            (ring.kick, ring.stopped, ring.has_been_stopped) = (None, true, true)
        });
        if let Some(journal) = self.backend.journal.as_ref().filter(|_| was_started) {
            journal.of_queue(index).clear();
        }
    }

    pub(super) fn change_ring(&mut self, index: usize, change: impl FnOnce(&mut Ring)) {
        self.change(index..index + 1, |session| change(&mut session.rings[index]));
    }

    fn change_all(&mut self, change: impl FnOnce(&mut Self)) {
        self.change(0..self.rings.len(), change);
    }

    fn change(&mut self, rings: Range<usize>, change: impl FnOnce(&mut Self)) {
        for index in rings.clone() {
            let setup = self.running.as_mut().and_then(|running| running.remove_queue(index));
            if let Some(position) = setup.and_then(|setup| setup.position) {
                self.rings[index].base = position.next_available;
            }
        }
        change(self);
        for index in rings {
            if let Err(fault) = self.start_ring(index) {
                self.fail(format!("queue {index} can't start: {fault}"));
            }
        }
    }

    /// The state of a device whose rings are stopped.
    pub(super) fn save(&self) -> io::Result<Vec<u8>> {
        self.running.as_ref().map_or(Ok(Vec::new()), Running::save)
    }

    /// Makes the device anew from a saved state. Its rings start afterwards.
    pub(super) fn load(&mut self, contents: Vec<u8>) -> io::Result<()> {
        let memory = self.memory.clone().filter(|_| self.rings.iter().all(|it| it.kick.is_none()));
        let memory = memory.ok_or(io::Error::other("it takes the memory, and stopped rings"))?;
        // Or the rings' new positions would pass for a reset.
        self.rings.iter_mut().for_each(|ring| ring.stopped = false);
        self.running = None;
        let running =
            self.start_device(&memory, Some(DeviceState { contents, ..Default::default() }));
        self.running = Some(running.map_err(io::Error::other)?);
        Ok(())
    }

    /// The device, without any queue yet.
    fn start_device(&self, memory: &Memory, saved: Option<DeviceState>) -> Result<Running, Fault> {
        let events = self.error_events.clone();
        let signal = |event: &OwnedFd| drop(event::signal(event));
        let activation = Activation {
            memory: memory.clone(),
            features: self.features
                & !(PROTOCOL_FEATURES | RESUMES_FROM_JOURNAL | TAKES_REGION_ADDRESS),
            queues: Vec::new(),
            mapper: self.regions.clone().map(|regions| regions as _),
            poll: self.backend.poll,
            on_fault: Arc::new(move |_| events.lock().iter().flatten().for_each(signal)),
            saved,
        };
        Running::start(&*self.backend.device, activation)
    }

    fn start_ring(&mut self, index: usize) -> Result<(), Fault> {
        let Ring { config, kick, call, enabled, base, given_base, has_been_stopped, .. } =
            self.rings[index].clone();
        let (Some(memory), Some(kick), true, None) = (&self.memory, kick, enabled, &self.failure)
        else {
            return Ok(());
        };
        if self.features & features::VERSION_1 == 0 {
            return Err(Fault::Driver("the driver is a legacy one, from before virtio 1.0"));
        }
        let interrupt = call.map_or_else(event::new, Ok)?;
        ioctl_fionbio(&interrupt, true).map_err(io::Error::from)?;
        let mut setup = QueueSetup::new(config, kick, interrupt.clone());
        setup.position = Some(Position { next_available: base, next_used: base });
        if let Some(file) = &self.backend.journal {
            let journal = setup.journal.insert(file.of_queue(index));
            journal.guest = identity(memory, config.descriptors)?;
            // A front end that relies on the journal discards nothing, and its base means nothing.
            let is_relied_on = self.features & RESUMES_FROM_JOURNAL != 0;
            let may_discard = self.backend.device.id() == VIRTIO_ID_NET && !is_relied_on;
            journal.required = is_relied_on && !has_been_stopped;
            journal.front_end = may_discard.then_some(given_base);
        }
        let running = match &mut self.running {
            Some(running) => running,
            None => self.running.insert(self.start_device(memory, None)?),
        };
        running.add_queue(index, setup)?;
        // A predecessor may have died between a completion and its interrupt.
        Ok(event::signal(interrupt)?)
    }
}

/// The device and inode of the file behind `address`.
fn identity(memory: &Memory, address: u64) -> Result<[u64; 2], Fault> {
    let source =
        memory.mapping().find_region(GuestAddress(address)).and_then(|it| it.file_offset());
    let file = source.ok_or(Fault::Driver("a ring is not in guest memory"))?.file().metadata()?;
    Ok([file.dev(), file.ino()])
}
