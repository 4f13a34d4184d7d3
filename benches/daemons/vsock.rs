//! One stream through a vsock daemon. The load generator acts as both the guest and the host's
//! program.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use ringlet_devices::vsock::packet::*;
use ringlet_test_driver::Driver;
use ringlet_test_driver::ring::Buffer;
use ringlet_test_driver::vsock::{RECEIVE, Socket, TRANSMIT, WINDOW};
use ringlet_vhost_user::frontend::{Kind, Remote};
use ringlet_virtqueue::{Layout, Memory};
use vm_memory::{Bytes, GuestAddress};
use zerocopy::{FromZeros, IntoBytes};

use crate::comparison::{Comparison, Contender, Sample, Session, WARM_UP};
use crate::load::TIMEOUT;
use crate::server::{Running, SOCKET, Server};
use crate::usage::Usage;

const HEADER: usize = size_of::<Header>();
const RING_SIZE: usize = 256;
/// The size of the receive buffers that a stock Linux posts. Each lies in its own page.
const RECEIVE_BUFFER: u32 = 3776;
/// Offsets in guest memory. The receive buffers come first, then the headers and indirect tables of
/// sent packets, and then their payload.
const HEADERS: u64 = 1 << 20;
const PAYLOAD: u64 = HEADERS + (1 << 19);
/// The guest gives credit each time that it has read this much.
const CREDIT_STEP: u32 = 64 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    ToHost,
    ToGuest,
    RoundTrips,
}

pub struct Stream {
    driver: Driver,
    _remote: Remote,
    memory: Memory,
    base: u64,
    /// The contents of every write.
    bytes: Vec<u8>,

    socket: Socket,
    /// The address of each receive buffer, by its id.
    posted: Vec<u64>,
    packets_sent: usize,
    packets_done: usize,
    guest_sent: u64,
    guest_received: u64,
    /// The value of `guest_sent`, wrapped, at which the credit ends.
    limit: u32,

    host: UnixStream,
    scratch: Vec<u8>,
    host_sent: u64,
    host_received: u64,
}

impl Stream {
    fn open(server: &Running, size: usize) -> Self {
        let listener = UnixListener::bind(server.directory.path().join("host_1")).unwrap();
        let (mut driver, _remote) = server.attach(Kind::Vsock);
        let socket = Socket::new(1, 1);
        driver.submit(RECEIVE, &[], &[RECEIVE_BUFFER]);
        driver.request(TRANSMIT, &[socket.header(OP_REQUEST, 0, 0).as_bytes()], &[]);
        let response = ringlet_test_driver::vsock::parse(&driver.wait(RECEIVE).data).0;
        let (host, _) = listener.accept().unwrap();
        let (memory, base) = driver.reserve();
        host.set_nonblocking(true).unwrap();
        let bytes: Vec<_> = (0..size).map(|index| (index % 251) as u8).collect();
        memory.mapping().write_slice(&bytes, GuestAddress(base + PAYLOAD)).unwrap();
        let mut stream = Self {
            driver,
            _remote,
            memory,
            base,
            bytes,
            socket,
            posted: vec![0; RING_SIZE],
            packets_sent: 0,
            packets_done: 0,
            guest_sent: 0,
            guest_received: 0,
            limit: response.buf_alloc.min(WINDOW as u32),
            host,
            scratch: vec![0; WINDOW],
            host_sent: 0,
            host_received: 0,
        };
        for page in 0..RING_SIZE as u64 {
            stream.post(base + 4096 * page);
        }
        stream.driver.kick(RECEIVE);
        for queue in [RECEIVE, TRANSMIT] {
            stream.driver.ring(queue).disable_interrupts();
        }
        stream
    }

    fn post(&mut self, address: u64) {
        let buffer = Buffer { address, len: RECEIVE_BUFFER, writable: true };
        let id = self.driver.ring(RECEIVE).add(&[buffer], None).unwrap();
        self.posted[usize::from(id)] = address;
    }

    /// Sends a packet as Linux does, if the ring and the credit allow it.
    fn guest_send(&mut self, op: u16, len: usize) -> bool {
        while self.driver.ring(TRANSMIT).take_used().is_some() {
            self.packets_done += 1;
        }
        let credit = self.limit.wrapping_sub(self.guest_sent as u32) as usize;
        if self.packets_sent - self.packets_done == RING_SIZE || credit < len {
            return false;
        }
        let address = self.base + HEADERS + 128 * (self.packets_sent % RING_SIZE) as u64;
        self.socket.consumed = self.guest_received as u32;
        let header = self.socket.header(op, 0, len);
        self.memory.mapping().write_slice(header.as_bytes(), GuestAddress(address)).unwrap();
        let buffers = [(address, HEADER), (self.base + PAYLOAD, len)]
            .map(|(address, len)| Buffer { address, len: len as u32, writable: false });
        let count = if len == 0 { 1 } else { 2 };
        self.driver
            .ring(TRANSMIT)
            .add(&buffers[..count], (len > 0).then_some(address + 64))
            .unwrap();
        self.driver.kick(TRANSMIT);
        self.packets_sent += 1;
        self.guest_sent += len as u64;
        true
    }

