//! The disk that takes a guest's writes to its root.

use std::fs;

use ringlet::VmBuilder;
use rustix::process::Signal;

use crate::own_init::Session;
use crate::support::*;

crate::scenarios! {
    writes_to_the_root_exceed_memory_and_leave_nothing {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Any, isolated: true, seconds: 20,
    }
    a_full_disk_is_named_on_either_side {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true, seconds: 15,
    }
    each_clone_has_the_roots_changes_to_itself { kernels: [Ringlet], rings: [Packed], host: Any }
}

const SH: Script = Script::new(include_str!("scratch_disk.sh"));

fn used_mib() -> u64 {
    let space = rustix::fs::statvfs("temporary").unwrap();
    ((space.f_blocks - space.f_bfree) * space.f_frsize) >> 20
}

fn writes_to_the_root_exceed_memory_and_leave_nothing(guest: &Guest) {
    host("mkdir temporary; mount -t tmpfs none temporary");
    let mut run = guest.shell("--memory 160M", &SH.call("write_more_than_memory"));
    run.env("TMPDIR", "temporary");
    let mut run = Session::start(run);
    run.values_until("written").assert(&[("ends", "first last"), ("size_gib", "16")]);
    assert!((100..180).contains(&used_mib()), "{} MiB", used_mib());
    assert_eq!(fs::read_dir("temporary").unwrap().count(), 0);
    signal(&run.0, Signal::KILL);
    run.0.wait().unwrap();
    ringlet_test_driver::daemon::eventually("the disk is gone", || used_mib() == 0);
}

fn a_full_disk_is_named_on_either_side(guest: &Guest) {
    let fill = "dd if=/dev/zero of=/file bs=1M count=70 conv=fsync status=none";
    guest.shell("--disk-size 64M", fill).fails(1, &["No space left", "--disk-size"]);

    host("mkdir temporary; mount -t tmpfs -o size=4M none temporary");
    let words = ["the host has no room for its disk in temporary"];
    guest.shell("", &format!("{fill} || true")).env("TMPDIR", "temporary").fails(125, &words);
    let mut asked = guest.shell("--disk-size 1G", "true");
    asked.env("TMPDIR", "missing").fails(125, &["in missing; set TMPDIR"]);
    guest.shell("", "touch /file; test ! -e /dev/vda").env("TMPDIR", "missing").ok();
}

fn each_clone_has_the_roots_changes_to_itself(guest: &Guest) {
    const READ_FROM_DISK: &str = "sync; echo 3 > /proc/sys/vm/drop_caches; cat /note";
    let vm = guest.builder().start().unwrap();
    sh(&vm, &format!("echo saved > /note; {READ_FROM_DISK}"));
    vm.snapshot("saved").unwrap();
    sh(&vm, "echo later > /note; sync");
    drop(vm);
    for _ in 0..2 {
        let clone = VmBuilder::from_snapshot("saved").unwrap().start().unwrap();
        assert_eq!(sh(&clone, &format!("echo own >> /note; {READ_FROM_DISK}")), "saved\nown\n");
    }
}
