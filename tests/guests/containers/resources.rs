//! `update`, `events` and OOM kills. The long form runs the same steps under runc too, which must give the
//! same results.

use std::fs;
use std::io::{BufRead, BufReader};

use ringlet_test_driver::daemon::eventually;
use serde_json::{Value, json};

use super::bundle::{Bundle, read, run_detached, script_args};
use crate::support::*;

const SH: Script = Script::new(include_str!("resources.sh"));
const MIB: u64 = 1 << 20;

pub fn limits_change_and_use_is_reported(guest: &Guest) {
    let mut bundle = Bundle::new(guest, SH);
    host("mount -t cgroup2 none /sys/fs/cgroup; mount -t tmpfs none /tmp");
    bundle.spec["annotations"] = json!({});
    let linux = &mut bundle.spec["linux"];
    linux["namespaces"].as_array_mut().unwrap().push(json!({ "type": "cgroup" }));
    linux["cgroupsPath"] = "/box".into();
    linux["resources"] = json!({ "memory": { "limit": 64 * MIB }, "pids": { "limit": 30 } });
    bundle.save("hold_memory");
    check(&bundle);
    if guest.long {
        bundle.use_runc();
        check(&bundle);
    }
}

fn check(bundle: &Bundle) {
    bundle.create();
    bundle.oci("update --pids-limit 40 box").ok();
    bundle.oci("start box").ok();
    eventually("the memory is in use", || read("output") == "ready\n");
    let event: Value = serde_json::from_str(&bundle.oci("events --stats box").ok()).unwrap();
    let data = &event["data"];
    let usage = data["memory"]["usage"]["usage"].as_u64().unwrap();
    assert!((20 * MIB..30 * MIB).contains(&usage), "{event}");
    assert_eq!(data["memory"]["usage"]["limit"], 64 * MIB);
    assert_eq!(data["pids"], json!({ "current": 1, "limit": 40 }));
    assert!(data["cpu"]["usage"]["total"].as_u64().unwrap() > 0, "{event}");

    let limits = || bundle.oci("exec box").args(script_args("report_limits")).values();
    bundle.oci("update --memory 48m --cpu-quota 50000 --cpu-period 200000 box").ok();
    limits().assert(&[("memory.max", "50331648"), ("cpu.max", "50000 200000"), ("pids.max", "40")]);
    fs::write(
        "limits.json",
        json!({ "pids": { "limit": -1 }, "cpu": { "quota": -1 } }).to_string(),
    )
    .unwrap();
    bundle.oci("update --resources limits.json box").ok();
    let lifted = limits();
    lifted.assert(&[("memory.max", "50331648"), ("pids.max", "max")]);
    assert!(lifted["cpu.max"].starts_with("max "), "{lifted:?}");
    if !bundle.is_runc() {
        let size = || bundle.oci("exec box").args(script_args("report_vm_size")).values();
        assert_eq!(
            size().number("cpus"),
            std::thread::available_parallelism().unwrap().get() as u64
        );
        bundle.oci("update --memory 600m --cpu-quota 50000 box").ok();
        assert!(size().number("mib") > 600);
        bundle.oci("update --memory 48m box").ok();
        eventually("the VM has shrunk", || size().number("mib") < 300);
    }

    let mut events = bundle.oci("events --interval 200ms box").spawn().unwrap();
    let mut kinds = BufReader::new(events.stdout.take().unwrap()).lines().map(|line| {
        serde_json::from_str::<Value>(&line.unwrap()).unwrap()["type"].as_str().unwrap().to_owned()
    });
    assert_eq!(kinds.next().unwrap(), "stats");
    bundle.oci("exec box").args(script_args("exhaust_memory")).fails(128 + libc::SIGKILL, &[]);
    assert!(kinds.any(|kind| kind == "oom"));
    bundle.oci("delete --force box").ok();
    kinds.for_each(drop);
    assert!(events.wait().unwrap().success());

    // Engines read this file to tell an OOM kill from any other.
    let mut spec = bundle.spec.clone();
    spec["process"]["args"] = json!(script_args("exhaust_memory"));
    fs::write("config.json", spec.to_string()).unwrap();
    run_detached(bundle.oci("run --detach box"));
    eventually("the container has stopped", || bundle.state()["status"] == "stopped");
    assert!(!read("/sys/fs/cgroup/box/memory.events").contains("oom_kill 0"));
    bundle.oci("delete box").ok();
    bundle.assert_no_containers();
    fs::write("config.json", bundle.spec.to_string()).unwrap();
}