    fn check(&self, position: u64, byte: u8) {
        let expected = self.bytes[position as usize % self.bytes.len()];
        assert_eq!(byte, expected, "the server gave wrong data");
    }

    fn guest_receive(&mut self) {
        let mut refilled = false;
        while let Some(used) = self.driver.ring(RECEIVE).take_used() {
            let address = self.posted[usize::from(used.id)];
            let mut header = Header::new_zeroed();
            self.memory.mapping().read_slice(header.as_mut_bytes(), GuestAddress(address)).unwrap();
            assert!(
                matches!(header.op, OP_RW | OP_CREDIT_UPDATE | OP_CREDIT_REQUEST),
                "{header:?}"
            );
            self.limit = header.fwd_cnt.wrapping_add(header.buf_alloc.min(WINDOW as u32));
            if let Some(last) = u64::from(header.len).checked_sub(1) {
                let byte =
                    self.memory.mapping().read_obj(GuestAddress(address + HEADER as u64 + last));
                self.check(self.guest_received + last, byte.unwrap());
                self.guest_received += last + 1;
            }
            self.post(address);
            refilled = true;
        }
        if refilled {
            self.driver.kick(RECEIVE);
        }
        if (self.guest_received as u32).wrapping_sub(self.socket.consumed) >= CREDIT_STEP {
            self.guest_send(OP_CREDIT_UPDATE, 0);
        }
    }

    fn host_send(&mut self) {
        match self.host.write(&self.bytes[self.host_sent as usize % self.bytes.len()..]) {
            Ok(len) => self.host_sent += len as u64,
            Err(error) => assert_eq!(error.kind(), ErrorKind::WouldBlock),
        }
    }

    fn host_receive(&mut self) {
        match self.host.read(&mut self.scratch) {
            Ok(len) => {
                self.host_received += len as u64;
                self.check(self.host_received - 1, self.scratch[len - 1]);
            }
            Err(error) => assert_eq!(error.kind(), ErrorKind::WouldBlock),
        }
    }

    /// Returns how many writes arrived, and the nanoseconds that each round trip took.
    fn run(&mut self, work: Work, time: Duration) -> (u64, Vec<u32>) {
        let size = self.bytes.len();
        let before = self.guest_received + self.host_received;
        let deadline = Instant::now() + time;
        let mut latencies = Vec::new();
        while let now = Instant::now()
            && now < deadline
        {
            match work {
                Work::ToHost => {
                    for _ in 0..RING_SIZE {
                        if !self.guest_send(OP_RW, size) {
                            break;
                        }
                    }
                    self.host_receive();
                }
                Work::ToGuest => self.host_send(),
                Work::RoundTrips => latencies.push(self.round_trip(now).as_nanos() as u32),
            }
            self.guest_receive();
        }
        let ends = if work == Work::RoundTrips { 2 } else { 1 };
        ((self.guest_received + self.host_received - before) / (ends * size as u64), latencies)
    }

    fn round_trip(&mut self, start: Instant) -> Duration {
        assert!(self.guest_send(OP_RW, self.bytes.len()));
        while self.guest_received < self.guest_sent {
            if self.host_received < self.guest_sent {
                self.host_receive();
            } else if self.host_sent < self.host_received {
                self.host_send();
            } else {
                self.guest_receive();
            }
            assert!(start.elapsed() < TIMEOUT, "the server is stuck");
        }
        start.elapsed()
    }
}

pub fn exercise(server: &Running) -> Stream {
    let mut stream = Stream::open(server, 4096);
    stream.run(Work::ToHost, WARM_UP);
    stream
}

pub fn servers() -> Vec<Server> {
    const PEER: &str = "vhost-device-vsock";
    let mut servers = Server::ours(env!("CARGO_BIN_EXE_ringlet-vhost-vsock"), "--uds-path host");
    let arguments = format!("--socket {SOCKET} --uds-path host --tx-buffer-size {WINDOW}");
    servers.push(Server::peer(PEER, Layout::Split, PEER, &arguments));
    servers
}

pub fn comparison(work: Work, size: usize) -> Comparison {
    let amount = if size < 1024 { format!("{size} B") } else { format!("{} KiB", size >> 10) };
    let (title, target) = match work {
        Work::ToHost => (format!("vsock: {amount} writes, guest to host"), Some(2.0)),
        Work::ToGuest => (format!("vsock: {amount} writes, host to guest"), Some(2.0)),
        Work::RoundTrips => (format!("vsock: round trips of {amount}"), None),
    };
    let attach = move |_: &_, server: &Running| -> Session {
        let mut stream = Stream::open(server, size);
        let pid = server.daemon.child.id();
        Box::new(move |time| {
            let before = Usage::of(pid).cpu;
            let start = Instant::now();
            let (count, mut latencies) = stream.run(work, time);
            let time = start.elapsed();
            Sample::new(count, time, Usage::of(pid).cpu.saturating_sub(before))
                .with_latencies(&mut latencies)
        })
    };
    Comparison { title, contenders: Contender::for_servers(servers(), attach), target }
}
