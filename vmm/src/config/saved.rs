//! A configuration as a snapshot has it. These types stand apart, so that the others are free to change.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::{IpAddr, SocketAddrV4};
use std::time::Duration;

use ringlet_devices::fs::IdRange;
use ringlet_devices::image::ImageOptions;
use ringlet_devices::vsock::Forward;
use ringlet_devices::vsock::packet::SocketType;
use ringlet_state::snapshot::{DevicePlacement, Placement};
use serde::{Deserialize, Serialize};

use super::*;

/// Gives a plain enum a twin for saving, with conversions both ways.
macro_rules! twin {
    ($twin:ident of $original:ty { $($variant:ident),* }) => {
        #[derive(Clone, Copy, serde::Deserialize, serde::Serialize)]
        enum $twin { $($variant),* }

        impl From<$original> for $twin {
            fn from(it: $original) -> Self {
                match it { $(<$original>::$variant => Self::$variant),* }
            }
        }

        impl From<$twin> for $original {
            fn from(it: $twin) -> Self {
                match it { $($twin::$variant => Self::$variant),* }
            }
        }
    };
}

twin!(SavedRing of Ring { Packed, Split });
twin!(SavedHugePages of HugePages { Transparent, Reserved, Off });
twin!(SavedLatency of Latency { Normal, Low });
twin!(SavedCache of Cache { Never, Auto, Always, Shared });
twin!(SavedOwners of Owners { Virtual, Real });
twin!(SavedReclaim of ringlet_devices::balloon::Reclaim { Eager, Lazy });
twin!(SavedSocketType of SocketType { Stream, Seqpacket });

#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct SavedConfig {
    cpus: u32,
    affinity: BTreeMap<u32, Vec<usize>>,
    halt_polling: Option<Duration>,
    latency: SavedLatency,
    memory: u64,
    shared_memory: Option<bool>,
    huge_pages: SavedHugePages,
    ring: SavedRing,
    kernel: Option<OsString>,
    command_line: String,
    init: SavedInit,
    disks: Vec<SavedDisk>,
    pmem: Vec<SavedPmem>,
    balloon: Option<SavedBalloon>,
    shares: Vec<SavedShare>,
    networks: Vec<SavedNetwork>,
    vsock: Option<SavedVsock>,
    entropy_source: OsString,
    serial: SavedConsole,
    console: SavedConsole,
    #[serde(default)]
    hotplug: bool,
    #[serde(default)]
    places: BTreeMap<String, DevicePlacement>,
    end_of_pmem: Option<u64>,
}

#[derive(Clone, Deserialize, Serialize)]
enum SavedInit {
    AgentOnHost,
    AgentOnDirectory(OsString),
    AgentOnImage(OsString),
    Own(Option<OsString>),
}

#[derive(Clone, Deserialize, Serialize)]
struct SavedDisk {
    #[serde(default)]
    id: String,
    path: OsString,
    vhost_user: bool,
    read_only: bool,
    direct: bool,
    raw: bool,
    serial: String,
    queues: u16,
}

#[derive(Clone, Deserialize, Serialize)]
struct SavedPmem {
    #[serde(default)]
    id: String,
    path: OsString,
    size: Option<u64>,
    raw: bool,
    read_only: bool,
    discard_writes: bool,
}

#[derive(Clone, Deserialize, Serialize)]
struct SavedBalloon {
    size: u64,
    deflate_on_oom: bool,
    free_page_reporting: bool,
    reclaim: SavedReclaim,
}

#[derive(Clone, Deserialize, Serialize)]
struct SavedShare {
    #[serde(default)]
    id: String,
    path: OsString,
    vhost_user: bool,
    target: SavedTarget,
    read_only: bool,
    queues: u16,
    cache: Option<SavedCache>,
    timeout: Option<Duration>,
    writeback: bool,
    /// A share that the VMM serves has real owners if this is missing.
    #[serde(default)]
    owners: Option<SavedOwners>,
    window: Option<u64>,
    /// The guest's first id, the host's, and the count.
    users: Vec<[u32; 3]>,
    groups: Vec<[u32; 3]>,
}

