//! The QEMU process of an emulated host.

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

use crate::error::Context;
use crate::exit::Exit;
use crate::outcome::Outcome;

/// A terminal consumes this byte without echoing it or passing it on.
const XON: u8 = 0x11;

/// QEMU, killed on drop.
pub struct Process {
    pidfd: OwnedFd,
    watcher: Option<JoinHandle<()>>,
}

impl Process {
    /// The host gets an interrupt whenever its console has been silent for `wakeup_interval`.
    pub fn start(
        qemu: process::Command,
        wakeup_interval: Option<Duration>,
        outcome: Arc<Outcome>,
    ) -> io::Result<Self> {
        let (started, result) = mpsc::channel();
        // QEMU dies with the thread that starts it, so that thread must live as long as QEMU should.
        let watcher = threads::spawn("ringlet-qemu", move || {
            let (mut child, console) = match Self::spawn(qemu, wakeup_interval) {
                Ok(spawned) => spawned,
                Err(error) => return drop(started.send(Err(error))),
            };
            let pidfd = pidfd_open(Pid::from_child(&child), PidfdFlags::empty());
            let _ = started.send(pidfd.inspect_err(|_| drop(child.kill())).map_err(Into::into));
            read_console(console, &outcome);
            outcome.set(
                match child.wait() {
                    Ok(status) if status.success() => Ok(Exit::PowerOff),
                    Ok(status) => {
                        Err(io::Error::other(format!("{status}\n{}", outcome.log_tail())))
                    }
                    Err(error) => Err(error),
                }
                .context("keep QEMU running"),
            );
        });
        let watcher = Some(watcher?);
        let pidfd = result.recv().expect("the thread answers")?;
        Ok(Self { pidfd, watcher })
    }

    #[allow(unsafe_code)]
    fn spawn(
        mut qemu: process::Command,
        wakeup_interval: Option<Duration>,
    ) -> io::Result<(process::Child, UnixStream)> {
        let (console, theirs) = UnixStream::pair()?;
        console.set_read_timeout(wakeup_interval)?;
        let theirs = OwnedFd::from(theirs);
        // In a process group of its own, QEMU doesn't get the Ctrl-C that is meant for the command.
        qemu.stdin(theirs.try_clone()?).stdout(theirs.try_clone()?).stderr(theirs).process_group(0);
        let die_with_parent =
            || Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { qemu.pre_exec(die_with_parent) };
        Ok((qemu.spawn()?, console))
    }
}

/// Logs the console until QEMU ends, and types on it each time that a read times out.
fn read_console(mut console: UnixStream, outcome: &Outcome) {
    let mut buffer = [0; 4096];
    loop {
        match console.read(&mut buffer).map_err(|error| error.kind()) {
            Ok(len @ 1..) => outcome.log(&buffer[..len]),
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
