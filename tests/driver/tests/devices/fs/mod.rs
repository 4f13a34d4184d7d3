//! The virtio-fs server, with requests that only a hostile guest sends, or that Linux sends rarely.

mod confinement;
mod dax;
mod filter;
mod locks;
mod migration;
mod owners;
mod page_merge;
mod saving;
mod versions;

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use libc::{EINVAL, ENOENT, EPERM, EROFS, ESTALE, O_RDONLY, O_RDWR, O_WRONLY};
use ringlet_devices::fs::protocol::{opcode::*, *};
use ringlet_devices::fs::{Access, Fs, IdMap, IdRange, Options, View};
use ringlet_test_driver::fuse::{Mount, text};
use ringlet_test_driver::{Driver, for_each_ring};
use ringlet_virtqueue::Layout;
use tempfile::TempDir;
use zerocopy::{FromBytes, IntoBytes};

/// A directory with `outside`, and `share/file` to go with links that lead out.
fn host() -> TempDir {
    let host = tempfile::tempdir().unwrap();
    let share = host.path().join("share");
    fs::create_dir(&share).unwrap();
    fs::write(host.path().join("outside"), "secret").unwrap();
    fs::write(share.join("file"), "contents").unwrap();
    symlink("../outside", share.join("to-file")).unwrap();
    symlink(host.path(), share.join("to-directory")).unwrap();
    host
}

/// The flags of `INIT` that a guest has without Ringlet's patches.
const STOCK: u64 = (1 << 48) - 1;

fn shell(directory: &Path, script: &str) {
    let mut command = std::process::Command::new("sh");
    assert!(command.args(["-ec", script]).current_dir(directory).status().unwrap().success());
}

fn start(directory: &Path, options: Options) -> Driver {
    Driver::start(&Fs::new("tag", directory, options).unwrap(), Layout::Packed.offered_features())
}

/// Mounts as a guest that has every feature.
fn mount(directory: &Path, options: Options) -> Mount {
    Mount::new(start(directory, options), u64::MAX)
}

/// Touches enough other files to push every file descriptor out of the server's cache.
fn evict_cached_fds(guest: &mut Mount, share: &Path) {
    for name in (0..200).map(|index| format!("churn{index}")) {
        fs::write(share.join(&name), "").unwrap();
        let node = guest.lookup(&name).unwrap();
        guest.read(node).unwrap();
    }
}

#[test]
fn creates_writes_and_reads_a_file_with_the_mode_asked_for() {
    for_each_ring(|ring| {
        let host = host();
        let mut guest = Mount::new(
            Driver::start(&Fs::new("tag", host.path(), Options::default()).unwrap(), ring),
            0,
        );
        let create = CreateIn { flags: O_RDWR as u32, mode: 0o666, ..Default::default() };
        let reply = guest.call(CREATE, ROOT_ID, &[create.as_bytes(), &text("new")]).unwrap();
        let CreateOut { entry, open } = CreateOut::read_from_bytes(&reply).unwrap();
        let write = IoIn { fh: open.fh, offset: 2, size: 5, ..Default::default() };
        guest.call(WRITE, entry.nodeid, &[write.as_bytes(), b"he", b"llo"]).unwrap();
        assert_eq!(guest.read(entry.nodeid).unwrap(), b"\0\0hello");
        assert_eq!(fs::metadata(host.path().join("new")).unwrap().permissions().mode(), 0o100666);
    });
}

#[test]
fn nodes_outlive_their_file_descriptors_through_renames_and_unlinks() {
    let host = host();
    let mut guest = mount(host.path(), Options::default());
    let moved = guest.lookup("share/file").unwrap();
    let unlinked = guest.lookup("outside").unwrap();
    guest.open(unlinked, O_RDONLY).unwrap();
    guest.call(UNLINK, ROOT_ID, &[&text("outside")]).unwrap();
    guest.call(RENAME, ROOT_ID, &[ROOT_ID.as_bytes(), &text("share"), &text("renamed")]).unwrap();
    evict_cached_fds(&mut guest, host.path());
    assert_eq!(guest.read(moved).unwrap(), b"contents");
    assert_eq!(guest.read(unlinked).unwrap(), b"secret");

    let links = fs::read_dir("/proc/self/fd").unwrap().flat_map(|fd| fs::read_link(fd?.path()));
    assert!(links.filter(|target| target.starts_with(&host)).count() < 70);
    for opcode in [READDIR, READDIRPLUS] {
        assert_eq!(guest.list(ROOT_ID, opcode).len(), 201);
    }
}

