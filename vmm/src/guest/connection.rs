//! A connection to the agent, for one command or one copy.

use std::borrow::Cow;
use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use ringlet_agent::archive;
use ringlet_agent::protocol::{self, Account, Answer, Attached, Request, Stream, Unpacked};
use ringlet_sys::sigxfsz;
use serde::de::DeserializeOwned;

use super::{Child, Command, Observer, Stdio};
use crate::error::{Context, Error, Result, invalid};
use crate::outcome::{Outcome, printable};
use crate::random;

pub struct AgentConnection {
    pub socket: UnixStream,
    /// A restored guest has the agent of the release that saved it.
    pub version: u32,
    /// Explains a broken connection.
    pub outcome: Arc<Outcome>,
}

impl AgentConnection {
    pub fn send(&self, request: &Request) -> Result<()> {
        if request.since_version() > self.version {
            invalid!(
                "the init in this older snapshot can't look users up, make directories, copy \
                 files, or reach cgroups and sockets; boot a new VM"
            );
        }
        protocol::send(&self.socket, request).map_err(|_| self.outcome.disconnect_error())
    }

    fn receive<T: DeserializeOwned>(&self) -> Result<T> {
        protocol::receive(&self.socket).map_err(|_| self.outcome.disconnect_error())
    }

    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        self.send(request)?;
        self.receive()
    }

    /// Like [`ask`](Self::ask), for a request that the agent may fail to carry out.
    pub fn ask_to<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        self.ask::<Answer<T>>(request)?.map_err(|reason| Error::Guest(printable(&reason)))
    }

    /// Streams that were not set are captured if `captures`, and otherwise inherited.
    pub fn spawn(self, command: &Command, captures: bool) -> Result<Child> {
        // The guest may have no entropy device, and a restored stock kernel may not have handled its
        // new generation ID yet.
        self.send(&Request::Reseed(random::bytes().context("choose a seed")?))?;
        if let Some(directory) = command.directory_to_create() {
            self.send(&Request::MakeDirectory(directory.into()))?;
        }
        let mut command = Cow::Borrowed(command);
        if let Some(name) = &command.user_name {
            let account: Account = self.ask_to(&Request::LookUpUser(name.clone()))?;
            command = Cow::Owned(command.with_account(account));
        }
        if command.additions != Default::default() {
            self.send(&Request::Amend(command.additions.clone()))?;
        }
        Child::start(&command, captures, self.socket, self.version, self.outcome)
    }

    /// Takes over the command that a restored agent has [kept](Request::KeepCommand). Its input is
    /// piped, and only the `observer` sees its output.
    pub fn attach(self, observer: Observer) -> Result<Child> {
        self.send(&Request::Reseed(random::bytes().context("choose a seed")?))?;
        let streams: Attached = self.ask(&Request::Attach)?;
        let if_open = |stream, stdio| if streams.contains(&stream) { stdio } else { Stdio::null() };
        let mut command = Command::new("");
        command.stdin(if_open(Stream::Stdin, Stdio::piped()));
        command.stdout(if_open(Stream::Stdout, Stdio::discarded()));
        command.stderr(if_open(Stream::Stderr, Stdio::discarded()));
        command.observer = Some(observer);
        Child::adopt(&command, self.socket, self.outcome)
    }

    /// The error for a failed transfer of an archive.
    pub fn transfer_error(&self, source: io::Error) -> Error {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        match source.kind() {
            BrokenPipe | ConnectionReset | UnexpectedEof => self.outcome.disconnect_error(),
            _ => Error::Copy { source },
        }
    }

    pub fn copy_in(self, host_path: &Path, guest_path: &Path) -> Result<()> {
        let guest_path = Path::new("/").join(guest_path);
        self.send(&Request::Unpack(host_path.into(), guest_path.into()))?;
        let packed = archive::Writer::new(&self.socket).pack(host_path);
        packed.map_err(|error| self.transfer_error(error))?;
        let unpacked: Unpacked = self.receive()?;
        unpacked.map(warn_of_skipped).map_err(|reason| Error::Guest(printable(&reason)))
    }

    pub fn copy_out(self, guest_path: &Path, host_path: &Path) -> Result<()> {
        let guest_path = Path::new("/").join(guest_path);
        self.send(&Request::Pack(guest_path.clone().into()))?;
        let unpack = || archive::unpack(&self.socket, &guest_path, host_path);
        let unpacked = sigxfsz::blocked_during(unpack);
        unpacked.map(warn_of_skipped).map_err(|error| self.transfer_error(error))
    }
}

fn warn_of_skipped(count: u64) {
    if count > 0 {
        tracing::warn!("left out {count} devices, FIFOs or sockets, which can't be copied");
    }
}
