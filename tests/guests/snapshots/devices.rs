//! Devices that are saved and restored while the guest keeps them all busy.

use std::io::{self, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::{fs, thread};

use ringlet_test_driver::daemon::eventually;
use rustix::process::Signal;

use crate::api::ctl;
use crate::daemons::{BLK, NET, VSOCK, ours};
use crate::network::make_tap;
use crate::own_init::*;
use crate::support::*;

crate::scenarios! {
    every_device_goes_on {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Parallel,
        isolated: true, long: Long, seconds: 30, arm: LargePages,
    }
    every_daemon_goes_on {
        kernels: [Ringlet], rings: [Packed, Split], host: Any,
        isolated: true, quick: [(Ringlet, Split)], long: Long, seconds: 40,
    }
}

pub const SH: Script = Script::new(include_str!("devices.sh"));

/// Stops the guest's jobs, and returns its last report. `open_file` is what the host last wrote to
/// the file that the guest has guest_mib open.
pub fn stop_jobs(vm: &mut Session, open_file: &str) -> Values {
    vm.say("\n");
    let values = vm.values_until("finished");
    values.assert(&[
        ("open_file", open_file),
        ("deleted_file", "deleted"),
        ("mapped_file", "mapped"),
        ("kernel_errors", ""),
    ]);
    values
}

pub fn start_echo_server() {
    let listener = TcpListener::bind("10.9.0.1:7000").unwrap();
    thread::spawn(move || {
        for stream in listener.incoming().map(Result::unwrap) {
            io::copy(&mut &stream, &mut &stream).unwrap();
        }
    });
}

/// Waits until each of the guest's jobs has finished another round.
pub fn check_progress(vm: &mut Session) {
    vm.say("busy\n");
    assert_eq!(vm.expect("busy\n"), "");
}

/// Moves the guest to a new process several times, and calls `meanwhile` while no VMM runs.
fn move_around(guest: &Guest, mut vm: Session, mut meanwhile: impl FnMut()) -> Session {
    assert_eq!(vm.expect("ready\n"), "");
    ctl(guest, "snapshot file://saved0");
    check_progress(&mut vm);
    for round in 1..=if guest.long { 20 } else { 2 } {
        ctl(guest, "pause");
        let parent = if round % 3 > 0 {
            format!("--parent file://saved{}", round - 1)
        } else {
            String::new()
        };
        ctl(guest, &format!("snapshot file://saved{round} {parent}"));
        ctl(guest, "shutdown-vmm");
        vm.finish();
        meanwhile();
        let source = format!("source_url=file://saved{round}");
        if round % 2 == 0 {
            vm = Session::start(guest.ringlet(&format!("vm --api-socket api --restore {source}")));
        } else {
            vm = Session::start(guest.ringlet("vm --api-socket api"));
            eventually("the process listens", || Path::new("api").exists());
            ctl(guest, &format!("restore {source}"));
            assert_eq!(ctl(guest, "info")["state"], "Paused");
            ctl(guest, "resume");
        }
        check_progress(&mut vm);
    }
    vm
}

const COMMON_FLAGS: &str = "--api-socket api --cpus boot=2 --memory size=256M";

pub fn every_device_goes_on(guest: &Guest) {
    host("mkdir files dax; truncate -s 2M disk pmem private");
    make_tap("multi_queue");
    start_echo_server();
    let flags = format!(
        "{COMMON_FLAGS} --disk path=disk,num_queues=2 --net tap=tap0,num_queues=4 --balloon size=32M
        --fs tag=files,path=files,num_queues=2,cache=shared tag=dax,path=dax,dax=16M
        --pmem file=pmem file=private,discard_writes=on"
    );
    let script = SH.call("keep_devices_busy");
    let drivers = [&PMEM_DRIVERS[..], &["virtio_balloon"]].concat();
    let vm = Session::start(vm_with(&drivers, guest, &flags, "", &script));
    let mut vm = move_around(guest, vm, || {
        host("echo changed > files/open");
        host(&SH.call("turn_offloads_off"));
        assert_eq!(host(&SH.call("tap_has_tso")), "0");
    });
    assert_eq!(host(&SH.call("tap_has_tso")), "1");

    let guest_mib = || ctl(guest, "info")["memory_actual_size"].as_u64().unwrap() >> 20;
    eventually("the balloon is full", || guest_mib() == 224);
    ctl(guest, "resize --balloon 24M");
    eventually("the balloon has shrunk", || guest_mib() == 232);
    stop_jobs(&mut vm, "changed").assert(&[("private_pmem", "private")]);
    vm.finish();
    assert!(fs::read("private").unwrap().iter().all(|&byte| byte == 0));
}

pub fn every_daemon_goes_on(guest: &Guest) {
    host("mkdir files dax; truncate -s 2M disk");
    make_tap("multi_queue");
    start_echo_server();
    let start_all = || {
        [
            ours(BLK, "blk.sock", "--blk-file disk"),
            ours(NET, "net.sock", "--tap tap0 --queue-pairs 2"),
            ours(FS_DAEMON, "files.sock", "--shared-dir files"),
            ours(FS_DAEMON, "dax.sock", "--shared-dir dax --dax 16M"),
            ours(VSOCK, "vsock.sock", "--guest-cid 42 --uds-path uds"),
        ]
    };
    let mut daemons = start_all();
    let flags = format!(
        "{COMMON_FLAGS} --disk vhost_user=on,socket=blk.sock,num_queues=2
        --net vhost_user=on,socket=net.sock,num_queues=4 --vsock vhost_user=on,socket=vsock.sock
        --fs tag=files,socket=files.sock,num_queues=2 tag=dax,socket=dax.sock tag=host,path=/,readonly=on"
    );
    let listener = UnixListener::bind("uds_7000").unwrap();
    let server = thread::spawn(move || {
        let accept = |text: &str| {
            let mut stream = listener.accept().unwrap().0;
            stream.write_all(text.as_bytes()).map(|()| stream).unwrap()
        };
        let _kept_open = accept("old\n");
        accept("new\n");
    });
    let script = SH.call("keep_daemons_busy");
    let mut is_first = true;
    let mut vm = move_around(guest, Session::start(vm(guest, &flags, "", &script)), || {
        // The first restore meets new daemons. Later ones meet daemons that must drop their state.
        if std::mem::take(&mut is_first) {
            for daemon in &mut daemons {
                assert!(daemon.stop(Signal::TERM).success());
            }
            daemons = start_all();
        }
    });

    // After a restore, the in-flight journal still covers a crash, and another snapshot works.
    for daemon in &mut daemons[..2] {
        daemon.restart(Signal::KILL);
    }
    check_progress(&mut vm);
    ctl(guest, "snapshot file://saved0");
    check_progress(&mut vm);
    // A daemon that refuses to save its state leaves the VM running.
    host("mv files/open files/moved");
    guest.ringlet("ctl --api-socket api snapshot saved0").fails(1, &["files.sock", "declines"]);
    stop_jobs(&mut vm, "open").assert(&[("old_connection", "old"), ("new_connection", "new")]);
    assert!(vm.finish_with_log().lines().all(|line| line.contains("has gone; waiting")));
    server.join().unwrap();
}