#[test]
fn nodes_follow_what_the_host_moves_and_outlast_what_it_deletes() {
    let host = host();
    shell(host.path(), "mkdir -p a/b/cwd far/away deleted; echo moved > a/file");
    let mut guest = mount(host.path(), Options::default());
    let [cwd, file, deleted, unlinked] =
        ["a/b/cwd", "a/file", "deleted", "outside"].map(|path| guest.lookup(path).unwrap());
    evict_cached_fds(&mut guest, host.path());
    for name in (0..70).map(|index| format!("directory{index}")) {
        fs::create_dir(host.path().join(&name)).unwrap();
        guest.lookup(&name).unwrap();
    }
    shell(host.path(), "mv a/file far; mv a far/away/new; mkdir -p a/b/cwd; rm -r deleted outside");
    shell(host.path(), "touch far/away/new/b/cwd/here");
    assert_eq!(guest.list(cwd, READDIR), [("here".into(), 0)]);
    assert_eq!(guest.read(file).unwrap(), b"moved\n");
    assert_eq!(guest.lookup("far/away/new/b/cwd"), Ok(cwd));
    let attr = guest.get::<AttrOut>(GETATTR, unlinked, &[]).unwrap().attr;
    assert_eq!((attr.nlink, attr.size), (0, 6));
    assert_eq!(guest.call(LOOKUP, deleted, &[&text("any")]), Err(ENOENT));
}

#[test]
fn a_file_that_appears_during_its_creation_is_opened() {
    let host = host();
    let mut guest = mount(host.path(), Options::default());
    for (flags, expected) in [(libc::O_EXCL, Err(libc::EEXIST)), (0, Ok(6)), (libc::O_TRUNC, Ok(0))]
    {
        let create = CreateIn { flags: (O_WRONLY | flags) as u32, ..Default::default() };
        let reply = guest.get::<CreateOut>(CREATE, ROOT_ID, &[create.as_bytes(), &text("outside")]);
        assert_eq!(reply.map(|reply| reply.entry.attr.size), expected);
    }
}

#[test]
fn the_pieces_of_an_append_land_together_or_not_at_all() {
    let host = host();
    let mut guest = mount(&host.path().join("share"), Options::default());
    let file = guest.lookup("file").unwrap();
    let fh = guest.open(file, O_WRONLY).unwrap();
    let both = WRITE_MORE | WRITE_CONTINUED;
    for (io_flags, byte) in
        [(WRITE_MORE, b"?"), (WRITE_MORE, b"a"), (both, b"b"), (WRITE_CONTINUED, b"c")]
    {
        shell(host.path(), "printf - >> share/file");
        let write =
            IoIn { fh, size: 1, io_flags, flags: libc::O_APPEND as u32, ..Default::default() };
        guest.call(WRITE, file, &[write.as_bytes(), byte]).unwrap();
    }
    assert_eq!(guest.read(file).unwrap(), b"contents----abc");
}

#[test]
fn a_node_lasts_until_its_last_lookup_is_forgotten() {
    let host = host();
    let mut guest = mount(host.path(), Options::default());
    let node = guest.lookup("outside").unwrap();
    assert_eq!(guest.lookup("outside"), Ok(node));
    for expected in [Ok(b"secret".to_vec()), Err(ESTALE)] {
        assert_eq!(guest.call(FORGET, node, &[1u64.as_bytes()]), Ok(vec![]));
        assert_eq!(guest.read(node), expected);
    }
    guest.call(FORGET, ROOT_ID, &[u64::MAX.as_bytes()]).unwrap();
    assert!(guest.lookup("outside").is_ok_and(|again| again != node));
}

