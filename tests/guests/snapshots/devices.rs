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
use crate::network::{JOIN_TAP, make_tap};
use crate::own_init::*;
use crate::support::*;

crate::scenarios! {
    every_device_goes_on {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any, isolated: true,
    }
    every_daemon_goes_on { kernels: [Ringlet], rings: [Packed, Split], host: Any, isolated: true }
}

/// Each named job copies new data through a device and compares it, over and over. A line of input
/// is echoed once each has done so again. After an empty one, the open files are read.
pub fn script(prelude: &str, jobs: &str, ending: &str) -> String {
    format!(
        r#"{JOIN_TAP}; mkdir /dax /jobs; mount -t virtiofs files /mnt; mount -t virtiofs -o dax dax /dax
        echo open > /mnt/open; echo deleted > /mnt/gone; exec 3< /mnt/open 4< /mnt/gone; rm /mnt/gone
        echo mapped > /dax/kept; exec 5< /dax/kept; cat /dax/kept > /dev/null
        {prelude}
        copy() {{ dd "$@" 2> /dev/null; }}
        disk() {{ copy of=/dev/vda bs=4k oflag=direct; copy if=/dev/vda bs=16k count=4 iflag=direct; }}
        pmem() {{ copy of=/dev/pmem0 bs=64k conv=fsync; copy if=/dev/pmem0 bs=64k count=1 iflag=direct; }}
        files() {{ copy of=/mnt/new bs=4k conv=fsync; mv /mnt/new /mnt/old; cat /mnt/old; }}
        dax() {{ copy of=/dax/file bs=4k conv=notrunc; cat /dax/file; }}
        net() {{ nc 10.9.0.1 7000; }}
        for job in {jobs}; do
            until [ -e /enough ]; do
                head -c 65536 /dev/urandom > /$job.in; $job < /$job.in | cmp - /$job.in; touch /jobs/$job
            done &
        done
        echo ready
        while read -r line && [ "$line" ]; do
            rm -f /jobs/*; head -c 64 /dev/hwrng > /dev/null
            for job in {jobs}; do until [ -e /jobs/$job ]; do sleep 0.2; done; done; echo $line
        done
        touch /enough; wait; head -n 1 <&3; cat <&4; cat <&5; {ending}
        dmesg | grep -iE 'virtio.*(error|not a head|out of range)|I/O error|lockup|detected stall' || echo end"#
    )
}

pub fn start_echo_server() {
    let listener = TcpListener::bind("10.9.0.1:7000").unwrap();
    thread::spawn(move || {
        for stream in listener.incoming().map(Result::unwrap) {
            io::copy(&mut &stream, &mut &stream).unwrap();
        }
    });
}

pub fn check_progress(vm: &mut Session) {
    vm.say("busy\n");
    assert_eq!(vm.expect("busy\n"), "");
}

/// Moves the guest to a new process several times, with `meanwhile` between the two.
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

/// As on a new tap. The requests are TUNSETIFF and TUNSETOFFLOAD.
const TURN_OFFLOADS_OFF: &str = r#"perl -e 'open(my $tap, "+<", "/dev/net/tun") or die;
    ioctl($tap, 0x400454ca, my $request = pack("Z16 s x22", "tap0", 0x5102)) or die;
    ioctl($tap, 0x400454d0, 0) or die'"#;
/// The request is SIOCETHTOOL, with ETHTOOL_GTSO.
const TAKES_LARGE_FRAMES: &str = r#"perl -e 'socket(my $any, 2, 2, 0) or die;
    my $value = pack("L L", 0x1e, 0);
    ioctl($any, 0x8946, my $request = pack("Z16 P x16", "tap0", $value)) or die;
    print unpack("x4 L", $value)'"#;
const COMMON_FLAGS: &str = "--api-socket api --cpus boot=2 --memory size=256M";

fn every_device_goes_on(guest: &Guest) {
    host("mkdir files dax; truncate -s 2M disk pmem private");
    make_tap("multi_queue");
    start_echo_server();
    let flags = format!(
        "{COMMON_FLAGS} --disk path=disk,num_queues=2 --net tap=tap0,num_queues=4 --balloon size=32M
        --fs tag=files,path=files,num_queues=2,cache=shared tag=dax,path=dax,dax=16M
        --pmem file=pmem file=private,discard_writes=on"
    );
    let prelude = "until [ -e /dev/pmem1 ]; do sleep 0.1; done
        echo private | dd of=/dev/pmem1 conv=fsync 2> /dev/null; cat /mnt/open > /dev/null";
    let ending = "blockdev --flushbufs /dev/pmem1; head -n 1 /dev/pmem1";
    let script = script(prelude, "disk pmem files dax net", ending);
    let drivers = [&PMEM_DRIVERS[..], &["virtio_balloon"]].concat();
    let vm = Session::start(vm_with(&drivers, guest, &flags, "", &script));
    let mut vm = move_around(guest, vm, || {
        host("echo changed > files/open");
        host(TURN_OFFLOADS_OFF);
        assert_eq!(host(TAKES_LARGE_FRAMES), "0");
    });
    assert_eq!(host(TAKES_LARGE_FRAMES), "1");

    let kept = || ctl(guest, "info")["memory_actual_size"].as_u64().unwrap() >> 20;
    eventually("the balloon is full", || kept() == 224);
    ctl(guest, "resize --balloon 24M");
    eventually("the balloon has shrunk", || kept() == 232);
    vm.say("\n");
    assert_eq!(vm.expect("end\n"), "changed\ndeleted\nmapped\nprivate\n");
    vm.finish();
    assert!(fs::read("private").unwrap().iter().all(|&byte| byte == 0));
}

fn every_daemon_goes_on(guest: &Guest) {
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
    let prelude = format!(
        "{MOUNT_HOST}; listen() {{ hosts socat -u VSOCK-CONNECT:2:7000 -; }}
        listen > /first & until [ -s /first ]; do sleep 0.2; done"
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
    // The script waits for the old connection to end.
    let script = script(&prelude, "disk files dax net", "cat /first; listen");
    let mut is_first = true;
    let mut vm = move_around(guest, Session::start(vm(guest, &flags, "", &script)), || {
        // New daemons know nothing, and old ones must forget.
        if std::mem::take(&mut is_first) {
            daemons.iter_mut().for_each(|daemon| assert!(daemon.stop(Signal::TERM).success()));
            daemons = start_all();
        }
    });

    // The journal of a restored ring is good for a crash, and its daemon for another snapshot.
    daemons[..2].iter_mut().for_each(|daemon| daemon.restart(Signal::KILL));
    check_progress(&mut vm);
    ctl(guest, "snapshot file://saved0");
    check_progress(&mut vm);
    // A daemon that declines leaves the VM running.
    host("mv files/open files/moved");
    guest.ringlet("ctl --api-socket api snapshot saved0").fails(1, &["files.sock", "declines"]);
    vm.say("\n");
    assert_eq!(vm.expect("end\n"), "open\ndeleted\nmapped\nold\nnew\n");
    assert!(vm.finish_with_log().lines().all(|it| it.contains("has gone; waiting")));
    server.join().unwrap();
}
