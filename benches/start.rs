//! From a VMM's start to its guest's init, and what the idle VM then costs.
//!
//! Arguments select the rows whose names contain any of them. `--quick` measures once. Where KVM
//! works, `--hardware` uses it instead of counting instructions. The peers are taken from `PATH`.
//!
//! This program is also what runs on each host.

#[path = "guests/hosts.rs"]
#[allow(dead_code, reason = "the guests don't run this program")]
mod hosts;

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use hosts::{Hosts, in_memory, median, on_path, shell};
use ringlet_test_driver::daemon::Daemon;
use serde::{Deserialize, Serialize};
use serde_json::json;

const HOST: &str = "--host";
const PARAMETERS: &str = "console=ttyS0 loglevel=2 pci=noearly";
const MEMORY_MIB: u64 = 256;
const SAMPLES: usize = 3;
/// For the host to clear away the last VM, or for a guest to settle.
const REST: Duration = Duration::from_secs(2);
const COLUMNS: [&str; 3] = ["To init, ms", "Beyond the guest's RAM, MiB", "Wake-ups when idle"];

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
enum Vmm {
    Ringlet,
    Firecracker,
    CloudHypervisor,
}

impl Vmm {
    fn program(self) -> Result<PathBuf, &'static str> {
        match self {
            Self::Ringlet => Ok(env!("CARGO_BIN_EXE_ringlet").into()),
            Self::Firecracker => on_path("firecracker"),
            Self::CloudHypervisor => on_path("cloud-hypervisor"),
        }
    }

    /// Each has its sandbox, no API, and the fewest devices that it can have.
    fn command(self) -> Command {
        let mut command = Command::new("./vmm");
        let flags = format!(
            "--kernel kernel --initramfs initramfs --serial tty --console off --memory size={MEMORY_MIB}M"
        );
        if self == Self::Firecracker {
            let config = json!({
                "boot-source": {"kernel_image_path": "kernel", "initrd_path": "initramfs", "boot_args": PARAMETERS},
                "machine-config": {"vcpu_count": 1, "mem_size_mib": MEMORY_MIB},
                "drives": [],
            });
            fs::write("config", config.to_string()).unwrap();
            command.args(["--no-api", "--level", "Error", "--config-file", "config"]);
        } else {
            command.args((self == Self::Ringlet).then_some("vm"));
            command.args(flags.split(' ')).args(["--cmdline", PARAMETERS]);
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        command
    }

    fn boot(self) -> (Daemon, f64) {
        thread::sleep(REST);
        let (command, start) = (self.command(), Instant::now());
        let mut vm = Daemon::spawn(command);
        let mut lines = BufReader::new(vm.child.stdout.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().contains("ready")), "the guest never said ready");
        (vm, start.elapsed().as_secs_f64() * 1e3)
    }
}

fn numbers_after<'a>(text: &'a str, field: &'a str) -> impl Iterator<Item = u64> + 'a {
    let values = text.lines().filter_map(move |line| line.strip_prefix(field));
    values.map(|value| value.split_whitespace().next().unwrap().parse().unwrap())
}

/// What is resident of all mappings but the guest's RAM.
fn overhead_mib(pid: u32) -> f64 {
    let mappings = fs::read_to_string(format!("/proc/{pid}/smaps")).unwrap();
    let mappings = numbers_after(&mappings, "Size:").zip(numbers_after(&mappings, "Rss:"));
    mappings.filter(|(size, _)| *size != MEMORY_MIB << 10).map(|it| it.1).sum::<u64>() as f64
        / 1024.0
}

/// Of all threads but the vCPU, which the guest's own timers wake.
fn sleeps(pid: u32) -> u64 {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let threads = threads.map(|it| fs::read_to_string(it.unwrap().path().join("status")).unwrap());
    let others = threads.filter(|status| !status.lines().next().unwrap().contains("vcpu"));
    others.map(|status| numbers_after(&status, "voluntary_ctxt_switches:").sum::<u64>()).sum()
}

