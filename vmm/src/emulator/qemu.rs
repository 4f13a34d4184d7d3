//! The process of an emulated host.

use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{self, Stdio};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::no_qemu;
use crate::ending::Ending;
use crate::error::Doing;
use crate::{Exit, Result};

/// QEMU, killed on drop.
pub struct Process {
    pidfd: OwnedFd,
    watcher: Option<JoinHandle<()>>,
}

impl Process {
    pub fn start(qemu: process::Command, ending: Arc<Ending>) -> Result<Self> {
        let (started, outcome) = mpsc::channel();
        // QEMU dies with the thread that starts it, so that thread must be one that stays with it.
        let watcher = thread::Builder::new().name("ringlet-qemu".into()).spawn(move || {
            let (mut child, mut output) = match Self::spawn(qemu) {
                Ok(spawned) => spawned,
                Err(error) => return drop(started.send(Err(error))),
            };
            let pidfd = pidfd_open(Pid::from_child(&child), PidfdFlags::empty());
            let _ = started.send(pidfd.inspect_err(|_| drop(child.kill())).map_err(Into::into));
            let mut buffer = [0; 4096];
            while let Ok(len @ 1..) = output.read(&mut buffer) {
                ending.log(&buffer[..len]);
            }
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
    fn spawn(mut qemu: process::Command) -> io::Result<(process::Child, io::PipeReader)> {
        let (output, writer) = io::pipe()?;
        // A group of its own keeps the terminal's Ctrl-C for the command.
        qemu.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).process_group(0);
        let die_with_parent =
            || Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { qemu.pre_exec(die_with_parent) };
        Ok((qemu.spawn()?, output))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = pidfd_send_signal(&self.pidfd, Signal::KILL);
        let _ = self.watcher.take().map(JoinHandle::join);
    }
}
