//! An emulated host with containerd, a pod network and an image.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs};

use ringlet_test_driver::daemon::Daemon;
use rustix::process::{Pid, Signal, pivot_root};
use rustix::thread::UnshareFlags;

use crate::messages::{ImageSpec, ImageStatusRequest, ImageStatusResponse};
use crate::{grpc, wait_for};

const CONTAINERD_CONFIG: &str = include_str!("../../../docs/kubernetes/containerd.toml");

const PROGRAMS: [&str; 9] = [
    "/bin/busybox",
    "/usr/bin/containerd",
    "/usr/bin/containerd-shim-runc-v2",
    "/usr/bin/ctr",
    "/usr/bin/passt",
    "/usr/lib/cni/bridge",
    "/usr/lib/cni/host-local",
    "/usr/lib/cni/loopback",
    "/usr/sbin/runc",
];

pub(crate) const IMAGE: &str = "localhost/image:1";
const PAUSE_IMAGE: &str = "localhost/pause:1";
const KERNEL: &str = "/opt/vmlinux";

/// A runtime, as a pod's RuntimeClass names it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Handler {
    /// The reference.
    Runc,
    /// One VM for each pod.
    Ringlet,
}

impl Handler {
    /// The name in containerd's configuration.
    pub fn name(self) -> &'static str {
        match self {
            Self::Runc => "runc",
            Self::Ringlet => "ringlet",
        }
    }

    /// What the RuntimeClass adds to a pod's memory limit.
    pub(crate) fn overhead_mib(self) -> i64 {
        match self {
            Self::Runc => 0,
            Self::Ringlet => 160,
        }
    }
}

/// What a node is made from, besides Debian's programs.
pub struct Setup<'a> {
    /// The distribution's kernel that the host runs, whose modules are beside it. Other kernels have none.
    pub host_kernel: Option<&'a Path>,
    /// The kernel of Ringlet's pods.
    pub guest_kernel: &'a Path,
    /// Ringlet's shim.
    pub shim: &'a Path,
    /// The image's `/test.sh`, which each container runs.
    pub script: &'a str,
    /// Programs that the image has besides BusyBox.
    pub image_programs: &'a [&'a str],
}

/// The host's containerd, which ends on drop.
pub struct Node {
    containerd: Daemon,
    earlier_processes: Vec<i32>,
}

/// The first of Debian's programs that a node needs, and that isn't installed.
pub fn missing_program() -> Option<&'static str> {
    PROGRAMS.into_iter().find(|program| !Path::new(program).exists())
}

impl Node {
    /// Changes the host's kernel state, so it needs an emulated host of its own. This process moves to
    /// a new root on a tmpfs, with BusyBox for its tools. There nothing can write to the real machine's
    /// files, and nothing waits for them, which would make a clock that counts instructions jump.
    pub fn start(setup: &Setup) -> Self {
        assert_eq!(missing_program(), None, "`make test` installs this program");
        enter_new_root(setup);
        shell("configure_node", [""; 0]);
        fs::write("/etc/containerd/config.toml", containerd_config()).unwrap();

        let earlier_processes = processes().into_keys().collect();
        let node = Self { containerd: start_containerd(), earlier_processes };
        shell("ctr --namespace k8s.io image import", ["images.tar"]);
        for image in [IMAGE, PAUSE_IMAGE] {
            wait_for(|| image_status(image)?.image.ok_or(format!("the CRI has no {image}")));
        }
        node
    }

    /// Stops containerd with `signal`, calls `meanwhile`, and starts containerd again.
    pub fn restart_containerd(&mut self, signal: Signal, meanwhile: impl FnOnce()) {
        self.containerd.stop(signal);
        meanwhile();
        self.containerd = start_containerd();
    }

