//! The state that one frontend has set up, and the device's workers that run on it.
//!
//! A frontend may change any setting at any time. So each change first takes the affected
//! virtqueues from their workers, and afterwards restarts those that are fully set up.

use std::io;
use std::net::Shutdown;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use ringlet_devices::net::Discard;
use ringlet_devices::{Activation, Device, Fault, Handover, QueueSetup, Running};
use ringlet_state::device::DeviceState;
use ringlet_sys::event::{self, EventFd};
use ringlet_sys::{retry_while_busy, warn_limited};
use ringlet_virtqueue::{DirtyLog, Memory, Position, RingConfig, features};
use rustix::io::ioctl_fionbio;
use vhost::vhost_user::Backend as FrontendChannel;
use virtio_bindings::virtio_ids::{VIRTIO_ID_FS, VIRTIO_ID_NET};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};

use super::Backend;
use super::regions::RemoteRegions;
use crate::protocol::{LOG_ALL, PROTOCOL_FEATURES, RESUMES_FROM_JOURNAL, TAKES_REGION_ADDRESS};

/// How long to wait for the daemon that a guest has come from to release its locks.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Default)]
pub(super) struct VringState {
    pub(super) config: RingConfig,
    pub(super) kick: Option<Arc<EventFd>>,
    pub(super) call: Option<Arc<EventFd>>,
    enabled: bool,
    base: u16,
    /// The base that the frontend last set.
    given_base: u16,
    /// Whether the frontend has stopped the virtqueue with GET_VRING_BASE, and not set a base
    /// since.
    stopped: bool,
    /// Whether the frontend has ever stopped the virtqueue, and so knows its position.
    has_been_stopped: bool,
}

pub(super) struct Session {
    running: Option<Running>,
    /// Serves a network device's transmit virtqueues while they are disabled.
    discarding: Option<Running>,
    backend: Backend,
    connection: UnixStream,
    features: u64,
    memory: Option<Memory>,
    /// It is used while the features have `LOG_ALL`.
    dirty_log: Option<Arc<DirtyLog>>,
    regions: Option<Arc<RemoteRegions>>,
    rings: Vec<VringState>,
    error_events: Arc<Mutex<Vec<Option<OwnedFd>>>>,
    /// A state that came before the memory and the features, as QEMU sends it.
    unloaded: Option<DeviceState>,
    /// Whether the device has loaded a state, and has served no virtqueue since.
    is_only_loaded: bool,
    /// Why the stopped device can't go to another daemon.
    release_error: Option<String>,
    /// Why the backend closed the connection, if it did.
    pub(super) failure: Option<io::Error>,
}

impl Session {
    pub(super) fn new(backend: Backend, connection: UnixStream) -> Self {
        let queues = backend.device.queue_sizes().len();
        Self {
            running: None,
            discarding: None,
            backend,
            connection,
            features: 0,
            memory: None,
            dirty_log: None,
            regions: None,
            rings: vec![VringState::default(); queues],
            error_events: Arc::new(Mutex::new((0..queues).map(|_| None).collect())),
            unloaded: None,
            is_only_loaded: false,
            release_error: None,
            failure: None,
        }
    }

    pub(super) fn set_features(&mut self, features: u64) {
        // QEMU sends SET_FEATURES again for each queue pair of a network device.
        if features != self.features {
            self.change_all(|session| {
                if (features ^ session.features) & !LOG_ALL != 0 {
                    session.running = None;
                    session.discarding = None;
                }
                session.features = features;
            });
        }
    }

    pub(super) fn is_packed(&self) -> bool {
        self.features & features::PACKED != 0
    }

    fn is_logging(&self) -> bool {
        self.features & LOG_ALL != 0
    }

    pub(super) fn set_dirty_log(&mut self, log: DirtyLog) {
        self.change_all(|session| session.dirty_log = Some(log.into()));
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
        // Any guest program can write to a file from another device's DAX window, which this
        // process has not mapped.
        if self.backend.device.id() == VIRTIO_ID_FS {
            memory.set_incomplete();
        }
        if let Some(regions) = &self.regions {
            regions.add_to(&memory);
        }
        self.change_all(|session| {
            for running in session.running.iter_mut().chain(&mut session.discarding) {
                running.set_memory(memory.clone());
            }
            session.memory = Some(memory);
        });
        Ok(())
    }

    /// Takes effect when the device next starts.
    pub(super) fn set_channel(&mut self, channel: FrontendChannel) {
        match RemoteRegions::new(channel, &self.backend.device.regions()) {
            Ok(regions) => self.regions = Some(Arc::new(regions)),
            Err(error) => self.fail(format!("can't reserve the device's regions: {error}")),
        }
    }

