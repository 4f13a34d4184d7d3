//! Snapshots, clones and warm starts.

pub mod all_devices;
pub mod clocks;
pub mod devices;
pub mod format;
pub mod images;
pub mod release;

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
        kernels: [Ringlet, Distribution], rings: [Packed], host: Any, seconds: 12, arm: No,
    }
    free_and_unchanged_pages_take_no_room {
        kernels: [Ringlet], rings: [Packed], host: Any, seconds: 20, arm: LargePages,
    }
    a_warm_run_boots_only_after_a_change {
        kernels: [Ringlet], rings: [Packed], host: Any, seconds: 20, arm: LargePages,
    }
}

const SH: Script = Script::new(include_str!("clones.sh"));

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
        writes
            .into_iter()
            .map(|write| (write.vcpu, write.address - page, write.data))
            .collect::<Vec<_>>()
    };
    assert_eq!(caught(&original), [(1, 0, vec![0xff; 8])]);
    original.snapshot("saved").unwrap();

    let builder = VmBuilder::from_snapshot("saved").unwrap();
    let clones = [(); 2].map(|()| builder.clone().start().unwrap());
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    assert!(
        maps.lines().any(|line| line.ends_with("vm.snapshot") && line.contains("rw-p")),
        "{maps}"
    );
    fs::remove_dir_all("saved").unwrap();
    for clone in &clones {
        assert_eq!(clone.protected_pages(), original.protected_pages());
        assert_eq!(caught(clone), [(1, 0, vec![0xff; 8])]);
    }
    let all = [&original, &clones[0], &clones[1]];
    let reports = all.map(|vm| {
        vm.resume().unwrap();
        assert_eq!(caught(vm), [(1, 8, vec![0xff; 8])]);
        // A clone's writer is about to exit, and the page's next user must not find it protected.
        vm.protect_page(page, 0, OnWrite::Allow).and_then(|()| vm.resume()).unwrap();
        Values::parse(&sh(vm, &SH.call("report_randomness")))
    });
    let all_differ = |name: &str| (0..3).all(|vm| reports[vm][name] != reports[(vm + 1) % 3][name]);
    assert!(all_differ("new_process_random"), "{reports:?}");
    // A stock kernel reseeds a moment after the restore, but before any new command.
    assert!(all_differ("running_process_random") || !guest.is_patched(), "{reports:?}");
    for report in &reports {
        report.assert(&[("written", &format!("{:?}", [0, u64::MAX]))]);
    }

    for clone in clones {
        sh(&clone, &SH.call("await_clone_effects"));
        clone.shutdown().unwrap();
    }
    assert_eq!([writer.answer(), writer.run("load", 8)], [0, u64::MAX]);
    assert_eq!(reader.try_wait().unwrap(), None);
    original.shutdown().unwrap();
    let late = builder.memory(128 * MIB).start().err().unwrap();
    assert!(matches!(&late, Error::Config(message) if message.contains("has 256 MiB")), "{late}");
}

fn free_and_unchanged_pages_take_no_room(guest: &Guest) {
    let size_mib = |directory: &str| fs::metadata(file_in(directory)).unwrap().blocks() * 512 / MIB;
    // RAM extends past the MMIO hole, by enough that Linux reports free pages of the upper zone.
    let builder =
        guest.builder().memory(3400 * MIB).balloon(Balloon::new().free_page_reporting(true));
    let vm = builder.start().unwrap();
    sh(&vm, "true");
    vm.snapshot("all/empty").unwrap();
    sh(&vm, "yes | head -c 48M > /dev/shm/file");
    vm.pause().and_then(|()| vm.snapshot_diff("all/full", "all/empty")).unwrap();
    vm.snapshot_diff("all/same", "all/full").unwrap();
    drop(vm);
    let sizes = ["all/empty", "all/full", "all/same"].map(size_mib);
    // Linux marks each block of 4 MiB that it reports, and each mark may be in a host page of its own.
    let marks = 3400 / 4 * ringlet_sys::page_size() / MIB;
    assert!(matches!(sizes, [..150, diff, 0] if (48..67 + marks).contains(&diff)), "{sizes:?}");

    fs::rename("all", "moved").unwrap();
    let vm = restore("moved/same");
    sh(&vm, "yes | cmp -n 48M - /dev/shm/file; rm /dev/shm/file");
    // A clone's snapshot must keep the pages that it never touched, and drop those that it freed.
    eventually("the guest has reported the file's pages", || {
        std::thread::sleep(Duration::from_secs(2));
        vm.snapshot("freed").unwrap();
        size_mib("freed") < sizes[0] + 24
    });
    drop(vm);
    assert_eq!(sh(&restore("freed"), "ls /dev/shm; echo fine"), "fine\n");
}

fn a_warm_run_boots_only_after_a_change(guest: &Guest) {
    host("mkdir -p root/bin shared; cp /bin/busybox root/bin/sh");
    let guest = guest.with_kernel(kernel_in_memory(guest));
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
    format::rewrite(&entry, format::claim_all_cpu_features);
    assert_eq!([is_warm(""), is_warm("")], [false, true], "a snapshot for another CPU model");
    host("truncate -s 1M cache/warm/*/vm.snapshot");
    assert!(!is_warm(""), "a damaged snapshot");
    assert_eq!([is_warm("--net"), is_warm("--net")], [false, true], "another config");

    // With these entries, the next snapshot evicts the oldest.
    host("touch kernel; cd cache/warm; mkdir 1 2 3 4 5 6");
    assert!(!is_warm(""), "another kernel");
    assert!(fs::read_dir("cache/warm").unwrap().count() == 8 && !entry.exists());
}
