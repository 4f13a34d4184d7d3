//! One connection to a daemon. Every exchange of messages has a timeout.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use ringlet_devices::fs::WINDOW_REGION;
use ringlet_devices::{Activation, QueueSetup};
use ringlet_sys::event::{self, EventFd};
use ringlet_virtqueue::{Layout, Position, RingConfig, features};
use vhost::vhost_user::message::{
    VhostTransferStateDirection as Direction, VhostTransferStatePhase as Phase,
    VhostUserConfigFlags,
};
use vhost::vhost_user::{Frontend, VhostUserFrontend, VhostUserProtocolFeatures as Protocol};
use vhost::{VhostBackend, VhostUserDirtyLogRegion, VhostUserMemoryRegionInfo, VringConfigData};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};

use super::RETRY_INTERVAL;
use super::channel::Channel;
use crate::protocol::{
    LOG_ALL, MAX_STATE, PROTOCOL_FEATURES, REGION_ADDRESS, REPLY_TIMEOUT, TAKES_REGION_ADDRESS,
};

/// Descriptor 0, with the wrap counter set.
const START_OF_PACKED_RING: u16 = 1 << 15;
/// `VHOST_VRING_F_LOG`: the daemon marks its writes to the used ring in the dirty log.
const LOG_USED_RING: u32 = 1;
/// The protocol features that shared memory regions need. Without REPLY_ACK, a guest could use a
/// mapping before it exists.
const REGIONS: Protocol = Protocol::SHMEM.union(Protocol::BACKEND_REQ).union(Protocol::REPLY_ACK);

pub(super) struct Connection {
    frontend: Frontend,
    pub(super) socket: Arc<UnixStream>,
    pub(super) features: u64,
    protocol: Protocol,
    channel: Option<Channel>,
    /// What was last sent with SET_FEATURES, without `LOG_ALL`.
    accepted: u64,
}

impl Connection {
    /// Connects to a daemon and negotiates protocol features. `queues` is the number of virtqueues
    /// that will be used.
    pub(super) fn open(path: &Path, queues: usize) -> io::Result<Self> {
        let socket = ringlet_sys::socket_file::connect(path)?;
        socket.set_nonblocking(false)?;
        let mut connection = Self::new(socket, queues)?;
        connection.exchange(|daemon| daemon.set_owner())?;
        connection.negotiate()?;
        Ok(connection)
    }

    /// Wraps a connected socket, and sends nothing.
    pub(super) fn new(socket: UnixStream, queues: usize) -> io::Result<Self> {
        Ok(Self {
            frontend: Frontend::from_stream(socket.try_clone()?, queues as u64),
            socket: socket.into(),
            features: 0,
            protocol: Protocol::empty(),
            channel: None,
            accepted: 0,
        })
    }

