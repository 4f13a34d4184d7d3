//! Live migration. The scenarios here move a guest whose devices are all busy, within one host.

pub mod failures;
pub mod library;
pub mod locks;
mod proxy;
pub mod qemu;
pub mod stream;
pub mod two_hosts;
pub mod verifier;

use std::fs::{self, File};
use std::io;
use std::net::TcpListener;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;
use std::thread;

use ringlet::Transport;
use ringlet_test_driver::daemon::{Daemon, eventually};
use rustix::process::Signal;
use serde_json::json;

use crate::api::ctl;
use crate::daemons::{BLK, NET, VSOCK, ours};
use crate::network::make_tap;
use crate::own_init::*;
use crate::snapshots::devices::{check_progress, stop_jobs};
use crate::support::*;

crate::scenarios! {
    every_device_moves {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any,
        isolated: true, long: Long, seconds: 50,
    }
    every_device_moves_on_mmio {
        kernels: [Ringlet], rings: [Packed, Split], host: Any, isolated: true, quick: [], seconds: 50,
    }
    every_daemon_moves {
        kernels: [Ringlet], rings: [Packed, Split], host: Any,
        isolated: true, quick: [], long: Long, seconds: 60,
    }
}

const SH: Script =
    Script::new(concat!(include_str!("../snapshots/devices.sh"), include_str!("mod.sh")));
const HOST_SHARE: &str = "tag=host,path=/,readonly=on";

/// Echoes on any number of TCP connections at once.
fn start_echo_server() {
    let listener = TcpListener::bind("10.9.0.1:7000").unwrap();
    thread::spawn(move || {
        for stream in listener.incoming().map(Result::unwrap) {
            thread::spawn(move || io::copy(&mut &stream, &mut &stream));
        }
    });
}

/// A process that has no VM, and the request with which it waits for one.
pub struct Receiver {
    vm: Session,
    request: std::process::Child,
    api: String,
}

impl Receiver {
    /// `options` are those of `receive-migration`.
    pub fn start(guest: &Guest, flags: &str, options: &str) -> Self {
        let api = (0..).map(|index| format!("api{index}")).find(|api| !fs::exists(api).unwrap());
        let api = api.unwrap();
        let vm = Session::start(guest.ringlet(&format!("vm --api-socket {api} {flags}")));
        eventually("the receiver has its API", || fs::exists(&api).unwrap());
        let mut request =
            guest.ringlet(&format!("ctl --api-socket {api} receive-migration {options}"));
        let receiver = Self { vm, request: request.spawn().unwrap(), api };
        eventually("the receiver listens", || {
            let info = guest.ringlet(&format!("ctl --api-socket {} info", receiver.api)).feed(b"");
            text(&info.stderr).contains("is receiving")
        });
        receiver
    }

    /// Expects the guest to arrive, and has the socket `api` lead to it.
    #[track_caller]
    pub fn arrive(self) -> Session {
        let output = self.request.wait_with_output().unwrap();
        assert!(output.status.success(), "{}", text(&output.stderr));
        let _ = fs::remove_file("api");
        symlink(self.api, "api").unwrap();
        self.vm
    }

    /// Expects the request to fail with `words`, and the process to go on without a VM. Then ends it.
    #[track_caller]
    fn give_up(self, guest: &Guest, words: &str) -> String {
        let output = self.request.wait_with_output().unwrap();
        assert!(!output.status.success() && text(&output.stderr).contains(words), "{output:?}");
        let ctl = |verb| guest.ringlet(&format!("ctl --api-socket {} {verb}", self.api));
        ctl("info").fails(1, &["there is no VM"]);
        ctl("shutdown-vmm").ok();
        self.vm.finish_with_log()
    }
}

/// Expects the process that a guest has left to end by itself.
#[track_caller]
fn finish_sender(vm: Session) {
    let output = vm.0.wait_with_output().unwrap();
    let log = text(&output.stderr);
    // A complaint of the guest's would be on its console.
    println!("{}{}", text(&output.stdout), log.trim_end());
    assert!(
        output.status.success() && log.lines().count() == 1 && log.contains("migrated in"),
        "{log}"
    );
}

