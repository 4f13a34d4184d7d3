//! What all four daemons have in common.

use std::fs;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Stdio;

use ringlet_devices::GuestDevice;
use ringlet_devices::fs::protocol::{InHeader, ROOT_ID, opcode};
use ringlet_devices::vsock::packet::{HOST_CID, Header, OP_REQUEST, OP_RST, SocketType};
use ringlet_test_driver::block::{OK, header};
use ringlet_test_driver::daemon::{Daemon, eventually};
use ringlet_test_driver::{Driver, for_each_ring};
use ringlet_vhost_user::frontend::{Kind, Remote};
use ringlet_virtqueue::Layout;
use rustix::process::Signal;
use zerocopy::{FromBytes, IntoBytes};

use crate::{BLK, FS, Host, NET, VSOCK};

struct Case {
    program: &'static str,
    flags: &'static str,
    name: &'static str,
    kind: Kind,
    /// Makes a request on the device's last queue, and checks the answer.
    exercise: fn(&mut Driver),
}

fn cases() -> [Case; 4] {
    let case = |program, flags, name, kind, exercise| Case { program, flags, name, kind, exercise };
    [
        case(BLK, "--blk-file disk --serial abc", "block", Kind::Block { queues: 3 }, |driver| {
            let serial = driver.request(2, &[&header(8, 0)], &[20, 1]);
            assert_eq!((&serial[..4], serial[20]), (&b"abc\0"[..], OK));
        }),
        case(FS, "--shared-dir shared", "fs", Kind::Fs { tag: "a".into(), queues: 3 }, |driver| {
            let opcode = opcode::STATFS;
            let nodeid = ROOT_ID;
            let statfs = InHeader { len: 40, opcode, nodeid, ..Default::default() };
            assert_eq!(driver.request(3, &[statfs.as_bytes()], &[999]).len(), 96);
        }),
        case(NET, "--echo --queue-pairs 2", "net", Kind::Net { pairs: 2 }, |driver| {
            driver.request(3, &[&[0; 12], b"frame"], &[]);
            assert_eq!(&driver.request(2, &[], &[99])[12..], b"frame");
        }),
        case(VSOCK, "--uds-path uds --guest-cid 9", "vsock", Kind::Vsock, |driver| {
            let src_cid = 9;
            let dst_cid = HOST_CID;
            let socket_type = SocketType::Stream as u16;
            let request =
                Header { src_cid, dst_cid, socket_type, op: OP_REQUEST, ..Default::default() };
            driver.request(1, &[request.as_bytes()], &[]);
            let reply = Header::read_from_bytes(&driver.request(0, &[], &[99])).unwrap();
            assert_eq!({ reply.op }, OP_RST);
        }),
    ]
}

fn file_names(host: &Host) -> Vec<String> {
    let entries = fs::read_dir(&host.0).unwrap();
    let mut file_names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().display().to_string()).collect();
    file_names.sort();
    file_names
}

#[test]
fn each_serves_one_frontend_after_another_and_leaves_nothing_behind() {
    for Case { program, flags, kind, exercise, .. } in cases() {
        let host = Host::new();
        let mut daemon = host.start(program, flags);
        let count_fds = || fs::read_dir(format!("/proc/{}/fd", daemon.child.id())).unwrap().count();
        let mut counts = Vec::new();
        for _ in 0..3 {
            let (device, loss) = host.connect(kind.clone());
            counts.push(count_fds());
            // Each round resets the device, and may change the ring layout.
            for_each_ring(|ring| {
                let mut driver = Driver::start(&device, ring);
                for _ in 0..300 {
                    exercise(&mut driver);
                }
            });
            assert!(loss.try_recv().is_err());
        }
        assert_eq!(counts, [counts[0]; 3]);
        assert!(daemon.stop(Signal::TERM).success());
        assert_eq!(file_names(&host), ["disk", "shared"]);
    }
}

