//! A vhost-user daemon in a comparison: Ringlet's or a peer.

use std::env;
use std::path::Path;
use std::process::{Command, Stdio};

use ringlet_devices::GuestDevice;
use ringlet_test_driver::daemon::Daemon;
use ringlet_test_driver::{Driver, cpus};
use ringlet_vhost_user::frontend::{Kind, Remote};
use ringlet_virtqueue::Layout;
use tempfile::TempDir;

use crate::host::Host;

/// Where each server listens, in its own directory.
pub const SOCKET: &str = "socket";

#[derive(Clone)]
pub struct Server {
    pub name: String,
    pub layout: Layout,
    pub is_ours: bool,
    pub program: &'static str,
    arguments: String,
}

/// A started [`Server`], which is killed on drop.
pub struct Running {
    pub daemon: Daemon,
    pub directory: TempDir,
    pub layout: Layout,
}

impl Server {
    /// One of Ringlet's daemons, on both layouts.
    pub fn ours(program: &'static str, arguments: &str) -> Vec<Self> {
        // Ask for polling, because it isn't the default for a daemon that has a single CPU.
        let arguments = format!("--socket-path {SOCKET} --poll-us 50 {arguments}");
        let name = Path::new(program).file_name().unwrap().to_str().unwrap();
        let on = |layout| Self { is_ours: true, ..Self::peer(name, layout, program, &arguments) };
        vec![on(Layout::Packed), on(Layout::Split)]
    }

    /// Another daemon, which is looked for on `PATH`.
    pub fn peer(name: &str, layout: Layout, program: &'static str, arguments: &str) -> Self {
        Self { name: name.into(), layout, is_ours: false, program, arguments: arguments.into() }
    }

    pub fn start(&self, host: &Host) -> Running {
        let directory = TempDir::new_in(&host.directory).unwrap();
        let mut command = Command::new(self.program);
        command.args(self.arguments.split_whitespace()).current_dir(&directory);
        command.env("RUNTIME_DIRECTORY", directory.path());
        command.stdin(Stdio::piped()).stdout(Stdio::null());
        command.stderr(if self.is_ours { Stdio::inherit() } else { Stdio::null() });
        cpus::pin(&host.server_cpus);
        let daemon = Daemon::start(command, directory.path().join(SOCKET));
        cpus::pin(&[host.load_cpu]);
        Running { daemon, directory, layout: self.layout }
    }
}

pub fn is_installed(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .any(|directory| directory.join(program).is_file())
}

impl Running {
    /// Connects, and activates the device with the ring features that Linux would negotiate.
    pub fn attach(&self, kind: Kind) -> (Driver, Remote) {
        let on_loss = |error| panic!("lost the server: {error}");
        let remote = Remote::connect(&self.directory.path().join(SOCKET), kind, on_loss).unwrap();
        let features = remote.describe(self.layout).features & self.layout.offered_features();
        assert_eq!(Layout::negotiated(features), self.layout);
        (Driver::with_features(&remote, features), remote)
    }
}
