//! A stream from the guest to a host program, which the load generator plays too.

use std::io::Read;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use ringlet_devices::vsock::packet::*;
use ringlet_test_driver::Driver;
use ringlet_test_driver::ring::Buffer;
use ringlet_vhost_user::frontend::Kind;
use ringlet_virtqueue::Layout;
use vm_memory::VolatileSlice;
use zerocopy::{FromBytes, IntoBytes};

use crate::comparison::Comparison;
use crate::host::PAGE;
use crate::load::{DATA, Workload, contest, readable};
use crate::server::{Running, SOCKET, Server};

const RECEIVE_QUEUE: usize = 0;
/// Linux sends no more than its own buffer holds, whatever the host offers.
const WINDOW: u32 = 256 << 10;

pub struct Writes {
    host: UnixStream,
    scratch: Vec<u8>,
    sent: u32,
    /// The value of `sent` at which the credit ends.
    limit: u32,
}

fn packet(op: u16, len: u32) -> Header {
    let (src_cid, dst_cid, socket_type) = (3, HOST_CID, TYPE_STREAM);
    Header {
        src_cid,
        dst_cid,
        src_port: 1,
        dst_port: 1,
        len,
        socket_type,
        op,
        buf_alloc: WINDOW,
        ..Header::default()
    }
}

fn credit_limit(packet: &[u8]) -> u32 {
    let header = Header::read_from_prefix(packet).unwrap().0;
    assert!(matches!(header.op, OP_RESPONSE | OP_CREDIT_UPDATE), "{header:?}");
    header.fwd_cnt.wrapping_add(WINDOW.min(header.buf_alloc))
}

impl Workload for Writes {
    const QUEUE: usize = 1;
    const BUFFERS: &[Buffer] = &[readable(0, size_of::<Header>()), readable(DATA, PAGE as usize)];

    fn device() -> Kind {
        Kind::Vsock
    }

    fn begin(driver: &mut Driver, server: &Running) -> Self {
        let listener = UnixListener::bind(server.directory.path().join("host_1")).unwrap();
        (0..16).for_each(|_| _ = driver.submit(RECEIVE_QUEUE, &[], &[PAGE]));
        driver.request(Self::QUEUE, &[packet(OP_REQUEST, 0).as_bytes()], &[]);
        let (limit, host) =
            (credit_limit(&driver.wait(RECEIVE_QUEUE).data), listener.accept().unwrap().0);
        host.set_nonblocking(true).unwrap();
        Self { host, scratch: vec![0; WINDOW as usize], sent: 0, limit }
    }

    fn may_send(&mut self, driver: &mut Driver) -> bool {
        if self.limit.wrapping_sub(self.sent) < PAGE {
            while self.host.read(&mut self.scratch).is_ok_and(|len| len > 0) {}
            while let Some(update) = driver.wait_within(RECEIVE_QUEUE, Duration::ZERO) {
                self.limit = credit_limit(&update.data);
                driver.submit(RECEIVE_QUEUE, &[], &[PAGE]);
            }
        }
        self.limit.wrapping_sub(self.sent) >= PAGE
    }

    fn fill(&mut self, slot: &VolatileSlice) -> u64 {
        slot.copy_from(packet(OP_RW, PAGE).as_bytes());
        self.sent = self.sent.wrapping_add(PAGE);
        0
    }
}

pub fn servers() -> Vec<Server> {
    let mut servers = Server::ours(env!("CARGO_BIN_EXE_ringlet-vhost-vsock"), "--uds-path host");
    let arguments = format!("--socket {SOCKET} --uds-path host --tx-buffer-size {WINDOW}");
    servers.push(Server::peer(
        "vhost-device-vsock",
        Layout::Split,
        "vhost-device-vsock",
        &arguments,
    ));
    servers
}

pub fn comparison() -> Comparison {
    Comparison {
        title: "vsock: 4 KiB writes to the host, depth 32".into(),
        servers: servers(),
        contest: contest::<Writes>(32),
        needs: None,
        target: None,
    }
}
