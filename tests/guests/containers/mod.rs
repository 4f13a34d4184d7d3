//! `ringlet-oci`, driven as engines do.

pub mod engines;
mod isolation;

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use isolation::restrictions_hold_and_a_pid_leads_to_the_container;
use ringlet_test_driver::daemon::eventually;
use serde_json::{Value, json};

use crate::support::*;
use crate::terminal;

crate::scenarios! {
    a_container_gets_what_its_configuration_says {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Private,
    }
    restrictions_hold_and_a_pid_leads_to_the_container {
        kernels: [Ringlet], rings: [Packed], host: Private,
    }
    each_verb_works_in_its_state_and_hooks_run { kernels: [Ringlet], rings: [Packed], host: Any }
    the_hosts_network_leads_out_and_ids_are_mapped {
        kernels: [Ringlet], rings: [Packed], host: Private,
    }
    terminals_and_failures_reach_the_caller { kernels: [Ringlet], rings: [Packed], host: Any }
    an_ordinary_user_runs_commands_daemons_and_containers {
        kernels: [Ringlet], rings: [Packed], host: Private,
    }
}

pub const OCI: &str = env!("CARGO_BIN_EXE_ringlet-oci");

/// Makes the directory `root`.
pub const MAKE_ROOT: &str =
    "mkdir -p root/bin root/etc root/tmp; chmod 1777 root/tmp; cp /bin/busybox root/bin
    ln -s busybox root/bin/sh; echo 'user:x:1000:1000::/home/user:/bin/sh' > root/etc/passwd";

/// The working directory, as a bundle.
struct Bundle {
    program: PathBuf,
    kernel: PathBuf,
    spec: Value,
}

impl Bundle {
    fn new(guest: &Guest) -> Self {
        host(MAKE_ROOT);
        let mount = |kind, at| json!({ "type": kind, "source": kind, "destination": at });
        let namespaces = ["pid", "ipc", "uts", "mount", "network"].map(|it| json!({ "type": it }));
        let spec = json!({
            "ociVersion": "1.0.2",
            "root": { "path": "root" },
            "process": { "cwd": "/", "env": ["PATH=/bin"] },
            "mounts": [mount("proc", "/proc"), mount("tmpfs", "/dev"), mount("devpts", "/dev/pts"), mount("sysfs", "/sys"), mount("cgroup", "/sys/fs/cgroup")],
            "annotations": { "ringlet.memory-mib": "256" },
            "linux": { "namespaces": namespaces },
        });
        Self { program: in_memory(OCI), kernel: guest.kernel.clone(), spec }
    }

    fn oci(&self, line: &str) -> Command {
        let mut command = piped(&self.program);
        command
            .args(["--root", "state", "--kernel"])
            .arg(&self.kernel)
            .args(line.split_whitespace());
        command
    }

    fn save(&mut self, script: &str) -> &Self {
        self.spec["process"]["args"] = json!(["sh", "-ec", script]);
        fs::write("config.json", self.spec.to_string()).unwrap();
        self
    }

    fn state(&self) -> Value {
        serde_json::from_str(&self.oci("state it").ok()).unwrap()
    }

    /// The container's output goes to the file `output`.
    fn create(&self) {
        let output = File::create("output").unwrap();
        let mut create = self.oci("create --pid-file pid it");
        let status =
            create.stdin(Stdio::null()).stdout(output.try_clone().unwrap()).stderr(output).status();
        assert!(status.unwrap().success(), "{}", read("output"));
    }
}

fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap()
}

