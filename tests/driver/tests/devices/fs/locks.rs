//! Locks between two guests, and the requests that wait for them.

use libc::{EAGAIN, F_RDLCK, F_UNLCK, F_WRLCK};
use ringlet_test_driver::fuse::REQUESTS;

use super::*;

pub const OFFSET_MAX: u64 = i64::MAX as u64;

/// A guest that has `file` open.
pub fn open(host: &TempDir) -> (Mount, u64) {
    let mut guest = mount(&host.path().join("share"), Options::default());
    let handle = guest.lookup("file").and_then(|file| guest.open(file, O_RDWR)).unwrap();
    (guest, handle)
}

pub fn posix(fh: u64, owner: u64, kind: i32, [start, end]: [u64; 2]) -> LkIn {
    LkIn { fh, owner, lk: FileLock { start, end, kind: kind as u32, pid: 1 }, ..Default::default() }
}

pub fn flock(fh: u64, kind: i32) -> LkIn {
    LkIn { lk_flags: LK_FLOCK, ..posix(fh, 0, kind, [0, OFFSET_MAX]) }
}

pub fn set(guest: &mut Mount, lock: LkIn) -> Result<(), i32> {
    guest.call(SETLK, 0, &[lock.as_bytes()]).map(drop)
}

#[test]
fn ranges_exclude_other_owners_and_other_guests_until_a_close() {
    let host = host();
    let (one, ours) = &mut open(&host);
    let (other, theirs) = &mut open(&host);
    assert_eq!(set(one, posix(*ours, 1, F_WRLCK, [10, 19])), Ok(()));
    assert_eq!(
        set(one, posix(*ours, 1, F_RDLCK, [15, OFFSET_MAX])),
        Ok(()),
        "an owner may overlap"
    );
    assert_eq!(set(one, posix(*ours, 2, F_RDLCK, [14, 14])), Err(EAGAIN));
    assert_eq!(set(other, posix(*theirs, 1, F_RDLCK, [15, 99])), Ok(()));
    let found: FileLock =
        other.get(GETLK, 0, &[posix(*theirs, 1, F_RDLCK, [0, 99]).as_bytes()]).unwrap();
    assert_eq!((found.start, found.end, found.kind), (10, 14, F_WRLCK as u32));
    for range in [[5, 4], [0, u64::MAX]] {
        assert_eq!(set(one, posix(*ours, 1, F_WRLCK, range)), Err(EINVAL));
    }

    // Closing any of the owner's file descriptors unlocks, and closing another owner's doesn't.
    let second = one.lookup("file").and_then(|file| one.open(file, O_RDONLY)).unwrap();
    for (lock_owner, expected) in [(2, Err(EAGAIN)), (1, Ok(()))] {
        one.call(FLUSH, 0, &[FlushIn { fh: second, unused: 0, lock_owner }.as_bytes()]).unwrap();
        assert_eq!(set(other, posix(*theirs, 1, F_WRLCK, [0, OFFSET_MAX])), expected);
    }
    other.release(*theirs);
    assert_eq!(set(one, posix(*ours, 1, F_WRLCK, [0, OFFSET_MAX])), Ok(()));
}

#[test]
fn a_waiter_holds_up_nothing_and_ends_with_the_lock_or_an_interrupt() {
    let host = host();
    let (guest, handle) = &mut open(&host);
    let file = fs::File::open(host.path().join("share/file")).unwrap();
    file.lock().unwrap();
    let wait = |guest: &mut Mount| guest.send(SETLKW, 0, &[flock(*handle, F_WRLCK).as_bytes()]);
    let [first, second] = [wait(guest), wait(guest)];
    guest.lookup("file").unwrap();
    guest.tell(INTERRUPT, 0, second.as_bytes());
    assert_eq!(guest.receive(second), Err(libc::EINTR));
    guest.tell(INTERRUPT, 0, (guest.unique + 4).as_bytes());
    let overtaken = wait(guest);
    assert_eq!(guest.receive(overtaken), Err(libc::EINTR));

    file.unlock().unwrap();
    assert_eq!(guest.receive(first), Ok(vec![]));
    assert!(file.try_lock_shared().is_err());
    guest.release(*handle);
    file.try_lock().unwrap();
}

