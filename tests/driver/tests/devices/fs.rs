//! What a hostile guest may ask, and what Linux asks only rarely.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use libc::{EINVAL, ENOENT, EPERM, EROFS, ESTALE, O_RDONLY, O_RDWR, O_WRONLY};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ringlet_devices::fs::protocol::{opcode::*, *};
use ringlet_devices::fs::{Access, Fs, Options, View};
use ringlet_test_driver::{Driver, for_each_ring};
use ringlet_virtqueue::Layout;
use tempfile::TempDir;
use zerocopy::{FromBytes, IntoBytes};

struct Guest(Driver);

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

fn text(name: &str) -> Vec<u8> {
    [name.as_bytes(), b"\0"].concat()
}

impl Guest {
    fn with_ring(directory: &Path, access: Access, ring: u64) -> Self {
        Self::with_options(directory, Options { access, ..Options::default() }, ring)
    }

    fn with_options(directory: &Path, options: Options, ring: u64) -> Self {
        let device = Fs::new("tag", directory, options).unwrap();
        let mut guest = Self(Driver::start(&device, ring));
        guest
            .call(INIT, 0, &[InitIn { major: 7, minor: 41, ..Default::default() }.as_bytes()])
            .unwrap();
        guest
    }

    fn new(directory: &Path, access: Access) -> Self {
        Self::with_ring(directory, access, Layout::Packed.offered_features())
    }

    fn call(&mut self, opcode: u32, nodeid: u64, arguments: &[&[u8]]) -> Result<Vec<u8>, i32> {
        let len = (size_of::<InHeader>() + arguments.concat().len()) as u32;
        let header = InHeader { len, opcode, nodeid, unique: 9, ..Default::default() };
        let reply = self.0.request(1, &[&[header.as_bytes()], arguments].concat(), &[16, 8192]);
        let Ok((header, body)) = OutHeader::read_from_prefix(&reply) else { return Ok(reply) };
        assert_eq!((header.len as usize, header.unique), (reply.len(), 9));
        if header.error == 0 { Ok(body.into()) } else { Err(-header.error) }
    }

    fn entry(&mut self, opcode: u32, parent: u64, arguments: &[&[u8]]) -> Result<u64, i32> {
        Ok(EntryOut::read_from_prefix(&self.call(opcode, parent, arguments)?).unwrap().0.nodeid)
    }

    fn lookup(&mut self, path: &str) -> Result<u64, i32> {
        path.split('/').try_fold(ROOT_ID, |parent, name| self.entry(LOOKUP, parent, &[&text(name)]))
    }

    fn open(&mut self, node: u64, flags: i32) -> Result<u64, i32> {
        let reply =
            self.call(OPEN, node, &[OpenIn { flags: flags as u32, open_flags: 0 }.as_bytes()])?;
        Ok(OpenOut::read_from_bytes(&reply).unwrap().fh)
    }

    fn read(&mut self, node: u64) -> Result<Vec<u8>, i32> {
        let fh = self.open(node, O_RDONLY)?;
        let contents =
            self.call(READ, node, &[IoIn { fh, size: 99, ..Default::default() }.as_bytes()]);
        self.call(RELEASE, node, &[fh.as_bytes()]).and(contents)
    }

    fn list(&mut self, node: u64, opcode: u32) -> Vec<String> {
        let mut request =
            IoIn { fh: self.open(node, O_RDONLY).unwrap(), size: 400, ..Default::default() };
        let prefix = if opcode == READDIRPLUS { size_of::<EntryOut>() } else { 0 };
        let mut names = Vec::new();
        while let reply = self.call(opcode, node, &[request.as_bytes()]).unwrap()
            && !reply.is_empty()
        {
            let mut rest = &reply[..];
            while !rest.is_empty() {
                let (entry, name) = Dirent::read_from_prefix(&rest[prefix..]).unwrap();
                names.push(String::from_utf8(name[..entry.namelen as usize].into()).unwrap());
                (request.offset, rest) =
                    (entry.off, &name[entry.namelen.next_multiple_of(8) as usize..]);
            }
        }
        names.retain(|name| !name.starts_with('.'));
        names.sort();
        names
    }

    /// Touches enough other files to push every descriptor out of the server's cache.
    fn churn(&mut self, share: &Path) {
        for name in (0..200).map(|index| format!("churn{index}")) {
            fs::write(share.join(&name), "").unwrap();
            let node = self.lookup(&name).unwrap();
            self.call(GETATTR, node, &[]).unwrap();
        }
    }
}

