//! What is measured on a host, in a directory that has `vmm`, `kernel` and `initramfs`.

use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::guests::files::shell;
use crate::guests::report::median;
use crate::guests::vmm::{Guest, Vmm};

/// An answer takes an interrupt, the scheduler and a program, so it shows that the guest is back.
pub const INIT: &str = "stty -echo; echo ready; while read -r line; do echo $line; done";
const SAMPLES: usize = 5;
const CLONES: usize = 8;
/// For a guest to finish its boot, or to be idle for a while.
const REST: Duration = Duration::from_secs(5);
const MIB: f64 = (1 << 20) as f64;

/// The median in milliseconds, after two runs that fill the caches.
fn time<T>(task: impl Fn() -> T) -> f64 {
    let sample = |_| {
        // The kernel is still clearing away the last VM, and a saved guest's timers should be due.
        thread::sleep(REST);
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

/// An idle clone's anonymous memory, and that with all that the host's kernel spends on it.
fn cost_of_a_clone(start: impl Fn() -> Guest) -> [f64; 2] {
    let in_kernel = || -> f64 {
        let fields =
            ["SUnreclaim:", "KernelStack:", "PageTables:", "SecPageTables:", "VmallocUsed:"];
        fields.iter().map(|field| mib_in("/proc/meminfo", field)).sum()
    };
    thread::sleep(REST);
    let before = in_kernel();
    let mut clones: Vec<_> = (0..CLONES).map(|_| start()).collect();
    thread::sleep(REST);
    let private = clones.iter_mut().map(|Guest(it)| {
        assert_eq!(it.child.try_wait().unwrap(), None);
        mib_in(&format!("/proc/{}/status", it.child.id()), "RssAnon:")
    });
    let private = median(private).unwrap();
    [private, private + (in_kernel() - before) / CLONES as f64]
}

pub fn restore(vmm: Vmm, mib: u32) -> [f64; 4] {
    let mut original = vmm.boot(mib);
    original.expect("ready");
    thread::sleep(REST);
    vmm.save();
    drop(original);
    let files = fs::read_dir("saved").unwrap().map(|it| it.unwrap().metadata().unwrap());
    let room = files.map(|it| it.blocks() * 512).sum::<u64>() as f64 / MIB;
    let answering = || {
        let mut guest = vmm.restore("awake\n");
        guest.expect("awake");
        guest
    };
    let (time, [private, total]) = (time(answering), cost_of_a_clone(answering));
    [time, private, total, room]
}

/// Copies what the command needs, which is linked dynamically.
pub fn make_root() {
    shell("mkdir root; cp --parents /usr/bin/true $(ldd /usr/bin/true | grep -o '/[^ ]*') root");
}

pub fn run() -> [f64; 4] {
    let [cold, warm] = ["", "--warm"].map(|flag| {
        time(|| {
            let mut command = Command::new("./vmm");
            command
                .args(format!("run --kernel kernel --root root {flag} -- true").split_whitespace());
            let status = command.env("RINGLET_CACHE_DIR", "cache").stdin(Stdio::null()).status();
            assert!(status.unwrap().success());
        })
    });
    fs::rename(fs::read_dir("cache/warm").unwrap().next().unwrap().unwrap().path(), "saved")
        .unwrap();
    let [private, total] = cost_of_a_clone(|| Vmm::Ringlet.restore(""));
    [cold, warm, private, total]
}
