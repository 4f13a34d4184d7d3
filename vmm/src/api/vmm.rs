//! The VMM's state machine.
//!
//! ```text
//!          create            boot
//! Empty ──────────► Created ──────► Running ──► Closed
//!   │ ◄──────────           ◄──────    ▲     the guest ends, or `close` in any state
//!   │      delete           shutdown   │
//!   └──────────────────────────────────┘
//!       restore, or receive a migration
//! ```
//!
//! A transition that fails leaves the state as it was.

use std::io;
use std::path::Path;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex, MutexGuard};
use serde_json::Value;

use super::bodies::{Info, VmState};
use super::event_monitor::EventMonitor;
use super::migration::{ReceiveMigration, SendMigration};
use crate::config::{Console, Device, VmConfig};
use crate::error::{Context, Error, Result};
use crate::exit::Exit;
use crate::migration::{MigrationListener, MigrationProgress};
use crate::options::json::write_config;
use crate::vm::{Plugged, PreparedVm, Vm, VmBuilder};

/// What a program adds to each VM of its [`Vmm`].
pub trait Hooks: Send + Sync {
    /// Adjusts the config of a VM that a request creates or restores.
    fn configure(&self, builder: VmBuilder) -> Result<VmBuilder> {
        Ok(builder)
    }

    /// Runs before the start of a VM that has a [`Console::Stdio`], for example to put the terminal
    /// in raw mode. The returned guard is dropped when the VMM gives that VM up.
    fn claim_stdio(&self) -> io::Result<Box<dyn Send>> {
        Ok(Box::new(()))
    }

    /// Where the VMM reports its events. It asks once.
    fn event_monitor(&self) -> Option<Arc<EventMonitor>> {
        None
    }

    /// Whether a migration over TCP needs TLS, unless its request turns that off.
    fn needs_migration_tls(&self) -> bool {
        true
    }
}

struct NoHooks;

impl Hooks for NoHooks {}

#[derive(Debug, thiserror::Error)]
pub(super) enum VmmError {
    #[error("there is no VM; create or restore one")]
    NoVm,
    #[error("this process has its VM already; delete that, or start another process")]
    HasVm,
    #[error("the VM doesn't run; boot it first")]
    NotBooted,
    #[error("the VM has booted already; reboot it, or shut it down first")]
    Booted,
    #[error("this process is receiving a migration; wait for the end of that, or cancel it")]
    Receiving,
    #[error("no migration is under way")]
    NotMigrating,
    #[error("this process is ending; start another")]
    Closed,
    #[error(transparent)]
    Vm(#[from] Error),
}

pub(super) struct Running {
    pub vm: Vm,
    /// For `vm.info` once the VM has ended. As a `VmConfig`, this would keep the VM's fds open.
    config_at_start: Value,
    has_serial_on_stdio: bool,
}

enum State {
    Empty,
    Created(Box<VmConfig>),
    Receiving(Arc<MigrationListener>),
    Running {
        running: Arc<Running>,
        _stdio_guard: Option<Box<dyn Send>>,
    },
    /// With the VM that was running at the end, if any.
    Closed(Option<Arc<Running>>),
}

impl State {
    fn check_empty(&self) -> Result<(), VmmError> {
        match self {
            Self::Empty => Ok(()),
            Self::Created(_) | Self::Running { .. } => Err(VmmError::HasVm),
            Self::Receiving(_) => Err(VmmError::Receiving),
            Self::Closed(_) => Err(VmmError::Closed),
        }
    }

    fn running(&self) -> Result<Arc<Running>, VmmError> {
        match self {
            Self::Empty => Err(VmmError::NoVm),
            Self::Created(_) => Err(VmmError::NotBooted),
            Self::Receiving(_) => Err(VmmError::Receiving),
            Self::Running { running, .. } | Self::Closed(Some(running)) => Ok(running.clone()),
            Self::Closed(None) => Err(VmmError::Closed),
        }
    }

    /// Stops the VM, and returns the config that would boot it again.
    fn stop_vm(&self) -> Result<VmConfig, VmmError> {
        let running = self.running()?;
        let config = running.vm.config();
        running.vm.stop();
        match (running.vm.wait(), self) {
            (Ok(Exit::Stopped), Self::Running { .. }) => Ok(config),
            // The VM had ended by itself, which closes the VMM.
            _ => Err(VmmError::Closed),
        }
    }
}

/// Holds at most one VM, which API requests may create, boot, shut down and delete. The VMM closes
/// when its VM ends in any other way, or on request.
pub struct Vmm {
    hooks: Box<dyn Hooks>,
    monitor: Option<Arc<EventMonitor>>,
    state: Mutex<State>,
    state_changed: Condvar,
}

/// A VMM without [`Hooks`].
impl Default for Vmm {
    fn default() -> Self {
        Self::new(NoHooks)
    }
}

impl Vmm {
    /// A VMM that has no VM yet.
    pub fn new(hooks: impl Hooks + 'static) -> Self {
        let vmm = Self {
            monitor: hooks.event_monitor(),
            hooks: Box::new(hooks),
            state: State::Empty.into(),
            state_changed: Condvar::new(),
        };
        vmm.report("vmm", "starting");
        vmm
    }

