//! `ringlet-oci` on its own, driven as engines drive it.

mod bundle;
pub mod cri;
pub mod engines;
pub mod groups;
mod isolation;
mod networks;
mod resources;

use std::fs;

use bundle::{Bundle, read, script_args};
use isolation::restrictions_hold_and_a_pid_leads_to_the_container;
use networks::the_guest_follows_its_network_namespace;
use resources::limits_change_and_use_is_reported;
use ringlet_test_driver::daemon::eventually;
use serde_json::{Value, json};

use crate::support::*;
use crate::terminal;

crate::scenarios! {
    a_container_gets_what_its_configuration_says {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Emulated,
    }
    restrictions_hold_and_a_pid_leads_to_the_container {
        kernels: [Ringlet], rings: [Packed], host: Private, long: Long, seconds: 25,
    }
    each_operation_works_in_its_state_and_hooks_run {
        kernels: [Ringlet], rings: [Packed], host: Any, seconds: 15,
    }
    the_hosts_network_leads_out_and_ids_are_mapped {
        kernels: [Ringlet], rings: [Packed], host: Private, seconds: 15,
    }
    the_guest_follows_its_network_namespace {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Private, long: Long, seconds: 30,
    }
    limits_change_and_use_is_reported {
        kernels: [Ringlet], rings: [Packed], host: Private, long: Long, seconds: 25,
    }
    terminals_and_failures_reach_the_caller {
        kernels: [Ringlet], rings: [Packed], host: Any, seconds: 15,
    }
    an_ordinary_user_runs_commands_daemons_and_containers {
        kernels: [Ringlet], rings: [Packed], host: Private, seconds: 20,
    }
    every_thread_limit_gives_a_message {
        kernels: [Ringlet], rings: [Packed], host: Private, quick: [], rest: Exotic, seconds: 40,
    }
}

const SH: Script = Script::new(include_str!("mod.sh"));

fn shell_hook(script: &str) -> Value {
    json!([{ "path": "/bin/sh", "args": ["sh", "-ec", script] }])
}

fn a_container_gets_what_its_configuration_says(guest: &Guest) {
    let mut bundle = Bundle::new(guest, SH);
    host("mkdir -m 777 volume; echo given > file");
    let spec = &mut bundle.spec;
    let set = json!(["CAP_NET_BIND_SERVICE", "CAP_SYS_ADMIN", "CAP_MKNOD"]);
    spec["process"] = json!({
        "cwd": "/data", "env": ["PATH=/bin", "TEXT=a b=$c"], "noNewPrivileges": true,
        "user": { "uid": 1000, "gid": 1001, "additionalGids": [7], "umask": 0o027 },
        "capabilities": { "bounding": set, "permitted": set, "inheritable": set, "ambient": set },
        "rlimits": [{ "type": "RLIMIT_NOFILE", "soft": 100, "hard": 200 }],
        "apparmorProfile": "strict", "selinuxLabel": "",
    });
    spec["hostname"] = "box".into();
    spec["root"]["readonly"] = true.into();
    spec["annotations"] = json!({ "ringlet.cpus": "2" });
    spec["mounts"].as_array_mut().unwrap().extend([
        json!({ "source": "volume", "destination": "/data", "options": ["rbind", "rshared"] }),
        json!({ "source": "file", "destination": "/etc/file", "options": ["bind", "ro"] }),
        json!({ "source": "/dev/kvm", "destination": "/device", "type": "bind" }),
    ]);
    let linux = &mut spec["linux"];
    let write_kmsg = json!({ "allow": true, "type": "c", "major": 1, "minor": 11, "access": "w" });
    linux["resources"] = json!({
        "memory": { "limit": 64 << 20 }, "cpu": { "quota": 150_000 }, "pids": { "limit": 30 },
        "devices": [{ "allow": false }, write_kmsg],
    });
    linux["seccomp"] = json!({ "defaultAction": "SCMP_ACT_LOG" });
    linux["sysctl"] = json!({ "net.core.somaxconn": "77" });
    linux["maskedPaths"] = json!(["/proc/version"]);
    linux["readonlyPaths"] = json!(["/proc/sys"]);

    let output = bundle.save("report_settings_and_exhaust_memory").oci("run box").feed(b"piped");
    let warnings = text(&output.stderr);
    assert_eq!(output.status.code(), Some(128 + libc::SIGKILL), "{output:?}");
    Values::parse(text(&output.stdout)).assert(&[
        ("pid", "1"),
        ("uid", "1000"),
        ("groups", "1001 7"),
        ("hostname", "box"),
        ("cwd", "/data"),
        ("umask", "0027"),
        ("cpus", "2"),
        ("open_files", "100 200"),
        ("text", "a b=$c"),
        ("home", "/home/user"),
        ("CapEff", "0000000008200400"),
        ("CapBnd", "0000000008200400"),
        ("NoNewPrivs", "1"),
        ("Seccomp", "2"),
        ("memory.max", "67108864"),
        ("cpu.max", "150000 100000"),
        ("pids.max", "30"),
        ("sysctl", "77"),
        ("masked", ""),
        ("bound_file", "given"),
        ("read_only_proc_sys", "1"),
        ("write_to_root", "touch: /tmp/new: Read-only file system"),
        ("read_kmsg", "no"),
        ("write_kmsg", "yes"),
    ]);
    assert_eq!(warnings.lines().count(), 3, "{warnings}");
    for warning in ["ignoring process.apparmorProfile,", "rshared for /data", "/dev/kvm"] {
        assert!(warnings.contains(warning), "{warnings}");
    }
    assert_eq!(host("stat -c '%u %g %a' volume/input"), "1000 1001 640\n");
    assert_eq!(read("volume/input"), "piped");
    bundle.assert_no_containers();
}

