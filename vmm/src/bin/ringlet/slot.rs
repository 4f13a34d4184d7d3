//! The one VM of `ringlet vm`, which a request may bring only later.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use parking_lot::{Condvar, Mutex};
use ringlet::{PreparedVm, Vm};
use serde_json::Value;

use crate::terminal::RawMode;

pub struct Running {
    pub vm: Vm,
    /// As the API shows it.
    pub config: Mutex<Value>,
}

#[derive(Default)]
enum State {
    #[default]
    Empty,
    Filled(Arc<Running>, Option<RawMode>),
    Closed,
}

#[derive(Default)]
pub struct Slot {
    state: Mutex<State>,
    changed: Condvar,
}

/// Whether the `"serial"` port or the `"console"` is on this process's streams.
pub fn is_on_stdio(config: &Value, name: &str) -> bool {
    config[name]["mode"] == "Tty"
}

impl Slot {
    /// After a failure, the slot is still empty.
    pub fn fill(&self, prepare: impl FnOnce() -> Result<PreparedVm>, paused: bool) -> Result<()> {
        let mut state = self.state.lock();
        let State::Empty = *state else { bail!("this process has its VM already; start another") };
        let prepared = prepare()?;
        let config = prepared.config_as_json();
        let uses_terminal = is_on_stdio(&config, "serial") || is_on_stdio(&config, "console");
        let raw =
            uses_terminal.then(RawMode::enter).transpose().context("can't use the terminal")?;
        let vm = if paused { prepared.start_paused() } else { prepared.start() }?;
        *state = State::Filled(Running { vm, config: config.into() }.into(), raw);
        self.changed.notify_all();
        Ok(())
    }

    pub fn get(&self) -> Option<Arc<Running>> {
        match &*self.state.lock() {
            State::Filled(running, _) => Some(running.clone()),
            State::Empty | State::Closed => None,
        }
    }

    /// Stops the VM, or the wait for one.
    pub fn stop(&self) {
        match &mut *self.state.lock() {
            State::Filled(running, _) => running.vm.stop(),
            state => *state = State::Closed,
        }
        self.changed.notify_all();
    }

    /// Returns the VM once that has ended, if one came at all.
    pub fn wait(&self) -> Option<Arc<Running>> {
        self.changed.wait_while(&mut self.state.lock(), |state| matches!(state, State::Empty));
        let running = self.get()?;
        drop(running.vm.wait());
        if let State::Filled(_, raw) = &mut *self.state.lock() {
            *raw = None;
        }
        Some(running)
    }
}
