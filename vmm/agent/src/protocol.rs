//! Messages between the host and the agent, each a 32-bit length and a postcard encoding.
//!
//! The agent reads its [`Setup`] from the initramfs and reports on a control connection. Each
//! command has a connection of its own, which carries [`Message`]s.
//!
//! A snapshot has its agent in it, so the host may talk to the agent of any earlier release. What
//! is sent after the boot may therefore only gain variants, at the end, with a new [`VERSION`].

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::confinement::{Additions, Confinement, Membership};

/// The version of this protocol. A snapshot records the version of its agent.
pub const VERSION: u32 = 6;

/// Where the initramfs has the [`Setup`].
pub const SETUP_PATH: &str = "/setup";
/// Where the initramfs has modules, to be loaded in the order of their names.
pub const MODULES_PATH: &str = "/modules";
/// The host's vsock port for the control connection and then for [`ModuleRequest`]s, and the guest's
/// for commands. Only root can bind a port this low.
pub const PORT: u32 = 1023;
/// The names of the virtio-serial ports for the control connection and for a command.
pub const SERIAL_PORTS: [&str; 2] = ["ringlet.control", "ringlet.command"];
/// The name of the virtio-serial port that leads out of an emulated host, to a user network.
pub const NETWORK_PORT: &str = "ringlet.network";
/// The name of the virtio-serial port on which an emulated host gets files, through FUSE.
pub const FILES_PORT: &str = "ringlet.files";
/// The name of the virtio-serial port on which a machine on an emulated host gets its clients.
pub const MACHINE_PORT: &str = "ringlet.machine";
/// The upper layer of the root's overlay, in the root directory of the scratch disk.
pub const UPPER_DIRECTORY: &str = "files";
/// The work directory of that overlay.
pub const WORK_DIRECTORY: &str = "work";
/// The longest message. It holds more arguments than Linux lets a program have.
pub const MAX_MESSAGE: usize = 8 << 20;

/// Where the agent puts a link to one of the [`Setup::linked_ports`].
pub fn port_path(name: &str) -> PathBuf {
    Path::new("/dev").join(name)
}

/// What the agent does before it takes commands.
#[derive(Debug, Serialize, Deserialize)]
pub struct Setup {
    /// How the agent reaches the host.
    pub transport: Transport,
    /// The root file system. If it is read-only, it gets an overlay.
    pub root: Mount,
    /// The file system for that overlay's upper layer, if that is not to be a tmpfs.
    pub scratch: Option<Mount>,
    /// Whether later boots may have the same scratch disk.
    pub is_scratch_kept: bool,
    /// Paths and contents of files to put in the overlay at the first boot.
    pub files: Vec<(String, String)>,
    /// More lines for `/etc/hosts`.
    pub hosts: String,
    /// The text of `/etc/resolv.conf`, which each boot writes anew.
    pub resolv_conf: Option<String>,
    /// Each TCP port of the guest's loopback, with the address to which its connections go.
    pub forwarded_ports: Vec<(u16, IpAddr)>,
    /// The virtio-serial ports that get a link at their [`port_path`].
    pub linked_ports: Vec<String>,
    /// What else to mount, and where.
    pub mounts: Vec<(MountSource, OsString)>,
    /// The guest's host name.
    pub hostname: String,
    /// The directories that the server at the [`FILES_PORT`] covers, if there is one.
    pub served: Vec<OsString>,
    /// Network interfaces to set up.
    pub interfaces: Vec<Interface>,
    /// If the host answers [`ModuleRequest`]s, the device nodes whose use loads a module.
    pub modules_on_demand: Option<Vec<DeviceNode>>,
}

impl Setup {
    /// A setup with nothing but a root.
    pub fn new(transport: Transport, root: Mount) -> Self {
        Self {
            transport,
            root,
            scratch: None,
            is_scratch_kept: false,
            files: Vec::new(),
            hosts: String::new(),
            resolv_conf: None,
            forwarded_ports: Vec::new(),
            linked_ports: Vec::new(),
            mounts: Vec::new(),
            hostname: "ringlet".into(),
            served: Vec::new(),
            interfaces: Vec::new(),
            modules_on_demand: None,
        }
    }
}

/// A file in `/dev`.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct DeviceNode {
    /// Relative to `/dev`.
    pub path: String,
    pub is_block: bool,
    pub major: u32,
    pub minor: u32,
}

/// Asks the host for a kernel module, on a connection of its own. The host answers with
/// [`ModuleReply`]s, or hangs up if it has no such module.
#[derive(Debug, Serialize, Deserialize)]
pub struct ModuleRequest {
    /// The module's name or alias.
    pub name: String,
    /// The modules that the guest has already.
    pub loaded: Vec<String>,
}