fn each_operation_works_in_its_state_and_hooks_run(guest: &Guest) {
    let mut bundle = Bundle::new(guest, SH);
    let hooks = [
        ("prestart", "creating"),
        ("createRuntime", "creating"),
        ("createContainer", "creating"),
        ("poststart", "running"),
        ("poststop", "stopped"),
    ];
    for (kind, _) in hooks {
        bundle.spec["hooks"][kind] = shell_hook(&SH.call(&format!("log_hook {kind}")));
        bundle.spec["hooks"][kind][0]["env"] = json!(["WORD=is"]);
    }
    bundle.save("wait_for_sigterm").create();
    let state = bundle.state();
    assert_eq!(state["status"], "created");
    assert_eq!(state["pid"].to_string(), read("pid"));
    bundle.oci("create box").fails(1, &["exists already"]);
    bundle.oci("exec box true").fails(1, &["is created"]);

    bundle.oci("start box").ok();
    eventually("the init process runs", || read("output") == "ready\n");
    for operation in ["start", "delete", "resume"] {
        bundle.oci(&format!("{operation} box")).fails(1, &["is running"]);
    }
    let pids: Vec<u32> = serde_json::from_str(&bundle.oci("ps --format json box").ok()).unwrap();
    assert_eq!(pids[0].to_string(), read("pid"));
    assert!(bundle.oci("ps box").ok().contains("sh -e /test.sh wait_for_sigterm"));
    check_exec(&bundle);

    bundle.oci("pause box").ok();
    assert_eq!(bundle.state()["status"], "paused");
    bundle.oci("resume box").ok();
    bundle.oci("kill box").ok();
    eventually("the container has stopped", || bundle.state()["status"] == "stopped");
    bundle.oci("kill box KILL").fails(1, &["container not running"]);
    bundle.oci("delete box").ok();
    bundle.oci("state box").fails(1, &["does not exist"]);
    assert_eq!(read("output"), "ready\nleaving\n");
    // A comparison of the text checks the order too.
    let expected_log = hooks.map(|(kind, status)| format!("{kind}=is {status}\n"));
    assert_eq!(read("hooks"), expected_log.concat());

    check_kill_in_other_states(&mut bundle);
    check_failing_hooks(&mut bundle);
    bundle.assert_no_containers();
}