fn a_container_gets_what_its_configuration_says(guest: &Guest) {
    let mut bundle = Bundle::new(guest);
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
    (spec["hostname"], spec["root"]["readonly"], spec["annotations"]) =
        ("box".into(), true.into(), json!({ "ringlet.cpus": "2" }));
    spec["mounts"].as_array_mut().unwrap().extend([
        json!({ "source": "volume", "destination": "/data", "options": ["rbind", "rshared"] }),
        json!({ "source": "file", "destination": "/etc/file", "options": ["bind", "ro"] }),
        json!({ "source": "/dev/kvm", "destination": "/device", "type": "bind" }),
    ]);
    let linux = &mut spec["linux"];
    linux["resources"] = json!({ "memory": { "limit": 64 << 20 }, "cpu": { "quota": 150_000 }, "pids": { "limit": 30 } });
    // /dev/kmsg may be written, if the guest's kernel can tell devices apart, but never read.
    linux["resources"]["devices"] = json!([{ "allow": false }, { "allow": true, "type": "c", "major": 1, "minor": 11, "access": "w" }]);
    linux["seccomp"] = json!({ "defaultAction": "SCMP_ACT_LOG" });
    linux["sysctl"] = json!({ "net.core.somaxconn": "77" });
    (linux["maskedPaths"], linux["readonlyPaths"]) =
        (json!(["/proc/version"]), json!(["/proc/sys"]));
    let script = r#"exec 2>&1; echo $$ $(id -u; id -G; hostname; pwd; umask; nproc; ulimit -n; ulimit -Hn) "$TEXT" $HOME
        echo $(grep -E '^(CapEff|CapBnd|NoNewPrivs|Seccomp):' /proc/self/status | cut -f 2)
        cd /sys/fs/cgroup; echo $(cat memory.max cpu.max pids.max /proc/sys/net/core/somaxconn /proc/version /etc/file)
        cat > /data/input; touch /tmp/new || true; grep -c '/proc/sys proc ro' /proc/mounts
        mknod /dev/log c 1 11; for way in '<' '>'; do sh -c ": $way /dev/log" 2> /dev/null && echo "$way"; done || true
        dd if=/dev/zero of=/dev/null bs=100M count=1 & wait $! 2> /dev/null || exit"#;
    let output = bundle.save(script).oci("run it").feed(b"piped");
    let allowed = if guest.is_patched() { "" } else { ">\n" };
    let expected = format!(
        "1 1000 1001 7 box /data 0027 2 100 200 a b=$c /home/user\n0000000008200400 0000000008200400 1 2\n\
        67108864 150000 100000 30 77 given\ntouch: /tmp/new: Read-only file system\n1\n{allowed}"
    );
    let warnings = text(&output.stderr);
    assert_eq!((text(&output.stdout), output.status.code()), (&*expected, Some(137)), "{warnings}");
    for name in ["ignoring process.apparmorProfile,", "rshared for /data", "/dev/kvm"] {
        assert!(warnings.contains(name) && warnings.lines().count() == 3, "{warnings}");
    }
    assert_eq!(
        host("stat -c '%u %g %a' volume/input; cat volume/input; ls state"),
        "1000 1001 640\npiped"
    );
}

