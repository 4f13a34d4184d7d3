//! Disks and pmem images that have changed since a snapshot.

use std::fs;

use ringlet::{Disk, Error, Pmem, Vm, VmBuilder};

use crate::support::*;

crate::scenarios! {
    a_restore_takes_only_the_contents_that_the_guest_left {
        kernels: [Ringlet], rings: [Packed], host: Any, seconds: 10,
    }
}

#[track_caller]
fn assert_refused(builder: VmBuilder, image: &str) {
    let Some(Error::Restore { source, .. }) = builder.prepare().err() else { panic!("{image}") };
    let words = format!("{image} has changed since the snapshot");
    assert!(
        source.to_string().contains(&words) && source.to_string().contains("a copy"),
        "{source}"
    );
}

fn put(vm: &Vm, text: &str, device: &str) {
    sh(vm, &format!("printf {text} | dd of=/dev/{device} conv=fsync status=none"));
}

fn a_restore_takes_only_the_contents_that_the_guest_left(guest: &Guest) {
    host("truncate -s 2M disk fixed late pmem");
    let builder = guest.builder().hotplug(true).pmem(Pmem::new("pmem"));
    let vm =
        builder.disk(Disk::new("disk")).disk(Disk::new("fixed").read_only(true)).start().unwrap();
    vm.add_device(Disk::new("late")).unwrap();
    sh(&vm, "until [ -e /dev/vdc -a -e /dev/pmem0 ]; do sleep 0.1; done");
    put(&vm, "first", "pmem0");
    vm.snapshot("full").unwrap();
    host("mkdir first; cp disk fixed late pmem first");

    // The VM runs on, and makes its raw disk look like a VHDX image.
    put(&vm, "vhdxfile", "vda");
    put(&vm, "second", "vdc");
    vm.pause().and_then(|()| vm.snapshot_diff("diff", "full")).unwrap();
    host("mkdir second; cp --sparse=never disk fixed late pmem second");
    vm.resume().unwrap();
    put(&vm, "third", "pmem0");
    drop(vm);

    let saved = |name: &str| VmBuilder::from_snapshot(name).unwrap();
    let with_copies = |name: &str, [disk, fixed, late, pmem]: [&str; 4]| {
        saved(name)
            .disk(Disk::new(format!("{disk}/disk")))
            .disk(Disk::new(format!("{fixed}/fixed")).read_only(true))
            .disk(Disk::new(format!("{late}/late")))
            .pmem(Pmem::new(format!("{pmem}/pmem")))
    };
    assert_refused(saved("full"), "/disk");
    assert_refused(saved("diff"), "/pmem");
    assert_refused(with_copies("full", ["second", "first", "first", "first"]), "second/disk");
    assert_refused(with_copies("diff", ["second", "second", "first", "second"]), "first/late");
    with_copies("full", ["first"; 4]).prepare().unwrap();

    let clone = with_copies("diff", ["second"; 4]).start().unwrap();
    let script = "for device in vda vdc pmem0; do echo $device=$(head -c 5 /dev/$device); done";
    Values::parse(&sh(&clone, script)).assert(&[
        ("vda", "vhdxf"),
        ("vdc", "secon"),
        ("pmem0", "first"),
    ]);
    drop(clone);
    assert!(fs::exists("diff/images.verified").unwrap());
    let clone = with_copies("diff", ["second"; 4]).start().unwrap();
    put(&clone, "clone", "vda");
    drop(clone);
    assert_refused(with_copies("diff", ["second"; 4]), "second/disk");

    host("cp disk second; cp first/pmem .; echo changed | dd of=fixed conv=notrunc status=none");
    with_copies("diff", ["second"; 4]).prepare().unwrap();
    assert_refused(saved("diff"), "/fixed");
}
