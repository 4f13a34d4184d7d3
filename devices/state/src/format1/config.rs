//! A VM's config in snapshot formats 1 and 2. These types are only read, and never change.
//!
//! A path is empty where the saved VM was given a file descriptor.

#![allow(missing_docs, reason = "the fields mean what those of the VMM's config mean")]

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::{IpAddr, SocketAddrV4};
use std::ops::Range;
use std::time::Duration;

use serde::Deserialize;

#[derive(Clone, Deserialize)]
pub struct Config {
    #[serde(rename = "cpus")]
    pub cpus: u32,
    #[serde(rename = "affinity")]
    pub affinity: BTreeMap<u32, Vec<usize>>,
    #[serde(rename = "halt_polling")]
    pub halt_polling: Option<Duration>,
    #[serde(rename = "latency")]
    pub latency: Latency,
    #[serde(rename = "memory")]
    pub memory: u64,
    #[serde(rename = "shared_memory")]
    pub shared_memory: Option<bool>,
    #[serde(rename = "huge_pages")]
    pub huge_pages: HugePages,
    #[serde(rename = "ring")]
    pub ring: Ring,
    #[serde(rename = "kernel")]
    pub kernel: Option<OsString>,
    #[serde(rename = "command_line")]
    pub command_line: String,
    #[serde(rename = "init")]
    pub init: Init,
    #[serde(rename = "disks")]
    pub disks: Vec<Disk>,
    #[serde(rename = "pmem")]
    pub pmem: Vec<Pmem>,
    #[serde(rename = "balloon")]
    pub balloon: Option<Balloon>,
    #[serde(rename = "shares")]
    pub shares: Vec<Share>,
    #[serde(rename = "networks")]
    pub networks: Vec<Network>,
    #[serde(rename = "vsock")]
    pub vsock: Option<Vsock>,
    #[serde(rename = "entropy_source")]
    pub entropy_source: OsString,
    #[serde(rename = "serial")]
    pub serial: Console,
    #[serde(rename = "console")]
    pub console: Console,
    #[serde(rename = "hotplug", default)]
    pub hotplug: bool,
    /// By device id. The oldest snapshots have neither ids nor places.
    #[serde(rename = "places", default)]
    pub places: BTreeMap<String, Place>,
    #[serde(rename = "end_of_pmem")]
    pub end_of_pmem: Option<u64>,
}

/// Where the guest finds a device.
#[derive(Clone, Deserialize)]
pub struct Place {
    /// The PCI slot.
    #[serde(rename = "slot")]
    pub slot: u8,
    /// The guest-physical addresses of a pmem device.
    #[serde(rename = "memory")]
    pub memory: Option<Range<u64>>,
}

#[derive(Clone, Deserialize)]
pub enum Latency {
    #[serde(rename = "Normal")]
    Normal,
    #[serde(rename = "Low")]
    Low,
}

#[derive(Clone, Deserialize)]
pub enum HugePages {
    #[serde(rename = "Transparent")]
    Transparent,
    #[serde(rename = "Reserved")]
    Reserved,
    #[serde(rename = "Off")]
    Off,
}

#[derive(Clone, Deserialize)]
pub enum Ring {
    #[serde(rename = "Packed")]
    Packed,
    #[serde(rename = "Split")]
    Split,
}

#[derive(Clone, Deserialize)]
pub enum Init {
    #[serde(rename = "AgentOnHost")]
    AgentOnHost,
    #[serde(rename = "AgentOnDirectory")]
    AgentOnDirectory(OsString),
    #[serde(rename = "AgentOnImage")]
    AgentOnImage(OsString),
    /// With the initramfs, if any.
    #[serde(rename = "Own")]
    Own(Option<OsString>),
}

#[derive(Clone, Deserialize)]
pub struct Disk {
    #[serde(rename = "id", default)]
    pub id: String,
    /// The image, or the vhost-user socket.
    #[serde(rename = "path")]
    pub path: OsString,
    #[serde(rename = "vhost_user")]
    pub vhost_user: bool,
    #[serde(rename = "read_only")]
    pub read_only: bool,
    #[serde(rename = "direct")]
    pub direct: bool,
    #[serde(rename = "raw")]
    pub raw: bool,
    #[serde(rename = "serial")]
    pub serial: String,
    #[serde(rename = "queues")]
    pub queues: u16,
}

#[derive(Clone, Deserialize)]
pub struct Pmem {
    #[serde(rename = "id", default)]
    pub id: String,
    #[serde(rename = "path")]
    pub path: OsString,
    #[serde(rename = "size")]
    pub size: Option<u64>,
    #[serde(rename = "raw")]
    pub raw: bool,
    #[serde(rename = "read_only")]
    pub read_only: bool,
    #[serde(rename = "discard_writes")]
    pub discard_writes: bool,
}

