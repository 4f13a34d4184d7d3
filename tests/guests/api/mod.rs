//! The REST API and `ringlet ctl`.

pub mod lifecycle;
pub mod openapi;

use std::os::unix::net::UnixStream;
use std::path::Path;

use ringlet_test_driver::daemon::eventually;
use serde_json::{Value, json};

use crate::network::{JOIN_TAP, make_tap, received_by_tap};
use crate::own_init::*;
use crate::support::*;

crate::scenarios! {
    ctl_controls_a_vm { kernels: [Ringlet], rings: [Packed], host: Any, isolated: true }
    a_stalled_serial_port_holds_up_no_request {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true,
    }
}

pub fn ctl(guest: &Guest, verb: &str) -> Value {
    let answer = guest.ringlet(&format!("ctl --api-socket api {verb}")).ok();
    if answer.is_empty() { Value::Null } else { serde_json::from_str(&answer).unwrap() }
}

/// Sends a request as it is, half-closes, and expects a status and some words.
#[track_caller]
fn raw(request: &str, rest: &str, status: u16, words: &str) {
    let request = format!("{request} HTTP/1.1\r\nHost: localhost\r\n{rest}");
    let reply = exchange(&UnixStream::connect("api").unwrap(), request.as_bytes());
    let reply = text(&reply);
    assert!(
        reply.starts_with(&format!("HTTP/1.1 {status} \r\n")) && reply.contains(words),
        "{reply}"
    );
}

fn ctl_controls_a_vm(guest: &Guest) {
    host("truncate -s 1M disk");
    make_tap("");
    let script = format!(
        "{JOIN_TAP}; ping -c 1 -s 1000 10.9.0.1 > /dev/null; ip link set eth0 down
        dd if=/dev/zero of=/dev/vda bs=8k count=3 oflag=direct 2> /dev/null
        exec 3< /dev/input/event0; cat /sys/class/net/eth0/address; head -c 24 <&3 > /dev/null
        echo pressed; read -r line; reboot -f"
    );
    let flags = "--api-socket path=api --cpus boot=2,affinity=[1@[0]] --memory size=256M
        --disk path=disk --net tap=tap0 --balloon size=0";
    let mut vm = Session::start(vm(guest, flags, "", &script));
    let mac = vm.expect("\n");
    // A client that says nothing keeps no other waiting, nor the VM from ending.
    let _idle = UnixStream::connect("api").unwrap();
    assert_eq!(ctl(guest, "ping")["pid"], vm.0.id());
    let info = ctl(guest, "info");
    let (config, counters) = (&info["config"], ctl(guest, "counters"));
    assert_eq!((&info["state"], &config["net"][0]["mac"]), (&json!("Running"), &json!(mac)));
    assert_eq!(config["cpus"]["affinity"], json!([{ "vcpu": 1, "host_cpus": [0] }]));
    let [disk, net] = ["disks", "net"].map(|it| &counters[config[it][0]["id"].as_str().unwrap()]);
    assert_eq!([&disk["write_ops"], &disk["write_bytes"]], [3, 3 << 13]);
    assert_eq!(json!([net["tx_bytes"], net["tx_frames"]]), json!(received_by_tap()));
    assert!(net["rx_bytes"].as_u64() > Some(1000) && disk["read_bytes"].as_u64() > Some(0));
    assert!(counters["vcpu1"]["exits"].as_u64() > Some(0));

    ctl(guest, "resize --balloon 32M --cpus 2");
    eventually("the balloon is full", || ctl(guest, "info")["memory_actual_size"] == 224 << 20);
    ctl(guest, "pause");
    let info = ctl(guest, "info");
    assert_eq!(
        json!([info["state"], info["config"]["balloon"]["size"]]),
        json!(["Paused", 32 << 20])
    );
    ctl(guest, "power-button");
    ctl(guest, "resume");
    assert_eq!(vm.expect("pressed\n"), "");

    for (verb, words) in [
        ("resize --cpus 3 --balloon 0", "the number of vCPUs is fixed"),
        ("resize --memory 1G", "resize the balloon instead"),
        ("resize --balloon 256M", "leaves nothing"),
        ("protect-page --address 0x10000000 --map 1", "not in the guest's RAM"),
    ] {
        guest.ringlet(&format!("ctl --api-socket api {verb}")).fails(1, &[words]);
    }
    let with_body = |body: &str| format!("Content-Length: {}\r\n\r\n{body}", body.len());
    let resize = "PUT /api/v1/vm.resize";
    raw("GET /api/v1/vm.info", "\r\n", 200, "\r\nContent-Length: ");
    raw(resize, &with_body("\u{feff}{\r\n\"desired_balloon\": 0}"), 204, "");
    raw(resize, &with_body(r#"{"balloon": 0}"#), 400, "unknown field `balloon`");
    raw(resize, "Content-Length: 2000000\r\n\r\n", 413, "at most 1 MiB");
    raw("GET /api/v1/vm.pause", "\r\n", 400, "takes PUT");
    raw("PUT /api/v1/vm.nmi", "\r\n", 404, "vmm.ping, ");
    guest.boot("vm --api-socket api").fails(1, &["the API's socket", "in use"]);

    // Before it resets, Linux notes the kind at 0x472.
    ctl(guest, "protect-page --address 0 --map 0x100 --on-write pause");
    let pages = json!([{ "address": 0, "map": 256, "on_write": "pause" }]);
    assert_eq!(ctl(guest, "protected-pages"), pages);
    vm.say("\n");
    let mut writes = json!([]);
    eventually("the guest has written", || {
        writes = ctl(guest, "take-writes");
        writes != json!([])
    });
    let write = json!({
        "number": 0, "vcpu": 0, "address": 0x472, "length": 2, "data": [0, 0], "on_write": "pause",
    });
    assert_eq!((writes, &ctl(guest, "info")["state"]), (json!([write]), &json!("Paused")));
    ctl(guest, "resume");
    assert_eq!(vm.expect("\n"), mac);
    assert_eq!(ctl(guest, "protected-pages"), json!([]));

    ctl(guest, "pause");
    ctl(guest, "shutdown-vmm");
    vm.finish();
    assert!(!Path::new("api").exists());
}

fn a_stalled_serial_port_holds_up_no_request(guest: &Guest) {
    let flags = "--api-socket api --console off --serial tty";
    let mut vm = Session::start(vm(guest, flags, "console=ttyS0", "echo ready; read -r line; yes"));
    vm.expect("ready\n");
    // A pipe of one page is full after a byte.
    rustix::pipe::fcntl_setpipe_size(vm.0.stdout.as_ref().unwrap(), 4096).unwrap();
    vm.say("\n");
    let waiting = || rustix::io::ioctl_fionread(vm.0.stdout.as_ref().unwrap()).unwrap();
    eventually("the pipe is full", || waiting() > 0);
    for verb in ["pause", "counters", "resume", "pause", "shutdown-vmm"] {
        ctl(guest, verb);
    }
    assert!(vm.0.wait().unwrap().success());
}
