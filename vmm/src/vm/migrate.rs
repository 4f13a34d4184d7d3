//! Leads a running VM through a live migration.
//!
//! The caller's thread copies memory while the guest runs, so the supervisor goes on serving requests. The
//! supervisor itself does all that follows the guest's stop, so no request comes between.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{io, thread};

use ringlet_devices::block::Disk;
use ringlet_devices::net::send_rarp;
use ringlet_state::arch::Processor;
use ringlet_state::encode;
use ringlet_state::machine as saved;
use ringlet_state::migration::{FdRole, FinalState};
use ringlet_sys::socket_file::SocketFile;
use ringlet_sys::{retry_while_busy, warn_limited};
use ringlet_vhost_user::frontend::Daemon;
use ringlet_virtqueue::DirtyLog;
use rustix::fs::{MemfdFlags, memfd_create};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use super::handle::Vm;
use super::machine::Machine;
use super::share_locks::WriteLocks;
use super::supervisor::{Request, Supervisor};
use crate::arch;
use crate::device_manager::{OpenDevice, lend_listener, pmem_ranges};
use crate::error::{Context, Error, Result, chain, invalid};
use crate::migration::{
    Contents, HandoverError, Migration, MigrationProgress, Offer, Precopy, Sender, Status,
};

/// A throttled guest runs for a part of each such period.
const THROTTLE_PERIOD: Duration = Duration::from_millis(20);
/// How long a failed receiver may take to let go of the locks. It gives up on a silent link after 30 seconds.
const LOCK_TIMEOUT: Duration = Duration::from_secs(45);
/// How long to look for a moment at which the guest has no write lock on a share.
const UNLOCK_TIMEOUT: Duration = Duration::from_secs(5);
const UNLOCK_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// How long a guest that has arrived waits for a reader that has slipped in under one of its locks.
const READER_TIMEOUT: Duration = Duration::from_secs(5);
/// When a guest that has arrived announces itself. A bridge may not forward at once, and frames get lost.
const ANNOUNCEMENTS: [Duration; 4] =
    [Duration::ZERO, Duration::from_millis(50), Duration::from_millis(250), Duration::from_secs(1)];

/// What the supervisor keeps during a migration.
pub struct Departure {
    /// `None` if no memory is copied.
    log: Option<Arc<DirtyLog>>,
    /// The encoded config that was offered.
    config: Vec<u8>,
    is_local: bool,
}

/// What the caller's thread gets at the start.
struct Start {
    offer: Offer,
    fds: Vec<OwnedFd>,
    contents: Contents,
}

enum Attempt {
    Over(Result<(), HandoverError>),
    /// The guest has a write lock, and runs on. Nothing was sent.
    Locked(Box<Sender>, io::Error),
}

impl Vm {
    /// Moves the running guest to another process, which has [received](crate::VmBuilder::from_migration)
    /// it on return. This VM then ends with [`Exit::Migrated`](crate::Exit::Migrated).
    ///
    /// Disks and shares are not copied, so the receiver must reach the same files. vsock connections end, and
    /// with them the streams of commands.
    ///
    /// After an error the guest goes on here, unless that is [`Error::MigrationUnconfirmed`].
    pub fn migrate(&self, migration: &Migration) -> Result<MigrationProgress> {
        let status = Arc::new(Status::new().context("begin a migration")?);
        let is_local = migration.is_local;
        let shared_status = status.clone();
        let start = self.on_supervisor(move |supervisor, machine| {
            supervisor.begin_migration(machine, is_local, shared_status)
        })??;
        match self.send(migration, start, status.clone()) {
            Ok(()) => Ok(status.progress()),
            Err(error) => {
                self.on_supervisor(|supervisor, machine| supervisor.end_migration(machine))?;
                Err(error)
            }
        }
    }

    /// How far the migration has got, if one is under way or complete.
    pub fn migration_progress(&self) -> Option<MigrationProgress> {
        self.shared.migration.lock().as_ref().map(|status| status.progress())
    }

