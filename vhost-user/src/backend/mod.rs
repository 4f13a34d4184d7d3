//! The vhost-user backend: serves a device to a frontend.
//!
//! `vhost-user-backend` parses the messages and maps guest memory. Its virtqueues and worker
//! threads support only split rings, so they are not used. Messages about a virtqueue go to a
//! `Session` instead, which runs the device's own workers.

mod journal;
mod regions;
mod relay;
mod session;
mod transfer;
mod vring;

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

pub use journal::JournalFile;
use parking_lot::Mutex;
use ringlet_devices::Device;
use ringlet_sys::warn_limited;
use ringlet_virtqueue::Layout;
use session::Session;
use transfer::Transfer;
use vhost::vhost_user::message::{
    VhostTransferStateDirection as Direction, VhostTransferStatePhase, VhostUserShMemConfig,
};
use vhost::vhost_user::{
    Backend as FrontendChannel, Error as ProtocolError, VhostUserProtocolFeatures as Protocol,
};
use vhost_user_backend::{Error, VhostUserBackend, VhostUserDaemon};
use virtio_bindings::virtio_ids::{VIRTIO_ID_BLOCK, VIRTIO_ID_VSOCK};
use vm_memory::{GuestAddressSpace, GuestMemoryAtomic, GuestMemoryMmap};
use vmm_sys_util::epoll::EventSet;
use vring::Vring;

use crate::protocol::{
    LOG_ALL, PROTOCOL_FEATURES, REGION_ADDRESS, RESUMES_FROM_JOURNAL, TAKES_REGION_ADDRESS,
};

/// The largest ring that a frontend may ask for.
pub const MAX_RING_SIZE: u16 = 1024;

type AtomicMemory = GuestMemoryAtomic<GuestMemoryMmap>;

/// A device, and how to serve it.
#[derive(Clone)]
pub struct Backend {
    /// The device.
    pub device: Arc<dyn Device>,
    /// The longest that its workers poll.
    pub poll: Duration,
    /// The journal of requests in flight. Only a device with no other state can recover from one.
    pub journal: Option<Arc<JournalFile>>,
}

impl Backend {
    /// Serves the frontend at `connection` until it disconnects or `stop` becomes readable. The
    /// device is then reset, with no request in flight.
    pub fn serve(&self, connection: UnixStream, stop: BorrowedFd) -> io::Result<()> {
        let session = Arc::new(Mutex::new(Session::new(self.clone(), connection.try_clone()?)));
        let handler =
            Handler { backend: self.clone(), session: session.clone(), transfer: Arc::default() };
        let memory = AtomicMemory::new(GuestMemoryMmap::new());
        let failed = |error: Error| io::Error::other(error.to_string());
        let daemon = vring::with_session(&session, || {
            VhostUserDaemon::new("vhost-user".into(), handler, memory)
        });
        let mut daemon = daemon.map_err(failed)?;
        let (listener, inner) = relay::private_connection()?;
        daemon.start(&mut listener.into()).map_err(failed)?;

        let relayed = relay::run(&connection, inner, stop, &session);
        match daemon.wait() {
            Ok(()) | Err(Error::HandleRequest(ProtocolError::Disconnected)) => relayed?,
            Err(error) => return Err(failed(error)),
        }
        session.lock().failure.take().map_or(Ok(()), Err)
    }
}

#[derive(Clone)]
struct Handler {
    backend: Backend,
    session: Arc<Mutex<Session>>,
    transfer: Arc<Mutex<Option<Transfer>>>,
}

impl Handler {
    fn has_window(&self) -> bool {
        self.backend.device.regions().iter().any(|region| region.writable)
    }
}

impl VhostUserBackend for Handler {
    type Bitmap = ();
    type Vring = Vring;

    fn num_queues(&self) -> usize {
        self.backend.device.queue_sizes().len()
    }

