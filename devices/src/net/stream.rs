//! A link over a byte stream, in passt's format: each frame follows its length as a big-endian
//! `u32`.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;

use ringlet_virtqueue::Readable;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::SendFlags;

use super::{EgressFilter, Header, Link, MAX_FRAME, ReceiveSpace};
use crate::runtime::Poller;

const PREFIX: usize = size_of::<u32>();

/// A link over a stream socket or a similar file. Once the stream ends or fails, the link stays
/// down.
pub struct Stream {
    file: Option<File>,
    readable: bool,
    /// The bytes from `start` to `end` have been read, but not yet delivered.
    input: Vec<u8>,
    start: usize,
    end: usize,
    /// The part of the last frame that has not been written yet.
    output: Vec<u8>,
    filter: EgressFilter,
}

/// Gives a DHCP client's frame the guest's address in place of 0.0.0.0. Debian 12's passt would otherwise
/// forward published ports to 0.0.0.0, until the guest next sends something. It verifies no checksum.
fn fill_in_source(frame: &mut [u8]) {
    const IPV4: &[u8] = &[8, 0];
    if frame.get(12..14) == Some(IPV4)
        && let Some(source @ [0, 0, 0, 0]) = frame.get_mut(26..30)
    {
        source.copy_from_slice(&super::firewall::GUEST.v4.octets());
    }
}

impl Stream {
    /// Makes `stream` non-blocking.
    pub fn new(stream: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&stream, true)?;
        Ok(Self {
            file: Some(stream.into()),
            readable: true,
            input: vec![0; 4 * MAX_FRAME],
            start: 0,
            end: 0,
            output: Vec::new(),
            filter: EgressFilter::default(),
        })
    }

    /// Replaces the default filter, which blocks every private address without exception.
    pub fn with_filter(self, filter: EgressFilter) -> Self {
        Self { filter, ..self }
    }

    fn fail(&mut self, error: io::Error) {
        tracing::warn!("the guest's network is down: {error}");
        self.file = None;
        self.readable = false;
        self.start = self.end;
        self.output.clear();
    }

    fn write(&mut self) {
        while !self.output.is_empty()
            && let Some(file) = &mut self.file
        {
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
        self.end -= self.start;
        self.start = 0;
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
        match &self.file {
            Some(file) => poller.watch(file, 0, EventFlags::IN | EventFlags::OUT),
            None => Ok(()),
        }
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
            // Use one write for each frame, because older versions of passt lose track of a frame
            // that arrives in parts.
            let frame = frame.skip(Header::SIZE);
            self.output.extend((frame.len() as u32).to_be_bytes());
            self.output.resize(PREFIX + frame.len(), 0);
            frame.copy_to(&mut self.output[PREFIX..]);
            fill_in_source(&mut self.output[PREFIX..]);
            if !self.filter.allows(&self.output[PREFIX..]) {
                self.output.clear();
            }
            self.write();
        }
        Ok(())
    }

    fn receive(&mut self, space: ReceiveSpace) -> io::Result<(Header, usize)> {
        loop {
            if let Some(len) = self.next_len()
                && let Some(frame) = self.input[self.start + PREFIX..self.end].get(..len)
            {
                self.start += PREFIX + len;
                return Ok(space.copy_from(frame));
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
