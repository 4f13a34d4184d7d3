//! User-mode networking through `passt`, which turns the guest's frames into socket calls.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Shutdown, SocketAddrV4, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::thread::JoinHandle;
use std::time::Duration;

use command_fds::{CommandFdExt, FdMapping};
use ringlet_agent::protocol::{NETWORK_PORT_PATH, Prefix};
use ringlet_devices::net::{EgressFilter, MAX_USER_MTU};
use ringlet_sys::threads;

use crate::error::{Context, Error, Result};

pub const MAX_MTU: u16 = MAX_USER_MTU;
/// On the socket, each frame follows its length.
const PREFIX: usize = size_of::<u32>();

const GUEST: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 0);
const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
pub const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 3);
const START_TIMEOUT: Duration = Duration::from_secs(20);

pub const ADDRESS: Prefix = (IpAddr::V4(GUEST), NETMASK.to_bits().count_ones() as u8);
pub const DEFAULT_ROUTE: (Prefix, Option<IpAddr>) =
    ((IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0), Some(IpAddr::V4(GATEWAY)));

/// Drops frames for link-local addresses, apart from DNS queries to the host's name servers.
pub fn egress_filter() -> EgressFilter {
    let resolv_conf = fs::read("/etc/resolv.conf").unwrap_or_default();
    EgressFilter::for_host(&String::from_utf8_lossy(&resolv_conf))
}

/// On an emulated host, the virtio-serial port that leads to a passt on the real host.
pub fn emulator_port() -> Result<Option<OwnedFd>> {
    match File::options().read(true).write(true).open(NETWORK_PORT_PATH) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        port => Ok(Some(port.context("reach the network outside the emulated host")?.into())),
    }
}

/// The passt process, which ends when this is dropped or its socket closes.
pub struct Passt {
    child: Child,
    socket: UnixStream,
}

impl Passt {
    pub fn start(mac: [u8; 6], mtu: u16, published: &[(SocketAddrV4, u16)]) -> Result<Self> {
        let mut passt = Command::new("passt");
        passt.args(["--foreground", "--quiet", "--fd", "3", "--ipv4-only", "--no-map-gw"]);
        // With all of this given, passt copies nothing from the host, which needn't have a route.
        passt.args(["--interface", "lo", "--mac-addr", "02:00:0a:00:02:02"]);
        let addresses = [
            ("address", GUEST),
            ("netmask", NETMASK),
            ("gateway", GATEWAY),
            ("dns-forward", NAME_SERVER),
        ];
        passt.args(addresses.map(|(option, address)| format!("--{option}={address}")));
        passt.arg(format!("--mtu={mtu}"));
        for &(address, guest_port) in published {
            TcpListener::bind(address).map_err(|source| Error::Publish { address, source })?;
            passt.arg(format!("--tcp-ports={}/{}:{guest_port}", address.ip(), address.port()));
        }

        let (socket, theirs) = UnixStream::pair().context("connect to passt")?;
        let (mut log, log_writer) = io::pipe().context("connect to passt")?;
        // Nobody reads the log after the start, and a full pipe must not stall the network.
        rustix::io::ioctl_fionbio(&log_writer, true).context("connect to passt")?;
        // In a process group of its own, passt doesn't get the Ctrl-C that is meant for the command.
        passt.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log_writer).process_group(0);
        let mapping = FdMapping { parent_fd: theirs.into(), child_fd: 3 };
        let child = passt.fd_mappings(vec![mapping]).expect("there is one number").spawn();
        drop(passt);
        let child = child.map_err(|source| match source.kind() {
            io::ErrorKind::NotFound => Error::NoPasst,
            _ => Error::System { task: "start passt", source },
        })?;
        let passt = Self { child, socket };
        if let Err(error) = passt.wait_until_ready(mac) {
            drop(passt);
            let mut text = String::new();
            let _ = log.read_to_string(&mut text);
            let cause = text.trim().lines().last().map_or(error.to_string(), Into::into);
            return Err(io::Error::other(cause)).context("start passt");
        }
        Ok(passt)
    }

    /// Sends an ARP request and waits for the reply, since passt has no other sign of being ready.
    fn wait_until_ready(&self, mac: [u8; 6]) -> io::Result<()> {
        let arp_request = [8, 6, 0, 1, 8, 0, 6, 4, 0, 1];
        let guest = GUEST.octets();
        let gateway = GATEWAY.octets();
        let frame = [&[0xff; 6][..], &mac, &arp_request, &mac, &guest, &[0; 6], &gateway].concat();
        let mut socket = &self.socket;
        socket.write_all(&[&(frame.len() as u32).to_be_bytes()[..], &frame].concat())?;
        socket.set_read_timeout(Some(START_TIMEOUT))?;
        read_frame(socket, &mut Vec::new())?;
        socket.set_read_timeout(None)
    }

    pub fn socket(&self) -> io::Result<UnixStream> {
        self.socket.try_clone()
    }
}

impl Drop for Passt {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// Reads a frame, and keeps its length prefix.
fn read_frame(mut socket: &UnixStream, frame: &mut Vec<u8>) -> io::Result<()> {
    let mut prefix = [0; PREFIX];
    socket.read_exact(&mut prefix)?;
    let len = u16::try_from(u32::from_be_bytes(prefix)).map_err(io::Error::other)?;
    frame.resize(prefix.len() + usize::from(len), 0);
    frame[..prefix.len()].copy_from_slice(&prefix);
    socket.read_exact(&mut frame[prefix.len()..])
}

/// Carries whole frames between passt and an emulated host's serial port, which may split a
/// frame anywhere.
pub struct Relay {
    sockets: [UnixStream; 2],
    threads: Vec<JoinHandle<io::Result<()>>>,
}

impl Relay {
    /// Returns the emulator's end too.
    pub fn start(passt: &Passt) -> io::Result<(Self, UnixStream)> {
        Self::for_socket(passt.socket()?, egress_filter())
    }

    /// Any program on the emulated host can write to the port, so its frames are checked here too.
    fn for_socket(passt: UnixStream, filter: EgressFilter) -> io::Result<(Self, UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut relay = Self { sockets: [passt, ours], threads: Vec::new() };
        relay.sockets[0].set_nonblocking(false)?;
        for (from, to, filter) in [(0, 1, None), (1, 0, Some(filter))] {
            let from = relay.sockets[from].try_clone()?;
            let mut to = relay.sockets[to].try_clone()?;
            relay.threads.push(threads::spawn("ringlet-net", move || {
                let mut frame = Vec::new();
                loop {
                    read_frame(&from, &mut frame)?;
                    if filter.as_ref().is_none_or(|filter| filter.allows(&frame[PREFIX..])) {
                        to.write_all(&frame)?;
                    }
                }
            })?);
        }
        Ok((relay, theirs))
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        for socket in &self.sockets {
            let _ = socket.shutdown(Shutdown::Both);
        }
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_relay_drops_frames_for_link_local_addresses() {
        let (ours, stand_in_for_passt) = UnixStream::pair().unwrap();
        let (_relay, mut port) = Relay::for_socket(ours, EgressFilter::default()).unwrap();
        let [private, public] = [[169, 254, 169, 254], [192, 0, 2, 1]].map(|address| {
            [&34u32.to_be_bytes()[..], &[0; 12], &[8, 0], &[0; 16], &address].concat()
        });
        port.write_all(&[private, public.clone()].concat()).unwrap();
        let mut first = Vec::new();
        read_frame(&stand_in_for_passt, &mut first).unwrap();
        assert_eq!(first, public);
    }
}
