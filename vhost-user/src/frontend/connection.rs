//! The messages to a daemon, each under a deadline.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;
use std::time::Instant;

use ringlet_devices::fs::WINDOW_REGION;
use ringlet_devices::{Activation, QueueSetup};
use ringlet_sys::event;
use ringlet_sys::event::EventFd;
use ringlet_virtqueue::{Layout, Position, features};
use vhost::vhost_user::message::{
    VhostTransferStateDirection as Direction, VhostTransferStatePhase as Phase,
    VhostUserConfigFlags,
};
use vhost::vhost_user::{Frontend, VhostUserFrontend, VhostUserProtocolFeatures as Protocol};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};

use super::channel::Channel;
use super::{ANSWER_LIMIT, RETRY_PAUSE};
use crate::{MAX_STATE, PROTOCOL_FEATURES, REGION_ADDRESS, TAKES_REGION_ADDRESS};

/// Slot 0, with the wrap counter set.
const START_OF_PACKED_RING: u16 = 1 << 15;
/// What shared memory regions take. Without the replies, a guest could be ahead of its mapping.
const REGIONS: Protocol = Protocol::SHMEM.union(Protocol::BACKEND_REQ).union(Protocol::REPLY_ACK);

pub(super) struct Connection {
    frontend: Frontend,
    pub(super) socket: Arc<UnixStream>,
    pub(super) features: u64,
    protocol: Protocol,
    channel: Option<Channel>,
}

impl Connection {
    /// Connects to a daemon of which the first `queues` will be used.
    pub(super) fn open(path: &Path, queues: usize) -> io::Result<Self> {
        let socket = ringlet_sys::socket_file::connect(path)?;
        socket.set_nonblocking(false)?;
        let frontend = Frontend::from_stream(socket.try_clone()?, queues as u64);
        let mut connection = Self {
            frontend,
            socket: socket.into(),
            features: 0,
            protocol: Protocol::empty(),
            channel: None,
        };
        (connection.features, connection.protocol) = connection.talk(|daemon| {
            daemon.set_owner()?;
            let (features, mut protocol) = (daemon.get_features()?, Protocol::empty());
            if features & PROTOCOL_FEATURES != 0 {
                let known = Protocol::MQ
                    | Protocol::CONFIG
                    | Protocol::RESET_DEVICE
                    | Protocol::DEVICE_STATE;
                let offered = daemon.get_protocol_features()?;
                protocol = offered & known;
                protocol.set(REGIONS, offered.contains(REGIONS));
                if features & TAKES_REGION_ADDRESS != 0 {
                    protocol |= Protocol::CONFIG;
                }
                daemon.set_protocol_features(protocol)?;
            }
            Ok((features, protocol))
        })?;
        if connection.features & features::VERSION_1 == 0 {
            return Err(io::Error::other("it is a legacy device; use one of virtio 1.0 or later"));
        }
        Ok(connection)
    }

    /// Runs an exchange, after whose failure the socket is closed.
    fn talk<T>(&mut self, task: impl FnOnce(&mut Frontend) -> vhost::Result<T>) -> io::Result<T> {
        self.talk_within(ANSWER_LIMIT, task)
    }

    fn talk_within<T>(
        &mut self,
        limit: Duration,
        task: impl FnOnce(&mut Frontend) -> vhost::Result<T>,
    ) -> io::Result<T> {
        // The crate tries again when a socket's own timeout expires, so it takes a watchdog.
        let close = || drop(self.socket.shutdown(Shutdown::Both));
        let (talking, done) = mpsc::channel::<()>();
        thread::scope(|scope| {
            let watchdog = thread::Builder::new().spawn_scoped(scope, move || {
                let expired = done.recv_timeout(limit) == Err(mpsc::RecvTimeoutError::Timeout);
                expired.then(close).is_some()
            })?;
            let outcome = task(&mut self.frontend);
            drop(talking);
            if watchdog.join().unwrap_or(false) {
                let cause =
                    format!("it did not answer within {limit:?}; it may be serving another VM");
                return Err(io::Error::new(io::ErrorKind::TimedOut, cause));
            }
            outcome.map_err(|error| io::Error::other(format!("the conversation failed: {error}")))
        })
        .inspect_err(|_| close())
    }

