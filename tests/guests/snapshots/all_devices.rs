//! Stored snapshots of a running VM with every kind of device. Release 0.1 wrote those of format 1.
//!
//! The guest is `tests/fixtures/all-devices/guest.c`. It was saved after five rounds, in each of
//! which it reads what the previous round wrote to a device, and then writes `round N`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::net::UnixListener;
use std::thread;

use ringlet_test_driver::daemon::Daemon;
use rustix::process::Signal;
use socket2::{Socket, Type};

use super::format::unpack_fixture;
use crate::api::ctl;
use crate::daemons::{BLK, NET, VSOCK, ours};
use crate::own_init::Session;
use crate::support::*;
use crate::vsock::programs::listen;

crate::scenarios! {
    // The fixtures have their own guest and both ring layouts. The host must be emulated, for its
    // CPU and because one fixture needs `AF_VSOCK`.
    every_device_of_format_1_keeps_working {
        kernels: [Distribution], rings: [Packed], host: Emulated, isolated: true, seconds: 20, arm: No,
    }
    every_device_of_format_3_keeps_working {
        kernels: [Distribution], rings: [Packed], host: Emulated, isolated: true,
        quick: [], rest: Exotic, seconds: 20,
    }
}

/// What the guest reports in every round, wherever it runs.
const CONSTANT_VALUES: &[(&str, &str)] = &[
    ("balloon0.reported", "freed"),
    ("balloon0.target", "256"),
    ("disk0.serial", "builtin"),
    ("disk0.status", "0"),
    ("disk1.serial", "daemon"),
    ("disk1.status", "0"),
    ("disk3.serial", "pending"),
    ("disk3.status", "0"),
    // The built-in device, the daemon and vhost-net. The daemon echoes the guest's own request.
    ("net0.arp", "reply"),
    ("net0.mac", "1"),
    ("net1.arp", "request"),
    ("net1.mac", "2"),
    ("net2.arp", "reply"),
    ("net2.mac", "3"),
    ("page.protected", "0"),
    ("pmem0.status", "0"),
    ("pmem1.status", "0"),
    ("rng0.bytes", "16"),
    // The built-in server with DAX and the version table, the same with neither, and the daemon.
    ("share0.deleted", "deleted"),
    ("share0.lookup", "same"),
    ("share0.version", "grew"),
    ("share1.deleted", "deleted"),
    ("share1.lookup", "same"),
    ("share2.deleted", "deleted"),
    ("share2.lookup", "same"),
    ("share2.version", "grew"),
    ("vsock0.cid", "42"),
];

/// The values that hold what the guest wrote in the previous round.
const READ_BACK_VALUES: &[&str] = &[
    "disk0.read",
    "disk1.read",
    "pmem0.read",
    "pmem1.read",
    "share0.mapped",
    "share0.read",
    "share1.read",
    "share2.mapped",
    "share2.read",
];

/// One of the archive's snapshots.
struct Fixture {
    name: &'static str,
    ring: &'static str,
    /// The Unix socket to which the guest's vsock connections lead, unless it has vhost-vsock.
    vsock_listener: Option<&'static str>,
}

const FIXTURES: [Fixture; 3] = [
    Fixture { name: "packed", ring: "packed", vsock_listener: Some("vsock_7000") },
    Fixture { name: "split", ring: "split", vsock_listener: Some("daemon-vsock_7000") },
    Fixture { name: "vhost", ring: "split", vsock_listener: None },
];

impl Fixture {
    /// Has the guest run a round, and checks its whole report. `particular` has the values that
    /// depend on what the host did before the round.
    #[track_caller]
    fn check_round(&self, vm: &mut Session, round: u32, particular: &[(&str, &str)]) {
        let mut expected = BTreeMap::new();
        for &(name, value) in CONSTANT_VALUES.iter().chain(particular) {
            expected.insert(name, value.to_owned());
        }
        for &name in READ_BACK_VALUES {
            expected.insert(name, format!("round {}", round - 1));
        }
        for name in ["round", "vcpu1.calls", "page.unprotected"] {
            expected.insert(name, round.to_string());
        }
        for name in ["serial.scratch", "balloon0.actual"] {
            expected.insert(name, (round - 1).to_string());
        }
        expected.insert("vsock0.echo", format!("round {round}"));
        expected.insert("console0.ring", self.ring.to_owned());

        vm.say(".");
        let report = vm.expect("\nend\n");
        for line in report.lines() {
            let (name, value) = line.split_once('=').unwrap();
            let expected = expected.remove(name);
            assert_eq!(Some(value), expected.as_deref(), "{name} of {}:\n{report}", self.name);
        }
        assert!(expected.is_empty(), "{} didn't report {expected:?}", self.name);
    }

    fn start_vsock_echo_server(&self) {
        let listener: Socket = match self.vsock_listener {
            Some(path) => UnixListener::bind(path).unwrap().into(),
            None => listen(Type::STREAM, 7000),
        };
        thread::spawn(move || {
            loop {
                let (stream, _) = listener.accept().unwrap();
                thread::spawn(move || io::copy(&mut &stream, &mut &stream));
            }
        });
    }