    pub(super) fn report(&self, source: &str, event: &str) {
        if let Some(monitor) = &self.monitor {
            monitor.report(source, event, Value::Null);
        }
    }

    /// See [`Vm::refresh_console_size`].
    pub fn refresh_console_size(&self) {
        if let Ok(running) = self.running() {
            running.vm.refresh_console_size();
        }
    }

    /// A VMM that starts with this VM, which is `paused` or runs at once.
    pub fn with_vm(hooks: impl Hooks + 'static, vm: PreparedVm, paused: bool) -> Result<Self> {
        let vmm = Self::new(hooks);
        vmm.start(&mut vmm.state.lock(), vm, paused)?;
        Ok(vmm)
    }

    /// Presses the ACPI power button, if a VM runs.
    pub fn press_power_button(&self) {
        if let Ok(running) = self.running() {
            running.vm.press_power_button();
        }
    }

    /// Stops the VM if one runs, and takes no other.
    pub fn close(&self) {
        let mut state = self.state.lock();
        let last = state.running().ok();
        if let Some(running) = &last {
            running.vm.stop();
        }
        if let State::Receiving(listener) = &*state {
            listener.cancel();
        }
        *state = State::Closed(last);
        self.state_changed.notify_all();
    }

    /// Waits until the VMM closes. Returns [`Exit::PowerOff`] if the guest powered off, [`Exit::Migrated`] if
    /// it has moved, and [`Exit::Stopped`] after a [`close`](Self::close). Any other end is an error, with the end of
    /// the kernel's log unless the serial port has shown that already.
    pub fn wait(&self) -> Result<Exit> {
        let result = self.wait_for_end();
        self.report("vmm", "shutdown");
        result
    }

    fn wait_for_end(&self) -> Result<Exit> {
        let Some(running) = self.wait_until_closed() else { return Ok(Exit::Stopped) };
        match running.vm.wait()? {
            exit @ (Exit::PowerOff | Exit::Stopped | Exit::Migrated) => Ok(exit),
            exit if running.has_serial_on_stdio => {
                Err(Error::GuestEnded { exit, log: String::new() })
            }
            exit => Err(Error::GuestEnded { exit, log: running.vm.kernel_log() }),
        }
    }

    /// Returns the VM that was running at the end, if any.
    pub(super) fn wait_until_closed(&self) -> Option<Arc<Running>> {
        loop {
            let mut state = self.state.lock();
            while matches!(*state, State::Empty | State::Created(_) | State::Receiving(_)) {
                self.state_changed.wait(&mut state);
            }
            let running = state.running().ok()?;
            drop(state);
            let _ = running.vm.wait();
            // If a request shut the VM down or deleted it, the state has moved on.
            let mut state = self.state.lock();
            if state.running().is_ok_and(|current| Arc::ptr_eq(&current, &running)) {
                *state = State::Closed(Some(running.clone()));
                return Some(running);
            }
        }
    }

    fn start(&self, state: &mut State, prepared: PreparedVm, paused: bool) -> Result<()> {
        let config = &prepared.config;
        let config_at_start = write_config(config.clone());
        let has_serial_on_stdio = config.serial == Console::Stdio;
        let mut stdio_guard = None;
        if has_serial_on_stdio || config.console == Console::Stdio {
            stdio_guard = Some(self.hooks.claim_stdio().context("use the terminal")?);
        }
        let [before, after] =
            if prepared.is_restore() { ["restoring", "restored"] } else { ["booting", "booted"] };
        self.report("vm", before);
        let vm = if paused { prepared.start_paused()? } else { prepared.start()? };
        self.report("vm", after);
        if let Some(monitor) = self.monitor.clone() {
            vm.shared.events.observe(Box::new(move |event| monitor.report_vm(event)));
        }
        let running = Arc::new(Running { vm, config_at_start, has_serial_on_stdio });
        *state = State::Running { running, _stdio_guard: stdio_guard };
        self.state_changed.notify_all();
        Ok(())
    }

    pub(super) fn create(&self, builder: VmBuilder) -> Result<(), VmmError> {
        let mut state = self.state.lock();
        state.check_empty()?;
        if builder.config.payload.kernel.is_none() && builder.config.payload.firmware.is_none() {
            let message = "payload.kernel is missing; `ringlet kernel path` prints one";
            return Err(Error::Config(message.into()).into());
        }
        let builder = self.hooks.configure(builder.hotplug(true))?.checked()?;
        *state = State::Created(builder.config.into());
        Ok(())
    }

