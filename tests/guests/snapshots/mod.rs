//! Snapshots, clones and warm starts.

pub mod clocks;
pub mod devices;
pub mod format;
pub mod images;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use ringlet::{Balloon, Command, Error, OnWrite, Stdio, Vm, VmBuilder};
use ringlet_test_driver::daemon::eventually;

use crate::protection::{self, Writer};
use crate::support::*;

crate::scenarios! {
    clones_go_their_own_ways_with_protection_and_fresh_randomness {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Any,
    }
    free_and_unchanged_pages_take_no_room { kernels: [Ringlet], rings: [Packed], host: Any }
    a_warm_run_boots_only_after_a_change { kernels: [Ringlet], rings: [Packed], host: Any }
}

const MIB: u64 = 1 << 20;

fn restore(directory: &str) -> Vm {
    VmBuilder::from_snapshot(directory).unwrap().start().unwrap()
}

fn file_in(directory: impl AsRef<Path>) -> std::path::PathBuf {
    directory.as_ref().join("vm.snapshot")
}

fn clones_go_their_own_ways_with_protection_and_fresh_randomness(guest: &Guest) {
    let original = protection::boot(guest);
    let mut reader = Command::new("sh");
    reader.args(["-c", "echo; cat > /dev/null; touch /tmp/cut"]);
    let mut reader = reader.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn(&original).unwrap();
    read_until(reader.stdout.as_mut().unwrap(), "\n");
    let (mut writer, [page, _]) = Writer::start(&original);
    original.protect_page(page, 1, OnWrite::Pause).unwrap();
    // The snapshot falls between the two halves of this write, and a read of random bytes is next.
    writer.order("draw", 0);
    let caught = |vm: &Vm| {
        let writes = vm.take_protected_writes(Duration::from_secs(120)).unwrap();
        assert!(vm.is_paused());
        writes.into_iter().map(|it| (it.vcpu, it.address - page, it.data)).collect::<Vec<_>>()
    };
    assert_eq!(caught(&original), [(1, 0, vec![0xff; 8])]);
    original.snapshot("saved").unwrap();

    let builder = VmBuilder::from_snapshot("saved").unwrap();
    let clones = [(); 2].map(|()| builder.clone().start().unwrap());
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    assert!(maps.lines().any(|it| it.ends_with("vm.snapshot") && it.contains("rw-p")), "{maps}");
    fs::remove_dir_all("saved").unwrap();
    for clone in &clones {
        assert_eq!(clone.protected_pages(), original.protected_pages());
        assert_eq!(caught(clone), [(1, 0, vec![0xff; 8])]);
    }
    let all = [&original, &clones[0], &clones[1]];
    let reports = all.map(|vm| {
        vm.resume().unwrap();
        assert_eq!(caught(vm), [(1, 8, vec![0xff; 8])]);
        // A clone's writer is about to exit, and the next program to get its page would fault there.
        vm.protect_page(page, 0, OnWrite::Allow).and_then(|()| vm.resume()).unwrap();
        let script = "od -An -N16 -tx8 /dev/urandom; until [ -s /tmp/drawn ]; do sleep 0.1; done
            cat /tmp/drawn; mkdir /tmp/only-here";
        sh(vm, script).lines().map(String::from).collect::<Vec<_>>()
    });
    let differ = |line: usize| (0..3).all(|it| reports[it][line] != reports[(it + 1) % 3][line]);
    // A stock kernel hears of the copy a moment later, but before any new command.
    assert!(differ(0) && (differ(1) || !guest.is_patched()), "{reports:?}");
    assert!(reports.iter().all(|it| it[2] == format!("{:?}", [0, u64::MAX])), "{reports:?}");

    for clone in clones {
        let script = "until [ -e /tmp/cut ] && dmesg | grep -q 'machine fork'; do sleep 0.1; done";
        sh(&clone, script);
        clone.shutdown().unwrap();
    }
    assert_eq!([writer.answer(), writer.run("load", 8)], [0, u64::MAX]);
    assert_eq!(reader.try_wait().unwrap(), None);
    original.shutdown().unwrap();
    let late = builder.memory(128 * MIB).start().err().unwrap();
    assert!(matches!(&late, Error::Config(it) if it.contains("has 256 MiB")), "{late}");
}

fn free_and_unchanged_pages_take_no_room(guest: &Guest) {
    let room = |directory: &str| fs::metadata(file_in(directory)).unwrap().blocks() * 512 / MIB;
    // Its RAM crosses the hole, by enough that Linux reports free pages of the upper zone.
    let builder =
        guest.builder().memory(3400 * MIB).balloon(Balloon::new().free_page_reporting(true));
    let vm = builder.start().unwrap();
    sh(&vm, "true");
    vm.snapshot("all/empty").unwrap();
    sh(&vm, "yes | head -c 48M > /tmp/file");
    vm.pause().and_then(|()| vm.snapshot_diff("all/full", "all/empty")).unwrap();
    vm.snapshot_diff("all/same", "all/full").unwrap();
    drop(vm);
    let rooms = ["all/empty", "all/full", "all/same"].map(room);
    assert!(matches!(rooms, [..150, 48..70, 0]), "{rooms:?}");

    fs::rename("all", "moved").unwrap();
    let vm = restore("moved/same");
    sh(&vm, "yes | cmp -n 48M - /tmp/file; rm /tmp/file");
    // Neither what the clone has never touched, nor what it has freed, may come out wrong.
    eventually("the guest has reported the file's pages", || {
        std::thread::sleep(Duration::from_secs(2));
        vm.snapshot("freed").unwrap();
        room("freed") < rooms[0] + 24
    });
    drop(vm);
    assert_eq!(sh(&restore("freed"), "ls /tmp; echo fine"), "fine\n");
}

fn a_warm_run_boots_only_after_a_change(guest: &Guest) {
    host("mkdir -p root/bin shared; cp /bin/busybox root/bin/sh");
    let guest = guest.with_kernel(in_memory(guest.kernel.to_str().unwrap()));
    let mut round = 0;
    let mut is_warm = |flags: &str| {
        round += 1;
        fs::write("shared/round", round.to_string()).unwrap();
        let flags = format!("--warm --memory 128M --root root --share shared:/s {flags}");
        let script = "mkdir /new; cp /s/round /s/seen; sleep 0.1; dmesg";
        let log = guest.shell(&flags, script).env("RINGLET_CACHE_DIR", "cache").ok();
        assert_eq!(fs::read_to_string("shared/seen").unwrap(), round.to_string());
        log.contains("virtual machine fork")
    };
    assert_eq!([is_warm(""), is_warm(""), is_warm("")], [false, true, true]);
    let entry = fs::read_dir("cache/warm").unwrap().next().unwrap().unwrap().path();
    assert!(entry.join("working-set").exists());
    format::rewrite(&entry, format::promise_everything);
    assert_eq!([is_warm(""), is_warm("")], [false, true], "a snapshot for another processor");
    host("truncate -s 1M cache/warm/*/vm.snapshot");
    assert!(!is_warm(""), "a damaged one");
    assert_eq!([is_warm("--net"), is_warm("--net")], [false, true], "another configuration");

    host(
        "mkdir cache/warm/1 cache/warm/2 cache/warm/3 cache/warm/4 cache/warm/5 cache/warm/6; touch vmlinux",
    );
    assert!(!is_warm(""), "another kernel");
    assert!(fs::read_dir("cache/warm").unwrap().count() == 8 && !entry.exists());
}
