//! What a container can't reach on the host, and what an engine finds of a container. The long form
//! runs the same configuration under runc too, which must give the same results.

use std::fs;
use std::os::unix::net::UnixListener;

use ringlet_test_driver::daemon::eventually;
use serde_json::{Value, json};

use super::bundle::{Bundle, read, run_detached, script_args};
use crate::support::*;

const SH: Script = Script::new(include_str!("isolation.sh"));

const EROFS: &str = "Read-only file system";
const EACCES: &str = "Permission denied";
const EPERM: &str = "Operation not permitted";
const ELOOP: &str = "Too many levels of symbolic links";

const READ_ONLY: &[(&str, &str)] = &[
    ("write_root", EROFS),
    ("write_nested_ro_volume", EROFS),
    ("write_read_only_path", EROFS),
    ("write_ro_volume", EROFS),
];

const MOUNTS: &[(&str, &str)] = &[
    ("masked_files", ""),
    ("masked_private", ""),
    ("masked_hidden", ""),
    ("masked_masked", ""),
    ("bound_zero", "0000"),
    ("bound_socket", "No such device or address"),
    ("fifo_target_is_visible", "no"),
    ("write_writable", ""),
    ("run_noexec", EACCES),
    ("run_noexec_submount", EACCES),
    ("write_submount", EROFS),
    ("follow_symlink", ELOOP),
    ("submount_flags", "nosuid,nodev"),
    ("propagation", "unbindable"),
    ("root_propagation", "unbindable"),
    ("order", "/dev /dev/pts"),
    ("copied_up", "seed"),
    ("copied_up_mode", "750"),
    ("exceed_tmpfs", "No space left on device"),
];

const PROCESS: &[(&str, &str)] = &[
    ("open_denied_device", "no"),
    ("denied_syscall", EPERM),
    ("allowed_argument", "yes"),
    ("denied_argument", EACCES),
    // 128 + SIGSYS.
    ("killing_syscall", "159"),
    ("CapPrm", "0000000008000000"),
    ("CapEff", "0000000008000000"),
    ("NoNewPrivs", "0"),
    ("cwd", "/job/here"),
    ("open_files", "100"),
    ("pids_max", "50"),
];

const THROUGH_PROC: &[(&str, &str)] = &[
    ("file", "inside"),
    ("masked_by_bind", ""),
    ("masked_directory", "No such file or directory"),
    ("masked_file_has_data", "no"),
    ("host_root_is_visible", "no"),
    ("host_root_is_above", "no"),
    ("copied_into_volume", "copied"),
    ("write_root", EROFS),
    ("write_nested_ro_volume", EROFS),
    ("has_cwd", "yes"),
    ("environment", "PATH=/bin"),
    ("shared_with_host", ""),
    ("shared_with_init", "cgroup ipc mnt net pid uts "),
    ("open_directories", ""),
    ("hostname", "box"),
    ("cgroup", "/box"),
    ("cpu_idle", "1"),
];

