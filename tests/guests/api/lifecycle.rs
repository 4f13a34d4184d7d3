//! VMs and devices that come and go through the API.
//!
//! `RINGLET_TEST_CLIENT` may name another client than `ringlet ctl`, such as `ch-remote`.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use ringlet::Ring;
use ringlet_test_driver::daemon::eventually;
use serde_json::{Value, json};

use super::ctl;
use crate::daemons::ours;
use crate::network::{JOIN_TAP, make_tap, with_tap_open};
use crate::own_init::*;
use crate::support::*;

crate::scenarios! {
    devices_come_and_go {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any, isolated: true,
    }
    a_vm_is_created_booted_shut_down_and_deleted {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true,
    }
    a_file_describes_a_vm_whose_queues_are_counted {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true,
    }
}

fn client(guest: &Guest, verb: &str) -> Command {
    let mut command = env::var_os("RINGLET_TEST_CLIENT").map_or(guest.ringlet("ctl"), piped);
    command.args(["--api-socket", "api"]).args(verb.split_whitespace());
    command
}

#[track_caller]
fn ask(guest: &Guest, verb: &str) -> Value {
    serde_json::from_str(&client(guest, verb).ok()).unwrap_or_default()
}

/// A process without a VM.
pub fn start_empty(guest: &Guest, flags: &str) -> Session {
    let ring = if guest.ring == Ring::Split { "--ring split" } else { "" };
    let vmm = Session::start(guest.ringlet(&format!("vm --api-socket api {ring} {flags}")));
    eventually("the API listens", || Path::new("api").exists());
    vmm
}

/// Describes a guest that obeys.
pub fn description(guest: &Guest) -> Value {
    make_initramfs_with(&PMEM_DRIVERS, guest, OBEY);
    let cmdline = "console=hvc0 loglevel=0 pci=noearly";
    json!({
        "payload": { "kernel": guest.kernel, "initramfs": "initramfs", "cmdline": cmdline },
        "cpus": { "boot_vcpus": 1, "max_vcpus": 1 },
        "memory": { "size": 256 << 20, "shared": true },
    })
}

fn create(guest: &Guest, description: &Value) {
    fs::write("config", description.to_string()).unwrap();
    ask(guest, "create config");
}

fn devices_come_and_go(guest: &Guest) {
    host("truncate -s 2M disk pmem; mkdir shared; echo file > shared/file");
    make_tap("");
    let (_daemon, mut vm) = (ours(FS_DAEMON, "fs", "--shared-dir shared"), start_empty(guest, ""));
    create(guest, &description(guest));
    ask(guest, "boot");
    vm.expect("ready\n");
    let process = format!("/proc/{}", vm.0.id());
    let files = || host(&format!("readlink {process}/fd/* | grep -v '^socket:' | sort || true"));
    let (before, cards) = (files(), vm.run("ls /sys/bus/pci/devices"));

    let added = [
        ask(guest, "add-disk path=disk,id=data"),
        ask(guest, "add-pmem file=pmem"),
        ask(guest, "add-fs tag=stuff,socket=fs"),
        serde_json::from_str(&with_tap_open(client(guest, "add-net fd=[DESCRIPTOR]")).ok())
            .unwrap(),
        ask(guest, "add-vsock cid=7,socket=vsock"),
    ];
    let ids = added.each_ref().map(|it| it["id"].as_str().unwrap());
    assert_eq!(ids, ["data", "_pmem0", "_fs0", "_net0", "_vsock0"]);
    for (device, kind) in added.iter().zip([2, 27, 26, 1, 19]) {
        let place = format!("/sys/bus/pci/devices/{}", device["bdf"].as_str().unwrap());
        let found = vm.run(&format!(
            "until test -e {place}/virtio*/driver; do sleep 0.1; done; cat {place}/virtio*/device"
        ));
        assert_eq!(found, format!("{kind:#06x}\n"));
    }
    let script = format!(
        "await -e /dev/vda -a -e /dev/pmem0; mount -t virtiofs stuff /mnt; {JOIN_TAP}; \
         for it in vda pmem0; do dd if=/mnt/file of=/dev/$it conv=fsync 2> /dev/null; done; \
         umount /mnt; ping -c 1 10.9.0.1 > /dev/null"
    );
    vm.run(&script);
    assert!(["disk", "pmem"].iter().all(|it| fs::read(it).unwrap().starts_with(b"file\n")));

    ask(guest, "add-disk path=/bin/busybox,readonly=on,id=last");
    ask(guest, "remove-device last");
    // The guest answers a connection to a port without a listener by a reset.
    let probe = std::os::unix::net::UnixStream::connect("vsock").unwrap();
    assert_eq!(exchange(&probe, b"CONNECT 9\n"), b"");
    assert_eq!(ask(guest, "counters")["_vsock0/queue1"]["requests"], 1);

    let config = ask(guest, "info")["config"].clone();
    for (verb, words) in [
        ("add-disk path=disk", "in use"),
        ("add-disk path=missing", "No such file"),
        ("add-pmem file=/bin/busybox,id=data", "two devices have the id"),
        ("add-vsock cid=8,socket=other", "at most one vsock"),
        ("remove-device missing", "there is no device"),
    ] {
        client(guest, verb).fails(1, &[words]);
    }
    assert_eq!(ask(guest, "info")["config"], config);

    ask(guest, "reboot");
    vm.expect("ready\n");
    assert_eq!(vm.run("await -e /dev/pmem0; head -qn 1 /dev/vda /dev/pmem0"), "file\nfile\n");
    ids.iter().for_each(|id| drop(ask(guest, &format!("remove-device {id}"))));
    assert_eq!(vm.run("ls /sys/bus/pci/devices"), cards);
    assert_eq!(files(), before);
    drop(UnixListener::bind("vsock").unwrap());
    vm.say("poweroff -f\n");
    vm.finish();
}

