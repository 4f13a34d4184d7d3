//! Unix sockets that lead to a socket of the host, through vsock.

use std::fs::{self, Permissions};
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;
use std::{io, thread};

use crate::sys;

const RETRY_INTERVAL: Duration = Duration::from_millis(5);

/// Listens at `path`, for any user, and connects each client to the host's `port`.
pub fn forward(path: &Path, port: u32) -> io::Result<()> {
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    let accept = move || {
        for client in listener.incoming() {
            let spawn = |client| thread::Builder::new().spawn(move || relay(&client, port));
            // Either fails only when memory or file descriptors run out.
            if client.and_then(spawn).is_err() {
                thread::sleep(RETRY_INTERVAL);
            }
        }
    };
    thread::Builder::new().spawn(accept).map(drop)
}

fn relay(client: &UnixStream, port: u32) -> io::Result<()> {
    // The methods in use work on any stream socket.
    let host = UnixStream::from(sys::connect_to_host(port)?);
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || copy(client, &host))?;
        copy(&host, client);
        Ok(())
    })
}

/// Ends only this direction, since a client may close its side and then wait for the reply.
fn copy(mut from: &UnixStream, mut to: &UnixStream) {
    let _ = io::copy(&mut from, &mut to);
    let _ = to.shutdown(Shutdown::Write);
    let _ = from.shutdown(Shutdown::Read);
}
