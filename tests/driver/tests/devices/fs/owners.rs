//! How virtual owners are stored.

use ringlet_devices::fs::Owners;
use rustix::fs::{XattrFlags, getxattr, setxattr};

use super::*;

const RECORD: &str = "user.ringlet.stat";
/// Version 1, for user 33 and group 44, and a setuid block device 8:1 that is an empty file on the
/// host. Every release must read this.
const VERSION_1: [u8; 24] = *include_bytes!("../../../../fixtures/owner-record-1");

fn serve() -> (TempDir, Mount) {
    let host = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let options = Options { owners: Owners::Virtual, xattr: true, ..Options::default() };
    let guest = Mount::new(start(host.path(), options), 0);
    (host, guest)
}

#[test]
fn a_record_of_version_1_is_read_and_no_other_bytes_are() {
    let (host, mut guest) = serve();
    shell(host.path(), "touch file; chmod 644 file");
    let path = host.path().join("file");
    let mut look = |record: &[u8]| {
        setxattr(&path, RECORD, record, XattrFlags::empty()).unwrap();
        let attr = guest.get::<EntryOut>(LOOKUP, ROOT_ID, &[&text("file")]).unwrap().attr;
        [attr.uid, attr.gid, attr.mode, attr.rdev]
    };
    assert_eq!(look(&VERSION_1), [33, 44, libc::S_IFBLK | 0o4644, 0x801]);
    let real = fs::metadata(&path).map(|real| [real.uid(), real.gid(), real.mode(), 0]).unwrap();
    for unknown in [&[&[2], &VERSION_1[1..]].concat(), &VERSION_1[..23], &[0xff; 25], &[]] {
        assert_eq!(look(unknown), real);
    }
}

#[test]
fn a_guest_can_neither_read_nor_forge_a_record() {
    let (host, mut guest) = serve();
    let mknod = MknodIn { mode: libc::S_IFCHR | 0o600, rdev: 0x103, ..Default::default() };
    let node = guest.entry(MKNOD, ROOT_ID, &[mknod.as_bytes(), &text("null")]).unwrap();
    let call = |guest: &mut Mount, opcode, size, rest: &[u8]| {
        guest.call(opcode, node, &[XattrIn { size, flags: 0 }.as_bytes(), rest])
    };
    assert_eq!(call(&mut guest, GETXATTR, 99, &text(RECORD)), Err(libc::ENODATA));
    assert_eq!(guest.call(REMOVEXATTR, node, &[&text(RECORD)]), Err(libc::ENODATA));
    call(&mut guest, SETXATTR, 24, &[&text(RECORD)[..], &VERSION_1].concat()).unwrap();
    assert_eq!(call(&mut guest, GETXATTR, 99, &text(RECORD)), Ok(VERSION_1.into()));
    assert_eq!(guest.get::<AttrOut>(GETATTR, node, &[]).unwrap().attr.rdev, 0x103);
    let path = host.path().join("null");
    assert!(path.is_file() && getxattr(&path, RECORD, &mut [0; 24]).is_ok());
}
