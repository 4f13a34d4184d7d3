//! The agent's connections with the host.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, iter, thread};

use ringlet_agent::protocol::{PORT, SERIAL_PORTS, Transport};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{SocketFlags, accept_with};

use crate::sys;

const RETRY_INTERVAL: Duration = Duration::from_millis(5);
const PORT_ATTEMPTS: u32 = 4000;

/// The connections that the host opens, one for each command.
pub type Connections = Box<dyn Iterator<Item = File> + Send>;

/// Returns the control connection, and the later connections.
pub fn open(transport: Transport) -> io::Result<(File, Connections)> {
    match transport {
        Transport::Vsock => {
            let listener = sys::listen_for_host(PORT)?;
            // accept fails only when memory or file descriptors run out, so wait and try again.
            let accept = move || accept_with(&listener, SocketFlags::CLOEXEC);
            let commands = iter::repeat_with(accept).filter_map(|accepted| {
                accepted.inspect_err(|_| thread::sleep(RETRY_INTERVAL)).ok()
            });
            Ok((sys::connect_to_host(PORT)?.into(), Box::new(commands.map(File::from))))
        }
        Transport::SerialPorts => {
            let [control, command] = SERIAL_PORTS.map(serial_port);
            Ok((control?, Box::new(iter::once(command?))))
        }
    }
}

pub fn serial_port(name: &str) -> io::Result<File> {
    let port = File::options().read(true).write(true).open(find_serial_port(name)?)?;
    // Until the driver learns that the host has connected, reads return end of file. The port becomes
    // writable at that point.
    while !is_writable(&port)? {
        thread::sleep(RETRY_INTERVAL);
    }
    Ok(port)
}

/// Retries, since virtio-console learns of its ports and their names some time after it has probed.
pub fn find_serial_port(name: &str) -> io::Result<PathBuf> {
    for _ in 0..PORT_ATTEMPTS {
        for port in fs::read_dir("/sys/class/virtio-ports")?.flatten() {
            if fs::read_to_string(port.path().join("name")).is_ok_and(|found| found.trim() == name)
            {
                return Ok(Path::new("/dev").join(port.file_name()));
            }
        }
        thread::sleep(RETRY_INTERVAL);
    }
    Err(io::Error::other(format!("there is no port named {name}")))
}

fn is_writable(port: &File) -> io::Result<bool> {
    let mut fds = [PollFd::new(port, PollFlags::OUT)];
    poll(&mut fds, None)?;
    Ok(fds[0].revents() == PollFlags::OUT)
}