fn configure(spec: &mut Value) {
    let bind = |source: &str, target: &str, options: &str| {
        let options = Vec::from_iter(options.split(','));
        json!({ "type": "bind", "source": source, "destination": target, "options": options })
    };
    let mounts = spec["mounts"].as_array_mut().unwrap();
    // podman puts such a tmpfs before /proc too.
    let options = ["tmpcopyup", "size=1m"];
    mounts.insert(
        0,
        json!({ "type": "tmpfs", "source": "tmpfs", "destination": "/seeded", "options": options }),
    );
    mounts.extend([
        bind("data", "/data", "rbind"),
        bind("data/frozen", "/data/frozen", "rbind,ro"),
        bind("empty", "/data/hidden", "rbind"),
        bind("/dev/null", "/data/.env", "rbind"),
        bind("/dev/zero", "/data/zero", "rbind"),
        bind("socket", "/data/socket", "rbind"),
        bind("fifo", "/data/fifo", "rbind"),
        bind("fixed", "/fixed", "rbind,ro"),
        bind("open", "/fixed/open", "rbind,rw"),
        bind("open", "/link/made/here", "rbind"),
        bind("empty", "/alone", "rbind,runbindable"),
        bind("tools", "/tools", "rbind,rro,rnoexec,rnosuid,rnodev,rnosymfollow"),
    ]);
    spec["hostname"] = "box".into();
    spec["root"]["readonly"] = true.into();
    let set = json!(["CAP_MKNOD"]);
    let process = &mut spec["process"];
    process["cwd"] = "/job/here".into();
    process["capabilities"] = json!({ "bounding": set, "permitted": set, "effective": set });
    process["rlimits"] = json!([{ "type": "RLIMIT_NOFILE", "soft": 100, "hard": 100 }]);
    let linux = &mut spec["linux"];
    linux["namespaces"].as_array_mut().unwrap().push(json!({ "type": "cgroup" }));
    linux["cgroupsPath"] = "/box".into();
    linux["rootfsPropagation"] = "unbindable".into();
    linux["maskedPaths"] = json!(["/private", "/srv/key", "/data/masked", "/absent"]);
    linux["readonlyPaths"] = json!(["/data/kept", "/absent"]);
    linux["resources"] = json!({
        "devices": [{ "allow": false, "access": "rwm" }],
        "unified": { "pids.max": "50", "cpu.idle": "1" },
    });
    let usr1 = json!([{ "index": 1, "op": "SCMP_CMP_EQ", "value": libc::SIGUSR1 }]);
    linux["seccomp"] = json!({ "defaultAction": "SCMP_ACT_ALLOW", "syscalls": [
        { "names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO" },
        { "names": ["kill"], "action": "SCMP_ACT_ERRNO", "errnoRet": libc::EACCES, "args": usr1 },
        { "names": ["sync"], "action": "SCMP_ACT_KILL_PROCESS" },
    ] });
}

pub fn restrictions_hold_and_a_pid_leads_to_the_container(guest: &Guest) {
    let mut bundle = Bundle::new(guest, SH);
    host(&SH.call("make_files"));
    let _socket = UnixListener::bind("socket").unwrap();
    configure(&mut bundle.spec);
    bundle.save("init");

    // ringlet-oci goes first, so that it has to create the mount points in the read-only root.
    check_runtime(&bundle, false);
    if guest.long {
        check_runtime(&bundle, true);
    }
}

fn check_runtime(bundle: &Bundle, is_runc: bool) {
    eprintln!("is_runc: {is_runc}");
    let oci = |line: &str| {
        if !is_runc {
            return bundle.oci(&format!("--log log {line}"));
        }
        let mut runc = piped("runc");
        runc.args(["--root", "state"]).args(line.split(' '));
        runc
    };
    run_detached(oci("run --detach --pid-file pid box"));
    eventually("the probes have run", || read("output").ends_with("finished=yes\n"));
    Values::parse(&read("output")).assert(&[READ_ONLY, MOUNTS, PROCESS].concat());
    oci("exec box").args(script_args("probe_process")).values().assert(PROCESS);

    // A proxy keeps the command line that its process started with, before the script's `exec`.
    let init = if is_runc { "sleep 999" } else { "sh -e /test.sh init" };
    run_detached(oci("exec --detach --pid-file exec-pid box busybox sleep 999"));
    for (pid_file, command_line) in [("pid", init), ("exec-pid", "busybox sleep 999")] {
        let script = SH.call(&format!("probe_through_proc {}", read(pid_file)));
        let values = Values::parse(&host(&script));
        values.assert(THROUGH_PROC);
        values.assert(&[("command_line", command_line), ("init_command_line", init)]);
    }
    if !is_runc {
        check_enforcement_on_the_host(bundle);
        check_thread_limit(bundle);
    }
    // An engine may kill a container by its PID alone.
    host("kill -9 $(cat pid)");
    eventually("the container has stopped", || oci("state box").ok().contains("stopped"));
    oci("delete box").ok();
    bundle.assert_no_containers();
    assert!(!fs::exists("/sys/fs/cgroup/box").unwrap());
}

