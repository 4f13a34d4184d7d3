//! Disks in the VMM.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::own_init::*;
use crate::support::*;

crate::scenarios! {
    fio_verifies_several_queues_and_ranges_are_freed {
        kernels: [Ringlet], rings: [Packed, Split], host: Any, isolated: true, seconds: 15,
    }
}

const SH: Script = Script::new(include_str!("disks.sh"));

fn fio_verifies_several_queues_and_ranges_are_freed(guest: &Guest) {
    // The image starts like a qcow2 file, which `image_type=raw` must override.
    host("printf 'QFI\\373' > disk; truncate -s 8M disk");
    let allocated_kib = || fs::metadata("disk").unwrap().blocks() / 2;
    let flags = "--cpus boot=2 --fs tag=host,path=/,readonly=on
        --disk path=disk,num_queues=2,direct=on,serial=abc,image_type=raw";
    let mut vm = Session::start(vm(guest, flags, "", &SH.call("verify_and_discard")));
    vm.values_until("verified").assert(&[("serial", "abc"), ("queues", "0\n1")]);
    assert!(allocated_kib() > 7000);
    vm.say("\n");
    vm.finish();
    assert_eq!(allocated_kib(), 0);
    assert!(fs::read("disk").unwrap().iter().all(|&byte| byte == 0));
}