#[derive(Clone, Deserialize, Serialize)]
enum SavedTarget {
    MountPoint(OsString),
    Tag(String),
}

#[derive(Clone, Deserialize, Serialize)]
struct SavedNetwork {
    #[serde(default)]
    id: String,
    connection: SavedConnection,
    published: Vec<(SocketAddrV4, u16)>,
    #[serde(default)]
    addresses: Vec<(IpAddr, u8)>,
    #[serde(default)]
    routes: Vec<((IpAddr, u8), Option<IpAddr>)>,
    mac: Option<[u8; 6]>,
    mtu: Option<u16>,
    pairs: u16,
    declined: u64,
    #[serde(default)]
    vhost: bool,
}

#[derive(Clone, Deserialize, Serialize)]
enum SavedConnection {
    User,
    Tap(String),
    Descriptors,
    VhostUser(OsString),
}

#[derive(Clone, Deserialize, Serialize)]
struct SavedVsock {
    #[serde(default)]
    id: String,
    cid: u32,
    daemon: Option<OsString>,
    #[serde(default)]
    vhost: bool,
    socket: Option<OsString>,
    /// The port, the path, and the type if it leads to the guest.
    forwards: Vec<(u32, OsString, Option<SavedSocketType>)>,
}

#[derive(Clone, Deserialize, Serialize)]
enum SavedConsole {
    Off,
    Null,
    Stdio,
    File(OsString),
}

fn convert<A, B: From<A>>(list: Vec<A>) -> Vec<B> {
    list.into_iter().map(B::from).collect()
}

impl SavedConfig {
    pub(crate) fn new(config: &VmConfig, placement: &Placement) -> Self {
        let VmConfig {
            cpus,
            timing: Timing { affinity, halt_polling, latency },
            memory,
            ring,
            kernel,
            command_line,
            init,
            disks,
            pmem,
            balloon,
            shares,
            networks,
            vsock,
            entropy_source,
            serial,
            console,
            passthrough: _,
            hotplug,
            sandbox: _,
        } = config.clone();
        Self {
            cpus,
            affinity,
            halt_polling,
            latency: latency.into(),
            memory: memory.size,
            shared_memory: memory.shared,
            huge_pages: memory.huge_pages.into(),
            ring: ring.into(),
            kernel: kernel.map(|it| it.to_saved()),
            command_line,
            init: init.into(),
            disks: convert(disks),
            pmem: convert(pmem),
            balloon: balloon.map(Into::into),
            shares: convert(shares),
            networks: convert(networks),
            vsock: vsock.map(Into::into),
            entropy_source: entropy_source.into(),
            serial: serial.into(),
            console: console.into(),
            hotplug,
            places: placement.devices.clone(),
            end_of_pmem: placement.pmem_end,
        }
    }

    pub(crate) fn placement(&self) -> Placement {
        Placement { devices: self.places.clone(), pmem_end: self.end_of_pmem }
    }

    /// What was given by descriptors is lost.
    pub(crate) fn to_config(&self) -> VmConfig {
        let it = self.clone();
        let (affinity, halt_polling, latency) = (it.affinity, it.halt_polling, it.latency.into());
        let (size, shared, huge_pages) = (it.memory, it.shared_memory, it.huge_pages.into());
        VmConfig {
            cpus: it.cpus,
            timing: Timing { affinity, halt_polling, latency },
            memory: MemoryConfig { size, shared, huge_pages },
            ring: it.ring.into(),
            kernel: it.kernel.map(Source::at),
            command_line: it.command_line,
            init: it.init.into(),
            disks: convert(it.disks),
            pmem: convert(it.pmem),
            balloon: it.balloon.map(Into::into),
            shares: convert(it.shares),
            networks: convert(it.networks),
            vsock: it.vsock.map(Into::into),
            entropy_source: it.entropy_source.into(),
            serial: it.serial.into(),
            console: it.console.into(),
            passthrough: Vec::new(),
            hotplug: it.hotplug,
            sandbox: true,
        }
    }
}

