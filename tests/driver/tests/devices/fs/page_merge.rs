//! The writeback of pages that a stock guest has mapped as copies, beside the host's writes.

use std::os::unix::fs::FileExt;

use super::*;

const PAGE: usize = 4096;

/// A stock guest with a file of two pages of `.` open.
struct MappedFile {
    host: TempDir,
    guest: Mount,
    node: u64,
    fh: u64,
    /// The guest's page cache.
    cached: Vec<u8>,
}

impl MappedFile {
    fn new() -> Self {
        let host = tempfile::tempdir().unwrap();
        fs::write(host.path().join("file"), [b'.'; 2 * PAGE]).unwrap();
        let mut guest = Mount::new(start(host.path(), Options::default()), STOCK);
        let node = guest.lookup("file").unwrap();
        let fh = guest.open(node, O_RDWR).unwrap();
        let read = IoIn { fh, size: 2 * PAGE as u32, ..Default::default() };
        let cached = guest.call(READ, node, &[read.as_bytes()]).unwrap();
        Self { host, guest, node, fh, cached }
    }

    fn store_and_write_back(&mut self, offset: usize, bytes: &[u8]) -> Result<(), i32> {
        self.cached[offset..][..bytes.len()].copy_from_slice(bytes);
        let size = self.cached.len() as u32;
        let write = IoIn { fh: self.fh, size, io_flags: WRITE_CACHE, ..Default::default() };
        self.guest.call(WRITE, self.node, &[write.as_bytes(), &self.cached]).map(drop)
    }

    fn write_on_host(&self, offset: usize, bytes: &[u8]) {
        let file = fs::File::options().write(true).open(self.host.path().join("file")).unwrap();
        file.write_all_at(bytes, offset as u64).unwrap();
    }

    fn read_on_host(&self, offset: usize, len: usize) -> String {
        String::from_utf8_lossy(&fs::read(self.host.path().join("file")).unwrap()[offset..][..len])
            .into()
    }
}

#[test]
fn writeback_keeps_what_the_host_has_written_to_the_same_page() {
    let mut file = MappedFile::new();
    file.write_on_host(2, b"host");
    // A read that bypasses the page cache leaves the guest's copy as it is.
    let direct = IoIn { fh: file.fh, size: 8, io_flags: READ_LOCKOWNER, ..Default::default() };
    assert_eq!(file.guest.call(READ, file.node, &[direct.as_bytes()]).unwrap(), b"..host..");
    file.store_and_write_back(0, b"ab....cd").unwrap();
    assert_eq!(file.read_on_host(0, 9), "abhostcd.");

    file.write_on_host(0, b"H");
    file.store_and_write_back(6, "x.".repeat(99).as_bytes()).unwrap();
    assert_eq!(file.read_on_host(0, 10), "Hbhostx.x.");
}

#[test]
fn a_byte_that_both_have_changed_fails_its_page_alone() {
    for stored in [b"23", b"13"] {
        let mut file = MappedFile::new();
        file.write_on_host(PAGE - 1, b"1");
        assert_eq!(file.store_and_write_back(PAGE - 1, stored), Err(libc::EIO));
        assert_eq!(file.read_on_host(PAGE - 1, 2), "13");
    }
}

#[test]
fn the_guests_own_holes_and_truncations_are_no_conflict() {
    let mut file = MappedFile::new();
    let mode = (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE) as u32;
    let punch = FallocateIn { fh: file.fh, offset: 1, length: 3, mode, padding: 0 };
    file.guest.call(FALLOCATE, file.node, &[punch.as_bytes()]).unwrap();
    file.cached[1..4].fill(0);
    file.store_and_write_back(2, b"x").unwrap();
    assert_eq!(file.read_on_host(0, 5), ".\0x\0.");

    for size in [PAGE + 1, PAGE + 3] {
        let truncate = SetattrIn { valid: setattr::SIZE, size: size as u64, ..Default::default() };
        file.guest.call(SETATTR, file.node, &[truncate.as_bytes()]).unwrap();
        file.cached.resize(size, 0);
    }
    file.store_and_write_back(PAGE + 2, b"y").unwrap();
    assert_eq!(file.read_on_host(PAGE, 3), ".\0y");
}

#[test]
fn after_a_restore_a_page_that_the_host_has_changed_is_not_overwritten() {
    let mut file = MappedFile::new();
    let state = file.guest.driver.take_device();
    file.write_on_host(0, b"host");
    let device = Fs::new("tag", file.host.path(), Options::default()).unwrap();
    file.guest.driver.restore(&device, state).unwrap();
    assert_eq!(file.store_and_write_back(PAGE - 1, b"ab"), Err(libc::EIO));
    assert_eq!(file.read_on_host(0, 4), "host");
    assert_eq!(file.read_on_host(PAGE - 1, 2), ".b");
}