/// A part of the answer to a [`ModuleRequest`].
#[derive(Debug, Serialize, Deserialize)]
pub enum ModuleReply {
    /// The next module to load, uncompressed.
    Module(#[serde(with = "serde_bytes")] Vec<u8>),
    /// There are no more.
    End,
}

/// The settings of a network interface.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Interface {
    pub name: String,
    pub addresses: Vec<Prefix>,
    /// Each network, with its gateway if it has one.
    pub routes: Vec<(Prefix, Option<IpAddr>)>,
}

/// An IP address and a prefix length.
pub type Prefix = (IpAddr, u8);

/// How the agent reaches the host.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Transport {
    /// Any number of commands, over vsock.
    Vsock,
    /// One command, over [`SERIAL_PORTS`].
    SerialPorts,
}

/// What the agent mounts in the root.
#[derive(Debug, Serialize, Deserialize)]
pub enum MountSource {
    /// A whole file system.
    FileSystem(Mount),
    /// The file with this name, in the root of a file system.
    File(Mount, OsString),
    /// An overlay on the share with this id.
    Overlay(Mount, String),
    /// A Unix socket whose connections go to this vsock port of the host.
    Socket(u32),
}

/// The arguments of `mount(8)`.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Mount {
    pub source: String,
    pub fs_type: String,
    pub options: String,
    pub read_only: bool,
}

/// The agent's first message on the control connection: that it is ready, or why not.
pub type Greeting = Result<(), String>;

/// What the host may ask on any connection.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Makes the connection a command's. The reply is [`Spawned`].
    Exec(Exec),
    /// Kill all processes, write out their data, and reply [`Done`].
    Quiesce,
    /// Set the wall clock to this long after 1970, and reply [`Done`].
    SetTime(Duration),
    /// Reseed the kernel's RNG with these bytes. There is no reply.
    Reseed([u8; 32]),
    /// Like [`Exec`](Self::Exec), for a command that is confined.
    Launch(Exec, Box<Confinement>),
    /// Reply with a list of every [`Process`].
    ListProcesses,
    /// Have the kernel drop the dentries and inodes that no process uses, and reply [`Done`].
    DropCaches,
    /// Reply whether this thread has a signal pending that it doesn't block.
    HasSignal(u32),
    /// Have the kernel fetch the attributes of the open or mapped files with these inode numbers,
    /// and reply [`Done`].
    RefreshInodes(Vec<u64>),
    /// Reply whether this thread is in one of the `rename` system calls.
    IsRenaming(u32),
    /// Reply with the [`Account`] of `USER[:GROUP]`, or with the reason why there is none.
    LookUpUser(String),
    /// Try to make this directory and its parents. There is no reply.
    MakeDirectory(OsString),
    /// Write out all data, and reply [`Done`].
    Sync,
    /// Reply whether the root has run out of room.
    IsRootFull,
    /// Keep the streams of this connection's command open if the connection breaks, as it does at a
    /// restore. There is no reply.
    KeepCommand,
    /// Makes the connection that of the kept command. The reply is [`Attached`].
    Attach,
    /// Reply with an [archive](crate::archive) of this path.
    Pack(OsString),
    /// Reply with an archive of the changes in the overlay on the share with this id.
    PackChanges(String),
    /// An archive of the host's first path follows, to be put at the second. The reply is [`Unpacked`].
    Unpack(OsString, OsString),
    /// More settings for this connection's [`Launch`](Self::Launch). There is no reply.
    Amend(Additions),
    /// Reply with an [`Answer`] that lists each [`Process`] of this container.
    ListProcessesOf(String),
    /// Reply with an [`Answer`] that has the text of these files of a container's cgroup.
    ReadCgroup(String, Vec<String>),
    /// Write a text to a file of a container's cgroup, and reply with an [`Answer`].
    WriteCgroup(String, String, String),
    /// Send an [`Answer`] with the text of a file of a container's cgroup, and another after each change,
    /// until the container has no process.
    WatchCgroup(String, String),
    /// Reply with an [`Answer`], and then relay between this connection and the endpoint.
    Connect(Endpoint),
    /// Listen at the endpoint, relay each client to this vsock port, and reply with an [`Answer`].
    Forward(Endpoint, u32),
    /// Give the parameter `MODULE.NAME` or `sysctl.NAME` this value, and reply with an [`Answer`].
    SetKernelParameter(String, String),
    /// Reply with an [`Answer`] that has the [`ProcFiles`] of this container's PID namespace.
    ReadProc(String),
    /// Put every present CPU online, and reply with an [`Answer`] that has how many are.
    OnlineCpus,
}

/// A reply, or what has gone wrong.
pub type Answer<T = ()> = Result<T, String>;