#[test]
fn extended_attributes_pass_only_if_asked_and_within_bounds() {
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let serve = |access, xattr| {
        let options = Options { access, xattr, ..Options::default() };
        Mount::new(start(directory.path(), options), 0)
    };
    let call = |guest: &mut Mount, opcode, size, rest: &[u8]| {
        guest.call(opcode, ROOT_ID, &[XattrIn { size, flags: 0 }.as_bytes(), rest])
    };
    let guest = &mut serve(Access::ReadWrite, true);
    assert_eq!(call(guest, SETXATTR, 3, b"user.a\0b\0c"), Ok(vec![]));
    assert_eq!(call(guest, SETXATTR, 4, b"user.a\0b\0c"), Err(EINVAL));
    assert_eq!(call(guest, SETXATTR, 0, b"trusted.overlay.opaque\0"), Err(libc::EOPNOTSUPP));
    assert_eq!(call(guest, GETXATTR, 0, b"user.a\0"), Ok(3u64.to_le_bytes().into()));
    assert_eq!(call(guest, GETXATTR, 2, b"user.a\0"), Err(libc::ERANGE));
    assert_eq!(call(guest, GETXATTR, 9, b"user.a\0"), Ok(b"b\0c".into()));
    assert!(call(guest, LISTXATTR, 999, b"").unwrap().ends_with(b"user.a\0"));

    let reader = &mut serve(Access::ReadOnly, true);
    assert_eq!(call(reader, SETXATTR, 0, b"user.a\0"), Err(EROFS));
    assert_eq!(reader.call(REMOVEXATTR, ROOT_ID, &[b"user.a\0"]), Err(EROFS));
    assert_eq!(call(&mut serve(Access::ReadWrite, false), LISTXATTR, 0, b""), Err(libc::ENOSYS));
    assert_eq!(guest.call(REMOVEXATTR, ROOT_ID, &[b"user.a\0"]), Ok(vec![]));
    assert_eq!(call(guest, GETXATTR, 9, b"user.a\0"), Err(libc::ENODATA));
}

#[test]
fn a_removed_directory_or_pipe_lasts_until_it_is_forgotten() {
    let host = host();
    let mut guest = mount(host.path(), Options::default());
    let mkdir = MkdirIn { mode: 0o755, umask: 0 };
    let directory = guest.entry(MKDIR, ROOT_ID, &[mkdir.as_bytes(), &text("directory")]).unwrap();
    let mknod = MknodIn { mode: libc::S_IFIFO | 0o600, ..Default::default() };
    let pipe = guest.entry(MKNOD, ROOT_ID, &[mknod.as_bytes(), &text("pipe")]).unwrap();
    guest.call(RMDIR, ROOT_ID, &[&text("directory")]).unwrap();
    guest.call(UNLINK, ROOT_ID, &[&text("pipe")]).unwrap();
    evict_cached_fds(&mut guest, host.path());
    for node in [directory, pipe] {
        assert_eq!(guest.get::<AttrOut>(GETATTR, node, &[]).unwrap().attr.nlink, 0);
    }
}

#[test]
fn ids_are_mapped_both_ways_and_no_others_get_through() {
    let host = host();
    let ours = fs::metadata(host.path()).map(|file| [file.uid(), file.gid()]).unwrap();
    let map = |guest, host| IdMap::new(&[IdRange { guest, host, count: 1 }]).unwrap();
    let options = Options { users: map(7, ours[0]), groups: map(8, ours[1]), ..Options::default() };
    let mut guest = mount(host.path(), options);
    let mkdir = |guest: &mut Mount| {
        let request = MkdirIn { mode: 0o755, umask: 0 };
        guest.get::<EntryOut>(MKDIR, ROOT_ID, &[request.as_bytes(), &text("new")])
    };
    assert_eq!(mkdir(&mut guest).err(), Some(libc::EOVERFLOW));
    guest.caller = [7, 8];
    let EntryOut { nodeid, attr, .. } = mkdir(&mut guest).unwrap();
    assert_eq!([attr.uid, attr.gid], [7, 8]);
    assert_eq!(
        fs::metadata(host.path().join("new")).map(|file| [file.uid(), file.gid()]).unwrap(),
        ours
    );
    let chown = SetattrIn { valid: setattr::UID, uid: 9, ..Default::default() };
    assert_eq!(guest.call(SETATTR, nodeid, &[chown.as_bytes()]), Err(EINVAL));

    let mut stranger =
        mount(host.path(), Options { users: map(0, ours[0] + 1), ..Options::default() });
    assert_eq!(stranger.get::<AttrOut>(GETATTR, ROOT_ID, &[]).unwrap().attr.uid, 65534);
    for ranges in
        [["0:5:2", "1:9:1"], ["0:5:2", "2:6:1"], ["0:5:0", "9:9:1"], ["0:1:1", "4294967295:9:1"]]
    {
        assert!(IdMap::new(&ranges.map(|range| range.parse().unwrap())).is_err(), "{ranges:?}");
    }
}
