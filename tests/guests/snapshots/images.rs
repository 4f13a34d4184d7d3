//! Disks and pmem images that have changed since a snapshot.

use std::fs;

use ringlet::{Disk, Error, Pmem, Vm, VmBuilder};

use crate::support::*;

crate::scenarios! {
    a_restore_takes_only_the_contents_that_the_guest_left {
        kernels: [Ringlet], rings: [Packed], host: Any, seconds: 10,
    }
    a_snapshot_with_disks_restores_many_times {
        kernels: [Ringlet], rings: [Packed], host: Any, seconds: 15,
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

fn a_snapshot_with_disks_restores_many_times(guest: &Guest) {
    const READ: &str = "for device in vda vdb pmem0; do
        dd if=/dev/$device iflag=direct bs=4k count=1 status=none | head -c 5; done";
    host("truncate -s 2M pmem; truncate -s 1G disk; echo fixed > fixed");
    let builder = guest.builder().pmem(Pmem::new("pmem")).disk(Disk::new("disk"));
    let vm = builder.disk(Disk::new("fixed").read_only(true)).start().unwrap();
    let put_both = |vm: &Vm, text| ["vda", "pmem0"].map(|device| put(vm, text, device));
    put_both(&vm, "saved");
    vm.snapshot_with_disks("saved", None).unwrap();
    put_both(&vm, "later");

    // The original still runs, and has its images locked.
    let saved = |name: &str| VmBuilder::from_snapshot(name).unwrap();
    let clone = saved("saved").start().unwrap();
    assert_eq!(sh(&clone, READ), "savedfixedsaved");
    put_both(&clone, "clone");
    clone.snapshot_diff("diff", "saved").unwrap();
    drop((vm, clone));
    host("rm disk pmem");
    assert_eq!(sh(&saved("diff").start().unwrap(), READ), "clonefixedclone");

    let with_own_disk =
        || saved("saved").disk(Disk::new("own")).disk(Disk::new("fixed").read_only(true));
    let keeper = with_own_disk().start().unwrap();
    assert_eq!(sh(&keeper, READ), "savedfixedsaved");
    put(&keeper, "owned", "vda");
    drop(keeper);
    assert_eq!(host("head -c 5 own; stat -c ' %s' own"), "owned 1073741824\n");
    let Some(Error::Restore { source, .. }) = with_own_disk().prepare().err() else { panic!() };
    assert!(source.to_string().contains("give a path that doesn't exist yet"), "{source}");
    assert_eq!(host("ls -A saved"), "vm.snapshot\nvm.snapshot.verified\n");
}