impl From<Init> for SavedInit {
    fn from(init: Init) -> Self {
        match init {
            Init::Agent(Root::Host) => Self::AgentOnHost,
            Init::Agent(Root::Directory(path)) => Self::AgentOnDirectory(path.into()),
            Init::Agent(Root::Image(path)) => Self::AgentOnImage(path.into()),
            Init::Own { initramfs } => Self::Own(initramfs.map(|it| it.to_saved())),
        }
    }
}

impl From<SavedInit> for Init {
    fn from(init: SavedInit) -> Self {
        match init {
            SavedInit::AgentOnHost => Self::Agent(Root::Host),
            SavedInit::AgentOnDirectory(path) => Self::Agent(Root::Directory(path.into())),
            SavedInit::AgentOnImage(path) => Self::Agent(Root::Image(path.into())),
            SavedInit::Own(initramfs) => Self::Own { initramfs: initramfs.map(Source::at) },
        }
    }
}

impl From<Disk> for SavedDisk {
    fn from(Disk { id, path, vhost_user, image, serial, queues }: Disk) -> Self {
        let (path, ImageOptions { read_only, direct, raw }) = (path.to_saved(), image);
        Self { id, path, vhost_user, read_only, direct, raw, serial, queues }
    }
}

impl From<SavedDisk> for Disk {
    fn from(disk: SavedDisk) -> Self {
        let SavedDisk { id, path, vhost_user, read_only, direct, raw, serial, queues } = disk;
        let image = ImageOptions { read_only, direct, raw };
        Self { id, path: Source::at(path), vhost_user, image, serial, queues }
    }
}

impl From<Pmem> for SavedPmem {
    fn from(Pmem { id, path, size, raw, read_only, discard_writes }: Pmem) -> Self {
        Self { id, path: path.to_saved(), size, raw, read_only, discard_writes }
    }
}

impl From<SavedPmem> for Pmem {
    fn from(SavedPmem { id, path, size, raw, read_only, discard_writes }: SavedPmem) -> Self {
        Self { id, path: Source::at(path), size, raw, read_only, discard_writes }
    }
}

impl From<Balloon> for SavedBalloon {
    fn from(Balloon { size, options }: Balloon) -> Self {
        let (deflate_on_oom, free_page_reporting) =
            (options.deflate_on_oom, options.free_page_reporting);
        Self { size, deflate_on_oom, free_page_reporting, reclaim: options.reclaim.into() }
    }
}

impl From<SavedBalloon> for Balloon {
    fn from(it: SavedBalloon) -> Self {
        let mut balloon = Self::new().size(it.size).deflate_on_oom(it.deflate_on_oom);
        balloon.options.reclaim = it.reclaim.into();
        balloon.free_page_reporting(it.free_page_reporting)
    }
}

impl From<Share> for SavedShare {
    fn from(share: Share) -> Self {
        let Share { vhost_user, read_only, queues, timeout, writeback, window, .. } = share;
        let [users, groups] = [share.users, share.groups]
            .map(|ranges| ranges.iter().map(|it| [it.guest, it.host, it.count]).collect());
        let target = match share.target {
            Target::MountPoint(path) => SavedTarget::MountPoint(path.into()),
            Target::Tag(tag) => SavedTarget::Tag(tag),
        };
        let (path, cache) = (share.path.to_saved(), share.cache.map(Into::into));
        Self {
            owners: Some(share.owners.unwrap_or_default().into()),
            id: share.id,
            path,
            vhost_user,
            target,
            read_only,
            queues,
            cache,
            timeout,
            writeback,
            window,
            users,
            groups,
        }
    }
}