    fn max_queue_size(&self) -> usize {
        MAX_RING_SIZE.into()
    }

    fn features(&self) -> u64 {
        let mut features = self.backend.device.features()
            | Layout::Packed.offered_features()
            | PROTOCOL_FEATURES
            | LOG_ALL;
        if self.backend.journal.is_some() {
            features |= RESUMES_FROM_JOURNAL;
        }
        if self.has_window() {
            features |= TAKES_REGION_ADDRESS;
        }
        features
    }

    fn acked_features(&self, features: u64) {
        self.session.lock().set_features(features);
    }

    fn protocol_features(&self) -> Protocol {
        let mut features = Protocol::MQ
            | Protocol::REPLY_ACK
            | Protocol::RESET_DEVICE
            | Protocol::DEVICE_STATE
            | Protocol::LOG_SHMFD
            | Protocol::CONFIGURE_MEM_SLOTS;
        // The VMM provides the other devices' configuration spaces, and QEMU warns if their backend
        // offers CONFIG.
        let has_config = matches!(self.backend.device.id(), VIRTIO_ID_BLOCK | VIRTIO_ID_VSOCK);
        features.set(Protocol::CONFIG, has_config);
        features.set(
            Protocol::SHMEM | Protocol::BACKEND_REQ,
            !self.backend.device.regions().is_empty(),
        );
        features
    }

    fn get_shmem_config(&self) -> io::Result<VhostUserShMemConfig> {
        let regions = self.backend.device.regions();
        let mut sizes = [0; 256];
        for region in &regions {
            sizes[usize::from(region.id)] = region.size;
        }
        Ok(VhostUserShMemConfig::new(regions.len() as u32, &sizes))
    }

    fn set_backend_req_fd(&self, channel: FrontendChannel) {
        self.session.lock().set_channel(channel);
    }

    fn set_config(&self, offset: u32, bytes: &[u8]) -> io::Result<()> {
        if let (REGION_ADDRESS, Ok(address)) = (offset, bytes.try_into()) {
            self.session.lock().set_region_address(u64::from_le_bytes(address));
        }
        Ok(())
    }

    fn reset_device(&self) {
        self.session.lock().reset();
    }

    fn set_device_state_fd(
        &self,
        direction: Direction,
        _: VhostTransferStatePhase,
        channel: File,
    ) -> io::Result<Option<File>> {
        let transfer = match direction {
            Direction::SAVE => {
                self.session.lock().save().and_then(|state| Transfer::send(state, channel))
            }
            Direction::LOAD => Transfer::receive(channel),
        };
        let transfer =
            transfer.inspect_err(|error| warn_limited!("can't save the device: {error}"));
        *self.transfer.lock() = Some(transfer?);
        Ok(None)
    }

    fn check_device_state(&self) -> io::Result<()> {
        let transfer = self.transfer.lock().take().ok_or(io::ErrorKind::NotConnected)?;
        let outcome = match transfer.finish() {
            Ok(Some(received)) => self.session.lock().load(received),
            outcome => outcome.map(drop),
        };
        outcome.inspect_err(|error| warn_limited!("can't transfer the device's state: {error}"))
    }

    fn get_config(&self, offset: u32, size: u32) -> Vec<u8> {
        let padded = self.backend.device.config().into_iter().chain(std::iter::repeat(0));
        padded.skip(offset as usize).take(size as usize).collect()
    }

    fn update_memory(&self, memory: AtomicMemory) -> io::Result<()> {
        self.session.lock().set_memory(GuestMemoryMmap::clone(&memory.memory()))
    }

    /// No entries, so the crate starts no worker threads.
    fn queues_per_thread(&self) -> Vec<u64> {
        Vec::new()
    }

    fn set_event_idx(&self, _: bool) {}

    fn handle_event(&self, _: u16, _: EventSet, _: &[Vring], _: usize) -> io::Result<()> {
        unreachable!("there is no thread to call this")
    }
}
