//! Child processes that run a closure.

use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use anyhow::{Context, Result};
use rustix::process::{Pid, WaitOptions, waitpid};

use super::channel::Channel;
use super::console::RawMode;
use super::error::{Error, ErrorReporter};
use super::exit_status::{self, RUNTIME_FAILURE};
use super::pidfd::PidFd;
use super::signals::SignalCatcher;
use super::sys;

/// Runs `task` in a forked child, which exits with the status that `task` returns.
pub fn spawn(report_error: ErrorReporter, task: impl FnOnce() -> Result<u8>) -> Result<Pid> {
    let run = || {
        task().unwrap_or_else(|error| {
            report_error(Error::new(error));
            RUNTIME_FAILURE
        })
    };
    sys::fork(RUNTIME_FAILURE, run).context("can't start a process")
}

/// A forked child, with a channel to its parent.
pub struct ChildProcess {
    pub pid: Pid,
    pub channel: Channel,
}

impl ChildProcess {
    /// Like [`spawn`], and `task` gets the child's end of the channel.
    pub fn spawn(
        report_error: ErrorReporter,
        task: impl FnOnce(Channel) -> Result<u8>,
    ) -> Result<Self> {
        let (parent_end, child_end) = UnixStream::pair()?;
        let mut parent_end = Some(parent_end);
        let pid = spawn(report_error, || {
            drop(parent_end.take());
            task(Channel::new(child_end))
        })?;
        let parent_end = parent_end.expect("only the child closes the parent's end");
        Ok(Self { pid, channel: Channel::new(parent_end) })
    }

    /// Forwards signals until the child exits, and returns its exit status. This starts no thread,
    /// since Linux forbids that after a `setns` to another PID namespace.
    pub fn wait(&self, mut signals: SignalCatcher, has_terminal: bool) -> Result<u8> {
        let _raw_mode = if has_terminal { RawMode::enter()? } else { None };
        let child = PidFd::open(self.pid.as_raw_pid())?;
        signals.add(libc::SIGCHLD)?;
        loop {
            if let Some((_, status)) = waitpid(Some(self.pid), WaitOptions::NOHANG)? {
                return Ok(exit_status::from_wait_status(ExitStatus::from_raw(status.as_raw())));
            }
            for signal in signals.wait().filter(|&signal| signal != libc::SIGCHLD) {
                let _ = child.signal(signal);
            }
        }
    }
}