    pub(super) fn queues(&mut self) -> io::Result<usize> {
        if !self.protocol.contains(Protocol::MQ) {
            return Ok(0);
        }
        self.talk(|daemon| Ok(daemon.get_queue_num()? as usize))
    }

    pub(super) fn config(&mut self, len: usize) -> io::Result<Vec<u8>> {
        if !self.protocol.contains(Protocol::CONFIG) {
            let cause = "it has no configuration space; check that it is the right kind of daemon";
            return Err(io::Error::other(cause));
        }
        let flags = VhostUserConfigFlags::empty();
        self.talk(|daemon| Ok(daemon.get_config(0, len as u32, flags, &vec![0; len])?.1))
    }

    /// The size of each shared memory region by its id, with 0 for those that the daemon lacks.
    pub(super) fn region_sizes(&mut self) -> io::Result<[u64; 256]> {
        if !self.protocol.contains(REGIONS) {
            return Ok([0; 256]);
        }
        self.talk(|daemon| Ok(daemon.get_shmem_config()?.memory_sizes))
    }

    /// Lets the daemon fill the regions. Returns the features that this adds.
    fn lend_regions(&mut self, activation: &Activation) -> io::Result<u64> {
        let Some(mapper) = &activation.mapper else { return Ok(0) };
        let channel = Channel::open(mapper.clone())?;
        let address =
            mapper.address(WINDOW_REGION).filter(|_| self.features & TAKES_REGION_ADDRESS != 0);
        self.talk(|daemon| {
            daemon.set_backend_request_fd(&channel.theirs)?;
            let flags = VhostUserConfigFlags::empty();
            address
                .iter()
                .try_for_each(|it| daemon.set_config(REGION_ADDRESS, flags, &it.to_le_bytes()))
        })?;
        self.channel = Some(channel);
        Ok(address.map_or(0, |_| TAKES_REGION_ADDRESS))
    }

    /// Hands over the features, the memory and the regions.
    pub(super) fn introduce(
        &mut self,
        activation: &Activation,
        extra_features: u64,
    ) -> io::Result<()> {
        let memory = activation.memory.mapping();
        let extra_features = extra_features | self.lend_regions(activation)?;
        let features = activation.features | extra_features | self.features & PROTOCOL_FEATURES;
        self.talk(|daemon| {
            daemon.set_features(features)?;
            let regions = memory.iter().map(VhostUserMemoryRegionInfo::from_guest_region);
            daemon.set_mem_table(&regions.collect::<Result<Vec<_>, _>>()?).map(drop)
        })
    }

    /// Hands over the rings, of which those below `in_use` are enabled. The daemon signals `fault`.
    pub(super) fn start(
        &mut self,
        activation: &mut Activation,
        in_use: usize,
        fault: &EventFd,
    ) -> io::Result<()> {
        let memory = activation.memory.mapping();
        self.talk(|daemon| {
            for (index, setup @ QueueSetup { ring, kick, interrupt, .. }) in queues(activation) {
                let host = |address| {
                    let pointer = memory.get_host_address(GuestAddress(address));
                    pointer.map(|it| it as u64).map_err(|_| vhost::Error::InvalidGuestMemory)
                };
                let base = (setup.position.map(|it| it.next_available))
                    .or_else(|| used_index(activation, setup))
                    .unwrap_or(START_OF_PACKED_RING);
                let addresses = VringConfigData {
                    desc_table_addr: host(ring.descriptors)?,
                    avail_ring_addr: host(ring.driver_area)?,
                    used_ring_addr: host(ring.device_area)?,
                    ..Default::default()
                };
                daemon.set_vring_num(index, ring.size)?;
                daemon.set_vring_base(index, base)?;
                daemon.set_vring_addr(index, &addresses)?;
                daemon.set_vring_err(index, fault)?;
                daemon.set_vring_call(index, interrupt)?;
                daemon.set_vring_kick(index, kick)?;
            }
            Ok(())
        })?;
        self.enable(activation, in_use)?;
        activation.queues.iter_mut().flatten().for_each(|setup| setup.position = None);
        Ok(())
    }

