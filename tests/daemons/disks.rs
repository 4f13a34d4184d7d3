//! How the block daemon handles failed flushes, changed images and its own restarts.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::process::Stdio;

use ringlet_devices::GuestDevice;
use ringlet_devices::block::{Block, Options};
use ringlet_devices::image::{Image, ImageOptions};
use ringlet_test_driver::Driver;
use ringlet_test_driver::block::{IO_ERROR, OK, header};
use ringlet_test_driver::daemon::Daemon;
use ringlet_vhost_user::frontend::Kind;
use ringlet_virtqueue::Layout;
use rustix::process::Signal;
use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_OUT};

use crate::{BLK, Host};

const DISK: Kind = Kind::Block { queues: 1 };

fn start_driver(device: &dyn GuestDevice) -> Driver {
    Driver::start(device, Layout::Packed.offered_features())
}

fn write(driver: &mut Driver, sector: u64, bytes: &[u8]) -> u8 {
    let data = [bytes, &vec![0; 512 - bytes.len()]].concat();
    driver.request(0, &[&header(VIRTIO_BLK_T_OUT, sector), &data], &[1])[0]
}

fn flush(driver: &mut Driver) -> u8 {
    driver.request(0, &[&header(VIRTIO_BLK_T_FLUSH, 0)], &[1])[0]
}

/// Makes the daemon's system calls `call` fail with EIO, if they match strace's `filter`. That ends
/// when the result is dropped.
fn fail_calls(host: &Host, daemon: &Daemon, call: &str, filter: &str) -> Daemon {
    let pid = daemon.child.id();
    let flags = format!("-f -o /dev/null -e {call} {filter} -e inject={call}:error=EIO -p {pid}");
    let mut strace = host.command("strace", &flags);
    strace.stderr(Stdio::piped());
    let mut strace = Daemon::spawn(strace);
    let mut lines = BufReader::new(strace.child.stderr.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("attached")));
    strace
}

#[test]
fn a_failed_flush_outlasts_the_daemon_until_its_journal_is_removed() {
    let host = Host::new();
    let mut daemon = host.start(BLK, "--blk-file disk");
    let (device, _) = host.connect(DISK);
    let mut driver = start_driver(&device);
    assert_eq!([write(&mut driver, 0, b"lost"), flush(&mut driver)], [OK, OK]);
    let mut strace = fail_calls(&host, &daemon, "fdatasync", "");
    assert_eq!(flush(&mut driver), IO_ERROR);
    strace.stop(Signal::TERM);
    for signal in [Signal::KILL, Signal::TERM] {
        daemon.restart(signal);
        assert_eq!([write(&mut driver, 1, b"new"), flush(&mut driver)], [OK, IO_ERROR]);
    }
    drop((driver, device));
    assert!(daemon.stop(Signal::TERM).success());

    fs::remove_file(host.path("socket.journal")).unwrap();
    let _daemon = host.start(BLK, "--blk-file disk");
    assert_eq!(flush(&mut start_driver(&host.connect(DISK).0)), OK);
}

#[test]
fn a_restarted_daemon_serves_a_disk_that_its_guest_has_made_look_like_another_format() {
    let host = Host::new();
    let mut daemon = host.start(BLK, "--blk-file disk");
    let (device, _) = host.connect(DISK);
    let mut driver = start_driver(&device);
    assert_eq!(write(&mut driver, 0, b"vhdxfile"), OK);
    daemon.restart(Signal::KILL);
    assert_eq!(flush(&mut driver), OK);

    // The leftover journal exempts only its own image from the format check.
    daemon.stop(Signal::KILL);
    fs::copy(host.path("disk"), host.path("other")).unwrap();
    host.refuses(BLK, "--socket-path socket --blk-file other", "it is a VHDX file");
}

#[test]
fn a_saved_disk_is_restored_only_with_the_contents_that_it_had() {
    let host = Host::new();
    let daemon = host.start(BLK, "--blk-file disk");
    let (device, _) = host.connect(DISK);
    let mut driver = start_driver(&device);
    assert_eq!(write(&mut driver, 5, b"saved"), OK);
    let state = driver.take_device();
    fs::copy(host.path("disk"), host.path("copy")).unwrap();
    File::options().write(true).open(host.path("disk")).unwrap().write_all_at(b"on", 0).unwrap();
    let refusal = driver.restore(&device, state.clone()).unwrap_err().to_string();
    assert!(refusal.contains("socket: its disk has changed since the snapshot"), "{refusal}");
    drop((device, daemon));

    fs::remove_file(host.path("socket")).unwrap();
    let _daemon = host.start(BLK, "--blk-file copy");
    let (device, _) = host.connect(DISK);
    driver.restore(&device, state).unwrap();
    assert_eq!(write(&mut driver, 6, b"later"), OK);
}

#[test]
fn a_disk_that_moves_from_the_vmm_to_a_daemon_is_checked_too() {
    let host = Host::new();
    fs::copy(host.path("disk"), host.path("original")).unwrap();
    let image = Image::open(&host.path("original"), ImageOptions::default()).unwrap();
    let block = Block::new(image, Options::default()).unwrap();
    let mut driver = start_driver(&block);
    assert_eq!(write(&mut driver, 0, b"only in the original"), OK);
    let state = driver.take_device();

    let _daemon = host.start(BLK, "--blk-file disk");
    let (device, _) = host.connect(DISK);
    let mut restore = || {
        device.expect_image(&block.image().unwrap().fingerprint(true).unwrap());
        driver.restore(&device, state.clone())
    };
    assert!(restore().unwrap_err().to_string().contains("has changed since the snapshot"));
    fs::copy(host.path("original"), host.path("disk")).unwrap();
    restore().unwrap();
}

#[test]
fn a_write_beyond_the_limit_on_file_sizes_fails_alone() {
    let host = Host::new();
    let flags = format!("--fsize=524288 {BLK} --socket-path socket --blk-file disk --num-queues 1");
    let mut daemon = Daemon::start(host.command("prlimit", &flags), host.path("socket"));
    let (device, _) = host.connect(DISK);
    let mut driver = start_driver(&device);
    assert_eq!([2000, 1].map(|sector| write(&mut driver, sector, b"data")), [IO_ERROR, OK]);
    drop((driver, device));
    assert!(daemon.stop(Signal::TERM).success());

    // The journal is a file too.
    host.refuses("prlimit", &flags.replace("524288", "100"), "`ulimit -f`");
}

#[test]
fn a_panic_ends_the_daemon_and_a_restarted_one_finishes_the_request() {
    let host = Host::new();
    let mut command = host.command(BLK, "--socket-path socket --blk-file disk");
    command.stderr(Stdio::piped());
    let mut daemon = Daemon::start(command, host.path("socket"));
    let (device, _) = host.connect(DISK);
    let mut driver = start_driver(&device);
    assert_eq!(flush(&mut driver), OK);
    // A thread of the thread pool panics if it can't write to its eventfd.
    let _strace = fail_calls(&host, &daemon, "write", "-P anon_inode:[eventfd]");
    driver.submit(0, &[&header(VIRTIO_BLK_T_FLUSH, 0)], &[1]);
    let log = io::read_to_string(daemon.child.stderr.take().unwrap()).unwrap();
    assert!(log.contains("the thread virtio-blk-io panicked"), "{log}");
    assert_eq!(daemon.child.wait().unwrap().code(), Some(1));

    let _restarted = host.start(BLK, "--blk-file disk");
    assert_eq!(driver.wait(0).data, [OK]);
}
