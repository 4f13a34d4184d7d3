//! Lays out FUSE requests in the load generator's request areas.

use ringlet_devices::fs::protocol::*;
use ringlet_test_driver::Driver;
use ringlet_test_driver::ring::Buffer;
use ringlet_vhost_user::frontend::Kind;
use vm_memory::VolatileSlice;
use zerocopy::{FromBytes, IntoBytes};

use crate::host::PAGE;
use crate::load::{DATA, Workload, readable, writable};

const QUEUE: usize = 1;
const IN_HEADER: usize = size_of::<InHeader>();
pub const OUT_HEADER: usize = size_of::<OutHeader>();

/// One kind of request, or a cycle of them.
pub trait Job {
    const PAGES: usize = 1;

    fn begin(driver: &mut Driver) -> Self;

    /// Like [`Workload::fill`].
    fn next(&mut self, area: RequestArea) -> u64;
}

pub struct Requests<J> {
    job: J,
    buffers: Vec<Buffer>,
}

pub struct RequestArea<'a> {
    pub bytes: &'a VolatileSlice<'a>,
    buffers: &'a mut Vec<Buffer>,
}

fn header(opcode: u32, nodeid: u64, arguments: usize) -> InHeader {
    InHeader {
        len: (IN_HEADER + arguments) as u32,
        opcode,
        nodeid,
        unique: 2,
        ..Default::default()
    }
}

/// Makes a request outside the measurement, and returns the reply's body.
pub fn call(driver: &mut Driver, opcode: u32, node: u64, argument: &[u8]) -> Vec<u8> {
    let request = [header(opcode, node, argument.len()).as_bytes(), argument].concat();
    let reply = driver.request(QUEUE, &[&request], &[OUT_HEADER as u32 + PAGE]);
    let (header, body) = OutHeader::read_from_prefix(&reply).unwrap();
    assert_eq!(header.error, 0);
    body[..header.len as usize - OUT_HEADER].into()
}

impl RequestArea<'_> {
    /// What an earlier request or its reply left at `offset`.
    pub fn get<T: FromBytes + IntoBytes>(&self, offset: usize) -> T {
        let mut value = T::new_zeroed();
        self.bytes.offset(offset).unwrap().copy_to(value.as_mut_bytes());
        value
    }

    /// Writes a request, without buffers for a reply. The header's length includes `more` bytes
    /// that the caller adds after the argument.
    pub fn request(&mut self, opcode: u32, node: u64, argument: &[u8], more: usize) {
        self.bytes.copy_from(header(opcode, node, argument.len() + more).as_bytes());
        self.bytes.offset(IN_HEADER).unwrap().copy_from(argument);
        self.buffers.clear();
        self.buffers.extend([readable(0, IN_HEADER), readable(IN_HEADER, argument.len())]);
    }

    /// Adds buffers at [`DATA`] for a reply with a body of `len` bytes.
    pub fn add_reply_buffers(&mut self, len: usize) {
        self.bytes.offset(DATA).unwrap().copy_from(&[0u64]);
        self.buffers.push(writable(DATA, OUT_HEADER));
        if len > 0 {
            self.buffers.push(writable(DATA + OUT_HEADER, len));
        }
    }

    /// Writes a request whose reply has a body of `len` bytes. Returns the first 8 bytes of a
    /// successful reply.
    pub fn request_with_reply(
        &mut self,
        opcode: u32,
        node: u64,
        argument: &[u8],
        len: usize,
    ) -> u64 {
        self.request(opcode, node, argument, 0);
        self.add_reply_buffers(len);
        (OUT_HEADER + len) as u64
    }

    pub fn add(&mut self, buffers: impl IntoIterator<Item = Buffer>) {
        self.buffers.extend(buffers);
    }
}

impl<J: Job> Workload for Requests<J> {
    const QUEUE: usize = QUEUE;
    const DATA_PAGES: usize = J::PAGES;

    fn device() -> Kind {
        Kind::Fs { tag: "shared".into(), queues: 1 }
    }

    fn begin(driver: &mut Driver) -> Self {
        use init::*;
        let flags = (BIG_WRITES | DO_READDIRPLUS | MAX_PAGES | PARALLEL_DIROPS) as u32;
        let init = InitIn { major: MAJOR, minor: OLDEST_MINOR, flags, ..Default::default() };
        call(driver, opcode::INIT, 0, init.as_bytes());
        Self { job: J::begin(driver), buffers: Vec::new() }
    }

    fn fill(&mut self, bytes: &VolatileSlice) -> u64 {
        self.job.next(RequestArea { bytes, buffers: &mut self.buffers })
    }

    fn buffers(&self) -> &[Buffer] {
        &self.buffers
    }
}
