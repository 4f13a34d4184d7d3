//! The daemons, natively: under the test driver through Ringlet's frontend, and under DPDK.

mod disks;
mod dpdk;
mod faults;
mod fs;
mod lifecycle;
mod protocol;
mod qcow2;
mod sandbox;

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::process::Command;
use std::sync::mpsc;

use ringlet_test_driver::daemon::Daemon;
use ringlet_vhost_user::frontend::{Kind, Remote};
use tempfile::TempDir;

const BLK: &str = env!("CARGO_BIN_EXE_ringlet-vhost-blk");
const FS: &str = env!("CARGO_BIN_EXE_ringlet-vhost-fs");
const NET: &str = env!("CARGO_BIN_EXE_ringlet-vhost-net");
const VSOCK: &str = env!("CARGO_BIN_EXE_ringlet-vhost-vsock");

/// A directory with the empty image `disk` and the directory `shared`.
struct Host(TempDir);

impl Host {
    fn new() -> Self {
        Self::within(std::env::temp_dir())
    }

    fn within(parent: impl AsRef<std::path::Path>) -> Self {
        let host = Self(tempfile::tempdir_in(parent).unwrap());
        File::create(host.path("disk")).unwrap().set_len(1 << 20).unwrap();
        std::fs::create_dir(host.path("shared")).unwrap();
        host
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, program: &str, flags: &str) -> Command {
        let mut command = Command::new(program);
        command.args(flags.split_whitespace()).current_dir(&self.0);
        command
    }

    /// Starts a daemon at `socket`.
    fn start(&self, program: &str, flags: &str) -> Daemon {
        let command = self.command(program, &format!("--socket-path socket {flags}"));
        Daemon::start(command, self.path("socket"))
    }

    /// Connects to `socket`. The receiver gets the error if the frontend loses the daemon.
    fn connect(&self, kind: Kind) -> (Remote, mpsc::Receiver<io::Error>) {
        let (sender, loss) = mpsc::channel();
        let on_loss = move |error| drop(sender.send(error));
        (Remote::connect(&self.path("socket"), kind, on_loss).unwrap(), loss)
    }

    /// Checks that `program` refuses `flags`, with `words` in its message.
    #[track_caller]
    fn refuses(&self, program: &str, flags: &str, words: &str) {
        let output = self.command(program, flags).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(matches!(output.status.code(), Some(1 | 2)), "`{flags}`: {output:?}");
        assert!(stderr.contains(words), "`{flags}` said: {stderr}");
    }
}
