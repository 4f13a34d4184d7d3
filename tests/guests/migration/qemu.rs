//! QEMU's own live migration, of a guest whose devices are Ringlet's daemons.

use std::io::Write;
use std::os::unix::net::UnixStream;

use ringlet::Ring;
use ringlet_test_driver::daemon::eventually;

use super::{SH, check_locks, start_daemons, start_echo_server, start_verifier, verifier};
use crate::daemons::ours;
use crate::harness::QEMU_10;
use crate::network::make_tap;
use crate::own_init::*;
use crate::snapshots::devices::check_progress;
use crate::support::*;

crate::scenarios! {
    the_daemons_migrate_a_guest_with_many_dimms {
        kernels: [Ringlet], rings: [Packed, Split], host: Native, isolated: true, long: Long, seconds: 25,
    }
}

/// A memory table has room for eight regions.
const DIMMS: usize = 10;

fn start_qemu(guest: &Guest, side: usize, more: &str) -> Session {
    let packed = if guest.ring == Ring::Packed { "on" } else { "off" };
    let mut line = format!(
        "-machine q35,memory-backend=ram -accel tcg,thread=single -cpu max -m 256M,slots={DIMMS},maxmem=1G
        -object memory-backend-memfd,id=ram,size=256M,share=on -nodefaults -display none -no-reboot
        -monitor unix:monitor{side},server=on,wait=off -initrd initramfs -chardev stdio,id=console,signal=off
        -device virtio-serial-pci -device virtconsole,chardev=console -device virtio-rng-pci
        -netdev vhost-user,id=lan,chardev=net {more}"
    );
    for dimm in 0..DIMMS {
        line += &format!(
            " -object memory-backend-memfd,id=dimm{dimm},size=2M,share=on -device pc-dimm,memdev=dimm{dimm}"
        );
    }
    for (socket, device) in [
        ("blk", "vhost-user-blk-pci,chardev=blk"),
        ("pattern", "vhost-user-blk-pci,chardev=pattern"),
        ("net", "virtio-net-pci,netdev=lan,vectors=0,romfile="),
        ("files", "vhost-user-fs-pci,chardev=files,tag=files"),
        ("host", "vhost-user-fs-pci,chardev=host,tag=host"),
    ] {
        line += &format!(
            " -chardev socket,id={socket},path={socket}{side} -device {device},packed={packed}"
        );
    }
    let mut qemu = piped(format!("{QEMU_10}/qemu-system-x86_64"));
    qemu.args(line.split_whitespace()).arg("-kernel").arg(&guest.kernel);
    qemu.args(["-append", "console=hvc0 loglevel=0 panic=-1 no_timer_check"]);
    Session::start(qemu)
}

/// Returns the monitor's answer.
fn monitor(side: usize, command: &str) -> String {
    let mut socket = UnixStream::connect(format!("monitor{side}")).unwrap();
    read_until(&mut socket, "(qemu) ");
    writeln!(socket, "{command}").unwrap();
    read_until(&mut socket, "(qemu) ")
}

/// Waits for a migration to end. The monitor's own wait may end early, while devices are being saved.
fn final_status(side: usize) -> String {
    loop {
        let status = monitor(side, "info migrate");
        if ["status: completed", "status: failed"].iter().any(|end| status.contains(end)) {
            return status;
        }
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
}

fn the_daemons_migrate_a_guest_with_many_dimms(guest: &Guest) {
    host("mkdir files dax; qemu-img create -q -f qcow2 disk.qcow2 2M");
    verifier::write_patterns(&["pattern", "files/pattern"]);
    make_tap("multi_queue");
    start_echo_server();
    let daemons = [0, 1].map(|side| {
        let host_share =
            ours(FS_DAEMON, &format!("host{side}"), "--shared-dir / --readonly --cache always");
        (start_daemons(side), host_share)
    });
    let script = format!("keep_busy '{}' disk files net", start_verifier("shared"));
    make_initramfs(guest, &SH.call(&script));
    let mut vm = start_qemu(guest, 0, "");
    assert_eq!(vm.expect("ready\n"), "");
    for round in 1..=super::rounds(guest) {
        let (from, to) = (1 - round % 2, round % 2);
        let next = start_qemu(guest, to, &format!("-incoming unix:link{round}"));
        eventually("QEMU listens", || std::fs::exists(format!("link{round}")).unwrap());
        monitor(from, &format!("migrate -d unix:link{round}"));
        let status = final_status(from);
        assert!(status.contains("status: completed"), "{status}");
        signal(&vm.0, rustix::process::Signal::KILL);
        vm.0.wait().unwrap();
        vm = next;
        check_progress(&mut vm);
        check_locks(guest, &["disk.qcow2"]);
    }
    vm.say("\n");
    vm.values_until("finished").assert(&[("open_file", "open"), ("kernel_errors", "")]);
    vm.finish_with_log();
    drop(daemons);
    host("qemu-img check -q disk.qcow2");
}
