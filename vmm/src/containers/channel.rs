//! Messages between this program's processes, each a line of JSON.

use std::io::{self, BufRead, BufReader, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, anyhow};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::process::Process;

/// What a monitor is asked. Each gets a [reply](Link::reply).
#[derive(Deserialize, Serialize)]
pub enum Request {
    Start,
    Signal {
        number: i32,
        to_group: bool,
    },
    Pause,
    Resume,
    Processes,
    /// The monitor replies, takes the three streams, and replies once the command runs. Then it
    /// takes [`Notice`](crate::signals::Notice)s, until its last reply gives the status.
    Exec(Box<Process>),
}

pub struct Link(BufReader<UnixStream>);

/// Sends up to three descriptors, with `bytes` to carry them.
pub fn pass(socket: &UnixStream, bytes: &[u8], descriptors: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(descriptors));
    Ok(sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL).map(drop)?)
}

impl Link {
    pub fn new(socket: UnixStream) -> Self {
        Self(BufReader::new(socket))
    }

    pub fn socket(&self) -> &UnixStream {
        self.0.get_ref()
    }

    /// Another for the same peer, without what this one has read ahead. Only one of them may receive.
    pub fn try_clone(&self) -> io::Result<Self> {
        self.socket().try_clone().map(Self::new)
    }

    pub fn send(&self, message: &impl Serialize) -> Result<()> {
        Ok(self.socket().write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
    }

    /// `None` once the peer has gone.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        let mut line = String::new();
        self.0.read_line(&mut line).ok().and_then(|_| serde_json::from_str(&line).ok())
    }

    /// Whoever asked may have gone, which changes nothing.
    pub fn reply<T: Serialize>(&self, outcome: Result<T, &anyhow::Error>) {
        let _ = self.send(&outcome.map_err(|error| format!("{error:#}")));
    }

    pub fn await_reply<T: DeserializeOwned>(&mut self) -> Result<T> {
        let reply: Result<T, String> =
            self.receive().context("container not running: its monitor has ended")?;
        reply.map_err(|cause| anyhow!(cause))
    }

    pub fn receive_streams(&self) -> Result<[OwnedFd; 3]> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(
            self.socket(),
            &mut [IoSliceMut::new(&mut [0])],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )?;
        let streams = match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(streams)) => {
                Vec::from_iter(streams).try_into().ok()
            }
            _ => None,
        };
        streams.context("the command's streams didn't arrive")
    }
}
