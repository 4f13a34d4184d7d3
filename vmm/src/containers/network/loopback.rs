//! Leads connections that begin inside the namespace on the host to the guest.
//!
//! `kubectl port-forward` and rootless podman's `-p` enter the namespace, and connect to its loopback or to
//! its own address. Such packets pass through `lo`, where a transparent proxy takes them.

use std::io::{self, IoSliceMut};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::Result;
use nix::sys::socket::sockopt::{IpTransparent, Ipv4OrigDstAddr};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, SockaddrIn, recvmsg, setsockopt};
use ringlet_agent::relay::sockets::{MAX_DATAGRAM, join_datagrams, join_streams, send_datagram};
use rustix::net::sockopt::{set_socket_linger, set_socket_reuseaddr};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use super::{connect, nftables};
use crate::Endpoint;
use crate::containers::pod::Pod;
use crate::containers::threads;

/// A UDP flow ends after this long without a datagram.
const IDLE_TIMEOUT: Duration = Duration::from_secs(90);

/// The first datagram of a flow.
struct Datagram {
    client: SocketAddr,
    server: SocketAddr,
    bytes: Vec<u8>,
}

fn bind_transparent(kind: SocketType, address: SocketAddr) -> io::Result<OwnedFd> {
    let socket = socket_with(AddressFamily::INET, kind, SocketFlags::CLOEXEC, None)?;
    setsockopt(&socket, IpTransparent, &true)?;
    set_socket_reuseaddr(&socket, address.port() != 0)?;
    rustix::net::bind(&socket, &address)?;
    Ok(socket)
}

/// Lasts until the process exits.
pub fn lead_to_guest(pod: &Pod) -> Result<()> {
    let any_port = (Ipv4Addr::UNSPECIFIED, 0).into();
    let tcp = bind_transparent(SocketType::STREAM, any_port)?;
    rustix::net::listen(&tcp, libc::SOMAXCONN)?;
    let tcp = TcpListener::from(tcp);
    let udp = UdpSocket::from(bind_transparent(SocketType::DGRAM, any_port)?);
    setsockopt(&udp, Ipv4OrigDstAddr, &true)?;
    std::mem::forget(nftables::divert_loopback(
        tcp.local_addr()?.port(),
        udp.local_addr()?.port(),
    )?);

    let pod: &Pod = Box::leak(Box::new(pod.clone()));
    threads::serve("tcp", move || Ok(tcp.accept()?.0), |client| drop(relay_stream(pod, client)))?;
    threads::serve("udp", move || receive(&udp), |first| drop(relay_datagrams(pod, first)))
}

fn relay_stream(pod: &Pod, client: TcpStream) -> Result<()> {
    let server = client.local_addr()?;
    let mut guest = connect(pod, Endpoint::Tcp(server));
    // The client's connection has succeeded, so it won't try localhost's other address itself.
    if guest.is_err() && server.ip() == Ipv4Addr::LOCALHOST {
        guest = connect(pod, Endpoint::Tcp((Ipv6Addr::LOCALHOST, server.port()).into()));
    }
    // A reset is the nearest thing to a refusal.
    let guest = guest.inspect_err(|_| _ = set_socket_linger(&client, Some(Duration::ZERO)))?;
    client.set_nodelay(true)?;
    Ok(join_streams(&OwnedFd::from(client).into(), &guest)?)
}

fn receive(socket: &UdpSocket) -> io::Result<Datagram> {
    let mut bytes = vec![0; MAX_DATAGRAM];
    let mut control = nix::cmsg_space!(libc::sockaddr_in);
    let parts = &mut [IoSliceMut::new(&mut bytes)];
    let message =
        recvmsg::<SockaddrIn>(socket.as_raw_fd(), parts, Some(&mut control), MsgFlags::empty())?;
    let (Some(client), Some(ControlMessageOwned::Ipv4OrigDstAddr(server))) =
        (message.address, message.cmsgs()?.next())
    else {
        return Err(io::ErrorKind::InvalidData.into());
    };
    let len = message.bytes;
    bytes.truncate(len);
    Ok(Datagram { client: client.into(), server: SockaddrIn::from(server).into(), bytes })
}

fn relay_datagrams(pod: &Pod, first: Datagram) -> Result<()> {
    // Linux gives the flow's later datagrams to this socket.
    let flow = bind_transparent(SocketType::DGRAM, first.server)?;
    rustix::net::connect(&flow, &first.client)?;
    let flow = UnixStream::from(flow);
    flow.set_read_timeout(Some(IDLE_TIMEOUT))?;
    let guest = connect(pod, Endpoint::Udp(first.server))?;
    send_datagram(&guest, &first.bytes)?;
    Ok(join_datagrams(&guest, &flow)?)
}
