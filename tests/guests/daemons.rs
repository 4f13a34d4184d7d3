//! Guests on vhost-user daemons, with Ringlet or another program as the frontend or the backend.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixListener;
use std::process::Command;
use std::{fs, thread};

use ringlet::Ring;
use ringlet_test_driver::daemon::{Daemon, eventually};
use rustix::process::Signal;

use crate::network::{iperf3_server, make_tap, received_by_tap};
use crate::own_init::*;
use crate::support::*;

crate::scenarios! {
    ringlet_uses_all_four {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any,
        isolated: true, quick: [(Ringlet, Split)], seconds: 12,
    }
    qemu_uses_all_four_and_outlives_their_restarts {
        kernels: [Ringlet], rings: [Packed, Split], host: Native, isolated: true, seconds: 20,
    }
    ringlet_outlives_their_restarts {
        kernels: [Ringlet], rings: [Packed, Split], host: Any, isolated: true, seconds: 30,
    }
    ringlet_uses_other_peoples_daemons {
        kernels: [Ringlet], rings: [Packed], host: Any,
        isolated: true, quick: [], rest: Exotic, seconds: 15,
    }
    the_file_daemon_honours_its_flags {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true, seconds: 8,
    }
    a_lost_daemon_stops_the_vm {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true,
        quick: [], rest: Exotic, seconds: 20,
    }
}

const SH: Script = Script::new(include_str!("daemons.sh"));

pub const BLK: &str = env!("CARGO_BIN_EXE_ringlet-vhost-blk");
pub const NET: &str = env!("CARGO_BIN_EXE_ringlet-vhost-net");
pub const VSOCK: &str = env!("CARGO_BIN_EXE_ringlet-vhost-vsock");

pub const RINGLET_FLAGS: &str = "--cpus boot=2 --disk vhost_user=on,socket=blk,num_queues=2
    --fs tag=stuff,socket=fs,num_queues=2 tag=host,socket=host --vsock vhost_user=on,socket=vsock
    --net vhost_user=on,socket=net,num_queues=4,mac=02:00:00:00:00:42";

/// Starts `program`, and waits for its `socket`.
fn start(program: &str, socket: &str, flags: &str) -> Daemon {
    let mut command = Command::new(program);
    command.args(flags.split_whitespace());
    Daemon::start(command, socket)
}

/// Like [`start`], for a daemon that takes `--socket-path`.
pub fn ours(program: &str, socket: &str, flags: &str) -> Daemon {
    start(program, socket, &format!("--socket-path {socket} {flags}"))
}

pub fn prepare_files() -> Vec<u8> {
    let data = noise(1 << 20);
    host("truncate -s 8M disk; mkdir shared");
    fs::write("shared/data", &data).unwrap();
    data
}

/// Starts the daemons that [`RINGLET_FLAGS`] connect to. There are two of the file daemon.
pub fn all_four() -> [Daemon; 5] {
    make_tap("multi_queue");
    [
        ours(BLK, "blk", "--blk-file disk --serial four"),
        ours(NET, "net", "--tap tap0 --queue-pairs 2"),
        ours(FS_DAEMON, "fs", "--shared-dir shared"),
        ours(FS_DAEMON, "host", "--shared-dir / --readonly --cache always"),
        ours(VSOCK, "vsock", "--guest-cid 42 --uds-path uds"),
    ]
}

/// The host's side of `use_storage_and_vsock`.
fn check_storage_and_vsock(vm: &mut Session, listener: UnixListener, data: &[u8], serial: &str) {
    vm.values_until("stored").assert(&[("serial", serial)]);
    assert!(
        fs::read("shared/copy").unwrap() == data && fs::read("disk").unwrap().starts_with(data)
    );
    // Not every daemon has half-close.
    let (stream, _) = listener.accept().unwrap();
    let mut echo = vec![0; data.len()];
    thread::scope(|scope| {
        scope.spawn(|| (&stream).write_all(data).unwrap());
        (&stream).read_exact(&mut echo).unwrap();
    });
    assert!(echo == data);
}