#[test]
fn creates_writes_and_reads_a_file_with_the_mode_asked_for() {
    for_each_ring(|ring| {
        let host = host();
        let mut guest = Guest::with_ring(host.path(), Access::ReadWrite, ring);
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
fn no_name_link_or_forged_id_leads_outside() {
    let host = host();
    let mut guest = Guest::new(&host.path().join("share"), Access::ReadWrite);
    let absolute = host.path().join("outside").display().to_string();
    for name in ["..", ".", "", "../outside", "to-directory/outside", &absolute].map(text) {
        assert_eq!(guest.call(LOOKUP, ROOT_ID, &[&name]), Err(EINVAL));
        assert_eq!(guest.call(UNLINK, ROOT_ID, &[&name]), Err(EINVAL));
        assert_eq!(
            guest.call(RENAME, ROOT_ID, &[ROOT_ID.as_bytes(), &text("file"), &name]),
            Err(EINVAL)
        );
    }
    assert_eq!(guest.lookup("to-directory/outside"), Err(libc::ENOTDIR));
    assert_eq!(guest.read(12345), Err(ESTALE));

    let link = guest.lookup("to-file").unwrap();
    assert_eq!(guest.read(link), Err(EPERM));
    for valid in [setattr::MODE, setattr::SIZE] {
        assert!(
            guest
                .call(SETATTR, link, &[SetattrIn { valid, ..Default::default() }.as_bytes()])
                .is_err()
        );
    }
    let touch = SetattrIn { valid: setattr::MTIME, ..Default::default() };
    guest.call(SETATTR, link, &[touch.as_bytes()]).unwrap();
    assert_eq!(guest.entry(LINK, ROOT_ID, &[link.as_bytes(), &text("hard")]), Ok(link));
    let create = CreateIn { flags: (O_WRONLY | libc::O_TRUNC) as u32, ..Default::default() };
    assert_eq!(guest.call(CREATE, ROOT_ID, &[create.as_bytes(), &text("to-file")]), Err(ESTALE));
    let device = MknodIn { mode: libc::S_IFBLK | 0o666, rdev: 0x800, ..Default::default() };
    assert_eq!(guest.call(MKNOD, ROOT_ID, &[device.as_bytes(), &text("disk")]), Err(EPERM));

    assert_eq!(fs::read(&absolute).unwrap(), b"secret");
    assert!(fs::metadata(&absolute).unwrap().modified().unwrap() > std::time::UNIX_EPOCH);
}

#[test]
fn a_directory_swapped_for_a_link_goes_stale() {
    let host = host();
    let share = host.path().join("share");
    fs::create_dir(share.join("directory")).unwrap();
    let mut guest = Guest::new(&share, Access::ReadWrite);
    let directory = guest.lookup("directory").unwrap();
    fs::remove_dir(share.join("directory")).unwrap();
    symlink(host.path(), share.join("directory")).unwrap();
    assert_eq!(guest.call(LOOKUP, directory, &[&text("outside")]), Err(ESTALE));
}

#[test]
fn the_servers_own_process_is_out_of_reach() {
    assert_eq!(Guest::new("/".as_ref(), Access::ReadOnly).lookup("proc/self"), Err(libc::EACCES));
    assert!(Fs::new("tag", "/proc/self".as_ref(), Options::default()).is_err());
}

#[test]
fn read_only_is_enforced_by_the_host() {
    let host = host();
    let mut guest = Guest::new(&host.path().join("share"), Access::ReadOnly);
    let file = guest.lookup("file").unwrap();
    for opcode in [
        SETATTR, SYMLINK, MKNOD, MKDIR, UNLINK, RMDIR, RENAME, RENAME2, LINK, WRITE, CREATE,
        FALLOCATE,
    ] {
        assert_eq!(guest.call(opcode, file, &[&[1; 128]]), Err(EROFS));
    }
    assert_eq!([O_WRONLY, O_RDWR, 3].map(|flags| guest.open(file, flags)), [Err(EROFS); 3]);
    guest.open(file, O_RDONLY | libc::O_TRUNC).unwrap();
    assert_eq!(guest.read(file).unwrap(), b"contents");
}

#[test]
fn a_view_hides_from_lookups_and_from_listings() {
    let host = tempfile::tempdir().unwrap();
    let files = [
        "usr/bin/sh",
        "usr/local/etc/key",
        "usr/local/tool",
        "usr/private",
        "etc/hosts",
        "etc/shadow",
        "home/me",
    ];
    for file in files.map(|file| host.path().join(file)) {
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(&file, "").unwrap();
        for path in file.ancestors().take_while(|path| *path != host.path()) {
            let mode = if path.ends_with("private") { 0o750 } else { 0o755 };
            fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
        }
    }
    let mut view = View::default();
    ["/usr", "/etc/hosts"].iter().for_each(|path| view.show(path.as_ref()));
    ["/usr/local/etc", "/home/me"].iter().for_each(|path| view.hide(path.as_ref()));
    let mut guest = Guest::new(host.path(), Access::Partial(view.into()));

    let found = files.map(|file| guest.lookup(file).err());
    assert_eq!(found, [None, Some(ENOENT), None, Some(ENOENT), None, Some(ENOENT), Some(ENOENT)]);
    let usr = guest.lookup("usr").unwrap();
    for opcode in [READDIR, READDIRPLUS] {
        assert_eq!(guest.list(ROOT_ID, opcode), ["etc", "usr"]);
        assert_eq!(guest.list(usr, opcode), ["bin", "local"]);
    }
}

#[test]
fn nodes_outlive_their_descriptors_through_renames_and_unlinks() {
    let host = host();
    let mut guest = Guest::new(host.path(), Access::ReadWrite);
    let (moved, unlinked) = (guest.lookup("share/file").unwrap(), guest.lookup("outside").unwrap());
    guest.open(unlinked, O_RDONLY).unwrap();
    guest.call(UNLINK, ROOT_ID, &[&text("outside")]).unwrap();
    guest.call(RENAME, ROOT_ID, &[ROOT_ID.as_bytes(), &text("share"), &text("renamed")]).unwrap();
    guest.churn(host.path());
    assert_eq!(guest.read(moved).unwrap(), b"contents");
    assert_eq!(guest.read(unlinked).unwrap(), b"secret");

    let links = fs::read_dir("/proc/self/fd").unwrap().flat_map(|fd| fs::read_link(fd?.path()));
    assert!(links.filter(|target| target.starts_with(&host)).count() < 70);
    for opcode in [READDIR, READDIRPLUS] {
        assert_eq!(guest.list(ROOT_ID, opcode).len(), 201);
    }
}

#[test]
fn a_node_lasts_until_its_last_lookup_is_forgotten() {
    let host = host();
    let mut guest = Guest::new(host.path(), Access::ReadWrite);
    let node = guest.lookup("outside").unwrap();
    assert_eq!(guest.lookup("outside"), Ok(node));
    for expected in [Ok(b"secret".to_vec()), Err(ESTALE)] {
        assert_eq!(guest.call(FORGET, node, &[1u64.as_bytes()]), Ok(vec![]));
        assert_eq!(guest.read(node), expected);
    }
    guest.call(FORGET, ROOT_ID, &[u64::MAX.as_bytes()]).unwrap();
    assert!(guest.lookup("outside").is_ok_and(|again| again != node));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 60,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_request_gets_a_well_formed_reply(requests in prop::collection::vec((
        0..54u32,
        0..6u64,
        prop::collection::vec(prop_oneof![4 => 0..4u32, 1 => Just(u32::MAX)], 0..24),
        prop::sample::select(vec!["", "file\0", "to-file\0a\0", "a\0to-directory\0", "a", "..\0"]),
    ), 300)) {
        let host = host();
        let mut guest = Guest::new(&host.path().join("share"), Access::ReadWrite);
        // A random fallocate could fill the disk.
        for (opcode, node, words, names) in requests.iter().filter(|it| ![FALLOCATE, SYNCFS].contains(&it.0)) {
            let _ = guest.call(*opcode, *node, &[words.as_bytes(), names.as_bytes()]);
        }
        assert_eq!(fs::read(host.path().join("outside")).unwrap(), b"secret");
        assert_eq!(fs::read_dir(&host).unwrap().count(), 2);
    }
}

#[test]
fn extended_attributes_pass_only_if_asked_and_within_bounds() {
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let start = |access, xattr| {
        let options = Options { access, xattr, ..Options::default() };
        Guest::with_options(directory.path(), options, Layout::Packed.offered_features())
    };
    let call = |guest: &mut Guest, opcode, size, rest: &[u8]| {
        guest.call(opcode, ROOT_ID, &[XattrIn { size, flags: 0 }.as_bytes(), rest])
    };
    let guest = &mut start(Access::ReadWrite, true);
    assert_eq!(call(guest, SETXATTR, 3, b"user.a\0b\0c"), Ok(vec![]));
    assert_eq!(call(guest, SETXATTR, 4, b"user.a\0b\0c"), Err(EINVAL));
    for name in ["trusted.overlay.opaque", "system.posix_acl_access"] {
        assert_eq!(call(guest, SETXATTR, 0, &text(name)), Err(libc::EOPNOTSUPP));
    }
    assert_eq!(call(guest, GETXATTR, 0, b"user.a\0"), Ok(3u64.to_le_bytes().into()));
    assert_eq!(call(guest, GETXATTR, 2, b"user.a\0"), Err(libc::ERANGE));
    assert_eq!(call(guest, GETXATTR, 9, b"user.a\0"), Ok(b"b\0c".into()));
    assert!(call(guest, LISTXATTR, 999, b"").unwrap().ends_with(b"user.a\0"));

    let reader = &mut start(Access::ReadOnly, true);
    assert_eq!(call(reader, SETXATTR, 0, b"user.a\0"), Err(EROFS));
    assert_eq!(reader.call(REMOVEXATTR, ROOT_ID, &[b"user.a\0"]), Err(EROFS));
    assert_eq!(call(&mut start(Access::ReadWrite, false), LISTXATTR, 0, b""), Err(libc::ENOSYS));
    assert_eq!(guest.call(REMOVEXATTR, ROOT_ID, &[b"user.a\0"]), Ok(vec![]));
    assert_eq!(call(guest, GETXATTR, 9, b"user.a\0"), Err(libc::ENODATA));
}
