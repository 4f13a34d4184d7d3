//! Reaps every process that exits: the commands, and the orphans that PID 1 inherits.

use std::collections::HashMap;
use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;
use std::{io, thread};

use parking_lot::{Condvar, Mutex};
use rustix::io::Errno;
use rustix::process::{WaitId, WaitIdOptions, WaitOptions, wait, waitid};

use crate::sys;

/// How long killed processes get to close their files. Only a stuck device takes longer.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
struct State {
    /// Where to send each command's wait status, by PID.
    waiters: HashMap<i32, mpsc::Sender<i32>>,
    has_children: bool,
}

#[derive(Default)]
pub struct Reaper {
    state: Mutex<State>,
    changed: Condvar,
}

impl Reaper {
    pub fn start() -> &'static Self {
        let reaper: &Self = Box::leak(Box::default());
        thread::spawn(|| reaper.run());
        reaper
    }

    fn run(&self) -> ! {
        loop {
            // Wait without reaping, and reap only under the lock. `Command::spawn` holds the lock, and must
            // itself reap a child that fails to exec.
            let _ = waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
            let mut state = self.state.lock();
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => {
                    if let Some(waiter) = state.waiters.remove(&pid.as_raw_pid()) {
                        let _ = waiter.send(status.as_raw());
                    }
                }
                Err(Errno::CHILD) => {
                    state.has_children = false;
                    self.changed.notify_all();
                    self.changed.wait_while(&mut state, |state| !state.has_children);
                }
                Ok(None) | Err(_) => {}
            }
        }
    }

    /// Returns the PID, and the channel that will receive the wait status.
    pub fn spawn(&self, mut command: Command) -> io::Result<(i32, mpsc::Receiver<i32>)> {
        let mut state = self.state.lock();
        let pid = command.spawn()?.id() as i32;
        let (waiter, status) = mpsc::channel();
        state.waiters.insert(pid, waiter);
        state.has_children = true;
        self.changed.notify_all();
        Ok((pid, status))
    }

    pub fn is_running(&self, pid: i32) -> bool {
        self.state.lock().waiters.contains_key(&pid)
    }

    /// Signals a command or its process group. Does nothing once the PID may have been reused.
    pub fn signal(&self, pid: i32, signal: i32, group: bool) {
        let state = self.state.lock();
        if state.waiters.contains_key(&pid) {
            sys::kill(if group { -pid } else { pid }, signal);
        }
    }

    pub fn kill_all(&self) {
        let mut state = self.state.lock();
        sys::kill(-1, libc::SIGKILL);
        self.changed.wait_while_for(&mut state, |state| state.has_children, KILL_TIMEOUT);
    }
}