    /// Makes the migration that is under way fail, if there is one. This doesn't wait.
    pub fn cancel_migration(&self) {
        if let Some(status) = &*self.shared.migration.lock() {
            status.canceller.cancel();
        }
    }

    fn on_supervisor<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Supervisor, &Machine) -> T + Send + 'static,
    ) -> Result<T> {
        self.ask(|reply| {
            Request::Migration(Box::new(move |supervisor, machine| {
                let _ = reply.send(task(supervisor, machine));
            }))
        })
    }

    /// Like [`on_supervisor`](Self::on_supervisor), for a step whose error ends the migration.
    fn step<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Supervisor, &Machine) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        self.on_supervisor(task).map_err(io::Error::other)?
    }

    fn send(&self, migration: &Migration, start: Start, status: Arc<Status>) -> Result<()> {
        let destination = migration.destination.clone();
        let log_end = start.contents.end();
        let mut sender = Sender::connect(migration, start.contents, status.clone())?;
        let locks = WriteLocks::choose(migration, sender.is_unix());
        let failed = |sender: &mut Sender, error| Error::SendMigration {
            destination: destination.clone(),
            source: sender.explain(error),
        };
        // A lock that the guest never gives up is found before any memory is sent.
        let started = self.await_locks(locks).and_then(|()| {
            sender.offer(&start.offer, start.fds)?;
            self.step(move |supervisor, machine| supervisor.start_logging(machine, log_end))?;
            sender.note_used()
        });
        started.map_err(|error| failed(&mut sender, error))?;
        let mut deadline = None;
        let outcome = loop {
            self.precopy(migration, &mut sender, &status)
                .map_err(|error| failed(&mut sender, error))?;
            let deadline = *deadline.get_or_insert(Instant::now() + UNLOCK_TIMEOUT);
            match self.on_supervisor(move |supervisor, machine| {
                supervisor.try_hand_over(machine, sender, locks)
            })? {
                Attempt::Over(outcome) => break outcome,
                Attempt::Locked(_, cause) if Instant::now() > deadline => {
                    break Err(HandoverError::Refused(cause));
                }
                Attempt::Locked(unused, _) => sender = *unused,
            }
            thread::sleep(UNLOCK_POLL_INTERVAL);
        };
        match outcome {
            Ok(()) => Ok(()),
            Err(HandoverError::Refused(source)) => {
                Err(Error::SendMigration { destination, source })
            }
            Err(HandoverError::Unconfirmed(source)) => {
                Err(Error::MigrationUnconfirmed { destination, source })
            }
        }
    }

    fn await_locks(&self, locks: WriteLocks) -> io::Result<()> {
        let deadline = Instant::now() + UNLOCK_TIMEOUT;
        loop {
            match self.step(move |supervisor, _| locks.check(&supervisor.resources.devices)) {
                Err(error)
                    if error.kind() == io::ErrorKind::WouldBlock && Instant::now() < deadline =>
                {
                    thread::sleep(UNLOCK_POLL_INTERVAL);
                }
                checked => return checked,
            }
        }
    }

    /// Copies memory while the guest runs, until the rest is small enough.
    fn precopy(
        &self,
        migration: &Migration,
        sender: &mut Sender,
        status: &Status,
    ) -> io::Result<()> {
        let deadline = status.started.checked_add(migration.timeout);
        let mut precopy = Precopy::new(migration.downtime);
        thread::scope(|scope| {
            let (throttle, percents) = mpsc::channel();
            let thread = thread::Builder::new().name("ringlet-slow".into());
            thread.spawn_scoped(scope, move || self.throttle(&percents))?;
            loop {
                let round = sender.send_round(deadline)?;
                self.flush_images()?;
                let log = self.step(|supervisor, machine| supervisor.collect_dirty(machine))?;
                if precopy.is_done(round, sender.note_dirty(log.as_deref())) {
                    return Ok(());
                }
                if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                    return if migration.finishes_at_timeout {
                        Ok(())
                    } else {
                        Err(timed_out(migration))
                    };
                }
                status.progress.lock().throttle_percent = precopy.throttle_percent;
                let _ = throttle.send(precopy.throttle_percent);
            }
        })
    }

    /// Holds the vCPUs back for the latest of the `percents` of the time, until their sender is dropped.
    fn throttle(&self, percents: &mpsc::Receiver<u32>) {
        let mut percent = 0;
        let mut next_stall: Option<Instant> = None;
        loop {
            let wait =
                next_stall.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
            match percents.recv_timeout(wait) {
                Ok(new) => percent = new,
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => {
                    let time = THROTTLE_PERIOD * percent / 100;
                    let _ = self
                        .on_supervisor(move |supervisor, machine| supervisor.stall(machine, time));
                    next_stall = None;
                }
            }
            if percent > 0 {
                next_stall.get_or_insert(Instant::now() + THROTTLE_PERIOD * (100 - percent) / 100);
            }
        }
    }

    /// Leaves the flush during the downtime little to do.
    fn flush_images(&self) -> io::Result<()> {
        let (disks, pmem) = self.step(|supervisor, _| {
            let devices = &supervisor.resources.devices;
            let disks: Vec<Arc<Disk>> =
                devices.values().filter_map(|device| device.disk.clone()).collect();
            Ok((disks, pmem_ranges(devices)))
        })?;
        disks.iter().try_for_each(|disk| disk.flush())?;
        pmem.iter().try_for_each(|pmem| pmem.image.sync())
    }
}