    pub(super) fn set_region_address(&mut self, address: u64) {
        if let Some(regions) = &self.regions {
            regions.set_address(address);
            if let Some(memory) = &self.memory {
                regions.add_to(memory);
            }
        }
    }

    fn fail(&mut self, cause: String) {
        self.failure = Some(io::Error::other(cause));
        let _ = self.connection.shutdown(Shutdown::Both);
    }

    pub(super) fn reset(&mut self) {
        for index in 0..self.rings.len() {
            self.stop_ring(index);
        }
        self.running = None;
        self.unloaded = None;
    }

    pub(super) fn set_error_event(&mut self, index: usize, event: Option<OwnedFd>) {
        self.error_events.lock()[index] = event.filter(|fd| ioctl_fionbio(fd, true).is_ok());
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
        // Most frontends send no RESET_DEVICE. After a pause a virtqueue resumes at the base where
        // it stopped, so any other base means that the guest has reset the device.
        if self.rings[index].stopped && self.rings[index].base != base {
            self.change_all(|session| {
                session.running = None;
                for ring in &mut session.rings {
                    ring.stopped = false;
                }
            });
        }
        self.change_ring(index, |ring| {
            ring.base = base;
            ring.given_base = base;
            ring.stopped = false;
        });
    }

    pub(super) fn stop_ring(&mut self, index: usize) {
        let was_started = self.rings[index].kick.is_some();
        self.change_ring(index, |ring| {
            ring.kick = None;
            ring.stopped = true;
            ring.has_been_stopped = true;
        });
        if was_started && let Some(journal) = &self.backend.journal {
            journal.of_queue(index).clear();
        }
        // A frontend that stops a device while it logs is about to finish a migration.
        let is_stopped = self.rings.iter().all(|ring| ring.kick.is_none());
        if was_started && is_stopped && self.is_logging() {
            let released = self.hand_over(|device| device.release_to_daemon());
            self.release_error = released.err().map(|error| error.to_string());
        }
    }

    pub(super) fn change_ring(&mut self, index: usize, change: impl FnOnce(&mut VringState)) {
        self.change(index..index + 1, |session| change(&mut session.rings[index]));
    }

    fn change_all(&mut self, change: impl FnOnce(&mut Self)) {
        self.change(0..self.rings.len(), change);
    }

    /// Stops the virtqueues in `rings`, applies `change`, and restarts them.
    fn change(&mut self, rings: Range<usize>, change: impl FnOnce(&mut Self)) {
        for index in rings.clone() {
            let mut servers = self.running.iter_mut().chain(&mut self.discarding);
            let setup = servers.find_map(|running| running.remove_queue(index));
            if let Some(position) = setup.and_then(|setup| setup.position) {
                self.rings[index].base = position.next_available;
            }
        }
        change(self);
        if let Some(memory) = &self.memory {
            memory.set_dirty_log(self.dirty_log.clone().filter(|_| self.is_logging()));
        }
        for index in rings {
            if let Err(fault) = self.start_ring(index) {
                self.fail(format!("queue {index} can't start: {fault}"));
            }
        }
    }

    /// Saves the device's state. Its virtqueues must be stopped.
    pub(super) fn save(&self) -> io::Result<Vec<u8>> {
        if let Some(cause) = &self.release_error {
            return Err(io::Error::other(cause.clone()));
        }
        let unloaded = self.unloaded.as_ref().map(|state| state.contents.clone());
        self.running.as_ref().map_or(Ok(unloaded.unwrap_or_default()), Running::save)
    }

    /// Restarts the device from saved state. The frontend starts the virtqueues afterwards.
    pub(super) fn load(&mut self, contents: Vec<u8>) -> io::Result<()> {
        if self.rings.iter().any(|ring| ring.kick.is_some()) {
            return Err(io::Error::other("it takes stopped rings"));
        }
        // Otherwise `set_base` would take the restored positions for a reset.
        for ring in &mut self.rings {
            ring.stopped = false;
        }
        self.backend.device.handover().inspect(|device| device.keep_for_reload());
        self.running = None;
        self.acquire()?;
        self.is_only_loaded = true;
        self.unloaded = Some(DeviceState { contents, ..Default::default() });
        let Some(memory) = &self.memory else { return Ok(()) };
        let saved = self.unloaded.take();
        let running = self.start_device(&*self.backend.device, memory, saved);
        self.running = Some(running.map_err(io::Error::other)?);
        Ok(())
    }