/// Checks each daemon under the VMM that `frontend` makes from a script. The guest then runs `more`.
fn use_all_four(
    guest: &Guest,
    data: &[u8],
    more: &str,
    frontend: impl Fn(&str) -> Command,
) -> Session {
    let vsock = UnixListener::bind("uds_7000").unwrap();
    let tcp = TcpListener::bind("10.9.0.1:7000").unwrap();
    let mut vm = Session::start(frontend(&SH.call(&format!("use_all_four; {more}"))));
    guest.assert_virtio_devices(&vm.values_until("booted"), &[1, 2, 3, 4, 19, 26, 26]);
    check_storage_and_vsock(&mut vm, vsock, data, "four");
    vm.values_until("connecting").assert(&[
        ("mac", "02:00:00:00:00:42"),
        ("disk_queues", "0\n1"),
        ("net_queues", "rx-0\nrx-1\ntx-0\ntx-1"),
    ]);
    assert!(exchange(&tcp.accept().unwrap().0, data) == data);
    vm
}

fn ringlet_uses_all_four(guest: &Guest) {
    let data = prepare_files();
    let daemons = all_four();
    use_all_four(guest, &data, "", |script| vm(guest, RINGLET_FLAGS, "", script)).finish();
    for mut daemon in daemons {
        assert!(daemon.stop(Signal::TERM).success());
    }
    // The daemons have removed their sockets.
    assert_eq!(host("ls"), "disk\ninitramfs\nshared\ntree\nuds_7000\n");
}

/// Kills the daemon five times, each just after `progress` has moved.
fn restart_under_load<T: PartialOrd>(daemon: &mut Daemon, progress: impl Fn() -> T) {
    for _ in 0..5 {
        let before = progress();
        eventually("the guest goes on", || progress() > before);
        daemon.restart(Signal::KILL);
    }
}

fn check_restarts(mut vm: Session, [blk, net, ..]: &mut [Daemon; 5]) -> String {
    let _server = iperf3_server();
    restart_under_load(blk, || fs::metadata("disk").unwrap().modified().unwrap());
    host("touch shared/enough-disk");
    assert_eq!(vm.expect("verified\n"), "");
    restart_under_load(net, || received_by_tap().0 >> 18);
    host("touch shared/enough-network");
    assert_eq!(vm.expect("transferred\n"), "");
    vm.finish_with_log()
}

fn ringlet_outlives_their_restarts(guest: &Guest) {
    let data = prepare_files();
    let mut daemons = all_four();
    let vm =
        use_all_four(guest, &data, "apply_load", |script| vm(guest, RINGLET_FLAGS, "", script));
    let log = check_restarts(vm, &mut daemons);
    assert!(
        log.lines().count() > 1 && log.lines().all(|line| line.contains("has gone; waiting")),
        "{log}"
    );
}

fn qemu_uses_all_four_and_outlives_their_restarts(guest: &Guest) {
    let data = prepare_files();
    let mut daemons = all_four();
    let qemu = |script: &str| {
        make_initramfs(guest, script);
        let mut qemu = piped("qemu-system-x86_64");
        let machine = "-machine q35,memory-backend=ram -accel tcg,thread=single -smp 2 -cpu max -m 512
            -object memory-backend-memfd,id=ram,size=512M,share=on -nodefaults -display none -no-reboot
            -chardev stdio,id=console,signal=off -initrd initramfs -netdev vhost-user,id=lan,chardev=net,queues=2";
        qemu.args(machine.split_whitespace()).arg("-kernel").arg(&guest.kernel);
        qemu.args(["-append", "console=hvc0 loglevel=0 panic=-1 no_timer_check"]);
        for (socket, reconnect) in [("blk", 1), ("net", 1), ("fs", 0), ("host", 0), ("vsock", 0)] {
            qemu.args([
                "-chardev",
                &format!("socket,id={socket},path={socket},reconnect={reconnect}"),
            ]);
        }
        let packed = if guest.ring == Ring::Packed { "on" } else { "off" };
        for device in [
            "virtio-serial-pci",
            "virtio-rng-pci",
            "vhost-user-blk-pci,chardev=blk",
            // Without KVM, QEMU 7.2 crashes if a vhost-user NIC has MSI-X.
            "virtio-net-pci,netdev=lan,mq=on,vectors=0,mac=02:00:00:00:00:42,romfile=",
            "vhost-user-fs-pci,chardev=fs,tag=stuff,num-request-queues=2",
            "vhost-user-fs-pci,chardev=host,tag=host",
            "vhost-user-vsock-pci,chardev=vsock",
        ] {
            qemu.args(["-device", &format!("{device},packed={packed}")]);
        }
        qemu.args(["-device", "virtconsole,chardev=console"]);
        qemu
    };
    check_restarts(use_all_four(guest, &data, "apply_load", qemu), &mut daemons);
}