#[test]
fn each_replaces_a_stale_socket_but_not_a_live_one_and_outlives_a_confused_client() {
    for Case { program, flags, name, kind, exercise } in cases() {
        let host = Host::new();
        let capabilities = host.command(program, "--fd x --print-capabilities").output().unwrap();
        assert!(capabilities.stdout.starts_with(format!(r#"{{"type": "{name}""#).as_bytes()));
        assert!(capabilities.status.success());

        drop(UnixListener::bind(host.path("socket")).unwrap());
        let mut daemon = host.start(program, flags);
        eventually("the daemon listens", || UnixStream::connect(host.path("socket")).is_ok());
        host.refuses(program, &format!("--socket-path socket {flags}"), "it is in use");
        for nonsense in [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0; 12], b"\x05\0\0\0\x01\0\0\0\0\0\0\0"]
        {
            let mut client = UnixStream::connect(host.path("socket")).unwrap();
            client.write_all(nonsense).unwrap();
            assert_eq!(client.read(&mut [0]).unwrap_or(0), 0);
        }
        let (device, _) = host.connect(kind);
        exercise(&mut Driver::start(&device, Layout::Packed.offered_features()));
        drop(device);

        let mut stalled = UnixStream::connect(host.path("socket")).unwrap();
        stalled.write_all(&[1, 0, 0]).unwrap();
        assert!(daemon.stop(Signal::TERM).success());
    }
}

#[test]
fn each_takes_an_inherited_socket_that_listens_or_is_connected() {
    for Case { program, flags, kind, exercise, .. } in cases() {
        let host = Host::new();
        let inheriting = |socket: OwnedFd| {
            let mut command = host.command(program, &format!("--fd 0 {flags}"));
            command.stdin(Stdio::from(socket));
            Daemon::spawn(command)
        };
        let listener = UnixListener::bind(host.path("socket")).unwrap();
        let use_device = || {
            let (device, _) = host.connect(kind.clone());
            exercise(&mut Driver::start(&device, Layout::Packed.offered_features()));
        };
        std::thread::scope(|scope| {
            scope.spawn(use_device);
            let mut daemon = inheriting(listener.accept().unwrap().0.into());
            assert!(
                daemon.child.wait().unwrap().success(),
                "the daemon exits with its only frontend"
            );
        });
        let mut daemon = inheriting(listener.into());
        for _ in 0..2 {
            use_device();
        }
        assert!(daemon.stop(Signal::INT).success());
        assert_eq!(file_names(&host), ["disk", "shared", "socket"]);
        host.refuses(
            program,
            &format!("--fd 0 {flags}"),
            "descriptor 0 is not a Unix stream socket",
        );
        host.refuses(program, &format!("--fd 77 {flags}"), "descriptor 77 is not open");
    }
}

#[test]
fn bad_input_is_refused_with_its_remedy() {
    let host = Host::new();
    fs::write(host.path("it's.img"), b"QFI\xfb\0\0\0\x03").unwrap();
    let convert =
        format!(r"qemu-img convert -f qcow2 -O raw '{}'\''s.img'", host.path("it").display());
    for (program, flags, words) in [
        (BLK, "--blk-file missing", "can't use missing: No such file"),
        (BLK, "--blk-file it's.img", &*convert),
        (BLK, "--blk-file disk --serial 123456789012345678901", "at most 20 bytes"),
        (BLK, "--blk-file disk --journal it's.img", "it is no journal"),
        (BLK, "--blk-file disk --num-queues 0", "1..=256"),
        (FS, "--shared-dir disk", "can't share disk: Not a directory"),
        (FS, "--shared-dir shared --cache sometimes", "never, auto, always"),
        (NET, "", "--tap <NAME>"),
        (NET, "--sink --echo", "cannot be used with"),
        (NET, "--tap a-name-that-is-too-long", "1 to 15 bytes"),
        (NET, "--tap-fd 0", "it is not a tap"),
        (VSOCK, "--uds-path disk", "no socket is in the way"),
        (VSOCK, "--uds-path uds --guest-cid 2", "2 is not in 3.."),
    ] {
        host.refuses(program, &format!("--socket-path socket {flags}"), words);
        assert_eq!(file_names(&host), ["disk", "it's.img", "shared"]);
    }

    let _daemon = host.start(BLK, "--blk-file it's.img --image-type raw --num-queues 2");
    assert_eq!(host.connect(Kind::Block { queues: 2 }).0.describe(Layout::Packed).config[0], 1);
    host.refuses(BLK, "--socket-path other --blk-file it's.img", "it is in use");
    let greedy = Remote::connect(&host.path("socket"), Kind::Block { queues: 3 }, drop);
    assert!(greedy.err().unwrap().to_string().contains("too few queues"));
}
