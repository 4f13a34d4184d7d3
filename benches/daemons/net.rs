//! Frames of 64 bytes, which the server copies out and drops.

use std::thread::sleep;
use std::time::Instant;

use ringlet_devices::net::Header;
use ringlet_test_driver::Driver;
use ringlet_test_driver::dpdk::{self, TESTPMD, Testpmd};
use ringlet_test_driver::ring::Buffer;
use ringlet_vhost_user::frontend::Kind;
use ringlet_virtqueue::Layout;
use vm_memory::VolatileSlice;

use crate::comparison::{Comparison, Contender, Sample, Session};
use crate::host::Host;
use crate::load::{Workload, contenders, readable};
use crate::server::{Running, SOCKET, Server};
use crate::usage::Usage;

const FRAME: [u8; 64] = [2; 64];

pub struct Frames;

impl Workload for Frames {
    const QUEUE: usize = 1;

    fn device() -> Kind {
        Kind::Net { pairs: 1 }
    }

    fn begin(_: &mut Driver) -> Self {
        Self
    }

    fn fill(&mut self, area: &VolatileSlice) -> u64 {
        area.offset(size_of::<Header>()).unwrap().copy_from(&FRAME);
        0
    }

    fn buffers(&self) -> &[Buffer] {
        const { &[readable(0, size_of::<Header>() + FRAME.len())] }
    }
}

pub fn servers(host: &Host) -> Vec<Server> {
    let port = format!("net_vhost0,iface={SOCKET}");
    let arguments =
        dpdk::arguments(host.server_cpus[0], &[&port], "--forward-mode=rxonly --auto-start");
    let peer = |layout| Server::peer("DPDK net_vhost", layout, TESTPMD, &arguments);
    let mut servers = Server::ours(env!("CARGO_BIN_EXE_ringlet-vhost-net"), "--sink");
    servers.extend([Layout::Packed, Layout::Split].map(peer));
    servers
}

pub fn comparison(host: &Host) -> Comparison {
    Comparison {
        title: "Network: 64-byte frames, depth 128".into(),
        contenders: contenders::<Frames>(servers(host), 128),
        target: None,
    }
}

/// Like [`comparison`], with DPDK's driver as the load generator. It counts the frames that the
/// ring accepts.
pub fn comparison_under_dpdk(host: &Host, in_order: bool) -> Comparison {
    let attach = move |host: &Host, server: &Running| -> Session {
        let packed = u8::from(server.layout == Layout::Packed);
        let in_order = u8::from(in_order);
        let port = format!("net_virtio_user0,path={SOCKET},packed_vq={packed},in_order={in_order}");
        let options = "--forward-mode=txonly --txpkts=64 --auto-start";
        let mut load = Testpmd::start(server.directory.path(), host.load_cpu, &[&port], options);
        let pid = server.daemon.child.id();
        Box::new(move |time| {
            let mut progress = || (load.packets(0)[1], Instant::now(), Usage::of(pid).cpu);
            let (sent, start, cpu) = progress();
            sleep(time);
            let (now_sent, now, now_cpu) = progress();
            Sample::new(now_sent - sent, now - start, now_cpu.saturating_sub(cpu))
        })
    };
    let mut contenders = Contender::for_servers(servers(host), attach);
    for contender in &mut contenders {
        contender.programs.push(TESTPMD);
    }
    let order = if in_order { "in order" } else { "in any order" };
    Comparison {
        title: format!("Network: 64-byte frames from DPDK's virtio-user, {order}"),
        contenders,
        target: Some(1.0),
    }
}
