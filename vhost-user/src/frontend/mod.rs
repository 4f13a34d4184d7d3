//! The vhost-user frontend: presents a daemon as a device of the VMM, and reconnects if the daemon
//! restarts.

mod channel;
mod connection;
mod handover;
mod kind;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use connection::Connection;
pub use handover::Daemon;
pub use kind::Kind;
use parking_lot::Mutex;
use ringlet_devices::roles;
use ringlet_devices::{Activation, Active, Description, Fault, GuestDevice, Handover, block};
use ringlet_sandbox as sandbox;
use ringlet_state::device::DeviceState;
use ringlet_state::image::Fingerprint;
use ringlet_sys::event::{self, EventFd};
use ringlet_sys::socket_file::{await_listener, is_not_listening};
use ringlet_sys::warn_limited;
use ringlet_virtqueue::{Layout, PackedRing, Ring, SplitRing, features};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use crate::protocol::{REPLY_TIMEOUT, RESUMES_FROM_JOURNAL};
/// How long to wait for a daemon to restart.
const RESTART_TIMEOUT: Duration = Duration::from_secs(15);
/// The lowest rate, in bytes a second, at which a daemon is expected to read an image for its
/// fingerprint.
const MIN_DISK_THROUGHPUT: u64 = 10 << 20;
const RETRY_INTERVAL: Duration = Duration::from_millis(25);

/// A device that a daemon serves. Guest memory must be backed by files, so that the daemon can map
/// it.
pub struct Remote {
    shared: Arc<Shared>,
    monitor: Option<JoinHandle<()>>,
    /// The fingerprint of a disk that the VMM served itself when the snapshot was taken.
    expected_image: Mutex<Option<Fingerprint>>,
    queue_size: Option<u16>,
}

struct Shared {
    path: PathBuf,
    kind: Kind,
    description: Description,
    state: Mutex<State>,
    /// The daemon signals this when a virtqueue is broken.
    fault: Arc<EventFd>,
    closing: Arc<EventFd>,
}

#[derive(Default)]
struct State {
    /// `None` while the daemon is disconnected.
    connection: Option<Connection>,
    /// `Some` while the device is active.
    session: Option<ActiveQueues>,
    /// Set if the daemon has timed out. It may still access the virtqueues at any time, so no other
    /// daemon can take them over.
    hung: Option<io::Error>,
    /// Whether another process is about to get the connection.
    is_lent: bool,
    /// Whether the connection has come from another process, and this one has yet to use it.
    is_inherited: bool,
    /// Whether another process may be using the connection, so that this one must not.
    is_released: bool,
}

struct ActiveQueues {
    /// A virtqueue's position is known only while no daemon is running it.
    activation: Activation,
    in_use: usize,
    is_suspended: bool,
}

impl ActiveQueues {
    fn start(&mut self, daemon: &mut Connection, fault: &EventFd) -> io::Result<()> {
        daemon.start(&mut self.activation, self.in_use, fault)
    }
}

impl Remote {
    /// Connects to the daemon at `path`. If the daemon is later lost for good, so that the guest's
    /// requests can never complete, `on_loss` is called on another thread with the reason.
    pub fn connect(
        path: &Path,
        kind: Kind,
        on_loss: impl FnOnce(io::Error) + Send + 'static,
    ) -> io::Result<Self> {
        let mut connection = match await_listener(|| Connection::open(path, kind.queues())) {
            Err(error) if is_not_listening(&error) => {
                return Err(io::Error::new(
                    error.kind(),
                    "nothing listens there; start the daemon",
                ));
            }
            outcome => outcome?,
        };
        let description = kind.describe(&mut connection)?;
        Self::new(path, kind, description, connection, on_loss)
    }

