//! Terminals on the host. They pass every byte on, since the guest has a terminal of its own.

use std::io::{self, stdin};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, Termios, Winsize};
use rustix::{process, stdio};

use crate::link;
use crate::process::Size;

/// Makes a terminal this session's, and its standard streams. The master goes to the `socket`.
pub fn hand_over(socket: &Path, size: Option<Size>) -> io::Result<()> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
    pty::unlockpt(&master)?;
    let terminal = pty::ioctl_tiocgptpeer(&master, flags)?;
    if let Some(Size { height: ws_row, width: ws_col }) = size {
        termios::tcsetwinsize(&terminal, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 })?;
    }
    make_raw(&terminal, termios::tcgetattr(&terminal)?)?;
    process::ioctl_tiocsctty(&terminal)?;
    let name = pty::ptsname(&master, Vec::new())?;
    link::pass(&UnixStream::connect(socket)?, name.as_bytes(), &[master.as_fd()])?;
    stdio::dup2_stdin(&terminal)?;
    stdio::dup2_stdout(&terminal)?;
    Ok(stdio::dup2_stderr(&terminal)?)
}

fn make_raw(terminal: impl AsFd, mut modes: Termios) -> io::Result<()> {
    modes.make_raw();
    Ok(termios::tcsetattr(terminal, OptionalActions::Now, &modes)?)
}

/// The rows and the columns, or zeros.
pub fn size(terminal: impl AsFd) -> (u16, u16) {
    termios::tcgetwinsize(terminal).map_or((0, 0), |size| (size.ws_row, size.ws_col))
}

/// Keeps standard input raw until dropped, if that is a terminal.
pub struct RawMode(Option<Termios>);

impl RawMode {
    pub fn enter() -> io::Result<Self> {
        let usual = termios::tcgetattr(stdin()).ok();
        usual.clone().map(|modes| make_raw(stdin(), modes)).transpose().map(|_| Self(usual))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // This fails only if the terminal is gone.
        let _ =
            self.0.as_ref().map(|usual| termios::tcsetattr(stdin(), OptionalActions::Now, usual));
    }
}