    /// Takes the rings back, each with its position, and leaves the daemon the rest of its state.
    pub(super) fn suspend(&mut self, activation: &mut Activation) -> io::Result<()> {
        self.talk(|daemon| {
            for (index, setup) in activation.queues.iter_mut().enumerate() {
                let Some(setup) = setup else { continue };
                let base = daemon.get_vring_base(index)? as u16;
                setup.position = Some(Position { next_available: base, next_used: base });
            }
            Ok(())
        })?;
        // Some daemons answer before they have finished what they took.
        let is_busy = |(_, setup): (usize, &QueueSetup)| {
            used_index(activation, setup)
                .zip(setup.position)
                .is_some_and(|(used, at)| used != at.next_used)
        };
        let deadline = Instant::now() + ANSWER_LIMIT;
        while queues(activation).any(is_busy) {
            if Instant::now() > deadline {
                return Err(io::Error::other("it does not finish its requests"));
            }
            thread::sleep(RETRY_PAUSE);
        }
        Ok(())
    }

    pub(super) fn transfers_state(&self) -> bool {
        self.protocol.contains(Protocol::DEVICE_STATE)
    }

    pub(super) fn save(&mut self, limit: Duration) -> io::Result<Vec<u8>> {
        let mut state = Vec::new();
        self.transfer(Direction::SAVE, limit, |it| {
            it.take(MAX_STATE).read_to_end(&mut state).map(drop)
        })?;
        Ok(state)
    }

    pub(super) fn load(&mut self, state: &[u8], limit: Duration) -> io::Result<()> {
        self.transfer(Direction::LOAD, limit, |mut channel| channel.write_all(state))
    }

    /// A daemon that declines stays connected, and the error is of the kind `Unsupported`.
    fn transfer(
        &mut self,
        direction: Direction,
        limit: Duration,
        copy: impl FnOnce(UnixStream) -> io::Result<()>,
    ) -> io::Result<()> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(ANSWER_LIMIT))?;
        ours.set_write_timeout(Some(ANSWER_LIMIT))?;
        let answer = self.talk_within(limit, |daemon| {
            unless_declined(daemon.set_device_state_fd(direction, Phase::STOPPED, theirs.into()))
        })?;
        let declined = || {
            io::Error::new(
                io::ErrorKind::Unsupported,
                "it declines to transfer its state; its log says why",
            )
        };
        if answer.ok_or_else(declined)?.is_some() {
            return Err(io::Error::other("it wants a channel of its own for its state"));
        }
        let copied = copy(ours);
        self.talk_within(limit, |daemon| unless_declined(daemon.check_device_state()))?
            .ok_or_else(declined)?;
        copied
    }

    pub(super) fn enable(&mut self, activation: &Activation, in_use: usize) -> io::Result<()> {
        let can_disable = self.features & PROTOCOL_FEATURES != 0;
        self.talk(|daemon| {
            for (index, _) in queues(activation).filter(|_| can_disable) {
                daemon.set_vring_enable(index, index < in_use)?;
            }
            // The reply shows that the daemon has taken all that went before.
            daemon.get_features()
        })?;
        // Some daemons look at a ring only when kicked, and the driver's kick may be long gone.
        queues(activation).try_for_each(|(_, queue)| event::signal(&queue.kick))
    }

    /// Returns once the daemon has let go of the rings.
    pub(super) fn stop(&mut self, activation: &Activation) -> io::Result<()> {
        self.enable(activation, 0)?;
        let resets = self.protocol.contains(Protocol::RESET_DEVICE);
        let outcome = self.talk(|daemon| {
            queues(activation).try_for_each(|(index, _)| daemon.get_vring_base(index).map(drop))?;
            if resets { daemon.reset_device() } else { Ok(()) }
        });
        self.channel = None;
        outcome
    }
}

fn unless_declined<T>(answer: vhost::Result<T>) -> vhost::Result<Option<T>> {
    match answer {
        Err(vhost::Error::VhostUserProtocol(vhost::vhost_user::Error::BackendInternalError)) => {
            Ok(None)
        }
        answer => answer.map(Some),
    }
}

/// The index before which all of a split ring is done. A packed ring doesn't tell.
fn used_index(activation: &Activation, setup: &QueueSetup) -> Option<u16> {
    let is_split = Layout::negotiated(activation.features) == Layout::Split;
    let address = is_split.then_some(GuestAddress(setup.ring.device_area + 2))?;
    activation.memory.mapping().read_obj(address).ok()
}

fn queues(activation: &Activation) -> impl Iterator<Item = (usize, &QueueSetup)> {
    activation.queues.iter().enumerate().filter_map(|(index, it)| Some((index, it.as_ref()?)))
}
