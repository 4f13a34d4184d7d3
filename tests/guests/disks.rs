//! Disks in the VMM.

use crate::own_init::*;
use crate::support::*;

crate::scenarios! {
    fio_verifies_several_queues_and_ranges_are_freed {
        kernels: [Ringlet], rings: [Packed, Split], host: Any, isolated: true,
    }
}

fn fio_verifies_several_queues_and_ranges_are_freed(guest: &Guest) {
    host("printf 'QFI\\373' > disk; truncate -s 8M disk");
    let script = format!(
        "{MOUNT_HOST}; echo $(cat /sys/block/vda/serial; echo; ls /sys/block/vda/mq)
        hosts fio --name=verify --filename=/dev/vda --direct=1 --ioengine=libaio --iodepth=32 --thread \
            --numjobs=2 --cpus_allowed=0,1 --cpus_allowed_policy=split --size=4M --offset_increment=4M \
            --rw=randwrite --bsrange=4k-256k --verify=crc32c --verify_state_save=0 > /log || cat /log
        echo verified; read -r line
        hosts /sbin/blkdiscard -f --length 7M /dev/vda 2> /dev/null
        hosts fallocate --punch-hole --offset 7M --length 1M /dev/vda"
    );
    let flags = "--cpus boot=2 --fs tag=host,path=/,readonly=on
        --disk path=disk,num_queues=2,direct=on,serial=abc,image_type=raw";
    let mut vm = Session::start(vm(guest, flags, "", &script));
    assert_eq!(vm.expect("verified\n"), "abc 0 1\n");
    assert!(host("du -k disk | cut -f 1").trim().parse::<u32>().unwrap() > 7000);
    vm.say("\n");
    vm.finish();
    assert_eq!(host("du -k disk; tr -d '\\0' < disk"), "0\tdisk\n");
}
