//! Copies of this process.

use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use anyhow::{Context, Result};
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::link::Link;
use crate::process::code;
use crate::signals::{Catcher, Target};
use crate::{console, log, sys};

/// The status when the fault is not the command's.
pub const OWN_FAILURE: u8 = 255;

/// A child process, and the link to it.
pub struct Forked {
    pub pid: Pid,
    pub link: Link,
}

/// Runs `task` in a copy of this process, which exits with the status that `task` returns.
pub fn spawn(task: impl FnOnce() -> Result<u8>) -> Result<Pid> {
    sys::fork(OWN_FAILURE, || task().inspect_err(log::fail).unwrap_or(OWN_FAILURE))
        .context("can't start a process")
}

/// Starts a detached thread. Unlike `thread::spawn`, this doesn't panic at a thread limit.
pub fn spawn_thread(name: &str, task: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name(name.into());
    thread.spawn(task).map(drop).with_context(|| format!("can't start the thread {name}"))
}

impl Forked {
    /// Like [`spawn`], and the `task` gets the other end of the link.
    pub fn spawn(task: impl FnOnce(Link) -> Result<u8>) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut ours = Some(ours);
        let pid = spawn(|| {
            drop(ours.take());
            task(Link::new(theirs))
        })?;
        Ok(Self { pid, link: Link::new(ours.expect("only the child takes it")) })
    }

    /// Passes signals on until the child exits, and returns its status. This starts no thread, which
    /// a process can't once it has chosen a PID namespace for its children.
    pub fn attend(&self, mut catcher: Catcher, has_terminal: bool) -> Result<u8> {
        let _raw = has_terminal.then(console::RawMode::enter).transpose()?;
        let child = Target::open(self.pid.as_raw_pid())?;
        catcher.add(libc::SIGCHLD)?;
        loop {
            if let Some((_, status)) = waitpid(Some(self.pid), WaitOptions::NOHANG)? {
                return Ok(code(ExitStatus::from_raw(status.as_raw())));
            }
            for signal in catcher.wait().filter(|&signal| signal != libc::SIGCHLD) {
                drop(child.signal(signal));
            }
        }
    }
}
