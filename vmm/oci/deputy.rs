//! A process on the host that stands for one in the guest, so that engines can signal and await it.

use std::io;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{self, ExitStatus};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::link::Link;
use crate::process::{Process, code};
use crate::signals::{self, Catcher};
use crate::{console, log, store};

/// The status when the fault is not the command's.
pub const OWN_FAILURE: u8 = 255;

/// How an engine takes hold of a deputy.
#[derive(clap::Args)]
pub struct Handles {
    /// Send the master of the command's terminal to this Unix socket
    #[arg(long, value_name = "PATH")]
    console_socket: Option<PathBuf>,
    /// Write the id of the process that stands for the command here
    #[arg(long, value_name = "PATH")]
    pid_file: Option<PathBuf>,
    /// Only 0, since descriptors can't enter a VM
    #[arg(long, value_name = "N", value_parser = ["0"], hide_possible_values = true)]
    preserve_fds: Option<String>,
}

pub struct Deputy {
    pub pid: Pid,
    pub link: Link,
}

impl Handles {
    pub fn check(&self, process: &Process, is_attended: bool) -> Result<()> {
        let has_socket = self.console_socket.is_some();
        ensure!(
            process.terminal || !has_socket,
            "--console-socket is for a command with a terminal"
        );
        ensure!(
            !process.terminal || has_socket || is_attended,
            "a detached command with a terminal needs --console-socket"
        );
        Ok(())
    }

    /// The deputy's first step.
    pub fn take_over(&self, process: &Process) -> Result<()> {
        rustix::process::setsid()?;
        if let Some(score) = process.oom_score_adj
            && let Err(error) = std::fs::write("/proc/self/oom_score_adj", score.to_string())
        {
            log::ignoring("process.oomScoreAdj", &format!("the host refuses it: {error}"));
        }
        self.console_socket.as_ref().map_or(Ok(()), |socket| {
            console::hand_over(socket, process.console_size)
                .with_context(|| format!("can't send a terminal to {}", socket.display()))
        })
    }

    pub fn announce(&self, deputy: &Deputy) -> Result<()> {
        self.pid_file.iter().try_for_each(|path| store::replace_file(path, &deputy.pid.to_string()))
    }
}

impl Deputy {
    /// Runs `task` in a copy of this process, which must have no other thread. The copy exits with
    /// the status that `task` returns.
    #[allow(unsafe_code)]
    pub fn fork(task: impl FnOnce(Link) -> Result<u8>) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        // SAFETY: no verb starts a thread before this, so the child may do anything.
        match unsafe { libc::fork() } {
            ..0 => Err(io::Error::last_os_error()).context("can't start a process"),
            0 => {
                drop(ours);
                process::exit(
                    task(Link::new(theirs)).inspect_err(log::fail).unwrap_or(OWN_FAILURE).into(),
                )
            }
            pid => {
                Ok(Self { pid: Pid::from_raw(pid).expect("it is positive"), link: Link::new(ours) })
            }
        }
    }

    /// Passes signals on until the deputy exits, and returns its status.
    pub fn attend(&self, catcher: Catcher, has_terminal: bool) -> Result<u8> {
        let _raw = has_terminal.then(console::RawMode::enter).transpose()?;
        let process = signals::Target::open(self.pid.as_raw_pid())?;
        catcher.forward(move |signal| drop(process.signal(signal)));
        let ended = rustix::io::retry_on_intr(|| waitpid(Some(self.pid), WaitOptions::empty()))?;
        Ok(ended.map_or(OWN_FAILURE, |(_, status)| code(ExitStatus::from_raw(status.as_raw()))))
    }
}