    /// Expects that the pods, all of which were removed, have left no process, mount, cgroup, state or
    /// network interface.
    #[track_caller]
    pub fn assert_nothing_is_left(&self) {
        let containerd = Pid::from_child(&self.containerd.child).as_raw_pid();
        wait_for(|| {
            let files = shell("list_leftovers", [""; 0]);
            let mut processes = processes();
            processes.retain(|pid, _| *pid != containerd && !self.earlier_processes.contains(pid));
            if processes.is_empty() && files.is_empty() {
                return Ok(());
            }
            Err(format!("these are left: {processes:?}\n{files}"))
        });
    }
}

fn enter_new_root(setup: &Setup) {
    if let Some(kernel) = setup.host_kernel {
        // The image is in the tree's `boot`, or beside its modules.
        let tree = kernel.ancestors().find(|directory| directory.join("lib/modules").exists());
        shell("load_modules", [tree.unwrap()]);
    }
    #[allow(unsafe_code)]
    // SAFETY: Only unsharing the table of fds could invalidate anything that Rust owns.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }.unwrap();
    fs::create_dir("node").unwrap();
    shell("make_root node", PROGRAMS.iter().map(Path::new).chain([setup.shim]));
    fs::copy(setup.guest_kernel, format!("node{KERNEL}")).unwrap();

    env::set_current_dir("node/root").unwrap();
    shell("copy_programs image /bin/busybox", setup.image_programs);
    fs::write("image/test.sh", setup.script).unwrap();
    shell("make_images image", [IMAGE, PAUSE_IMAGE]);
    pivot_root("..", "../old").unwrap();
}

/// The settings that users are given, for a node that has no systemd and no registry.
fn containerd_config() -> String {
    let config = CONTAINERD_CONFIG.replace("SystemdCgroup = true", "SystemdCgroup = false");
    format!("{config}\n[plugins.\"io.containerd.grpc.v1.cri\"]\nsandbox_image = '{PAUSE_IMAGE}'\n")
}

/// Returns once the CRI answers.
fn start_containerd() -> Daemon {
    let mut command = Command::new("/bin/containerd");
    command.args(["--log-level", "warn"]).current_dir("/").stdin(Stdio::null());
    command.env_clear().env("PATH", "/bin").env("RINGLET_OCI_KERNEL", KERNEL);
    let mut containerd = Daemon::spawn(command);
    wait_for(|| {
        assert_eq!(containerd.child.try_wait().unwrap(), None, "containerd has ended");
        image_status(IMAGE)
    });
    containerd
}

fn image_status(image: &str) -> Result<ImageStatusResponse, String> {
    let request = ImageStatusRequest { image: ImageSpec { image: image.into() } };
    grpc::try_call("ImageService/ImageStatus", &request)
}

/// Runs a command that may use the functions of `node.sh`, and returns its output.
#[track_caller]
fn shell(command: &str, args: impl IntoIterator<Item: AsRef<OsStr>>) -> String {
    let script = format!("{}\n{command} \"$@\"", include_str!("node.sh"));
    let mut shell = Command::new("/bin/sh");
    shell.args(["-ec", &script, "sh"]).args(args).env("PATH", "/usr/bin:/usr/sbin:/bin");
    let output = shell.stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "{command} failed");
    String::from_utf8(output.stdout).unwrap()
}

/// The name of each process, except for kernel threads and zombies, which have no command line.
fn processes() -> BTreeMap<i32, String> {
    let describe = |entry: fs::DirEntry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let name = fs::read_to_string(entry.path().join("comm")).ok()?;
        let command_line = fs::read(entry.path().join("cmdline")).ok()?;
        (!command_line.is_empty()).then(|| (pid, name.trim_end().into()))
    };
    fs::read_dir("/proc").unwrap().flatten().filter_map(describe).collect()
}

/// The host's processes with this name, which Linux cuts to 15 bytes. The oldest comes first.
pub fn processes_named(wanted: &str) -> Vec<Pid> {
    let matching = processes().into_iter().filter(|(_, name)| name == wanted);
    matching.filter_map(|(pid, _)| Pid::from_raw(pid)).collect()
}
