//! Arbitrary requests to a share. None may reach the file next to the shared directory.

use std::fs;
use std::io::Write;
use std::net::Shutdown;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Once};
use std::time::Duration;

use arbitrary::{Arbitrary, Result, Unstructured};
use ringlet_devices::fs::protocol::InHeader;
use ringlet_devices::fs::{Access, Cache, Fs, Options, Owners};
use ringlet_sandbox as sandbox;
use ringlet_test_driver::Driver;
use ringlet_test_driver::fuse::{Mount, REQUESTS, text};
use ringlet_virtqueue::Layout;
use rustix::fs::{XattrFlags, setxattr};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use zerocopy::IntoBytes;

const NAMES: [&str; 10] =
    ["file", "directory", "link", "new", "other", ".", "..", "../outside", "", "user.name"];
const SECRET: &str = "not for the guest";
/// The offsets in a reply of a node id or a file handle, and of a newly created file's handle.
const ID_OFFSETS: [usize; 2] = [16, 16 + 128];

#[derive(Arbitrary)]
enum Argument<'a> {
    /// A node id or a file handle from an earlier reply.
    Known(u8),
    Name(u8),
    Zeroes(u8),
    Small(u8),
    Word(u32),
    Bytes(&'a [u8]),
}

#[derive(Arbitrary)]
enum Step<'a> {
    Request { opcode: u8, node: u8, arguments: Vec<Argument<'a>>, room: Option<u16> },
    Restore(Vec<(u16, u8)>),
}

/// Drops CAP_MKNOD and survives SIGXFSZ. On a writable share, root could otherwise make device
/// nodes and fill the file system of the machine that fuzzes.
fn limit_this_thread() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        signal_hook::flag::register(libc::SIGXFSZ, Arc::default()).unwrap();
    });
    let mut sets = capabilities(None).unwrap();
    sets.effective.remove(CapabilitySet::MKNOD);
    set_capabilities(None, sets).unwrap();
}

/// Limits the size of files. Call it after the driver has started, because guest memory is a file
/// too.
fn limit_files(size: Option<u64>) {
    setrlimit(Resource::Fsize, Rlimit { current: size, maximum: None }).unwrap();
}

pub fn requests(input: &mut Unstructured) -> Result<()> {
    limit_this_thread();
    let host = crate::scratch();
    let share = host.path().join("share");
    let outside = host.path().join("outside");
    fs::create_dir_all(share.join("directory")).unwrap();
    fs::write(share.join("file"), "contents").unwrap();
    fs::write(&outside, SECRET).unwrap();
    symlink("../outside", share.join("link")).unwrap();
    let identity = |file: fs::Metadata| {
        (file.mode(), file.nlink(), file.uid(), file.len(), file.ctime(), file.ctime_nsec())
    };
    let before = identity(outside.metadata().unwrap());

    let (is_writable, writeback, has_window, flags): (bool, bool, bool, u64) = input.arbitrary()?;
    let access = if is_writable { Access::ReadWrite } else { Access::ReadOnly };
    let window = has_window.then_some(16 << 20);
    let (cache, owners, record): (u8, bool, &[u8]) = input.arbitrary()?;
    // Not every file system supports this attribute.
    let _ = setxattr(share.join("file"), "user.ringlet.stat", record, XattrFlags::empty());
    let caches = [Cache::Shared, Cache::Never, Cache::Always, Cache::Layer];
    let options = Options {
        access,
        cache: caches[usize::from(cache) % caches.len()],
        owners: if owners { Owners::Virtual } else { Owners::Real },
        writeback: writeback && is_writable,
        window,
        xattr: true,
        ..Default::default()
    };
    let Ok(device) = Fs::new("tag", &share, options) else { return Ok(()) };
    let driver =
        sandbox::for_threads_of(true, || Driver::start(&device, Layout::Packed.offered_features()));
    limit_files(Some(1 << 20));
    let outcome =
        sandbox::for_threads_of(true, || send_requests(&device, Mount::new(driver, flags), input));
    limit_files(None);
    assert_eq!(identity(outside.metadata().unwrap()), before);
    assert_eq!(host.path().read_dir().unwrap().count(), 2);
    assert!(is_writable || fs::read(share.join("file")).unwrap() == b"contents");
    outcome
}

/// Arbitrary requests to the same server over a stream socket, which is how an emulated host uses
/// it.
pub fn stream(input: &mut Unstructured) -> Result<()> {
    let host = crate::scratch();
    let options = Options { access: Access::ReadOnly, ..Default::default() };
    let device = Fs::new("tag", host.path(), options).unwrap();
    let (mut guest, server) = UnixStream::pair().unwrap();
    let mut bytes = Vec::new();
    for request in input.arbitrary_iter::<(Option<u32>, u8, u8, &[u8])>()?.take(32) {
        let (len, opcode, node, body) = request?;
        let len = len.unwrap_or((size_of::<InHeader>() + body.len()) as u32);
        let header = InHeader {
            len,
            opcode: (opcode % 64).into(),
            nodeid: node.into(),
            ..Default::default()
        };
        bytes.extend([header.as_bytes(), body].concat());
    }
    std::thread::scope(|scope| {
        scope.spawn(move || device.serve_stream(&server));
        // The server closes the socket at an invalid length.
        let _ = guest.write_all(&bytes).and_then(|()| guest.shutdown(Shutdown::Write));
        let _ = std::io::copy(&mut guest, &mut std::io::sink());
    });
    Ok(())
}

fn send_requests(device: &Fs, mut guest: Mount, input: &mut Unstructured) -> Result<()> {
    let mut known = vec![1];
    for name in &NAMES[..3] {
        let node = guest.lookup(name).unwrap();
        known.extend([node].into_iter().chain(guest.open(node, libc::O_RDWR)));
    }
    for step in input.arbitrary_iter()?.take(32) {
        let (opcode, node, arguments, room) = match step? {
            Step::Request { opcode, node, arguments, room } => (opcode, node, arguments, room),
            Step::Restore(changes) => {
                let Ok(state) = guest.driver.save() else { continue };
                guest.driver.stop();
                match guest.driver.restore(device, crate::requests::damage(state, &changes)) {
                    Ok(()) => continue,
                    Err(_) => break,
                }
            }
        };
        let pick = |index: u8| known[usize::from(index) % known.len()];
        let bytes = |argument: &Argument| match *argument {
            Argument::Known(index) => pick(index).to_le_bytes().into(),
            Argument::Name(index) => text(NAMES[usize::from(index) % NAMES.len()]),
            Argument::Zeroes(words) => vec![0; 4 * usize::from(words % 32)],
            Argument::Small(value) => u32::from(value).to_le_bytes().into(),
            Argument::Word(value) => value.to_le_bytes().into(),
            Argument::Bytes(bytes) => bytes.into(),
        };
        let body: Vec<u8> = arguments.iter().flat_map(bytes).collect();
        let header = guest.header(u32::from(opcode % 64), pick(node), body.len());
        guest.driver.submit(REQUESTS, &[header.as_bytes(), &body], &[room.map_or(8192, u32::from)]);
        // A request that waits for a lock gets no reply.
        let Some(reply) = guest.driver.wait_within(REQUESTS, Duration::from_millis(20)) else {
            continue;
        };
        assert!(!String::from_utf8_lossy(&reply.data).contains(SECRET));
        known.extend(
            ID_OFFSETS
                .iter()
                .filter_map(|&at| Some(u64::from_le_bytes(*reply.data.get(at..)?.first_chunk()?))),
        );
    }
    Ok(())
}