fn timed_out(migration: &Migration) -> io::Error {
    let Migration { timeout, downtime, .. } = migration;
    let cause = format!(
        "after {timeout:?}, the rest would still take more than {downtime:?}; allow more time or more \
         downtime, or give timeout_strategy=ignore"
    );
    io::Error::new(io::ErrorKind::TimedOut, cause)
}

impl Supervisor {
    /// Whether the VM must stay as it is.
    pub(super) fn is_migrating(&self) -> bool {
        self.shared.migration.lock().is_some() || self.is_released
    }

    fn daemons(&self) -> impl Iterator<Item = &Daemon> {
        self.resources.devices.values().filter_map(|device| device.host_ends.daemon.as_ref())
    }

    fn console_listeners(&self) -> impl Iterator<Item = &Arc<SocketFile>> {
        self.resources.relays.iter().filter_map(|relay| relay.socket.as_ref())
    }

    fn set_owns_socket_files(&self, owns: bool) {
        let devices = self.resources.devices.values();
        let listeners = devices.flat_map(|device| &device.host_ends.listeners);
        listeners.chain(self.console_listeners()).for_each(|socket| socket.set_owns_file(owns));
    }

    fn departure(&self) -> io::Result<&Departure> {
        self.departure.as_ref().ok_or_else(|| io::Error::other("the guest has rebooted; try again"))
    }

    fn begin_migration(
        &mut self,
        machine: &Machine,
        is_local: bool,
        status: Arc<Status>,
    ) -> Result<Start> {
        const TASK: &str = "begin a migration";
        if self.is_migrating() {
            return Err(Error::Migrating);
        }
        let devices = &self.resources.devices;
        if let Some(OpenDevice { id, .. }) =
            devices.values().find(|device| device.virtio().is_none())
        {
            invalid!("{id:?} is a device of this host, and can't migrate; remove it first");
        }
        let contents = Contents::new(machine.memory.memory(), devices, is_local);
        if contents.end().is_some() {
            self.daemons().try_for_each(Daemon::check_logs_writes).context(TASK)?;
        }
        let processor = (!is_local).then(|| self.processor(machine)).transpose().context(TASK)?;
        let lent = if is_local { self.lend(machine) } else { Ok(Vec::new()) };
        let lent = lent.inspect_err(|_| self.daemons().for_each(Daemon::end_lending));
        let (roles, fds) = lent.context(TASK)?.into_iter().unzip();
        let offer = Offer {
            arch: arch::NAME.into(),
            config: self.shared.config.lock().for_snapshot(),
            placement: self.shared.placement.lock().clone(),
            processor,
            agent_version: self.agent_version.unwrap_or(ringlet_agent::protocol::VERSION),
            images: contents.images(),
            fds: roles,
        };
        self.departure = Some(Departure { log: None, config: encode(&offer.config), is_local });
        *self.shared.migration.lock() = Some(status);
        Ok(Start { offer, fds, contents })
    }

