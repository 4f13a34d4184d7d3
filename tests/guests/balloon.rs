//! The balloon and free page reporting, which return memory to the host.

use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, io, thread};

use ringlet::{Balloon, Cache, Reclaim, Share, Transport, Vm};
use ringlet_test_driver::daemon::{Daemon, eventually};

use crate::own_init::Session;
use crate::support::*;

crate::scenarios! {
    free_pages_return_by_default {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any, arm: LargePages,
    }
    the_library_resizes_the_balloon_and_shared_memory_returns {
        kernels: [Ringlet], rings: [Packed], host: Any, seconds: 12, arm: LargePages,
    }
    live_pages_survive_churn_and_lazy_ones_wait {
        kernels: [Ringlet], rings: [Packed], host: Any, seconds: 15, arm: LargePages,
    }
    free_pages_keep_their_poison {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Any, arm: LargePages,
    }
}

const SH: Script = Script::new(include_str!("balloon.sh"));

pub const CHURN: &str = "--churn";
const MIB: u64 = 1 << 20;
pub const USE_MEMORY: &str = "dd if=/dev/zero of=/dev/shm/file bs=1M count=64 2> /dev/null";
/// Kernel parameters that report small blocks too, and keep the per-CPU free lists short.
pub const REPORT_AT_ONCE: &str = "page_reporting.delay_ms=1 page_reporting.page_reporting_order=5 \
    sysctl.vm.percpu_pagelist_high_fraction=10000";

/// How many batches of free pages the guest has reported. It must be on PCI, where the virtqueue has an
/// interrupt of its own.
pub fn reports(vm: &Vm) -> u32 {
    sh(vm, "awk '/reporting/ { print $2 }' /proc/interrupts").trim().parse().unwrap()
}

/// A line of a process's `smaps_rollup`, in bytes.
pub fn memory_of(pid: u32, name: &str) -> u64 {
    let lines = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
    let value = lines.lines().find_map(|line| line.strip_prefix(name)?.strip_suffix("kB"));
    value.unwrap().trim().parse::<u64>().unwrap() << 10
}

fn free_pages_return_by_default(guest: &Guest) {
    let script = SH.call(&format!("{USE_MEMORY}; free_memory_when_told"));
    let mut vm = Session::start(guest.shell("", &script));
    vm.expect("used\n");
    let pid = vm.0.id();
    let peak = memory_of(pid, "Anonymous:");
    vm.say("\n");
    eventually("the memory is back", || memory_of(pid, "Anonymous:") < peak - 48 * MIB);
    vm.say("\n");
    guest.assert_virtio_devices(&vm.values_until("end"), &[2, 5, 19, 26]);
    vm.finish();
}

/// The bytes that are allocated in the memfd of guest RAM.
fn size_of_memfd() -> u64 {
    let mut fds = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let ram =
        fds.find(|fd| fd.read_link().is_ok_and(|file| file.to_string_lossy().contains("-ram")));
    ram.unwrap().metadata().unwrap().blocks() * 512
}

fn resize(vm: &Vm, bytes: u64) {
    vm.resize_balloon(bytes).unwrap();
    eventually("the guest follows", || vm.balloon_size().unwrap() == bytes);
}

fn the_library_resizes_the_balloon_and_shared_memory_returns(guest: &Guest) {
    host("mkdir shared; truncate -s 64M shared/file");
    let mut daemon = Command::new(in_memory(FS_DAEMON));
    daemon.args([
        "--socket-path=socket",
        "--shared-dir=shared",
        "--cache=always",
        "--sandbox=none",
    ]);
    let daemon = Daemon::start(daemon, "socket");
    let builder = guest.builder().share(Share::vhost_user("socket", "daemon"));
    let vm = builder.balloon(Balloon::new().size(8 * MIB).deflate_on_oom(true)).start().unwrap();
    eventually("the balloon has its initial size", || vm.balloon_size().unwrap() == 8 * MIB);

    let before = vm.memory_statistics().unwrap();
    sh(&vm, "mkdir /s; mount -t virtiofs daemon /s; cat /s/file > /dev/null");
    let after = vm.memory_statistics().unwrap();
    assert!(after.cached.unwrap() >= before.cached.unwrap() + 64 * MIB, "{before:?} {after:?}");
    let total = sh(&vm, "awk '/MemTotal/ { print $2 }' /proc/meminfo");
    assert_eq!(after.total, Some(total.trim().parse::<u64>().unwrap() << 10));

    let peak = size_of_memfd();
    let in_daemon = || memory_of(daemon.child.id(), "Rss:");
    let peak_in_daemon = in_daemon();
    assert!(peak_in_daemon > 64 * MIB);
    resize(&vm, 190 * MIB);
    // A host page that is larger than the guest's stays while the guest uses any part of it.
    let partly_used = if ringlet_sys::page_size() > 4096 { 12 * MIB } else { 0 };
    eventually("the memory is back", || size_of_memfd() <= 66 * MIB + partly_used);
    // The guest's kernel needs a part of what is left, so it can't have kept the whole file.
    assert!(in_daemon() < peak_in_daemon - 16 * MIB);
    assert!(peak > 90 * MIB);

    sh(&vm, "dd if=/dev/zero of=/dev/null bs=48M count=1 2> /dev/null");
    assert_eq!(vm.memory_statistics().unwrap().oom_kills, Some(0));
    assert!(vm.balloon_size().unwrap() < 190 * MIB);
    resize(&vm, 0);
    assert!(vm.resize_balloon(256 * MIB).unwrap_err().to_string().contains("make it smaller"));
}

