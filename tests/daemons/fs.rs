//! The file system daemon under limits, and with a slow disk.

use std::fs;

use ringlet_devices::fs::protocol::{opcode::*, *};
use ringlet_devices::fs::{TABLE_REGION, WINDOW_REGION};
use ringlet_test_driver::Driver;
use ringlet_test_driver::daemon::Daemon;
use ringlet_test_driver::fuse::Mount;
use ringlet_vhost_user::frontend::{Kind, Remote};
use ringlet_virtqueue::Layout;
use rustix::process::Signal;
use zerocopy::IntoBytes;

use crate::{FS, Host};

fn mount(host: &Host) -> (Mount, Remote) {
    let (remote, _) = host.connect(Kind::Fs { tag: "a".into(), queues: 1 });
    (Mount::new(Driver::start(&remote, Layout::Packed.offered_features()), u64::MAX), remote)
}

/// Starts the daemon through another program.
fn start_under(host: &Host, program: &str, flags: &str) -> Daemon {
    let flags = format!("{flags} {FS} --socket-path socket --shared-dir shared");
    Daemon::start(host.command(program, &flags), host.path("socket"))
}

fn resident_kib(daemon: &Daemon) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", daemon.child.id())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

#[test]
fn a_million_files_are_walked_with_few_fds_and_bounded_memory() {
    const DIRECTORIES: usize = 1000;
    /// The test forgets all but this many directories, as a guest's inode cache would.
    const REMEMBERED: usize = 50;
    // Use a tmpfs, because creating and removing so many files takes minutes on a disk.
    let host = Host::within("/dev/shm");
    for directory in (0..DIRECTORIES).map(|index| host.path(&format!("shared/{index}"))) {
        fs::create_dir(&directory).unwrap();
        for index in 0..1000 {
            fs::File::create(directory.join(index.to_string())).unwrap();
        }
    }
    let daemon = start_under(&host, "prlimit", "--nofile=1024");
    let (mut guest, _remote) = mount(&host);
    let mut remembered = std::collections::VecDeque::new();
    let mut resident = Vec::new();
    for (_, directory) in guest.list(ROOT_ID, READDIRPLUS) {
        let files = guest.list(directory, READDIRPLUS);
        assert_eq!(files.len(), 1000);
        for &(_, file) in files.iter().step_by(50) {
            assert_eq!(guest.read(file), Ok(vec![]));
        }
        remembered.push_back(files.iter().map(|&(_, file)| [file, 1]).collect::<Vec<_>>());
        if remembered.len() > REMEMBERED {
            let oldest = remembered.pop_front().unwrap();
            guest.tell(BATCH_FORGET, 0, &[1000u64.as_bytes(), oldest.as_bytes()].concat());
        }
        resident.push(resident_kib(&daemon));
    }
    let [early, last] = [DIRECTORIES / 2, DIRECTORIES - 1].map(|index| resident[index]);
    assert!(last < early + 1024 && last < 64 << 10, "{early} KiB grew to {last} KiB");
}

#[test]
fn slow_syncs_block_no_other_request() {
    let host = Host::new();
    fs::write(host.path("shared/file"), "contents").unwrap();
    // Each sync blocks until strace is killed.
    let flags = "-D -f -qq -o trace -e trace=fsync,syncfs -e inject=fsync,syncfs:delay_enter=600s";
    let daemon = start_under(&host, "strace", flags);
    let (mut guest, _remote) = mount(&host);
    let file = guest.lookup("file").unwrap();
    let fh = guest.open(file, libc::O_RDWR).unwrap();
    let write = IoIn { fh, size: 1, flags: libc::O_SYNC as u32, ..Default::default() };
    guest.send(FSYNC, file, &[FsyncIn { fh, ..Default::default() }.as_bytes()]);
    guest.send(SYNCFS, ROOT_ID, &[&[0; 8]]);
    guest.send(WRITE, file, &[write.as_bytes(), b"c"]);
    let status = format!("/proc/{}/status", daemon.child.id());
    let syncs = || fs::read_to_string(host.path("trace")).unwrap().matches("sync").count();
    ringlet_test_driver::daemon::eventually("all three have begun", || syncs() >= 3);
    assert_eq!(guest.read(file).unwrap(), b"contents");

    let status = fs::read_to_string(status).unwrap();
    let tracer = status.lines().find_map(|line| line.strip_prefix("TracerPid:\t")).unwrap();
    let tracer = rustix::process::Pid::from_raw(tracer.parse().unwrap()).unwrap();
    rustix::process::kill_process(tracer, Signal::KILL).unwrap();
    for _ in 0..3 {
        assert_eq!(guest.driver.wait(1).data[4..8], [0; 4]);
    }
}

