//! A machine, as any process sees it.

use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Output};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{fs, io, thread};

use ringlet_agent::protocol::{receive, send};
use serde::de::DeserializeOwned;

use super::changes::Changes;
use super::claim::{Claim, is_claimed, wait_until_released};
use super::directory::{DISK, Directory, EXIT, STARTED};
use super::log::Logs;
use super::record::{Record, SavedCommand, to_text};
use super::server::Request;
use crate::error::{Error, Result};
use crate::guest::{AgentConnection, Child, Command};
use crate::outcome::{Outcome, printable};

const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// A machine in a [`Store`](super::Store), which may be running in any process.
#[derive(Clone, Debug)]
pub struct Machine {
    pub(super) directory: Directory,
}

/// What a machine is doing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// Its command runs, or a process is using its disk.
    Running,
    /// Its command has exited.
    Exited(ExitStatus),
    /// Its VM has ended with this error.
    Failed(String),
    /// It has never run, or its process was killed, or the host has crashed.
    Stopped,
}

/// A description of a machine.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Info {
    pub state: State,
    pub created: SystemTime,
    /// When it last started.
    pub started: Option<SystemTime>,
    /// The name that its image had when the machine was created.
    pub image: Option<String>,
    /// The program and its arguments.
    pub command: Vec<OsString>,
    pub has_terminal: bool,
    pub is_temporary: bool,
    pub timeout: Option<Duration>,
    pub cpus: u32,
    /// This and the next two are in bytes.
    pub memory: u64,
    pub disk_size: u64,
    /// How much its disk takes on the host.
    pub disk_usage: u64,
}

impl Info {
    pub(super) fn of(directory: &Directory, record: &Record) -> Result<Self> {
        let state = match fs::read_to_string(directory.file(EXIT)) {
            _ if is_claimed(directory).map_err(directory.error("read"))? => State::Running,
            Ok(text) if !text.is_empty() => match text.parse() {
                Ok(status) => State::Exited(ExitStatus::from_raw(status)),
                Err(_) => State::Failed(printable(&text)),
            },
            _ => State::Stopped,
        };
        Ok(Self {
            state,
            created: UNIX_EPOCH.checked_add(record.created).unwrap_or(UNIX_EPOCH),
            started: directory.file(STARTED).metadata().and_then(|file| file.modified()).ok(),
            image: record.options.image.clone(),
            command: record.command.words.iter().map(|word| to_text(word).into()).collect(),
            has_terminal: record.command.has_terminal,
            is_temporary: record.options.is_temporary,
            timeout: record.options.timeout,
            cpus: record.config.cpus.count,
            memory: record.config.memory.size,
            disk_size: record.config.scratch_disk().map_or(0, |disk| disk.size),
            disk_usage: directory.file(DISK).metadata().map_or(0, |file| file.blocks() * 512),
        })
    }
}

pub(super) enum Access {
    /// A connection to the monitor.
    Running(UnixStream),
    Stopped(Claim),
}

