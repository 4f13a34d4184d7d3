//! A guest under `./vmm`, with its serial port on pipes.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{fmt, fs};

use ringlet_test_driver::daemon::Daemon;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::build_paths;
use crate::files::on_path;

/// A VMM that takes part in a comparison.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[allow(missing_docs, reason = "the variants are the VMMs' names")]
pub enum Vmm {
    Ringlet,
    Firecracker,
    CloudHypervisor,
}

impl fmt::Display for Vmm {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Ringlet => "Ringlet",
            Self::Firecracker => "Firecracker",
            Self::CloudHypervisor => "Cloud Hypervisor",
        })
    }
}

impl Vmm {
    /// The kernel parameter that makes the VMM's serial port the console.
    pub fn console(self) -> &'static str {
        let has_pl011 = cfg!(target_arch = "aarch64") && self != Self::Firecracker;
        if has_pl011 { "console=ttyAMA0" } else { "console=ttyS0" }
    }

    /// The path of the VMM's program. The error is the name of the missing program.
    pub fn program(self) -> Result<PathBuf, &'static str> {
        match self {
            Self::Ringlet => Ok(build_paths::ringlet().into()),
            Self::Firecracker => on_path("firecracker"),
            Self::CloudHypervisor => on_path("cloud-hypervisor"),
        }
    }
}

/// Firecracker's config for a guest with one vCPU and no devices.
pub fn firecracker_config(parameters: &str, mib: u32) -> Value {
    json!({
        "boot-source": {"kernel_image_path": "kernel", "initrd_path": "initramfs", "boot_args": parameters},
        "machine-config": {"vcpu_count": 1, "mem_size_mib": mib},
        "drives": [],
    })
}

/// The process of a VMM, which is killed on drop.
pub struct Guest(pub Daemon);

/// A VMM's resident memory, not counting guest RAM.
pub struct Overhead {
    /// The total, including the program and its libraries.
    pub resident_mib: f64,
    /// The anonymous part, which other VMs can't share.
    pub private_mib: f64,
}

fn numbers_after<'a>(text: &'a str, field: &'a str) -> impl Iterator<Item = u64> + 'a {
    let values = text.lines().filter_map(move |line| line.strip_prefix(field));
    values.map(|value| value.split_whitespace().next().unwrap().parse().unwrap())
}

impl Guest {
    /// Starts `./vmm`. `flags` is split at whitespace, and the arguments in `more` are passed as
    /// they are.
    pub fn start(flags: &str, more: &[&str]) -> Self {
        let mut command = Command::new("./vmm");
        command.args(flags.split_whitespace()).args(more);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        Self(Daemon::spawn(command))
    }

    /// Writes to the guest's serial port.
    pub fn send(&self, line: &str) {
        self.0.child.stdin.as_ref().unwrap().write_all(line.as_bytes()).unwrap();
    }

    /// Waits for a line of output that contains `word`, and returns it. Later output may be lost.
    pub fn expect(&mut self, word: &str) -> String {
        let lines = BufReader::new(self.0.child.stdout.as_mut().unwrap()).lines();
        let line = lines.map(Result::unwrap).find(|line| line.contains(word));
        line.unwrap_or_else(|| panic!("the guest never printed {word}"))
    }

    /// Sums the VMM's mappings. Guest RAM is recognized by its size, `ram_mib`.
    pub fn overhead(&self, ram_mib: u32) -> Overhead {
        let mappings = fs::read_to_string(format!("/proc/{}/smaps", self.0.child.id())).unwrap();
        let [resident_mib, private_mib] = ["Rss:", "Anonymous:"].map(|field| {
            let amounts = numbers_after(&mappings, "Size:").zip(numbers_after(&mappings, field));
            let beside_ram = amounts.filter(|(size, _)| *size != u64::from(ram_mib) << 10);
            beside_ram.map(|(_, amount)| amount).sum::<u64>() as f64 / 1024.0
        });
        Overhead { resident_mib, private_mib }
    }

    /// How often the VMM's threads have gone to sleep. The vCPU thread isn't counted, because the
    /// guest's own timers wake it.
    pub fn context_switches(&self) -> u64 {
        let threads = fs::read_dir(format!("/proc/{}/task", self.0.child.id())).unwrap();
        let threads = threads
            .map(|thread| fs::read_to_string(thread.unwrap().path().join("status")).unwrap());
        let others = threads.filter(|status| !status.lines().next().unwrap().contains("vcpu"));
        others.map(|status| numbers_after(&status, "voluntary_ctxt_switches:").sum::<u64>()).sum()
    }
}
