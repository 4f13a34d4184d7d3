//! The file system daemon's confinement.

use std::fs;

use ringlet_test_driver::daemon::Daemon;
use ringlet_vhost_user::frontend::Kind;
use rustix::process::Signal;

use crate::{FS, Host};

#[test]
fn the_daemon_sees_only_its_directory_and_keeps_few_capabilities() {
    // As an ordinary user and as root, whoever runs this test.
    for (user, sandbox) in [(1000, "namespace"), (0, "namespace"), (0, "chroot")] {
        let host = Host::new();
        // Inside the sandbox, the socket's path names this file, which the daemon must not remove
        // at its exit.
        let lookalike = host.path("shared").join(host.path("socket").strip_prefix("/").unwrap());
        fs::create_dir_all(lookalike.parent().unwrap()).unwrap();
        fs::write(&lookalike, "precious").unwrap();
        let mut command =
            host.command("unshare", &format!("--map-user {user} --map-group {user} {FS}"));
        command.args(["--socket-path", "socket", "--shared-dir", "shared", "--sandbox", sandbox]);
        let mut daemon = Daemon::start(command, host.path("socket"));
        drop(host.connect(Kind::Fs { tag: "a".into(), queues: 1 }));

        let process = format!("/proc/{}", daemon.child.id());
        let inside = format!("{process}/root{}", host.path("socket").display());
        assert_eq!(fs::read(inside).unwrap(), b"precious");
        let status = fs::read_to_string(format!("{process}/status")).unwrap();
        assert!(status.contains("CapPrm:\t000000008800001b") && status.contains("NoNewPrivs:\t1"));
        if sandbox == "namespace" {
            assert!(fs::metadata(format!("{process}/cwd/../status")).is_err());
        }
        assert!(daemon.stop(Signal::TERM).success());
        assert!(lookalike.exists() && !host.path("socket").exists());
    }
}
