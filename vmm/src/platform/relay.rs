//! Connects a console to a pseudo-terminal or a Unix socket, whose users come and go.
//!
//! The guest must not wait for a user, so a thread takes its output at once, and keeps the latest for
//! whoever reads next.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;

use ringlet_devices::console::TerminalSize;
use ringlet_sandbox as sandbox;
use ringlet_sys::event::{self, EventFd};
use ringlet_sys::socket_file::SocketFile;
use ringlet_sys::warn_limited;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, ioctl_fionbio, read, retry_on_intr, write};
use rustix::net::{SendFlags, SocketFlags, accept_with, send};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, ptsname, unlockpt};
use rustix::termios::{OptionalActions, tcgetattr, tcsetattr};

use super::ConsoleFiles;
use crate::roles;

/// The most output that waits for a reader. Older output is dropped.
const BACKLOG: usize = 1 << 20;
/// Only a pseudo-terminal's foreground job gets a signal when the size changes.
const SIZE_CHECK_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };

/// Dropping it ends its thread, and removes its socket.
pub struct Relay {
    stop: Arc<EventFd>,
    thread: Option<JoinHandle<()>>,
    /// A master whose other end is closed only reports a hang-up.
    _terminal: Option<OwnedFd>,
    pub socket: Option<Arc<SocketFile>>,
}

/// A relay, and what its console needs.
pub struct Relayed {
    pub relay: Relay,
    pub files: ConsoleFiles,
    pub pty_path: Option<PathBuf>,
}

impl Relay {
    /// With `follows_size`, the console has the terminal's size.
    pub fn to_pty(follows_size: bool) -> io::Result<Relayed> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = openpt(flags)?;
        unlockpt(&master)?;
        ioctl_fionbio(&master, true)?;
        let terminal = ioctl_tiocgptpeer(&master, flags)?;
        // The terminal would otherwise echo the guest's output back to it.
        let mut modes = tcgetattr(&terminal)?;
        modes.make_raw();
        tcsetattr(&terminal, OptionalActions::Now, &modes)?;
        let path = std::ffi::OsStr::from_bytes(ptsname(&master, [])?.as_bytes()).into();
        let master = Arc::new(File::from(master));
        let size = follows_size.then(|| TerminalSize::new(Some(master.clone())));
        let mut relayed = Self::start(Some(master), None, size)?;
        relayed.relay._terminal = Some(terminal);
        Ok(Relayed { pty_path: Some(path), ..relayed })
    }

    /// A new client takes the place of the last.
    pub fn to_socket(socket: Arc<SocketFile>) -> io::Result<Relayed> {
        let mut relayed = Self::start(None, Some(socket.listener().try_clone()?.into()), None)?;
        relayed.relay.socket = Some(socket);
        Ok(relayed)
    }

    fn start(
        user: Option<Arc<File>>,
        listener: Option<OwnedFd>,
        size: Option<Arc<TerminalSize>>,
    ) -> io::Result<Relayed> {
        let (guest, device) = UnixStream::pair()?;
        guest.set_nonblocking(true)?;
        let stop = event::new()?;
        let mut copier = Copier {
            guest,
            user,
            has_input: true,
            listener,
            size: size.clone(),
            output: VecDeque::new(),
            input: Vec::new(),
        };
        let stopped = stop.clone();
        let thread = sandbox::spawn("console-relay", roles::RELAY, move || {
            if let Err(error) = copier.run(&stopped) {
                warn_limited!("a console has failed: {error}");
            }
        })?;
        let device = Some(Arc::new(File::from(OwnedFd::from(device))));
        Ok(Relayed {
            relay: Self { stop, thread: Some(thread), _terminal: None, socket: None },
            files: ConsoleFiles { input: device.clone(), output: device, size },
            pty_path: None,
        })
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        event::signal(&self.stop).expect("a write to our own eventfd can't fail");
        // A thread reports its own panic.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// The relay's thread. All of its files are non-blocking.
struct Copier {
    guest: UnixStream,
    user: Option<Arc<File>>,
    /// A client that has ended its input may still read.
    has_input: bool,
    listener: Option<OwnedFd>,
    size: Option<Arc<TerminalSize>>,
    output: VecDeque<u8>,
    input: Vec<u8>,
}

impl Copier {
    fn run(&mut self, stop: &EventFd) -> io::Result<()> {
        loop {
            let is_stopped = self.wait(stop)?;
            self.accept();
            if let Some(size) = &self.size {
                size.refresh();
            }
            let is_guest_there = self.take_output();
            self.serve_user();
            if let Ok(len) = send(&self.guest, &self.input, SendFlags::NOSIGNAL) {
                self.input.drain(..len);
            }
            if is_stopped || !is_guest_there {
                return Ok(());
            }
        }
    }

    /// Returns whether `stop` is signalled.
    fn wait(&self, stop: &EventFd) -> io::Result<bool> {
        let only_if = |is_wanted, flags| if is_wanted { flags } else { PollFlags::empty() };
        let for_guest = PollFlags::IN | only_if(!self.input.is_empty(), PollFlags::OUT);
        let for_user = only_if(self.has_input && self.input.is_empty(), PollFlags::IN)
            | only_if(!self.output.is_empty(), PollFlags::OUT);
        let mut fds = vec![PollFd::new(stop, PollFlags::IN), PollFd::new(&self.guest, for_guest)];
        fds.extend(self.listener.iter().map(|listener| PollFd::new(listener, PollFlags::IN)));
        let user = self.user.iter().filter(|_| !for_user.is_empty());
        fds.extend(user.map(|user| PollFd::new(user, for_user)));
        retry_on_intr(|| poll(&mut fds, self.size.as_ref().and(Some(&SIZE_CHECK_INTERVAL))))?;
        Ok(!fds[0].revents().is_empty())
    }

    fn accept(&mut self) {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        if let Some(Ok(client)) = self.listener.as_ref().map(|socket| accept_with(socket, flags)) {
            self.user = Some(Arc::new(client.into()));
            self.has_input = true;
        }
    }

    /// Returns `false` once the console has closed its end.
    fn take_output(&mut self) -> bool {
        let mut buffer = [0; 4096];
        for _ in 0..BACKLOG / buffer.len() {
            match read(&self.guest, &mut buffer) {
                Ok(0) | Err(Errno::CONNRESET) => return false,
                Ok(len) => self.output.extend(&buffer[..len]),
                Err(_) => break,
            }
            self.output.drain(..self.output.len().saturating_sub(BACKLOG));
        }
        true
    }

    fn serve_user(&mut self) {
        let Some(user) = self.user.clone() else { return };
        if self.has_input && self.input.is_empty() {
            let mut buffer = [0; 4096];
            match read(&user, &mut buffer) {
                Err(Errno::AGAIN) => {}
                Ok(0) | Err(_) => self.has_input = false,
                Ok(len) => self.input.extend(&buffer[..len]),
            }
        }
        while !self.output.is_empty() {
            let (bytes, _) = self.output.as_slices();
            let written = match self.listener {
                Some(_) => send(user.as_fd(), bytes, SendFlags::NOSIGNAL),
                None => write(&user, bytes),
            };
            match written {
                Ok(len) => drop(self.output.drain(..len)),
                Err(Errno::AGAIN) => break,
                Err(_) => return self.user = None,
            }
        }
    }
}
