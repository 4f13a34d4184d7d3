//! Persistent memory.

use std::fs;

use rustix::process::Signal;

use crate::own_init::*;
use crate::support::*;

crate::scenarios! {
    file_systems_map_their_files {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any,
        isolated: true, seconds: 10, arm: LargePages,
    }
    what_was_synced_survives_a_kill {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true, long: Long, seconds: 40, arm: LargePages,
    }
    a_failed_sync_reaches_the_guest {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true,
    }
    vms_share_an_image_and_never_change_it {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true,
        quick: [], rest: Exotic,
    }
    a_full_host_disk_is_named { kernels: [Ringlet], rings: [Packed], host: Any, isolated: true }
}

const SH: Script = Script::new(include_str!("pmem.sh"));

fn file_systems_map_their_files(guest: &Guest) {
    host("mke2fs -q -t ext4 -b 4096 ext4 32M > /dev/null");
    host("truncate -s 300M xfs; mkfs.xfs -q -d agcount=2 xfs");
    // Ringlet's kernel has no XFS.
    let types = if guest.is_patched() { &["ext4"][..] } else { &["ext4", "xfs"] };
    let script = SH.call(&format!("map_files {}", types.join(" ")));
    let flags = "--fs tag=host,path=/,readonly=on --pmem file=ext4 file=xfs";
    let drivers = [&PMEM_DRIVERS[..], &["crc32c_generic"], types].concat();
    let mut vm = Session::start(vm_with(&drivers, guest, flags, "", &script));
    let values = vm.values_until("finished");
    guest.assert_virtio_devices(&values, &[3, 4, 26, 27, 27]);
    vm.finish();
    for name in types {
        values.assert(&[
            (&format!("{name}_bypassed_page_cache"), "yes"),
            (&format!("{name}_mmap_errors"), "mmap: Operation not supported"),
        ]);
        let image = fs::read(name).unwrap();
        assert!(image.chunks(4096).any(|page| page == [b'Z'; 4096]), "{name}");
    }
}

fn what_was_synced_survives_a_kill(guest: &Guest) {
    host("mke2fs -q -t ext4 -b 4096 -N 4096 image 64M > /dev/null");
    let script = SH.call("sync_files");
    let mut command =
        vm_with(&PMEM_DRIVERS, guest, "--memory size=128M --pmem file=image", "", &script);
    let mut requests = String::new();
    let mut expected = String::new();
    for round in 1..=if guest.long { 100 } else { 2 } {
        let mut vm = Session(command.spawn().unwrap());
        let count = 1 + round * 7 % 20;
        // Linux drops input that arrives before it has opened its console.
        vm.expect("ready\n");
        vm.say(&format!("{round}\n"));
        vm.expect(&format!("synced {count}\n"));
        signal(&vm.0, Signal::KILL);
        vm.0.wait().unwrap();
        for file in 1..=count {
            requests += &format!("cat {round}/{file}\n");
            expected.extend((round..=999).step_by(file).map(|number| format!("{number}\n")));
        }
        fs::write("requests", &requests).unwrap();
        let found = host(&SH.call("read_image"));
        assert!(found == expected, "round {round}: {found}");
    }
}

fn a_failed_sync_reaches_the_guest(guest: &Guest) {
    host("truncate -s 2M image");
    let script = SH.call("sync_three_times");
    let vm = vm_with(&PMEM_DRIVERS, guest, "--pmem file=image", "", &script);
    let mut strace = piped("strace");
    strace.args("-f --seccomp-bpf -o trace -e trace=fdatasync -e signal=none".split(' '));
    strace.args(["-e", "inject=fdatasync:error=EIO:delay_enter=500ms:when=2"]);
    strace.arg(vm.get_program()).args(vm.get_args());
    let mut vm = Session::start(strace);
    // Only the second fdatasync fails, but its data is lost, so every later sync must fail too.
    vm.values_until("finished").assert(&[("first", "yes"), ("second", "no"), ("third", "no")]);
    assert!(vm.finish_with_log().contains("a flush of pmem failed"));
}

fn vms_share_an_image_and_never_change_it(guest: &Guest) {
    let image = [&b"old\n"[..], &noise(3_000_001)].concat();
    fs::write("image", &image).unwrap();
    let script = SH.call(&format!("write_and_read_back {}", image.len()));
    let mut vms = [("readonly", "old"), ("discard_writes", "new")].map(|(mode, seen)| {
        let flags = format!("--memory size=128M --pmem file=image,{mode}=on");
        let mut vm = Session::start(vm_with(&PMEM_DRIVERS, guest, &flags, "", &script));
        vm.values_until("finished").assert(&[
            ("image_is_blank", "no"),
            ("size", "4194304"),
            ("nonzero_padding", "0"),
            ("first_line", seen),
        ]);
        vm
    });
    guest.boot("vm --pmem file=image").fails(1, &["it is in use"]);
    assert!(fs::read("image").unwrap() == image);

    host("truncate -s 1M image");
    for vm in &mut vms {
        vm.say("\n");
    }
    for vm in vms {
        let output = vm.0.wait_with_output().unwrap();
        let log = text(&output.stderr);
        let words = "lost a part of image: it was truncated";
        assert!(log.contains(words) && output.status.code() == Some(1), "{log}");
    }
}

fn a_full_host_disk_is_named(guest: &Guest) {
    host("mkdir small; mount -t tmpfs -o size=1M none small; truncate -s 8M small/image");
    let script = "await -e /dev/pmem0; cat /dev/pmem0 > /dev/null";
    let vm = |flags| vm_with(&PMEM_DRIVERS, guest, flags, "", script);
    vm("--pmem file=small/image").fails(1, &["has no room for all 8 MiB"]);
    vm("--pmem file=small/image,readonly=on").fails(1, &["small/image: its file system is full"]);
}
