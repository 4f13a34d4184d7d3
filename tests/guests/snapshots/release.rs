//! Linux guests that release 0.1 saves while they run, and that this build restores.

use std::io::{self, Write};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::{fs, thread};

use ringlet::{Command, Stdio, VmBuilder};
use ringlet_test_driver::daemon::{Daemon, eventually};
use rustix::process::Signal;

use crate::api::ctl;
use crate::daemons::{BLK, ours};
use crate::network::make_tap;
use crate::own_init::*;
use crate::support::*;

crate::scenarios! {
    a_guest_with_every_device_keeps_running {
        kernels: [Distribution], rings: [Packed, Split], host: Any, isolated: true,
        quick: [], rest: Exotic, seconds: 30, arm: No,
    }
    a_guest_with_the_old_agent_runs_new_commands {
        kernels: [Distribution], rings: [Packed], host: Any, quick: [], rest: Exotic, seconds: 15,
    }
}

const SH: Script = Script::new(include_str!("release.sh"));
/// Where `make test-all` has `tests/build-release` put the release's programs.
const RELEASE_DIRECTORY: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/../release-0.1");

fn release_program(name: &str) -> String {
    let path = format!("{RELEASE_DIRECTORY}/target/debug/{name}");
    assert!(
        Path::new(&path).exists(),
        "release 0.1 isn't built; run `tests/build-release {RELEASE_DIRECTORY}`, which needs the git history"
    );
    path
}

/// `guest`, with the release's `ringlet` instead of this build's.
fn under_release(guest: &Guest) -> Guest {
    Guest {
        program: in_memory(&release_program("ringlet")),
        ..guest.with_kernel(guest.kernel.clone())
    }
}

fn start_daemons(block_daemon: &str, fs_daemon: &str) -> [Daemon; 2] {
    [
        ours(block_daemon, "blk.sock", "--blk-file daemon-disk"),
        ours(fs_daemon, "fs.sock", "--shared-dir daemon --dax=16M --cache auto"),
    ]
}

fn start_vsock_echo_server() {
    let listener = UnixListener::bind("vsock_7000").unwrap();
    thread::spawn(move || {
        for stream in listener.incoming() {
            let stream = stream.unwrap();
            io::copy(&mut &stream, &mut &stream).unwrap();
        }
    });
}

/// Checks what `report_devices` printed.
#[track_caller]
fn assert_devices_work(values: &Values) {
    for name in ["vda", "vdb", "vdc", "pmem0", "plain", "dax", "daemon"] {
        values.assert(&[(name, "before")]);
    }
    values.assert(&[("ping", "yes"), ("random", "16"), ("cpus", "2"), ("vsock", "echoed")]);
}

fn a_guest_with_every_device_keeps_running(guest: &Guest) {
    let release = under_release(guest);
    host("mkdir plain dax daemon; truncate -s 2M disk daemon-disk added-disk pmem");
    make_tap("multi_queue");
    start_vsock_echo_server();
    let old_daemons =
        start_daemons(&release_program("ringlet-vhost-blk"), &release_program("ringlet-vhost-fs"));
    let flags = "--api-socket api --cpus boot=2 --memory size=256M --balloon size=32M
        --disk path=disk,num_queues=2 vhost_user=on,socket=blk.sock --pmem file=pmem
        --fs tag=plain,path=plain tag=dax,path=dax,dax=16M,cache=shared tag=daemon,socket=fs.sock
        --net tap=tap0,num_queues=4 --vsock cid=3,socket=vsock";
    let drivers = [&PMEM_DRIVERS[..], &["virtio_balloon"]].concat();
    let command = vm_with(&drivers, &release, flags, "", &SH.call("use_devices_across_snapshot"));
    host(&SH.call("add_socat_to_initramfs"));
    let mut original = Session::start(command);
    original.expect("booted\n");
    ctl(&release, "add-disk path=added-disk");
    assert_devices_work(&Values::parse(&original.expect("\nend\n")));
    for verb in ["pause", "snapshot file://saved", "shutdown-vmm"] {
        ctl(&release, verb);
    }
    original.finish();
    for mut daemon in old_daemons {
        assert!(daemon.stop(Signal::TERM).success());
    }

    let _daemons = start_daemons(BLK, FS_DAEMON);
    let mut restored =
        Session::start(guest.ringlet("vm --api-socket api --restore source_url=file://saved"));
    restored.say("\n");
    let values = Values::parse(&restored.expect("\nend\n"));
    assert_devices_work(&values);
    values.assert(&[("deleted", "deleted"), ("errors", "0")]);
    for file in
        ["disk", "daemon-disk", "added-disk", "pmem", "plain/file", "dax/file", "daemon/file"]
    {
        assert!(fs::read(file).unwrap().starts_with(b"after\n"), "{file}");
    }
    ctl(guest, "resize --balloon 16M");
    eventually("the balloon has shrunk", || ctl(guest, "info")["memory_actual_size"] == 240 << 20);
    restored.say("\n");
    restored.finish();
}

fn a_guest_with_the_old_agent_runs_new_commands(guest: &Guest) {
    host("mkdir shared");
    // The first warm start saves its guest in the cache.
    let mut first_run =
        under_release(guest).shell("--warm --memory 256M --share shared:/s", "true");
    first_run.env("RINGLET_CACHE_DIR", "cache").ok();
    let snapshot = fs::read_dir("cache/warm").unwrap().next().unwrap().unwrap().path();

    fs::write("shared/file", "host").unwrap();
    let vm = VmBuilder::from_snapshot(snapshot).unwrap().start().unwrap();
    let values = Values::parse(&sh(&vm, &SH.call("use_share_and_root")));
    values.assert(&[("shared", "host"), ("root", "private"), ("reseeded", "yes")]);
    assert_eq!(fs::read_to_string("shared/reply").unwrap(), "guest\n");

    let mut command = Command::new("sh");
    command.args(["-c", "cat; echo $GREETING >&2; exit 7"]).env("GREETING", "hello");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn(&vm).unwrap();
    child.stdin.take().unwrap().write_all(b"input").unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!(text(&output.stdout), "input");
    assert_eq!(text(&output.stderr), "hello\n");
    assert_eq!(output.status.code(), Some(7));
    vm.shutdown().unwrap();
}
