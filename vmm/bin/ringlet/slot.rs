//! The one VM of `ringlet vm`, which requests may bring, boot, shut down and delete.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use parking_lot::{Condvar, Mutex};
use ringlet::{Console, Device, Exit, Plugged, PreparedVm, Vm, VmBuilder};
use serde_json::Value;

use crate::description::Description;
use crate::terminal::RawMode;

/// What the command line says of every VM.
pub struct Recipe {
    pub flags: Description,
    pub hotplug: bool,
    pub sandbox: bool,
}

impl Recipe {
    pub fn booting(&self, given: Description) -> VmBuilder {
        let defaults = Vm::builder().own_init(None).serial(Console::Null).console(Console::Stdio);
        self.flags
            .clone()
            .add_to(given.add_to(defaults))
            .hotplug(self.hotplug)
            .sandbox(self.sandbox)
    }

    pub fn restoring(&self, snapshot: &Path) -> Result<VmBuilder> {
        Ok(self.flags.clone().add_to(VmBuilder::from_snapshot(snapshot)?).sandbox(self.sandbox))
    }
}

pub struct Running {
    pub vm: Vm,
    /// The configuration, as the API shows it.
    pub at_start: Value,
}

/// Why a request doesn't suit the slot as it is.
#[derive(Debug, thiserror::Error)]
pub enum WrongState {
    #[error("there is no VM; create or restore one")]
    Empty,
    #[error("this process has its VM already; delete that, or start another process")]
    Taken,
    #[error("the VM doesn't run; boot it first")]
    NotBooted,
    #[error("the VM has booted already; reboot it, or shut it down first")]
    Booted,
    #[error("this process is ending; start another")]
    Closed,
}

enum State {
    Empty,
    Created(Box<VmBuilder>),
    Running(Arc<Running>, #[allow(dead_code, reason = "it acts when dropped")] Option<RawMode>),
    /// With the VM that ran last, if the process ends with it.
    Closed(Option<Arc<Running>>),
}

impl State {
    fn check_empty(&self) -> Result<(), WrongState> {
        match self {
            Self::Empty => Ok(()),
            Self::Created(_) | Self::Running(..) => Err(WrongState::Taken),
            Self::Closed(_) => Err(WrongState::Closed),
        }
    }

    fn running(&self) -> Result<Arc<Running>, WrongState> {
        match self {
            Self::Empty => Err(WrongState::Empty),
            Self::Created(_) => Err(WrongState::NotBooted),
            Self::Running(running, _) | Self::Closed(Some(running)) => Ok(running.clone()),
            Self::Closed(None) => Err(WrongState::Closed),
        }
    }

    /// Stops the VM, and returns what would boot it again.
    fn halt(&self) -> Result<VmBuilder> {
        let running = self.running()?;
        let description = running.vm.description();
        running.vm.stop();
        match (running.vm.wait(), self) {
            (Ok(Exit::Stopped), Self::Running(..)) => Ok(description),
            _ => bail!(WrongState::Closed),
        }
    }
}

pub struct Slot {
    recipe: Recipe,
    state: Mutex<State>,
    changed: Condvar,
}

/// Whether the `"serial"` port or the `"console"` is on this process's streams.
pub fn is_on_stdio(config: &Value, name: &str) -> bool {
    config[name]["mode"] == "Tty"
}

// After an error, each of these leaves the state as it was.
impl Slot {
    pub fn new(recipe: Recipe) -> Self {
        Self { recipe, state: State::Empty.into(), changed: Condvar::new() }
    }

    fn start(&self, state: &mut State, prepared: PreparedVm, paused: bool) -> Result<()> {
        let at_start = prepared.config_as_json();
        let uses_terminal = is_on_stdio(&at_start, "serial") || is_on_stdio(&at_start, "console");
        let raw =
            uses_terminal.then(RawMode::enter).transpose().context("can't use the terminal")?;
        let vm = if paused { prepared.start_paused() } else { prepared.start() }?;
        *state = State::Running(Running { vm, at_start }.into(), raw);
        self.changed.notify_all();
        Ok(())
    }