    /// How many resets the guest gets for its open connections. vhost-vsock sends none by itself.
    fn vsock_resets<'a>(&self, connections: &'a str) -> (&'static str, &'a str) {
        ("vsock0.resets", if self.vsock_listener.is_some() { connections } else { "0" })
    }
}

fn start_daemons() -> [Daemon; 4] {
    [
        ours(BLK, "blk.sock", "--blk-file /mnt/daemon-disk --serial daemon"),
        ours(NET, "net.sock", "--echo"),
        ours(FS_DAEMON, "fs.sock", "--shared-dir /mnt/daemon-share --dax=16M --cache shared"),
        ours(VSOCK, "vsock.sock", "--guest-cid 42 --uds-path daemon-vsock"),
    ]
}

fn restore(guest: &Guest, snapshot: &str) -> Session {
    Session::start(guest.ringlet(&format!("vm --api-socket api --restore source_url={snapshot}")))
}

fn every_device_of_format_1_keeps_working(guest: &Guest) {
    check_archive(guest, "all-devices-1");
}

fn every_device_of_format_3_keeps_working(guest: &Guest) {
    check_archive(guest, "all-devices-3");
}

fn check_archive(guest: &Guest, archive: &str) {
    // The guest sends ARP probes for this address through its taps.
    host("ip address add 10.9.0.1/32 dev lo");
    for fixture in &FIXTURES {
        unpack_fixture(archive, fixture.name);
        // The snapshot has absolute paths in /mnt.
        host(&format!("mount --bind {}/mnt /mnt", fixture.name));
        fixture.start_vsock_echo_server();
        let mut daemons = start_daemons();
        check_restored_vm(guest, fixture);
        for daemon in &mut daemons {
            assert!(daemon.stop(Signal::TERM).success());
        }
        check_host_files();
    }
}

fn check_restored_vm(guest: &Guest, fixture: &Fixture) {
    let mut vm = restore(guest, fixture.name);
    // disk2 was hot-added long before the snapshot. disk3 was too, but the guest hadn't noticed yet.
    let after_restore = [
        ("generation", "new"),
        ("hotplug.added", "1"),
        ("hotplug.removed", "0"),
        ("disk2.serial", "added"),
        ("disk2.read", "round 5"),
        ("disk2.status", "0"),
        ("disk3.read", ""),
        fixture.vsock_resets("5"),
    ];
    fixture.check_round(&mut vm, 6, &after_restore);
    for share in ["dax", "plain", "daemon"] {
        let file = File::open(format!("/mnt/{share}-share/open")).unwrap();
        assert!(file.try_lock().is_err(), "the {share} share has lost the guest's lock");
    }
    let writes = ctl(guest, "take-writes");
    let last_write = writes.as_array().unwrap().last().unwrap();
    assert_eq!(last_write["address"], 0x20_0000);
    assert_eq!(last_write["data"][0], 6);

    let after_removal = [
        ("generation", "same"),
        ("hotplug.added", "0"),
        ("hotplug.removed", "1"),
        ("disk3.read", "round 6"),
        fixture.vsock_resets("0"),
    ];
    thread::scope(|scope| {
        // This returns once the guest has ejected the disk.
        scope.spawn(|| ctl(guest, "remove-device added"));
        vm.say("h");
        fixture.check_round(&mut vm, 7, &after_removal);
    });

    // Nothing that came from the fixture may get lost on the way through the current format.
    ctl(guest, "pause");
    ctl(guest, "snapshot again");
    ctl(guest, "shutdown-vmm");
    check_log(&vm.finish_with_log());
    let mut vm = restore(guest, "again");
    let after_second_restore = [
        ("generation", "new"),
        ("hotplug.added", "0"),
        ("hotplug.removed", "0"),
        ("disk3.read", "round 7"),
        fixture.vsock_resets("2"),
    ];
    fixture.check_round(&mut vm, 8, &after_second_restore);
    vm.say("!");
    assert_eq!(vm.finish_with_log(), "");
}

/// The unpacked share is a copy of the saved directory, which is all that the VMM may warn about.
fn check_log(log: &str) {
    assert!(log.lines().all(|line| line.contains("in a copy of the directory")), "{log}");
}

fn check_host_files() {
    for name in [
        "disk",
        "daemon-disk",
        "pending-disk",
        "pmem",
        "dax-share/mapped",
        "dax-share/open",
        "plain-share/open",
        "daemon-share/mapped",
        "daemon-share/open",
    ] {
        assert_eq!(text(&fs::read(format!("/mnt/{name}")).unwrap()[..7]), "round 8", "{name}");
    }
    assert_eq!(fs::read("/mnt/private-pmem").unwrap()[..7], [0; 7]);
    assert_eq!(fs::read_to_string("/mnt/serial").unwrap(), "12345678");
}
