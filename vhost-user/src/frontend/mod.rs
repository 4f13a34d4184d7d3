//! A daemon as a device of a VMM, also across the daemon's restarts.

mod channel;
mod connection;
mod kind;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use connection::Connection;
pub use kind::Kind;
use parking_lot::Mutex;
use ringlet_devices::roles;
use ringlet_devices::{Activation, Active, Description, Fault, GuestDevice, block};
use ringlet_sandbox as sandbox;
use ringlet_state::device::DeviceState;
use ringlet_state::image::Fingerprint;
use ringlet_sys::event::EventFd;
use ringlet_sys::socket_file::{await_listener, is_not_listening};
use ringlet_sys::{event, warn_limited};
use ringlet_virtqueue::{Layout, PackedRing, Ring, SplitRing, features};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use crate::RESUMES_FROM_JOURNAL;

/// How long a daemon may take to answer.
pub const ANSWER_LIMIT: Duration = Duration::from_secs(10);
/// How long a daemon that has died may take to come back.
const RESTART_LIMIT: Duration = Duration::from_secs(15);
/// The bytes a second at which even a slow disk is read for its fingerprint.
const SLOWEST_DISK: u64 = 10 << 20;
const RETRY_PAUSE: Duration = Duration::from_millis(25);

/// A device that a daemon serves. The guest's memory must be backed by files.
pub struct Remote {
    shared: Arc<Shared>,
    monitor: Option<JoinHandle<()>>,
    /// Of a disk that the VMM itself served when it was saved.
    expected_image: Mutex<Option<Fingerprint>>,
}

struct Shared {
    path: PathBuf,
    kind: Kind,
    description: Description,
    state: Mutex<State>,
    /// The daemon signals this when a ring is broken.
    fault: Arc<EventFd>,
    closing: Arc<EventFd>,
}

struct State {
    /// Absent while the daemon is away.
    connection: Option<Connection>,
    /// While the driver has the device started.
    session: Option<Rings>,
    /// Set if the daemon hangs. It may wake at any time, so no other can take its rings.
    hung: Option<io::Error>,
}

struct Rings {
    /// A queue has a position only until a daemon has taken it over.
    activation: Activation,
    in_use: usize,
    is_suspended: bool,
}

impl Rings {
    fn start(&mut self, daemon: &mut Connection, fault: &EventFd) -> io::Result<()> {
        daemon.start(&mut self.activation, self.in_use, fault)
    }
}

impl Remote {
    /// Connects to the daemon at `path`. Should it go for good, `on_loss` is told why, on another
    /// thread; the guest's requests would then never complete.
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
        let shared = Arc::new(Shared {
            path: std::path::absolute(path)?,
            description: kind.describe(&mut connection)?,
            kind,
            state: Mutex::new(State { connection: Some(connection), session: None, hung: None }),
            fault: event::new()?,
            closing: event::new()?,
        });
        let watched = shared.clone();
        let watch = move || watched.monitor().unwrap_or_else(on_loss);
        let monitor = sandbox::spawn("vhost-user", roles::SOCKETS, watch)?;
        Ok(Self { shared, monitor: Some(monitor), expected_image: Mutex::default() })
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        event::signal(&self.shared.closing).expect("an eventfd of our own takes a write");
        // A panic has been reported by its thread already.
        let _ = self.monitor.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn blame(&self, error: io::Error) -> io::Error {
        io::Error::new(error.kind(), format!("the daemon at {}: {error}", self.path.display()))
    }

    /// How long the daemon may take to save or load its state, for which it may read a whole disk.
    fn transfer_limit(&self) -> Duration {
        match (&self.kind, self.description.config.first_chunk()) {
            (Kind::Block { .. }, Some(&sectors)) => {
                ANSWER_LIMIT
                    + Duration::from_secs(u64::from_le_bytes(sectors) / (SLOWEST_DISK / 512))
            }
            _ => ANSWER_LIMIT,
        }
    }