#[test]
fn an_error_that_the_host_reports_at_close_reaches_the_guest() {
    let host = Host::new();
    fs::write(host.path("shared/file"), "contents").unwrap();
    let path = host.path("shared/file").display().to_string();
    let flags = format!("-D -f -qq -o trace -P {path} -e trace=close -e inject=close:error=EDQUOT");
    let flags = format!("{flags} {FS} --socket-path socket --shared-dir shared --sandbox none");
    let _daemon = Daemon::start(host.command("strace", &flags), host.path("socket"));
    let (mut guest, _remote) = mount(&host);
    let file = guest.lookup("file").unwrap();
    let flush = FlushIn { fh: guest.open(file, libc::O_WRONLY).unwrap(), ..Default::default() };
    assert_eq!(guest.call(FLUSH, file, &[flush.as_bytes()]), Err(libc::EDQUOT));
}

#[test]
fn synchronous_appends_keep_their_order() {
    let host = Host::new();
    fs::write(host.path("shared/file"), "").unwrap();
    let _daemon = host.start(FS, "--shared-dir shared");
    let (mut guest, _remote) = mount(&host);
    let file = guest.lookup("file").unwrap();
    let fh = guest.open(file, libc::O_WRONLY).unwrap();
    let flags = (libc::O_APPEND | libc::O_DSYNC) as u32;
    let bytes = Vec::from_iter(0..200u8);
    for byte in &bytes {
        guest.send(
            WRITE,
            file,
            &[IoIn { fh, size: 1, flags, ..Default::default() }.as_bytes(), &[*byte]],
        );
    }
    for _ in &bytes {
        assert_eq!(guest.driver.wait(1).data[4..8], [0; 4]);
    }
    assert_eq!(fs::read(host.path("shared/file")).unwrap(), bytes);
}

#[test]
fn regions_are_filled_over_the_socket() {
    let host = Host::new();
    fs::write(host.path("shared/file"), "contents").unwrap();
    let _daemon = host.start(FS, "--shared-dir shared");
    // The second connection shows that each frontend gets its own backend channel.
    for _ in 0..2 {
        let (mut guest, _remote) = mount(&host);
        let file = guest.lookup("file").unwrap();
        let request = SetupMappingIn { fh: u64::MAX, len: 2 << 20, ..Default::default() };
        guest.call(SETUPMAPPING, file, &[request.as_bytes()]).unwrap();
        assert_eq!(guest.driver.regions.read(WINDOW_REGION, 0), Some(*b"contents"));
        assert!(guest.driver.regions.read::<8>(TABLE_REGION, 0).is_some());
    }
}

#[test]
fn bad_options_are_refused() {
    let host = Host::new();
    for (flags, words) in [
        ("--dax 3G", "a power of two from 16M to 16G"),
        ("--cache shared --writeback", "choose one"),
        ("--cache always --timeout 5", "only the cache mode auto"),
        ("--timeout soon", "a number of seconds"),
        ("--uid-map 0:1000", "GUEST:HOST:COUNT"),
        ("--gid-map 0:1000:5 --gid-map 4:0:1", "overlaps"),
    ] {
        host.refuses(FS, &format!("--socket-path socket --shared-dir shared {flags}"), words);
    }
}
