//! Sessions and terminals on the host. The terminals are raw, since the guest has a pty of its own.

use std::fs;
use std::io::{self, stdin};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::pty::{self, OpenptFlags};
use rustix::stdio;
use rustix::termios::{self, OptionalActions, Termios, Winsize};

use super::channel;
use super::error::warn_ignored;
use super::options::ProcessOptions;
use super::spec::{ConsoleSize, Process};

pub fn check_options(process: &Process, options: &ProcessOptions) -> Result<()> {
    let has_socket = options.console_socket.is_some();
    ensure!(process.terminal || !has_socket, "--console-socket is for a command with a terminal");
    ensure!(
        !process.terminal || has_socket || !options.detach,
        "a detached command with a terminal needs --console-socket"
    );
    Ok(())
}

/// Gives the calling process, and its later children, the OOM score of `process`.
pub fn set_oom_score(process: &Process) {
    if let Some(score) = process.oom_score_adj
        && let Err(error) = fs::write("/proc/self/oom_score_adj", score.to_string())
    {
        warn_ignored("process.oomScoreAdj", &format!("the host refuses it: {error}"));
    }
}

/// Gives the calling process a new session, with the terminal of `process`. The caller is the host process
/// that holds the standard streams of `process`.
pub fn start_session(process: &Process, options: &ProcessOptions) -> Result<()> {
    rustix::process::setsid()?;
    if let Some(socket) = &options.console_socket {
        create_pty(socket, process.console_size)
            .with_context(|| format!("can't send a terminal to {}", socket.display()))?;
    }
    Ok(())
}

/// Makes a new pty the controlling terminal and the standard streams, and sends its master to `socket`.
fn create_pty(socket: &Path, size: Option<ConsoleSize>) -> io::Result<()> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
    pty::unlockpt(&master)?;
    let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
    if let Some(ConsoleSize { height: ws_row, width: ws_col }) = size {
        termios::tcsetwinsize(&slave, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 })?;
    }
    make_raw(&slave, termios::tcgetattr(&slave)?)?;
    rustix::process::ioctl_tiocsctty(&slave)?;
    let name = pty::ptsname(&master, Vec::new())?;
    channel::send_fds(&UnixStream::connect(socket)?, name.as_bytes(), &[master.as_fd()])?;
    stdio::dup2_stdin(&slave)?;
    stdio::dup2_stdout(&slave)?;
    Ok(stdio::dup2_stderr(&slave)?)
}

fn make_raw(terminal: impl AsFd, mut attributes: Termios) -> io::Result<()> {
    attributes.make_raw();
    Ok(termios::tcsetattr(terminal, OptionalActions::Now, &attributes)?)
}

/// The rows and the columns, or zeros if `fd` is no terminal.
pub fn window_size(fd: impl AsFd) -> (u16, u16) {
    termios::tcgetwinsize(fd).map_or((0, 0), |size| (size.ws_row, size.ws_col))
}

/// Keeps standard input in raw mode until dropped.
pub struct RawMode {
    original: Termios,
}

impl RawMode {
    /// Returns `None` if standard input is no terminal.
    pub fn enter() -> io::Result<Option<Self>> {
        let Ok(original) = termios::tcgetattr(stdin()) else { return Ok(None) };
        make_raw(stdin(), original.clone())?;
        Ok(Some(Self { original }))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // This fails only if the terminal has hung up.
        let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &self.original);
    }
}