#[test]
fn waiters_leave_room_for_the_unlock_and_a_reset_frees_all() {
    let host = host();
    let (mut guest, handle) = open(&host);
    set(&mut guest, posix(handle, 0, F_WRLCK, [0, 0])).unwrap();
    let waiter = posix(handle, 1, F_RDLCK, [0, 0]);
    let requests: Vec<_> = (0..1024).map(|_| guest.send(SETLKW, 0, &[waiter.as_bytes()])).collect();
    assert_eq!(guest.receive(requests[1023]), Err(libc::ENOLCK));
    set(&mut guest, posix(handle, 0, F_UNLCK, [0, 0])).unwrap();
    for &unique in &requests[..1023] {
        assert_eq!(guest.receive(unique), Ok(vec![]));
    }

    set(&mut guest, flock(handle, F_WRLCK)).unwrap();
    guest.send(SETLKW, 0, &[posix(handle, 2, F_WRLCK, [0, 0]).as_bytes()]);
    guest.lookup("file").unwrap();
    assert!(guest.driver.wait_within(REQUESTS, Default::default()).is_none());
    drop(guest);
    let (other, handle) = &mut open(&host);
    for lock in [flock(*handle, F_WRLCK), posix(*handle, 1, F_WRLCK, [0, OFFSET_MAX])] {
        assert_eq!(set(other, lock), Ok(()));
    }
}

#[test]
fn a_reader_becomes_a_writer_through_another_file_descriptor() {
    let host = host();
    let (guest, writer) = &mut open(&host);
    let (other, theirs) = &mut open(&host);
    let reader = guest.lookup("file").and_then(|file| guest.open(file, O_RDONLY)).unwrap();
    set(guest, posix(reader, 1, F_RDLCK, [0, 9])).unwrap();
    set(guest, posix(*writer, 1, F_WRLCK, [5, 5])).unwrap();
    let tries = [(F_RDLCK, 0), (F_WRLCK, 9), (F_RDLCK, 5)];
    let results = tries.map(|(kind, at)| set(other, posix(*theirs, 1, kind, [at, at])));
    assert_eq!(results, [Ok(()), Err(EAGAIN), Err(EAGAIN)]);
}

#[test]
fn a_database_index_that_is_only_a_copy_has_one_party_at_a_time() {
    for name in ["db-shm", "lock.mdb"] {
        let host = host();
        fs::write(host.path().join(name), "").unwrap();
        let open = |flags| {
            let mut guest = Mount::new(start(host.path(), Options::default()), flags);
            let handle = guest.lookup(name).and_then(|file| guest.open(file, O_RDWR)).unwrap();
            (guest, handle)
        };
        let (without_window, handle) = &mut open(STOCK & !init::MAP_ALIGNMENT);
        let (with_window, theirs) = &mut open(u64::MAX);
        let shared = |handle, owner| posix(handle, owner, F_RDLCK, [128, 128]);
        set(with_window, shared(*theirs, 1)).unwrap();
        assert_eq!(set(without_window, shared(*handle, 1)), Err(EAGAIN));
        set(with_window, posix(*theirs, 1, F_UNLCK, [0, OFFSET_MAX])).unwrap();

        // The guest's own processes still share the file, and exclude each other.
        assert_eq!([1, 2].map(|owner| set(without_window, shared(*handle, owner))), [Ok(()); 2]);
        let exclusive = posix(*handle, 3, F_WRLCK, [100, 200]);
        let found: FileLock = without_window.get(GETLK, 0, &[exclusive.as_bytes()]).unwrap();
        assert_eq!((found.start, found.end, found.kind), (128, 128, F_RDLCK as u32));
        assert_eq!(set(with_window, shared(*theirs, 1)), Err(EAGAIN));
        without_window.release(*handle);
        assert_eq!(set(with_window, shared(*theirs, 1)), Ok(()));
    }
}
