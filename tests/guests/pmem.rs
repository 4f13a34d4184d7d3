//! Persistent memory.

use std::fs;

use rustix::process::Signal;

use crate::own_init::*;
use crate::support::*;

crate::scenarios! {
    file_systems_map_their_files {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any, isolated: true,
    }
    what_was_synced_survives_a_kill {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true, long: Long,
    }
    a_failed_sync_reaches_the_guest {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true,
    }
    vms_share_an_image_and_never_change_it {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true,
    }
    a_full_host_disk_is_named { kernels: [Ringlet], rings: [Packed], host: Any, isolated: true }
}

/// Linux registers the devices in the background.
fn once_there_is(device: &str) -> String {
    format!("until [ -e /dev/{device} ]; do sleep 0.1; done")
}

fn file_systems_map_their_files(guest: &Guest) {
    host(
        "mke2fs -q -t ext4 -b 4096 ext4 32M > /dev/null; truncate -s 300M xfs
        mkfs.xfs -q -d agcount=2 xfs",
    );
    // Ringlet's kernel has no XFS.
    let types = if guest.is_patched() { &["ext4"][..] } else { &["ext4", "xfs"] };
    let mut script = format!(
        "{MOUNT_HOST}; cached() {{ awk '/^Cached/ {{ print $2 }}' /proc/meminfo; }}; mkdir /host/tmp/m"
    );
    for (index, name) in types.iter().enumerate() {
        script += &format!(
            "; {}; cd /host/tmp; mount -t {name} -o dax /dev/pmem{index} m; before=$(cached)
            dd if=/dev/zero of=m/big bs=1M count=8 2> /dev/null; cat m/big > /dev/null
            test $(($(cached) - before)) -lt 1000
            hosts /sbin/xfs_io -c 'mmap -S 0 4k' -c 'mmap 0 4k' -c 'mwrite -S 0x5a 0 4k' /tmp/m/big 2>&1 || true
            umount m",
            once_there_is(&format!("pmem{index}"))
        );
    }
    let script = format!("{script}; echo end; {REPORT_RINGS}; echo end");
    let flags = "--fs tag=host,path=/,readonly=on --pmem file=ext4 file=xfs";
    let drivers = [&PMEM_DRIVERS[..], &["crc32c_generic"], types].concat();
    let mut vm = Session::start(vm_with(&drivers, guest, flags, "", &script));
    assert_eq!(vm.expect("end\n"), "mmap: Operation not supported\n".repeat(types.len()));
    guest.assert_rings(&vm.expect("end\n"), &[3, 4, 26, 27, 27]);
    vm.finish();
    for name in types {
        let image = fs::read(name).unwrap();
        assert!(image.chunks(4096).any(|page| page == [b'Z'; 4096]), "{name}");
    }
}

fn what_was_synced_survives_a_kill(guest: &Guest) {
    host("mke2fs -q -t ext4 -b 4096 -N 4096 image 64M > /dev/null");
    let script = format!(
        "{}; mount -t ext4 -o dax /dev/pmem0 /mnt; echo ready; read -r round
        mkdir /mnt/$round; cd /mnt/$round
        for it in $(seq 20); do seq $round $it 999 | dd of=$it conv=fsync 2> /dev/null; echo synced $it; done
        while :; do seq 999 > more; mv more last; sync; done",
        once_there_is("pmem0")
    );
    let mut command =
        vm_with(&PMEM_DRIVERS, guest, "--memory size=128M --pmem file=image", "", &script);
    let (mut requests, mut expected) = (String::new(), String::new());
    for round in 1..=if guest.long { 100 } else { 2 } {
        let (mut vm, count) = (Session(command.spawn().unwrap()), 1 + round * 7 % 20);
        // Linux drops what comes before it has opened its console.
        vm.expect("ready\n");
        vm.say(&format!("{round}\n"));
        vm.expect(&format!("synced {count}\n"));
        signal(&vm.0, Signal::KILL);
        vm.0.wait().unwrap();
        for file in 1..=count {
            requests += &format!("cat {round}/{file}\n");
            expected.extend((round..=999).step_by(file).map(|number| format!("{number}\n")));
        }
        // The next guest replays the journal itself, so this works on a copy.
        let found = host(&format!(
            "cp image copy; e2fsck -p -E journal_only copy > /dev/null 2>&1
            e2fsck -fn copy > log 2>&1 || cat log; printf '{requests}' | debugfs -f - copy 2>&1 | grep -v ^debugfs"
        ));
        assert!(found == expected, "round {round}: {found}");
    }
}

