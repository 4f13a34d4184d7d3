//! A guest under `./vmm`, with its serial port on pipes.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use ringlet_test_driver::daemon::Daemon;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::files::on_path;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum Vmm {
    Ringlet,
    Firecracker,
    CloudHypervisor,
}

impl Vmm {
    /// Its name, if it is missing.
    pub fn program(self) -> Result<PathBuf, &'static str> {
        match self {
            Self::Ringlet => Ok(env!("CARGO_BIN_EXE_ringlet").into()),
            Self::Firecracker => on_path("firecracker"),
            Self::CloudHypervisor => on_path("cloud-hypervisor"),
        }
    }
}

/// Has Firecracker boot one vCPU and no device.
pub fn firecracker_config(parameters: &str, mib: u32) -> Value {
    json!({
        "boot-source": {"kernel_image_path": "kernel", "initrd_path": "initramfs", "boot_args": parameters},
        "machine-config": {"vcpu_count": 1, "mem_size_mib": mib},
        "drives": [],
    })
}

pub struct Guest(pub Daemon);

/// What is resident of a VMM's mappings, less the guest's RAM.
pub struct Overhead {
    pub resident_mib: f64,
    /// The part that other VMs can't share.
    pub private_mib: f64,
}

fn numbers_after<'a>(text: &'a str, field: &'a str) -> impl Iterator<Item = u64> + 'a {
    let values = text.lines().filter_map(move |line| line.strip_prefix(field));
    values.map(|value| value.split_whitespace().next().unwrap().parse().unwrap())
}

impl Guest {
    /// `flags` are split into words, and `more` are not.
    pub fn start(flags: &str, more: &[&str]) -> Self {
        let mut command = Command::new("./vmm");
        command.args(flags.split_whitespace()).args(more);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        Self(Daemon::spawn(command))
    }

    pub fn say(&self, line: &str) {
        self.0.child.stdin.as_ref().unwrap().write_all(line.as_bytes()).unwrap();
    }

    pub fn expect(&mut self, word: &str) {
        let mut lines = BufReader::new(self.0.child.stdout.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().contains(word)), "the guest never said {word}");
    }

    pub fn overhead(&self, ram_mib: u32) -> Overhead {
        let mappings = fs::read_to_string(format!("/proc/{}/smaps", self.0.child.id())).unwrap();
        let [resident_mib, private_mib] = ["Rss:", "Anonymous:"].map(|field| {
            let amounts = numbers_after(&mappings, "Size:").zip(numbers_after(&mappings, field));
            let beside_ram = amounts.filter(|(size, _)| *size != u64::from(ram_mib) << 10);
            beside_ram.map(|(_, amount)| amount).sum::<u64>() as f64 / 1024.0
        });
        Overhead { resident_mib, private_mib }
    }

    /// Of all threads but the vCPU, which the guest's own timers wake.
    pub fn sleeps(&self) -> u64 {
        let threads = fs::read_dir(format!("/proc/{}/task", self.0.child.id())).unwrap();
        let threads =
            threads.map(|it| fs::read_to_string(it.unwrap().path().join("status")).unwrap());
        let others = threads.filter(|status| !status.lines().next().unwrap().contains("vcpu"));
        others.map(|status| numbers_after(&status, "voluntary_ctxt_switches:").sum::<u64>()).sum()
    }
}
