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
        isolated: true, seconds: 30,
    }
    every_daemon_goes_on {
        kernels: [Ringlet], rings: [Packed, Split], host: Any, isolated: true, quick: [], seconds: 40,
    }
    a_reset_boots_again { kernels: [Ringlet, Distribution], rings: [Packed], host: Any, quick: [] }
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

/// With this many devices, some share an interrupt.
fn a_full_machine_runs_commands_without_pci(guest: &Guest) {
    host("mkdir shared; echo old > shared/file");
    let mut builder = guest.on_mmio().builder().rng(false).hotplug(true);
    let letters: String = ('a'..='z').collect();
    for letter in letters.chars().map(String::from) {
        fs::write(&letter, letter.repeat(512)).unwrap();
        builder = builder.disk(Disk::new(letter).read_only(true));
    }
    let vm = builder.share(Share::new("shared", "/shared").dax(true)).start().unwrap();
    assert_eq!(sh(&vm, "ls /sys/bus/pci/devices; ls /sys/bus/virtio/devices | wc -l"), "29\n");
    assert_eq!(sh(&vm, "cat /shared/file"), "old\n");
    let refusal = vm.add_device(Disk::new("a").read_only(true)).unwrap_err().to_string();
    assert!(refusal.contains("virtio-mmio has no hotplug"), "{refusal}");

    vm.snapshot("saved").unwrap();
    drop(vm);
    fs::write("shared/file", "new\n").unwrap();
    let clone = VmBuilder::from_snapshot("saved").unwrap().start().unwrap();
    assert_eq!(sh(&clone, "head -qc 1 /dev/vd?; cat /shared/file"), letters + "new\n");

    let on_pci = VmBuilder::from_snapshot("saved").unwrap().transport(guest.transport);
    let refusal = on_pci.prepare().err().unwrap().to_string();
    assert!(refusal.contains("has the transport mmio"), "{refusal}");
}
