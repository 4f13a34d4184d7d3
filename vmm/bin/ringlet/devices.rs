//! The options that describe devices.

use std::os::fd::OwnedFd;
use std::path::PathBuf;

use ringlet::{Balloon, Disk, Network, Passthrough, Pmem, Reclaim, Share, Vsock};

use crate::options::{List, Options, parsed, size, switch};
use crate::share;

/// The daemon's socket if `vhost_user=on`. Otherwise one of the `local` keys must be given.
fn daemon(list: &List, local: &[&str]) -> Result<Option<PathBuf>, String> {
    if list.get("vhost_user", switch)? == Some(true) {
        let socket = list.require("socket", parsed)?;
        return list.one_of(&[local, &["socket"]].concat()).map(|_| Some(socket));
    }
    match list.get("socket", parsed::<PathBuf>)? {
        Some(_) => Err("`socket=` goes with vhost_user=on".into()),
        None => list.one_of(local).map(|_| None),
    }
}

pub fn disk<O: Options + ?Sized>(options: &O) -> Result<Disk, String> {
    let keys = [
        "path",
        "readonly",
        "direct",
        "image_type",
        "serial",
        "num_queues",
        "vhost_user",
        "socket",
        "id",
    ];
    let list = options.list(&keys)?;
    let mut disk = match daemon(&list, &["path"])? {
        Some(socket) => Disk::vhost_user(socket),
        None => Disk::new(list.require("path", parsed::<PathBuf>)?),
    };
    disk = list.apply(disk, "readonly", switch, Disk::read_only)?;
    disk = list.apply(disk, "direct", switch, Disk::direct)?;
    disk = list.apply(disk, "image_type", is_raw, Disk::force_raw)?;
    disk = list.apply(disk, "serial", parsed::<String>, Disk::serial)?;
    disk = list.apply(disk, "id", parsed::<String>, Disk::id)?;
    list.apply(disk, "num_queues", parsed, Disk::queues)
}

fn is_raw(text: &str) -> Result<bool, String> {
    let advice = "only raw is supported; `qemu-img convert -O raw` makes such an image";
    text.eq_ignore_ascii_case("raw").then_some(true).ok_or(advice.into())
}

pub fn pmem<O: Options + ?Sized>(options: &O) -> Result<Pmem, String> {
    let list = options.list(&["file", "size", "discard_writes", "readonly", "image_type", "id"])?;
    let mut pmem = Pmem::new(list.require("file", parsed::<PathBuf>)?);
    pmem = list.apply(pmem, "size", size, Pmem::size)?;
    pmem = list.apply(pmem, "discard_writes", switch, Pmem::discard_writes)?;
    pmem = list.apply(pmem, "readonly", switch, Pmem::read_only)?;
    pmem = list.apply(pmem, "id", parsed::<String>, Pmem::id)?;
    list.apply(pmem, "image_type", is_raw, Pmem::force_raw)
}

/// Applies the `options` to the `defaults`.
pub fn balloon<O: Options + ?Sized>(options: &O, defaults: Balloon) -> Result<Balloon, String> {
    let list = options.list(&["size", "deflate_on_oom", "free_page_reporting", "reclaim"])?;
    let mut balloon = list.apply(defaults, "size", size, Balloon::size)?;
    balloon = list.apply(balloon, "deflate_on_oom", switch, Balloon::deflate_on_oom)?;
    balloon = list.apply(balloon, "free_page_reporting", switch, Balloon::free_page_reporting)?;
    list.apply(balloon, "reclaim", reclaim, Balloon::reclaim)
}

fn reclaim(text: &str) -> Result<Reclaim, String> {
    match text.to_ascii_lowercase().as_str() {
        "eager" => Ok(Reclaim::Eager),
        "lazy" => Ok(Reclaim::Lazy),
        _ => Err(format!("`{text}` is neither eager nor lazy")),
    }
}

pub fn fs<O: Options + ?Sized>(options: &O) -> Result<Share, String> {
    let keys =
        [&["tag", "path", "readonly", "num_queues", "socket", "id"][..], &share::KEYS].concat();
    let list = options.list(&keys)?;
    let key = list.one_of(&["path", "socket"])?;
    let (path, tag) =
        (list.require(key, parsed::<PathBuf>)?, list.require("tag", parsed::<String>)?);
    let mut share =
        if key == "path" { Share::tagged(path, tag) } else { Share::vhost_user(path, tag) };
    share = list.apply(share, "readonly", switch, Share::read_only)?;
    share = list.apply(share, "id", parsed::<String>, Share::id)?;
    share::apply(&list, list.apply(share, "num_queues", parsed, Share::queues)?)
}

const NET_KEYS: [&str; 12] = [
    "tap",
    "mac",
    "mtu",
    "num_queues",
    "vhost",
    "vhost_user",
    "socket",
    "offload_csum",
    "offload_tso",
    "offload_ufo",
    "id",
    "fd",
];

