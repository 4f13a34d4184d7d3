//! Sockets whose traffic leads to the host.

use std::fs::{self, File, Permissions};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;
use std::{io, thread};

use ringlet_agent::protocol::{self, Endpoint};
use ringlet_agent::relay::sockets::{
    MAX_DATAGRAM, join_datagrams, join_streams, receive_datagram, send_datagram,
};
use rustix::net::sockopt::set_tcp_nodelay;
use rustix::net::{AddressFamily, SocketFlags, SocketType, accept_with, socket_with};

use crate::{network, sys};

const RETRY_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Clone, Copy)]
enum Target {
    Vsock(u32),
    Tcp(IpAddr, u16),
}

/// Listens at `path`, for any user, and connects each client to the host's vsock `port`.
pub fn forward_socket(path: &Path, port: u32) -> io::Result<()> {
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    serve(listener.into(), Target::Vsock(port))
}

/// Listens at a `port` of the loopback, and connects each client to the same port of `address`.
pub fn forward_port(port: u16, address: IpAddr) -> io::Result<()> {
    let target = Target::Tcp(address, port);
    // A kernel may have no IPv6.
    if let Ok(listener) = TcpListener::bind((Ipv6Addr::LOCALHOST, port)) {
        serve(listener.into(), target)?;
    }
    serve(TcpListener::bind((Ipv4Addr::LOCALHOST, port))?.into(), target)
}

fn serve(listener: OwnedFd, target: Target) -> io::Result<()> {
    let accept = move || {
        loop {
            let client = accept_with(&listener, SocketFlags::CLOEXEC).map_err(io::Error::from);
            let spawn = |client| thread::Builder::new().spawn(move || relay(client, target));
            // Either fails only when memory or file descriptors run out.
            if client.and_then(spawn).is_err() {
                thread::sleep(RETRY_INTERVAL);
            }
        }
    };
    thread::Builder::new().spawn(accept).map(drop)
}

fn relay(client: OwnedFd, target: Target) -> io::Result<()> {
    let host = match target {
        Target::Vsock(port) => sys::connect_to_host(port)?,
        Target::Tcp(address, port) => {
            let host = TcpStream::connect((address, port))?.into();
            // The two ends have made their own choice about small writes.
            set_tcp_nodelay(&host, true).and(set_tcp_nodelay(&client, true))?;
            host
        }
    };
    join_streams(&client.into(), &host.into())
}

/// Makes a socket that is bound or connected to the `endpoint`.
fn open(endpoint: Endpoint, is_server: bool) -> io::Result<OwnedFd> {
    let (address, kind) = match endpoint {
        Endpoint::Tcp(address) => (address, SocketType::STREAM),
        Endpoint::Udp(address) => (address, SocketType::DGRAM),
        _ => return network::open_netlink(),
    };
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
    if is_server {
        rustix::net::bind(&socket, &address)?;
    } else {
        rustix::net::connect(&socket, &address)?;
    }
    Ok(socket)
}

/// Serves [`Request::Connect`](ringlet_agent::protocol::Request::Connect).
pub fn connect(endpoint: Endpoint, host: File) -> io::Result<()> {
    let socket = open(endpoint, false);
    protocol::send(&host, &socket.as_ref().map(drop).map_err(io::Error::to_string))?;
    let [host, socket] = [host.into(), socket?].map(UnixStream::from);
    if let Endpoint::Tcp(_) = endpoint {
        set_tcp_nodelay(&socket, true)?;
        return join_streams(&host, &socket);
    }
    join_datagrams(&host, &socket)
}

/// Listens at the `endpoint`, and leads its clients to the host's vsock `port`.
pub fn forward(endpoint: Endpoint, port: u32) -> io::Result<()> {
    let socket = open(endpoint, true)?;
    if let Endpoint::Tcp(_) = endpoint {
        rustix::net::listen(&socket, libc::SOMAXCONN)?;
        return serve(socket, Target::Vsock(port));
    }
    let socket: &UdpSocket = Box::leak(Box::new(socket.into()));
    let receive = move || {
        let mut buffer = vec![0; MAX_DATAGRAM];
        while let Ok((len, client)) = socket.recv_from(&mut buffer) {
            let question = buffer[..len].to_vec();
            let ask = move || {
                let host = sys::connect_to_host(port)?.into();
                send_datagram(&host, &question)?;
                socket.send_to(&receive_datagram(&host)?, client)
            };
            // Without a thread the datagram is lost, as any may be.
            let _ = thread::Builder::new().spawn(ask);
        }
    };
    thread::Builder::new().spawn(receive).map(drop)
}