#[derive(Clone, Deserialize)]
pub struct Balloon {
    #[serde(rename = "size")]
    pub size: u64,
    #[serde(rename = "deflate_on_oom")]
    pub deflate_on_oom: bool,
    #[serde(rename = "free_page_reporting")]
    pub free_page_reporting: bool,
    #[serde(rename = "reclaim")]
    pub reclaim: Reclaim,
}

#[derive(Clone, Deserialize)]
pub enum Reclaim {
    #[serde(rename = "Eager")]
    Eager,
    #[serde(rename = "Lazy")]
    Lazy,
}

#[derive(Clone, Deserialize)]
pub struct Share {
    #[serde(rename = "id", default)]
    pub id: String,
    /// The directory, or the vhost-user socket.
    #[serde(rename = "path")]
    pub path: OsString,
    #[serde(rename = "vhost_user")]
    pub vhost_user: bool,
    #[serde(rename = "target")]
    pub target: Target,
    #[serde(rename = "read_only")]
    pub read_only: bool,
    #[serde(rename = "queues")]
    pub queues: u16,
    #[serde(rename = "cache")]
    pub cache: Option<Cache>,
    #[serde(rename = "timeout")]
    pub timeout: Option<Duration>,
    #[serde(rename = "writeback")]
    pub writeback: bool,
    /// If this is missing, a share that the VMM serves has real owners.
    #[serde(rename = "owners", default)]
    pub owners: Option<Owners>,
    #[serde(rename = "window")]
    pub window: Option<u64>,
    /// Each range is the guest's first id, the host's first id, and the count.
    #[serde(rename = "users")]
    pub users: Vec<[u32; 3]>,
    #[serde(rename = "groups")]
    pub groups: Vec<[u32; 3]>,
}

#[derive(Clone, Deserialize)]
pub enum Target {
    #[serde(rename = "MountPoint")]
    MountPoint(OsString),
    #[serde(rename = "Tag")]
    Tag(String),
}

#[derive(Clone, Deserialize)]
pub enum Cache {
    #[serde(rename = "Never")]
    Never,
    #[serde(rename = "Auto")]
    Auto,
    #[serde(rename = "Always")]
    Always,
    #[serde(rename = "Shared")]
    Shared,
}

#[derive(Clone, Deserialize)]
pub enum Owners {
    #[serde(rename = "Virtual")]
    Virtual,
    #[serde(rename = "Real")]
    Real,
}

#[derive(Clone, Deserialize)]
pub struct Network {
    #[serde(rename = "id", default)]
    pub id: String,
    #[serde(rename = "connection")]
    pub connection: Connection,
    #[serde(rename = "published")]
    pub published: Vec<(SocketAddrV4, u16)>,
    #[serde(rename = "addresses", default)]
    pub addresses: Vec<(IpAddr, u8)>,
    #[serde(rename = "routes", default)]
    pub routes: Vec<((IpAddr, u8), Option<IpAddr>)>,
    #[serde(rename = "mac")]
    pub mac: Option<[u8; 6]>,
    #[serde(rename = "mtu")]
    pub mtu: Option<u16>,
    #[serde(rename = "pairs")]
    pub pairs: u16,
    /// The virtio feature bits of the offloads that are turned off.
    #[serde(rename = "declined")]
    pub declined: u64,
    #[serde(rename = "vhost", default)]
    pub vhost: bool,
}

#[derive(Clone, Deserialize)]
pub enum Connection {
    #[serde(rename = "User")]
    User,
    #[serde(rename = "Tap")]
    Tap(String),
    #[serde(rename = "Descriptors")]
    TapFds,
    #[serde(rename = "VhostUser")]
    VhostUser(OsString),
}

#[derive(Clone, Deserialize)]
pub struct Vsock {
    #[serde(rename = "id", default)]
    pub id: String,
    #[serde(rename = "cid")]
    pub cid: u32,
    /// The vhost-user socket.
    #[serde(rename = "daemon")]
    pub daemon: Option<OsString>,
    #[serde(rename = "vhost", default)]
    pub vhost: bool,
    #[serde(rename = "socket")]
    pub socket: Option<OsString>,
    /// Each is a port, a path, and a socket type if the forward leads to the guest.
    #[serde(rename = "forwards")]
    pub forwards: Vec<(u32, OsString, Option<SocketType>)>,
}

#[derive(Clone, Deserialize)]
pub enum SocketType {
    #[serde(rename = "Stream")]
    Stream,
    #[serde(rename = "Seqpacket")]
    Seqpacket,
}

#[derive(Clone, Deserialize)]
pub enum Console {
    #[serde(rename = "Off")]
    Off,
    #[serde(rename = "Null")]
    Null,
    #[serde(rename = "Stdio")]
    Stdio,
    #[serde(rename = "File")]
    File(OsString),
}
