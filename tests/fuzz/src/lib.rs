//! Feeds any bytes to each of Ringlet's parsers. A panic on any thread, or a hang, is a fault.
#![allow(missing_docs)]

mod agent;
mod bus;
mod config;
mod copies;
mod firewall;
mod fuse;
mod images;
mod kernel;
mod layers;
mod migration;
mod modules;
mod oci;
mod requests;
mod rings;
mod snapshot;
mod vhost_user;

use arbitrary::{Result, Unstructured};
use ringlet_virtqueue::{PackedRing, SplitRing};

type Target = fn(&mut Unstructured) -> Result<()>;

pub const TARGETS: &[(&str, Target)] = &[
    ("agent", agent::messages),
    ("balloon", requests::balloon),
    ("block", requests::block),
    ("console", requests::console),
    ("copy", copies::archive),
    ("egress", requests::egress),
    ("firewall", firewall::frames),
    ("fuse", fuse::requests),
    ("fuse_stream", fuse::stream),
    ("image_format", images::format),
    ("image_archive", layers::archive),
    ("image_layers", layers::layers),
    ("image_reference", layers::reference),
    ("json", config::json),
    ("kernel", kernel::headers),
    ("mem", requests::mem),
    ("migration", migration::stream),
    ("mmio", bus::mmio_accesses),
    ("module_index", modules::index),
    ("net", requests::net),
    ("oci", oci::configuration),
    ("oci_netlink", oci::netlink_replies),
    ("oci_stats", oci::stats),
    ("options", config::options),
    ("packed_ring", rings::memory::<PackedRing>),
    ("pci", bus::accesses),
    ("pmem", requests::pmem),
    ("qcow2", requests::qcow2),
    ("rng", requests::rng),
    ("snapshot", snapshot::state),
    ("split_ring", rings::memory::<SplitRing>),
    ("vhost_user_backend", vhost_user::requests),
    ("vhost_user_frontend", vhost_user::replies),
    ("vsock", requests::vsock),
];

pub fn run(target: &str, bytes: &[u8]) {
    let (_, target) =
        TARGETS.iter().find(|(name, _)| *name == target).expect("there is no such target");
    // An error only means that the bytes have run out.
    let _ = target(&mut Unstructured::new(bytes));
}

fn rest<'a>(input: &mut Unstructured<'a>) -> Result<&'a [u8]> {
    input.bytes(input.len())
}

/// In memory, since there is one for each input.
fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").unwrap()
}