fn check_exec(bundle: &Bundle) {
    let mut exec = bundle.oci("exec --user 5 --env A=b --cwd /tmp box");
    let output = exec.args(script_args("report_exec_settings")).feed(b"piped");
    assert_eq!((text(&output.stderr), output.status.code()), ("error\n", Some(4)));
    Values::parse(text(&output.stdout)).assert(&[
        ("input", "piped"),
        ("uid", "5"),
        ("variable", "b"),
        ("cwd", "/tmp"),
        ("init", "sh"),
    ]);
    bundle.oci("exec box missing").fails(1, &["can't run missing: No such file"]);

    let mut idler = bundle.oci("exec box").args(script_args("announce_and_idle")).spawn().unwrap();
    read_until(idler.stdout.as_mut().unwrap(), "\n");
    signal(&idler, rustix::process::Signal::TERM);
    assert_eq!(idler.wait().unwrap().code(), Some(128 + libc::SIGTERM));
}

/// Kills a paused container, a pod's pause container, and containers that were never started.
fn check_kill_in_other_states(bundle: &mut Bundle) {
    for (kind, steps) in [
        ("container", &["start box", "pause box", "kill box sigkill"][..]),
        ("sandbox", &["start box", "kill box 9"]),
        ("container", &["kill box 9"]),
        ("container", &["kill box TERM"]),
    ] {
        bundle.spec["annotations"]["io.kubernetes.cri.container-type"] = kind.into();
        bundle.save("idle").create();
        for step in steps {
            bundle.oci(step).ok();
        }
        eventually("the container has stopped", || bundle.state()["status"] == "stopped");
        bundle.oci("delete box").ok();
    }
}

fn check_failing_hooks(bundle: &mut Bundle) {
    for (script, message) in
        [("echo cause; exit 1", "exit status: 1: cause"), ("exec sleep 999", "more than its 5 s")]
    {
        bundle.spec["hooks"] = json!({ "createRuntime": shell_hook(script) });
        bundle.spec["hooks"]["createRuntime"][0]["timeout"] = 5.into();
        let mut create = bundle.save("idle").oci("--log log --log-format json create box");
        create.fails(1, &["createRuntime hook", message]);
        let entry: Value = serde_json::from_str(read("log").lines().last().unwrap()).unwrap();
        assert_eq!(entry["level"], "error");
        assert!(entry["msg"].as_str().unwrap().contains(message), "{entry}");
    }
}