    pub(super) fn restore(&self, snapshot: &Path, paused: bool) -> Result<(), VmmError> {
        let mut state = self.state.lock();
        state.check_empty()?;
        let prepared = self.hooks.configure(VmBuilder::from_snapshot(snapshot)?)?.prepare()?;
        Ok(self.start(&mut state, prepared, paused)?)
    }

    pub(super) fn send_migration(&self, request: SendMigration) -> Result<(), VmmError> {
        let migration = request.migration(self.hooks.needs_migration_tls())?;
        let result = self.running()?.vm.migrate(&migration);
        let MigrationProgress { elapsed, sent_bytes, downtime, .. } =
            result.inspect_err(|_| self.report("vm", "migration-failed"))?;
        tracing::info!(
            "migrated in {elapsed:.1?}, with {:.1?} of downtime and {} MiB sent",
            downtime.unwrap_or_default(),
            sent_bytes >> 20
        );
        Ok(())
    }

    pub(super) fn receive_migration(&self, request: ReceiveMigration) -> Result<(), VmmError> {
        let mut state = self.state.lock();
        state.check_empty()?;
        let listener = Arc::new(request.listen(self.hooks.needs_migration_tls())?);
        *state = State::Receiving(listener.clone());
        // The wait has no end, so it goes without the lock.
        let prepared = MutexGuard::unlocked(&mut state, || self.receive(&listener));
        if !matches!(*state, State::Receiving(_)) {
            return Err(VmmError::Closed);
        }
        *state = State::Empty;
        let started = prepared.and_then(|prepared| self.start(&mut state, prepared, false));
        Ok(started.inspect_err(|_| self.report("vm", "migration-receive-failed"))?)
    }

    fn receive(&self, listener: &MigrationListener) -> Result<PreparedVm> {
        let offered = VmBuilder::from_migration(listener)?;
        let origin = offered.origin.clone();
        self.hooks.configure(offered).inspect_err(|error| origin.refuse(error))?.prepare()
    }

    pub(super) fn cancel_migration(&self) -> Result<(), VmmError> {
        match &*self.state.lock() {
            State::Receiving(listener) => listener.cancel(),
            state => {
                let vm = &state.running()?.vm;
                vm.migration_progress().ok_or(VmmError::NotMigrating)?;
                vm.cancel_migration();
            }
        }
        Ok(())
    }

    pub(super) fn boot(&self) -> Result<(), VmmError> {
        let mut state = self.state.lock();
        let State::Created(config) = &*state else {
            state.running()?;
            return Err(VmmError::Booted);
        };
        let prepared = VmBuilder::with_config(VmConfig::clone(config)).prepare()?;
        Ok(self.start(&mut state, prepared, false)?)
    }

    pub(super) fn shut_down(&self) -> Result<(), VmmError> {
        let mut state = self.state.lock();
        *state = State::Created(state.stop_vm()?.into());
        Ok(())
    }

    pub(super) fn delete(&self) -> Result<(), VmmError> {
        let mut state = self.state.lock();
        if !matches!(*state, State::Created(_)) {
            state.stop_vm()?;
        }
        *state = State::Empty;
        Ok(())
    }

    /// Returns the device's id and PCI address if the VM has booted. Otherwise only its config changes.
    pub(super) fn add_device(&self, mut device: Device) -> Result<Option<Plugged>, VmmError> {
        let running = match &mut *self.state.lock() {
            State::Created(config) => {
                config.admit(&mut device)?;
                config.insert(device);
                return Ok(None);
            }
            state => state.running()?,
        };
        // Hotplug may take long, so it runs without the lock.
        Ok(Some(running.vm.add_device(device)?))
    }

    pub(super) fn remove_device(&self, id: &str) -> Result<(), VmmError> {
        let running = match &mut *self.state.lock() {
            State::Created(config) => {
                config.check_removable(id)?;
                config.remove(id);
                return Ok(());
            }
            state => state.running()?,
        };
        Ok(running.vm.remove_device(id)?)
    }

    pub(super) fn running(&self) -> Result<Arc<Running>, VmmError> {
        self.state.lock().running()
    }

    pub(super) fn info(&self) -> Result<Info, VmmError> {
        let running = match &*self.state.lock() {
            State::Created(config) => {
                return Ok(Info {
                    config: write_config(VmConfig::clone(config)),
                    state: VmState::Created,
                    memory_actual_size: config.memory.requested_size(),
                });
            }
            state => state.running()?,
        };
        let vm = &running.vm;
        // A VM drops its config as it ends, so read the config first, and then check for the end.
        let config = write_config(vm.config());
        let (config, state) = match vm.try_wait() {
            Ok(None) if vm.is_paused() => (config, VmState::Paused),
            Ok(None) => (config, VmState::Running),
            _ => (running.config_at_start.clone(), VmState::Shutdown),
        };
        let memory_actual_size = vm.memory_size().saturating_sub(vm.balloon_size().unwrap_or(0));
        Ok(Info { config, state, memory_actual_size })
    }
}