    fn new(
        path: &Path,
        kind: Kind,
        description: Description,
        connection: Connection,
        on_loss: impl FnOnce(io::Error) + Send + 'static,
    ) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            path: std::path::absolute(path)?,
            description,
            kind,
            state: Mutex::new(State { connection: Some(connection), ..Default::default() }),
            fault: event::new()?,
            closing: event::new()?,
        });
        let watched = shared.clone();
        let watch = move || watched.monitor().unwrap_or_else(on_loss);
        let monitor = sandbox::spawn("vhost-user", roles::SOCKETS, watch)?;
        Ok(Self {
            shared,
            monitor: Some(monitor),
            expected_image: Mutex::default(),
            queue_size: None,
        })
    }

    /// Gives the request queues of a disk or a share another size than the default.
    pub fn with_queue_size(mut self, size: u16, default: u16) -> Self {
        self.queue_size = (size != default).then_some(size);
        self
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        event::signal(&self.shared.closing).expect("an eventfd of our own takes a write");
        // If the thread panicked, it has already reported that.
        let _ = self.monitor.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn with_context(&self, error: io::Error) -> io::Error {
        io::Error::new(error.kind(), format!("the daemon at {}: {error}", self.path.display()))
    }

    /// How long the daemon may take to save or load its state, for which it may read a whole disk.
    fn transfer_timeout(&self) -> Duration {
        match (&self.kind, self.description.config.first_chunk()) {
            (Kind::Block { .. }, Some(&sectors)) => {
                REPLY_TIMEOUT
                    + Duration::from_secs(u64::from_le_bytes(sectors) / (MIN_DISK_THROUGHPUT / 512))
            }
            _ => REPLY_TIMEOUT,
        }
    }

    fn load(&self, daemon: &mut Connection, contents: &[u8]) -> io::Result<()> {
        if self.kind.has_state() {
            check_transfer(daemon)?;
            return daemon.load(contents, self.transfer_timeout());
        }
        // Any block backend can resume without loading state. Ringlet's uses the state to check
        // that the image is unchanged.
        if !matches!(self.kind, Kind::Block { .. })
            || contents.is_empty()
            || !daemon.transfers_state()
        {
            return Ok(());
        }
        daemon.load(contents, self.transfer_timeout()).map_err(|error| match error.kind() {
            io::ErrorKind::Unsupported => io::Error::other(
                "its disk has changed since the snapshot or can't be read, as its log says; give \
                 it a copy from the time of the snapshot, or boot the VM anew",
            ),
            _ => error,
        })
    }

    /// Watches the daemon until the device is dropped or the daemon is lost.
    fn monitor(&self) -> io::Result<()> {
        loop {
            let socket =
                self.state.lock().connection.as_ref().map(|connection| connection.socket.clone());
            let Some(socket) = socket else { return Ok(()) };
            let mut events = [
                PollFd::new(&*self.closing, PollFlags::IN),
                PollFd::new(&*self.fault, PollFlags::IN),
                PollFd::new(&*socket, PollFlags::RDHUP),
            ];
            retry_on_intr(|| poll(&mut events, None))?;
            match events.map(|event| !event.revents().is_empty()) {
                [true, ..] => return Ok(()),
                [_, true, _] => {
                    event::take(&self.fault);
                    let fault = Fault::Driver("the daemon has found a ring broken");
                    if let Some(active) = &self.state.lock().session {
                        (active.activation.on_fault)(&fault);
                    }
                }
                _ => self.await_restart()?,
            }
        }
    }

    fn await_restart(&self) -> io::Result<()> {
        let extra_features = self.state.lock().disconnect(&self.kind)?;
        let path = self.path.display();
        warn_limited!("the daemon at {path} has gone; waiting {RESTART_TIMEOUT:?} for its return");
        let deadline = Instant::now() + RESTART_TIMEOUT;
        let pause = RETRY_INTERVAL.try_into().ok();
        loop {
            let Err(error) = self.reconnect(extra_features) else { return Ok(()) };
            if Instant::now() > deadline || error.kind() == io::ErrorKind::TimedOut {
                let cause = format!("it did not come back within {RESTART_TIMEOUT:?} ({error})");
                return Err(io::Error::other(cause));
            }
            let mut closing = [PollFd::new(&*self.closing, PollFlags::IN)];
            if retry_on_intr(|| poll(&mut closing, pause.as_ref()))? > 0 {
                return Ok(());
            }
        }
    }

    fn reconnect(&self, extra_features: u64) -> io::Result<()> {
        let mut connection = Connection::open(&self.path, self.kind.queues())?;
        if self.kind.describe(&mut connection)? != self.description
            || extra_features & !connection.features != 0
        {
            return Err(io::Error::other("its successor has other settings"));
        }
        let mut state = self.state.lock();
        if let Some(active) = &mut state.session {
            let knows_positions =
                active.activation.queues.iter().flatten().all(|setup| setup.position.is_some());
            connection.send_features_and_memory(
                &active.activation,
                if knows_positions { 0 } else { extra_features },
            )?;
            if !active.is_suspended {
                active.start(&mut connection, &self.fault)?;
            }
        }
        state.connection = Some(connection);
        Ok(())
    }
}

