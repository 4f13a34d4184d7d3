//! The virtio-mmio transport. Most scenarios are those of PCI.

use std::fs;

use ringlet::{Disk, Share, VmBuilder};

use crate::support::*;
use crate::{snapshots, vm};

crate::scenarios! {
    every_device_works {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any, seconds: 8,
    }
    every_device_goes_on {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Parallel,
        isolated: true, seconds: 30, arm: LargePages,
    }
    every_daemon_goes_on {
        kernels: [Ringlet], rings: [Packed, Split], host: Any, isolated: true, quick: [], seconds: 40,
    }
    a_reset_boots_again { kernels: [Ringlet, Distribution], rings: [Packed], host: Any, quick: [] }
    a_stored_snapshot_keeps_working {
        kernels: [Ringlet], rings: [Packed], host: Emulated, isolated: true, arm: No,
    }
    it_is_chosen_only_where_it_is_faster_and_known_to_work {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Any,
        quick: [(Ringlet, Packed)], seconds: 12,
    }
    a_full_machine_runs_commands_without_pci {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Any, seconds: 10,
    }
}

fn every_device_works(guest: &Guest) {
    vm::every_device_works(&guest.on_mmio());
}

fn every_device_goes_on(guest: &Guest) {
    snapshots::devices::every_device_goes_on(&guest.on_mmio());
}

fn every_daemon_goes_on(guest: &Guest) {
    snapshots::devices::every_daemon_goes_on(&guest.on_mmio());
}

fn a_reset_boots_again(guest: &Guest) {
    vm::a_reset_boots_again_and_the_power_button_is_heard(&guest.on_mmio());
}

/// The guest is `tests/fixtures/mmio/guest.c`, saved after three rounds.
fn a_stored_snapshot_keeps_working(guest: &Guest) {
    snapshots::format::unpack_fixture("mmio-3", "mmio");
    host("mount --bind mmio/mnt /mnt");
    let output = guest.ringlet("vm --restore source_url=mmio").feed(b"..!");
    assert_eq!(text(&output.stdout), "3 4\n4 4\n", "{}", text(&output.stderr));
    assert_eq!(fs::read("/mnt/disk").unwrap()[0], 5);
}

fn it_is_chosen_only_where_it_is_faster_and_known_to_work(guest: &Guest) {
    let has_pci = |flags| {
        // The guest has no entropy device, so without RDRAND only the command's seed fills its pool.
        let script = "grep -qx 256 /proc/sys/kernel/random/entropy_avail; ls /sys/bus/pci/devices";
        let output = guest.shell(flags, script).feed(b"");
        assert!(output.status.success(), "{}", text(&output.stderr));
        !output.stdout.is_empty()
    };
    assert_eq!(has_pci("--cmdline random.trust_cpu=off"), !guest.is_patched());
    assert!(has_pci("--share .:/shared"));
    assert!(has_pci("--transport pci"));
}

/// With this many devices, some share an interrupt.
fn a_full_machine_runs_commands_without_pci(guest: &Guest) {
    host("mkdir shared; echo old > shared/file");
    let mut builder = guest.on_mmio().builder().rng(false).hotplug(true).disk_size(0);
    let letters: String = ('a'..='z').collect();
    for letter in letters.chars().map(String::from) {
        fs::write(&letter, letter.repeat(512)).unwrap();
        builder = builder.disk(Disk::new(letter).read_only(true));
    }
    let vm = builder.share(Share::new("shared", "/shared").dax(true)).start().unwrap();
    assert_eq!(sh(&vm, "ls /sys/bus/pci/devices; ls /sys/bus/virtio/devices | wc -l"), "29\n");
    assert_eq!(sh(&vm, "cat /shared/file"), "old\n");
    let refusal = vm.add_device(Disk::new("a").read_only(true)).unwrap_err().to_string();
    assert!(refusal.contains("virtio-mmio has none"), "{refusal}");

    vm.snapshot("saved").unwrap();
    drop(vm);
    fs::write("shared/file", "new\n").unwrap();
    let clone = VmBuilder::from_snapshot("saved").unwrap().start().unwrap();
    assert_eq!(sh(&clone, "head -qc 1 /dev/vd?; cat /shared/file"), letters + "new\n");

    let on_pci = VmBuilder::from_snapshot("saved").unwrap().transport(guest.transport);
    let refusal = on_pci.prepare().err().unwrap().to_string();
    assert!(refusal.contains("has the transport mmio"), "{refusal}");
}
