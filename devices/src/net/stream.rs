//! Frames over a byte stream, each after its length in 32 big-endian bits, as passt takes them.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;

use ringlet_virtqueue::Readable;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::SendFlags;

use super::{EgressFilter, Header, Link, MAX_FRAME, Room};
use crate::runtime::Poller;

const PREFIX: usize = size_of::<u32>();

/// A stream socket, or the like. When it ends or fails, the link is down for good.
pub struct Stream {
    file: Option<File>,
    readable: bool,
    /// The bytes from `start` to `end` are read and not yet passed on.
    input: Vec<u8>,
    start: usize,
    end: usize,
    /// What the stream hasn't taken of the last frame.
    output: Vec<u8>,
    filter: EgressFilter,
}

impl Stream {
    /// Makes `stream` non-blocking.
    pub fn new(stream: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&stream, true)?;
        let (file, input) = (Some(stream.into()), vec![0; 4 * MAX_FRAME]);
        let filter = EgressFilter::default();
        Ok(Self { file, readable: true, input, start: 0, end: 0, output: Vec::new(), filter })
    }

    /// Replaces the default filter, which lets nothing through to any private address.
    pub fn with_filter(self, filter: EgressFilter) -> Self {
        Self { filter, ..self }
    }

    fn fail(&mut self, error: io::Error) {
        tracing::warn!("the guest's network is down: {error}");
        (self.file, self.readable, self.start) = (None, false, self.end);
        self.output.clear();
    }

    fn write(&mut self) {
        while let Some(file) = self.file.as_mut().filter(|_| !self.output.is_empty()) {
            // A plain write to a closed socket would raise SIGPIPE.
            let written = match rustix::net::send(&*file, &self.output, SendFlags::NOSIGNAL) {
                Err(Errno::NOTSOCK) => file.write(&self.output),
                sent => sent.map_err(Into::into),
            };
            match written {
                Ok(len) => drop(self.output.drain(..len)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => self.fail(error),
            }
        }
    }

    fn read(&mut self) -> io::Result<()> {
        self.input.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        if self.next_len().is_some_and(|len| len > MAX_FRAME) {
            return Err(io::Error::other("its other end sent a frame that is too long"));
        }
        let file = self.file.as_mut().ok_or(io::ErrorKind::WouldBlock)?;
        match file.read(&mut self.input[self.end..])? {
            0 => return Err(io::Error::other("its other end has gone")),
            len => self.end += len,
        }
        Ok(())
    }

    fn next_len(&self) -> Option<usize> {
        Some(u32::from_be_bytes(*self.input[self.start..self.end].first_chunk()?) as usize)
    }
}

impl Link for Stream {
    fn start(&mut self, poller: &Poller, _features: u64) -> io::Result<()> {
        self.file.iter().try_for_each(|it| poller.watch(it, 0, EventFlags::IN | EventFlags::OUT))
    }

    fn on_event(&mut self, events: EventFlags) {
        self.readable |= events != EventFlags::OUT;
        self.write();
    }

    fn can_send(&self) -> bool {
        self.output.is_empty()
    }

    fn can_receive(&self) -> bool {
        self.readable
    }

    fn send(&mut self, frame: Readable) -> io::Result<()> {
        if !self.can_send() {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        if self.file.is_some() {
            // One write for each frame, because older passts lose their place in a split one.
            let frame = frame.skip(Header::SIZE);
            self.output.extend((frame.len() as u32).to_be_bytes());
            self.output.resize(PREFIX + frame.len(), 0);
            frame.copy_to(&mut self.output[PREFIX..]);
            if !self.filter.allows(&self.output[PREFIX..]) {
                self.output.clear();
            }
            self.write();
        }
        Ok(())
    }

    fn receive(&mut self, room: Room) -> io::Result<(Header, usize)> {
        loop {
            if let Some(len) = self.next_len()
                && let Some(frame) = self.input[self.start + PREFIX..self.end].get(..len)
            {
                self.start += PREFIX + len;
                return Ok(room.copy_from(frame));
            }
            if let Err(error) = self.read() {
                self.readable = false;
                if error.kind() != io::ErrorKind::WouldBlock {
                    self.fail(error);
                }
                return Err(io::ErrorKind::WouldBlock.into());
            }
        }
    }
}