fn away() -> io::Error {
    io::Error::other("it is away; try again once it is back")
}

impl State {
    fn connection(&self) -> io::Result<&Connection> {
        self.connection.as_ref().ok_or_else(away)
    }

    /// Drops the connection. Returns the feature bits that a restarted daemon needs in order to
    /// resume, or an error if none can.
    fn disconnect(&mut self, kind: &Kind) -> io::Result<u64> {
        let journal = self
            .connection
            .take()
            .map_or(0, |connection| connection.features & RESUMES_FROM_JOURNAL);
        self.is_lent = false;
        if let Some(error) = self.hung.take() {
            return Err(error);
        }
        // Network backends complete requests in order, so a split ring's used index shows where to
        // resume.
        let needs_no_journal =
            self.session.as_ref().is_none_or(|ActiveQueues { activation, .. }| {
                matches!(kind, Kind::Net { .. }) && activation.features & features::PACKED == 0
            });
        if journal == 0 && !needs_no_journal {
            return Err(io::Error::other("it has gone, and with it the state of its device"));
        }
        Ok(journal)
    }

    /// Like [`send`](Self::send), but ignores errors. A failed exchange shuts the socket down,
    /// which the monitor thread notices and handles.
    fn try_send(
        &mut self,
        task: impl FnOnce(&mut Connection, &mut ActiveQueues) -> io::Result<()>,
    ) {
        let _ = self.send(task);
    }

    /// Runs an exchange with the daemon about the active device. Fails if the daemon is
    /// disconnected.
    fn send<T>(
        &mut self,
        task: impl FnOnce(&mut Connection, &mut ActiveQueues) -> io::Result<T>,
    ) -> io::Result<T> {
        let connection = self.connection.as_mut().filter(|_| !self.is_released);
        let (Some(connection), Some(active)) = (connection, &mut self.session) else {
            return Err(away());
        };
        task(connection, active).inspect_err(|error| {
            if error.kind() == io::ErrorKind::TimedOut {
                self.hung = Some(io::Error::new(error.kind(), error.to_string()));
            }
        })
    }
}

impl GuestDevice for Remote {
    fn describe(&self, ring: Layout) -> Description {
        let mut description = self.shared.description.clone();
        if let Some(size) = self.queue_size {
            self.shared.kind.resize_queues(&mut description, size);
        }
        let withheld = features::PACKED & !ring.offered_features();
        Description { features: description.features & !withheld, ..description }
    }

    fn expect_image(&self, fingerprint: &Fingerprint) {
        *self.expected_image.lock() = Some(*fingerprint);
    }

    fn handover(&self) -> Option<&dyn Handover> {
        Some(self)
    }