fn a_failed_sync_reaches_the_guest(guest: &Guest) {
    host("truncate -s 2M image");
    let script = format!(
        "{}; for it in 1 2 3; do echo $it | dd of=/dev/pmem0 conv=fsync 2> /dev/null && echo fine || echo failed; done
        echo end",
        once_there_is("pmem0")
    );
    let vm = vm_with(&PMEM_DRIVERS, guest, "--pmem file=image", "", &script);
    let mut strace = piped("strace");
    strace.args("-f --seccomp-bpf -o trace -e trace=fdatasync -e signal=none".split(' '));
    strace.args(["-e", "inject=fdatasync:error=EIO:delay_enter=500ms:when=2"]);
    strace.arg(vm.get_program()).args(vm.get_args());
    let mut vm = Session::start(strace);
    assert_eq!(vm.expect("end\n"), "fine\nfailed\nfailed\n");
    assert!(vm.finish_with_log().contains("a flush of pmem failed"));
}

fn vms_share_an_image_and_never_change_it(guest: &Guest) {
    let image = [&b"old\n"[..], &noise(3_000_001)].concat();
    fs::write("image", &image).unwrap();
    let script = format!(
        "{}; cmp -n {} /dev/pmem0 /dev/zero > /dev/null || blockdev --getsize64 /dev/pmem0
        tail -c 1000000 /dev/pmem0 | tr -d '\\0'
        for at in 0 1000; do echo new | dd of=/dev/pmem0 bs=4k seek=$at conv=fsync 2> /dev/null; done
        blockdev --flushbufs /dev/pmem0; head -n 1 /dev/pmem0; echo end
        read -r line; blockdev --flushbufs /dev/pmem0; cat /dev/pmem0 > /dev/null",
        once_there_is("pmem0"),
        image.len()
    );
    let mut vms = [("readonly", "old"), ("discard_writes", "new")].map(|(mode, seen)| {
        let flags = format!("--memory size=128M --pmem file=image,{mode}=on");
        let mut vm = Session::start(vm_with(&PMEM_DRIVERS, guest, &flags, "", &script));
        assert_eq!(vm.expect("end\n"), format!("4194304\n{seen}\n"));
        vm
    });
    guest.boot("vm --pmem file=image").fails(1, &["it is in use"]);
    assert!(fs::read("image").unwrap() == image);

    host("truncate -s 1M image");
    vms.iter_mut().for_each(|vm| vm.say("\n"));
    for vm in vms {
        let output = vm.0.wait_with_output().unwrap();
        let (log, words) = (text(&output.stderr), "lost a part of image: it was truncated");
        assert!(log.contains(words) && output.status.code() == Some(1), "{log}");
    }
}

fn a_full_host_disk_is_named(guest: &Guest) {
    host("mkdir small; mount -t tmpfs -o size=1M none small; truncate -s 8M small/image");
    let script = format!("{}; cat /dev/pmem0 > /dev/null", once_there_is("pmem0"));
    let vm = |flags| vm_with(&PMEM_DRIVERS, guest, flags, "", &script);
    vm("--pmem file=small/image").fails(1, &["has no room for all 8 MiB"]);
    vm("--pmem file=small/image,readonly=on").fails(1, &["small/image: its file system is full"]);
}
