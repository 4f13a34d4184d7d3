//! VMs and devices that come and go through the API.
//!
//! `RINGLET_TEST_CLIENT` may name a client to use instead of `ringlet ctl`, such as `ch-remote`.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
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
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Parallel, isolated: true,
    }
    a_vm_is_created_booted_shut_down_and_deleted {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true,
    }
    a_vm_from_a_config_file_counts_its_queues {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true,
    }
}

const SH: Script = Script::new(include_str!("lifecycle.sh"));

fn client(guest: &Guest, verb: &str) -> Command {
    let mut command = env::var_os("RINGLET_TEST_CLIENT").map_or(guest.ringlet("ctl"), piped);
    command.args(["--api-socket", "api"]).args(verb.split_whitespace());
    command
}

#[track_caller]
fn request(guest: &Guest, verb: &str) -> Value {
    serde_json::from_str(&client(guest, verb).ok()).unwrap_or_default()
}

/// Starts a `ringlet vm` that has no VM, with its API at the socket `api`.
pub fn start_empty(guest: &Guest, flags: &str) -> Session {
    let ring = if guest.ring == Ring::Split { "--ring split" } else { "" };
    let vmm = Session::start(guest.ringlet(&format!("vm --api-socket api {ring} {flags}")));
    eventually("the API listens", || UnixStream::connect("api").is_ok());
    vmm
}

/// The config of a guest that runs the commands of [`Session::run`].
pub fn vm_config(guest: &Guest) -> Value {
    make_initramfs_with(&PMEM_DRIVERS, guest, &SH.call(OBEY));
    let cmdline = "console=hvc0 loglevel=0 pci=noearly";
    json!({
        "payload": { "kernel": guest.kernel, "initramfs": "initramfs", "cmdline": cmdline },
        "cpus": { "boot_vcpus": 1, "max_vcpus": 1 },
        "memory": { "size": 256 << 20, "shared": true },
    })
}

fn create(guest: &Guest, config: &Value) {
    fs::write("config", config.to_string()).unwrap();
    request(guest, "create config");
}

/// The targets of a process's fds, other than sockets.
fn open_files(pid: u32) -> Vec<String> {
    let mut files = Vec::new();
    for entry in fs::read_dir(format!("/proc/{pid}/fd")).unwrap() {
        // The socket of the last request may close meanwhile.
        if let Ok(target) = fs::read_link(entry.unwrap().path()) {
            files.push(target.display().to_string());
        }
    }
    files.retain(|target| !target.starts_with("socket:"));
    files.sort();
    files
}

fn devices_come_and_go(guest: &Guest) {
    host("truncate -s 2M disk pmem; mkdir shared; echo file > shared/file");
    make_tap("");
    let _daemon = ours(FS_DAEMON, "fs", "--shared-dir shared");
    let mut vm = start_empty(guest, "");
    create(guest, &vm_config(guest));
    request(guest, "boot");
    vm.expect("ready\n");
    let pid = vm.0.id();
    let files_before = open_files(pid);
    let devices_before = vm.run("ls /sys/bus/pci/devices");

    let added = [
        request(guest, "add-disk path=disk,id=data"),
        request(guest, "add-pmem file=pmem"),
        request(guest, "add-fs tag=stuff,socket=fs"),
        serde_json::from_str(&with_tap_open(client(guest, "add-net fd=[DESCRIPTOR]")).ok())
            .unwrap(),
        request(guest, "add-vsock cid=7,socket=vsock"),
    ];
    let ids = added.each_ref().map(|device| device["id"].as_str().unwrap());
    assert_eq!(ids, ["data", "_pmem0", "_fs0", "_net0", "_vsock0"]);
    for (device, virtio_id) in added.iter().zip([2, 27, 26, 1, 19]) {
        let command = format!("report_driven_device {}", device["bdf"].as_str().unwrap());
        Values::parse(&vm.run(&command)).assert(&[("virtio_id", &format!("{virtio_id:#06x}"))]);
    }
    vm.run(&format!("copy_from_share; {JOIN_TAP}; ping -c 1 10.9.0.1 > /dev/null"));
    for image in ["disk", "pmem"] {
        assert!(fs::read(image).unwrap().starts_with(b"file\n"), "{image}");
    }

    request(guest, "add-disk path=/bin/busybox,readonly=on,id=last");
    request(guest, "remove-device last");
    // The guest resets a connection to a port that has no listener.
    let probe = std::os::unix::net::UnixStream::connect("vsock").unwrap();
    assert_eq!(exchange(&probe, b"CONNECT 9\n"), b"");
    assert_eq!(request(guest, "counters")["_vsock0/queue1"]["requests"], 1);

    let config = request(guest, "info")["config"].clone();
    for (verb, words) in [
        ("add-disk path=disk", "in use"),
        ("add-disk path=missing", "No such file"),
        ("add-pmem file=/bin/busybox,id=data", "two devices have the id"),
        ("add-vsock cid=8,socket=other", "at most one vsock"),
        ("remove-device missing", "there is no device"),
    ] {
        client(guest, verb).fails(1, &[words]);
    }
    assert_eq!(request(guest, "info")["config"], config);

    request(guest, "reboot");
    vm.expect("ready\n");
    Values::parse(&vm.run("report_first_lines")).assert(&[("disk", "file"), ("pmem", "file")]);
    for id in ids {
        request(guest, &format!("remove-device {id}"));
    }
    assert_eq!(vm.run("ls /sys/bus/pci/devices"), devices_before);
    assert_eq!(open_files(pid), files_before);
    // The vsock device has removed its socket.
    drop(UnixListener::bind("vsock").unwrap());
    vm.say("poweroff -f\n");
    vm.finish();
}

