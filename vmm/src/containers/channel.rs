//! Messages between the runtime's processes: lines of JSON on a Unix socket.

use std::io::{self, BufRead, BufReader, IoSlice, IoSliceMut, Read, Write};
use std::mem::{self, MaybeUninit};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, anyhow};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The most file descriptors that Linux lets one message have.
pub const MAX_FDS: usize = 253;

pub struct Channel(BufReader<FdReader>);

/// Keeps the file descriptors that come with the bytes.
struct FdReader {
    socket: UnixStream,
    fds: Vec<OwnedFd>,
}

impl Read for FdReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let parts = &mut [IoSliceMut::new(buffer)];
        let received = recvmsg(&self.socket, parts, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        if let Some(RecvAncillaryMessage::ScmRights(fds)) = control.drain().next() {
            self.fds = fds.collect();
        }
        Ok(received.bytes)
    }
}

/// Sends `bytes` with up to [`MAX_FDS`] file descriptors attached.
pub fn send_fds(mut socket: &UnixStream, bytes: &[u8], fds: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(fds));
    let parts = [IoSlice::new(bytes)];
    let send = || sendmsg(socket, &parts, &mut control, SendFlags::NOSIGNAL);
    let sent = rustix::io::retry_on_intr(send)?;
    socket.write_all(&bytes[sent..])
}

impl Channel {
    pub fn new(socket: UnixStream) -> Self {
        Self(BufReader::new(FdReader { socket, fds: Vec::new() }))
    }

    pub fn socket(&self) -> &UnixStream {
        &self.0.get_ref().socket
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
            self.receive().context("container not running: its VM or its monitor has ended")?;
        reply.map_err(|message| anyhow!(message))
    }

    pub fn send_with_fds(&self, message: &impl Serialize, fds: &[BorrowedFd]) -> Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        Ok(send_fds(self.socket(), line.as_bytes(), fds)?)
    }

    /// The file descriptors that came with the last message that had any.
    pub fn take_fds(&mut self) -> Vec<OwnedFd> {
        mem::take(&mut self.0.get_mut().fds)
    }
}
