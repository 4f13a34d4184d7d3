//! Converts the state of snapshot formats 1 and 2, whose config has its own types, to the current format.

use std::ffi::OsString;

use ringlet_devices::net::{OFFLOAD_CHECKSUM, OFFLOAD_TCP, OFFLOAD_UDP};
use ringlet_state::format1::config as old;
use ringlet_state::snapshot::{DevicePlacement, Placement, Snapshot, Vm};

use crate::config::{
    Balloon, Cache, Console, Disk, HugePages, Latency, Network, Owners, Pmem, Reclaim, Ring, Root,
    Share, Source, VmConfig, Vsock,
};

pub fn convert(saved: Snapshot<Vm<old::Config>>) -> Snapshot<Vm<VmConfig>> {
    let vm = Vm {
        placement: placement(&saved.vm.config),
        config: config(saved.vm.config),
        machine: saved.vm.machine,
        images: saved.vm.images,
        agent_version: saved.vm.agent_version,
    };
    Snapshot {
        arch: saved.arch,
        id: saved.id,
        parent: saved.parent,
        pages: saved.pages,
        images: saved.images,
        vm,
    }
}

fn placement(saved: &old::Config) -> Placement {
    let devices = saved.places.iter().map(|(id, place)| {
        (id.clone(), DevicePlacement { slot: place.slot, pmem: place.memory.clone() })
    });
    Placement { devices: devices.collect(), pmem_end: saved.end_of_pmem }
}

/// Options that are newer than format 2 get their defaults.
fn config(saved: old::Config) -> VmConfig {
    let mut config = VmConfig {
        disks: saved.disks.into_iter().map(disk).collect(),
        pmem: saved.pmem.into_iter().map(pmem).collect(),
        shares: saved.shares.into_iter().map(share).collect(),
        networks: saved.networks.into_iter().map(network).collect(),
        vsock: saved.vsock.map(vsock),
        balloon: saved.balloon.map(balloon),
        serial: console(saved.serial),
        console: console(saved.console),
        ring: match saved.ring {
            old::Ring::Packed => Ring::Packed,
            old::Ring::Split => Ring::Split,
        },
        hotplug: saved.hotplug,
        ..VmConfig::with_own_init()
    };
    config.payload.kernel = saved.kernel.map(Source::from_path);
    config.payload.command_line = saved.command_line;
    match saved.init {
        old::Init::AgentOnHost => config.root = Some(Root::Host),
        old::Init::AgentOnDirectory(path) => config.root = Some(Root::Directory(path.into())),
        old::Init::AgentOnImage(path) => config.root = Some(Root::Image(path.into())),
        old::Init::Own(initramfs) => config.payload.initramfs = initramfs.map(Source::from_path),
    }
    config.cpus.count = saved.cpus;
    config.cpus.affinity = saved.affinity;
    config.cpus.halt_polling = saved.halt_polling;
    config.cpus.latency = match saved.latency {
        old::Latency::Normal => Latency::Normal,
        old::Latency::Low => Latency::Low,
    };
    config.memory.size = saved.memory;
    config.memory.shared = saved.shared_memory;
    config.memory.set_huge_pages(match saved.huge_pages {
        old::HugePages::Transparent => HugePages::Transparent,
        old::HugePages::Reserved => HugePages::Reserved,
        old::HugePages::Off => HugePages::Off,
    });
    config.rng.source = Source::from_path(saved.entropy_source);
    config
}

fn disk(saved: old::Disk) -> Disk {
    let disk = if saved.vhost_user { Disk::vhost_user(saved.path) } else { Disk::new(saved.path) };
    disk.id(saved.id)
        .read_only(saved.read_only)
        .direct(saved.direct)
        .force_raw(saved.raw)
        .serial(saved.serial)
        .queues(saved.queues)
}

fn pmem(saved: old::Pmem) -> Pmem {
    Pmem { size: saved.size, ..Pmem::new(saved.path) }
        .id(saved.id)
        .force_raw(saved.raw)
        .read_only(saved.read_only)
        .discard_writes(saved.discard_writes)
}

fn share(saved: old::Share) -> Share {
    let mut share = match saved.target {
        old::Target::MountPoint(mount_point) => Share::new(saved.path, mount_point),
        old::Target::Tag(tag) if saved.vhost_user => Share::vhost_user(saved.path, tag),
        old::Target::Tag(tag) => Share::tagged(saved.path, tag),
    };
    share.cache = saved.cache.map(|cache| match cache {
        old::Cache::Never => Cache::Never,
        old::Cache::Auto => Cache::Auto,
        old::Cache::Always => Cache::Always,
        old::Cache::Shared => Cache::Shared,
    });
    share.owners = match saved.owners {
        _ if saved.vhost_user => None,
        Some(old::Owners::Virtual) => Some(Owners::Virtual),
        Some(old::Owners::Real) | None => Some(Owners::Real),
    };
    share.timeout = saved.timeout;
    share.window = saved.window;
    for [guest, host, count] in saved.users {
        share = share.map_users(guest, host, count);
    }
    for [guest, host, count] in saved.groups {
        share = share.map_groups(guest, host, count);
    }
    share.id(saved.id).read_only(saved.read_only).queues(saved.queues).writeback(saved.writeback)
}

fn network(saved: old::Network) -> Network {
    let mut network = match saved.connection {
        old::Connection::User => Network::user(),
        old::Connection::Tap(name) => Network::tap(name),
        old::Connection::TapFds => Network::tap_queues([]),
        old::Connection::VhostUser(socket) => Network::vhost_user(socket),
    };
    network.published = saved.published;
    network.addresses = saved.addresses;
    network.routes = saved.routes;
    network.mac = saved.mac;
    network.mtu = saved.mtu;
    network
        .id(saved.id)
        .queue_pairs(saved.pairs)
        .vhost(saved.vhost)
        .checksum_offload(saved.declined & OFFLOAD_CHECKSUM == 0)
        .tcp_offload(saved.declined & OFFLOAD_TCP == 0)
        .udp_offload(saved.declined & OFFLOAD_UDP == 0)
}

fn vsock(saved: old::Vsock) -> Vsock {
    let mut vsock = match saved.daemon {
        Some(socket) => Vsock::vhost_user(socket),
        None => Vsock::new(saved.cid),
    };
    if let Some(socket) = saved.socket {
        vsock = vsock.socket(socket);
    }
    for (port, path, socket_type) in saved.forwards {
        vsock = forward(vsock, port, path, socket_type);
    }
    vsock.id(saved.id).vhost(saved.vhost)
}

fn forward(vsock: Vsock, port: u32, path: OsString, to_guest: Option<old::SocketType>) -> Vsock {
    match to_guest {
        Some(old::SocketType::Stream) => vsock.forward_to_guest(port, path),
        Some(old::SocketType::Seqpacket) => vsock.forward_seqpacket_to_guest(port, path),
        None => vsock.forward_to_host(port, path),
    }
}

fn balloon(saved: old::Balloon) -> Balloon {
    Balloon::new()
        .size(saved.size)
        .deflate_on_oom(saved.deflate_on_oom)
        .free_page_reporting(saved.free_page_reporting)
        .reclaim(match saved.reclaim {
            old::Reclaim::Eager => Reclaim::Eager,
            old::Reclaim::Lazy => Reclaim::Lazy,
        })
}

fn console(saved: old::Console) -> Console {
    match saved {
        old::Console::Off => Console::Off,
        old::Console::Null => Console::Null,
        old::Console::Stdio => Console::Stdio,
        old::Console::File(path) => Console::File(path.into()),
    }
}