    fn activate(&self, mut activation: Activation) -> Result<Box<dyn Active>, Fault> {
        let Activation { memory, features, queues, .. } = &mut activation;
        queues.truncate(self.shared.kind.queues());
        // Check the virtqueues here, since many backends exit when they are given an invalid one.
        for queue in queues.iter().flatten() {
            match Layout::negotiated(*features) {
                Layout::Packed => drop(PackedRing::new(memory, &queue.ring, *features, None)?),
                Layout::Split => drop(SplitRing::new(memory, &queue.ring, *features, None)?),
            }
        }
        let shared = &self.shared;
        let mut saved = activation.saved.take();
        if let (Some(saved), Some(fingerprint)) = (&mut saved, self.expected_image.lock().take()) {
            saved.contents = block::daemon_state(&fingerprint);
        }
        let session = Session(shared.clone());
        let mut state = shared.state.lock();
        let is_suspended = activation.starts_suspended;
        let active = ActiveQueues { activation, in_use: usize::MAX, is_suspended };
        if state.is_inherited {
            state.session.insert(active).activation.saved = saved;
            return Ok(Box::new(session));
        }
        state.session = Some(active);
        let outcome = state.send(|daemon, active| {
            daemon.send_features_and_memory(&active.activation, 0)?;
            if let Some(saved) = &saved {
                shared.load(daemon, &saved.contents)?;
            }
            if is_suspended { Ok(()) } else { active.start(daemon, &shared.fault) }
        });
        // A restore fails if the daemon is disconnected. A fresh activation just waits for the
        // daemon to restart.
        drop(state);
        match outcome {
            Err(error) if saved.is_some() => Err(shared.with_context(error).into()),
            _ => Ok(Box::new(session)),
        }
    }
}

fn check_transfer(daemon: &Connection) -> io::Result<()> {
    let cause = "it can't hand over its state; use one of Ringlet's daemons";
    if daemon.transfers_state() { Ok(()) } else { Err(io::Error::other(cause)) }
}

struct Session(Arc<Shared>);

impl Active for Session {
    fn use_queues(&mut self, count: usize) -> Result<(), Fault> {
        let mut state = self.0.state.lock();
        if let Some(active) = &mut state.session {
            active.in_use = count;
        }
        state.try_send(|daemon, active| {
            if active.is_suspended { Ok(()) } else { daemon.enable(&active.activation, count) }
        });
        Ok(())
    }

    fn suspend(&mut self) -> io::Result<DeviceState> {
        let mut state = self.0.state.lock();
        let wants_contents = !state.is_lent || self.0.has_regions();
        let saved = state.send(|daemon, active| {
            if wants_contents && self.0.kind.has_state() {
                check_transfer(daemon)?;
            }
            active.is_suspended = true;
            daemon.suspend(&mut active.activation)?;
            let timeout = self.0.transfer_timeout();
            let contents = if wants_contents && daemon.transfers_state() {
                daemon.save(timeout)?
            } else {
                Vec::new()
            };
            let positions = active.activation.queues.iter().map(|setup| setup.as_ref()?.position);
            Ok(DeviceState::new(positions, contents))
        });
        saved.map_err(|error| self.0.with_context(error))
    }

    fn resume(&mut self) -> Result<(), Fault> {
        let mut state = self.0.state.lock();
        if state.session.as_mut().is_some_and(|active| std::mem::take(&mut active.is_suspended)) {
            state.try_send(|daemon, active| active.start(daemon, &self.0.fault));
        }
        Ok(())
    }

    fn follow_dirty_log(&mut self) -> Result<(), Fault> {
        let mut state = self.0.state.lock();
        // Memory that a daemon can write is passed, not copied. A log would make it let go of its locks.
        if state.is_lent {
            return Ok(());
        }
        let sent = state.send(|daemon, active| daemon.follow_dirty_log(&active.activation));
        Ok(sent.map_err(|error| self.0.with_context(error))?)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.try_send(|daemon, active| daemon.stop(&active.activation));
        state.session = None;
    }
}