    /// Starts the VM of the command line.
    pub fn fill(&self, prepared: PreparedVm, paused: bool) -> Result<()> {
        self.start(&mut self.state.lock(), prepared, paused)
    }

    pub fn restore(&self, snapshot: &Path, paused: bool) -> Result<()> {
        let mut state = self.state.lock();
        state.check_empty()?;
        self.start(&mut state, self.recipe.restoring(snapshot)?.prepare()?, paused)
    }

    pub fn create(&self, description: Description) -> Result<()> {
        let mut state = self.state.lock();
        state.check_empty()?;
        if description.kernel.is_none() {
            bail!(ringlet::Error::Config(
                "payload.kernel is missing; `ringlet kernel path` prints one".into()
            ));
        }
        *state = State::Created(self.recipe.booting(description).checked()?.into());
        Ok(())
    }

    pub fn boot(&self) -> Result<()> {
        let mut state = self.state.lock();
        let State::Created(builder) = &*state else {
            bail!(state.running().err().unwrap_or(WrongState::Booted));
        };
        let prepared = builder.clone().prepare()?;
        self.start(&mut state, prepared, false)
    }

    pub fn shut_down(&self) -> Result<()> {
        let mut state = self.state.lock();
        *state = State::Created(state.halt()?.into());
        Ok(())
    }

    pub fn delete(&self) -> Result<()> {
        let mut state = self.state.lock();
        if !matches!(*state, State::Created(_)) {
            drop(state.halt()?);
        }
        *state = State::Empty;
        Ok(())
    }

    /// Changes a VM that has yet to boot, or else the one that runs, which may take long.
    fn change<A, T>(
        &self,
        argument: A,
        created: impl FnOnce(&mut VmBuilder, A) -> ringlet::Result<()>,
        running: impl FnOnce(&Vm, A) -> ringlet::Result<T>,
    ) -> Result<Option<T>> {
        let target = match &mut *self.state.lock() {
            State::Created(builder) => return Ok(created(builder, argument).map(|()| None)?),
            state => state.running()?,
        };
        Ok(Some(running(&target.vm, argument)?))
    }

    /// Returns the device's place, if the VM runs.
    pub fn add_device(&self, device: Device) -> Result<Option<Plugged>> {
        self.change(device, VmBuilder::add_device, Vm::add_device)
    }

    pub fn remove_device(&self, id: &str) -> Result<()> {
        self.change(id, VmBuilder::remove_device, Vm::remove_device).map(drop)
    }

    pub fn running(&self) -> Result<Arc<Running>, WrongState> {
        self.state.lock().running()
    }

    /// The configuration as the API shows it, and the VM if that has booted.
    pub fn describe(&self) -> Result<(Value, Option<Arc<Running>>), WrongState> {
        let running = match &*self.state.lock() {
            State::Created(builder) => return Ok((builder.to_json(), None)),
            state => state.running()?,
        };
        let (now, has_ended) =
            (running.vm.description(), !matches!(running.vm.try_wait(), Ok(None)));
        Ok((if has_ended { running.at_start.clone() } else { now.to_json() }, Some(running)))
    }

    /// Stops the VM, or the wait for one.
    pub fn close(&self) {
        let mut state = self.state.lock();
        let last = state.running().ok();
        last.iter().for_each(|it| it.vm.stop());
        *state = State::Closed(last);
        self.changed.notify_all();
    }

    /// Waits until the process is to end. Returns the VM that it ends with, if any.
    pub fn wait(&self) -> Option<Arc<Running>> {
        loop {
            let mut state = self.state.lock();
            self.changed
                .wait_while(&mut state, |it| matches!(it, State::Empty | State::Created(_)));
            let running = state.running().ok()?;
            drop(state);
            drop(running.vm.wait());
            let mut state = self.state.lock();
            if state.running().is_ok_and(|now| Arc::ptr_eq(&now, &running)) {
                *state = State::Closed(Some(running.clone()));
                return Some(running);
            }
        }
    }
}
