//! The process of an emulated host.

use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use ringlet_sys::threads;
use rustix::net::{SendFlags, send};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::no_qemu;
use crate::ending::Ending;
use crate::error::Doing;
use crate::{Exit, Result};

/// A terminal takes this without showing it or passing it on.
const XON: u8 = 0x11;

/// QEMU, killed on drop.
pub struct Process {
    pidfd: OwnedFd,
    watcher: Option<JoinHandle<()>>,
}

impl Process {
    /// The host gets an interrupt whenever its console has been silent for `nudge`.
    pub fn start(
        qemu: process::Command,
        nudge: Option<Duration>,
        ending: Arc<Ending>,
    ) -> Result<Self> {
        let (started, outcome) = mpsc::channel();
        // QEMU dies with the thread that starts it, so that thread must be one that stays with it.
        let watcher = threads::spawn("ringlet-qemu", move || {
            let (mut child, console) = match Self::spawn(qemu, nudge) {
                Ok(spawned) => spawned,
                Err(error) => return drop(started.send(Err(error))),
            };
            let pidfd = pidfd_open(Pid::from_child(&child), PidfdFlags::empty());
            let _ = started.send(pidfd.inspect_err(|_| drop(child.kill())).map_err(Into::into));
            attend(console, &ending);
            ending.end(
                match child.wait() {
                    Ok(status) if status.success() => Ok(Exit::PowerOff),
                    Ok(status) => Err(io::Error::other(format!("{status}\n{}", ending.log_tail()))),
                    Err(error) => Err(error),
                }
                .doing("keep QEMU running"),
            );
        });
        let watcher = Some(watcher.doing("start QEMU's thread")?);
        let pidfd = outcome.recv().expect("the thread answers").map_err(no_qemu)?;
        Ok(Self { pidfd, watcher })
    }

    #[allow(unsafe_code)]
    fn spawn(
        mut qemu: process::Command,
        nudge: Option<Duration>,
    ) -> io::Result<(process::Child, UnixStream)> {
        let (console, theirs) = UnixStream::pair()?;
        console.set_read_timeout(nudge)?;
        let theirs = OwnedFd::from(theirs);
        // A group of its own keeps the terminal's Ctrl-C for the command.
        qemu.stdin(theirs.try_clone()?).stdout(theirs.try_clone()?).stderr(theirs).process_group(0);
        let die_with_parent =
            || Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { qemu.pre_exec(die_with_parent) };
        Ok((qemu.spawn()?, console))
    }
}

/// Logs the console until QEMU ends, and types on it each time that a read times out.
fn attend(mut console: UnixStream, ending: &Ending) {
    let mut buffer = [0; 4096];
    loop {
        match console.read(&mut buffer).map_err(|error| error.kind()) {
            Ok(len @ 1..) => ending.log(&buffer[..len]),
            Err(io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
                let _ = send(&console, &[XON], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            }
            _ => return,
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = pidfd_send_signal(&self.pidfd, Signal::KILL);
        let _ = self.watcher.take().map(JoinHandle::join);
    }
}
