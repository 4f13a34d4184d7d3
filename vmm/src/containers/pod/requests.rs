//! What the runtime's other processes ask of a pod's process.

use serde::{Deserialize, Serialize};

use super::Demand;
use crate::containers::spec::Process;
use crate::{Container, Endpoint};

/// The vsock ports that carry the guest's DNS queries, each with its socket in the pod's directory.
pub const DNS_PORTS: [(u32, &str); 2] = [(52, "dns-tcp"), (53, "dns-udp")];

/// Each request has its own connection, and gets a reply. Most begin with the container's name in the pod.
#[derive(Deserialize, Serialize)]
pub enum Request {
    /// Adds a container with this ID, until it leaves or the connection closes.
    Join {
        name: String,
        id: String,
        #[serde(default)]
        demand: Demand,
    },
    /// Kills and removes a container. The reply is the ID of one that remains. If none does, the pod ends,
    /// and unless `is_forced` the guest first writes its data back.
    Leave {
        name: String,
        is_forced: bool,
    },
    /// Starts a process, with the fds of its standard streams and then those of its disks. The first reply
    /// is an optional [`CannotExecute`], and the second is the exit status. Between them the client may
    /// send `ProcessEvent`s.
    Launch(String, Box<Launch>),
    Signal {
        name: String,
        number: i32,
        to_group: bool,
    },
    Freeze(String, bool),
    Processes(String),
    ProcFiles(String),
    Stats(String),
    /// Writes to files of the container's cgroup in the guest.
    Update {
        name: String,
        limits: Vec<(String, String)>,
        #[serde(default)]
        demand: Demand,
    },
    /// After the reply, sends the number of OOM kills whenever it has grown, until the container ends.
    WatchOomKills(String),
    AddNic(Nic),
    /// Removes the NIC with this tap.
    RemoveNic(String),
    /// The reply has the fd of a stream that leads to the endpoint.
    Connect(Endpoint),
    /// Has the guest lead an endpoint to a vsock port.
    Forward(Endpoint, u32),
}

#[derive(Deserialize, Serialize)]
pub struct Launch {
    pub process: Process,
    /// `None` unless this is the init process.
    pub container: Option<Container>,
    pub disks: Vec<SharedDisk>,
}

/// The exit status and the message for a program that can't be executed.
pub type CannotExecute = (u8, String);

/// A block device of the host.
#[derive(Clone, Deserialize, Serialize)]
pub struct SharedDisk {
    pub serial: String,
    pub is_writable: bool,
}

/// The guest's end of a network interface.
#[derive(Clone, Deserialize, Serialize)]
pub struct Nic {
    pub tap: String,
    pub mac: [u8; 6],
    pub mtu: u16,
}