fn the_hosts_network_leads_out_and_ids_are_mapped(guest: &Guest) {
    let mut bundle = Bundle::new(guest, SH);
    host(&SH.call("prepare_mapped_ids_and_cgroup_v1"));
    bundle.spec["hooks"]["poststart"] = shell_hook(&SH.call("describe_proxy"));
    bundle.spec["process"]["cwd"] = "/work".into();
    let linux = &mut bundle.spec["linux"];
    linux["namespaces"].as_array_mut().unwrap().retain(|namespace| namespace["type"] != "network");
    linux["uidMappings"] = json!([{ "containerID": 0, "hostID": 100_000, "size": 1000 }]);
    linux["gidMappings"] = json!([{ "containerID": 0, "hostID": 200_000, "size": 1000 }]);
    linux["resources"] = json!({ "cpu": { "cpus": "0", "shares": 77 } });
    linux["cgroupsPath"] = "a-b.slice:test:box".into();

    let run = bundle.save("use_network_and_ids").oci("--systemd-cgroup run --pid-file pid box");
    let script = SH.call(r#"with_server "$@""#);
    let output = wrapped(&["unshare", "--net", "sh", "-ec", &script, "sh"], &run).feed(b"");
    let warnings = text(&output.stderr);
    assert!(output.status.success(), "{output:?}");
    assert!(warnings.contains("ignoring the shared network namespace"), "{warnings}");
    Values::parse(text(&output.stdout)).assert(&[
        ("owner", "0 0"),
        ("cpus", "1"),
        ("received", "outside"),
        ("uid_map", "0 100000 1000"),
        ("gid_map", "0 200000 1000"),
        ("proxy_uids", "100000 100000 100000 100000"),
        ("cgroup", "/a.slice/a-b.slice/test-box.scope"),
        ("shares", "77"),
        ("cwd_owner", "100000"),
    ]);
    assert_eq!(host("stat -c '%u %g' root/made"), "100000 200000\n");
}

fn terminals_and_failures_reach_the_caller(guest: &Guest) {
    let mut bundle = Bundle::new(guest, SH);
    let process = &mut bundle.spec["process"];
    process["env"] =
        json!(["PATH=/bin", "TERM=vt-test", format!("CONVERSATION={}", terminal::CONVERSATION)]);
    process["terminal"] = true.into();
    bundle.save("converse").oci("create box").fails(1, &["needs --console-socket"]);
    terminal::check_conversation(&bundle.oci("run box"));

    bundle.spec["process"]["terminal"] = false.into();
    for (field, value, status, message) in [
        ("/process/args", json!(["missing"]), 127, "can't run missing"),
        ("/process/args", json!([]), 1, "process.args is empty"),
        ("/process/env", json!(["A"]), 1, "NAME=VALUE"),
        ("/mounts/0/type", json!("strange"), 1, "can't mount strange at /proc"),
        ("/mounts/0/type", json!("bind"), 1, "/proc: No such file"),
        ("/root/path", json!("missing"), 1, "must be a directory"),
        ("/ociVersion", json!("2.0"), 1, "only 1.x"),
        ("/annotations/ringlet.memory-mib", json!("1G"), 1, "a whole number"),
    ] {
        let mut spec = bundle.spec.clone();
        *spec.pointer_mut(field).unwrap() = value;
        // A byte order mark is accepted.
        fs::write("config.json", format!("\u{feff}{spec:#}")).unwrap();
        bundle.oci("run box").fails(status, &[message]);
    }
    isolation::check_refusals(&bundle);
    bundle.oci("run ../box").fails(2, &["letters, digits"]);
    bundle.assert_no_containers();
    let features: Value = serde_json::from_str(&bundle.oci("features").ok()).unwrap();
    assert_eq!(features["linux"]["capabilities"][21], "CAP_SYS_ADMIN");
}

fn an_ordinary_user_runs_commands_daemons_and_containers(guest: &Guest) {
    Bundle::new(guest, SH).save("idle");
    crate::own_init::make_initramfs(guest, "mount -t virtiofs root /mnt; touch /mnt/tmp/daemon");
    in_memory(FS_DAEMON);
    in_memory(guest.program.to_str().unwrap());
    kernel_in_memory(guest);
    host(&SH.call("prepare_ordinary_user"));
    let mut as_user = piped("setpriv");
    as_user.args(["--reuid=1000", "--regid=1000", "--groups=77", "sh", "-ec"]);
    as_user.arg(SH.call("use_every_program")).values().assert(&[
        ("container_uid", "0"),
        ("container_owner", "1000"),
        ("share_owner", "1000"),
        ("daemon_owner", "1000"),
    ]);
}

/// Raises the limit by one until the container runs, so that each fork and each thread fails once.
fn every_thread_limit_gives_a_message(guest: &Guest) {
    let mut bundle = Bundle::new(guest, SH);
    bundle.save("true");
    host(&SH.call("prepare_pids_cgroup"));
    for limit in 1..60 {
        let script = SH.call(&format!(r#"with_thread_limit {limit} "$@""#));
        let output = wrapped(&["sh", "-ec", &script, "sh"], &bundle.oci("run box")).feed(b"");
        let log = text(&output.stderr);
        assert!(!log.contains("panicked"), "{limit}: {log}");
        bundle.assert_no_containers();
        if output.status.success() {
            return;
        }
        assert!(matches!(output.status.code(), Some(1 | 255)), "{limit}: {output:?}");
        assert!(log.contains("pids.max"), "{limit}: {log}");
    }
    panic!("no limit was high enough");
}