fn each_verb_works_in_its_state_and_hooks_run(guest: &Guest) {
    let mut bundle = Bundle::new(guest);
    let kinds = ["prestart", "createRuntime", "createContainer", "poststart", "poststop"];
    for kind in kinds {
        let script = "echo $0 $WORD $(grep -o 'status.:.[a-z]*' | cut -c 10-) >> hooks";
        bundle.spec["hooks"][kind] =
            json!([{ "path": "/bin/sh", "args": ["sh", "-c", script, kind], "env": ["WORD=is"] }]);
    }
    bundle
        .save("trap 'echo leaving; exit 9' TERM; echo ready; while :; do sleep 1 & wait; done")
        .create();
    let state = bundle.state();
    assert_eq!(json!([state["status"], state["pid"].to_string()]), json!(["created", read("pid")]));
    bundle.oci("create it").fails(1, &["exists already"]);
    bundle.oci("exec it true").fails(1, &["is created"]);
    bundle.oci("start it").ok();
    eventually("the command runs", || read("output") == "ready\n");
    for verb in ["start", "delete", "resume"] {
        bundle.oci(&format!("{verb} it")).fails(1, &["is running"]);
    }
    assert_eq!(bundle.oci("ps --format json it").ok(), format!("[{}]\n", read("pid")));
    assert!(bundle.oci("ps it").ok().contains("sh -ec trap"));

    let script = "cat; echo $(id -u) $A $PWD $(head -c 2 /proc/1/cmdline) >&2; exit 4";
    let output =
        bundle.oci("exec --user 5 --env A=b --cwd /tmp it sh -c").arg(script).feed(b"input");
    assert_eq!(
        (text(&output.stdout), text(&output.stderr), output.status.code()),
        ("input", "5 b /tmp sh\n", Some(4))
    );
    bundle.oci("exec it missing").fails(1, &["can't run missing: No such file"]);
    let mut sleeper = bundle.oci("exec it sh -c").arg("echo; exec sleep 999").spawn().unwrap();
    read_until(sleeper.stdout.as_mut().unwrap(), "\n");
    signal(&sleeper, rustix::process::Signal::TERM);
    assert_eq!(sleeper.wait().unwrap().code(), Some(128 + 15));

    bundle.oci("pause it").ok();
    assert_eq!(bundle.state()["status"], "paused");
    bundle.oci("resume it").ok();
    bundle.oci("kill it").ok();
    eventually("it has stopped", || bundle.state()["status"] == "stopped");
    bundle.oci("kill it KILL").fails(1, &["container not running"]);
    bundle.oci("delete it").ok();
    bundle.oci("state it").fails(1, &["does not exist"]);
    let states = ["creating", "creating", "creating", "running", "stopped"];
    let hooks: String =
        kinds.iter().zip(states).map(|(kind, state)| format!("{kind} is {state}\n")).collect();
    assert_eq!((read("hooks"), read("output")), (hooks, "ready\nleaving\n".into()));

    // Neither a paused container nor a pod's placeholder is any harder to kill.
    for (is_pod, steps) in [
        (false, "start it,pause it,kill it sigkill"),
        (true, "start it,kill it 15"),
        (false, "kill it 9"),
        (false, "kill it TERM"),
    ] {
        bundle.spec["annotations"]["io.kubernetes.cri.container-type"] =
            if is_pod { "sandbox" } else { "container" }.into();
        bundle.save("sleep 999").create();
        steps.split(',').for_each(|step| drop(bundle.oci(step).ok()));
        eventually("it has stopped", || bundle.state()["status"] == "stopped");
        bundle.oci("delete it").ok();
    }

    for (hook, words) in
        [("echo cause; exit 1", "exit status: 1: cause"), ("exec sleep 999", "more than its 5 s")]
    {
        bundle.spec["hooks"] = json!({ "createRuntime": [{ "path": "/bin/sh", "args": ["sh", "-c", hook], "timeout": 5 }] });
        bundle
            .save("true")
            .oci("--log log --log-format json create it")
            .fails(1, &["createRuntime hook", words]);
        let last: Value = serde_json::from_str(read("log").lines().last().unwrap()).unwrap();
        assert!(
            last["level"] == "error" && last["msg"].as_str().unwrap().contains(words),
            "{last}"
        );
    }
    assert_eq!(host("ls state"), "");
}

fn the_hosts_network_leads_out_and_ids_are_mapped(guest: &Guest) {
    let mut bundle = Bundle::new(guest);
    host(
        "chown -R 100000:200000 root; mount -t tmpfs none /sys/fs/cgroup
        mkdir /sys/fs/cgroup/cpu; mount -t cgroup -o cpu none /sys/fs/cgroup/cpu",
    );
    let look = "cd /proc/$(cat pid); echo $(cat uid_map gid_map; grep Uid status; grep cpu: cgroup | cut -d : -f 3
        cat /sys/fs/cgroup/cpu/*/*/*/cpu.shares; stat -c %u root/work) > root/tmp/draft; mv root/tmp/draft root/tmp/seen";
    bundle.spec["hooks"]["poststart"] = json!([{ "path": "/bin/sh", "args": ["sh", "-c", look] }]);
    bundle.spec["process"]["cwd"] = "/work".into();
    let linux = &mut bundle.spec["linux"];
    linux["namespaces"].as_array_mut().unwrap().retain(|it| it["type"] != "network");
    linux["uidMappings"] = json!([{ "containerID": 0, "hostID": 100_000, "size": 1000 }]);
    linux["gidMappings"] = json!([{ "containerID": 0, "hostID": 200_000, "size": 1000 }]);
    linux["resources"] = json!({ "cpu": { "cpus": "0", "shares": 77 } });
    linux["cgroupsPath"] = "a-b.slice:test:it".into();
    bundle.save("stat -c '%u %g' /bin; nproc; nc 192.0.2.1 7000 -e /bin/sh -c 'head -n 1 > /made'; cat /made
        until [ -e /tmp/seen ]; do sleep 0.1; done; cat /tmp/seen");
    let serve = "ip link set lo up; ip address add 192.0.2.1/32 dev lo
        socat TCP-LISTEN:7000 SYSTEM:'echo outside' > /dev/null 2>&1 & exec \"$@\"";
    let run = bundle.oci("--systemd-cgroup run --pid-file pid it");
    let mut isolated = piped("unshare");
    isolated.args(["--net", "sh", "-ec", serve, "sh"]).arg(run.get_program()).args(run.get_args());
    let output = isolated.feed(b"");
    let warning = text(&output.stderr);
    let seen = "0 100000 1000 0 200000 1000 Uid: 100000 100000 100000 100000 \
        /a.slice/a-b.slice/test-it.scope 77 100000";
    assert_eq!(text(&output.stdout), format!("0 0\n1\noutside\n{seen}\n"), "{warning}");
    assert!(warning.contains("ignoring the shared network namespace"), "{warning}");
    assert_eq!(host("stat -c '%u %g' root/made"), "100000 200000\n");
}

