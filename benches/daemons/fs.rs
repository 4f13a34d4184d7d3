//! Random reads from a file in the host's page cache.

use ringlet_devices::fs::protocol::*;
use ringlet_test_driver::Driver;
use ringlet_test_driver::ring::Buffer;
use ringlet_vhost_user::frontend::Kind;
use ringlet_virtqueue::Layout;
use vm_memory::VolatileSlice;
use zerocopy::{FromBytes, IntoBytes};

use crate::comparison::Comparison;
use crate::host::{PAGE, RandomOffsets};
use crate::load::{DATA, Workload, contest, readable, writable};
use crate::server::{SOCKET, Server};

const HEADER: usize = size_of::<InHeader>();

pub struct Reads {
    node: u64,
    handle: u64,
    offsets: RandomOffsets,
}

fn header(opcode: u32, nodeid: u64, argument: &[u8]) -> InHeader {
    InHeader {
        len: (HEADER + argument.len()) as u32,
        opcode,
        nodeid,
        unique: 2,
        ..Default::default()
    }
}

fn call<T: FromBytes>(driver: &mut Driver, opcode: u32, node: u64, argument: &[u8]) -> T {
    let request = [header(opcode, node, argument).as_bytes(), argument].concat();
    let reply = driver.request(Reads::QUEUE, &[&request], &[PAGE]);
    let (header, body) = OutHeader::read_from_prefix(&reply).unwrap();
    assert_eq!(header.error, 0);
    T::read_from_prefix(body).unwrap().0
}

impl Workload for Reads {
    const QUEUE: usize = 1;
    const BUFFERS: &[Buffer] = &[
        readable(0, HEADER),
        readable(HEADER, size_of::<IoIn>()),
        writable(128, size_of::<OutHeader>()),
        writable(DATA, PAGE as usize),
    ];

    fn device() -> Kind {
        Kind::Fs { tag: "shared".into(), queues: 1 }
    }

    fn begin(driver: &mut Driver) -> Self {
        let init = InitIn { major: MAJOR, minor: OLDEST_MINOR, ..Default::default() };
        call::<InitOut>(driver, opcode::INIT, 0, init.as_bytes());
        let node = call::<EntryOut>(driver, opcode::LOOKUP, ROOT_ID, b"data\0").nodeid;
        let handle = call::<OpenOut>(driver, opcode::OPEN, node, OpenIn::default().as_bytes()).fh;
        Self { node, handle, offsets: RandomOffsets::default() }
    }

    fn fill(&mut self, slot: &VolatileSlice) -> u64 {
        let read =
            IoIn { fh: self.handle, offset: self.offsets.next(), size: PAGE, ..Default::default() };
        slot.copy_from(header(opcode::READ, self.node, read.as_bytes()).as_bytes());
        slot.offset(HEADER).unwrap().copy_from(read.as_bytes());
        read.offset
    }
}

pub fn servers() -> Vec<Server> {
    let arguments = "--shared-dir ../files --sandbox namespace";
    let mut servers = Server::ours(env!("CARGO_BIN_EXE_ringlet-vhost-fs"), arguments);
    for (name, threads) in [("virtiofsd", 0), ("virtiofsd (4 threads)", 4)] {
        let arguments = format!(
            "--socket-path {SOCKET} --shared-dir ../files --sandbox none --seccomp none \
             --no-announce-submounts --log-level error --thread-pool-size {threads}"
        );
        servers.push(Server::peer(name, Layout::Split, "virtiofsd", &arguments));
    }
    servers
}

pub fn comparison(depth: usize) -> Comparison {
    Comparison {
        title: format!("File system: 4 KiB random reads, depth {depth}"),
        servers: servers(),
        contest: contest::<Reads>(depth),
        needs: None,
        target: None,
    }
}