    fn hand_over(&self, step: fn(&dyn Handover) -> io::Result<()>) -> io::Result<()> {
        self.backend.device.handover().map_or(Ok(()), step)
    }

    fn acquire(&self) -> io::Result<()> {
        retry_while_busy(LOCK_TIMEOUT, || self.hand_over(|device| device.acquire()))
    }

    /// Starts a device with no virtqueues yet.
    fn start_device(
        &self,
        device: &dyn Device,
        memory: &Memory,
        saved: Option<DeviceState>,
    ) -> Result<Running, Fault> {
        let events = self.error_events.clone();
        let signal = |event: &OwnedFd| drop(event::signal(event));
        let activation = Activation {
            memory: memory.clone(),
            features: self.features
                & !(PROTOCOL_FEATURES | LOG_ALL | RESUMES_FROM_JOURNAL | TAKES_REGION_ADDRESS),
            queues: Vec::new(),
            mapper: self.regions.clone().map(|regions| regions as _),
            poll: self.backend.poll,
            on_fault: Arc::new(move |_| events.lock().iter().flatten().for_each(signal)),
            saved,
            starts_suspended: false,
        };
        Running::start(device, activation)
    }

    /// Starts a virtqueue if it has a kick fd, and its part of guest memory is mapped.
    fn start_ring(&mut self, index: usize) -> Result<(), Fault> {
        let VringState { config, kick, call, enabled, base, given_base, has_been_stopped, .. } =
            self.rings[index].clone();
        let is_transmit = self.backend.device.id() == VIRTIO_ID_NET && index % 2 == 1;
        if !(enabled || is_transmit) || self.failure.is_some() {
            return Ok(());
        }
        let (Some(memory), Some(kick)) = (&self.memory, kick) else { return Ok(()) };
        // A frontend resizes a region by removing it and adding it again.
        if self.running.is_some()
            && !memory.mapping().address_in_range(GuestAddress(config.descriptors))
        {
            return Ok(());
        }
        if self.features & features::VERSION_1 == 0 {
            return Err(Fault::Driver("the driver is a legacy one, from before virtio 1.0"));
        }
        let interrupt = call.map_or_else(event::new, Ok)?;
        ioctl_fionbio(&interrupt, true).map_err(io::Error::from)?;
        let mut setup = QueueSetup::new(config, kick, interrupt.clone());
        setup.position = Some(Position { next_available: base, next_used: base });
        if let Some(file) = &self.backend.journal {
            let journal = setup.journal.insert(file.of_queue(index));
            journal.guest = memory_identity(memory, config.descriptors)?;
            // A frontend that relies on the journal discards no requests, and the base that it sets
            // is meaningless.
            let is_relied_on = self.features & RESUMES_FROM_JOURNAL != 0;
            let may_discard = self.backend.device.id() == VIRTIO_ID_NET && !is_relied_on;
            journal.required = is_relied_on && !has_been_stopped;
            journal.frontend_index = may_discard.then_some(given_base);
        }
        self.acquire()?;
        self.is_only_loaded = false;
        self.release_error = None;
        let running = match (enabled, &mut self.running, &mut self.discarding) {
            (true, Some(running), _) | (false, _, Some(running)) => running,
            (true, None, _) => {
                let saved = self.unloaded.take();
                self.running.insert(self.start_device(&*self.backend.device, memory, saved)?)
            }
            (false, _, None) => {
                let device = Discard { queues: self.rings.len() };
                self.discarding.insert(self.start_device(&device, memory, None)?)
            }
        };
        running.add_queue(index, setup)?;
        // The previous daemon may have died between publishing a completion and sending its
        // interrupt.
        Ok(event::signal(interrupt)?)
    }
}

/// A guest that was loaded but never ran here goes on at the daemon that it was to come from.
impl Drop for Session {
    fn drop(&mut self) {
        if self.is_only_loaded
            && let Err(error) = self.hand_over(|device| device.release())
        {
            warn_limited!("can't hand the device back to the other daemon: {error}");
        }
    }
}

/// The device and inode numbers of the file that backs the guest address `address`.
fn memory_identity(memory: &Memory, address: u64) -> Result<[u64; 2], Fault> {
    let source =
        memory.mapping().find_region(GuestAddress(address)).and_then(|region| region.file_offset());
    let file = source.ok_or(Fault::Driver("a ring is not in guest memory"))?.file().metadata()?;
    Ok([file.dev(), file.ino()])
}