    fn processor(&self, machine: &Machine) -> io::Result<Processor> {
        machine.set_paused(true);
        let processor = machine.processor();
        self.resume_unless_paused(machine);
        processor
    }

    /// Copies of all the fds that a local migration passes.
    fn lend(&self, machine: &Machine) -> io::Result<Vec<(FdRole, OwnedFd)>> {
        let mut fds = Vec::new();
        // All regions of RAM are in one memfd.
        if let Some(ram) =
            machine.memory.memory().mapping().iter().find_map(GuestMemoryRegion::file_offset)
        {
            fds.push((FdRole::Ram, ram.file().as_fd().try_clone_to_owned()?));
        }
        for device in self.resources.devices.values() {
            fds.extend(device.lend()?);
        }
        for listener in self.console_listeners() {
            fds.push(lend_listener(listener)?);
        }
        Ok(fds)
    }

    /// Has vCPUs and devices log their writes, if there is an `end` to the addresses that matter.
    fn start_logging(&mut self, machine: &Machine, end: Option<u64>) -> io::Result<()> {
        self.departure()?;
        let (Some(departure), Some(end)) = (&mut self.departure, end) else { return Ok(()) };
        // The kernel's vhost refuses a log that doesn't cover all of its memory table.
        let size = DirtyLog::size_for(end.max(machine.memory.memory().mapping().last_addr().0 + 1));
        let file = File::from(memfd_create("ringlet-dirty-log", MemfdFlags::CLOEXEC)?);
        file.set_len(size)?;
        let log = departure.log.insert(DirtyLog::map(file, 0, size)?.into());
        machine.set_dirty_log(Some(log.clone()))
    }

    fn collect_dirty(&self, machine: &Machine) -> io::Result<Option<Arc<DirtyLog>>> {
        let log = self.departure()?.log.clone();
        if let Some(log) = &log {
            machine.memory.collect_dirty(log)?;
        }
        Ok(log)
    }

    fn stall(&self, machine: &Machine, time: Duration) {
        machine.set_paused(true);
        thread::sleep(time);
        self.resume_unless_paused(machine);
    }

    /// Stops the guest, and gives it to the receiver unless it has a lock that can't move.
    fn try_hand_over(&mut self, machine: &Machine, sender: Sender, locks: WriteLocks) -> Attempt {
        if let Err(error) = self.check_unchanged() {
            return Attempt::Over(Err(HandoverError::Refused(error)));
        }
        if let Err(cause) = locks.check(&self.resources.devices) {
            return Attempt::Locked(sender.into(), cause);
        }
        let stopped_at = Instant::now();
        machine.set_paused(true);
        let state = machine.suspend(&self.kvm);
        // A request that was in flight may have taken one.
        if let Err(cause) = locks.check(&self.resources.devices) {
            machine.devices.resume();
            self.resume_unless_paused(machine);
            return Attempt::Locked(sender.into(), cause);
        }
        Attempt::Over(self.hand_over(machine, sender, locks, state, stopped_at))
    }

    fn hand_over(
        &mut self,
        machine: &Machine,
        mut sender: Sender,
        locks: WriteLocks,
        state: io::Result<saved::Machine>,
        stopped_at: Instant,
    ) -> Result<(), HandoverError> {
        self.is_released = true;
        let sent =
            state.and_then(|state| self.send_stopped_guest(machine, &mut sender, locks, state));
        let sent = sent.map_err(HandoverError::Refused);
        match sent.and_then(|()| sender.commit()) {
            Ok(()) => {
                sender.record_downtime(stopped_at.elapsed());
                self.has_migrated = true;
                Ok(())
            }
            Err(HandoverError::Refused(error)) => {
                let error = sender.explain(error);
                // The receiver lets go of its locks when the link closes.
                drop(sender);
                let Err(cause) = self.take_back(machine, LOCK_TIMEOUT) else {
                    self.resume_unless_paused(machine);
                    return Err(HandoverError::Refused(error));
                };
                self.set_paused(machine, true);
                Err(HandoverError::Unconfirmed(io::Error::other(format!(
                    "{error}; {}",
                    chain(&cause)
                ))))
            }
            Err(unconfirmed) => {
                self.set_paused(machine, true);
                Err(unconfirmed)
            }
        }
    }

