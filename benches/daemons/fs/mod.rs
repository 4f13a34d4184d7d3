//! File system requests, on files in the host's caches.

mod jobs;
mod requests;

use ringlet_devices::fs::protocol::opcode::{READ, WRITE};
use ringlet_virtqueue::Layout;

use self::jobs::{Attributes, Creations, Listings, Lookups, Transfers};
use self::requests::{Job, Requests};
use crate::comparison::Comparison;
use crate::load::contenders;
use crate::server::{SOCKET, Server};

pub type SmallReads = Requests<Transfers<READ, 1>>;

/// All servers use their default cache mode. virtiofsd keeps a file descriptor for each file, which
/// is its fastest setting.
pub fn servers() -> Vec<Server> {
    let arguments = "--shared-dir ../files";
    let mut servers = Server::ours(env!("CARGO_BIN_EXE_ringlet-vhost-fs"), arguments);
    for (name, threads) in [("virtiofsd", 0), ("virtiofsd (4 threads)", 4)] {
        let arguments = format!(
            "--socket-path {SOCKET} --shared-dir ../files --sandbox none --seccomp none \
             --inode-file-handles=never --no-announce-submounts --log-level error \
             --thread-pool-size {threads}"
        );
        servers.push(Server::peer(name, Layout::Split, "virtiofsd", &arguments));
    }
    servers
}

fn at_each_depth<J: Job + 'static>(title: &str, target: f64) -> [Comparison; 2] {
    [1, 32].map(|depth| Comparison {
        title: format!("File system: {title}, depth {depth}"),
        contenders: contenders::<Requests<J>>(servers(), depth),
        target: Some(target),
    })
}

pub fn comparisons() -> impl Iterator<Item = Comparison> {
    let all = [
        at_each_depth::<Lookups>("lookup", 1.5),
        at_each_depth::<Attributes>("getattr", 1.5),
        at_each_depth::<Creations>("create, release, unlink and forget", 1.5),
        at_each_depth::<Listings>("readdirplus", 1.5),
        at_each_depth::<Transfers<READ, 1>>("4 KiB random reads", 1.5),
        at_each_depth::<Transfers<WRITE, 1>>("4 KiB random writes", 1.5),
        at_each_depth::<Transfers<READ, 256>>("1 MiB random reads", 1.0),
        at_each_depth::<Transfers<WRITE, 256>>("1 MiB random writes", 1.0),
    ];
    all.into_iter().flatten()
}