/// A socket in the guest. On a stream, each datagram follows its length, a big-endian 16-bit number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Endpoint {
    /// A TCP socket with this address.
    Tcp(SocketAddr),
    /// A UDP socket with this address.
    Udp(SocketAddr),
    /// The kernel's rtnetlink, through which interfaces, addresses and routes are set.
    RouteNetlink,
}

/// The streams that the kept command still has.
pub type Attached = Vec<Stream>;

/// How many special files were left out, or what has gone wrong.
pub type Unpacked = Result<u64, String>;

impl Request {
    /// The first [`VERSION`] that has this request. An older agent hangs up on it.
    pub fn since_version(&self) -> u32 {
        match self {
            Self::Launch(_, confinement) => match confinement.container {
                Some(Membership::FirstRestricted(..)) => 2,
                _ => 1,
            },
            Self::Exec(_)
            | Self::Quiesce
            | Self::SetTime(_)
            | Self::Reseed(_)
            | Self::ListProcesses => 1,
            Self::LookUpUser(_) | Self::MakeDirectory(_) => 3,
            Self::DropCaches
            | Self::HasSignal(_)
            | Self::RefreshInodes(_)
            | Self::IsRenaming(_) => 2,
            Self::Sync
            | Self::IsRootFull
            | Self::KeepCommand
            | Self::Attach
            | Self::Pack(_)
            | Self::PackChanges(_)
            | Self::Unpack(..) => 4,
            Self::SetKernelParameter(..) | Self::ReadProc(_) | Self::OnlineCpus => 6,
            _ => 5,
        }
    }
}

/// A user of the guest.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
}

/// A guest process, other than the agent.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Process {
    pub id: u32,
    pub user: u32,
    /// Each argument ends in a NUL.
    pub command: Vec<u8>,
}

/// What `ps` reads in a container's `/proc`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcFiles {
    /// When the guest booted, in seconds since 1970.
    pub boot_time: u64,
    /// The texts of each process's [`NAMES`](Self::NAMES), by its PID in the container.
    pub processes: BTreeMap<u32, [String; 3]>,
}

impl ProcFiles {
    /// The files of each process.
    pub const NAMES: [&str; 3] = ["stat", "status", "cmdline"];
}

/// An acknowledgement.
#[derive(Debug, Serialize, Deserialize)]
pub struct Done;

/// A command's standard stream.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Stream {
    Stdin,
    Stdout,
    Stderr,
}

/// What a standard stream is connected to in the guest.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Wiring {
    /// `/dev/null`.
    Null,
    /// A pipe to or from the host.
    Pipe,
    /// The pseudo-terminal, whose output travels as stdout.
    Terminal,
    /// Wherever stdout goes, so that the two keep their order.
    Stdout,
}

/// A command.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Exec {
    pub program: OsString,
    pub arguments: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    pub directory: OsString,
    /// Indexed by [`Stream`].
    pub wiring: [Wiring; 3],
    /// The rows and columns of the pseudo-terminal, if there is to be one.
    pub terminal: Option<(u16, u16)>,
}

/// The reply to [`Exec`].
pub type Spawned = Result<(), SpawnError>;

/// What kept a command from starting, with the errno.
#[derive(Debug, Serialize, Deserialize)]
pub enum SpawnError {
    /// The working directory can't be entered.
    Directory(i32),
    /// The program can't be executed.
    Program(i32),
    /// The guest is out of pipes, terminals or the like.
    Resources(i32),
    /// The command can't be confined as asked, for this reason.
    Confinement(String),
}

/// Everything after [`Spawned`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// Bytes of a stream.
    Data(Stream, #[serde(with = "serde_bytes")] Vec<u8>),
    /// The stream has no more bytes.
    End(Stream),
    /// The receiver has passed on this many bytes, and has room for as many more.
    Delivered(Stream, u32),
    /// Nobody reads the stream any more.
    Abandoned(Stream),
    /// Send a signal to the command, or to its whole process group.
    Signal {
        /// The signal's number.
        signal: i32,
        /// Whether the group gets it.
        group: bool,
    },
    /// The terminal now has these rows and columns.
    Resize(u16, u16),
    /// The command ended with this wait status. Its last output may follow.
    Exited(i32),
}

/// Writes one message.
pub fn send(mut writer: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
    let len = frame.len() - 4;
    if len > MAX_MESSAGE {
        return Err(io::ErrorKind::ArgumentListTooLong.into());
    }
    frame[..4].copy_from_slice(&(len as u32).to_le_bytes());
    writer.write_all(&frame)
}

/// Reads one message, and nothing after it.
pub fn receive<T: DeserializeOwned>(mut reader: impl Read) -> io::Result<T> {
    let mut len = [0; 4];
    reader.read_exact(&mut len)?;
    let len = u32::from_le_bytes(len) as usize;
    if len > MAX_MESSAGE {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut frame = vec![0; len];
    reader.read_exact(&mut frame)?;
    postcard::from_bytes(&frame).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}
