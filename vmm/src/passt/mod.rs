//! User-mode networking through `passt`, which turns the guest's frames into socket calls.

mod host;
mod relay;

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV4, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use command_fds::{CommandFdExt, FdMapping};
pub use host::{OUTER_IPV6_VARIABLE, egress_filter, guest_resolv_conf, has_ipv6};
pub use relay::Relay;
use ringlet_agent::protocol::{Interface, NETWORK_PORT, port_path};
use ringlet_devices::net::MAX_USER_MTU;
use ringlet_devices::net::firewall::{Firewall, GATEWAY, GUEST, NAME_SERVER, Policy};

use crate::error::{Context, Error, Result};

pub const MAX_MTU: u16 = MAX_USER_MTU;
/// The name under which a guest finds the host's ports that are open to it.
pub const HOST_NAME: &str = "host.ringlet.internal";
const PREFIX_LEN_V4: u8 = 24;
const PREFIX_LEN_V6: u8 = 64;
/// Linux turns IPv6 off on an interface with a smaller MTU.
const MIN_IPV6_MTU: u16 = 1280;
const START_TIMEOUT: Duration = Duration::from_secs(20);

/// Gives a guest's `interface` its addresses and default routes.
pub fn configure(interface: &mut Interface, mtu: Option<u16>) {
    let mut add = |address: IpAddr, prefix_len, any: IpAddr, gateway: IpAddr| {
        interface.addresses.push((address, prefix_len));
        interface.routes.push(((any, 0), Some(gateway)));
    };
    add(GUEST.v4.into(), PREFIX_LEN_V4, Ipv4Addr::UNSPECIFIED.into(), GATEWAY.v4.into());
    if has_ipv6() && mtu.is_none_or(|mtu| mtu >= MIN_IPV6_MTU) {
        add(GUEST.v6.into(), PREFIX_LEN_V6, Ipv6Addr::UNSPECIFIED.into(), GATEWAY.v6.into());
    }
}

/// How to start passt.
pub struct Options<'a> {
    pub mac: [u8; 6],
    pub mtu: u16,
    /// Each address of the host to listen on, with the guest's port.
    pub tcp_ports: &'a [(SocketAddrV4, u16)],
    pub udp_ports: &'a [(SocketAddrV4, u16)],
    pub policy: Policy,
}

fn command(options: &Options) -> Result<Command> {
    let mut passt = Command::new("passt");
    passt.args(["--foreground", "--quiet", "--fd", "3", "--mac-addr", "02:00:0a:00:02:02"]);
    passt.arg(format!("--mtu={}", options.mtu)).arg(format!("--netmask={PREFIX_LEN_V4}"));
    // Otherwise the gateway's address leads to the host's loopback.
    if !options.policy.needs_firewall() {
        passt.arg("--no-map-gw");
    }
    // With all of this given, passt copies nothing from the interface, which needn't have a route.
    let interface = host::ipv6_interface();
    for (option, addresses) in
        [("address", GUEST), ("gateway", GATEWAY), ("dns-forward", NAME_SERVER)]
    {
        passt.arg(format!("--{option}={}", addresses.v4));
        passt.args(interface.as_ref().map(|_| format!("--{option}={}", addresses.v6)));
    }
    match interface {
        Some(name) => passt.args(["--no-ra", "--no-dhcpv6"]).arg(format!("--interface={name}")),
        None => passt.args(["--ipv4-only", "--interface=lo"]),
    };
    for &(address, guest_port) in options.tcp_ports {
        TcpListener::bind(address).map_err(|source| Error::Publish { address, source })?;
        passt.arg(format!("--tcp-ports={}/{}:{guest_port}", address.ip(), address.port()));
    }
    for &(address, guest_port) in options.udp_ports {
        UdpSocket::bind(address).map_err(|source| Error::Publish { address, source })?;
        passt.arg(format!("--udp-ports={}/{}:{guest_port}", address.ip(), address.port()));
    }
    Ok(passt)
}

/// On an emulated host, the virtio-serial port that leads to a passt on the real host.
pub fn emulator_port() -> Result<Option<OwnedFd>> {
    match File::options().read(true).write(true).open(port_path(NETWORK_PORT)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        port => Ok(Some(port.context("reach the network outside the emulated host")?.into())),
    }
}

/// The passt process, which ends when this is dropped or its socket closes.
pub struct Passt {
    child: Child,
    /// Leads to passt, through the firewall if there is one.
    socket: UnixStream,
    firewall: Option<Relay>,
}

impl Passt {
    pub fn start(options: Options) -> Result<Self> {
        let mut passt = command(&options)?;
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
        let mut passt = Self { child, socket, firewall: None };
        if let Err(error) = passt.wait_until_ready(options.mac) {
            drop(passt);
            let mut text = String::new();
            let _ = log.read_to_string(&mut text);
            let cause = text.trim().lines().last().map_or(error.to_string(), Into::into);
            return Err(io::Error::other(cause)).context("start passt");
        }
        if options.policy.needs_firewall() {
            let firewall = Some(Firewall::new(options.policy));
            let started =
                passt.socket().and_then(|own| Relay::start(own, egress_filter(), firewall));
            let (relay, socket) = started.context("start the firewall")?;
            passt.firewall = Some(relay);
            passt.socket = socket;
        }
        Ok(passt)
    }

    /// Sends an ARP request and waits for the reply, since passt has no other sign of being ready.
    fn wait_until_ready(&self, mac: [u8; 6]) -> io::Result<()> {
        let arp_request = [8, 6, 0, 1, 8, 0, 6, 4, 0, 1];
        let guest = GUEST.v4.octets();
        let gateway = GATEWAY.v4.octets();
        let frame = [&[0xff; 6][..], &mac, &arp_request, &mac, &guest, &[0; 6], &gateway].concat();
        let mut socket = &self.socket;
        socket.write_all(&relay::with_prefix(&frame))?;
        socket.set_read_timeout(Some(START_TIMEOUT))?;
        relay::read_frame(socket, &mut Vec::new())?;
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
