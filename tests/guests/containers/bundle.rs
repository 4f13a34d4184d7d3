//! An OCI bundle in the working directory, whose root has BusyBox and a test script.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::support::*;

pub const RINGLET_OCI: &str = env!("CARGO_BIN_EXE_ringlet-oci");

const SH: Script = Script::new(include_str!("bundle.sh"));

/// Makes the directory `root`. In a container, `sh -e /test.sh FUNCTION` runs a function of `script`.
pub fn make_root(script: Script) {
    host(&SH.call("make_root"));
    fs::write("root/test.sh", script.call(r#""$@""#)).unwrap();
}

/// Lets a private host's kernel load its modules, through the script `modprobe`. This covers /run.
pub fn enable_modules() {
    let modules = host_kernel_tree().display().to_string();
    host(&SH.call(&format!("enable_modules '{modules}'")));
}

/// The arguments that run a function of the test script in a container.
pub fn script_args(function: &str) -> [&str; 4] {
    ["sh", "-e", "/test.sh", function]
}

pub fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap()
}

/// Runs a command that leaves a process behind, whose output goes to the file `output`.
pub fn run_detached(mut command: Command) {
    let output = File::create("output").unwrap();
    command.stdin(Stdio::null()).stdout(output.try_clone().unwrap()).stderr(output);
    assert!(command.status().unwrap().success(), "{}", read("output"));
}

/// Tests name their container `box`.
pub struct Bundle {
    program: PathBuf,
    kernel: PathBuf,
    pub spec: Value,
}

impl Bundle {
    pub fn new(guest: &Guest, script: Script) -> Self {
        make_root(script);
        let mounts = [
            ("proc", "/proc"),
            ("tmpfs", "/dev"),
            ("devpts", "/dev/pts"),
            ("sysfs", "/sys"),
            ("cgroup", "/sys/fs/cgroup"),
        ]
        .map(|(kind, target)| json!({ "type": kind, "source": kind, "destination": target }));
        let namespaces =
            ["pid", "ipc", "uts", "mount", "network"].map(|kind| json!({ "type": kind }));
        let spec = json!({
            "ociVersion": "1.0.2",
            "root": { "path": "root" },
            "process": { "cwd": "/", "env": ["PATH=/bin"] },
            "mounts": mounts,
            "annotations": { "ringlet.memory-mib": "256" },
            "linux": { "namespaces": namespaces },
        });
        Self { program: in_memory(RINGLET_OCI), kernel: guest.kernel.clone(), spec }
    }

    /// Has [`oci`](Self::oci) run the reference from now on.
    pub fn use_runc(&mut self) {
        eprintln!("the same under runc");
        self.program = "runc".into();
    }

    pub fn is_runc(&self) -> bool {
        self.program.as_os_str() == "runc"
    }

    /// `ringlet-oci` with the words of `line`.
    pub fn oci(&self, line: &str) -> Command {
        let mut command = piped(&self.program);
        command.args(["--root", "state"]);
        if !self.is_runc() {
            command.arg("--kernel").arg(&self.kernel);
        }
        command.args(line.split_whitespace());
        command
    }

    /// Writes `config.json`, with a function of the test script as the init process.
    pub fn save(&mut self, function: &str) -> &Self {
        self.spec["process"]["args"] = json!(script_args(function));
        fs::write("config.json", self.spec.to_string()).unwrap();
        self
    }

    pub fn state(&self) -> Value {
        serde_json::from_str(&self.oci("state box").ok()).unwrap()
    }

    /// The container's output goes to the file `output`, and its PID to the file `pid`.
    pub fn create(&self) {
        run_detached(self.oci("create --pid-file pid box"));
    }

    #[track_caller]
    pub fn assert_no_containers(&self) {
        assert_eq!(host("ls state"), "");
    }
}