    pub(super) fn negotiate(&mut self) -> io::Result<()> {
        (self.features, self.protocol) = self.exchange(|daemon| {
            let features = daemon.get_features()?;
            let mut protocol = Protocol::empty();
            if features & PROTOCOL_FEATURES != 0 {
                let known = Protocol::MQ
                    | Protocol::CONFIG
                    | Protocol::RESET_DEVICE
                    | Protocol::DEVICE_STATE
                    | Protocol::LOG_SHMFD;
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
        if self.features & features::VERSION_1 == 0 {
            return Err(io::Error::other("it is a legacy device; use one of virtio 1.0 or later"));
        }
        Ok(())
    }

    /// Runs an exchange of messages. If it fails or times out, the socket is shut down.
    fn exchange<T>(
        &mut self,
        task: impl FnOnce(&mut Frontend) -> vhost::Result<T>,
    ) -> io::Result<T> {
        self.exchange_within(REPLY_TIMEOUT, task)
    }

    fn exchange_within<T>(
        &mut self,
        timeout: Duration,
        task: impl FnOnce(&mut Frontend) -> vhost::Result<T>,
    ) -> io::Result<T> {
        // `vhost` retries when a socket timeout expires, so the timeout needs a watchdog thread.
        let close = || drop(self.socket.shutdown(Shutdown::Both));
        let (in_progress, done) = mpsc::channel::<()>();
        thread::scope(|scope| {
            let watchdog = thread::Builder::new().spawn_scoped(scope, move || {
                let expired = done.recv_timeout(timeout) == Err(mpsc::RecvTimeoutError::Timeout);
                if expired {
                    close();
                }
                expired
            })?;
            let outcome = task(&mut self.frontend);
            drop(in_progress);
            if watchdog.join().unwrap_or(false) {
                let cause =
                    format!("it did not answer within {timeout:?}; it may be serving another VM");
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
        self.exchange(|daemon| Ok(daemon.get_queue_num()? as usize))
    }

    pub(super) fn config(&mut self, len: usize) -> io::Result<Vec<u8>> {
        if !self.protocol.contains(Protocol::CONFIG) {
            let cause = "it has no configuration space; check that it is the right kind of daemon";
            return Err(io::Error::other(cause));
        }
        let flags = VhostUserConfigFlags::empty();
        self.exchange(|daemon| Ok(daemon.get_config(0, len as u32, flags, &vec![0; len])?.1))
    }

    /// The size of each shared memory region by ID, with 0 for the regions that the daemon doesn't
    /// have.
    pub(super) fn region_sizes(&mut self) -> io::Result<[u64; 256]> {
        if !self.protocol.contains(REGIONS) {
            return Ok([0; 256]);
        }
        self.exchange(|daemon| Ok(daemon.get_shmem_config()?.memory_sizes))
    }

    /// Lets the daemon map files into the shared memory regions. Returns the feature bits to accept
    /// for that.
    fn share_regions(&mut self, activation: &Activation) -> io::Result<u64> {
        let Some(mapper) = &activation.mapper else { return Ok(0) };
        let channel = Channel::open(mapper.clone())?;
        let address =
            mapper.address(WINDOW_REGION).filter(|_| self.features & TAKES_REGION_ADDRESS != 0);
        self.exchange(|daemon| {
            daemon.set_backend_request_fd(&channel.backend_end)?;
            if let Some(address) = address {
                daemon.set_config(
                    REGION_ADDRESS,
                    VhostUserConfigFlags::empty(),
                    &address.to_le_bytes(),
                )?;
            }
            Ok(())
        })?;
        self.channel = Some(channel);
        Ok(if address.is_some() { TAKES_REGION_ADDRESS } else { 0 })
    }

    /// Sends the features, the memory table and the channel for shared memory regions.
    pub(super) fn send_features_and_memory(
        &mut self,
        activation: &Activation,
        extra_features: u64,
    ) -> io::Result<()> {
        let memory = activation.memory.mapping();
        let extra_features = extra_features | self.share_regions(activation)?;
        let features = activation.features | extra_features | self.features & PROTOCOL_FEATURES;
        self.accepted = features;
        self.exchange(|daemon| {
            daemon.set_features(features)?;
            let regions = memory.iter().map(VhostUserMemoryRegionInfo::from_guest_region);
            daemon.set_mem_table(&regions.collect::<Result<Vec<_>, _>>()?).map(drop)
        })?;
        if activation.memory.dirty_log().is_some() {
            self.send_dirty_log(activation)
        } else {
            Ok(())
        }
    }

    pub(super) fn logs_writes(&self) -> bool {
        self.features & LOG_ALL != 0 && self.protocol.contains(Protocol::LOG_SHMFD)
    }

    /// Turns logging on or off, according to whether the memory has a dirty log.
    fn send_dirty_log(&mut self, activation: &Activation) -> io::Result<()> {
        let accepted = self.accepted;
        let Some(log) = activation.memory.dirty_log() else {
            return self.exchange(|daemon| daemon.set_features(accepted));
        };
        let file = log.region().file_offset().expect("a dirty log is a file");
        let region = VhostUserDirtyLogRegion {
            mmap_size: log.region().size() as u64,
            mmap_offset: file.start(),
            mmap_handle: file.file().as_raw_fd(),
        };
        self.exchange(|daemon| {
            daemon.set_log_base(0, Some(region))?;
            daemon.set_features(accepted | LOG_ALL)
        })
    }

    /// Like [`send_dirty_log`](Self::send_dirty_log), for virtqueues that are running.
    pub(super) fn follow_dirty_log(&mut self, activation: &Activation) -> io::Result<()> {
        self.send_dirty_log(activation)?;
        self.exchange(|daemon| {
            for (index, setup) in queues(activation) {
                daemon.set_vring_addr(index, &ring_addresses(activation, &setup.ring)?)?;
            }
            // The reply to this message shows that the daemon has handled all earlier ones.
            daemon.get_features().map(drop)
        })
    }

    /// Starts the virtqueues, and enables the first `in_use`. The daemon signals `fault` if a
    /// virtqueue breaks.
    pub(super) fn start(
        &mut self,
        activation: &mut Activation,
        in_use: usize,
        fault: &EventFd,
    ) -> io::Result<()> {
        let can_disable = self.features & PROTOCOL_FEATURES != 0;
        self.exchange(|daemon| {
            for (index, setup @ QueueSetup { ring, kick, interrupt, .. }) in queues(activation) {
                let base = (setup.position.map(|position| position.next_available))
                    .or_else(|| used_index(activation, setup))
                    .unwrap_or(START_OF_PACKED_RING);
                daemon.set_vring_num(index, ring.size)?;
                daemon.set_vring_base(index, base)?;
                daemon.set_vring_addr(index, &ring_addresses(activation, ring)?)?;
                daemon.set_vring_err(index, fault)?;
                daemon.set_vring_call(index, interrupt)?;
                // A network daemon drops the frames of a ring that starts disabled.
                if can_disable && index < in_use {
                    daemon.set_vring_enable(index, true)?;
                }
                daemon.set_vring_kick(index, kick)?;
            }
            Ok(())
        })?;
        self.enable(activation, in_use)?;
        for setup in activation.queues.iter_mut().flatten() {
            setup.position = None;
        }
        Ok(())
    }

    /// Stops the virtqueues and records their positions in `activation`. The daemon keeps the rest
    /// of its state.
    pub(super) fn suspend(&mut self, activation: &mut Activation) -> io::Result<()> {
        self.exchange(|daemon| {
            for (index, setup) in activation.queues.iter_mut().enumerate() {
                let Some(setup) = setup else { continue };
                let base = daemon.get_vring_base(index)? as u16;
                setup.position = Some(Position { next_available: base, next_used: base });
            }
            Ok(())
        })?;
        // Some daemons reply to GET_VRING_BASE before they have completed the requests in flight.
        let is_busy = |(_, setup): (usize, &QueueSetup)| {
            used_index(activation, setup)
                .zip(setup.position)
                .is_some_and(|(used, at)| used != at.next_used)
        };
        let deadline = Instant::now() + REPLY_TIMEOUT;
        while queues(activation).any(is_busy) {
            if Instant::now() > deadline {
                return Err(io::Error::other("it does not finish its requests"));
            }
            thread::sleep(RETRY_INTERVAL);
        }
        Ok(())
    }

    pub(super) fn transfers_state(&self) -> bool {
        self.protocol.contains(Protocol::DEVICE_STATE)
    }

    pub(super) fn save(&mut self, timeout: Duration) -> io::Result<Vec<u8>> {
        let mut state = Vec::new();
        self.transfer(Direction::SAVE, timeout, |channel| {
            channel.take(MAX_STATE).read_to_end(&mut state).map(drop)
        })?;
        Ok(state)
    }

    pub(super) fn load(&mut self, state: &[u8], timeout: Duration) -> io::Result<()> {
        self.transfer(Direction::LOAD, timeout, |mut channel| channel.write_all(state))
    }

    /// Saves or loads the device's state. If the daemon declines, it stays connected and the error
    /// is `Unsupported`.
    fn transfer(
        &mut self,
        direction: Direction,
        timeout: Duration,
        copy: impl FnOnce(UnixStream) -> io::Result<()>,
    ) -> io::Result<()> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(REPLY_TIMEOUT))?;
        ours.set_write_timeout(Some(REPLY_TIMEOUT))?;
        let reply = self.exchange_within(timeout, |daemon| {
            unless_declined(daemon.set_device_state_fd(direction, Phase::STOPPED, theirs.into()))
        })?;
        let declined = || {
            io::Error::new(
                io::ErrorKind::Unsupported,
                "it declines to transfer its state; its log says why",
            )
        };
        if reply.ok_or_else(declined)?.is_some() {
            return Err(io::Error::other("it wants a channel of its own for its state"));
        }
        let copied = copy(ours);
        self.exchange_within(timeout, |daemon| unless_declined(daemon.check_device_state()))?
            .ok_or_else(declined)?;
        copied
    }

    pub(super) fn enable(&mut self, activation: &Activation, in_use: usize) -> io::Result<()> {
        let can_disable = self.features & PROTOCOL_FEATURES != 0;
        self.exchange(|daemon| {
            if can_disable {
                for (index, _) in queues(activation) {
                    daemon.set_vring_enable(index, index < in_use)?;
                }
            }
            // The reply to this message shows that the daemon has handled all earlier ones.
            daemon.get_features()
        })?;
        // Some daemons look at a virtqueue only when kicked, and the driver's last kick may have
        // been consumed already.
        queues(activation).try_for_each(|(_, queue)| event::signal(&queue.kick))
    }

    /// Resets the device. The daemon no longer uses the virtqueues when this returns.
    pub(super) fn stop(&mut self, activation: &Activation) -> io::Result<()> {
        self.enable(activation, 0)?;
        let resets = self.protocol.contains(Protocol::RESET_DEVICE);
        let outcome = self.exchange(|daemon| {
            for (index, _) in queues(activation) {
                daemon.get_vring_base(index)?;
            }
            if resets { daemon.reset_device() } else { Ok(()) }
        });
        self.channel = None;
        outcome
    }
}

fn ring_addresses(activation: &Activation, ring: &RingConfig) -> vhost::Result<VringConfigData> {
    let host = |address| {
        let pointer = activation.memory.mapping().get_host_address(GuestAddress(address));
        pointer.map(|pointer| pointer as u64).map_err(|_| vhost::Error::InvalidGuestMemory)
    };
    let is_logging = activation.memory.dirty_log().is_some();
    Ok(VringConfigData {
        desc_table_addr: host(ring.descriptors)?,
        avail_ring_addr: host(ring.driver_area)?,
        used_ring_addr: host(ring.device_area)?,
        flags: if is_logging { LOG_USED_RING } else { 0 },
        log_addr: is_logging.then_some(ring.device_area),
        ..Default::default()
    })
}

fn unless_declined<T>(reply: vhost::Result<T>) -> vhost::Result<Option<T>> {
    match reply {
        Err(vhost::Error::VhostUserProtocol(vhost::vhost_user::Error::BackendInternalError)) => {
            Ok(None)
        }
        reply => reply.map(Some),
    }
}

/// A split ring's used index. A packed ring has no such field.
fn used_index(activation: &Activation, setup: &QueueSetup) -> Option<u16> {
    if Layout::negotiated(activation.features) != Layout::Split {
        return None;
    }
    activation.memory.mapping().read_obj(GuestAddress(setup.ring.device_area + 2)).ok()
}

fn queues(activation: &Activation) -> impl Iterator<Item = (usize, &QueueSetup)> {
    activation.queues.iter().enumerate().filter_map(|(index, setup)| Some((index, setup.as_ref()?)))
}
