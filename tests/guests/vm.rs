//! `ringlet vm`, with a BusyBox initramfs.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::thread;

use rustix::process::Signal;

use crate::own_init::*;
use crate::support::*;
use crate::terminal::Terminal;

crate::scenarios! {
    every_device_works { kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any }
    vsock_streams_go_both_ways {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any,
    }
    a_reset_boots_again_and_the_power_button_is_heard {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any,
    }
    a_panic_is_a_failure { kernels: [Ringlet, Distribution], rings: [Packed], host: Any }
    every_kind_of_reset_and_crash_is_recognized { kernels: [Ringlet], rings: [Packed], host: Any }
    the_serial_port_is_a_terminal_and_a_signal_stops_the_vm {
        kernels: [Ringlet], rings: [Packed], host: Any,
    }
    memory_is_shared_and_in_huge_pages_as_asked { kernels: [Ringlet], rings: [Packed], host: Any }
}

fn every_device_works(guest: &Guest) {
    let data = noise((1 << 20) + 100);
    fs::write("data", &data).unwrap();
    fs::write("entropy", [b'r'; 1 << 16]).unwrap();
    host("truncate -s 2M blank; mkdir shared; echo stale > serial");
    let script = format!(
        r#"{REPORT_RINGS}; echo end
        read -r line; echo "heard $line"; echo over serial > /dev/ttyS0
        cat /sys/block/vda/ro /sys/block/vda/size /sys/block/vdb/ro /sys/block/vdb/queue/write_cache
        dd if=/dev/vda of=/dev/vdb bs=256k seek=1 conv=fsync 2> /dev/null
        mount -t virtiofs stuff /mnt; cat /dev/vda > /mnt/copy; head -c 8 /dev/hwrng > /mnt/random
        umount /mnt; mount -t virtiofs stuff /mnt; ls -1 /mnt | cat; nproc; seq 20000 | cat"#
    );
    let flags = "--cpus boot=2 --memory size=256M,shared=on --rng src=entropy --serial file=serial
        --disk path=data,readonly=on path=blank --fs tag=stuff,path=shared --vsock cid=3,socket=vsock";
    let mut vm = Session::start(vm(guest, flags, "", &script));
    let report = vm.expect("end\n");
    guest.assert_rings(&report, &[2, 2, 3, 4, 19, 26]);
    // Only the patched driver knows in-order completion, and disks and shares don't keep the order.
    let in_order = report.lines().filter(|it| it.split(' ').nth(1).unwrap()[35..].starts_with('1'));
    let expected = guest.is_patched() && guest.ring == ringlet::Ring::Packed;
    let expected = if expected { &["0x0004", "0x0013", "0x0003"][..] } else { &[] };
    assert_eq!(in_order.map(|it| &it[..6]).collect::<Vec<_>>(), expected);
    guest.boot("vm --disk path=blank").fails(1, &["it is in use"]);
    vm.say("you\n");
    assert_eq!(vm.expect("2\n1\n2\n"), "heard you\n1\n2049\n0\nwrite back\ncopy\nrandom\n");
    assert_eq!(vm.expect("\n20000\n"), host("seq 3 19999").trim_end());
    vm.finish();

    let padded = [data, vec![0; 412]].concat();
    assert!(fs::read("shared/copy").unwrap() == padded);
    assert!(fs::read("blank").unwrap()[256 << 10..][..padded.len()] == padded);
    assert_eq!(host("cat shared/random serial; test ! -e vsock"), "rrrrrrrrover serial\r\n");
}

fn vsock_streams_go_both_ways(guest: &Guest) {
    let script = r#"socat() { hosts socat -t 600 -b 100000 "$@"; }
        socat VSOCK-CONNECT:2:7001 - < /dev/null 2> /dev/null || echo refused
        socat VSOCK-CONNECT:2:7000 EXEC:/bin/cat
        socat -d -d VSOCK-LISTEN:52,fork EXEC:/bin/cat 2>&1 | (grep -m 1 listening; cat > /dev/null) &
        read -r line"#;
    let listener = UnixListener::bind("vsock_7000").unwrap();
    // A socket that a crashed VM left behind.
    drop(UnixListener::bind("vsock").unwrap());
    let flags = "--vsock cid=1234,socket=vsock --fs tag=host,path=/,readonly=on";
    let mut vm = Session::start(vm(guest, flags, "", &format!("{MOUNT_HOST}; {script}")));
    let data = noise(1_500_000);
    assert_eq!(vm.expect("refused\n"), "");
    assert!(exchange(&listener.accept().unwrap().0, &data) == data);

    vm.expect("listening");
    vm.expect("\n");
    let connect = |port| {
        let mut stream = UnixStream::connect("vsock").unwrap();
        writeln!(stream, "CONNECT {port}").unwrap();
        stream
    };
    assert_eq!(connect(53).read(&mut [0]).unwrap(), 0, "nobody listens there");
    thread::scope(|scope| {
        for len in [0, 1, 70_000, data.len()] {
            let (mut stream, data) = (connect(52), &data[..len]);
            assert!(read_until(&mut stream, "\n").starts_with("OK "));
            scope.spawn(move || assert!(exchange(&stream, data) == data));
        }
    });
    vm.say("\n");
    vm.finish();
}