fn check_enforcement_on_the_host(bundle: &Bundle) {
    let set = json!(["CAP_SYS_ADMIN"]);
    let mut process = json!({
        "cwd": "/", "env": ["PATH=/bin"], "args": script_args("undo_restrictions"),
        "capabilities": { "bounding": set, "permitted": set, "effective": set },
    });
    fs::write("process.json", process.to_string()).unwrap();
    let values = bundle.oci("exec --process process.json box").values();
    values.assert(READ_ONLY);
    values.assert(&[("raise_limit", EPERM)]);
    for name in [".env", "socket", "fifo", "key", "hidden", "masked", "private"] {
        values.assert(&[(&format!("beneath_{name}"), "")]);
    }

    process["ioPriority"] = json!({ "class": "IOPRIO_CLASS_IDLE" });
    fs::write("process.json", process.to_string()).unwrap();
    bundle.oci("exec --process process.json box").fails(1, &["can't enforce process.ioPriority"]);

    Values::parse(&host(&SH.call("probe_view"))).assert(&[
        ("run_guest_file", EACCES),
        ("proc", "1 stat"),
        ("follow_exe", ELOOP),
        ("write_guest_tmpfs", EROFS),
        ("copy_guest_tmpfs", "Invalid argument"),
    ]);
}

/// A monitor that can start no thread refuses `exec`, and still serves `kill`.
fn check_thread_limit(bundle: &Bundle) {
    fs::write("/sys/fs/cgroup/box/pids.max", "1").unwrap();
    bundle.oci("exec box true").fails(1, &["can't start the thread", "pids.max"]);
    bundle.oci("kill box CONT").ok();
    assert_eq!(bundle.state()["status"], "running");
}

/// A restriction that can't be enforced keeps the container from starting.
pub fn check_refusals(bundle: &Bundle) {
    let bind =
        |option| json!([{ "source": "root", "destination": "/v", "options": ["bind", option] }]);
    let seccomp = |entry| json!({ "defaultAction": "SCMP_ACT_ALLOW", "syscalls": [entry] });
    let range = json!([{ "containerID": 0, "hostID": 1, "size": 1 }]);
    for (field, value, message) in [
        ("mounts", bind("rnoexe"), "no option \"rnoexe\""),
        ("mounts", bind("readonly"), "no option \"readonly\""),
        ("mounts", bind("ridmap"), "can't honour the option ridmap"),
        ("mounts", json!([{ "type": "tmpfs", "destination": "/tmp/.." }]), "the container's root"),
        (
            "mounts",
            json!([{ "type": "tmpfs", "destination": "/v", "uidMappings": range }]),
            "mounts[0].uidMappings",
        ),
        ("hooks.startContainer", json!([{ "path": "/bin/true" }]), "hooks.startContainer"),
        ("process.scheduler", json!({ "policy": "SCHED_IDLE" }), "process.scheduler"),
        ("process.execCPUAffinity", json!({ "final": "0" }), "process.execCPUAffinity"),
        ("process.user.uid", json!(u32::MAX), "process.user"),
        ("linux.intelRdt", json!({ "closID": "small" }), "linux.intelRdt"),
        ("linux.rootfsPropagation", json!("public"), "linux.rootfsPropagation"),
        ("linux.namespaces", json!([{ "type": "user" }]), "needs linux.uidMappings"),
        (
            "linux.namespaces",
            json!([{ "type": "ipc", "path": "/proc/self/ns/uts" }]),
            "can't join the ipc namespace",
        ),
        ("linux.resources.memory.kernel", json!(1), "linux.resources.memory.kernel"),
        ("linux.resources.network.classID", json!(1), "linux.resources.network"),
        ("linux.resources.blockIO.weight", json!(10), "needs io.weight"),
        ("linux.resources.devices", json!([{ "type": "x" }]), "a, b or c"),
        (
            "linux.seccomp",
            seccomp(json!({ "names": ["mkdir"], "action": "SCMP_ACT_NOTIFY" })),
            "SCMP_ACT_NOTIFY",
        ),
        (
            "linux.seccomp",
            seccomp(json!({ "names": [], "action": "SCMP_ACT_LOG", "name": "mkdir" })),
            "syscalls[0].name",
        ),
    ] {
        let mut spec = bundle.spec.clone();
        let mut part = &mut spec;
        for name in field.split('.') {
            part = &mut part[name];
        }
        *part = value;
        fs::write("config.json", spec.to_string()).unwrap();
        bundle.oci("run box").fails(1, &[message]);
    }
}