    fn check_unchanged(&self) -> io::Result<()> {
        let departure = self.departure()?;
        if encode(&self.shared.config.lock().for_snapshot()) != departure.config {
            return Err(io::Error::other("the VM's devices have changed meanwhile; try again"));
        }
        self.daemons().filter(|_| departure.is_local).try_for_each(Daemon::check_still_lent)
    }

    fn send_stopped_guest(
        &self,
        machine: &Machine,
        sender: &mut Sender,
        locks: WriteLocks,
        state: saved::Machine,
    ) -> io::Result<()> {
        // A worker that has panicked has lost its requests, so the rings can't be trusted.
        self.threads.check().map_err(io::Error::other)?;
        let (lock_fds, fds): (_, Vec<_>) = locks.lend(&self.resources.devices).into_iter().unzip();
        self.resources.devices.values().try_for_each(OpenDevice::begin_release)?;
        self.set_owns_socket_files(!self.departure()?.is_local);
        sender.note_dirty(self.collect_dirty(machine)?.as_deref());
        let is_paused = self.shared.paused.load(SeqCst);
        sender.send_rest(FinalState { machine: state, is_paused, lock_fds }, &fds)?;
        self.resources.devices.values().try_for_each(OpenDevice::finish_release)
    }

    /// Locks the devices' files and starts the devices, if they are released. The vCPUs stay as they are.
    pub(super) fn take_back(&mut self, machine: &Machine, timeout: Duration) -> Result<()> {
        if self.is_released {
            for device in self.resources.devices.values() {
                retry_while_busy(timeout, || device.acquire())
                    .context("take the VM's files over")?;
            }
            self.set_owns_socket_files(true);
            machine.devices.resume();
            self.is_released = false;
            self.stop_logging(machine);
        }
        Ok(())
    }

    /// Cleans up after a migration that has failed.
    fn end_migration(&mut self, machine: &Machine) {
        self.daemons().for_each(Daemon::end_lending);
        *self.shared.migration.lock() = None;
        if !self.is_released {
            self.stop_logging(machine);
        }
    }

    fn stop_logging(&mut self, machine: &Machine) {
        if self.departure.take().is_some_and(|departure| departure.log.is_some())
            && let Err(error) = machine.set_dirty_log(None)
        {
            warn_limited!("can't turn the dirty log off: {error}");
        }
    }

    /// Starts the devices of a guest that has arrived. Returns whether it can run. If not, this is still the
    /// only copy of it, and a resume tries again.
    pub(super) fn take_over(&mut self, machine: &Machine) -> bool {
        self.is_released = true;
        if let Err(error) = self.take_back(machine, READER_TIMEOUT) {
            tracing::warn!("the VM has arrived, but stays paused: {}", chain(&error));
        }
        if !self.shared.config.lock().networks.is_empty() {
            self.announcements = ANNOUNCEMENTS.map(|delay| Instant::now() + delay).into();
        }
        !self.is_released
    }

    /// Tells the guest's networks that it is here, so that switches send its frames this way.
    pub(super) fn announce(&self) {
        let config = self.shared.config.lock();
        for device in self.resources.devices.values() {
            let Some(network) = config.networks.iter().find(|network| network.id == device.id)
            else {
                continue;
            };
            device.virtio().inspect(|card| card.announce());
            // This is for a guest that can't be asked. It fails while the tap is down.
            if let (Some(tap), Some(mac)) = (device.host_ends.taps.first(), network.mac) {
                let _ = send_rarp(tap, mac);
            }
        }
    }
}