    fn load(&self, daemon: &mut Connection, contents: &[u8]) -> io::Result<()> {
        if self.kind.has_state() {
            check_transfer(daemon)?;
            return daemon.load(contents, self.transfer_limit());
        }
        // Any daemon can go on with a disk, but Ringlet's checks that the image is the same.
        if !matches!(self.kind, Kind::Block { .. })
            || contents.is_empty()
            || !daemon.transfers_state()
        {
            return Ok(());
        }
        daemon.load(contents, self.transfer_limit()).map_err(|error| match error.kind() {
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
            let socket = self.state.lock().connection.as_ref().map(|it| it.socket.clone());
            let Some(socket) = socket else { return Ok(()) };
            let mut events = [
                PollFd::new(&*self.closing, PollFlags::IN),
                PollFd::new(&*self.fault, PollFlags::IN),
                PollFd::new(&*socket, PollFlags::RDHUP),
            ];
            retry_on_intr(|| poll(&mut events, None))?;
            match events.map(|it| !it.revents().is_empty()) {
                [true, ..] => return Ok(()),
                [_, true, _] => {
                    event::take(&self.fault);
                    let fault = Fault::Driver("the daemon has found a ring broken");
                    self.state
                        .lock()
                        .session
                        .iter()
                        .for_each(|it| (it.activation.on_fault)(&fault));
                }
                _ => self.await_restart()?,
            }
        }
    }

    fn await_restart(&self) -> io::Result<()> {
        let extra_features = self.state.lock().disconnect(&self.kind)?;
        let path = self.path.display();
        warn_limited!("the daemon at {path} has gone; waiting {RESTART_LIMIT:?} for its return");
        let (deadline, pause) = (Instant::now() + RESTART_LIMIT, RETRY_PAUSE.try_into().ok());
        loop {
            let Err(error) = self.reconnect(extra_features) else { return Ok(()) };
            if Instant::now() > deadline || error.kind() == io::ErrorKind::TimedOut {
                let cause = format!("it did not come back within {RESTART_LIMIT:?} ({error})");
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
        if let Some(rings) = &mut state.session {
            let is_placed =
                rings.activation.queues.iter().flatten().all(|it| it.position.is_some());
            connection.introduce(&rings.activation, if is_placed { 0 } else { extra_features })?;
            if !rings.is_suspended {
                rings.start(&mut connection, &self.fault)?;
            }
        }
        state.connection = Some(connection);
        Ok(())
    }
}

impl State {
    /// Returns the features with which a successor can resume, if it can.
    fn disconnect(&mut self, kind: &Kind) -> io::Result<u64> {
        let journal = self.connection.take().map_or(0, |it| it.features & RESUMES_FROM_JOURNAL);
        self.hung.take().map_or(Ok(()), Err)?;
        // Network daemons complete in order, so a split ring itself shows where to go on.
        let needs_no_journal = self.session.as_ref().is_none_or(|Rings { activation, .. }| {
            matches!(kind, Kind::Net { .. }) && activation.features & features::PACKED == 0
        });
        if journal == 0 && !needs_no_journal {
            return Err(io::Error::other("it has gone, and with it the state of its device"));
        }
        Ok(journal)
    }

    /// Tells the daemon about the session, if it is there. A failure closes the socket, and the
    /// monitor takes it from there.
    fn tell(&mut self, task: impl FnOnce(&mut Connection, &mut Rings) -> io::Result<()>) {
        let _ = self.ask(task);
    }

    /// The same, for a caller that can't do without the daemon.
    fn ask<T>(
        &mut self,
        task: impl FnOnce(&mut Connection, &mut Rings) -> io::Result<T>,
    ) -> io::Result<T> {
        let (Some(connection), Some(rings)) = (&mut self.connection, &mut self.session) else {
            return Err(io::Error::other("it is away; try again once it is back"));
        };
        task(connection, rings).inspect_err(|error| {
            if error.kind() == io::ErrorKind::TimedOut {
                self.hung = Some(io::Error::new(error.kind(), error.to_string()));
            }
        })
    }
}

impl GuestDevice for Remote {
    fn describe(&self, ring: Layout) -> Description {
        let description = self.shared.description.clone();
        let withheld = features::PACKED & !ring.offered_features();
        Description { features: description.features & !withheld, ..description }
    }

    fn expect_image(&self, fingerprint: &Fingerprint) {
        *self.expected_image.lock() = Some(*fingerprint);
    }

    fn activate(&self, mut activation: Activation) -> Result<Box<dyn Active>, Fault> {
        let Activation { memory, features, queues, .. } = &mut activation;
        queues.truncate(self.shared.kind.queues());
        // Many daemons exit over a ring that makes no sense.
        for queue in queues.iter().flatten() {
            match Layout::negotiated(*features) {
                Layout::Packed => drop(PackedRing::new(memory, &queue.ring, *features, None)?),
                Layout::Split => drop(SplitRing::new(memory, &queue.ring, *features, None)?),
            }
        }
        let (shared, mut saved) = (&self.shared, activation.saved.take());
        if let (Some(saved), Some(fingerprint)) = (&mut saved, self.expected_image.lock().take()) {
            saved.contents = block::daemon_state(&fingerprint);
        }
        let session = Session(shared.clone());
        let mut state = shared.state.lock();
        state.session = Some(Rings { activation, in_use: usize::MAX, is_suspended: false });
        let outcome = state.ask(|daemon, rings| {
            daemon.introduce(&rings.activation, 0)?;
            if let Some(saved) = &saved {
                shared.load(daemon, &saved.contents)?;
            }
            rings.start(daemon, &shared.fault)
        });
        // A new driver can wait for a daemon's return.
        match outcome {
            Err(error) if saved.is_some() => Err(shared.blame(error).into()),
            _ => Ok(Box::new(session)),
        }
    }
}

fn check_transfer(daemon: &Connection) -> io::Result<()> {
    let cause = "it can't hand over its state; use one of Ringlet's daemons";
    daemon.transfers_state().then_some(()).ok_or_else(|| io::Error::other(cause))
}

struct Session(Arc<Shared>);

impl Active for Session {
    fn use_queues(&mut self, count: usize) -> Result<(), Fault> {
        let mut state = self.0.state.lock();
        state.session.iter_mut().for_each(|rings| rings.in_use = count);
        state.tell(|daemon, rings| daemon.enable(&rings.activation, count));
        Ok(())
    }

    fn suspend(&mut self) -> io::Result<DeviceState> {
        let saved = self.0.state.lock().ask(|daemon, rings| {
            if self.0.kind.has_state() {
                check_transfer(daemon)?;
            }
            rings.is_suspended = true;
            daemon.suspend(&mut rings.activation)?;
            let limit = self.0.transfer_limit();
            let contents = if daemon.transfers_state() { daemon.save(limit)? } else { Vec::new() };
            let positions = rings.activation.queues.iter().map(|it| it.as_ref()?.position);
            Ok(DeviceState::new(positions, contents))
        });
        saved.map_err(|error| self.0.blame(error))
    }

    fn resume(&mut self) -> Result<(), Fault> {
        let mut state = self.0.state.lock();
        if state.session.as_mut().is_some_and(|rings| std::mem::take(&mut rings.is_suspended)) {
            state.tell(|daemon, rings| rings.start(daemon, &self.0.fault));
        }
        Ok(())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.tell(|daemon, rings| daemon.stop(&rings.activation));
        state.session = None;
    }
}