fn a_vm_is_created_booted_shut_down_and_deleted(guest: &Guest) {
    host("truncate -s 1M disk");
    let (mut vm, mut description) = (start_empty(guest, ""), description(guest));
    assert_eq!(fs::metadata("api").unwrap().permissions().mode() & 0o777, 0o600);
    description["memory"]["shared"] = false.into();
    let state = || ask(guest, "info")["state"].clone();
    let refuses = |verbs: &str, words: &str| {
        verbs.split(',').for_each(|verb| client(guest, verb).fails(1, &[words]));
    };
    refuses("info,boot,delete,shutdown,add-disk path=disk", "there is no VM");

    create(guest, &description);
    refuses("pause,reboot,shutdown,power-button,counters", "boot it first");
    refuses("create config", "has its VM already");
    assert_eq!(ask(guest, "add-disk path=missing,id=lost"), Value::Null);
    refuses("boot", "No such file");
    assert_eq!(state(), "Created");
    ask(guest, "remove-device lost");
    ask(guest, "boot");
    refuses("boot", "has booted already");

    // The guest is still booting.
    ask(guest, "add-disk path=disk");
    vm.expect("ready\n");
    vm.run("await -e /dev/vda; echo kept > /dev/vda; sync; touch /lost");
    ask(guest, "pause");
    refuses("remove-device _disk0", "resume it first");
    ask(guest, "snapshot file://saved");
    ask(guest, "shutdown");
    assert_eq!(state(), "Created");
    ask(guest, "boot");
    vm.expect("ready\n");
    assert_eq!(vm.run("test ! -e /lost; head -n 1 /dev/vda"), "kept\n");

    // What `info` shows describes the same VM again.
    let config = ask(guest, "info")["config"].clone();
    ask(guest, "delete");
    refuses("info", "there is no VM");
    create(guest, &config);
    assert_eq!(ask(guest, "info")["config"], config);
    ask(guest, "delete");

    ask(guest, "restore source_url=file://saved");
    assert_eq!(state(), "Paused");
    ask(guest, "resume");
    assert_eq!(
        vm.run("test -e /lost; dd if=/dev/vda count=1 iflag=direct 2> /dev/null | head -n 1"),
        "kept\n"
    );
    ask(guest, "remove-device _disk0");
    vm.say("test ! -e /dev/vda; exec 3< /dev/input/event0; echo waiting; head -c 24 <&3 > /dev/null; poweroff -f\n");
    vm.expect("waiting\n");
    ask(guest, "power-button");
    vm.finish();
}

fn a_file_describes_a_vm_whose_queues_are_counted(guest: &Guest) {
    host("mkdir small; mount -t tmpfs -o size=20k none small; truncate -s 1M small/disk");
    let mut description = description(guest);
    description["disks"] = json!([{ "path": "small/disk", "id": "a \"disk\"" }]);
    fs::write("config", format!("\u{feff}{description:#}").replace('\n', "\r\n")).unwrap();
    let flags =
        "vm --config config --cpus boot=2 --api-socket api --log-format json --log-level debug";
    let mut vm = Session::start(guest.ringlet(flags));
    vm.expect("ready\n");
    assert_eq!(vm.run("nproc"), "2\n");

    let counts = || ctl(guest, "counters")["a \"disk\"/queue0"].clone();
    let before = counts();
    vm.run("dd if=/dev/zero of=/dev/vda bs=4k count=5 oflag=direct 2> /dev/null");
    let after = counts();
    let gained = ["requests", "bytes", "errors", "kicks", "interrupts"]
        .map(|name| after[name].as_u64().unwrap() - before[name].as_u64().unwrap());
    // A request has a header of 16 bytes, and a status of one.
    assert!(matches!(gained, [5, 20565, 0, 1..=5, 1..=5]), "{gained:?}");

    vm.run("! dd if=/dev/zero of=/dev/vda bs=4k seek=9 count=1 oflag=direct 2> /dev/null");
    let after = counts();
    assert_eq!(after["errors"], 1);

    let metrics = guest.ringlet("ctl --api-socket api metrics").ok();
    let sample = format!(
        r#"ringlet_queue_requests_total{{device="a \"disk\"",queue="0"}} {}"#,
        after["requests"]
    );
    assert!(
        metrics.lines().any(|it| it == sample)
            && metrics.contains("ringlet_vcpu_exits{vcpu=\"1\"} "),
        "{metrics}"
    );

    vm.say("while :; do dd if=/dev/vda of=/dev/null bs=4k iflag=direct 2> /dev/null; done\n");
    eventually("the guest reads", || counts()["requests"] != after["requests"]);
    let top = guest.ringlet("ctl --api-socket api top --count 2 --interval 0.5").ok();
    let lines: Vec<_> = top.lines().collect();
    assert!(lines[0].starts_with("DEVICE") && lines[1].starts_with("a \"disk\""), "{top}");
    assert_eq!(top.matches("INTERRUPTS/s").count(), 2);

    ctl(guest, "shutdown-vmm");
    let log = vm.finish_with_log();
    let log: Vec<Value> = log.lines().map(|it| serde_json::from_str(it).unwrap()).collect();
    let request = log.iter().find(|it| it["path"] == "/api/v1/vm.metrics").unwrap();
    assert_eq!(json!([request["status"], request["level"]]), json!([200, "DEBUG"]));
    assert!(
        log.iter().any(|it| it["event"] == "Ended(Stopped)" && it["timestamp"].is_string()),
        "{log:?}"
    );
}