fn host(vmm: Vmm, kernel: &Path, initramfs: &Path, is_emulated: bool) {
    let directory = tempfile::tempdir_in("/dev/shm").unwrap();
    env::set_current_dir(&directory).unwrap();
    in_memory(kernel, "kernel");
    in_memory(initramfs, "initramfs");
    in_memory(&vmm.program().unwrap(), "vmm");
    is_emulated.then(hosts::leave_the_slow_root);
    // This one fills the caches.
    let (vm, _) = vmm.boot();
    thread::sleep(REST);
    let (overhead, before) = (overhead_mib(vm.child.id()), sleeps(vm.child.id()));
    thread::sleep(REST);
    let wakeups = sleeps(vm.child.id()) - before;
    drop(vm);
    hosts::report(&[median((0..SAMPLES).map(|_| vmm.boot().1)).unwrap(), overhead, wakeups as f64]);
    // Its mounts end with the host.
    is_emulated.then(|| directory.keep());
}

fn table(hosts: &Hosts) -> String {
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    env::set_current_dir(&scratch).unwrap();
    shell(
        r"printf '#!/busybox sh\necho ready; read -r line\n' > init; chmod +x init; cp /bin/busybox .
        ls init busybox | busybox cpio -o -H newc > initramfs 2> /dev/null",
    );
    let initramfs = scratch.path().join("initramfs");
    let kernels: [(_, fn() -> _); 2] = [
        ("the baseline kernel", || ringlet_kernel::build_baseline(|_| {})),
        ("Ringlet's kernel", || ringlet_kernel::build(None, |_| {})),
    ];
    let (present, missing): (Vec<_>, Vec<_>) =
        [Vmm::Ringlet, Vmm::Firecracker, Vmm::CloudHypervisor]
            .into_iter()
            .partition(|it| it.program().is_ok());
    let rows = kernels.iter().flat_map(|(kernel, build)| {
        present.iter().map(move |&vmm| (format!("{vmm:?} with {kernel}"), vmm, build))
    });
    let rows: Vec<_> = rows
        .filter(|it| hosts.wants(&it.0))
        .map(|(name, vmm, build)| (name, vmm, build().unwrap()))
        .collect();
    let runs = Mutex::new(Vec::<(String, [f64; 3])>::new());
    hosts.repeat(&rows, |_, (name, vmm, kernel)| {
        eprintln!("Measuring {name}");
        let job = json!([vmm, hosts.counts_instructions]).to_string();
        let arguments = [HOST.as_ref(), job.as_ref(), kernel.as_ref(), initramfs.as_ref()];
        let figures = hosts.run(&arguments, Duration::from_secs(45)).pop().unwrap();
        runs.lock().unwrap().push((name.clone(), figures));
    });

    let runs = runs.into_inner().unwrap();
    let mut table = format!("| | {} |\n| --- | --- | --- | --- |\n", COLUMNS.join(" | "));
    for (name, ..) in rows {
        let cell = |column: usize| {
            let figures = runs.iter().filter(|(row, _)| *row == name).map(|(_, it)| it[column]);
            format!(" {:.1} |", median(figures).unwrap())
        };
        table += &format!("| {name} |{}\n", (0..COLUMNS.len()).map(cell).collect::<String>());
    }
    missing
        .iter()
        .fold(table, |table, vmm| format!("{table}\n- Left out {vmm:?}, which is not on PATH"))
}

fn main() {
    let words: Vec<_> = env::args().skip(1).collect();
    if let [role, job, kernel, initramfs] = &words[..]
        && role == HOST
    {
        hosts::load_whole_program();
        let (vmm, is_emulated) = serde_json::from_str(job).unwrap();
        return host(vmm, kernel.as_ref(), initramfs.as_ref(), is_emulated);
    }
    let hosts = Hosts::new(&words);
    let table = table(&hosts);
    println!("{table}");
    hosts::save("start.md", &format!("# Start\n\n{}.\n\n{table}", hosts.kind()));
}