/// Moves the guest at the socket `api` to a new process that has these `flags`.
pub fn migrate(guest: &Guest, vm: Session, flags: &str, options: &str) -> Session {
    let receiver = Receiver::start(guest, flags, "unix:link");
    ctl(guest, &format!("send-migration destination_url=unix:link,{options}"));
    finish_sender(vm);
    receiver.arrive()
}

fn rounds(guest: &Guest) -> usize {
    if guest.long { 20 } else { 2 }
}

/// The command that starts the [`verifier`] in a guest, for the disk and the share that have its pattern.
fn start_verifier(lock: &str) -> String {
    format!("start_verifier {} {lock}", std::env::current_exe().unwrap().display())
}

fn every_device_moves_on_mmio(guest: &Guest) {
    every_device_moves(&guest.on_mmio());
}

fn every_device_moves(guest: &Guest) {
    host("mkdir files dax; truncate -s 2M pmem private; qemu-img create -q -f qcow2 disk.qcow2 2M");
    verifier::write_patterns(&["pattern", "files/pattern"]);
    make_tap("multi_queue");
    start_echo_server();
    start_vsock_echo_server("vsock0_7000");
    start_vsock_echo_server("vsock1_7000");
    let can_resize = guest.transport == Transport::Pci;
    let size = if can_resize && IS_X86 { "boot=1,max=2" } else { "boot=2" };
    let flags = format!(
        "--api-socket api --cpus {size} --memory size=192M,hotplug_size=128M --balloon size=16M
        --disk path=disk.qcow2,num_queues=2 path=pattern --net tap=tap0,num_queues=4
        --fs tag=files,path=files,num_queues=2,cache=shared tag=dax,path=dax,dax=16M {HOST_SHARE}
        --pmem file=pmem file=private,discard_writes=on --vsock cid=3,socket=vsock0
        --serial socket=serial0"
    );
    let script = SH.call(&format!("keep_all_busy '{}'", start_verifier("exclusive")));
    let drivers = [&PMEM_DRIVERS[..], &["virtio_balloon", "virtio_mem"]].concat();
    let mut vm = Session::start(vm_with(&drivers, guest, &flags, "", &script));
    assert_eq!(vm.expect("ready\n"), "");
    ctl(guest, "resize --cpus 2 --memory 320M");
    if IS_X86 {
        ctl(guest, "protect-page --address 0 --map 1");
    }
    check_progress(&mut vm);
    let mut reader = wait_for_lock("--shared", "files/pattern");

    for round in 1..=rounds(guest) {
        // A receiver that isn't local needs sockets of its own. Two processes can open this tap.
        let side = round.div_ceil(2) % 2;
        vm = match round % 2 {
            1 => {
                let flags =
                    format!("--vsock cid=3,socket=vsock{side} --serial socket=serial{side}");
                migrate(guest, vm, &flags, "local=off")
            }
            _ => migrate(guest, vm, "", "local=on"),
        };
        check_progress(&mut vm);
        check_locks(guest, &["disk.qcow2", "pmem"]);
        assert_eq!(reader.child.try_wait().unwrap(), None);
        let sockets = host("echo serial? vsock?");
        assert_eq!(sockets, format!("serial{side} vsock{side}\n"));
    }
    let page = IS_X86.then(|| json!({ "address": 0, "map": 1, "on_write": "drop" }));
    assert_eq!(ctl(guest, "protected-pages"), json!(page.as_slice()));
    assert_eq!(ctl(guest, "info")["memory_actual_size"], (320 - 16) << 20);
    stop_jobs(&mut vm, "open").assert(&[("private_pmem", "private"), ("cpus", "0-1")]);
    vm.finish();
    assert_eq!(
        host("qemu-img check -q disk.qcow2; tr -d '\\0' < private; echo serial? vsock?"),
        "serial? vsock?\n"
    );
}

