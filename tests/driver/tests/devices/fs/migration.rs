//! What another party can do to a guest's locks while they move to another server.

use libc::{EAGAIN, F_RDLCK, F_UNLCK, F_WRLCK};
use ringlet_devices::Handover;

use super::locks::{flock, open, posix, set};
use super::*;

const REFUSED: [Result<(), i32>; 2] = [Err(EAGAIN); 2];
const GRANTED: [Result<(), i32>; 2] = [Ok(()); 2];

fn set_both(guest: &mut Mount, handle: u64, kind: i32) -> [Result<(), i32>; 2] {
    [posix(handle, 1, kind, [0, 9]), flock(handle, kind)].map(|lock| set(guest, lock))
}

/// Takes both kinds of lock as a third party, and gives them up again.
fn try_locks(host: &TempDir, kind: i32) -> [Result<(), i32>; 2] {
    let (guest, handle) = &mut open(host);
    set_both(guest, *handle, kind)
}

/// A device whose guest has both kinds of lock.
fn lock(host: &TempDir, options: Options, kind: i32) -> (Fs, Mount, u64) {
    let device = Fs::new("tag", &host.path().join("share"), options).unwrap();
    let mut guest = Mount::new(Driver::start(&device, Layout::Packed.offered_features()), u64::MAX);
    let handle = guest.lookup("file").and_then(|file| guest.open(file, O_RDWR)).unwrap();
    assert_eq!(set_both(&mut guest, handle, kind), GRANTED);
    (device, guest, handle)
}

#[test]
fn downgraded_locks_keep_writers_out() {
    let host = &host();
    let (device, _guest, _) = lock(host, Options::default(), F_WRLCK);
    let locks = device.locks();
    locks.begin_release().unwrap();
    assert_eq!(try_locks(host, F_WRLCK), REFUSED);
    assert_eq!(try_locks(host, F_RDLCK), GRANTED, "the receiver can hold them too");
    locks.acquire().unwrap();
    assert_eq!(try_locks(host, F_RDLCK), REFUSED, "a failed migration gives them back");
    locks.begin_release().and_then(|()| locks.release()).unwrap();
    assert_eq!(try_locks(host, F_WRLCK), GRANTED);
}

#[test]
fn lent_locks_keep_readers_out_until_their_last_descriptor_closes() {
    let host = &host();
    let (device, guest, _) = lock(host, Options::default(), F_WRLCK);
    let locks = device.locks();
    assert_eq!(locks.write_locked_file().as_deref(), Some(c"file"));
    let fds = locks.lend();
    locks.begin_release().and_then(|()| locks.release()).unwrap();
    drop(guest);
    assert_eq!(try_locks(host, F_RDLCK), REFUSED);
    drop(fds);
    assert_eq!(try_locks(host, F_WRLCK), GRANTED);
}

#[test]
fn a_receiver_that_has_failed_keeps_no_lock_alive() {
    let host = &host();
    let (device, mut guest, handle) = lock(host, Options::default(), F_WRLCK);
    let _fds = device.locks().lend();
    device.locks().acquire().unwrap();
    guest.release(handle);
    assert_eq!(try_locks(host, F_WRLCK), GRANTED);
}

#[test]
fn a_daemon_keeps_read_locks_and_frees_write_locks_only_if_allowed() {
    let host = &host();
    let (device, mut guest, handle) = lock(host, Options::default(), F_WRLCK);
    let refusal = device.locks().release_to_daemon().unwrap_err().to_string();
    assert!(refusal.contains("\"file\"") && refusal.contains("--allow-lock-gap"), "{refusal}");
    assert_eq!(try_locks(host, F_RDLCK), REFUSED);
    assert_eq!(set_both(&mut guest, handle, F_RDLCK), GRANTED);
    device.locks().release_to_daemon().unwrap();
    assert_eq!(try_locks(host, F_WRLCK), REFUSED);
    assert_eq!(set_both(&mut guest, handle, F_UNLCK), GRANTED);

    let options = Options { allows_lock_gap: true, ..Default::default() };
    let (device, _guest, _) = lock(host, options, F_WRLCK);
    device.locks().release_to_daemon().unwrap();
    assert_eq!(try_locks(host, F_WRLCK), GRANTED);
}
