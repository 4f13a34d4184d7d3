//! What a container can't reach of the host, and what an engine reaches of a container. One
//! configuration runs under runc and under `ringlet-oci`, and must give the same results.

use std::fs::{self, File};
use std::os::unix::net::UnixListener;
use std::process::{Command, Stdio};

use ringlet_test_driver::daemon::eventually;
use serde_json::{Value, json};

use super::{Bundle, read};
use crate::support::*;

const MAKE_FILES: &str = "mkdir -p root/srv root/seeded/deep root/private root/opt/locked empty
    mkdir -p data/frozen data/hidden data/masked data/kept fixed/open open tools/below
    for name in data/.env data/socket data/fifo data/zero data/hidden/key data/masked/key root/private/key root/srv/key
    do echo secret > $name; done
    echo seed > root/seeded/deep/file; mkfifo fifo; chmod 750 root/seeded
    ln -s /srv/../opt root/link; echo inside > root/srv/app.conf
    mount -t tmpfs none tools/below; for at in tools tools/below; do cp /bin/busybox $at/true; done
    ln -s true tools/link; mount -t cgroup2 none /sys/fs/cgroup; mount -t tmpfs none /tmp";

/// Defines `try`, which prints its arguments and the end of their output.
const TRY: &str = r#"try() { said=$(eval "$*" 2>&1) || :; said=${said##*
}; printf '%s\n' "$* =>${said:+ ${said##*: }}"; }"#;

/// Each command of the container, and how its output ends.
const IN_THE_CONTAINER: &[(&str, &str)] = &[
    ("cat /data/.env /srv/key; ls /private; ls /data/hidden; ls /data/masked", ""),
    ("head -c 2 /data/zero | xxd -p", "0000"),
    ("cat /data/socket", "No such device or address"),
    ("test -f /data/fifo || echo covered", "covered"),
    ("touch /new", "Read-only file system"),
    ("touch /data/frozen/new", "Read-only file system"),
    ("touch /data/kept/new", "Read-only file system"),
    ("touch /fixed/new", "Read-only file system"),
    ("touch /data/new /fixed/open/new /opt/made/here/new /seeded/new", ""),
    ("/tools/true", "Permission denied"),
    ("/tools/below/true", "Permission denied"),
    ("touch /tools/below/new", "Read-only file system"),
    ("cat /tools/link", "Too many levels of symbolic links"),
    ("ls /tools/below; grep ' /tools/below ' /proc/mounts | grep -o nosuid,nodev", "nosuid,nodev"),
    ("grep ' /alone ' /proc/self/mountinfo | grep -o unbindable", "unbindable"),
    ("echo $(cat /seeded/deep/file; stat -c %a /seeded)", "seed 750"),
    ("fallocate -l 2000000 /seeded/big", "No space left on device"),
];

/// The same for what `exec` has to apply once more.
const FOR_EVERY_COMMAND: &[(&str, &str)] = &[
    ("mknod /seeded/$$ c 1 11 && (: < /seeded/$$) || echo refused", "refused"),
    ("mkdir /data/directory", "Operation not permitted"),
    ("kill -0 $$ && kill -USR1 $$", "Permission denied"),
    ("sh -c sync; echo $?", "159"),
    (
        "echo $(grep -E 'Cap(Prm|Eff)|NoNewPrivs' /proc/self/status | cut -f 2)",
        "0000000008000000 0000000008000000 0",
    ),
    ("echo $(pwd; ulimit -n; cat /sys/fs/cgroup/pids.max)", "/job/here 100 50"),
];

/// The same for the host, where `$P` is the /proc directory of one of the container's processes.
const THROUGH_ITS_ID: &[(&str, &str)] = &[
    ("cat $P/root/srv/app.conf", "inside"),
    ("cat $P/root/data/.env $P/root/srv/key $P/root/private/key", "No such file or directory"),
    (
        "test -s $P/root/srv/key || test -e $P/root/usr || test -e $P/root/../usr || echo none",
        "none",
    ),
    ("echo copied > $P/root/fixed/open/copy; cat open/copy; rm open/copy", "copied"),
    ("touch $P/root/srv/app.conf", "Read-only file system"),
    ("touch $P/root/data/frozen/new", "Read-only file system"),
    ("test $P/cwd -ef $P/root/job/here && echo same", "same"),
    (r"tr '\0' '\n' < $P/environ | grep -vE ^HOME=\|^SHLVL=\|^PWD= | xargs", "PATH=/bin"),
    (r"tr '\0' ' ' < $P/cmdline | grep -o 'sleep 999'", "sleep 999"),
    (
        "for kind in cgroup ipc mnt net pid uts; do test $P/ns/$kind -ef /proc/self/ns/$kind && echo $kind; done",
        "",
    ),
    (
        "for kind in cgroup ipc mnt net pid uts; do test $P/ns/$kind -ef /proc/$(cat pid)/ns/$kind || echo $kind; done",
        "",
    ),
    ("for file in $P/fd/*; do test -d $file && echo $file; done", ""),
    ("nsenter --uts=$P/ns/uts hostname", "box"),
    (r"tr '\0' ' ' < $P/root/proc/1/cmdline | grep -o 'sleep 999'", "sleep 999"),
    ("cut -d : -f 3 $P/cgroup", "/it"),
    ("cat /sys/fs/cgroup/it/cpu.idle", "1"),
];