impl Machine {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.directory.name
    }

    /// Its directory on the host.
    pub fn path(&self) -> PathBuf {
        self.directory.path.clone()
    }

    /// Describes it as it is now.
    pub fn info(&self) -> Result<Info> {
        Info::of(&self.directory, &Record::read(&self.directory)?)
    }

    /// The last 16 to 32 MiB of its command's output, from all runs. With `follow`, the iterator waits
    /// for more until the machine has stopped.
    pub fn logs(&self, follow: bool) -> Logs {
        Logs::new(&self.directory, follow)
    }

    fn stopped_error(&self) -> Error {
        Error::MachineStopped { name: self.name().into() }
    }

    /// Waits for a machine that is just starting or stopping, or that a copy is using.
    pub(super) fn access(&self) -> Result<Access> {
        let reach = || loop {
            match self.directory.with_socket(UnixStream::connect) {
                Ok(monitor) => return Ok(Access::Running(monitor)),
                Err(error) if is_absence(&error) => {}
                Err(error) => return Err(error),
            }
            match Claim::try_take_for_boot(&self.directory)? {
                Some(claim) => return Ok(Access::Stopped(claim)),
                None => thread::sleep(RETRY_INTERVAL),
            }
        };
        reach().map_err(|error: io::Error| match error.kind() {
            io::ErrorKind::NotFound => Error::NoMachine { name: self.name().into() },
            _ => self.directory.error("reach")(error),
        })
    }

    pub(super) fn ask<T: DeserializeOwned>(
        &self,
        monitor: &UnixStream,
        request: &Request,
    ) -> Result<T> {
        send(monitor, request).and_then(|()| receive(monitor)).map_err(|_| self.stopped_error())
    }

    /// Takes the right to start the machine, or fails with [`Error::MachineRunning`].
    pub fn claim(&self) -> Result<Claim> {
        match self.access()? {
            Access::Stopped(claim) => Ok(claim),
            Access::Running(_) => Err(Error::MachineRunning { name: self.name().into() }),
        }
    }

    /// The claim of the process that has started this one, in order to have it run the machine. `lock`
    /// is [that claim's fd](Claim#impl-AsFd-for-Claim). On an emulated host, any fd will do.
    pub fn inherit_claim(&self, lock: OwnedFd) -> Claim {
        Claim::with_lock(&self.directory, lock)
    }

    fn to_agent(&self, monitor: UnixStream) -> Result<AgentConnection> {
        let version = self.ask(&monitor, &Request::Agent)?;
        let outcome = Arc::<Outcome>::default();
        outcome.set(Err(self.stopped_error()));
        Ok(AgentConnection { socket: monitor, version, outcome })
    }

    fn connect(&self) -> Result<AgentConnection> {
        match self.access()? {
            Access::Running(monitor) => self.to_agent(monitor),
            Access::Stopped(_) => Err(self.stopped_error()),
        }
    }

    /// A command with the variables, the working directory and the user of the machine's own.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Result<Command> {
        Ok(SavedCommand::read(&self.directory)?.for_program(program.as_ref()))
    }

    /// Like [`Command::spawn`], in the running machine.
    pub fn spawn(&self, command: &Command) -> Result<Child> {
        self.connect()?.spawn(command, false)
    }

    /// Like [`Command::output`], in the running machine.
    pub fn output(&self, command: &Command) -> Result<Output> {
        self.connect()?.spawn(command, true)?.wait_with_output()
    }

    /// Gives `task` a way to the agent. A stopped machine is booted for that, without its command and
    /// its network.
    fn with_agent<T>(
        &self,
        task: impl FnOnce(&dyn Fn() -> Result<AgentConnection>) -> Result<T>,
    ) -> Result<T> {
        let Access::Stopped(claim) = self.access()? else { return task(&|| self.connect()) };
        let mut builder = claim.builder(&Record::read(&self.directory)?);
        builder.config.networks.clear();
        let vm = builder.start()?;
        let result = task(&|| vm.connect_to_agent());
        let shut_down = vm.shutdown();
        result.and_then(|value| shut_down.map(|()| value))
    }

    /// Like [`Vm::copy_in`](crate::Vm::copy_in). The machine may be stopped.
    pub fn copy_in(&self, host_path: impl AsRef<Path>, guest_path: impl AsRef<Path>) -> Result<()> {
        self.with_agent(|connect| connect()?.copy_in(host_path.as_ref(), guest_path.as_ref()))
    }

    /// Like [`Vm::copy_out`](crate::Vm::copy_out). The machine may be stopped.
    pub fn copy_out(
        &self,
        guest_path: impl AsRef<Path>,
        host_path: impl AsRef<Path>,
    ) -> Result<()> {
        self.with_agent(|connect| connect()?.copy_out(guest_path.as_ref(), host_path.as_ref()))
    }

    /// What the guest has changed in its [overlay shares](crate::Share::overlay), and the host has not
    /// taken yet. The machine may be stopped.
    pub fn changes(&self) -> Result<Changes> {
        let mut changes = Changes::new(&self.directory)?;
        self.with_agent(|connect| changes.fetch(connect))?;
        Ok(changes)
    }

    /// Makes sure that the machine is stopped, with a `request` to its monitor if it has one.
    fn end(&self, request: &Request) -> Result<()> {
        if let Access::Running(monitor) = self.access()? {
            // Without a reply, the machine is stopping by itself.
            let _: Result<()> = self.ask(&monitor, request);
            wait_until_released(&self.directory).map_err(self.directory.error("wait for"))?;
        }
        Ok(())
    }

    /// Like [`Stopper::stop`](super::Stopper::stop), and returns once all of the machine's files are on the
    /// host's disk. Stopping a stopped machine does nothing.
    pub fn stop(&self, grace: Duration) -> Result<()> {
        self.end(&Request::Stop(grace))
    }

    /// Like [`Stopper::kill`](super::Stopper::kill), and returns once the machine has stopped.
    pub fn kill(&self) -> Result<()> {
        self.end(&Request::Kill)
    }

    /// Deletes the machine with its files, or fails with [`Error::MachineRunning`].
    pub fn remove(&self) -> Result<()> {
        let _claim = self.claim()?;
        self.directory.remove().map_err(self.directory.error("remove"))
    }
}

/// Whether a failure to connect means that no monitor listens.
fn is_absence(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused)
}
