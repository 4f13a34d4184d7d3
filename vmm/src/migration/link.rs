//! A migration's connection: a buffered byte stream, with or without TLS.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use vm_memory::VolatileSlice;

use super::socket::Socket;

const BUFFER_SIZE: usize = 64 << 10;
/// A system call of its own costs a run of pages less than a copy does, from this length on.
const MIN_DIRECT_LEN: usize = 32 << 10;

/// What carries a link's bytes.
pub trait Carrier: Read + Write + Send {
    fn socket(&mut self) -> &mut Socket;

    /// Whether the bytes go to the socket as they are.
    fn is_plain(&self) -> bool;
}

impl Carrier for Socket {
    fn socket(&mut self) -> &mut Socket {
        self
    }

    fn is_plain(&self) -> bool {
        true
    }
}

pub struct Link {
    input: BufReader<Box<dyn Carrier>>,
    output: Vec<u8>,
}

fn after<'a>(memory: &VolatileSlice<'a>, len: usize) -> VolatileSlice<'a> {
    memory.offset(len).expect("no transfer is longer than its buffer")
}

impl Link {
    pub fn new(carrier: impl Carrier + 'static) -> Self {
        Self { input: BufReader::with_capacity(BUFFER_SIZE, Box::new(carrier)), output: Vec::new() }
    }

    fn socket(&mut self) -> &mut Socket {
        self.input.get_mut().socket()
    }

    fn can_bypass_buffer(&self, memory: &VolatileSlice) -> bool {
        memory.len() >= MIN_DIRECT_LEN && self.input.get_ref().is_plain()
    }

    pub fn set_timeout(&mut self, timeout: Duration) {
        self.socket().timeout = timeout;
    }

    /// Fails if the stream ends before its next byte.
    pub fn await_input(&mut self) -> io::Result<()> {
        if self.input.fill_buf()?.is_empty() {
            Err(io::ErrorKind::UnexpectedEof.into())
        } else {
            Ok(())
        }
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.output.extend_from_slice(bytes);
        if self.output.len() >= BUFFER_SIZE { self.flush() } else { Ok(()) }
    }

    pub fn flush(&mut self) -> io::Result<()> {
        let carrier = self.input.get_mut();
        let result = carrier.write_all(&self.output).and_then(|()| carrier.flush());
        self.output.clear();
        result
    }

    /// Sends `bytes` with an fd attached, on a Unix socket.
    pub fn write_with_fd(&mut self, bytes: &[u8], fd: BorrowedFd) -> io::Result<()> {
        self.flush()?;
        let sent = self.socket().write_with_fd(bytes, fd)?;
        self.write(&bytes[sent..])
    }

    /// The oldest fd that has come with the bytes so far.
    pub fn take_fd(&mut self) -> Option<OwnedFd> {
        self.socket().received_fds.pop_front()
    }

    pub fn write_memory(&mut self, mut memory: VolatileSlice) -> io::Result<()> {
        while !memory.is_empty() {
            let len = if self.can_bypass_buffer(&memory) {
                self.flush()?;
                self.socket().write_memory(&memory)?
            } else {
                let start = self.output.len();
                self.output.resize(start + memory.len().min(BUFFER_SIZE), 0);
                let len = memory.copy_to(&mut self.output[start..]);
                self.write(&[])?;
                len
            };
            memory = after(&memory, len);
        }
        Ok(())
    }

    pub fn read_memory(&mut self, mut memory: VolatileSlice) -> io::Result<()> {
        while !memory.is_empty() {
            let len = if self.input.buffer().is_empty() && self.can_bypass_buffer(&memory) {
                self.socket().read_memory(&memory)?
            } else {
                let bytes = self.input.fill_buf()?;
                let len = bytes.len().min(memory.len());
                memory.copy_from(&bytes[..len]);
                self.input.consume(len);
                len
            };
            if len == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            memory = after(&memory, len);
        }
        Ok(())
    }
}

impl Read for Link {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.input.read(buffer)
    }
}