/// What a container that may mount finds under its mounts. Only a VM's host still refuses it.
const WITH_EVERY_RIGHT: &[(&str, &str)] = &[
    ("mount -o remount,rw /; touch /new", "Read-only file system"),
    ("umount /data/frozen; touch /data/frozen/new", "Read-only file system"),
    ("mount -o remount,bind,rw /data/kept; touch /data/kept/new", "Read-only file system"),
    ("mount -o remount,bind,rw /fixed; touch /fixed/new", "Read-only file system"),
    (
        "for file in /data/.env /data/socket /data/fifo /srv/key; do umount $file; cat $file; done",
        "",
    ),
    ("for at in /data/hidden /data/masked /private; do umount $at; ls $at; done", ""),
    ("echo max > /sys/fs/cgroup/pids.max", "Operation not permitted"),
];

/// A script of the `checks`, and what it must print.
fn script_of(checks: &[(&str, &str)]) -> (String, String) {
    let (mut script, mut expected) = (format!("{TRY}\n"), String::new());
    for (command, end) in checks {
        script += &format!("try '{}'\n", command.replace('\'', r"'\''"));
        expected += format!("{command} => {end}").trim_end();
        expected += "\n";
    }
    (script, expected)
}

#[track_caller]
fn assert_lines(runtime: &str, found: &str, expected: &str) {
    let wrong =
        Vec::from_iter(found.lines().filter(|line| !expected.lines().any(|right| right == *line)));
    assert!(found == expected, "under {runtime}, these are wrong: {wrong:#?}\nof:\n{found}");
}

fn configure(spec: &mut Value) {
    let bind = |source: &str, target: &str, options: &str| {
        let options = Vec::from_iter(options.split(','));
        json!({ "type": "bind", "source": source, "destination": target, "options": options })
    };
    let mounts = spec["mounts"].as_array_mut().unwrap();
    // As under podman, this comes before /proc.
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
    (spec["hostname"], spec["root"]["readonly"]) = ("box".into(), true.into());
    let set = json!(["CAP_MKNOD"]);
    let process = &mut spec["process"];
    process["cwd"] = "/job/here".into();
    process["capabilities"] = json!({ "bounding": set, "permitted": set, "effective": set });
    process["rlimits"] = json!([{ "type": "RLIMIT_NOFILE", "soft": 100, "hard": 100 }]);
    let linux = &mut spec["linux"];
    linux["namespaces"].as_array_mut().unwrap().push(json!({ "type": "cgroup" }));
    linux["cgroupsPath"] = "/it".into();
    linux["maskedPaths"] = json!(["/private", "/srv/key", "/data/masked", "/absent"]);
    linux["readonlyPaths"] = json!(["/data/kept", "/absent"]);
    linux["resources"] = json!({ "devices": [{ "allow": false, "access": "rwm" }], "unified": { "pids.max": "50", "cpu.idle": "1" } });
    let usr1 = json!([{ "index": 1, "op": "SCMP_CMP_EQ", "value": libc::SIGUSR1 }]);
    linux["seccomp"] = json!({ "defaultAction": "SCMP_ACT_ALLOW", "syscalls": [
        { "names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO" },
        { "names": ["kill"], "action": "SCMP_ACT_ERRNO", "errnoRet": libc::EACCES, "args": usr1 },
        { "names": ["sync"], "action": "SCMP_ACT_KILL_PROCESS" },
    ] });
}

/// Runs a command that leaves a process behind, whose output goes to the file `output`.
fn detach(mut command: Command) {
    let output = File::create("output").unwrap();
    let status =
        command.stdin(Stdio::null()).stdout(output.try_clone().unwrap()).stderr(output).status();
    assert!(status.unwrap().success(), "{}", read("output"));
}

