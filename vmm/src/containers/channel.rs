//! Messages between the runtime's processes: lines of JSON on a Unix socket.

use std::io::{self, BufRead, BufReader, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, anyhow, bail};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::spec::Process;

/// A request to a monitor. Each request has its own connection, and gets a [reply](Channel::reply).
#[derive(Deserialize, Serialize)]
pub enum Request {
    /// Has two replies: the network interfaces that will be redirected, and the result of the boot.
    Start,
    Signal {
        number: i32,
        to_group: bool,
    },
    Pause,
    Resume,
    Processes,
    /// Has three replies. After the first, the client sends the fds of the standard streams and then
    /// any number of `ProcessEvent`s. The second says that the process runs, and the third is its
    /// exit status.
    Exec(Box<Process>),
}

pub struct Channel(BufReader<UnixStream>);

/// Sends `bytes` with up to three file descriptors attached.
pub fn send_fds(socket: &UnixStream, bytes: &[u8], fds: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(fds));
    sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

impl Channel {
    pub fn new(socket: UnixStream) -> Self {
        Self(BufReader::new(socket))
    }

    pub fn socket(&self) -> &UnixStream {
        self.0.get_ref()
    }

    /// The clone has its own read buffer, so only one of the two channels may receive.
    pub fn try_clone(&self) -> io::Result<Self> {
        self.socket().try_clone().map(Self::new)
    }

    pub fn send(&self, message: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        Ok(self.socket().write_all(line.as_bytes())?)
    }

    /// Returns `None` once the peer has closed the socket.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        let mut line = String::new();
        self.0.read_line(&mut line).ok()?;
        serde_json::from_str(&line).ok()
    }

    /// Ignores a closed socket, since a client may exit without waiting for its reply.
    pub fn reply<T: Serialize>(&self, result: Result<T, &anyhow::Error>) {
        let _ = self.send(&result.map_err(|error| format!("{error:#}")));
    }

    pub fn receive_reply<T: DeserializeOwned>(&mut self) -> Result<T> {
        let reply: Result<T, String> =
            self.receive().context("container not running: its monitor has ended")?;
        reply.map_err(|message| anyhow!(message))
    }

    /// Receives the fds of standard input, output and error from [`send_fds`].
    pub fn receive_stdio(&self) -> Result<[OwnedFd; 3]> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC;
        recvmsg(self.socket(), &mut [IoSliceMut::new(&mut [0])], &mut control, flags)?;
        if let Some(RecvAncillaryMessage::ScmRights(fds)) = control.drain().next()
            && let Ok(stdio) = Vec::from_iter(fds).try_into()
        {
            return Ok(stdio);
        }
        bail!("the command's streams didn't arrive")
    }
}
