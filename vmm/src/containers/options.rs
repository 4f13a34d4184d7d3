//! The ways in which an engine takes hold of a command.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::process::Process;
use crate::{console, log, store};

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

    /// The first step of the process that has the command's streams.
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

    pub fn announce(&self, pid: i32) -> Result<()> {
        self.pid_file.iter().try_for_each(|path| store::replace_file(path, &pid.to_string()))
    }
}