/// A process that ends as soon as it has got a lock.
fn wait_for_lock(kind: &str, path: &str) -> Daemon {
    let mut flock = std::process::Command::new("flock");
    flock.args(["--no-fork", kind, path, "true"]);
    Daemon::spawn(flock)
}

fn start_vsock_echo_server(path: &str) {
    let listener = UnixListener::bind(path).unwrap();
    thread::spawn(move || {
        for stream in listener.incoming().map(Result::unwrap) {
            thread::spawn(move || io::copy(&mut &stream, &mut &stream));
        }
    });
}

/// The guest's lock on a shared file, and its `images`, must be taken.
#[track_caller]
fn check_locks(guest: &Guest, images: &[&str]) {
    assert!(File::open("files/pattern").unwrap().try_lock().is_err());
    for image in images {
        guest.boot(&format!("vm --disk path={image}")).fails(1, &["it is in use"]);
    }
}

/// Each `side` has a daemon of each kind, as each host would.
fn start_daemons(side: usize) -> [Daemon; 6] {
    let incoming = if side > 0 { "--incoming" } else { "" };
    start_vsock_echo_server(&format!("uds{side}_7000"));
    [
        ours(BLK, &format!("blk{side}"), &format!("--blk-file disk.qcow2 {incoming}")),
        ours(BLK, &format!("pattern{side}"), "--blk-file pattern --read-only"),
        ours(NET, &format!("net{side}"), "--tap tap0 --queue-pairs 2"),
        ours(FS_DAEMON, &format!("files{side}"), "--shared-dir files"),
        ours(FS_DAEMON, &format!("dax{side}"), "--shared-dir dax --dax 16M"),
        ours(VSOCK, &format!("vsock{side}"), &format!("--guest-cid 42 --uds-path uds{side}")),
    ]
}

fn daemon_flags(side: usize) -> String {
    format!(
        "--disk vhost_user=on,socket=blk{side},num_queues=2 vhost_user=on,socket=pattern{side}
        --net vhost_user=on,socket=net{side},num_queues=4 --vsock vhost_user=on,socket=vsock{side}
        --fs tag=files,socket=files{side},num_queues=2 tag=dax,socket=dax{side} {HOST_SHARE}"
    )
}

fn every_daemon_moves(guest: &Guest) {
    host("mkdir files dax; truncate -s 2M pmem private; qemu-img create -q -f qcow2 disk.qcow2 2M");
    verifier::write_patterns(&["pattern", "files/pattern"]);
    make_tap("multi_queue");
    start_echo_server();
    let mut daemons = [0, 1].map(start_daemons);
    let flags = format!("--api-socket api --cpus boot=2 --memory size=192M {}", daemon_flags(0));
    let script = SH.call(&format!("keep_all_busy '{}'", start_verifier("shared")));
    let mut vm = Session::start(vm(guest, &flags, "", &script));
    assert_eq!(vm.expect("ready\n"), "");
    check_progress(&mut vm);
    let mut writer = wait_for_lock("--exclusive", "files/pattern");
    let mut side = 0;
    for round in 1..=2 * rounds(guest) {
        vm = if round % 2 == 1 {
            side = 1 - side;
            migrate(guest, vm, &daemon_flags(side), "local=off")
        } else {
            migrate(guest, vm, "", "local=on")
        };
        check_progress(&mut vm);
        check_locks(guest, &["disk.qcow2"]);
        assert_eq!(writer.child.try_wait().unwrap(), None);
    }
    // The journal covers a crash after a migration too.
    daemons[side][0].restart(Signal::KILL);
    check_progress(&mut vm);
    stop_jobs(&mut vm, "open");
    assert!(vm.finish_with_log().lines().all(|line| line.contains("has gone; waiting")));
    drop(daemons);
    host("qemu-img check -q disk.qcow2");
}
