//! A vhost-user daemon that a test or a benchmark has started.

use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

/// Waits until `condition` holds. Panics after two minutes, with `what` in the message.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// A process that is killed on drop.
pub struct Daemon {
    command: Command,
    /// The current process.
    pub child: Child,
}

impl Daemon {
    /// Starts `command`, without waiting for anything.
    #[track_caller]
    pub fn spawn(mut command: Command) -> Self {
        match command.spawn() {
            Ok(child) => Self { command, child },
            Err(error) => panic!("can't run {command:?}, which `make test` installs: {error}"),
        }
    }

    /// Starts `command`, and waits until there is a file at `socket`.
    #[track_caller]
    pub fn start(command: Command, socket: impl AsRef<Path>) -> Self {
        let mut daemon = Self::spawn(command);
        eventually("the daemon listens", || {
            assert_eq!(daemon.child.try_wait().unwrap(), None, "{:?} ended", daemon.command);
            socket.as_ref().exists()
        });
        daemon
    }

    /// Sends a signal.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Sends `signal`, and waits for the process to exit.
    pub fn stop(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.child.wait().unwrap()
    }

    /// Stops the process with `signal`, and runs the same command again.
    pub fn restart(&mut self, signal: Signal) {
        assert_eq!(self.child.try_wait().unwrap(), None, "the daemon had already exited");
        self.stop(signal);
        self.child = self.command.spawn().unwrap();
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if self.child.kill().is_ok() {
            let _ = self.child.wait();
        }
    }
}
