//! Guests on vhost-user daemons, with Ringlet or another program at either end.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixListener;
use std::process::Command;
use std::{fs, thread};

use ringlet::Ring;
use ringlet_test_driver::daemon::{Daemon, eventually};
use rustix::process::Signal;

use crate::network::{JOIN_TAP, iperf3_server, make_tap, received_by_tap};
use crate::own_init::*;
use crate::support::*;

crate::scenarios! {
    ringlet_uses_all_four {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any, isolated: true,
    }
    qemu_uses_all_four_and_outlives_their_restarts {
        kernels: [Ringlet], rings: [Packed, Split], host: Native, isolated: true,
    }
    ringlet_outlives_their_restarts {
        kernels: [Ringlet], rings: [Packed, Split], host: Any, isolated: true,
    }
    ringlet_uses_other_peoples_daemons {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true,
    }
    the_file_daemon_honours_its_flags {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true,
    }
    a_lost_daemon_stops_the_vm { kernels: [Ringlet], rings: [Packed], host: Any, isolated: true }
}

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

pub fn ours(program: &str, socket: &str, flags: &str) -> Daemon {
    start(program, socket, &format!("--socket-path {socket} {flags}"))
}

pub fn prepare_files() -> Vec<u8> {
    let data = noise(1 << 20);
    host("truncate -s 8M disk; mkdir shared");
    fs::write("shared/data", &data).unwrap();
    data
}

/// The block daemon comes first, and the network's second.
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

/// Sends `data` through the disk and back to the share, and then echoes what comes over vsock.
const USE_STORAGE_AND_VSOCK: &str = "mount -t virtiofs stuff /mnt; cat /sys/block/vda/serial
    taskset 1 dd if=/mnt/data of=/dev/vda bs=64k oflag=direct conv=fsync 2> /dev/null
    taskset 2 dd if=/dev/vda of=/mnt/copy bs=256k count=4 iflag=direct 2> /dev/null
    echo ' stored'; hosts socat VSOCK-CONNECT:2:7000 EXEC:/bin/cat";

fn check_storage_and_vsock(vm: &mut Session, listener: UnixListener, data: &[u8], serial: &str) {
    assert_eq!(vm.expect(" stored\n"), serial);
    assert!(
        fs::read("shared/copy").unwrap() == data && fs::read("disk").unwrap().starts_with(data)
    );
    // Not every daemon has half-close.
    let (stream, mut echo) = (listener.accept().unwrap().0, vec![0; data.len()]);
    thread::scope(|scope| {
        scope.spawn(|| (&stream).write_all(data).unwrap());
        (&stream).read_exact(&mut echo).unwrap();
    });
    assert!(echo == data);
}

/// Boots the script that `front_end` gets, which has `more` at its end.
fn use_all_four(
    guest: &Guest,
    data: &[u8],
    more: &str,
    front_end: impl Fn(&str) -> Command,
) -> Session {
    let script = format!(
        "{REPORT_RINGS}; echo end; {MOUNT_HOST}; {USE_STORAGE_AND_VSOCK}; {JOIN_TAP}
        echo $(cat /sys/class/net/eth0/address; ls /sys/block/vda/mq /sys/class/net/eth0/queues | grep -v :)
        hosts socat -t 600 TCP:10.9.0.1:7000 EXEC:/bin/cat; {more}"
    );
    let (vsock, tcp) = (UnixListener::bind("uds_7000"), TcpListener::bind("10.9.0.1:7000"));
    let mut vm = Session::start(front_end(&script));
    guest.assert_rings(&vm.expect("end\n"), &[1, 2, 3, 4, 19, 26, 26]);
    check_storage_and_vsock(&mut vm, vsock.unwrap(), data, "four");
    assert_eq!(vm.expect("\n"), "02:00:00:00:00:42 0 1 rx-0 rx-1 tx-0 tx-1");
    assert!(exchange(&tcp.unwrap().accept().unwrap().0, data) == data);
    vm
}

fn ringlet_uses_all_four(guest: &Guest) {
    let (data, daemons) = (prepare_files(), all_four());
    use_all_four(guest, &data, "", |script| vm(guest, RINGLET_FLAGS, "", script)).finish();
    daemons.into_iter().for_each(|mut daemon| assert!(daemon.stop(Signal::TERM).success()));
    assert_eq!(host("ls"), "disk\ninitramfs\nshared\ntree\nuds_7000\n");
}

/// Keeps the disk busy, and then the network, each until the host has had enough.
const LOAD: &str = "until [ -e /mnt/enough-disk ]; do
        hosts fio --name=verify --filename=/dev/vda --size=4M --direct=1 --ioengine=libaio --iodepth=32 \
            --rw=randwrite --fsync=50 --verify=crc32c --verify_fatal=1 --verify_state_save=0 \
            --randrepeat=0 --thread > /log || { cat /log; false; }
    done; echo verified
    until [ -e /mnt/enough-network ]; do hosts iperf3 -c 10.9.0.1 -n 4M > /log || { cat /log; false; }; done
    hosts iperf3 -c 10.9.0.1 -n 4M --reverse > /log; echo transferred; dmesg | grep -i 'error\\|not a head' || true";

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
    let (data, mut daemons) = (prepare_files(), all_four());
    let vm = use_all_four(guest, &data, LOAD, |script| vm(guest, RINGLET_FLAGS, "", script));
    let log = check_restarts(vm, &mut daemons);
    assert!(
        log.lines().count() > 1 && log.lines().all(|it| it.contains("has gone; waiting")),
        "{log}"
    );
}

fn qemu_uses_all_four_and_outlives_their_restarts(guest: &Guest) {
    let (data, mut daemons) = (prepare_files(), all_four());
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
            // Without KVM, QEMU 7.2 crashes if a vhost-user card has MSI-X.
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
    check_restarts(use_all_four(guest, &data, LOAD, qemu), &mut daemons);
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
    // The second boot shows that they are reset properly.
    let script = format!(
        "mount -t virtiofs stuff /mnt; [ -e /mnt/booted ] || {{ touch /mnt/booted; reboot -f; }}
        umount /mnt; {MOUNT_HOST}; {USE_STORAGE_AND_VSOCK}"
    );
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
    let script = format!(
        r#"{MOUNT_HOST}; cd /host/mnt; mount -t tmpfs none .; cd /host/mnt
        for it in never always writeback; do mkdir $it; mount -t virtiofs $it $it; done
        exec 3< never/file; cat always/file never/file
        hosts perl -e 'open(F, ">>/mnt/writeback/log"); syswrite(F, 4); syswrite(STDOUT, "ready\n"); <STDIN>'
        cat always/file - <&3; touch always/new 2>&1 || true
        hosts setfattr -n user.a -v b /mnt/never/file; hosts getfattr --only-values -n user.a /mnt/never/file 2> /dev/null
        hosts setfattr -n user.a -v c /mnt/writeback/file 2>&1 || echo done"#
    );
    let flags = format!("--fs tag=host,path=/,readonly=on {flags}");
    let mut vm = Session::start(vm(guest, &flags, "", &script));
    assert_eq!(vm.expect("ready\n"), "old\nold\n");
    assert_eq!(host("cat shared/log; echo new > shared/file"), "123", "the write is still cached");
    vm.say("\n");
    assert_eq!(
        vm.expect("done\n"),
        "old\nnew\ntouch: always/new: Read-only file system\n\
         bsetfattr: /mnt/writeback/file: Operation not supported\n"
    );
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
