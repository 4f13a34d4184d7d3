//! The guest's role, which carries out the host's requests, and the stream operations of both
//! sides.

use std::io::{self, Read, Write};
use std::net::SocketAddrV4;

use socket2::{SockAddr, Socket, Type};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

pub const ROLE: &str = "--guest";
pub const PORT: u16 = 7000;
/// A reader asks for this much at a time, whatever the size of the writes.
const READ_SIZE: usize = 128 << 10;
const MAX_WRITE: usize = 512 << 10;

pub const SEND: u32 = 0;
pub const RECEIVE: u32 = 1;
pub const ECHO: u32 = 2;
pub const CONNECT: u32 = 3;

/// Asks the guest to do `task` `count` times, with `size` bytes each time.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Request {
    pub task: u32,
    pub size: u32,
    pub count: u32,
}

/// A socket of any family. A flush sends what Nagle's algorithm holds back.
pub struct Connection(pub Socket);

impl Read for Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for Connection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        let _ = self.0.set_tcp_nodelay(true).and_then(|()| self.0.set_tcp_nodelay(false));
        Ok(())
    }
}

pub struct Buffers {
    pattern: Vec<u8>,
    scratch: Vec<u8>,
}

impl Buffers {
    pub fn new() -> Self {
        Self {
            pattern: (0..MAX_WRITE).map(|index| (index % 251) as u8).collect(),
            scratch: vec![1; READ_SIZE],
        }
    }

    pub fn send(&self, stream: &mut (impl Write + ?Sized), size: u32, count: u32) {
        for _ in 0..count {
            stream.write_all(&self.pattern[..size as usize]).unwrap();
        }
    }

    pub fn receive(&mut self, stream: &mut (impl Read + ?Sized), size: u32, count: u32) {
        let total = size as usize * count as usize;
        let mut done = 0;
        while done < total {
            let len = stream.read(&mut self.scratch).unwrap();
            assert!(len > 0, "the other side has gone");
            done += len;
            assert_eq!(self.scratch[len - 1], self.pattern[(done - 1) % size as usize]);
        }
    }
}

pub fn host_address(transport: &str) -> SockAddr {
    match transport {
        "tcp" => SocketAddrV4::new([10, 9, 0, 1].into(), PORT).into(),
        _ => SockAddr::vsock(libc::VMADDR_CID_HOST, PORT.into()),
    }
}

pub fn main(transport: &str) {
    let address = host_address(transport);
    let connect = || {
        let socket = Socket::new(address.domain(), Type::STREAM, None).unwrap();
        socket.connect(&address).unwrap();
        Connection(socket)
    };
    let mut stream = connect();
    let mut buffers = Buffers::new();
    let mut request = Request::new_zeroed();
    while stream.read_exact(request.as_mut_bytes()).is_ok() {
        let Request { task, size, count } = request;
        // Acknowledge the request if data follows it, so that the two aren't read together.
        buffers.send(&mut stream, 1, u32::from(task == RECEIVE || task == ECHO));
        match task {
            SEND => buffers.send(&mut stream, size, count),
            RECEIVE => buffers.receive(&mut stream, size, count),
            ECHO => {
                for _ in 0..count {
                    buffers.receive(&mut stream, size, 1);
                    buffers.send(&mut stream, size, 1);
                }
            }
            _ => {
                for _ in 0..count {
                    buffers.receive(&mut connect(), size, 1);
                }
            }
        }
        buffers.send(&mut stream, 1, u32::from(task == RECEIVE || task == CONNECT));
        stream.flush().unwrap();
    }
}
