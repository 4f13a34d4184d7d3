//! Leads the guest to Docker's DNS server, which listens on the loopback of the namespace on the host.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpStream, UdpSocket};
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use anyhow::Result;
use ringlet_agent::relay::sockets::{join_datagrams, join_streams};

use crate::Endpoint;
use crate::containers::pod::{DNS_PORTS, Pod, Request};
use crate::containers::threads;

pub const SERVER_IP: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 11);
const SERVER: SocketAddr = SocketAddr::V4(SocketAddrV4::new(SERVER_IP, 53));
/// The server asks other servers from within the namespace. It gets ports that Linux in the guest doesn't
/// choose by default, so that a filter can tell its replies from the guest's.
pub const HOST_PORTS: RangeInclusive<u16> = 0xf000..=0xffff;
/// Longer than the server waits for all of its own servers.
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

pub fn is_served() -> bool {
    let local_address = format!(": {:08X}:", u32::from_ne_bytes(SERVER_IP.octets()));
    fs::read_to_string("/proc/self/net/udp").is_ok_and(|sockets| sockets.contains(&local_address))
}

fn relay(guest: &UnixStream, endpoint: Endpoint) -> std::io::Result<()> {
    if let Endpoint::Tcp(_) = endpoint {
        return join_streams(guest, &OwnedFd::from(TcpStream::connect(SERVER)?).into());
    }
    let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
    socket.connect(SERVER)?;
    socket.set_read_timeout(Some(REPLY_TIMEOUT))?;
    join_datagrams(guest, &OwnedFd::from(socket).into())
}

pub fn lead_to_host(pod: &Pod) -> Result<()> {
    let range = format!("{} {}", HOST_PORTS.start(), HOST_PORTS.end());
    fs::write("/proc/sys/net/ipv4/ip_local_port_range", range)?;
    let endpoints = [Endpoint::Tcp(SERVER), Endpoint::Udp(SERVER)];
    for (endpoint, (port, name)) in endpoints.into_iter().zip(DNS_PORTS) {
        let listener = UnixListener::bind(Pod::short_path(&pod.open()?, name))?;
        threads::serve(
            "dns",
            move || Ok(listener.accept()?.0),
            move |guest| drop(relay(&guest, endpoint)),
        )?;
        pod.request::<()>(&Request::Forward(endpoint, port))?;
    }
    Ok(())
}