fn terminals_and_failures_reach_the_caller(guest: &Guest) {
    let mut bundle = Bundle::new(guest);
    // Process 1 of a container ignores Ctrl-C.
    let script = r#"trap 'exit 130' INT; sh -ec "$CONVERSATION""#;
    let process = &mut bundle.spec["process"];
    process["env"] =
        json!(["PATH=/bin", "TERM=vt-test", format!("CONVERSATION={}", terminal::CONVERSATION)]);
    process["terminal"] = true.into();
    bundle.save(script).oci("create it").fails(1, &["needs --console-socket"]);
    terminal::check_conversation(&bundle.oci("run it"));

    for (field, value, status, words) in [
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
        spec["process"]["terminal"] = false.into();
        *spec.pointer_mut(field).unwrap() = value;
        fs::write("config.json", format!("\u{feff}{spec:#}")).unwrap();
        bundle.oci("run it").fails(status, &[words]);
    }
    isolation::check_refusals(&bundle);
    bundle.oci("run ../it").fails(2, &["letters, digits"]);
    assert_eq!(host("ls state"), "");
    let features: Value = serde_json::from_str(&bundle.oci("features").ok()).unwrap();
    assert_eq!(features["linux"]["capabilities"][21], "CAP_SYS_ADMIN");
}

fn an_ordinary_user_runs_commands_daemons_and_containers(guest: &Guest) {
    Bundle::new(guest).save("sleep 999");
    crate::own_init::make_initramfs(guest, "mount -t virtiofs root /mnt; touch /mnt/tmp/served");
    for program in [FS_DAEMON, guest.program.to_str().unwrap(), guest.kernel.to_str().unwrap()] {
        in_memory(program);
    }
    host("chgrp 77 /dev/kvm; chmod 660 /dev/kvm; chmod 755 ..; chown -R 1000:1000 .");
    let script = "export XDG_RUNTIME_DIR=$PWD/run; ./ringlet-oci --kernel vmlinux run --detach --pid-file pid it
        cmp /proc/$(cat pid)/root/etc/passwd root/etc/passwd; ./ringlet-oci exec it sh -c 'id -u; touch /tmp/made'
        ./ringlet-oci delete --force it
        ./ringlet run --kernel vmlinux --root root --share root/tmp:/s -- sh -c 'touch /s/shared'
        ./ringlet-vhost-fs --socket-path fs --shared-dir root &
        ./ringlet vm --kernel vmlinux --initramfs initramfs --api-socket api --fs tag=root,socket=fs \
            --cmdline 'console=hvc0 loglevel=0 pci=noearly'
        kill $!; wait; cd root/tmp; stat -c '%u %n' *";
    let report = piped("setpriv")
        .args(["--reuid=1000", "--regid=1000", "--groups=77", "sh", "-ec", script])
        .ok();
    assert_eq!(report, "0\n1000 made\n1000 served\n1000 shared\n");
}
