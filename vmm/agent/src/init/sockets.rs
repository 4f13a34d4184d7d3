//! Listening sockets whose connections lead to the host.

use std::fs::{self, Permissions};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;
use std::{io, thread};

use rustix::net::sockopt::set_tcp_nodelay;
use rustix::net::{SocketFlags, accept_with};

use crate::sys;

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
    // The methods in use work on any stream socket.
    let [client, host] = [client, host].map(UnixStream::from);
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || copy(&client, &host))?;
        copy(&host, &client);
        Ok(())
    })
}

/// Ends only this direction, since a client may close its side and then wait for the reply.
fn copy(mut from: &UnixStream, mut to: &UnixStream) {
    let _ = io::copy(&mut from, &mut to);
    let _ = to.shutdown(Shutdown::Write);
    let _ = from.shutdown(Shutdown::Read);
}