/// Counts boots on a disk, and resets after the first.
const REBOOT_ONCE: &str = r#"if [ "$(head -c 1 /dev/vda)" != x ]; then
    echo first; printf x | dd of=/dev/vda conv=fsync 2> /dev/null; reboot -f; fi"#;

fn a_reset_boots_again_and_the_power_button_is_heard(guest: &Guest) {
    host("truncate -s 1M disk");
    // An input event ends in its type, code and value.
    let script = format!(
        "{REBOOT_ONCE}; exec 3< /dev/input/event0; echo second; head -c 24 <&3 | od -An -j 16 -d"
    );
    let mut vm = Session::start(vm(guest, "--cpus boot=2 --disk path=disk", "", &script));
    assert_eq!(vm.expect("second\n"), "first\n");
    signal(&vm.0, Signal::POWER);
    let (key, power, pressed) = ("1", "116", "1");
    assert_eq!(vm.expect("\n").split_whitespace().collect::<Vec<_>>(), [key, power, pressed, "0"]);
    vm.finish();
}

fn a_panic_is_a_failure(guest: &Guest) {
    let mut without_a_root = guest.boot("vm --console off --cmdline console=ttyS0");
    without_a_root.fails(1, &["the guest's kernel panicked", "Unable to mount root fs"]);
}

fn every_kind_of_reset_and_crash_is_recognized(guest: &Guest) {
    let crash = "echo c > /proc/sysrq-trigger";
    for parameters in ["reboot=k", "reboot=t"] {
        host("rm -f disk; truncate -s 1M disk");
        let script = format!("{REBOOT_ONCE}; {crash}");
        // Without pvpanic, only the kind of reset tells of the panic.
        let parameters = format!("{parameters} initcall_blacklist=pvpanic_mmio_driver_init");
        let output = vm(guest, "--disk path=disk", &parameters, &script).feed(b"");
        assert!(text(&output.stdout).starts_with("first\n") && output.status.code() == Some(1));
        assert_eq!(text(&output.stderr), "ringlet: the guest's kernel panicked\n");
    }
    vm(guest, "", "panic=0", crash).fails(1, &["panicked"]);

    // Undefined instructions where the code should be.
    let mut kernel = fs::read(&guest.kernel).unwrap();
    let note = kernel.windows(8).position(|bytes| bytes == b"\x12\0\0\0Xen\0").unwrap();
    kernel[note + 8..][..4].copy_from_slice(&0x100_0000u32.to_le_bytes());
    kernel[0x20_0000..][..2].copy_from_slice(b"\x0f\x0b");
    fs::write("broken", kernel).unwrap();
    guest.ringlet("vm --kernel broken").fails(1, &["triple fault"]);
}

fn the_serial_port_is_a_terminal_and_a_signal_stops_the_vm(guest: &Guest) {
    let script = r#"echo ready; read -r line; echo "${#line} bytes"; sleep 1000"#;
    let mut terminal = Terminal::new();
    let vm = vm(guest, "--serial tty --vsock cid=3,socket=vsock", "console=ttyS0", script);
    let job = terminal.job(&vm).spawn().unwrap();
    terminal.expect("ready\n");
    // Far more than the port's FIFO holds.
    terminal.type_in(&format!("{}\r", "k".repeat(1000)));
    assert_eq!(terminal.expect("\n"), "1000 bytes\n");
    signal(&job, Signal::TERM);
    terminal.finish(job, 128 + 15);
    assert!(!Path::new("vsock").exists());
}

fn memory_is_shared_and_in_huge_pages_as_asked(guest: &Guest) {
    // The host's own account of the 128 MiB mapping.
    let mapping = |options: &str| {
        let flags = format!("--memory size=128M,{options}");
        let mut vm = Session::start(vm(guest, &flags, "", "echo ready; read -r line"));
        vm.expect("ready\n");
        let maps = fs::read_to_string(format!("/proc/{}/smaps", vm.0.id())).unwrap();
        vm.say("\n");
        vm.finish();
        let (before, after) = maps.split_once("\nSize:             131072 kB").unwrap();
        let (fields, flags) = after.split_once("VmFlags:").unwrap();
        [before.lines().last().unwrap(), fields, flags.lines().next().unwrap(), " "].concat()
    };
    let private = mapping("shared=off");
    assert!(private.contains(" rw-p ") && private.contains(" hg "), "{private}");
    assert!(
        u64::from_str_radix(private.split('-').next().unwrap(), 16)
            .unwrap()
            .is_multiple_of(2 << 20)
    );
    let shared = mapping("shared=on,thp=off");
    assert!(shared.contains(" rw-s ") && shared.contains(" nh "), "{shared}");

    guest.boot("vm --memory size=1000G,hugepages=on").fails(1, &["vm.nr_hugepages"]);
}
