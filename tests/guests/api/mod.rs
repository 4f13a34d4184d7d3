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

const SH: Script = Script::new(include_str!("mod.sh"));

/// Runs `ringlet ctl` on the socket `api`, and returns the JSON that it prints, or null.
pub fn ctl(guest: &Guest, verb: &str) -> Value {
    let answer = guest.ringlet(&format!("ctl --api-socket api {verb}")).ok();
    if answer.is_empty() { Value::Null } else { serde_json::from_str(&answer).unwrap() }
}

/// Sends a request with no client in between, shuts down the sending side, and expects a status and
/// some words in the response. `rest` is more headers, the empty line and the body.
#[track_caller]
fn raw_request(request: &str, rest: &str, status: u16, words: &str) {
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
    let script = SH.call(&format!("{JOIN_TAP}; make_traffic_and_await_button"));
    let flags = "--api-socket path=api --cpus boot=2,affinity=[1@[0]] --memory size=256M
        --disk path=disk --net tap=tap0 --balloon size=0";
    let mut vm = Session::start(vm(guest, flags, "", &script));
    let mac = vm.expect("\n");
    // An idle client delays neither other clients nor the end of the process.
    let _idle = UnixStream::connect("api").unwrap();
    assert_eq!(ctl(guest, "ping")["pid"], vm.0.id());
    let info = ctl(guest, "info");
    let config = &info["config"];
    assert_eq!(info["state"], "Running");
    assert_eq!(config["net"][0]["mac"], mac);
    assert_eq!(config["cpus"]["affinity"], json!([{ "vcpu": 1, "host_cpus": [0] }]));
    let counters = ctl(guest, "counters");
    let [disk, net] = ["disks", "net"].map(|key| &counters[config[key][0]["id"].as_str().unwrap()]);
    assert_eq!([&disk["write_ops"], &disk["write_bytes"]], [3, 3 << 13]);
    assert_eq!(json!([net["tx_bytes"], net["tx_frames"]]), json!(received_by_tap()));
    assert!(net["rx_bytes"].as_u64() > Some(1000) && disk["read_bytes"].as_u64() > Some(0));
    assert!(counters["vcpu1"]["exits"].as_u64() > Some(0));

    ctl(guest, "resize --balloon 32M --cpus 2");
    eventually("the balloon is full", || ctl(guest, "info")["memory_actual_size"] == 224 << 20);
    ctl(guest, "pause");
    let info = ctl(guest, "info");
    assert_eq!(info["state"], "Paused");
    assert_eq!(info["config"]["balloon"]["size"], 32 << 20);
    ctl(guest, "power-button");
    ctl(guest, "resume");
    assert_eq!(vm.expect("pressed\n"), "");

    for (verb, words) in [
        ("resize --cpus 3 --balloon 0", "a max above boot"),
        ("resize --memory 1G", "resize the balloon instead"),
        ("resize --balloon 256M", "leaves nothing"),
        (
            "protect-page --address 0x10000000 --map 1",
            if IS_X86 { "not in the guest's RAM" } else { "no write protection" },
        ),
    ] {
        guest.ringlet(&format!("ctl --api-socket api {verb}")).fails(1, &[words]);
    }
    let with_body = |body: &str| format!("Content-Length: {}\r\n\r\n{body}", body.len());
    let resize = "PUT /api/v1/vm.resize";
    raw_request("GET /api/v1/vm.info", "\r\n", 200, "\r\nContent-Length: ");
    raw_request(resize, &with_body("\u{feff}{\r\n\"desired_balloon\": 0}"), 204, "");
    raw_request(resize, &with_body(r#"{"balloon": 0}"#), 400, "unknown field `balloon`");
    raw_request(resize, "Content-Length: 2000000\r\n\r\n", 413, "at most 1 MiB");
    raw_request("GET /api/v1/vm.pause", "\r\n", 400, "takes PUT");
    raw_request("PUT /api/v1/vm.nap", "\r\n", 404, "vmm.ping, ");
    raw_request("PUT /api/v1/vm.add-vdpa", "\r\n", 404, "has no vDPA");
    guest.boot("vm --api-socket api").fails(1, &["the API's socket", "in use"]);

    if IS_X86 {
        reboot_through_a_protected_page(guest, &mut vm);
    } else {
        vm.say("\n");
    }
    assert_eq!(vm.expect("\n"), mac);
    assert_eq!(ctl(guest, "protected-pages"), json!([]));

    ctl(guest, "pause");
    ctl(guest, "shutdown-vmm");
    vm.finish();
    assert!(!Path::new("api").exists());
}

fn reboot_through_a_protected_page(guest: &Guest, vm: &mut Session) {
    // Before a reset, Linux writes the BIOS's warm-reset flag at 0x472.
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
    assert_eq!(writes, json!([write]));
    assert_eq!(ctl(guest, "info")["state"], "Paused");
    ctl(guest, "resume");
}

fn a_stalled_serial_port_holds_up_no_request(guest: &Guest) {
    let flags = "--api-socket api --console off --serial tty";
    let mut vm = Session::start(vm(guest, flags, SERIAL_CONSOLE, "echo ready; read -r line; yes"));
    vm.expect("ready\n");
    // With a capacity of one page, the pipe stops polling as writable once it holds a byte.
    rustix::pipe::fcntl_setpipe_size(vm.0.stdout.as_ref().unwrap(), 4096).unwrap();
    vm.say("\n");
    let unread_bytes = || rustix::io::ioctl_fionread(vm.0.stdout.as_ref().unwrap()).unwrap();
    eventually("the pipe is full", || unread_bytes() > 0);
    for verb in ["pause", "counters", "resume", "pause", "shutdown-vmm"] {
        ctl(guest, verb);
    }
    assert!(vm.0.wait().unwrap().success());
}