pub fn restrictions_hold_and_a_pid_leads_to_the_container(guest: &Guest) {
    let mut bundle = Bundle::new(guest);
    host(MAKE_FILES);
    let _socket = UnixListener::bind("socket").unwrap();
    configure(&mut bundle.spec);
    let (inside, expected) = script_of(&[IN_THE_CONTAINER, FOR_EVERY_COMMAND].concat());
    bundle.save(&format!("set +e; {inside} echo end; exec sleep 999"));

    // ringlet-oci goes first, so that it makes the mount points in the read-only root itself.
    for runtime in ["ringlet-oci", "runc"] {
        let oci = |line: &str| match runtime {
            "runc" => {
                let mut runc = piped("runc");
                runc.args(["--root", "state"]).args(line.split(' '));
                runc
            }
            _ => bundle.oci(&format!("--log log {line}")),
        };
        detach(oci("run --detach --pid-file pid it"));
        eventually("the checks have run", || read("output").ends_with("end\n"));
        assert_lines(runtime, &read("output"), &format!("{expected}end\n"));
        let (inside, expected) = script_of(FOR_EVERY_COMMAND);
        assert_lines(runtime, &oci("exec it sh -c").arg(inside).ok(), &expected);

        detach(oci("exec --detach --pid-file exec-pid it busybox sleep 999"));
        let (outside, expected) = script_of(THROUGH_ITS_ID);
        for file in ["pid", "exec-pid"] {
            let found = host(&format!("set +e; P=/proc/{}; {outside}", read(file)));
            assert_lines(runtime, &found, &expected);
        }
        if runtime != "runc" {
            check_the_hosts_part(&bundle);
        }
        // An engine may kill by the id alone.
        host("kill -9 $(cat pid)");
        eventually("it has stopped", || oci("state it").ok().contains("stopped"));
        oci("delete it").ok();
        assert_eq!(host("ls state; ls /sys/fs/cgroup | grep -x it || true"), "");
    }
}

fn check_the_hosts_part(bundle: &Bundle) {
    let (script, expected) = script_of(WITH_EVERY_RIGHT);
    let set = json!(["CAP_SYS_ADMIN"]);
    let mut process = json!({
        "cwd": "/", "env": ["PATH=/bin"], "args": ["sh", "-c", script],
        "capabilities": { "bounding": set, "permitted": set, "effective": set },
    });
    fs::write("process.json", process.to_string()).unwrap();
    assert_lines("ringlet-oci", &bundle.oci("exec --process process.json it").ok(), &expected);
    process["ioPriority"] = json!({ "class": "IOPRIO_CLASS_IDLE" });
    fs::write("process.json", process.to_string()).unwrap();
    bundle.oci("exec --process process.json it").fails(1, &["can't enforce process.ioPriority"]);

    let (script, expected) = script_of(&[
        ("nsenter --mount=$P/ns/mnt /bin/sh -c true", "Permission denied"),
        ("echo $(ls $P/root/proc)", "1 stat"),
        ("cat $P/root/proc/1/exe", "Too many levels of symbolic links"),
        ("cat $P/root/seeded/*exec-and-tar", "Invalid argument"),
        ("touch $P/root/seeded/lost", "Read-only file system"),
    ]);
    assert_lines("ringlet-oci", &host(&format!("set +e; P=/proc/$(cat pid); {script}")), &expected);
}

/// No container starts without a restriction that it asks for.
pub fn check_refusals(bundle: &Bundle) {
    let bind =
        |option| json!([{ "source": "root", "destination": "/v", "options": ["bind", option] }]);
    let seccomp = |entry| json!({ "defaultAction": "SCMP_ACT_ALLOW", "syscalls": [entry] });
    let range = json!([{ "containerID": 0, "hostID": 1, "size": 1 }]);
    for (field, value, words) in [
        ("mounts", bind("rnoexe"), "no option \"rnoexe\""),
        ("mounts", bind("size=1k"), "no option \"size=1k\""),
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
        ("linux.rootfsPropagation", json!("unbindable"), "linux.rootfsPropagation"),
        ("linux.namespaces", json!([{ "type": "user" }]), "needs linux.uidMappings"),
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
        spec["process"]["terminal"] = false.into();
        *field.split('.').fold(&mut spec, |part, name| &mut part[name]) = value;
        fs::write("config.json", spec.to_string()).unwrap();
        bundle.oci("run it").fails(1, &[words]);
    }
}
