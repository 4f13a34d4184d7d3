//! What is measured on a host, in a directory that has `vmm`, `kernel` and `initramfs`.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use ringlet_bench_support::files::shell;
use ringlet_bench_support::machine::Machine;
use ringlet_bench_support::report::median;
use ringlet_bench_support::vmm::{Guest, Vmm};

use crate::vmm::{restore as restore_guest, save};

/// Echoes each line. That takes an interrupt, the scheduler and a user program, so it shows that
/// the guest is fully running.
pub const INIT: &str = "stty -echo; echo ready; while read -r line; do echo $line; done";
const SAMPLES: usize = 5;
const CLONES: usize = 8;
/// Time for a guest to finish booting, or to be idle for a while.
const SETTLE_TIME: Duration = Duration::from_secs(5);
const MIB: f64 = (1 << 20) as f64;

/// The median time of `task` in milliseconds, after two runs that warm the caches.
fn time<T>(task: impl Fn() -> T) -> f64 {
    let sample = |_| {
        // Let the host tear down the previous VM, and let the saved guest's timers expire.
        thread::sleep(SETTLE_TIME);
        let start = Instant::now();
        let _outcome = task();
        start.elapsed().as_secs_f64() * 1e3
    };
    median((0..SAMPLES + 2).map(sample).collect::<Vec<_>>().into_iter().skip(2)).unwrap()
}

fn mib_in(file: &str, field: &str) -> f64 {
    let text = fs::read_to_string(file).unwrap();
    let number = text.split_once(field).unwrap().1.split_whitespace().next().unwrap();
    number.parse::<f64>().unwrap() / 1024.0
}

/// Returns an idle clone's anonymous memory in MiB, without and with the host kernel's memory for
/// it.
fn cost_of_a_clone(start: impl Fn() -> Guest) -> [f64; 2] {
    let in_kernel = || -> f64 {
        let fields =
            ["SUnreclaim:", "KernelStack:", "PageTables:", "SecPageTables:", "VmallocUsed:"];
        fields.iter().map(|field| mib_in("/proc/meminfo", field)).sum()
    };
    thread::sleep(SETTLE_TIME);
    let before = in_kernel();
    let mut clones: Vec<_> = (0..CLONES).map(|_| start()).collect();
    thread::sleep(SETTLE_TIME);
    let private = clones.iter_mut().map(|Guest(process)| {
        assert_eq!(process.child.try_wait().unwrap(), None);
        mib_in(&format!("/proc/{}/status", process.child.id()), "RssAnon:")
    });
    let private = median(private).unwrap();
    [private, private + (in_kernel() - before) / CLONES as f64]
}

pub fn restore(vmm: Vmm, mib: u32) -> [f64; 4] {
    let original = Machine { memory_mib: mib, api: true, ..Machine::bare(vmm) }.boot();
    thread::sleep(SETTLE_TIME);
    save(vmm);
    drop(original);
    let files = fs::read_dir("saved").unwrap().map(|entry| entry.unwrap().metadata().unwrap());
    let snapshot_mib = files.map(|metadata| metadata.blocks() * 512).sum::<u64>() as f64 / MIB;
    let answering = || {
        let mut guest = restore_guest(vmm, "awake\n");
        guest.expect("awake");
        guest
    };
    let time = time(answering);
    let [private, total] = cost_of_a_clone(answering);
    [time, private, total, snapshot_mib]
}

/// Makes a root directory with `true` and its shared libraries, and a cache with Ringlet's kernel.
pub fn make_root() {
    let kernel = ringlet_kernel::built().unwrap();
    let entry = Path::new("cache").join(kernel.parent().unwrap().file_name().unwrap());
    fs::create_dir_all(&entry).unwrap();
    fs::hard_link("kernel", entry.join("vmlinux")).unwrap();
    shell("mkdir root; cp --parents /usr/bin/true $(ldd /usr/bin/true | grep -o '/[^ ]*') root");
}

pub fn run() -> [f64; 4] {
    let [cold, warm] = ["", "--warm"].map(|flag| {
        time(|| {
            let mut command = Command::new("./vmm");
            command.args(format!("run --root root {flag} -- true").split_whitespace());
            let status = command.env("RINGLET_CACHE_DIR", "cache").stdin(Stdio::null()).status();
            assert!(status.unwrap().success());
        })
    });
    fs::rename(fs::read_dir("cache/warm").unwrap().next().unwrap().unwrap().path(), "saved")
        .unwrap();
    let [private, total] = cost_of_a_clone(|| restore_guest(Vmm::Ringlet, ""));
    [cold, warm, private, total]
}

pub fn run_with_hardening(is_on: bool) -> f64 {
    let parameters = if is_on { "" } else { "mitigations=off nokaslr init_on_alloc=0" };
    time(|| {
        let mut command = Command::new("./vmm");
        command.args("run --kernel kernel --root root --cmdline".split(' ')).arg(parameters);
        assert!(command.arg("true").stdin(Stdio::null()).status().unwrap().success());
    })
}
