//! A guest's write locks on shares, while a reader on the host waits for them.

use ringlet_test_driver::daemon::Daemon;

use super::failures::{assert_fails, send};
use super::{HOST_SHARE, Receiver, SH, finish_sender, migrate, wait_for_lock};
use crate::api::ctl;
use crate::daemons::ours;
use crate::own_init::*;
use crate::support::*;

crate::scenarios! {
    no_reader_gets_in_under_a_write_lock {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true, seconds: 25,
    }
    a_daemon_gives_no_write_lock_away {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true, quick: [], seconds: 15,
    }
}

const TCP: &str = "tcp:127.0.0.1:9000,tls=off";

/// A guest that has the lock, and the process that waits for it.
fn boot(guest: &Guest, share: &str) -> (Session, Daemon) {
    host("touch files/locked");
    let flags = format!("--api-socket api --memory size=128M --fs tag=files,{share} {HOST_SHARE}");
    let mut vm = Session::start(vm(guest, &flags, "", &SH.call("lock_and_obey")));
    vm.expect("ready\n");
    (vm, wait_for_lock("--shared", "files/locked"))
}

fn migrate_over_tcp(guest: &Guest, vm: Session, receiver: Receiver, options: &str) -> Session {
    ctl(guest, &format!("send-migration {TCP}{options}"));
    finish_sender(vm);
    receiver.arrive()
}

fn no_reader_gets_in_under_a_write_lock(guest: &Guest) {
    host("mkdir files");
    let (mut vm, mut reader) = boot(guest, "path=files");
    vm = migrate(guest, vm, "", "local=off");
    let receiver = Receiver::start(guest, "", TCP);
    assert_fails(send(guest, TCP), r#"keeps the shared file "locked" locked"#);
    assert_eq!(vm.run("echo running"), "running\n");
    assert_eq!(reader.child.try_wait().unwrap(), None);
    drop(reader);

    vm = migrate_over_tcp(guest, vm, receiver, ",allow_lock_gap=on");
    assert_eq!(host("flock --nonblock --shared files/locked true || echo locked"), "locked\n");
    vm.run("lock_now_and_then");
    vm = migrate_over_tcp(guest, vm, Receiver::start(guest, "", TCP), "");
    assert_eq!(vm.run("echo running"), "running\n");
}

fn a_daemon_gives_no_write_lock_away(guest: &Guest) {
    host("mkdir files");
    let _daemons =
        ["fs0", "fs1"].map(|socket| ours(FS_DAEMON, socket, "--shared-dir files --dax 16M"));
    let (mut vm, mut reader) = boot(guest, "socket=fs0");
    vm = migrate(guest, vm, "", "local=on");
    let flags = format!("--fs tag=files,socket=fs1 {HOST_SHARE}");
    let receiver = Receiver::start(guest, &flags, "unix:link");
    assert_fails(send(guest, "unix:link"), "its log says why");
    receiver.give_up(guest, "has closed the connection");
    assert_eq!(vm.run("ls /mnt"), "locked\n");
    assert_eq!(reader.child.try_wait().unwrap(), None);
    vm.run("/usr/bin/flock -u 3");
    assert!(reader.child.wait().unwrap().success());
    vm = migrate(guest, vm, &flags, "local=off");
    assert_eq!(vm.run("ls /mnt"), "locked\n");
}
