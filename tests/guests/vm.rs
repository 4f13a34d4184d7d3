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
    every_device_works {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any,
        quick: [(Ringlet, Packed), (Distribution, Split)], seconds: 8,
    }
    vsock_streams_go_both_ways {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any, seconds: 10,
    }
    a_reset_boots_again_and_the_power_button_is_heard {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any,
    }
    a_panic_is_a_failure { kernels: [Ringlet, Distribution], rings: [Packed], host: Any }
    every_kind_of_reset_and_crash_is_recognized {
        kernels: [Ringlet], rings: [Packed], host: Any, seconds: 12,
    }
    the_serial_port_is_a_terminal_and_a_signal_stops_the_vm {
        kernels: [Ringlet], rings: [Packed], host: Any,
    }
    memory_is_shared_and_in_huge_pages_as_asked { kernels: [Ringlet], rings: [Packed], host: Any }
}

const SH: Script = Script::new(include_str!("vm.sh"));

pub fn every_device_works(guest: &Guest) {
    let data = noise((1 << 20) + 100);
    fs::write("data", &data).unwrap();
    fs::write("entropy", [b'r'; 1 << 16]).unwrap();
    host("truncate -s 2M blank; mkdir shared; echo stale > serial");
    let flags = "--cpus boot=2 --memory size=256M,shared=on --rng src=entropy --serial file=serial
        --disk path=data,readonly=on path=blank --fs tag=stuff,path=shared --vsock cid=3,socket=vsock";
    let mut vm = Session::start(vm(guest, flags, "", &SH.call("use_every_device")));
    let devices = vm.values_until("booted");
    guest.assert_virtio_devices(&devices, &[2, 2, 3, 4, 19, 26]);
    // Only the patched driver has VIRTIO_F_IN_ORDER on packed rings. Disks and shares complete
    // requests in any order.
    const IN_ORDER: usize = 35;
    let has_in_order = guest.is_patched() && guest.ring == ringlet::Ring::Packed;
    let expected: &[u32] = if has_in_order { &[4, 19, 3] } else { &[] };
    assert_eq!(virtio_devices_with(&devices, Some(IN_ORDER)), expected);
    guest.boot("vm --disk path=blank").fails(1, &["it is in use"]);
    vm.say("you\n");
    vm.values_until("flooding").assert(&[
        ("heard", "you"),
        ("vda_read_only", "1"),
        ("vda_sectors", "2049"),
        ("vdb_read_only", "0"),
        ("vdb_cache", "write back"),
        ("shared_files", "copy\nrandom"),
        ("cpus", "2"),
    ]);
    assert_eq!(vm.expect("\n20000\n"), host("seq 19999").trim_end());
    vm.finish();

    let padded = [data, vec![0; 412]].concat();
    assert!(fs::read("shared/copy").unwrap() == padded);
    assert!(fs::read("blank").unwrap()[256 << 10..][..padded.len()] == padded);
    assert_eq!(fs::read_to_string("shared/random").unwrap(), "rrrrrrrr");
    assert_eq!(fs::read_to_string("serial").unwrap(), "over serial\r\n");
    assert!(!Path::new("vsock").exists());
}

fn vsock_streams_go_both_ways(guest: &Guest) {
    let listener = UnixListener::bind("vsock_7000").unwrap();
    // A socket that a crashed VM left behind.
    drop(UnixListener::bind("vsock").unwrap());
    let flags = "--vsock cid=1234,socket=vsock --fs tag=host,path=/,readonly=on";
    let mut vm = Session::start(vm(guest, flags, "", &SH.call("echo_over_vsock")));
    let data = noise(1_500_000);
    vm.values_until("connecting").assert(&[("reached_closed_port", "no")]);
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
            let mut stream = connect(52);
            let data = &data[..len];
            assert!(read_until(&mut stream, "\n").starts_with("OK "));
            scope.spawn(move || assert!(exchange(&stream, data) == data));
        }
    });
    vm.say("\n");
    vm.finish();
}

pub fn a_reset_boots_again_and_the_power_button_is_heard(guest: &Guest) {
    host("truncate -s 1M disk");
    let script = SH.call("reboot_once; report_input_event");
    let mut vm = Session::start(vm(guest, "--cpus boot=2 --disk path=disk", "", &script));
    assert_eq!(vm.expect("second\n"), "first\n");
    signal(&vm.0, Signal::POWER);
    // EV_KEY, KEY_POWER, pressed.
    vm.values_until("reported").assert(&[("type", "1"), ("code", "116"), ("value", "1")]);
    vm.finish();
}

fn a_panic_is_a_failure(guest: &Guest) {
    let mut without_a_root = guest.boot(&format!("vm --console off --cmdline {SERIAL_CONSOLE}"));
    without_a_root.fails(1, &["the guest's kernel panicked", "Unable to mount root fs"]);
}

fn every_kind_of_reset_and_crash_is_recognized(guest: &Guest) {
    let crash = "echo c > /proc/sysrq-trigger";
    for parameters in if IS_X86 { ["reboot=k", "reboot=t"] } else { ["", "reboot=warm"] } {
        host("rm -f disk; truncate -s 1M disk");
        let script = SH.call(&format!("reboot_once; {crash}"));
        // Without pvpanic, the VMM can tell a panic only by the kind of reset.
        let parameters = format!("{parameters} initcall_blacklist=pvpanic_mmio_driver_init");
        let output = vm(guest, "--disk path=disk", &parameters, &script).feed(b"");
        assert!(text(&output.stdout).starts_with("first\n") && output.status.code() == Some(1));
        assert_eq!(text(&output.stderr), "ringlet: the guest's kernel panicked\n");
    }
    vm(guest, "", "panic=0", crash).fails(1, &["panicked"]);
    if IS_X86 {
        check_triple_fault(guest);
    }
}

fn check_triple_fault(guest: &Guest) {
    // Point the PVH entry at the start of the text, and put a `ud2` there.
    let mut kernel = fs::read(&guest.kernel).unwrap();
    let note = kernel.windows(8).position(|bytes| bytes == b"\x12\0\0\0Xen\0").unwrap();
    kernel[note + 8..][..4].copy_from_slice(&0x100_0000u32.to_le_bytes());
    kernel[0x20_0000..][..2].copy_from_slice(b"\x0f\x0b");
    fs::write("broken", kernel).unwrap();
    guest.ringlet("vm --kernel broken --cmdline nokaslr").fails(1, &["triple fault"]);
}

fn the_serial_port_is_a_terminal_and_a_signal_stops_the_vm(guest: &Guest) {
    let script = r#"echo ready; read -r line; echo "${#line} bytes"; sleep 1000"#;
    let mut terminal = Terminal::new();
    let vm = vm(guest, "--serial tty --vsock cid=3,socket=vsock", SERIAL_CONSOLE, script);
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
    // Returns the entry of guest RAM in the VMM's smaps.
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
