//! A node: an emulated host with containerd, the kubelet and kube-proxy.

use std::io::Write;
use std::{env, fs};

use ringlet_test_driver::daemon::Daemon;
use rustix::process::Signal;

use super::kubectl::{field, get, is_ready};
use super::logs::Logs;
use super::{FETCHED, REPOSITORY, Runtime, wait_until};
use crate::harness::QEMU_10;
use crate::support::*;

const CONTAINERS_SH: Script = Script::new(include_str!("containers.sh"));
const DISK_SH: Script = Script::new(include_str!("disk.sh"));
const NODE_SH: Script = Script::new(include_str!("node.sh"));

pub fn make_disk(guest: &Guest, runtime: Runtime) {
    // Each of these scripts runs the function that its arguments name.
    fs::create_dir("root").unwrap();
    fs::write("root/node.sh", NODE_SH.call(r#""$@""#)).unwrap();
    fs::write("containers.sh", CONTAINERS_SH.call(r#""$@""#)).unwrap();
    if runtime == Runtime::Ringlet {
        let shim = guest.program.with_file_name("containerd-shim-ringlet-v2");
        let (shim, kernel) = (shim.display(), guest.kernel.display());
        host(&DISK_SH.call(&format!("install_ringlet '{shim}' '{kernel}'")));
    }
    let tree = host_kernel_tree();
    host(&DISK_SH.call(&format!("make_disk '{REPOSITORY}' '{FETCHED}/node' '{}'", tree.display())));
}

/// What makes the pods' cgroups. The cluster has one node of each kind.
#[derive(Clone, Copy)]
pub enum CgroupDriver {
    Systemd,
    Cgroupfs,
}

pub struct Node {
    /// The name of its cgroup driver.
    pub name: &'static str,
    driver: CgroupDriver,
    emulator: Daemon,
}

impl Node {
    pub fn start(guest: &Guest, driver: CgroupDriver, logs: &Logs) -> Self {
        let (name, number) = match driver {
            CgroupDriver::Systemd => ("systemd", 1),
            CgroupDriver::Cgroupfs => ("cgroupfs", 2),
        };
        host(&format!(
            "ip tuntap add dev {name} mode tap; ip link set dev {name} up master switch"
        ));
        // With `snapshot=on`, a node's changes go to a temporary file of its own.
        let devices = format!(
            "-drive file=node.img,format=raw,if=virtio,snapshot=on
            -netdev tap,id=network,ifname={name},script=no,downscript=no
            -device virtio-net-pci,netdev=network,romfile=,mac=02:00:00:00:00:0{number}"
        );
        let mut emulate = guest.ringlet("emulate --memory 3G");
        emulate.args(devices.split_whitespace().flat_map(|word| ["--qemu", word]));
        emulate.args(["sh", "-ec", &NODE_SH.call(r#"boot "$@""#), "sh"]).arg(host_kernel_tree());
        emulate.args([name, &number.to_string()]);
        emulate.env("PATH", format!("{QEMU_10}:{}", env::var("PATH").unwrap()));
        emulate.stderr(logs.create(&format!("node-{name}")));
        Self { name, driver, emulator: Daemon::spawn(emulate) }
    }

    pub fn wait_until_ready(&mut self) {
        wait_until(&format!("the node {} is ready", self.name), || {
            assert_eq!(self.emulator.child.try_wait().unwrap(), None, "the node ended");
            let nodes = get(&format!("nodes --field-selector metadata.name={}", self.name));
            let node = &nodes["items"][0];
            // The scheduler avoids a new node until a controller has removed its taints.
            is_ready(node) && node["spec"]["taints"].is_null()
        });
    }

    pub fn address(&self) -> String {
        field(&get(&format!("node {}", self.name)), "/status/addresses/0/address")
    }

    /// A random number that the node's kernel chose at its boot.
    pub fn boot_id(&self) -> String {
        field(&get(&format!("node {}", self.name)), "/status/nodeInfo/bootID")
    }

    /// The output of a function of `node.sh`.
    #[track_caller]
    pub fn run(&mut self, command: &str) -> String {
        let process = &mut self.emulator.child;
        writeln!(process.stdin.as_ref().unwrap(), "{command}").unwrap();
        let output = read_until(process.stdout.as_mut().unwrap(), "end of output\n");
        output.trim_end_matches("end of output\n").into()
    }

    /// Describes the cgroup that the kubelet has made for a pod with memory limits but no CPU limits.
    pub fn pod_cgroup(&mut self, uid: &str) -> Values {
        let path = match self.driver {
            CgroupDriver::Systemd => format!(
                "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{}.slice",
                uid.replace('-', "_")
            ),
            CgroupDriver::Cgroupfs => format!("kubepods/burstable/pod{uid}"),
        };
        Values::parse(&self.run(&format!("report_cgroup {path}")))
    }

    pub fn wait_until_nothing_is_left(&mut self) {
        let mut previous = String::new();
        wait_until(&format!("the node {} has nothing left of its pods", self.name), || {
            let leftovers = self.run("list_leftovers");
            if leftovers != previous {
                eprintln!("left: {leftovers}");
            }
            previous = leftovers;
            previous.is_empty()
        });
    }

    /// Like pulling the plug: QEMU dies with the process that started it.
    pub fn kill(mut self) {
        self.emulator.stop(Signal::KILL);
    }
}