fn ringlet_uses_other_peoples_daemons(guest: &Guest) {
    let data = prepare_files();
    let export = "--blockdev file,node-name=disk,filename=disk --export \
        vhost-user-blk,id=disk,node-name=disk,writable=on,num-queues=2,addr.type=unix,addr.path=blk";
    let _daemons = [
        start("qemu-storage-daemon", "blk", export),
        ours(&format!("{PEERS}/virtiofsd"), "fs", "--shared-dir shared --sandbox none"),
        start(&format!("{PEERS}/vhost-device-vsock"), "vsock", "--socket vsock --uds-path uds"),
    ];
    let flags = "--cpus boot=2 --disk vhost_user=on,socket=blk,num_queues=2
        --fs tag=stuff,socket=fs tag=host,path=/,readonly=on --vsock vhost_user=on,socket=vsock";
    // The second boot shows that the frontend resets the daemons properly.
    let script = SH.call("reboot_once; use_storage_and_vsock");
    let listener = UnixListener::bind("uds_7000").unwrap();
    let mut vm = Session::start(vm(guest, flags, "", &script));
    check_storage_and_vsock(&mut vm, listener, &data, "vhost_user_blk");
    vm.finish();
}

fn the_file_daemon_honours_its_flags(guest: &Guest) {
    host("mkdir shared; echo old > shared/file; printf 123 > shared/log");
    let modes = [
        ("never", "--cache none --xattr --sandbox chroot"),
        ("always", "--cache=always --readonly --sandbox none"),
        ("writeback", "--writeback"),
    ];
    let _daemons =
        modes.map(|(tag, flags)| ours(FS_DAEMON, tag, &format!("--shared-dir shared {flags}")));
    let flags = modes.map(|(tag, _)| format!("tag={tag},socket={tag}")).join(" ");
    let script = SH.call("compare_file_daemons");
    let flags = format!("--fs tag=host,path=/,readonly=on {flags}");
    let mut vm = Session::start(vm(guest, &flags, "", &script));
    vm.values_until("ready").assert(&[("always", "old"), ("never", "old")]);
    assert_eq!(host("cat shared/log; echo new > shared/file"), "123", "the write is still cached");
    vm.say("\n");
    vm.values_until("finished").assert(&[
        ("always", "old"),
        ("never", "new"),
        ("read_only_error", "touch: always/new: Read-only file system"),
        ("xattr", "b"),
        ("xattr_error", "setfattr: /mnt/writeback/file: Operation not supported"),
    ]);
    vm.finish();
    assert_eq!(host("cat shared/log"), "1234");
}

fn a_lost_daemon_stops_the_vm(guest: &Guest) {
    prepare_files();
    for (mut daemon, flags, cause) in [
        (
            ours(FS_DAEMON, "fs", "--shared-dir shared"),
            "--fs tag=a,socket=fs",
            "fs: it has gone, and with it",
        ),
        (ours(BLK, "blk", "--blk-file disk"), "--disk vhost_user=on,socket=blk", "within 15s"),
    ] {
        let mut vm = Session::start(vm(guest, flags, "", "echo ready; sleep 1000"));
        vm.expect("ready\n");
        daemon.stop(Signal::KILL);
        let output = vm.0.wait_with_output().unwrap();
        let last = text(&output.stderr).lines().last().unwrap_or_default();
        assert!(
            last.contains("stopped the VM, which lost the daemon") && last.contains(cause),
            "{last}"
        );
        assert_eq!(output.status.code(), Some(1));
    }
}