impl From<SavedShare> for Share {
    fn from(share: SavedShare) -> Self {
        let SavedShare { vhost_user, read_only, queues, timeout, writeback, window, .. } = share;
        let range = |[guest, host, count]: [u32; 3]| IdRange { guest, host, count };
        let [users, groups] =
            [share.users, share.groups].map(|it| it.into_iter().map(range).collect());
        let target = match share.target {
            SavedTarget::MountPoint(path) => Target::MountPoint(path.into()),
            SavedTarget::Tag(tag) => Target::Tag(tag),
        };
        let (path, cache) = (Source::at(share.path), share.cache.map(Into::into));
        Self {
            owners: (!vhost_user).then(|| share.owners.map_or(Owners::Real, Into::into)),
            id: share.id,
            path,
            vhost_user,
            target,
            read_only,
            queues,
            cache,
            timeout,
            writeback,
            window,
            users,
            groups,
        }
    }
}

impl From<Network> for SavedNetwork {
    fn from(
        Network { id, connection, published, addresses, routes, mac, mtu, pairs, declined, vhost }: Network,
    ) -> Self {
        let connection = match connection {
            Connection::User => SavedConnection::User,
            Connection::Tap(name) => SavedConnection::Tap(name),
            Connection::TapQueues(_) => SavedConnection::Descriptors,
            Connection::VhostUser(socket) => SavedConnection::VhostUser(socket.into()),
        };
        Self { id, connection, published, addresses, routes, mac, mtu, pairs, declined, vhost }
    }
}

impl From<SavedNetwork> for Network {
    fn from(
        SavedNetwork {
            id,
            connection,
            published,
            addresses,
            routes,
            mac,
            mtu,
            pairs,
            declined,
            vhost,
        }: SavedNetwork,
    ) -> Self {
        let connection = match connection {
            SavedConnection::User => Connection::User,
            SavedConnection::Tap(name) => Connection::Tap(name),
            SavedConnection::Descriptors => Connection::TapQueues([].into()),
            SavedConnection::VhostUser(socket) => Connection::VhostUser(socket.into()),
        };
        Self { id, connection, published, addresses, routes, mac, mtu, pairs, declined, vhost }
    }
}

impl From<Vsock> for SavedVsock {
    fn from(Vsock { id, cid, options, daemon, vhost }: Vsock) -> Self {
        let forwards = options.forwards.into_iter().map(|forward| match forward {
            Forward::ToGuest { path, port, socket_type } => {
                (port, path.into(), Some(socket_type.into()))
            }
            Forward::ToHost { port, path } => (port, path.into(), None),
        });
        let (daemon, socket) = (daemon.map(Into::into), options.socket.map(Into::into));
        Self { id, cid, daemon, vhost, socket, forwards: forwards.collect() }
    }
}

impl From<SavedVsock> for Vsock {
    fn from(SavedVsock { id, cid, daemon, vhost, socket, forwards }: SavedVsock) -> Self {
        let mut vsock = Self { id, daemon: daemon.map(Into::into), vhost, ..Self::new(cid) };
        vsock.options.socket = socket.map(Into::into);
        forwards.into_iter().fold(vsock, |vsock, (port, path, socket_type)| match socket_type {
            Some(SavedSocketType::Stream) => vsock.forward_to_guest(port, path),
            Some(SavedSocketType::Seqpacket) => vsock.forward_seqpacket_to_guest(port, path),
            None => vsock.forward_to_host(port, path),
        })
    }
}

impl From<Console> for SavedConsole {
    fn from(console: Console) -> Self {
        match console {
            Console::Off => Self::Off,
            Console::Null => Self::Null,
            Console::Stdio => Self::Stdio,
            Console::File(path) => Self::File(path.into()),
        }
    }
}

impl From<SavedConsole> for Console {
    fn from(console: SavedConsole) -> Self {
        match console {
            SavedConsole::Off => Self::Off,
            SavedConsole::Null => Self::Null,
            SavedConsole::Stdio => Self::Stdio,
            SavedConsole::File(path) => Self::File(path.into()),
        }
    }
}
