//! Random reads from an image in the host's page cache.

use ringlet_test_driver::Driver;
use ringlet_test_driver::block::header;
use ringlet_test_driver::ring::Buffer;
use ringlet_vhost_user::frontend::Kind;
use ringlet_virtqueue::Layout;
use virtio_bindings::virtio_blk::VIRTIO_BLK_T_IN;
use vm_memory::VolatileSlice;

use crate::bare_uring;
use crate::comparison::Comparison;
use crate::host::{PAGE, Random};
use crate::load::{DATA, Workload, contenders, readable, writable};
use crate::server::{SOCKET, Server};

pub struct Reads(Random);

impl Workload for Reads {
    const QUEUE: usize = 0;

    fn device() -> Kind {
        Kind::Block { queues: 1 }
    }

    fn begin(_: &mut Driver) -> Self {
        Self(Random::default())
    }

    fn fill(&mut self, area: &VolatileSlice) -> u64 {
        let offset = self.0.offset();
        area.copy_from(&header(VIRTIO_BLK_T_IN, offset / 512));
        offset
    }

    fn buffers(&self) -> &[Buffer] {
        const { &[readable(0, 16), writable(DATA, PAGE as usize), writable(16, 1)] }
    }
}

/// All of QEMU's settings take part, because the best one depends on the host and the queue depth.
/// The exception is `aio=native`, which can't read from the page cache.
pub fn servers() -> Vec<Server> {
    let mut servers =
        Server::ours(env!("CARGO_BIN_EXE_ringlet-vhost-blk"), "--blk-file ../files/data");
    for aio in ["io_uring", "threads"] {
        for (thread, object, export) in [
            ("polling iothread", "--object iothread,id=io,poll-max-ns=1000000", ",iothread=io"),
            ("iothread", "--object iothread,id=io", ",iothread=io"),
            ("main loop", "", ""),
        ] {
            let arguments = format!(
                "{object} --blockdev file,node-name=disk,filename=../files/data,aio={aio} --export \
                 vhost-user-blk,id=disk,node-name=disk,addr.type=unix,addr.path={SOCKET}{export}"
            );
            let name = format!("qemu-storage-daemon ({aio}, {thread})");
            servers.push(Server::peer(&name, Layout::Split, "qemu-storage-daemon", &arguments));
        }
    }
    servers
}

pub fn comparison(depth: usize) -> Comparison {
    Comparison {
        title: format!("Block: 4 KiB random reads, depth {depth}"),
        contenders: contenders::<Reads>(servers(), depth),
        target: Some(1.5),
    }
}

pub fn beside_bare_uring() -> Comparison {
    const DEPTH: usize = 32;
    let mut contenders = contenders::<Reads>(servers(), DEPTH);
    contenders.retain(|contender| contender.is_ours);
    contenders.push(bare_uring::contender(DEPTH));
    Comparison {
        title: format!("Block: 4 KiB random reads beside no daemon, depth {DEPTH}"),
        contenders,
        target: Some(0.9),
    }
}