/// In the guest: fills, checks and frees blocks of many sizes, until its input ends.
pub fn churn() {
    static STOP: AtomicBool = AtomicBool::new(false);
    thread::spawn(|| STOP.store(io::read_to_string(io::stdin()).is_ok(), Relaxed));
    let mut blocks: [Vec<u64>; 8] = Default::default();
    let is_intact = |block: &Vec<u64>| block.iter().all(|&word| word == block.len() as u64);
    for (round, random) in noise(1 << 16).into_iter().map(usize::from).cycle().enumerate() {
        let block = &mut blocks[random % 8];
        assert!(is_intact(block));
        let len = (1 << (13 + random / 8 % 8)) + round;
        *block = Vec::new();
        thread::sleep(Duration::from_millis(5));
        *block = vec![len as u64; len];
        if round >= 100 && STOP.load(Relaxed) {
            break;
        }
    }
    assert!(blocks.iter().all(is_intact));
}

fn live_pages_survive_churn_and_lazy_ones_wait(guest: &Guest) {
    let (directory, program) = this_program();
    for reclaim in [Reclaim::Eager, Reclaim::Lazy] {
        let builder = guest.builder().command_line(REPORT_AT_ONCE);
        let builder = builder.share(Share::new(&directory, "/mnt").cache(Cache::Always));
        let balloon = Balloon::new().free_page_reporting(true).reclaim(reclaim);
        let vm = builder.balloon(balloon).start().unwrap();
        let mut churn = ringlet::Command::new(&program);
        churn.arg(CHURN).env("MALLOC_MMAP_THRESHOLD_", "4096").stdin(ringlet::Stdio::piped());
        let before = reports(&vm);
        let mut churn = churn.spawn(&vm).unwrap();
        for mib in [40, 3, 61, 0] {
            resize(&vm, mib * MIB);
        }
        drop(churn.stdin.take());
        assert!(churn.wait().unwrap().success());
        let meanwhile = reports(&vm) - before;
        assert!(meanwhile >= 20, "only {meanwhile} reports");
        let lazy = || memory_of(std::process::id(), "LazyFree:");
        match reclaim {
            Reclaim::Lazy => assert!(lazy() > 16 * MIB, "{} bytes are lazily free", lazy()),
            _ => assert_eq!(lazy(), 0),
        }
    }
}

/// Debian's kernel fills free pages with 0xaa and checks them. Ringlet's can only zero them.
fn free_pages_keep_their_poison(guest: &Guest) {
    let parameter = if guest.is_patched() { "init_on_free=1" } else { "page_poison=1" };
    let builder = guest.builder().transport(Transport::Pci).command_line(parameter);
    let vm = builder.balloon(Balloon::new().free_page_reporting(true)).start().unwrap();
    eventually("pages are reported", || reports(&vm) > 0);
    // MUST_TELL_HOST, STATS_VQ, PAGE_POISON and REPORTING.
    let script = "cat /sys/bus/virtio/drivers/virtio_balloon/virtio*/features | cut -c 1-6";
    assert_eq!(sh(&vm, script), "110011\n");
    if guest.is_patched() {
        eventually("zeroed pages are back", || {
            memory_of(std::process::id(), "Anonymous:") < 128 * MIB
        });
    } else {
        assert!(memory_of(std::process::id(), "Anonymous:") > 240 * MIB);
        assert_eq!(sh(&vm, &format!("{USE_MEMORY}; dmesg | grep pagealloc: || true")), "");
    }
}