fn a_vm_is_created_booted_shut_down_and_deleted(guest: &Guest) {
    host("truncate -s 1M disk");
    let mut vm = start_empty(guest, "");
    assert_eq!(fs::metadata("api").unwrap().permissions().mode() & 0o777, 0o600);
    let mut config = vm_config(guest);
    config["memory"]["shared"] = false.into();
    let state = || request(guest, "info")["state"].clone();
    let refuses = |verbs: &str, words: &str| {
        for verb in verbs.split(',') {
            client(guest, verb).fails(1, &[words]);
        }
    };
    refuses("info,boot,delete,shutdown,add-disk path=disk", "there is no VM");

    create(guest, &config);
    refuses("pause,reboot,shutdown,power-button,counters", "boot it first");
    refuses("create config", "has its VM already");
    assert_eq!(request(guest, "add-disk path=missing,id=lost"), Value::Null);
    refuses("boot", "No such file");
    assert_eq!(state(), "Created");
    request(guest, "remove-device lost");
    request(guest, "boot");
    refuses("boot", "has booted already");

    // This disk arrives while the guest is still booting.
    request(guest, "add-disk path=disk");
    vm.expect("ready\n");
    vm.run("leave_marks");
    request(guest, "pause");
    refuses("remove-device _disk0", "resume it first");
    request(guest, "snapshot file://saved");
    request(guest, "shutdown");
    assert_eq!(state(), "Created");
    request(guest, "boot");
    vm.expect("ready\n");
    Values::parse(&vm.run("report_marks")).assert(&[("in_ram", "no"), ("on_disk", "kept")]);

    // The config that `info` shows creates the same VM again.
    let config = request(guest, "info")["config"].clone();
    request(guest, "delete");
    refuses("info", "there is no VM");
    create(guest, &config);
    assert_eq!(request(guest, "info")["config"], config);
    request(guest, "delete");

    request(guest, "restore source_url=file://saved");
    assert_eq!(state(), "Paused");
    request(guest, "resume");
    Values::parse(&vm.run("report_marks")).assert(&[("in_ram", "yes"), ("on_disk", "kept")]);
    request(guest, "remove-device _disk0");
    vm.run("test ! -e /dev/vda");
    vm.say("power_off_at_button\n");
    vm.expect("waiting\n");
    request(guest, "power-button");
    vm.finish();
}

fn a_vm_from_a_config_file_counts_its_queues(guest: &Guest) {
    host("mkdir small; mount -t tmpfs -o size=20k none small; truncate -s 1M small/disk");
    let mut config = vm_config(guest);
    config["disks"] = json!([{ "path": "small/disk", "id": "a \"disk\"" }]);
    // Editors on Windows write a byte order mark and CRLF.
    fs::write("config", format!("\u{feff}{config:#}").replace('\n', "\r\n")).unwrap();
    let flags =
        "vm --config config --cpus boot=2 --api-socket api --log-format json --log-level debug";
    let mut vm = Session::start(guest.ringlet(flags));
    vm.expect("ready\n");
    assert_eq!(vm.run("nproc"), "2\n");

    let counts = || ctl(guest, "counters")["a \"disk\"/queue0"].clone();
    let before = counts();
    vm.run("write_blocks 0 5");
    let after = counts();
    let gained = ["requests", "bytes", "errors", "kicks", "interrupts"]
        .map(|name| after[name].as_u64().unwrap() - before[name].as_u64().unwrap());
    // A request has a header of 16 bytes, and a status of one.
    assert!(matches!(gained, [5, 20565, 0, 1..=5, 1..=5]), "{gained:?}");

    // The host's file system is full now.
    vm.run("! write_blocks 9 1");
    let after = counts();
    assert_eq!(after["errors"], 1);

    let metrics = guest.ringlet("ctl --api-socket api metrics").ok();
    let sample = format!(
        r#"ringlet_queue_requests_total{{device="a \"disk\"",queue="0"}} {}"#,
        after["requests"]
    );
    assert!(
        metrics.lines().any(|line| line == sample)
            && metrics.contains("ringlet_vcpu_exits{vcpu=\"1\"} "),
        "{metrics}"
    );

    vm.say("read_forever\n");
    eventually("the guest reads", || counts()["requests"] != after["requests"]);
    let top = guest.ringlet("ctl --api-socket api top --count 2 --interval 0.5").ok();
    let lines: Vec<_> = top.lines().collect();
    assert!(lines[0].starts_with("DEVICE") && lines[1].starts_with("a \"disk\""), "{top}");
    assert_eq!(top.matches("INTERRUPTS/s").count(), 2);

    ctl(guest, "shutdown-vmm");
    let log = vm.finish_with_log();
    let log: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let request = log.iter().find(|line| line["path"] == "/api/v1/vm.metrics").unwrap();
    assert_eq!(json!([request["status"], request["level"]]), json!([200, "DEBUG"]));
    assert!(
        log.iter().any(|line| line["event"] == "Ended(Stopped)" && line["timestamp"].is_string()),
        "{log:?}"
    );
}