/// The descriptors that `fd=` names.
pub fn tap_queues(text: &str) -> Result<Vec<OwnedFd>, String> {
    Ok(text.list(&NET_KEYS)?.get("fd", descriptors)?.unwrap_or_default())
}

pub fn net(text: &str) -> Result<Network, String> {
    network(&text.list(&NET_KEYS)?, tap_queues(text)?)
}

/// Here the `queues` came with the options, in which a number would name one of our own descriptors.
pub fn net_with(options: &impl Options, queues: Vec<OwnedFd>) -> Result<Network, String> {
    let mut list = options.list(&NET_KEYS[..NET_KEYS.len() - 1])?;
    list.0.extend((!queues.is_empty()).then(|| ("fd".into(), String::new())));
    network(&list, queues)
}

fn network(list: &List, queues: Vec<OwnedFd>) -> Result<Network, String> {
    let mut network = match daemon(list, &["tap", "fd"])? {
        Some(socket) => Network::vhost_user(socket),
        None if queues.is_empty() => Network::tap(list.require("tap", parsed::<String>)?),
        None => Network::tap_queues(queues),
    };
    network = list.apply(network, "id", parsed::<String>, Network::id)?;
    network = list.apply(network, "mac", mac, Network::mac)?;
    network = list.apply(network, "mtu", parsed, Network::mtu)?;
    network = list.apply(network, "num_queues", pairs, Network::queue_pairs)?;
    network = list.apply(network, "vhost", switch, Network::vhost)?;
    network = list.apply(network, "offload_csum", switch, Network::checksum_offload)?;
    network = list.apply(network, "offload_tso", switch, Network::tcp_offload)?;
    list.apply(network, "offload_ufo", switch, Network::udp_offload)
}

fn descriptors(text: &str) -> Result<Vec<OwnedFd>, String> {
    let inherit = |number| ringlet_sys::inherited_fd(parsed(number)?).map_err(|it| it.to_string());
    text.trim_start_matches('[').trim_end_matches(']').split(',').map(inherit).collect()
}

fn mac(text: &str) -> Result<[u8; 6], String> {
    let byte = |part: &str| u8::from_str_radix(part, 16).ok().filter(|_| part.len() == 2);
    (text.split([':', '-']).map(byte).collect::<Option<Vec<_>>>())
        .and_then(|bytes| bytes.try_into().ok())
        .ok_or_else(|| format!("`{text}` is not an address like 02:00:00:12:34:ab"))
}

fn pairs(text: &str) -> Result<u16, String> {
    match parsed::<u16>(text)? {
        queues if queues % 2 == 0 => Ok(queues / 2),
        _ => Err("this counts receive and transmit queues, so it must be even".into()),
    }
}

pub fn vsock<O: Options + ?Sized>(options: &O) -> Result<Vsock, String> {
    let list = options.list(&["cid", "socket", "vhost", "vhost_user", "id"])?;
    let vhost = list.get("vhost", switch)?.unwrap_or_default();
    let vsock = match (list.get("vhost_user", switch)?, list.get("cid", parsed)?) {
        (Some(true), None) => Vsock::vhost_user(list.require("socket", parsed::<PathBuf>)?),
        (Some(true), Some(_)) => {
            return Err("a daemon chooses the CID itself; leave out `cid=`".into());
        }
        (_, cid) => {
            let vsock = cid.map(Vsock::new).or(vhost.then(Vsock::default));
            let vsock = vsock.ok_or("`cid=` is missing")?;
            list.apply(vsock, "socket", parsed::<PathBuf>, Vsock::socket)?
        }
    };
    list.apply(vsock.vhost(vhost), "id", parsed::<String>, Vsock::id)
}

pub fn passthrough<O: Options + ?Sized>(options: &O) -> Result<Passthrough, String> {
    let list = options.list(&["path", "id"])?;
    let device = Passthrough::new(list.require("path", parsed::<PathBuf>)?);
    list.apply(device, "id", parsed::<String>, Passthrough::id)
}

#[derive(Clone)]
pub struct Forward {
    add: fn(Vsock, u32, PathBuf) -> Vsock,
    port: u32,
    socket: PathBuf,
}

impl Forward {
    pub fn parse(text: &str) -> Result<Self, String> {
        let list = List::parse(text, &["to_guest", "to_host", "socket", "seqpacket"])?;
        let key = list.one_of(&["to_guest", "to_host"])?;
        let add: fn(_, _, _) -> _ = match (key, list.get("seqpacket", switch)?) {
            ("to_guest", Some(true)) => Vsock::forward_seqpacket_to_guest,
            ("to_guest", _) => Vsock::forward_to_guest,
            (_, None) => Vsock::forward_to_host,
            (_, Some(_)) => return Err("the guest chooses the type; leave out `seqpacket=`".into()),
        };
        Ok(Self { add, port: list.require(key, parsed)?, socket: list.require("socket", parsed)? })
    }

    pub fn add_to(self, vsock: Vsock) -> Vsock {
        (self.add)(vsock, self.port, self.socket)
    }
}
